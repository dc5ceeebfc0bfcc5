"""Takes one system's measurements, inside its sandbox. The work and the checks are the same for every system."""

import ctypes
import importlib
import os
import random
import statistics
import struct
import sys
import time
from collections.abc import Callable
from functools import cached_property
from itertools import cycle
from multiprocessing.connection import Connection
from pathlib import Path

from .adapter import FAR, NEAR, Client, Cluster, Keys, Slots, address_of, require
from .plan import CHAINS, CROWD, MIB, SMALL_BYTES, VOLUME_BYTES, Stage
from .remote import Remote, serve

TURN_SECONDS, TURN_CALLS_MIN = 0.2, 5
CROWD_SECONDS, IDLE_SECONDS = 0.6, 1.0
BATCH_BYTES_MAX, BATCH_KEYS_MAX = 64 * MIB, 128
STAMP = struct.Struct("Q")

memcmp = ctypes.CDLL(None).memcmp
memcmp.argtypes = [ctypes.c_void_p, ctypes.c_void_p, ctypes.c_size_t]


def cpu_seconds() -> float:
    """Of every process in the sandbox. The clock's number is what clock_getcpuclockid(3) gives."""
    return sum(time.clock_gettime(~int(pid) << 3 | 2) for pid in os.listdir("/proc") if pid.isdigit())


def loopback_bytes() -> int:
    return int(Path("/proc/net/dev").read_text().partition(" lo:")[2].split()[0])


def chain_ids(length: int) -> list[range]:
    first = length * 2**16
    return [range(first + i * length, first + (i + 1) * length) for i in range(CHAINS[length])]


def stamp(slots: Slots, ids: range | list[int]) -> None:
    """Makes each object's bytes its own, so that another's or an earlier round's do not pass."""
    for view, number in zip(slots.views, ids):
        STAMP.pack_into(view, 0, number)
        STAMP.pack_into(view, slots.size - STAMP.size, number)


class Caller:
    """A client that asks for the stocked chains in turn."""

    def __init__(self, client: Client) -> None:
        self.client = client
        self.chains = {length: [client.keys(ids, SMALL_BYTES) for ids in chain_ids(length)] for length in CHAINS}
        self.turns = {length: cycle(random.sample(chains, len(chains))) for length, chains in self.chains.items()}

    def time(self, verb: str, length: int, seconds: float) -> list[float]:
        call, turns = getattr(self.client, verb), self.turns[length]
        micros: list[float] = []
        stop = time.perf_counter() + seconds
        while len(micros) < TURN_CALLS_MIN or time.perf_counter() < stop:
            keys = next(turns)
            start = time.perf_counter()
            hits = call(keys)
            micros.append((time.perf_counter() - start) * 1e6)
            require(hits == length, "a stored key missed")
        self.client.settle()
        return micros


