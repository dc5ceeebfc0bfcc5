"""The Debian package and its unit, in a Debian that systemd boots."""

import json
import secrets
import time

import images
import pytest
from commands import LOCK_FILE_BYTES, Failed, eventually, run

PAYLOAD = secrets.token_hex(1 << 20)
SETTINGS = "/etc/kvside/kvsided.toml"


class Host:
    def __init__(self, machine):
        self.machine = machine
        flags = ["--boot", "--private-network", "--register=no", "--keep-unit", "--link-journal=no"]
        machine.start("systemd-nspawn", *flags, "--resolv-conf=off", "--console=passive", "--directory=/srv/host")
        self.pid = eventually(lambda: machine.run("pgrep", "--exact", "--oldest", "systemd").strip())
        eventually(lambda: self.run("systemctl", "is-active", "multi-user.target"))

    def run(self, *command, stdin=""):
        return self.machine.run("nsenter", "--target", self.pid, "--all", *command, stdin=stdin)

    def kvctl(self, *words, user="engine", stdin=""):
        return self.run("runuser", "--user", user, "--", "kvctl", *words, stdin=stdin)

    def stats(self):
        return json.loads(self.kvctl("--json", "stats"))

    def unit(self, name):
        return self.run("systemctl", "show", "kvside", "--value", "--property", name).strip()

    def set(self, **settings):
        lines = [f"{key} = {json.dumps(value)}\n" for key, value in ({"group": "kvside"} | settings).items()]
        self.run("tee", SETTINGS, stdin="".join(lines))

    def shared_memory_bytes(self):
        return int(self.run("df", "--block-size=1", "--output=used", "/dev/shm").split()[1])


@pytest.fixture(scope="module")
def booted(package, machine):
    base = images.debian("systemd", "dbus", "procps", "sudo", "systemd", "iproute2")
    (root := machine.root / "srv/host").mkdir()
    run("tar", "--extract", "--file", images.with_package("installed", base, package), "--directory", root)
    host = Host(machine)
    assert (host.unit("UnitFileState"), host.unit("ActiveState")) == ("disabled", "inactive")
    host.run("useradd", "--groups", "kvside", "engine")
    host.run("useradd", "stranger")
    host.run("cp", SETTINGS, "/root/")
    return host


@pytest.fixture
def host(booted):
    """The service runs with the package's own settings, and has one object."""
    booted.run("cp", "/root/kvsided.toml", SETTINGS)
    booted.run("systemctl", "enable", "--now", "kvside")
    booted.kvctl("put", "chunk", "-", stdin=PAYLOAD)
    yield booted
    print(booted.run("journalctl", "--unit=kvside", "--lines=20"))
    booted.run("systemctl", "disable", "--now", "kvside")
    booted.run("systemctl", "stop", "test-*")
    booted.run("find", "/dev/shm", "-mindepth", "1", "-delete")


def test_it_has_what_a_c_program_needs(booted):
    for pattern in ("include/kvside.h", "lib/*/libkvside.so", "lib/*/pkgconfig/kvside.pc"):
        assert [path for path in (booted.machine.root / "srv/host/usr").glob(pattern) if path.exists()], pattern


def test_the_unit_is_sound_and_serves_only_its_group(host):
    assert host.run("sh", "-c", "systemd-analyze verify --man=no kvside.service 2>&1") == ""
    assert host.kvctl("get", "chunk") == PAYLOAD
    with pytest.raises(Failed, match="ermission"):
        host.kvctl("--timeout=1", "get", "chunk", user="stranger")


def test_a_restart_and_an_upgrade_keep_the_cache_and_a_lease(host):
    host.run("systemd-run", "--unit=test-holder", "--uid=engine", "kvctl", "lock", "chunk", "--", "sleep", "infinity")
    eventually(lambda: host.stats()["leases"] == 1)
    host.set(size="64MiB")
    for command in (["systemctl", "restart", "kvside"], ["dpkg", "--install", "/kvside.deb"]):
        predecessor = host.unit("MainPID")
        host.run(*command)
        assert host.unit("MainPID") not in (predecessor, "0")
        assert (host.stats()["leases"], host.stats()["bytes_capacity"]) == (1, 64 << 20)
        assert host.kvctl("get", "chunk") == PAYLOAD


