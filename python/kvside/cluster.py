"""Calls for the whole cluster. kvside_cluster.h gives the details of each."""

from __future__ import annotations

import json
import os
from collections.abc import Iterable
from typing import TYPE_CHECKING, Any

from . import _native
from ._arguments import Namespace, handle_of, milliseconds

if TYPE_CHECKING:
    from .client import Client, Key

_DRAIN_DEFAULT = 2**64 - 1

Nodes = list[dict[str, Any]]
"""This node, and then the others. Each has an "address", a "status" and an "error"; one that failed raises nothing."""


def _nodes(report: bytes) -> Nodes:
    nodes: Nodes = json.loads(report)["nodes"]
    return nodes


class Cluster:
    """`Client.cluster`. It needs a sidecar that listens."""

    def __init__(self, client: Client) -> None:
        self.client = client

    def stats(self, *, timeout: float | None = None) -> Nodes:
        """Each node that answered has "stats"."""
        return _nodes(_native.cluster_stats(self.client._handle, milliseconds(timeout)))

    def where(self, space: Namespace, keys: Iterable[Key], *, timeout: float | None = None) -> Nodes:
        """Each node that answered has "found", with a bool for each key."""
        nodes = _nodes(_native.cluster_where(self.client._handle, handle_of(space), keys, milliseconds(timeout)))
        return [node | {"found": [bit == "1" for bit in node["found"]]} if "found" in node else node for node in nodes]

    def flush(self, space: Namespace, key_file: str | os.PathLike[str], *, timeout: float | None = None) -> Nodes:
        """Takes an operator's key. Each node that obeyed has "removed"."""
        path = os.fspath(key_file)
        return _nodes(_native.cluster_flush(self.client._handle, handle_of(space), path, milliseconds(timeout)))

    def probe(self, peer: str, *, timeout: float | None = None) -> Nodes:
        """This node and that peer read from each other. Each that could has "paths" and "bytes_per_second"."""
        return _nodes(_native.cluster_probe(self.client._handle, peer, milliseconds(timeout)))

    def drain(self, size: int | None = None, *, timeout: float | None = None) -> tuple[int, int]:
        """Takes no new work on this node, and gives its hottest `size` bytes to peers. Counts objects and bytes.

        By default that is a quarter of the arena, within a minute.
        """
        return _native.drain(self.client._handle, _DRAIN_DEFAULT if size is None else size, milliseconds(timeout))

    def resume(self) -> None:
        """Takes work on this node again."""
        _native.resume(self.client._handle)
