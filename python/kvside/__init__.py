"""The client of a kvside sidecar, which holds an LLM engine's KV cache in shared memory.

with kvside.Sidecar(size="1GiB") as sidecar, sidecar.connect() as client:
    space = client.namespace("my-model")
    client.put(space, ["key"], [b"value"])
    with client.lock(space, ["key"]) as lease:
        if lease.wait().hits:
            print(bytes(lease.view(0)))
"""

from . import _native
from ._arguments import Namespace
from .client import Client, Entry, Key, Mapping, checksum, connect, derive_keys
from .cluster import Cluster
from .errors import (
    CancelledError,
    ClosedError,
    CorruptError,
    DeadlineError,
    DeniedError,
    Error,
    ExistsError,
    ForkedError,
    FullError,
    InvalidError,
    LayoutMismatchError,
    LimitError,
    NoRoomError,
    NoSessionError,
    NotFoundError,
    PeerFailedError,
    RunningError,
    StaleError,
    Status,
    SystemFailedError,
    VersionMismatchError,
    ViewError,
)
from .handoff import Delivery, Queue, Ticket, TicketState
from .holds import Cache, Lease, LockResult, Object, Reservation, Source, Token
from .sidecar import Sidecar
from .subscription import Event, EventCause, EventKind, Subscription
from .transfers import Side, Slice, Task, TaskResult

__version__ = _native.version()
__all__ = [
    "Cache", "CancelledError", "Client", "ClosedError", "Cluster", "CorruptError", "DeadlineError", "Delivery",
    "DeniedError", "Entry", "Error", "Event", "EventCause", "EventKind", "ExistsError", "ForkedError", "FullError",
    "InvalidError", "Key", "LayoutMismatchError", "Lease", "LimitError", "LockResult", "Mapping", "Namespace",
    "NoRoomError", "NoSessionError", "NotFoundError", "Object", "PeerFailedError", "Queue", "Reservation",
    "RunningError", "Side", "Sidecar", "Slice", "Source", "StaleError", "Status", "Subscription", "SystemFailedError",
    "Task", "TaskResult", "Ticket", "TicketState", "Token", "VersionMismatchError", "ViewError", "checksum", "connect",
    "derive_keys",
]  # fmt: skip
