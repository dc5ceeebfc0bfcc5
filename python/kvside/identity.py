"""What decides an engine's KV other than the tokens, and the namespace that follows from it.

facts = facts_of(engine_config, "engine", harmless={"ServerArgs.port"}) | {"weights": digest_tensors(parameters)}
identity = Identity("my-engine", model_name(hf_config), facts, part="0of1", notes={"path": path})
identity.publish(client)
space = client.namespace(identity.namespace)

Every field of a configuration is a fact unless it is named as harmless, so a field that a later engine adds costs a
miss and never a wrong token. `python -m kvside.identity` shows which facts keep two namespaces apart.
"""

import argparse
import dataclasses
import enum
import functools
import hashlib
import json
import os
import re
import sys
import types
import zlib
from collections.abc import Collection, Iterable, Iterator, Mapping, Set
from contextlib import suppress
from dataclasses import dataclass, field
from typing import Any

from ._digests import digest_files, digest_tensors, weight_files
from .client import Client, connect
from .errors import Error, InvalidError, NotFoundError

__all__ = [
    "FACTS_NAMESPACE", "HARMLESS_IN_MODEL", "Facts", "Identity", "differences", "digest_files", "digest_tensors",
    "facts_of", "fields_of", "model_name", "published", "unclassified", "weight_files",
]  # fmt: skip

Facts = dict[str, str]
"""Dotted names, each with a value that is spelled the same in every process."""

HARMLESS_IN_MODEL = frozenset(
    """
    _name_or_path name_or_path _commit_hash transformers_version unsloth_version unsloth_fixed
    bos_token_id eos_token_id forced_bos_token_id forced_eos_token_id
    use_cache return_dict output_attentions _output_attentions output_hidden_states output_router_logits output_scores
    return_dict_in_generate id2label label2id problem_type task_specific_params finetuning_task tokenizer_class
    initializer_range gradient_checkpointing router_aux_loss_coef
    do_sample top_p typical_p repetition_penalty length_penalty num_beams early_stopping
    no_repeat_ngram_size bad_words_ids suppress_tokens begin_suppress_tokens
    """.split()
)
"""The fields of a Hugging Face configuration that leave the KV as it is: where it came from, where a text begins and
ends, what a call returns, training, and sampling. Some models take positions from `pad_token_id`, experts from `top_k`
and attention's scale from `temperature`, so those count."""
TOKEN_FIELDS = {"bos_token_id", "eos_token_id"}

FACTS_NAMESPACE = "kvside/identities"
FACTS_SHARE = 256  # Published facts take at most this fraction of the arena, and are the last to be evicted.
DEPTH_MAX = 32  # Of nested settings. Only a cycle gets there.
SECRET = re.compile(r"(\b|_)(token|key|keys|secret|password|credentials?|auth|authorization)\b|://.*[@?]", re.I)


def facts_of(value: object, name: str, harmless: Collection[str] = ()) -> Facts:
    """Flattens settings: a dataclass, a pydantic model, a msgspec struct, a dict, a Hugging Face configuration, any
    other object with attributes, or a plain value. The names of the facts begin with `name`.

    An entry of `harmless` is either `Class.field`, which also covers the subclasses, or a fact's whole dotted name. A
    Hugging Face configuration also goes without HARMLESS_IN_MODEL. A value with no spelling raises InvalidError.
    """
    return dict(_walk(value, name, harmless, 0))


def _walk(value: Any, name: str, harmless: Collection[str], depth: int) -> Iterator[tuple[str, str]]:
    if name in harmless:
        return
    if (spelled := _spell(value)) is not None:
        yield name, spelled
        return
    if depth == DEPTH_MAX:
        raise InvalidError(f"kvside cannot tell engines apart by {name}, which contains itself")
    for key, inner in _parts(value, name, harmless):
        yield from _walk(inner, f"{name}.{key}", harmless, depth + 1)


