"""Copies between the arena and an engine's paged KV tensors, on the CPU or a CUDA GPU. See docs/device.md."""

from __future__ import annotations

import time
from collections.abc import Iterable, Sequence
from typing import Any, Literal, NamedTuple, Self

from . import _native
from ._events import slices
from ._arguments import Namespace, batch_flags, handle_of
from .client import Client, Key
from .errors import STATUSES, InvalidError, Status
from .holds import Lease

__all__ = ["HAS_CUDA", "NO_BLOCK", "Copy", "Device", "Gap", "Layer", "Part"]

HAS_CUDA = bool(_native.device_has_cuda())
"""Whether the package was built with CUDA, as every wheel of tools/wheel is."""

NO_BLOCK = 2**32 - 1
"""In a `Part`, it stands for a block of an object that the load leaves out."""

_COPY_FLAGS = {None: 0, "engine": 2, "kernel": 4}
_POLL_SECONDS = 0.005


class Gap(NamedTuple):
    """In place of a tensor: bytes of a block that a load leaves out. A group with a gap cannot be saved."""

    size: int


class Layer(NamedTuple):
    tensors: Sequence[Any]
    """Torch tensors or NumPy arrays. Dimension 0 is the block, and a block has no gaps, whatever its inner order."""
    group: int = 0
    """The layers of a group share their block numbers, and an object is one block of a group."""


class Part(NamedTuple):
    """Objects of a lease, and the blocks that they go to."""

    keys: Iterable[int]
    """Indices into the keys of the lock."""
    blocks: Iterable[int]
    rank: int = 0
    """An index into the namespaces of the lock."""
    group: int = 0
    lengths: Iterable[int] | None = None
    """The blocks in each object, by default one. `blocks` lists them for one object after the other."""


class Device:
    """An engine's KV tensors, in the order in which the model runs its layers.

    With CUDA, a copy starts after all that torch's current stream has queued, on a stream of the device's own. A copy
    that is given a `stream`, as the number of a cudaStream_t, runs on that one instead. `copy_with` overrides the
    choice between the GPU's copy engine and a kernel.
    """

    def __init__(
        self,
        client: Client,
        layers: Iterable[Layer],
        *,
        copy_threads: int = 0,
        copy_with: Literal["engine", "kernel"] | None = None,
    ) -> None:
        if copy_with not in _COPY_FLAGS:
            raise InvalidError(f"copy_with takes 'engine', 'kernel' or None, not {copy_with!r}")
        found = [(each, index, group) for index, (tensors, group) in enumerate(layers) for each in _listed(tensors)]
        tensors = [each for each, _, _ in found if not isinstance(each, Gap)]
        places = {str(getattr(each, "device", "cpu")) for each in tensors} or {"cpu"}
        kind, _, number = min(places).partition(":")
        if len(places) != 1 or kind not in ("cpu", "cuda"):
            raise InvalidError(f"the tensors must all be on the CPU or on one CUDA GPU, not on {sorted(places)}")
        self._gpu = int(number) if kind == "cuda" else None
        rows = [(*_pages_of(each), index, group) for each, index, group in found]
        flags = _COPY_FLAGS[copy_with] | (kind == "cuda")
        self._handle = _native.device_open(client._handle, rows, tensors, flags, self._gpu or 0, copy_threads)
        self._streams: dict[str, Any] = {}
        client.before_close(self.close)

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def close(self) -> None:
        """Cancels the copies, except committed saves, and waits for all to end."""
        _native.device_close(self._handle)

    def registration(self) -> tuple[int, int]:
        """The bytes that CUDA has registered so far, and those of the arena. Raises if the registration has failed.

        A copy waits until its own objects are registered. With tensors on the CPU, the two numbers are always equal.
        """
        return _native.device_ready(self._handle)

    def wait_ready(self, timeout: float | None = None) -> bool:
        """Waits until all of the arena is registered. False: not yet."""
        began = time.monotonic()
        while True:
            registered, size = self.registration()
            if registered == size or (timeout is not None and time.monotonic() >= began + timeout):
                return registered == size
            time.sleep(_POLL_SECONDS)

    def object_bytes(self, group: int = 0) -> int:
        return _native.device_object_bytes(self._handle, group)

    def load(self, lease: Lease, parts: Iterable[Part], *, stream: int | None = None) -> Copy:
        """Starts to copy objects into blocks, each as soon as it has arrived. Unless this raises, it ends the lease."""
        parts = [Part(*each) for each in parts]
        return Copy(self, _native.device_load(self._handle, lease._handle, parts, self._stream("load", stream)))

    def save(
        self,
        space: Namespace,
        keys: Iterable[Key],
        blocks: Iterable[int],
        *,
        group: int = 0,
        parent: Key = b"",
        chained: bool = True,
        optional: bool = False,
        lengths: Iterable[int] | None = None,
        stream: int | None = None,
    ) -> Copy:
        """Starts to copy a block for each key that is not stored yet. Nothing is stored until `Copy.commit`.

        With `lengths`, each key takes so many of the blocks into one object. `optional` is as in `Client.put`.
        """
        batch = handle_of(space), keys, parent, batch_flags(chained, optional)
        stream = self._stream("save", stream)
        return Copy(self, _native.device_save(self._handle, *batch, group, blocks, lengths, stream))

    def _stream(self, lane: str, given: int | None) -> int:
        if given is not None or self._gpu is None:
            return given or 0
        import torch

        if lane not in self._streams:
            self._streams[lane] = torch.cuda.Stream(self._gpu, priority=-1)
        self._streams[lane].wait_stream(torch.cuda.current_stream(self._gpu))
        return int(self._streams[lane].cuda_stream)

    def _current_stream(self) -> int:
        if self._gpu is None:
            return 0
        import torch

        return int(torch.cuda.current_stream(self._gpu).cuda_stream)


