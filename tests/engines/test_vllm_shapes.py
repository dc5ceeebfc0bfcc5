"""Each kind of model and of deployment, on the workers of vllm_oracle.py, which check every byte that they read."""

import random
import re
import signal
from pathlib import Path
from unittest.mock import patch

import pytest
import torch
import transformers
import vllm
from conftest import stat, wait_until
from vllm.v1.request import RequestStatus
from vllm_engine import (
    connector,
    flip_a_bit_of_each_block,
    group_of,
    multi,
    namespaces,
    objects,
    offloading,
    replace_with_junk,
)
from vllm_fixtures import GEMMA_LIKE, PROMPT, WHOLE, assert_nothing_is_held, prompt
from vllm_oracle import BLOCK, VOCABULARY

import kvside
from kvside.vllm.specs import SERVED

pytest_plugins = ["vllm_fixtures"]

PREFILL = {"do_remote_decode": True}
CHUNK = 4 * BLOCK
SMALL_CHUNKS = {"chunk_tokens": CHUNK}
LONG = {"max_model_len": 2048, "num_gpu_blocks_override": 1000, "extra": SMALL_CHUNKS}
CACHED = {"enable_prefix_caching": True}
MAMBA = {"layers": ["mamba", "full", "mamba"]} | CACHED
SLIDING = {"layers": ["sliding", "full", "sliding"]}
COMPRESSED = {"layers": ["compressed", "slidingmla", "ring", "mla"], "layout": "BLHNC"}
CONTEXT = {"tensor_parallel_size": 2, "decode_context_parallel_size": 2, "heads": 1}
CONTEXT |= {"hf_overrides": {"num_key_value_heads": 1}}

# Each needs a reason in docs/engines.md.
REFUSED = """
    RSWASpec SinkFullAttentionSpec HiddenStateCacheSpec CrossAttentionSpec EncoderOnlyAttentionSpec HiSparseHotSpec
    HiSparseResidentSpec HiSparsePageSpec HiSparseHotPageSpec NVFP4AttentionSpec
    RSWAManager SinkFullAttentionManager CrossAttentionManager DFlashSlidingWindowManager HiSparseSourceManager
    HiSparseHotManager HiSparseResidentManager HiSparseHostManager HiSparseDeviceManager
""".split()
OF_NO_LAYER = (
    "UniformTypeKVCacheSpecs ComponentSpec MultiComponentSpec ConvComponentSpec _HiSparseAuxiliaryManager".split()
)


def test_each_cache_spec_of_vllm_is_served_or_refused_by_name():
    text = "".join(each.read_text() for each in Path(vllm.__file__).parent.rglob("*.py"))
    classes, kinds = re.findall(r"^class (\w+)\((\w+)", text, re.M), {"KVCacheSpec", "SingleTypeKVCacheManager"}
    found = set()
    while more := {name for name, base in classes if base in kinds | found} - found:
        found |= more
    assert {"MambaSpec", "MambaManager"} < found
    assert sorted(found - SERVED - {*REFUSED, *OF_NO_LAYER}) == []
    assert not SERVED & set(REFUSED)


def drafting(kind, model):
    """The options for a draft model whose KV depends on the next token, or on the next three."""
    if kind == "eagle":
        drafts = {"method": "eagle", "model": str(model), "num_speculative_tokens": 2}
        return {"layers": ["full", "draft"], "speculative_config": drafts}
    sizes = {"vocab_size": VOCABULARY, "hidden_size": 128, "num_hidden_layers": 2, "num_nextn_predict_layers": 3}
    transformers.DeepseekV3Config(**sizes, dtype="float32", architectures=["DeepseekV3ForCausalLM"]).save_pretrained(
        model
    )
    # On the CPU, vLLM prefills this kind of model in one step.
    drafts = {"method": "mtp", "num_speculative_tokens": 3}
    return {"layers": ["full", "draft"], "speculative_config": drafts, "max_num_batched_tokens": 512}


def loaded(engine):
    return engine.counter("kvside_loaded_bytes")


# Long prompts.