def _spell(value: Any) -> str | None:
    """None for a value that has parts with names of their own."""
    kind = type(value)
    if isinstance(value, enum.Enum):
        return f"{kind.__name__}.{value.name}"
    if value is None or isinstance(value, bool | int | float | complex | str | bytes | range):
        return repr(value)
    if isinstance(value, os.PathLike):
        return repr(os.fspath(value))
    if isinstance(value, re.Pattern):
        return f"{value.pattern!r} {value.flags}"
    if isinstance(value, type | types.FunctionType | types.BuiltinFunctionType):
        return f"{value.__module__}.{value.__qualname__}"
    if isinstance(value, getattr(sys.modules.get("torch"), "Tensor", ())):
        return digest_tensors([("", value)])
    if kind.__module__ == "torch" and kind.__name__ in ("dtype", "device", "layout", "memory_format"):
        return str(value)
    if kind.__module__.startswith("numpy"):
        return _spell(value.tolist()) if hasattr(value, "tolist") else str(value)
    if isinstance(value, Mapping):
        return None if value else "{}"
    if isinstance(value, list | tuple | Set):
        items = [each for each in map(_spell, value) if each is not None]
        if len(items) == len(value):
            return f"[{', '.join(sorted(items) if isinstance(value, Set) else items)}]"
    return None


def _parts(value: Any, name: str, harmless: Collection[str]) -> Iterable[tuple[object, object]]:
    if isinstance(value, Mapping):
        return [(_key(key, name), inner) for key, inner in value.items()]
    if isinstance(value, list | tuple):
        return enumerate(value)
    if isinstance(value, Set):
        return enumerate(sorted(json.dumps(facts_of(each, name, harmless), sort_keys=True) for each in value))
    if isinstance(value, functools.partial):
        return [("function", value.func), ("arguments", value.args), ("keywords", value.keywords)]
    kind = type(value)
    names = {*fields_of(kind), *getattr(value, "__dict__", ())}
    if not names and not hasattr(value, "__dict__"):
        raise InvalidError(f"kvside cannot tell engines apart by {name}, which is a {kind.__name__}")
    if any(each.__name__.lower() == "pretrainedconfig" for each in kind.__mro__):
        names = (names | {"model_type"}) - HARMLESS_IN_MODEL | (names & TOKEN_FIELDS if _reads_tokens(value) else set())
    # Whether one of these is there depends on who has asked for it.
    names = {each for each in names if not isinstance(getattr(kind, each, None), functools.cached_property)}
    parts = [(each, getattr(value, each, None)) for each in sorted(names) if not _is_named(kind, each, harmless)]
    return [("class", kind.__name__), *parts, *(getattr(value, "__pydantic_extra__", None) or {}).items()]


def _reads_tokens(config: Any) -> bool:
    """An embedding of n-grams starts again at an end token, and Moondream puts its first token before each image."""
    names = vars(config).keys() - HARMLESS_IN_MODEL
    return any("ngram" in each for each in names) or str(config.model_type).startswith("moondream")


def _key(key: object, name: str) -> str:
    if (spelled := key if isinstance(key, str) else _spell(key)) is None:
        raise InvalidError(f"kvside cannot tell engines apart by {name}, which has a {type(key).__name__} as a key")
    return spelled


def _is_named(kind: type, name: str, names: Collection[str]) -> bool:
    return any(f"{each.__name__}.{name}" in names for each in kind.__mro__)


def fields_of(kind: type) -> list[str]:
    """Those that a dataclass, a pydantic model, a msgspec struct or a class with slots declares."""
    if dataclasses.is_dataclass(kind):
        return [each.name for each in dataclasses.fields(kind)]
    for table in "__pydantic_fields__", "__struct_fields__":
        if hasattr(kind, table):
            return list(getattr(kind, table))
    slots = (vars(each).get("__slots__", ()) for each in kind.__mro__)
    return [name for each in slots for name in ([each] if isinstance(each, str) else each) if name[:2] != "__"]


def unclassified(classes: Iterable[type], *reviewed: Collection[str]) -> list[str]:
    """For an integration's tests: each `Class.field` that none of the lists has, such as one that an engine has added.

    The lists are the harmless fields, and the fields that somebody has seen to count.
    """
    fields = {(kind, name) for kind in classes for name in fields_of(kind)}
    unseen = ((kind, name) for kind, name in fields if not any(_is_named(kind, name, each) for each in reviewed))
    return sorted(f"{kind.__name__}.{name}" for kind, name in unseen)


def model_name(config: Any) -> str:
    """Such as `LlamaForCausalLM-32x4096`, from a Hugging Face configuration: the layers, and their width.

    The name is part of the namespace, so it follows from the model alone. A path or a served name belongs in the notes.
    """
    text = config.get_text_config()
    shape = [str(size) for each in ("num_hidden_layers", "hidden_size") if (size := getattr(text, each, None))]
    return "-".join(filter(None, [(config.architectures or [config.model_type])[0], "x".join(shape)]))


