"""Which engines share blocks: every setting counts, unless somebody has seen that it leaves the KV as it is."""

import dataclasses
import json
import re
import shutil
import sys
import types
import typing
from pathlib import Path

import pytest
import transformers
from conftest import wait_until
from vllm import EngineArgs, envs
from vllm.config import LoRAConfig, ModelConfig, VllmConfig
from vllm.model_executor.layers.quantization import get_quantization_config
from vllm_engine import namespaces
from vllm_fixtures import PROMPT, WHOLE

from kvside import identity
from kvside.vllm import harmless
from kvside.vllm.identity import settings_facts

pytest_plugins = ["vllm_fixtures"]

COUNTED = set(re.sub("#.*", "", Path(__file__).with_name("vllm_counted.txt").read_text()).split())


def classes_under(kind, found):
    """The configuration classes that the facts can reach. A field that is harmless takes its whole class along."""
    if isinstance(kind, type) and dataclasses.is_dataclass(kind) and kind.__module__.startswith("vllm."):
        if kind not in found:
            found.add(kind)
            for name, each in getattr(kind, "__pydantic_fields__", {}).items():
                if f"{kind.__name__}.{name}" not in harmless.FIELDS:
                    classes_under(each.annotation, found)
    for each in typing.get_args(kind):
        classes_under(each, found)
    return found


def test_somebody_has_classified_every_setting():
    """Add each name that this prints to vllm_counted.txt, or to harmless.py if it cannot change the KV."""
    classes = classes_under(VllmConfig, classes_under(LoRAConfig, set()))
    assert {"ModelConfig", "MultiModalConfig", "SpeculativeConfig"} < {each.__name__ for each in classes}
    assert identity.unclassified(classes, harmless.FIELDS, COUNTED) == []
    assert sorted(envs.environment_variables.keys() - harmless.VARIABLES - COUNTED) == []
    assert not COUNTED & (harmless.FIELDS | harmless.VARIABLES)


def test_what_decides_the_kv_keeps_engines_apart(start, monkeypatch):
    start().ask(PROMPT)
    for options in (
        {"layout": "LBNHC"},
        {"layers": ["full", "narrow"], "layout": "BLHNC"},
        {"pipeline_parallel_size": 2},
        {"hf_overrides": {"rms_norm_eps": 0.5}},
        {"kv_sharing_fast_prefill": True},
        {"extra": {"model_id": "other"}},
    ):
        assert start(**options).ask(PROMPT).cached == 0, options
    monkeypatch.setenv("VLLM_FLOAT32_MATMUL_PRECISION", "medium")
    assert start().ask(PROMPT).cached == 0


def test_a_setting_that_a_later_vllm_adds_counts(start, monkeypatch):
    start().ask(PROMPT)
    first = VllmConfig.__post_init__

    def later(config):
        first(config)
        config.scheduler_config.unheard_of = True

    monkeypatch.setattr(VllmConfig, "__post_init__", later)
    assert [start().ask(PROMPT).cached for _ in range(2)] == [0, WHOLE]


def test_the_order_of_quantized_layers_does_not_count(start, monkeypatch):
    first = VllmConfig.__post_init__

    def cached(*layers):
        def quantized(config):
            first(config)
            config.quant_config = get_quantization_config("fp8")(ignored_layers=list(layers))

        monkeypatch.setattr(VllmConfig, "__post_init__", quantized)
        return start().ask(PROMPT).cached

    assert [cached("a", "b"), cached("b", "a"), cached("a")] == [0, WHOLE, 0]


def test_harmless_changes_keep_the_cache(start, model, tmp_path_factory, monkeypatch):
    start().ask(PROMPT)
    copy = Path(shutil.copytree(model, tmp_path_factory.mktemp("elsewhere") / "copy"))
    (copy / "training_args.bin").write_text("not weights")
    tokens = {"eos_token_id": [2, 5], "pad_token_id": 7, "transformers_version": "4.0.0"}
    (copy / "config.json").write_text(json.dumps(json.loads((copy / "config.json").read_text()) | tokens))
    monkeypatch.setenv("VLLM_API_KEY", "secret")
    monkeypatch.setenv("PYTHONHASHSEED", "7")
    for options in (
        {"model": copy, "served_model_name": "other", "seed": 5, "hf_token": "secret"},
        {"max_model_len": 200, "num_gpu_blocks_override": 100, "max_num_seqs": 3, "max_num_batched_tokens": 64},
        {"enable_prefix_caching": True, "enable_lora": True, "ahead": True, "extra": {"role": "kv_consumer"}},
    ):
        assert start(**options).ask(PROMPT).cached == WHOLE, options


