"""The speed of each way to copy against one contiguous copy, and what it takes from a matrix product beside it."""

import random
import statistics
import time
from collections.abc import Callable
from functools import partial
from typing import Any

import torch

from kvside.device import Copy, Device, Layer, Part

from .exactness import capture
from .rig import GIB, KIB, MIB, Rig, Way, finish, keys_for, load, require, save

LAYERS, ROUNDS = 32, 5
# K and V of 16 tokens of Llama-3-8B, on one of 8 ranks, one of 4, one of 2, and one alone.
PAGE_BYTES = 8 * KIB, 16 * KIB, 32 * KIB, 64 * KIB
LOAD_RATIO_LEAST, SAVE_SLOWDOWN_MOST = 0.9, 0.03


def run(rig: Rig) -> None:
    rig.keep_registered().wait_ready()
    memory = rig.noise(4 * GIB if rig.has_gpu else 4 * MIB)
    pinned = torch.ones(len(memory), dtype=torch.uint8, pin_memory=rig.has_gpu)
    product = Product(rig)
    print(f"{len(memory) / GIB:.3g} GiB in random order: GB/s, the ratio to a contiguous copy, and beside a product")
    print(
        f"{'page':>6} {'way':8}|", *(f"{each:>5} {'ratio':>5} {'GB/s':>5} {'slower':>6} |" for each in ("load", "save"))
    )
    for page_bytes in PAGE_BYTES if rig.has_gpu else PAGE_BYTES[:1]:
        for way in rig.ways:
            with rig.attempt():
                measure(rig, memory, pinned, product, page_bytes, way)


def measure(rig: Rig, memory: torch.Tensor, pinned: torch.Tensor, product: "Product", page: int, way: Way) -> None:
    cache, client, dice = memory.view(LAYERS, -1, page), rig.client, random.Random(page)
    count = cache.shape[1]
    keys, stored, spare = keys_for(count), rig.new_space(), rig.new_space()
    places, blocks = (dice.sample(range(count), count) for _ in range(2))
    # As the vLLM connector does, it puts all tensors in one layer.
    with Device(client, [Layer(list(cache))], copy_with=way) as device:
        expected = cache.random_(256).clone()
        save(device, stored, [keys[each] for each in places], blocks)
        cache.zero_()
        load(device, client.lock(stored, keys), blocks)
        targets = [blocks[each] for each in places]
        for layer, wanted in zip(cache, expected, strict=True):
            require(torch.equal(layer[targets], wanted[blocks]), f"pages of {page} bytes by {way} differ")

        def timed_save() -> float:
            seconds = rig.seconds(lambda: save(device, spare, keys, blocks))
            client.flush(spare)
            return seconds

        def end_save(copy: Copy) -> None:
            copy.commit()
            finish(copy)
            client.flush(spare)

        rounds = [
            (
                rig.seconds(lambda: memory.copy_(pinned, non_blocking=True)),
                rig.seconds(lambda: load(device, client.lock(stored, keys), blocks)),
                rig.seconds(lambda: pinned.copy_(memory, non_blocking=True)),
                timed_save(),
            )
            for _ in range(ROUNDS)
        ]
        floor_in, ours_in, floor_out, ours_out = (statistics.median(each) for each in zip(*rounds, strict=True))
        beside_in = product.beside(
            lambda: partial(device.load, client.lock(stored, keys), [Part(range(count), blocks)]), finish
        )
        beside_out = product.beside(lambda: partial(device.save, spare, keys, blocks), end_save)
    client.flush(stored)

    columns = (
        f"{len(memory) / ours / 1e9:5.1f} {floor / ours:5.2f} {len(memory) / seconds / 1e9:5.1f} {slowdown:6.1%} |"
        for ours, floor, (seconds, slowdown) in [(ours_in, floor_in, beside_in), (ours_out, floor_out, beside_out)]
    )
    print(f"{page // KIB:3}KiB {way or 'default':8}|", *columns)
    if way is None:
        pages = f"pages of {page // KIB} KiB"
        rig.expect_speed(floor_in / ours_in >= LOAD_RATIO_LEAST, f"a load of {pages} is under {LOAD_RATIO_LEAST}x")
        rig.expect_speed(beside_out[1] < SAVE_SLOWDOWN_MOST, f"a save of {pages} costs over {SAVE_SLOWDOWN_MOST:.0%}")


class HostEvent:
    """torch.cuda.Event, for the CPU."""

    def record(self, _: object = None) -> None:
        self.ms = 1e3 * time.perf_counter()

    def query(self) -> bool:
        return True

    def elapsed_time(self, later: "HostEvent") -> float:
        return later.ms - self.ms


class Product:
    """Products of two 8192x8192 matrices in bfloat16, back to back, as a model's prefill keeps a GPU busy."""

    AHEAD, SETTLING = 8, 40  # Products that are queued ahead, and that run alone before and after a copy.

    def __init__(self, rig: Rig) -> None:
        self._rig = rig
        square = torch.randn(*[8192 if rig.has_gpu else 64] * 2, dtype=torch.bfloat16, device=rig.place)
        result = torch.empty_like(square)

        def multiply() -> None:
            torch.mm(square, square, out=result)

        self._multiply, self._tensors = capture(rig, multiply), (square, result)
        self._stream = torch.cuda.Stream(priority=-1) if rig.has_gpu else None

    def beside(self, prepare: Callable[[], Callable[..., Copy]], end: Callable[[Copy], None]) -> tuple[float, float]:
        """The medians of the copy's seconds on the GPU, and of the share by which the products were slower meanwhile."""
        rounds = [self._round(prepare(), end) for _ in range(ROUNDS)]
        return statistics.median(each for each, _ in rounds), statistics.median(each for _, each in rounds)

    def _round(self, start: Callable[..., Copy], end: Callable[[Copy], None]) -> tuple[float, float]:
        marks = [self._mark()]

        def multiply(times: int = 1) -> None:
            for _ in range(times):
                self._multiply()
                marks.append(self._mark())
                while not marks[max(0, len(marks) - self.AHEAD)].query():
                    pass

        multiply(2 * self.SETTLING)
        began = self._mark(self._stream)
        copy = start(stream=self._stream.cuda_stream if self._stream else None)
        multiply()
        while not self._is_queued(copy):
            multiply()
        ended = self._mark(self._stream)
        while not ended.query():
            multiply()
        multiply(self.SETTLING)
        self._rig.synchronize()
        end(copy)

        first, last = (marks[0].elapsed_time(each) for each in (began, ended))
        times = [marks[0].elapsed_time(each) for each in marks[self.SETTLING :]]
        spans = list(zip(times, times[1:], strict=False))
        during = [to - since for since, to in spans if to > first and since < last]
        alone = [to - since for since, to in spans if to <= first or since >= last]
        return (last - first) / 1e3, statistics.mean(during) / statistics.mean(alone) - 1

    def _is_queued(self, copy: Copy) -> bool:
        if not self._stream:
            return copy.wait_layer(0, timeout=0)
        with torch.cuda.stream(self._stream):  # The products must not wait for the copy.
            return copy.wait_layer(0, timeout=0)

    def _mark(self, stream: Any = None) -> Any:
        event = torch.cuda.Event(enable_timing=True) if self._rig.has_gpu else HostEvent()
        event.record(stream)
        return event
