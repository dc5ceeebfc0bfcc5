"""Real routers and agents before two real `vllm serve`, each on a sidecar with a disk.

vLLM's publisher and Dynamo's indexer listen on every interface, so tools/test-engines gives this a network of its own.
"""

import hashlib
import itertools
import json
import os
import random
import subprocess
import time
from collections import Counter
from contextlib import ExitStack
from pathlib import Path
from types import SimpleNamespace

import pytest
import tokenizers
import transformers
from conftest import stat, wait_until
from vllm import SamplingParams
from vllm.utils.hashing import sha256
from vllm.v1.core.kv_cache_utils import get_request_block_hasher, init_none_hash, maybe_convert_block_hash
from vllm.v1.request import Request
from vllm_engine import BLOCK, empty_arena, hints, namespaces
from vllm_server import Server, free_port, serve
from vllm_training import TINY, save_checkpoint

import kvside
from kvside.programs import program
from kvside.vllm.blocks import Piece
from kvside.vllm.keys import Keys

ARENA, BLOCKS = 16 << 20, 5
_seeds = itertools.count()


def conversation():
    return random.Random(next(_seeds)).choices(range(3, 256), k=BLOCKS * BLOCK + 1)


@pytest.fixture(scope="module")
def routers():
    return Path(os.environ["ROUTERS"]) / "bin"


@pytest.fixture(scope="module")
def model(tmp_path_factory):
    folder = save_checkpoint(tmp_path_factory.mktemp("model"), 0)
    words = tokenizers.Tokenizer(
        tokenizers.models.WordLevel({str(each): each for each in range(TINY["vocab_size"])}, "0")
    )
    words.pre_tokenizer = tokenizers.pre_tokenizers.WhitespaceSplit()
    transformers.PreTrainedTokenizerFast(tokenizer_object=words, eos_token="2").save_pretrained(folder)
    return folder


@pytest.fixture(scope="module")
def nodes(model, tmp_path_factory):
    with ExitStack() as stack:
        both = []
        for _ in range(2):
            flags = ["--disk", str(tmp_path_factory.mktemp("disk")), "--disk-size", "128MiB"]
            node = SimpleNamespace(sidecar=stack.enter_context(kvside.Sidecar(ARENA, flags=flags)))
            ports = {"endpoint": free_port(), "replay_endpoint": free_port()}
            node.events, node.replay = (f"tcp://127.0.0.1:{each}" for each in ports.values())
            events = {"enable_kv_cache_events": True} | {name: f"tcp://*:{port}" for name, port in ports.items()}
            options = {"kv_events_config": events, "kv_cache_memory_bytes": 16 << 20, "served_model_name": "tiny"}
            node.engine = stack.enter_context(serve(model, node.sidecar, enable_prompt_tokens_details=True, **options))
            both.append(node)
        for node in both:
            node.engine.await_health()
        yield both


def cached(server, prompt, headers=None, **more):
    """The router gives no credit to a request with a field that it does not know."""
    answer = server.post("v1/completions", headers, model="tiny", prompt=prompt, max_tokens=1, temperature=0, **more)
    return (answer["usage"].get("prompt_tokens_details") or {}).get("cached_tokens", 0)


def store(node, prompts, **more):
    before = node.engine.metric("kvside_saved_bytes")
    assert [cached(node.engine, each, **more) for each in prompts] == [0] * len(prompts)
    block_bytes = BLOCK * 2 * TINY["num_hidden_layers"] * TINY["num_key_value_heads"] * TINY["head_dim"] * 4
    wait_until(lambda: node.engine.metric("kvside_saved_bytes") - before >= len(prompts) * BLOCKS * block_bytes)


