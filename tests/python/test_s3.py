"""S3's credentials, pages, errors and retries."""

import os
import random
import subprocess

import pytest
from s3_mock import PAGE, Mock
from support import wait_until

import kvside
from kvside import Source, Status
from kvside.programs import program

KEYS = [f"key{number}" for number in range(24)]
VALUES = [random.Random(key).randbytes(50_000) for key in KEYS]
FLAGS = ["--object-store", "s3://bucket/some/prefix/", "--object-store-size", "64MiB"]


@pytest.fixture
def mock(monkeypatch, tmp_path):
    with Mock() as mock:
        for name in [each for each in os.environ if each.startswith("AWS_") or each.lower().endswith("_proxy")]:
            monkeypatch.delenv(name)
        monkeypatch.setenv("HOME", str(tmp_path))
        monkeypatch.setenv("AWS_ENDPOINT_URL", mock.url)
        yield mock


@pytest.fixture
def keys(monkeypatch, mock):
    monkeypatch.setenv("AWS_ACCESS_KEY_ID", "given")
    monkeypatch.setenv("AWS_SECRET_ACCESS_KEY", "secret")


class Node(kvside.Sidecar):
    def __init__(self, state="up"):
        super().__init__("8MiB", flags=FLAGS)
        self.client = self.connect(timeout=60)
        self.space = self.client.namespace("model")
        wait_until(lambda: self.stat("state") == state)

    def __exit__(self, *_):
        self.client.close()
        self.close()

    def stat(self, name):
        return self.client.report()[f"object_store_{name}"]

    def read(self):
        """Checks what hits."""
        with self.client.lock(self.space, KEYS) as lease:
            result = lease.wait()
            assert [bytes(lease.view(each)) for each in range(result.hits)] == VALUES[: result.hits]
            assert set(lease.sources()) <= {Source.OBJECT_STORE, Source.MEMORY}
        return result


def fill():
    with Node() as node:
        node.client.put(node.space, KEYS, VALUES)
        node.stop()


def test_a_new_node_reads_through_several_pages(mock, keys):
    fill()
    assert len(mock.files) > PAGE and all(each.startswith("some/prefix/data1-") for each in mock.files)
    with Node() as node, node.client.lock(node.space, KEYS) as lease:
        assert lease.wait().hits == len(KEYS) and set(lease.sources()) == {Source.OBJECT_STORE}
    assert mock.signers == {("given", "us-east-1", None)}


@pytest.mark.parametrize("fault", [(503, "SlowDown"), (500, "InternalError"), "cut"], ids=["slow", "error", "cut"])
def test_a_request_that_fails_is_tried_again(mock, keys, fault):
    for kind in "PUT", "LIST", "GET":
        faults = iter([fault] * 2)
        mock.fault = lambda each, kind=kind, faults=faults: next(faults, None) if each == kind else None
        if kind == "PUT":
            fill()
        with Node() as node:
            assert node.read().hits == len(KEYS) and node.stat("errors") == 0
        assert next(faults, None) is None


def test_a_read_goes_on_where_it_was_cut(mock, keys):
    fill()
    with Node() as node:
        faults = iter(["cut"] * 2)
        mock.fault = lambda kind: next(faults, None) if kind == "GET" else None
        assert node.read().hits == len(KEYS) and next(faults, None) is None


@pytest.mark.parametrize("fault", [(503, "SlowDown"), (403, "AccessDenied"), "hang"], ids=["slow", "denied", "hang"])
def test_a_store_that_keeps_failing_gives_misses_and_is_left_in_peace(mock, keys, fault):
    fill()
    with Node() as node:
        mock.fault = lambda kind: fault if kind == "GET" else None
        assert node.read().shortfall == Status.PEER_FAILED
        assert node.stat("trouble") and "\n" not in node.stat("trouble")
        assert Status.TIMEOUT in {node.read().shortfall for _ in range(20)}
        mock.fault = lambda _: None
        wait_until(lambda: node.read().hits == len(KEYS))


def test_a_full_store_is_still_read_and_gets_the_backlog_later(mock, keys):
    fill()
    with Node() as node:
        mock.fault = lambda kind: (507, "XMinioStorageFull") if kind == "PUT" else None
        node.client.put(node.space, ["new"], [bytes(300_000)])
        wait_until(lambda: "XMinioStorageFull" in node.stat("trouble"))
        assert node.read().hits == len(KEYS)
        mock.fault = lambda _: None
        wait_until(lambda: node.stat("bytes_written") == 300_000)