class Worker:
    def __init__(self, make_cluster: Callable[[str, Stage], Cluster], name: str, stage: Stage, crowd: bool) -> None:
        self.cluster = make_cluster(name, stage)
        self.next_id = 2**28
        self.blocks = self.hits = self.stored = 0
        # These fork before a client has started any thread.
        self.unopened = [Remote.fork(lambda: Caller(self.cluster.connect(NEAR, True))) for _ in range(CROWD * crowd)]
        start = time.perf_counter()
        self.cluster.start()
        self.client = self.cluster.connect(NEAR)
        self.start_seconds = time.perf_counter() - start
        self.far = self.cluster.connect(FAR) if stage.nodes > 1 else self.client
        self.source, self.target = self.far.allocate(VOLUME_BYTES), self.client.allocate(VOLUME_BYTES)
        noise = random.Random(0).randbytes(2 * MIB)
        for i in range(VOLUME_BYTES // MIB):
            self.source[i * MIB : (i + 1) * MIB] = noise[i : i + MIB]
        self.blank(VOLUME_BYTES)

    def blank(self, size: int) -> None:
        ctypes.memset(address_of(self.target), 0, size)

    def check(self, size: int) -> None:
        require(memcmp(address_of(self.source), address_of(self.target), size) == 0, "it returned wrong bytes")

    @cached_property
    def stocked(self) -> tuple[Caller, float]:
        """Stores the chains of the latency rows. Also gives the memory that each object took."""
        caller = Caller(self.client)
        source, target = (Slots.cut(memory[: max(CHAINS) * SMALL_BYTES], SMALL_BYTES) for memory in self.buffers)
        before, objects = self.cluster.overhead_bytes(0), 0
        for length, chains in caller.chains.items():
            for ids, keys in zip(chain_ids(length), chains):
                stamp(source, ids)
                require(self.client.put(keys, source[:length]) == length, "it refused a put")
                objects += length
        self.client.settle()
        overhead = (self.cluster.overhead_bytes(objects * SMALL_BYTES) - before) / objects
        for length, chains in caller.chains.items():
            for ids, keys in zip(chain_ids(length), chains):
                stamp(source, ids)
                require(self.client.read(keys, target[:length]) == length, "a stored key missed")
                self.check(length * SMALL_BYTES)
        self.client.settle()
        return caller, overhead

    @cached_property
    def guests(self) -> list[Remote]:
        _ = self.stocked
        for guest in self.unopened:
            guest.call("open")
        return self.unopened

    @property
    def buffers(self) -> tuple[memoryview, memoryview]:
        return self.source, self.target

    def memory(self, _: int) -> list[float]:
        return [self.stocked[1]]

    def idle(self, _: int) -> list[float]:
        self.client.settle()
        time.sleep(IDLE_SECONDS / 4)  # Timers that came due while it was frozen fire now.
        before = cpu_seconds()
        time.sleep(IDLE_SECONDS)
        return [(cpu_seconds() - before) / IDLE_SECONDS * 100]

    def lookup(self, length: int) -> list[float]:
        return [statistics.median(self.stocked[0].time("lookup", length, TURN_SECONDS))]

    def lock(self, length: int) -> list[float]:
        return [statistics.median(self.stocked[0].time("lock", length, TURN_SECONDS))]

    def crowd(self, length: int) -> list[float]:
        for guest in self.guests:
            guest.send("time", "lock", length, CROWD_SECONDS)
        micros = [each for guest in self.guests for each in guest.receive()]
        percentiles = statistics.quantiles(micros, n=100, method="inclusive")
        return [percentiles[49], percentiles[98]]

    def fresh_batches(self, size: int) -> list[tuple[Keys, Slots, Slots]]:
        """Empties the nodes, and makes a round's new keys and new bytes."""
        for client in {self.client, self.far}:
            client.clear()
        source, target = (Slots.cut(memory, size) for memory in self.buffers)
        ids = range(self.next_id, self.next_id + VOLUME_BYTES // size)
        self.next_id = ids.stop
        stamp(source, ids)
        self.blank(VOLUME_BYTES)
        step = min(BATCH_KEYS_MAX, BATCH_BYTES_MAX // size)
        parts = (slice(at, at + step) for at in range(0, len(ids), step))
        return [(self.client.keys(ids[part], size), source[part], target[part]) for part in parts]

    def move(self, call: Callable[[Keys, Slots], int], batches: list[tuple[Keys, Slots]]) -> tuple[float, float]:
        """GB/s, and CPU seconds a GB."""
        self.client.settle()
        cpu, start = cpu_seconds(), time.perf_counter()
        for keys, slots in batches:
            require(call(keys, slots) == len(slots.views), f"{call.__name__} left out some objects")
        seconds = time.perf_counter() - start
        return VOLUME_BYTES / 1e9 / seconds, (cpu_seconds() - cpu) / (VOLUME_BYTES / 1e9)

    def copy(self, size: int) -> list[float]:
        batches = self.fresh_batches(size)
        put = self.move(self.client.put, [(keys, source) for keys, source, _ in batches])
        read = self.move(self.client.read, [(keys, target) for keys, _, target in batches])
        self.check(VOLUME_BYTES)
        return [put[0], read[0], put[1], read[1]]

    def pull(self, size: int) -> list[float]:
        batches = self.fresh_batches(size)
        self.move(self.far.put, [(keys, source) for keys, source, _ in batches])
        before = loopback_bytes()
        figures = self.move(self.client.pull, [(keys, target) for keys, _, target in batches])
        require(loopback_bytes() - before >= VOLUME_BYTES, "the bytes did not cross TCP")
        for keys, _, target in batches:
            self.client.read_pulled(keys, target)
        self.check(VOLUME_BYTES)
        return list(figures)

    def trace(self, size: int, requests: list[list[int]]) -> list[float]:
        """Serves the next part of the trace as an engine would. The shares are of all parts so far."""
        source, target = (Slots.cut(memory[: max(map(len, requests)) * size], size) for memory in self.buffers)
        for view in source.views[1:]:
            view[:] = source.views[0]  # A block's bytes must follow from its id alone.
        seconds = 0.0
        for ids in requests:
            keys = self.client.keys(ids, size)
            stamp(source, ids)
            stamp(target, [2**63] * len(ids))
            start = time.perf_counter()
            hits = self.client.read_prefix(keys, target[: len(ids)])
            self.stored += self.client.put(keys, source[hits : len(ids)], hits) if hits < len(ids) else 0
            seconds += time.perf_counter() - start
            self.check(hits * size)
            self.blocks += len(ids)
            self.hits += hits
        refused = 1 - self.stored / (self.blocks - self.hits)
        return [len(requests) / seconds, self.hits / self.blocks * 100, refused * 100]

    def start(self, _: int) -> list[float]:
        """From launching the servers until a client, its modules already loaded, has its first answer."""
        return [self.start_seconds]


if __name__ == "__main__":
    adapter = importlib.import_module(f"rivals.systems.{sys.argv[1]}")
    pipe: Connection = Connection(int(sys.argv[2]))
    serve(pipe, lambda *arguments: Worker(adapter.Servers, *arguments))
