"""Each call, and each kind of wrong argument."""

import os
import re
import subprocess

import numpy
import pytest
import torch
from support import ROOT, frozen, python, wait_until

import kvside
from kvside import Status, _native


def test_every_function_of_the_headers_is_bound():
    header = "".join(path.read_text() for path in (ROOT / "include").glob("*.h"))
    declared = set(re.findall(r"^KVS_API [^(]*\b(kvs_\w+)\(", header, re.MULTILINE))
    assert len(declared) == header.count("\nKVS_API ")
    called = subprocess.check_output(["nm", "--dynamic", "--undefined-only", _native.__file__], text=True)
    assert declared - set(re.findall(r"\bkvs_\w+", called)) == {"kvs_load", "kvs_save"}  # It calls those for runs.

    package = ROOT / "python/kvside"
    native = {name for name in dir(_native) if not name.startswith("_")}
    assert native == set(re.findall(r"^def (\w+)", (package / "_native.pyi").read_text(), re.MULTILINE))
    assert native == {
        name for path in package.glob("*.py") for name in re.findall(r"\b_native\.([a-z_]+)", path.read_text())
    }


def test_every_status_of_the_header_has_a_name_and_an_exception():
    declared = re.findall(r"^  KVS_(\w+) = (\d+)", (ROOT / "include/kvside.h").read_text(), re.MULTILINE)
    assert {name: int(number) for name, number in declared} == {each.name: each.value for each in Status}
    assert str(Status.NO_ROOM) == "no room"
    errors = [getattr(kvside, name) for name in kvside.__all__ if name.endswith("Error")]
    assert sorted(each.status for each in errors if each.status) == sorted({*Status} - {Status.OK, Status.DECLINED})


def test_importing_it_needs_only_the_standard_library():
    code = "import sys, kvside; print(*{name.partition('.')[0] for name in sys.modules} - sys.stdlib_module_names)"
    loaded = set(python(code).stdout.split()) - set(python(code.replace(", kvside", "")).stdout.split())
    assert loaded == {"kvside"}


def test_fresh_processes_derive_the_documented_keys():
    """The C++ tests hold kvs_derive_keys() to the same vectors."""
    manual = (ROOT / "docs/protocol.md").read_text()
    vectors = re.findall(r"`([0-9a-f]{64})`", manual)
    code = """from kvside import derive_keys
for key in derive_keys(range(1, 10), 4) + derive_keys([1, 2, 3, 4], 4, "tenant-a"): print(key.hex())"""
    assert len(vectors) == 3
    for seed in "12":
        assert python(code, env=os.environ | {"PYTHONHASHSEED": seed}).stdout.split() == vectors

    formula = {}
    exec(re.search(r"```python\n(import hashlib.*?)```", manual, re.DOTALL)[1], formula)
    tokens = numpy.random.default_rng(3).integers(2**32, size=1000)
    expected = list(formula["derive_keys"](b"salt", tokens.tolist(), 16))
    for form in tokens, tokens.tolist(), torch.from_numpy(tokens):
        assert kvside.derive_keys(form, 16, b"salt") == expected


def test_an_optional_put_is_declined_beside_objects_in_use(client, space):
    hot, value = [f"hot{number}" for number in range(16)], bytes(1 << 20)
    client.put(space, hot, [value] * len(hot))
    for _ in range(4):
        client.lock(space, hot).unlock()
    assert client.put(space, ["new"], [value], optional=True) == [Status.DECLINED]
    with client.reserve(space, ["hot0", "other"], [len(value)] * 2, optional=True) as room:
        assert room.statuses == [Status.EXISTS, Status.DECLINED]
    assert client.put(space, ["new"], [value]) == [Status.OK]


