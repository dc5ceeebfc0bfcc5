"""Today's sidecar, with what a release has stored and with that release's programs. tools/test-upgrade runs this."""

import json
import os
import random
import shutil
import signal
import subprocess
import tempfile
import time
from pathlib import Path

import pytest

SOURCE = Path(os.environ["RELEASE_DIR"])
OLD, NEW = SOURCE / "build", Path(os.environ["TODAYS_BUILD_DIR"])


def wait_until(condition):
    deadline = time.monotonic() + 60
    while not condition():
        assert time.monotonic() < deadline
        time.sleep(0.01)


def value_of(space, key):
    chance = random.Random(f"{space} {key}")
    return chance.randbytes(chance.randrange(1, 100_000))


class Node:
    def __init__(self, folder):
        self.dir, self.process = folder, None

    def start(self, build, *flags, size="2MiB"):
        self.process = subprocess.Popen([build / "kvsided", "--dir", self.dir, "--size", size, *flags])
        self.ctl(build, "ping", "--wait", "60")

    def stop(self, how=signal.SIGKILL):
        if self.process:
            self.process.send_signal(how)
            self.process.wait()

    def ctl(self, build, *words, input=b""):
        done = subprocess.run([build / "kvctl", "--dir", self.dir, *words], input=input, stdout=subprocess.PIPE)
        assert done.returncode == 0, words
        return done.stdout

    def json(self, build, *words):
        return json.loads(self.ctl(build, "--json", *words))


@pytest.fixture
def new_node():
    nodes = []
    with tempfile.TemporaryDirectory(dir="/dev/shm") as folder:
        yield lambda: nodes.append(Node(f"{folder}/{len(nodes)}")) or nodes[-1]
        for node in nodes:
            node.stop()


def test_the_release_is_another_program(new_node):
    node = new_node()
    node.start(NEW)
    loaded = subprocess.check_output(["ldd", OLD / "kvctl"], text=True)
    assert f"libkvside.so.0 => {OLD}/" in loaded
    assert node.json(OLD, "stats")["version"] not in subprocess.check_output([OLD / "kvctl", "--version"], text=True)


def as_far_as(old, new):
    """`new` without the fields that `old` lacks, since a report may gain some."""
    if isinstance(old, dict):
        return {name: as_far_as(value, new[name]) for name, value in old.items()}
    return [as_far_as(*pair) for pair in zip(old, new, strict=True)] if isinstance(old, list) else new


@pytest.mark.parametrize("event", ["kill", "stop", "reboot"])
def test_an_arena_a_disk_tier_and_a_queue_open_whole(new_node, tmp_path, event):
    node, disk = new_node(), ("--disk", tmp_path / "disk", "--disk-size", "64MiB")
    objects = [(space, f"k{number}") for number in range(50) for space in ("model/0", "model/1")]
    node.start(OLD, *disk)
    for space, key in objects:
        node.ctl(OLD, "-n", space, "put", key, "-", input=value_of(space, key))
        wait_until(lambda: node.json(OLD, "stats")["disk_backlog"] == 0)
    node.ctl(OLD, "-n", "model/0", "rm", "k0")
    objects.remove(("model/0", "k0"))
    node.ctl(OLD, "-n", "model/1", "quota", "1MiB")
    node.ctl(OLD, "-n", "model/1", "pin", "k49")
    node.ctl(OLD, "queue", "create", "requests")
    for number in range(3):
        (tmp_path / "header").write_text(f"header {number}")
        node.ctl(OLD, "-n", "model/0", "queue", "send", "requests", f"k{number + 1}", "--header", tmp_path / "header")
    listings = [("-n", "model/0", "ls"), ("-n", "model/1", "ls")]
    if event != "reboot":
        listings += [("-n", "model/1", "ls", "--pinned"), ("namespaces",)]
    before, stats = [node.json(OLD, *words) for words in listings], node.json(OLD, "stats")
    assert 0 < stats["objects"] < stats["disk_objects"] == len(objects)

    node.stop(signal.SIGKILL if event == "kill" else signal.SIGTERM)
    if event == "reboot":
        shutil.rmtree(node.dir)
    node.start(NEW, *disk)

    assert [as_far_as(old, node.json(NEW, *words)) for old, words in zip(before, listings, strict=True)] == before
    assert node.json(NEW, "stats")["objects"] == (0 if event == "reboot" else stats["objects"])
    for number in range(0 if event == "reboot" else 3):
        shown = node.ctl(NEW, "queue", "recv", "requests", "--", "sh", "-c", 'echo $KVSIDE_KEYS; cat "$KVCTL_HEADER"')
        assert shown.decode() == f"k{number + 1}\nheader {number}"
    for space, key in objects:
        assert node.ctl(NEW, "-n", space, "get", key) == value_of(space, key)
    stats = node.json(NEW, "stats")
    assert stats["keys_from_disk"] > 0
    assert stats["damaged_records"] == stats["disk_damaged"] == stats["corrupt_objects"] == stats["expirations"] == 0


