"""Compares every byte that kvside.device moves with what torch's own indexing gives."""

import random
from collections.abc import Callable

import torch

import kvside
from kvside.device import Device, Layer, Part
from kvside.identity import digest_tensors

from .rig import KIB, MIB, Rig, Way, finish, keys_for, load, require, save

BLOCKS, SEEDS = 12, 16
PAGE_BYTES = 1, 48, 1000, 4 * KIB, 4 * KIB + 16, 9001, 32 * KIB, 100 * KIB


def run(rig: Rig) -> None:
    # So small an arena is registered in pieces of 2 MiB, across which many objects lie.
    with (
        kvside.Sidecar("16MiB", listen="127.0.0.1:0") as far,
        kvside.Sidecar("16MiB", listen="127.0.0.1:0", peers=[str(far.address)], flags=["--peer-timeout=20"]) as near,
        near.connect(timeout=60) as client,
        far.connect(timeout=60) as far_client,
    ):
        for way in rig.ways:
            with rig.attempt():
                for seed in range(SEEDS):
                    check_layout(rig, client, way, seed)
                check_stream_order(rig, client, way)
                check_pull_and_damage(rig, near, client, far_client, way)
                print(f"{way or 'default'}: {SEEDS} layouts, the order of streams, a pull and damage are right")
        with rig.attempt():
            check_change_of_size(rig, near, client)
            print("the copies are right after the arena has shrunk and grown back")
    check_digest(rig)
    print("the hash of weights is the same as on the CPU, and follows one bit")


def objects_of(tensors: list[torch.Tensor], blocks: list[int]) -> list[bytes]:
    return [row.numpy().tobytes() for row in torch.cat([each[blocks] for each in tensors], dim=1).cpu()]


def check_layout(rig: Rig, client: kvside.Client, way: Way, seed: int) -> None:
    """Two groups, with pages that are short and long, aligned and not. Every other layout interleaves its tensors."""
    dice = random.Random(seed)
    sizes, groups = dice.choices(PAGE_BYTES, k=6), [0, 1, 0] if seed % 4 < 2 else [0, 0, 1]
    gaps = [dice.randrange(3) * 16 * (seed % 2) for _ in sizes]
    widths = [size + gap for size, gap in zip(sizes, gaps, strict=True)]

    def carve(memory: torch.Tensor) -> list[Layer]:
        if seed % 2:
            parts = [each.view(BLOCKS, -1) for each in memory.split([BLOCKS * width for width in widths])]
        else:
            parts = list(memory.view(BLOCKS, -1).split(widths, dim=1))
        pages = [part[:, :size] for part, size in zip(parts, sizes, strict=True)]
        return [Layer(pages[2 * layer : 2 * layer + 2], group) for layer, group in enumerate(groups)]

    def of_group(memory: torch.Tensor, group: int) -> list[torch.Tensor]:
        return [each for layer in carve(memory) if layer.group == group for each in layer.tensors]

    source, target = (rig.noise(BLOCKS * sum(widths)) for _ in range(2))
    expected, space, keys, parts = target.clone(), rig.new_space(client), keys_for(16), []
    with Device(client, carve(source), copy_with=way) as saver, Device(client, carve(target), copy_with=way) as loader:
        for group, indices in enumerate([range(8), range(8, 16)]):
            taken, given = (dice.sample(range(BLOCKS), 8) for _ in range(2))
            save(saver, space, [keys[each] for each in indices], taken, group)
            with client.lock(space, [keys[each] for each in indices]) as lease:
                stored = [bytes(lease.view(each)) for each in range(lease.wait().hits)]
            require(stored == objects_of(of_group(source, group), taken), f"a save of layout {seed} by {way} differs")
            for into, out_of in zip(of_group(expected, group), of_group(source, group), strict=True):
                into[given] = out_of[taken]
            parts.append(Part(indices, given, group=group))
        finish(loader.load(client.lock(space, keys), parts))
    require(torch.equal(target, expected), f"a load of layout {seed} by {way} differs, or wrote elsewhere")


