"""What a system must offer to be measured, and what its adapters share."""

import ctypes
import hashlib
import mmap
import os
import socket
import subprocess
import time
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass
from itertools import takewhile
from pathlib import Path
from typing import Any

from .plan import Stage

HOST = "127.0.0.1"
NEAR, FAR = 0, 1
WAIT_SECONDS = 120
# A system is frozen while the others run, so it must not take a silent partner for a dead one.
NEVER_SECONDS = 36_000
TUNED_UCX = {"UCX_TCP_TX_SEG_SIZE": "1M", "UCX_TCP_RX_SEG_SIZE": "1M"}

Keys = Any  # A chain of keys, in the form that the system's client takes.


def require(condition: object, failure: str) -> None:
    if not condition:
        raise RuntimeError(failure)


def wait_until(ready: Callable[[], object], what: str, pause_seconds: float = 0.002) -> None:
    deadline = time.monotonic() + WAIT_SECONDS
    while not ready():
        require(time.monotonic() < deadline, f"timed out waiting for {what}")
        time.sleep(pause_seconds)


def is_listening(port: int) -> bool:
    with socket.socket() as probe:
        return probe.connect_ex((HOST, port)) == 0


def flags(**values: object) -> list[str]:
    return [f"--{name}={value}" for name, value in values.items()]


def leading(hits: Iterable[object]) -> int:
    return sum(1 for _ in takewhile(bool, hits))


def private_bytes(process: subprocess.Popen[bytes]) -> int:
    resident, shared = map(int, Path(f"/proc/{process.pid}/statm").read_text().split()[1:3])
    return (resident - shared) * mmap.PAGESIZE


def address_of(memory: memoryview) -> int:
    return ctypes.addressof(ctypes.c_char.from_buffer(memory))


@dataclass
class Slots:
    """Places in the caller's memory, one for each object, in both forms that clients take."""

    size: int
    addresses: list[int]
    views: list[memoryview]

    @classmethod
    def cut(cls, memory: memoryview, size: int) -> "Slots":
        base, offsets = address_of(memory), range(0, len(memory), size)
        return cls(size, [base + at for at in offsets], [memory[at : at + size] for at in offsets])

    def __getitem__(self, part: slice) -> "Slots":
        return Slots(self.size, self.addresses[part], self.views[part])

    def fill(self, values: Iterable[Any]) -> int:
        """Copies the values in, and counts them."""
        count = 0
        for count, (view, value) in enumerate(zip(self.views, values), 1):  # noqa: B007
            view[:] = value
        return count


class Client(ABC):
    """One connection to one node. A system's rows say which of these it has. Each count is of leading keys."""

    def allocate(self, size: int) -> memoryview:
        """Memory to put from and to read into."""
        return memoryview(mmap.mmap(-1, size, flags=mmap.MAP_PRIVATE))

    def keys(self, ids: Sequence[int], size: int) -> Keys:
        """Names a chain of objects of this size. Not timed."""
        return [hashlib.blake2b(b"%d" % number, digest_size=16).hexdigest() for number in ids]

    def lookup(self, keys: Keys) -> int:
        raise NotImplementedError

    def lock(self, keys: Keys) -> int:
        """Locks and unlocks."""
        raise NotImplementedError

    @abstractmethod
    def put(self, keys: Keys, source: Slots, first: int = 0) -> int:
        """Stores the chain from its key `first` on, for which `source` has the bytes. Counts those it stored."""

    @abstractmethod
    def read(self, keys: Keys, target: Slots) -> int:
        """Copies a chain that is all there."""

    def read_prefix(self, keys: Keys, target: Slots) -> int:
        """Copies as much of a chain as is there."""
        return self.read(keys, target)

    def pull(self, keys: Keys, target: Slots) -> int:
        """Brings a chain from the far node, into the target or into this node."""
        return self.read(keys, target)

    def read_pulled(self, keys: Keys, target: Slots) -> None:  # noqa: B027
        """Fills the target, if the pull has not. Not timed."""

    @abstractmethod
    def clear(self) -> None:
        """Empties the node. Not timed."""

    def settle(self) -> None:  # noqa: B027
        """Waits for work that earlier calls left running. Not timed."""


class Cluster(ABC):
    """The servers of one system. They end with the sandbox."""

    def __init__(self, name: str, stage: Stage) -> None:
        self.name, self.stage = name, stage
        self.servers: list[subprocess.Popen[bytes]] = []

    def launch(self, command: Sequence[object], ready: Callable[[], object], **environment: str) -> None:
        server = subprocess.Popen(list(map(str, command)), env=os.environ | environment)
        self.servers.append(server)
        wait_until(lambda: server.poll() is not None or ready(), str(command[0]))
        require(server.poll() is None, f"{command[0]} exited with status {server.returncode}")

    @abstractmethod
    def start(self) -> None:
        """Starts the stage's nodes."""

    @abstractmethod
    def connect(self, node: int, is_guest: bool = False) -> Client:
        """A guest is a further client of the node, in a process of its own."""

    def overhead_bytes(self, payload_bytes: int) -> int:
        """The memory that grows with the number of objects, their payload aside."""
        return sum(map(private_bytes, self.servers))
