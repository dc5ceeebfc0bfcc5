"""Weights and adapters that change while an engine runs. The workers of vllm_oracle.py fail on any wrong KV."""

import os
import shutil
import signal
from types import SimpleNamespace

import psutil
import pytest
import torch
from conftest import wait_until
from vllm.lora.request import LoRARequest
from vllm.multimodal.inputs import MultiModalFeatureSpec, PlaceholderRange
from vllm.v1.request import Request
from vllm_engine import Router, objects
from vllm_fixtures import PROMPT, WHOLE, assert_nothing_is_held, prompt
from vllm_oracle import BLOCK, Worker, weights

from kvside.vllm.ledger import SOURCES_MAX, Ledger
from kvside.vllm.tripwire import Tripwire

pytest_plugins = ["vllm_fixtures"]

OTHER = prompt(len(PROMPT), 1)


@pytest.fixture
def trained(model, tmp_path_factory):
    """It differs in one byte, which no sample meets."""
    folder = shutil.copytree(model, tmp_path_factory.mktemp("trained") / "model")
    (folder / "model.safetensors").write_text("fIrst")
    return folder


def workers(engine):
    return engine.core.model_executor.workers


def write_directly(engine, folder):
    for worker in workers(engine):
        worker.model.weight.data.copy_(weights(folder))


def replace_directly(engine, folder):
    for worker in workers(engine):
        worker.model.weight = torch.nn.Parameter(weights(folder), requires_grad=False)


UPDATES = {
    "reload": lambda engine, new: engine.llm.collective_rpc("reload_weights", kwargs={"weights_path": new}),
    "apply": lambda engine, new: engine.llm.apply_model(lambda model: model.weight.data.copy_(weights(new))),
    "callable": lambda engine, new: engine.llm.collective_rpc(lambda worker: worker.reload_weights(new)),
    "write": write_directly,
    "replace": replace_directly,
}


@pytest.mark.parametrize(
    ("route", "options"),
    [
        *((route, {}) for route in UPDATES),
        ("reload", {"extra": {"model_id": "fixed"}}),
        ("write", {"ahead": True, "tensor_parallel_size": 2}),
    ],
    ids=str,
)
def test_an_update_is_followed_with_no_reset(start, model, trained, route, options):
    engine = start(**options)
    engine.ask(PROMPT)
    UPDATES[route](engine, trained)
    assert [engine.ask(each).cached for each in (PROMPT, OTHER, PROMPT)] == [0, 0, WHOLE]
    assert start(model=trained, **options).ask(OTHER).cached == WHOLE
    UPDATES[route](engine, model)
    assert [engine.ask(each).cached for each in (PROMPT, OTHER)] == [WHOLE, 0]


def test_an_update_of_one_rank_renames_every_shard(start, sidecar, trained):
    engine = start(tensor_parallel_size=2)
    engine.ask(PROMPT)
    engine.llm.collective_rpc(lambda worker: worker.rank == 1 and worker.reload_weights(trained))
    assert [engine.ask(PROMPT).cached for _ in range(2)] == [0, WHOLE]
    assert objects(sidecar) == 2 * 2 * 6


def test_a_write_that_torch_does_not_see_shows_in_the_sample_or_at_the_reset(start):
    """As another process makes, which shares the memory."""
    engine = start()
    memory = workers(engine)[0].model.weight.numpy()
    engine.ask(PROMPT)
    memory += 1
    assert [engine.ask(PROMPT).cached for _ in range(2)] == [0, WHOLE]
    memory[1] += 1
    assert engine.llm.reset_prefix_cache()
    assert [engine.ask(PROMPT).cached for _ in range(2)] == [0, WHOLE]


def prefill(engine):
    """Steps only until the first token, since further steps would soon save another block."""
    wait_until(lambda: engine.step() or any(each.num_output_tokens for each in engine.scheduler.running))


