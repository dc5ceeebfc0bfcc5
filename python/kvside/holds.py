"""Leases, reservations and caches: the ways to hold memory of the arena."""

from __future__ import annotations

from collections.abc import Generator, Iterable, Sequence
from contextlib import suppress
from enum import IntEnum
from typing import TYPE_CHECKING, Any, NamedTuple, Self

from . import _native
from ._events import ALL, slices
from ._tensors import Data, Shape, as_array, as_tensor
from .errors import STATUSES, Error, Status

if TYPE_CHECKING:
    import numpy.typing as npt
    import torch

    from .client import Client
    from .transfers import Task


class LockResult(NamedTuple):
    done: bool
    """The task has ended, so nothing below changes any more."""
    final: int
    """The leading keys whose outcome is known: hits, or with `each` at last all."""
    hits: int
    peer_hits: int
    disk_hits: int
    shortfall: Status
    """OK, or why a peer's or the disk's objects are missing. What did hit is good all the same."""


class Object(NamedTuple):
    address: int
    """For native code. It is valid only while the key is locked: see `Lease.keep_alive`."""
    size: int
    checksum: int
    pulled: bool
    from_disk: bool


class Source(IntEnum):
    """Where a lock found a key."""

    MEMORY = 0
    PEER = 1
    DISK = 2
    OBJECT_STORE = 4


class Token(NamedTuple):
    """Names a lease to other clients of the same sidecar."""

    session: int
    lease: int


class _Hold:
    """To end a hold while a view of it is alive raises ViewError, and the hold then ends with the last view."""

    __slots__ = ("__weakref__", "_handle", "client", "id")

    def __init__(self, client: "Client", handle: _native.HoldHandle, id: int) -> None:
        self.client, self._handle = client, handle
        self.id = id
        """The kvs_id."""

    def __enter__(self) -> Self:
        return self

    @property
    def ended(self) -> bool:
        return not _native.is_open(self._handle)

    def keep_alive(self) -> memoryview:
        """An empty view, which keeps the whole hold and its client valid for native code until it is released."""
        return _native.pin(self._handle)

    def detach(self) -> int:
        """Gives the id to native code, which must end the hold."""
        _native.detach(self._handle)
        return self.id


class Lease(_Hold):
    """A lock's task, and the objects that it holds. Leaving its `with` unlocks it, with no round trip."""

    __slots__ = ()

    def __exit__(self, failure: object, *_: object) -> None:
        try:
            self.unlock(wait=False)
        except Error:
            if failure is None:
                raise

    def __await__(self) -> Generator[Any, None, LockResult]:
        return self.until().__await__()

    def poll(self) -> LockResult:
        """The result so far. It costs no round trip."""
        return self._result(0, 0)

    def wait(self, at_least: int | None = None, timeout: float | None = None) -> LockResult:
        """Waits until the task ends, which it does by its deadline, or until so many leading keys are final.

        After `timeout` seconds it gives the result so far.
        """
        wanted = ALL if at_least is None else at_least
        result = self._result(0, 0)
        if not result.done:
            for wait_ms in slices(timeout):
                result = self._result(wanted, wait_ms)
                if result.done or result.final >= wanted:
                    break
        return result

    async def until(self, at_least: int | None = None) -> LockResult:
        """As `wait`, for asyncio. `await lease` is short for `await lease.until()`."""
        wanted = ALL if at_least is None else at_least

        def poll() -> LockResult | None:
            result = self._result(0, 0, wake=False)
            return result if result.done or result.final >= wanted else None

        return await self.client._events.until(self.id, poll)

    def objects(self) -> list[Object | None]:
        """Those of the final keys, None for a miss. Key k of namespace n has the index k * namespaces + n."""
        return [
            Object(address, size, checksum, bool(flags & 1), bool(flags & 2)) if address else None
            for address, size, checksum, flags in _native.objects(self._handle)
        ]

    def sources(self) -> list[Source | None]:
        """For each final key, None for a miss. If its objects differ, a peer counts before the object store."""
        order = Source.PEER, Source.OBJECT_STORE, Source.DISK
        known = [next((each for each in order if flags & each), Source.MEMORY) for flags in range(8)]
        return [known[flags & 7] if flags >= 0 else None for flags in _native.sources(self._handle)]

    def view(self, key: int, *, rank: int = 0) -> memoryview:
        """The bytes of the key at this index, in place and read-only. `rank` chooses among the namespaces."""
        return _native.view_object(self._handle, key, rank)

    def array(self, key: int, dtype: "npt.DTypeLike" = "u1", shape: Shape = -1, *, rank: int = 0) -> "npt.NDArray[Any]":
        """The same as a NumPy array."""
        array: npt.NDArray[Any] = as_array(self.view(key, rank=rank), dtype, shape)
        return array

    def tensor(
        self, key: int, dtype: "torch.dtype | None" = None, shape: Shape = -1, *, rank: int = 0
    ) -> "torch.Tensor":
        """The same as a tensor. Torch has no read-only tensors, so a write to it ends the process with SIGSEGV."""
        return as_tensor(self.view(key, rank=rank), dtype, shape)

    def read(self, targets: Iterable[Data], first: int = 0) -> int:
        """Copies the objects from the index `first` on, one to each target, and checks their checksums.

        The targets of misses stay as they are. Returns the number of objects copied. Raises as `verify` does.
        """
        return _native.read(self._handle, targets, first)

    def verify(self) -> None:
        """Checks the objects against their checksums in place, which a view does not do.

        Raises CorruptError once the sidecar has dropped the damaged ones, so that they can be stored or pulled again.
        """
        _native.verify(self._handle)

    def share(self) -> Token:
        """For `Client.join`."""
        return Token(*_native.share(self._handle))

    def unlock_keys(self, indices: Iterable[int]) -> None:
        """Releases the keys at these indices, in all namespaces. Each must be final."""
        _native.unlock_keys(self._handle, indices)

    def unlock(self, *, wait: bool = True) -> None:
        """Ends the lease, and its task. Without `wait`, the sidecar learns of it within milliseconds."""
        try:
            (_native.unlock if wait else _native.unlock_async)(self._handle)
        finally:
            self.client._events.wake(self.id)

    def _result(self, at_least: int, wait_ms: int, wake: bool = True) -> LockResult:
        done, final, hits, peer_hits, disk_hits, shortfall = _native.result(self._handle, at_least, wait_ms)
        if wake:
            self.client._events.wake(self.id)
        return LockResult(done, final, hits, peer_hits, disk_hits, STATUSES[shortfall])


