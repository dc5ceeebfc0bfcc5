"""kvside as a secondary tier of vLLM's own offloading. vLLM copies between the GPU and its pool, and this from there.

vLLM's keys do not name the weights, and its pool keeps its contents through an update. So the tier rests from an update
until vLLM has emptied both its prefix cache and its pool.
"""

import itertools
from concurrent.futures import Future, ThreadPoolExecutor, wait
from dataclasses import dataclass, field, fields
from typing import Any

import numpy as np
from vllm.config import VllmConfig
from vllm.utils.hashing import get_hash_fn_by_name
from vllm.v1.core.kv_cache_utils import resolve_none_hash_seed
from vllm.v1.kv_offload import base
from vllm.v1.kv_offload.base import LookupResult, Medium, ReqContext
from vllm.v1.kv_offload.tiering.base import JobResult, SecondaryTierManager, TransferJob

from .._shelves import Options, Shelf, Store
from ..identity import Facts, facts_of, model_name
from .identity import identity_of, media_is_named_by_request, settings_facts
from .ledger import Ledger
from .session import log
from .specs import unsupported_engine
from .watch import Watch, calling_core

THREADS = 8
HARMLESS = {
    *(f"OffloadingConfig.{name}" for name in ("engine_id", "extra_config", "enable_kv_cache_events")),
    *(f"OffloadingParallelConfig.data_parallel_{name}" for name in ("index", "size", "rank_local")),
    "OffloadingModelConfig.name",
}


@dataclass
class Lookups:
    """Of one request. vLLM asks for one key at a time, and the sidecar is asked once a step."""

    asked: list[bytes] = field(default_factory=list)
    answers: dict[bytes, tuple[Future[list[bool]], int] | None] = field(default_factory=dict)
    failed: set[bytes] = field(default_factory=set)


