"""Cuts a rank's weights into slices that are the same at any tensor parallelism, so that their digests are too.

A tensor that is cut in the wrong way, or not at all, only keeps engines of different sizes apart.
"""

import math
from typing import Any

import torch
from vllm.model_executor.layers.linear import ColumnParallelLinear, RowParallelLinear
from vllm.model_executor.layers.vocab_parallel_embedding import VocabParallelEmbedding

from ..identity import Identity

SLICES_MAX = 16  # Of one matrix over all ranks.
Matrix = tuple[int, int, int]  # One of those that a tensor fuses: its relative size, this rank's shard, and the shards.


def slices_of(module: Any, name: str, tensor: torch.Tensor) -> dict[str, torch.Tensor]:
    axis, matrices = _sharding(module, name, tensor)
    total, slices, start = sum(size for size, _, _ in matrices), {}, 0
    for number, (size, shard, shards) in enumerate(matrices):
        length, rest = divmod(size * tensor.size(axis), total)
        count, left = divmod(math.gcd(length * shards, SLICES_MAX), shards)
        if rest or left or not length:
            return {name: tensor}
        for index, each in enumerate(tensor.narrow(axis, start, length).chunk(count, axis)):
            slices[f"{name}[{number}.{shard * count + index}]"] = each
        start += length
    return slices or {name: tensor}


def _sharding(module: Any, name: str, tensor: torch.Tensor) -> tuple[int, list[Matrix]]:
    # Some kernels keep a matrix transposed, as a view.
    outputs = int(tensor.dim() == 2 and tensor.stride(0) < tensor.stride(1))
    if isinstance(module, RowParallelLinear) and tensor.dim() == 2 and tensor.size(1 - outputs) > 1:
        return 1 - outputs, [(1, module.tp_rank, module.tp_size)]
    if isinstance(module, ColumnParallelLinear | VocabParallelEmbedding) and tensor.dim() and tensor.numel() > 1:
        rank, sizes = getattr(module, "tp_rank", 0), getattr(module, "output_partition_sizes", [1])
        copies = [1, *[getattr(module, "num_kv_head_replicas", 1)] * (len(sizes) - 1)]
        return outputs, [(size, rank // n, module.tp_size // n) for size, n in zip(sizes, copies, strict=True)]
    if (experts := getattr(module, "moe_config", None)) and tensor.dim() == 3:
        parallel = experts.moe_parallel_config
        if parallel.use_ep:
            return 0, [(1, parallel.ep_rank, parallel.ep_size)]
        whole = 1, parallel.tp_rank, parallel.tp_size
        return (1, [whole] * (1 + experts.is_act_and_mul)) if ".w13" in name else (2, [whole])
    return 0, []


def name_of_all(ranks: list[dict[str, str]]) -> str:
    """Takes the digests of each rank's slices. A slice that ranks disagree on counts for each of them."""
    digests: dict[str, dict[int, str]] = {}
    for rank, slices in enumerate(ranks):
        for name, digest in slices.items():
            digests.setdefault(name, {})[rank] = digest
    agreed = {name: set(each.values()) for name, each in digests.items()}
    facts = {name: min(each) if len(each) == 1 else str(digests[name]) for name, each in agreed.items()}
    return Identity("", "", facts).digest
