"""Names the weights that one worker holds, by their contents."""

import re
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import torch
from torch.utils._python_dispatch import is_traceable_wrapper_subclass
from vllm.config import ModelConfig, VllmConfig

from .._digests import loaded_files
from ..identity import digest_files, digest_tensors
from .harmless import DRAFTS_WITH_NO_MODEL
from .slices import slices_of
from .tripwire import Place, Tripwire

SAMPLE_BYTES = 64  # Of each tensor, evenly spread. A step of training changes some in every few hundred.


class Weights:
    def __init__(self, worker: Any) -> None:
        self._worker = worker
        self._spots: list[list[torch.Tensor]] = []  # For each device.
        self._sample: list[torch.Tensor] = []

    def name(self) -> dict[str, str] | None:
        """Reads every byte, and gives a digest for each slice. None while an update is under way, which may go on."""
        self._spots, self._sample = [], []
        tensors = [(of, *each) for of, name, (holder, key) in self._places() for each in _plain(name, holder[key])]
        if getattr(self._worker, "_weight_update_active", False) or any(each.is_meta for *_, each in tensors):
            return None
        spots = [_spots(each) for *_, each in tensors if each.numel()]
        self._spots = [[each for each in spots if each.device == device] for device in {s.device for s in spots}]
        self._sample = [torch.cat(each) for each in self._spots]
        return {name: digest_tensors([("", part)]) for each in tensors for name, part in slices_of(*each).items()}

    def seem_changed(self) -> bool:
        """Reads a sample, which also shows the writes of another process."""
        return not all(torch.equal(torch.cat(now), then) for now, then in zip(self._spots, self._sample, strict=True))

    def tripwire(self) -> Tripwire:
        return Tripwire(place for *_, place in self._places())

    def why_hidden(self) -> str | None:
        """Says why `name` would miss some of the weights, if it would."""
        config: VllmConfig = self._worker.vllm_config
        parallel = config.parallel_config
        if config.model_config.is_moe and (parallel.data_parallel_size > 1 or parallel.enable_eplb):
            return "the experts are spread over engines, or move between ranks"
        if config.offload_config.prefetch.offload_group_size or config.engram_config:
            return "some are offloaded"
        for _, name, module in self._modules():
            if _count_weights(module) > 8 * sum(each.nbytes for each in (*module.parameters(), *module.buffers())):
                return f"a kernel keeps those of {name} to itself"
        return None

    def modules(self) -> list[torch.nn.Module]:
        return [module for *_, module in self._modules()]

    def _modules(self) -> Iterator[tuple[str, str, torch.nn.Module]]:
        for role, model in ("model", self._worker.get_model()), ("draft", self._worker.get_draft_model()):
            if isinstance(model, torch.nn.Module):
                yield from ((role, name, module) for name, module in model.named_modules())

    def _places(self) -> Iterator[tuple[torch.nn.Module, str, Place]]:
        """What a checkpoint would hold. The other buffers are scratch space, or follow from the configuration."""
        for role, name, module in self._modules():
            if self._moves(name, module):
                continue
            prefix = f"{role}.{name}".replace(".base_layer", "")  # Support for adapters wraps each layer.
            for holder in module._parameters, module._buffers:
                for key, tensor in holder.items():
                    if tensor is not None and key not in module._non_persistent_buffers_set:
                        yield module, f"{prefix}.{key}", (holder, key)

    def _moves(self, name: str, module: torch.nn.Module) -> bool:
        """Whether vLLM itself puts other weights into this module: a rebalanced expert's, or a prefetched layer's."""
        config: VllmConfig = self._worker.vllm_config
        if config.parallel_config.enable_eplb and hasattr(module, "local_num_experts"):
            return True
        return bool(config.offload_config.prefetch.offload_group_size and re.search(r"\.\d+\b", name))


def _plain(name: str, tensor: Any) -> Iterator[tuple[str, torch.Tensor]]:
    """Some quantized and shared parameters are only wrappers of other tensors."""
    if is_traceable_wrapper_subclass(tensor):
        inner = {key: getattr(tensor, key) for key in tensor.__tensor_flatten__()[0]}
    else:
        inner = getattr(tensor, "partitions", {})
    if not inner:
        yield name, tensor.detach().as_subclass(torch.Tensor)
    for key, each in inner.items():
        yield from _plain(f"{name}.{key}", each)


def _spots(tensor: torch.Tensor) -> torch.Tensor:
    """A view. Its step is odd, so that it meets the low bytes of the values as well as the high."""
    extent = 1 + sum((size - 1) * stride for size, stride in zip(tensor.shape, tensor.stride(), strict=True))
    memory = tensor.as_strided((extent,), (1,)).view(torch.uint8)
    return memory[:: len(memory) // SAMPLE_BYTES | 1]


def _count_weights(module: Any) -> int:
    """Of a linear layer or of experts, on this rank. No format has less than a bit for each."""
    if getattr(module, "quant_method", None) is None:
        return 0
    experts = [
        getattr(module, each, 0) for each in ("local_num_experts", "hidden_size", "intermediate_size_per_partition")
    ]
    inputs, outputs = getattr(module, "input_size", 0), getattr(module, "output_size", 0)
    return int(max(2 * experts[0] * experts[1] * experts[2], inputs * outputs // getattr(module, "tp_size", 1)))


def name_checkpoint(config: VllmConfig) -> str | None:
    """For hidden weights. None if there are no files, or if they may not be those that the engine has read."""
    drafting = config.speculative_config
    draft = drafting and drafting.method not in DRAFTS_WITH_NO_MODEL and drafting.draft_model_config
    models = [_checkpoint(config, each) for each in (config.model_config, draft) if each]
    return digest_files([file for files in models for file in files]) if all(models) else None


def _checkpoint(config: VllmConfig, model: ModelConfig) -> list[Path]:
    source, revision = model.model_weights or model.model, getattr(model.hf_config, "_commit_hash", None)
    if config.load_config.load_format not in ("auto", "hf", "safetensors", "fastsafetensors", "mistral"):
        return []
    return loaded_files(source, revision or model.revision, config.load_config.download_dir)
