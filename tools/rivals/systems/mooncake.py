"""Mooncake Store over TCP.

Embedded, the client's own process holds the node's segment, and a lock is a get session: it yields addresses and a
timed lease. As a daemon, mooncake_client holds the segment, and its clients have no sessions: their lock is
batch_get_buffer, which copies.
"""

import ctypes
import importlib
import os

from ..adapter import (
    HOST,
    NEAR,
    Client,
    Cluster,
    Keys,
    Slots,
    address_of,
    flags,
    is_listening,
    leading,
    private_bytes,
    require,
)
from ..plan import MIB, TRACE

# The library reads these when it is loaded.
os.environ.update(MC_STORE_MEMCPY="1", MC_TCP_ENABLE_CONNECTION_POOL="1", MC_TCP_SLICE_SIZE=str(MIB))
os.environ.update(MC_TCP_BIND_ADDRESS=HOST, MC_STORE_CLIENT_METRIC="0", MC_LOG_LEVEL="ERROR", GLOG_minloglevel="2")
mooncake = importlib.import_module("mooncake.store")

MASTER_PORT, DAEMON_PORT, SEGMENT_PORT = 7000, 7010, 7020
MASTER = f"{HOST}:{MASTER_PORT}"
# An object that was read cannot be evicted for this long. The default, 10 s, would pin all of the trace's arena.
TRACE_LEASE_MS = 50


def segment(node: int) -> str:
    return f"{HOST}:{SEGMENT_PORT + node}"


class Embedded(Client):
    def __init__(self, node: int) -> None:
        self.store, self.placement = mooncake.MooncakeDistributedStore(), mooncake.ReplicateConfig()
        self.placement.preferred_segment = segment(node)

    def allocate(self, size: int) -> memoryview:
        memory = self.new_buffer(size)
        require(self.store.register_buffer(address_of(memory), size) == 0, "it did not register a buffer")
        return memory

    def new_buffer(self, size: int) -> memoryview:
        return super().allocate(size)

    def lookup(self, keys: Keys) -> int:
        found: list[int] = self.store.batch_is_exist(keys)
        return len(keys) if found.count(1) == len(keys) else leading(each == 1 for each in found)

    def lock(self, keys: Keys) -> int:
        statuses: list[int] = self.store.batch_get_session_start(keys)
        self.store.batch_get_session_end(keys)
        return statuses.count(0)

    def put(self, keys: Keys, source: Slots, first: int = 0) -> int:
        sizes = [source.size] * len(source.addresses)
        return int(self.store.batch_put_from(keys[first:], source.addresses, sizes, self.placement).count(0))

    def read(self, keys: Keys, target: Slots) -> int:
        sizes = self.store.batch_get_into(keys, target.addresses, [target.size] * len(keys))
        return leading(map(target.size.__eq__, sizes))

    def read_prefix(self, keys: Keys, target: Slots) -> int:
        hits = self.lookup(keys)
        return hits and self.read(keys[:hits], target[:hits])

    def clear(self) -> None:
        self.store.remove_all(force=True)


class OfDaemon(Embedded):
    def new_buffer(self, size: int) -> memoryview:
        return memoryview((ctypes.c_char * size).from_address(self.store.alloc_from_mem_pool(size))).cast("B")

    def lock(self, keys: Keys) -> int:
        return len(keys) - int(self.store.batch_get_buffer(keys).count(None))


class Servers(Cluster):
    def has_daemon(self, node: int) -> bool:
        return self.name == "mooncake-daemon" or node != NEAR

    def start(self) -> None:
        settings = flags(rpc_address=HOST, rpc_port=MASTER_PORT, metrics_host=HOST, enable_metric_reporting="false")
        if self.stage == TRACE:
            settings += flags(default_kv_lease_ttl=TRACE_LEASE_MS)
        self.launch(["mooncake_master", *settings], lambda: is_listening(MASTER_PORT))
        for node in filter(self.has_daemon, range(self.stage.nodes)):
            self.start_daemon(node)

    def start_daemon(self, node: int) -> None:
        settings = flags(host=segment(node), port=DAEMON_PORT + node, global_segment_size=self.stage.arena_bytes)
        settings += flags(protocol="tcp", metadata_server="P2PHANDSHAKE", master_server_address=MASTER)
        self.launch(["mooncake_client", *settings], lambda: is_listening(DAEMON_PORT + node))

    def connect(self, node: int, is_guest: bool = False) -> Client:
        if self.has_daemon(node):
            client: Embedded = OfDaemon(node)
            status = client.store.setup_dummy(0, 64 * MIB, f"{HOST}:{DAEMON_PORT + node}")
        else:
            client = Embedded(node)
            name, size = (HOST, 0) if is_guest else (segment(node), self.stage.arena_bytes)
            status = client.store.setup(name, "P2PHANDSHAKE", size, 16 * MIB, "tcp", "", MASTER)
        require(status == 0, f"its client's setup returned {status}")
        return client

    def overhead_bytes(self, payload_bytes: int) -> int:
        return private_bytes(self.servers[0])  # The master has all the records.
