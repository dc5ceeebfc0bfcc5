"""`tools/bench-vllm --hooks`: the scheduler's time in the connector, for long prompts on 8 ranks and six groups."""

import tempfile
from contextlib import closing
from pathlib import Path

from conftest import stat
from vllm_engine import HookTimes, connector, objects
from vllm_fixtures import GEMMA_LIKE, prompt, save_model, start_oracle

import kvside


def main():
    print(f"{'tokens':>8} {'request':28} {'cached':>8} {'longest hook':>15} {'its CPU':>8}  name")
    for tokens in 1 << 17, 1 << 20:
        text, options = prompt(tokens + 1), GEMMA_LIKE | {"max_model_len": tokens + 64}
        options |= {"num_gpu_blocks_override": tokens // 16 + 8000, "enable_prefix_caching": True}
        with tempfile.TemporaryDirectory() as folder, kvside.Sidecar("1GiB", flags=["--max-objects=200000"]) as sidecar:
            with closing(start_oracle(save_model(Path(folder)), connector(sidecar), **options)) as engine:
                times = HookTimes(engine.scheduler.connector)
                for label in "a miss", "a hit in kvside", "a hit in vLLM's own cache":
                    if "kvside" in label:
                        engine.reset()
                        engine.ask(prompt(1), 1)  # The first request after a reset hashes the weights.
                    times.calls.clear()
                    cached = engine.ask(text, 2).cached
                    longest = max(times.calls, key=lambda each: each.seconds)
                    milliseconds = f"{1e3 * longest.seconds:12.1f} ms {1e3 * longest.cpu:5.1f} ms"
                    print(f"{tokens:8} {label:28} {cached:8} {milliseconds}  {longest.name}")
                ratio = stat(sidecar, "bytes_stored") / engine.counter("kvside_loaded_bytes")
                print(f"{objects(sidecar):8} objects hold {ratio:.2f} times the bytes that the hit loads")


if __name__ == "__main__":
    main()
