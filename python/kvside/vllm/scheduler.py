"""The scheduler's half: takes each request through its lookup, its load and its saves.

Every load ends before its request runs. So no step computes from a load that failed, and none stores what came of one.

vLLM keeps its KV through a change of the weights, in running requests and in its prefix cache. What it computes on top
of that belongs to neither version, so such a request loads and saves nothing until it starts again from no blocks.
"""

import hashlib
import itertools
import time
from dataclasses import dataclass, field
from enum import Enum, auto
from typing import Any

from vllm.config import VllmConfig
from vllm.v1.core.kv_cache_manager import KVCacheBlocks, KVCacheManager
from vllm.v1.core.sched.output import SchedulerOutput
from vllm.v1.outputs import KVConnectorOutput
from vllm.v1.request import Request

from ..holds import Source
from .blocks import Geometry
from .events import Offers, Reporter
from .handover import Handover, is_decoded_elsewhere, is_prefilled_elsewhere
from .hints import Hinted, Hinter
from .identity import media_is_named_by_request
from .keys import Keys
from .ledger import Ledger
from .locks import LONG_TOKENS, Lock, Locks
from .messages import OWN, Adapter, Load, Saved, Span, Step
from .metrics import Counts
from .saves import Batch, Plan, Planner, Progress
from .search import Hit, Query
from .session import log
from .settings import Settings
from .shards import Shards
from .watch import Watch
from .worker import Worker, in_worker

RETRY_SECONDS = 0.005, 0.2  # The first and the longest pause between the locks of a handover.
UNREADY_SECONDS = 1.0  # How long a worker's word that it cannot copy holds, if no step follows.


class Phase(Enum):
    """A request passes these in order. One that is pre-empted, or whose load fails, goes back to LOOKING."""

    NEW = auto()  # Its weights and its adapter have yet to be named.
    LOOKING = auto()  # It waits for room for a lock, for the lock, or for a prefill engine.
    MATCHED = auto()  # Its hit is known, and may be empty. It waits for vLLM's blocks.
    LOADING = auto()
    ADMITTED = auto()  # It has its blocks, and has computed nothing yet.
    COMPUTING = auto()


@dataclass
class State:
    request: Request
    turn: int
    phase: Phase = Phase.NEW
    adapter: Adapter | None = None
    weights: str | None = None
    salt: bytes = b""
    keys: Keys | None = None
    version: str | None = None  # Names the weights and the adapter that all its KV is from. With None it goes uncached.
    is_mixed: bool = False  # Whether it builds on what vLLM has cached of another version.
    may_save: bool = True
    handover: Handover | None = None
    hinted: Hinted | None = None
    peer: str = ""  # The node to link to before a lookup.
    handover_began: float = 0
    not_before: float = 0
    lock: Lock | None = None
    start: int = 0  # The tokens that the engine had, when it last asked.
    hit: Hit = field(default_factory=lambda: Hit(0))  # From MATCHED on.
    has_failed_load: bool = False  # Until it computes. A second load might fail as well, and so on for ever.
    was_bypassed: bool = False
    progress: Progress = field(default_factory=Progress)
    handed_over: int = 0
    scheduled: int = 0  # The tokens whose KV is final after its last step.
    tables: dict[int, list[Any]] = field(default_factory=dict)  # vLLM's own lists of its blocks, by group.

    @property
    def saves(self) -> bool:
        return self.is_cached and self.may_save and not (self.hinted and self.hinted.hints.stores_nothing)

    @property
    def is_cached(self) -> bool:
        return self.version is not None and not self.is_mixed


