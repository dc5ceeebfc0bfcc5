"""The `kv_transfer_params` that lead from a prefill engine to a decode engine. An API's user can forge them."""

from dataclasses import dataclass
from typing import Any

from vllm.v1.request import Request

from .session import log


def params_of(request: Request) -> dict[str, Any]:
    return request.kv_transfer_params if isinstance(request.kv_transfer_params, dict) else {}


def is_decoded_elsewhere(request: Request) -> bool:
    return bool(params_of(request).get("do_remote_decode"))


def is_prefilled_elsewhere(request: Request) -> bool:
    return bool(params_of(request).get("do_remote_prefill"))


@dataclass
class Handover:
    cache: str  # Equal where two engines give a block the same namespaces and key.
    tokens: int
    peer: str  # Where the prefill engine's sidecar listens, if it does.

    def params(self, has_siblings: bool) -> dict[str, Any]:
        """A MultiConnector fails if two of its connectors set the same key."""
        own = {"kvside_cache": self.cache, "kvside_tokens": self.tokens, "kvside_peer": self.peer}
        return own if has_siblings else {"do_remote_prefill": True, "do_remote_decode": False, **own}

    @classmethod
    def of(cls, request: Request, cache: str, most: int) -> "Handover | None":
        params = params_of(request)
        if "kvside_cache" not in params:
            return None
        tokens, peer = params.get("kvside_tokens"), params.get("kvside_peer")
        if type(tokens) is not int or not 0 < tokens <= most or not isinstance(peer, str):
            log.warning_once("kvside: ignoring kv_transfer_params that no prefill engine gave for this prompt")
        elif params.get("kvside_cache") != cache:
            log.warning_once("kvside: ignoring a prefill engine with another namespace or adapter")
        else:
            return cls(cache, tokens, peer)
        return None
