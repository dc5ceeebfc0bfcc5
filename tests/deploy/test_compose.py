"""deploy/compose.yaml, under Docker Compose with podman as its engine."""

import pytest
from commands import DEPLOY, Failed, eventually
from machine import inside

# A host may lack CAP_SYS_RESOURCE, without which podman cannot raise the limits as it does by default.
PODMAN_SETTINGS = """
[containers]
default_ulimits = []
[engine]
cgroup_manager = "cgroupfs"
events_logger = "file"
runtime = "runc"
"""


def test_the_client_is_served_and_the_cache_survives_a_crash(sidecar_image, machine):
    machine.write("/etc/containers/containers.conf", PODMAN_SETTINGS)
    machine.run("podman", "load", "--input", inside(sidecar_image))
    machine.run("podman", "tag", "localhost/kvside:test", "kvside")
    machine.start("podman", "system", "service", "--time=0", "unix:///run/podman.sock")

    def compose(*words):
        file = inside(DEPLOY / "compose.yaml")
        return machine.run("env", "DOCKER_HOST=unix:///run/podman.sock", "docker-compose", "--file", file, *words)

    eventually(lambda: compose("ps"))
    compose("up", "--detach", "kvside")
    sidecar = compose("ps", "--quiet", "kvside").strip()
    # Podman leaves health checks to systemd's timers, and this machine runs no systemd.
    eventually(lambda: machine.run("podman", "healthcheck", "run", sidecar) == "")
    assert compose("run", "--rm", "--no-tty", "client") == "hello\n"
    with pytest.raises(Failed, match="ermission"):
        stranger = ["--user=1000", "--network=none", "--volume=kvside_kvside:/kvside", "--entrypoint=kvctl", "kvside"]
        machine.run("podman", "run", "--rm", *stranger, "--dir=/kvside/cache", "--timeout=1", "ls")

    compose("exec", "--no-tty", "kvside", "sh", "-c", "read child </proc/1/task/1/children; kill -KILL $child")
    assert compose("exec", "--no-tty", "kvside", "kvctl", "--timeout=60", "get", "greeting") == "hello\n"
    assert machine.run("podman", "inspect", "--format={{.RestartCount}}", sidecar) == "0\n"
    assert "1.5 GiB" in compose("exec", "--no-tty", "kvside", "kvctl", "doctor")

    compose("stop")
    assert machine.run("podman", "inspect", "--format={{.State.ExitCode}}", sidecar) == "0\n"
    compose("down", "--volumes")
    assert "kvside_kvside" not in machine.run("cat", "/proc/mounts")
