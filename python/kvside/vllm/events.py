"""Tells vLLM's KV-event publisher which blocks the node holds and in which tier, whichever engine has stored them.

A thread of its own does that, so an idle engine reports too. The sidecar's events only say which keys to look up again,
so one that is late, or lost, reports nothing false.
"""

import threading
import time
from collections.abc import Iterable
from contextlib import suppress
from typing import Any

from vllm.config import VllmConfig
from vllm.distributed.kv_events import MEDIUM_CPU, MEDIUM_STORAGE, KVCacheEvent, KVEventBatch
from vllm.v1.core.kv_cache_manager import KVCacheManager
from vllm.v1.request import Request

from .._shelves import batches
from ..client import Client, Namespace
from ..errors import CorruptError, Error
from ..subscription import Event, EventCause, EventKind
from .announced import Announced
from .blocks import Geometry, Piece
from .keys import KEY
from .messages import OWN
from .notes import Notes
from .session import PROBE_SECONDS, Session, log
from .settings import Settings
from .shards import Spaces
from .subscribers import Subscribers

LOOK_SECONDS = 0.05  # The most that a look waits for events, and the most that it spends on reading them.
# The sidecar evicts a note at about the time of its object. One whose object is still there by now is stored again.
REPAIR_SECONDS = 1.0
NOTES_AT_ONCE = 256
# The notes of some four million blocks. The engine has them in memory, to announce a block again when it changes tier.
NOTE_BYTES_MAX = 1 << 30
# While a note cannot be read, the others wait so long for it, since it may be their parent's.
PARENT_SECONDS, REREAD_SECONDS = 10.0, 0.5

Offers = dict[bytes, tuple[Request, Piece]]  # What the sidecar may hold, by key.


class Reporter:
    def __init__(self, config: VllmConfig, geometry: Geometry, manager: KVCacheManager, publisher: Any) -> None:
        self._notes, self._manager, self._publisher = Notes(config, geometry, manager), manager, publisher
        self._announced = Announced()
        self._wanted: list[Spaces] = []  # The namespaces to follow. A new list starts again.
        self._closing = threading.Event()
        self._session = Session(Settings.of(config), "vllm events", self._attach)
        self._subscribers = Subscribers(publisher)
        self._thread = threading.Thread(target=self._run, name="kvside-events", daemon=True)
        self._thread.start()

    def close(self) -> None:
        self._closing.set()
        self._thread.join()
        self._subscribers.close()
        self._session.close()

    def offer(self, offers: Offers) -> None:
        """The objects are stored by now, if they will ever be."""
        if offers and self._session.up and (wanted := self._wanted):
            self._session.ask(lambda client: self._write_notes(client, wanted[0], offers), is_brief=False)

    def start_again(self, spaces: Spaces) -> None:
        """Withdraws every block, and announces those of these namespaces.

        After a reset, vLLM's next step would tell the routers to forget everything, so that word goes out now.
        """
        self._publish(self._manager.take_events())
        self._wanted = [spaces] if spaces.names else []

    def _attach(self, client: Client) -> None:
        self._client = client

    def _write_notes(self, client: Client, spaces: Spaces, offers: Offers) -> None:
        space, ending = spaces.open(client, OWN)[0], self._notes.ending
        for keys in batches(list(offers), 1):
            found = zip(keys, client.find(space, keys), client.find(space, [key + ending for key in keys]), strict=True)
            notes = ((key, self._notes.write(*offers[key])) for key, is_held, has_note in found if is_held > has_note)
            if new := {key + ending: note for key, note in notes if note}:
                client.put(space, new, new.values())

    def _publish(self, events: list[KVCacheEvent]) -> None:
        if events:
            with suppress(RuntimeError):  # vLLM shuts its publisher down before its connector.
                self._publisher.publish(KVEventBatch(ts=time.time(), events=events))

    def _move(self, changes: dict[bytes, tuple[str | None, bytes]]) -> None:
        for events in self._announced.move(changes):
            if self._closing.is_set():
                return
            self._publish(events)
            time.sleep(0)  # A hook would else wait 5 ms for the interpreter.

    def _withdraw(self) -> None:
        self._move({key: (None, note) for key, (_, note) in self._announced.objects.items()})

    def _announce_again(self) -> None:
        """A router that counts a block's announcements would keep the block for ever after a second one."""
        objects: dict[bytes, tuple[str | None, bytes]] = dict(self._announced.objects)
        self._withdraw()
        self._move(objects)

    def _run(self) -> None:
        followed = self._wanted
        while not self._closing.is_set():
            if self._wanted is not followed:
                followed = self._wanted
                self._withdraw()
            with suppress(Error):
                if followed and self._session.up:
                    spaces = followed[0].open(self._client, OWN)
                    follower = Follower(self._client, spaces, self._notes.ending, self._announced)
                    with self._client.subscribe(spaces, changes_only=True, tiers=True) as subscription:
                        while self._wanted is followed and not self._closing.is_set():
                            deadline = time.monotonic() + LOOK_SECONDS
                            while (left := deadline - time.monotonic()) > 0:
                                follower.take(subscription.read(left))
                            changes = follower.look()
                            if self._wanted is followed:  # Or they would be withdrawn at once.
                                self._move(changes)
                            self._subscribers.greet(self._announce_again)
                    continue
            self._closing.wait(PROBE_SECONDS)


