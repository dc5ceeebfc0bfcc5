"""Facts, digests of weights, and the command that compares two namespaces."""

import enum
import json
import random
import subprocess
import sys
import threading
from dataclasses import dataclass, field

import pytest
import torch
import transformers

import kvside
from kvside import identity
from kvside.identity import Identity, digest_files, digest_tensors, facts_of, weight_files

SETTINGS = """
import enum, functools, pathlib, torch
from kvside.identity import Identity, facts_of
class Plain:
    def __init__(self, name): self.name = name
settings = {"set": set("abcdefgh"), "objects": {Plain("a"), Plain("b"), Plain("c")}, "call": functools.partial(max, 1),
            "kind": enum.Enum("Kind", "A").A, "path": pathlib.Path("a"), "type": torch.half, "function": lambda: 0}
print(Identity("engine", "model", facts_of(settings, "settings")).namespace)
"""


@dataclass
class Rope:
    theta: float = 1e4
    port: int = 0


@dataclass
class Settings:
    port: int = 80
    rope: Rope = field(default_factory=Rope)
    extra: object = None


class LaterSettings(Settings):
    pass


def test_every_field_counts_unless_it_is_named_harmless():
    def facts(**changes):
        return facts_of(LaterSettings(**changes), "engine", {"Settings.port", "engine.extra.log"})

    assert facts(port=81) == facts()
    assert facts(extra={"log": 1, "a": 1}) == facts(extra={"log": 2, "a": 1})
    assert identity.differences(facts(), facts(rope=Rope(port=1))) == {"engine.rope.port": ("0", "1")}
    values = [None, 0, 0.0, False, "", "0", [], {}, [0], [[0]], [Rope()], Rope(), enum.Enum("A", "B").B, torch.ones(1)]
    assert len({json.dumps(facts(extra=each)) for each in values}) == len(values)
    later = LaterSettings()
    later.undeclared = 1
    assert facts_of(later, "engine")["engine.undeclared"] == "1"


def test_facts_are_the_same_in_every_process():
    assert len({subprocess.check_output([sys.executable, "-c", SETTINGS]) for _ in range(2)}) == 1


def test_a_value_with_no_spelling_is_refused_by_name():
    cycle = Settings()
    cycle.extra = cycle
    for value in Settings(extra=threading.Lock()), cycle:
        with pytest.raises(kvside.InvalidError, match="engine.extra"):
            facts_of(value, "engine")


def test_a_model_goes_without_its_end_tokens_and_its_path():
    def facts(**changes):
        return facts_of(transformers.LlavaConfig(text_config={"model_type": "llama", **changes}), "model")

    assert facts(eos_token_id=[2, 5], _name_or_path="copy", use_cache=False) == facts()
    assert facts(rms_norm_eps=1.0) != facts() != facts(unheard_of=1)
    assert identity.model_name(transformers.LlamaConfig(architectures=["Llama"])) == "Llama-32x4096"


def test_unclassified_fields_are_named():
    assert identity.unclassified([Settings, Rope], {"Settings.port"}, {"Settings.rope", "Rope.theta"}) == [
        "Rope.port",
        "Settings.extra",
    ]


@pytest.mark.parametrize("size", [1, 2, 7, 32768, 32769, 600_001])
def test_any_flipped_bit_or_swap_changes_a_tensors_digest(size):
    rng = random.Random(size)
    values = torch.frombuffer(bytearray(rng.randbytes(size + 1)), dtype=torch.uint8)[1:]
    first = digest_tensors([("w", values)])
    assert digest_tensors([("w", values.clone())]) == first
    for index in {0, size - 1, *(rng.randrange(size) for _ in range(20))}:
        changed = values.clone()
        changed[index] ^= 1 << rng.randrange(8)
        assert digest_tensors([("w", changed)]) != first
    for shift in {2 % size, 32768 % size} - {0}:
        assert digest_tensors([("w", values.roll(shift))]) != first


def test_a_digest_covers_names_shapes_and_types_and_not_their_order():
    a, b = torch.arange(6.0).view(2, 3), torch.tensor(1.0, dtype=torch.bfloat16)
    first = digest_tensors([("a", a), ("b", b)])
    assert digest_tensors([("b", b), ("a", torch.nn.Parameter(a.repeat(1, 2)[:, :3]))]) == first
    assert digest_tensors([("a", a.view(3, 2).T), ("b", b)]) != first
    others = [("b", a), ("a", b)], [("a", a.view(3, 2)), ("b", b)], [("a", a.view(torch.int32)), ("b", b)], [("a", a)]
    assert first not in map(digest_tensors, others)
    with pytest.raises(kvside.InvalidError, match="meta"):
        digest_tensors([("a", a.to("meta"))])


def test_files_are_named_by_the_weights_alone(tmp_path, monkeypatch):
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path / "cache"))

    def digest(folder, files):
        (tmp_path / folder).mkdir(exist_ok=True)
        for name, text in files.items():
            (tmp_path / folder / name).write_text(text)
        return digest_files(weight_files(str(tmp_path / folder)))

    first = digest("first", {"model.safetensors": "1"})
    index = json.dumps({"weight_map": {"w": "a.safetensors"}})
    assert digest("stray", {"model.safetensors": "1", "notes.bin": "2"}) == first
    assert digest("old", {"model.bin": "1", "training_args.bin": "2"}) == first
    assert digest("index", {"a.safetensors": "1", "b.safetensors": "2", "model.safetensors.index.json": index}) == first
    assert digest("first", {"model.safetensors": "2"}) != first
    assert weight_files(str(tmp_path / "none")) == []


def test_the_command_shows_what_keeps_two_namespaces_apart_and_no_secret(sidecar, client):
    def run(*namespaces):
        command = [sys.executable, "-m", "kvside.identity", "--dir", sidecar.dir, *namespaces]
        return subprocess.run(command, capture_output=True, text=True)

    def publish(theta, secret):
        settings = {"theta": theta, "same": 1, "api_key": secret, "url": f"s3://me:{secret}@host"}
        made = Identity("engine", "Llama", facts_of(settings, "a"), "0of1", {"path": "/models/llama"})
        made.publish(client)
        client.put(client.namespace(made.namespace), ["key"], [b"value"])
        return made.namespace

    first, second = publish(1, "hunter2"), publish(2, "hunter3")
    assert first.startswith("engine/Llama/") and f"{first}\tpath=/models/llama\n" in run().stdout
    lines = run(first, second).stdout.splitlines()
    assert [line.split("\t")[0] for line in lines] == ["a.api_key", "a.theta", "a.url"] and lines[1] == "a.theta\t1\t2"
    assert "a.same\t1" in (facts := run(first).stdout) and "hunter" not in facts
    assert "no engine has published" in run(first, "other").stderr
