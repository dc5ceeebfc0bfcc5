"""openYuanrong datasystem. The near worker's own metastore stands in for etcd.

A lock takes read-only views of the worker's shared memory and drops them; the client releases them in the background.
"""

import importlib
import os
import time
from pathlib import Path

from ..adapter import HOST, NEAR, NEVER_SECONDS, Client, Cluster, Keys, Slots, flags, leading, require, wait_until
from ..plan import MIB

os.environ.update(DATASYSTEM_MIN_LOG_LEVEL="2", DATASYSTEM_LOG_MONITOR_ENABLE="false")
kv = importlib.import_module("yr.datasystem.kv_client")

PACKAGE = Path(kv.__file__ or "").parent
METASTORE_PORT, PORT, DIRECT_PORT = 7000, 7010, 7020
KEYS_MAX = 1024  # It takes fewer than 2,000 in one put.
SETTINGS = flags(
    metastore_address=f"{HOST}:{METASTORE_PORT}",
    shared_memory_populate="true",  # This needs the next two.
    arena_per_tenant=1,
    enable_fallocate="false",
    oc_shm_transfer_threshold_kb=1,  # Otherwise objects under 500 KiB go through a socket.
    enable_worker_worker_batch_get="true",
    rocksdb_write_mode="none",
    add_node_wait_time_s=0,
    log_monitor="false",
    minloglevel=2,
    client_dead_timeout_s=NEVER_SECONDS,
    node_timeout_s=NEVER_SECONDS,
    node_dead_timeout_s=2 * NEVER_SECONDS,
)


class Datasystem(Client):
    def __init__(self, node: int) -> None:
        self.client = kv.KVClient(HOST, PORT + node, enable_exclusive_connection=True)
        self.client.init()
        self.stored: list[Keys] = []

    def lookup(self, keys: Keys) -> int:
        found: list[bool] = self.client.exist(keys)
        return len(keys) if all(found) else found.index(False)

    def lock(self, keys: Keys) -> int:
        return leading(self.client.get_buffers(keys))

    def put(self, keys: Keys, source: Slots, first: int = 0) -> int:
        stored = 0
        for at in range(0, len(source.views), KEYS_MAX):
            part, views = keys[first + at : first + at + KEYS_MAX], source.views[at : at + KEYS_MAX]
            stored += len(part) - len(self.client.mset(part, views, kv.WriteMode.NONE_L2_CACHE_EVICT))
            self.stored.append(part)
        return stored

    def read(self, keys: Keys, target: Slots) -> int:
        held = self.client.get_buffers(keys)
        return target.fill(map(memoryview, held[: leading(held)]))

    def read_prefix(self, keys: Keys, target: Slots) -> int:
        hits = self.lookup(keys)
        try:
            return hits and self.read(keys[:hits], target)
        except RuntimeError:  # All of them were evicted since the lookup.
            return 0

    def pull(self, keys: Keys, target: Slots) -> int:
        return self.lock(keys)

    def read_pulled(self, keys: Keys, target: Slots) -> None:
        self.read(keys, target)

    def clear(self) -> None:
        self.settle()
        while self.stored:
            require(not self.client.delete(self.stored.pop()), "it did not delete some keys")

    def settle(self) -> None:
        def is_quiet() -> bool:
            before = time.process_time()
            time.sleep(0.03)
            return time.process_time() - before < 0.002

        wait_until(is_quiet, "the client's releases")


class Servers(Cluster):
    def start(self) -> None:
        for node in range(self.stage.nodes):
            home = Path.home() / f"worker{node}"
            home.mkdir()
            settings = flags(
                worker_address=f"{HOST}:{PORT + node}",
                oc_worker_worker_direct_port=DIRECT_PORT + node,
                start_metastore_service=str(node == NEAR).lower(),
                shared_memory_size_mb=round(self.stage.arena_bytes / MIB),
                ready_check_path=home / "ready",
                log_dir=home / "logs",
                rocksdb_store_dir=home / "rocksdb",
                unix_domain_socket_dir=home / "sockets",
            )
            command = [PACKAGE / "datasystem_worker", *SETTINGS, *settings]
            self.launch(command, (home / "ready").exists, LD_LIBRARY_PATH=str(PACKAGE / "lib"))

    def connect(self, node: int, is_guest: bool = False) -> Client:
        return Datasystem(node)
