"""Cuts a request's KV into the pieces that are stored as objects. docs/engines.md has the reasons.

A unit is the smallest piece: one of the engine's blocks, or 16 tokens of it. A dense group needs all its tokens, and
stores most of them in chunks of several units. A sparse group needs only a window or a state, and stores single units.
"""

import math
from dataclasses import dataclass
from typing import Any, NamedTuple

from vllm.config import VllmConfig
from vllm.v1.core.kv_cache_manager import KVCacheManager

from .specs import is_compressed, is_state, served_groups, window_of

HEAD_CHUNKS = 4  # A prompt's first tokens go unit by unit, since short prompts branch anywhere.
CHECKPOINT_SHARE = 8  # The windows inside a prompt take at most this fraction of the bytes of its dense groups.


class Piece(NamedTuple):
    group: int
    start: int
    end: int


@dataclass(frozen=True)
class Group:
    """One of vLLM's KV cache groups. Sizes are in tokens."""

    number: int
    manager: Any
    block: int
    unit: int
    chunk: int
    window: int  # The most that it attends to. It is 0 for a dense group, and one block for a state.
    is_state: bool

    def units(self, start: int, end: int) -> list[Piece]:
        """Those with a token in the range. The last may be partly filled."""
        firsts = range(start - start % self.unit, end, self.unit)
        return [Piece(self.number, first, min(first + self.unit, end)) for first in firsts]

    def floor(self, tokens: int) -> int:
        """Rounds down to where a piece of the grid begins."""
        return tokens - tokens % (self.unit if tokens < HEAD_CHUNKS * self.chunk else self.chunk)

    def grid(self, start: int, end: int) -> list[Piece]:
        """The whole pieces that a dense group stores of a long prompt, from the one that `start` lies in."""
        start, end, head = self.floor(start), self.floor(end), HEAD_CHUNKS * self.chunk
        chunks = [Piece(self.number, first, first + self.chunk) for first in range(max(start, head), end, self.chunk)]
        return self.units(start, min(end, head)) + chunks


class Geometry:
    def __init__(self, config: VllmConfig, manager: KVCacheManager, units: dict[int, int], chunk_tokens: int) -> None:
        """`units` has the number of units in a block of each group."""
        cache, managers = manager.kv_cache_config, manager.coordinator.single_type_managers
        self.groups: dict[int, Group] = {}
        for number, described in served_groups(cache).items():
            own, has_state = managers[number], is_state(described)
            slides = own.get_num_skipped_tokens(config.model_config.max_model_len)
            window = own.block_size if has_state else window_of(described) if slides else 0
            unit = own.block_size // units[number]
            chunk = unit * max(chunk_tokens // unit, 1)
            self.groups[number] = Group(number, own, own.block_size, unit, chunk, window, has_state)
        self.dense = [group for group in self.groups.values() if not group.window]
        self.sparse = [group for group in self.groups.values() if group.window]
        self.has_states = any(group.is_state for group in self.sparse)
        # A draft model's KV at a position depends on this many tokens beyond it.
        self.lookahead: int = max(getattr(config, "num_hash_lookahead_tokens", 0), config.num_prefill_lookahead_tokens)
        self.alignment = math.lcm(*(group.block for group in self.groups.values()))
        # Whether the engine can go on from the middle of a block.
        self.has_partial_blocks = len(self.groups) == len(managers) and not (
            self.has_states or any(map(is_compressed, cache.kv_cache_groups))
        )

    def known(self, tokens: int) -> int:
        """How many of a request's tokens have a KV that no later token changes."""
        return max(tokens - self.lookahead, 0)

    def loadable(self, tokens: int) -> int:
        """The engine computes the last token itself, to sample from it."""
        return max(tokens - max(self.lookahead, 1), 0)

    def align(self, tokens: int) -> int:
        """Rounds down to where every group has whole blocks."""
        return tokens - tokens % self.alignment

    def to_hand_over(self, prompt_tokens: int) -> int:
        tokens = self.loadable(prompt_tokens)
        return tokens if self.has_partial_blocks else self.align(tokens)

    def first_needed(self, group: Group, end: int) -> int:
        """Where the first block begins that the group needs to go on from `end`."""
        first: int = group.manager.get_num_skipped_tokens(end)
        if not self.dense:
            # Chunked layers need no block at the start of a chunk, but a hit must rest on something that is stored.
            first = min(first, end - 1)
        return max(first - first % group.block, 0)

    def windows(self, start: int, end: int) -> list[Piece]:
        """What the sparse groups of an engine that has `start` tokens must load to go on from `end`."""
        return [each for group in self.sparse for each in group.units(max(start, self.first_needed(group, end)), end)]

    def bytes_between(self, start: int, end: int, unit_bytes: dict[int, int]) -> int:
        """The size of a hit."""
        firsts = {group: max(start, self.first_needed(group, end)) for group in self.groups.values()}
        return sum(-((first - end) // group.unit) * unit_bytes[group.number] for group, first in firsts.items())

    def checkpoint_interval(self, unit_bytes: dict[int, int]) -> int:
        """The tokens between two points inside a prompt whose windows are stored."""
        windows = sum((each.window + each.block) / each.unit * unit_bytes[each.number] for each in self.sparse)
        per_token = sum(unit_bytes[each.number] / each.unit for each in self.dense or self.sparse)
        return self.align(int(CHECKPOINT_SHARE * windows / per_token)) + self.alignment