class Scheduler:
    def __init__(
        self, config: VllmConfig, manager: KVCacheManager, counts: Counts, publisher: Any, has_siblings: bool
    ) -> None:
        """The siblings are the other connectors of a MultiConnector."""
        self._config, self._counts, self._has_siblings = config, counts, has_siblings
        settings = self._settings = Settings.of(config)
        self._watch = Watch(config, settings.model_id)
        self._watch.follow(manager, self._void_reports)
        self._shards = Shards(config, settings, self._watch.call(in_worker, Worker.begin))
        geometry = self._geometry = Geometry(config, manager, self._shards.units, settings.chunk_tokens)
        # vLLM rounds its own hit down to whole blocks before it tells the connector.
        self._hides_short_hits = manager.enable_caching and manager.block_pool.hash_block_size < geometry.alignment
        # vLLM admits a load only with room for a step of drafts, and its blocks may just hold its longest prompt.
        drafts = config.speculative_config.num_speculative_tokens if config.speculative_config else 0
        longest = config.model_config.max_model_len
        self._load_limit = geometry.align(longest - 2 * (drafts + 1)) if drafts else longest
        self._locks = Locks(settings, self._shards, geometry)
        # To decline one rank's or one group's part of a block would make the others useless. A mere producer stores
        # for another engine, which counts on it.
        is_whole = config.parallel_config.world_size == 1 and len(geometry.groups) == len(geometry.dense) == 1
        may_be_declined = is_whole and config.kv_transfer_config.is_kv_consumer
        self._planner = Planner(geometry, manager, self._shards.unit_bytes, may_be_declined)
        self._hinter = Hinter(geometry, self._locks.session, settings.trust_requests)
        self._turns = itertools.count()
        self._states: dict[str, State] = {}
        self._step = Step(0)
        self._unready_until = 0.0
        self._saving: dict[int, tuple[int, list[Batch], Offers]] = {}  # By step, with the workers that are yet to end.
        self._answers: list[tuple[State, Batch, int]] = []  # Their ends wait for a step, with the watch's doubts.
        self._siblings_blocks = Ledger()
        # A sibling may load within a step. vLLM learns of a failure only after that step, and shares the blocks at once.
        self._unconfirmed_until = 0
        reports = config.kv_events_config and config.kv_events_config.enable_kv_cache_events
        self._reporter = Reporter(config, geometry, manager, publisher) if reports else None
        self._weights: str | None = None
        self._settle()

    def close(self) -> None:
        self._watch.close()
        self._locks.session.close()
        if self._reporter:
            self._reporter.close()

    def add(self, request: Request) -> None:
        if not self._states:
            self._planner.pause(False)
            self._watch.end_idleness()
        hinted = self._hinter.begin(request, self._locks.spaces)
        peer = hinted.hints.peer if hinted else ""
        self._states[request.request_id] = State(request, next(self._turns), hinted=hinted, peer=peer)

    def match(self, request: Request, computed: int) -> int | None:
        """How many tokens a load would add, or None if that is not known yet. vLLM asks again in every step."""
        state = self._states[request.request_id]
        self._settle()
        if state.phase in (Phase.NEW, Phase.ADMITTED, Phase.COMPUTING) or state.weights != self._weights:
            self._identify(state)
        state.is_mixed = self._builds_on_other_weights(state, computed)
        if computed != state.start or not state.is_cached:
            self._release(state)
            state.start, state.phase = computed, Phase.LOOKING
        if state.phase is Phase.LOOKING:
            may_look = state.is_cached and not state.has_failed_load
            if (hit := self._look(state) if may_look else Hit(computed)) is None:
                return None
            state.hit, state.phase = hit, Phase.MATCHED
        # vLLM ends a step at this point, and keeps the states that stand there.
        request.shared_prefix_boundary = max(request.shared_prefix_boundary, state.hit.junction)
        return state.hit.end - computed

    def admit(self, request: Request, blocks: KVCacheBlocks, tokens: int) -> None:
        state = self._states[request.request_id]
        self._counts.add("bypassed_requests", state.was_bypassed)
        state.handover, state.was_bypassed = None, False
        if state.phase is Phase.MATCHED and state.hit.end != state.start + tokens:
            state.hit.end = state.start + tokens
            if self._geometry.sparse:
                state.hit.objects = {}  # Its windows and states are those of another point, so the load fails.
        state.phase = Phase.LOADING if tokens else Phase.ADMITTED
        self._note(state)
        if not tokens:
            self._release(state)
            return
        assert state.lock
        self._locks.begin_load(state.lock)
        hit, spans = state.hit, {}
        for number, group in self._geometry.groups.items():
            first = max(state.start, group.manager.get_num_skipped_tokens(hit.end)) // group.block
            table = blocks.blocks[number][first : -(-hit.end // group.block)]
            spans[number] = Span(first * group.block, hit.end, group.block, [each.block_id for each in table])
        self._step.loads.append(Load(request.request_id, state.lock.spaces.names, state.adapter, hit.objects, spans))
        if self._reporter:
            self._reporter.offer({key: (request, piece) for piece, key in hit.objects.get(OWN, {}).items()})
        if state.hinted:
            state.hinted.objects |= hit.objects.get(OWN, {})
        self._counts.add("hit_tokens", tokens)
        for source, count in self.tokens_by_source(request, tokens).items():
            if source:
                self._counts.add(f"{source.name.lower()}_hit_tokens", count)

    def tokens_by_source(self, request: Request, tokens: int) -> dict[Source, int]:
        """The counts add up, however they are rounded."""
        counts, share, counted = {}, 0.0, 0
        for source, more in self._states[request.request_id].hit.shares.items():
            share += more
            counts[source] = min(round(tokens * share), tokens) - counted
            counted += counts[source]
        return counts | {Source.MEMORY: tokens - counted}

    def plan(self, output: SchedulerOutput) -> Step:
        if self._states:
            self._settle()
        batches, offers = self._take_answers()
        may_save = self._may_save()
        if output.has_sync_kv_loads:
            self._unconfirmed_until = self._step.number + self._config.max_concurrent_batches
        for request_id in output.preempted_req_ids or ():
            if state := self._states.get(request_id):
                self._evict_empty_blocks(state)
        for request_id, tokens in output.num_scheduled_tokens.items():
            state, batch = self._states[request_id], Batch()
            state.is_mixed |= state.weights != self._weights
            if is_first := state.phase is not Phase.COMPUTING:
                self._begin(state)
            request = state.request
            state.scheduled = min(request.num_computed_tokens + tokens, self._geometry.known(request.num_tokens))
            self._note(state)
            if state.adapter and state.is_cached:
                self._step.adapters.add(state.adapter)
            if may_save and state.saves:
                states = output.kv_connector_block_state.boundary_state_offloads.get(request_id, [])
                self._plan_saves(state, batch, tokens, states, is_first)
            if batch.saves:
                self._hold(state, batch)
                batches.append(batch)
                offers |= self._offers(state, batch)
        if batches:
            self._step.saves = [save for batch in batches for save in batch.saves]
            self._saving[self._step.number] = len(self._shards.duties), batches, offers
        self._locks.next_step()
        self._watch.next_step()
        self._pass_on_hints()
        step, self._step = self._step, Step(self._step.number + 1)
        return step

    def is_saving(self) -> bool:
        return self._planner.is_holding()

    def update(self, output: KVConnectorOutput) -> None:
        self._unready_until = 0.0
        if isinstance(news := output.kv_connector_worker_meta, Saved):
            if news.is_unready:
                self._unready_until = time.monotonic() + UNREADY_SECONDS
            for adapter in news.swapped:
                self._distrust(adapter)
            for number, ended in news.workers.items():
                self._end_saves(number, ended)
            self._pass_on_hints()
        for request_id in output.finished_recving or ():
            if (state := self._states.get(request_id)) and state.phase is Phase.LOADING:
                self._end_load(state, request_id in output.failed_recving)

    def finish(self, request: Request) -> dict[str, Any] | None:
        state = self._states.pop(request.request_id)
        self._release(state)
        is_current = state.saves and state.weights == self._watch.weights
        # A request that was pre-empted has no blocks.
        if is_current and state.phase is Phase.COMPUTING and request.num_computed_tokens and self._may_save():
            self._plan(state, batch := Batch()).end_answer()
            if batch.saves:
                self._hold(state, batch)
                self._answers.append((state, batch, self._watch.doubts))
        self._planner.pause(not self._states)
        if state.hinted:
            keys = self._keys(state) if state.is_cached and state.weights == self._weights else None
            self._hinter.end(request, state.hinted, keys, self._locks.spaces, self._step.number)
            self._pass_on_hints()
        if state.version is None or state.is_mixed or not state.handed_over:
            return None
        return Handover(state.version, state.handed_over, self._locks.address).params(self._has_siblings)

    def reset_siblings(self) -> None:
        self._siblings_blocks.clear()

    def _pass_on_hints(self) -> None:
        self._hinter.tick(min(self._saving, default=self._step.number if self._answers else None))

    def _is_cache_usable(self) -> bool:
        return self._locks.session.up and time.monotonic() >= self._unready_until

    def _may_save(self) -> bool:
        return self._config.kv_transfer_config.is_kv_producer and self._is_cache_usable()

    # Weights and adapters.

    def _settle(self) -> None:
        """Moves to the namespaces of the weights as they are now."""
        self._watch.settle()
        if self._watch.weights == self._weights:
            return
        self._weights = self._watch.weights
        self._locks.rename(self._weights)
        self._watch.call(in_worker, Worker.rename, self._locks.spaces.names, self._shards.duties)
        self._void_reports()

    def _void_reports(self) -> None:
        if self._reporter:
            for _, _, offers in self._saving.values():
                offers.clear()
            self._reporter.start_again(self._locks.spaces)

    def _identify(self, state: State) -> None:
        """For a request that has no blocks."""
        request, before = state.request, state.version
        self._release(state)
        state.phase, state.weights, state.version, state.may_save = Phase.LOOKING, self._weights, None, True
        state.adapter = self._watch.adapter(request.lora_request) if request.lora_request else None
        if request.lora_request and not state.adapter:
            log.warning_once("kvside: not caching an adapter that cannot be read, or was written to in memory")
        elif request.mm_features and media_is_named_by_request(self._config):
            log.warning_once("kvside: not caching multimodal prompts, which vLLM does not hash with both caches off")
        elif self._weights:
            state.salt = _digest(*state.adapter.names) if state.adapter else _digest()
            state.version = _digest(state.salt.hex(), *self._locks.spaces.names).hex()[:32]
        if state.version != before:
            state.keys, state.handed_over = None, 0
            most = self._geometry.loadable(request.num_prompt_tokens)
            state.handover = Handover.of(request, state.version, most) if state.version else None

    def _keys(self, state: State) -> Keys:
        """Another connector may shorten a prompt, and a stream adds to it."""
        if not state.keys or state.keys.prompt_tokens != state.request.num_prompt_tokens:
            state.keys = Keys(state.request, state.salt, self._geometry.lookahead)
        return state.keys

    def _builds_on_other_weights(self, state: State, computed: int) -> bool:
        request, blocks, media = state.request, self._watch.blocks, self._watch.media
        source = _source(request)
        if (computed or self._hides_short_hits) and not blocks.has_only(source, state.version):
            return True
        return bool(request.mm_features) and not (
            media.has_only((), state.weights) and media.has_only(source, state.version)
        )

    def _note(self, state: State) -> None:
        """What a request computes or loads stays in vLLM's own caches, and in those of the other connectors."""
        source = _source(state.request)
        for ledger in self._watch.blocks, self._siblings_blocks:
            ledger.note(source, state.version if state.is_cached else None)
        if state.request.mm_features:
            self._watch.media.note((), self._weights)
            self._watch.media.note(source, state.version if state.weights == self._weights else None)

    def _distrust(self, adapter: Adapter) -> None:
        for ledger in self._watch.blocks, self._watch.media, self._siblings_blocks:
            ledger.note(adapter.source[1:], None)
        for state in (*self._states.values(), *(state for state, _, _ in self._answers)):
            if state.adapter == adapter:
                state.is_mixed = True
                if state.phase in (Phase.LOOKING, Phase.MATCHED):
                    state.phase = Phase.NEW

    # Loads.

    def _wanted_end(self, state: State) -> int:
        request, geometry = state.request, self._geometry
        may_load = self._config.kv_transfer_config.is_kv_consumer and not _skips_reading(request)
        # The sibling that a prefill engine has named brings the whole prompt, and vLLM loads from one connector only.
        if not may_load or (self._has_siblings and is_prefilled_elsewhere(request)):
            return 0
        end = min(state.handover.tokens if state.handover else geometry.loadable(request.num_tokens), self._load_limit)
        return end if state.handover and geometry.has_partial_blocks else geometry.align(end)

    def _look(self, state: State) -> Hit | None:
        """With nothing to load, it still finds out how much of a long prompt needs no save."""
        end = self._wanted_end(state)
        if end <= state.start < LONG_TOKENS:
            return Hit(state.start)
        if state.hinted and state.hinted.invalidation and not state.hinted.invalidation.done():
            return None
        if state.lock is None:
            if not self._is_cache_usable():
                state.was_bypassed = True
                return Hit(state.start)
            state.lock = self._start_lock(state, end)
        if state.lock is None or (hit := self._locks.poll(state.lock)) is None:
            return None
        if state.handover and hit.end < end and self._wait_for_prefill(state, state.handover):
            return None
        if hit.end == state.start:
            self._release(state)
        return hit

    def _start_lock(self, state: State, end: int) -> Lock | None:
        if time.monotonic() < state.not_before:
            return None
        known = self._geometry.known(state.request.num_tokens)
        if lock := self._locks.start(
            Query(self._keys(state), state.start, end, known, bool(state.handover), state.peer)
        ):
            self._counts.add("locks")
            state.not_before = time.monotonic()
            state.handover_began = state.handover_began or state.not_before
        return lock

    def _wait_for_prefill(self, state: State, handover: Handover) -> bool:
        """A prefill engine answers while its last save still runs, and its node may not be a peer yet."""
        waited = state.not_before - state.handover_began
        if waited >= self._settings.timeout or not self._locks.session.up:
            self._counts.add("short_handovers")
            return False
        state.peer = handover.peer
        self._release(state)
        state.not_before = time.monotonic() + min(max(waited / 2, RETRY_SECONDS[0]), RETRY_SECONDS[1])
        return True

    def _end_load(self, state: State, has_failed: bool) -> None:
        state.phase, state.has_failed_load = Phase.ADMITTED, has_failed
        self._counts.add("failed_loads", has_failed)
        self._release(state)

    def _release(self, state: State) -> None:
        if state.lock:
            self._locks.release(state.lock)
        state.lock = None

    # Saves.

    def _begin(self, state: State) -> None:
        """In a request's first step since it got its blocks."""
        request, hit, state.phase = state.request, state.hit, Phase.COMPUTING
        if is_from_a_sibling := self._has_siblings and request.num_computed_tokens != hit.end:
            state.is_mixed |= not self._siblings_blocks.has_only(_source(request), state.version)
        if is_from_a_sibling or state.start:
            state.may_save = self._step.number >= self._unconfirmed_until
        loaded = self._geometry.align(hit.end) if not state.start else 0
        junctions = {self._geometry.align(request.shared_prefix_boundary), hit.junction}
        state.progress = Progress(request.num_computed_tokens, hit.stored, loaded, loaded, junctions)
        state.has_failed_load = False
        groups = self._geometry.groups.values()
        state.tables = {each.number: each.manager.req_to_blocks[request.request_id] for each in groups}

    def _evict_empty_blocks(self, state: State) -> None:
        """By priority, vLLM 0.32 may pre-empt a request that it has just given the blocks for this step.

        Those stay in its prefix cache with no KV in them, and the next request to hit them would store them.
        """
        for number, table in state.tables.items():
            blocks = table[state.scheduled // self._geometry.groups[number].block :]
            self._planner.pool.evict_blocks({each.block_id for each in blocks if not each.ref_cnt})

    def _plan(self, state: State, batch: Batch) -> Plan:
        return Plan(self._planner, batch, self._keys(state), state.progress, state.turn, state.adapter)

    def _plan_saves(self, state: State, batch: Batch, scheduled: int, states: list[Any], is_first: bool) -> None:
        request, geometry = state.request, self._geometry
        # Beyond these are drafts and placeholders, or a token that the next input of a stream replaces.
        settled = request.num_prompt_tokens if request.resumable else request.num_tokens
        computed = min(request.num_computed_tokens + scheduled, settled)
        end = geometry.align(min(computed, geometry.known(settled)))
        tail = geometry.to_hand_over(request.num_prompt_tokens) if is_decoded_elsewhere(request) else 0
        if not (is_first or states or end > state.progress.sparse or tail > state.handed_over):
            return
        plan = self._plan(state, batch)
        plan.advance(end)
        plan.states([*plan.first_states(), *states] if is_first else states)
        if geometry.has_states:
            state.handed_over = min(tail, state.progress.state)
        elif state.handed_over < tail < computed:
            plan.partial_block(tail)
            state.handed_over = tail

    def _hold(self, state: State, batch: Batch) -> None:
        self._planner.hold(batch)
        if state.hinted:
            state.hinted.objects.update(each for save in batch.saves for each in save.objects.items())

    def _take_answers(self) -> tuple[list[Batch], Offers]:
        """Their blocks hold no KV any more if the engine has slept since, and their namespace may be another."""
        batches: list[Batch] = []
        offers: Offers = {}
        for state, batch, doubts in self._answers:
            if doubts == self._watch.doubts and state.is_cached and state.weights == self._weights:
                batches.append(batch)
                offers |= self._offers(state, batch)
            else:
                self._planner.release(batch)
        self._answers.clear()
        return batches, offers

    def _end_saves(self, number: int, ended: int) -> None:
        workers, batches, offers = self._saving.pop(number)
        if workers > ended:
            self._saving[number] = workers - ended, batches, offers
            return
        for batch in batches:
            self._planner.release(batch)
        if self._reporter:
            self._reporter.offer(offers)

    def _offers(self, state: State, batch: Batch) -> Offers:
        saves = batch.saves if self._reporter else []
        return {key: (state.request, piece) for save in saves for piece, key in save.objects.items()}


def _skips_reading(request: Request) -> bool:
    """As a request for the prompt's log-probabilities does. vLLM 0.35 has the first name."""
    return any(getattr(request, name, False) for name in ("skip_reading_external_kv", "skip_reading_prefix_cache"))


def _source(request: Request) -> tuple[str, str] | None:
    """What vLLM's block hashes know of the adapter."""
    return (request.lora_request.lora_name, request.lora_request.lora_path) if request.lora_request else None


def _digest(*parts: str) -> bytes:
    return hashlib.sha256(" ".join(parts).encode()).digest()
