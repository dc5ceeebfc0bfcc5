"""kvside with its defaults, through its Python package."""

import secrets
from pathlib import Path

import kvside

from ..adapter import HOST, Client, Cluster, Keys, Slots, flags
from ..plan import ENCRYPTED

KEY = Path("/dev/shm/cluster.key")
PORT = 7070


def directory(node: int) -> Path:
    return Path(f"/dev/shm/kvside{node}")


class Kvside(Client):
    def __init__(self, node: int) -> None:
        self.client = kvside.connect(directory(node))
        self.space = self.client.namespace("compare")

    def lookup(self, keys: Keys) -> int:
        return self.client.lookup(self.space, keys)

    def lock(self, keys: Keys) -> int:
        with self.client.lock(self.space, keys) as lease:
            return lease.wait().hits

    def put(self, keys: Keys, source: Slots, first: int = 0) -> int:
        try:
            return len(self.client.put(self.space, keys[first:], source.views, parent=keys[first - 1] if first else ""))
        except kvside.NoRoomError as error:
            return len(error.statuses) - error.statuses.count(kvside.Status.NO_ROOM)

    def read(self, keys: Keys, target: Slots) -> int:
        with self.client.lock(self.space, keys) as lease:
            lease.wait()
            return lease.read(target.views)

    def pull(self, keys: Keys, target: Slots) -> int:
        return self.lock(keys)

    def read_pulled(self, keys: Keys, target: Slots) -> None:
        self.read(keys, target)

    def clear(self) -> None:
        self.client.flush(self.space)


class Servers(Cluster):
    def start(self) -> None:
        KEY.write_text(secrets.token_hex(32))
        for node in reversed(range(self.stage.nodes)):
            command = ["kvsided", *flags(dir=directory(node), size=self.stage.arena_bytes)]
            if self.stage.nodes > 1:
                command += flags(listen=f"{HOST}:{PORT + node}", peer=f"{HOST}:{PORT + 1 - node}")
                command += [f"--cluster-key={KEY}" if self.name == ENCRYPTED.name else "--transport=tcp"]
            self.launch(command, (directory(node) / "control.sock").exists)

    def connect(self, node: int, is_guest: bool = False) -> Client:
        return Kvside(node)

    def overhead_bytes(self, payload_bytes: int) -> int:
        # These files are sized in advance, so they count in full rather than by how much they grow.
        files = sum((directory(0) / name).stat().st_blocks * 512 for name in ("records", "index"))
        return super().overhead_bytes(payload_bytes) + (files if payload_bytes else 0)
