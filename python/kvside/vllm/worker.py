"""A worker's half: starts the native copies that the scheduler has planned, and reports those that have ended."""

from collections import Counter
from concurrent.futures import Future, wait
from typing import Any
from weakref import WeakValueDictionary

import torch
from vllm import envs
from vllm.config import VllmConfig
from vllm.distributed.kv_transfer.kv_connector.v1.base import KVConnectorTransferResults
from vllm.lora.request import LoRARequest
from vllm.v1.kv_cache_interface import KVCacheConfig

from ..client import Client, Namespace
from ..device import Copy, Layer, Part
from ..errors import Error, Status
from ..holds import Lease
from .adapters import Adapters
from .identity import describe_shard
from .messages import Adapter, Load, Saved, Step
from .metrics import Counts
from .readiness import Readiness
from .session import Session, log
from .settings import Settings
from .weights import Weights

NOT_READY = "the device is not ready"
HALVES: "WeakValueDictionary[int, Worker]" = WeakValueDictionary()  # Of this process, for the scheduler's calls.


def place_of(config: VllmConfig) -> int:
    """The same for vLLM's worker and for its connector."""
    return id(config.parallel_config)


class Worker:
    weights: Weights

    def __init__(
        self, config: VllmConfig, cache: KVCacheConfig, groups: list[dict[str, torch.Tensor]], counts: Counts
    ) -> None:
        settings, rank = Settings.of(config), config.parallel_config.rank % config.parallel_config.tensor_parallel_size
        index, self._replica = divmod(rank, cache.kv_tp_replicas)
        self._replicas, self._counts = cache.kv_tp_replicas, counts
        pages = [[part for layer in layers.values() for part in _pages(layer, cache.num_blocks)] for layers in groups]
        # The engine waits for no single layer, so all those of a group go in one copy.
        self._readiness = Readiness(rank, [Layer(tensors, group) for group, tensors in enumerate(pages)])
        sizes = [sum(tensor[0].nbytes for tensor in tensors) for tensors in pages]
        self.shard = describe_shard(config, cache, groups, index, sizes)
        self._rank, self._steps_ahead = rank, config.max_concurrent_batches
        self.adapters: Adapters | None = None
        self._namespace: str | None = None
        self._space: Namespace | None = None
        self._swapped: set[Adapter] = set()
        self._distrusted: dict[Adapter, int] = {}  # Up to this step, which the scheduler planned before it knew.
        # An engine in its caller's process goes to sleep with no further step, and frees the memory that a save reads.
        self._waits_for_saves = config.model_config.enable_sleep_mode and not envs.VLLM_ENABLE_V1_MULTIPROCESSING
        self._joining: dict[str, tuple[Load, Future[Lease]]] = {}
        self._loading: dict[str, tuple[Load, Copy]] = {}
        self._aborted: set[str] = set()
        self._saving: dict[int, list[tuple[int, Copy]]] = {}
        self._saved: list[int] = []
        self._results = KVConnectorTransferResults()
        self._session = Session(settings, f"vllm worker {rank}", self._attach)
        if failure := self._readiness.failure:
            self.close()
            raise failure
        HALVES[place_of(config)] = self

    def _attach(self, client: Client) -> None:
        self._readiness.open(client)
        if name := self._namespace:
            self._space = client.namespace(name, self.shard.layout)

    def close(self) -> None:
        self._readiness.close()
        self._session.close()

    def take_over(self, earlier: "Worker") -> None:
        """vLLM has registered new cache tensors, and the scheduler knows nothing of it."""
        if hasattr(earlier, "weights"):
            self.weights, self.adapters = earlier.weights, earlier.adapters
            self._open(earlier._namespace)

    # The scheduler calls these, between steps.

    def begin(self, host: Any) -> None:
        self.weights = Weights(host)
        self.adapters = Adapters(host) if host.vllm_config.lora_config else None

    def name_weights(self) -> str | None:
        return self.weights.name()

    def seems_changed(self) -> bool:
        return self.weights.seem_changed()

    def forecast_adapter(self, request: LoRARequest) -> str | None:
        return self.adapters.forecast(request) if self.adapters else None

    def name_slots(self) -> str | None:
        return self.adapters.name_slots() if self.adapters else None

    def forget_adapters(self) -> None:
        if self.adapters:
            self.adapters.forget()

    def rename(self, namespaces: tuple[str, ...]) -> None:
        self._open(namespaces[self.shard.index] if namespaces else None)

    def _open(self, namespace: str | None) -> None:
        """It waits for the sidecar, or the first prompts of the new weights would not be saved."""
        self._namespace = namespace
        if namespace:
            log.info("kvside: worker %d uses the namespace %s", self._rank, self._namespace)
            if self._session.up:
                wait([self._session.ask(self._attach)])

    # vLLM calls these, in a step.

    def start_loads(self, step: Step) -> None:
        for load in step.loads:
            self._joining[load.request_id] = load, self._join(load)
        for request_id in [request_id for request_id, (_, lease) in self._joining.items() if lease.done()]:
            load, lease = self._joining.pop(request_id)
            parts = [Part(keys, blocks, self.shard.index, group) for group, (keys, blocks) in load.groups.items()]
            try:
                joined = lease.result()
                if device := self._readiness.device():
                    self._loading[request_id] = load, device.load(joined, parts)
                else:
                    joined.unlock(wait=False)
                    self._end_load(load, NOT_READY)
            except Error as error:
                self._end_load(load, str(error))

    def end_loads(self, finished: set[str]) -> KVConnectorTransferResults:
        self._aborted |= finished & (self._joining.keys() | self._loading.keys())
        for request_id, (load, copy) in list(self._loading.items()):
            if request_id in self._aborted:
                copy.cancel()
            if (statuses := copy.poll()) is not None:
                del self._loading[request_id]
                self._remove_misfits(load, statuses)
                self._end_load(load, self._why_stale(load) if all(s == Status.OK for s in statuses) else copy.cause)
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
            if save.turn % self._replicas != self._replica or save.adapter in self._distrusted:
                continue
            if not (self._session.up and device and space):
                self._counts.add("failed_saves")
                continue
            parent, chained = save.parent or b"", save.parent is not None
            try:
                copy = device.save(space, save.keys, save.blocks, group=save.group, parent=parent, chained=chained)
                copies.append((save.group, copy))
                copy.commit()
            except Error as error:
                self._fail_save(str(error))
        if self._waits_for_saves:
            for _, copy in copies:
                copy.wait()

    def end_saves(self) -> None:
        ended = [number for number, copies in self._saving.items() if all(c.poll() is not None for _, c in copies)]
        for number in ended:
            for group, copy in self._saving.pop(number):
                statuses = Counter(copy.poll())
                self._counts.add("saved_bytes", statuses[Status.OK] * self.shard.object_bytes[group])
                if statuses.keys() - {Status.OK, Status.EXISTS}:
                    self._fail_save(copy.cause)
                if statuses[Status.TIMEOUT] and self._session.up:
                    self._session.ask(Client.ping)  # No more saves start, if this fails too.
        self._saved += ended

    def take_saved(self) -> Saved | None:
        saved, swapped, self._saved, self._swapped = self._saved, self._swapped, [], set()
        is_unready = self._session.up and not self._readiness.device()
        return Saved(Counter(saved), swapped, is_unready) if saved or swapped or is_unready else None

    def _current_space(self) -> Namespace | None:
        if (space := self._space) and space.name == self._namespace:
            return space
        if self._session.up:
            self._session.ask(self._attach)  # The sidecar came back during the change of name, or refused the new one.
        return None

    def _check_adapters(self, step: Step) -> None:
        if self._distrusted:
            self._distrusted = {each: last for each, last in self._distrusted.items() if last >= step.number}
        for each in step.adapters:
            if not self.adapters or self.adapters.used(each.request) != each.names[self._rank]:
                self._distrusted[each] = step.number + self._steps_ahead - 1
                self._swapped.add(each)

    def _why_stale(self, load: Load) -> str | None:
        if load.namespaces[self.shard.index] != self._namespace:
            return "the weights have changed meanwhile"
        if load.adapter and self.forecast_adapter(load.adapter.request) != load.adapter.names[self._rank]:
            return "the adapter has changed meanwhile"
        return None

    def _join(self, load: Load) -> Future[Lease]:
        return self._session.ask(lambda client: client.join(load.lease))

    def _remove_misfits(self, load: Load, statuses: list[Status]) -> None:
        """Makes way for the save that follows their computation. No other failure is an object's fault."""
        indices = (index for keys, _ in load.groups.values() for index in keys)
        misfits = [load.keys[i] for i, each in zip(indices, statuses, strict=True) if each == Status.LAYOUT_MISMATCH]
        if misfits and self._session.up:
            name = load.namespaces[self.shard.index]
            self._session.ask(lambda client: client.remove(client.namespace(name), misfits))

    def _end_load(self, load: Load, failure: str | None) -> None:
        self._results.finished_recving.add(load.request_id)
        if load.request_id in self._aborted:
            self._aborted.remove(load.request_id)
        elif failure is None:
            sizes = self.shard.object_bytes
            self._counts.add("loaded_bytes", sum(len(keys) * sizes[group] for group, (keys, _) in load.groups.items()))
        else:
            write = log.debug if failure == NOT_READY else log.warning  # The log has that cause once already.
            write("kvside: the load for request %r failed: %s", load.request_id, failure)
            self._results.failed_recving.add(load.request_id)

    def _fail_save(self, cause: str) -> None:
        self._counts.add("failed_saves")
        log.debug("kvside: a save failed: %s", cause)


def _pages(layer: torch.Tensor, blocks: int) -> list[torch.Tensor]:
    """Views of a layer's [block, head, token, content] in which each of the scheduler's blocks has no gaps."""
    heads_lie_apart = layer.size(1) > 1 and layer.stride(1) > layer.size(2) * layer.stride(2)
    return [part.unflatten(0, (blocks, -1)) for part in (layer.unbind(1) if heads_lie_apart else [layer])]
