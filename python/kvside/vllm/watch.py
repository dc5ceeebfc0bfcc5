"""Knows, in the scheduler, which weights and adapters the workers hold.

vLLM tells a connector of no update. But every update that goes through vLLM is a call from the engine core to its
workers, so any call that is not known to be harmless puts the weights in doubt, as does a reset of the prefix cache.
The workers then name their weights again, before the next request looks up or computes anything. An engine in its
caller's process can also be written to directly, which a tripwire shows.
"""

import os
from collections.abc import Callable
from typing import Any

from vllm.config import VllmConfig
from vllm.lora.request import LoRARequest
from vllm.v1.engine.core import EngineCore, EngineCoreProc

from .._shelves import held_by_caller
from .holdings import HOLDINGS, Holdings, begin, in_holdings
from .ledger import Ledger
from .messages import Adapter
from .session import log
from .slices import name_of_all
from .tripwire import Tripwire
from .weights import name_checkpoint

HARMLESS_CALLS = frozenset(
    """
    execute_model sample_tokens take_draft_token_ids execute_dummy_batch flush_aux_output synchronize_device
    check_health profile shutdown add_lora remove_lora pin_lora list_loras reset_mm_cache reset_encoder_cache
    get_supported_tasks get_kv_connector_handshake_metadata get_encoder_timing_stats supports_draft_weight_updates
    has_incomplete_weight_update compute_weight_checksums save_sharded_state init_weight_transfer_engine
    shutdown_weight_transfer_engine notify_kv_cache_ready set_kv_cache_reclaimable
    """.split()
)
SLEEP_CALLS = ("sleep", "wake_up", "discard")
UPDATE_CALLS = ("reload_weights", "start_weight_update", "update_weights", "finish_weight_update")


