"""The scheduler's half: finds each request's prefix, and plans the loads and saves.

Every load ends before its request runs. So no step computes from a load that failed, and none stores what came of one.

vLLM keeps its KV through a change of the weights, in running requests and in its prefix cache. What it computes on top
of that belongs to neither version, so such a request loads and saves nothing until it starts again from no blocks.
"""

import hashlib
import itertools
import time
from dataclasses import dataclass
from enum import Enum, auto
from typing import Any

from vllm.config import VllmConfig
from vllm.v1.core.kv_cache_manager import KVCacheBlocks, KVCacheManager
from vllm.v1.core.sched.output import SchedulerOutput
from vllm.v1.outputs import KVConnectorOutput
from vllm.v1.request import Request

from ..identity import Identity
from .blocks import SALT_BYTES, Geometry
from .events import Offer, Offers, Reporter
from .handover import Handover, Links, is_decoded_elsewhere
from .identity import machine, media_is_named_by_request
from .locks import Lock, Locks
from .messages import Adapter, Load, Save, Saved, Shard, Step
from .metrics import Counts
from .session import log
from .settings import Settings
from .watch import Watch
from .worker import Worker

RETRY_SECONDS = 0.005, 0.2  # The first and the longest pause between the locks of a handover.
UNREADY_SECONDS = 1.0  # How long a worker's word that it cannot copy holds, if no step follows.
MODEL_NAME_MAX = 200  # Characters, which leaves a namespace's name within its limit.


class Phase(Enum):
    """A request passes these in order. One that is pre-empted, or whose load fails, goes back to LOOKING."""

    NEW = auto()  # Its weights and its adapter have yet to be named.
    LOOKING = auto()  # It waits for room for a lock, for the lock, or for a prefill engine.
    MATCHED = auto()  # Its hit is known, and may be empty. It waits for vLLM's blocks.
    LOADING = auto()
    COMPUTING = auto()


@dataclass
class State:
    request: Request
    turn: int
    phase: Phase = Phase.NEW
    adapter: Adapter | None = None
    weights: str | None = None
    salt: bytes = b""
    version: str | None = None  # Names the weights and the adapter that all its KV is from. With None it goes uncached.
    is_mixed: bool = False  # Whether it builds on what vLLM has cached of another version.
    handover: Handover | None = None
    handover_began: float = 0
    not_before: float = 0
    lock: Lock | None = None
    start: int = 0  # The tokens that the engine had, when it last asked.
    end: int = 0  # From MATCHED on, how many it would have after a load.
    has_failed: bool = False
    was_bypassed: bool = False
    saved: int = 0
    tail: int = 0  # The tokens to hand over, until their partial block is saved.
    handed_over: int = 0

    @property
    def is_cached(self) -> bool:
        return self.version is not None and not self.is_mixed


