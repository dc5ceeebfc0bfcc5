"""Real vLLM with no GPU, each engine in a process of its own."""

import itertools
import json
import multiprocessing
import os
import re
import time
from concurrent.futures import ProcessPoolExecutor
from functools import partial
from pathlib import Path
from typing import NamedTuple

import numpy as np
from conftest import wait_until

MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
BLOCK = 128
FINISH_SECONDS = 300
OPTIONS = {
    "worker_cls": "cpu_worker.Worker",
    "dtype": "float32",
    "enforce_eager": True,
    "compilation_config": {"custom_ops": ["none"]},
    "enable_prefix_caching": False,
    "kv_cache_memory_bytes": 256 << 20,
    "max_model_len": 1024,
}

# To import vLLM takes longer than to start a small engine, so all are forked from one process that has done it.
FORKS = multiprocessing.get_context("forkserver")
FORKS.set_forkserver_preload([__name__, "vllm.entrypoints.llm", "vllm.v1.engine.core", "cpu_worker"])


def readme_flag():
    return re.search(r"--kv-transfer-config '(.*?)'", (Path(__file__).parents[2] / "README.md").read_text(), re.S)[1]


def connector(sidecar, role="kv_both", **extra):
    """With deadlines that a busy machine meets."""
    extra = {"dir": str(sidecar.dir), "timeout": 30, "peer_timeout": 60} | extra
    return json.loads(readme_flag()) | {"kv_role": role, "kv_connector_extra_config": extra}


def offloading(spec="Spec", size=1 << 20, **extra):
    """vLLM's own, with the copies of cpu_offloading.py."""
    extra |= {"cpu_bytes_to_use": size, "spec_name": spec, "spec_module_path": "cpu_offloading"}
    return {"kv_connector": "OffloadingConnector", "kv_role": "kv_both", "kv_connector_extra_config": extra}


def multi(*children):
    extra = {"connectors": list(children)}
    return {"kv_connector": "MultiConnector", "kv_role": "kv_both", "kv_connector_extra_config": extra}


def namespaces(client):
    """The engines' own, sorted."""
    return sorted(
        each["name"] for each in client.report("namespaces")["namespaces"] if each["name"].startswith("vllm/")
    )


def objects(sidecar):
    """Counts the blocks, and not the published facts."""
    with sidecar.connect(timeout=60) as client:
        return sum(len(client.entries(client.namespace(name))) for name in namespaces(client))


def group_of(key):
    from kvside.vllm.keys import KEY

    return KEY.unpack(key)[1]


def replace_with_junk(sidecar, suffix, same_size=False, groups=None):
    """In the namespace whose name ends so, of all groups or of these. An object of another size fails its load."""
    with sidecar.connect(timeout=60) as client:
        (name,) = (each for each in namespaces(client) if each.endswith(suffix))
        space = client.namespace(name)
        entries = [each for each in client.entries(space) if groups is None or group_of(each.key) in groups]
        keys = [each.key for each in entries]
        client.remove(space, keys)
        client.put(space, keys, [b"B" * (each.size if same_size else 1) for each in entries], chained=False)


