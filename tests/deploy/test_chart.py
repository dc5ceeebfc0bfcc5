"""What the chart renders. These tests need no cluster, package or wheel."""

import base64
import json
import re

import pytest
import yaml
from commands import CHART, DEPLOY, ROOT, Failed, run

MANIFESTS = DEPLOY / "kubernetes"
IN_POD = {"layout": "in-pod", "engine": {"image": "engine:1", "model": "model"}}


def template(values):
    return run("helm", "template", "kvside", CHART, "--values=-", stdin=json.dumps({"image": "kvside:1"} | values))


def render(values):
    return {(each["kind"], each["metadata"]["name"]): each for each in yaml.safe_load_all(template(values))}


def pod_of(values):
    return render(values)["Deployment" if "engine" in values else "DaemonSet", "kvside"]["spec"]["template"]["spec"]


def container_of(values, name="kvside"):
    pod = pod_of(values)
    return next(each for each in pod["initContainers"] + pod["containers"] if each["name"] == name)


def test_the_plain_manifests_are_current(tmp_path):
    run(MANIFESTS / "generate", tmp_path)
    kept, made = ({path.name: path.read_text() for path in each.glob("*.yaml")} for each in (MANIFESTS, tmp_path))
    assert kept == made, "run deploy/kubernetes/generate"


def test_the_chart_has_the_projects_version():
    version = re.search(r"^  version: '(.*)',$", (ROOT / "meson.build").read_text(), re.MULTILINE)[1]
    chart = yaml.safe_load((CHART / "Chart.yaml").read_text())
    assert (chart["version"], chart["appVersion"]) == (version, version)


@pytest.mark.parametrize("layout", [{}, IN_POD])
def test_the_sidecars_pod_takes_a_service_account(layout):
    assert "serviceAccountName" not in pod_of(layout)
    assert pod_of(layout | {"serviceAccountName": "s3"})["serviceAccountName"] == "s3"


@pytest.mark.parametrize("version", ["1.29", "1.37"])
def test_all_fits_the_strict_schemas(version, tmp_path):
    more = {
        "imagePullSecrets": [{"name": "registry"}],
        "env": [{"name": "UCX_IB_GID_INDEX", "value": "3"}],
        "volumes": [{"name": "disk", "hostPath": {"path": "/mnt/nvme"}}],
        "volumeMounts": [{"name": "disk", "mountPath": "/disk"}],
    }
    engine = IN_POD["engine"] | {key: more[key] for key in ("env", "volumes", "volumeMounts")}
    (tmp_path / "daemonset.yaml").write_text(template(more | {"monitoring": {"dashboard": True}}))
    (tmp_path / "in-pod.yaml").write_text(template(more | IN_POD | {"engine": engine | {"nodeSelector": {"gpu": 1}}}))
    files = [*MANIFESTS.glob("*.yaml"), *tmp_path.iterdir()]
    validate = ["kubernetes-validate", "--strict", "--kubernetes-version", version]
    objects = sum(len(list(yaml.safe_load_all(path.read_text()))) for path in files)
    assert run(*validate, *files).count("passed for resource") == objects

    (tmp_path / "wrong.yaml").write_text(template({}).replace("nodeSelector", "nodeSelectors"))
    with pytest.raises(Failed, match="nodeSelectors"):
        run(*validate, tmp_path / "wrong.yaml")


@pytest.mark.parametrize(
    ("size", "flag", "memory"),
    [
        ("64MiB", "64MiB", "2112Mi"),
        ("64Gi", "64GiB", "67712Mi"),
        ("512g", "512GiB", "515Gi"),
        ("2 TiB", "2048GiB", "2054Gi"),
    ],
)
def test_the_limits_follow_the_size(size, flag, memory):
    for layout in ({}, IN_POD):
        sidecar = container_of(layout | {"size": size})
        assert f"--size={flag}" in sidecar["args"]
        assert sidecar["resources"] == {"requests": {"cpu": "2", "memory": memory}, "limits": {"memory": memory}}
    assert pod_of(IN_POD | {"size": size})["volumes"][0]["emptyDir"] == {"medium": "Memory", "sizeLimit": memory}


