"""`tools/bench-vllm` with no argument: the time to the first token."""

import random
from statistics import median
from time import perf_counter

from vllm_engine import BLOCK, MODEL, Driver, Engine, HookTimes, connector

import kvside

TOKENS, PROMPTS, HITS_EACH = 4000, 3, 7
OPTIONS = {"max_model_len": 4096, "max_num_batched_tokens": 4096, "kv_cache_memory_bytes": 512 << 20}


class Stopwatch(Driver):
    def __init__(self, model, **options):
        from vllm.distributed.kv_transfer import get_kv_transfer_group

        super().__init__(model, **options)
        halves = [self.scheduler.connector, get_kv_transfer_group()] if self.scheduler.connector else []
        self.calls = HookTimes(*halves).calls

    def time(self, prompt, cached):
        """Gives the seconds to the first token, those in the connector, and the token."""
        self.calls.clear()
        began = perf_counter()
        name = self.submit(prompt, 1)
        while name not in self.answers:
            self.step()
        first_token = perf_counter()
        answer = self.finish()[name]
        ended = perf_counter()
        assert answer.cached == cached, f"{answer.cached} tokens were cached, not {cached}"
        # The save runs in the background from the end of the prefill's step, and all of it counts.
        saves = (each.began for each in self.calls if each.name == "wait_for_save" and each.began < first_token)
        save = max(saves, default=0)
        hooks = sum(each.seconds for each in self.calls if each.began < save)
        return first_token - began, hooks + ended - save, answer.tokens


def main():
    choice, cached = random.Random(0), TOKENS // BLOCK * BLOCK
    uncached, misses, overheads, hits, own_hits = [], [], [], [], []
    with (
        kvside.Sidecar("1GiB") as sidecar,
        Engine(MODEL, Stopwatch, kv_transfer_config=connector(sidecar), **OPTIONS) as ours,
        Engine(MODEL, Stopwatch, enable_prefix_caching=True, **OPTIONS) as plain,
    ):
        warm_up = choice.choices(range(100, 40000), k=BLOCK + 10)
        for engine in ours, plain:
            engine.ask(warm_up)
        for _ in range(PROMPTS):
            prompt = choice.choices(range(100, 40000), k=TOKENS)
            seconds, _, token = plain.time(prompt, 0)
            uncached.append(seconds)
            seconds, overhead, _ = ours.time(prompt, 0)
            misses.append(seconds)
            overheads.append(overhead)
            for _ in range(HITS_EACH):
                for engine, times in (ours, hits), (plain, own_hits):
                    seconds, _, again = engine.time(prompt, cached)
                    assert again == token
                    times.append(seconds)

    for label, times in {
        "first token, with no connector": uncached,
        "first token, on a miss": misses,
        "  of which in the connector, with the whole save": overheads,
        "first token, on a hit in kvside": hits,
        "first token, on a hit in vLLM's prefix cache": own_hits,
    }.items():
        print(f"{label:50}{median(times):8.3f} s  ({min(times):.3f} to {max(times):.3f})")
    print(f"a hit takes 1/{median(uncached) / median(hits):.0f} of the time with no connector")
    print(f"a hit takes {median(hits) / median(own_hits):.2f} times one in vLLM's prefix cache")
    print(f"a miss spends {median(overheads) / median(uncached):.2%} of the prefill's time in the connector")


if __name__ == "__main__":
    main()
