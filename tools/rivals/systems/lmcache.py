"""LMCache's multiprocess server on CPU: shared memory within a node, and NIXL over TCP between nodes.

Its client sends tokens, which the server hashes into keys. One token a chunk makes that as cheap as it can be. Every
lookup locks. Ending a session is not timed, and objects are copied without making tensors of them.
"""

import json
import mmap
import os
from collections.abc import Sequence
from dataclasses import replace
from importlib import import_module
from itertools import count
from typing import Any
from urllib.request import urlopen

from ..adapter import (
    HOST,
    NEVER_SECONDS,
    TUNED_UCX,
    WAIT_SECONDS,
    Client,
    Cluster,
    Keys,
    Slots,
    flags,
    is_listening,
    require,
    wait_until,
)
from ..plan import TRACE

os.environ.update(LMCACHE_TRACK_USAGE="false", DO_NOT_TRACK="1", LMCACHE_LOG_LEVEL="ERROR")
os.environ.update(TUNED_UCX, UCX_TLS="tcp", UCX_NET_DEVICES="lo")
types = import_module("lmcache.v1.multiprocess.custom_types")
factory = import_module("lmcache.v1.multiprocess.transport.factory")

COORDINATOR_PORT, PORT, HTTP_PORT, PEER_PORT = 7000, 7010, 7020, 7030
requests = count()


class Engine(Client):
    def __init__(self, node: int, ends_sessions: bool) -> None:
        self.rpc = factory.RequestClientFactory.create(f"tcp://{HOST}:{PORT + node}")
        self.rpc.get_chunk_size().result(WAIT_SECONDS)
        with open(f"/dev/shm/lmcache_l1_pool_{node}", "r+b") as file:
            self.arena = memoryview(mmap.mmap(file.fileno(), 0, flags=mmap.MAP_SHARED | mmap.MAP_POPULATE))
        self.sizes: set[int] = set()
        self.ends_sessions, self.session = ends_sessions, ""

    def model(self, size: int) -> int:
        """Each size of object is a model of its own."""
        if size not in self.sizes:
            layout = types.RegisterEngineDrivenContextPayload(size, str(size), 1, 1, 1, size, "uint8", True, 1)
            require(self.rpc.register_kv_cache_engine_driven_context(layout).result(WAIT_SECONDS).shm_name, "no shm")
            self.sizes.add(size)
        return size

    def keys(self, ids: Sequence[int], size: int) -> Keys:
        if self.ends_sessions and self.session:  # This is what tells its eviction policy of a hit.
            self.rpc.end_session(self.session).result(WAIT_SECONDS)
        self.session = f"{os.getpid()}-{next(requests)}"
        model = str(self.model(size))
        return types.IPCCacheServerKey.from_token_ids(model, 1, 0, ids, 0, len(ids), self.session, num_kv_readers=1)

    def slots(self, reply: Any, size: int) -> list[memoryview]:
        return [self.arena[slot["offset"] : slot["offset"] + size] for slot in reply.context["slots"]]

    def hold(self, keys: Keys) -> int:
        self.rpc.lookup(keys, 1)  # There is no need to wait: the server takes requests in order.
        return int(self.rpc.wait_prefetch_status(keys.request_id, WAIT_SECONDS).result(WAIT_SECONDS))

    def lock(self, keys: Keys) -> int:
        hits = self.hold(keys)
        self.rpc.free_lookup_locks(keys, 1).result(WAIT_SECONDS)
        return hits

    def put(self, keys: Keys, source: Slots, first: int = 0) -> int:
        keys, model = replace(keys, start=first), self.model(source.size)
        reply = self.rpc.prepare_store(keys, model).result(WAIT_SECONDS)
        slots = self.slots(reply, source.size)
        for index, slot in zip(reply.context["chunk_indices"], slots):
            slot[:] = source.views[index]
        return len(slots) if slots and self.rpc.commit_store(keys, model, b"").result(WAIT_SECONDS) else 0

    def read(self, keys: Keys, target: Slots) -> int:
        hits = self.hold(keys)
        if hits:
            self.read_pulled(replace(keys, end=hits), target)
        return hits

    def pull(self, keys: Keys, target: Slots) -> int:
        return self.hold(keys)

    def read_pulled(self, keys: Keys, target: Slots) -> None:
        target.fill(self.slots(self.rpc.prepare_retrieve(keys, target.size).result(WAIT_SECONDS), target.size))
        self.rpc.commit_retrieve(keys, target.size).result(WAIT_SECONDS)

    def clear(self) -> None:
        self.rpc.clear(True).result(WAIT_SECONDS)


def peers_of(node: int) -> int:
    try:
        with urlopen(f"http://{HOST}:{HTTP_PORT + node}/status", timeout=WAIT_SECONDS) as reply:
            return int(json.load(reply)["p2p_peer_count"])
    except OSError:
        return 0


def dashed(**values: object) -> list[str]:
    return flags(**{name.replace("_", "-"): value for name, value in values.items()})


class Servers(Cluster):
    def start(self) -> None:
        nodes = range(self.stage.nodes)
        if len(nodes) > 1:
            self.serve("coordinator", COORDINATOR_PORT, *dashed(instance_timeout=NEVER_SECONDS))
        for node in nodes:
            settings = dashed(
                supported_transfer_mode="engine_driven",
                shm_name=f"lmcache_l1_pool_{node}",
                l1_size_gb=self.stage.arena_bytes / 2**30,
                eviction_policy="ARC" if self.stage == TRACE else "LRU",
                worker_reap_timeout_seconds=0,
                http_host=HOST,
                http_port=HTTP_PORT + node,
            )
            if len(nodes) > 1:
                settings += dashed(
                    l1_align_bytes=self.stage.object_bytes,  # NIXL gets one descriptor for each of these.
                    periodic_notifier_interval_ms=1,
                    coordinator_url=f"http://{HOST}:{COORDINATOR_PORT}",
                    coordinator_advertise_ip=HOST,
                    p2p_advertise_url=f"{HOST}:{PEER_PORT + node}",
                )
            self.serve("server", PORT + node, "--no-l1-use-lazy", "--disable-observability", *settings)
        if len(nodes) > 1:
            wait_until(lambda: all(map(peers_of, nodes)), "the servers to find each other", 0.5)

    def serve(self, role: str, port: int, *settings: str) -> None:
        self.launch(
            ["lmcache", role, *dashed(host=HOST, port=port, chunk_size=1), *settings], lambda: is_listening(port)
        )

    def connect(self, node: int, is_guest: bool = False) -> Client:
        return Engine(node, ends_sessions=self.stage == TRACE)