def test_the_payload_is_encrypted_unless_another_transport_is_asked_for():
    for values in {}, IN_POD:
        assert "--transport=curve" in container_of(values)["args"]
    assert "--transport=tcp" in container_of({"transport": "tcp"})["args"]


def test_each_install_makes_its_own_key():
    keys = {base64.b64decode(render({})["Secret", "kvside-key"]["data"]["cluster.key"]) for _ in range(2)}
    assert len(keys) == 2 and all(re.fullmatch(rb"[0-9a-f]{64}\n", key) for key in keys)
    assert not [kind for kind, _ in render({"key": {"existingSecret": "mine"}}) if kind == "Secret"]


def test_values_stay_text():
    text = "a: [b\n- \"c\" 'd' #e {{ fail }} $(POD_IP) é"
    word = text.replace("$", "$$")  # Kubernetes undoes this, and would expand $(POD_IP) otherwise.
    settings = {"disk": text, "max_objects": 1000000, "operator": ["01", "02"], "small-pages": True}
    assert container_of({"settings": settings})["args"][-5:] == [
        *(f"--disk={word}", "--max-objects=1000000", "--operator=01", "--operator=02", "--small-pages=true")
    ]
    engine = container_of(IN_POD | {"engine": {"image": text, "model": text, "args": [text, 1000000]}}, "engine")
    assert [engine["image"], engine["command"][2], *engine["command"][-2:]] == [text, word, word, "1000000"]
    pod = pod_of({"image": text, "daemonset": {"nodeSelector": {"gpu": True}, "hostPath": f"/mnt/{text}"}})
    assert [pod["containers"][0]["image"], pod["volumes"][0]["hostPath"]["path"]] == [text, f"/mnt/{text}"]
    assert pod["nodeSelector"] == {"gpu": "true"}


def test_another_engines_command_replaces_vllms():
    engine = {"image": "engine:1", "command": ["python3", "-m", "sglang.launch_server"], "args": ["--tp", 8]}
    assert container_of(IN_POD | {"engine": engine}, "engine")["command"] == [*engine["command"], "--tp", "8"]


@pytest.mark.parametrize(
    ("values", "cause"),
    [
        *(({"size": size}, "size must be a whole number of MiB") for size in ("80%", "8GB", "1.5GiB", "0GiB", "", 64)),
        ({"size": "33TiB"}, "past the limit of 32TiB"),
        ({"overhead": "some"}, "overhead must be"),
        ({"image": ""}, "set image to"),
        ({"layout": "sidecar"}, "layout.*daemonset.*in-pod"),
        ({"sizes": "1GiB"}, "sizes"),
        ({"daemonset": {"hostpath": "/a/b"}}, "hostpath"),
        *(({"daemonset": {"hostPath": path}}, "for kvside alone") for path in ("/", "/dev/shm/", "/etc", "kvside")),
        ({"settings": {"--eviction": "lru"}}, "no dashes in front"),
        ({"settings": {"size": "1GiB"}}, "which the chart sets itself"),
        ({"settings": {"wipe": True}}, "would discard the cache"),
        ({"drainSeconds": 90}, "less than stopSeconds"),
        ({"layout": "in-pod"}, "set engine.image"),
        ({"layout": "in-pod", "engine": {"image": "engine:1"}}, "set engine.model"),
        ({"layout": "in-pod", "engine": IN_POD["engine"] | {"port": 7080}}, "the sidecar's ports"),
    ],
)
def test_a_bad_value_is_refused_with_its_cause(values, cause):
    with pytest.raises(Failed, match=f"ended with 1: (?s:.*){cause}"):
        template(values)
