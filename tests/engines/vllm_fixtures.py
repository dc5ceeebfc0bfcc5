"""What the tests on the workers of vllm_oracle.py share."""

import random
from contextlib import ExitStack, closing

import pytest
import transformers
from conftest import stat, wait_until
from vllm_engine import Driver, connector
from vllm_oracle import BLOCK, DEFAULTS, VOCABULARY, Oracle


def prompt(length, seed=0):
    return random.Random(seed).choices(range(VOCABULARY), k=length)


PROMPT, WHOLE = prompt(6 * BLOCK + 5), 6 * BLOCK
GEMMA_LIKE = {"layers": [*["sliding"] * 5, "full"], "window": 1024, "heads": 8, "tensor_parallel_size": 8}
GEMMA_LIKE |= {"max_num_batched_tokens": 8192, "checks_each_step": False}


def save_model(folder):
    sizes = {"vocab_size": VOCABULARY, "hidden_size": 128, "num_attention_heads": 8, "num_hidden_layers": 2}
    sizes["max_position_embeddings"] = 1 << 21
    transformers.LlamaConfig(**sizes, dtype="float32", architectures=["LlamaForCausalLM"]).save_pretrained(folder)
    (folder / "model.safetensors").write_text("first")
    return folder


def start_oracle(model, transfer, **options):
    own = {name: options.pop(name, default) for name, default in DEFAULTS.items()}
    options = {"block_size": BLOCK, "num_gpu_blocks_override": 300, "max_model_len": 256} | options
    engine = Driver(
        model,
        distributed_executor_backend=Oracle,
        additional_config=own,
        kv_transfer_config=transfer,
        skip_tokenizer_init=True,
        **options,
    )
    engine.core.model_executor.follow(engine.scheduler)
    return engine


@pytest.fixture
def model(tmp_path):
    return save_model(tmp_path)


@pytest.fixture
def start(model, sidecar, monkeypatch):
    monkeypatch.setattr("vllm.triton_utils.HAS_TRITON", True)  # vLLM 0.35 demands it, for kernels that do not run here.
    monkeypatch.setattr("gc.collect", lambda *_: 0)  # vLLM's collections would take most of a test's time.

    def start(at=sidecar, layers=("full", "full"), extra=None, **options):
        transfer = options.pop("kv_transfer_config", None) or connector(at, **(extra or {}))
        engine = start_oracle(options.pop("model", model), transfer, layers=list(layers), **options)
        return engines.enter_context(closing(engine))

    with ExitStack() as engines:
        yield start


def assert_nothing_is_held(engine, sidecar):
    pool = engine.scheduler.kv_cache_manager.block_pool
    assert pool.get_num_free_blocks() == pool.num_gpu_blocks - 1
    wait_until(lambda: stat(sidecar, "leases") == stat(sidecar, "reservations") == stat(sidecar, "bytes_held") == 0)
