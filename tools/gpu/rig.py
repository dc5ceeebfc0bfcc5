"""The processor under test, its sidecar, and paged tensors on it."""

import itertools
import os
import shutil
import time
import traceback
from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, contextmanager
from functools import cached_property
from typing import Literal

import torch

import kvside
from kvside.device import HAS_CUDA, Copy, Device, Layer, Part

KIB, MIB, GIB = 1 << 10, 1 << 20, 1 << 30
Way = Literal["engine", "kernel"] | None


class WrongError(Exception):
    pass


def require(condition: object, otherwise: str) -> None:
    if not condition:
        raise WrongError(otherwise)


def finish(copy: Copy) -> None:
    if set(copy.wait() or ()) != {kvside.Status.OK}:
        raise RuntimeError(f"a copy failed: {copy.cause}")


class Rig(ExitStack):
    def __init__(self, is_small: bool) -> None:
        super().__init__()
        if not is_small and not (HAS_CUDA and torch.cuda.is_available()):
            raise RuntimeError("torch finds no usable GPU" if HAS_CUDA else "this kvside was built without CUDA")
        self.has_gpu, self.place = not is_small, torch.device("cpu" if is_small else "cuda:0")
        self.ways: list[Way] = ["kernel", "engine", None] if self.has_gpu else [None]
        self.missed_targets: list[str] = []
        self.is_wrong = self.is_incomplete = False
        self._names = itertools.count()
        name = torch.cuda.get_device_name() if self.has_gpu else "the CPU"
        print(f"kvside {kvside.__version__} on {name}, with torch {torch.__version__} and {os.cpu_count()} CPUs")

    @cached_property
    def client(self) -> kvside.Client:
        """Of a sidecar with 64 GiB, or with as much as fits."""
        free_memory = os.sysconf("SC_AVPHYS_PAGES") * os.sysconf("SC_PAGE_SIZE")
        room = min(shutil.disk_usage("/dev/shm").free, free_memory) * 9 // 10 // GIB * GIB
        if self.has_gpu and room < 16 * GIB:
            raise RuntimeError(f"the arena needs 16 GiB, and /dev/shm or the memory has room for {room // GIB}")
        sidecar = self.enter_context(kvside.Sidecar(min(64 * GIB, room) if self.has_gpu else 64 * MIB))
        return self.enter_context(sidecar.connect(timeout=60, sparse=True))

    def keep_registered(self) -> Device:
        """A device that keeps the arena registered for the parts that follow."""
        if not hasattr(self, "_keeper"):
            self._keeper = self.enter_context(Device(self.client, [Layer([self.noise(2, 16)])]))
        return self._keeper

    def new_space(self, client: kvside.Client | None = None) -> kvside.Namespace:
        return (client or self.client).namespace(f"check/{next(self._names)}")

    def noise(self, *shape: int) -> torch.Tensor:
        return torch.randint(256, shape, dtype=torch.uint8, device=self.place)

    def synchronize(self) -> None:
        if self.has_gpu:
            torch.cuda.synchronize()

    def seconds(self, work: Callable[[], object]) -> float:
        self.synchronize()
        began = time.perf_counter()
        work()
        self.synchronize()
        return time.perf_counter() - began

    @contextmanager
    def attempt(self) -> Iterator[None]:
        """Notes a failure, and lets the other checks go on."""
        try:
            yield
        except WrongError as error:
            print(f"WRONG: {error}")
            self.is_wrong = True
        except Exception:
            traceback.print_exc()
            self.is_incomplete = True

    def expect_speed(self, is_met: bool, otherwise: str) -> None:
        """The targets are for a GPU."""
        if self.has_gpu and not is_met:
            self.missed_targets.append(otherwise)


def keys_for(count: int) -> list[bytes]:
    return kvside.derive_keys(range(count), 1)


def save(device: Device, space: kvside.Namespace, keys: Sequence[bytes], blocks: Sequence[int], group: int = 0) -> None:
    copy = device.save(space, keys, blocks, group=group)
    copy.commit()
    finish(copy)


def load(device: Device, lease: kvside.Lease, blocks: Sequence[int]) -> None:
    finish(device.load(lease, [Part(range(len(blocks)), blocks)]))
