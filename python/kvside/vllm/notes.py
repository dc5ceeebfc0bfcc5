"""What it takes to announce an object to a router: the tokens and vLLM's hashes of the blocks that end in it.

The sidecar knows nothing of tokens, so the engine stores that as a note, in the namespace of its first shard. A note thus
has the permissions, the tiers, the quota and the flushes of its object.
"""

import hashlib
import os
import struct

from msgspec import DecodeError, msgpack
from vllm import envs
from vllm.config import VllmConfig
from vllm.distributed.kv_events import BlockStored
from vllm.v1.core.kv_cache_manager import KVCacheManager
from vllm.v1.core.kv_cache_utils import generate_block_hash_extra_keys, maybe_convert_block_hash, to_event_extra_keys
from vllm.v1.request import Request

from .blocks import Geometry, Piece

VERSION = 1
PRIVATE_KEY_ENDING = b"/kvs-private"  # As in kvside.h. It keeps the tokens out of the object store.
END = struct.Struct(">I")  # A note begins with its object's last position, so notes sort with parents first.
DECODER = msgpack.Decoder(list[BlockStored])


class Notes:
    def __init__(self, config: VllmConfig, geometry: Geometry, manager: KVCacheManager) -> None:
        self._geometry, self._manager = geometry, manager
        algorithm = config.cache_config.prefix_caching_hash_algo
        # Under xxhash, vLLM draws a seed for each process.
        seed = os.environ.get("PYTHONHASHSEED", os.urandom(16) if "xxhash" in algorithm else None)
        blocks = [manager.block_pool.hash_block_size, *(each.block for each in geometry.groups.values())]
        scheme = VERSION, algorithm, seed, blocks, envs.VLLM_KV_EVENTS_USE_INT_BLOCK_HASHES
        # A note's key is its object's, and then this. So only engines whose blocks have the same hashes share notes.
        self.ending = hashlib.sha256(repr(scheme).encode()).digest()[:8] + PRIVATE_KEY_ENDING

    def write(self, request: Request, piece: Piece) -> bytes | None:
        """None if no block ends in the piece."""
        group, start, end = piece
        size = self._geometry.groups[group].block
        lasts = range(start - start % size + size, end + 1, size)
        blocks = [self._stored(request, group, last - size, last) for last in lasts]
        return END.pack(end) + msgpack.encode(blocks) if blocks else None

    @staticmethod
    def read(note: bytes) -> list[BlockStored]:
        try:
            blocks: list[BlockStored] = DECODER.decode(note[END.size :])
            return blocks
        except DecodeError:
            return []

    def _hash_at(self, request: Request, end: int) -> bytes:
        digest: bytes = request.block_hashes[end // self._manager.block_pool.hash_block_size - 1]
        return digest

    def _stored(self, request: Request, group: int, start: int, end: int) -> BlockStored:
        adapter, (kind, window) = request.lora_request, self._manager.kv_cache_event_metadata[group]
        # With a draft model, the hashes of vLLM 0.35 cover tokens beyond their block.
        pool = self._manager.block_pool
        extra_keys = getattr(pool, "generate_event_extra_keys", generate_block_hash_extra_keys)
        beyond = request.all_token_ids[end : end + getattr(pool, "num_hash_lookahead_tokens", 0)]
        return BlockStored(
            block_hashes=[maybe_convert_block_hash(self._hash_at(request, end))],
            parent_block_hash=maybe_convert_block_hash(self._hash_at(request, start)) if start else None,
            token_ids=request.all_token_ids[start:end],
            block_size=end - start,
            lora_id=adapter.adapter_id if adapter else None,
            medium=None,
            lora_name=adapter.name if adapter else None,
            extra_keys=to_event_extra_keys([extra_keys(request, start, end, 0)[0]]),
            group_idx=group,
            kv_cache_spec_kind=kind,
            kv_cache_spec_sliding_window=window,
            **({"lookahead_token_ids": [beyond]} if beyond else {}),
        )
