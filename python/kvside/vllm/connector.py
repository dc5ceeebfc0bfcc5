"""vLLM's hooks, each passed to the half that it belongs to."""

import sys
from typing import Any

import torch
from vllm.config import VllmConfig
from vllm.distributed.kv_transfer.kv_connector.v1.base import (
    KVConnectorBase_V1,
    KVConnectorRole,
    KVConnectorTransferResults,
    SupportsHMA,
)
from vllm.v1.core.kv_cache_manager import KVCacheBlocks
from vllm.v1.core.sched.output import SchedulerOutput
from vllm.v1.kv_cache_interface import KVCacheConfig
from vllm.v1.metrics.cache_hit_source import CacheHitSource
from vllm.v1.outputs import KVConnectorOutput
from vllm.v1.request import Request

from .._vllm_plugin import register
from ..holds import Source
from .messages import Saved, Step
from .metrics import Counts, Metrics
from .scheduler import Scheduler
from .settings import Settings
from .specs import refuse_unsupported
from .watch import calling_core
from .worker import Worker

Finished = tuple[bool, dict[str, Any] | None]

HIT_SOURCES = {
    Source.MEMORY: CacheHitSource.HOST,
    Source.PEER: CacheHitSource.P2P,
    Source.DISK: CacheHitSource.DISK,
    Source.OBJECT_STORE: CacheHitSource.EXTERNAL_UNSPECIFIED,  # vLLM's word for a remote store.
}

register()  # For an engine that names this module, and whose VLLM_PLUGINS leaves kvside out.


