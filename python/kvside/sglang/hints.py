"""Carries SGLang's hints to the sidecar.

SGLang shows its storage neither a request's session nor a short request, so this sees each request arrive at the
scheduler. SGLang stores a request's pages later, with no hint. So a retention names the pages of the request's lookup,
and then those that are stored on top of them.
"""

import sys
import threading
import time
from collections import OrderedDict
from collections.abc import Callable, Sequence
from concurrent.futures import Future, ThreadPoolExecutor, wait
from typing import Any

import msgspec

from .._hints import Hints, Links, PeerOptions
from .._shelves import Shelf, Store, held_by_caller

REMEMBERED = 4096  # Requests, and pages.


class Hinter:
    def __init__(self, store: Store, options: PeerOptions, shelves: Callable[[], Sequence[Shelf]]) -> None:
        self._store, self._options, self._links, self._shelves = store, options, Links(options), shelves
        self._lock = threading.Lock()
        self._thread = ThreadPoolExecutor(1, "kvside-hints")
        self._requests = OrderedDict[str, tuple[Hints, Future[None]]]()
        self._tips = OrderedDict[str, dict[str, float]]()  # By a conversation's last page, when each retention ends.
        module = sys.modules.get("sglang.srt.managers.scheduler")
        if scheduler := module and held_by_caller(module.Scheduler):
            _follow(scheduler, self)

    def arrive(self, request: Any) -> None:
        """The scheduler calls this, perhaps several times for a request, and does not wait."""
        envelope = msgspec.to_builtins(request.kv_hints, enc_hook=repr)
        hints = Hints.parse(envelope, request.session_id, self._options.trust_requests)
        with self._lock:
            if not hints or (request.rid in self._requests and self._requests[request.rid][0] == hints):
                return
            for ends in self._tips.values() if hints.releases or hints.invalidations else ():
                for name in hints.releases + hints.invalidations:
                    ends.pop(name, None)
            _remember(self._requests, request.rid, (hints, self._thread.submit(self._begin, hints)))

    def look(self, pages: list[str], extra: Any) -> None:
        """Call before a lookup of these pages."""
        details = extra and extra.extra_info or {}
        if pages and "kv_hints" in details and (known := self._requests.get(details.get("request_id", ""))):
            hints, begun = known
            wait([begun], self._options.peer_timeout)
            ends = {name: time.monotonic() + seconds for name, seconds in hints.retains.items()}
            self._retain([*(extra.prefix_keys or ()), *pages], ends)

    def write(self, pages: list[str], parent: str | None) -> None:
        """Call before these pages are stored."""
        with self._lock:
            tip = next((each for each in (*pages[::-1], parent) if each in self._tips), None) if self._tips else None
            ends = self._tips.pop(tip) if tip else {}
        self._retain(pages, ends)

    def _begin(self, hints: Hints) -> None:
        with self._store.forgiving():
            self._links.open(self._store.client(), hints.peer)
        for shelf in self._shelves():
            shelf.call(hints.end_retentions)
            for name, seconds in hints.retains.items():
                shelf.retain(name, [], seconds)

    def _retain(self, pages: list[str], ends: dict[str, float]) -> None:
        if not ends:
            return
        with self._lock:
            _remember(self._tips, pages[-1], self._tips.get(pages[-1], {}) | ends)
        for name, end in ends.items():
            for shelf in self._shelves() if (seconds := round(end - time.monotonic())) > 0 else ():
                shelf.retain(name, pages, seconds)


def _follow(scheduler: Any, hinter: Hinter) -> None:
    """The scheduler outlives a backend that is detached."""

    def prefetch(request: Any, *arguments: object, **keywords: object) -> Any:
        if getattr(request, "kv_hints", None):
            scheduler.kvside_hinter.arrive(request)
        return unwrapped(request, *arguments, **keywords)

    if not hasattr(scheduler, "kvside_hinter") and hasattr(scheduler, "_prefetch_kvcache"):
        unwrapped, scheduler._prefetch_kvcache = scheduler._prefetch_kvcache, prefetch
    scheduler.kvside_hinter = hinter


def _remember(table: OrderedDict[Any, Any], key: object, value: object) -> None:
    table[key] = value
    if len(table) > REMEMBERED:
        table.popitem(last=False)
