"""The connector's options, and the engines that it refuses."""

from collections.abc import Sequence
from contextlib import suppress
from dataclasses import dataclass
from ipaddress import IPv4Network, IPv6Network, ip_network

from vllm.config import VllmConfig

from .._shelves import Options


@dataclass(frozen=True)
class Settings(Options):
    """What `kv_connector_extra_config` may hold."""

    lock_share: float = 0.5
    chunk_tokens: int = 256
    prefill_peers: Sequence[str] = ()

    @classmethod
    def of(cls, config: VllmConfig) -> "Settings":
        settings = cls.parse(config.kv_transfer_config.kv_connector_extra_config)
        settings.prefill_networks()
        return settings

    def prefill_networks(self) -> list[tuple[IPv4Network | IPv6Network, int]]:
        return [_network_and_port(each) for each in self.prefill_peers]


def _network_and_port(text: str) -> tuple[IPv4Network | IPv6Network, int]:
    network, _, port = text.rpartition(":")
    with suppress(ValueError):
        if 0 < int(port) < 65536:
            return ip_network(network.replace("[", "").replace("]", "")), int(port)
    raise ValueError(f"kvside's option prefill_peers takes NETWORK:PORT, such as 10.0.1.0/24:7070, not {text!r}")
