"""Whether a worker's device can copy now. Until CUDA has registered the arena, requests go on uncached."""

import threading
import time
from contextlib import suppress

from ..client import Client
from ..device import Device, Layer
from ..errors import ClosedError, Error
from .session import log

REPORT_SECONDS = 10.0
GIB = 1 << 30


class Readiness:
    def __init__(self, rank: int, layers: list[Layer]) -> None:
        self._name, self._layers = f"worker {rank}", layers
        self._device: Device | None = None
        self._reporter: threading.Thread | None = None
        self._closing = threading.Event()
        self.failure: Error | None = None  # Of the device itself, which is final.

    def open(self, client: Client) -> None:
        """Only the first call has an effect."""
        if self._device or self.failure:
            return
        try:
            self._client, self._device = client, Device(client, self._layers)
            self.device()
        except Error as error:
            self.failure = error
            log.error("kvside: %s cannot copy its KV cache, and goes on uncached: %s", self._name, error)

    def close(self) -> None:
        self._closing.set()
        if self._reporter:
            self._reporter.join()

    def device(self) -> Device | None:
        """None unless a copy would start at once. A wipe or a new size of the arena takes a new registration."""
        if self._device is None:
            return None
        with suppress(Error):
            if self._device.wait_ready(0):
                return self._device
        if not (self._reporter and self._reporter.is_alive()):
            self._reporter = threading.Thread(target=self._report, args=[self._device], name="kvside-log", daemon=True)
            self._reporter.start()
        return None

    def _report(self, device: Device) -> None:
        began, reported, failure = time.monotonic(), -REPORT_SECONDS, ""
        while not self._closing.wait(REPORT_SECONDS if failure else 0.05):
            seconds = time.monotonic() - began
            try:
                done, size = (each / GIB for each in device.registration())
            except ClosedError:
                return
            except Error as error:
                if failure != str(error):
                    log.error("kvside: %s goes on uncached until its arena is wiped or resized: %s", self._name, error)
                failure = str(error)
                with suppress(Error):
                    self._client.ping()  # The client learns of a new arena only from a reply.
                continue
            if done == size:
                log.info("kvside: %s registered %.1f GiB with CUDA in %.1f s", self._name, size, seconds)
                return
            if seconds >= reported + REPORT_SECONDS:
                reported = seconds
                log.info("kvside: %s is uncached while CUDA registers: %.1f of %.1f GiB", self._name, done, size)
