"""Real vLLM with real models: the tokens are those of an engine with no connector, and the counters prove the hits."""

import json
import random
import signal

import kvside
import pytest
import torch
import transformers
from conftest import stat, wait_until
from vllm_engine import BLOCK, MODEL, Engine, Router, connector, objects, replace_with_junk
from vllm_server import serve
from vllm_training import TINY, TINY_OPTIONS, Scaled

UNITS = BLOCK // 16
WORDS = ["walrus", "copper", "lantern", "violin", "glacier", "pepper", "saddle", "orchid"]


@pytest.fixture(scope="module")
def cases():
    """By word: a prompt of two blocks and a part that asks for a word in its first, and the uncached answer."""
    tokenizer = transformers.AutoTokenizer.from_pretrained(MODEL)
    rest = " ".join(f"Room {number} has {number * 5 % 13} chairs." for number in range(30))
    found = {}
    with Engine(MODEL) as engine:
        for word in WORDS:
            prompt = tokenizer.encode(f'The password is "{word}". {rest} As was said above, the password is "')
            found[word] = prompt, engine.ask(prompt).tokens
            assert 2 * BLOCK + 1 < len(prompt) < 3 * BLOCK
    assert len({tuple(tokens) for _, tokens in found.values()}) == len(WORDS)
    return found


@pytest.fixture(scope="module")
def home():
    with kvside.Sidecar("512MiB", listen="127.0.0.1:0") as sidecar:
        yield sidecar


@pytest.fixture(scope="module")
def first(home):
    with Engine(MODEL, kv_transfer_config=connector(home)) as engine:
        yield engine


@pytest.fixture(scope="module")
def second(home):
    with (
        kvside.Sidecar("256MiB", listen="127.0.0.1:0", peers=[home.address], flags=["--peer-timeout=20"]) as sidecar,
        Engine(MODEL, kv_transfer_config=connector(sidecar)) as engine,
    ):
        yield engine


def check(engine, case, cached, params=None):
    prompt, tokens = case
    before = engine.counter("kvside_hit_tokens")
    answer = engine.ask(prompt, params=params)
    assert (answer.tokens, answer.cached) == (tokens, cached)
    assert engine.counter("kvside_hit_tokens") - before == cached


def test_a_second_request_hits(cases, first):
    check(first, cases["walrus"], 0)
    check(first, cases["walrus"], 2 * BLOCK)


def test_an_engine_behind_a_peer_hits(cases, first, second):
    check(first, cases["copper"], 0)
    before = second.counter("kvside_peer_hit_tokens")
    check(second, cases["copper"], 2 * BLOCK)
    assert second.counter("kvside_peer_hit_tokens") - before == 2 * BLOCK


def test_a_prefill_engine_feeds_a_decode_engine(cases, first, second):
    prompt, _ = cases["lantern"]
    params = first.ask(prompt, 1, {"do_remote_decode": True}).params
    check(second, cases["lantern"], len(prompt) - 1, json.loads(json.dumps(params)))


def test_chunked_prefill_saves_and_a_restarted_engine_hits(cases, home):
    options = {"kv_transfer_config": connector(home), "max_num_batched_tokens": 50, "max_num_seqs": 4}
    prompt, _ = cases["violin"]
    with Engine(MODEL, **options) as engine:
        engine.ask(prompt[: BLOCK + 10], 1)
        check(engine, cases["violin"], BLOCK)
        check(engine, cases["violin"], 2 * BLOCK)
    with Engine(MODEL, **options) as engine:
        check(engine, cases["violin"], 2 * BLOCK)


def test_the_sidecar_is_killed_in_mid_run(cases):
    with (
        kvside.Sidecar("256MiB") as sidecar,
        Engine(MODEL, kv_transfer_config=connector(sidecar, timeout=2), max_num_seqs=2) as engine,
    ):
        check(engine, cases["glacier"], 0)
        words = ["pepper", "glacier", "saddle", "glacier", "pepper"]
        names = [engine.submit(cases[word][0]) for word in words]
        engine.step()
        sidecar.stop(signal.SIGKILL)
        answers = engine.finish()
        assert [answers[name].tokens for name in names] == [cases[word][1] for word in words]
        for _ in range(2):  # The scheduler may only learn of it by the first.
            check(engine, cases["glacier"], 0)
        assert engine.counter("kvside_bypassed_requests") > 0

        sidecar.start()
        wait_until(lambda: engine.ask(cases["glacier"][0], 1).cached)
        check(engine, cases["glacier"], 2 * BLOCK)
        wait_until(lambda: stat(sidecar, "leases") == 0)


def test_vllm_serve_with_the_flag_of_the_readme(cases):
    def complete(**more):
        answer = server.complete(prompt, **more)
        assert answer["choices"][0]["token_ids"] == tokens[: more.get("max_tokens")]
        return answer

    prompt, tokens = cases["orchid"]
    with kvside.Sidecar("256MiB") as sidecar, serve(MODEL, sidecar) as server:
        server.await_health()
        complete()
        wait_until(lambda: server.metric("kvside_saved_bytes"))
        assert server.metric("kvside_hit_tokens") == 0
        complete()
        wait_until(lambda: server.metric("kvside_hit_tokens") == 2 * BLOCK)
        handover = complete(max_tokens=1, kv_transfer_params={"do_remote_decode": True})["kv_transfer_params"]
        complete(kv_transfer_params=handover)
        wait_until(lambda: server.metric("kvside_hit_tokens") == 4 * BLOCK + len(prompt) - 1)


