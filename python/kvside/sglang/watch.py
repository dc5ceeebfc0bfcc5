"""Follows SGLang's scheduler, to know under which name all of the engine's KV belongs, if under any.

HiCache tells a backend nothing about the weights. It also writes pages long after they were computed, and keeps them
through an update that does not flush. So the backend wraps three calls of the scheduler that made it: the dispatch of a
request, the run of a batch, and the reset of the radix tree.
"""

import hashlib
import sys
import threading
import time
from collections.abc import Callable
from dataclasses import replace
from typing import Any, Literal

from sglang.srt.runtime_context import publish_role

from .._shelves import held_by_caller, log
from ..errors import InvalidError
from ..identity import Facts, Identity, model_name
from ..transformers.models import code_facts
from . import settings, weights
from .ranks import Ranks

# Any request that none of these lists has may change the weights, so a route that a later SGLang adds counts too.
WORK = frozenset(
    """
    TokenizedGenerateReqInput TokenizedEmbeddingReqInput BatchTokenizedGenerateReqInput BatchTokenizedEmbeddingReqInput
    """.split()
)
HARMLESS_REQUESTS = frozenset(
    """
    AbortReq OpenSessionReqInput CloseSessionReqInput ReleaseUocrDocReqInput PauseGenerationReqInput SlowDownReqInput
    AttachHiCacheStorageReqInput DetachHiCacheStorageReqInput UpdateCacheLinkerReqInput GetHiCacheL3LayoutReq
    InitWeightsUpdateGroupReqInput DestroyWeightsUpdateGroupReqInput InitWeightsSendGroupForRemoteInstanceReqInput
    SendWeightsToRemoteInstanceReqInput GetWeightsByNameReqInput GetInternalStateReq ProfileReq FreezeGCReq ShutdownReq
    ConfigureLoggingReq ExpertDistributionReq LoadLoRAAdapterReqInput LoadLoRAAdapterFromTensorsReqInput
    UnloadLoRAAdapterReqInput AddExternalCorpusReqInput RemoveExternalCorpusReqInput ListExternalCorporaReqInput
    """.split()
)
# These write no weights, but change a setting, or are what a trainer sends after it has written them itself.
CALL_FOR_A_CHECK = frozenset(
    "FlushCacheReqInput ContinueGenerationReqInput UpdateWeightVersionReqInput SetInternalStateReq CheckpointReqInput".split()
)
RANKS_WAIT_SECONDS = 2  # For ranks that began to read their weights at the same time as this one.

Use = Literal["read", "write", "clear"]


def namer(model_id: str | None) -> Callable[[Use], Identity | None]:
    """Gives a call for the present name of the engine's KV. Raises InvalidError if the weights cannot have one."""
    module = sys.modules.get("sglang.srt.managers.scheduler")
    scheduler = module and held_by_caller(module.Scheduler)
    if not scheduler:
        if publish_role() == "scheduler":
            raise InvalidError(
                "kvside cannot find the scheduler of this SGLang, so it would miss updates of the weights"
            )
        # A cache controller that is used by itself has no model, and takes no updates.
        files = weights.checkpoint_facts() | weights.side_file_facts()
        _require_names(files, model_id, "no scheduler runs this cache")
        facts = settings.engine_facts() | files
        fixed = Identity("sglang", "model", facts, notes=_notes())
        return lambda _: fixed
    if not hasattr(scheduler, "kvside_watch"):  # It outlives a backend that is detached.
        scheduler.kvside_watch = Watch(scheduler)
    watch: Watch = scheduler.kvside_watch
    _require_names(watch.files, model_id, watch.why_hidden or "some are not in the model's tensors")
    return watch.name


def _require_names(files: Facts, model_id: str | None, why_hidden: str) -> None:
    if not all(files.values()) and not model_id:
        raise InvalidError(
            f"kvside cannot tell which weights this engine has: {why_hidden}, and the files that they came from are not "
            'to be read, or are newer than the engine. Name them with "model_id" in "kvside": {}'
        )


def _notes() -> dict[str, str]:
    given = settings.arguments()
    return {name: str(given[name]) for name in ("model_path", "served_model_name")}