def test_a_stop_sits_out_one_failure_but_no_second(mock, keys):
    faults = iter([(403, "AccessDenied")])
    mock.fault = lambda kind: next(faults, None) if kind == "PUT" else None
    fill()
    with Node() as node:
        assert node.read().hits == len(KEYS)
        mock.fault = lambda kind: (403, "AccessDenied") if kind == "PUT" else None
        node.client.put(node.space, ["new"], [b"value"])
        node.stop()
        assert "the object store lacks 1 objects" in node.log


def test_files_that_others_have_deleted_are_misses(mock, keys):
    fill()
    with Node() as node:
        del mock.files[max(mock.files)]
        assert 0 < node.read().hits < len(KEYS) and node.stat("errors") == 0


def test_files_that_may_not_be_read_keep_no_others_closed(mock, keys):
    fill()
    faults = iter([(403, "AccessDenied")] * 2)
    mock.fault = lambda kind: next(faults, None) if kind == "GET" else None
    with Node() as node:
        assert node.stat("errors") == 2 and node.stat("objects") > 0 and node.stat("trouble") == ""


def test_a_bucket_that_is_missing_is_named(mock, keys):
    mock.fault = lambda _: (404, "NoSuchBucket")
    with Node("away") as node:
        assert "NoSuchBucket" in node.stat("trouble") and node.read().shortfall == Status.TIMEOUT
        doctor = subprocess.run([program("kvctl"), "--dir", node.dir, "doctor"], capture_output=True, text=True)
        assert doctor.returncode == 1 and "NoSuchBucket" in doctor.stdout


@pytest.mark.parametrize("start", ["", "\ufeff"], ids=["plain", "marked"])
def test_a_profile_gives_the_keys_the_region_and_the_endpoint(mock, monkeypatch, tmp_path, start):
    (folder := tmp_path / ".aws").mkdir()
    token = "t" * 2000 + "=="
    other = "[default]\naws_access_key_id = other\naws_secret_access_key = s\n"
    own = f"[team]\n# Rotated daily\nAWS_ACCESS_KEY_ID=ours \naws_secret_access_key = s\naws_session_token = {token}"
    (folder / "credentials").write_text(start + own + "\n\n" + other, newline="\r\n")
    nested = "s3 =\n  region = elsewhere\n  addressing_style = path\n"
    (folder / "config").write_text(f"{start}[profile team]\nregion = eu-west-1\n{nested}endpoint_url = {mock.url}/\n")
    monkeypatch.setenv("AWS_PROFILE", "team")
    monkeypatch.setenv("https_proxy", mock.url)  # So that not even a mistake reaches AWS.
    monkeypatch.delenv("AWS_ENDPOINT_URL")
    with Node():
        assert mock.signers == {("ours", "eu-west-1", token)}
    (folder / "config").write_text("[profile team\n")
    with pytest.raises(kvside.Error, match="line 1"):
        Node()


def test_a_web_identity_token_is_exchanged_again_when_the_credentials_expire(mock, monkeypatch, tmp_path):
    (token := tmp_path / "token").write_text("first+token\n")
    monkeypatch.setenv("AWS_WEB_IDENTITY_TOKEN_FILE", str(token))
    monkeypatch.setenv("AWS_ROLE_ARN", "arn:aws:iam::1:role/cache")
    monkeypatch.setenv("AWS_REGION", "us-west-2")
    with Node() as node:
        token.write_text("second")
        mock.expired.add("role1")
        wait_until(lambda: node.read() and ("role2", "us-west-2", "token") in mock.signers)
    assert [each["WebIdentityToken"] for each in mock.roles] == ["first+token", "second"]
    assert mock.roles[0]["RoleArn"] == "arn:aws:iam::1:role/cache"


def test_a_containers_agent_gives_the_keys(mock, monkeypatch, tmp_path):
    (tmp_path / "token").write_text("pod\n")
    monkeypatch.setenv("AWS_CONTAINER_CREDENTIALS_FULL_URI", f"{mock.url}/agent")
    monkeypatch.setenv("AWS_CONTAINER_AUTHORIZATION_TOKEN_FILE", str(tmp_path / "token"))
    with Node():
        assert mock.signers == {("pod", "us-east-1", "token")}