@pytest.mark.parametrize("ahead", [False, True])
def test_what_builds_on_old_kv_is_stored_under_no_name(start, sidecar, trained, ahead):
    longer = PROMPT + prompt(3 * BLOCK, 2)
    start(model=trained).ask(longer, 1)
    engine = start(enable_prefix_caching=True, ahead=ahead)
    engine.submit(PROMPT, 3 * BLOCK)
    prefill(engine)
    wait_until(lambda: objects(sidecar) == 9 + 6)
    UPDATES["reload"](engine, trained)
    engine.core.model_executor.may_be_stale = True
    assert not engine.llm.reset_prefix_cache()  # vLLM keeps the blocks of a running request.
    engine.finish()
    engine.ask(longer, 2 * BLOCK)  # It hits vLLM's own cache.
    assert objects(sidecar) == 9 + 6 and engine.counter("kvside_hit_tokens") == 0

    engine.core.model_executor.may_be_stale = False
    engine.ask(OTHER, 1)  # It hits nothing there.
    assert objects(sidecar) == 9 + 6 + 6
    assert engine.llm.reset_prefix_cache()
    assert engine.ask(longer).cached == 9 * BLOCK
    engine.ask(longer + prompt(BLOCK, 3), 1)
    assert objects(sidecar) == 9 + 6 + 6 + 1


def test_a_request_that_starts_again_is_cached_under_the_new_weights(start, trained):
    engine = start(enable_prefix_caching=True)
    name = engine.submit(PROMPT, 3 * BLOCK)
    wait_until(lambda: engine.step() or engine.counter("kvside_saved_bytes"))
    UPDATES["reload"](engine, trained)
    assert engine.llm.reset_prefix_cache(reset_running_requests=True)
    tokens = engine.finish()[name].tokens
    assert start(model=trained).ask(PROMPT + tokens).cached == WHOLE + 3 * BLOCK


@pytest.mark.parametrize("moment", ["lock", "load"])
def test_an_update_overtakes_a_hit(start, sidecar, trained, moment):
    engine = start(extra={"timeout": 600})
    engine.ask(PROMPT)
    name, hooks = engine.submit(PROMPT), engine.scheduler.connector
    if moment == "load":
        (request,) = engine.scheduler.requests.values()
        wait_until(lambda: hooks.get_num_new_matched_tokens(request, 0)[0])
    os.kill(sidecar.pid, signal.SIGSTOP)
    try:
        engine.step()
    finally:
        os.kill(sidecar.pid, signal.SIGCONT)
    UPDATES["reload"](engine, trained)
    assert name in engine.finish()
    assert engine.counter("kvside_failed_loads") == (moment == "load")
    assert engine.ask(PROMPT).cached == WHOLE
    assert_nothing_is_held(engine, sidecar)


def test_nothing_is_cached_while_an_update_is_under_way(start, sidecar):
    engine = start()
    engine.ask(PROMPT)
    for is_active, hits in (True, [0, 0, 0]), (False, [WHOLE, 0, WHOLE]):
        engine.llm.collective_rpc(lambda worker: setattr(worker, "_weight_update_active", is_active))
        assert [engine.ask(each).cached for each in (PROMPT, OTHER, OTHER)] == hits


def test_sleeps_pauses_and_resets_keep_the_cache(start, sidecar, model):
    engine = start(enable_prefix_caching=True)
    llm, core = engine.llm, engine.core
    engine.ask(PROMPT)
    for event in (
        lambda: (llm.sleep(1), llm.wake_up()),
        lambda: (llm.sleep(2), llm.wake_up(), UPDATES["reload"](engine, model)),
        lambda: (core.pause_scheduler(), core.resume_scheduler()),
        lambda: llm.reset_prefix_cache(reset_connector=True),
        lambda: (llm.apply_model(repr), llm.reset_prefix_cache()),
    ):
        before = engine.counter("kvside_hit_tokens")
        event()
        engine.ask(PROMPT)
        assert engine.counter("kvside_hit_tokens") == before + WHOLE
    llm.sleep(2), llm.wake_up()  # With no weights.
    assert engine.ask(PROMPT).cached == 0


def test_cache_tensors_that_are_registered_again_keep_the_name(start, trained):
    engine = start()
    (worker,) = workers(engine)
    worker.connector.register_kv_caches(worker.tensors)
    assert [engine.ask(PROMPT).cached for _ in range(2)] == [0, WHOLE]
    UPDATES["reload"](engine, trained)
    assert [engine.ask(PROMPT).cached for _ in range(2)] == [0, WHOLE]


def test_the_weights_are_read_only_when_they_are_in_doubt(start, monkeypatch):
    engine = start(enable_lora=True)
    monkeypatch.setattr("kvside.vllm.weights.digest_tensors", lambda _: pytest.fail("it read the weights"))
    engine.ask(PROMPT)
    engine.llm.llm_engine.reset_mm_cache()
    assert engine.ask(PROMPT).cached == WHOLE