class Copy:
    """A load or a save. Its blocks are in use until it has ended, so to close or drop it cancels it and waits."""

    def __init__(self, device: Device, handle: _native.CopyHandle) -> None:
        self._device, self._handle = device, handle
        self._statuses: list[Status] | None = None
        self.cause = ""
        """Once `poll` or `wait` has given statuses: one line on the first failure, if there was one."""

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def close(self) -> None:
        self.cancel()
        self.wait()

    def commit(self) -> None:
        """Lets a save store its blocks once they are copied. It does not wait."""
        _native.copy_commit(self._handle)

    def cancel(self) -> None:
        """Stops a load, or a save that is not committed. It does not wait."""
        _native.copy_cancel(self._handle)

    def wait_layer(self, layer: int, timeout: float | None = None) -> bool:
        """Waits until the copy is through with the layers up to this one, even if blocks failed. False: not yet.

        With CUDA it waits only until the copies are queued, and torch's current stream waits for them.
        """
        stream = self._device._current_stream()
        return any(_native.copy_wait_layer(self._handle, layer, stream, wait_ms) for wait_ms in slices(timeout))

    def poll(self) -> list[Status] | None:
        """None while the copy runs, and then a status for each object: OK, EXISTS or DECLINED, or why it failed."""
        self._has_ended(0)
        return self._statuses

    def wait(self, timeout: float | None = None) -> list[Status] | None:
        """As `poll`, after up to `timeout` seconds. A save that has blocks to store ends only by a commit or cancel."""
        any(map(self._has_ended, slices(timeout)))
        return self._statuses

    def _has_ended(self, wait_ms: int) -> bool:
        if self._statuses is None and (outcome := _native.copy_wait(self._handle, wait_ms)):
            self.cause = outcome[1].decode(errors="replace")
            self._statuses = [STATUSES[each] for each in outcome[0]]
        return self._statuses is not None


def _listed(tensors: Sequence[Any]) -> Sequence[Any]:
    # To iterate over a tensor would quietly take its blocks for tensors.
    if not isinstance(tensors, list | tuple) or not tensors:
        raise InvalidError("a layer needs a list of one or more tensors, as in Layer([tensor])")
    return tensors


def _pages_of(tensor: Any) -> tuple[int, int, int, int]:
    """The address, the stride between blocks, the size of a block, and their number."""
    if isinstance(tensor, Gap):
        return 0, 0, tensor.size, 0
    if hasattr(tensor, "data_ptr"):
        address, item_bytes = tensor.data_ptr(), tensor.element_size()
        strides = [each * item_bytes for each in tensor.stride()]
    elif hasattr(tensor, "__array_interface__") and tensor.flags.writeable:
        address, item_bytes, strides = tensor.ctypes.data, tensor.itemsize, list(tensor.strides)
    else:
        raise InvalidError(f"expected a torch tensor or a writable NumPy array, not this {type(tensor).__name__}")
    shape, page_bytes = tuple(tensor.shape), item_bytes
    is_paged = bool(shape) and strides[0] >= 0
    for stride, size in sorted(zip(strides[1:], shape[1:], strict=True)):
        is_paged = is_paged and (size == 1 or stride == page_bytes)
        page_bytes *= size
    if not is_paged:
        raise InvalidError(
            f"dimension 0 of a tensor must count blocks that have no gaps: its shape is {shape}, and its strides in "
            f"bytes are {tuple(strides)}"
        )
    return address, strides[0] if shape[0] > 1 else page_bytes, page_bytes, shape[0]