def flip_a_bit_of_each_block(sidecar, choice, hides_it=False):
    """The highest bit of an exponent, in the arena's file. To hide it is to store the damage with a fresh checksum."""
    with sidecar.connect(timeout=60) as client:
        readable, arena = client.mapping().readable, np.memmap(sidecar.dir / "arena", np.uint8, "r+")
        for space in map(client.namespace, namespaces(client)):
            for entry in client.entries(space):
                with client.lock(space, [entry.key], local=True, peek=True) as lease:
                    start = lease.array(0).ctypes.data - readable
                    arena[start + 4 * choice.randrange(entry.size // 4) + 3] ^= 0x40
                    damaged = bytes(lease.view(0))
                if hides_it:
                    client.remove(space, [entry.key])
                    client.put(space, [entry.key], [damaged], chained=False)


class Router:
    """Reads vLLM's KV events as a cache-aware router does, and keeps the blocks that they put in the sidecar."""

    def __init__(self, directory):
        import zmq
        from vllm.config import KVEventsConfig

        endpoint = f"ipc://{directory}/kv-events"
        self.config = KVEventsConfig(enable_kv_cache_events=True, endpoint=endpoint, replay_endpoint=f"{endpoint}-all")
        self._socket = zmq.Context.instance().socket(zmq.DEALER)
        self._socket.linger = 0
        self._socket.connect(self.config.replay_endpoint)

    def blocks(self, medium="CPU"):
        """Asks for all events so far, since a SUB socket would miss those that come before it has connected."""
        from msgspec import msgpack
        from vllm.distributed.kv_events import AllBlocksCleared, BlockStored, KVEventBatch

        found = {}
        self._socket.send_multipart([b"", bytes(8)])
        while self._socket.poll(60_000) and (batch := self._socket.recv_multipart()[-1]):
            for event in msgpack.decode(batch, type=KVEventBatch).events:
                if isinstance(event, AllBlocksCleared):
                    found = dict.fromkeys(found)
                for each in event.block_hashes if getattr(event, "medium", None) == medium else ():
                    if isinstance(event, BlockStored):
                        assert not found.get((event.group_idx, each))
                        found[event.group_idx, each] = event
                    else:
                        del found[event.group_idx, each]
        return [each for each in found.values() if each]


def hints(*actions, **payload):
    """The envelope, with an action of each of these types."""
    listed = [{"action_id": each, "action_type": each, "action_version": "1.0", "payload": payload} for each in actions]
    return {"protocol_version": "0.1", "message_id": os.urandom(8).hex(), "actions": listed}


def empty_arena(sidecar):
    """Once the disk has all."""
    with sidecar.connect(timeout=60) as client:
        wait_until(lambda: client.report()["disk_backlog"] == client.report()["bytes_held"] == 0)
        client.reserve(client.namespace("neighbour"), ["all"], [client.report()["bytes_capacity"]]).abort()


class Answer(NamedTuple):
    tokens: list[int]
    cached: int
    params: dict | None


class Call(NamedTuple):
    name: str
    began: float
    seconds: float
    cpu: float  # The seconds that its thread has run.


class HookTimes:
    """Notes each call that vLLM makes to these halves of a connector."""

    def __init__(self, *halves):
        from vllm.distributed.kv_transfer.kv_connector.v1.base import KVConnectorBase_V1, SupportsHMA

        self.calls, self._is_inside = [], False
        hooks = [name for name, each in (vars(KVConnectorBase_V1) | vars(SupportsHMA)).items() if callable(each)]
        for half, name in itertools.product(halves, hooks):
            if not name.startswith("_") and hasattr(half, name):
                setattr(half, name, partial(self._call, name, getattr(half, name)))

    def _call(self, name, hook, *arguments, **options):
        if self._is_inside:
            return hook(*arguments, **options)
        self._is_inside, began, cpu = True, time.perf_counter(), time.thread_time()
        try:
            return hook(*arguments, **options)
        finally:
            self._is_inside = False
            self.calls.append(Call(name, began, time.perf_counter() - began, time.thread_time() - cpu))


class Driver:
    """Steps an engine in this process."""

    def __init__(self, model, **options):
        from vllm import LLM

        self.llm = LLM(str(model), **(OPTIONS | options), disable_log_stats=False)
        self.engine = self.llm.llm_engine
        self.core = self.engine.engine_core.engine_core
        self.scheduler = self.core.scheduler
        self.answers, self.count = {}, 0

    def close(self):
        self.engine.engine_core.shutdown()

    def submit(self, prompt, tokens=8, params=None, adapter=None, session=None, kv_hints=None, **options):
        import msgspec
        from vllm import SamplingParams
        from vllm.sampling_params import RequestOutputKind
        from vllm.v1.kv_hints import KvHintsEnvelope

        self.count += 1
        sampling = SamplingParams(
            temperature=0,
            max_tokens=tokens,
            ignore_eos=True,
            detokenize=False,
            output_kind=RequestOutputKind.FINAL_ONLY,
            extra_args=params and {"kv_transfer_params": params},
        )
        inputs = {"type": "token", "prompt_token_ids": prompt, **options}
        self.engine.add_request(
            str(self.count),
            inputs,
            sampling,
            lora_request=adapter,
            session_id=session,
            kv_hints=kv_hints and msgspec.convert(kv_hints, KvHintsEnvelope),
        )
        return str(self.count)

    def step(self):
        for each in self.engine.step():
            # With this, a decode engine would report the prefill engine's hits in place of its own.
            (each.kv_transfer_params or {}).pop("remote_prefill_cached_tokens", None)
            answer = Answer(list(each.outputs[0].token_ids), each.num_cached_tokens, each.kv_transfer_params)
            self.answers[each.request_id] = answer

    def finish(self):
        """Steps until the saves have ended too, as an engine with a process of its own does."""
        deadline = time.monotonic() + FINISH_SECONDS
        while self.scheduler.has_requests() or self.core.batch_queue:
            assert time.monotonic() < deadline, "the requests never ended"
            self.step()
        answers, self.answers = self.answers, {}
        return answers

    def ask(self, prompt, tokens=8, params=None, **options):
        name = self.submit(prompt, tokens, params, **options)
        return self.finish()[name]

    def generate(self, prompt, tokens=1, params=None):
        """Takes no step after the request's last, as LLM.generate does in its caller's process."""
        name = self.submit(prompt, tokens, params)
        while name not in self.answers:
            self.step()
        return self.answers[name]

    def reset(self):
        assert self.llm.reset_prefix_cache()

    def sparse_groups(self):
        managers = self.scheduler.kv_cache_manager.coordinator.single_type_managers
        return [number for number, each in enumerate(managers) if each.get_num_skipped_tokens(1 << 20)]

    def sources(self):
        """The tokens that have hit, by vLLM's label."""
        metrics = (each for each in self.llm.get_metrics() if each.name == "vllm:prompt_tokens_cached_by_source")
        return {each.labels["source"]: each.value for each in metrics if each.value}

    def counter(self, name):
        """A process has the counters of its newest engine only."""
        return sum(each.value for each in self.llm.get_metrics() if each.name == f"vllm:{name}")


class Engine:
    """A Driver in another process."""

    def __init__(self, model, driver=Driver, variables=None, **options):
        self._process = ProcessPoolExecutor(1, FORKS)
        try:
            self._process.submit(_start, driver, model, variables or {}, options).result()
        except BaseException:
            self._process.shutdown()
            raise

    def __enter__(self):
        return self

    def __exit__(self, *_):
        with self._process:
            self.close()

    def __getattr__(self, method):
        return partial(self._ask, method)

    def _ask(self, method, *arguments, **options):
        return self._process.submit(_call, method, arguments, options).result()


def _start(driver, model, variables, options):
    global _driver
    os.environ.update(variables)
    _driver = driver(model, **options)


def _call(method, arguments, options):
    return getattr(_driver, method)(*arguments, **options)
