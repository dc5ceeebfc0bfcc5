"""Follows which keys a node holds. kvside_events.h gives the details."""

from __future__ import annotations

import threading
from collections.abc import Iterator
from enum import IntEnum
from typing import NamedTuple, Self

from . import _native
from ._events import slices


class EventKind(IntEnum):
    STORED = 1
    REMOVED = 2
    FLUSHED = 3
    RESET = 4
    SYNCED = 5
    ON_DISK = 6


class EventCause(IntEnum):
    NONE = 0
    REQUEST = 1
    PULL = 2
    EVICTION = 3
    EXPIRY = 4
    SNAPSHOT = 5


class Event(NamedTuple):
    kind: EventKind
    cause: EventCause
    namespace: str
    key: bytes
    parent: bytes
    size: int


class Subscription:
    """Made by `Client.subscribe`. To iterate over it gives events without end."""

    def __init__(self, handle: _native.SubscriptionHandle) -> None:
        self._handle, self._turn, self._is_closing = handle, threading.Lock(), False

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def __iter__(self) -> Iterator[Event]:
        while True:
            yield from self.read()

    def read(self, timeout: float | None = None) -> list[Event]:
        """Waits for some events, and gives none after `timeout` seconds. It can be called again after an error."""
        for wait_ms in slices(timeout):
            with self._turn:
                if self._is_closing:  # A lock is not fair, so `close` might wait for ever.
                    _native.unsubscribe(self._handle)
                rows = _native.next_events(self._handle, wait_ms)
            if rows:
                return [
                    Event(EventKind(kind), EventCause(cause), name.decode(errors="surrogateescape"), key, parent, size)
                    for kind, cause, name, key, parent, size in rows
                ]
        return []

    def close(self) -> None:
        """A thread that is reading gets ClosedError."""
        self._is_closing = True
        with self._turn:
            _native.unsubscribe(self._handle)
