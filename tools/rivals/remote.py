"""Calls the methods of an object in another process."""

import os
import traceback
from collections.abc import Callable
from multiprocessing import Pipe
from multiprocessing.connection import Connection
from typing import Any, NoReturn

ANSWER_SECONDS = 600


def serve(pipe: Connection, make: Callable[..., object]) -> NoReturn:
    """Answers calls until one fails. The first call is "open", and makes the object."""
    try:
        target = make(*pipe.recv()[1])
        pipe.send(None)
        while True:
            method, arguments = pipe.recv()
            pipe.send(getattr(target, method)(*arguments))
    except Exception as error:
        traceback.print_exc()
        pipe.send(RuntimeError(str(error) or repr(error)))
    finally:
        os._exit(1)  # Some clients hang or crash in a normal exit.


class Remote:
    def __init__(self, pipe: Connection) -> None:
        self.pipe = pipe

    @classmethod
    def fork(cls, make: Callable[..., object]) -> "Remote":
        ours, theirs = Pipe()
        with theirs:
            if os.fork() == 0:
                serve(theirs, make)
        return cls(ours)

    def send(self, method: str, *arguments: object) -> None:
        self.pipe.send((method, arguments))

    def receive(self) -> Any:
        answer = self.pipe.recv() if self.pipe.poll(ANSWER_SECONDS) else RuntimeError("no answer")
        if isinstance(answer, Exception):
            raise answer
        return answer

    def call(self, method: str, *arguments: object) -> Any:
        self.send(method, *arguments)
        return self.receive()
