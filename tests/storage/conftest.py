"""The stores: MinIO and SeaweedFS, which both check signatures, and a folder."""

import json
import os
import shutil
import subprocess
import tempfile
import time
from pathlib import Path

import pytest

URL, KEY, SECRET = "http://127.0.0.1:9000", "kvsidetest", "kvsidetestsecret"
CURL = ["curl", "-sf", "--aws-sigv4", "aws:amz:us-east-1:s3", "-u", f"{KEY}:{SECRET}"]
CURL += ["-H", "x-amz-content-sha256: UNSIGNED-PAYLOAD"]


def wait_until(condition):
    deadline = time.monotonic() + 120
    while not condition():
        assert time.monotonic() < deadline, "the condition never held"
        time.sleep(0.02)


class Store:
    def __init__(self, kind, home):
        self.kind, self.home, self._process = kind, home, None
        self.url = f"file://{home}" if kind == "folder" else "s3://cache/team/kv"

    def start(self):
        servers, variables = Path(os.environ["SERVERS"]), {"HOME": str(self.home)}
        if self.kind == "minio":
            command = [servers / "minio", "server", "--quiet", "--address", "127.0.0.1:9000", self.home / "data"]
            variables |= {"MINIO_ROOT_USER": KEY, "MINIO_ROOT_PASSWORD": SECRET, "MINIO_BROWSER": "off"}
            variables |= {"MINIO_UPDATE": "off"}
        elif self.kind == "seaweedfs":
            user = {"name": KEY, "credentials": [{"accessKey": KEY, "secretKey": SECRET}], "actions": ["Admin"]}
            (self.home / "users.json").write_text(json.dumps({"identities": [user]}))
            command = [servers / "weed", "server", f"-dir={self.home}", "-ip=127.0.0.1", "-master.telemetry=false"]
            command += ["-volume.max=64", "-master.volumeSizeLimitMB=1024", "-s3", "-s3.port=9000"]
            command += [f"-s3.config={self.home}/users.json"]
        else:
            return
        with (self.home / "log").open("ab") as log:
            self._process = subprocess.Popen(command, env=variables, cwd=self.home, stdout=log, stderr=log)
        # The bucket also has a file that is not kvside's.
        requests = [*CURL, "-X", "PUT", f"{URL}/cache"], [*CURL, "-X", "PUT", "-d", "x", f"{URL}/cache/team/kv/other"]
        wait_until(lambda: [subprocess.run(each, capture_output=True).returncode for each in requests][-1] == 0)

    def kill(self):
        if self._process:
            self._process.kill()
            self._process.wait()


@pytest.fixture(params=["minio", "seaweedfs", "folder"])
def store(request, monkeypatch):
    """It lies in memory, so that no disk sets the pace."""
    for name in [each for each in os.environ if each.startswith("AWS_") or each.lower().endswith("_proxy")]:
        monkeypatch.delenv(name)
    store = Store(request.param, Path(tempfile.mkdtemp(prefix="kvside-store.", dir="/dev/shm")))
    variables = {"HOME": store.home, "AWS_ENDPOINT_URL": URL, "AWS_ACCESS_KEY_ID": KEY, "AWS_SECRET_ACCESS_KEY": SECRET}
    for name, value in variables.items():
        monkeypatch.setenv(name, str(value))
    try:
        store.start()
        yield store
    finally:
        store.kill()
        shutil.rmtree(store.home)
