"""Notes on each cache which weights computed it, since the model may have others by the time that the cache is saved.

The note is an attribute of the cache, so a copy of the cache has it too.
"""

import inspect
from dataclasses import dataclass
from typing import Any
from weakref import WeakSet

import torch
from transformers.cache_utils import DynamicCache

from ..identity import Identity, facts_of, model_name
from . import models


@dataclass(frozen=True)
class Origin:
    digest: str | None  # Of the identity under which all of the cache belongs, if there is one.
    tokens: int
    is_plain: bool = True  # Only tokens went in: no padding, embeddings or positions of the caller's own.
    counts: object = None  # What shows most changes of the model between two steps of decoding.


class Witness:
    """Sees each call of the model for as long as it lives."""

    def __init__(self, model: Any, decoder: Any, weights_id: str | None, chunk_tokens: int) -> None:
        self._model, self.decoder, self._weights_id = model, decoder, weights_id
        self._weights = models.Weights(model)
        self._fixed = models.code_facts(decoder, "code") | facts_of(chunk_tokens, "chunk_tokens")
        self._key = weights_id, chunk_tokens
        self._parameters = list(inspect.signature(decoder.forward).parameters)
        self.identity()  # Refuses weights that cannot be read.
        if _after_forward not in decoder._forward_hooks.values():
            decoder.register_forward_hook(_after_forward, with_kwargs=True)
        _witnesses.add(self)

    def identity(self) -> Identity:
        """Of the model as it is now."""
        weights = repr(self._weights_id) if self._weights_id else self._weights.digest()
        facts, config = self._fixed | models.setting_facts(self._model) | {"weights": weights}, self._model.config
        return Identity("transformers", model_name(config), facts, notes={"path": config.name_or_path})

    def origin(self, cache: Any) -> Origin | None:
        origins: dict[object, Origin] = getattr(cache, "kvside_origins", {})
        return origins.get(self._key)

    def note(self, cache: Any, origin: Origin) -> None:
        cache.kvside_origins = getattr(cache, "kvside_origins", {}) | {self._key: origin}

    def see(self, cache: Any, arguments: tuple[Any, ...], keywords: dict[str, Any]) -> None:
        given = dict(zip(self._parameters, arguments, strict=False)) | keywords
        tokens = given.get("input_ids")
        end = int(cache.get_seq_length())
        start = end - (given["inputs_embeds"].shape[1] if tokens is None else tokens.shape[-1])
        before = self.origin(cache) if start else Origin("", 0)
        if not before or before.digest is None or before.tokens < start or models.is_random(self._model):
            self.note(cache, Origin(None, end))
            return
        counts = models.write_counts(self._model), repr(models.switches(self._model))
        # To read all weights would double the cost of a step of decoding. `save` reads them after the last one.
        digest = before.digest if end - start == 1 and counts == before.counts else self.identity().digest
        is_plain = before.is_plain and tokens is not None and _is_plain(given, start, end)
        self.note(cache, Origin(digest if before.digest in ("", digest) else None, end, is_plain, counts))


def _is_plain(given: dict[str, Any], start: int, end: int) -> bool:
    mask, positions, types = (given.get(each) for each in ("attention_mask", "position_ids", "token_type_ids"))
    return (
        types is None
        and (mask is None or (isinstance(mask, torch.Tensor) and mask.dim() == 2 and bool(mask.all())))
        and (positions is None or positions.flatten().tolist() == list(range(start, end)))
    )


_witnesses: WeakSet[Witness] = WeakSet()


# It holds no witness, so the model can still be copied and pickled.
@torch.compiler.disable
def _after_forward(module: Any, arguments: tuple[Any, ...], keywords: dict[str, Any], output: Any) -> None:
    results = output if isinstance(output, tuple) else [getattr(output, "past_key_values", None)]
    for cache in (each for each in results if isinstance(each, DynamicCache)):
        for witness in list(_witnesses):
            if witness.decoder is module:
                witness.see(cache, arguments, keywords)