class KvsideTier(SecondaryTierManager):
    medium = Medium.CPU

    def __init__(self, offloading_spec: Any, **given: Any) -> None:
        options = Options.parse({each.name: given.pop(each.name) for each in fields(Options) if each.name in given})
        super().__init__(offloading_spec, **given)
        self._core = calling_core()
        config = self._config = self._core.vllm_config
        if reason := unsupported_engine(config) or _unsupported_keys(config):
            raise ValueError(f"kvside's tier does not support {reason}")
        self._watch = Watch(config, options.model_id)
        self._store = Store("vllm tier", options)
        self._facts = settings_facts(config) | facts_of(offloading_spec.config, "offloading", HARMLESS)
        self._facts |= {"hash": str(_hashing(config)), "chunk_bytes": str(self.block_size_bytes)}
        self._facts |= facts_of(self._watch.call(_layers), "layers")
        self._chunks = np.asarray(self._primary_kv_view)
        self._pool = ThreadPoolExecutor(THREADS, "kvside-tier")
        self._jobs: list[tuple[TransferJob, list[bytes], Future[list[bool]]]] = []  # With the keys that it loads.
        self._requests: dict[str, Lookups] = {}
        self._pooled = Ledger()
        self._named: tuple[str, Shelf] | None = None
        self._is_following = False

    def shutdown(self) -> None:
        self._pool.shutdown()
        self._watch.close()
        self._store.close()

    def on_new_request(self, req_context: ReqContext) -> Any:
        if not self._is_following:  # The scheduler did not exist when this was made.
            self._watch.follow(self._core.scheduler.kv_cache_manager, lambda: None)
            self._is_following = True
        if not self._requests:
            self._watch.end_idleness()
        self._requests[req_context.req_id] = Lookups()
        return super().on_new_request(req_context) or base.RequestOffloadingContext()

    def on_request_finished(self, req_context: ReqContext) -> None:
        self._requests.pop(req_context.req_id, None)

    def lookup(self, key: bytes, req_context: ReqContext) -> LookupResult:
        lookups = self._requests.get(req_context.req_id)
        if not lookups or key in lookups.failed or not self._shelf():
            return LookupResult.MISS
        if key not in lookups.answers:
            lookups.asked.append(key)
        if (answer := lookups.answers.setdefault(key)) is None or not answer[0].done():
            return LookupResult.RETRY
        return LookupResult.HIT if answer[0].result()[answer[1]] else LookupResult.MISS

    def on_schedule_end(self, context: Any) -> None:
        if not self._requests:
            return
        shelf = self._shelf()
        for ledger in self._watch.blocks, self._watch.media, self._pooled:
            ledger.note((), self._watch.weights)
        for lookups in self._requests.values():
            keys, lookups.asked = lookups.asked, []
            if keys and shelf:
                found = self._pool.submit(shelf.find, [key.hex() for key in keys])
                lookups.answers |= {key: (found, index) for index, key in enumerate(keys)}
            else:
                lookups.failed.update(keys)

    def submit_store(self, job_metadata: TransferJob) -> None:
        shelf, position = self._shelf(), job_metadata.req_context.get_offload_key_position
        pairs = sorted(self._pairs(job_metadata), key=lambda each: position(each[0]) or 0)
        items, chunks = [key.hex() for key, _ in pairs], [chunk for _, chunk in pairs]
        self._jobs.append((job_metadata, [], self._pool.submit(lambda: shelf.put(items, chunks) if shelf else [False])))

    def submit_load(self, job_metadata: TransferJob) -> None:
        """vLLM 0.36 finds room in its pool only when asked to. If it finds none, the job succeeds with no copy."""
        has_room = not hasattr(job_metadata, "materialize") or job_metadata.materialize()
        shelf, pairs = self._shelf(), self._pairs(job_metadata) if has_room else []
        items, chunks = [key.hex() for key, _ in pairs], [chunk for _, chunk in pairs]

        def read() -> list[bool]:
            return shelf.lock(items, each=True).read(chunks) if shelf and items else [False] * len(items)

        self._jobs.append((job_metadata, [key for key, _ in pairs], self._pool.submit(read)))

    def get_finished_jobs(self) -> list[JobResult]:
        jobs, self._jobs, results = self._jobs, [], []
        for job, keys, copy in jobs:
            if not copy.done():
                self._jobs.append((job, keys, copy))
                continue
            good = list(itertools.compress(keys, copy.result()))
            if lookups := self._requests.get(job.req_context.req_id):
                lookups.failed |= set(keys) - set(good)
            results.append(JobResult(job.job_id, all(copy.result()), good or None))
        return results

    def has_pending_work(self) -> bool:
        return bool(self._jobs)

    def drain_jobs(self) -> None:
        """vLLM calls this before it empties its pool."""
        wait([copy for _, _, copy in self._jobs])
        self._pooled.clear()

    def _pairs(self, job: TransferJob) -> list[tuple[bytes, Any]]:
        return [(key, self._chunks[chunk]) for key, chunk in zip(job.keys, job.chunk_ids, strict=True)]

    def _shelf(self) -> Shelf | None:
        watch = self._watch
        watch.settle()
        ledgers = [watch.blocks, self._pooled, *([watch.media] if self._config.model_config.multimodal_config else [])]
        if not (weights := watch.weights):
            return None
        if not all(each.has_only((), weights) for each in ledgers):
            log.warning_once("kvside: the weights have changed; the tier rests until vLLM's caches have been reset")
            return None
        if not self._named or self._named[0] != weights:
            name = model_name(self._config.model_config.hf_config)
            identity = identity_of(self._config, self._store.options.model_id, name, self._facts, weights, "tier")
            self._named = weights, Shelf(self._store, identity, 1)
        return self._named[1]


def _hashing(config: VllmConfig) -> tuple[str, str]:
    algorithm = config.cache_config.prefix_caching_hash_algo
    return algorithm, resolve_none_hash_seed(get_hash_fn_by_name(algorithm))


def _unsupported_keys(config: VllmConfig) -> str | None:
    if config.lora_config:
        return "adapters, whose contents vLLM's keys do not cover: use the connector"
    if media_is_named_by_request(config):
        return "multimodal prompts with both of vLLM's caches off, since vLLM then does not hash the media"
    if _hashing(config) != _hashing(config):
        return f"the block hash {_hashing(config)[0]} with a random seed: use sha256, or set PYTHONHASHSEED"
    return None


def _layers(host: Any) -> Facts:
    """The attention kernel decides the inner order of a block."""
    layers = host.vllm_config.compilation_config.static_forward_context.items()
    backends = ((name, each) for name, each in layers if hasattr(each, "get_attn_backend"))
    return {name: f"{each.get_attn_backend().get_name()} {getattr(each, 'isa', None)}" for name, each in backends}