def test_a_long_prompt_takes_few_objects_and_keeps_its_end_and_that_of_its_answer(start, sidecar):
    options, tokens = {"max_model_len": 40000, "num_gpu_blocks_override": 2600}, prompt(32768 + 5 * BLOCK + 3)
    engine = start(**options, checks_each_step=False)
    answer = engine.ask(tokens, 2 * BLOCK).tokens
    assert objects(sidecar) <= len(tokens) // BLOCK // 10
    assert engine.ask(tokens, 1).cached == len(tokens) - 3
    assert engine.ask(tokens + answer + prompt(9), 1).cached == len(tokens) - 3 + 2 * BLOCK
    assert engine.ask(tokens[: 32768 - 256], 1).cached == 32768 - 256 - BLOCK
    assert_nothing_is_held(engine, sidecar)


def test_131072_tokens_on_eight_ranks_with_five_sliding_groups_hit_whole(start):
    with kvside.Sidecar("64MiB", flags=["--max-objects=20000"]) as sidecar:
        engine, tokens = (
            start(sidecar, **GEMMA_LIKE, max_model_len=131200, num_gpu_blocks_override=16000),
            prompt(131073),
        )
        assert [engine.ask(tokens, 1).cached for _ in range(2)] == [0, 131072]
        assert stat(sidecar, "bytes_used") <= 1.5 * loaded(engine)


def test_prompts_that_branch_inside_a_chunk_come_to_hit_up_to_the_branch(start):
    engine, shared = start(**LONG), prompt(10 * CHUNK + 3 * BLOCK)
    hits = [engine.ask(shared + prompt(3 * CHUNK, seed), 1).cached for seed in (1, 2, 3)]
    assert hits == [0, 10 * CHUNK, len(shared)]


def test_the_end_of_an_answer_is_not_saved_after_a_sleep(start, sidecar):
    engine, tokens = start(**LONG), prompt(10 * CHUNK + 1)
    answer = engine.generate(tokens, 2 * BLOCK + 1).tokens
    engine.llm.sleep()
    engine.core.model_executor.workers[0].tensors["layers.0.full"].zero_()
    engine.llm.wake_up()
    engine.finish()
    assert engine.ask(tokens + answer, 1).cached == 10 * CHUNK
    assert_nothing_is_held(engine, sidecar)


@pytest.mark.parametrize("status", [RequestStatus.PREEMPTED, RequestStatus.WAITING_FOR_REMOTE_KVS], ids=str)
def test_the_end_of_an_answer_is_not_saved_from_blocks_that_a_preemption_has_taken(start, sidecar, status):
    engine, tokens = start(**LONG), prompt(10 * CHUNK + 1)
    engine.ask(tokens, 2 * BLOCK + 1)  # So that the load reaches into the answer.
    name = engine.submit(tokens, CHUNK - 2)
    (request,) = engine.scheduler.requests.values()
    wait_until(lambda: engine.step() or request.num_output_tokens > 2 * BLOCK)
    engine.scheduler._preempt_request(engine.scheduler.running.pop(), 0)
    wait_until(lambda: request.status == status or engine.step())
    with patch.object(kvside.device.Device, "save", side_effect=AssertionError("a save")):
        engine.engine.abort_request([name])
        engine.finish()
    assert_nothing_is_held(engine, sidecar)


def test_a_damaged_chunk_costs_one_prefill(start, sidecar):
    engine, tokens = start(**LONG), prompt(8 * CHUNK + 1)
    engine.ask(tokens[: 7 * CHUNK + 1], 1)
    with sidecar.connect() as client:
        space = client.namespace(namespaces(client)[0])
        before = set(client.entries(space))
        engine.ask(tokens, 1)
        last = [each.key for each in set(client.entries(space)) - before]
        client.remove(space, last)
        client.put(space, last, [b"junk"] * len(last), chained=False)
    assert engine.ask(tokens, 1).cached == 0
    assert engine.ask(tokens, 1).cached == 8 * CHUNK


# Windows and states.


def test_a_window_is_stored_and_pulled_only_where_it_is_needed(start, sidecar, neighbour):
    options, tokens = LONG | SLIDING | {"max_num_batched_tokens": 256}, prompt(2000)
    first = start(**options)
    first.ask(tokens, 1)
    second = start(neighbour, **options | {"extra": SMALL_CHUNKS | {"role": "kv_consumer"}})
    assert second.ask(tokens, 1).cached == 2000 - BLOCK
    assert stat(sidecar, "bytes_used") <= 1.25 * loaded(second)
    assert loaded(second) <= stat(neighbour, "bytes_pulled") <= 1.02 * loaded(second)


