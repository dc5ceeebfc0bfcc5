"""A private sidecar, for a notebook or a test."""

import os
import re
import shutil
import signal
import subprocess
import tempfile
import time
import weakref
from collections.abc import Sequence
from pathlib import Path
from typing import Any, Self

from .client import Client, connect
from .errors import ClosedError, InvalidError, SystemFailedError
from .programs import program

# Its input ends when the owner does, even by SIGKILL. Until then it is told the sidecar's pid, or none, a line each.
_JANITOR = 'while read -r line; do pid=$line; done; [ -z "$pid" ] || kill -9 "$pid"; rm -rf "$0"'


class _Processes:
    """Apart from Sidecar, so that a finalizer can own them."""

    def __init__(self, home: Path) -> None:
        self.home, self.owner = home, os.getpid()
        self.sidecar: subprocess.Popen[bytes] | None = None
        command = ["/bin/sh", "-c", _JANITOR, str(home)]
        self.janitor = subprocess.Popen(command, stdin=subprocess.PIPE, bufsize=0, start_new_session=True)

    def start(self, command: list[str]) -> subprocess.Popen[bytes]:
        # The variables that configure the node's own sidecar are not meant for this one.
        variables = {name: value for name, value in os.environ.items() if not name.startswith("KVSIDE_")}
        with (self.home / "log").open("wb") as log:
            self.sidecar = subprocess.Popen(
                command, stdin=subprocess.DEVNULL, stdout=log, stderr=log, env=variables, start_new_session=True
            )
        self._tell_janitor(str(self.sidecar.pid))
        return self.sidecar

    def stop(self, number: int) -> None:
        if self.sidecar:
            self._tell_janitor("")
            self.sidecar.send_signal(number)
            self.sidecar.send_signal(signal.SIGCONT)
            self.sidecar.wait()
            self.sidecar = None

    def close(self) -> None:
        if os.getpid() == self.owner:
            self.stop(signal.SIGKILL)
            with self.janitor:
                self.janitor.kill()
            shutil.rmtree(self.home, ignore_errors=True)

    def _tell_janitor(self, line: str) -> None:
        assert self.janitor.stdin
        self.janitor.stdin.write(f"{line}\n".encode())


class Sidecar:
    """Runs `kvsided` in a directory of its own. The process and its memory go with `close`, or with this process.

    `listen` and `peers` are HOST:PORT, where port 0 picks a free one. `flags` are further flags of `kvsided`.
    """

    def __init__(
        self,
        size: int | str = "256MiB",
        *,
        listen: str | None = None,
        peers: Sequence[str] = (),
        flags: Sequence[str] = (),
    ) -> None:
        self._processes = _Processes(Path(tempfile.mkdtemp(prefix="kvside-", dir="/dev/shm")))
        self._finalizer = weakref.finalize(self, self._processes.close)
        self._flags = [f"--size={size}", *(f"--peer={peer}" for peer in peers), *flags]
        self.dir = self._processes.home / "cache"
        """For `kvside.connect` in any process, or for `kvctl --dir`."""
        self.address = listen
        """Where it serves peers, with the port that it picked."""
        try:
            self.start()
        except BaseException:
            self.close()
            raise

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def connect(self, **options: Any) -> Client:
        """Takes the options of `kvside.connect`."""
        client = connect(self.dir, **options)
        client._sidecar = self
        return client

    @property
    def pid(self) -> int | None:
        return self._processes.sidecar.pid if self._processes.sidecar else None

    @property
    def log(self) -> str:
        """What it has written since it last started."""
        return (self._processes.home / "log").read_text(errors="replace")

    def stop(self, signal: int = signal.SIGTERM) -> None:
        """Ends the process, and keeps the cache for `start`."""
        self._processes.stop(signal)

    def start(self, size: int | str | None = None) -> None:
        """Starts it again, with this size from now on, and waits until it serves. If it runs, it is stopped first."""
        if not self._finalizer.alive:
            raise ClosedError("the sidecar is closed")
        self.stop()
        if size is not None:
            self._flags[0] = f"--size={size}"
        listen = [f"--listen={self.address}"] if self.address else []
        process = self._processes.start([str(program("kvsided")), f"--dir={self.dir}", *listen, *self._flags])
        while "ready in " not in self.log:
            if process.poll() is not None:
                self.stop()
                raise (InvalidError if process.returncode == 2 else SystemFailedError)(
                    self.log.strip() or f"kvsided ended with the status {process.returncode}"
                )
            time.sleep(0.002)
        if found := re.search(r"serving peers on (\S+),", self.log):
            self.address = found[1]

    def close(self) -> None:
        """Ends the process, and discards the cache."""
        self._finalizer()
