"""The scheduler's locks, which hold a bounded share of the arena together with those of the node's other engines."""

from concurrent.futures import Future
from contextlib import suppress
from typing import Any

from ..client import Client
from ..errors import Error
from ..holds import Lease, Token
from ..identity import Identity
from .blocks import Block
from .messages import Shard
from .session import Session, Spaces, log
from .settings import Settings

# Locks whose loads have not begun. With more, requests would look before those ahead of them had stored anything.
LOCKS_AHEAD = 32
KEYS_MAX, OBJECTS_MAX = 65536, 262144  # In one query.
Answer = Future[tuple[Lease, Token] | None]  # None: the node holds too much, so the lock was not taken.


class Lock:
    answer: Answer

    def __init__(self, blocks: list[Block], keys: list[bytes], namespaces: tuple[str, ...], size: int) -> None:
        self.blocks, self.keys, self.namespaces, self.size = blocks, keys, namespaces, size
        self.held: dict[Block, int] | None = None  # Once the lock has ended: what hit, with the index of its key.
        self.peer_share = 0.0


class Locks:
    def __init__(self, settings: Settings, shards: list[Shard], is_one_chain: bool) -> None:
        self._settings, self._shards, self._each = settings, shards, not is_one_chain
        self._block_bytes = [sum(sizes) for sizes in zip(*(shard.object_bytes for shard in shards), strict=True)]
        self._ahead: set[Lock] = set()
        self._size = 0
        self._taken: set[Lock] = set()  # Those that may hold something. The session's thread adds them.
        self._is_full = self._has_asked_again = False
        self._spaces, self._identities = Spaces(shards), list[Identity]()
        self.namespaces: tuple[str, ...] = ()  # Empty while the weights have no name.
        self.session = Session(settings, "vllm scheduler", self._attach)

    def _attach(self, client: Client) -> None:
        self.client, self.address = client, str(self._read_stats(client)["listen"])
        self._announce(client)

    def _read_stats(self, client: Client) -> dict[str, Any]:
        stats: dict[str, Any] = client.report()
        self._most = stats["bytes_capacity"] * self._settings.lock_share
        return stats

    def rename(self, identities: list[Identity]) -> None:
        self._identities, self.namespaces = identities, tuple(each.namespace for each in identities)
        if self.session.up:
            self.session.ask(self._announce)

    def _announce(self, client: Client) -> None:
        for identity in self._identities:
            client.ping()  # `publish` would wait out a frozen sidecar for each shard, and tell nobody.
            identity.publish(client)

    def next_step(self) -> None:
        self._is_full = self._has_asked_again = False

    def has_room(self, blocks: list[Block] | None = None) -> bool:
        """Once one is refused, so are the rest in that step, or small prompts would starve a large one."""
        too_large = self._size and self._size + self._size_of(blocks or []) > self._most
        self._is_full = self._is_full or bool(too_large) or len(self._ahead) >= LOCKS_AHEAD
        return not self._is_full

    def start(self, blocks: list[Block], keys: list[bytes]) -> Lock:
        keys = keys[: min(KEYS_MAX, OBJECTS_MAX // len(self._shards))]
        lock = Lock(blocks, keys, self.namespaces, self._size_of(blocks))
        self._ask(lock)
        self._ahead.add(lock)
        self._size += lock.size
        return lock

    def _ask(self, lock: Lock) -> None:
        def take(client: Client) -> tuple[Lease, Token] | None:
            # An engine that holds nothing never waits, so no neighbour can starve it.
            if self._taken and self._read_stats(client)["bytes_held"] + lock.size > self._most:
                return None
            spaces = self._spaces.open(client, lock.namespaces)
            lease = client.lock(spaces, lock.keys, each=self._each, timeout=self._settings.peer_timeout)
            token = lease.share()
            self._taken.add(lock)
            return lease, token

        lock.answer = self.session.ask(take)

    def poll(self, lock: Lock) -> dict[Block, int] | None:
        """Costs no round trip, but for one a step while the node holds too much. A lock that failed holds nothing."""
        if lock.held is None and lock.answer.done():
            try:
                if taken := lock.answer.result():
                    self._read(lock, taken[0])
                elif not self._has_asked_again:
                    self._is_full = self._has_asked_again = True
                    self._ask(lock)
            except Error as error:
                log.debug("kvside: a lock failed: %s", error)
                lock.held = {}
            if lock.held is not None:
                self._resize(lock, self._size_of(list(lock.held)))
        return lock.held

    def share(self, lock: Lock) -> Token:
        self._ahead.discard(lock)
        taken = lock.answer.result()
        assert taken
        return taken[1]

    def release(self, lock: Lock) -> None:
        self._ahead.discard(lock)
        self._resize(lock, 0)
        lock.held = {}
        lock.answer.add_done_callback(lambda _: self._unlock(lock))

    def _unlock(self, lock: Lock) -> None:
        self._taken.discard(lock)
        with suppress(Error):
            if taken := lock.answer.result():
                taken[0].unlock(wait=False)

    def _read(self, lock: Lock, lease: Lease) -> None:
        result = lease.poll()
        if not result.done:
            return
        found: list[int] | range = range(result.hits)
        if self._each and result.hits:
            objects, ranks = lease.objects(), len(self._shards)
            found = [key for key in range(len(objects) // ranks) if all(objects[key * ranks : (key + 1) * ranks])]
        lock.held = {lock.blocks[key]: key for key in found}
        lock.peer_share = result.peer_hits / max(result.hits, 1)

    def _size_of(self, blocks: list[Block]) -> int:
        return sum(self._block_bytes[group] for group, _ in blocks)

    def _resize(self, lock: Lock, size: int) -> None:
        self._size += size - lock.size
        lock.size = size