@pytest.mark.parametrize("model_options", [SLIDING, MAMBA], ids=["sliding", "mamba"])
def test_a_window_or_a_state_is_kept_where_prompts_branch(start, sidecar, neighbour, model_options):
    shared, hits = prompt(9 * CHUNK), []
    for seed, at in (1, sidecar), (2, neighbour), (3, neighbour):
        hits.append(start(at, **LONG | model_options).ask(shared + prompt(CHUNK + 9, seed), 1).cached)
        if seed == 2:
            assert stat(neighbour, "bytes_pulled") == 0
    assert hits == [0, 0, len(shared)]


def test_a_prompt_that_branches_far_from_the_end_hits_an_earlier_window(start):
    engine, tokens = start(**LONG | SLIDING), prompt(2000)
    engine.ask(tokens, 1)
    assert 0 < engine.ask(tokens[:1800] + prompt(9, 1), 1).cached < 1800


@pytest.mark.parametrize("retention", [0, None])
def test_a_prompt_leaves_few_states_and_a_conversation_goes_on_from_the_last(start, sidecar, retention):
    options = LONG | MAMBA | {"max_num_batched_tokens": 64, "max_num_seqs": 4}
    options |= {"prefix_cache_retention_interval": retention}
    tokens = prompt(1000)
    answer = (first := start(**options)).ask(tokens, 40).tokens
    second = start(**options)
    assert second.ask(tokens + answer + prompt(100, 1), 1).cached == 992
    assert first.counter("kvside_saved_bytes") <= 1.15 * loaded(second)


def test_a_state_goes_before_the_blocks_that_it_needs(start):
    """So whatever eviction leaves of many prompts, no state is left without them."""
    with kvside.Sidecar("32MiB", flags=["--max-objects=100"]) as sidecar:
        engine, prompts = start(sidecar, **LONG | MAMBA), [prompt(5 * CHUNK + 1, seed) for seed in range(12)]
        for each in prompts:
            engine.ask(each, 1)
        with sidecar.connect() as client:
            keys = [each.key for each in client.entries(client.namespace(namespaces(client)[0]))]
        states = {key[:24] for key in keys if group_of(key) in engine.sparse_groups()}
        reader = start(sidecar, **LONG | MAMBA | {"extra": SMALL_CHUNKS | {"role": "kv_consumer"}})
        hits = sum(bool(reader.ask(each, 1).cached) for each in prompts)
        assert 0 < len(states) - 1 <= hits <= len(states) < len(prompts)


@pytest.mark.parametrize(
    "options", [MAMBA, COMPRESSED, {"layers": ["mamba"]} | CACHED], ids=["mamba", "compressed", "pure"]
)
def test_prefill_to_decode_hands_over_whole_blocks(start, sidecar, neighbour, options):
    prefill, decode = start(**options), start(neighbour, **options, extra={"role": "kv_consumer"})
    for length in 2, BLOCK + 1, 4 * BLOCK, 102:
        tokens = prompt(length, length)
        assert decode.ask(tokens, 20, prefill.ask(tokens, 1, PREFILL).params).cached == (length - 1) // BLOCK * BLOCK
    assert decode.counter("kvside_short_handovers") == 0


def test_a_state_that_only_the_engine_has_kept_is_handed_over(start, sidecar, neighbour):
    prefill, decode = start(**MAMBA), start(neighbour, **MAMBA)
    prefill.ask(PROMPT, 1)
    with sidecar.connect() as client:
        client.remove(space := client.namespace(namespaces(client)[0]), [each.key for each in client.entries(space)])
    assert decode.ask(PROMPT, 5, prefill.ask(PROMPT, 1, PREFILL).params).cached == WHOLE


def test_a_forged_handover_cannot_end_inside_a_compressed_block(start):
    engine = start(layers=["compressed", "ring"], layout="BLHNC")
    params = engine.ask(PROMPT, 1, PREFILL).params
    assert engine.ask(PROMPT, 5, params | {"kvside_tokens": WHOLE - 2}).cached == WHOLE - BLOCK


# Shapes of an engine.

SHAPES = [(1, 16), (2, 64), (8, 32), (4, 16)]  # The ranks and the block size.


