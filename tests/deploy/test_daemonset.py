"""The layout daemonset on a real node."""

import json

import yaml
from cluster import ENGINE_IMAGE
from commands import DEPLOY, LOCK_FILE_BYTES, eventually

MIB = 1 << 20


def start_engine(cluster):
    """The plain manifest of a client, with the engine in its container."""
    pod = yaml.safe_load((DEPLOY / "kubernetes/node-client.yaml").read_text())
    pod["metadata"] = {"name": "engine", "labels": {"app": "engine"}}
    pod["spec"]["containers"][0] |= {"name": "engine", "image": ENGINE_IMAGE, "command": ["vllm"]}
    cluster.kubectl("apply", "--filename=-", stdin=json.dumps(pod))
    (engine,) = cluster.pods("app=engine")
    eventually(engine.wait_for_hits)
    return engine


def test_upgrades_to_a_larger_and_a_smaller_size_keep_a_live_lease_and_the_key(cluster):
    cluster.install("kvside", {"size": "256MiB"})
    (sidecar,) = cluster.pods()
    # The engine's object then lies beyond what the smallest arena will have.
    sidecar.sidecar("sh", "-ec", "for key in $(seq 20); do head -c 10M /dev/urandom | kvctl put $key -; done")
    engine = start_engine(cluster)
    key = sidecar.kvctl("stats")["cluster_keys"]

    def upgrade(size_mib):
        (predecessor,) = cluster.pods()
        engine.report("/reset")
        cluster.install("kvside", {"size": f"{size_mib}MiB"})
        (sidecar,) = cluster.pods()
        assert sidecar.name != predecessor.name
        report, stats = engine.wait_for_hits(), sidecar.kvctl("stats")
        taken_mib = cluster.machine.shared_memory_bytes() // MIB
        print(f"At {size_mib} MiB: {stats['objects']} objects, {taken_mib} MiB of /dev/shm, and the engine has", report)
        # A held object past the arena's new end counts on top.
        assert stats["bytes_capacity"] // MIB in (size_mib, size_mib + 1) and stats["cluster_keys"] == key
        assert report["is_view_intact"] and stats["leases"] >= 1
        return sidecar, stats["objects"]

    assert upgrade(384)[1] == 21
    sidecar, objects = upgrade(64)
    assert 1 < objects < 21
    # Once its key is removed, only the lease keeps these puts from the bytes of the engine's object.
    sidecar.kvctl("-n", "engine", "flush")
    sidecar.sidecar("sh", "-ec", "for key in $(seq 128); do head -c 1M /dev/zero | kvctl -n flood put $key -; done")
    checks = engine.report()["checks"]
    assert eventually(lambda: (report := engine.report())["checks"] > checks + 1 and report)["is_view_intact"]
    cluster.kubectl("delete", "pod", engine.name)
    eventually(lambda: cluster.machine.shared_memory_bytes() < 96 * MIB)
    assert sidecar.kvctl("stats")["bytes_capacity"] == 64 * MIB


def test_an_uninstall_leaves_no_memory_and_no_object(cluster):
    cluster.install("kvside", {"size": "256MiB"})
    assert "Succeeded" in cluster.helm("test", "kvside")
    before = cluster.machine.shared_memory_bytes()
    cluster.helm("uninstall", "kvside")
    after = cluster.machine.shared_memory_bytes()
    print(f"The node's /dev/shm held {before} bytes before the uninstall, and {after} once it had returned.")
    assert before > 256 * MIB and after <= LOCK_FILE_BYTES
    kinds = "all,secrets,configmaps,serviceaccounts,roles,rolebindings,networkpolicies"
    eventually(lambda: not cluster.get(kinds, "--selector=app.kubernetes.io/name=kvside")["items"])
    assert cluster.namespace not in cluster.kubectl("get", "priorityclasses")


def test_the_cache_can_outlast_an_uninstall(cluster):
    values = {"daemonset": {"freeOnUninstall": False}}
    cluster.install("kvside", values)
    cluster.pods()[0].sidecar("kvctl", "put", "chunk", "-", stdin="kept")
    cluster.helm("uninstall", "--wait", "kvside")
    cluster.install("kvside", values)
    assert cluster.pods()[0].sidecar("kvctl", "get", "chunk") == "kept"


def test_a_key_is_rotated_through_the_secret_and_an_upgrade_keeps_the_new_one(cluster):
    cluster.install("kvside", {})
    (sidecar,) = cluster.pods()
    before, key = sidecar.kvctl("stats")["cluster_keys"], sidecar.sidecar("kvctl", "keygen", "-")
    cluster.kubectl("patch", "secret", "kvside-key", "--patch", json.dumps({"stringData": {"cluster.key": key}}))
    eventually(lambda: sidecar.sidecar("cat", "/etc/kvside-key/cluster.key") == key)
    sidecar.sidecar("sh", "-c", "kill -HUP 1")
    eventually(lambda: sidecar.kvctl("stats")["cluster_keys"] != before)
    cluster.install("kvside", {"size": "32MiB"})
    assert cluster.pods()[0].sidecar("cat", "/etc/kvside-key/cluster.key") == key


def test_on_the_hosts_network_the_payload_is_encrypted(cluster):
    cluster.install("kvside", {"daemonset": {"hostNetwork": True}})
    (sidecar,) = cluster.pods()
    assert sidecar.address == cluster.get("node", "machine")["status"]["addresses"][0]["address"]
    assert sidecar.kvctl("stats")["transport"] == "curve"


def test_the_plain_manifests_run(cluster):
    cluster.apply_plain("daemonset.yaml", "node-client.yaml")
    eventually(lambda: cluster.get("pod", "kvside-client")["status"]["phase"] == "Succeeded")
    assert cluster.kubectl("logs", "kvside-client") == "hello\n"
