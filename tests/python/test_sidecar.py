"""The private sidecar."""

import re
import signal
import socket
from pathlib import Path

import pytest
from support import ROOT, python, state_of, wait_until

import kvside


def test_it_keeps_its_cache_and_its_port_through_a_kill():
    with kvside.Sidecar("4MiB", listen="127.0.0.1:0") as sidecar, sidecar.connect() as client:
        space, address, pid = client.namespace("test"), sidecar.address, sidecar.pid
        client.put(space, ["a"], [b"value"])
        sidecar.stop(signal.SIGKILL)
        assert sidecar.pid is None
        with socket.socket() as holder:  # Or another test could get the port.
            holder.setsockopt(socket.SOL_SOCKET, socket.SO_REUSEADDR, 1)
            holder.bind(("127.0.0.1", int(address.split(":")[1])))
            sidecar.start()
        assert client.report()["pid"] == sidecar.pid != pid
        assert client.report()["listen"] == sidecar.address == address
        assert bytes(client.lock(space, ["a"]).view(0)) == b"value"
        pid = sidecar.pid
    assert state_of(pid) is None and not sidecar.dir.parent.exists()
    with pytest.raises(kvside.ClosedError):
        sidecar.start()


@pytest.mark.parametrize("end", ["pass", "os.kill(os.getpid(), 9)"])
def test_it_ends_with_its_owner(end):
    code = f"import kvside, os\nsidecar = kvside.Sidecar('4MiB')\nprint(sidecar.pid, sidecar.dir, flush=True)\n{end}"
    pid, place = python(code).stdout.split()
    wait_until(lambda: state_of(pid) in (None, "Z") and not Path(place).parent.exists())


def test_its_client_keeps_it_running(monkeypatch):
    monkeypatch.setenv("KVSIDE_LISTEN", "meant for the node's own sidecar")
    client = kvside.Sidecar("4MiB").connect()
    pid = client.report()["pid"]
    del client
    assert state_of(pid) is None


def test_a_failed_start_gives_the_cause():
    with pytest.raises(kvside.InvalidError, match="plenty"):
        kvside.Sidecar("plenty")


@pytest.mark.parametrize(
    "page", ["README.md", *(f"docs/{name}.md" for name in ("python", "device", "handoff", "events"))]
)
def test_the_examples_of_the_manual_run(page):
    examples = re.findall(r"```python\n(import kvside\n.*?)```", (ROOT / page).read_text(), re.DOTALL)
    assert examples
    for example in examples:
        outcome = python(example)
        assert (outcome.returncode, outcome.stderr) == (0, "")
