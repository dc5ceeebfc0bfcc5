"""The namespaces of an engine's workers, as its scheduler sees them."""

import time

from vllm.config import VllmConfig

from ..client import Client, Namespace
from ..identity import FACTS_NAMESPACE, Identity, record_key
from .identity import host_of, identity_of
from .messages import OWN, Duty, Shard
from .settings import Settings

SPLITS_SECONDS = 1.0  # The least time between two questions to peers about the shapes of other engines.


class Shards:
    def __init__(self, config: VllmConfig, settings: Settings, workers: list[Shard]) -> None:
        self._config, self._settings, self._workers = config, settings, workers
        host = host_of(settings)
        self.local = list({(each.stage, each.index): each for each in workers if each.host == host}.values())
        if not self.local:
            raise ValueError("kvside does not support a scheduler on a host that has none of its workers")
        self.units = workers[0].units
        self.unit_bytes = {group: sum(each.unit_bytes[group] for each in self.local) for group in self.units}
        self.other_splits = sorted(set.intersection(*(set(each.other_splits) for each in workers)))
        places = [(each.host, each.stage, each.index) for each in workers]
        self.duties = [
            Duty(places[:rank].count(each), places.count(each), each[0] != host) for rank, each in enumerate(places)
        ]

    def identities(self, weights: str) -> dict[tuple[int, int], Identity]:
        """By stage and index."""
        config, model_id = self._config, self._settings.model_id
        return {
            (each.stage, each.index): identity_of(config, model_id, each.model, each.facts, weights, each.parts(OWN)[0])
            for each in self._workers
        }


class Spaces:
    """Those of the scheduler's host, for one version of the weights. The threads that ask the sidecar share it."""

    def __init__(self, shards: Shards, weights: str | None) -> None:
        self._shards, self._identities = shards, shards.identities(weights) if weights else {}
        starts = (each.namespace.rpartition("/")[0] for (_, index), each in self._identities.items() if index == 0)
        self.names = tuple(starts)  # One for each stage, or none while the weights have no name.
        self._open: dict[int, list[Namespace]] = {}
        self._at_peers, self._asked_at = list[bool](), -SPLITS_SECONDS

    def announce(self, client: Client) -> None:
        for identity in self._identities.values():
            client.ping()  # `publish` would wait out a frozen sidecar for each shard, and tell nobody.
            identity.publish(client)

    def open(self, client: Client, split: int) -> list[Namespace]:
        if split not in self._open:
            local = self._shards.local
            layouts = {f"{self.names[each.stage]}/{part}": each.layout for each in local for part in each.parts(split)}
            self._open[split] = [client.namespace(*each) for each in layouts.items()]
        return self._open[split]

    def splits(self, client: Client, is_urgent: bool) -> list[int]:
        """This engine's own, and those for which another engine has announced a namespace."""
        if not (others := self._shards.other_splits):
            return [OWN]
        facts, keys = client.namespace(FACTS_NAMESPACE), [record_key(f"{self.names[0]}/0of{each}") for each in others]
        if is_urgent or time.monotonic() >= self._asked_at + SPLITS_SECONDS:
            self._at_peers, self._asked_at = client.find(facts, keys, peers=True), time.monotonic()
        here = client.find(facts, keys, ram=True)
        return [OWN, *(split for split, *found in zip(others, here, self._at_peers, strict=True) if any(found))]
