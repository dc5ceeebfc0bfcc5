"""What the scheduler and the workers tell each other."""

from collections import Counter
from dataclasses import dataclass, field

from vllm.distributed.kv_transfer.kv_connector.v1.base import (
    KVConnectorHandshakeMetadata,
    KVConnectorMetadata,
    KVConnectorWorkerMetadata,
)
from vllm.lora.request import LoRARequest

from ..holds import Token
from ..identity import Facts


@dataclass
class Shard(KVConnectorHandshakeMetadata):
    """From each worker, once."""

    index: int  # Workers that hold the same KV, as all do under MLA, have the same index and namespace.
    model: str
    facts: Facts  # All but the weights, which may change.
    part: str
    layout: str
    object_bytes: list[int]  # For each KV cache group.
    machine: str


@dataclass(frozen=True)
class Adapter:
    """What the scheduler expects the workers to hold for a request."""

    request: LoRARequest = field(compare=False)
    names: tuple[str, ...]  # For each rank.
    source: tuple[int, str, str]  # The id, the name and the path, since requests compare by the name alone.


@dataclass
class Load:
    request_id: str
    namespaces: tuple[str, ...]  # For each shard.
    adapter: Adapter | None
    lease: Token
    keys: list[bytes]  # Of the lease.
    groups: dict[int, tuple[list[int], list[int]]]  # Indices of the lease's keys, and the blocks that they go to.


@dataclass
class Save:
    group: int
    keys: list[bytes]
    blocks: list[int]
    parent: bytes | None  # Empty at the start of a chain, and None for blocks that form none.
    turn: int  # Picks the one that saves among the workers of a shard.
    adapter: Adapter | None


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