def test_the_length_counts_under_longrope(start):
    factors = {"short_factor": [1.0] * 16, "long_factor": [2.0] * 16, "original_max_position_embeddings": 220}
    overrides = {"rope_parameters": {"rope_type": "longrope", "rope_theta": 1e4, "factor": 2.0, **factors}}
    hits = [start(hf_overrides=overrides, max_model_len=each).ask(PROMPT).cached for each in (200, 256, 200)]
    assert hits == [0, 0, WHOLE]


def test_an_operator_can_see_what_keeps_two_engines_apart(start, sidecar, monkeypatch):
    start(hf_token="hunter2").ask(PROMPT)
    monkeypatch.setenv("VLLM_FLOAT32_MATMUL_PRECISION", "medium")
    assert start(hf_overrides={"rms_norm_eps": 0.5}).ask(PROMPT).cached == 0
    with sidecar.connect(timeout=60) as client:
        wait_until(lambda: len(client.entries(client.namespace(identity.FACTS_NAMESPACE))) == 2)
        assert [name.split("/")[1] for name in namespaces(client)] == ["LlamaForCausalLM-2x128"] * 2
        first, second = (identity.published(client, name) for name in namespaces(client))
    assert list(identity.differences(first[0], second[0])) == [
        "environment.VLLM_FLOAT32_MATMUL_PRECISION",
        "vllm.model_config.hf_config.rms_norm_eps",
    ]
    assert "hunter2" not in str([first, second]) and " at 0x" not in str(first)


def facts_for(folder, **options):
    return settings_facts(EngineArgs(str(folder), skip_tokenizer_init=True, **options).create_engine_config())


def test_the_scale_of_llama_4_counts_wherever_it_comes_from(tmp_path, monkeypatch):
    monkeypatch.setattr("vllm.triton_utils.HAS_TRITON", True)
    transformers.Llama4Config(architectures=["Llama4ForConditionalGeneration"]).save_pretrained(tmp_path)
    short, long = (facts_for(tmp_path, max_model_len=each) for each in (32768, 65536))
    assert list(identity.differences(short, long)) == ["attn_temperature_tuning"]
    tuned = facts_for(tmp_path, max_model_len=32768, override_generation_config={"attn_temperature_tuning": True})
    assert identity.differences(tuned, long) == {}


def test_the_code_that_comes_with_a_checkpoint_counts(model, monkeypatch):
    monkeypatch.setattr("vllm.triton_utils.HAS_TRITON", True)
    monkeypatch.setattr(ModelConfig, "using_transformers_backend", lambda _: True)

    def facts(folder, code):
        module = types.ModuleType(f"transformers_modules.{folder}.modeling")
        module.__file__ = str(model / f"{folder}.py")
        Path(module.__file__).write_text(code)
        with monkeypatch.context() as patches:
            patches.setitem(sys.modules, module.__name__, module)
            return facts_for(model)

    first = facts("first", "scale = 1")
    assert identity.differences(first, facts("copy", "scale = 1")) == {}
    assert list(identity.differences(first, facts("other", "scale = 2"))) == ["code.remote"]


def llama(**more):
    sizes = {"hidden_size": 128, "num_attention_heads": 4, "num_hidden_layers": 2, "dtype": "bfloat16"}
    return transformers.LlamaConfig(**sizes, architectures=["LlamaForCausalLM"], **more)


def quantized(method, **settings):
    return llama(quantization_config={"quant_method": method, **settings})


INT8 = {"targets": ["Linear"], "weights": {"strategy": "channel"}, "input_activations": {"num_bits": 8}}
KINDS = {
    "fp8": lambda: quantized("fp8", activation_scheme="dynamic", weight_block_size=[128, 128]),
    "gptq": lambda: quantized("gptq", bits=4, group_size=128, desc_act=False, sym=True),
    "awq": lambda: quantized("awq", bits=4, group_size=128, zero_point=True),
    "int8": lambda: quantized("compressed-tensors", format="int-quantized", config_groups={"all": INT8}),
    "images": lambda: transformers.LlavaConfig(architectures=["LlavaForConditionalGeneration"]),
    "eagle": llama,
}


@pytest.mark.parametrize("kind", KINDS)
def test_the_facts_of_other_kinds_of_model_hold_no_path(tmp_path, monkeypatch, kind):
    monkeypatch.setattr("vllm.triton_utils.HAS_TRITON", True)

    def facts(folder, tokens):
        KINDS[kind]().save_pretrained(folder)
        drafts = {"method": kind, "model": str(folder), "num_speculative_tokens": tokens} if kind == "eagle" else None
        return facts_for(folder, speculative_config=drafts, max_model_len=128 * tokens)

    first, second = facts(tmp_path / "first", 1), facts(tmp_path / "second", 2)
    assert identity.differences(first, second) == {}
    part = {"images": "model_config.multimodal_config", "eagle": "speculative_config"}.get(kind, "quant_config")
    assert f"vllm.{part}.class" in first