def test_objects_are_stored_found_read_and_removed(client, space):
    values = [b"bytes", bytearray(b"more"), numpy.arange(6.0).reshape(2, 3), torch.ones(3, dtype=torch.bfloat16), b""]
    expected = [b"bytes", b"more", numpy.arange(6.0).tobytes(), b"\x80\x3f" * 3, b""]
    keys = ["a", b"\0\xff", "é", "d", "empty"]
    assert client.put(space, keys, values) == [Status.OK] * 5
    assert client.put(space, ["é".encode(), "f"], [b"other", b"f"], chained=False) == [Status.EXISTS, Status.OK]
    assert client.lookup(space, ["a", "absent", "d"]) == 1
    assert client.lookup(space, ["a", "absent", "d"], each=True) == 2
    assert client.find(space, ["a", "absent", "d"]) == [True, False, True]
    assert kvside.Entry(b"a", 5, kvside.checksum(b"bytes")) in client.entries(space)
    assert kvside.checksum(b"123456789") == 0xE3069283

    with client.lock(space, [*keys, "absent"]) as lease:
        assert lease.wait() == lease.poll() == (True, 5, 5, 0, 0, Status.OK)
        assert [bytes(lease.view(i)) for i in range(5)] == expected
        assert [each.size for each in lease.objects()] == list(map(len, expected))
        more, floats = bytearray(4), torch.empty(6, dtype=torch.float64)
        assert lease.read([more, floats], first=1) == 2
        assert more == b"more" and floats.tolist() == [0, 1, 2, 3, 4, 5]
    assert lease.ended
    assert client.remove(space, ["f", "absent"]) == 1
    assert client.flush(space) == 5
    assert client.entries(space) == []


def test_a_key_of_several_ranks_hits_when_all_hold_it(client):
    ranks = [client.namespace(f"rank {rank}") for rank in range(2)]
    client.put(ranks[0], ["a", "b"], [b"a0", b"b0"])
    client.put(ranks[1], ["a"], [b"a1"])
    assert client.find(ranks, ["a", "b"]) == [True, True, True, False]
    with client.lock(ranks, ["a", "b"]) as lease:
        assert lease.wait().hits == 1
        assert bytes(lease.view(0, rank=1)) == b"a1"


def test_the_options_of_a_call_reach_the_sidecar(sidecar, client, space):
    client.put(space, ["a", "c"], [b"a", b"c"])
    with client.lock(space, ["a", "b", "c"], each=True, peek=True) as lease:
        assert lease.wait().hits == 2 and lease.objects()[1] is None
    assert client.report()["keys_asked"] == 0
    with sidecar.connect(name="my engine", prefault=True, copy_threads=1):
        assert "my engine" in [each["name"] for each in client.report("sessions")["sessions"]]


def test_a_joined_lease_outlives_the_original(sidecar, client, space):
    client.put(space, ["a"], [b"value"])
    with sidecar.connect() as worker:
        lease = client.lock(space, ["a"])
        token = list(lease.share())
        with worker.join(token) as joined:
            lease.unlock()
            client.flush(space)
            assert bytes(joined.view(0)) == b"value"
        with pytest.raises(kvside.NotFoundError):
            worker.join(token)


def test_a_reservation_commits_unless_its_block_raises(client, space):
    client.put(space, ["old"], [b"old"])
    with client.reserve(space, ["old", "new"], [3, 3]) as room:
        assert room.statuses == [Status.EXISTS, Status.OK]
        room.view(1)[:] = b"new"
        with pytest.raises(kvside.NotFoundError, match="no slot for key 0"):
            room.view(0)
        assert client.lookup(space, ["new"]) == 0
    with pytest.raises(ZeroDivisionError), client.reserve(space, ["lost"], [3]):
        raise ZeroDivisionError
    assert client.find(space, ["new", "lost"]) == [True, False]
    assert client.report()["reservations"] == 0


def test_what_is_dropped_is_released(sidecar, client, space):
    client.put(space, ["a"], [b"a"])
    held = [client.lock(space, ["a"]), client.reserve(space, ["b"], [1]), sidecar.connect()]

    def counts():
        return [client.report()[name] for name in ("leases", "reservations", "sessions")]

    assert counts() == [1, 1, 2]
    held.clear()
    wait_until(lambda: counts() == [0, 0, 1])
    assert client.lookup(space, ["b"]) == 0


