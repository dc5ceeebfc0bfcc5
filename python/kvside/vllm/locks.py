"""The scheduler's locks, which hold a bounded share of the arena together with those of the node's other engines."""

import threading
import time
from collections import Counter
from concurrent.futures import Future
from contextlib import suppress
from typing import Any

from .._hints import Links
from .._shelves import batches
from ..client import Client
from ..errors import Error
from ..holds import Lease, Source
from .blocks import Geometry, Piece
from .search import Hit, Query, Search
from .session import Session, log
from .settings import Settings
from .shards import Shards, Spaces

# Locks whose loads have not begun. With more, requests would look before those ahead of them had stored anything.
LOCKS_AHEAD = 32
LONG_TOKENS = 16384  # The keys of a longer prompt take too long to wait for in a hook.


class Lock:
    answer: Future[Hit | None]  # None: the node holds too much, so the lock was not taken.

    def __init__(self, query: Query, spaces: Spaces, size: int) -> None:
        self.query, self.spaces, self.size = query, spaces, size
        self.hit: Hit | None = None  # Once the lock has ended.
        self.leases: list[Lease] = []
        self.is_released = False
        self.has_waited = False  # For room on the node. Until it ends, no later lock starts.


class Locks:
    def __init__(self, settings: Settings, shards: Shards, geometry: Geometry) -> None:
        self._settings, self._shards, self._geometry = settings, shards, geometry
        self._ahead: set[Lock] = set()
        self._size = 0
        self._taken: set[Lock] = set()  # Those that may hold something. The threads that search add them.
        self._taking = threading.Lock()
        self._is_full = self._has_asked_again = False
        self._links = Links(settings, log)
        self.spaces = Spaces(shards, None)
        self.session = Session(settings, "vllm scheduler", self._attach, LOCKS_AHEAD)

    def _attach(self, client: Client) -> None:
        self.address = str(self._read_stats(client)["listen"])
        self.spaces.announce(client)

    def _read_stats(self, client: Client) -> dict[str, Any]:
        stats: dict[str, Any] = client.report()
        kept = stats["bytes_pinned"] + stats.get("bytes_retained", 0)
        self._most = (stats["bytes_capacity"] - kept) * self._settings.lock_share
        return stats | {"bytes_held": stats["bytes_held"] - kept}

    def rename(self, weights: str | None) -> None:
        self.spaces = Spaces(self._shards, weights)
        if self.session.up:
            self.session.ask(self.spaces.announce)

    def next_step(self) -> None:
        self._is_full = self._has_asked_again = False

    def start(self, query: Query) -> Lock | None:
        """Once one finds no room, so do the rest in that step, or small prompts would starve a large one."""
        size = self._size_of(query, query.end)
        too_large = self._size and self._size + size > self._most
        self._is_full = self._is_full or bool(too_large) or len(self._ahead) >= LOCKS_AHEAD
        if self._is_full:
            return None
        lock = Lock(query, self.spaces, size)
        self._ask(lock)
        self._ahead.add(lock)
        self._size += size
        return lock

    def _ask(self, lock: Lock) -> None:
        is_short = lock.query.known < LONG_TOKENS
        lock.answer = self.session.ask(lambda client: self._take(client, lock), may_block=True, is_brief=is_short)

    def _take(self, client: Client, lock: Lock) -> Hit | None:
        """If a pull falls short, a second search settles for what has arrived."""
        if lock.query.peer != self.address:
            self._links.open(client, lock.query.peer)
        query, deadline = lock.query, time.monotonic() + self._settings.peer_timeout
        spaces = {each: lock.spaces.open(client, each) for each in lock.spaces.splits(client, query.is_handover)}
        sources: dict[Piece, Source] = {}
        for until in deadline, 0.0:
            hit, size = Search(self._geometry, query, client, spaces, until).run(), 0
            if not hit.objects or lock.is_released:
                return hit
            parts = [
                (split, some) for split, each in hit.objects.items() for some in batches([*each], len(spaces[split]))
            ]
            with self._taking:
                if lock.is_released or not self.session.up:
                    break
                # An engine that holds nothing never waits, so no neighbour can starve it.
                size = self._size_of(query, hit.end)
                if until and self._taken and self._read_stats(client)["bytes_held"] + size > self._most:
                    return None
                self._taken.add(lock)
                earlier, left = len(lock.leases), max(deadline - time.monotonic(), 0.001)
                for split, some in parts:
                    keys = [hit.objects[split][each] for each in some]
                    lock.leases.append(client.lock(spaces[split], keys, ram=not until, peek=not until, timeout=left))
            is_whole = True
            for (_, some), lease in zip(parts, lock.leases[earlier:], strict=True):
                while not (result := lease.wait(timeout=0.1)).done and not lock.is_released:
                    pass
                is_whole = is_whole and result.hits == len(some)
                sources |= {piece: source for piece, source in zip(some, lease.sources(), strict=False) if source}
            if is_whole:
                hit.shares = _shares([each for _, some in parts for each in some], sources, query.start, hit.end)
                return hit
        return Hit(query.start)

    def poll(self, lock: Lock) -> Hit | None:
        """It never waits, but asks once a step while the node holds too much. A lock that failed holds nothing."""
        if lock.hit is None and lock.answer.done():
            try:
                lock.hit = lock.answer.result()
                if not lock.hit and not self._has_asked_again:
                    lock.has_waited = self._has_asked_again = True
                    self._ask(lock)
            except Error as error:
                log.debug("kvside: a lock failed: %s", error)
                lock.hit = Hit(lock.query.start)
            if lock.hit:
                self._resize(lock, self._size_of(lock.query, lock.hit.end))
        self._is_full = self._is_full or (lock.has_waited and not lock.hit)
        return lock.hit

    def begin_load(self, lock: Lock) -> None:
        self._ahead.discard(lock)

    def release(self, lock: Lock) -> None:
        self._ahead.discard(lock)
        self._resize(lock, 0)
        lock.is_released = True
        lock.answer.add_done_callback(lambda _: self._unlock(lock))

    def _unlock(self, lock: Lock) -> None:
        self._taken.discard(lock)
        while lock.leases:
            with suppress(Error):
                lock.leases.pop().unlock(wait=False)

    def _size_of(self, query: Query, end: int) -> int:
        return self._geometry.bytes_between(query.start, end, self._shards.unit_bytes) if end > query.start else 0

    def _resize(self, lock: Lock, size: int) -> None:
        self._size += size - lock.size
        lock.size = size


def _shares(pieces: list[Piece], sources: dict[Piece, Source], start: int, end: int) -> dict[Source, float]:
    """Only the tokens that are loaded count, since a chunk may reach past either end of them."""
    tokens = Counter[Source]()
    for piece in pieces if sources else ():
        tokens[sources.get(piece, Source.MEMORY)] += min(piece.end, end) - max(piece.start, start)
    return {source: count / tokens.total() for source, count in tokens.items() if source}
