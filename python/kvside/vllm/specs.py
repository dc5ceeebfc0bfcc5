"""Reads vLLM's descriptions of its caches, in the forms of each release, and refuses those that kvside cannot serve."""

from typing import Any

from vllm.config import VllmConfig
from vllm.v1.kv_cache_interface import KVCacheConfig

# Exact types, since a subclass may keep state that does not follow from a block's tokens alone.
SERVED = frozenset(
    """
    AttentionSpec FullAttentionSpec MLAAttentionSpec SelfAddressedMLASpec SlidingWindowSpec SlidingWindowMLASpec
    ChunkedLocalAttentionSpec MambaSpec CircularBufferSpec
    FullAttentionManager SlidingWindowManager ChunkedLocalAttentionManager MambaManager CircularBufferManager
    """.split()
)


def traits(group: Any, layer: str) -> list[Any]:
    """A layer's spec, and where that leaves it out (vLLM 0.36), how its blocks are kept."""
    if hasattr(group, "manager_config"):
        return [group.kv_cache_specs[layer], group.manager_config]
    spec = group.kv_cache_spec
    return [spec.kv_cache_specs[layer] if hasattr(spec, "kv_cache_specs") else spec]


def served_groups(cache: KVCacheConfig) -> dict[int, Any]:
    """vLLM's own prefix cache leaves out the other groups too: they are empty or rebuilt at the end of a block."""
    return {number: cache.kv_cache_groups[number] for number in cache.prefix_cacheable_group_ids}


def _policy(group: Any) -> Any:
    """It is the same for all layers of the group, and a pipeline stage has it even if it has none of them."""
    if hasattr(group, "manager_config"):
        return group.manager_config.params
    return next(iter(getattr(group.kv_cache_spec, "kv_cache_specs", {}).values()), group.kv_cache_spec)


def is_state(group: Any) -> bool:
    return hasattr(_policy(group), "num_speculative_blocks")


def window_of(group: Any) -> int:
    policy = _policy(group)
    return int(getattr(policy, "sliding_window", None) or policy.attention_chunk_size)


def is_compressed(group: Any) -> bool:
    return any(traits(group, name)[0].tokens_per_state > 1 for name in group.layer_names)


def refuse_unsupported(config: VllmConfig, cache: KVCacheConfig) -> None:
    if reason := unsupported_engine(config) or _unsupported_cache(config, cache):
        raise ValueError(f"kvside does not support {reason}")


def unsupported_engine(config: VllmConfig) -> str | None:
    if config.parallel_config.prefill_context_parallel_size > 1:
        return "prefill_context_parallel_size above 1"
    if config.parallel_config.distributed_executor_backend == "external_launcher":
        return "external_launcher, whose schedulers must all decide alike"
    if not config.model_config.is_prefix_caching_supported or config.model_config.is_diffusion:
        return f"{config.model_config.architecture}, whose prefixes cannot be cached"
    return None


def _unsupported_cache(config: VllmConfig, cache: KVCacheConfig) -> str | None:
    for group in cache.kv_cache_groups:
        if (group if hasattr(group, "manager_config") else group.kv_cache_spec).prefix_replay_tokens:
            return "bounded replay, which rebuilds a window after a hit only roughly: add --no-swa-bounded-replay"
        for name in group.layer_names:
            for trait in traits(group, name):
                kind = getattr(trait, "manager_cls", type(trait)).__name__
                layers, own = f"layers of {kind}, such as {name}", getattr(trait, "params", trait)
                if kind not in SERVED:
                    return layers
                if 0 < getattr(own, "tokens_per_state", 1) < 1 or getattr(own, "non_causal", False):
                    return f"pooled or non-causal {layers}"
                if group.host_resident or not group.enable_kv_transfer:
                    return f"private {layers}"
                if is_state(group) and not config.cache_config.enable_prefix_caching:
                    return f"{layers}, with vLLM's prefix cache off: add --enable-prefix-caching"
    return None if served_groups(cache) else "a model with no KV cache that vLLM could reuse"
