"""A machine of the test's own, in which container runtimes, Kubernetes and systemd can run."""

import contextlib
import subprocess
import tempfile
from pathlib import Path

import images
from commands import HERE, ROOT, run

PACKAGES = (
    *("catatonit", "containerd", "containernetworking-plugins", "conntrack", "curl", "iproute2", "iptables"),
    *("nftables", "openssl", "podman", "procps", "runc", "systemd-container"),
)


def inside(path):
    """Where a machine has this file of the repository."""
    return "/repo" / path.relative_to(ROOT)


class Machine:
    def __init__(self, root, pid):
        self.root, self.pid = root, pid

    def words(self, *command):
        return [str(word) for word in (HERE / "machine-enter.sh", self.pid, *command)]

    def run(self, *command, stdin=""):
        return run(*self.words(*command), stdin=stdin)

    def start(self, *command):
        """The command runs until the machine ends, and logs to /var/log/COMMAND.log there."""
        self.run("sh", "-c", 'setsid --fork "$0" "$@" </dev/null >"/var/log/$0.log" 2>&1', *command)

    def write(self, path, text):
        self.run("sh", "-c", 'cat >"$0"', path, stdin=text)

    def shared_memory_bytes(self):
        """What its /dev/shm takes, with the files that are removed but still mapped."""
        return int(self.run("df", "--block-size=1", "--output=used", "/dev/shm").split()[1])


@contextlib.contextmanager
def new_machine():
    with tempfile.TemporaryDirectory() as scratch:
        (root := Path(scratch, "root")).mkdir()
        run("tar", "--extract", "--file", images.debian("machine", *PACKAGES), "--directory", root)
        with subprocess.Popen([HERE / "machine.sh", root], stdin=subprocess.PIPE, stdout=subprocess.PIPE) as process:
            pid = process.stdout.readline()
            assert pid, "the machine did not start"
            yield Machine(root, int(pid))
