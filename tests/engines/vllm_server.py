"""Servers in processes of their own: `vllm serve`, and the routers before it."""

import json
import os
import signal
import socket
import subprocess
import sys
from contextlib import suppress
from pathlib import Path

import requests
from conftest import wait_until
from vllm_engine import OPTIONS, readme_flag

HTTP = requests.Session()
HTTP.trust_env = False


def free_port():
    with socket.create_server(("127.0.0.1", 0)) as probe:
        return probe.getsockname()[1]


class Server:
    def __init__(self, command, port, variables=None):
        self.url, self._command, self._variables = f"http://127.0.0.1:{port}", command, os.environ | (variables or {})
        self.start()

    def __enter__(self):
        return self

    def __exit__(self, *_):
        self.kill()

    def start(self):
        self._process = subprocess.Popen(self._command, env=self._variables, start_new_session=True)

    def kill(self):
        with suppress(ProcessLookupError):
            os.killpg(self._process.pid, signal.SIGKILL)
        self._process.wait()

    def get(self, path):
        """None until the server answers."""
        assert self._process.poll() is None
        with suppress(requests.ConnectionError):
            return HTTP.get(f"{self.url}/{path}")

    def await_health(self):
        wait_until(lambda: self.get("health"), 900)

    def post(self, path, headers=None, **body):
        reply = HTTP.post(f"{self.url}/{path}", json=body, headers=headers)
        assert reply.ok, reply.text
        return reply.json()

    def complete(self, prompt, headers=None, **more):
        body = {"prompt": prompt, "max_tokens": 8, "temperature": 0, "ignore_eos": True, "return_token_ids": True}
        return self.post("v1/completions", headers, **body | more)

    def metric(self, name):
        lines = self.get("metrics").text.splitlines()
        return sum(float(line.split()[-1]) for line in lines if line.startswith(f"vllm:{name}_total"))


def serve(model, sidecar, **options):
    """With the README's flag."""
    port = free_port()
    command = [Path(sys.executable).with_name("vllm"), "serve", model, "--kv-transfer-config", readme_flag()]
    command += ["--host=127.0.0.1", f"--port={port}"]
    for name, value in (OPTIONS | options).items():
        flag = name.replace("_", "-")
        if isinstance(value, bool):
            command.append(f"--{flag}" if value else f"--no-{flag}")
        else:
            command += [f"--{flag}", value if isinstance(value, str) else json.dumps(value)]
    return Server(command, port, {"KVSIDE_DIR": str(sidecar.dir)})
