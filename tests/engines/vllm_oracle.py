"""vLLM's own engine core, scheduler and cache tensors, with workers that run no model, so that any release can run it.

A token's KV is a hash of all that the real one depends on. Each step checks every byte that attention would read.
The weights and the adapters are the bytes of their files, which a worker holds in tensors and can update.
"""

import copy
import inspect
import pickle
import zlib
from concurrent.futures import Future
from pathlib import Path
from types import SimpleNamespace
from unittest.mock import patch

import numpy as np
import torch
from vllm.distributed.kv_transfer import kv_transfer_state
from vllm.distributed.kv_transfer.kv_connector.factory import KVConnectorFactory
from vllm.distributed.kv_transfer.kv_connector.v1 import KVConnectorRole
from vllm.v1 import kv_cache_interface as specs
from vllm.v1.core import single_type_kv_cache_manager as managers
from vllm.v1.executor.abstract import Executor
from vllm.v1.outputs import ModelRunnerOutput
from vllm.v1.worker.gpu.kv_connector import ActiveKVConnector
from vllm.v1.worker.utils import allocate_kv_cache

BLOCK, WINDOW, VOCABULARY = 16, 40, 251
WEIGHT_BYTES = 4096
PAGE = {"block_size": BLOCK, "num_kv_heads": 2, "head_size": 4, "dtype": torch.float32}
MLA = specs.MLAAttentionSpec(**PAGE | {"num_kv_heads": 1}, max_tp_shards=1)
MAMBA = specs.MambaSpec(block_size=BLOCK, shapes=((256,),), dtypes=(torch.float32,))


def describe(kind):
    """As a layer does: with a spec, or in newer releases with a spec and the manager of its blocks."""
    name, policy = {
        "sliding": ("SlidingWindow", {"sliding_window": WINDOW}),
        "chunked": ("ChunkedLocalAttention", {"attention_chunk_size": 4 * BLOCK}),
        "mamba": ("Mamba", {}),
    }.get(kind, ("FullAttention", {}))
    page, special = PAGE | {"head_size": 2 if kind == "narrow" else 4}, {"mla": MLA, "mamba": MAMBA}.get(kind)
    if not hasattr(specs, "KVCacheLayerConfig"):
        return special or getattr(specs, f"{name}Spec")(**page, **policy)
    manager = getattr(managers, f"{name}Manager").config(**policy)
    return specs.KVCacheLayerConfig(manager, special or specs.AttentionSpec(**page))


def weights(directory):
    """Padded, so that an update is a write in place."""
    text = b"".join(file.read_bytes() for file in sorted(Path(directory).glob("*.safetensors")))
    return torch.tensor(list(text.ljust(WEIGHT_BYTES)), dtype=torch.uint8)


class Adapters:
    """Reads an adapter when vLLM's manager would, and has room for one."""

    def __init__(self):
        self._adapter_manager, self.held = self, {}
        self.modules = {"layer": SimpleNamespace(lora_a_stacked=(torch.zeros(WEIGHT_BYTES, dtype=torch.uint8),))}
        self.slot = self.modules["layer"].lora_a_stacked[0]

    def _load_adapter(self, request):
        return SimpleNamespace(id=request.lora_int_id, weights=weights(request.lora_path))

    def list_adapters(self):
        return self.held

    def add_adapter(self, request):
        if request.lora_int_id not in self.held or request.load_inplace:
            self.held = {request.lora_int_id: self._load_adapter(request)}
            self.slot.copy_(self.held[request.lora_int_id].weights)


class Sequence:
    """A request's tokens, and for each a hash of all up to it."""

    def __init__(self, prompt, seed):
        self.prompt, self.hashes = prompt, [seed]

    def under(self, seed):
        """The same tokens so far, as other weights would compute them."""
        if seed == self.hashes[0]:
            return self
        return Sequence([self.token(each) for each in range(max(len(self.hashes), len(self.prompt)))], seed)

    def token(self, position):
        self.up_to(position)
        return self.prompt[position] if position < len(self.prompt) else self.hashes[position] % VOCABULARY

    def up_to(self, end):
        for position in range(len(self.hashes) - 1, end):
            token = self.prompt[position] if position < len(self.prompt) else self.hashes[-1] % VOCABULARY
            self.hashes.append(zlib.crc32(bytes([token]), self.hashes[-1]))
        return np.array(self.hashes[1 : end + 1], np.uint32)


