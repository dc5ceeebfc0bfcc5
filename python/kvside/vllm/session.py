"""A client whose round trips run on a thread of their own, so that no sidecar, dead or frozen, can stall the engine."""

import threading
import time
from collections.abc import Callable
from concurrent.futures import Future, ThreadPoolExecutor, wait
from contextlib import suppress
from queue import Empty, SimpleQueue
from typing import Any, TypeVar

from vllm.logger import init_logger

from ..client import Client, connect
from ..errors import DeadlineError, Error
from .settings import Settings

T = TypeVar("T")
log = init_logger("vllm.kvside")  # vLLM shows only the loggers under its own name.

GRACE_SECONDS = 0.002  # A healthy sidecar answers well within this, which saves the request a step.
PROBE_SECONDS = 0.1  # The least time between probes.


class Session:
    def __init__(self, settings: Settings, name: str, attach: Callable[[Client], None], threads: int = 1) -> None:
        """`attach` is called each time that the sidecar turns up. Only its absence is no error at the start.

        So many `threads` run the calls that may block.
        """
        self._settings, self._name, self._attach = settings, name, attach
        self._client: Client | None = None
        self._calls: SimpleQueue[tuple[Callable[[Client], Any], Future[Any]] | None] = SimpleQueue()
        self._pool = ThreadPoolExecutor(threads, "kvside-search")
        self._last: Future[Any] | None = None
        self._closing = threading.Event()
        self._trouble = ""
        self.up = False
        try:
            self._probe()
        except DeadlineError as error:
            self._go_down(error)
        self._thread = threading.Thread(target=self._serve, name="kvside", daemon=True)
        self._thread.start()

    def ask(self, call: Callable[[Client], T], may_block: bool = False, is_brief: bool = True) -> Future[T]:
        """The calls run in order, except those that may block on peers. It waits a moment for one that is brief."""
        future: Future[T] = Future()
        is_idle = self.up and (self._last is None or self._last.done())
        self._last = future
        if may_block:
            self._pool.submit(self._run, call, future)
        else:
            self._calls.put((call, future))
        if is_idle and is_brief:
            wait([future], GRACE_SECONDS)
        return future

    def close(self) -> None:
        self._closing.set()
        self._calls.put(None)
        self._thread.join()
        self._fail_queued("the session has ended")
        self._pool.shutdown()
        if self._client:
            self._client.close()

    def _serve(self) -> None:
        while not self._closing.is_set():
            if not self.up:
                began = time.monotonic()
                try:
                    self._probe()
                except Error as error:
                    self._go_down(error)
                    self._closing.wait(began + PROBE_SECONDS - time.monotonic())
            elif job := self._calls.get():
                self._run(*job)

    def _run(self, call: Callable[[Client], T], future: Future[T]) -> None:
        assert self._client
        try:
            future.set_result(call(self._client))
        except Exception as error:
            if isinstance(error, DeadlineError):
                self._go_down(error)
            future.set_exception(error)

    def _probe(self) -> None:
        if self._client is None:
            # The scheduler reads no object, and a worker only those of its own rank.
            self._client = connect(self._settings.dir, timeout=self._settings.timeout, name=self._name, sparse=True)
        self._client.ping()
        self._attach(self._client)
        if self._trouble:
            log.info("kvside: %s has its sidecar again", self._name)
        self.up, self._trouble = True, ""

    def _go_down(self, error: Error) -> None:
        self.up = False
        if self._trouble != type(error).__name__:
            self._trouble = type(error).__name__
            log.warning("kvside: %s goes on uncached until its sidecar answers: %s", self._name, error)
        self._fail_queued(str(error))
        self._calls.put(None)  # The session's thread may wait for a call, and must probe now.

    def _fail_queued(self, cause: str) -> None:
        with suppress(Empty):
            while True:
                if job := self._calls.get_nowait():
                    job[1].set_exception(Error(cause))