@pytest.mark.parametrize("layers", [["full", "full"], SLIDING["layers"]], ids=["full", "sliding"])
def test_engines_of_any_size_and_block_size_continue_one_conversation(start, sidecar, layers):
    engines = [start(layers=layers, heads=4, tensor_parallel_size=n, block_size=size, **LONG) for n, size in SHAPES]
    tokens = []
    for turn, index in enumerate([0, 1, 2, 3, 0, 3, 1, 0, 2, 1]):
        before, tokens = len(tokens), tokens + prompt(2 * CHUNK, turn)
        assert engines[index].ask(tokens, 1).cached == before
    with sidecar.connect() as client:
        assert {name.rpartition("/")[2] for name in namespaces(client)} == {
            f"{index}of{split}" for split in (1, 2, 4) for index in range(split)
        }


def test_heads_that_ranks_replicate_are_stored_once(start, sidecar):
    engine = start(heads=2, tensor_parallel_size=8)
    for seed in range(4):
        assert [engine.ask(prompt(WHOLE + 1, seed), 1).cached for _ in range(2)] == [0, WHOLE]
    assert loaded(engine) == 4 * engine.counter("kvside_saved_bytes")


@pytest.mark.parametrize(("first", "second"), [(SHAPES[0], SHAPES[1]), (SHAPES[1], SHAPES[0]), (SHAPES[2], SHAPES[1])])
def test_prefill_to_decode_between_shapes(start, sidecar, neighbour, first, second):
    prefill, decode = (
        start(at, heads=4, tensor_parallel_size=ranks, block_size=size, **LONG)
        for at, (ranks, size) in ((sidecar, first), (neighbour, second))
    )
    for length in 2, 64, 103, 9 * CHUNK + 21:
        tokens = prompt(length, length)
        assert decode.ask(tokens, 20, prefill.ask(tokens, 1, PREFILL).params).cached == length - 1


@pytest.mark.parametrize(("options", "why"), [({"layout": "LBNHC"}, "layers.0.full"), (MAMBA, "mamba")])
def test_engines_that_cannot_share_keep_apart_and_say_why(start, monkeypatch, options, why):
    logged = []
    monkeypatch.setattr("kvside.vllm.worker.log.info", lambda text, *values: logged.append(text % values))
    start(**options, heads=4).ask(PROMPT)
    for shape, setting in ({"tensor_parallel_size": 2}, "tensor parallelism"), ({"block_size": 32}, "block size"):
        logged.clear()
        assert start(**options, **shape, heads=4).ask(PROMPT).cached == 0
        assert any(f"same {setting}" in line and why in line for line in logged), logged


def test_a_backend_that_orders_its_tokens_otherwise_keeps_block_sizes_apart(start, monkeypatch):
    def backwards(_, __, key, value, cache, slots):
        cache[1] = torch.cat([key, value], 2).flip(0).transpose(0, 1)

    monkeypatch.setattr("vllm_oracle.Attention.do_kv_cache_update", backwards)
    assert [start(block_size=size).ask(PROMPT).cached for size in (16, 32, 32)] == [0, 0, WHOLE]


def test_pipeline_stages_of_which_one_has_no_layer_in_a_group(start):
    options = {"layers": ["sliding", "sliding", "full", "sliding"], "pipeline_parallel_size": 2}
    assert [start(**options, tensor_parallel_size=n).ask(PROMPT).cached for n in (2, 2, 1)] == [0, WHOLE, WHOLE]


def test_pipeline_stages_with_drafts(start, model):
    engine = start(**drafting("eagle", model), pipeline_parallel_size=2)
    assert [engine.ask(PROMPT, 1).cached > 0 for _ in range(2)] == [False, True]


@pytest.mark.parametrize("layers", [["full"], ["mla"]])
def test_workers_on_two_hosts_with_a_sidecar_each(start, sidecar, layers):
    with kvside.Sidecar("32MiB") as other:
        hosts, tokens = [str(each.dir) for each in (sidecar, sidecar, other, other)], prompt(10 * BLOCK + 1)
        engine = start(layers=layers, heads=4, tensor_parallel_size=4, hosts=hosts)
        engine.ask(tokens[: WHOLE + 1], 1)
        with other.connect() as client:
            space = client.namespace(namespaces(client)[0])
            before = set(client.entries(space))
            assert [engine.ask(tokens, 1).cached for _ in range(2)] == [WHOLE, 10 * BLOCK]
            assert objects(sidecar) == objects(other) == 10 * (1 if layers == ["mla"] else 2)
            client.remove(space, [each.key for each in set(client.entries(space)) - before])
        assert [engine.ask(tokens, 1).cached for _ in range(2)] == [0, 10 * BLOCK]
        assert_nothing_is_held(engine, other)


