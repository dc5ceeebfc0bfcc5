"""Finds the longest prefix that all groups can go on from, and the objects that it takes. It locks and pulls nothing."""

import time
from collections.abc import Iterator
from dataclasses import dataclass, field
from itertools import takewhile
from typing import Any

from .._shelves import batches
from ..client import Client, Namespace
from ..holds import Source
from .blocks import Geometry, Group, Piece
from .keys import Keys
from .messages import Objects

CANDIDATES_AT_ONCE = 128  # As many as a search of the directory names.


@dataclass(frozen=True)
class Query:
    keys: Keys
    start: int  # The tokens that the engine has.
    end: int  # The most that it may have after a load.
    known: int  # The tokens that have keys.
    is_handover: bool
    peer: str = ""  # A node that the request names as a source.


@dataclass
class Hit:
    end: int
    stored: int = 0  # The dense groups need not be saved up to here.
    junction: int = 0  # Another prompt has had the same tokens up to here, but left no state or window at this point.
    objects: dict[int, Objects] = field(default_factory=dict)  # By split, with parents before their children.
    shares: dict[Source, float] = field(default_factory=dict)  # Of the tokens that were not in this node's memory.


class Search:
    def __init__(
        self, geometry: Geometry, query: Query, client: Client, spaces: dict[int, list[Namespace]], deadline: float
    ) -> None:
        """`spaces` has those of each split. From `deadline` on, only what is in this node's memory counts."""
        self._geometry, self._query, self._client, self._spaces = geometry, query, client, spaces
        self._deadline = deadline
        self._found: dict[Piece, tuple[int, bytes]] = {}  # With the split and the key.
        self._sought: set[Piece] = set()

    def run(self) -> Hit:
        geometry, start = self._geometry, self._query.start
        reach, stored, dense = max(start, self._query.end), self._query.known, list[Piece]()
        for group in geometry.dense:
            pieces = self._leading(group, 0, reach)
            stored = min(stored, pieces[-1].end if pieces else 0)
            if stored < group.floor(start) < reach:  # The engine has what the sidecar has lost.
                pieces = self._leading(group, start, reach)
            reach = min(reach, pieces[-1].end if pieces else 0)
            dense += pieces
        reach = reach if reach == self._query.end else geometry.align(reach)
        hit = Hit(self._last_checkpoint(reach) if reach > start else start)
        hit.stored = geometry.align(min(stored, hit.end))
        hit.junction = geometry.align(reach) if geometry.dense and reach > hit.end else 0
        if hit.end > start:
            dense = sorted((each for each in dense if each.end > start and each.start < hit.end), key=_start)
            for piece in dense + sorted(geometry.windows(start, hit.end), key=_start, reverse=True):
                split, key = self._found[piece]
                hit.objects.setdefault(split, {})[piece] = key
        return hit

    def _leading(self, group: Group, start: int, end: int) -> list[Piece]:
        """The whole pieces of a dense group that are stored, and then the units of a prompt's or an answer's end."""
        grid = group.grid(start, min(self._query.known, end + group.chunk - 1))
        pieces = self._prefix([each for each in grid if each.start < end], counts=True)
        first = pieces[-1].end if pieces else group.floor(start)
        return pieces + self._prefix(group.units(first, min(end, first + group.chunk)) if first < end else [])

    def _last_checkpoint(self, end: int) -> int:
        geometry, start = self._geometry, self._query.start
        while end > start:
            windows = geometry.windows(start, end)
            self._each(windows)
            if not (gaps := [each.start for each in windows if each not in self._found]):
                return end
            # Every point between a gap and `end` needs the missing piece too.
            end = next(self._candidates(geometry.align(min(gaps))), start)
        return start

    def _candidates(self, last: int) -> Iterator[int]:
        """From `last` back, the points whose windows may be stored, to judge by one piece."""
        geometry = self._geometry
        points = range(last, self._query.start, -geometry.alignment)
        for first in range(0, len(points), CANDIDATES_AT_ONCE):
            samples = {each: self._sample(each) for each in points[first : first + CANDIDATES_AT_ONCE]}
            self._each([each for each in samples.values() if each])
            yield from (point for point, sample in samples.items() if not sample or sample in self._found)

    def _sample(self, end: int) -> Piece | None:
        groups = (each for each in self._geometry.sparse if self._geometry.first_needed(each, end) < end)
        return next((Piece(each.number, end - each.unit, end) for each in groups), None)

    def _prefix(self, pieces: list[Piece], counts: bool = False) -> list[Piece]:
        if len(self._spaces) > 1:
            self._each(pieces)
        elif pieces and pieces[0] not in self._sought:
            ((split, spaces),) = self._spaces.items()
            keys = [self._query.keys.of(each) for each in pieces]
            hits = self._client.lookup(spaces, keys, peek=not counts, **self._sources())
            self._found.update((piece, (split, key)) for piece, key in zip(pieces[:hits], keys, strict=False))
            self._sought.update(pieces[hits : hits + 1])
        return list(takewhile(self._found.__contains__, pieces))

    def _each(self, pieces: list[Piece]) -> None:
        wanted = {each: self._query.keys.of(each) for each in pieces if each not in self._sought}
        self._sought.update(wanted)
        for split, spaces in self._spaces.items():
            ranks = len(spaces)
            for some in batches([each for each in wanted if each not in self._found], ranks):
                found = self._client.find(spaces, [wanted[each] for each in some], **self._sources())
                for index, piece in enumerate(some):
                    if all(found[index * ranks : (index + 1) * ranks]):
                        self._found[piece] = split, wanted[piece]

    def _sources(self) -> dict[str, Any]:
        """Peers get half of the time that is left, which leaves the other half for the pull."""
        left = self._deadline - time.monotonic()
        return {"peers": True, "timeout": left / 2} if left > 0 else {"ram": True}


def _start(piece: Piece) -> int:
    return piece.start