def test_failures_are_exceptions_of_their_own_types(sidecar, client, space):
    client.namespace("typed", "bf16")
    with pytest.raises(kvside.LayoutMismatchError, match="bf16"):
        client.namespace("typed", "fp8")
    with pytest.raises(kvside.NoRoomError) as caught:
        client.put(space, ["fits", "too large"], [bytes(10 << 20)] * 2)
    assert caught.value.statuses == [Status.OK, Status.NO_ROOM]
    with pytest.raises(kvside.StaleError), client.reserve(space, ["a"], [1]):
        client.flush(space)
    with sidecar.connect(timeout=2) as hasty:
        with frozen(sidecar), pytest.raises(TimeoutError) as caught:
            hasty.ping()
        assert caught.value.status == Status.TIMEOUT
    with pytest.raises(kvside.ClosedError, match="the client is closed"):
        hasty.ping()


def test_wrong_arguments_are_named(client, space):
    client.put(space, ["a"], [b"four"])
    lease = client.lock(space, ["a"])
    for error, words, call in [
        (TypeError, "a sequence such as a list, not str", lambda: client.lookup(space, "one key")),
        (TypeError, "bytes or str, not int", lambda: client.lookup(space, [7])),
        (TypeError, "expected a Namespace", lambda: client.lookup("test", ["a"])),
        (TypeError, "a buffer, an array or a tensor, not str", lambda: client.put(space, ["b"], ["text"])),
        (kvside.Error, "64", lambda: client.lookup(space, ["k" * 65])),
        (ValueError, "1 values for 2 keys", lambda: client.put(space, ["b", "c"], [b""])),
        (ValueError, "not -1", lambda: client.reserve(space, ["b"], [-1])),
        (ValueError, "contiguous", lambda: client.put(space, ["b"], [numpy.ones((4, 4)).T])),
        (ValueError, "contiguous", lambda: client.put(space, ["b"], [torch.ones(4, 4).T])),
        (ValueError, "is on meta", lambda: client.put(space, ["b"], [torch.ones(4, device="meta")])),
        (ValueError, "a NUL", lambda: client.namespace("a\0b")),
        (ValueError, "positive number of seconds", lambda: client.lock(space, ["a"], timeout=0)),
        (ValueError, "tokens must be", lambda: kvside.derive_keys([1, -1], 2)),
        (ValueError, "at least one token", lambda: kvside.derive_keys([1], 0)),
        (ValueError, "target 0 has 3 bytes, and its object 4", lambda: lease.read([bytearray(3)])),
        (BufferError, "not writable", lambda: lease.read([b"read-only"])),
        (LookupError, "does not hold key 1", lambda: lease.view(1)),
    ]:
        with pytest.raises(error, match=words):
            call()
    assert len(client.entries(space)) == 1


def test_verify_finds_damage_in_place_and_the_sidecar_drops_the_object(sidecar, client, space):
    client.put(space, ["first", "second"], [b"a" * 64, b"b" * 64])
    with client.lock(space, ["first", "second"]) as lease:
        lease.verify()
        with open(os.path.join(sidecar.dir, "arena"), "r+b") as arena:
            arena.write(b"c")
        with pytest.raises(kvside.CorruptError, match="object 0"):
            lease.verify()
    assert client.find(space, ["first", "second"]) == [False, True]


def test_retain_release_and_invalidate(client, space):
    client.put(space, ["a", "b", "c"], [bytes(64)] * 3)
    assert client.retain(space, "chat", ["a", "b", "later"], 600) == 2
    assert client.report()["bytes_retained"] == 128
    assert client.release(space, "chat") == 3 and client.report()["bytes_retained"] == 0
    client.retain(space, "chat", ["a"])
    assert client.invalidate(space, "chat", ["b"]) == 2
    with client.lock(space, ["a", "c"], each=True) as lease:
        assert lease.wait().hits == 1 and lease.sources() == [None, kvside.Source.MEMORY]
    client.put(space, ["large"], [bytes(5 << 20)])
    with pytest.raises(kvside.LimitError, match="only 1 of the keys"):
        client.retain(space, "chat", ["c", "large"])
