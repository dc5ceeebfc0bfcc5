"""The hints that a router or an agent sends with a request, in the envelope that vLLM and SGLang share."""

import hashlib
import ipaddress
import logging
import math
import time
from collections.abc import Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass, field
from typing import Any

from ._shelves import Options
from .client import Client, Namespace
from .errors import Error

log = logging.getLogger("kvside")

# As in vLLM's own offloading.
PROTOCOL, RETAIN_SECONDS, RETAIN_SECONDS_MAX, NAME_MAX = "0.1", 300, 3600, 256
ACTIONS_MAX = 16
LINK_SECONDS, RELINK_SECONDS, FAILURES_MAX = 1.0, 5.0, 1024


@dataclass
class Hints:
    message: object = None  # Requests that were made from one, as for several answers, have the same.
    retains: dict[str, int] = field(default_factory=dict)  # The seconds, by the retention's name.
    releases: list[str] = field(default_factory=list)
    invalidations: list[str] = field(default_factory=list)
    stores_nothing: bool = False  # An invalidation of all that the request would store.
    peer: str = ""
    ends_session: bool = False  # It releases the request's own session.

    @classmethod
    def parse(cls, envelope: object, session: str | None, is_trusted: bool) -> "Hints | None":
        """Takes the envelope as JSON has it. An action that is unknown or malformed is skipped, as the format asks.

        An API's user must not be able to remove a prefix that others share, so its invalidations only release.
        """
        if not isinstance(envelope, Mapping) or envelope.get("protocol_version") != PROTOCOL:
            return None
        hints, seen, actions = cls(envelope.get("message_id")), list[object](), envelope.get("actions")
        for action in actions[:ACTIONS_MAX] if isinstance(actions, list) else ():
            if not isinstance(action, Mapping) or str(action.get("action_version")).split(".")[0] != "1":
                continue
            identity, payload = action.get("action_id"), action.get("payload", {})
            if (identity is None or identity not in seen) and isinstance(payload, Mapping):
                seen.append(identity)
                hints._take(action.get("action_type"), payload, session)
        if not is_trusted:
            hints.releases, hints.invalidations = hints.releases + hints.invalidations, []
        return hints

    def end_retentions(self, client: Client, space: Namespace) -> None:
        for name in self.invalidations:
            client.invalidate(space, name)
        for name in self.releases:
            client.release(space, name)

    def _take(self, kind: object, payload: Mapping[str, Any], session: str | None) -> None:
        given = payload.get("lease_id")
        name = _name_of(session if given is None and kind != "cpu.invalidate" else given)
        if kind == "kv.fetch" and isinstance(peer := payload.get("source_control_endpoint"), str):
            self.peer = peer.removeprefix("tcp://")
        elif kind == "cpu.invalidate" and "scope" in payload:
            self.stores_nothing |= payload["scope"] == "request" and "lease_id" not in payload
        elif name and kind in ("cpu.release", "cpu.invalidate"):
            self.retains.pop(name, None)
            self.ends_session |= name == _name_of(session)
            (self.releases if kind == "cpu.release" else self.invalidations).append(name)
        elif name and kind == "cpu.retain":
            seconds = RETAIN_SECONDS if payload.get("ttl_s") is None else payload["ttl_s"]
            if type(seconds) in (int, float) and 0 < seconds < math.inf:
                self.retains[name] = max(math.ceil(min(seconds, RETAIN_SECONDS_MAX)), self.retains.get(name, 0))


def _name_of(lease: object) -> str | None:
    """The id itself where the sidecar takes it, so that an operator can release it with kvctl."""
    if not isinstance(lease, str) or not 0 < len(lease) <= NAME_MAX:
        return None
    if lease.isprintable() and len(lease.encode()) <= NAME_MAX:
        return lease
    return hashlib.sha256(lease.encode(errors="surrogatepass")).hexdigest()


@dataclass(frozen=True)
class PeerOptions(Options):
    prefill_peers: Sequence[str] = ()
    trust_requests: bool = False

    def __post_init__(self) -> None:
        self.networks()

    def networks(self) -> list[tuple[ipaddress.IPv4Network | ipaddress.IPv6Network, int]]:
        return [_network_and_port(each) for each in self.prefill_peers]


def _network_and_port(text: str) -> tuple[ipaddress.IPv4Network | ipaddress.IPv6Network, int]:
    network, _, port = text.rpartition(":")
    with suppress(ValueError):
        if 0 < int(port) < 65536:
            return ipaddress.ip_network(network.replace("[", "").replace("]", "")), int(port)
    raise ValueError(f"kvside's option prefill_peers takes NETWORK:PORT, such as 10.0.1.0/24:7070, not {text!r}")


class Links:
    """Makes a peer of a node that a request names, if the operator allows it. A peer is trusted with every later lock."""

    def __init__(self, options: PeerOptions, logger: logging.Logger = log) -> None:
        self._allowed, self._log = options.networks(), logger
        self._failed_at: dict[str, float] = {}
        self._has_warned = False

    def open(self, client: Client, peer: str) -> None:
        """It waits for the link, so that the lookup which follows asks that node."""
        if not (self._allowed and peer):
            return
        if (address := self._checked(peer)) is None:
            if not self._has_warned:
                self._log.warning("kvside: a request names a node outside prefill_peers, which is not linked")
            self._has_warned = True
        elif time.monotonic() >= self._failed_at.get(address, -math.inf) + RELINK_SECONDS:
            try:
                client.link([address], timeout=LINK_SECONDS)
            except Error as error:
                if len(self._failed_at) >= FAILURES_MAX:
                    self._failed_at.clear()
                self._failed_at[address] = time.monotonic()
                self._log.warning("kvside: no link to the node %s, which a request names: %s", address, error)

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
