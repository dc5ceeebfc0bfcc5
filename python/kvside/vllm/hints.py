"""Carries a request's hints to the sidecar: what they end when it comes, and what they keep when it has ended."""

from collections.abc import Callable
from concurrent.futures import Future
from dataclasses import dataclass, field

import msgspec
from vllm.v1.request import Request

from .._hints import Hints
from .._shelves import batches
from ..client import Client
from ..errors import LimitError
from .blocks import Geometry
from .handover import params_of
from .keys import Keys
from .messages import OWN, Objects
from .session import Session, log
from .shards import Spaces

NO_RETENTION = "kvside/none"  # For a call that is only about its keys.


@dataclass
class Hinted:
    """A request that has hints."""

    hints: Hints
    invalidation: Future[None] | None = None  # Its lookup waits for this.
    objects: Objects = field(default_factory=dict)  # Those that it has loaded or saved.


class Hinter:
    def __init__(self, geometry: Geometry, session: Session, trusts_requests: bool) -> None:
        self._geometry, self._session, self._trusts_requests = geometry, session, trusts_requests
        self._running: dict[str, Hints] = {}
        self._due: list[tuple[int, Callable[[Client], None]]] = []  # Each waits for the saves of the steps up to this.

    def begin(self, request: Request, spaces: Spaces) -> Hinted | None:
        if not (hints := _hints_of(request, self._trusts_requests)):
            return None
        for other in self._running.values() if hints.releases or hints.invalidations else ():
            for name in hints.releases + hints.invalidations if other.message != hints.message else ():
                other.retains.pop(name, None)
        self._running[request.request_id] = hints

        def end_retentions(client: Client) -> None:
            for space in spaces.open(client, OWN):
                hints.end_retentions(client, space)

        is_asked = (hints.invalidations or hints.releases) and self._session.up and spaces.names
        ending = self._session.ask(end_retentions) if is_asked else None
        return Hinted(hints, ending if hints.invalidations else None)

    def end(self, request: Request, hinted: Hinted, keys: Keys | None, spaces: Spaces, step: int) -> None:
        """`keys` is None if the request's KV is not that of these namespaces. `step` starts its last saves."""
        hints, tokens = self._running.pop(request.request_id), request.num_computed_tokens
        if not (keys and spaces.names and (hints.retains or hints.ends_session)):
            return

        def apply(client: Client) -> None:
            own = batches(self._keys_of(hinted, keys, tokens), 1)
            for space in spaces.open(client, OWN):
                for some in [] if hints.retains else own[::-1]:
                    client.release(space, NO_RETENTION, some)
                for name, seconds in hints.retains.items():
                    try:
                        for some in own or [[]]:
                            client.retain(space, name, some, seconds)
                    except LimitError:
                        log.warning_once("kvside: the sidecar retains no more, so a hint holds only in part")

        # A retention also covers what is stored later.
        self._due.append((-1 if hints.retains else step, apply))

    def tick(self, unsaved_step: int | None) -> None:
        """`unsaved_step` is the first whose saves have not ended, if there is one."""
        due, self._due = self._due, []
        for step, apply in due:
            if unsaved_step is not None and step >= unsaved_step:
                self._due.append((step, apply))
            elif self._session.up:
                self._session.ask(apply, is_brief=False)

    def _keys_of(self, hinted: Hinted, keys: Keys, tokens: int) -> list[bytes]:
        """Parents first. The engine may have had the start itself, and neither loaded nor saved it."""
        geometry, objects = self._geometry, dict(hinted.objects)
        end = geometry.align(min(tokens, geometry.known(keys.request.num_tokens)))
        objects |= {piece: keys.of(piece) for group in geometry.dense for piece in group.grid(0, end)}
        dense = sorted((each for each in objects if not geometry.groups[each.group].window), key=lambda each: each.end)
        return [objects[each] for each in (*dense, *(each for each in objects if geometry.groups[each.group].window))]


def _hints_of(request: Request, trusts_requests: bool) -> Hints | None:
    """Only a program around the engine can set the envelope. vLLM's HTTP server takes it in kv_transfer_params."""
    if request.kv_hints is not None:
        return Hints.parse(msgspec.to_builtins(request.kv_hints, enc_hook=repr), request.session_id, True)
    return Hints.parse(params_of(request).get("kv_hints"), request.session_id, trusts_requests)
