"""What it costs to register the arena: time, GPU memory, and the delay of an engine that runs meanwhile."""

import statistics
import time

import torch

from .exactness import capture
from .rig import GIB, MIB, Rig


def run(rig: Rig) -> None:
    counter = torch.zeros(1, device=rig.place)

    def step() -> None:
        counter.add_(1)

    def free_memory() -> int:
        return int(torch.cuda.mem_get_info()[0]) if rig.has_gpu else 0

    began = time.monotonic()
    size = rig.client.report()["bytes_capacity"]
    print(f"the sidecar filled {size / GIB:.3g} GiB in {time.monotonic() - began:.1f} s")
    capture(rig, step)
    free_before, began = free_memory(), time.monotonic()
    device = rig.keep_registered()
    opened = time.monotonic() - began
    # vLLM captures its graphs at this point of its start.
    replay = capture(rig, step, lambda: time.sleep(0.2 * rig.has_gpu))
    steps = [rig.seconds(replay)]
    while not device.wait_ready(0.001):
        steps.append(rig.seconds(replay))
    print(f"the device opened in {opened:.2f} s, and had all registered after {time.monotonic() - began:.1f} s")
    print(f"GPU memory taken: {(free_before - free_memory()) / MIB:.0f} MiB")
    print(f"an empty step meanwhile: median {1e3 * statistics.median(steps):.2f} ms, longest {1e3 * max(steps):.1f} ms")
