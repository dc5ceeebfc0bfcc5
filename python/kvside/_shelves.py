"""What the plug-ins for SGLang, LMCache and vLLM's offloading share: a cache in which every failure is a miss.

An item, such as a page or a chunk, is a fixed number of pieces, and each piece is an object. So one native call copies
a whole batch between scattered buffers and the arena, and checks every checksum.
"""

import hashlib
import inspect
import logging
import threading
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager, suppress
from dataclasses import dataclass, field, fields
from typing import Any, Self, TypeVar

from ._tensors import Data
from .client import Client, Namespace, connect
from .errors import DeadlineError, Error, InvalidError, LayoutMismatchError, LimitError, NoRoomError, Status
from .holds import Lease
from .identity import Identity

log = logging.getLogger("kvside")
T = TypeVar("T")
KEYS_MAX, OBJECTS_MAX = 65536, 262144  # In one call.
# It has a mark for each namespace that an engine has cleared on this node. Peers keep their copies, since no peer may
# empty another, so no plug-in on this node asks them for a marked namespace.
CLEARED_NAMESPACE = "kvside/cleared"
CLEARED_SHARE = 256  # The marks take at most this fraction of the arena, and are the last to be evicted.


@dataclass(frozen=True)
class Options:
    """Those that every engine takes. The vLLM connector adds its own."""

    dir: str | None = None
    model_id: str | None = None
    timeout: float = 2.0
    peer_timeout: float = 5.0

    @classmethod
    def parse(cls, given: object) -> Self:
        if not isinstance(given, Mapping):
            raise InvalidError(f"kvside's options must be a mapping, not {given!r}")
        defaults = {each.name: each.default for each in fields(cls)}
        for name, value in given.items():
            if name not in defaults:
                raise InvalidError(f"kvside has no option {name!r}; it has {', '.join(defaults)}")
            if defaults[name] is None:
                wanted, is_good = "some text", isinstance(value, str) and value != ""
            elif defaults[name] == ():
                wanted, is_good = "a list of texts", type(value) is list and all(type(each) is str for each in value)
            elif type(defaults[name]) is bool:
                wanted, is_good = "true or false", type(value) is bool
            elif type(defaults[name]) is int:
                wanted, is_good = "a whole number from 1 to 4096", type(value) is int and 0 < value <= 4096
            else:
                most = 1 if name.endswith("_share") else 3600
                wanted = f"a number above 0 and up to {most}"
                is_good = type(value) in (int, float) and 0 < value <= most
            if not is_good:
                raise InvalidError(f"kvside's option {name} must be {wanted}, not {value!r}")
        return cls(**given)


