"""kvside with its defaults, through libkvside and ctypes. As with the rivals, each call starts from a list of keys."""

import ctypes
import os
from array import array
from collections.abc import Sequence
from ctypes import Structure, byref, c_char_p, c_int, c_size_t, c_uint32, c_uint64, c_void_p
from pathlib import Path
from typing import Any

from ..adapter import HOST, WAIT_SECONDS, Client, Cluster, Keys, Slots, flags

KEY_BYTES, KEYS_MAX = 32, 65_536
OK, NO_ROOM = 0, 4
ALL = c_size_t(-1)
PORT = 7070

library = ctypes.CDLL(os.environ["KVSIDE_LIBRARY"])
library.kvs_last_error.restype = c_char_p
HEAD = [("struct_size", c_uint32), ("flags", c_uint32)]
KEYS: list[Any] = [("keys", c_void_p), ("key_count", c_size_t)]


class Batch(Structure):
    _fields_ = [*HEAD, ("space", c_void_p), *KEYS, ("parent", c_char_p), ("parent_size", c_size_t)]


class Query(Structure):
    _fields_ = [*HEAD, ("spaces", c_void_p), ("space_count", c_size_t), *KEYS, ("timeout_ms", c_uint64)]


class Result(Structure):
    _fields_ = [*HEAD, ("objects", c_void_p), *((name, c_size_t) for name in ("keys", "spaces", "hits", "peer_hits"))]


def check(status: int) -> None:
    if status != OK:
        raise RuntimeError(library.kvs_last_error().decode())


def start_of(words: "array[int]") -> c_void_p:
    return c_void_p(words.buffer_info()[0])


def directory(node: int) -> Path:
    return Path(f"/dev/shm/kvside{node}")


class Kvside(Client):
    def __init__(self, node: int) -> None:
        self.client, self.space, self.lease = c_void_p(), c_void_p(), c_uint64()
        check(library.kvs_connect(bytes(directory(node)), None, byref(self.client)))
        check(library.kvs_open_namespace(self.client, b"compare", None, byref(self.space)))
        # All keys have one size, so one table of kvs_bytes fits every chain that is copied into `text`.
        self.text = ctypes.create_string_buffer(KEYS_MAX * KEY_BYTES)
        starts = range(ctypes.addressof(self.text), ctypes.addressof(self.text) + len(self.text), KEY_BYTES)
        self.table = array("Q", (word for start in starts for word in (start, KEY_BYTES)))
        table = start_of(self.table)
        self.batch = Batch(ctypes.sizeof(Batch), 0, self.space, table)
        self.query = Query(ctypes.sizeof(Query), 0, ctypes.addressof(self.space), 1, table)
        self.result = Result(ctypes.sizeof(Result))

    def keys(self, ids: Sequence[int], size: int) -> Keys:
        return [key.encode() for key in super().keys(ids, size)]

    def load(self, keys: Keys) -> None:
        self.text.raw = b"".join(keys)
        self.query.key_count = self.batch.key_count = len(keys)

    def lookup(self, keys: Keys) -> int:
        self.load(keys)
        hits = c_size_t()
        check(library.kvs_lookup(self.client, byref(self.query), byref(hits), None))
        return hits.value

    def hold(self, keys: Keys) -> int:
        self.load(keys)
        check(library.kvs_lock(self.client, byref(self.query), byref(self.lease)))
        check(library.kvs_result(self.client, self.lease, ALL, WAIT_SECONDS * 1000, byref(self.result)))
        return int(self.result.hits)

    def lock(self, keys: Keys) -> int:
        hits = self.hold(keys)
        check(library.kvs_unlock_async(self.client, self.lease))
        return hits

    def put(self, keys: Keys, source: Slots, first: int = 0) -> int:
        self.load(keys[first:])
        self.batch.parent, self.batch.parent_size = (keys[first - 1], KEY_BYTES) if first else (None, 0)
        values = array("Q", [0, source.size]) * len(source.addresses)
        values[::2] = array("Q", source.addresses)
        statuses = (c_int * len(source.addresses))()
        status = library.kvs_put(self.client, byref(self.batch), start_of(values), statuses)
        if status != NO_ROOM:
            check(status)
        return len(statuses) - statuses[:].count(NO_ROOM)

    def read(self, keys: Keys, target: Slots) -> int:
        hits, targets = self.hold(keys), array("Q", target.addresses)
        check(library.kvs_read(self.client, c_void_p(self.result.objects), c_size_t(hits), start_of(targets)))
        check(library.kvs_unlock_async(self.client, self.lease))
        return hits

    def pull(self, keys: Keys, target: Slots) -> int:
        return self.lock(keys)

    def read_pulled(self, keys: Keys, target: Slots) -> None:
        self.read(keys, target)

    def clear(self) -> None:
        check(library.kvs_flush(self.client, self.space, None))


class Servers(Cluster):
    def start(self) -> None:
        for node in reversed(range(self.stage.nodes)):
            command = ["kvsided", *flags(dir=directory(node), size=self.stage.arena_bytes)]
            if self.stage.nodes > 1:
                command += flags(listen=f"{HOST}:{PORT + node}", peer=f"{HOST}:{PORT + 1 - node}")
            self.launch(command, (directory(node) / "control.sock").exists)

    def connect(self, node: int, is_guest: bool = False) -> Client:
        return Kvside(node)

    def overhead_bytes(self, payload_bytes: int) -> int:
        # These files are sized in advance, so they count in full rather than by how much they grow.
        files = sum((directory(0) / name).stat().st_blocks * 512 for name in ("records", "index"))
        return super().overhead_bytes(payload_bytes) + (files if payload_bytes else 0)
