"""NIXL: READ from another process's memory, over UCX's TCP transport.

It stores nothing. The reader knows the addresses, so no lookup or lock is timed. Objects lie scattered, as in a cache
that has been in use; NIXL would merge neighbours into one transfer.
"""

import importlib
import mmap
import os
import random
from collections.abc import Sequence
from functools import cache
from typing import Any

from ..adapter import NEAR, TUNED_UCX, Client, Cluster, Keys, Slots, address_of, require
from ..plan import VOLUME_BYTES
from ..remote import Remote


@cache
def places(size: int) -> list[int]:
    return random.Random(0).sample(range(VOLUME_BYTES // size), VOLUME_BYTES // size)


class Agent:
    def __init__(self, name: str, has_thread: bool) -> None:
        nixl = importlib.import_module("nixl")  # Only now is UCX's environment set.
        self.nixl = nixl.nixl_agent(name, nixl.nixl_agent_config(enable_prog_thread=has_thread, backends=["UCX"]))

    def register(self, address: int) -> bytes:
        self.nixl.register_memory([(address, VOLUME_BYTES, 0, "")], "DRAM")
        return bytes(self.nixl.get_agent_metadata())


class Holder(Client):
    """Writes to the far process's memory, which this process shares only so as to fill it."""

    def __init__(self, memory: memoryview) -> None:
        self.memory = memory

    def keys(self, ids: Sequence[int], size: int) -> Keys:
        return [places(size)[number % len(places(size))] for number in ids]

    def put(self, keys: Keys, source: Slots, first: int = 0) -> int:
        for place, view in zip(keys, source.views):
            self.memory[place * source.size : (place + 1) * source.size] = view
        return len(keys)

    def read(self, keys: Keys, target: Slots) -> int:
        raise NotImplementedError

    def clear(self) -> None:
        pass


class Reader(Holder):
    def __init__(self, memory: memoryview, metadata: bytes) -> None:
        super().__init__(memory)
        self.agent = Agent("near", has_thread=False)
        self.far = self.agent.nixl.add_remote_agent(metadata)
        self.lists: dict[int, tuple[Any, Any]] = {}

    def allocate(self, size: int) -> memoryview:
        memory = super().allocate(size)
        self.base = address_of(memory)
        self.agent.register(self.base)
        return memory

    def prepare(self, agent: str, base: int, size: int) -> Any:
        return self.agent.nixl.prep_xfer_dlist(
            agent, [(base + at, size, 0) for at in range(0, VOLUME_BYTES, size)], "DRAM"
        )

    def read(self, keys: Keys, target: Slots) -> int:
        nixl, size = self.agent.nixl, target.size
        if size not in self.lists:  # In the round that warms up.
            self.lists[size] = self.prepare("", self.base, size), self.prepare(self.far, address_of(self.memory), size)
        first = (target.addresses[0] - self.base) // size
        here, there = self.lists[size]
        transfer = nixl.make_prepped_xfer("READ", here, list(range(first, first + len(keys))), there, keys)
        state = nixl.transfer(transfer)
        while state == "PROC":
            state = nixl.check_xfer_state(transfer)
        require(state == "DONE", f"a transfer ended as {state}")
        nixl.release_xfer_handle(transfer)
        return len(keys)


class Servers(Cluster):
    def start(self) -> None:
        os.environ.update(UCX_TLS="tcp", UCX_NET_DEVICES="lo", NIXL_LOG_LEVEL="ERROR", NIXL_TELEMETRY_ENABLE="n")
        if self.name == "nixl-tuned":
            os.environ.update(TUNED_UCX)
        self.memory = memoryview(mmap.mmap(-1, VOLUME_BYTES))
        self.far = Remote.fork(lambda: Agent("far", has_thread=True))  # Over TCP, that thread answers the reads.
        self.far.call("open")

    def connect(self, node: int, is_guest: bool = False) -> Client:
        if node == NEAR:
            return Reader(self.memory, self.far.call("register", address_of(self.memory)))
        return Holder(self.memory)
