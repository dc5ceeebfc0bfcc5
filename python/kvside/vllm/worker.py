"""A worker's half: starts the native copies that the scheduler has planned, and reports those that have ended."""

from collections import Counter
from collections.abc import Callable
from concurrent.futures import Future, wait
from dataclasses import dataclass, field
from typing import Any
from weakref import WeakValueDictionary

import torch
from vllm import envs
from vllm.config import VllmConfig
from vllm.distributed.kv_transfer.kv_connector.v1.base import KVConnectorTransferResults
from vllm.v1.kv_cache_interface import KVCacheConfig

from .._shelves import batches
from ..client import Client, Namespace
from ..device import Copy, Device, Part
from ..errors import Error, Status
from ..holds import Lease
from .blocks import Piece
from .holdings import HOLDINGS, place_of
from .identity import describe_shard
from .messages import OWN, Adapter, Duty, Load, Save, Saved, Shard, Step
from .metrics import Counts
from .pages import Pages, caches_of
from .readiness import Readiness
from .session import Session, log
from .settings import Settings

NOT_READY = "the device is not ready"
HALVES: "WeakValueDictionary[int, Worker]" = WeakValueDictionary()  # Of this process, for the scheduler's calls.


def in_worker(host: Any, method: Callable[..., Any], *arguments: object) -> Any:
    return method(HALVES[place_of(host.vllm_config)], *arguments)


@dataclass
class Reading:
    """One lease of a load, and its copy."""

    split: int
    pieces: list[Piece]
    spaces: list[Namespace]
    lease: Lease
    copy: Copy | None = None
    objects: list[tuple[int, int]] = field(default_factory=list)  # For each status, the namespace and the piece.