@dataclass(frozen=True)
class Identity:
    """Two engines share blocks exactly when all but their notes are equal."""

    engine: str
    model: str
    facts: Mapping[str, str]
    part: str = ""  # Which of an engine's namespaces this is, such as the shard `0of2`.
    notes: Mapping[str, str] = field(default_factory=dict)  # For an operator: the model's path, or its served name.

    @functools.cached_property
    def digest(self) -> str:
        return hashlib.sha256(json.dumps(dict(self.facts), sort_keys=True).encode()).hexdigest()[:32]

    @property
    def namespace(self) -> str:
        return "/".join(filter(None, [self.engine, self.model, self.digest, self.part]))

    def publish(self, client: Client) -> None:
        """Leaves the facts and the notes in the sidecar for `published`, if it has room. It raises no Error."""
        record = {"facts": _without_secrets(self.facts), "notes": _without_secrets(self.notes)}
        with suppress(Error):
            space = client.namespace(FACTS_NAMESPACE)
            client.set_quota(space, client.report()["bytes_capacity"] // FACTS_SHARE)
            client.set_priority(space, "high")
            client.put(space, [record_key(self.namespace)], [zlib.compress(json.dumps(record).encode())], chained=False)


def record_key(namespace: str) -> str:
    return hashlib.sha256(namespace.encode()).hexdigest()


def _without_secrets(facts: Mapping[str, str]) -> Facts:
    """Every client can read what is published. A short hash still shows that two values differ."""

    def shown(name: str, value: str) -> str:
        is_plain = re.fullmatch(r"None|True|False|\d{1,6}", value)
        if is_plain or not (SECRET.search(name) or SECRET.search(value)):
            return value
        return f"(hidden {hashlib.sha256(value.encode()).hexdigest()[:4]})"

    return {name: shown(name, value) for name, value in facts.items()}


def published(client: Client, namespace: str) -> tuple[Facts, Facts]:
    """The facts and the notes of a namespace, from this node or a peer. Raises NotFoundError if none has them."""
    with client.lock(client.namespace(FACTS_NAMESPACE), [record_key(namespace)]) as lease:
        if not lease.wait().hits:
            raise NotFoundError(f"no engine has published the facts of the namespace {namespace}")
        packed = bytearray(len(lease.view(0)))
        lease.read([packed])
    record = json.loads(zlib.decompress(packed))
    return record["facts"], record["notes"]


def differences(first: Mapping[str, str], second: Mapping[str, str]) -> dict[str, tuple[str | None, str | None]]:
    """The facts that differ, each with both values. None stands for a fact that one side lacks."""
    pairs = {name: (first.get(name), second.get(name)) for name in sorted({*first, *second})}
    return {name: pair for name, pair in pairs.items() if pair[0] != pair[1]}


def _lines(client: Client, namespaces: list[str]) -> Iterator[str]:
    if len(namespaces) == 2:
        for name, pair in differences(*(published(client, each)[0] for each in namespaces)).items():
            yield "\t".join([name, *(each or "(absent)" for each in pair)])
    elif namespaces:
        yield from (f"{name}\t{value}" for name, value in sorted(published(client, namespaces[0])[0].items()))
    else:
        for namespace in sorted(each["name"] for each in client.report("namespaces")["namespaces"]):
            with suppress(NotFoundError):
                yield "\t".join([namespace, *map("=".join, published(client, namespace)[1].items())])


def main() -> None:
    parser = argparse.ArgumentParser(
        "python -m kvside.identity",
        description="Lists the engines' namespaces, or the facts of one, or the facts in which two differ.",
    )
    parser.add_argument("--dir", help="the sidecar's directory (default: $KVSIDE_DIR, else /dev/shm/kvside)")
    parser.add_argument("namespaces", nargs="*", metavar="NAMESPACE")
    arguments = parser.parse_args()
    if len(arguments.namespaces) > 2:
        parser.error("give at most two namespaces")
    try:
        with connect(arguments.dir, name="kvside.identity") as client:
            for line in _lines(client, arguments.namespaces):
                print(line)
    except Error as error:
        sys.exit(f"kvside.identity: {error}")


if __name__ == "__main__":
    main()
