"""The L2 adapter, by itself and under LMCache's own server, configured as docs/plugins.md says."""

import json
import mmap
import os
import signal
import socket
import subprocess
import sys
from contextlib import ExitStack, contextmanager
from pathlib import Path
from types import SimpleNamespace

import pytest
import torch
from conftest import objects, stat, wait_until
from recipes import command

os.environ.update(LMCACHE_TRACK_USAGE="false", DO_NOT_TRACK="1", HF_HUB_OFFLINE="1")

from lmcache.v1.distributed import api
from lmcache.v1.multiprocess.config import MPServerConfig
from lmcache.v1.multiprocess.custom_types import IPCCacheServerKey, RegisterEngineDrivenContextPayload
from lmcache.v1.multiprocess.transport.factory import RequestClientFactory

import kvside.lmcache
from kvside import identity

CHUNK, LAYERS, WIDTH, WAIT = 16, 3, 32, 240
PROMPT = list(range(100))
LAYOUT = api.MemoryLayoutDesc([torch.Size([64])], [torch.uint8])


class Tier:
    """The adapter, driven as the server's controllers drive it."""

    def __init__(self, sidecar, config, **own):
        options = {"dir": str(sidecar.dir), "timeout": 60, "peer_timeout": 60, "model_id": "tuned"} | own
        self.adapter = kvside.lmcache.KvsideL2Adapter(options)

    def write(self, model="some/model", **more):
        """Gives the chunk's bytes, or None if the store failed."""
        data, done = os.urandom(64), {}
        task = self.adapter.submit_store_task([self.key(model, **more)], [self._chunk(data)])
        wait_until(lambda: done.update(self.adapter.pop_completed_store_tasks()) or done)
        return data if done[task].is_successful() else None

    def lock(self, model="some/model", **more):
        task = self.adapter.submit_lookup_and_lock_task([self.key(model, **more)], {0: LAYOUT})
        return self._is_hit(self.adapter.query_lookup_and_lock_result, task)

    def read(self, model="some/model", **more):
        if not self.lock(model, **more):
            return None
        data, keys = bytearray(64), [self.key(model, **more)]
        is_good = self._is_hit(self.adapter.query_load_result, self.adapter.submit_load_task(keys, [self._chunk(data)]))
        self.adapter.submit_unlock(keys)
        return bytes(data) if is_good else None

    def key(self, model="some/model", **more):
        return api.ObjectKey(**{"chunk_hash": b"first", "model_name": str(model), "kv_rank": 0} | more)

    def _chunk(self, data):
        shapes, dtypes = (lambda: LAYOUT.shapes), (lambda: LAYOUT.dtypes)
        return SimpleNamespace(byte_array=data, get_size=data.__len__, get_shapes=shapes, get_dtypes=dtypes)

    def _is_hit(self, query, task):
        answers = []
        wait_until(lambda: answers.append(query(task)) or answers[-1] is not None)
        return answers[-1].test(0)


@pytest.fixture
def start():
    with ExitStack() as tiers:

        def start(sidecar, settings=(), **own):
            tier = Tier(sidecar, MPServerConfig(**dict(settings)), **own)
            tiers.callback(tier.adapter.close)
            return tier

        yield start


def checkpoint(folder, weights):
    folder.mkdir(exist_ok=True)
    (folder / "model.safetensors").write_text(weights)
    return folder


def evict_all(sidecar):
    with sidecar.connect(timeout=60) as client:
        client.reserve(client.namespace("other"), ["all"], [client.report()["bytes_capacity"]]).abort()


def test_it_refuses_to_start_without_a_model_id(sidecar):
    with pytest.raises(kvside.InvalidError, match='needs a "model_id" .* only the name of its model'):
        kvside.lmcache.KvsideL2Adapter({"dir": str(sidecar.dir)})


def test_other_ids_models_keys_and_settings_miss_and_harmless_ones_hit(sidecar, start):
    tier = start(sidecar)
    written = tier.write()
    assert written and start(sidecar, {"port": 1, "max_workers": 3}).read() == written
    assert start(sidecar, model_id="retrained").read() is None
    assert start(sidecar, {"engine_type": "blend"}).read() is None
    for other in {"model": "other/model"}, {"kv_rank": 1}, {"cache_salt": "tenant"}, {"chunk_hash": b"second"}:
        assert tier.read(**other) is None, other


def test_weights_that_the_server_can_see_count_by_their_contents(sidecar, start, tmp_path):
    first, copy = checkpoint(tmp_path / "first", "weights"), checkpoint(tmp_path / "copy", "weights")
    tier = start(sidecar)
    written = tier.write(first)
    (copy / "training_args.bin").write_text("stray")
    assert written and tier.read(copy) == written

    checkpoint(first, "trained weights")
    assert tier.read(first) is None and tier.write(first, chunk_hash=b"second") is None
    restarted = start(sidecar)
    assert restarted.read(first) is None and restarted.write(first) == restarted.read(first) != written


def test_each_field_of_a_key_and_of_the_server_is_classified():
    in_key = "identity chunk_hash model_name kv_rank object_group_id cache_salt"
    in_server = """
        chunk_size hash_algorithm engine_type separate_object_groups enable_segmented_prefix enable_dedup_content
        enable_blend_reorder supported_transfer_mode runtime_plugin_config kv_load_policy null_block_id server_modules
        enable
    """
    fields = {"ObjectKey": in_key, "ObjectKeyIdentity": in_key, "MemoryLayoutDesc": "shapes dtypes"}
    counted = [
        f"{kind}.{each}" for kind, names in (fields | {"MPServerConfig": in_server}).items() for each in names.split()
    ]
    classes = [MPServerConfig, *(getattr(api, each) for each in fields if hasattr(api, each))]
    assert identity.unclassified(classes, kvside.lmcache.HARMLESS, counted) == []


