import os
from pathlib import Path

import images
import pytest
from cluster import Cluster
from commands import DEPLOY, HERE, ROOT, run
from machine import inside, new_machine


def named_or_built(variable, tool):
    return Path(os.environ.get(variable) or run(ROOT / "tools" / tool, timeout_s=7200).splitlines()[-1])


@pytest.fixture(scope="session")
def package():
    return named_or_built("KVS_PACKAGE", "package")


@pytest.fixture(scope="session")
def sidecar_image(package):
    return images.image("kvside", images.debian("base"), [DEPLOY / "Containerfile", package])


@pytest.fixture(scope="session")
def engine_image():
    """deploy/engine.Containerfile on a bare Debian with Python, and then a client by the name of vllm."""
    steps = [DEPLOY / "engine.Containerfile", named_or_built("KVS_WHEEL", "wheel")]
    stand_in = [HERE / "engine/Containerfile", HERE / "engine/vllm.py"]
    return images.image("engine", images.debian("python", "python3-pip"), steps, stand_in)


@pytest.fixture(scope="module")
def machine():
    with new_machine() as machine:
        yield machine


@pytest.fixture(scope="module")
def node(sidecar_image, engine_image, machine):
    """A machine that is a Kubernetes cluster."""
    sandbox = images.image("sandbox", images.debian("base"), [HERE / "sandbox.Containerfile"])
    archives = map(inside, (sandbox, sidecar_image, engine_image))
    machine.run(inside(HERE / "kubernetes-up.sh"), "localhost/sandbox:test", *archives)
    machine.run("kubectl", "label", "node", "machine", "kvside/enabled=true")
    return machine


@pytest.fixture
def cluster(node):
    """A new namespace there. Its state is printed at the end, which pytest shows if the test has failed."""
    cluster = Cluster(node)
    yield cluster
    cluster.describe()
    cluster.remove()