class Reservation(_Hold):
    """Room for new objects. Leaving its `with` commits it, or after an exception aborts it."""

    __slots__ = ("_writers", "statuses")

    def __init__(self, client: "Client", handle: _native.HoldHandle, id: int, statuses: bytes) -> None:
        super().__init__(client, handle, id)
        self.statuses = [STATUSES[each] for each in statuses]
        """For each key: OK if it has a slot to write, else EXISTS, NO_ROOM or DECLINED. A commit updates this."""
        self._writers: list[Task] = []

    def __exit__(self, failure: object, *_: object) -> None:
        if failure is not None:
            with suppress(Error):
                self.abort(wait=False)
        elif not self.ended or self.client.closed:
            self.commit()

    def view(self, key: int) -> memoryview:
        """The slot of the key at this index, to write in."""
        return _native.view_slot(self._handle, key)

    def array(self, key: int, dtype: "npt.DTypeLike" = "u1", shape: Shape = -1) -> "npt.NDArray[Any]":
        """The same as a NumPy array."""
        array: npt.NDArray[Any] = as_array(self.view(key), dtype, shape)
        return array

    def tensor(self, key: int, dtype: "torch.dtype | None" = None, shape: Shape = -1) -> "torch.Tensor":
        """The same as a tensor."""
        return as_tensor(self.view(key), dtype, shape)

    def commit(self) -> list[Status]:
        """Makes the slots objects, and returns `statuses`. EXISTS is new where another writer came first.

        It first waits for the transfers into the slots. If one has failed, it aborts and raises that failure.
        """
        try:
            for task in self._writers:
                task.wait()
        except BaseException:
            with suppress(Error):
                self.abort(wait=False)
            raise
        self.statuses = [STATUSES[each] for each in _native.commit(self._handle)]
        return self.statuses

    def abort(self, *, wait: bool = True) -> None:
        """Cancels the transfers into the slots, and gives the space back. Without `wait`, it takes no round trip."""
        try:
            for task in self._writers:
                task.close()
        finally:
            (_native.abort if wait else _native.abort_async)(self._handle)


class Cache(_Hold):
    """Mutable paged memory, which peers can name. Leaving its `with` destroys it."""

    __slots__ = ("name", "shape")

    def __init__(
        self, client: "Client", handle: _native.HoldHandle, id: int, name: str, shape: tuple[int, ...]
    ) -> None:
        super().__init__(client, handle, id)
        self.name, self.shape = name, shape
        """Layers, tensors in a layer, blocks in a tensor, and bytes in a block."""

    def __exit__(self, failure: object, *_: object) -> None:
        try:
            self.destroy()
        except Error:
            if failure is None:
                raise

    def view(self) -> memoryview:
        """All of its bytes, to read and write in place."""
        return _native.view_slot(self._handle, 0)

    def array(self, dtype: "npt.DTypeLike" = "u1", block_shape: Sequence[int] = (-1,)) -> "npt.NDArray[Any]":
        """The same as a NumPy array, of the shape [layers, tensors, blocks, *block_shape]."""
        array: npt.NDArray[Any] = as_array(self.view(), dtype, (*self.shape[:3], *block_shape))
        return array

    def tensor(self, dtype: "torch.dtype | None" = None, block_shape: Sequence[int] = (-1,)) -> "torch.Tensor":
        """The same as a tensor."""
        return as_tensor(self.view(), dtype, (*self.shape[:3], *block_shape))

    def destroy(self) -> None:
        """Transfers that have begun keep the memory until they end."""
        _native.destroy_cache(self._handle)
