"""Greedy tokens and the time to the first one, with a model of Llama-3-8B's shape and random weights."""

import random
import statistics
from typing import Any

import torch
import transformers

import kvside
from kvside.device import Device, Layer
from kvside.identity import digest_tensors
from kvside.transformers import PromptCache

from .rig import Rig, load, require, save

LLAMA_3_8B = {
    "vocab_size": 128256,
    "hidden_size": 4096,
    "intermediate_size": 14336,
    "num_hidden_layers": 32,
    "num_attention_heads": 32,
    "num_key_value_heads": 8,
}
TINY = dict(zip(LLAMA_3_8B, [1000, 64, 128, 2, 4, 2], strict=True))
BLOCK_TOKENS, ANSWER_TOKENS, ROUNDS = 16, 16, 3


def run(rig: Rig) -> None:
    rig.keep_registered().wait_ready()
    lengths = (8192, 32768) if rig.has_gpu else (64, 256)
    torch.manual_seed(0)
    sizes = LLAMA_3_8B if rig.has_gpu else TINY
    # With smaller weights, attention would be an even average, and the tokens would hardly depend on the cache.
    spread = 2 / sizes["hidden_size"] ** 0.5
    config = transformers.LlamaConfig(**sizes, max_position_embeddings=65536, initializer_range=spread)
    with rig.place:
        model = transformers.AutoModelForCausalLM.from_config(config, dtype=torch.bfloat16).eval()
    weights = model.state_dict()
    seconds = min(rig.seconds(lambda: digest_tensors(weights.items())) for _ in range(2))
    print(f"the hash of {sum(each.nbytes for each in weights.values()) / 1e9:.3g} GB of weights takes {seconds:.2f} s")

    with torch.no_grad():
        engine = Engine(rig, model, max(lengths))
        with engine.device:
            for length in lengths:
                check_prompt(rig, engine, length)
        check_prompt_cache(rig, engine, lengths[0])


class Engine:
    """Keeps K and V in one paged tensor a layer, as vLLM does, and gathers them for the model's attention."""

    def __init__(self, rig: Rig, model: Any, tokens_most: int) -> None:
        self.model, self._place, config = model, rig.place, model.config
        blocks, heads = tokens_most // BLOCK_TOKENS, config.num_key_value_heads
        shape = config.num_hidden_layers, blocks, 2, heads, BLOCK_TOKENS, config.head_dim
        self.pages = torch.zeros(shape, dtype=model.dtype, device=rig.place)
        self.device = Device(rig.client, [Layer(list(self.pages))])

    def forward(self, tokens: list[int], past: Any) -> torch.Tensor:
        row = torch.tensor([tokens], device=self._place)
        logits: torch.Tensor = self.model(row, past_key_values=past, logits_to_keep=1).logits[0, -1]
        return logits

    def prefill(self, tokens: list[int]) -> Any:
        past = transformers.DynamicCache()
        self.forward(tokens, past)
        return past

    def answer(self, last_token: int, past: Any) -> tuple[list[int], torch.Tensor]:
        tokens, logits = [last_token], []
        for _ in range(ANSWER_TOKENS):
            logits.append(self.forward(tokens[-1:], past))
            tokens.append(int(logits[-1].argmax()))
        return tokens[1:], torch.stack(logits)

    def scatter(self, past: Any, blocks: list[int]) -> None:
        table = torch.tensor(blocks, device=self._place)
        for pages, layer in zip(self.pages, past.layers, strict=True):
            pages[table] = torch.cat([layer.keys, layer.values]).unflatten(2, (-1, BLOCK_TOKENS)).movedim(2, 0)

    def gather(self, blocks: list[int]) -> Any:
        past, table = transformers.DynamicCache(), torch.tensor(blocks, device=self._place)
        for layer, pages in enumerate(self.pages):
            keys, values = pages[table].movedim(0, 2).flatten(2, 3).split(1)
            past.update(keys, values, layer)
        return past


def check_prompt(rig: Rig, engine: Engine, length: int) -> None:
    """The prompt has one token more than its cached prefix. A miss and a hit run the same kernels on that token."""
    dice, space = random.Random(length), rig.new_space()
    *prefix, last = prompt = dice.choices(range(engine.model.config.vocab_size), k=length + 1)
    saved, loaded = (dice.sample(range(engine.pages.shape[1]), length // BLOCK_TOKENS) for _ in range(2))
    past = engine.prefill(prefix)
    engine.scatter(past, saved)
    save(engine.device, space, kvside.derive_keys(prefix, BLOCK_TOKENS), saved)
    tokens, logits = engine.answer(last, past)
    del past

    def restore() -> Any:
        load(engine.device, rig.client.lock(space, kvside.derive_keys(prefix, BLOCK_TOKENS)), loaded)
        return engine.gather(loaded)

    engine.pages.zero_()
    require(engine.answer(last, engine.gather(loaded))[0] != tokens, "the tokens do not depend on the cache")
    hit_tokens, hit_logits = engine.answer(last, restore())
    require(hit_tokens == tokens, f"after {length} tokens, a hit gives {hit_tokens} and a miss {tokens}")
    require(torch.equal(hit_logits, logits), f"after {length} tokens, the logits of a hit differ")

    rounds = [
        (rig.seconds(lambda: engine.prefill(prompt)), rig.seconds(lambda: engine.forward([last], restore())))
        for _ in range(ROUNDS)
    ]
    miss, hit = (1e3 * statistics.median(each) for each in zip(*rounds, strict=True))
    print(
        f"{length} tokens: the same {ANSWER_TOKENS} tokens and logits; the first after {miss:.0f} ms on a miss,", end=""
    )
    print(f" and {hit:.0f} ms on a hit ({miss / hit:.1f}x)")


def check_prompt_cache(rig: Rig, engine: Engine, length: int) -> None:
    *prefix, last = prompt = random.Random(0).choices(range(engine.model.config.vocab_size), k=length + 1)
    prompts = PromptCache(rig.client, engine.model)
    past = engine.prefill(prefix)
    require(prompts.save(prefix, past) == length, "PromptCache stored less than the prompt")
    restored = prompts.restore(prompt)
    require(torch.equal(engine.answer(last, restored)[1], engine.answer(last, past)[1]), "PromptCache changes logits")
    print("kvside.transformers gives the same logits too")