def start_router(routers, nodes, replays=True):
    port = free_port()
    command = [
        routers / "vllm-router",
        "--host=127.0.0.1",
        f"--port={port}",
        "--policy=kv_aware",
        "--log-level=warning",
    ]
    command += ["--prometheus-host=127.0.0.1", f"--prometheus-port={free_port()}", "--kv-event-model=tiny"]
    command += [f"--kv-event-block-size={BLOCK}", "--worker-urls", *(each.engine.url for each in nodes)]
    for node in nodes:
        command += [f"--kv-event-source={node.engine.url}={node.events}"]
        command += [f"--kv-event-replay-source={node.engine.url}={node.replay}"] if replays else []
    return Server(command, port)


def test_vllms_router_finds_a_conversation_after_a_restart_and_on_the_disk(routers, nodes):
    def finds_each(router):
        """A request that goes astray leaves its conversation on both nodes, so none is asked for twice."""
        router.await_health()
        for own in conversations:
            wait_until(lambda own=own: time.sleep(0.2) or all(cached(router, own.pop()) for _ in range(3)))
        assert {cached(router, own.pop()) for _ in range(6) for own in conversations} == {BLOCKS * BLOCK}

    conversations = [[conversation() for _ in range(100)] for _ in nodes]
    with start_router(routers, nodes) as router:
        router.await_health()
        for node, own in zip(nodes, conversations, strict=True):
            store(node, own)
        finds_each(router)
        nodes[0].engine.kill()
        nodes[0].engine.start()
        nodes[0].engine.await_health()
        finds_each(router)
    # A new router knows only what the new engine has told it.
    with start_router(routers, nodes) as router:
        finds_each(router)
    for node in nodes:
        empty_arena(node.sidecar)
    before = sum(each.engine.metric("kvside_disk_hit_tokens") for each in nodes)
    with start_router(routers, nodes) as router:
        finds_each(router)
    wait_until(
        lambda: sum(each.engine.metric("kvside_disk_hit_tokens") for each in nodes) >= before + 18 * BLOCKS * BLOCK
    )


def last_units(prompt):
    """The key of each block's last unit, by vLLM's hash."""
    init_none_hash(sha256)
    request = Request("", prompt, SamplingParams(), None, block_hasher=get_request_block_hasher(BLOCK, sha256))
    keys = Keys(request, hashlib.sha256().digest(), 0)
    return {
        maybe_convert_block_hash(digest): keys.of(Piece(0, number * BLOCK - 16, number * BLOCK))
        for number, digest in enumerate(request.block_hashes, 1)
    }


def listed(node, prompts):
    """The tier of each block that `kvctl ls` shows, by vLLM's hash. A block lies where its last unit does."""
    with node.sidecar.connect(timeout=60) as client:
        (space,) = namespaces(client)
    command = [program("kvctl"), "--dir", node.sidecar.dir, "--json", "-n", space, "ls"]
    tiers = {each["key"]: each["tier"] for each in json.loads(subprocess.check_output(command))["objects"]}
    keys = {digest: key for prompt in prompts for digest, key in last_units(prompt).items()}
    return {digest: tier for digest, key in keys.items() if (tier := tiers.get(f"hex:{key.hex()}"))}


def test_vllms_router_learns_the_blocks_behind_a_gap_once_it_is_filled(routers, nodes):
    """The first node lacks each first block when the router starts. Later the second has two blocks of each prompt."""

    def finds(router, unasked):
        time.sleep(0.2)
        return all(cached(router, unasked.pop()) for _ in range(8))

    def finds_new_ones(router):
        store(nodes[0], new := [conversation() for _ in range(8)])
        return finds(router, new)

    earlier, prompts = [conversation() for _ in range(100)], [conversation() for _ in range(6)]
    store(nodes[0], earlier + prompts)
    with nodes[0].sidecar.connect(timeout=60) as client:
        (space,) = namespaces(client)
        firsts = [next(iter(last_units(each).values())) for each in prompts]
        assert client.remove(client.namespace(space), firsts) == len(prompts)
    with start_router(routers, nodes, replays=False) as router:
        router.await_health()
        wait_until(lambda: finds(router, earlier))
        for prompt in prompts:
            cached(nodes[1].engine, prompt[: 2 * BLOCK + 1])
            cached(nodes[0].engine, prompt[: BLOCK + 1])
        wait_until(lambda: [len(listed(each, prompts)) / len(prompts) for each in nodes] == [BLOCKS, 2])
        wait_until(lambda: finds_new_ones(router))
        assert [cached(router, each) for each in prompts] == [BLOCKS * BLOCK] * len(prompts)