def check_stream_order(rig: Rig, client: kvside.Client, way: Way) -> None:
    """A slow CUDA graph writes the blocks, and the host never waits for it. Another is captured while copies run."""
    cache, fresh = rig.noise(4, 2 * BLOCKS, 32 * KIB), rig.noise(4, BLOCKS, 32 * KIB)
    square = torch.randn(*[2048 if rig.has_gpu else 8] * 2, device=rig.place)

    def step() -> None:
        for _ in range(20):
            torch.mm(square, square)
        cache[:, :BLOCKS] = fresh

    with Device(client, [Layer([each]) for each in cache], copy_with=way) as device:
        replay = capture(rig, step)
        for _ in range(4):
            space, keys = rig.new_space(client), keys_for(BLOCKS)
            fresh.copy_(rig.noise(*fresh.shape))
            replay()
            saving = device.save(space, keys, range(BLOCKS))
            saving.commit()
            replay = capture(rig, step, lambda: finish(saving))
            replay()
            loading = device.load(client.lock(space, keys), [Part(range(BLOCKS), range(BLOCKS, 2 * BLOCKS))])
            seen = []
            for layer, tensor in enumerate(cache):
                loading.wait_layer(layer)
                seen.append(tensor[BLOCKS:].clone())
            finish(loading)
            require(torch.equal(torch.stack(seen), fresh), f"a copy by {way} ran out of order with torch's stream")

        # A whole save and a whole load inside a capture, on a stream that the capture does not know.
        aside, space = torch.cuda.Stream() if rig.has_gpu else None, rig.new_space(client)
        stream = aside.cuda_stream if aside else None

        def copy_both_ways() -> None:
            (copy := device.save(space, keys, range(BLOCKS), stream=stream)).commit()
            finish(copy)
            finish(
                device.load(client.lock(space, keys), [Part(range(BLOCKS), range(BLOCKS, 2 * BLOCKS))], stream=stream)
            )

        cache[:, BLOCKS:] = 0
        rig.synchronize()
        capture(rig, step, copy_both_ways)()
        require(torch.equal(cache[:, BLOCKS:], fresh), f"a copy by {way} during a capture differs")


def capture(rig: Rig, work: Callable[[], None], meanwhile: Callable[[], None] = lambda: None) -> Callable[[], None]:
    """`meanwhile` runs inside the capture, in which CUDA forbids many calls to all threads of the process."""
    if not rig.has_gpu:
        meanwhile()
        return work
    graph, stream = torch.cuda.CUDAGraph(), torch.cuda.Stream()
    stream.wait_stream(torch.cuda.current_stream())
    with torch.cuda.stream(stream):
        work()  # cuBLAS sets itself up for each stream.
        graph.capture_begin()
        try:
            work()
            meanwhile()
        finally:
            graph.capture_end()
    torch.cuda.current_stream().wait_stream(stream)
    return lambda: graph.replay()


def check_pull_and_damage(rig: Rig, near: kvside.Sidecar, client: kvside.Client, far: kvside.Client, way: Way) -> None:
    cache, wanted, keys = rig.noise(2, BLOCKS, 256 * KIB), rig.noise(2, BLOCKS, 256 * KIB), keys_for(BLOCKS)
    space = rig.new_space(client)
    far.put(far.namespace(space.name), keys, objects_of(list(wanted), list(range(BLOCKS))))
    with Device(client, [Layer(list(cache))], copy_with=way) as device:
        load(device, client.lock(space, keys), range(BLOCKS))
        require(torch.equal(cache, wanted), f"a load by {way} from a peer differs")

        with client.reserve(space, ["damaged"], [device.object_bytes()]) as room:
            room.tensor(0).fill_(0x5A)
            room.commit()
        with (near.dir / "arena").open("r+b") as arena:
            arena.seek(arena.read().index(b"\x5a" * 512 * KIB) + 256 * KIB)
            arena.write(b"\0")
        statuses = device.load(client.lock(space, ["damaged"]), [Part([0], [0])]).wait()
        require(statuses == [kvside.Status.CORRUPT], f"a load by {way} of a damaged object gave {statuses}")


def check_change_of_size(rig: Rig, sidecar: kvside.Sidecar, client: kvside.Client) -> None:
    """The arena's end gets new pages, while the GPU still has the old ones pinned."""
    cache, keys = rig.noise(14, MIB), keys_for(14)
    with Device(client, [Layer([cache])]) as device:
        device.wait_ready()
        for size in "4MiB", "16MiB":
            sidecar.start(size)
        space, wanted = rig.new_space(client), rig.noise(14, MIB)
        client.put(space, keys, objects_of([wanted], list(range(14))))
        load(device, client.lock(space, keys), range(14))
    require(torch.equal(cache, wanted), "a load read the pages that the arena had before it shrank")


def check_digest(rig: Rig) -> None:
    rows = 6000 if rig.has_gpu else 60
    weights = {
        "plain": torch.randn(rows, 4097).bfloat16(),
        "transposed": torch.randn(300, 70).T,
        "odd": torch.randint(256, (1001,), dtype=torch.uint8),
    }
    moved = {name: each.to(rig.place, copy=True) for name, each in weights.items()}
    require(digest_tensors(moved.items()) == digest_tensors(weights.items()), "the hash of weights differs by device")
    moved["plain"].view(torch.int16)[-1, -1] ^= 1
    require(digest_tensors(moved.items()) != digest_tensors(weights.items()), "the hash of weights missed a bit")
