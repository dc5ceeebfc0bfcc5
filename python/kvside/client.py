"""A session with a sidecar. kvside.h gives the details of each call."""

from __future__ import annotations

import json
import os
from array import array
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass, field
from typing import Any, Literal, NamedTuple, Self
from weakref import WeakMethod

from . import _native
from ._arguments import Namespace as Namespace
from ._arguments import Spaces, batch_flags, handle_of, handles_of, milliseconds
from ._events import ALL, Events, slices
from ._tensors import Data
from .cluster import Cluster
from .errors import STATUSES, Error, InvalidError, Status
from .handoff import Queue
from .holds import Cache, Lease, Reservation
from .subscription import Subscription
from .transfers import Hold, Side, Task

Key = bytes | str
"""1 to 64 bytes. A str stands for its UTF-8."""

Topic = Literal[
    "stats",
    "namespaces",
    "sessions",
    "leases",
    "caches",
    "peers",
    "latencies",
    "queues",
    "groups",
    "routes",
    "grants",
    "timings",
]


class Entry(NamedTuple):
    key: bytes
    size: int
    checksum: int


@dataclass(frozen=True)
class Mapping:
    """The addresses of two views of the arena: objects lie in the first, and slots in the second."""

    _handle: object = field(repr=False, compare=False)
    readable: int
    writable: int
    size: int
    device_view: int
    """A third view, into which no object or slot points. Register this one with a device."""


