"""Names the adapters that one worker holds, by their contents.

vLLM's block hashes cover only an adapter's name and path. A worker reads the files when it first needs them, again
after it has evicted the adapter, and in every step of a request with `load_inplace`. So each read gets a name.
"""

import os
from collections.abc import Iterator
from contextlib import suppress
from typing import Any

import torch
from vllm.lora.request import LoRARequest

from ..identity import Identity, digest_tensors, facts_of
from . import harmless
from .session import log
from .tripwire import Place, Tripwire

FORECASTS_MAX = 1024  # The oldest goes, and costs one more read.
Files = list[tuple[str, int, int, int]]


class Adapters:
    def __init__(self, worker: Any) -> None:
        self._manager = worker.model_runner.lora_manager
        self._settings = facts_of(worker.vllm_config.lora_config, "settings", harmless.FIELDS)
        self._forecasts: dict[tuple[str, bool], tuple[Files, str]] = {}
        self._read, self._manager._load_adapter = self._manager._load_adapter, self._read_and_name

    def forecast(self, request: LoRARequest) -> str | None:
        """What the request would run with now. It leaves vLLM's own cache of adapters alone."""
        if (adapter := self._registered().get(request.lora_int_id)) and not request.load_inplace:
            vars(adapter).pop("kvside_read", None)  # The scheduler now learns what each rank holds.
            return getattr(adapter, "kvside_name", None)
        files, (known, name) = _files(request.lora_path), self._forecasts.get(_source(request), ([], None))
        if files and files == known:
            return name
        try:
            return self._name(request, files, self._read(request))
        except Exception as error:  # vLLM reports it, when it reads the adapter itself.
            log.debug("kvside: cannot read the adapter %s: %s", request.lora_name, error)
            return None

    def used(self, request: LoRARequest) -> str | None:
        """What the step has run with. If the files changed as the ranks read them, another rank may hold other ones."""
        adapter = self._registered().get(request.lora_int_id)
        if adapter and (read := vars(adapter).pop("kvside_read", None)) and _files(read[0]) != read[1]:
            adapter.kvside_name = None
        return getattr(adapter, "kvside_name", None)

    def name_slots(self) -> str:
        """The tensors that the kernels read, to which vLLM copies the active adapters."""
        return digest_tensors((str(index), holder[key]) for index, (holder, key) in enumerate(self._slots()))

    def tripwire(self) -> Tripwire:
        return Tripwire(self._slots())

    def forget(self) -> None:
        """After a write to the slots. The adapters go uncached until vLLM reads them again."""
        for adapter in self._registered().values():
            adapter.kvside_name = None

    def _registered(self) -> dict[int, Any]:
        return dict(self._manager._adapter_manager.list_adapters())

    def _slots(self) -> Iterator[Place]:
        for module in self._manager._adapter_manager.modules.values():
            for name, value in vars(module).items():
                if name.endswith("_stacked") and isinstance(value, torch.Tensor):
                    yield vars(module), name
                elif name.endswith("_stacked") and isinstance(value, list | tuple):
                    yield from ((value, index) for index in range(len(value)))

    def _read_and_name(self, request: LoRARequest) -> Any:
        files = _files(request.lora_path)
        adapter = self._read(request)
        adapter.kvside_name = self._name(request, files, adapter)
        adapter.kvside_read = request.lora_path, files
        return adapter

    def _name(self, request: LoRARequest, files: Files, adapter: Any) -> str | None:
        name = Identity("", "", self._settings | facts_of(adapter, "adapter", {"adapter.id"})).digest
        if _files(request.lora_path) != files:
            return None
        self._forecasts[_source(request)] = files, name
        if len(self._forecasts) > FORECASTS_MAX:
            del self._forecasts[next(iter(self._forecasts))]
        return name


def _source(request: LoRARequest) -> tuple[str, bool]:
    return request.lora_path, request.is_3d_lora_weight


def _files(path: str) -> Files:
    """Changes whenever a file in the folder does: unlike mtime, ctime cannot be set back."""
    with suppress(OSError):
        stats = {each.name: each.stat() for each in os.scandir(os.path.expanduser(path))}
        return sorted((name, each.st_ino, each.st_size, each.st_ctime_ns) for name, each in stats.items())
    return []
