"""An L2 tier for LMCache's server. docs/plugins.md has the recipe."""

import itertools
import threading
import time
from collections import OrderedDict
from collections.abc import Callable, Hashable, Iterable
from concurrent.futures import ThreadPoolExecutor
from importlib.metadata import version
from pathlib import Path
from typing import Any

import torch
from lmcache.lmcache_native import Bitmap
from lmcache.v1.distributed import api
from lmcache.v1.distributed.api import MemoryLayoutDesc, ObjectKey
from lmcache.v1.distributed.internal_api import L2StoreResult
from lmcache.v1.distributed.l2_adapters.base import L2AdapterInterface
from lmcache.v1.memory_management import MemoryObj
from lmcache.v1.multiprocess.config import MPServerConfig
from lmcache.v1.platform import create_event_notifier

from ._shelves import Found, Options, Shelf, Store, held_by_caller, log
from .errors import InvalidError
from .identity import Facts, Identity, digest_files, facts_of, weight_files

_HARMLESS_IN_SERVER = """
    transport host port max_workers max_gpu_workers max_cpu_workers grpc_server_workers grpc_server_mode api_key_files
    isolated_ipc p2p_config shm_name script_allowed_imports run_script_api_enabled instance_id kv_event_log_size
    worker_reap_timeout_seconds worker_registration_grace_seconds session_ttl_seconds
"""
HARMLESS = frozenset(
    {"ObjectKey.extra_attributes", *(f"MPServerConfig.{each}" for each in _HARMLESS_IN_SERVER.split())}
)
"""What leaves a chunk's bytes as they are: how the server is reached, its threads and its timers, and the notes on a
key that LMCache does not compare either."""

_PIN_SECONDS = 300  # LMCache loses track of some pins, and gives up its own after as long.


class _Pins:
    """Keeps each lock until all of its keys are unpinned. A read locks again, so it is right whatever this holds."""

    def __init__(self) -> None:
        self._lock = threading.Lock()
        self._pins: OrderedDict[Hashable, tuple[int, Found, float]] = OrderedDict()

    def add(self, keys: Iterable[Hashable], found: Found) -> None:
        with self._lock:
            now = time.monotonic()
            while self._pins and next(iter(self._pins.values()))[2] < now:
                self._pins.popitem(last=False)
            for key in itertools.compress(keys, found.hits):
                count = self._pins.pop(key, (0,))[0]
                self._pins[key] = count + 1, found, now + _PIN_SECONDS

    def drop(self, key: Hashable) -> bool:
        with self._lock:
            if key not in self._pins:
                return False
            count, found, deadline = self._pins[key]
            self._pins[key] = count - 1, found, deadline
            if count == 1:
                del self._pins[key]
            return True


class _Model:
    """The shelf of one name that engines give. Weight files that the server sees under that name count too."""

    def __init__(self, store: Store, name: str, facts: Facts) -> None:
        self._name, self._files = name, _versions(name)
        self._shelf: Shelf | None = None
        self._has_changed, self._is_named = False, threading.Event()
        self._deadline = time.monotonic() + store.options.timeout
        threading.Thread(target=self._read, args=(store, facts), name="kvside-weights", daemon=True).start()

    def shelf(self) -> Shelf | None:
        """None while the files are being read, and from when they change: LMCache's own tier then mixes two models."""
        if not self._has_changed and _versions(self._name) != self._files:
            self._has_changed = True
            log.error("kvside: the weights of %s have changed, so it misses until this server restarts", self._name)
        self._is_named.wait(max(0, self._deadline - time.monotonic()))
        return None if self._has_changed else self._shelf

    def _read(self, store: Store, facts: Facts) -> None:
        try:
            # A name that leads to no files is all that tells this model from another of the same server.
            weights = digest_files(list(self._files)) if self._files else f"not seen under {self._name}"
            title = (store.options.model_id or "").encode()[-200:].decode(errors="ignore")
            identity = Identity(store.host, title, facts | {"weights": weights}, notes={"model": self._name})
            self._shelf = Shelf(store, identity, 1)
        except OSError as error:
            log.error("kvside: %s misses until this server restarts: %s", self._name, error)
        finally:
            self._is_named.set()


def _versions(model: str) -> dict[Path, object]:
    stats = {each: each.stat() for each in weight_files(model)}
    return {each: (stat.st_ino, stat.st_size, stat.st_mtime_ns, stat.st_ctime_ns) for each, stat in stats.items()}


class _Tasks:
    """One kind of an adapter's tasks. Each ends with a result, and says so on a descriptor."""

    _ids = itertools.count()

    def __init__(self, name: str, threads: int) -> None:
        self._pool = ThreadPoolExecutor(threads, name)
        self.notifier = create_event_notifier()
        self.results: dict[int, Any] = {}

    def submit(self, work: Callable[[], object], failure: object) -> int:
        task = next(self._ids)

        def run() -> None:
            try:
                self.results[task] = work()
            except Exception:
                log.exception("kvside: a task of LMCache failed")
                self.results[task] = failure
            self.notifier.notify()

        self._pool.submit(run)
        return task

    def close(self) -> None:
        self._pool.shutdown()
        self.notifier.close()