class Scheduler:
    def __init__(self, config: VllmConfig, manager: KVCacheManager, workers: list[Shard], counts: Counts) -> None:
        if any(worker.machine != machine() for worker in workers):
            raise ValueError("kvside does not support workers on another machine than their scheduler")
        self._config, self._manager, self._counts = config, manager, counts
        self._settings = Settings.of(config)
        self._geometry = Geometry(config, manager)
        self._workers = len(workers)
        shards = self._shards = [shard for _, shard in sorted({worker.index: worker for worker in workers}.items())]
        self._locks = Locks(self._settings, shards, self._geometry.is_one_chain())
        self._links = Links(self._settings)
        self._turns = itertools.count()
        self._states: dict[str, State] = {}
        self._step = Step(0)
        self._unready_until = 0.0
        # By step: the workers yet to end, and the blocks that they read. A reference of ours keeps vLLM from reusing
        # those, whatever becomes of their request. It would also fail a reset of vLLM's cache, so we hold it only
        # while there are requests: with none, no block is handed out.
        self._saving: dict[int, tuple[int, list[Any]]] = {}
        reports = config.kv_events_config and config.kv_events_config.enable_kv_cache_events
        self.reporter = Reporter(self._settings, shards, self._geometry, manager) if reports else None
        self._unreported: dict[int, Offers] = {}  # By the step that saves them.
        self._watch = Watch(config, self._settings.model_id, self._void_reports)
        self._weights: str | None = None
        self._settle()

    def close(self) -> None:
        self._watch.close()
        self._locks.session.close()
        if self.reporter:
            self.reporter.close()

    def add(self, request: Request) -> None:
        if not self._states:
            for _, read in self._saving.values():
                self._manager.block_pool.touch(read)
            self._watch.end_idleness()
        state = self._states[request.request_id] = State(request, next(self._turns))
        state.tail = self._geometry.loadable(request.num_prompt_tokens) if is_decoded_elsewhere(request) else 0

    def match(self, request: Request, computed: int) -> int | None:
        """How many tokens a load would add, or None if that is not known yet. vLLM asks again in every step."""
        state = self._states[request.request_id]
        self._settle()
        if state.phase in (Phase.NEW, Phase.COMPUTING) or state.weights != self._weights:
            self._identify(state)
        state.is_mixed = self._builds_on_other_weights(state, computed)
        may_load = self._config.kv_transfer_config.is_kv_consumer and not _skips_reading(request)
        if not may_load or not state.is_cached or state.has_failed:
            return 0
        if computed != state.start:
            if computed < state.start:  # vLLM has evicted blocks that the lock left out.
                self._release(state)
            state.start, state.phase = computed, Phase.LOOKING
        if state.phase is Phase.LOOKING:
            if (end := self._look(state)) is None:
                return None
            state.end, state.phase = end, Phase.MATCHED
        return state.end - computed

    def admit(self, request: Request, blocks: KVCacheBlocks, tokens: int) -> None:
        state = self._states[request.request_id]
        self._counts.add("bypassed_requests", state.was_bypassed)
        state.handover, state.was_bypassed = None, False
        state.phase = Phase.LOADING if tokens else Phase.COMPUTING
        self._note(state)
        if not tokens:
            self._release(state)
            return
        assert state.lock and state.lock.held
        lease = self._locks.share(state.lock)
        load = Load(request.request_id, self._locks.namespaces, state.adapter, lease, state.lock.keys, {})
        state.end = state.start + tokens
        for group, index in self._geometry.needed(state.start, state.end):
            if (block := blocks.blocks[group][index]).is_null:
                continue
            keys, targets = load.groups.setdefault(group, ([], []))
            # vLLM may take less than was offered, and a window may lack blocks there. No such key fails the load.
            keys.append(state.lock.held.get((group, index), len(state.lock.keys)))
            targets.append(block.block_id)
        self._step.loads.append(load)
        if self.reporter:
            self.reporter.offer(self._offers(state, 0, state.end))
        self._counts.add("hit_tokens", tokens)
        self._counts.add("peer_hit_tokens", self.tokens_from_peers(request, tokens))

    def tokens_from_peers(self, request: Request, tokens: int) -> int:
        lock = self._states[request.request_id].lock
        return round(tokens * lock.peer_share) if lock else 0

    def plan(self, output: SchedulerOutput) -> Step:
        if self._states:
            self._settle()
        for request_id in output.num_scheduled_tokens:
            state = self._states[request_id]
            state.is_mixed |= state.weights != self._weights
            self._note(state)
            if state.adapter and state.is_cached:
                self._step.adapters.add(state.adapter)
        if self._config.kv_transfer_config.is_kv_producer and self._is_cache_usable():
            read: list[Any] = []
            for request_id, tokens in output.num_scheduled_tokens.items():
                self._plan_saves(self._states[request_id], tokens, read)
            if read:
                self._manager.block_pool.touch(read)
                self._saving[self._step.number] = self._workers, read
        self._locks.next_step()
        self._watch.next_step()
        step, self._step = self._step, Step(self._step.number + 1)
        return step

    def is_saving(self) -> bool:
        return bool(self._saving)

    def update(self, output: KVConnectorOutput) -> None:
        for request_id in output.finished_recving or ():
            if (state := self._states.get(request_id)) and state.phase is Phase.LOADING:
                self._end_load(state, request_id in output.failed_recving)
        self._unready_until = 0.0
        if isinstance(output.kv_connector_worker_meta, Saved):
            if output.kv_connector_worker_meta.is_unready:
                self._unready_until = time.monotonic() + UNREADY_SECONDS
            for adapter in output.kv_connector_worker_meta.swapped:
                self._distrust(adapter)
            for number, ended in output.kv_connector_worker_meta.workers.items():
                workers, read = self._saving.pop(number)
                if workers > ended:
                    self._saving[number] = workers - ended, read
                    continue
                if self._states:
                    self._manager.block_pool.free_blocks(reversed(read))
                if self.reporter:
                    self.reporter.offer(self._unreported.pop(number, {}))

    def finish(self, request: Request) -> dict[str, Any] | None:
        state = self._states.pop(request.request_id)
        self._release(state)
        if not self._states:
            for _, read in self._saving.values():
                self._manager.block_pool.free_blocks(reversed(read))
        if state.version is None or state.is_mixed or not state.handed_over:
            return None
        return Handover(state.version, state.handed_over, self._locks.address).params()

    def _is_cache_usable(self) -> bool:
        return self._locks.session.up and time.monotonic() >= self._unready_until

    def _settle(self) -> None:
        """Moves to the namespaces of the weights as they are now."""
        self._watch.settle()
        if self._watch.weights == self._weights:
            return
        self._weights = weights = self._watch.weights
        self._locks.rename([self._identity(shard, weights) for shard in self._shards] if weights else [])
        self._watch.ask(Worker.rename, self._locks.namespaces)
        self._void_reports()

    def _identity(self, shard: Shard, weights: str) -> Identity:
        model, facts = self._config.model_config, shard.facts | {"weights": weights}
        if model_id := self._settings.model_id:
            facts["model_id"] = model_id
        notes = {"model": str(model.model), "served_as": str(model.served_model_name)}
        return Identity("vllm", (model_id or shard.model)[:MODEL_NAME_MAX], facts, shard.part, notes)

    def _void_reports(self) -> None:
        if self.reporter:
            self._unreported.clear()
            self.reporter.void(self._locks.namespaces)

    def _identify(self, state: State) -> None:
        """For a request that has no blocks."""
        request, before = state.request, state.version
        state.phase, state.weights, state.version = Phase.LOOKING, self._weights, None
        state.adapter = self._watch.adapter(request.lora_request) if request.lora_request else None
        if request.lora_request and not state.adapter:
            log.warning_once("kvside: not caching an adapter that cannot be read, or was written to in memory")
        elif request.mm_features and media_is_named_by_request(self._config):
            log.warning_once("kvside: not caching multimodal prompts, which vLLM does not hash with both caches off")
        elif self._weights:
            state.salt = _digest(*state.adapter.names) if state.adapter else _digest()
            state.version = _digest(state.salt.hex(), *self._locks.namespaces).hex()
        if state.version != before:
            self._release(state)
            state.saved, state.handed_over, state.has_failed = 0, 0, False
            most = self._geometry.loadable(request.num_prompt_tokens)
            state.handover = Handover.of(request, state.version, most) if state.version else None

    def _builds_on_other_weights(self, state: State, computed: int) -> bool:
        request, blocks, media = state.request, self._watch.blocks, self._watch.media
        source = _source(request)
        if (computed or self._geometry.hides_short_hits) and not blocks.has_only(source, state.version):
            return True
        return bool(request.mm_features) and not (
            media.has_only((), state.weights) and media.has_only(source, state.version)
        )

    def _note(self, state: State) -> None:
        """What a request computes or loads stays in vLLM's own caches."""
        source = _source(state.request)
        self._watch.blocks.note(source, state.version if state.is_cached else None)
        if state.request.mm_features:
            self._watch.media.note((), self._weights)
            self._watch.media.note(source, state.version if state.weights == self._weights else None)

    def _distrust(self, adapter: Adapter) -> None:
        for ledger in self._watch.blocks, self._watch.media:
            ledger.note(adapter.source[1:], None)
        for state in self._states.values():
            if state.adapter == adapter:
                state.is_mixed, state.saved = True, 0
                if state.phase in (Phase.LOOKING, Phase.MATCHED):
                    state.phase = Phase.NEW

    def _look(self, state: State) -> int | None:
        geometry = self._geometry
        end = state.handover.tokens if state.handover else geometry.align(geometry.loadable(state.request.num_tokens))
        if end <= state.start:
            return state.start
        if state.lock is None:
            if not self._is_cache_usable():
                state.was_bypassed = True
                return state.start
            state.lock = self._start_lock(state, end)
        if state.lock is None or (held := self._locks.poll(state.lock)) is None:
            return None
        hit = geometry.longest_hit(state.start, end, held)
        if state.handover and hit < end and self._wait_for_prefill(state, state.handover):
            return None
        if hit == state.start:
            self._locks.release(state.lock)
        return hit

    def _start_lock(self, state: State, end: int) -> Lock | None:
        if time.monotonic() < state.not_before or not self._locks.has_room():
            return None
        blocks = (self._geometry.needed if state.handover else self._geometry.between)(state.start, end)
        if not self._locks.has_room(blocks):
            return None
        self._counts.add("locks")
        state.not_before = time.monotonic()
        state.handover_began = state.handover_began or state.not_before
        return self._locks.start(blocks, [self._geometry.key(state.request, state.salt, each, end) for each in blocks])

    def _wait_for_prefill(self, state: State, handover: Handover) -> bool:
        """A prefill engine answers while its last save still runs, and its node may not be a peer yet."""
        waited = state.not_before - state.handover_began
        if waited >= self._settings.timeout or not self._locks.session.up:
            self._counts.add("short_handovers")
            return False
        if not waited:
            self._links.open(self._locks.client, handover.peer)
        self._release(state)
        state.not_before = time.monotonic() + min(max(waited / 2, RETRY_SECONDS[0]), RETRY_SECONDS[1])
        return True

    def _end_load(self, state: State, has_failed: bool) -> None:
        state.phase = Phase.COMPUTING
        if has_failed:
            self._counts.add("failed_loads")
            state.has_failed, state.saved = True, 0
        elif not state.start:
            state.saved = max(state.saved, self._geometry.align(state.end))
        self._release(state)

    def _release(self, state: State) -> None:
        if state.lock:
            self._locks.release(state.lock)
        state.lock = None

    def _plan_saves(self, state: State, scheduled: int, read: list[Any]) -> None:
        if not state.is_cached:
            return
        request, geometry = state.request, self._geometry
        # Beyond these are drafts and placeholders, or a token that the next input of a stream replaces.
        settled = request.num_prompt_tokens if request.resumable else request.num_tokens
        computed = min(request.num_computed_tokens + scheduled, settled)
        if (whole := geometry.align(min(computed, settled - geometry.lookahead))) > state.saved:
            self._save(state, state.saved, whole, read)
            state.saved = whole
        if 0 < state.tail < computed:
            self._save(state, geometry.align(state.tail), state.tail, read)
            state.handed_over, state.tail = state.tail, 0

    def _save(self, state: State, start: int, end: int, read: list[Any]) -> None:
        request, geometry = state.request, self._geometry
        for group, table in enumerate(self._manager.get_blocks(request.request_id).blocks):
            # The blocks that a sliding window has left are null.
            if indices := [index for index in geometry.span(group, start, end) if not table[index].is_null]:
                keys = [geometry.key(request, state.salt, (group, index), end) for index in indices]
                parent = geometry.parent(request, state.salt, (group, indices[0]))
                blocks = [table[index].block_id for index in indices]
                self._step.saves.append(Save(group, keys, blocks, parent, state.turn, state.adapter))
                read += (table[index] for index in indices)
        if self.reporter and read:
            self._unreported.setdefault(self._step.number, {}).update(self._offers(state, start, end))

    def _offers(self, state: State, start: int, end: int) -> Offers:
        """A partial block has no hash that a router would know."""
        request, blocks = state.request, self._geometry.between(start, self._geometry.align(end))
        return {self._geometry.key(request, state.salt, each, end): Offer(request, each) for each in blocks}


def _skips_reading(request: Request) -> bool:
    """As a request for the prompt's log-probabilities does. vLLM 0.35 has the first name."""
    return any(getattr(request, name, False) for name in ("skip_reading_external_kv", "skip_reading_prefix_cache"))


def _source(request: Request) -> tuple[str, str] | None:
    """What vLLM's block hashes know of the adapter."""
    return (request.lora_request.lora_name, request.lora_request.lora_path) if request.lora_request else None


def _digest(*parts: str) -> bytes:
    return hashlib.sha256(" ".join(parts).encode()).digest()[:SALT_BYTES]