def tiny(directory, config, seed=0):
    """Saves a random model, and gives a prompt with the greedy answer of transformers."""
    torch.manual_seed(seed)
    model = transformers.AutoModelForCausalLM.from_config(config, dtype=torch.float32).eval()
    model.save_pretrained(directory)
    prompt = random.Random(0).choices(range(3, 256), k=5 * BLOCK + 3)
    tokens = list(prompt)
    with torch.no_grad():
        for _ in range(8):
            tokens.append(int(model(torch.tensor([tokens])).logits[0, -1].argmax()))
    return prompt, tokens[len(prompt) :]


def test_tensor_parallelism_and_a_load_that_fails_on_one_rank(tmp_path, sidecar):
    case = tiny(tmp_path, transformers.LlamaConfig(**TINY))
    with Engine(tmp_path, kv_transfer_config=connector(sidecar), tensor_parallel_size=2, **TINY_OPTIONS) as engine:
        check(engine, case, 0)
        check(engine, case, 5 * BLOCK)
        assert objects(sidecar) == 2 * 5 * UNITS

        replace_with_junk(sidecar, "/1of2")
        assert engine.ask(case[0]).tokens == case[1]
        assert engine.counter("kvside_failed_loads") == 1
        check(engine, case, 5 * BLOCK)

        # The control: these tokens do depend on what each rank loads.
        replace_with_junk(sidecar, "/1of2", same_size=True)
        assert engine.ask(case[0]).tokens != case[1]


def test_mla_keeps_one_copy_for_two_ranks(tmp_path, sidecar):
    sizes = {name: size for name, size in TINY.items() if name != "head_dim"} | {"num_key_value_heads": 4}
    case = tiny(tmp_path, transformers.DeepseekV3Config(**sizes, q_lora_rank=32))
    options = TINY_OPTIONS | {"tensor_parallel_size": 2, "attention_backend": "CPU_MLA"}
    with Engine(tmp_path, kv_transfer_config=connector(sidecar), **options) as engine:
        check(engine, case, 0)
        check(engine, case, 5 * BLOCK)
        assert objects(sidecar) == 5 * BLOCK // 16
        assert engine.counter("kvside_loaded_bytes") == 2 * engine.counter("kvside_saved_bytes")


def test_vllm_publishes_the_blocks_that_are_saved_and_those_that_the_sidecar_evicts(tmp_path, sidecar):
    case, router = tiny(tmp_path, transformers.LlamaConfig(**TINY)), Router(tmp_path)
    with Engine(
        tmp_path, kv_transfer_config=connector(sidecar), kv_events_config=router.config, **TINY_OPTIONS
    ) as engine:
        check(engine, case, 0)
        wait_until(lambda: len(router.blocks()) == 5)
        blocks = router.blocks()
        assert [token for each in blocks for token in each.token_ids] == case[0][: 5 * BLOCK]
        assert [each.parent_block_hash for each in blocks] == [None, *(each.block_hashes[0] for each in blocks[:-1])]

        with sidecar.connect(timeout=60) as client:
            client.put(client.namespace("neighbour"), ["all"], [bytes(client.report()["bytes_capacity"])])
            assert objects(sidecar) == 0
        wait_until(lambda: not router.blocks())


def test_an_update_of_one_rank_in_a_process_of_its_own(tmp_path, sidecar):
    case = tiny(tmp_path, transformers.LlamaConfig(**TINY))
    with Engine(
        tmp_path, Scaled, kv_transfer_config=connector(sidecar), tensor_parallel_size=2, **TINY_OPTIONS
    ) as engine:
        check(engine, case, 0)
        engine.scale(1, -1)
        changed = engine.ask(case[0])
        assert changed.cached == 0 and changed.tokens != case[1]
        check(engine, (case[0], changed.tokens), 5 * BLOCK)
        assert objects(sidecar) == 2 * 2 * 5 * UNITS
        engine.scale(1, -1)
        check(engine, case, 5 * BLOCK)


def test_n_gram_speculation_and_a_copy_with_an_end_token_keep_the_cache(tmp_path, sidecar):
    case = tiny(tmp_path / "first", transformers.LlamaConfig(**TINY))
    tiny(tmp_path / "copy", transformers.LlamaConfig(**TINY, eos_token_id=[2, 5]))
    (tmp_path / "copy/training_args.bin").write_text("not weights")
    with Engine(tmp_path / "first", kv_transfer_config=connector(sidecar), **TINY_OPTIONS) as engine:
        check(engine, case, 0)
    drafts = {"method": "ngram", "num_speculative_tokens": 3, "prompt_lookup_max": 3}
    with Engine(
        tmp_path / "copy", kv_transfer_config=connector(sidecar), speculative_config=drafts, **TINY_OPTIONS
    ) as engine:
        check(engine, case, 5 * BLOCK)


def test_other_weights_at_the_same_path_never_hit(tmp_path, sidecar):
    answers = []
    for seed, cached in (1, 0), (2, 0), (1, 5 * BLOCK):
        case = tiny(tmp_path, transformers.LlamaConfig(**TINY), seed)
        answers.append(case[1])
        with Engine(tmp_path, kv_transfer_config=connector(sidecar), **TINY_OPTIONS) as engine:
            check(engine, case, cached)
    assert answers[0] != answers[1]
