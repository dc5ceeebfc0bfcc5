"""Whole SGLang servers with tiny random models. Each answer must be the one that transformers gives with no cache."""

import base64
import copy
import inspect
import itertools
import json
import pickle
import random
import re
import shutil
import socket
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager

import pytest
import torch
import transformers
from conftest import objects, stat, wait_until
from safetensors.torch import save_file
from sglang_server import Server, storage_config

# isort: split
from sglang.srt.managers.scheduler import Scheduler
from sglang.srt.mem_cache.hicache_storage import HiCacheStorage
from sglang.srt.utils import init_custom_process_group

import kvside
from kvside.sglang import watch

TINY = dict(vocab_size=256, hidden_size=64, intermediate_size=64, num_hidden_layers=2, initializer_range=0.3)
HIT = 56  # All whole pages of a prompt.
_seeds = itertools.count()


def new_prompt():
    return random.Random(next(_seeds)).choices(range(3, 256), k=HIT + 1)


class Weights:
    def __init__(self, folder, seed, change=lambda _: None, **settings):
        torch.manual_seed(seed)
        config = transformers.LlamaConfig(**TINY, num_attention_heads=4, num_key_value_heads=2, **settings)
        self.folder, self.model = folder, transformers.LlamaForCausalLM(config).eval().requires_grad_(False)
        change(self.model)
        self.model.save_pretrained(folder)

    def answer(self, prompt):
        tokens = list(prompt)
        for _ in range(8):
            tokens.append(self.model(torch.tensor([tokens]), use_cache=False).logits[0, -1].argmax().item())
        return tokens[len(prompt) :]


@pytest.fixture(scope="module")
def weights(tmp_path_factory):
    torch.set_num_threads(1)
    return [Weights(tmp_path_factory.mktemp("model"), seed) for seed in range(3)]


def hit(server, weights, prompt, **more):
    """Checks the answer, and gives the tokens that came from kvside. It flushes, so the next hit is kvside's too."""
    answer, stored = server.generate(prompt, **more)
    assert answer == weights.answer(prompt)
    server.flush()
    return stored


@contextmanager
def update_session(server):
    assert server.call("begin_weight_update")
    yield
    assert server.call("end_weight_update")


def from_disk(server, weights, **more):
    assert server.call("update_weights_from_disk", model_path=str(weights.folder), **more)


def from_tensors(server, weights, **more):
    with update_session(server):
        for each in weights.model.state_dict().items():
            packed = base64.b64encode(pickle.dumps([each])).decode()
            assert server.call("update_weights_from_tensor", serialized_named_tensors=[packed], **more)


def from_a_trainer(server, weights, **more):
    with socket.create_server(("127.0.0.1", 0)) as free:
        port = free.getsockname()[1]
    group, tensors = {"group_name": f"trainer-{port}", "backend": "gloo", "world_size": 2}, weights.model.state_dict()
    forms = {
        "names": list(tensors),
        "dtypes": ["float32"] * len(tensors),
        "shapes": [*map(list, map(torch.Tensor.size, tensors.values()))],
    }
    with ThreadPoolExecutor(1) as pool:
        address = {"master_address": "127.0.0.1", "master_port": port, "rank_offset": 1}
        joined = pool.submit(server.call, "init_weights_update_group", **address, **group)
        trainer = init_custom_process_group(init_method=f"tcp://127.0.0.1:{port}", rank=0, **group)
        assert joined.result()
        with update_session(server):
            done = pool.submit(
                server.call, "update_weights_from_distributed", group_name=group["group_name"], **forms, **more
            )
            for each in tensors.values():
                trainer.broadcast([each]).wait()
            assert done.result()


def from_ipc(server, weights, **more):
    assert server.call("update_weights_from_ipc", zmq_handles={"": str(weights.folder / "model.safetensors")}, **more)


ROUTES = [from_disk, from_tensors, from_a_trainer, from_ipc]