class Follower:
    """Finds out what has changed in an engine's namespaces. After an error it is of no more use."""

    def __init__(self, client: Client, spaces: list[Namespace], ending: bytes, announced: Announced) -> None:
        self._client, self._spaces, self._ending, self._known = client, spaces, ending, announced.objects
        self._noted: set[bytes] = set()  # The keys whose note the sidecar has.
        self._doubted: set[bytes] = set()
        self._removed: set[bytes] = set()  # On request, so their tokens must go too.
        self._lost_notes: dict[bytes, float] = {}
        self._must_list = False
        self._announced = announced
        self._waiting: dict[bytes, bytes] = {}  # Notes that have been read, and not announced.
        self._wait_until = self._reread_at = 0.0

    def take(self, events: Iterable[Event]) -> None:
        for kind, cause, _, key, _, _ in events:
            if kind in (EventKind.RESET, EventKind.FLUSHED):
                self._must_list = True
            elif len(key) == KEY.size:
                self._doubted.add(key)
                if kind == EventKind.REMOVED and cause == EventCause.REQUEST:
                    self._removed.add(key)
            elif key[KEY.size :] == self._ending and kind == EventKind.REMOVED:
                self._noted.discard(key[: KEY.size])
                self._lost_notes.setdefault(key[: KEY.size], time.monotonic())
            elif key[KEY.size :] == self._ending:
                self._noted.add(key[: KEY.size])
                self._doubted.add(key[: KEY.size])

    def look(self) -> dict[bytes, tuple[str | None, bytes]]:
        """Gives the objects whose medium is not the one that was announced."""
        if time.monotonic() < self._reread_at:
            return {}
        if self._must_list:
            keys = {each.key for each in self._client.entries(self._spaces[0])}
            self._noted = {key[: KEY.size] for key in keys if key[KEY.size :] == self._ending}
            self._doubted |= self._noted | self._known.keys()
            self._removed |= self._noted - keys
            self._lost_notes = dict.fromkeys(self._known.keys() - self._noted, time.monotonic())
            self._must_list = False
        doubted, self._doubted = [key for key in self._doubted if key in self._noted or key in self._known], set()
        media = self._media(doubted)
        new = [key for key in doubted if media[key] and key not in self._known]
        notes = self._read_notes(sorted(new, key=lambda key: media[key] != MEDIUM_CPU))
        changes = {key: (media[key], note) for key, note in notes.items()}
        for key in doubted:
            if (known := self._known.get(key)) and known[0] != media[key]:
                changes[key] = media[key], known[1]
        removed, self._removed = [key for key in self._removed if key in self._noted and not media.get(key)], set()
        for some in batches(removed, 1):
            self._client.remove(self._spaces[0], [key + self._ending for key in some])
        self._repair_notes(media)
        return changes

    def _media(self, keys: list[bytes]) -> dict[bytes, str | None]:
        media: dict[bytes, str | None] = dict.fromkeys(keys)
        ranks = len(self._spaces)
        for medium in MEDIUM_CPU, MEDIUM_STORAGE:
            for some in batches([key for key in keys if not media[key]], ranks):
                found = self._client.find(self._spaces, some, ram=medium == MEDIUM_CPU)
                media.update((key, medium) for i, key in enumerate(some) if all(found[i * ranks : (i + 1) * ranks]))
        return media

    def _read_notes(self, keys: list[bytes]) -> dict[bytes, bytes]:
        """A note that is slow, or finds no room in the arena, is tried again at a later look."""
        notes = {key: self._waiting[key] for key in keys if key in self._waiting}
        unread, size = [key for key in keys if key not in notes], sum(map(len, notes.values()))
        for first in range(0, len(unread), NOTES_AT_ONCE):
            if self._announced.size + size > NOTE_BYTES_MAX:
                log.warning_once("kvside: the node holds more blocks than an engine announces to its routers")
                break
            some = unread[first : first + NOTES_AT_ONCE]
            names = [key + self._ending for key in some]
            with self._client.lock(self._spaces[0], names, each=True, local=True, peek=True) as lease:
                is_cut = bool(lease.wait().shortfall)
                copies = [bytearray(each.size if each else 0) for each in lease.objects()]
                try:
                    lease.read(copies)
                except CorruptError:  # The sidecar has dropped those.
                    copies, is_cut = [], True
            notes |= {key: bytes(copy) for key, copy in zip(some, copies, strict=False) if copy}
            size += sum(map(len, copies))
            self._doubted.update(key for key in some if is_cut and key not in notes)

        now, self._waiting = time.monotonic(), {}
        self._wait_until = (self._wait_until or now + PARENT_SECONDS) if self._doubted else 0
        self._reread_at = now + REREAD_SECONDS if self._doubted else 0
        if now < self._wait_until:
            self._waiting, notes = notes, {}
            self._doubted.update(self._waiting)
        return notes

    def _repair_notes(self, media: dict[bytes, str | None]) -> None:
        due = [key for key, since in self._lost_notes.items() if since + REPAIR_SECONDS < time.monotonic()]
        for key in due:
            del self._lost_notes[key]
        lacking = [key for key in due if key in self._known and key not in self._noted and media.get(key, True)]
        for some in batches(lacking, 1):
            keys, notes = [key + self._ending for key in some], [self._known[key][1] for key in some]
            with suppress(Error):
                self._client.put(self._spaces[0], keys, notes, chained=False)
