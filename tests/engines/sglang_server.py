"""A whole SGLang server on the CPU, started as docs/plugins.md says. It is forked, so SGLang is imported once."""

import json
import multiprocessing
import os
import signal
import socket
import urllib.error
import urllib.request
from contextlib import suppress
from pathlib import Path

import sglang_on_cpu  # noqa: F401
import torch
from conftest import wait_until
from recipes import command
from safetensors.torch import load_file
from sglang.srt.entrypoints.http_server import launch_server
from sglang.srt.managers.scheduler import Scheduler
from sglang.srt.model_executor.model_runner_components.weight_updater import WeightUpdater
from sglang.srt.server_args import prepare_server_args
from sglang.srt.utils import numa_utils

PAGE = 4
ON_CPU = f"""
    --device cpu --dtype float32 --attention-backend torch_native --skip-tokenizer-init --skip-server-warmup
    --sleep-on-idle --page-size {PAGE} --max-total-tokens 2048 --hicache-ratio 2 --hicache-storage-prefetch-policy
    wait_complete --host 127.0.0.1 --log-level warning --admin-api-key admin
""".split()


def receive_from_ipc(updater, request):
    """It stands in for checkpoint-engine, which needs a GPU. The one handle is a file."""
    (file,) = request.zmq_handles.values()
    updater.get_model().load_weights(load_file(file).items())
    return True, ""


def after_a_trainer(flush):
    """It stands in for a process that shares the weights' memory, and writes what is in MODEL.next before a flush."""

    def wrapped(scheduler, *arguments, **keywords):
        if (file := Path(scheduler.model_config.model_path).with_suffix(".next")).exists():
            scheduler.tp_worker.model_runner.model.load_weights(load_file(file).items())
            file.unlink()
        return flush(scheduler, *arguments, **keywords)

    return wrapped


def unpinned(make):
    return lambda *arguments, pin_memory=False, **keywords: make(*arguments, **keywords)


def serve(words):
    os.setsid()
    os.environ["SGLANG_NCCL_SO_PATH"] = os.devnull  # Ranks then use Gloo.
    numa_utils.init_threads_binding = lambda **_: "0"  # It wants a NUMA node for each rank.
    torch.Tensor.pin_memory = lambda tensor: tensor
    for name in "tensor", "empty", "zeros", "ones", "arange", "full":
        setattr(torch, name, unpinned(getattr(torch, name)))
    WeightUpdater.update_weights_from_ipc = receive_from_ipc
    Scheduler.flush_cache = after_a_trainer(Scheduler.flush_cache)
    multiprocessing.set_start_method("fork", force=True)
    multiprocessing.set_start_method = lambda *_, **__: None
    launch_server(prepare_server_args(words))


def storage_config(sidecar, **own):
    words = command("KvsideStorage")
    extra = json.loads(words[words.index("--hicache-storage-backend-extra-config") + 1])
    extra["kvside"] |= {"dir": str(sidecar.dir), "timeout": 60, "peer_timeout": 60, **own}
    return json.dumps(extra | {"prefetch_threshold": PAGE})


class Server:
    def __init__(self, sidecar, model, *flags, **own):
        """With no sidecar, it has no storage tier."""
        with socket.create_server(("127.0.0.1", 0)) as free:
            self.port = free.getsockname()[1]
        words = [str(model) if each == "MODEL" else each for each in command("KvsideStorage")[2:]]
        words = words[: words.index("--hicache-storage-backend")] if sidecar is None else words[:-1]
        words += [storage_config(sidecar, **own)] if sidecar else []
        context = multiprocessing.get_context("forkserver")
        context.set_forkserver_preload([__name__, "sglang.srt.models.registry"])
        self.process = context.Process(target=serve, args=([*words, *ON_CPU, f"--port={self.port}", *map(str, flags)],))
        self.process.start()

    def __enter__(self):
        try:
            wait_until(self._answers)
        except BaseException:
            self.__exit__()
            raise
        return self

    def __exit__(self, *_):
        with suppress(ProcessLookupError):
            os.killpg(self.process.pid, signal.SIGKILL)
        self.process.join()

    def _answers(self):
        if not self.process.is_alive():
            raise ChildProcessError("the server has ended")
        with suppress(OSError):
            return self.call("model_info", method="GET")

    def call(self, route, method="POST", **body):
        """Gives the reply, or None for a refusal."""
        data = json.dumps(body).encode() if method != "GET" else None
        headers = {"Content-Type": "application/json", "Authorization": "Bearer admin"}
        request = urllib.request.Request(f"http://127.0.0.1:{self.port}/{route}", data, headers, method=method)
        try:
            with urllib.request.build_opener(urllib.request.ProxyHandler({})).open(request, timeout=240) as reply:
                text = reply.read()
                return json.loads(text) if text.startswith(b"{") else True
        except urllib.error.HTTPError as error:
            print(route, error.read())
            return None

    def generate(self, tokens, **more):
        """Gives the new tokens, and how many of the prompt's came from the storage tier."""
        sampling = {"temperature": 0, "max_new_tokens": 8, "ignore_eos": True}
        reply = self.call("generate", input_ids=tokens, sampling_params=sampling, **more)
        return reply["output_ids"], (reply["meta_info"]["cached_tokens_details"] or {}).get("storage", 0)

    def flush(self):
        """It succeeds only when every write to the storage tier has ended."""
        assert self.call("flush_cache?timeout=200")
