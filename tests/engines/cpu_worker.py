"""A vLLM worker for a machine with no GPU: pass `--worker-cls cpu_worker.Worker`.

vLLM's wheel has no CPU kernels, so this supplies, in plain torch, the few that the tests' models call. The scheduler,
the block tables, the cache's layout and every connector hook stay vLLM's own.
"""

import cpu_recurrences
import torch
from vllm import _custom_ops
from vllm.v1.worker.block_table import BlockTable
from vllm.v1.worker.cpu_worker import CPUWorker

QUERIES_AT_ONCE = 512  # Bounds the mask, and lets each slice skip the keys that it cannot see.


def store(key, value, key_cache, value_cache, slot_mapping, *_isa, **_scales):
    blocks, rows = slot_mapping.div(key_cache.size(2), rounding_mode="floor"), slot_mapping.remainder(key_cache.size(2))
    for cache, fresh in ((key_cache, key), (value_cache, value)):
        cache.transpose(1, 2).index_put_((blocks, rows), fresh[: slot_mapping.numel()])


def gather(cache, blocks):
    """From [block, head, token, size] to [head, token, size]."""
    return torch.cat([cache[block] for block in blocks], dim=1)


def attention(
    query, key_cache, value_cache, output, query_start_loc, seq_lens, scale, sliding_window, block_table, **_
):
    heads, block_size = key_cache.shape[1:3]
    for row, length in enumerate(seq_lens.tolist()):
        blocks = block_table[row, : (length - 1) // block_size + 1].tolist()
        keys, values = gather(key_cache, blocks), gather(value_cache, blocks)
        begin, end = query_start_loc[row : row + 2].tolist()
        window = sliding_window if sliding_window > 0 else length
        for low in range(begin, end, QUERIES_AT_ONCE):
            high = min(low + QUERIES_AT_ONCE, end)
            positions = torch.arange(low, high) + length - end
            seen = slice(max(0, int(positions[0]) - window + 1), int(positions[-1]) + 1)
            age = positions[:, None] - torch.arange(seen.start, seen.stop)
            # The query heads that share a KV head become rows of one problem.
            rows = query[low:high].unflatten(1, (heads, -1)).permute(1, 2, 0, 3)
            mask = ((age >= 0) & (age < window)).repeat(rows.size(1), 1)
            mixed = torch.nn.functional.scaled_dot_product_attention(
                rows.flatten(1, 2)[None], keys[None, :, seen], values[None, :, seen], mask, scale=scale
            )
            output[low:high] = mixed[0].unflatten(1, (-1, high - low)).flatten(0, 1).transpose(0, 1)


def decode_mla(out, query, kv_cache, scale, block_tables, seq_lens):
    """A cache is [block, token, size], and the first part of a key is its value."""
    for row, length in enumerate(seq_lens.tolist()):
        keys = kv_cache[block_tables[row].long()].flatten(0, -2)[:length]
        out[row] = (query[row] @ keys.T * scale).softmax(-1) @ keys[:, : out.size(-1)]


def accept_drafts(accepted, draft_ends, drafts, best, bonus, *_):
    """Greedily: the model's own tokens, up to the first that differs from its draft."""
    ends = draft_ends.tolist()
    for row, (start, end) in enumerate(zip([0, *ends], ends)):
        right = int((drafts[start:end] == best[start:end]).cumprod(0).sum())
        accepted[row, : right + 1] = torch.cat([best[start:end], bonus[row].view(1)])[: right + 1]


def compute_slot_mapping(self, num_reqs, query_start_loc, positions):
    bounds = query_start_loc.tolist()
    for row in range(num_reqs):
        span = slice(bounds[row], bounds[row + 1])
        first_slots = self.block_table.gpu[row].long() * self.block_size
        self.slot_mapping.gpu[span] = (
            first_slots[positions[span] // self.block_size] + positions[span] % self.block_size
        )


class Worker(CPUWorker):
    def __init__(self, *args, **kwargs):
        _custom_ops.cpu_attn_reshape_and_cache = store
        _custom_ops.cpu_attention_with_kv_cache = attention
        _custom_ops.mla_decode_kvcache_cpu = decode_mla
        _custom_ops.cpu_attn_get_scheduler_metadata = lambda **_: None
        torch.ops._C.init_cpu_memory_env = lambda _nodes: None
        torch.ops._C.greedy_argmax = lambda logits: torch.argmax(logits, 1)
        torch.ops._C.rejection_greedy_sample_kernel_impl = accept_drafts
        BlockTable.compute_slot_mapping = compute_slot_mapping
        cpu_recurrences.install()
        super().__init__(*args, **kwargs)

    def load_model(self, *args, **kwargs):
        """On a GPU, the warm-up makes a pipeline stage's input buffers."""
        super().load_model(*args, **kwargs)
        runner = self.model_runner
        if self.parallel_config.pipeline_parallel_size > 1:
            make = runner.model.make_empty_intermediate_tensors
            runner.intermediate_tensors = make(runner.max_num_tokens, runner.dtype, runner.device)
