"""Carries SGLang's hints to the sidecar.

SGLang shows a request's hints to its storage only in the lookup of the pages that it lacks, and stores the request's
pages later, with no hint. So a retention names the pages of the lookup, and then those that are stored on top of them.
"""

import threading
import time
from collections import OrderedDict
from collections.abc import Sequence
from typing import Any

import msgspec

from .._hints import Hints, Links, PeerOptions
from .._shelves import Shelf, Store

REMEMBERED = 4096  # Messages, and pages.


class Hinter:
    def __init__(self, store: Store, options: PeerOptions) -> None:
        self._store, self._links = store, Links(options)
        self._lock = threading.Lock()
        self._messages = OrderedDict[tuple[object, object], None]()  # A request has several lookups.
        self._tips = OrderedDict[str, dict[str, float]]()  # By a conversation's last page, when each retention ends.

    def look(self, shelves: Sequence[Shelf], pages: list[str], extra: Any) -> None:
        """Call before a lookup of these pages."""
        details = extra and extra.extra_info or {}
        envelope = msgspec.to_builtins(details.get("kv_hints"), enc_hook=repr)
        if not pages or not (hints := Hints.parse(envelope, details.get("session_id"))):
            return
        with self._lock:
            is_first = (message := (hints.message, details.get("request_id"))) not in self._messages
            _remember(self._messages, message, None)
            for ends in self._tips.values() if is_first and (hints.releases or hints.invalidations) else ():
                for name in hints.releases + hints.invalidations:
                    ends.pop(name, None)
        if is_first:
            with self._store.forgiving():
                self._links.open(self._store.client(), hints.peer)
            for shelf in shelves:
                shelf.end_retentions(hints.releases, hints.invalidations)
        ends = {name: time.monotonic() + seconds for name, seconds in hints.retains.items()}
        self._retain(shelves, [*(extra.prefix_keys or ()), *pages], ends)

    def write(self, shelves: Sequence[Shelf], pages: list[str], parent: str | None) -> None:
        """Call before these pages are stored."""
        with self._lock:
            tip = next((each for each in (*pages[::-1], parent) if each in self._tips), None) if self._tips else None
            ends = self._tips.pop(tip) if tip else {}
        self._retain(shelves, pages, ends)

    def _retain(self, shelves: Sequence[Shelf], pages: list[str], ends: dict[str, float]) -> None:
        if not ends:
            return
        with self._lock:
            _remember(self._tips, pages[-1], self._tips.get(pages[-1], {}) | ends)
        for name, end in ends.items():
            for shelf in shelves if (seconds := round(end - time.monotonic())) > 0 else ():
                shelf.retain(name, pages, seconds)


def _remember(table: OrderedDict[Any, Any], key: object, value: object) -> None:
    table[key] = value
    if len(table) > REMEMBERED:
        table.popitem(last=False)
