"""The connector under vLLM's real scheduler, with the workers of vllm_oracle.py, which check every byte they read."""

import inspect
import os
import random
import signal
import threading
from functools import partial
from pathlib import Path
from unittest.mock import patch

import kvside
import pytest
from conftest import stat, wait_until
from kvside.vllm import KvsideConnector
from kvside.vllm.search import Search
from vllm import SamplingParams
from vllm.distributed.kv_transfer.kv_connector.v1.base import (
    KVConnectorBase_V1,
    KVConnectorTransferResults,
    SupportsHMA,
)
from vllm.lora.request import LoRARequest
from vllm.multimodal.inputs import MultiModalFeatureSpec, PlaceholderRange
from vllm.platforms import current_platform
from vllm.v1.request import Request
from vllm_engine import connector, flip_a_bit_of_each_block, namespaces, objects, readme_flag, replace_with_junk
from vllm_fixtures import PROMPT, WHOLE, assert_nothing_is_held, prompt
from vllm_oracle import BLOCK

pytest_plugins = ["vllm_fixtures"]

PREFILL = {"do_remote_decode": True}
HYBRID = ["sliding", "full", "sliding", "full"]
OBJECT_BYTES = 2048  # Of two full layers.


def test_every_hook_is_one_that_vllm_has():
    assert not inspect.isabstract(KvsideConnector)
    for name in vars(KvsideConnector):
        if name == "__init__" or not name.startswith("_"):
            ours, theirs = getattr(KvsideConnector, name), getattr(SupportsHMA, name, None)
            if name == "__init__" or theirs is None:
                theirs = getattr(KVConnectorBase_V1, name)
            assert isinstance(ours, property) == isinstance(theirs, property), name
            if callable(ours):
                assert list(inspect.signature(ours).parameters) == list(inspect.signature(theirs).parameters), name


@pytest.mark.parametrize("layout", ["LBHNC", "LBNHC", "LHBNC", "BLHNC", "BLNHC", "BHLNC"])
def test_each_layout_hits(start, layout):
    engine = start(layout=layout)
    assert [engine.ask(PROMPT).cached for _ in range(2)] == [0, WHOLE]
    assert engine.counter("kvside_saved_bytes") == engine.counter("kvside_loaded_bytes") == 6 * OBJECT_BYTES


def test_the_last_token_is_computed_and_an_answer_is_saved(start):
    engine = start()
    answer = engine.ask(PROMPT[:WHOLE], BLOCK + 1)
    assert engine.ask(PROMPT[:WHOLE]).cached == WHOLE - BLOCK
    assert engine.ask(PROMPT[:WHOLE] + answer.tokens).cached == WHOLE + BLOCK


def test_a_salt_keeps_prompts_apart(start):
    engine = start()
    assert [engine.ask(PROMPT, cache_salt=salt).cached for salt in (None, "a", "b", "a")] == [0, 0, 0, WHOLE]


def test_an_image_changes_the_keys_from_its_block_on(start):
    def matched(image, offset, params=None):
        features = [MultiModalFeatureSpec(None, "image", image, PlaceholderRange(offset, 2))]
        sampling = SamplingParams(max_tokens=1, extra_args={"kv_transfer_params": params})
        hasher = engine.core.request_block_hasher
        request = Request("r", PROMPT, sampling, None, mm_features=features, block_hasher=hasher)
        hooks = engine.scheduler.connector
        hooks.on_new_request(request)
        wait_until(lambda: hooks.get_num_new_matched_tokens(request, 0)[0] is not None)
        tokens, _ = hooks.get_num_new_matched_tokens(request, 0)
        hooks.request_finished(request, [])
        return tokens

    engine = start(extra={"timeout": 2})
    params = engine.ask(PROMPT, 1, PREFILL).params
    assert matched("cat", 2 * BLOCK + 1) == 2 * BLOCK
    assert matched("cat", len(PROMPT) - 3, params) == WHOLE
    assert matched("cat", len(PROMPT) - 1, params) == len(PROMPT) - 1


def test_mla_keeps_one_copy_for_all_ranks(start, sidecar):
    engine = start(layers=["mla", "mla"], tensor_parallel_size=2)
    for seed in range(2):
        assert [engine.ask(prompt(WHOLE + 1, seed)).cached for _ in range(2)] == [0, WHOLE]
    assert objects(sidecar) == 2 * 6
    assert engine.counter("kvside_loaded_bytes") == 2 * engine.counter("kvside_saved_bytes")


