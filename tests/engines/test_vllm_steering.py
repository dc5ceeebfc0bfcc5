"""What routers see and what they can ask for: events by tier, the sources of hits, and hints. It runs on the oracle."""

import random
import signal

import pytest
import zmq
from conftest import stat, wait_until
from msgspec import msgpack
from vllm.distributed.kv_events import BlockStored, KVEventBatch
from vllm_engine import Router, empty_arena, hints, namespaces, objects
from vllm_fixtures import PROMPT, WHOLE, assert_nothing_is_held, prompt
from vllm_oracle import BLOCK

import kvside
from kvside.vllm.announced import Announced
from kvside.vllm.keys import KEY
from kvside.vllm.notes import END

pytest_plugins = ["vllm_fixtures"]
HYBRID = ["full", "sliding"]


@pytest.fixture
def with_disk(tmp_path):
    with kvside.Sidecar("8MiB", flags=["--disk", str(tmp_path / "disk"), "--disk-size", "64MiB"]) as sidecar:
        yield sidecar


def new_router(tmp_path, name):
    (tmp_path / name).mkdir()
    return Router(tmp_path / name)


def reports(router, memory, disk=0):
    wait_until(lambda: (len(router.blocks()), len(router.blocks("STORAGE"))) == (memory, disk), 60)


def announced_tokens(router):
    """In the order of the blocks' latest announcements."""
    return [token for each in router.blocks() for token in each.token_ids]


def entries(client, shard, are_notes=False):
    space = client.namespace(namespaces(client)[shard])
    return space, [each.key for each in client.entries(space) if (len(each.key) > KEY.size) == are_notes]


def test_an_idle_engine_reports_what_is_found_and_lost_on_any_rank_and_through_a_restart(start, sidecar, tmp_path):
    start(tensor_parallel_size=2).ask(PROMPT)
    router = Router(tmp_path)
    engine = start(tensor_parallel_size=2, kv_events_config=router.config, enable_prefix_caching=True)
    assert engine.ask(PROMPT).cached == WHOLE
    reports(router, 6)
    assert announced_tokens(router) == PROMPT[:WHOLE]
    with sidecar.connect(timeout=60) as client:
        space, keys = entries(client, 1)
        client.remove(space, keys[:1])
        reports(router, 5)
        wait_until(lambda: len(entries(client, 0, are_notes=True)[1]) == 5, 60)
        sidecar.stop(signal.SIGKILL)
        sidecar.start()
        client.remove(space, keys[1:3])
        reports(router, 3)
        client.flush(space)
        reports(router, 0)
    engine.reset()
    engine.ask(PROMPT)
    wait_until(lambda: announced_tokens(router) == PROMPT[:WHOLE], 60)
    # The routers forget everything at a reset, but the node still has it.
    before = router.blocks()
    engine.reset()
    engine.ask([1], 1)
    reports(router, 6)
    assert router.blocks() == before


def test_the_blocks_behind_a_gap_are_announced_again_once_it_is_filled(start, sidecar, tmp_path):
    first, router = new_router(tmp_path, "first"), new_router(tmp_path, "second")
    start(kv_events_config=first.config).ask(PROMPT, 1)
    reports(first, 6)
    with sidecar.connect(timeout=60) as client:
        space, keys = entries(client, 0)
        client.remove(space, keys[1:4:2])
    engine = start(kv_events_config=router.config)
    reports(router, 4)
    engine.ask(PROMPT, 1)
    wait_until(lambda: announced_tokens(router) == PROMPT[:WHOLE], 60)


def note_of(blocks):
    """A block's hash is its path from the root."""
    about = {"token_ids": [], "block_size": 1, "lora_id": None, "medium": None, "lora_name": None, "group_idx": 0}
    events = [BlockStored(block_hashes=[each], parent_block_hash=each[:-1] or None, **about) for each in blocks]
    return END.pack(len(blocks[-1])) + msgpack.encode(events)


@pytest.mark.parametrize("seed", range(4))
def test_a_router_that_drops_orphans_knows_every_whole_prefix_whatever_comes_and_goes(seed):
    """Like vllm-router, this one takes a child of any block that it has ever known."""
    paths = [path[:end] for path in (b"aaaaaa", b"aabbbb", b"aaaacc") for end in range(1, 7)]
    pieces = [(each,) for each in paths] + [(each[:-1], each) for each in paths if len(each) % 2 == 0]
    choice = random.Random(seed)
    for _ in range(50):
        announced, media, anchors, known = Announced(), {}, {None}, set()
        for _ in range(20):
            changes = {each: choice.choice(["CPU", "STORAGE", None]) for each in choice.sample(pieces, 6)}
            media |= changes
            moves = {b"+".join(blocks): (medium, note_of(blocks)) for blocks, medium in changes.items()}
            for event in (each for batch in announced.move(moves) for each in batch):
                blocks = {(event.medium, each) for each in event.block_hashes}
                if not isinstance(event, BlockStored):
                    known -= blocks
                elif event.parent_block_hash in anchors:
                    assert not known & blocks
                    known |= blocks
                    anchors.update(event.block_hashes)
            held = {each: tier for tier in ("STORAGE", "CPU") for p in pieces if media.get(p) == tier for each in p}
            whole = {each for each in held if all(each[:end] in held for end in range(1, len(each)))}
            assert {(held[each], each) for each in whole} <= known <= {(tier, each) for each, tier in held.items()}


