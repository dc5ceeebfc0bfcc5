"""What a router has been told, and the events that bring it up to date."""

from collections import Counter, defaultdict
from collections.abc import Iterator

from vllm.distributed.kv_events import MEDIUM_CPU, MEDIUM_STORAGE, BlockRemoved, BlockStored, KVCacheEvent

from .notes import END, Notes

EVENTS_AT_ONCE = 256  # vLLM keeps its last 10,000 batches for replays.
ORPHAN_BYTES = 400  # What the two tables of orphans take for a block.
Block = tuple[int, bytes | int]  # A group, and vLLM's hash.


class Announced:
    """Each block is in one medium, the nearest. A block may be in a chunk, and in a unit too."""

    def __init__(self) -> None:
        self.objects: dict[bytes, tuple[str, bytes]] = {}  # By key, the medium and the note.
        self._note_bytes = 0
        self._copies = {MEDIUM_CPU: Counter[Block](), MEDIUM_STORAGE: Counter[Block]()}
        # The blocks that were announced with a gap somewhere before them: the parent of each, and their notes by parent.
        self._orphans: dict[Block, Block] = {}
        self._children: dict[Block, dict[Block, bytes]] = {}

    @property
    def size(self) -> int:
        """The bytes of the notes, and of what the orphans add. Most blocks of a sliding window stay orphans."""
        return self._note_bytes + ORPHAN_BYTES * len(self._orphans)

    def move(self, changes: dict[bytes, tuple[str | None, bytes]]) -> Iterator[list[KVCacheEvent]]:
        """Takes each object's medium, or None if it has gone, with its note. Gives batches of events, some empty.

        A router drops a block whose parent it does not know. So parents come first and go last, and a block comes to
        its new medium before it leaves its old one. A block that was announced behind a gap comes again when that fills.
        """
        stored, removed = list[KVCacheEvent](), dict[tuple[str, Block], bool]()
        for done, key in enumerate(_in_order(changes), 1):
            (medium, note), (old, _) = changes[key], self.objects.pop(key, (None, b""))
            self._note_bytes += len(note) * (bool(medium) - bool(old))
            if medium:
                self.objects[key] = medium, note
            for event in Notes.read(note) if medium != old else ():
                before = self._medium_of(block := (event.group_idx, event.block_hashes[0]))
                self._count(block, old, -1)
                self._count(block, medium, 1)
                event.medium = self._medium_of(block)
                if event.medium and event.medium != before:
                    # A block may come back to a medium through another of its objects.
                    stored += _again(event) if removed.pop((event.medium, block), False) else [event]
                if before and event.medium != before:
                    removed[before, block] = True
                if not event.medium:
                    self._forget_orphan(block)
                elif not before and not self._note_orphan(block, event, note):
                    for again in self._adopt(block):
                        stored += again
                        if len(stored) >= EVENTS_AT_ONCE:
                            yield stored
                            stored = []
            if len(stored) >= EVENTS_AT_ONCE or done % EVENTS_AT_ONCE == 0:
                yield stored
                stored = []
        gone = list(reversed(removed))
        for first in range(0, len(gone), EVENTS_AT_ONCE):
            hashes = dict[tuple[str, int], list[bytes | int]]()
            for medium, (group, digest) in gone[first : first + EVENTS_AT_ONCE]:
                hashes.setdefault((medium, group), []).append(digest)
            yield stored + [BlockRemoved(each, medium, group_idx=group) for (medium, group), each in hashes.items()]
            stored = []
        if stored:
            yield stored

    def _note_orphan(self, block: Block, event: BlockStored, note: bytes) -> bool:
        """Returns whether the block is one."""
        parent = event.group_idx, event.parent_block_hash
        if event.parent_block_hash is None or (self._medium_of(parent) and parent not in self._orphans):
            return False
        self._orphans[block] = parent
        self._children.setdefault(parent, {})[block] = note
        return True

    def _forget_orphan(self, block: Block) -> None:
        if parent := self._orphans.pop(block, None):
            del self._children[parent][block]
            if not self._children[parent]:
                del self._children[parent]

    def _adopt(self, ancestor: Block) -> Iterator[list[KVCacheEvent]]:
        """Announces each orphan behind this block again, parents first."""
        parents, decoded = [ancestor], dict[bytes | int, BlockStored]()
        while parents:
            for block, note in self._children.pop(parents.pop(), {}).items():
                del self._orphans[block]
                parents.append(block)
                if block[1] not in decoded:
                    decoded = {each.block_hashes[0]: each for each in Notes.read(note)}
                event = decoded[block[1]]
                event.medium = self._medium_of(block)
                yield _again(event)

    def _medium_of(self, block: Block) -> str | None:
        return next((medium for medium, copies in self._copies.items() if block in copies), None)

    def _count(self, block: Block, medium: str | None, change: int) -> None:
        if medium:
            self._copies[medium][block] += change
            if not self._copies[medium][block]:
                del self._copies[medium][block]


def _again(event: BlockStored) -> list[KVCacheEvent]:
    """A router that still has the block, and counts its announcements, would keep it for ever after a second one."""
    return [BlockRemoved(event.block_hashes, event.medium, group_idx=event.group_idx), event]


def _in_order(changes: dict[bytes, tuple[str | None, bytes]]) -> Iterator[bytes]:
    """Arrivals first, and parents first. To sort a million keys would hold the interpreter for a second."""
    places = defaultdict[tuple[bool, bytes], list[bytes]](list)
    for key, (medium, note) in changes.items():
        places[medium is None, note[: END.size]].append(key)
    for place in sorted(places):
        yield from places[place]
