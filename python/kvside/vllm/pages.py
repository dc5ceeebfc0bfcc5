"""Arranges a worker's cache tensors as objects, in a form that engines of another shape share where that is safe.

An object is a run of units, and a unit has one layer after the other. Where the heads of a layer lie apart, an engine
with another tensor parallelism picks its own out of them. Where a block is a plain list of tokens, a unit has 16 of
them at any block size.
"""

import math
from collections.abc import Iterable
from dataclasses import replace
from typing import Any

import numpy as np
import torch
from vllm.config import VllmConfig
from vllm.v1.kv_cache_interface import KVCacheConfig

from ..device import NO_BLOCK, Gap, Layer
from .blocks import Piece
from .messages import OWN, Span
from .specs import served_groups, traits

UNIT_TOKENS = 16
SPLIT_MAX = 16


class Cache:
    """Of one layer. vLLM gives it as [block, head, token, content], where a kernel's block may be part of a block."""

    def __init__(self, config: VllmConfig, name: str, group: Any, pages: torch.Tensor, parent: Any) -> None:
        self.name, self.pages, (self.spec, *self._policy) = name, pages, traits(group, name)
        self._layer = config.compilation_config.static_forward_context[name]
        self.is_head_major = _is_dense(pages[0, 0]) and getattr(self.spec, "num_head_slots", 0) is None
        self.all_heads = self._count_heads(parent, config.parallel_config.tensor_parallel_size)

    def _count_heads(self, parent: Any, ranks: int) -> int:
        """Over all ranks, or 0 if the model does not say how it spreads them."""
        found = [each for each in (parent.modules() if parent else ()) if hasattr(each, "num_kv_head_replicas")]
        if len(found) != 1 or found[0].tp_size != ranks or getattr(self.spec, "num_head_slots", 0) is not None:
            return 0
        return int(found[0].total_num_kv_heads) if found[0].num_kv_heads == self.pages.size(1) else 0

    def runs_of_a_token(self) -> int:
        """1 if a head lists each token's K and V, 2 if all K and then all V, and otherwise 0."""
        tokens = self.pages.size(2)
        is_plain = self.is_head_major and self.pages.dtype.is_floating_point and self.pages.element_size() > 1
        if not is_plain or tokens % UNIT_TOKENS or self.spec.tokens_per_state != 1:
            return 0
        runs = self._probe(tokens)
        return runs if runs == self._probe(UNIT_TOKENS) else 0

    def _probe(self, tokens: int) -> int:
        """Has the attention backend write one block of a scratch cache."""
        _, heads, _, content = self.pages.shape
        scratch = self.pages.new_zeros(2, heads, tokens, content)
        noise = torch.Generator().manual_seed(0)
        keys, values = (torch.randn(tokens, heads, content // 2, generator=noise).to(scratch) for _ in range(2))
        try:
            slots = torch.arange(tokens, 2 * tokens, device=scratch.device)
            self._layer.impl.do_kv_cache_update(self._layer, keys, values, scratch, slots)
        except Exception:  # Backends differ in their arguments.
            return 0
        for runs, both in (1, torch.stack([keys, values], 2)), (2, torch.cat([keys, values])):
            if torch.equal(scratch[1].flatten(), both.transpose(0, 1).flatten()):
                return runs
        return 0

    def units(self, runs: int) -> torch.Tensor:
        """As [unit, head, run, content]. Only some indices of the first dimension are units."""
        blocks, heads, tokens, content = self.pages.shape
        size = UNIT_TOKENS * content // runs
        count = (blocks - 1) * self.pages.stride(0) // size + tokens // UNIT_TOKENS
        strides = size, self.pages.stride(1), tokens * content // runs, 1
        return self.pages.as_strided((count, heads, runs, size), strides)

    def fact(self, is_by_head: bool, is_cut: bool) -> str:
        """A unit is copied as opaque bytes, so this names all that decides their order."""
        spec, (_, heads, tokens, content) = self.spec, self.pages.shape
        order = sorted(range(1, 4), key=lambda dim: (self.pages.size(dim) > 1) * self.pages.stride(dim))
        if is_by_head:
            spec, heads, order = replace(spec, num_kv_heads=self.all_heads), self.all_heads, []
        if is_cut:
            spec, tokens = replace(spec, block_size=UNIT_TOKENS), UNIT_TOKENS
        backend = self._layer.get_attn_backend().get_name(), getattr(self._layer, "isa", None)
        return " ".join(map(str, [spec, *self._policy, *backend, self.pages.dtype, heads, tokens, content, order]))


class Pages:
    def __init__(self, config: VllmConfig, cache: KVCacheConfig, groups: dict[int, list[Cache]]) -> None:
        parallel, every = config.parallel_config, [each for caches in groups.values() for each in caches]
        ranks, is_context_parallel = parallel.tensor_parallel_size, parallel.decode_context_parallel_size > 1
        self.split, self.other_splits = ranks // cache.kv_tp_replicas, list[int]()
        self.why_apart: dict[str, str] = {}  # By the setting in which engines that share must agree.
        odd = next((each for each in every if not each.all_heads), None)
        if every and not odd and not is_context_parallel:
            self.split = math.gcd(ranks, math.lcm(*(each.all_heads for each in every)))
        odd = odd or next(
            (e for e in every if not e.is_head_major or e.pages.size(1) * self.split != e.all_heads), None
        )
        is_by_head = bool(every) and not odd and not is_context_parallel
        heads = math.gcd(*(each.all_heads for each in every)) if is_by_head else self.split
        if is_by_head:
            self.other_splits = [each for each in range(1, SPLIT_MAX + 1) if heads % each == 0 and each != self.split]
        elif odd and not all(getattr(each.spec, "max_tp_shards", None) == 1 for each in every):
            self.why_apart["tensor parallelism"] = f"the cache of {odd.name} cannot be taken apart by heads"
        self.index = parallel.rank % ranks // (ranks // self.split)

        self.facts = {"split": "by head" if is_by_head else str(self.split)}
        self.layers: list[Layer] = []
        self.unit_bytes: dict[int, int] = {}
        self._layer_numbers: dict[tuple[int, int], list[int]] = {}
        self._places: dict[int, tuple[int, list[int]]] = {}  # The stride of a block, and the offsets of its units.
        # Stages must agree on the units. vLLM zeroes the new blocks of some models, but not those that are loaded.
        may_cut = parallel.pipeline_parallel_size == 1 and not (is_context_parallel or cache.needs_kv_cache_zeroing)
        for number, caches in groups.items():
            strips = self._cut(number, caches, cache.num_blocks) if may_cut else []
            for each in caches:
                self.facts[f"layer.{each.name}"] = f"{number} {each.fact(is_by_head, bool(strips))}"
            if not strips:
                self._places[number] = 1, [0]
                blocks = [each.pages.unflatten(0, (cache.num_blocks, -1)) for each in caches]
                strips = [part for each in blocks for part in each.unbind(1)] if is_by_head else blocks
                if caches and (tokens := caches[0].spec.block_size) != UNIT_TOKENS:
                    why = f"a block of {tokens} tokens of {caches[0].name} cannot be cut"
                    self.why_apart.setdefault("block size", why)
            # A key hits only where every stage has it, so a stage with no layer in a group stores a token object.
            device = every[0].pages.device if every else None
            shape = cache.num_blocks, heads // self.split, 16
            self._add(number, strips or [torch.zeros(shape, dtype=torch.uint8, device=device)])
        self.facts["layer_order"] = " ".join(each.name for each in every)
        self.units = {number: len(offsets) for number, (_, offsets) in self._places.items()}

    def _cut(self, number: int, caches: list[Cache], blocks: int) -> list[torch.Tensor]:
        """Gives nothing unless the group's blocks have several units."""
        if not caches or caches[0].spec.block_size == UNIT_TOKENS:
            return []
        runs = [each.runs_of_a_token() for each in caches]
        if not all(runs):
            return []
        tokens = caches[0].pages.size(2)
        strips = [each.pages if tokens == UNIT_TOKENS else each.units(n) for each, n in zip(caches, runs, strict=True)]
        shapes = {
            (*divmod(e.pages.stride(0), s.stride(0)), e.pages.size(2)) for e, s in zip(caches, strips, strict=True)
        }
        stride, rest, _ = shapes.pop()
        if shapes or rest:
            return []
        kernel_blocks = len(caches[0].pages) // blocks
        offsets = [each * stride + unit for each in range(kernel_blocks) for unit in range(tokens // UNIT_TOKENS)]
        self._places[number] = kernel_blocks * stride, offsets
        return strips

    def _add(self, number: int, strips: list[torch.Tensor]) -> None:
        """The engine waits for no single layer, so all those of a group go in one copy."""
        self.unit_bytes[number] = sum(each[0].numel() * each.element_size() for each in strips)
        views = {OWN: [[part for each in strips for part in _dense_parts(each)]]}
        for split in self.other_splits:
            parts = range(self.index * split // self.split, -(-(self.index + 1) * split // self.split))
            views[split] = [[piece for each in strips for piece in self._heads_in(each, part, split)] for part in parts]
        for split, of_parts in views.items():
            numbers = self._layer_numbers[number, split] = []
            for tensors in of_parts:
                numbers.append(len(self.layers))
                self.layers.append(Layer(tensors, len(self.layers)))

    def _heads_in(self, strip: torch.Tensor, part: int, split: int) -> list[Any]:
        """Where this rank's heads of one layer lie in an object of another split."""
        own, head_bytes = strip.size(1), strip[0, 0].numel() * strip.element_size()
        theirs, first = own * self.split // split, self.index * own
        low, high = max(first, part * theirs), min(first + own, (part + 1) * theirs)
        before, after = Gap((low - part * theirs) * head_bytes), Gap(((part + 1) * theirs - high) * head_bytes)
        heads = _dense_parts(strip[:, low - first : high - first])
        return [each for each in (before, *heads, after) if not isinstance(each, Gap) or each.size]

    def device_groups(self, group: int, split: int) -> list[int]:
        """One for each of `Shard.parts`."""
        return self._layer_numbers[group, split]

    def runs(self, pieces: list[Piece], span: Span) -> tuple[list[int], list[int]]:
        """The device's lengths and blocks for some pieces of one group. Units outside the span are left out."""
        stride, offsets = self._places[pieces[0].group]
        unit = span.block_tokens // len(offsets)
        table = (np.array(span.blocks, np.int64)[:, None] * stride + offsets).ravel()
        table = np.concatenate([[NO_BLOCK], table[: -((span.start - span.end) // unit)], [NO_BLOCK]])
        lengths = [-((start - end) // unit) for _, start, end in pieces]
        # For each unit of each piece, its position in the table.
        firsts = np.array([(each.start - span.start) // unit for each in pieces]) - np.cumsum([0, *lengths[:-1]])
        return lengths, table.take(np.repeat(firsts, lengths) + np.arange(sum(lengths)) + 1, mode="clip").tolist()


def caches_of(
    config: VllmConfig, cache: KVCacheConfig, names: list[list[str]], tensors: dict[str, Any], modules: Iterable[Any]
) -> dict[int, list[Cache]]:
    parents = {id(child): module for module in modules for child in module.children()}
    layers = config.compilation_config.static_forward_context
    return {
        number: [Cache(config, name, group, tensors[name], parents.get(id(layers[name]))) for name in names[number]]
        for number, group in served_groups(cache).items()
    }


def _is_dense(tensor: torch.Tensor) -> bool:
    """Whether it has no gaps, whatever its inner order."""
    return bool(tensor.permute(sorted(range(tensor.dim()), key=tensor.stride, reverse=True)).is_contiguous())


def _dense_parts(strip: torch.Tensor) -> list[torch.Tensor]:
    """Views in which no block has a gap."""
    return [strip] if _is_dense(strip[0]) else [part for each in strip.unbind(1) for part in _dense_parts(each)]
