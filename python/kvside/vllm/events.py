"""Tells vLLM's KV-event publisher which blocks the sidecar holds, of those that this engine has saved or loaded.

The sidecar's events only say which keys to look up again. So one that is late, or lost, reports nothing false.
"""

import time
from collections import Counter
from concurrent.futures import Future

from vllm.distributed.kv_events import MEDIUM_CPU, BlockRemoved, BlockStored, KVCacheEvent
from vllm.v1.core.kv_cache_manager import KVCacheManager
from vllm.v1.core.kv_cache_utils import generate_block_hash_extra_keys, maybe_convert_block_hash, to_event_extra_keys
from vllm.v1.request import Request

from .._shelves import batches
from ..client import Client, Namespace
from ..errors import Error
from ..subscription import EventKind, Subscription
from .blocks import Geometry, Piece
from .messages import OWN
from .session import Session
from .settings import Settings
from .shards import Spaces

LOOK_SECONDS = 0.05  # The least time between looks for losses alone, and the most that one spends on reading events.

Offers = dict[bytes, tuple[Request, Piece]]  # What the sidecar may hold, by key.
Block = tuple[int, bytes]  # A group, and vLLM's hash.


class Reporter:
    def __init__(self, settings: Settings, geometry: Geometry, manager: KVCacheManager) -> None:
        self._geometry, self._manager = geometry, manager
        self._all_spaces: Spaces | None = None
        self._spaces: list[Namespace] = []
        self._blocks: dict[bytes, list[Block]] = {}  # Those that end in each reported object.
        self._copies: Counter[Block] = Counter()  # A block may be in a chunk, and in a unit too.
        self._subscription: Subscription | None = None
        self._reported: set[bytes] = set()  # While a look runs, it is its thread's.
        self._offers: Offers = {}
        self._look: Future[tuple[Offers, set[bytes]]] | None = None
        self._doubted: set[bytes] = set()  # Kept through a look that fails.
        self._looked_at = 0.0
        self._is_void = False
        self._session = Session(settings, "vllm events", lambda _: None)

    def close(self) -> None:
        self._session.close()

    def offer(self, offers: Offers) -> None:
        if self._session.up:
            self._offers |= offers

    def void(self, spaces: Spaces) -> None:
        """Withdraws every block that it has reported, and goes on with these namespaces."""
        self._offers, self._is_void, self._all_spaces = {}, bool(self._reported or self._look), spaces

    def is_busy(self) -> bool:
        return bool(self._look) or self._is_void or (bool(self._offers) and self._session.up)

    def take(self) -> list[KVCacheEvent]:
        if self._is_void and not self._look:
            lost, self._reported, self._is_void = self._reported, set(), False
            return self._describe({}, lost)
        is_due = self._offers or time.monotonic() > self._looked_at + LOOK_SECONDS
        if is_due and not self._look and self._session.up and (spaces := self._all_spaces) and spaces.names:
            offers, self._offers = self._offers, {}
            self._look = self._session.ask(lambda client: self._compare(client, spaces.open(client, OWN), offers))
        if not (self._look and self._look.done()):
            return []
        look, self._look, self._looked_at = self._look, None, time.monotonic()
        try:
            return self._describe(*look.result())
        except Error:
            return []

    def _compare(self, client: Client, spaces: list[Namespace], offers: Offers) -> tuple[Offers, set[bytes]]:
        """Gives the offers that are new, and the keys that are gone."""
        if spaces is not self._spaces or not self._subscription:
            if self._subscription:
                self._subscription.close()
            self._subscription = None
            self._subscription, self._spaces = client.subscribe(spaces, changes_only=True), spaces
        deadline = time.monotonic() + LOOK_SECONDS
        while time.monotonic() < deadline and (events := self._subscription.read(0)):
            if any(each.kind in (EventKind.RESET, EventKind.FLUSHED) for each in events):
                self._doubted |= self._reported
            self._doubted.update(each.key for each in events if each.kind == EventKind.REMOVED)
        doubted = self._doubted & self._reported
        fresh = [key for key in offers if key not in self._reported]
        held = self._held(client, [*doubted, *fresh])
        found, lost = {key: offers[key] for key in fresh if key in held}, doubted - held
        self._reported -= lost
        self._reported.update(found)
        self._doubted = set()
        return found, lost

    def _held(self, client: Client, keys: list[bytes]) -> set[bytes]:
        ranks, held = len(self._spaces), set[bytes]()
        for some in batches(keys, ranks):
            found = client.find(self._spaces, some)
            held.update(key for i, key in enumerate(some) if all(found[i * ranks : (i + 1) * ranks]))
        return held

    def _describe(self, found: Offers, lost: set[bytes]) -> list[KVCacheEvent]:
        stored, by_group = [], dict[int, list[bytes | int]]()
        for key, (request, (group, start, end)) in found.items():
            size, blocks = self._geometry.groups[group].block, self._blocks.setdefault(key, [])
            for last in range(start - start % size + size, end + 1, size):
                blocks.append(block := (group, self._hash_at(request, last)))
                self._copies[block] += 1
                if self._copies[block] == 1:
                    stored.append(self._stored(request, group, last - size, last))
        for block in (block for key in lost for block in self._blocks.pop(key, ())):
            self._copies[block] -= 1
            if not self._copies[block]:
                del self._copies[block]
                by_group.setdefault(block[0], []).append(maybe_convert_block_hash(block[1]))
        return [*(BlockRemoved(hashes, MEDIUM_CPU, group_idx=group) for group, hashes in by_group.items()), *stored]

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
            medium=MEDIUM_CPU,
            lora_name=adapter.name if adapter else None,
            extra_keys=to_event_extra_keys([extra_keys(request, start, end, 0)[0]]),
            group_idx=group,
            kv_cache_spec_kind=kind,
            kv_cache_spec_sliding_window=window,
            **({"lookahead_token_ids": [beyond]} if beyond else {}),
        )
