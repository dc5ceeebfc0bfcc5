"""What the scheduler and the workers tell each other."""

from collections import Counter
from dataclasses import dataclass, field
from typing import NamedTuple

from vllm.distributed.kv_transfer.kv_connector.v1.base import KVConnectorMetadata, KVConnectorWorkerMetadata
from vllm.lora.request import LoRARequest

from ..identity import Facts
from .blocks import Piece

Objects = dict[Piece, bytes]  # With their keys.
OWN = 0  # In place of a split: the one that each worker saves in.


@dataclass
class Shard:
    """From each worker, once. A split is the number of parts that an engine's ranks cut the KV of a stage into."""

    stage: int
    index: int  # Workers that hold the same KV, as all do under MLA, have the same index and namespace.
    split: int
    other_splits: list[int]  # Those of engines with another tensor parallelism, whose objects it can load too.
    model: str
    facts: Facts  # All but the weights, which may change.
    layout: str
    units: dict[int, int]  # In a block of each group.
    unit_bytes: dict[int, int]
    host: str  # Equal where two processes surely have the same sidecar.

    def parts(self, split: int) -> list[str]:
        """The ends of the names of the namespaces that have this worker's heads."""
        split = split or self.split
        indices = range(self.index * split // self.split, -(-(self.index + 1) * split // self.split))
        return [f"{index}of{split}" for index in indices]


class Duty(NamedTuple):
    """The workers of one shard on one host take turns to save."""

    turn: int
    turns: int
    is_remote: bool  # The scheduler holds nothing on this worker's sidecar.


@dataclass(frozen=True)
class Adapter:
    """What the scheduler expects the workers to hold for a request."""

    request: LoRARequest = field(compare=False)
    names: tuple[str, ...]  # For each rank.
    source: tuple[int, str, str]  # The id, the name and the path, since requests compare by the name alone.


class Span(NamedTuple):
    """A range of tokens in one group, and the engine's blocks for it."""

    start: int  # Where the first block begins.
    end: int
    block_tokens: int
    blocks: list[int]


@dataclass
class Load:
    request_id: str
    names: tuple[str, ...]  # For each stage, the start of the names of its namespaces.
    adapter: Adapter | None
    objects: dict[int, Objects]  # By split.
    spans: dict[int, Span]  # By group.


@dataclass
class Save:
    objects: Objects  # Of one group. Each is the parent of the next.
    span: Span
    parent: bytes
    turn: int
    adapter: Adapter | None
    optional: bool = False  # The sidecar may decline it.


@dataclass
class Step(KVConnectorMetadata):
    number: int
    loads: list[Load] = field(default_factory=list)
    saves: list[Save] = field(default_factory=list)
    adapters: set[Adapter] = field(default_factory=set)  # Of the requests that compute.


@dataclass
class Saved(KVConnectorWorkerMetadata):
    workers: Counter[int]  # For the number of a step, how many have ceased to read the blocks of its saves.
    swapped: set[Adapter]  # A step has computed with another adapter in place of each of these.
    is_unready: bool = False  # A worker cannot copy yet, or any more.

    def aggregate(self, other: "Saved") -> "Saved":
        return Saved(self.workers + other.workers, self.swapped | other.swapped, self.is_unready or other.is_unready)