class Worker:
    def __init__(self, config: VllmConfig, cache: KVCacheConfig, counts: Counts) -> None:
        self._config, self._cache, self._counts, self._settings = config, cache, counts, Settings.of(config)
        # Taken now, since vLLM later adds the layers that only read another layer's KV.
        self._layer_names = [list(group.layer_names) for group in cache.kv_cache_groups]
        self._rank = config.parallel_config.rank % config.parallel_config.world_size
        self.is_last_stage = (
            self._rank >= config.parallel_config.world_size - config.parallel_config.tensor_parallel_size
        )
        self._name: str | None = None
        self._space: Namespace | None = None
        self._duty = Duty(0, 1, False)
        self._swapped: set[Adapter] = set()
        self._distrusted: dict[Adapter, int] = {}  # Up to this step, which the scheduler planned before it knew.
        # An engine in its caller's process goes to sleep with no further step, and frees the memory that a save reads.
        self._waits_for_saves = config.model_config.enable_sleep_mode and not envs.VLLM_ENABLE_V1_MULTIPROCESSING
        self._locking: dict[str, tuple[Load, Future[list[Reading]]]] = {}
        self._loading: dict[str, tuple[Load, list[Reading]]] = {}
        self._aborted: set[str] = set()
        self._saving: dict[int, list[tuple[Save, Copy]]] = {}
        self._saved: list[int] = []
        self._removing: list[Future[int]] = []
        self._results = KVConnectorTransferResults()
        self._has_begun = False
        HALVES[place_of(config)] = self

    def register(self, tensors: dict[str, torch.Tensor]) -> None:
        """vLLM may register new tensors later, of which the scheduler knows nothing."""
        self._tensors = dict(tensors)
        if self._has_begun:
            self.close()
            self.begin()

    def close(self) -> None:
        if self._has_begun:
            self._readiness.close()
            self._session.close()

    def _attach(self, client: Client) -> None:
        self._readiness.open(client)
        if name := self._name:
            self._space = self._open(client, name, OWN)[0]

    def _open(self, client: Client, name: str, split: int) -> list[Namespace]:
        return [client.namespace(f"{name}/{part}", self._shard.layout) for part in self._shard.parts(split)]

    # The scheduler calls these, between steps.

    def begin(self) -> Shard:
        config, self._holdings = self._config, HOLDINGS[place_of(self._config)]
        caches = caches_of(config, self._cache, self._layer_names, self._tensors, self._holdings.weights.modules())
        self._pages = Pages(config, self._cache, caches)
        self._shard = describe_shard(config, self._cache, self._pages, self._rank)
        for setting, why in self._pages.why_apart.items() if self._rank == 0 else ():
            log.info("kvside: this engine shares only with those of the same %s, since %s", setting, why)
        self._readiness = Readiness(self._rank, self._pages.layers)
        self._session, self._has_begun = Session(self._settings, f"vllm worker {self._rank}", self._attach), True
        if failure := self._readiness.failure:
            self.close()
            raise failure
        return self._shard

    def rename(self, names: tuple[str, ...], duties: list[Duty]) -> None:
        """It waits for the sidecar, or the first prompts of the new weights would not be saved."""
        self._name, self._duty = names[self._shard.stage] if names else None, duties[self._rank]
        if self._name:
            log.info("kvside: worker %d uses the namespace %s/%s", self._rank, self._name, self._shard.parts(OWN)[0])
            if self._session.up:
                wait([self._session.ask(self._attach)])

    # vLLM calls these, in a step.

    def start_loads(self, step: Step) -> None:
        for load in step.loads:
            self._locking[load.request_id] = load, self._lock(load)
        for request_id in [request_id for request_id, (_, locked) in self._locking.items() if locked.done()]:
            load, locked = self._locking.pop(request_id)
            readings, device = list[Reading](), self._readiness.device()
            try:
                if device:
                    for each in (readings := locked.result()):
                        self._start_copy(device, load, each)
            except Error as error:
                log.warning("kvside: the load for request %r failed: %s", request_id, error)
            for each in locked.result() if not locked.exception() else ():
                if not each.lease.ended:
                    each.lease.unlock(wait=False)
            self._loading[request_id] = load, readings

    def end_loads(self, finished: set[str]) -> KVConnectorTransferResults:
        self._aborted |= finished & (self._locking.keys() | self._loading.keys())
        for request_id, (load, readings) in list(self._loading.items()):
            copies = [each.copy for each in readings if each.copy]
            for copy in copies if request_id in self._aborted else ():
                copy.cancel()
            if all(each.poll() is not None for each in copies):
                del self._loading[request_id]
                self._end_load(load, readings)
        self._removing = [each for each in self._removing if not each.done()]
        if self._removing:  # The save that follows a failed load would find the bad objects in its way.
            return KVConnectorTransferResults()
        results, self._results = self._results, KVConnectorTransferResults()
        return results

    def start_saves(self, step: Step, has_raised: bool) -> None:
        self._check_adapters(step)
        if not step.saves:
            return
        copies = self._saving[step.number] = []
        if has_raised:
            return
        space, device = self._current_space(), self._readiness.device()
        for save in step.saves:
            if save.turn % self._duty.turns != self._duty.turn or save.adapter in self._distrusted:
                continue
            if not (self._session.up and device and space):
                self._counts.add("failed_saves")
                continue
            pieces = list(save.objects)
            (group,), (lengths, blocks) = (
                self._pages.device_groups(pieces[0].group, OWN),
                self._pages.runs(pieces, save.span),
            )
            try:
                copy = device.save(
                    space,
                    save.objects.values(),
                    blocks,
                    group=group,
                    parent=save.parent,
                    optional=save.optional,
                    lengths=lengths,
                )
                copies.append((save, copy))
                copy.commit()
            except Error as error:
                self._fail_save(str(error))
        if self._waits_for_saves:
            for _, copy in copies:
                copy.wait()

    def end_saves(self) -> None:
        ended = [number for number, copies in self._saving.items() if all(c.poll() is not None for _, c in copies)]
        for number in ended:
            for save, copy in self._saving.pop(number):
                statuses = copy.poll() or []
                stored = (piece for piece, status in zip(save.objects, statuses, strict=True) if status == Status.OK)
                self._counts.add("saved_bytes", sum(self._bytes(*each, save.span.block_tokens) for each in stored))
                if set(statuses) - {Status.OK, Status.EXISTS, Status.DECLINED}:
                    self._fail_save(copy.cause)
                if Status.TIMEOUT in statuses and self._session.up:
                    self._session.ask(Client.ping)  # No more saves start, if this fails too.
        self._saved += ended

    def take_saved(self) -> Saved | None:
        news = Saved(Counter(self._saved), self._swapped, self._session.up and not self._readiness.device())
        self._saved, self._swapped = [], set()
        return news if news.workers or news.swapped or news.is_unready else None

    def _bytes(self, group: int, start: int, end: int, block_tokens: int) -> int:
        return -((start - end) * self._pages.units[group] // block_tokens) * self._pages.unit_bytes[group]

    def _current_space(self) -> Namespace | None:
        if (space := self._space) and space.name.rpartition("/")[0] == self._name:
            return space
        if self._session.up:
            self._session.ask(self._attach)  # The sidecar came back during the change of name, or refused the new one.
        return None

    def _check_adapters(self, step: Step) -> None:
        if self._distrusted:
            self._distrusted = {each: last for each, last in self._distrusted.items() if last >= step.number}
        for each in step.adapters:
            if not (adapters := self._holdings.adapters) or adapters.used(each.request) != each.names[self._rank]:
                self._distrusted[each] = step.number + self._config.max_concurrent_batches - 1
                self._swapped.add(each)

    def _why_stale(self, load: Load) -> str | None:
        if load.names[self._shard.stage] != self._name:
            return "the weights have changed meanwhile"
        if load.adapter and self._holdings.forecast_adapter(load.adapter.request) != load.adapter.names[self._rank]:
            return "the adapter has changed meanwhile"
        return None

    def _lock(self, load: Load) -> Future[list[Reading]]:
        """On the scheduler's host, the scheduler holds all of it already. Elsewhere this may pull."""

        def lock(client: Client) -> list[Reading]:
            readings, is_remote, timeout = [], self._duty.is_remote, self._settings.peer_timeout
            for split, objects in load.objects.items():
                spaces = self._open(client, load.names[self._shard.stage], split)
                for some in batches(list(objects), len(spaces)):
                    keys = [objects[each] for each in some]
                    lease = client.lock(spaces, keys, each=True, peek=not is_remote, timeout=timeout)
                    readings.append(Reading(split, some, spaces, lease))
            return readings

        return self._session.ask(lock)

    def _start_copy(self, device: Device, load: Load, reading: Reading) -> None:
        parts = []
        for group, span in load.spans.items():
            keys = [index for index, piece in enumerate(reading.pieces) if piece.group == group]
            if not keys:
                continue
            lengths, blocks = self._pages.runs([reading.pieces[each] for each in keys], span)
            for rank, target in enumerate(self._pages.device_groups(group, reading.split)):
                parts.append(Part(keys, blocks, rank, target, lengths))
                reading.objects += ((rank, each) for each in keys)
        reading.copy = device.load(reading.lease, parts)

    def _end_load(self, load: Load, readings: list[Reading]) -> None:
        self._results.finished_recving.add(load.request_id)
        if load.request_id in self._aborted:
            self._aborted.remove(load.request_id)
            return
        causes = [self._failure_of(load, each) for each in readings] or [NOT_READY]
        if failure := next(filter(None, causes), None) or self._why_stale(load):
            write = log.debug if failure == NOT_READY else log.warning  # The log has that cause once already.
            write("kvside: the load for request %r failed: %s", load.request_id, failure)
            self._results.failed_recving.add(load.request_id)
            return
        for group, span in load.spans.items():
            self._counts.add("loaded_bytes", self._bytes(group, span.start, span.end, span.block_tokens))

    def _failure_of(self, load: Load, reading: Reading) -> str:
        if not reading.copy:
            return NOT_READY
        statuses = zip(reading.objects, reading.copy.poll() or [], strict=True)
        failed = [(rank, reading.pieces[key], status) for (rank, key), status in statuses if status != Status.OK]
        # An object of another size makes way for the save that follows its computation.
        for rank, space in enumerate(reading.spaces):
            misfits = [piece for of, piece, status in failed if of == rank and status == Status.LAYOUT_MISMATCH]
            if misfits and self._session.up:
                self._remove(space, [load.objects[reading.split][each] for each in misfits])
        return reading.copy.cause

    def _remove(self, space: Namespace, keys: list[bytes]) -> None:
        self._removing.append(self._session.ask(lambda client: client.remove(space, keys)))

    def _fail_save(self, cause: str) -> None:
        self._counts.add("failed_saves")
        log.debug("kvside: a save failed: %s", cause)
