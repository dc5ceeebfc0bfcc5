"""Decides what a request stores, and keeps vLLM from reusing those blocks until the workers have read them."""

from collections.abc import Iterable
from dataclasses import dataclass, field
from typing import Any

from vllm.v1.core.kv_cache_manager import KVCacheManager

from .blocks import Geometry, Group, Piece
from .handover import is_decoded_elsewhere
from .keys import Keys
from .messages import Adapter, Save, Span

TEMPLATE_TOKENS = 16  # A chat template may end the next turn's copy of a prompt differently, within so many tokens.


@dataclass
class Progress:
    """Of one request, in tokens."""

    begun: int = 0  # Where it began to compute.
    dense: int = 0  # Stored so far.
    sparse: int = 0
    state: int = 0  # The last point whose states are stored.
    junctions: set[int] = field(default_factory=set)


@dataclass
class Batch:
    saves: list[Save] = field(default_factory=list)
    blocks: list[Any] = field(default_factory=list)  # Those that the saves read.


class Plan:
    """Adds one request's saves to a batch, each after the save that has its parent."""

    def __init__(
        self, planner: "Planner", batch: Batch, keys: Keys, progress: Progress, turn: int, adapter: Adapter | None
    ) -> None:
        self._planner, self._geometry, self._batch = planner, planner.geometry, batch
        self._keys, self._progress, self._turn, self._adapter = keys, progress, turn, adapter
        self._request = keys.request
        self._prompt = self._geometry.align(self._geometry.known(keys.prompt_tokens))

    def advance(self, end: int) -> None:
        """Stores what has become final up to this aligned point."""
        progress = self._progress
        # vLLM keeps no state from inside an answer, so a model with states could not go on from there.
        end = min(end, self._prompt) if self._geometry.has_states else end
        if end > progress.dense:
            for group in self._geometry.dense:
                self._dense(group, progress.dense, end)
            progress.dense = end
        if end > progress.sparse:
            for group in self._geometry.sparse:
                if not group.is_state:
                    self._windows(group, progress.sparse, end)
            progress.sparse = end

    def end_answer(self) -> None:
        if (end := min(self._progress.dense, self._geometry.align(self._request.num_computed_tokens))) > self._prompt:
            for group in self._geometry.dense:
                self._add(group, group.units(group.floor(end), end))

    def partial_block(self, end: int) -> None:
        for group in self._geometry.groups.values():
            self._add(group, group.units(self._geometry.align(end), end))

    def states(self, offers: Iterable[tuple[int, int, int]]) -> None:
        """Only vLLM knows where a state stands. It gives the group, the block and the number of tokens."""
        planner, progress = self._planner, self._progress
        for number, block, end in offers:
            is_wanted = planner.wants_every_state or end in progress.junctions
            is_wanted = is_wanted or end >= self._prompt - 2 * self._geometry.alignment
            if is_wanted and end == self._geometry.align(end) and end <= self._prompt:
                group = self._geometry.groups[number]
                self._add(group, [Piece(number, end - group.block, end)], [planner.pool.blocks[block]])
                progress.state = max(progress.state, end)

    def first_states(self) -> list[tuple[int, int, int]]:
        """vLLM does not offer the states that a request goes on from, but it notes in each block where they stand."""
        begun, groups = self._progress.begun, [each for each in self._geometry.sparse if each.is_state]
        blocks = [(group, self._table(group)[begun // group.block - 1]) for group in groups if begun >= group.block]
        return [
            (group.number, block.block_id, begun) for group, block in blocks if block.block_hash_num_tokens == begun
        ]

    def _dense(self, group: Group, start: int, end: int) -> None:
        self._add(group, group.grid(start, end))
        # The prompt has left all others inside this chunk. The next one that does so hits up to the same unit.
        begun = self._progress.begun
        branch = group.floor(begun)
        if start < branch + group.chunk <= min(end, self._prompt) and group.floor(branch + group.unit) == branch:
            self._add(group, group.units(branch, begun if begun > branch else branch + group.chunk))
        if start < self._prompt <= end:
            self._add(group, group.units(group.floor(self._prompt), self._prompt))

    def _windows(self, group: Group, start: int, end: int) -> None:
        """Those at checkpoints, and all from the prompt's end on, since an answer may end anywhere."""
        geometry, interval = self._geometry, self._planner.interval
        last = geometry.align(max(geometry.loadable(self._keys.prompt_tokens) - TEMPLATE_TOKENS, 0))
        regular = range(start - start % interval + interval, min(end + group.window + interval, last), interval)
        points = sorted(each for each in {*regular, *self._progress.junctions} if start < each < last)
        table = self._table(group)
        for low, high in [*((each, each) for each in points), (last, end)]:
            low, high = max(start, geometry.first_needed(group, low)), min(high, end)
            while low < high and table[low // group.block].is_null:
                low += group.block
            # The oldest units are the last children, so they go first when the window has moved on.
            self._add(group, group.units(low, high)[::-1] if low < high else [])
            start = max(start, high)

    def _add(self, group: Group, pieces: list[Piece], blocks: list[Any] | None = None) -> None:
        if not pieces:
            return
        start, end = min(pieces[0].start, pieces[-1].start), max(pieces[0].end, pieces[-1].end)
        first = start // group.block
        blocks = blocks or self._table(group)[first : -(-end // group.block)]
        if any(each.is_null for each in blocks):
            return  # The window has left it behind while nothing could be saved.
        span = Span(first * group.block, end, group.block, [each.block_id for each in blocks])
        dense = self._geometry.dense
        parent = self._last_key(group, start) if not group.window else self._last_key(dense[0], end) if dense else b""
        objects = {each: self._keys.of(each) for each in pieces}
        optional = self._planner.may_be_declined and not is_decoded_elsewhere(self._request)
        self._batch.saves.append(Save(objects, span, parent, self._turn, self._adapter, optional))
        self._batch.blocks += blocks

    def _last_key(self, group: Group, end: int) -> bytes:
        """Of the last stored piece of a dense group that ends by this point. What follows is of no use without it."""
        end = min(end, self._prompt) if group.floor(end) <= self._prompt else end
        floor = group.floor(end)
        if floor == group.floor(self._prompt) and (unit_end := end - end % group.unit) > floor:
            return self._keys.of(Piece(group.number, unit_end - group.unit, unit_end))
        return self._keys.of(Piece(group.number, group.floor(floor - 1), floor)) if floor else b""

    def _table(self, group: Group) -> list[Any]:
        table: list[Any] = group.manager.req_to_blocks[self._request.request_id]
        return table


class Planner:
    """A reference of ours keeps vLLM from reusing a block, whatever becomes of its request.

    It would also fail a reset of vLLM's cache, so we hold it only while there are requests: with none, vLLM hands out
    no block.
    """

    def __init__(
        self, geometry: Geometry, manager: KVCacheManager, unit_bytes: dict[int, int], may_be_declined: bool
    ) -> None:
        self.geometry, self.pool, self.may_be_declined = geometry, manager.block_pool, may_be_declined
        self.interval = geometry.checkpoint_interval(unit_bytes)
        # With no interval, vLLM offers the state at the end of each step.
        self.wants_every_state = manager.kv_cache_config.prefix_cache_retention_interval is not None
        self._held: dict[int, list[Any]] = {}
        self._is_paused = True

    def hold(self, batch: Batch) -> None:
        self._held[id(batch)] = batch.blocks
        if not self._is_paused:
            self.pool.touch(batch.blocks)

    def release(self, batch: Batch) -> None:
        blocks = self._held.pop(id(batch))
        if not self._is_paused:
            self.pool.free_blocks(reversed(blocks))

    def pause(self, is_paused: bool) -> None:
        if is_paused != self._is_paused:
            self._is_paused = is_paused
            for blocks in self._held.values():
                self.pool.free_blocks(reversed(blocks)) if is_paused else self.pool.touch(blocks)

    def is_holding(self) -> bool:
        return bool(self._held)
