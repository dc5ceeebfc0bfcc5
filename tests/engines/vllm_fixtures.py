"""What the tests on the workers of vllm_oracle.py share."""

import random
from contextlib import ExitStack, closing

import pytest
import transformers
from conftest import stat, wait_until
from vllm_engine import Driver, connector
from vllm_oracle import BLOCK, VOCABULARY, Oracle


def prompt(length, seed=0):
    return random.Random(seed).choices(range(VOCABULARY), k=length)


PROMPT, WHOLE = prompt(6 * BLOCK + 5), 6 * BLOCK


@pytest.fixture
def model(tmp_path):
    sizes = {"vocab_size": VOCABULARY, "hidden_size": 128, "num_attention_heads": 4, "num_hidden_layers": 2}
    transformers.LlamaConfig(**sizes, dtype="float32", architectures=["LlamaForCausalLM"]).save_pretrained(tmp_path)
    (tmp_path / "model.safetensors").write_text("first")
    return tmp_path


@pytest.fixture
def start(model, sidecar, monkeypatch):
    monkeypatch.setattr("vllm.triton_utils.HAS_TRITON", True)  # vLLM 0.35 demands it, for kernels that do not run here.
    monkeypatch.setattr("gc.collect", lambda *_: 0)  # vLLM's collections would take most of a test's time.

    def start(at=sidecar, layers=("full", "full"), layout="LBHNC", ahead=False, lookahead=0, extra=None, **options):
        options = {"block_size": BLOCK, "num_gpu_blocks_override": 300, "max_model_len": 256} | options
        engine = Driver(
            options.pop("model", model),
            distributed_executor_backend=Oracle,
            additional_config={"layers": list(layers), "layout": layout, "ahead": ahead, "lookahead": lookahead},
            kv_transfer_config=options.pop("kv_transfer_config", None) or connector(at, **(extra or {})),
            skip_tokenizer_init=True,
            **options,
        )
        engine.core.model_executor.scheduler = engine.scheduler
        return engines.enter_context(closing(engine))

    with ExitStack() as engines:
        yield start


def assert_nothing_is_held(engine, sidecar):
    pool = engine.scheduler.kv_cache_manager.block_pool
    assert pool.get_num_free_blocks() == pool.num_gpu_blocks - 1
    wait_until(lambda: stat(sidecar, "leases") == stat(sidecar, "reservations") == stat(sidecar, "bytes_held") == 0)
