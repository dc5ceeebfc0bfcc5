"""The cluster's calls, through the package. What they promise is tested on the C API."""

import pytest
from support import wait_until

import kvside


def test_a_prefix_is_found_prefetched_and_drained(tmp_path):
    with kvside.Sidecar("4MiB", listen="127.0.0.1:0") as a, kvside.Sidecar("4MiB", listen="127.0.0.1:0") as b:
        here, there = a.connect(), b.connect()
        space = here.namespace("test")
        here.link([b.address])
        there.put(there.namespace("test"), ["a", "b"], [b"first", b"second"])
        found = [(node["address"], node["found"]) for node in here.cluster.where(space, ["b", "c"])]
        assert found == [(a.address, [False, False]), (b.address, [True, False])]

        here.prefetch(space, ["a", "b"])
        wait_until(lambda: here.lookup(space, ["a", "b"]) == 2)
        here.put(space, ["c"], [b"third"])
        assert here.cluster.drain() == (3, 16)
        assert [node["stats"]["objects"] for node in here.cluster.stats()] == [3, 3]
        with pytest.raises(kvside.DeniedError, match="draining"):
            here.put(space, ["d"], [b""])
        here.cluster.resume()
        here.put(space, ["d"], [b""])

        (tmp_path / "key").write_text("5a" * 32)
        assert [node["status"] for node in here.cluster.flush(space, tmp_path / "key")] == ["denied", "denied"]


def test_a_probe_moves_bytes_both_ways_and_a_numa_node_is_only_a_wish():
    with kvside.Sidecar("4MiB", listen="127.0.0.1:0") as a, kvside.Sidecar("4MiB", listen="127.0.0.1:0") as b:
        here = a.connect()
        nodes = here.cluster.probe(b.address)
        assert [(node["address"], node["paths"]) for node in nodes] == [(each.address, "127.0.0.1") for each in (a, b)]
        assert all(node["bytes_per_second"] > 0 for node in nodes)
        for node in 3, None:
            here.set_numa_node(node)
            assert here.put(here.namespace("test"), [str(node)], [b"bytes"]) == [kvside.Status.OK]