@pytest.mark.parametrize("blocks", [4, 6, 8])
def test_a_model_whose_layers_are_all_chunked(start, blocks):
    """A chunk has four blocks, and its first token attends to no other."""
    engine, tokens = start(layers=["chunked"]), prompt(blocks * BLOCK + 1)
    assert [engine.ask(tokens).cached for _ in range(2)] == [0, blocks * BLOCK]
    assert engine.ask(tokens, 8, engine.ask(tokens, 1, PREFILL).params).cached == blocks * BLOCK
    assert engine.counter("kvside_loaded_bytes") == 3 * (blocks % 4) * OBJECT_BYTES // 2
    assert engine.counter("kvside_failed_loads") == engine.counter("kvside_short_handovers") == 0


@pytest.mark.parametrize(
    ("options", "reason"),
    [
        ({"layers": ["full", "mamba"]}, "such as layers.1.mamba, with vLLM's prefix cache off"),
        ({"layers": ["rswa"]}, "layers of RSWA.*, such as layers.0.rswa"),
        ({"layers": ["mla", "replayed"]}, "add --no-swa-bounded-replay"),
        ({"extra": {"chunk_tokens": 0.5}}, "chunk_tokens must be a whole number"),
        ({"extra": {"prefill_peers": ["localhost:7070"]}}, "prefill_peers takes NETWORK:PORT"),
        ({"extra": {"size": 1}}, "no option 'size'"),
        ({"extra": {"timeout": "long"}}, "timeout must be a number"),
        ({"extra": {"lock_share": 2}}, "lock_share must be a number above 0 and up to 1,"),
    ],
)
def test_refusals_name_their_cause(start, options, reason):
    with pytest.raises(ValueError, match=reason):
        start(**options)


@pytest.mark.parametrize("ahead", [False, True])
def test_a_save_that_outlasts_the_last_request_fails_no_reset_and_keeps_its_blocks(start, sidecar, ahead):
    extra = {"role": "kv_producer", "timeout": 600}
    engine = start(ahead=ahead, enable_prefix_caching=True, num_gpu_blocks_override=20, extra=extra)
    os.kill(sidecar.pid, signal.SIGSTOP)
    try:
        engine.generate(PROMPT)
        assert engine.llm.reset_prefix_cache()
        engine.llm.sleep()
        engine.llm.wake_up()
        engine.generate(prompt(12 * BLOCK + 1, 1))  # It needs every other block.
    finally:
        os.kill(sidecar.pid, signal.SIGCONT)
    engine.finish()
    assert_nothing_is_held(engine, sidecar)
    assert start().ask(PROMPT).cached == WHOLE


def test_no_save_outlasts_its_step_if_the_engine_may_free_its_memory_at_once(start, sidecar, monkeypatch):
    monkeypatch.setattr(type(current_platform), "is_sleep_mode_available", lambda _: True)
    engine = start(enable_sleep_mode=True, extra={"role": "kv_producer"})
    os.kill(sidecar.pid, signal.SIGSTOP)
    threading.Timer(1, os.kill, (sidecar.pid, signal.SIGCONT)).start()
    engine.generate(PROMPT)
    assert engine.counter("kvside_saved_bytes") == 6 * OBJECT_BYTES


@pytest.mark.parametrize("layers", [["full"], HYBRID])
def test_prefill_to_decode(start, sidecar, neighbour, layers):
    prefill = start(layers=layers, extra={"role": "kv_producer"}, max_num_batched_tokens=50, max_num_seqs=4)
    decode = start(neighbour, layers=layers, extra={"role": "kv_consumer"})
    for length in 2, BLOCK, BLOCK + 1, BLOCK + 2, 100:
        tokens = prompt(length, length)
        assert decode.ask(tokens, 20, prefill.ask(tokens, 1, PREFILL).params).cached == length - 1
    assert decode.counter("kvside_peer_hit_tokens") == decode.counter("kvside_hit_tokens")
    assert decode.counter("kvside_saved_bytes") == decode.counter("kvside_short_handovers") == 0
    assert_nothing_is_held(decode, neighbour)
    assert_nothing_is_held(prefill, sidecar)