def test_dynamos_indexer_ends_with_what_kvctl_lists(routers, nodes):
    def indexed():
        tiers = {"host_pinned": "memory", "disk": "disk"}
        events = indexer.get("dump").json().get("tiny:default", {"events": []})["events"]
        found = [
            (block["block_hash"], tiers[each["storage_tier"]])
            for each in events
            for block in each["event"]["data"]["stored"]["blocks"]
        ]
        return sorted(found)

    node, port, choice = nodes[1], free_port(), random.Random(0)
    with node.sidecar.connect(timeout=60) as client:
        for name in namespaces(client):
            client.flush(client.namespace(name))
    with Server([routers / "python", "-m", "dynamo.indexer", f"--port={port}"], port) as indexer:
        indexer.await_health()
        indexer.post(
            "register",
            instance_id=1,
            endpoint=node.events,
            replay_endpoint=node.replay,
            model_name="tiny",
            block_size=BLOCK,
        )
        prompts = []
        for _ in range(300):  # More than the disk holds.
            prompts.append(conversation())
            cached(node.engine, prompts[-1])
            cached(node.engine, choice.choice(prompts[-60:])[: choice.randrange(2, BLOCKS * BLOCK)])
        wait_until(
            lambda: stat(node.sidecar, "disk_backlog") == 0 and indexed() == sorted(listed(node, prompts).items())
        )
        counts = Counter(listed(node, prompts).values())
        print("blocks in the indexer and in the listing:", dict(counts))
        assert counts["memory"] > 50 and counts["disk"] > 50 and counts.total() < len(prompts) * BLOCKS


def test_a_retained_conversation_outlives_ten_arenas_until_its_time_is_up_or_it_is_released(model):
    def pass_arenas(count):
        before = stat(sidecar, "bytes_stored")
        while stat(sidecar, "bytes_stored") < before + count * size:
            cached(engine, other := conversation())
            cached(engine, other)

    def blocks_held(prompt):
        return len(listed(node, [prompt]))

    options = {"kv_cache_memory_bytes": 16 << 20, "served_model_name": "tiny", "enable_prompt_tokens_details": True}
    with kvside.Sidecar(size := 6 << 20) as sidecar, serve(model, sidecar, **options) as engine:
        node, (plain, timed, released) = (
            SimpleNamespace(sidecar=sidecar, engine=engine),
            (conversation() for _ in range(3)),
        )
        engine.await_health()
        store(node, [plain])
        store(node, [released], headers={"X-Session-ID": "a"}, kv_transfer_params={"kv_hints": hints("cpu.retain")})
        store(node, [timed], session_id="b", kv_transfer_params={"kv_hints": hints("cpu.retain", ttl_s=60)})
        pass_arenas(10)
        assert [blocks_held(each) for each in (plain, timed, released)] == [0, BLOCKS, BLOCKS]
        assert cached(engine, released) == BLOCKS * BLOCK

        cached(engine, [5], {"X-Session-ID": "a"}, kv_transfer_params={"kv_hints": hints("cpu.release")})
        wait_until(lambda: stat(sidecar, "retentions") == 1)
        pass_arenas(0.25)
        assert [blocks_held(each) for each in (timed, released)] == [BLOCKS, 0]
        wait_until(lambda: stat(sidecar, "retentions") == 0)
        pass_arenas(2)
        assert blocks_held(timed) == 0