class KvsideL2Adapter(L2AdapterInterface):
    """For the server's `--l2-adapter`. A chunk is one object, whose key covers its shapes and types."""

    def __init__(self, options: dict[str, Any], **_: object) -> None:
        super().__init__()
        if not (model_id := (parsed := Options.parse(options)).model_id):
            raise InvalidError(
                'kvside needs a "model_id" in adapter_params. An engine tells LMCache\'s server only the name of its '
                "model, and not its weights, their version, its overrides or its adapters. Give servers the same "
                "model_id only if their engines agree in all of those"
            )
        settings = {"version": version("lmcache"), "model_id": model_id, "server": held_by_caller(MPServerConfig)}
        self._facts = facts_of(settings, "lmcache", HARMLESS)
        self._models: dict[str, _Model] = {}
        self._models_lock = threading.Lock()
        self._store = Store("lmcache-server", parsed)
        self._pins = _Pins()
        # Lookups wait for peers, so one that is slow must not hold up the rest.
        self._stores, self._lookups = _Tasks("kvside-store", 1), _Tasks("kvside-lookup", 8)
        self._loads = _Tasks("kvside-load", 2)

    def get_memory_tags(self) -> Any:
        """Chunks may come from peers."""
        return api.MemoryTags(api.MemorySegment.STORAGE, api.MemoryResidency.REMOTE)

    def get_store_event_fd(self) -> int:
        return int(self._stores.notifier.fileno())

    def get_lookup_and_lock_event_fd(self) -> int:
        return int(self._lookups.notifier.fileno())

    def get_load_event_fd(self) -> int:
        return int(self._loads.notifier.fileno())

    def submit_store_task(self, keys: list[ObjectKey], objects: list[MemoryObj]) -> int:
        def store() -> L2StoreResult:
            if not (shelf := self._shelf(keys)):
                return L2StoreResult(False, 0)
            stored = shelf.put(_object_names(keys, objects), [each.byte_array for each in objects])
            return L2StoreResult(all(stored), sum(each.get_size() for each in objects))

        return self._stores.submit(store, L2StoreResult(False, 0))

    def pop_completed_store_tasks(self) -> dict[int, L2StoreResult]:
        return {task: self._stores.results.pop(task) for task in list(self._stores.results)}

    def submit_lookup_and_lock_task(
        self, keys: list[ObjectKey], group_layout_descs: dict[int, MemoryLayoutDesc]
    ) -> int:
        def lookup() -> Bitmap:
            if not (shelf := self._shelf(keys)):
                return Bitmap(len(keys))
            layouts = [group_layout_descs[key.object_group_id] for key in keys]
            names = [_object_name(key, each.shapes, each.dtypes) for key, each in zip(keys, layouts, strict=True)]
            found = shelf.lock(names, each=True)
            self._pins.add(keys, found)
            return _bitmap(found.hits)

        return self._lookups.submit(lookup, Bitmap(len(keys)))

    def query_lookup_and_lock_result(self, task_id: int) -> Bitmap | None:
        return self._lookups.results.pop(task_id, None)

    def submit_unlock(self, keys: list[ObjectKey]) -> None:
        for key in keys:
            self._pins.drop(key)

    def submit_load_task(self, keys: list[ObjectKey], objects: list[MemoryObj]) -> int:
        def load() -> Bitmap:
            if not (shelf := self._shelf(keys)):
                return Bitmap(len(keys))
            found = shelf.lock(_object_names(keys, objects), each=True, peek=True)
            return _bitmap(found.read([each.byte_array for each in objects]))

        return self._loads.submit(load, Bitmap(len(keys)))

    def query_load_result(self, task_id: int) -> Bitmap | None:
        return self._loads.results.pop(task_id, None)

    def report_status(self) -> dict[str, Any]:
        return {"type": type(self).__name__, "is_healthy": True, "sidecar_is_up": self._store.is_up}

    def close(self) -> None:
        for tasks in self._stores, self._lookups, self._loads:
            tasks.close()
        self._store.close()

    def _shelf(self, keys: list[ObjectKey]) -> Shelf | None:
        """None, for a miss, unless all keys are of one model whose weights have a name."""
        if len(names := {key.model_name for key in keys}) != 1:
            return None
        with self._models_lock:
            if (name := names.pop()) not in self._models:
                self._models[name] = _Model(self._store, name, self._facts)
        return self._models[name].shelf()


def _object_name(key: ObjectKey, shapes: list[torch.Size], dtypes: list[torch.dtype]) -> str:
    """The namespace stands for the model, so the same weights share their chunks under any path."""
    facts = facts_of(key, "key", {*HARMLESS, "ObjectKey.model_name", "ObjectKeyIdentity.model_name"})
    return repr((facts, [list(each) for each in shapes], dtypes))


def _object_names(keys: list[ObjectKey], chunks: list[MemoryObj]) -> list[str]:
    return [_object_name(key, each.get_shapes(), each.get_dtypes()) for key, each in zip(keys, chunks, strict=True)]


def _bitmap(hits: list[bool]) -> Bitmap:
    bits = Bitmap(len(hits))
    for index in itertools.compress(itertools.count(), hits):
        bits.set(index)
    return bits