@pytest.mark.parametrize(("kind", "ahead"), [("eagle", 1), ("mtp", 3)])
def test_a_draft_models_kv_goes_by_the_tokens_that_follow(start, model, sidecar, neighbour, kind, ahead):
    options = drafting(kind, model)
    engine, tokens = start(**options), prompt(WHOLE + ahead)
    answer = engine.ask(tokens, 3 * BLOCK).tokens
    assert engine.ask(tokens + answer, 5).cached == WHOLE + 2 * BLOCK
    assert engine.ask([*tokens[:-1], (tokens[-1] + 1) % VOCABULARY], 5).cached == WHOLE - BLOCK
    assert (
        start(neighbour, **options).ask(PROMPT, 9, engine.ask(PROMPT, 1, PREFILL).params).cached == len(PROMPT) - ahead
    )


def test_a_branch_at_a_blocks_end_loads_its_own_draft_kv_whatever_vllms_cache_has_mixed_up(start, model):
    engine, other = (start(**drafting("eagle", model), **CACHED) for _ in range(2))
    first, second = (prompt(2 * BLOCK) + [each] + prompt(4 * BLOCK, each) for each in (1, 2))
    for each in first, second, second:
        engine.ask(each, 1)
    assert bool(engine.core.model_executor.workers[0].conceded) == (vllm.__version_tuple__ < (0, 36))
    assert other.ask(second, 1).cached == WHOLE


def test_a_load_leaves_room_for_drafts_in_an_engine_that_just_holds_its_longest_prompt(start, model):
    """vLLM would never admit one that fills every block."""
    engine, tokens = start(**drafting("eagle", model), num_gpu_blocks_override=17), prompt(15 * BLOCK + 5)
    assert engine.ask(tokens, 2, engine.ask(tokens, 1, PREFILL).params).cached == 15 * BLOCK


def test_another_draft_model_keeps_engines_apart(start, model, tmp_path_factory):
    other = tmp_path_factory.mktemp("draft")
    (other / "config.json").write_text((model / "config.json").read_text())
    (other / "model.safetensors").write_text("second")
    assert [start(**drafting("eagle", each)).ask(PROMPT).cached for each in (model, other, model)] == [0, 0, WHOLE]


# Beside other connectors.


def beside_offloading(sidecar, is_first):
    both = [connector(sidecar), offloading()]
    return multi(*both if is_first else both[::-1])


@pytest.mark.parametrize("is_first", [True, False])
def test_beside_vllms_offloading(start, sidecar, is_first):
    first, second = (start(kv_transfer_config=beside_offloading(sidecar, is_first), **CACHED) for _ in range(2))
    params = first.ask(PROMPT, 1, PREFILL).params
    assert "do_remote_prefill" not in params
    assert second.ask(PROMPT, 5, params).cached == len(PROMPT) - 1
    assert second.llm.reset_prefix_cache()
    assert second.ask(PROMPT).cached == WHOLE
    assert second.counter("kvside_hit_tokens") == len(PROMPT) - 1 + WHOLE * is_first


def test_nothing_is_saved_on_top_of_what_another_connector_kept_of_earlier_weights(start, sidecar, tmp_path_factory):
    engine, trained = (
        start(kv_transfer_config=beside_offloading(sidecar, False), **CACHED),
        tmp_path_factory.mktemp("new"),
    )
    (trained / "model.safetensors").write_text("second")
    engine.ask(PROMPT, 1)
    engine.llm.collective_rpc("reload_weights", kwargs={"weights_path": str(trained)})
    assert engine.llm.reset_prefix_cache()
    engine.core.model_executor.may_be_stale, before = True, objects(sidecar)
    assert engine.ask(PROMPT + prompt(BLOCK, 1), 1).cached == WHOLE
    assert objects(sidecar) == before

    assert engine.llm.reset_prefix_cache(reset_connector=True)
    engine.core.model_executor.may_be_stale = False
    engine.ask(PROMPT, 1)
    assert objects(sidecar) == 2 * before


