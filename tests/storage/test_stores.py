"""The object store on real servers: a trace on a new node, a server that dies, long listings, and the speed."""

import json
import os
import random
import re
import statistics
import subprocess
import time

import pytest
from conftest import CURL, URL, wait_until

import kvside
from kvside.programs import program

BLOCK = 4096


class Node(kvside.Sidecar):
    def __init__(self, store, size, *flags, store_size="8GiB"):
        super().__init__(size, flags=["--object-store", store.url, "--object-store-size", store_size, *flags])
        self.client = self.connect(timeout=120)
        wait_until(lambda: self.stat("state") != "loading")

    def __exit__(self, *_):
        self.client.close()
        self.close()

    def stat(self, name):
        return self.client.report()[f"object_store_{name}"]

    def replay(self, trace):
        command = [program("kvctl"), "--dir", self.dir, "--json", "replay", trace, "--block-size", str(BLOCK)]
        return subprocess.Popen(command, stdout=subprocess.PIPE)


def outcome(replay):
    summary = json.loads(replay.communicate()[0])
    assert replay.returncode == summary["corrupt_blocks"] == 0
    return summary


@pytest.fixture(scope="module")
def trace(tmp_path_factory):
    if "TRACE" in os.environ:
        return os.environ["TRACE"]
    path = tmp_path_factory.mktemp("trace") / "chat.jsonl"
    path.write_bytes(subprocess.check_output([program("kvctl"), "trace", "--requests", "4000"]))
    return path


@pytest.fixture
def key(tmp_path):
    subprocess.run([program("kvctl"), "keygen", tmp_path / "key"], check=True, capture_output=True)
    return "--cluster-key", str(tmp_path / "key")


def test_a_new_node_with_no_peer_hits_what_a_removed_node_has_replayed(store, trace):
    with Node(store, "1GiB") as first:
        outcome(first.replay(trace))
        dropped = first.stat("writes_dropped")
        first.stop()
    for size in "1GiB", "128MiB", "8MiB":
        with Node(store, size) as node:
            summary, requests = outcome(node.replay(trace)), node.stat("requests")
        print(f"\n{store.kind}, {dropped} writes dropped: an arena of {size} hits {summary['hit_ratio']:.1%}", end=" ")
        print(
            f"of {summary['blocks']} blocks in {requests} requests, one for {summary['blocks'] / requests:.1f}", end=" "
        )
        assert summary["hit_ratio"] >= 0.95
        assert size != "1GiB" or "TRACE" not in os.environ or summary["blocks"] >= 20 * requests


def test_a_store_that_dies_in_mid_replay_gives_no_error_and_is_used_again(store, trace):
    with Node(store, "1GiB") as first:
        outcome(first.replay(trace))
        first.stop()
    with Node(store, "128MiB") as node:
        replay = node.replay(trace)
        wait_until(lambda: node.stat("bytes_read") > 2000 * BLOCK)
        store.kill()
        store.home.rename(aside := store.home.with_suffix(".aside"))
        summary = outcome(replay)
        aside.rename(store.home)
        assert 2000 < summary["object_store_hit_blocks"] < summary["hit_blocks"] < summary["blocks"]
        store.start()
        wait_until(lambda: node.stat("backlog") == 0 and node.stat("state") == "up")
        assert node.client.report()["bytes_retiring"] == node.client.report()["bytes_reserved"] == 0


def test_a_listing_of_several_pages_is_read_and_then_trimmed(store, key):
    names = [f"model{each}" for each in range(2100)]
    with Node(store, "512MiB", *key) as first:
        for name in names:
            first.client.put(first.client.namespace(name), ["key"], [name.encode() * 1000])
        first.stop()
    with Node(store, "64MiB", *key) as node:
        assert all(node.client.lock(node.client.namespace(each), ["key"]).wait().hits for each in names)
        assert node.stat("bytes_used") > 20 << 20
    with Node(store, "64MiB", store_size="16MiB") as node:
        wait_until(lambda: node.stat("bytes_used") <= 16 << 20)
    with Node(store, "64MiB", *key) as node:
        assert 1000 < node.stat("objects") < len(names) and node.stat("bytes_used") <= 16 << 20


def test_a_wrong_secret_is_named(store, monkeypatch):
    monkeypatch.setenv("AWS_SECRET_ACCESS_KEY", "wrong")
    with Node(store, "8MiB") as node:
        assert ("SignatureDoesNotMatch" in node.stat("trouble")) == (store.kind != "folder")


def curl_seconds(store, streams):
    """It reads the same files, in ranges of 16 MiB, and throws the bytes away."""
    if store.kind == "folder":
        urls = [f"file://{each}" for each in (store.home / "kvside-store").iterdir()]
    else:
        listing = subprocess.check_output([*CURL, f"{URL}/cache?list-type=2"], text=True)
        urls = [f"{URL}/cache/{each}" for each in re.findall(r"<Key>(team/kv/data.*?)</Key>", listing)]
    step, requests = 16 << 20, []
    for url in urls:
        size = int(url.rpartition("-")[2], 16)
        for first in range(0, size, step):
            requests.append(
                [*CURL[1:], "-r", f"{first}-{min(first + step, size) - 1}", "-o", os.devnull, url, "--next"]
            )
    # One process uses one core.
    shares = [[word for each in requests[first::2] for word in each][:-1] for first in range(2)]
    began = time.perf_counter()
    parallel = [
        "curl",
        "--no-progress-meter",
        "--parallel",
        "--parallel-immediate",
        "--parallel-max",
        str(streams // 2),
    ]
    assert [each.wait() for each in [subprocess.Popen(parallel + share) for share in shares]] == [0, 0]
    return time.perf_counter() - began


@pytest.mark.parametrize("is_encrypted", [False, True], ids=["plain", "encrypted"])
def test_the_speed_of_a_large_prefix_against_curl(store, key, is_encrypted):
    """A benchmark: it checks the bytes, and only prints the ratio."""
    flags, keys, value = key if is_encrypted else (), [str(each) for each in range(512)], random.randbytes(2 << 20)
    with Node(store, "5GiB", *flags) as first:
        first.client.put(first.client.namespace("model"), keys, [value] * len(keys))
        first.stop()
    with Node(store, "2GiB", *flags) as node:
        space, own, floor = node.client.namespace("model"), [], {2: [], 8: [], 32: []}
        for _ in range(5):
            began = time.perf_counter()
            with node.client.lock(space, keys) as lease:
                assert lease.wait().hits == len(keys)
                own.append(time.perf_counter() - began)
                assert lease.view(len(keys) - 1) == value
            node.client.remove(space, keys)
            for streams, seconds in floor.items():
                seconds.append(curl_seconds(store, streams))
    ours, best = statistics.median(own), min(map(statistics.median, floor.values()))
    rates = f"{len(keys) * len(value) / ours / 1e9:.2f} GB/s against {len(keys) * len(value) / best / 1e9:.2f}"
    print(f"\n{store.kind}, {'encrypted' if is_encrypted else 'plain'}: {rates}, or {best / ours:.2f} of curl", end=" ")