class Client:
    """Made by `connect`. Threads may share it, and a call that can block releases the GIL."""

    def __init__(self, handle: _native.ClientHandle, timeout: float) -> None:
        self._handle, self._timeout = handle, timeout
        self._events = Events(handle)
        self._sidecar: object = None  # Keeps a private sidecar running.
        self._closers: list[WeakMethod[Callable[[], object]]] = []
        self.closed = False

    def __enter__(self) -> Self:
        return self

    def __exit__(self, failure: object, *_: object) -> None:
        try:
            self.close()
        except Error:
            if failure is None:
                raise

    def close(self) -> None:
        """Releases all that the client holds, once the calls that other threads are in have returned."""
        while self._closers:
            if method := self._closers.pop()():
                method()
        self.closed = True
        try:
            _native.close(self._handle)
        finally:
            self._events.wake_all()

    @property
    def pointer(self) -> int:
        """The address of the kvs_client, for native code. It is valid until `close`."""
        return _native.client_pointer(self._handle)

    def before_close(self, method: Callable[[], object]) -> None:
        """Has `close` first call this method of an object that uses `pointer`, if that object still lives."""
        self._closers = [*(each for each in self._closers if each()), WeakMethod(method)]

    def ping(self) -> None:
        _native.ping(self._handle)

    def set_numa_node(self, node: int | None) -> None:
        """Asks for what this client stores to lie on that NUMA node. A `Device` on a GPU does that by itself."""
        _native.set_numa_node(self._handle, 0 if node is None else node + 1)

    def namespace(self, name: str, layout: str = "") -> Namespace:
        """The name says what the bytes mean, and the layout what form they have. An empty layout matches any."""
        return Namespace(self, name, layout)

    def put(
        self,
        space: Namespace,
        keys: Iterable[Key],
        values: Iterable[Data],
        *,
        parent: Key = b"",
        chained: bool = True,
        optional: bool = False,
    ) -> list[Status]:
        """Copies the values in, and gives OK or EXISTS for each. If one finds no room, those before it are stored.

        In a chain each key is the parent of the next, and eviction takes children first. With `optional`, a full
        sidecar may leave out the keys that are not worth their room. Those are DECLINED, which is no error.
        """
        codes = _native.put(self._handle, handle_of(space), keys, parent, batch_flags(chained, optional), values)
        return [STATUSES[each] for each in codes]

    def reserve(
        self,
        space: Namespace,
        keys: Iterable[Key],
        sizes: Iterable[int],
        *,
        parent: Key = b"",
        chained: bool = True,
        optional: bool = False,
    ) -> Reservation:
        """Takes room to write the objects in place. It raises NoRoomError only if that leaves nothing to write."""
        return Reservation(
            self, *_native.reserve(self._handle, handle_of(space), keys, parent, batch_flags(chained, optional), sizes)
        )

    def lookup(
        self,
        spaces: Spaces,
        keys: Iterable[Key],
        *,
        each: bool = False,
        ram: bool = False,
        peers: bool = False,
        peek: bool = False,
        timeout: float | None = None,
    ) -> int:
        """Counts the leading keys that hit on this node, or with `each` all that do. It is a hint, and locks nothing.

        `ram` leaves the disk out, and so never costs a round trip. `peers` adds what a lock could pull, and waits up to
        `timeout` for their answers. The sidecar then counts the misses, unless `peek` is set.
        """
        flags = _flags(each, False, peek, ram, peers)
        return _native.lookup(self._handle, handles_of(spaces), keys, flags, milliseconds(timeout))

    def find(
        self,
        spaces: Spaces,
        keys: Iterable[Key],
        *,
        each: bool = True,
        ram: bool = False,
        peers: bool = False,
        timeout: float | None = None,
    ) -> list[bool]:
        """As `lookup` with `peek`, for each object. Key k of namespace n has the index k * namespaces + n."""
        flags = _flags(each, False, True, ram, peers)
        return _native.find(self._handle, handles_of(spaces), keys, flags, milliseconds(timeout))

    def lock(
        self,
        spaces: Spaces,
        keys: Iterable[Key],
        *,
        each: bool = False,
        local: bool = False,
        ram: bool = False,
        peek: bool = False,
        timeout: float | None = None,
    ) -> Lease:
        """Locks the longest prefix that the arena holds, and starts to pull the rest from wherever it is.

        `each` takes each object by itself, `local` asks neither peers nor the object store, `ram` not the disk either,
        and `peek` leaves the eviction order and the counters alone.
        The pull may take `timeout` seconds, by default the client's.
        """
        flags = _flags(each, local, peek, ram)
        return Lease(self, *_native.lock(self._handle, handles_of(spaces), keys, flags, milliseconds(timeout)))

    def prefetch(
        self, spaces: Spaces, keys: Iterable[Key], *, each: bool = False, timeout: float | None = None
    ) -> None:
        """Starts the pull that `lock` would, does not wait for it, and holds nothing."""
        _native.prefetch(self._handle, handles_of(spaces), keys, _flags(each, False, False), milliseconds(timeout))

    @property
    def cluster(self) -> Cluster:
        """The calls that concern all nodes."""
        return Cluster(self)

    def join(self, token: Sequence[int]) -> Lease:
        """Takes a lease of this client's own on what the lease of that `Lease.share` holds now."""
        session, lease = token
        return Lease(self, *_native.join(self._handle, session, lease))

    def mapping(self, hold: Hold | None = None) -> Mapping:
        """What this hold points into, or the newest, to register with a device. It stays mapped while it lives."""
        return Mapping(*_native.hold_mapping(self._handle, hold.id if hold else 0))

    def create_cache(
        self, space: Namespace, name: str, *, layers: int, tensors: int, blocks: int, block_bytes: int
    ) -> Cache:
        """Takes mutable memory from the arena, and publishes it to peers. Its bytes start undefined."""
        shape = layers, tensors, blocks, block_bytes
        return Cache(self, *_native.create_cache(self._handle, handle_of(space), name, *shape), name, shape)

    def transfer(
        self, source: Side | Hold, destination: Side | Hold, *, streamed: bool = False, timeout: float | None = None
    ) -> Task:
        """Starts a pull if the source is at a peer, a push if the destination is, and otherwise a local copy.

        In a `streamed` push from a cache, each layer leaves when `Task.ready` says so.
        """
        sides = [each if isinstance(each, Side) else Side(each) for each in (source, destination)]
        fields = [_fields_of(each) for each in sides]
        return self._task(_native.transfer(self._handle, fields[0], fields[1], streamed, milliseconds(timeout)), sides)

    def receive(self, name: str, destination: Side | Hold, *, timeout: float | None = None) -> Task:
        """Opens the pieces to pushes that give this name. Use a name once, such as a request's id."""
        side = destination if isinstance(destination, Side) else Side(destination)
        return self._task(_native.receive(self._handle, name, _fields_of(side), milliseconds(timeout)), [side])

    def push(
        self,
        spaces: Spaces,
        keys: Iterable[Key],
        peer: str,
        *,
        each: bool = False,
        peek: bool = False,
        timeout: float | None = None,
    ) -> Task:
        """Has the peer store the objects that a local lock would take."""
        query = handles_of(spaces), keys, _flags(each, False, peek), milliseconds(timeout)
        return Task(self, *_native.push(self._handle, *query, peer))

    def wait(self, tasks: Iterable[Task], at_least: int | None = None, timeout: float | None = None) -> list[Task]:
        """Waits until all of the tasks, or so many, have ended well or not. Gives those that have, also at `timeout`."""
        given = list(tasks)
        running = [task._handle for task in given if not task.poll().done]
        wanted = ALL if at_least is None else at_least - (len(given) - len(running))
        if running and wanted > 0:
            any(_native.wait(self._handle, running, wanted, wait_ms) for wait_ms in slices(timeout))
        return [task for task in given if task.poll().done]

    def link(self, peers: Iterable[str], *, timeout: float | None = None) -> None:
        """Adds these sidecars to those that locks ask. If some fail, the error's `statuses` say which."""
        _native.link(self._handle, peers, milliseconds(timeout))

    def unlink(self, peers: Iterable[str], *, force: bool = False, timeout: float | None = None) -> None:
        """The reverse. It waits for the transfers on the links, or with `force` fails them."""
        _native.unlink(self._handle, peers, force, milliseconds(timeout))

    def set_role(self, role: Literal["prefill", "decode", "both"]) -> None:
        """Transfers and pushes between nodes never leave a decode node, and never enter a prefill node."""
        _native.set_role(self._handle, role)

    def create_queue(
        self,
        name: str,
        *,
        depth: int = 0,
        deliveries: int = 0,
        ttl: float | None = None,
        model: str | None = None,
        members: Iterable[str] = (),
        ordered: bool = False,
    ) -> Queue:
        """Makes a queue, of depth 128 and with 5 deliveries by default. With `members` it is a group of those queues.

        A member is a name, or HOST:PORT/NAME at a peer. To make the same queue again is no error.
        """
        _native.queue_create(self._handle, name, ordered, depth, deliveries, milliseconds(ttl), model, members)
        return Queue(self, name)

    def queue(self, name: str) -> Queue:
        """One that exists on this node. It costs no round trip."""
        return Queue(self, name)

    def bind(self, routes: Iterable[tuple[str, str]], *, timeout: float | None = None) -> None:
        """Takes pairs of a source and a destination. If some fail, the error's `statuses` say which."""
        self._change_routes(list(routes), True, timeout)

    def unbind(self, routes: Iterable[tuple[str, str]]) -> None:
        """The reverse. No ticket is lost."""
        self._change_routes(list(routes), False, None)

    def _change_routes(self, routes: list[tuple[str, str]], binds: bool, timeout: float | None) -> None:
        sources, places = [source for source, _ in routes], [place for _, place in routes]
        _native.route_bind(self._handle, sources, places, binds, milliseconds(timeout))

    def clear_model(self, model: str) -> tuple[int, int]:
        """Drops the model's tickets, paged caches and objects on this node, and counts the first and the last."""
        return _native.clear_model(self._handle, model)

    def time_tickets(self, on: bool) -> None:
        """Switches the report "timings"."""
        _native.time_tickets(self._handle, on)

    def _task(self, started: tuple[_native.HoldHandle, int], sides: list[Side]) -> Task:
        task = Task(self, *started, sides)
        if isinstance(room := sides[-1].hold, Reservation):
            room._writers.append(task)
        return task

    def fileno(self) -> int:
        """For an event loop other than asyncio: readable while `changed` would give something. Do not read it."""
        return _native.event_fd(self._handle)

    def changed(self) -> list[int]:
        """The ids of the tasks that have news which no call has reported."""
        return _native.changed(self._handle, False)

    def remove(self, space: Namespace, keys: Iterable[Key]) -> int:
        """Removes the keys from this node, and counts them. Whoever holds one keeps its bytes."""
        return _native.remove(self._handle, handle_of(space), keys)

    def flush(self, space: Namespace) -> int:
        """Removes every object of the namespace from this node, counts them, and forgets the layout."""
        return _native.flush(self._handle, handle_of(space))

    def entries(self, space: Namespace, *, pinned: bool = False) -> list[Entry]:
        """Lists the namespace, or only what has a pin, in no order."""
        return [Entry(*each) for each in _native.entries(self._handle, handle_of(space), pinned)]

    def subscribe(self, spaces: Spaces = (), *, changes_only: bool = False, tiers: bool = False) -> Subscription:
        """Follows the keys of these namespaces, or of all: first those that are stored, unless `changes_only`.

        With `tiers` it also says when only the disk has a key.
        """
        flags = (1 if changes_only else 0) | (2 if tiers else 0)
        subscription = Subscription(_native.subscribe(self._handle, handles_of(spaces), flags))
        self.before_close(subscription.close)
        return subscription

    def set_quota(self, space: Namespace, size: int | None) -> None:
        """Bounds the bytes of the namespace on this node. At its quota it evicts its own objects, or gets no room."""
        _native.set_quota(self._handle, handle_of(space), _limit(size, "a quota"))

    def set_ttl(self, space: Namespace, seconds: int | None) -> None:
        """Has this node remove each object that has been neither stored nor locked for so many whole seconds."""
        _native.set_ttl(self._handle, handle_of(space), _limit(seconds, "a time to live"))

    def set_priority(self, space: Namespace, priority: Literal["low", "normal", "high"]) -> None:
        """Eviction takes the lowest that has an object to give."""
        _native.set_priority(self._handle, handle_of(space), priority)

    def set_weight(self, space: Namespace, percent: int | None) -> None:
        """The compute that a hit saves for each byte, where a namespace with no weight has 100. Eviction goes by it."""
        _native.set_weight(self._handle, handle_of(space), _limit(percent, "a weight"))

    def pin(self, space: Namespace, keys: Iterable[Key]) -> int:
        """Keeps the keys from eviction and expiry, also after this client ends. Counts those that this node holds."""
        return _native.pin_keys(self._handle, handle_of(space), keys)

    def unpin(self, space: Namespace, keys: Iterable[Key]) -> int:
        """Counts those that had a pin."""
        return _native.unpin_keys(self._handle, handle_of(space), keys)

    def retain(self, space: Namespace, name: str, keys: Iterable[Key], seconds: int = 300) -> int:
        """Keeps the keys from eviction for so long, under a name such as a conversation's. Counts those in the arena.

        A key that the arena lacks is kept once it arrives. At a bound it keeps what fits, and raises LimitError.
        """
        return _native.retain(self._handle, handle_of(space), name, keys, seconds)

    def release(self, space: Namespace, name: str, keys: Iterable[Key] = ()) -> int:
        """Ends the retention, and counts its keys. Its objects, and those of `keys`, are then evicted first."""
        return _native.release(self._handle, handle_of(space), name, keys)

    def invalidate(self, space: Namespace, name: str, keys: Iterable[Key] = ()) -> int:
        """Ends the retention, removes its objects and those of `keys` from this node, and counts them."""
        return _native.invalidate(self._handle, handle_of(space), name, keys)

    def report(self, topic: Topic = "stats") -> Any:
        """What `kvctl --json` prints for the topic."""
        return json.loads(_native.report(self._handle, topic))

    def set_log_level(self, level: Literal["debug", "info", "warning", "error"]) -> None:
        """Sets the least level that the sidecar logs, until it stops."""
        _native.set_log_level(self._handle, level)


