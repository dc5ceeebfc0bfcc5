"""Which models a prefix of tokens is enough for, and what else their keys and values depend on."""

import inspect
import json
import re
from contextlib import ExitStack
from pathlib import Path
from typing import Any

import torch
import transformers
from transformers.cache_utils import DynamicCache, DynamicLayer, DynamicSlidingWindowLayer

from ..client import checksum
from ..errors import InvalidError
from ..identity import Facts, digest_files, digest_tensors, facts_of

_OTHER_MEDIA = re.compile("pixel|image|video|vision|visual|audio|speech|input_features|input_values")


def probe(model: Any) -> tuple[Any, list[torch.Tensor]]:
    """Gives the module that fills the cache, and each layer's keys and values for one token. Raises InvalidError for a
    model whose cache a prefix of tokens does not determine.
    """
    name, rope = type(model).__name__, json.dumps(getattr(model.config.get_text_config(), "rope_parameters", None))
    parts = [each for each in model.modules() if isinstance(each, transformers.PreTrainedModel)]
    inputs = [key for each in parts for key in inspect.signature(each.forward).parameters]
    if model.config.is_encoder_decoder:
        raise InvalidError(f"{name} has an encoder, and only decoders are supported")
    if media := [key for key in inputs if _OTHER_MEDIA.search(key)]:
        raise InvalidError(
            f"{name} takes {media[0]}, and only models of text are supported: a vision-language or audio model places "
            "its inputs and counts its positions in ways that a restored cache does not carry"
        )
    if '"dynamic"' in rope or '"longrope"' in rope:
        raise InvalidError(f"the keys of {name} depend on the length of the whole sequence: its rope is {rope}")
    if any(getattr(each, "is_causal", True) is False for each in [model.config, *model.modules()]):
        raise InvalidError(f"the attention of {name} is not causal, so its keys depend on later tokens")

    finished: list[Any] = []
    with torch.no_grad(), ExitStack() as hooks:
        for each in parts:
            hooks.enter_context(each.register_forward_hook(lambda *call: finished.append(call)))
        output = model(torch.zeros(1, 1, dtype=torch.long, device=model.device), use_cache=True)
    cache = getattr(output, "past_key_values", None)
    kinds = set(map(type, cache.layers if cache is not None and type(cache) is DynamicCache else [cache]))
    if others := kinds - {DynamicLayer, DynamicSlidingWindowLayer}:
        raise InvalidError(f"{name} keeps more than keys and values for each token, in a {others.pop().__name__}")
    samples = states(cache)
    if any(each.shape[2] != 1 for each in samples):
        raise InvalidError(f"{name} puts tokens of its own before the prompt")
    fillers = [module for module, _, result in finished if getattr(result, "past_key_values", None) is cache]
    if not fillers:
        raise InvalidError(f"{name} has no PreTrainedModel that fills its cache")
    return fillers[0], samples


def states(cache: Any) -> list[torch.Tensor]:
    return [each for layer in cache.layers for each in (layer.keys, layer.values)]


def code_facts(model: Any, name: str) -> Facts:
    """A model that comes with its own code counts by that code's contents, since its module is named after its path."""
    kinds = {type(each) for each in model.modules()}
    files = {Path(inspect.getfile(each)) for each in kinds if each.__module__.startswith("transformers_modules.")}
    code = {
        "transformers": transformers.__version__,
        "classes": {each.__name__ for each in kinds},
        "remote": digest_files(sorted(files)) if files else None,
    }
    return facts_of(code, name)


def setting_facts(model: Any) -> Facts:
    return facts_of({"config": model.config, "dtype": model.dtype, "switches": switches(model)}, "model")


class Weights:
    """Reads all weights for each digest, since no counter of torch shows a write through `.data`."""

    def __init__(self, model: Any) -> None:
        self._model = model
        self._last: tuple[object, str] = None, ""

    def digest(self) -> str:
        # With the buffers that no checkpoint has, such as RoPE's frequencies.
        found = self._model.state_dict() | dict(self._model.named_buffers())
        tensors = [(name, each) for name, each in found.items() if isinstance(each, torch.Tensor)]
        if not all(each.is_cpu for _, each in tensors):
            return digest_tensors(tensors)
        # On a CPU, checksums show many times faster that the last digest still holds.
        sums = [(name, each.dtype, each.shape, checksum(each.contiguous())) for name, each in tensors]
        if (last := self._last)[0] != sums:
            last = self._last = sums, digest_tensors(tensors)
        return last[1]


def switches(model: Any) -> list[object]:
    """What PEFT applies. It keeps that in each layer, and outside the weights."""
    active = model.active_adapters if getattr(model, "peft_config", None) else []
    names = "disable_adapters", "active_adapters", "merged_adapters", "scaling"
    layers = [
        [name, *(getattr(layer, each, None) for each in names), _per_call(layer)]
        for name, layer in model.named_modules()
        if isinstance(getattr(layer, "disable_adapters", None), bool)  # A whole model has a method of that name.
    ]
    return [active() if callable(active) else active, layers]


def _per_call(layer: Any) -> list[object]:
    """PEFT hands a call's `adapter_names` to its layers in hooks, which last as long as the call."""
    return [getattr(hook, "keywords", None) for hook in layer._forward_pre_hooks.values()]


def write_counts(model: Any) -> list[tuple[int, int]]:
    """Changes when torch replaces a parameter or writes to it, and costs no reading."""
    return [(each.data_ptr(), 0 if each.is_inference() else each._version) for each in model.parameters()]


def is_random(model: Any) -> bool:
    """Whether dropout or noise is at work, so that the same tokens give other keys each time."""
    return any(
        isinstance(value, float) and value > 0
        for module in model.modules()
        if module.training
        for name, value in vars(module).items()
        if "drop" in name or "jitter" in name or (name == "p" and "Dropout" in type(module).__name__)
    )
