"""`tools/bench-vllm TRACE`: replays a trace through vLLM with each KV cache, at equal memory."""

import argparse
import gzip
import itertools
import json
import os
import random
import socket
import subprocess
import sys
import tempfile
from contextlib import ExitStack, contextmanager
from functools import cache
from pathlib import Path

import torch
import transformers
from conftest import wait_until
from vllm_engine import Driver, Engine, HookTimes, connector, offloading

import kvside

HAS_GPU = torch.cuda.is_available()
ON_A_GPU = {"worker_cls": "auto", "dtype": "auto", "enforce_eager": False, "compilation_config": None}
TRACE_BLOCK_TOKENS = 512
TINY = {"vocab_size": 256, "hidden_size": 64, "intermediate_size": 64, "initializer_range": 0.2}
TINY |= {"num_hidden_layers": 2, "num_attention_heads": 1, "head_dim": 32, "max_position_embeddings": 1 << 20}
SCENARIOS = "one engine", "a restart", "two engines"


class Replayer(Driver):
    def __init__(self, model, **options):
        from vllm.distributed.kv_transfer import get_kv_transfer_group
        from vllm.platforms import current_platform

        # It scans all modules, and fails on one of LMCache's, so it runs once and before their import.
        current_platform.register_triton_kernel_overrides()
        type(current_platform).register_triton_kernel_overrides = lambda _: None
        super().__init__(model, **options)
        halves = [self.scheduler.connector, get_kv_transfer_group()] if self.scheduler.connector else []
        self.times = HookTimes(*halves)

    def answer(self, chain, block_tokens):
        """Gives the first token, the tokens that were computed, and the seconds in the connector."""
        prompt = [*itertools.chain.from_iterable(block_of(each, block_tokens) for each in chain), 5]
        self.times.calls.clear()
        answer = self.ask(prompt, 1)
        return answer.tokens[0], len(prompt) - answer.cached, sum(each.seconds for each in self.times.calls)


@cache
def block_of(number, tokens):
    return random.Random(number).choices(range(3, 256), k=tokens)


@contextmanager
def no_connector(*_):
    yield None


@contextmanager
def with_kvside(memory, _, chunk_tokens):
    with kvside.Sidecar(memory, flags=[f"--max-objects={memory // 4096}"]) as sidecar:
        yield connector(sidecar, chunk_tokens=chunk_tokens)


