"""The facts of a worker: all that decides the bytes of a block, other than its tokens and the weights."""

import os
import sys
from pathlib import Path
from typing import Any

import torch
import transformers
import vllm
from vllm import envs
from vllm.config import VllmConfig
from vllm.utils.hashing import get_hash_fn_by_name
from vllm.v1.core.kv_cache_utils import resolve_none_hash_seed
from vllm.v1.kv_cache_interface import KVCacheConfig

from ..identity import Facts, digest_files, facts_of, model_name
from . import harmless
from .blocks import traits
from .messages import Shard


def describe_shard(
    config: VllmConfig, cache: KVCacheConfig, groups: list[dict[str, torch.Tensor]], index: int, sizes: list[int]
) -> Shard:
    model, kv_dtype = config.model_config, config.cache_config.cache_dtype
    layers = {
        name: " ".join(map(str, [number, traits(group, name), *_layer(config, name, pages)]))
        for number, (group, members) in enumerate(zip(cache.kv_cache_groups, groups, strict=True))
        for name, pages in members.items()
    }
    facts = settings_facts(config) | facts_of(layers, "layer") | {"layer_order": " ".join(layers)}
    spec = traits(cache.kv_cache_groups[0], next(iter(groups[0])))[0]
    return Shard(
        index,
        model_name(model.hf_config),
        facts | {"kv_layout": str(cache.kv_cache_layout)},
        f"{index}of{config.parallel_config.tensor_parallel_size // cache.kv_tp_replicas}",
        f"{model.dtype} kv={kv_dtype} {cache.kv_cache_layout} block={spec.block_size} groups={len(groups)}",
        sizes,
        machine(),
    )


def machine() -> str:
    """The same in every container on one kernel."""
    return Path("/proc/sys/kernel/random/boot_id").read_text()


def media_is_named_by_request(config: VllmConfig) -> bool:
    """Whether block hashes stand for an image by a request's number, which the next engine gives to another."""
    media = config.model_config.multimodal_config
    return bool(media and media.mm_processor_cache_gb == 0 and not config.cache_config.enable_prefix_caching)


def settings_facts(config: VllmConfig) -> Facts:
    model, draft, ignored = config.model_config, config.speculative_config, set(harmless.FIELDS)
    if draft is None or draft.method in harmless.DRAFTS_WITH_NO_MODEL:
        ignored.add("VllmConfig.speculative_config")
    elif draft.method in harmless.DRAFTS_OF_ONE_MODULE:
        ignored.add("SpeculativeConfig.num_speculative_tokens")
    if model.hf_text_config is model.hf_config:
        ignored.add("vllm.model_config.hf_text_config")
    facts = facts_of(config, "vllm", ignored)
    # Quantization lists its layers in the order of a set, which differs between processes.
    for name, value in facts.items():
        if name.startswith("vllm.quant_config.") and value.startswith("['"):
            facts[name] = f"[{', '.join(sorted(value[1:-1].split(', ')))}]"
    # vLLM pads no text. Models of images may embed this token, and those that read the end token may read it too.
    if not model.multimodal_config and "vllm.model_config.hf_config.eos_token_id" not in facts:
        facts.pop("vllm.model_config.hf_config.pad_token_id", None)
    # These rotary embeddings go by the length that the engine was started with.
    if any("longrope" in value or ("rope" in name and value == "'dynamic'") for name, value in facts.items()):
        facts["vllm.model_config.max_model_len"] = str(model.max_model_len)
    # Llama 4 takes the scale of its queries from that length, or from the settings for sampling.
    if model.hf_config.model_type.startswith("llama4"):
        sampling = model.try_get_generation_config() | model.override_generation_config
        facts["attn_temperature_tuning"] = repr(sampling.get("attn_temperature_tuning", model.max_model_len > 32768))
    if model.using_transformers_backend():
        facts |= _code_facts()
    # vLLM's version stands for the defaults.
    variables = os.environ.keys() & envs.environment_variables.keys() - harmless.VARIABLES
    seed = resolve_none_hash_seed(get_hash_fn_by_name(config.cache_config.prefix_caching_hash_algo))
    environment = {name: os.environ[name] for name in variables} | {"PYTHONHASHSEED": seed}
    return facts | facts_of(environment, "environment") | {"version": vllm.__version__}


def _code_facts() -> Facts:
    """Of a model whose code is not vLLM's, but comes with transformers or with the checkpoint."""
    remote = [module for name, module in list(sys.modules.items()) if name.startswith("transformers_modules.")]
    files = {Path(each.__file__) for each in remote if each.__file__ and not hasattr(each, "__path__")}
    return {"code.transformers": transformers.__version__, "code.remote": digest_files(sorted(files))}


def _layer(config: VllmConfig, name: str, pages: torch.Tensor) -> list[Any]:
    """Blocks are copied as opaque bytes, and the attention kernel decides their inner order."""
    layer = config.compilation_config.static_forward_context[name]
    inner_order = sorted(range(1, pages.dim()), key=lambda dim: (pages.size(dim) > 1) * pages.stride(dim))
    return [layer.get_attn_backend().get_name(), getattr(layer, "isa", None), pages.dtype, pages.shape[1:], inner_order]