def test_a_request_makes_a_peer_only_of_a_node_that_is_allowed(start, sidecar):
    params, port = start().ask(PROMPT, 1, PREFILL).params, sidecar.address.rpartition(":")[2]
    with kvside.Sidecar("32MiB", listen="127.0.0.1:0") as other, other.connect() as client:
        for allowed in {}, {"prefill_peers": [other.address, f"127.0.0.2:{port}"]}:
            assert (
                start(other, extra={"role": "kv_consumer", "timeout": 2, **allowed}).ask(PROMPT, 1, params).cached == 0
            )
            assert client.report("peers")["peers"] == []
        decode = start(other, extra={"prefill_peers": [f"127.0.0.0/30:{port}"]})
        assert decode.ask(PROMPT, 1, params).cached == len(PROMPT) - 1
        assert [each["address"] for each in client.report("peers")["peers"]] == [sidecar.address]


def test_a_decode_engine_waits_for_a_save_that_is_late(start, sidecar):
    prefill, decode = start(), start()
    params = prefill.ask(prompt(len(PROMPT), 1), 1, PREFILL).params
    name = decode.submit(PROMPT, params=params)
    wait_until(lambda: decode.step() or decode.counter("kvside_locks") > 2)
    prefill.ask(PROMPT, 1, PREFILL)
    assert decode.finish()[name].cached == len(PROMPT) - 1


def test_forged_parameters_cost_at_most_a_wait(start):
    engine = start(extra={"timeout": 2})
    params = engine.ask(PROMPT, 1, PREFILL).params
    forgeries = [{"kvside_tokens": each} for each in (None, -1, True, "9", len(PROMPT), len(PROMPT) - 2)]
    for forgery in [*forgeries, {"kvside_cache": "other"}, {"kvside_peer": 1}]:
        assert engine.ask(PROMPT, params=params | forgery).cached == WHOLE
    assert engine.counter("kvside_short_handovers") == 1


@pytest.mark.parametrize("ahead", [False, True])
def test_a_load_that_fails_on_one_rank_stores_nothing_wrong(start, sidecar, ahead):
    engine = start(tensor_parallel_size=2, ahead=ahead)
    longer = PROMPT + prompt(2 * BLOCK, 1)
    engine.ask(PROMPT)
    replace_with_junk(sidecar, "/1of2")
    tokens = engine.ask(longer).tokens
    assert engine.counter("kvside_failed_loads") == 1
    assert engine.ask(longer)[:2] == (tokens, WHOLE + 2 * BLOCK)
    assert engine.counter("kvside_failed_loads") == 1

    replace_with_junk(sidecar, "/1of2", same_size=True)
    with pytest.raises(AssertionError, match="wrong KV"):
        engine.ask(longer)


@pytest.mark.parametrize("is_nested", [False, True])
def test_a_failed_load_is_recomputed_with_no_policy_given(start, sidecar, is_nested):
    assert "kv_load_failure_policy" not in readme_flag()
    inner = {"connectors": [connector(sidecar)]}
    outer = {"kv_connector": "MultiConnector", "kv_role": "kv_both", "kv_connector_extra_config": inner}
    tokens = start().ask(PROMPT).tokens
    engine = start(kv_transfer_config=outer if is_nested else None)
    replace_with_junk(sidecar, "/0of1")
    assert engine.ask(PROMPT).tokens == tokens
    assert engine.counter("kvside_failed_loads") == 1


def test_a_flipped_bit_is_recomputed_and_its_block_stored_again(start, sidecar):
    engine = start()
    tokens = engine.ask(PROMPT).tokens
    flip_a_bit_of_each_block(sidecar, random.Random(0))
    assert engine.ask(PROMPT).tokens == tokens
    assert engine.counter("kvside_failed_loads") == 1
    wait_until(lambda: engine.ask(PROMPT).cached == WHOLE and engine.counter("kvside_loaded_bytes") >= 6 * OBJECT_BYTES)


