"""The connector's counters, in vLLM's log and on its /metrics."""

from typing import Any

from vllm.distributed.kv_transfer.kv_connector.v1.metrics import KVConnectorPromMetrics, KVConnectorStats

COUNTERS = {
    "locks": "Searches for a hit that the scheduler started.",
    "hit_tokens": "Tokens that the engine began to load instead of computing them.",
    "peer_hit_tokens": "Those of the hit tokens that came from a peer.",
    "disk_hit_tokens": "Those that came from this node's disk.",
    "object_store_hit_tokens": "Those that came from the object store.",
    "bypassed_requests": "Requests that were scheduled with no lookup, since the sidecar was down.",
    "short_handovers": "Requests for which less came from the prefill engine than it announced.",
    "failed_loads": "Loads that failed. Their requests are computed.",
    "loaded_bytes": "Bytes copied into the engine's KV cache.",
    "saved_bytes": "Bytes stored in the sidecar.",
    "failed_saves": "Saves that stored less than they should, for want of room or of a sidecar.",
}


class Counts(KVConnectorStats):
    """What has been counted since vLLM last asked."""

    data: dict[str, Any]

    def add(self, name: str, amount: int = 1) -> None:
        if amount:
            self.data[name] = self.data.get(name, 0) + amount

    def take(self) -> "Counts | None":
        if not self.data:
            return None
        taken, self.data = self.data, {}
        return Counts(taken)

    def reset(self) -> None:
        self.data = {}

    def aggregate(self, other: KVConnectorStats) -> "Counts":
        total = Counts(dict(self.data))
        for name, amount in other.data.items():
            total.add(name, amount)
        return total

    def reduce(self) -> dict[str, int | float]:
        return self.data

    def is_empty(self) -> bool:
        return not self.data


class Metrics(KVConnectorPromMetrics):
    def __init__(self, config: Any, types: Any, labels: list[str], engines: dict[int, list[object]]) -> None:
        super().__init__(config, types, labels, engines)
        self._counters = {}
        for name, text in COUNTERS.items():
            family = self._counter_cls(name=f"vllm:kvside_{name}", documentation=text, labelnames=labels)
            self._counters[name] = {engine: family.labels(*values) for engine, values in engines.items()}

    def observe(self, transfer_stats_data: dict[str, Any], engine_idx: int = 0) -> None:
        for name, amount in transfer_stats_data.items():
            self._counters[name][engine_idx].inc(amount)
