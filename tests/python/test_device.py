"""kvside.device. The library's own tests are in tests/device."""

import gc
import os
import subprocess
import sys
import weakref
from pathlib import Path

import numpy as np
import pytest
import torch

import kvside
from kvside import Status
from kvside.device import NO_BLOCK, Device, Gap, Layer, Part

OK = Status.OK


def noise(seed, *shape):
    return np.random.default_rng(seed).integers(1, 2**15, shape, dtype=np.int16)


def saved(device, space, keys, blocks, **options):
    with device.save(space, keys, blocks, **options) as copy:
        copy.commit()
        return copy.wait()


def test_blocks_of_each_group_go_from_tensors_to_arrays(client):
    halves, inverted, windowed = noise(1, 2, 6, 4, 8), noise(2, 6, 4, 8), noise(3, 4, 2, 24)
    space = client.namespace("model")
    tensors = [torch.from_numpy(each) for each in (halves, inverted, windowed)]
    layers = [Layer(list(tensors[0])), Layer([tensors[2][:, 1]], group=1), Layer([tensors[1].transpose(1, 2)])]
    with Device(client, layers) as source:
        assert (source.object_bytes(), source.object_bytes(1)) == (192, 48)
        assert saved(source, space, ["a", "b"], [5, 2]) == [OK, OK]
        assert saved(source, space, ["b", "w"], np.array([0, 3]), group=1) == [Status.EXISTS, OK]

    whole, window = np.zeros((3, 3, 4, 8), np.int16), np.zeros((2, 24), np.int16)
    with Device(client, [Layer([whole]), Layer([window], 1)]) as target:
        lease = client.lock(space, ["a", "b", "w", "absent"], each=True)
        copy = target.load(lease, [Part(range(2), [2, 0]), Part([3, 2], [0, 1], group=1)])
        assert lease.ended
        assert copy.wait_layer(1)
        assert (whole[2, :2] == halves[:, 5]).all() and (whole[0, 2] == inverted[2]).all() and not whole[1].any()
        assert (window[1] == windowed[3, 1]).all() and not window[0].any()
        assert copy.wait() == copy.poll() == [OK, OK, Status.NOT_FOUND, OK]
        assert "key 3" in copy.cause


def test_a_load_picks_one_head_out_of_a_run_of_blocks(client):
    both, own, space = noise(1, 5, 2, 8), np.zeros((3, 8), np.int16), client.namespace("model")
    with Device(client, [Layer([both])]) as source:
        assert saved(source, space, ["run"], [4, 0, 2], lengths=[3]) == [OK]
    with Device(client, [Layer([Gap(16), own])]) as target:
        assert target.load(client.lock(space, ["run"]), [Part([0], [2, NO_BLOCK, 0], lengths=[3])]).wait() == [OK]
        with pytest.raises(kvside.InvalidError, match="gap"):
            target.save(space, ["half"], [0])
    assert (own == [both[2, 1], [0] * 8, both[4, 1]]).all()


def test_a_save_that_is_left_or_dropped_stores_nothing(client):
    space, device = client.namespace("model"), Device(client, [Layer([noise(1, 4, 32)])])
    with device.save(space, ["left"], [0]) as copy:
        assert copy.wait_layer(0) and copy.wait(0.01) is None
    assert copy.poll() == [Status.CANCELLED]
    assert device.save(space, ["dropped"], [0]).wait_layer(0)
    assert client.entries(space) == [] and client.report()["reservations"] == 0


def test_a_copy_keeps_what_it_uses_and_closing_the_client_ends_it(client):
    array = noise(1, 4, 32)
    expected, alive = array[3].tobytes(), weakref.ref(array)
    copy = Device(client, [Layer([array])]).save(client.namespace("model"), ["a"], [3])
    del array
    gc.collect()
    assert alive() is not None
    copy.commit()
    assert copy.wait() == [OK]
    with client.lock(client.namespace("model"), ["a"]) as lease:
        assert bytes(lease.view(0)) == expected
    del copy
    assert alive() is None

    device, space = Device(client, [Layer([noise(2, 4, 32)])]), client.namespace("model")
    undecided = device.save(space, ["b"], [0])
    client.close()
    assert undecided.poll() == [Status.CANCELLED]
    with pytest.raises(kvside.ClosedError, match="device is closed"):
        device.save(space, ["c"], [0])


def test_a_load_that_is_refused_leaves_its_lease():
    with kvside.Sidecar(size="1MiB") as sidecar, sidecar.connect() as client, sidecar.connect() as other:
        space, device = client.namespace("model"), Device(client, [Layer([noise(1, 4, 32)])])
        client.put(space, ["a"], [bytes(64)])
        lease = client.lock(space, ["a"])
        for part, cause in (Part([0], [4]), "block 4"), (Part([0], []), "0 blocks"), (Part([0], [0], 1), "rank 1"):
            with pytest.raises(kvside.InvalidError, match=cause):
                device.load(lease, [part])
        with pytest.raises(kvside.InvalidError, match="another client's"):
            device.load(other.join(lease.share()), [Part([0], [0])])
        with lease.view(0), pytest.raises(kvside.ViewError):
            device.load(lease, [Part([0], [0])])
        assert device.load(lease, [Part([0], [0])]).wait() == [OK]


@pytest.mark.parametrize(
    ("layers", "cause"),
    [
        ([], "at least one tensor"),
        ([Layer(noise(1, 4, 8))], "list of one or more"),
        ([Layer([noise(1, 4, 8)[:, ::2]])], "no gaps"),
        ([Layer([noise(1, 2, 4, 8).swapaxes(0, 1)])], "no gaps"),
        ([Layer([noise(1, 4, 8)[::-1]])], "no gaps"),
        ([Layer([np.frombuffer(bytes(8))])], "writable"),
        ([Layer([bytearray(8)])], "bytearray"),
        ([Layer([noise(1, 4, 8)], group=1)], "group 1"),
    ],
)
def test_tensors_that_are_not_paged_are_refused(client, layers, cause):
    with pytest.raises(kvside.InvalidError, match=cause):
        Device(client, layers)


def check_gpu(*arguments, sabotage=""):
    tools = Path(__file__).parents[2] / "tools"
    path = f"{Path(sys.executable).parent}:{os.environ['PATH']}"
    script = f"import sys; sys.path.insert(0, {str(tools)!r}); {sabotage}; import gpu.__main__"
    command = [sys.executable, "-c", script] if sabotage else [tools / "check-gpu"]
    variables = os.environ | {"PATH": path, "CUDA_VISIBLE_DEVICES": "", "OMP_NUM_THREADS": "1"}
    return subprocess.run([*command, *arguments], env=variables, capture_output=True, text=True)


def test_check_gpu_runs_all_its_parts_on_the_cpu():
    outcome = check_gpu("--cpu")
    assert outcome.returncode == 0, outcome.stdout + outcome.stderr
    for part in "16 layouts", "all registered after", "8KiB default", "256 tokens: the same", "kvside.transformers":
        assert part in outcome.stdout


def test_check_gpu_finds_blocks_that_are_misplaced_and_says_when_there_is_no_gpu():
    reverse = "import kvside.device as d; P = d.Part; d.Part = lambda k, b, *r, **o: P(k, [*b[1:], b[0]], *r, **o)"
    outcome = check_gpu("--cpu", "--only=bytes", sabotage=reverse)
    assert outcome.returncode == 1 and "WRONG: a load of layout 0" in outcome.stdout
    outcome = check_gpu()
    assert outcome.returncode == 2 and ("no usable GPU" in outcome.stderr or "without CUDA" in outcome.stderr)