def test_another_connector_may_load_most_of_the_engines_blocks_after_a_failed_load(start, sidecar):
    engine = start(kv_transfer_config=beside_offloading(sidecar, True), num_gpu_blocks_override=20, **CACHED)
    tokens = prompt(12 * BLOCK + 1)
    answer = engine.ask(tokens).tokens
    engine.reset()
    replace_with_junk(sidecar, "/0of1")
    assert engine.ask(tokens).tokens == answer
    assert engine.counter("kvside_failed_loads") == 1


def test_nothing_is_saved_on_top_of_a_load_that_another_connector_has_yet_to_confirm(start, sidecar, monkeypatch):
    """That connector loads within the step, and leaves the blocks empty. vLLM shares them with the second request."""
    engine = start(kv_transfer_config=multi(connector(sidecar, "kv_producer"), offloading()), **CACHED)
    sibling = engine.scheduler.connector.sub_connectors[1]
    with monkeypatch.context() as failing:
        failing.setattr(sibling, "get_num_new_matched_tokens", lambda _, computed: (WHOLE - computed, False))
        failing.setattr(sibling, "update_state_after_alloc", lambda *_: None)
        failing.setattr(engine.core.model_executor, "may_be_stale", True)
        for seed in 1, 2:
            engine.submit(PROMPT + prompt(BLOCK, seed), 1)
        engine.finish()
    assert sorted(engine.core.model_executor.own_hits.values()) == [0, WHOLE]
    assert objects(sidecar) == 0

    tokens = prompt(WHOLE + 1, 3)
    assert [engine.ask(each, 1).cached for each in (tokens, tokens + prompt(BLOCK))] == [0, WHOLE]
    assert objects(sidecar) == 7


def tiered(sidecar):
    tier = {"type": "KvsideTier", "module_path": "kvside.vllm", "dir": str(sidecar.dir), "timeout": 30}
    return offloading("Tiering", secondary_tiers=[tier])


@pytest.mark.parametrize("options", [CACHED, MAMBA | {"tensor_parallel_size": 2}], ids=["full", "mamba"])
def test_a_tier_of_vllms_offloading_serves_a_new_engine_from_a_peer(start, sidecar, neighbour, options):
    start(kv_transfer_config=tiered(sidecar), **options).ask(PROMPT)
    engine = start(kv_transfer_config=tiered(neighbour), **options)
    assert engine.ask(PROMPT).cached == WHOLE
    assert stat(neighbour, "bytes_pulled")
    assert (
        start(kv_transfer_config=tiered(sidecar), **options, hf_overrides={"rms_norm_eps": 0.5}).ask(PROMPT).cached == 0
    )


def test_a_tier_recomputes_what_is_damaged(start, sidecar):
    start(kv_transfer_config=tiered(sidecar), **CACHED).ask(PROMPT)
    flip_a_bit_of_each_block(sidecar, random.Random(0))
    assert start(kv_transfer_config=tiered(sidecar), **CACHED).ask(PROMPT).cached == 0


def test_a_tier_follows_the_weights_once_vllm_has_dropped_the_old_kv(start, sidecar, tmp_path_factory):
    engine, trained = start(kv_transfer_config=tiered(sidecar), **CACHED), tmp_path_factory.mktemp("new")
    (trained / "model.safetensors").write_text("second")
    engine.ask(PROMPT, 1)
    engine.llm.collective_rpc("reload_weights", kwargs={"weights_path": str(trained)})
    assert engine.llm.reset_prefix_cache()
    engine.core.model_executor.may_be_stale, before = True, objects(sidecar)
    engine.ask(PROMPT + prompt(BLOCK, 1), 1)
    assert objects(sidecar) == before

    engine.core.model_executor.may_be_stale = False
    for cached in 0, WHOLE:
        assert engine.llm.reset_prefix_cache(reset_connector=True)
        assert engine.ask(PROMPT, 1).cached == cached


def test_a_tier_refuses_adapters(start, sidecar):
    with pytest.raises(ValueError, match="adapters"):
        start(kv_transfer_config=tiered(sidecar), enable_lora=True, **CACHED)