class Store:
    """A client that one call waits for when the sidecar goes down, and no other until it is back."""

    def __init__(self, host: str, options: Options) -> None:
        self.host, self.options = host, options
        self._client: Client | None = None
        self._is_down = threading.Lock()
        self._is_closed = threading.Event()
        try:
            self._reach()
        except DeadlineError as error:
            self._lose(error)

    @property
    def is_up(self) -> bool:
        return not self._is_down.locked() and not self._is_closed.is_set()

    def clear(self, name: str) -> None:
        """Empties a namespace on this node for good. It raises, since whoever clears a cache relies on that."""
        try:
            client = self.client()
        except _DownError:
            raise DeadlineError("the sidecar is down, so the cache was not cleared") from None
        space, cleared = client.namespace(name), client.namespace(CLEARED_NAMESPACE)
        stats = client.report()
        if client.flush(space) or stats["listen"] or stats.get("object_store_state"):  # All of it may be elsewhere.
            client.set_quota(cleared, stats["bytes_capacity"] // CLEARED_SHARE)
            client.set_priority(cleared, "high")
            client.put(cleared, [_mark(name)], [name.encode()], chained=False)
            client.flush(space)  # What another engine pulled before it saw the mark.

    def close(self) -> None:
        self._is_closed.set()
        with self._is_down:
            if self._client:
                self._client.close()

    def client(self) -> Client:
        if not self.is_up or not self._client:
            raise _DownError
        return self._client

    @contextmanager
    def forgiving(self) -> Iterator[None]:
        try:
            yield
        except _DownError:
            pass
        except DeadlineError as error:
            self._lose(error)
        except Error as error:
            log.warning("kvside: %s", error)

    def _reach(self) -> None:
        if self._client:
            self._client.ping()
        else:
            self._client = connect(self.options.dir, timeout=self.options.timeout, name=self.host)

    def _lose(self, error: Error) -> None:
        if self._is_down.acquire(blocking=False):
            log.warning("kvside: going on without the cache until the sidecar answers: %s", error)
            threading.Thread(target=self._regain, name="kvside-reconnect", daemon=True).start()

    def _regain(self) -> None:
        try:
            while not self._is_closed.wait(0.1):
                with suppress(Error):
                    self._reach()
                    log.warning("kvside: the sidecar answers again")
                    return
        finally:
            self._is_down.release()


class _DownError(Exception):
    pass


@dataclass(frozen=True)
class Shelf:
    """A namespace whose items all have the same number of pieces. Buffers are listed item after item."""

    store: Store
    identity: Identity
    pieces: int
    _spaces: list[Namespace] = field(default_factory=list, init=False)

    @property
    def name(self) -> str:
        return self.identity.namespace

    def put(
        self,
        items: Sequence[str],
        buffers: Sequence[Data],
        parent: str | None = None,
        chained: bool = True,
        optional: bool = False,
    ) -> list[bool]:
        """An item that is declined counts as stored, as one would that was evicted at once."""
        statuses: list[Status] = []
        with self.store.forgiving():
            client, space, _ = self._open()
            before = self._keys([parent])[-1] if parent and chained else b""
            for keys in batches(self._keys(items), 1):
                values = buffers[len(statuses) : len(statuses) + len(keys)]
                try:
                    statuses += client.put(space, keys, values, parent=before, chained=chained, optional=optional)
                except NoRoomError as error:
                    statuses += error.statuses
                    break
                before = keys[-1] if chained else b""
        return self._whole(items, [each in (Status.OK, Status.EXISTS, Status.DECLINED) for each in statuses])

    def lock(self, items: Sequence[str], *, each: bool = False, peek: bool = False) -> "Found":
        """Waits for what peers have."""
        with self.store.forgiving():
            client, space, is_local = self._open()
            leases, sizes, timeout = [], list[int | None](), self.store.options.peer_timeout
            for keys in batches(self._keys(items), 1):
                leases.append(lease := client.lock(space, keys, each=each, local=is_local, peek=peek, timeout=timeout))
                hits = lease.wait().hits
                found = [one and one.size for one in lease.objects()]
                sizes += found + [None] * (len(keys) - len(found))
                if hits < len(keys) and not each:
                    break
            return Found(self, self._whole(items, [size is not None for size in sizes]), leases, sizes)
        return Found(self, [False] * len(items))

    def count_leading(self, items: Sequence[str]) -> int:
        """Of a chain, here or at peers. It pulls nothing. A chain loses its last pieces first, so those tell."""
        with self.store.forgiving():
            client, space, is_local = self._open()
            keys = self._keys(items, self.pieces - 1)
            return client.lookup(space, keys, peers=not is_local, timeout=self.store.options.peer_timeout)
        return 0

    def find(self, items: Sequence[str]) -> list[bool]:
        """Says which items are here or at peers. It pulls nothing."""
        found: list[bool] = []
        with self.store.forgiving():
            client, space, is_local = self._open()
            for keys in batches(self._keys(items), 1):
                found += client.find(space, keys, peers=not is_local, timeout=self.store.options.peer_timeout)
        return self._whole(items, found)

    def retain(self, name: str, items: Sequence[str], seconds: int) -> None:
        with self.store.forgiving(), suppress(LimitError):
            client, space, _ = self._open()
            for keys in batches(self._keys(items), 1) or [[]]:
                client.retain(space, name, keys, seconds)

    def call(self, action: Callable[[Client, Namespace], None]) -> None:
        """For an action whose failure does not matter."""
        with self.store.forgiving():
            client, space, _ = self._open()
            action(client, space)

    def _open(self) -> tuple[Client, Namespace, bool]:
        """Also says whether the namespace was cleared, so that no peer may be asked."""
        client = self.store.client()
        if not self._spaces:
            self._spaces[:] = client.namespace(self.name), client.namespace(CLEARED_NAMESPACE)
            self.identity.publish(client)
        space, cleared = self._spaces
        return client, space, client.lookup(cleared, [_mark(self.name)]) == 1

    def _keys(self, items: Sequence[str], first_piece: int = 0) -> list[bytes]:
        suffixes = [piece.to_bytes(4, "big") for piece in range(first_piece, self.pieces)]
        digests = (hashlib.sha256(item.encode()).digest()[:28] for item in items)
        return [digest + suffix for digest in digests for suffix in suffixes]

    def _whole(self, items: Sequence[str], has_piece: Sequence[bool]) -> list[bool]:
        starts = range(0, len(items) * self.pieces, self.pieces)
        return [sum(has_piece[start : start + self.pieces]) == self.pieces for start in starts]


@dataclass(frozen=True)
class Found:
    """The outcome of a lock. The items that hit stay in the arena for as long as this lives."""

    shelf: Shelf
    hits: list[bool]
    leases: Sequence[Lease] = ()
    sizes: Sequence[int | None] = ()

    def read(self, buffers: Sequence[Any]) -> list[bool]:
        """Fills the buffers of the hits, and says which items are good. The other buffers may be overwritten."""
        with self.shelf.store.forgiving():
            for size, buffer in zip(self.sizes, buffers, strict=False):
                if size not in (None, wanted := memoryview(buffer).nbytes):
                    raise LayoutMismatchError(f"an object in {self.shelf.name} has {size} bytes, not {wanted}")
            for lease, some in zip(self.leases, batches(list(buffers), 1), strict=False):
                lease.read(some)
            return self.hits
        return [False] * len(self.hits)


def _mark(namespace: str) -> bytes:
    return hashlib.sha256(namespace.encode()).digest()


def held_by_caller(kind: type) -> Any:
    """The nearest object of this class that a caller has in a variable, or None.

    Neither host hands a plug-in what the KV depends on, but each makes the plug-in in a call that has it at hand.
    """
    frame = inspect.currentframe()
    while frame := frame and frame.f_back:
        for value in list(frame.f_locals.values()):
            if issubclass(type(value), kind):
                return value
    return None


def batches(keys: list[T], namespaces: int) -> list[list[T]]:
    """Each fits in one call."""
    most = min(KEYS_MAX, OBJECTS_MAX // namespaces)
    return [keys[first : first + most] for first in range(0, len(keys), most)]