def test_a_failed_load_removes_only_the_objects_that_are_bad(start, sidecar):
    start(tensor_parallel_size=2).ask(PROMPT)
    engine = start(tensor_parallel_size=2, extra={"role": "kv_consumer"})
    with patch.object(kvside.device.Device, "load", side_effect=kvside.DeadlineError("late")):
        engine.ask(PROMPT)
    assert engine.counter("kvside_failed_loads") == 1
    assert objects(sidecar) == 2 * 6
    assert engine.ask(PROMPT).cached == WHOLE

    replace_with_junk(sidecar, "/1of2")
    engine.ask(PROMPT)
    wait_until(lambda: objects(sidecar) < 2 * 6)
    assert objects(sidecar) == 6


def test_only_an_exception_of_the_forward_pass_stops_its_saves(start, sidecar, monkeypatch):
    def while_handling(call, *arguments):
        try:
            raise MemoryError
        except MemoryError:
            return call(*arguments)

    engine = start()
    assert [while_handling(engine.ask, PROMPT).cached for _ in range(2)] == [0, WHOLE]
    hooks = engine.core.model_executor.workers[0].connector
    monkeypatch.setattr(hooks, "wait_for_save", partial(while_handling, hooks.wait_for_save))
    engine.ask(prompt(WHOLE, 1))
    while_handling(engine.ask, prompt(WHOLE, 2))
    assert objects(sidecar) == 6
    assert_nothing_is_held(engine, sidecar)


def test_a_prefix_whose_loads_all_fail_is_tried_once(start, sidecar, neighbour):
    tokens = start().ask(PROMPT).tokens
    replace_with_junk(sidecar, "/0of1")
    engine = start(neighbour, extra={"role": "kv_consumer"})
    for count in 1, 2:
        assert engine.ask(PROMPT).tokens == tokens
        assert engine.counter("kvside_failed_loads") == count
    assert_nothing_is_held(engine, neighbour)


def test_a_failed_load_of_most_of_the_engines_blocks_does_not_stop_the_engine(start, sidecar):
    """vLLM 0.32 keeps blocks in reserve for the request, so a second load of it would never fit."""
    engine, tokens = start(num_gpu_blocks_override=20), prompt(15 * BLOCK + 1)
    engine.ask(tokens[:-BLOCK], 1)
    with sidecar.connect() as client:
        space = client.namespace(namespaces(client)[0])
        before = set(client.entries(space))
        answer = engine.ask(tokens, 1).tokens
        (last,) = set(client.entries(space)) - before
        client.remove(space, [last.key])
        client.put(space, [last.key], [b"junk"], chained=False)
    assert engine.ask(tokens, 1).tokens == answer
    assert engine.counter("kvside_failed_loads") == 1


def test_a_load_that_overtakes_a_failed_one_does_not_stop_the_engine(start, tmp_path_factory):
    """The failed request waits for its adapter, so that vLLM keeps its reserve while the other comes first."""
    adapters = [LoRARequest(str(each), each, str(tmp_path_factory.mktemp("adapter"))) for each in (1, 2)]
    for each in adapters:
        Path(each.lora_path, "adapter_model.safetensors").write_text(each.lora_name)
    engine = start(num_gpu_blocks_override=20, enable_lora=True, scheduling_policy="priority")
    failing, urgent = (prompt(12 * BLOCK + 1, seed) for seed in range(2))
    engine.ask(failing, 1, adapter=adapters[0])
    engine.ask(urgent, 1)
    with patch.object(kvside.device.Device, "load", side_effect=kvside.DeadlineError("late")):
        engine.submit(failing, 1, adapter=adapters[0])
        next(iter(engine.scheduler.requests.values())).priority = 1
        with patch("kvside.vllm.worker.Worker.end_loads", return_value=KVConnectorTransferResults()):
            wait_until(lambda: engine.step() or engine.counter("kvside_hit_tokens"))
            engine.submit([1], 5 * BLOCK, adapter=adapters[1])
            wait_until(lambda: engine.step() or engine.scheduler.running)
        wait_until(lambda: engine.step() or engine.counter("kvside_failed_loads"))
    name = engine.submit(urgent, 1)
    answers = engine.finish()
    assert (len(answers), answers[name].cached) == (3, 12 * BLOCK)


