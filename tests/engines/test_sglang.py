"""The HiCache backend, under SGLang's own loader, cache controller and pools."""

import inspect
import json
import mmap
import re
import signal
import tempfile
import threading
from contextlib import ExitStack
from dataclasses import replace
from pathlib import Path

import pytest
import torch
from conftest import objects, stat, wait_until
from recipes import command
from sglang_on_cpu import python_hash

# isort: split
from sglang.srt.configs.model_config import ModelConfig
from sglang.srt.mem_cache import utils  # noqa: F401
from sglang.srt.mem_cache.allocator import PagedTokenToKVPoolAllocator
from sglang.srt.mem_cache.base_prefix_cache import CacheRequestHandle
from sglang.srt.mem_cache.hicache_storage import PoolHitPolicy, PoolName, PoolTransfer
from sglang.srt.mem_cache.hybrid_cache import hybrid_pool_assembler as assembler
from sglang.srt.mem_cache.hybrid_cache.hybrid_cache_controller import HybridCacheController
from sglang.srt.mem_cache.memory_pool import MHATokenToKVPool, MLATokenToKVPool
from sglang.srt.mem_cache.memory_pool_host import LogicalHostPool
from sglang.srt.mem_cache.pool_host import common  # noqa: F401
from sglang.srt.mem_cache.pool_host.group import HostPoolGroup
from sglang.srt.mem_cache.storage import StorageBackendFactory
from sglang.srt.runtime_context import get_context, get_parallel
from sglang.srt.server_args import ServerArgs

import kvside
from kvside import identity
from kvside.sglang import settings

PAGE, LAYERS, TOKENS = 4, 3, 512
_folder = tempfile.TemporaryDirectory()


def checkpoint(folder, weights="weights"):
    """With no scheduler there is no model, so the backend names the weights by their files."""
    Path(folder).mkdir(exist_ok=True)
    Path(folder, "model.safetensors").write_text(weights)
    return str(folder)


MODEL = checkpoint(_folder.name)


def prompt(pages, first=0):
    return list(range(first, first + pages * PAGE))


def keys_of(tokens):
    return python_hash(tokens, None, PAGE)