def test_a_client_of_the_release_keeps_its_lease_through_the_upgrade(new_node):
    node = new_node()
    node.start(OLD)
    node.ctl(OLD, "put", "k", "-", input=b"held")
    with subprocess.Popen(
        [OLD / "kvctl", "--dir", node.dir, "lock", "k", "--", "cat"], stdin=subprocess.PIPE
    ) as holder:
        wait_until(lambda: node.json(OLD, "stats")["leases"] == 1)
        node.stop()
        node.start(NEW)
        assert [lease["objects"] for lease in node.json(NEW, "leases")["leases"]] == [1]
    assert holder.returncode == 0
    wait_until(lambda: node.json(NEW, "stats")["leases"] == 0)


def test_the_releases_kvctl_works(new_node, tmp_path):
    near, far = new_node(), new_node()
    operator = near.json(OLD, "keygen", tmp_path / "key")["id"]
    for node in near, far:
        node.start(NEW, "--listen", "127.0.0.1:0", "--operator", operator, "--peer-timeout", "10")
    address = far.json(OLD, "stats")["listen"]
    near.ctl(OLD, "link", address)
    far.ctl(OLD, "put", "far", "-", input=b"0123456789")
    assert near.ctl(OLD, "get", "far", "--range", "2:3") == b"234"
    assert near.ctl(OLD, "get", "far") == b"0123456789"
    near.ctl(OLD, "put", "near", "-", input=b"pushed")
    near.ctl(OLD, "push", "near", "--to", address)
    assert far.ctl(OLD, "lookup", "near", "far") == b"2\n"
    assert near.json(OLD, "verify") == {"checked": 2, "bytes_checked": 16, "dropped": 0}

    far.ctl(OLD, "queue", "create", "in")
    near.ctl(OLD, "queue", "create", "out")
    near.ctl(OLD, "route", "bind", "out", f"{address}/in")
    near.ctl(OLD, "queue", "send", "out", "near")
    assert far.ctl(OLD, "queue", "recv", "in", "--wait", "30", "--", "sh", "-c", "echo $KVSIDE_KEYS") == b"near\n"
    assert near.json(OLD, "rm", "near") == {"removed": 1}
    flushed = near.json(OLD, "flush", "--cluster", "--key", tmp_path / "key")
    assert [node["removed"] for node in flushed["nodes"]] == [1, 2]

    (tmp_path / "trace").write_bytes(near.ctl(OLD, "trace", "--requests", "100"))
    replay = near.json(OLD, "replay", tmp_path / "trace", "--block-size", "1KiB", "--node", near.dir, "--node", far.dir)
    assert replay["peer_hit_blocks"] > 0 == replay["corrupt_blocks"]


def test_the_releases_examples_run_on_its_libkvside(new_node, tmp_path):
    prefill, decode = new_node(), new_node()
    for node in prefill, decode:
        node.start(NEW, "--listen", "127.0.0.1:0", "--peer-timeout", "10", size="256MiB")
    address = decode.json(NEW, "stats")["listen"]
    for name in "prefix_cache", "prefill_decode":
        library = [f"-I{SOURCE}/include", OLD / "src/libkvside.so.0", f"-Wl,-rpath,{OLD}/src"]
        subprocess.run(["cc", "-std=c99", SOURCE / f"examples/{name}.c", *library, "-o", tmp_path / name], check=True)
    script = './prefix_cache "$0"; ./prefill_decode decode "$1" | ./prefill_decode prefill "$0" "$2"'
    subprocess.run(
        ["bash", "-eo", "pipefail", "-c", script, prefill.dir, decode.dir, address], cwd=tmp_path, check=True
    )
    assert prefill.json(NEW, "stats")["objects"] > 0
    assert decode.json(NEW, "stats")["bytes_pulled"] > 0


@pytest.mark.parametrize("builds", [(OLD, NEW), (NEW, OLD)], ids=["old reads", "new reads"])
def test_peers_of_both_releases_say_that_they_cannot_exchange_bytes(new_node, builds):
    reader, owner = new_node(), new_node()
    owner.start(builds[1], "--listen", "127.0.0.1:0")
    reader.start(builds[0], "--listen", "127.0.0.1:0", "--peer", owner.json(NEW, "stats")["listen"])
    wait_until(lambda: "cannot exchange bytes" in reader.json(builds[0], "peers")["peers"][0]["trouble"])