def with_offloading(policy):
    @contextmanager
    def start(memory, engines, _):
        config = offloading(size=memory // engines, eviction_policy=policy)
        if HAS_GPU:
            config["kv_connector_extra_config"] = {"cpu_bytes_to_use": memory // engines, "eviction_policy": policy}
        yield config

    return start


@contextmanager
def with_lmcache(memory, _, chunk_tokens):
    def free_port():
        with socket.create_server(("127.0.0.1", 0)) as probe:
            return probe.getsockname()[1]

    def is_listening():
        assert server.poll() is None, "LMCache's server has ended"
        with socket.socket() as probe:
            return probe.connect_ex(("127.0.0.1", port)) == 0

    port, pool = free_port(), Path(f"/dev/shm/lmcache_l1_pool_bench_{os.getpid()}")
    words = [Path(sys.executable).with_name("lmcache"), "server", f"--l1-size-gb={memory / (1 << 30)}"]
    words += ["--no-l1-use-lazy", "--disable-observability", "--eviction-policy=LRU", f"--chunk-size={chunk_tokens}"]
    words += ["--host=127.0.0.1", f"--port={port}", "--http-host=127.0.0.1", f"--http-port={free_port()}"]
    # By default it keeps a fifth of its memory free, and evicts a fifth at once.
    words += ["--eviction-trigger-watermark=0.9", "--eviction-ratio=0.1"]
    words += [] if HAS_GPU else ["--supported-transfer-mode=engine_driven", f"--shm-name={pool.name}"]
    with ExitStack() as cleanup:
        cleanup.callback(pool.unlink, missing_ok=True)
        server = cleanup.enter_context(subprocess.Popen(words, stdout=subprocess.DEVNULL, stderr=subprocess.DEVNULL))
        cleanup.callback(server.kill)
        wait_until(is_listening, 300)
        extra = {"lmcache.mp.host": "tcp://127.0.0.1", "lmcache.mp.port": port}
        yield {"kv_connector": "LMCacheMPConnector", "kv_role": "kv_both", "kv_connector_extra_config": extra}


CACHES = {
    "none": no_connector,
    "kvside": with_kvside,
    "lru": with_offloading("lru"),
    "arc": with_offloading("arc"),
    "lmcache": with_lmcache,
}


def replay(arguments, model, chains, cache_name, scenario):
    config, tokens = transformers.AutoConfig.from_pretrained(model).get_text_config(), arguments.block_tokens
    token_bytes = config.num_hidden_layers * 2 * config.num_key_value_heads * config.head_dim * (2 if HAS_GPU else 4)
    engines, chunk_tokens = 1 + (scenario == "two engines"), max(tokens // 2, 32)
    block = 16 if HAS_GPU else 32
    longest = max(map(len, chains)) * tokens + 2 * block
    options = {"block_size": block, "max_model_len": longest, "num_gpu_blocks_override": longest // block + 2}
    options |= {"enable_prefix_caching": True, "skip_tokenizer_init": True, "max_num_batched_tokens": 2048}
    options |= ON_A_GPU | {"kv_cache_memory_bytes": 2 * longest * token_bytes} if HAS_GPU else {}
    variables = {} if HAS_GPU else {"LMCACHE_MP_TRANSFER_MODE": "engine_driven"}
    halves = [chains[: len(chains) // 2], chains[len(chains) // 2 :]] if scenario == "a restart" else [chains]
    results = []
    with CACHES[cache_name](arguments.memory_blocks * tokens * token_bytes, engines, chunk_tokens) as transfer:
        for part in halves:
            with ExitStack() as stack:
                starts = (
                    Engine(model, Replayer, variables, kv_transfer_config=transfer, **options) for _ in range(engines)
                )
                turns = itertools.cycle([stack.enter_context(each) for each in starts])
                results += [next(turns).answer(chain, tokens) for chain in part]
    return results


def main():
    parser = argparse.ArgumentParser("tools/bench-vllm", description=__doc__)
    parser.add_argument("trace", help="a JSON line with `hash_ids` for each request; it may be gzipped")
    parser.add_argument("--model", help="by default a tiny random one")
    parser.add_argument("--requests", type=int, default=1500, help="replay so many from the start")
    parser.add_argument(
        "--prompt-blocks", type=int, default=256, help="cut each prompt to so many of the trace's blocks"
    )
    parser.add_argument("--memory-blocks", type=int, default=2000, help="each cache has room for so many of them")
    parser.add_argument(
        "--block-tokens", type=int, default=TRACE_BLOCK_TOKENS if HAS_GPU else 32, help="in each of them"
    )
    parser.add_argument("--cache", action="append", choices=list(CACHES)[1:], help="by default all; may repeat")
    parser.add_argument("--scenario", action="append", choices=SCENARIOS, help="by default all; may repeat")
    arguments = parser.parse_args()
    with (gzip.open if arguments.trace.endswith(".gz") else open)(arguments.trace, "rt") as lines:
        rows = itertools.islice(filter(str.strip, lines), arguments.requests)
        chains = [json.loads(each)["hash_ids"][: arguments.prompt_blocks] for each in rows]
    total = sum(len(each) * arguments.block_tokens + 1 for each in chains)

    with tempfile.TemporaryDirectory() as folder:
        if not (model := arguments.model):
            torch.manual_seed(0)
            transformers.LlamaForCausalLM(transformers.LlamaConfig(**TINY)).save_pretrained(model := folder)
        print(f"{len(chains)} requests with {total} tokens")
        print(f"{'scenario':12} {'cache':8} {'recomputed':>11} {'share':>6} {'in connector':>13} {'other answers':>14}")
        runs = itertools.product(arguments.scenario or SCENARIOS, arguments.cache or list(CACHES)[1:])
        wanted = None
        for scenario, name in [(SCENARIOS[0], "none"), *runs]:
            answers, computed, seconds = zip(*replay(arguments, model, chains, name, scenario), strict=True)
            wanted = wanted or answers
            others = sum(each != right for each, right in zip(answers, wanted, strict=True))
            figures = f"{sum(computed):11} {sum(computed) / total:6.1%} {1e3 * sum(seconds) / len(chains):10.2f} ms"
            print(f"{scenario:12} {name:8} {figures} {others:14}", flush=True)


if __name__ == "__main__":
    main()