@pytest.mark.parametrize("layers", [["full"], HYBRID])
def test_vllm_may_shorten_a_hit(start, layers):
    """The windows that were locked are then those of another point."""

    def shortened(request, computed):
        tokens, is_async = match(request, computed)
        return tokens and tokens - 2 * BLOCK, is_async

    engine = start(layers=layers)
    tokens, match = engine.ask(PROMPT).tokens, engine.scheduler.connector.get_num_new_matched_tokens
    engine.scheduler.connector.get_num_new_matched_tokens = shortened
    assert engine.ask(PROMPT)[:2] == (tokens, 0 if layers == HYBRID else WHOLE - 2 * BLOCK)
    assert engine.counter("kvside_loaded_bytes") == (0 if layers == HYBRID else 4 * OBJECT_BYTES // 2)


def test_a_handover_leaves_out_a_block_that_the_window_has_passed(start):
    engine = start(layers=HYBRID)
    with patch("kvside.vllm.scheduler.Scheduler._is_cache_usable", return_value=False):
        engine.submit(PROMPT, 6 * BLOCK, PREFILL)
        for _ in range(5 * BLOCK):
            engine.step()
    engine.finish()
    assert engine.ask(PROMPT, 8, engine.ask(PROMPT, 1, PREFILL).params).cached == len(PROMPT) - 1


def test_the_flag_may_name_the_module_too(start, sidecar):
    start().ask(PROMPT)
    flag = connector(sidecar) | {"kv_connector": "KvsideConnector", "kv_connector_module_path": "kvside.vllm"}
    assert start(kv_transfer_config=flag).ask(PROMPT).cached == WHOLE


def test_engines_on_one_node_share_the_bound_on_their_locks(start, sidecar):
    prompts, share = [[prompt(3 * BLOCK + 15, 100 * engine + seed) for seed in range(40)] for engine in range(3)], 0.002
    engines = [start(num_gpu_blocks_override=20, extra={"lock_share": share}) for _ in prompts]
    for engine, own in zip(engines, prompts, strict=True):
        for each in own:
            engine.ask(each, 1)
        engine.answers.clear()
        for each in own:
            engine.submit(each, 4)
    most, bound = 0, share * stat(sidecar, "bytes_capacity")
    with sidecar.connect(timeout=60) as client:
        while busy := [engine for engine in engines if engine.scheduler.has_requests()]:
            for engine in busy:
                engine.step()
                locks = [each for each in client.report("leases")["leases"] if each["holder"] == "vllm scheduler"]
                most = max(most, sum(each["objects"] for each in locks) * OBJECT_BYTES)
    assert all(answer.cached == 3 * BLOCK for engine in engines for answer in engine.answers.values())
    assert bound / 2 < most <= bound + len(engines) * 3 * OBJECT_BYTES


def test_requests_go_on_uncached_until_the_arena_is_registered(start, sidecar, monkeypatch):
    tokens = start().ask(PROMPT).tokens
    progress, logged = [1 << 30, 4 << 30], []
    monkeypatch.setattr("kvside.vllm.scheduler.UNREADY_SECONDS", 3600)
    monkeypatch.setattr("kvside.device.Device.registration", lambda _: tuple(progress))
    monkeypatch.setattr("kvside.vllm.readiness.log.info", lambda text, *values: logged.append(text % values))
    engine, objects = start(), stat(sidecar, "objects")
    assert engine.ask(PROMPT).tokens == tokens
    assert engine.ask(PROMPT).tokens == tokens
    engine.ask(prompt(3 * BLOCK, seed=1))
    assert engine.counter("kvside_loaded_bytes") == 0 and stat(sidecar, "objects") == objects
    assert (engine.counter("kvside_locks"), engine.counter("kvside_bypassed_requests")) == (1, 2)
    assert_nothing_is_held(engine, sidecar)
    wait_until(lambda: any("1.0 of 4.0 GiB" in line for line in logged))

    progress[0] = progress[1]
    wait_until(lambda: any("registered 4.0 GiB" in line for line in logged))
    engine.ask(prompt(BLOCK, seed=2))
    answer = engine.ask(PROMPT)
    assert (answer.tokens, answer.cached) == (tokens, WHOLE)


def test_a_device_that_cannot_open_is_reported_once(start, sidecar, monkeypatch):
    def refuse(*_):
        attempts.append(1)
        raise kvside.errors.SystemFailedError("no driver")

    attempts, logged = [], []
    monkeypatch.setattr("kvside.vllm.readiness.Device", refuse)
    with pytest.raises(kvside.Error, match="no driver"):
        start()

    monkeypatch.setattr("kvside.vllm.readiness.log.error", lambda text, *values: logged.append(text % values))
    sidecar.stop()
    engine = start(extra={"timeout": 0.5})
    sidecar.start()
    wait_until(lambda: logged)
    for seed in range(3):
        engine.ask(prompt(3 * BLOCK, seed))
    assert len(attempts) == 2 and len(logged) == 1 and "no driver" in logged[0]


def test_a_thousand_requests_wait(start, sidecar, neighbour):
    prompts, share = [prompt(3 * BLOCK + 15, seed) for seed in range(1000)], 0.002
    first = start()
    for each in prompts:
        first.submit(each, 1)
    first.finish()
    engine = start(neighbour, num_gpu_blocks_override=50, extra={"lock_share": share})
    names = [engine.submit(each, 4) for each in prompts]
    requests, choice, aborted, most = list(engine.scheduler.requests.values()), random.Random(1), set(), 0
    with neighbour.connect(timeout=60) as client:
        while engine.scheduler.has_requests():
            engine.step()
            locks = [each for each in client.report("leases")["leases"] if each["holder"] == "vllm scheduler"]
            most = max(most, sum(each["objects"] for each in locks) * OBJECT_BYTES)
            ahead = [name for name in names if name not in engine.answers and name not in aborted][:30]
            if ahead and choice.random() < 0.2:
                aborted.add(name := choice.choice(ahead))
                engine.engine.abort_request([name])
            if engine.scheduler.running and choice.random() < 0.1:  # How often vLLM does it depends on timing.
                engine.scheduler._preempt_request(engine.scheduler.running.pop(), 0)
    preemptions, bound = sum(each.num_preemptions for each in requests), share * stat(neighbour, "bytes_capacity")
    assert preemptions > 10 and len(aborted) > 10
    assert engine.answers.keys() == set(names) - aborted
    assert all(answer.cached == 3 * BLOCK for answer in engine.answers.values())
    assert engine.counter("kvside_locks") <= len(prompts) + preemptions
    assert bound / 2 < most <= bound
    assert_nothing_is_held(engine, neighbour)


@pytest.mark.parametrize("frozen", ["own", "peer"])
def test_a_frozen_sidecar_does_not_stop_running_requests(start, sidecar, neighbour, frozen):
    start().ask(PROMPT)
    engine = start(neighbour, extra={"timeout": 600, "peer_timeout": 600})
    running = engine.submit(prompt(5, 1), 50)
    engine.step()
    os.kill(pid := (neighbour if frozen == "own" else sidecar).pid, signal.SIGSTOP)
    waiting = engine.submit(PROMPT)
    wait_until(lambda: engine.step() or running in engine.answers)
    assert waiting not in engine.answers
    os.kill(pid, signal.SIGCONT)
    assert engine.finish()[waiting].cached == WHOLE


def test_searches_do_not_wait_for_a_frozen_sidecar_one_after_the_other(start, sidecar):
    def freeze():
        os.kill(sidecar.pid, signal.SIGSTOP)
        os.waitpid(sidecar.pid, os.WUNTRACED)

    def search(self):
        hit = run(self)
        searched.wait(240)
        return hit

    start().ask(PROMPT)
    engine, run = start(extra={"timeout": 5}), Search.run
    engine.scheduler.connector._scheduler._locks.session.ask(kvside.Client.ping).result()
    searched = threading.Barrier(8, freeze)
    with (
        patch.object(Search, "run", search),
        patch.object(kvside.Client, "lock", autospec=True, side_effect=kvside.Client.lock) as lock,
        patch.object(kvside.Client, "report", autospec=True, side_effect=kvside.Client.report) as report,
    ):
        for _ in range(searched.parties):
            engine.submit(PROMPT, 1)
        try:
            assert len(engine.finish()) == searched.parties
            # The second may begin before the first has told the session.
            assert 1 <= lock.call_count + report.call_count <= 2
        finally:
            os.kill(sidecar.pid, signal.SIGCONT)


def test_an_engine_starts_before_its_sidecar(start, sidecar):
    sidecar.stop()
    engine = start(extra={"timeout": 2})
    assert [engine.ask(PROMPT).cached for _ in range(2)] == [0, 0]
    assert engine.counter("kvside_bypassed_requests") == 2
    sidecar.start()
    wait_until(lambda: engine.ask(PROMPT).cached == WHOLE)
