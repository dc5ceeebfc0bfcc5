"""vLLM's own engine core, scheduler and cache tensors, with workers that run no model, so that any release can run it.

A token's KV is a hash of all that the real one depends on. Each step checks every byte that attention would read.
The weights and the adapters are the bytes of their files, which a worker holds in tensors and can update.
"""

import copy
import inspect
import pickle
import random
import zlib
from array import array
from concurrent.futures import Future
from contextlib import nullcontext
from pathlib import Path
from types import SimpleNamespace
from typing import NamedTuple
from unittest.mock import patch

import numpy as np
import torch
from vllm.distributed.kv_transfer import kv_transfer_state
from vllm.distributed.kv_transfer.kv_connector.factory import KVConnectorFactory
from vllm.distributed.kv_transfer.kv_connector.v1 import KVConnectorRole
from vllm.v1 import kv_cache_interface as specs
from vllm.v1.core import single_type_kv_cache_manager as managers
from vllm.v1.executor.abstract import Executor
from vllm.v1.outputs import DraftTokenIds, ModelRunnerOutput
from vllm.v1.worker.gpu.kv_connector import ActiveKVConnector
from vllm.v1.worker.utils import allocate_kv_cache

BLOCK, WINDOW, VOCABULARY = 16, 40, 251
WEIGHT_BYTES = 4096
COMPRESSION = 4
LATENT = {"num_kv_heads": 1, "max_tp_shards": 1}
# By the kind of a layer: its spec in vLLM 0.32, its manager, and the settings of the two.
KINDS = {
    "full": ("FullAttention", "FullAttention", {}, {}),
    "narrow": ("FullAttention", "FullAttention", {"head_size": 2}, {}),
    "draft": ("FullAttention", "FullAttention", {}, {}),
    "sliding": ("SlidingWindow", "SlidingWindow", {}, {"sliding_window": WINDOW}),
    "chunked": ("ChunkedLocalAttention", "ChunkedLocalAttention", {}, {"attention_chunk_size": 4 * BLOCK}),
    "mla": ("MLAAttention", "FullAttention", LATENT, {}),
    "slidingmla": ("SlidingWindowMLA", "SlidingWindow", LATENT, {"sliding_window": WINDOW}),
    "replayed": ("SlidingWindowMLA", "SlidingWindow", LATENT, {"sliding_window": WINDOW, "bounded_replay": True}),
    "compressed": ("MLAAttention", "FullAttention", LATENT | {"tokens_per_state": COMPRESSION}, {}),
    "ring": ("CircularBuffer", "CircularBuffer", LATENT | {"block_size": COMPRESSION}, {}),
    "rswa": ("RSWA", "RSWA", {}, {"rswa_window": WINDOW}),
}


def describe(kind, config, heads, window):
    """As a layer does: with a spec, or in newer releases with a spec and the manager of its blocks."""
    block, is_cached = config.cache_config.block_size, config.cache_config.enable_prefix_caching
    has_managers = hasattr(specs, "KVCacheLayerConfig")
    if kind == "mamba":
        state = {"block_size": block, "shapes": ((block * heads * 8,),), "dtypes": (torch.float32,)}
        if not has_managers:
            return specs.MambaSpec(**state, mamba_cache_mode="align" if is_cached else "none")
        return specs.KVCacheLayerConfig(
            managers.MambaManager.config(enable_prefix_caching=is_cached), specs.MambaSpec(**state)
        )
    name, manager, page, policy = KINDS[kind]
    page = {"block_size": block, "num_kv_heads": heads, "head_size": 4, "dtype": torch.float32} | page
    policy = policy | ({"sliding_window": window} if "sliding_window" in policy else {})
    if not has_managers:
        return getattr(specs, f"{name}Spec")(**page, **policy)
    spec = specs.MLAAttentionSpec if "MLA" in name else specs.AttentionSpec
    return specs.KVCacheLayerConfig(getattr(managers, f"{manager}Manager").config(**policy), spec(**page))