def test_events_name_each_group_and_leave_out_a_partial_block(start, tmp_path):
    router = Router(tmp_path)
    engine = start(layers=HYBRID, kv_events_config=router.config)
    engine.ask(PROMPT, 1, {"do_remote_decode": True}, cache_salt="team")
    reports(router, 6 + 4)
    assert len({(each.group_idx, each.kv_cache_spec_kind) for each in router.blocks()}) == 2
    assert [each.extra_keys for each in router.blocks() if not each.parent_block_hash] == [[("team",)]]


def test_events_cover_other_engines_and_earlier_ones_and_follow_the_tiers(with_disk, start, tmp_path):
    first, second, third, apart = (new_router(tmp_path, each) for each in "abcd")
    engine = start(with_disk, kv_events_config=first.config)
    start(with_disk, kv_events_config=second.config)
    start(with_disk, kv_events_config=apart.config, prefix_caching_hash_algo="sha256_cbor")
    engine.ask(PROMPT, 1)
    reports(first, 6), reports(second, 6)
    assert second.blocks() == (blocks := first.blocks())
    assert [each.parent_block_hash for each in blocks] == [None, *(each.block_hashes[0] for each in blocks[:-1])]

    empty_arena(with_disk)
    reports(first, 0, 6), reports(second, 0, 6)
    start(with_disk, kv_events_config=third.config)
    reports(third, 0, 6)
    assert [each.block_hashes for each in third.blocks("STORAGE")] == [each.block_hashes for each in blocks]
    engine.ask(PROMPT[: 2 * BLOCK + 1], 1)
    reports(first, 2, 4), reports(third, 2, 4), reports(apart, 0)


def test_each_router_that_connects_late_learns_every_block_with_no_replay(start, tmp_path):
    router = Router(tmp_path)
    start(kv_events_config=router.config).ask(PROMPT, 1)
    reports(router, 6)
    for _ in range(2):
        with zmq.Context.instance().socket(zmq.SUB) as late:
            late.subscribe(b"")
            late.connect(router.config.endpoint)
            heard = []
            while len(heard) < 6:
                assert late.poll(60_000)
                events = msgpack.decode(late.recv_multipart()[-1], type=KVEventBatch).events
                heard += [each for each in events if isinstance(each, BlockStored)]
        assert heard == router.blocks()


def test_a_note_that_is_lost_before_its_object_is_stored_again(start, sidecar, tmp_path):
    first, later = new_router(tmp_path, "a"), new_router(tmp_path, "b")
    start(kv_events_config=first.config).ask(PROMPT, 1)
    reports(first, 6)
    with sidecar.connect(timeout=60) as client:
        assert client.remove(*entries(client, 0, are_notes=True)) == 6
    start(kv_events_config=later.config)
    reports(later, 6)


def test_vllms_metric_gives_the_source_of_each_hit(start, tmp_path):
    flags = ["--object-store", f"file://{tmp_path}", "--object-store-size", "64MiB"]
    with kvside.Sidecar("8MiB", flags=flags) as gone:
        start(gone).ask(PROMPT, 1)
        gone.stop()
    with kvside.Sidecar("8MiB", flags=[*flags, "--disk", str(tmp_path / "disk"), "--disk-size", "64MiB"]) as node:
        wait_until(lambda: stat(node, "object_store_state") == "up")
        engine = start(node)
        engine.ask(PROMPT[: 3 * BLOCK + 1], 1)
        empty_arena(node)
        engine.ask(PROMPT[: BLOCK + 1], 1)
        assert engine.ask(PROMPT, 1).cached == WHOLE
        assert engine.sources() == {"external_unspecified": 6 * BLOCK, "disk": 3 * BLOCK, "host": BLOCK}
        assert engine.counter("kvside_disk_hit_tokens") == 3 * BLOCK
        assert engine.counter("kvside_object_store_hit_tokens") == 6 * BLOCK


def pass_traffic(sidecar, arenas):
    with sidecar.connect(timeout=60) as client:
        space, size = client.namespace("traffic"), client.report()["bytes_capacity"] // 64
        for number in range(64 * arenas):
            client.put(space, [f"{arenas} {number}"], [bytes(size)])
            client.lock(space, [f"{arenas} {number}"]).unlock()
        client.flush(space)