class KvsideConnector(KVConnectorBase_V1, SupportsHMA):
    _scheduler: Scheduler
    _worker: Worker

    def __init__(self, vllm_config: VllmConfig, role: KVConnectorRole, kv_cache_config: KVCacheConfig) -> None:
        super().__init__(vllm_config, role, kv_cache_config)
        Settings.of(vllm_config)
        refuse_unsupported(vllm_config, kv_cache_config)
        self._counts = Counts()
        self._half: Scheduler | Worker | None = None
        if role == KVConnectorRole.WORKER:
            self._half = self._worker = Worker(vllm_config, kv_cache_config, self._counts)
        self._callers_exception: BaseException | None = None
        self._unsaved: Step | None = None

    @classmethod
    def get_required_kvcache_layout(cls, vllm_config: VllmConfig) -> str | None:
        """Each head lies in one piece, so that engines of any size can share. NIXL and vLLM's offloading ask the same."""
        return None if vllm_config.model_config is None or vllm_config.model_config.use_mla else "LBHNC"

    def shutdown(self) -> None:
        if self._half:
            self._half.close()

    def get_kv_connector_stats(self) -> Counts | None:
        return self._counts.take()

    @classmethod
    def build_kv_connector_stats(cls, data: dict[str, Any] | None = None) -> Counts:
        return Counts(data or {})

    @classmethod
    def build_prom_metrics(
        cls, vllm_config: VllmConfig, metric_types: Any, labelnames: list[str], per_engine_labelvalues: Any
    ) -> Metrics:
        return Metrics(vllm_config, metric_types, labelnames, per_engine_labelvalues)

    # In the scheduler.

    def set_xfer_handshake_metadata_pp_aware(self, metadata: dict[tuple[int, int], Any]) -> None:
        """The first hook after the workers have started. The metadata is that of other connectors, if there are any."""
        if self._half:
            return  # From 0.35, vLLM repeats this on each wake-up, with the same workers.
        scheduler = calling_core().scheduler
        # vLLM's default fails the request. Under a MultiConnector, the policy is not in this connector's settings.
        scheduler.recompute_kv_load_failures = True
        self._prefills: set[Request] = getattr(scheduler, "_inflight_prefills", set())
        self._parked: dict[Request, int] = getattr(scheduler, "_parked_reservations", {})  # From vLLM 0.36 on.
        self._unpark = getattr(scheduler, "_unreserve_parked", lambda _: None)
        has_siblings = getattr(scheduler.connector, "sub_connectors", [self]) != [self]
        self._half = self._scheduler = Scheduler(
            self._vllm_config, self._kv_cache_manager, self._counts, scheduler.kv_event_publisher, has_siblings
        )

    @property
    def requires_kv_delivery(self) -> bool:
        return False  # A save keeps its blocks through a pre-emption.

    def on_new_request(self, request: Request) -> None:
        self._scheduler.add(request)

    def get_num_new_matched_tokens(self, request: Request, num_computed_tokens: int) -> tuple[int | None, bool]:
        tokens = self._scheduler.match(request, num_computed_tokens)
        return tokens, bool(tokens)

    def update_state_after_alloc(self, request: Request, blocks: KVCacheBlocks, num_external_tokens: int) -> None:
        self._scheduler.admit(request, blocks, num_external_tokens)

    def get_external_cache_hit_sources(self, request: Request, num_external_tokens: int) -> dict[CacheHitSource, int]:
        sources = self._scheduler.tokens_by_source(request, num_external_tokens)
        return {HIT_SOURCES[source]: tokens for source, tokens in sources.items() if tokens}

    def build_connector_meta(self, scheduler_output: SchedulerOutput) -> Step:
        self._end_idle_reserves()
        return self._scheduler.plan(scheduler_output)

    def _end_idle_reserves(self) -> None:
        """vLLM frees the blocks of a failed load, but keeps as many in reserve until its request computes.

        A load that comes first, of any connector, might never fit, and no request would get past it.
        """
        for request in [each for each in (*self._prefills, *self._parked) if not each.num_computed_tokens]:
            if not any(self._kv_cache_manager.get_block_ids(request.request_id)):
                self._prefills.discard(request)
                self._unpark(request)

    def update_connector_output(self, connector_output: KVConnectorOutput) -> None:
        self._scheduler.update(connector_output)

    def has_pending_block_frees(self) -> bool:
        return self._scheduler.is_saving()

    def has_pending_push_work(self) -> bool:
        return self._scheduler.is_saving()

    def request_finished(self, request: Request, block_ids: list[int]) -> Finished:
        return False, self._scheduler.finish(request)

    def request_finished_all_groups(self, request: Request, block_ids: tuple[list[int], ...]) -> Finished:
        return False, self._scheduler.finish(request)

    def reset_cache(self) -> bool:
        self._scheduler.reset_siblings()
        return True  # Blocks go by the weights, so no reset makes them wrong.

    # In a worker.

    def register_kv_caches(self, kv_caches: dict[str, torch.Tensor]) -> None:
        self._worker.register(kv_caches)

    def bind_connector_metadata(self, connector_metadata: Step) -> None:
        super().bind_connector_metadata(connector_metadata)
        self._unsaved = connector_metadata
        self._callers_exception = sys.exception()  # The engine may be run from an `except` block.

    def start_load_kv(self, forward_context: Any, **kwargs: Any) -> None:
        self._worker.start_loads(self._get_connector_metadata())

    def wait_for_layer_load(self, layer_name: str) -> None:
        """A request runs only once its load has ended."""

    def save_kv_layer(self, layer_name: str, kv_layer: torch.Tensor, attn_metadata: Any, **kwargs: Any) -> None:
        """Saves begin after the last layer, which leaves vLLM free to capture whole CUDA graphs."""

    def wait_for_save(self) -> None:
        self._start_saves()

    def _start_saves(self) -> None:
        """vLLM comes here even on its way out of a forward pass that raised."""
        has_raised, self._callers_exception = sys.exception() not in (None, self._callers_exception), None
        step, self._unsaved = self._unsaved, None
        if step is not None:
            self._worker.start_saves(step, has_raised)

    def get_transfer_results(self, finished_req_ids: set[str]) -> KVConnectorTransferResults:
        if not self._worker.is_last_stage:
            self._start_saves()  # With drafts, vLLM's first model runner calls wait_for_save on the last stage alone.
        self._worker.end_saves()  # Here, since vLLM 0.32 takes the counters before it asks for what was saved.
        return self._worker.end_loads(finished_req_ids)

    def build_connector_worker_meta(self) -> Saved | None:
        return self._worker.take_saved()