class Engine:
    """One rank's HiCache, driven as the radix cache drives it."""

    def __init__(
        self, sidecar, mla=False, window=False, draft=False, rank=(0, 1), dtype=torch.float16, own=(), **flags
    ):
        shape = {"size": TOKENS, "page_size": PAGE, "dtype": dtype, "layer_num": LAYERS}
        shape |= {"device": "cpu", "enable_memory_saver": False}
        by_heads = MHATokenToKVPool(**shape, head_num=2, head_dim=8)
        device = MLATokenToKVPool(**shape, kv_lora_rank=16, qk_rope_head_dim=8) if mla else by_heads
        devices = {PoolName.KV: device} | ({PoolName.SWA: device} if window else {})
        devices |= {PoolName.DRAFT: by_heads} if draft else {}
        words = command("KvsideStorage")
        extra = json.loads(words[words.index("--hicache-storage-backend-extra-config") + 1])
        extra["kvside"] |= {"dir": str(sidecar.dir), "timeout": 60, "peer_timeout": 60, **dict(own)}
        extra, *_, passes_prefix_keys = HybridCacheController.parse_storage_backend_extra_config(json.dumps(extra))
        assert passes_prefix_keys
        with (
            get_context().override_server_args(**{"model_path": MODEL} | flags, hicache_ratio=2.0, tp_size=rank[1]),
            get_parallel().override(tp_rank=rank[0], pp_rank=0, attn_dcp_rank=0),
        ):
            self.pools = {
                name: assembler.build_kv_host_pool(kv_pool=of, page_size=PAGE) for name, of in devices.items()
            }
            entries = [
                assembler.build_pool_entry(
                    name=name,
                    host_pool=pool,
                    device_pool=devices[name],
                    layer_mapping={layer: layer for layer in range(LAYERS)},
                    transfer_layer_id_max=LAYERS,
                    is_anchor=name == PoolName.KV,
                )
                for name, pool in self.pools.items()
            ]
            self.controller = HybridCacheController(
                PagedTokenToKVPoolAllocator(TOKENS, PAGE, dtype, "cpu", device, need_sort=False),
                HostPoolGroup(entries),
                PAGE,
                None,
                threading.Event(),
                storage_backend=words[words.index("--hicache-storage-backend") + 1],
                model_name="some/model",
                storage_backend_extra_config=extra,
            )
        for pool in self.pools.values():
            pool.kv_buffer.normal_()

    def allocate(self, pages, name=PoolName.KV):
        """Pages that are out of order."""
        return self.pools[name].alloc(pages * PAGE).view(pages, PAGE).flip(0).flatten()

    def contents(self, indices, name=PoolName.KV):
        return [self.pools[name].get_data_page(int(index)).tolist() for index in indices[::PAGE]]

    def write(self, tokens, window=0):
        """Gives the pages of each pool, or None if the write failed."""
        keys, indices = keys_of(tokens), self.allocate(len(tokens) // PAGE)
        extra = self._window(keys[-window:]) if window else []
        self.controller.write_storage(indices, tokens, keys, [], extra or None)
        if self.controller.ack_backup_queue.get(timeout=240).completed_tokens == len(tokens):
            return [self.contents(indices), *(self.contents(each.host_indices, each.name) for each in extra)]
        return None

    def read(self, tokens, window=0):
        """Gives the pages of each pool that hit."""
        keys = keys_of(tokens) if PoolName.DRAFT in self.pools else ["unknown"] * window
        extra = self._window(keys) if window else []
        self.controller.prefetch(CacheRequestHandle("request", 0), tokens, extra_pools=extra or None)
        operation = self.controller.prefetch_hit_queue.get(timeout=240)
        if not operation.storage_hit_count:
            return None
        operation.host_indices = self.allocate(len(operation.hash_value))
        self.controller.prefetch_buffer.put(operation)
        done, pool_hits = 0, {}
        while not (ack := self.controller.ack_prefetch_queue.get(timeout=240)).completed_req:
            done, pool_hits = ack.completed_tokens or done, ack.pool_hits or pool_hits
        windows = (self.contents(each.host_indices, each.name)[: pool_hits[each.name]] for each in extra)
        return [self.contents(operation.host_indices[:done]), *windows] if done else None

    def _window(self, keys):
        """Or all pages of the draft."""
        name = PoolName.DRAFT if PoolName.DRAFT in self.pools else PoolName.SWA
        policy = PoolHitPolicy.TRAILING_PAGES if name == PoolName.SWA else PoolHitPolicy.ALL_PAGES
        return [PoolTransfer(name, self.allocate(len(keys), name), keys=keys, hit_policy=policy)]


def load_backend(config):
    with get_context().override_server_args(model_path=MODEL):
        return StorageBackendFactory.create_backend("dynamic", config, None)


@pytest.fixture
def start():
    with ExitStack() as engines:

        def start(sidecar, **options):
            engine = Engine(sidecar, **options)
            engines.callback(engine.controller.detach_storage_backend)
            return engine

        yield start


@pytest.mark.parametrize("layout", ["page_first", "page_first_direct", "layer_first"])
@pytest.mark.parametrize("mla", [False, True])
def test_another_engine_and_another_node_read_the_pages(sidecar, neighbour, start, layout, mla):
    (written,) = start(sidecar, hicache_mem_layout=layout, mla=mla).write(prompt(130))
    for node in sidecar, neighbour:
        assert start(node, hicache_mem_layout=layout, mla=mla).read(prompt(129) + prompt(3, 9000)) == [written[:129]]
    assert objects(neighbour, "sglang/") == objects(sidecar, "sglang/") // 130 * 129
    wait_until(lambda: not any(stat(node, "leases") for node in (sidecar, neighbour)))


def test_pages_of_another_form_or_rank_miss_but_the_ranks_of_mla_share(sidecar, start):
    written = start(sidecar, rank=(0, 2)).write(prompt(2))
    assert start(sidecar, rank=(0, 2)).read(prompt(2)) == written
    for other in [
        {"rank": (1, 2)},
        {"rank": (0, 4)},
        {"hicache_mem_layout": "page_first_direct"},
        {"dtype": torch.bfloat16},
        {"kv_cache_dtype": "fp8_e5m2"},
        {"quantization": "awq"},
        {"revision": "later"},
        {"weight_version": "2"},
        {"json_model_override_args": '{"rope_parameters": {"rope_type": "yarn", "factor": 4.0}}'},
        {"context_length": 4096},
        {"own": {"model_id": "retrained"}},
    ]:
        assert start(sidecar, **{"rank": (0, 2)} | other).read(prompt(2)) is None, other
    written = start(sidecar, mla=True, rank=(0, 2)).write(prompt(2))
    assert written and start(sidecar, mla=True, rank=(1, 2)).read(prompt(2)) == written


def test_harmless_changes_keep_the_pages_and_other_weights_or_variables_miss(sidecar, start, tmp_path, monkeypatch):
    written, copy = start(sidecar).write(prompt(2)), checkpoint(tmp_path)
    (tmp_path / "training_args.bin").write_text("stray")
    monkeypatch.setenv("SGLANG_SERVICE_HOST", "127.0.0.1")
    for harmless in [
        {"model_path": copy, "served_model_name": "other", "port": 1, "mem_fraction_static": 0.5},
        {"speculative_algorithm": "NGRAM", "speculative_num_draft_tokens": 4},
    ]:
        assert start(sidecar, **harmless).read(prompt(2)) == written, harmless
    assert start(sidecar, model_path=checkpoint(tmp_path, "trained")).read(prompt(2)) is None
    monkeypatch.setenv("SGLANG_ADDED_LATER", "1")
    assert start(sidecar).read(prompt(2)) is None


def test_weights_that_cannot_be_seen_need_a_model_id(sidecar, start, tmp_path):
    for unseen in {"model_path": str(tmp_path)}, {"load_format": "remote"}:
        with pytest.raises(Exception, match="cannot tell which weights .*model_id"):
            start(sidecar, **unseen)
    written = start(sidecar, model_path=str(tmp_path), own={"model_id": "step 1"}).write(prompt(2))
    assert written and start(sidecar, model_path=str(tmp_path), own={"model_id": "step 1"}).read(prompt(2)) == written


def test_each_setting_of_this_sglang_is_classified():
    _, arguments, in_model = map(str.split, Path(__file__).with_name("sglang_counted.txt").read_text().split("\n\n"))
    assert not settings.HARMLESS_ARGUMENTS.intersection(arguments)
    reviewed = {f"ServerArgs.{each}" for each in (*settings.HARMLESS_ARGUMENTS, *arguments)}
    assert identity.unclassified([ServerArgs], reviewed) == []
    assigned = set(
        re.findall(r"self\.(\w+)(?:: [^=\n]+)? = ", inspect.getsource(ModelConfig))
    )  # It declares no fields.
    assert {each for each in assigned if f"ModelConfig.{each}" not in settings.HARMLESS_IN_MODEL_CONFIG} <= set(
        in_model
    )


def test_a_prefix_ends_where_its_window_is_stored(sidecar, neighbour, start):
    writer, reader = start(sidecar, window=True), start(sidecar, window=True)
    short, long = writer.write(prompt(4), window=2), writer.write(prompt(8), window=2)
    assert reader.read(prompt(7), window=2) == short
    assert reader.read(prompt(3), window=2) is None
    whole = [short[0] + long[0][4:], long[1]]
    assert reader.read(prompt(9), window=2) == whole
    far = start(neighbour, window=True)
    assert far.read(prompt(7), window=2) == short
    assert objects(neighbour, "sglang/") == objects(sidecar, "sglang/") // 2
    assert far.read(prompt(9), window=2) == whole


def test_each_rank_of_an_mla_model_stores_its_part_of_an_mha_draft(sidecar, start):
    ranks = [{"mla": True, "draft": True, "rank": (rank, 2)} for rank in range(2)]
    (latent, first), (_, second) = (start(sidecar, **each).write(prompt(3), window=3) for each in ranks)
    assert [start(sidecar, **each).read(prompt(3), window=3) for each in ranks] == [[latent, first], [latent, second]]


@pytest.mark.parametrize("layout", ["page_first", "page_first_direct", "layer_first"])
def test_a_prefix_with_more_objects_than_one_call_takes_hits_whole(start, monkeypatch, layout):
    """As many pages as a million tokens have at 64 a page."""
    pages = 1 << 14
    monkeypatch.setitem(globals(), "TOKENS", pages * PAGE)
    with kvside.Sidecar("64MiB", flags=["--max-objects=200000"]) as sidecar:
        engine = start(sidecar, hicache_mem_layout=layout, rank=(7, 8))
        written = engine.write(prompt(pages))
        assert written and engine.read(prompt(pages)) == written


def test_it_goes_on_while_the_sidecar_is_down_and_clears_only_while_it_is_up(sidecar, start):
    engine = start(sidecar, own={"timeout": 1})
    written = engine.write(prompt(3))
    sidecar.stop(signal.SIGKILL)
    late = start(sidecar, own={"timeout": 1})
    assert engine.read(prompt(3)) is None and engine.write(prompt(2, 100)) is None
    with pytest.raises(kvside.DeadlineError):
        engine.controller.storage_backend.clear()
    sidecar.start()
    for each in engine, late:
        wait_until(lambda each=each: each.read(prompt(3)))
        assert each.read(prompt(3)) == written
    engine.controller.storage_backend.clear()
    assert late.read(prompt(3)) is None


def test_cleared_pages_do_not_come_back_from_a_peer(sidecar, neighbour, start):
    old, engine, other = start(sidecar).write(prompt(3)), start(neighbour), start(neighbour)
    assert engine.read(prompt(3)) == other.read(prompt(3)) == old
    engine.controller.storage_backend.clear()
    neighbour.stop(signal.SIGKILL)
    neighbour.start()
    assert [each.read(prompt(3)) for each in (engine, other, start(neighbour))] == [None] * 3
    new = engine.write(prompt(3))
    assert engine.read(prompt(3)) == new != old


def test_a_damaged_page_is_a_miss_and_is_stored_anew(sidecar, start):
    engine = start(sidecar)
    page = torch.tensor(engine.write(prompt(3))[0][1], dtype=torch.float16)
    with (sidecar.dir / "arena").open("r+b") as file, mmap.mmap(file.fileno(), 0) as arena:
        arena[arena.find(page[:16].numpy().tobytes())] ^= 1
    assert engine.read(prompt(3)) is None
    engine.write(prompt(3))
    assert len(engine.read(prompt(3))[0]) == 3


def test_a_pool_with_no_bytes_still_says_which_pages_are_stored(sidecar, start):
    pool = LogicalHostPool(64, PAGE)
    backend = load_backend(start(sidecar).controller.storage_config)
    backend.register_mem_pool_host(pool)
    assert backend.batch_set_v1(["a", "b"], pool.alloc(2 * PAGE)) == [True, True]
    assert backend.batch_get_v1(["a", "b", "c"], pool.alloc(3 * PAGE)) == [True, True, False]
    backend.close()


def test_a_wrong_configuration_is_refused_by_name(sidecar, start):
    config = start(sidecar).controller.storage_config
    for change, cause in [
        ({"interface_v1": 0}, "interface_v1"),
        ({"kvside": {"directory": "x"}}, "no option 'directory'"),
        ({"kvside": {"timeout": "5"}}, "timeout must be a number"),
    ]:
        with pytest.raises(kvside.InvalidError, match=cause):
            load_backend(replace(config, extra_config=config.extra_config | change))
