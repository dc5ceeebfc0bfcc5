"""What one of vLLM's workers computes with: its weights and its adapters."""

import os
from collections.abc import Callable
from typing import Any
from weakref import WeakValueDictionary

from vllm.config import VllmConfig
from vllm.lora.request import LoRARequest

from .adapters import Adapters
from .weights import Weights

HOLDINGS: "WeakValueDictionary[int, Holdings]" = WeakValueDictionary()  # Of this process.


def place_of(config: VllmConfig) -> int:
    """The same for vLLM's worker and for its connector."""
    return id(config.parallel_config)


def begin(host: Any) -> tuple[int, int, str | None]:
    """Gives the worker's process, its place there, and why its weights are hidden, if they are."""
    if hasattr(host, "kvside_holdings"):
        raise ValueError("kvside does not support being in one engine twice, as a connector or as a tier")
    place = place_of(host.vllm_config)
    holdings = host.kvside_holdings = HOLDINGS[place] = Holdings(host)
    return os.getpid(), place, holdings.weights.why_hidden()


def in_holdings(host: Any, method: Callable[..., Any], *arguments: object) -> Any:
    return method(host.kvside_holdings, *arguments)


class Holdings:
    def __init__(self, host: Any) -> None:
        self.weights = Weights(host)
        self.adapters = Adapters(host) if host.vllm_config.lora_config else None

    def name_weights(self) -> dict[str, str] | None:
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