class TestTwoNodes:
    @pytest.fixture(scope="class")
    def running(self, weights, tmp_path_factory):
        """The second server has the weights under another path, with another end token and a stray file."""
        elsewhere = Weights(tmp_path_factory.mktemp("copy"), 0, eos_token_id=7).folder
        (elsewhere / "training_args.bin").write_text("stray")
        with (
            kvside.Sidecar("32MiB", listen="127.0.0.1:0") as first,
            kvside.Sidecar("32MiB", listen="127.0.0.1:0", peers=[first.address], flags=["--peer-timeout=20"]) as second,
            Server(first, weights[0].folder) as trained,
            Server(second, elsewhere, "--max-running-requests=3") as other,
        ):
            yield trained, other

    @pytest.fixture
    def servers(self, running, weights):
        yield running
        for each in running:
            from_disk(each, weights[0], weight_version="default")

    def test_a_flush_a_pause_or_harmless_changes_keep_the_cache(self, servers, weights):
        (first, second), prompt = servers, new_prompt()
        assert [hit(each, weights[0], prompt) for each in (first, first, second)] == [0, HIT, HIT]
        assert first.call("pause_generation", mode="in_place") and first.call("continue_generation")
        assert hit(first, weights[0], prompt) == HIT

    @pytest.mark.parametrize("update", ROUTES)
    def test_an_update_misses_and_engines_that_took_it_share_again(self, servers, weights, update):
        (trained, other), old, new = servers, new_prompt(), new_prompt()
        assert hit(trained, weights[0], old) == 0
        update(trained, weights[1])
        assert [hit(trained, weights[1], each) for each in (old, new, new)] == [0, 0, HIT]
        assert [hit(other, weights[0], each) for each in (old, new)] == [HIT, 0]
        from_disk(other, weights[1])
        assert hit(other, weights[1], new) == HIT

    @pytest.mark.parametrize("update", ROUTES)
    def test_after_an_update_with_no_flush_nothing_is_stored_until_one(self, servers, weights, update):
        (trained, other), prompt = servers, new_prompt()
        trained.generate(prompt)
        update(trained, weights[2], flush_cache=False)
        longer = prompt + new_prompt()
        assert trained.generate(longer)[0] != weights[2].answer(longer)  # SGLang itself goes on with the old prefix.
        trained.flush()
        assert [hit(trained, weights[2], longer) for _ in range(2)] == [0, 2 * HIT]
        assert hit(other, weights[0], longer) <= HIT

    def test_weights_that_change_and_change_back_leave_no_trace(self, servers, weights):
        (trained, other), prompt = servers, new_prompt()
        from_disk(trained, weights[1], flush_cache=False)
        trained.generate(prompt)
        from_disk(trained, weights[0], flush_cache=False)
        trained.generate(longer := prompt + new_prompt())
        trained.flush()
        assert [hit(each, weights[0], prompt) for each in (trained, other)] == [0, HIT]
        assert hit(other, weights[0], longer) == HIT

    def test_the_weight_version_counts(self, servers, weights):
        (first, second), prompt = servers, new_prompt()
        assert hit(first, weights[0], prompt) == 0
        assert first.call("update_weight_version", new_version="2")
        assert hit(first, weights[0], prompt) == 0
        from_disk(second, weights[0], weight_version="2")
        assert hit(second, weights[0], prompt) == HIT

    def test_seeded_requests_and_updates_give_the_uncached_answers(self, servers, weights):
        rng, prompts, loaded, hits = random.Random(14), [new_prompt() for _ in range(3)], [0, 0], 0
        for _ in range(30):
            which = rng.randrange(2)
            server = servers[which]
            if rng.random() < 0.4:
                server.generate(rng.choice(prompts))
                loaded[which] = rng.randrange(2)
                rng.choice([from_disk, from_ipc])(server, weights[loaded[which]], flush_cache=False)
                server.generate(rng.choice(prompts) + prompts[0][:9])
                server.flush()
            hits += hit(server, weights[loaded[which]], rng.choice(prompts) + prompts[0][: rng.choice([0, 9])])
        assert hits > 10 * HIT

    def test_a_cleared_cache_does_not_come_back_from_the_peer(self, servers, weights):
        (first, second), prompt = servers, new_prompt()
        assert first.call("update_weight_version", new_version="cleared")
        assert second.call("update_weight_version", new_version="cleared")
        assert [hit(each, weights[0], prompt) for each in (first, second)] == [0, HIT]
        assert second.call("hicache/storage-backend/clear")
        assert [hit(each, weights[0], prompt) for each in (second, second, first)] == [0, HIT, HIT]