class Watch:
    """A turn lasts from one request that may change the weights to the next, and has one name at most.

    The name is worked out when the turn's first work comes, so an update in a hundred requests costs one reading of the
    weights. Invariant: a page is read or written under a name only if all KV that the engine has computed or loaded
    since its last flush belongs under that name. The storage threads call `name`; the scheduler runs all else.
    """

    def __init__(self, scheduler: Any) -> None:
        self._scheduler, self._lock = scheduler, threading.Lock()
        is_running = hasattr(scheduler, "_request_dispatcher")
        self.why_hidden = weights.why_hidden(scheduler)
        self.files = weights.side_file_facts()
        if self.why_hidden:  # A running engine may have taken an update, of which its files say nothing.
            self.files |= {"files.model": ""} if is_running else weights.checkpoint_facts(scheduler)
        self._fixed = self.files | weights.adapter_facts(scheduler)
        for role, runner in weights.runners(scheduler).items():
            self._fixed |= code_facts(runner.model, f"{role}.code")
        self._settings_and_title()  # Refuses a setting that cannot be spelled.
        self._ranks = None if self.why_hidden else Ranks()
        self._visible = weights.visible_digest(scheduler) if self.why_hidden else None
        self._is_lost = False  # Hidden weights have changed, so they never have a name again.

        self._turn = "start"  # A chain of the kinds of request so far, which is the same on every rank.
        self._has_read = False
        self._pending: Identity | None = None  # All but the weights, which wait for the other ranks.
        self._name: Identity | None = None
        self._wait_until = 0.0
        self._has_kv = False  # Of this turn.
        self._earlier: Identity | None = None  # The name of the KV of earlier turns, if there is any.
        self._is_mixed = is_running and scheduler.forward_ct > 0  # That KV has no one name.
        self._has_warned = False

        if is_running:
            self._wrap()
        else:
            _after(scheduler, "init_request_dispatcher", self._wrap)

    def name(self, use: Use) -> Identity | None:
        while True:
            with self._lock:
                self._collect()
                if not self._pending or time.monotonic() > self._wait_until:
                    return self._name_for(use)
            time.sleep(0.005)

    def _name_for(self, use: Use) -> Identity | None:
        if use == "clear":
            return self._name
        if not self._has_kv:  # So a page that waits to be written is of an earlier turn.
            return self._earlier if use == "write" and not self._is_mixed else None
        if self._name and not self._is_pure() and not self._has_warned:
            self._has_warned = True
            log.warning("kvside: this engine may hold KV of other weights, so it shares nothing until /flush_cache")
        return self._name if self._is_pure() else None

    def _is_pure(self) -> bool:
        """Whether this turn's name covers the KV of earlier turns too."""
        return (
            self._name is not None and not self._is_mixed and (self._earlier or self._name).digest == self._name.digest
        )

    def _wrap(self) -> None:
        scheduler = self._scheduler
        _before(scheduler, "_request_dispatcher", self._on_request)
        _before(scheduler, "run_batch", self._on_batch)
        _after(scheduler.tree_cache, "reset", self._on_flush)

    def _on_request(self, request: object) -> None:
        kind = type(request).__name__
        if kind in WORK:
            self._has_kv |= self._read()
        elif kind == "ClearHiCacheReqInput":
            self._read()
        # A probe repeats a request for the later stages of a pipeline only, whose turns must stay those of the first.
        elif kind not in HARMLESS_REQUESTS and not getattr(request, "pp_probe", False):
            if self.why_hidden and kind not in CALL_FOR_A_CHECK and not self._is_lost:
                self._lose(f"{kind} may change the weights")
            self._end_turn(kind)

    def _lose(self, cause: str) -> None:
        self._is_lost = True
        log.error("kvside: %s, but %s: no cache until a restart", cause, self.why_hidden)

    def _on_batch(self, *_: object, **__: object) -> None:
        self._read()
        self._has_kv = True
        if self._pending:
            with self._lock:
                self._collect()

    def _on_flush(self) -> None:
        # A decode engine's offloading has a controller of its own, whose queued writes a flush leaves.
        if getattr(self._scheduler.decode_offload_manager, "ongoing_backup", None):
            return
        # SGLang 0.5 would go on with the embeddings of images that earlier weights made.
        if embeddings := getattr(sys.modules.get("sglang.srt.managers.mm_schedule"), "embedding_cache", None):
            embeddings.clear()
        with self._lock:
            self._has_kv, self._earlier, self._is_mixed, self._has_warned = False, None, False, False

    def _end_turn(self, kind: str) -> None:
        with self._lock:
            self._collect()
            if self._has_kv:
                self._earlier, self._is_mixed = self._name, not self._is_pure()
            self._turn = hashlib.sha256((self._turn + kind).encode()).hexdigest()
            self._has_read, self._has_kv, self._pending, self._name = False, False, None, None

    def _read(self) -> bool:
        """Reads the settings and the weights once a turn. False while the weights are released or being written."""
        if self._has_read:
            return True
        updater = self._scheduler.weight_updater
        if self._is_lost or updater._session is not None or "weights" in updater.offload_tags:
            return False
        self._has_read = True
        try:
            facts, title = self._settings_and_title()
            name = Identity("sglang", title, facts | self._fixed, notes=_notes())
            if self._ranks:
                own = replace(name, facts=self._fixed | {"weights": weights.live_digest(self._scheduler)})
                self._ranks.tell(self._turn, own.digest)
            elif weights.visible_digest(self._scheduler) != self._visible:
                self._lose("the weights have changed")
                return True
        except (InvalidError, RuntimeError):  # Such as a GPU with no memory to spare.
            log.exception("kvside: cannot name the weights, so this engine shares nothing until /flush_cache")
            return True
        with self._lock:
            self._pending, self._name = (name, None) if self._ranks else (None, name)
            self._wait_until = time.monotonic() + RANKS_WAIT_SECONDS
        return True

    def _collect(self) -> None:
        if self._pending and self._ranks and (digest := self._ranks.digest_of_all(self._turn)):
            self._name = replace(self._pending, facts={**self._pending.facts, "weights": digest})
            self._pending = None

    def _settings_and_title(self) -> tuple[Facts, str]:
        facts, runners = settings.engine_facts(), weights.runners(self._scheduler)
        for role, runner in runners.items():
            facts |= settings.model_facts(runner, role)
        return facts, model_name(runners["model"].model_config.hf_config)


def _before(owner: object, name: str, hook: Callable[..., None]) -> None:
    call = getattr(owner, name)

    def wrapped(*arguments: object, **keywords: object) -> object:
        hook(*arguments, **keywords)
        return call(*arguments, **keywords)

    setattr(owner, name, wrapped)


def _after(owner: object, name: str, hook: Callable[[], None]) -> None:
    call = getattr(owner, name)

    def wrapped(*arguments: object, **keywords: object) -> object:
        result = call(*arguments, **keywords)
        hook()
        return result

    setattr(owner, name, wrapped)
