"""Real vLLM with tiny random models of each kind and shape: the tokens are those of an engine with no cache at all."""

import asyncio
import json
import random
import socket

import pytest
import torch
import transformers
from conftest import wait_until
from vllm_engine import OPTIONS as ENGINE_OPTIONS
from vllm_engine import BLOCK, Driver, Engine, connector, multi, objects, replace_with_junk
from vllm_training import TINY, TINY_OPTIONS

ANSWER = 12
COMMON = {name: size for name, size in TINY.items() if name != "head_dim"} | {"tie_word_embeddings": False}
MAMBA = {"mamba_n_heads": 8, "mamba_d_head": 32, "mamba_d_state": 16, "mamba_n_groups": 1, "attn_layer_indices": [1]}
DELTA = {"linear_num_key_heads": 2, "linear_num_value_heads": 4, "linear_key_head_dim": 16, "linear_value_head_dim": 16}
MODELS = {
    "llama": lambda: transformers.LlamaConfig(**TINY),
    "lfm2": lambda: transformers.Lfm2Config(
        **COMMON, conv_dim=128, block_dim=128, layer_types=["conv", "full_attention"]
    ),
    "mamba2": lambda: transformers.GraniteMoeHybridConfig(
        **COMMON, **MAMBA, layer_types=["mamba", "attention"], num_local_experts=0, shared_intermediate_size=128
    ),
    "delta": lambda: transformers.Qwen3_5TextConfig(
        **TINY, **DELTA, layer_types=["linear_attention", "full_attention"]
    ),
    "sliding": lambda: transformers.Gemma3TextConfig(
        **TINY, sliding_window=200, layer_types=["sliding_attention", "full_attention"], tie_word_embeddings=False
    ),
}
OPTIONS = TINY_OPTIONS | {"max_model_len": 2048, "max_num_seqs": 4}


def save(folder, kind):
    torch.manual_seed(0)
    transformers.AutoModelForCausalLM.from_config(MODELS[kind](), dtype=torch.float32).save_pretrained(folder)
    return folder


def text(length, seed):
    return random.Random(seed).choices(range(3, 256), k=length)


class Crowded(Driver):
    def ask_all(self, prompts):
        """Pre-empts each request once, after its prefill."""
        names, seen = [self.submit(each, ANSWER) for each in prompts], set()
        while self.scheduler.has_unfinished_requests():
            self.step()
            for request in [each for each in self.scheduler.running if each.num_output_tokens > 3 and each not in seen]:
                seen.add(request)
                self.scheduler.running.remove(request)
                self.scheduler._preempt_request(request, 0)
                self.scheduler.prev_step_scheduled_req_ids.clear()
        answers = self.finish()
        assert len(seen) == len(prompts)
        return [answers[name].tokens for name in names]


def check(engine, prompt, tokens, cached):
    before = engine.counter("kvside_hit_tokens")
    assert engine.ask(prompt, ANSWER)[:2] == (tokens, cached)
    assert engine.counter("kvside_hit_tokens") - before == cached


@pytest.mark.parametrize("kind", ["lfm2", "mamba2", "delta", "sliding"])
def test_prompts_that_grow_and_branch_hit_after_a_restart_and_from_a_peer(tmp_path, sidecar, neighbour, kind):
    model, first = save(tmp_path, kind), text(9 * BLOCK + 2, 0)
    branches = [first[: 3 * BLOCK + 9] + text(2 * BLOCK, seed) for seed in (1, 2, 3)]
    with Engine(model, **OPTIONS) as plain:
        answer = plain.ask(first, ANSWER).tokens
        grown = first + answer + text(2 * BLOCK, 4)
        wanted = [plain.ask(each, ANSWER).tokens for each in (grown, *branches)]
    options = OPTIONS | {"enable_prefix_caching": True, "max_num_batched_tokens": 3 * BLOCK}

    with Engine(model, kv_transfer_config=connector(sidecar), **options) as engine:
        check(engine, first, answer, 0)
    with Engine(model, kv_transfer_config=connector(sidecar), **options) as engine:
        check(engine, branches[0], wanted[1], 0)
        engine.reset()
        check(engine, grown, wanted[0], 9 * BLOCK)
    with Engine(model, Crowded, kv_transfer_config=connector(neighbour), **options) as engine:
        check(engine, branches[1], wanted[2], 3 * BLOCK)
        engine.reset()
        check(engine, grown, wanted[0], 11 * BLOCK)
        assert engine.counter("kvside_peer_hit_tokens") >= 11 * BLOCK
        engine.reset()
        assert engine.ask_all([first, grown, *branches]) == [answer, *wanted]
        assert engine.counter("kvside_failed_loads") == 0

        # The control: the tokens do depend on the last state or window alone.
        engine.reset()
        replace_with_junk(neighbour, "/0of1", same_size=True, groups=engine.sparse_groups())
        assert engine.ask(first, ANSWER).tokens != answer


def test_n_gram_drafts_that_are_accepted_and_rejected_leave_the_right_kv(tmp_path, sidecar, neighbour):
    model, drafts = save(tmp_path, "llama"), {"method": "ngram", "num_speculative_tokens": 3, "prompt_lookup_min": 1}
    prompt = text(3 * BLOCK - 20, 0)
    with Engine(model, **OPTIONS) as plain:
        answer = plain.ask(prompt, 5 * BLOCK).tokens
        grown = prompt + answer + text(9, 1)
        wanted = plain.ask(grown, ANSWER).tokens
    options = OPTIONS | {"speculative_config": drafts | {"prompt_lookup_max": 3}}
    with Engine(model, kv_transfer_config=connector(sidecar), **options) as engine:
        assert engine.ask(prompt, 5 * BLOCK).tokens == answer
        assert 0 < engine.counter("spec_decode_num_accepted_tokens") < engine.counter("spec_decode_num_draft_tokens")
    for at in sidecar, neighbour:
        with Engine(model, kv_transfer_config=connector(at, "kv_consumer"), **options) as engine:
            check(engine, grown, wanted, 7 * BLOCK)


