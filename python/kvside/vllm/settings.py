"""The connector's options."""

from dataclasses import dataclass

from vllm.config import VllmConfig

from .._hints import PeerOptions


@dataclass(frozen=True)
class Settings(PeerOptions):
    """What `kv_connector_extra_config` may hold."""

    lock_share: float = 0.5
    chunk_tokens: int = 256

    @classmethod
    def of(cls, config: VllmConfig) -> "Settings":
        return cls.parse(config.kv_transfer_config.kv_connector_extra_config)