class Worker:
    def __init__(self, config, rank, cache):
        config = copy.copy(config)
        config.parallel_config = copy.copy(config.parallel_config)
        config.parallel_config.rank = rank
        self.vllm_config, self.model = config, torch.nn.Module()
        self.model.weight = torch.nn.Parameter(weights(config.model_config.model), requires_grad=False)
        self.model_runner = SimpleNamespace(lora_manager=Adapters())
        self.connector = KVConnectorFactory.create_connector(config, KVConnectorRole.WORKER, cache)
        tensors = allocate_kv_cache(cache, torch.device("cpu"), config.cache_config.get_resolved_kv_cache_layout())
        with patch.object(kv_transfer_state, "_KV_CONNECTOR_AGENT", self.connector):
            takes_more = "output_copy_stream" in inspect.signature(ActiveKVConnector).parameters
            self.hooks = ActiveKVConnector(config, *((cache, tensors, None) if takes_more else (tensors,)))
        self.groups = [group.layer_names for group in cache.kv_cache_groups]
        self.pages = {name: tensor.numpy().view(np.uint32) for name, tensor in tensors.items()}
        self.rank, self.tensors = rank, tensors

    def get_model(self):
        return self.model

    def get_draft_model(self):
        return None

    def apply_model(self, fn):
        return fn(self.model)

    def reload_weights(self, weights_path):
        self.model.weight.data.copy_(weights(weights_path))

    def sleep(self, level):
        if level == 2:
            self.model.weight.data.zero_()
            self.model_runner.lora_manager.slot.zero_()

    def add_lora(self, request):
        self.model_runner.lora_manager.add_adapter(request)
        return True

    def held(self, adapter):
        if adapter:
            self.add_lora(adapter)
        return self.model.weight.numpy().tobytes() + (
            self.model_runner.lora_manager.slot.numpy().tobytes() if adapter else b""
        )

    def attend(self, hashes, start, tables, may_be_stale):
        """What it computes from stale KV is right for no weights."""
        for names, table in zip(self.groups, tables, strict=True):
            for name in names:
                pages, kind = self.pages[name], name.rpartition(".")[2]
                first = {"sliding": max(start - WINDOW + 1, 0), "chunked": start - start % (4 * BLOCK)}.get(kind, 0)
                positions = np.arange(first, len(hashes))
                blocks, rows, old = np.array(table)[positions // BLOCK], positions % BLOCK, start - first
                cells = np.arange(pages[0, :, 0].size, dtype=np.uint32).reshape(pages.shape[1], -1)
                values = hashes[first:, None, None] ^ cells ^ zlib.crc32(name.encode(), self.rank * (kind != "mla"))
                is_right = np.array_equal(pages[blocks[:old], :, rows[:old]], values[:old])
                assert is_right or may_be_stale, f"wrong KV in {name}"
                pages[blocks[old:], :, rows[old:]] = values[old:] if is_right else ~values[old:]


class Oracle(Executor):
    """Its options come in `additional_config`. `ahead` schedules a step ahead, as vLLM does on a GPU."""

    supports_pp = True

    def _init_executor(self):
        self.options, self.vllm_config.additional_config = self.vllm_config.additional_config, {}
        self.specs = {f"layers.{index}.{kind}": describe(kind) for index, kind in enumerate(self.options["layers"])}
        layer = SimpleNamespace(get_attn_backend=lambda: SimpleNamespace(get_name=lambda: "oracle"))
        self.vllm_config.compilation_config.static_forward_context.update(dict.fromkeys(self.specs, layer))
        self.scheduler_config.async_scheduling = self.options["ahead"]
        if hasattr(self.vllm_config, "num_hash_lookahead_tokens"):
            self.vllm_config.num_hash_lookahead_tokens = self.options["lookahead"]
        self.sequences, self.workers = {}, []
        self.may_be_stale = False  # For the time that vLLM itself builds on the KV of earlier weights.
        self.scheduler = None

    def collective_rpc(self, method, timeout=None, args=(), kwargs=None, **_):
        if callable(method) or hasattr(Worker, method):
            call = method if callable(method) else getattr(Worker, method)
            return [sent(call(worker, *args, **(kwargs or {}))) for worker in self.workers]
        answers = {
            "get_kv_cache_spec": self.specs,
            "get_kv_cache_layer_configs": self.specs,
            "get_supported_kv_cache_layouts": [self.options["layout"]],
            "get_supported_tasks": ("generate",),
            "determine_available_memory": 1 << 30,
        }
        return [answers.get(method)] * self.parallel_config.world_size

    def initialize_from_config(self, caches):
        self.workers = [Worker(self.vllm_config, rank, cache) for rank, cache in enumerate(caches)]

    def get_kv_connector_handshake_metadata(self):
        return [{(0, each.rank): sent(each.connector.get_handshake_metadata())} for each in self.workers]

    def execute_model(self, step, non_block=False):
        for name in step.finished_req_ids:
            self.sequences.pop(name, None)
        work, sampled = [], []
        for name, count in step.num_scheduled_tokens.items():
            request = self.scheduler.requests[name]
            held = b"".join(worker.held(request.lora_request) for worker in self.workers)
            seed, end = zlib.crc32(held + str(request.cache_salt).encode()), request.num_computed_tokens
            sequence = self.sequences.get(name) or Sequence(request.prompt_token_ids, seed)
            sequence = self.sequences[name] = sequence.under(seed)
            work.append((sequence.up_to(end), end - count, self.scheduler.kv_cache_manager.get_block_ids(name)))
            sampled.append([] if request.is_prefill_chunk else [sequence.token(end)])
        fields, outputs = {"req_ids": list(step.num_scheduled_tokens), "sampled_token_ids": sampled}, []
        if "req_id_to_index" in ModelRunnerOutput.__dataclass_fields__:
            fields["req_id_to_index"] = {name: index for index, name in enumerate(fields["req_ids"])}
        step.kv_connector_metadata = sent(step.kv_connector_metadata)
        for worker in self.workers:
            worker.hooks.pre_forward(step)
            for each in work:
                worker.attend(*each, self.may_be_stale)
            worker.hooks.finish_forward()
            result = sent(worker.hooks.post_forward(step.finished_req_ids))
            outputs.append(ModelRunnerOutput(**fields, kv_connector_output=result))
        self.output = Future()
        self.output.set_result(self.kv_output_aggregator.aggregate(outputs))
        return self.output

    def sample_tokens(self, *_, **__):
        return self.output

    def compile_or_warm_up_model(self):
        pass

    def check_health(self):
        pass

    def shutdown(self):
        for worker in self.workers:
            worker.connector.shutdown()


def sent(message):
    return pickle.loads(pickle.dumps(message))
