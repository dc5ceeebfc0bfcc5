"""The `kv_transfer_params` that lead from a prefill engine to a decode engine. An API's user can forge them."""

import ipaddress
import threading
from dataclasses import dataclass
from typing import Any

from vllm.v1.request import Request

from ..client import Client
from ..errors import Error
from .session import log
from .settings import Settings

LINKS_AT_ONCE = 8


def _params(request: Request) -> dict[str, Any]:
    return request.kv_transfer_params if isinstance(request.kv_transfer_params, dict) else {}


def is_decoded_elsewhere(request: Request) -> bool:
    return bool(_params(request).get("do_remote_decode"))


def is_prefilled_elsewhere(request: Request) -> bool:
    return bool(_params(request).get("do_remote_prefill"))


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
        params = _params(request)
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


class Links:
    """Makes peers of the prefill nodes that the operator allows. A peer is trusted with every later lock."""

    def __init__(self, settings: Settings) -> None:
        self._allowed = settings.prefill_networks()
        self._opening: set[str] = set()

    def open(self, client: Client, peer: str) -> None:
        if not self._allowed:
            return
        if (address := self._checked(peer)) is None:
            log.warning_once("kvside: a request names a prefill node outside prefill_peers, which is not linked")
        elif address not in self._opening and len(self._opening) < LINKS_AT_ONCE:
            self._opening.add(address)
            threading.Thread(target=self._link, args=(client, address), name="kvside-link", daemon=True).start()

    def _checked(self, peer: str) -> str | None:
        """Spelled anew, so that the sidecar reads it as it was read here. A name would resolve to anything."""
        host, _, port = peer.rpartition(":")
        try:
            address = ipaddress.ip_address(host.removeprefix("[").removesuffix("]"))
        except ValueError:
            return None
        if "%" in host or not any(address in network and port == str(wanted) for network, wanted in self._allowed):
            return None
        return f"[{address}]:{port}" if address.version == 6 else f"{address}:{port}"

    def _link(self, client: Client, address: str) -> None:
        try:
            client.link([address])
        except Error as error:
            log.warning("kvside: no link to the prefill node %s: %s", address, error)
        finally:
            self._opening.remove(address)