# Scheduling by priority.


def test_blocks_that_a_preemption_leaves_empty_are_not_stored(start):
    """By priority, vLLM 0.32 may take a request out of a step whose blocks its prefix cache has named already."""
    options = CACHED | {"scheduling_policy": "priority", "long_prefill_token_threshold": 4 * BLOCK}
    engine = start(**options, num_gpu_blocks_override=20, extra={"role": "kv_producer"})
    engine.core.model_executor.may_be_stale, tokens = True, prompt(15 * BLOCK + 1)
    engine.submit(tokens, 1)
    (request,) = engine.scheduler.requests.values()
    request.priority = 1
    # A save that is slow would put off the pre-emption.
    with patch("kvside.vllm.scheduler.Scheduler.is_saving", return_value=False):
        engine.submit([1], 1)
        engine.step()
        engine.submit(prompt(8 * BLOCK, 1), 1)
        wait_until(lambda: engine.step() or request.num_preemptions)
    engine.finish()
    assert start(**options).ask(tokens, 1).cached == 15 * BLOCK


# All of it at once.

MIXES = {
    "full": {},
    "full ahead": {"ahead": True, "tensor_parallel_size": 2, "block_size": 32} | CACHED,
    "sliding": SLIDING | CACHED,
    "sliding ahead": SLIDING | {"ahead": True},
    "mla": {"layers": ["mla"], "tensor_parallel_size": 2},
    "chunked": {"layers": ["chunked", "full"], "ahead": True} | CACHED,
    "mamba": MAMBA,
    "mamba ahead": MAMBA | {"ahead": True, "tensor_parallel_size": 2},
    "compressed": COMPRESSED | CACHED,
    "pipeline": {"layers": ["sliding", "sliding", "full", "sliding"], "pipeline_parallel_size": 2},
    "context": CONTEXT | CACHED,
    "two hosts": SLIDING | {"tensor_parallel_size": 2},
    "eagle": CACHED,
    "mtp": {},
}


@pytest.mark.parametrize("mix", MIXES)
def test_random_traffic(start, model, mix):
    """Shared prefixes, handovers and aborts, in an engine and an arena that are both too small."""
    choice = random.Random(mix)
    options = {"max_model_len": 400, "max_num_batched_tokens": 70, "max_num_seqs": 8} | MIXES[mix]
    options |= drafting(mix, model) if mix in ("eagle", "mtp") else {}
    options["num_gpu_blocks_override"] = 40 if len(set(options.get("layers", "f")) - {"draft"}) == 1 else 80
    flags = ["--max-objects=200"]
    with kvside.Sidecar("32MiB", flags=flags) as sidecar, kvside.Sidecar("32MiB", flags=flags) as other:
        options["hosts"] = [str(sidecar.dir), str(other.dir)] if mix == "two hosts" else None
        engine = start(sidecar, extra={"timeout": 2, "chunk_tokens": 2 * BLOCK}, **options)
        history, sent, aborted = [prompt(150, each) for each in range(3)], {}, set()
        for turn in range(150):
            earlier = choice.choice(history)
            tokens = (earlier[: choice.randrange(1, 400)] + prompt(choice.randrange(70), turn))[:350]
            sent[engine.submit(tokens, choice.randrange(1, 40), choice.choice([None, PREFILL]))] = tokens
            for _ in range(choice.randrange(16)):
                engine.step()
            if choice.random() < 0.2:
                aborted.add(name := choice.choice(list(sent)))
                engine.engine.abort_request([name])
            if turn % 10 == 9:
                engine.llm.reset_prefix_cache()
            if turn == 75:
                sidecar.stop(signal.SIGKILL)
                sidecar.start()
            for name, answer in engine.answers.items():
                history = [*history[-8:], sent[name] + answer.tokens]
                if answer.params and choice.random() < 0.2:
                    sent[engine.submit(sent[name], 5, answer.params)] = sent[name]
                del sent[name]
            engine.answers.clear()
        assert engine.finish().keys() >= sent.keys() - aborted
        # That mix loads only 400 to 700 tokens, by the machine's load.
        assert engine.counter("kvside_hit_tokens") > (100 if mix == "full ahead" else 500)
        assert_nothing_is_held(engine, sidecar)
        wait_until(lambda: stat(other, "bytes_held") == 0)
