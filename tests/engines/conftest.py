"""What the suites share. Each runs in its own engine's environment, so this imports no engine."""

import time

import pytest

import kvside


def wait_until(condition, seconds=240):
    deadline = time.monotonic() + seconds
    while not condition():
        assert time.monotonic() < deadline, "the condition never held"
        time.sleep(0.01)


def stat(sidecar, name):
    with sidecar.connect(timeout=60) as client:
        return client.report()[name]


def objects(sidecar, prefix):
    """Counts those in the namespaces whose names begin so."""
    with sidecar.connect(timeout=60) as client:
        return sum(
            each["objects"] for each in client.report("namespaces")["namespaces"] if each["name"].startswith(prefix)
        )


@pytest.fixture
def sidecar():
    with kvside.Sidecar("32MiB", listen="127.0.0.1:0") as sidecar:
        yield sidecar


@pytest.fixture
def neighbour(sidecar):
    """It pulls from `sidecar`."""
    with kvside.Sidecar("32MiB", listen="127.0.0.1:0", peers=[sidecar.address], flags=["--peer-timeout=20"]) as other:
        yield other