def test_from_two_ranks_to_one_and_back_with_another_block_size(tmp_path, sidecar, neighbour):
    model, prompts = save(tmp_path, "llama"), [text(12 * BLOCK + 5, 0)[:length] for length in (400, 1300, 1541)]
    with Engine(model, **OPTIONS) as plain:
        wanted = [plain.ask(each, ANSWER).tokens for each in prompts]
    two = OPTIONS | {"kv_transfer_config": connector(sidecar), "tensor_parallel_size": 2}
    with Engine(model, **two) as engine:
        check(engine, prompts[0], wanted[0], 0)
    with Engine(model, kv_transfer_config=connector(neighbour), block_size=64, **OPTIONS) as engine:
        check(engine, prompts[1], wanted[1], 384)
        assert engine.counter("kvside_peer_hit_tokens") == 384
    with Engine(model, **two | {"kv_transfer_config": connector(neighbour)}) as engine:
        check(engine, prompts[2], wanted[2], 1280)


def test_two_pipeline_stages(tmp_path, sidecar):
    model, prompt = save(tmp_path, "llama"), text(3 * BLOCK + 5, 0)
    with Engine(model, **OPTIONS) as plain:
        wanted = plain.ask(prompt, ANSWER).tokens
    with Engine(model, kv_transfer_config=connector(sidecar), pipeline_parallel_size=2, **OPTIONS) as engine:
        check(engine, prompt, wanted, 0)
        check(engine, prompt, wanted, 3 * BLOCK)


class Replicas:
    """Data parallelism, as `vllm serve` runs it."""

    def __init__(self, model, **options):
        from vllm import AsyncEngineArgs
        from vllm.v1.engine.async_llm import AsyncLLM

        self.run = asyncio.Runner().run
        self.llm = AsyncLLM.from_engine_args(AsyncEngineArgs(str(model), **ENGINE_OPTIONS | options))
        self.close = self.llm.shutdown

    def ask(self, prompt, rank):
        from vllm import SamplingParams

        async def generate():
            sampling = SamplingParams(temperature=0, max_tokens=ANSWER, ignore_eos=True, detokenize=False)
            outputs = self.llm.generate({"prompt_token_ids": prompt}, sampling, str(rank), data_parallel_rank=rank)
            return [each async for each in outputs][-1]

        output = self.run(generate())
        return list(output.outputs[0].token_ids), output.num_cached_tokens


def test_two_data_parallel_engines_share(tmp_path, sidecar):
    model, prompt = save(tmp_path, "llama"), text(3 * BLOCK + 5, 0)
    with Engine(model, **OPTIONS) as plain:
        wanted = plain.ask(prompt, ANSWER).tokens
    with Engine(model, Replicas, kv_transfer_config=connector(sidecar), data_parallel_size=2, **OPTIONS) as engines:
        assert engines.ask(prompt, 0) == (wanted, 0)
        wait_until(lambda: objects(sidecar) == 3 * BLOCK // 16)
        assert engines.ask(prompt, 1) == (wanted, 3 * BLOCK)


@pytest.mark.parametrize("is_first", [True, False])
def test_beside_nixl_from_prefill_to_decode(tmp_path, sidecar, neighbour, is_first):
    def start(at):
        with socket.create_server(("127.0.0.1", 0)) as probe:
            variables = {"VLLM_NIXL_SIDE_CHANNEL_HOST": "127.0.0.1", "UCX_TLS": "tcp,self,sm", "UCX_NET_DEVICES": "lo"}
            variables["VLLM_NIXL_SIDE_CHANNEL_PORT"] = str(probe.getsockname()[1])
        both = [connector(at), {"kv_connector": "NixlConnector", "kv_role": "kv_both", "kv_buffer_device": "cpu"}]
        return Engine(
            model, variables=variables, kv_transfer_config=multi(*both if is_first else both[::-1]), **OPTIONS
        )

    def hand_over(prompt):
        first = prefill.generate(prompt, 1, {"do_remote_decode": True})
        answer = decode.ask(prompt, ANSWER, json.loads(json.dumps(first.params)))
        prefill.finish()
        return first.cached, answer

    model, prompts = save(tmp_path, "llama"), [text(5 * BLOCK + 7, 0)[:length] for length in (3 * BLOCK + 5, None)]
    with Engine(model, **OPTIONS) as plain:
        wanted = [plain.ask(each, ANSWER).tokens for each in prompts]
    with start(neighbour) as decode:
        for prompt, tokens, cached in zip(prompts, wanted, (0, 3 * BLOCK), strict=True):
            with start(sidecar) as prefill:
                at_prefill, answer = hand_over(prompt)
                assert at_prefill == prefill.counter("kvside_hit_tokens") == cached
            assert answer.tokens == tokens and answer.cached >= len(prompt) - 1
        assert decode.counter("kvside_hit_tokens") == 0 < objects(neighbour)
        check(decode, prompts[1], wanted[1], 5 * BLOCK)