def test_systemd_starts_it_again_after_any_number_of_kills(host):
    costs_s = []
    # By default systemd gives up after five starts in ten seconds.
    for _ in range(7):
        began = time.monotonic()
        host.run("sh", "-c", "systemctl kill --signal=KILL kvside && kvctl ping --wait 60")
        costs_s.append(round(time.monotonic() - began, 2))
    print("The seconds from each kill to an answer:", costs_s)
    eventually(lambda: (host.unit("NRestarts"), host.unit("ActiveState")) == ("7", "active"))
    assert host.kvctl("get", "chunk") == PAYLOAD


def test_the_watchdog_ends_a_sidecar_that_is_stuck(host):
    stuck = host.unit("MainPID")
    host.run("kill", "-STOP", stuck)
    eventually(lambda: host.unit("MainPID") not in (stuck, "0"))
    assert "Watchdog timeout" in host.run("journalctl", "--unit=kvside")
    assert host.kvctl("--timeout=60", "get", "chunk") == PAYLOAD


def test_a_wrong_setting_is_not_retried(host):
    host.set(size="some")
    with pytest.raises(Failed):
        host.run("systemctl", "restart", "kvside")
    assert (host.unit("ActiveState"), host.unit("ExecMainStatus")) == ("failed", "2")


def test_an_address_that_comes_up_late_is_waited_for(host):
    host.set(size="1GiB", http="198.18.0.1:7090")
    with pytest.raises(Failed):
        host.run("systemctl", "restart", "kvside")
    eventually(lambda: int(host.unit("NRestarts")) > 5)
    host.run("ip", "address", "add", "198.18.0.1/32", "dev", "lo")
    assert host.kvctl("--timeout=60", "get", "chunk") == PAYLOAD


def test_the_sandbox_admits_peers_and_a_disk_and_a_reload_reads_the_key(host):
    steps = [
        "link add near type veth peer far",
        "address add 198.18.2.1/24 dev near",
        "link set near up",
        "link set far up",
    ]
    host.run("ip", "-batch", "-", stdin="\n".join(steps))
    key = "/etc/kvside/cluster.key"
    host.run("sh", "-c", 'kvctl keygen "$0" && chown kvside "$0"', key)
    host.set(size="1GiB", listen="198.18.2.1:7070", cluster_key=key, disk="/var/cache/kvside", disk_size="128MiB")
    host.run("systemctl", "restart", "kvside")
    eventually(lambda: host.stats()["disk_objects"] == 1)
    peer = ["--dir=/dev/shm/peer", "--size=16MiB", "--listen=198.18.2.1:7170", "--peer=198.18.2.1:7070"]
    host.run("systemd-run", "--unit=test-peer", "--service-type=notify", "kvsided", *peer, "--cluster-key", key)
    assert eventually(lambda: host.kvctl("--dir=/dev/shm/peer", "get", "chunk", user="root")) == PAYLOAD

    before = host.stats()["cluster_keys"]
    host.run("sh", "-c", 'kvctl keygen - >>"$0" && systemctl reload kvside', key)
    eventually(lambda: host.stats()["cluster_keys"] != before)


def test_a_stop_keeps_the_memory_and_removing_the_package_frees_it(host):
    host.run("systemctl", "stop", "kvside")
    assert host.shared_memory_bytes() > 1 << 30
    host.run("systemctl", "start", "kvside")
    assert host.kvctl("get", "chunk") == PAYLOAD
    host.run("dpkg", "--remove", "kvside")
    left = host.shared_memory_bytes()
    host.run("dpkg", "--install", "/kvside.deb")
    assert left <= LOCK_FILE_BYTES