@pytest.mark.parametrize("layers", [["full"], HYBRID], ids=["full", "hybrid"])
def test_a_retained_conversation_stays_until_it_is_released(start, sidecar, layers):
    engine = start(layers=layers, tensor_parallel_size=2, enable_prefix_caching=True)
    engine.ask(PROMPT[: 3 * BLOCK + 1], 1)
    engine.ask(other := prompt(len(PROMPT), 1), 1)
    engine.ask(PROMPT, 1, session="chat", kv_hints=hints("cpu.retain", "cpu.unknown"))
    wait_until(lambda: stat(sidecar, "retentions") == 2)
    pass_traffic(sidecar, 3)
    engine.reset()
    assert [engine.ask(each, 1).cached for each in (PROMPT, other)] == [WHOLE, 0]
    engine.ask([1, 2], 1, kv_hints=hints("cpu.release", lease_id="chat"))
    assert_nothing_is_held(engine, sidecar)


def test_the_last_turn_of_a_released_conversation_goes_first_too(start, sidecar):
    engine, other = start(), prompt(len(PROMPT), 1)
    engine.ask(other, 1, session="other", kv_hints=hints("cpu.release", lease_id="long gone"))
    engine.ask(PROMPT[: 3 * BLOCK + 1], 1, session="chat", kv_hints=hints("cpu.retain"))
    engine.ask(PROMPT, 1, session="chat", kv_hints=hints("cpu.release"))
    engine.scheduler.connector._scheduler._locks.session.ask(kvside.Client.ping).result()
    assert_nothing_is_held(engine, sidecar)
    with sidecar.connect(timeout=60) as client:
        # A new object takes one record, and all are in use.
        space, evictions = client.namespace("traffic"), 6
        fill = [str(each) for each in range(client.report()["max_objects"] - client.report()["objects"] + evictions)]
        client.put(space, fill, [b""] * len(fill))
    assert objects(sidecar) == 6
    assert engine.ask(other, 1).cached == WHOLE


def test_an_invalidation_removes_a_retention_or_what_its_request_stores(start, sidecar):
    engine = start()
    engine.ask(PROMPT, 1, session="chat", kv_hints=hints("cpu.retain"))
    # An API's user can write these, so they only release.
    assert engine.ask(PROMPT, 1, {"kv_hints": hints("cpu.invalidate", "cpu.retain", lease_id="chat")}).cached == WHOLE
    assert engine.ask(PROMPT[: 2 * BLOCK + 1], 1, kv_hints=hints("cpu.invalidate", lease_id="chat")).cached == 0
    assert objects(sidecar) == 2
    assert engine.ask(PROMPT, 1, kv_hints=hints("cpu.invalidate", scope="request")).cached == 2 * BLOCK
    assert objects(sidecar) == 2
    assert_nothing_is_held(engine, sidecar)


def test_a_release_cancels_the_retention_of_a_request_that_still_runs(start, sidecar):
    engine = start()
    engine.submit(PROMPT, 30, session="chat", kv_hints=hints("cpu.retain"))
    engine.submit([1, 2], 1, session="chat", kv_hints=hints("cpu.release"))
    engine.finish()
    engine.ask(prompt(BLOCK + 1, 1), 1, session="\0\ud800", kv_hints=hints("cpu.retain", ttl_s=1e9))
    wait_until(lambda: stat(sidecar, "bytes_retained"))
    assert stat(sidecar, "retentions") == 1


def test_malformed_hints_cost_a_request_nothing(start, sidecar):
    engine, good = start(), hints("cpu.retain", lease_id="chat")
    engine.ask(PROMPT, 1)
    payloads = [{"ttl_s": each, "lease_id": "chat"} for each in (0, -1, True, "1", float("nan"), float("inf"), [])]
    payloads += [{"lease_id": each} for each in (None, "", 7, "x" * 257, ["a"])]
    envelopes = [hints("cpu.retain", **each) for each in payloads] + [hints("kv.fetch", source_control_endpoint=[])]
    envelopes += [7, [], good | {"protocol_version": "9"}, good | {"actions": "x"}, good | {"actions": [1, {}]}]
    envelopes += [good | {"actions": [good["actions"][0] | each]} for each in ({"payload": 1}, {"action_version": "2"})]
    assert {engine.ask(PROMPT, 1, {"kv_hints": each}).cached for each in envelopes} == {WHOLE}
    engine.ask([1] * (BLOCK + 1), 1, {"kv_hints": good | {"actions": [good["actions"][0] | {"action_id": {}}]}})
    wait_until(lambda: stat(sidecar, "bytes_retained"))
    with sidecar.connect(timeout=60) as client:
        assert client.release(entries(client, 0)[0], "chat") == 1 and client.report()["retentions"] == 0


def test_a_routers_source_is_used_if_it_is_allowed(start, sidecar):
    start().ask(PROMPT, 1)
    fetch, port = hints("kv.fetch", source_control_endpoint=f"tcp://{sidecar.address}"), sidecar.address.split(":")[1]
    with kvside.Sidecar("32MiB", listen="127.0.0.1:0") as other:
        for allowed, cached in ([], 0), ([f"127.0.0.2:{port}"], 0), ([f"127.0.0.0/30:{port}"], WHOLE):
            engine = start(other, extra={"role": "kv_consumer", "prefill_peers": allowed})
            assert engine.ask(PROMPT, 1, kv_hints=fetch).cached == cached
        assert engine.sources() == {"p2p": WHOLE}