def connect(
    dir: str | os.PathLike[str] | None = None,
    *,
    timeout: float | None = None,
    name: str | None = None,
    copy_threads: int = 0,
    prefault: bool = False,
    sparse: bool = False,
) -> Client:
    """Attaches to the sidecar in `dir`: by default $KVSIDE_DIR, else /dev/shm/kvside.

    `timeout` is the deadline of this call and of each later one, by default 5 seconds. `name` is shown to the operator.
    `prefault` maps every page of the arena at once, rather than on first use. `sparse` maps no page of a lease
    ahead of its use, for a process that reads few of the objects that it locks.
    """
    path = None if dir is None else os.fsencode(dir)
    timeout = 5 if timeout is None else timeout
    flags = (1 if prefault else 0) | (4 if sparse else 0)
    return Client(_native.connect(path, flags, milliseconds(timeout), copy_threads, name), timeout)


def derive_keys(tokens: Iterable[int], chunk_tokens: int, seed: Key = b"") -> list[bytes]:
    """One key for each whole chunk of tokens, which may be a list, an array or a tensor.

    Each depends on all tokens before it and on the seed: a salt, or the last key of a chain to continue.
    """
    try:
        words = array("I", tokens.tolist() if hasattr(tokens, "tolist") else list(tokens))
    except (OverflowError, TypeError) as error:
        raise InvalidError(f"tokens must be a flat sequence of numbers from 0 to {2**32 - 1}: {error}") from None
    return _native.derive_keys(seed, words, chunk_tokens)


def checksum(data: Data) -> int:
    """The CRC32C of the bytes, as the sidecar keeps it for each object."""
    return _native.checksum(data)


def _limit(value: int | None, what: str) -> int:
    if value == 0:
        raise InvalidError(f"{what} must be above 0, or None")
    return value or 0


def _fields_of(side: Side) -> tuple[object, ...]:
    return side._fields(None if side.space is None else handle_of(side.space))


def _flags(each: bool, local: bool, peek: bool, ram: bool = False, peers: bool = False) -> int:
    return (1 if each else 0) | (2 if local else 0) | (4 if peek else 0) | (8 if ram else 0) | (16 if peers else 0)
