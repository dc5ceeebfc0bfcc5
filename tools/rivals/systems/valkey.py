"""Valkey, on a unix socket within a node and on TCP between nodes. It has no locks, and its lookup is a count.

The stock client copies each value several times. The bare one speaks the protocol straight from and into the caller's
memory, which is the most that any client could do.
"""

import socket
from pathlib import Path

import valkey

from ..adapter import HOST, NEAR, Client, Cluster, Keys, Slots, is_listening, leading, require
from ..plan import MIB, TRACE

PATH, PORT = "/dev/shm/valkey.sock", 7000


class Stock(Client):
    def __init__(self, is_remote: bool) -> None:
        pool = valkey.ConnectionPool.from_url(
            f"valkey://{HOST}:{PORT}" if is_remote else f"unix://{PATH}", socket_read_size=MIB
        )
        self.db = valkey.Valkey(connection_pool=pool)
        self.db.ping()

    def lookup(self, keys: Keys) -> int:
        return int(self.db.exists(*keys))

    def put(self, keys: Keys, source: Slots, first: int = 0) -> int:
        self.db.mset(dict(zip(keys[first:], source.views)))
        return len(source.views)

    def read(self, keys: Keys, target: Slots) -> int:
        values = self.db.mget(keys)
        return target.fill(values[: leading(values)])

    def clear(self) -> None:
        self.db.execute_command("FLUSHALL", "SYNC")


class Bare(Stock):
    def __init__(self, is_remote: bool) -> None:
        super().__init__(is_remote)
        self.socket = socket.socket(socket.AF_INET if is_remote else socket.AF_UNIX)
        option = (socket.IPPROTO_TCP, socket.TCP_NODELAY, 1), (socket.SOL_SOCKET, socket.SO_SNDBUF, 4 * MIB)
        self.socket.setsockopt(*option[not is_remote])
        self.socket.connect((HOST, PORT) if is_remote else PATH)

    def expect(self, text: bytes) -> None:
        require(self.socket.recv(len(text), socket.MSG_WAITALL) == text, "an unexpected reply")

    def put(self, keys: Keys, source: Slots, first: int = 0) -> int:
        parts: list[bytes | memoryview] = [f"*{2 * len(source.views) + 1}\r\n$4\r\nMSET".encode()]
        for key, view in zip(keys[first:], source.views):
            parts += (f"\r\n${len(key)}\r\n{key}\r\n${source.size}\r\n".encode(), view)
        parts.append(b"\r\n")
        require(self.socket.sendmsg(parts) == sum(map(len, parts)), "a short write")
        self.expect(b"+OK\r\n")
        return len(source.views)

    def read(self, keys: Keys, target: Slots) -> int:
        words = "".join(f"${len(word)}\r\n{word}\r\n" for word in ("MGET", *keys))
        self.socket.sendall(f"*{len(keys) + 1}\r\n{words}".encode())
        self.expect(b"*%d" % len(keys))
        between = b"\r\n$%d\r\n" % target.size
        for view in target.views:
            self.expect(between)
            self.socket.recv_into(view, 0, socket.MSG_WAITALL)
        self.expect(b"\r\n")
        return len(keys)


class Servers(Cluster):
    def start(self) -> None:
        # One server does for two nodes: the near one has no store of its own.
        command = ["valkey-server", "--unixsocket", PATH, "--bind", HOST, "--port", PORT, "--save", ""]
        if self.stage == TRACE:
            command += ["--maxmemory", self.stage.arena_bytes, "--maxmemory-policy", "allkeys-lru"]
        self.launch(command, lambda: Path(PATH).exists() and is_listening(PORT))

    def connect(self, node: int, is_guest: bool = False) -> Client:
        return (Bare if self.name == "valkey-bare" else Stock)(is_remote=self.stage.nodes > 1 and node == NEAR)

    def overhead_bytes(self, payload_bytes: int) -> int:
        return super().overhead_bytes(payload_bytes) - payload_bytes