def test_events_move_to_the_new_weights(start, trained, tmp_path):
    router = Router(tmp_path)
    engine = start(kv_events_config=router.config)
    engine.ask(PROMPT)
    wait_until(lambda: len(router.blocks()) == 6, 60)
    UPDATES["reload"](engine, trained)
    engine.ask(OTHER[: 2 * BLOCK + 1])
    wait_until(lambda: [each for block in router.blocks() for each in block.token_ids] == OTHER[: 2 * BLOCK], 60)


def test_images_wait_for_a_reset_of_the_encoders_cache(start, sidecar, trained, monkeypatch):
    """vLLM keeps what the old weights made of an image, also through a reset of its prefix cache."""

    def stored_by(tokens):
        before = objects(sidecar)
        engine.submit(tokens, 1)
        (request,) = engine.scheduler.requests.values()
        request.mm_features = [MultiModalFeatureSpec(None, "image", "cat", PlaceholderRange(1, 2))]
        engine.finish()
        return objects(sidecar) - before

    monkeypatch.setattr(Request, "has_encoder_inputs", False)  # The oracle has no encoder to schedule.
    engine = start()
    assert stored_by(PROMPT) == 6
    UPDATES["reload"](engine, trained)
    assert engine.llm.reset_prefix_cache()
    assert stored_by(PROMPT) == 0
    engine.core.reset_encoder_cache()
    assert stored_by(PROMPT) == 6


@pytest.fixture
def hidden(monkeypatch):
    """A linear layer whose weights only its kernel has, in a process that began after the files were written."""
    layer = torch.nn.Module()
    layer.quant_method, layer.input_size, layer.output_size = "packed", 64, 64
    monkeypatch.setattr(Worker, "get_model", lambda _: layer)
    process = SimpleNamespace(began=float("inf"))
    monkeypatch.setattr(psutil.Process, "create_time", lambda _: process.began)
    return process


def test_hidden_weights_go_by_their_files_until_an_update(start, hidden, trained):
    start().ask(PROMPT)
    assert start(model=trained).ask(PROMPT).cached == 0
    engine = start()
    engine.llm.sleep(1), engine.llm.wake_up()
    assert engine.ask(PROMPT).cached == WHOLE
    UPDATES["reload"](engine, trained)
    assert [engine.ask(PROMPT).cached for _ in range(2)] == [0, WHOLE]


@pytest.mark.parametrize("resets", [False, True])
def test_a_write_by_another_process_ends_the_sharing_of_hidden_weights(start, hidden, monkeypatch, resets):
    packed = Worker.get_model(None)
    monkeypatch.setattr(Worker, "get_model", lambda worker: torch.nn.Sequential(packed, worker.model))
    engine = start()
    engine.ask(PROMPT)
    assert engine.llm.reset_prefix_cache() and engine.ask(PROMPT).cached == WHOLE
    workers(engine)[0].model.weight.numpy()[1 if resets else slice(None)] += 1
    assert not resets or engine.llm.reset_prefix_cache()
    assert [engine.ask(each).cached for each in (PROMPT, OTHER)] == [0, 0]
    assert start().ask(OTHER).cached == 0


def test_hidden_weights_in_files_that_are_newer_than_the_engine_need_a_name(start, hidden):
    hidden.began = 0
    assert [start().ask(PROMPT).cached for _ in range(2)] == [0, 0]
    assert [start(extra={"model_id": "named"}).ask(PROMPT).cached for _ in range(2)] == [0, WHOLE]


@pytest.fixture
def adapter(tmp_path_factory):
    """Writes a version of one adapter in place, and gives a request for it."""
    path = tmp_path_factory.mktemp("adapter")

    def write(text, **options):
        (path / "adapter_model.safetensors").write_text(text)
        return LoRARequest("tuned", 1, str(path), **options)

    return write


