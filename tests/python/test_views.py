"""Objects appear in place, and no view outlives its hold unnoticed."""

import ctypes
import signal
from pathlib import Path

import numpy
import pytest
import torch
from support import python, wait_until

import kvside

VALUE = numpy.arange(1 << 16, dtype="f4")
VIEWS = {
    "memoryview": lambda hold: hold.view(0),
    "slice": lambda hold: hold.view(0)[:].cast("f"),
    "array": lambda hold: hold.array(0, "f4", (-1, 4)).T.T,
    "bare_array": lambda hold: numpy.ndarray(len(VALUE), "f4", hold.view(0)),
    "tensor": lambda hold: hold.tensor(0, torch.float32).detach()[:],
    "tensor_as_array": lambda hold: hold.tensor(0, torch.float32).numpy(),
}


@pytest.fixture
def lease(client, space):
    client.put(space, ["a", "b"], [VALUE, b"b"])
    return client.lock(space, ["a", "b"])


def bytes_in(view):
    return numpy.asarray(view).tobytes()


def churn(client):
    space = client.namespace("churn")
    for key in range(400):
        client.put(space, [str(key)], [b"\xff" * VALUE.nbytes])


def test_an_object_is_read_in_place(lease):
    array, tensor = lease.array(0, "f4", (-1, 8)), lease.tensor(0, torch.float32, (8, -1))
    assert array.ctypes.data == tensor.data_ptr() == lease.objects()[0].address
    assert array[1, 2] == tensor[0, 10] == 10
    assert lease.view(0).readonly and not array.flags.writeable
    del array, tensor
    lease.unlock()
    with pytest.raises(kvside.ClosedError, match="has ended"):
        lease.view(0)


def test_a_slot_is_written_in_place(client, space):
    with client.reserve(space, ["array", "tensor"], [8, 4]) as room:
        room.array(0, "i4")[:] = [1, 2]
        room.tensor(1, torch.bfloat16).fill_(1)
    with client.lock(space, ["array", "tensor"]) as lease:
        assert lease.array(0, "i4").tolist() == [1, 2]
        assert lease.tensor(1, torch.bfloat16).tolist() == [1, 1]


@pytest.mark.parametrize("kind", VIEWS)
def test_an_unlock_under_a_view_raises_and_keeps_its_bytes(client, space, lease, kind):
    with pytest.raises(kvside.ViewError, match="1 view is still alive"), lease:
        view = VIEWS[kind](lease)
    client.flush(space)
    churn(client)
    assert bytes_in(view) == VALUE.tobytes()
    assert client.report()["leases"] == 1
    del view
    wait_until(lambda: client.report()["leases"] == 0)


@pytest.mark.parametrize("kind", VIEWS)
def test_a_commit_under_a_view_raises_and_stores_nothing(client, space, kind):
    with pytest.raises(kvside.ViewError, match="will be aborted"), client.reserve(space, ["a"], [VALUE.nbytes]) as room:
        view = VIEWS[kind](room)
    assert client.report()["reservations"] == 1
    del view
    assert client.report()["reservations"] == 0
    assert client.lookup(space, ["a"]) == 0


def test_a_view_keeps_a_dropped_lease_and_a_closed_client(sidecar, client, space):
    client.put(space, ["a"], [VALUE])
    other = sidecar.connect()
    view = other.lock(other.namespace("test"), ["a"]).view(0)
    with pytest.raises(kvside.ViewError, match="will close with the last"):
        other.close()
    client.flush(space)
    churn(client)
    assert view == VALUE.tobytes()
    view.release()
    wait_until(lambda: client.report()["sessions"] == 1)


def test_only_keys_without_a_view_unlock_early(lease):
    with lease.view(0):
        with pytest.raises(kvside.ViewError, match="key 0"):
            lease.unlock_keys([1, 0])
        lease.unlock_keys([1])
    assert [each is None for each in lease.objects()] == [False, True]
    with pytest.raises(kvside.NotFoundError):
        lease.view(1)
    with lease.keep_alive(), pytest.raises(kvside.ViewError):
        lease.unlock_keys([0])


def test_a_live_view_does_not_hide_another_exception(lease):
    with pytest.raises(ZeroDivisionError), lease:
        view = lease.view(0)
        raise ZeroDivisionError
    view.release()


def test_a_detached_lease_is_no_longer_the_handles(client, lease):
    assert lease.detach() == lease.id
    lease.unlock()
    assert client.report()["leases"] == 1


def test_a_mapping_outlives_its_client_until_it_is_dropped(sidecar, client, lease):
    mapping, address = client.mapping(lease), lease.objects()[0].address
    assert mapping == client.mapping() and 0 <= address - mapping.readable < mapping.size
    client.close()
    for view in mapping.writable, mapping.device_view:
        assert ctypes.string_at(address - mapping.readable + view, VALUE.nbytes) == VALUE.tobytes()
    del mapping
    assert str(sidecar.dir / "arena") not in Path("/proc/self/maps").read_text()


def test_the_child_of_a_fork_gets_errors_and_never_other_bytes(sidecar, lease):
    code = """import kvside, mmap, os, sys
client = kvside.connect(sys.argv[1])
view = client.lock(client.namespace("test"), ["a"]).view(0)
if not os.fork():
    try:
        client.ping()
    except kvside.ForkedError:
        print("refused", flush=True)
    filling = [mmap.mmap(-1, 1 << 16) for _ in range(2000)]
    os._exit(view[0])
print(os.waitstatus_to_exitcode(os.wait()[1]), view[7])"""
    assert python(code, sidecar.dir).stdout.split() == ["refused", str(-signal.SIGSEGV), str(VALUE.tobytes()[7])]
