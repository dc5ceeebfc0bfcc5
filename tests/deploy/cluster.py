"""One namespace of a machine's Kubernetes cluster, and the chart in it."""

import contextlib
import json
import re
import secrets

from commands import CHART, DEPLOY, Failed, eventually
from machine import inside

SIDECAR_IMAGE, ENGINE_IMAGE = "localhost/kvside:test", "localhost/engine:test"
SMALL = {"image": SIDECAR_IMAGE, "size": "64MiB", "cpu": "50m"}
# What a plain manifest needs changed, for these images and a small node with no GPU.
SMALL_EDITS = {
    r'registry.example/kvside:[^"]*': SIDECAR_IMAGE,
    r'registry.example/vllm-kvside:[^"]*': ENGINE_IMAGE,
    r"--size=\w+": "--size=64MiB",
    r"memory: (\d{4,}Mi|\d+Gi)": "memory: 2Gi",
    'cpu: "2"': "cpu: 50m",
    "nvidia.com/gpu: 1": "",
}


def is_ready(pod):
    return any((each["type"], each["status"]) == ("Ready", "True") for each in pod["status"].get("conditions", []))


class Pod:
    def __init__(self, cluster, description):
        self.cluster, self.name = cluster, description["metadata"]["name"]
        self.address = description["status"]["podIP"]

    def get(self):
        return self.cluster.get("pod", self.name)

    def sidecar(self, *command, stdin=""):
        return self.cluster.kubectl("exec", "-i", self.name, "-c", "kvside", "--", *command, stdin=stdin)

    def engine(self, *command, stdin=""):
        return self.cluster.kubectl("exec", "-i", self.name, "-c", "engine", "--", *command, stdin=stdin)

    def kvctl(self, *words):
        return json.loads(self.sidecar("kvctl", "--json", *words))

    def report(self, path="/report"):
        """What engine/vllm.py has seen."""
        return json.loads(self.cluster.fetch(f"http://{self.address}:8000{path}"))

    def wait_for_hits(self):
        """Returns a report from after the engine's next hits."""
        before = self.report()["hits"]
        return eventually(lambda: (report := self.report())["hits"] > before + 2 and report)


class Cluster:
    def __init__(self, machine):
        self.machine, self.namespace = machine, f"test-{secrets.token_hex(3)}"
        self.kubectl("create", "namespace", self.namespace)
        eventually(lambda: self.get("serviceaccount", "default"))

    def kubectl(self, *words, stdin=""):
        return self.machine.run("kubectl", "--namespace", self.namespace, *words, stdin=stdin)

    def helm(self, *words, stdin=""):
        return self.machine.run("helm", "--namespace", self.namespace, *words, stdin=stdin)

    def get(self, *words):
        return json.loads(self.kubectl("get", "--output=json", *words))

    def fetch(self, url, *flags):
        return self.machine.run("curl", "--silent", "--show-error", "--fail", "--max-time", "20", *flags, url)

    def install(self, release, values):
        """Installs or upgrades the chart, and waits until its pods are ready."""
        words = ["upgrade", "--install", "--wait", "--timeout=4m", "--values=-", release, inside(CHART)]
        self.helm(*words, stdin=json.dumps(SMALL | values))

    def apply_plain(self, *names):
        key = secrets.token_hex(32)
        self.kubectl("create", "secret", "generic", "kvside-key", "--from-file=cluster.key=/dev/stdin", stdin=key)
        for name in names:
            manifest = (DEPLOY / "kubernetes" / name).read_text()
            for large, small in SMALL_EDITS.items():
                manifest = re.sub(large, small, manifest)
            self.kubectl("apply", "--filename=-", stdin=manifest)

    def pods(self, selector="app.kubernetes.io/component=sidecar", count=1):
        """Waits until there are that many, and all are ready."""

        def ready():
            found = self.get("pods", "--selector", selector)["items"]
            is_settled = all(is_ready(pod) and "deletionTimestamp" not in pod["metadata"] for pod in found)
            return is_settled and len(found) == count and [Pod(self, pod) for pod in found]

        return eventually(ready)

    def describe(self):
        with contextlib.suppress(Failed):
            print(self.kubectl("get", "events,pods"))
            for pod in self.kubectl("get", "pods", "--output=name").split():
                print(self.kubectl("logs", pod, "--all-containers", "--prefix", "--tail=20"))

    def remove(self):
        self.kubectl("delete", "daemonsets,deployments,jobs", "--all", "--cascade=foreground")
        self.kubectl("delete", "pods", "--all", "--now")
        self.kubectl("delete", "namespace", self.namespace, "--wait=false")
        self.machine.run("rm", "-rf", "/dev/shm/kvside")