def test_an_adapter_goes_by_what_the_workers_hold(start, adapter):
    engine, tuned = start(enable_lora=True, tensor_parallel_size=2), adapter("first")
    assert [engine.ask(PROMPT, adapter=each).cached for each in (None, tuned, tuned)] == [0, 0, WHOLE]
    adapter("other")
    assert engine.ask(PROMPT, adapter=tuned).cached == WHOLE  # vLLM has not read it again.
    engine.engine.add_lora(adapter("other", load_inplace=True))
    assert [engine.ask(each, adapter=tuned).cached for each in (PROMPT, OTHER, PROMPT)] == [0, 0, WHOLE]
    assert engine.ask(PROMPT, adapter=adapter("first", load_inplace=True)).cached == WHOLE
    assert start(enable_lora=True, tensor_parallel_size=2).ask(OTHER, adapter=adapter("other")).cached == WHOLE


@pytest.mark.parametrize("ahead", [False, True])
def test_an_adapter_that_vllm_reads_again_under_a_running_request(start, sidecar, adapter, ahead):
    engine = start(enable_lora=True, enable_prefix_caching=True, ahead=ahead)
    engine.submit(PROMPT, 3 * BLOCK, adapter=adapter("first", load_inplace=True))
    prefill(engine)
    wait_until(lambda: objects(sidecar) == 6)
    engine.core.model_executor.may_be_stale = True
    adapter("other")
    engine.step()
    tuned = adapter("first")
    (answer,) = engine.finish().values()
    engine.ask(PROMPT + answer.tokens + prompt(BLOCK), adapter=tuned)  # It hits vLLM's own cache.
    assert objects(sidecar) == 6


def test_an_adapter_that_is_replaced_while_its_request_waits(start, sidecar, adapter):
    tuned = adapter("first")
    start(enable_lora=True).ask(PROMPT, adapter=tuned)
    for tokens in PROMPT, OTHER:
        engine = start(enable_lora=True)
        engine.submit(tokens, adapter=adapter("first"))
        (request,) = engine.scheduler.requests.values()
        wait_until(lambda: engine.scheduler.connector.get_num_new_matched_tokens(request, 0)[0] is not None)
        adapter("other")
        engine.finish()
    assert start(enable_lora=True).ask(OTHER, adapter=adapter("first")).cached == 0


@pytest.mark.parametrize("route", ["call", "directly"])
def test_an_adapter_that_is_written_in_memory_goes_uncached_until_it_is_read_again(start, adapter, route):
    def write(worker):
        worker.model_runner.lora_manager.slot.data[9] += 1

    engine, tuned = start(enable_lora=True), adapter("first")
    engine.ask(PROMPT, adapter=tuned)
    engine.llm.apply_model(repr)
    assert engine.ask(PROMPT, adapter=tuned).cached == WHOLE
    engine.llm.collective_rpc(write) if route == "call" else write(workers(engine)[0])
    assert [engine.ask(each, adapter=tuned).cached for each in (PROMPT, OTHER, OTHER)] == [0, 0, 0]
    engine.engine.add_lora(adapter("first", load_inplace=True))
    assert [engine.ask(each, adapter=tuned).cached for each in (PROMPT, OTHER)] == [WHOLE, 0]


def test_a_deep_sleep_takes_the_name_of_an_adapter_along_with_its_tensors(start, model, adapter):
    engine, tuned = start(enable_lora=True), adapter("first")
    engine.ask(PROMPT, adapter=tuned)
    engine.llm.sleep(2), engine.llm.wake_up(), UPDATES["callable"](engine, model)
    assert [engine.ask(each, adapter=tuned).cached for each in (PROMPT, OTHER)] == [0, 0]
    assert [start(enable_lora=True).ask(each, adapter=tuned).cached for each in (PROMPT, OTHER)] == [WHOLE, 0]


def test_a_tripwire_moves_no_memory_and_lets_readers_pass():
    holder = {"own": torch.ones(8), "foreign": torch.frombuffer(bytearray(8), dtype=torch.uint8)}
    wire, alias, address = Tripwire((holder, key) for key in holder), holder["own"].data, holder["own"].data_ptr()
    for touch, is_write in (alias.sum, False), (alias[3:4].zero_, True), (tuple, False):
        wire.arm()
        touch()
        assert wire.disarm() == is_write
        assert not torch._C._is_cow_tensor(alias) and alias.data_ptr() == address


def test_a_full_ledger_trusts_no_new_source():
    ledger = Ledger()
    for source in range(SOURCES_MAX + 1):
        ledger.note(source, "old")
    assert ledger.has_only(0, "old") and not ledger.has_only(SOURCES_MAX, "new")
    ledger.clear()
    assert ledger.has_only(SOURCES_MAX, "new")
