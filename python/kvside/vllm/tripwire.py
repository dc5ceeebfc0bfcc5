"""Notices any write that torch makes to some tensors, and reads none of them."""

from collections.abc import Iterable
from contextlib import suppress
from typing import Any

import torch

Place = tuple[Any, Any]  # A container, and the key of a tensor in it. The tensor there may be replaced.


class Tripwire:
    """A write through `.data` moves no version counter, but it does end a storage's state of copy-on-write.

    A lazy clone puts a storage in that state. The clone is dropped at once, so the next writer is the only owner and
    takes the memory back where it lies, with no copy. Whoever asks for the address counts as a writer, as custom
    kernels do, so the wire is disarmed while the engine runs.
    """

    def __init__(self, places: Iterable[Place]) -> None:
        self._places: list[Place] = []
        for holder, key in places:
            with suppress(RuntimeError):  # Memory that torch did not allocate has no such state.
                torch._lazy_clone(holder[key].detach())
                holder[key].data_ptr()
                self._places.append((holder, key))
        self._is_armed = False

    def arm(self) -> None:
        self._is_armed = True
        # A tensor that can no longer be armed trips the wire.
        with torch._C.DisableTorchFunction(), suppress(RuntimeError, LookupError, TypeError):
            for holder, key in self._places:
                torch._lazy_clone(holder[key])

    def disarm(self) -> bool:
        """Whether a tensor was written or replaced since `arm`."""
        was_armed, self._is_armed = self._is_armed, False
        if not was_armed:
            return False
        try:
            tensors = [holder[key] for holder, key in self._places]
            with torch._C.DisableTorchFunction():
                is_tripped = not all(map(torch._C._is_cow_tensor, tensors))
                for tensor in tensors:
                    tensor.data_ptr()
        except (RuntimeError, LookupError, TypeError):
            return True
        return is_tripped
