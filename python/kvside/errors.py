"""The statuses of kvside.h, and an exception for each that is a failure."""

from collections.abc import Iterable, Sequence
from enum import IntEnum
from typing import ClassVar

from . import _native


class Status(IntEnum):
    OK = 0
    RUNNING = 1
    EXISTS = 2
    NOT_FOUND = 3
    NO_ROOM = 4
    TIMEOUT = 5
    INVALID = 6
    LIMIT = 7
    LAYOUT_MISMATCH = 8
    VERSION_MISMATCH = 9
    STALE = 10
    FORKED = 11
    PEER_FAILED = 12
    CORRUPT = 13
    SYSTEM = 14
    NO_SESSION = 15
    CANCELLED = 16
    DENIED = 17
    FULL = 18
    DECLINED = 19

    def __str__(self) -> str:
        return _native.status_name(self)


STATUSES = list(Status)  # Indexing this is ten times as fast as Status(number).


class Error(Exception):
    """The base of all of kvside's errors."""

    status: ClassVar[Status | None] = None
    statuses: Sequence[Status] = ()
    """What became of each key of a put that found no room, each item of a task, or each peer or route of a call."""


class RunningError(Error):
    """The lock is still pulling from a peer, or the task has not ended."""

    status = Status.RUNNING


class ExistsError(Error):
    """The name is taken. A key that is already stored is not an error."""

    status = Status.EXISTS


class NotFoundError(Error, LookupError):
    """No such lease, cache, receive or queue, or no such key in it. A lock that misses is not an error."""

    status = Status.NOT_FOUND


class NoRoomError(Error):
    """The arena or the namespace's quota is too small, or what could make room is held."""

    status = Status.NO_ROOM


class DeadlineError(Error, TimeoutError):
    """The sidecar did not answer, or the task did not end, in time. The client stays usable."""

    status = Status.TIMEOUT


class InvalidError(Error, ValueError):
    """A wrong argument."""

    status = Status.INVALID


class LimitError(Error):
    """Past a stated limit."""

    status = Status.LIMIT


class LayoutMismatchError(Error):
    """The namespace holds another layout."""

    status = Status.LAYOUT_MISMATCH


class VersionMismatchError(Error):
    """The two sides share no protocol or format version."""

    status = Status.VERSION_MISMATCH


class StaleError(Error):
    """The namespace was flushed, or the arena wiped, in the meantime."""

    status = Status.STALE


class ForkedError(Error):
    """The client belongs to the parent of this process."""

    status = Status.FORKED


class PeerFailedError(Error):
    """A peer went away or fell silent."""

    status = Status.PEER_FAILED


class CorruptError(Error):
    """Bytes did not match their checksum."""

    status = Status.CORRUPT


class SystemFailedError(Error, OSError):
    """The operating system refused."""

    status = Status.SYSTEM


class NoSessionError(Error):
    """The sidecar cannot see this session's lock."""

    status = Status.NO_SESSION


class CancelledError(Error):
    """The task was stopped on request."""

    status = Status.CANCELLED


class DeniedError(Error):
    """A node's role, its draining, or a queue's grants do not allow it."""

    status = Status.DENIED


class FullError(Error):
    """The queue is at its depth."""

    status = Status.FULL


class ClosedError(Error, ValueError):
    """The client is closed, or the lease, reservation or cache has ended."""


class ViewError(Error, BufferError):
    """A view was alive when its memory was to be given up. The memory stays valid until the last view is gone."""


def failure(status: int, message: str, statuses: Iterable[int] = ()) -> Error:
    """The exception that stands for a status."""
    error = next((each for each in Error.__subclasses__() if each.status == status), Error)(message)
    error.statuses = [STATUSES[each] for each in statuses]
    return error
