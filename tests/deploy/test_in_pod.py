"""The layout in-pod on a real node, in a namespace that enforces the Pod Security level "restricted"."""

import json
import secrets

import pytest
from cluster import ENGINE_IMAGE, SIDECAR_IMAGE
from commands import Failed, eventually

PAYLOAD = secrets.token_hex(1 << 20)


@pytest.fixture(autouse=True)
def restricted(cluster):
    cluster.kubectl("label", "namespace", cluster.namespace, "pod-security.kubernetes.io/enforce=restricted")
    with pytest.raises(Failed, match="violates PodSecurity"):
        cluster.kubectl("run", "unrestricted", "--image", SIDECAR_IMAGE)


def install(cluster, replicas, **values):
    engine = {"image": ENGINE_IMAGE, "model": "none", "replicas": replicas, "resources": {"limits": {"memory": "1Gi"}}}
    cluster.install("engine", {"layout": "in-pod", "engine": engine, **values})
    return cluster.pods(count=replicas)


def links(pod):
    return [row for row in pod.kvctl("peers")["peers"] if row["state"] == "up"]


def wait_for_links(pods):
    eventually(lambda: all(len(links(pod)) == len(pods) - 1 for pod in pods))


def ask_the_service(cluster):
    address = cluster.get("service", "engine")["spec"]["clusterIP"]
    return json.loads(cluster.fetch(f"http://{address}:8000/report"))


def restarts(pod):
    status = pod.get()["status"]
    return [each["restartCount"] for each in status["initContainerStatuses"] + status["containerStatuses"]]


@pytest.mark.parametrize("transport", ["tcp", "curve"])
def test_two_pods_pull_from_each_other_through_ports_that_the_policy_admits(cluster, transport):
    pods = install(cluster, 2, transport=transport)
    wait_for_links(pods)
    for owner, reader in (pods, pods[::-1]):
        owner.engine("kvctl", "put", owner.name, "-", stdin=PAYLOAD)
        assert reader.engine("kvctl", "lookup", owner.name) == "0\n"
        assert reader.engine("kvctl", "get", owner.name) == PAYLOAD
        assert [(row["transport"], row["bytes_pulled"]) for row in links(reader)] == [(transport, len(PAYLOAD))]

    rules = cluster.get("networkpolicy", "engine")["spec"]["ingress"]
    admitted = {each["port"] for rule in rules for each in rule["ports"]}
    sockets = [line.split() for line in pods[0].sidecar("cat", "/proc/net/tcp", "/proc/net/tcp6").splitlines()]
    listening = {int(fields[1].partition(":")[2], 16) for fields in sockets if fields[3] == "0A"}
    assert {7070, 7090, 8000} <= listening <= admitted


def test_three_kills_each_cost_under_a_second_and_the_endpoint_stays_ready(cluster):
    (pod,) = install(cluster, 1)
    eventually(lambda: ask_the_service(cluster))
    (before,) = cluster.get("endpointslices", "--selector=kubernetes.io/service-name=engine")["items"]
    assert [each["conditions"]["ready"] for each in before["endpoints"]] == [True]

    killed, costs_s = set(), []
    for _ in range(3):
        pod.wait_for_hits()
        pod.report("/reset")
        killed.add(pod.sidecar("sh", "-c", "read child </proc/1/task/1/children; kill -KILL $child && echo $child"))
        assert ask_the_service(cluster)["is_view_intact"]
        costs_s.append(round(pod.wait_for_hits()["longest_wait_s"], 3))
    print("After each kill, the seconds between two hits of the engine:", costs_s)
    assert len(killed) == 3 and max(costs_s) < 1
    assert pod.report()["is_view_intact"]
    assert restarts(pod) == [0, 0]
    # Any change, also one that was undone, would have given it another resourceVersion.
    assert cluster.get("endpointslice", before["metadata"]["name"]) == before


def test_the_engine_serves_beside_a_sidecar_with_a_bad_setting(cluster):
    (pod,) = install(cluster, 1, settings={"eviction": "$(POD_IP)"})
    # The sidecar got the value as it was typed, and has tried more than once.
    eventually(lambda: cluster.kubectl("logs", pod.name, "-c", "kvside").count("$(POD_IP)") >= 2)
    assert eventually(lambda: ask_the_service(cluster))["hits"] == 0
    assert restarts(pod) == [0, 0]


def test_the_engine_serves_without_the_key_and_has_a_cache_once_the_key_comes(cluster):
    (pod,) = install(cluster, 1, key={"existingSecret": "late"})
    assert eventually(lambda: ask_the_service(cluster))["hits"] == 0
    key = pod.sidecar("kvctl", "keygen", "-")
    cluster.kubectl("create", "secret", "generic", "late", "--from-file=cluster.key=/dev/stdin", stdin=key)
    assert pod.wait_for_hits()["is_view_intact"]
    assert restarts(pod) == [0, 0]


def test_a_pod_that_stops_gives_its_objects_to_its_peer(cluster):
    leaving, staying = pods = install(cluster, 2)
    wait_for_links(pods)
    leaving.engine("kvctl", "put", "chunk", "-", stdin=PAYLOAD)
    assert staying.engine("kvctl", "lookup", "chunk") == "0\n"
    cluster.kubectl("delete", "pod", leaving.name)
    assert staying.engine("kvctl", "lookup", "chunk") == "1\n"
    assert staying.engine("kvctl", "get", "chunk") == PAYLOAD


def test_the_plain_manifest_runs(cluster):
    cluster.apply_plain("in-pod.yaml")
    pods = cluster.pods(count=2)
    wait_for_links(pods)
    assert pods[0].wait_for_hits()["is_view_intact"]
