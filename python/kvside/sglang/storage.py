"""Moves HiCache's pages between its host pools and the arena."""

import ctypes
import threading
from collections.abc import Callable, Sequence
from dataclasses import replace
from typing import Any, NoReturn, TypeAlias

import torch
from sglang.srt.mem_cache.hicache_storage import (
    HiCacheStorage,
    HiCacheStorageConfig,
    HiCacheStorageExtraInfo,
    PoolHitPolicy,
    PoolName,
    PoolTransfer,
    PoolTransferResult,
)
from sglang.srt.mem_cache.hybrid_cache.hybrid_cache_controller import HybridCacheController
from sglang.srt.mem_cache.pool_host.mha import MHATokenToKVPoolHost
from sglang.srt.mem_cache.pool_host.page_interleave import PageInterleaveHostPool

from .._hints import PeerOptions
from .._shelves import Shelf, Store, held_by_caller
from ..errors import InvalidError
from ..identity import Facts, Identity, facts_of
from .hints import Hinter
from .watch import Use, namer

Extra: TypeAlias = HiCacheStorageExtraInfo | None


class KvsideStorage(HiCacheStorage):
    """Each host pool has a namespace, and a page is as many objects as it has runs of contiguous bytes.

    While the engine's KV has no name, as between an update of the weights and a flush, each call misses.
    """

    rank_keyed_mha_drafts = True  # Has each rank of an MLA model write its own part of an MHA draft's pool.

    def __init__(self, config: HiCacheStorageConfig, _: object = None) -> None:
        if not config.extra_config.get("interface_v1"):
            raise InvalidError('kvside needs "interface_v1": 1 in --hicache-storage-backend-extra-config')
        if getattr(config, "unified_suffixes", None) or getattr(config, "unified_pool_plans", None):
            raise InvalidError("kvside does not support --hicache-storage-key-scheme unified")
        options = PeerOptions.parse(config.extra_config.get("kvside", {}))
        self._config, self._name_now = config, namer(options.model_id)
        self._store = Store("sglang", options)
        self._hinter = Hinter(self._store, options, lambda: self._all_shelves("read"))
        self._pools: dict[PoolName, Any] = {}
        self._forms: dict[PoolName, tuple[Facts, str, int]] = {}  # A pool's facts, its part, and the pieces of a page.
        self._lock = threading.Lock()
        self._name: Identity | None = None
        self._shelves: dict[PoolName, Shelf] = {}  # Those of `_name`.
        self._uncleared: set[str] = set()

    def register_mem_pool_host(self, mem_pool_host: Any) -> None:
        super().register_mem_pool_host(mem_pool_host)
        self.register_mem_host_pool_v2(mem_pool_host, PoolName.KV)

    def register_mem_host_pool_v2(self, host_pool: Any, host_pool_name: PoolName) -> None:
        super().register_mem_host_pool_v2(host_pool, host_pool_name)
        if isinstance(host_pool, PageInterleaveHostPool):
            raise InvalidError("kvside does not support a KV cache whose pages are interleaved between ranks")
        config = self._config
        sizes = [len(each) for each in _buffers(host_pool, torch.arange(host_pool.page_size), 1)]
        is_sharded = host_pool_name == PoolName.MAMBA or isinstance(host_pool, MHATokenToKVPoolHost)
        is_shared = getattr(config, "is_rank_replicated", config.is_mla_model) and not is_sharded
        if is_sharded and host_pool_name != PoolName.KV and not hasattr(HiCacheStorage, "rank_keyed_mha_drafts"):
            _save_on_each_rank(host_pool_name)
        form = {
            "class": type(host_pool).__name__,
            "layout": host_pool.layout,
            "format": host_pool.storage_format_tag,
            "dtype": host_pool.dtype,
            "page_tokens": host_pool.page_size,
            "piece_bytes": sizes,
            "first_layer": host_pool.start_layer if config.pp_size > 1 else 0,
        }
        ranks = {
            "": (0, 1) if is_shared else (config.tp_rank, config.tp_size),
            "pp": (config.pp_rank, config.pp_size),
            "cp": (config.attn_cp_rank, config.attn_cp_size),
            "dcp": (config.dcp_rank, config.dcp_size),
        }
        shard = [f"{kind}{rank}of{size}" for kind, (rank, size) in ranks.items() if size > 1]
        self._pools[host_pool_name] = host_pool
        self._forms[host_pool_name] = facts_of(form, "pool"), "-".join([str(host_pool_name), *shard]), len(sizes)

    def consumes_kv_hints(self) -> bool:
        return True

    def exists(self, key: str) -> bool:
        return self.batch_exists([key]) == 1

    def batch_exists(self, keys: list[str], extra_info: Extra = None) -> int:
        """It pulls nothing, since the other ranks and pools may cut the hit short."""
        shelf = self._shelf(PoolName.KV, "read")
        self._hinter.look(keys, extra_info)
        return shelf.count_leading(keys) if shelf else 0

    def batch_exists_v2(
        self, keys: list[str], pool_transfers: list[PoolTransfer] | None = None, extra_info: Extra = None
    ) -> PoolTransferResult:
        keys = keys[: self.batch_exists(keys, extra_info)]
        pool_hits = {PoolName.KV: len(keys)}
        lengths = set(range(1, len(keys) + 1))
        for transfer in pool_transfers or ():
            usable = self._usable_lengths(keys, transfer)
            pool_hits[transfer.name] = max(usable, default=0)
            lengths.intersection_update(usable)
        return PoolTransferResult(max(lengths, default=0), pool_hits, sorted(lengths))

    def batch_get_v1(self, keys: list[str], host_indices: torch.Tensor, extra_info: Extra = None) -> list[bool]:
        return self._get(PoolTransfer(PoolName.KV, host_indices, keys=keys), extra_info)

    def batch_set_v1(self, keys: list[str], host_indices: torch.Tensor, extra_info: Extra = None) -> list[bool]:
        return self._set(PoolTransfer(PoolName.KV, host_indices, keys=keys), extra_info)

    def batch_get_v2(self, transfers: list[PoolTransfer], extra_info: Extra = None) -> dict[str, list[bool]]:
        return _for_each(self._get, transfers, extra_info)

    def batch_set_v2(self, transfers: list[PoolTransfer], extra_info: Extra = None) -> dict[str, list[bool]]:
        return _for_each(self._set, transfers, extra_info)

    def get(self, *_: object, **__: object) -> NoReturn:
        raise NotImplementedError("with interface_v1, SGLang moves pages only by their indices in a host pool")

    set = batch_get = batch_set = get

    def clear(self) -> None:
        """Empties the namespaces of the present weights, and of all earlier ones that this engine has used."""
        present = {shelf.name for shelf in self._all_shelves("clear")}
        for name in present | self._uncleared:
            self._store.clear(name)
        self._uncleared &= present

    def close(self) -> None:
        self._store.close()

    def _all_shelves(self, use: Use) -> list[Shelf]:
        return [shelf for pool in self._pools if (shelf := self._shelf(pool, use))]

    def _shelf(self, pool: PoolName, use: Use) -> Shelf | None:
        if not (name := self._name_now(use)):
            return None
        with self._lock:
            if name is not self._name:
                self._name, self._shelves = name, {}
            if pool not in self._shelves:
                form, part, pieces = self._forms[pool]
                identity = replace(
                    name, facts={**name.facts, **form, "model_id": repr(self._store.options.model_id)}, part=part
                )
                self._shelves[pool] = Shelf(self._store, identity, pieces)
                self._uncleared.add(identity.namespace)
            return self._shelves[pool]

    def _usable_lengths(self, keys: list[str], transfer: PoolTransfer) -> Sequence[int]:
        if not (shelf := self._shelf(transfer.name, "read")):
            return []
        if transfer.hit_policy == PoolHitPolicy.ALL_PAGES:
            return range(1, shelf.count_leading(keys) + 1)
        if transfer.hit_policy != PoolHitPolicy.TRAILING_PAGES:
            raise InvalidError(f"kvside does not support the hit policy {transfer.hit_policy}")
        window = max(len(transfer.keys or ()), 1)
        lengths, run = [], 0
        for length, is_stored in enumerate(shelf.find(keys), 1):
            run = run + 1 if is_stored else 0
            if run >= min(window, length):
                lengths.append(length)
        return lengths

    def _get(self, transfer: PoolTransfer, _: Extra) -> list[bool]:
        if not (shelf := self._shelf(transfer.name, "read")):
            return [False] * len(transfer.keys)
        found = shelf.lock(transfer.keys, each=not _is_chain(transfer))
        return found.read(self._buffers_of(transfer))

    def _set(self, transfer: PoolTransfer, extra: Extra) -> list[bool]:
        if not (shelf := self._shelf(transfer.name, "write")):
            return [False] * len(transfer.keys)
        parent = extra.prefix_keys[-1] if extra and extra.prefix_keys else None
        if transfer.name == PoolName.KV:
            self._hinter.write(transfer.keys, parent)
        # A page that was declined would make its other parts useless, and those after it unless they name their parent.
        is_whole = len(self._pools) == 1 and self._forms[transfer.name][1] == str(transfer.name)
        optional = is_whole and extra is not None and extra.prefix_keys is not None
        return shelf.put(transfer.keys, self._buffers_of(transfer), parent, _is_chain(transfer), optional)

    def _buffers_of(self, transfer: PoolTransfer) -> list[Any]:
        buffers = _buffers(self._pools[transfer.name], transfer.host_indices, len(transfer.keys))
        if len(buffers) != len(transfer.keys) * self._forms[transfer.name][2]:
            raise InvalidError(f"{len(transfer.host_indices)} indices of {transfer.name} for {len(transfer.keys)} keys")
        return buffers


def _save_on_each_rank(pool: PoolName) -> None:
    """Under an MLA model, SGLang 0.5 has only the first rank write, although each has its own part of an MHA draft."""
    if controller := held_by_caller(HybridCacheController):
        by_default = controller.should_backup
        controller.should_backup = lambda transfer: transfer.name == pool or by_default(transfer)


def _is_chain(transfer: PoolTransfer) -> bool:
    return bool(transfer.hit_policy == PoolHitPolicy.ALL_PAGES)


def _for_each(
    move: Callable[[PoolTransfer, Extra], list[bool]], transfers: list[PoolTransfer], extra: Extra
) -> dict[str, list[bool]]:
    return {each.name: move(each, extra) if each.keys else [] for each in transfers}


def _buffers(pool: Any, indices: torch.Tensor, pages: int) -> list[Any]:
    runs = pool.get_page_buffer_meta(indices)
    if runs is None:  # The pool only numbers the pages of others, so a byte marks each as stored.
        return [bytearray(1) for _ in range(pages)]
    return [(ctypes.c_char * size).from_address(address) for address, size in zip(*runs, strict=True) if size]