class Attention(torch.nn.Module):
    """A layer, which is its own backend."""

    impl = property(lambda self: self)

    def get_attn_backend(self):
        return SimpleNamespace(get_name=lambda: "oracle")

    def do_kv_cache_update(self, _, key, value, cache, slots):
        cache[slots // cache.size(2), :, slots % cache.size(2)] = torch.cat([key, value], 2)


def has_heads(name):
    kind = name.rpartition(".")[2]
    return kind != "mamba" and "max_tp_shards" not in KINDS[kind][2]


def with_projection(layer, heads, ranks):
    """The module around an attention layer, whose projection says how the heads are spread."""
    projection = torch.nn.Module()
    projection.tp_size, projection.total_num_kv_heads = ranks, heads
    projection.num_kv_heads, projection.num_kv_head_replicas = max(heads // ranks, 1), max(ranks // heads, 1)
    return torch.nn.ModuleList([layer, projection])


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
        self.prompt, self.hashes = prompt, array("I", [seed])
        self.place = None  # The number of tokens and of pre-emptions after its last step.

    def under(self, seed):
        """The same tokens so far, as other weights would compute them."""
        if seed == self.hashes[0]:
            return self
        return Sequence([self.token(each) for each in range(max(len(self.hashes), len(self.prompt)))], seed)

    def token(self, position):
        if position < len(self.prompt):
            return self.prompt[position]
        return int(self.up_to(position)[-1]) % VOCABULARY

    def up_to(self, end):
        for position in range(len(self.hashes) - 1, end):
            token = self.prompt[position] if position < len(self.prompt) else self.hashes[-1] % VOCABULARY
            self.hashes.append(zlib.crc32(bytes([token]), self.hashes[-1]))
        return np.array(self.hashes[1 : end + 1], np.uint32)


class Work(NamedTuple):
    """Of one request in one step, in tokens."""

    hashes: np.ndarray
    tables: tuple
    start: int
    accepted: int  # Rejected drafts lie between this and the end.
    end: int
    known: int  # A draft layer's KV is wrong until it has seen the tokens that follow.
    is_new: bool  # The request has just got its blocks.
    own_hit: int  # What vLLM's own prefix cache gave it.


class Worker:
    def __init__(self, config, rank, cache, options):
        config = copy.copy(config)
        parallel = config.parallel_config = copy.copy(config.parallel_config)
        parallel.rank, ranks = rank, parallel.tensor_parallel_size
        if options["hosts"]:
            transfer = config.kv_transfer_config = copy.deepcopy(config.kv_transfer_config)
            transfer.kv_connector_extra_config["dir"] = options["hosts"][rank]
        self.vllm_config, self.model, self.options = config, torch.nn.Module(), options
        self.model.weight = torch.nn.Parameter(weights(config.model_config.model), requires_grad=False)
        layers = [each for name, each in config.compilation_config.static_forward_context.items() if has_heads(name)]
        self.model.layers = torch.nn.ModuleList(with_projection(each, options["heads"], ranks) for each in layers)
        self.draft = torch.nn.Module() if (drafts := config.speculative_config) else None
        if drafts:
            self.draft.weight = torch.nn.Parameter(weights(drafts.draft_model_config.model), requires_grad=False)
        self.model_runner = SimpleNamespace(lora_manager=Adapters())
        self.connector = KVConnectorFactory.create_connector(config, KVConnectorRole.WORKER, cache)
        tensors = allocate_kv_cache(cache, torch.device("cpu"), config.cache_config.get_resolved_kv_cache_layout())
        with patch.object(kv_transfer_state, "_KV_CONNECTOR_AGENT", self.connector):
            takes_more = "output_copy_stream" in inspect.signature(ActiveKVConnector).parameters
            self.hooks = ActiveKVConnector(config, *((cache, tensors, None) if takes_more else (tensors,)))
        self.groups = [group.layer_names for group in cache.kv_cache_groups]
        self.pages = {name: tensor.numpy().view(np.uint32) for name, tensor in tensors.items()}
        self.rank, self.tensors, self.first_head = rank, tensors, rank % ranks * options["heads"] // ranks
        self.block, self.lookahead = config.cache_config.block_size, config.num_prefill_lookahead_tokens
        self.hashes_ahead, self.conceded = hasattr(config, "num_hash_lookahead_tokens"), set()

    def get_model(self):
        return self.model

    def get_draft_model(self):
        return self.draft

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

    def attend(self, work, may_be_stale):
        """What it computes from stale KV is right for no weights."""
        for names, table in zip(self.groups, work.tables, strict=True):
            for name in names:
                kind = name.rpartition(".")[2]
                old, new = (self._states if kind == "mamba" else self._rows)(kind, work, np.array(table))
                pages, (blocks, rows, hashes) = self.pages[name], old
                found, wanted = pages[blocks, :, rows], self._values(name, kind, hashes)
                is_right = np.array_equal(found, wanted) or (kind == "draft" and self._concedes(work, found, wanted))
                assert is_right or may_be_stale, f"wrong KV in {name}"
                blocks, rows, hashes = new
                pages[blocks, :, rows] = self._values(name, kind, hashes if is_right else ~hashes)

    def _concedes(self, work, found, wanted):
        """vLLM 0.32 names a block by its own tokens alone, so its cache mixes up blocks that only the next token tells
        apart. A wrong row passes only if that cache was the first to hand it out, at the end of a block."""
        wrong = {each: found[each].tobytes() + wanted[each].tobytes() for each in np.nonzero(found != wanted)[0]}
        if work.is_new and not self.hashes_ahead:
            ends = (each for each in wrong if each < work.own_hit and each % self.block >= self.block - self.lookahead)
            self.conceded.update(map(wrong.get, ends))
        return self.conceded.issuperset(wrong.values())

    def _values(self, name, kind, hashes):
        _, heads, _, width = self.pages[name].shape
        first = self.rank if kind == "mamba" else self.first_head * has_heads(name)
        cells = np.arange(first * width, (first + heads) * width, dtype=np.uint32).reshape(heads, width)
        return hashes[:, None, None] ^ cells ^ zlib.crc32(name.encode())

    def _states(self, _, work, table):
        """A step leaves its state in the block of its last token. The other blocks that it passes get none."""
        old, new = np.arange(max(work.start - 1, 0), work.start), np.array([work.accepted - 1])
        return [(table[each // self.block], 0 * each, work.hashes[each]) for each in (old, new)]

    def _rows(self, kind, work, table):
        """The blocks, rows and hashes that attention reads, and those that the step writes."""
        start, ahead = work.start, self.lookahead * (kind == "draft")
        window = max(start - self.options["window"] + 1, 0)
        first = {"sliding": window, "slidingmla": window, "chunked": start - start % (4 * BLOCK)}.get(kind, 0)
        if kind == "ring":
            first = start - start % COMPRESSION
        if not work.is_new:
            start -= max(ahead - 1, 0)
            first = first if self.options["checks_each_step"] else start
        for positions in np.arange(first, start), np.arange(start, work.end):
            hashes = work.hashes[positions + ahead]
            hashes[(positions >= work.accepted) | (positions + ahead >= work.known)] = 0
            if kind == "ring":
                yield table[0 * positions], positions % COMPRESSION, hashes
                continue
            ranks = self.vllm_config.parallel_config.decode_context_parallel_size
            step, last = (COMPRESSION, COMPRESSION - 1) if kind == "compressed" else (ranks, self.rank % ranks)
            blocks, rows = np.divmod(positions[mine := positions % step == last], self.block * ranks)
            yield table[blocks], rows // step, hashes[mine]


DEFAULTS = {"layers": ["full", "full"], "layout": "LBHNC", "ahead": False, "heads": 2, "window": WINDOW}
DEFAULTS |= {"hosts": None, "checks_each_step": True}  # `hosts` has the sidecar's directory for each rank.


class Oracle(Executor):
    """Its options come in `additional_config`. `ahead` schedules a step ahead, as vLLM does on a GPU."""

    supports_pp = True

    def _init_executor(self):
        self.options, self.vllm_config.additional_config = self.vllm_config.additional_config, {}
        heads = max(self.options["heads"] // self.parallel_config.tensor_parallel_size, 1)
        self.specs = {
            f"layers.{index}.{kind}": describe(kind, self.vllm_config, heads, self.options["window"])
            for index, kind in enumerate(self.options["layers"])
        }
        self.vllm_config.compilation_config.static_forward_context.update({name: Attention() for name in self.specs})
        self.scheduler_config.async_scheduling = self.options["ahead"]
        if "mamba" in self.options["layers"] and hasattr(self.cache_config, "mamba_cache_mode"):
            self.cache_config.mamba_cache_mode = "align" if self.cache_config.enable_prefix_caching else "none"
        self.sequences, self.workers, self.drafting, self.luck = {}, [], [], random.Random(0)
        self.may_be_stale = False  # For the time that vLLM itself builds on the KV of earlier weights.
        self.scheduler, self.own_hits = None, {}

    def follow(self, scheduler):
        def match(request, computed):
            self.own_hits[request.request_id] = computed
            return asked(request, computed)

        self.scheduler, asked = scheduler, scheduler.connector.get_num_new_matched_tokens
        scheduler.connector.get_num_new_matched_tokens = match

    def collective_rpc(self, method, timeout=None, args=(), kwargs=None, **_):
        if callable(method) or hasattr(Worker, method):
            call = method if callable(method) else getattr(Worker, method)
            return [sent(call(worker, *args, **(kwargs or {}))) for worker in self.workers]
        parallel = self.parallel_config
        if method in ("get_kv_cache_spec", "get_kv_cache_layer_configs"):
            stages = np.array_split(list(self.specs), parallel.pipeline_parallel_size)
            ranks = range(parallel.tensor_parallel_size)
            return [{str(name): self.specs[name] for name in stage} for stage in stages for _ in ranks]
        answers = {
            "get_supported_kv_cache_layouts": [self.options["layout"]],
            "get_supported_tasks": ("generate",),
            "determine_available_memory": 1 << 30,
        }
        return [answers.get(method)] * parallel.world_size

    def initialize_from_config(self, caches):
        self.workers = [Worker(self.vllm_config, rank, cache, self.options) for rank, cache in enumerate(caches)]

    def get_kv_connector_handshake_metadata(self):
        return [None] * len(self.workers)

    def take_draft_token_ids(self):
        drafts = [0] * self.vllm_config.speculative_config.num_speculative_tokens
        return DraftTokenIds(self.drafting, [list(drafts) for _ in self.drafting])

    def work_of(self, name, count, drafts):
        """Also gives the tokens that the step samples. It accepts some of the drafts by chance."""
        request = self.scheduler.requests[name]
        held = b"".join(sorted({worker.held(request.lora_request) for worker in self.workers}))
        seed, end = zlib.crc32(held + str(request.cache_salt).encode()), request.num_computed_tokens
        sequence = self.sequences.get(name) or Sequence(request.prompt_token_ids, seed)
        sequence = self.sequences[name] = sequence.under(seed)
        accepted, is_new = end - self.luck.randint(0, drafts), sequence.place != (end - count, request.num_preemptions)
        sequence.place = accepted, request.num_preemptions
        sampled = [] if request.is_prefill_chunk else list(map(sequence.token, range(end - drafts, accepted + 1)))
        hashes, tables = sequence.up_to(end + 8), self.scheduler.kv_cache_manager.get_block_ids(name)
        known = max(request.num_tokens, accepted + 1)
        return Work(hashes, tables, end - count, accepted, end, known, is_new, self.own_hits[name]), sampled

    def execute_model(self, step, non_block=False):
        for name in step.finished_req_ids:
            self.sequences.pop(name, None)
        names, drafts = list(step.num_scheduled_tokens), step.scheduled_spec_decode_tokens
        done = [self.work_of(name, step.num_scheduled_tokens[name], len(drafts.get(name, ()))) for name in names]
        fields, outputs = {"req_ids": names, "sampled_token_ids": [sampled for _, sampled in done]}, []
        if "req_id_to_index" in ModelRunnerOutput.__dataclass_fields__:
            fields["req_id_to_index"] = {name: index for index, name in enumerate(names)}
        self.drafting = names
        step.kv_connector_metadata = sent(step.kv_connector_metadata)
        for worker in self.workers:
            worker.hooks.pre_forward(step)
            for work, _ in done:
                worker.attend(work, self.may_be_stale)
            worker.hooks.finish_forward()
            # With drafts, vLLM's first model runner leaves this hook out on all stages but the last.
            is_left_out = worker.draft and worker not in self.workers[-self.parallel_config.tensor_parallel_size :]
            with patch.object(worker.connector, "wait_for_save") if is_left_out else nullcontext():
                result = sent(worker.hooks.post_forward(step.finished_req_ids))
            outputs.append(ModelRunnerOutput(**fields, kv_connector_output=result))
            if take := hasattr(worker.hooks, "transfer_results_taker") and worker.hooks.transfer_results_taker():
                take(outputs[-1])  # vLLM 0.36 holds back the results of a connector that it polls.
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