def test_locked_chunks_outlast_eviction_until_the_last_unlock_or_their_time(sidecar, start, monkeypatch):
    tier = start(sidecar)
    assert tier.write() and tier.lock() and tier.lock()
    tier.adapter.submit_unlock([tier.key()])
    with pytest.raises(kvside.NoRoomError):
        evict_all(sidecar)
    tier.adapter.submit_unlock([tier.key()])
    wait_until(lambda: stat(sidecar, "leases") == 0)
    evict_all(sidecar)
    assert not tier.lock()

    monkeypatch.setattr(kvside.lmcache, "_PIN_SECONDS", 0)
    assert tier.write() and tier.lock() and not tier.lock(chunk_hash=b"next")
    wait_until(lambda: stat(sidecar, "leases") == 0)


def test_a_corrupt_chunk_is_a_miss_and_is_stored_anew(sidecar, start):
    tier = start(sidecar)
    written = tier.write()
    with (sidecar.dir / "arena").open("r+b") as file, mmap.mmap(file.fileno(), 0) as arena:
        arena[arena.find(written)] ^= 1
    assert tier.read() is None
    assert tier.write() == tier.read() is not None


def free_port():
    with socket.create_server(("127.0.0.1", 0)) as server:
        return server.getsockname()[1]


@contextmanager
def server(sidecar):
    """Gives a connection to `lmcache server`, and the memory of its first tier."""
    program, *words = command("KvsideL2Adapter")
    adapter = json.loads(words.pop())
    adapter["adapter_params"] |= {"dir": str(sidecar.dir), "timeout": 5, "peer_timeout": 60}
    port, pool = free_port(), Path(f"/dev/shm/lmcache_l1_pool_{sidecar.dir.parent.name}")
    words += json.dumps(adapter), "--l1-size-gb=0.01", "--no-l1-use-lazy", "--disable-observability"
    words += "--host=127.0.0.1", f"--port={port}", "--http-host=127.0.0.1", f"--http-port={free_port()}"
    words += f"--chunk-size={CHUNK}", "--supported-transfer-mode=engine_driven", f"--shm-name={pool.name}"
    with ExitStack() as cleanup:
        cleanup.callback(pool.unlink, missing_ok=True)
        process = cleanup.enter_context(subprocess.Popen([Path(sys.executable).with_name(program), *words]))
        cleanup.callback(process.kill)
        rpc = RequestClientFactory.create(f"tcp://127.0.0.1:{port}")
        cleanup.callback(rpc.close)
        answer = rpc.get_chunk_size()
        wait_until(lambda: answer.query() or process.poll() is not None)
        assert process.poll() is None
        yield Worker(rpc, mmap.mmap(cleanup.enter_context(pool.open("r+b")).fileno(), 0))


class Worker:
    """Speaks to the server as a serving engine does."""

    def __init__(self, rpc, memory):
        self.rpc, self.memory, self.requests = rpc, memory, 0
        self.use("float16")

    def use(self, dtype):
        layout = RegisterEngineDrivenContextPayload(1, "some/model", 1, CHUNK, LAYERS, WIDTH, dtype, False, CHUNK)
        self.rpc.unregister_kv_cache_engine_driven_context(1).result(WAIT)
        assert self.rpc.register_kv_cache_engine_driven_context(layout).result(WAIT).shm_name

    def write(self, tokens):
        key = self._key(tokens)
        places = self._places(self.rpc.prepare_store(key, 1))
        for place in places:
            self.memory[place] = os.urandom(place.stop - place.start)
        assert self.rpc.commit_store(key, 1, b"").result(WAIT)
        return [self.memory[place] for place in places]

    def read(self, tokens):
        key = self._key(tokens)
        self.rpc.lookup(key, 1).result(WAIT)
        hits = self.rpc.wait_prefetch_status(key.request_id, WAIT).result(WAIT)
        if not hits:
            return []
        key = self._key(tokens[: hits * CHUNK], is_new=False)
        chunks = [self.memory[place] for place in self._places(self.rpc.prepare_retrieve(key, 1))]
        self.rpc.commit_retrieve(key, 1).result(WAIT)
        return chunks

    def _key(self, tokens, is_new=True):
        self.requests += is_new
        request = {"start": 0, "end": len(tokens), "request_id": str(self.requests), "num_kv_readers": 1}
        return IPCCacheServerKey.from_token_ids("some/model", 1, 0, tokens, **request)

    def _places(self, reply):
        return [slice(each["offset"], each["offset"] + each["length"]) for each in reply.result(WAIT).context["slots"]]


def test_a_server_on_another_node_loads_what_one_stored(sidecar, neighbour):
    tokens = PROMPT[: 4 * CHUNK]
    with server(sidecar) as first:
        written = first.write(tokens)
        assert len(written) == 4
        wait_until(lambda: objects(sidecar, "lmcache-server/") == 4)
    with server(neighbour) as second:
        second.use("bfloat16")
        assert second.read(tokens) == []
        second.use("float16")
        assert second.read(tokens[: 3 * CHUNK] + [7] * CHUNK) == written[:3]
        wait_until(lambda: stat(neighbour, "leases") == 0)

        neighbour.stop(signal.SIGKILL)
        assert second.read(tokens) == []
        neighbour.start()
        wait_until(lambda: second.read(tokens) == written)