def test_each_request_of_this_sglang_is_classified():
    may_change_the_weights = """
        UpdateWeightFromDiskReqInput UpdateWeightsFromTensorReqInput UpdateWeightsFromDistributedReqInput RpcReqInput
        UpdateWeightsFromIPCReqInput PluginWeightUpdateReqInput BeginWeightUpdateReqInput EndWeightUpdateReqInput
        ReleaseMemoryOccupationReqInput ResumeMemoryOccupationReqInput CheckWeightsReqInput
        PdRoleSwitchReqInput ScaleElasticEPReqInput DumperControlReqInput
    """.split()
    kinds = set(re.findall(r"\b(\w+Req(?:Input)?),", inspect.getsource(Scheduler.init_request_dispatcher)))
    others = kinds - watch.WORK - watch.HARMLESS_REQUESTS - watch.CALL_FOR_A_CHECK - {"ClearHiCacheReqInput"}
    assert others and others == kinds.intersection(may_change_the_weights)


def test_other_weights_under_one_path_and_a_rope_override_miss(sidecar, weights, tmp_path):
    prompt, rope = new_prompt(), {"rope_parameters": {"rope_type": "default", "rope_theta": 100.0}}
    for loaded, flags in [
        (weights[0], []),
        (weights[1], []),
        (Weights(tmp_path / "rope", 1, **copy.deepcopy(rope)), ["--json-model-override-args", json.dumps(rope)]),
    ]:
        shutil.copytree((weights[1] if flags else loaded).folder, tmp_path / "model", dirs_exist_ok=True)
        with Server(sidecar, tmp_path / "model", *flags) as server:
            assert [hit(server, loaded, prompt) for _ in range(2)] == [0, HIT]


@pytest.mark.parametrize("flag", ["--tp-size=2", "--pp-size=2"])
def test_an_update_of_one_rank_renames_the_pages_of_all(sidecar, weights, tmp_path, flag):
    def change_one_rank(model):
        model.model.layers[0].mlp.up_proj.weight[32:].neg_()

    changed, prompt = Weights(tmp_path, 0, change_one_rank), new_prompt()
    with Server(sidecar, weights[0].folder, flag) as server:
        assert [hit(server, weights[0], prompt) for _ in range(2)] == [0, HIT]
        from_disk(server, changed)
        assert [hit(server, changed, prompt) for _ in range(2)] == [0, HIT]


def adapter(folder, seed):
    """Writes a LoRA adapter, and gives the weights that have it merged."""
    name, generator = "model.layers.0.mlp.down_proj", torch.Generator().manual_seed(seed)
    down, up = (torch.randn(shape, generator=generator) / 2 for shape in [(8, 64), (64, 8)])
    merged = Weights(folder / "merged", 0, lambda model: model.get_submodule(name).weight.add_(up @ down))
    config = {"peft_type": "LORA", "r": 8, "lora_alpha": 8, "target_modules": ["down_proj"]}
    (folder / "adapter_config.json").write_text(json.dumps(config))
    tensors = {f"base_model.model.{name}.lora_{side}.weight": each for side, each in zip("AB", (down, up), strict=True)}
    save_file(tensors, folder / "adapter_model.safetensors")
    return merged


def test_another_adapter_under_the_same_name_and_path_misses(sidecar, weights, tmp_path):
    prompt, flags = new_prompt(), ["--lora-backend=torch_native", "--lora-paths", f"tuned={tmp_path}"]
    for seed, first_hit in (1, 0), (2, 0), (1, HIT):
        merged = adapter(tmp_path, seed)
        with Server(sidecar, weights[0].folder, *flags) as server:
            assert [hit(server, merged, prompt, lora_path="tuned") for _ in range(2)] == [first_hit, HIT]
            assert hit(server, weights[0], prompt) == first_hit
            assert server.call("unload_lora_adapter", lora_name="tuned")
            merged = adapter(tmp_path, 3)
            assert server.call("load_lora_adapter", lora_name="tuned", lora_path=str(tmp_path))
            assert [hit(server, merged, prompt, lora_path="tuned") for _ in range(2)] == [0, HIT]