class Watch:
    def __init__(self, config: VllmConfig, model_id: str | None) -> None:
        core = calling_core()
        self._config, self._executor = config, core.model_executor
        self._call = self._executor.collective_rpc
        self.blocks, self.media = Ledger(), Ledger()  # Of vLLM's prefix cache, and of its cache of encoded media.
        self._is_in_doubt = self._is_written = self._wants_sample = self._is_inside = False
        self.doubts = 0  # How often the weights, or the memory of the KV, may have changed.
        self._forecasts: dict[tuple[object, ...], Adapter | None] = {}
        answers = self._call(begin)
        # The engine core's own process runs nothing but calls.
        is_exposed = not isinstance(core, EngineCoreProc)
        self._local = [HOLDINGS[place] for pid, place, _ in answers if pid == os.getpid() and is_exposed]
        self._hidden = next((why for *_, why in answers if why), None)
        self._wires: list[Tripwire] = []
        self._slot_wires: list[Tripwire] = []
        self._visible = self._name_live()  # Of hidden weights, it covers a part, which shows a trainer's writes.
        self._name = self._name_hidden(model_id) if self._hidden else self._visible
        self._lay_wires()

        self._executor.collective_rpc = self._rpc
        if self._local:
            step, queued = core.step, core.step_with_batch_queue
            core.step, core.step_with_batch_queue = lambda: self._inside(step), lambda: self._inside(queued)
            self._arm()

    @property
    def weights(self) -> str | None:
        """Names the weights of all ranks together, since each rank's KV depends on them all. None if nothing does."""
        return None if self._is_in_doubt else self._name

    def close(self) -> None:
        for wire in self._wires + self._slot_wires:
            wire.disarm()
        self._local, self._wires, self._slot_wires = [], [], []

    def follow(self, manager: Any, on_reset: Callable[[], None]) -> None:
        """Follows the resets of vLLM's prefix cache."""
        self._on_reset = on_reset
        self._reset_blocks, manager.reset_prefix_cache = manager.reset_prefix_cache, self._reset

    def call(self, function: Callable[..., Any], *arguments: object) -> list[Any]:
        """Runs a function on each of vLLM's workers, after the steps that are under way."""
        return list(self._call(function, args=arguments))

    def ask(self, method: Callable[..., Any], *arguments: object) -> list[Any]:
        return self.call(in_holdings, method, *arguments)

    def end_idleness(self) -> None:
        """With no step under way, a sample of the weights keeps no device waiting."""
        self._wants_sample = True

    def settle(self) -> None:
        """Brings `weights` up to date. It costs nothing unless there is a doubt, which a sleep leaves open."""
        if not (self._is_in_doubt or self._wants_sample) or self._executor.is_sleeping:
            return
        if self._is_in_doubt or any(self.ask(Holdings.seems_changed)):
            before, self._visible = self._visible, self._name_live()
            if not self._hidden:
                self._name = self._visible
            elif self._is_written or self._visible != before:
                self._name = self._name_private("they have changed")
            self._lay_wires()
        self._is_in_doubt = self._is_written = self._wants_sample = False

    def adapter(self, request: LoRARequest) -> Adapter | None:
        source = request.lora_int_id, request.lora_name, request.lora_path
        if (key := (source, request.load_inplace)) not in self._forecasts:
            names = tuple(self.ask(Holdings.forecast_adapter, request))
            self._forecasts[key] = Adapter(request, names, source) if all(names) else None
        return self._forecasts[key]

    def next_step(self) -> None:
        self._forecasts.clear()

    def _name_live(self) -> str | None:
        names = self.ask(Holdings.name_weights)
        return None if None in names else name_of_all(names)

    def _doubt(self) -> None:
        self._is_in_doubt = True
        self.doubts += 1

    def _name_hidden(self, model_id: str | None) -> str:
        name = model_id or name_checkpoint(self._config)
        return name or self._name_private('they have neither a "model_id" nor files that are older than the engine')

    def _name_private(self, reason: str) -> str:
        log.warning("kvside: this engine shares no blocks: its weights are hidden (%s), and %s", self._hidden, reason)
        return os.urandom(16).hex()

    def _rpc(self, method: Any, *arguments: Any, **options: Any) -> Any:
        def call() -> Any:
            return self._call(method, *arguments, **options)

        if method == "reset_encoder_cache":
            self.media.clear()
        if isinstance(method, str) and method in HARMLESS_CALLS:
            return self._inside(call)
        self._doubt()
        if method in SLEEP_CALLS:
            if (options.get("kwargs") or {}).get("level") == 2:  # That level drops the weights and the adapters.
                self._is_written = True
                self.ask(Holdings.forget_adapters)
            return self._inside(call)
        self._is_written = True
        if self._config.lora_config is None or method in UPDATE_CALLS or "weights" in self._executor.sleeping_tags:
            return self._inside(call)
        return self._inside(lambda: self._checking_slots(call))

    def _checking_slots(self, call: Callable[[], Any]) -> Any:
        before = self.ask(Holdings.name_slots)
        result = call()
        if self.ask(Holdings.name_slots) != before:
            self.ask(Holdings.forget_adapters)
        return result

    def _reset(self) -> bool:
        self._doubt()
        if is_empty := bool(self._reset_blocks()):
            self.blocks.clear()
            self._on_reset()
        return is_empty

    def _inside(self, call: Callable[[], Any]) -> Any:
        """The wires are armed only while the engine's caller runs."""
        if self._is_inside or not self._local:
            return call()
        self._disarm()
        self._is_inside = True
        try:
            return call()
        finally:
            self._is_inside = False
            self._arm()

    def _lay_wires(self) -> None:
        self._disarm()
        self._wires = [each.weights.tripwire() for each in self._local if self._name]
        self._slot_wires = [each.adapters.tripwire() for each in self._local if each.adapters]

    def _arm(self) -> None:
        for wire in self._slot_wires if self._is_written else self._slot_wires + self._wires:
            wire.arm()

    def _disarm(self) -> None:
        if any([wire.disarm() for wire in self._wires]):
            self._doubt()
            self._is_written = True
        if any([wire.disarm() for wire in self._slot_wires]):
            self.ask(Holdings.forget_adapters)


def calling_core() -> Any:
    """vLLM hands a connector no reference to the engine core, which is what calls the hook of the handshake."""
    if (core := held_by_caller(EngineCore)) is not None:
        return core
    raise ValueError("kvside does not support this engine: with no EngineCore, it cannot follow changes of the weights")
