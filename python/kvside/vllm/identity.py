"""The facts of a worker: all that decides the bytes of a block, other than its tokens and the weights."""

import os
import socket
import sys
from pathlib import Path

import transformers
import vllm
from vllm import envs
from vllm.config import VllmConfig
from vllm.v1.kv_cache_interface import KVCacheConfig

from ..identity import Facts, Identity, digest_files, facts_of, model_name
from . import harmless
from .messages import Shard
from .pages import Pages
from .settings import Settings

MODEL_NAME_MAX = 200  # Characters, which leaves a namespace's name within its limit.


def describe_shard(config: VllmConfig, cache: KVCacheConfig, pages: Pages, rank: int) -> Shard:
    model, kv_dtype = config.model_config, config.cache_config.cache_dtype
    return Shard(
        rank // config.parallel_config.tensor_parallel_size,
        pages.index,
        pages.split,
        pages.other_splits,
        model_name(model.hf_config),
        settings_facts(config) | pages.facts | {"kv_layout": str(cache.kv_cache_layout)},
        f"{model.dtype} kv={kv_dtype} {cache.kv_cache_layout} groups={len(pages.units)}",
        pages.units,
        pages.unit_bytes,
        host_of(Settings.of(config)),
    )


def identity_of(config: VllmConfig, model_id: str | None, name: str, facts: Facts, weights: str, part: str) -> Identity:
    model, more = config.model_config, {"weights": weights} | ({"model_id": model_id} if model_id else {})
    notes = {"model": str(model.model), "served_as": str(model.served_model_name)}
    return Identity("vllm", (model_id or name)[:MODEL_NAME_MAX], facts | more, part, notes)


def host_of(settings: Settings) -> str:
    """Two pods on one kernel may each have a sidecar at the same path, so the host's name counts too."""
    boot = Path("/proc/sys/kernel/random/boot_id").read_text().strip()
    return f"{boot} {socket.gethostname()} {settings.dir or os.environ.get('KVSIDE_DIR')}"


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
    return facts | {f"environment.{name}": repr(os.environ[name]) for name in variables} | {"version": vllm.__version__}


def _code_facts() -> Facts:
    """Of a model whose code is not vLLM's, but comes with transformers or with the checkpoint."""
    remote = [module for name, module in list(sys.modules.items()) if name.startswith("transformers_modules.")]
    files = {Path(each.__file__) for each in remote if each.__file__ and not hasattr(each, "__path__")}
    return {"code.transformers": transformers.__version__, "code.remote": digest_files(sorted(files))}
