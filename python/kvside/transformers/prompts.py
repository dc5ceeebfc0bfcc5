"""Cuts a cache into chunks for the arena, and joins them again."""

from contextlib import suppress
from typing import Any

import torch
from transformers.cache_utils import DynamicCache

from ..client import Client, Key, Namespace, derive_keys
from ..errors import CorruptError, InvalidError, NoRoomError, Status
from ..identity import Identity
from . import models
from .origins import Origin, Witness

Tokens = Any
"""One sequence with no padding: a list, or a tensor of the shape [tokens] or [1, tokens]."""


class PromptCache:
    """An object holds the keys and values of `chunk_tokens` tokens, in all layers.

    The namespace follows from the model's configuration, weights and PEFT adapters as they are at each call, so any of
    them may change at any time. A `weights_id` stands in for the weights and saves reading them: it is a promise that
    they stay as they are.
    """

    def __init__(self, client: Client, model: Any, *, weights_id: str | None = None, chunk_tokens: int = 64) -> None:
        if chunk_tokens < 1:
            raise InvalidError(f"a chunk must have at least one token, not {chunk_tokens}")
        self.client, self.chunk_tokens = client, chunk_tokens
        self._model = model
        decoder = self._probe()
        self._witness = Witness(model, decoder, weights_id, chunk_tokens)
        self._published = ""

    @property
    def space(self) -> Namespace:
        """The namespace of the model as it is now."""
        return self._open(self._identity())

    def restore(self, tokens: Tokens, *, salt: Key = b"") -> DynamicCache:
        """A cache of the longest stored prefix, here or on a peer. It leaves the model at least one token to compute.

        The salt sets apart what the tokens do not, such as a tenant.
        """
        cache, keys = DynamicCache(), derive_keys(self._unpadded(_flat(tokens)[:-1]), self.chunk_tokens, salt)
        identity = self._identity()
        with self.client.lock(self._open(identity), keys) as lease:
            chunks = torch.empty(lease.wait().hits, sum(self._sizes), dtype=torch.uint8)
            try:
                lease.read(chunks.unbind())
            except CorruptError:
                return cache
        if len(chunks):
            states = [
                part.view(sample.dtype).unflatten(1, (sample.shape[1], self.chunk_tokens, -1)).to(sample.device)
                for part, sample in zip(chunks.split(self._sizes, dim=1), self._samples)
            ]
            joined = (each.transpose(0, 1).flatten(1, 2).unsqueeze(0) for each in states)
            for layer, key_states in enumerate(joined):
                cache.update(key_states, next(joined), layer)
            self._witness.note(cache, Origin(identity.digest, len(chunks) * self.chunk_tokens, not salt))
        return cache

    def save(self, tokens: Tokens, cache: DynamicCache, *, salt: Key = b"") -> int:
        """Stores the whole chunks that the model computed for these tokens, as far as there is room.

        Returns the number of tokens that are new to this node. It stores nothing unless this PromptCache has seen the
        model compute all of the cache with the weights that the model has now, and with no dropout. Padding,
        embeddings or positions of the caller's own need a salt.
        """
        length, states = cache.get_seq_length(), models.states(cache)
        keys = derive_keys(_flat(tokens)[:length], self.chunk_tokens, salt)
        if not keys:
            return 0
        origin, identity = self._witness.origin(cache), self._identity()
        if _forms(states) != _forms(self._samples) or any(each.shape[2] != length for each in states):
            raise InvalidError("the cache must hold all of one sequence of this model, as one from restore() does")
        if not origin or origin.digest != identity.digest or origin.tokens < length or not (origin.is_plain or salt):
            return 0
        sizes = [sum(self._sizes)] * len(keys)
        with suppress(NoRoomError), self.client.reserve(self._open(identity), keys, sizes) as room:
            for index, status in enumerate(room.statuses):
                if status == Status.OK:
                    self._fill(room.tensor(index), states, index * self.chunk_tokens)
            return room.commit().count(Status.OK) * self.chunk_tokens
        return 0

    def _unpadded(self, tokens: torch.Tensor) -> list[int]:
        """Up to the first token that `generate` hides if it is given no mask: a padding token that is no end token."""
        row: list[int] = tokens.tolist()
        settings = getattr(self._model, "generation_config", None)
        pad, ends = (getattr(settings, each, None) for each in ("pad_token_id", "eos_token_id"))
        return row[: row.index(pad)] if pad in row and pad not in (ends if isinstance(ends, list) else [ends]) else row

    def _probe(self) -> Any:
        decoder, self._samples = models.probe(self._model)
        self._sizes = [sample.nbytes * self.chunk_tokens for sample in self._samples]
        self._probed = self._model.dtype, self._model.device
        return decoder

    def _identity(self) -> Identity:
        if self._probed != (self._model.dtype, self._model.device):
            self._probe()
        return self._witness.identity()

    def _open(self, identity: Identity) -> Namespace:
        if self._published != identity.digest:
            self._published = identity.digest
            identity.publish(self.client)
        return self.client.namespace(identity.namespace)

    def _fill(self, slot: torch.Tensor, states: list[torch.Tensor], first_token: int) -> None:
        for part, each in zip(slot.split(self._sizes), states):
            chunk = each.detach().narrow(2, first_token, self.chunk_tokens)
            part.view(chunk.dtype).view(chunk.shape).copy_(chunk)


def _forms(states: list[torch.Tensor]) -> list[object]:
    return [(str(each.dtype), *each.shape[:2], each.shape[3]) for each in states]


def _flat(tokens: Tokens) -> torch.Tensor:
    row = torch.as_tensor(tokens)
    if row.dim() == 2 and len(row) == 1:
        return row[0]
    if row.dim() != 1:
        raise InvalidError(f"expected the tokens of one sequence, not the shape {tuple(row.shape)}")
    return row
