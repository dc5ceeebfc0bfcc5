"""Notices a router that connects to vLLM's publisher. vllm-router asks for no replay of what came before that."""

import time
import uuid
from collections.abc import Callable
from typing import Any

import zmq

SETTLE_SECONDS = 0.5  # A subscription follows its handshake.
# Where a subscriber keeps reconnecting, the rest between two greetings doubles, and is nine times the last at least.
REST_SECONDS_MIN, REST_SECONDS_MAX, REST_FACTOR = 1.0, 300.0, 9


class Subscribers:
    def __init__(self, publisher: Any) -> None:
        self._watched: zmq.Socket[bytes] | None = getattr(publisher, "_pub", None)  # Only vLLM's own has it.
        self._waiting = list[float]()  # When each newcomer will have subscribed.
        self._rest_until, self._rest = 0.0, 0.0
        self._handshakes = (self._watched.context if self._watched else zmq.Context.instance()).socket(zmq.PAIR)
        self._handshakes.rcvhwm = 0  # A monitor that finds no room would stop ZeroMQ's thread.
        self._handshakes.connect(address := f"inproc://kvside-{uuid.uuid4()}")
        if self._watched:
            self._watched.monitor(address, zmq.EVENT_HANDSHAKE_SUCCEEDED)

    def close(self) -> None:
        if self._watched and not self._watched.closed:
            self._watched.disable_monitor()
        self._handshakes.close(linger=0)

    def greet(self, announce: Callable[[], None]) -> None:
        """Calls `announce` soon after a router has connected."""
        while self._handshakes.poll(0):
            self._handshakes.recv_multipart()
            self._waiting.append(time.monotonic() + SETTLE_SECONDS)
        if self._waiting and (began := time.monotonic()) >= max(self._waiting[0], self._rest_until):
            announce()
            self._waiting = [each for each in self._waiting if each > began]
            is_repeat = began < self._rest_until + self._rest
            self._rest = min(2 * self._rest, REST_SECONDS_MAX) if is_repeat else REST_SECONDS_MIN
            self._rest_until = time.monotonic() + max(self._rest, REST_FACTOR * (time.monotonic() - began))