def test_a_backend_that_is_attached_later_shares_after_a_flush(sidecar, weights):
    prompt, attach = new_prompt(), {"hicache_storage_backend_extra_config_json": storage_config(sidecar)}
    with Server(None, weights[0].folder) as server:
        server.generate(prompt)
        from_disk(server, weights[1], flush_cache=False)
        assert server.call("hicache/storage-backend", "PUT", hicache_storage_backend="dynamic", **attach)
        server.generate(prompt + new_prompt())
        server.flush()
        assert objects(sidecar, "sglang/") == 0
        assert [hit(server, weights[1], prompt) for _ in range(2)] == [0, HIT]


def test_weights_outside_the_tensors_go_by_their_files_until_an_update(sidecar, weights):
    prompt, hiding = new_prompt(), f"--kt-weight-path={weights[0].folder}"
    with Server(sidecar, weights[0].folder, hiding) as server:
        assert [hit(server, weights[0], prompt) for _ in range(2)] == [0, HIT]
        from_disk(server, weights[1])
        assert [hit(server, weights[1], prompt) for _ in range(2)] == [0, 0]
    with pytest.raises(ChildProcessError), Server(sidecar, weights[0].folder, hiding, "--load-format=dummy"):
        pass
    with Server(sidecar, weights[0].folder, hiding, "--load-format=dummy", model_id="random") as server:
        assert server.generate(prompt)[1] == 0


@pytest.mark.parametrize("is_hidden", [False, True])
def test_a_write_in_place_shows_at_the_flush(sidecar, weights, is_hidden):
    prompt, folder = new_prompt(), weights[0].folder
    with Server(sidecar, folder, *[f"--kt-weight-path={folder}"] * is_hidden) as server:
        assert [hit(server, weights[0], prompt) for _ in range(2)] == [0, HIT]
        shutil.copy(weights[1].folder / "model.safetensors", folder.with_suffix(".next"))
        server.flush()
        assert [hit(server, weights[1], prompt) for _ in range(2)] == [0, 0 if is_hidden else HIT]


def test_hidden_weights_in_files_that_are_newer_than_the_engine_need_a_name(sidecar, weights, tmp_path):
    folder = shutil.copytree(weights[0].folder, tmp_path / "model")
    server = Server(sidecar, folder, f"--kt-weight-path={folder}")
    with pytest.raises(ChildProcessError), ThreadPoolExecutor(1) as pool:
        pool.submit(wait_until, lambda: (folder / "model.safetensors").touch() or not server.process.is_alive())
        with server:
            pass


@pytest.mark.skipif(not hasattr(HiCacheStorage, "consumes_kv_hints"), reason="this SGLang shows its storage no hints")
def test_hints_retain_release_and_invalidate_a_conversation_and_name_its_source(sidecar, weights):
    def hint(kind, **payload):
        action = {"action_id": "1", "action_type": kind, "action_version": "1.0", "payload": payload}
        return {"kv_hints": {"protocol_version": "0.1", "message_id": str(next(_seeds)), "actions": [action]}}

    def retained_and_used():
        with sidecar.connect(timeout=60) as client:
            (row,) = (each for each in client.report("namespaces")["namespaces"] if each["name"].startswith("sglang"))
        return row["bytes_retained"], row["bytes_used"]

    prompt = new_prompt()
    with Server(sidecar, weights[0].folder, trust_requests=True) as server:
        assert hit(server, weights[0], prompt, session_id="chat", **hint("cpu.retain")) == 0
        retained, used = retained_and_used()
        assert retained == used > 0
        with (
            kvside.Sidecar("32MiB", listen="127.0.0.1:0") as node,
            Server(node, weights[0].folder, prefill_peers=[sidecar.address]) as other,
        ):
            fetch = hint("kv.fetch", source_control_endpoint=f"tcp://{sidecar.address}")
            assert hit(other, weights[0], prompt, **fetch) == HIT
            assert hit(other, weights[0], prompt, **hint("cpu.retain", lease_id="chat")) == HIT
            hit(other, weights[0], [5], **hint("cpu.invalidate", lease_id="chat"))
            wait_until(lambda: stat(node, "retentions") == 0)
            assert objects(node, "sglang") >= HIT // 4
        hit(server, weights[0], [5], session_id="chat", **hint("cpu.release"))
        wait_until(lambda: retained_and_used()[0] == 0)
        assert hit(server, weights[0], prompt, **hint("cpu.retain", lease_id="chat")) == HIT
        assert hit(server, weights[0], prompt, **hint("cpu.invalidate", lease_id="chat")) == 0
