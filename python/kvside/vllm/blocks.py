"""Which blocks a prefix consists of, and their keys."""

import math
from collections.abc import Container
from typing import Any

from vllm.config import VllmConfig
from vllm.utils.hashing import get_hash_fn_by_name
from vllm.v1.core.kv_cache_manager import KVCacheManager
from vllm.v1.core.kv_cache_utils import generate_block_hash_extra_keys, hash_block_tokens, resolve_kv_cache_block_sizes
from vllm.v1.request import Request

SALT_BYTES = 16
Block = tuple[int, int]  # A KV cache group, and a position in the request's block table for that group.


def traits(group: Any, layer: str) -> list[Any]:
    """vLLM's description of a layer's cache: its spec, and where that leaves it out (0.35), how blocks are kept."""
    if hasattr(group, "manager_config"):
        return [group.kv_cache_specs[layer], group.manager_config]
    spec = group.kv_cache_spec
    return [spec.kv_cache_specs[layer] if hasattr(spec, "kv_cache_specs") else spec]


class Geometry:
    def __init__(self, config: VllmConfig, manager: KVCacheManager) -> None:
        self._groups = manager.coordinator.single_type_managers
        self._hash_function = get_hash_fn_by_name(config.cache_config.prefix_caching_hash_algo)
        _, self._hash_tokens = resolve_kv_cache_block_sizes(manager.kv_cache_config, config)
        self._block_tokens: list[int] = [group.block_size for group in self._groups]
        # With a draft model, vLLM 0.35 hashes a block only once it has this many tokens beyond it.
        self.lookahead: int = getattr(config, "num_hash_lookahead_tokens", 0)
        self._alignment = math.lcm(*self._block_tokens)
        # vLLM rounds its own hit down to whole blocks before it tells the connector.
        self.hides_short_hits: bool = config.cache_config.enable_prefix_caching and self._hash_tokens < self._alignment
        self._slides = [bool(group.get_num_skipped_tokens(config.model_config.max_model_len)) for group in self._groups]

    def is_one_chain(self) -> bool:
        """Whether a hit is simply the leading blocks, as it is with no sliding window."""
        return len(self._groups) == 1 and not self._slides[0]

    def loadable(self, tokens: int) -> int:
        """The engine computes the last token itself, to sample from it."""
        return max(tokens - max(self.lookahead, 1), 0)

    def align(self, tokens: int) -> int:
        """Rounds down to where every group has whole blocks."""
        return tokens - tokens % self._alignment

    def key(self, request: Request, salt: bytes, block: Block, end: int) -> bytes:
        """The key of the block as it stands once `end` tokens are computed, which may leave it partly filled."""
        group, index = block
        block_end = (index + 1) * self._block_tokens[group]
        if block_end <= end:
            digest = self.hash_at(request, block_end)
        else:
            whole = end // self._hash_tokens
            start = whole * self._hash_tokens
            extra, _ = generate_block_hash_extra_keys(request, start, end, 0)
            parent = request.block_hashes[whole - 1] if whole else None
            digest = hash_block_tokens(self._hash_function, parent, request.all_token_ids[start:end], extra)
        return digest + group.to_bytes(2, "big") + salt

    def parts_of(self, key: bytes) -> tuple[bytes, int]:
        """The block hash and the group."""
        rest = key[:-SALT_BYTES]
        return rest[:-2], int.from_bytes(rest[-2:], "big")

    def hash_at(self, request: Request, end: int) -> bytes:
        """Of the whole block that ends there."""
        digest: bytes = request.block_hashes[end // self._hash_tokens - 1]
        return digest

    def tokens_of(self, block: Block) -> tuple[int, int]:
        group, index = block
        return index * self._block_tokens[group], (index + 1) * self._block_tokens[group]

    def parent(self, request: Request, salt: bytes, block: Block) -> bytes | None:
        """The key without which this block is of no use. Under a sliding window there is none."""
        group, index = block
        if self._slides[group]:
            return None
        return self.key(request, salt, (group, index - 1), index * self._block_tokens[group]) if index else b""

    def span(self, group: int, start: int, end: int) -> range:
        size = self._block_tokens[group]
        return range(start // size, -(-end // size))

    def between(self, start: int, end: int) -> list[Block]:
        """Every block with a token in this range, in the order of their first tokens."""
        sizes = self._block_tokens
        blocks = [(group, i) for group in range(len(sizes)) for i in self.span(group, start, end)]
        return sorted(blocks, key=lambda block: block[1] * sizes[block[0]])

    def needed(self, start: int, end: int) -> list[Block]:
        """What an engine that has `start` tokens must load to go on from `end`."""
        return [(group, i) for group in range(len(self._groups)) for i in self._window(group, start, end)]

    def longest_hit(self, start: int, end: int, held: Container[Block]) -> int:
        """The furthest point, up to `end`, that the held blocks let the engine go on from."""
        while end > start:
            gaps = (
                index * size
                for group, size in enumerate(self._block_tokens)
                for index in self._window(group, start, end)
                if (group, index) not in held
            )
            if (gap := next(gaps, None)) is None:
                return end
            # Every point between the gap and `end` needs the missing block too.
            end = self.align(gap)
        return start

    def _window(self, group: int, start: int, end: int) -> range:
        first = self._groups[group].get_num_skipped_tokens(end)
        if all(self._slides):
            # Chunked layers need no block at the start of a chunk, but a hit must rest on something that is stored.
            first = min(first, end - 1)
        return self.span(group, max(start, first), end)
