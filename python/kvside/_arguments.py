"""Python's values, as the native calls take them."""

from __future__ import annotations

import math
from collections.abc import Sequence
from typing import TYPE_CHECKING

from . import _native
from .errors import InvalidError

if TYPE_CHECKING:
    from .client import Client


class Namespace:
    """Made by `Client.namespace`."""

    __slots__ = ("_handle", "layout", "name", "pointer")

    def __init__(self, client: "Client", name: str, layout: str) -> None:
        self.name, self.layout = name, layout
        self._handle, pointer = _native.open_namespace(client._handle, name, layout)
        self.pointer = pointer
        """The address of the kvs_namespace, for native code. It is valid while this object lives."""

    def __repr__(self) -> str:
        return f"<kvside.Namespace {self.name!r}>"


Spaces = Namespace | Sequence[Namespace]
"""One namespace, or one for each rank of a sharded model. A key hits when all of them hold it."""


def handle_of(space: Namespace) -> _native.SpaceHandle:
    if not isinstance(space, Namespace):
        raise TypeError(f"expected a Namespace, from Client.namespace(), not {type(space).__name__}")
    return space._handle


def handles_of(spaces: Spaces) -> Sequence[_native.SpaceHandle]:
    return (spaces._handle,) if isinstance(spaces, Namespace) else [handle_of(space) for space in spaces]


def milliseconds(seconds: float | None) -> int:
    """A timeout as the C API takes it, where 0 selects the default."""
    if seconds is None:
        return 0
    if not seconds > 0:
        raise InvalidError(f"a timeout must be a positive number of seconds, not {seconds}")
    return math.ceil(min(seconds * 1000, 2**32 - 1))


def batch_flags(chained: bool, optional: bool) -> int:
    """KVS_BATCH_UNCHAINED and KVS_BATCH_OPTIONAL."""
    return (0 if chained else 1) | (2 if optional else 0)
