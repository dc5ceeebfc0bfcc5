"""Plain torch for the kernels of recurrent layers: short convolutions, Mamba-2 and gated delta nets, token by token."""

import torch
from torch import Tensor
from torch.nn.functional import normalize, softplus
from vllm import _custom_ops
from vllm.model_executor.layers.mamba import mamba_mixer2
from vllm.model_executor.layers.mamba.ops.cpu import causal_conv1d, gdn_attention
from vllm.utils.torch_utils import LayerNameType


def convolve_one(x, states, weight, bias, activation, slots, *_):
    state = states[slots := slots.flatten().long()]
    out = causal_conv1d.causal_conv1d_update_torch(x[..., None], state, weight, bias, activation)
    states[slots] = state
    return out[..., 0]


def mamba_step(state, x, dt, decay, into, out_of):
    """A state is [head, size, width], and `into` and `out_of` are shared by groups of heads."""
    into, out_of = (each.repeat_interleave(len(state) // len(each), 0)[:, None] for each in (into, out_of))
    state.copy_(state * (dt * decay).exp()[..., None] + (dt * x)[..., None] * into)
    return (state * out_of).sum(-1)


def mamba_scan(x, dt, decay, into, out_of, out, initial_states, cu_chunk_seqlens, last_chunk_indices, **given):
    """Gives the state at the end of each sequence, or of each chunk."""
    states, bounds, dt = [], cu_chunk_seqlens.tolist(), softplus(dt + given["dt_bias"])
    for row, last in enumerate(last_chunk_indices.tolist()):
        state = x.new_zeros(*x.shape[1:], into.size(-1)) if initial_states is None else initial_states[row].clone()
        for chunk in range(len(states), last + 1):
            for at in range(bounds[chunk], bounds[chunk + 1]):
                out[at] = mamba_step(state, x[at], dt[at, :, None], decay[:, None], into[at], out_of[at])
            states.append(state.clone())
    out += x * given["D"][:, None]
    return torch.stack(states)[slice(None) if given.get("return_intermediate_states") else last_chunk_indices]


def keep_checkpoints(checkpoints, chunks, x, convolutions, chunk_states, states, starts, state_len):
    """vLLM keeps a state from the middle of a step, at a prompt's last whole block."""
    for row, (offset, block) in enumerate(zip(checkpoints.checkpoint_offsets, checkpoints.state_indices, strict=True)):
        if offset:
            end = starts[row] + offset
            convolutions[block, :, :state_len], states[block] = x[:, end - state_len : end], chunk_states[chunks[row]]


def mamba_update(states, x, dt, decay, into, out_of, skip, _, bias, __, sources, targets, ___, out, *____):
    for row, (source, target) in enumerate(zip(sources.flatten().tolist(), targets.flatten().tolist(), strict=True)):
        state = states[source].float().clone()
        out[row] = mamba_step(state, x[row], softplus(dt[row] + bias), decay[..., 0], into[row], out_of[row])
        states[target] = state
    out += x * skip


def gates(A_log, a, b, dt_bias):  # noqa: N803
    return (-A_log.exp() * softplus(a + dt_bias))[None], b.sigmoid()[None]


def delta_rule(query, key, value, g, beta, initial_state, cu_seqlens, initial_state_indices, **_):
    """A state is [head, key size, value size]."""
    query, key = (
        normalize(each[0], dim=-1).repeat_interleave(value.size(2) // key.size(2), 1) for each in (query, key)
    )
    out, bounds = torch.empty_like(value), cu_seqlens.tolist()
    for slot, start, end in zip(initial_state_indices.tolist(), bounds, bounds[1:], strict=False):
        state = initial_state[slot]
        for at in range(start, end):
            state *= g[0, at].exp()[:, None, None]
            error = (value[0, at] - (key[at, :, :, None] * state).sum(1)) * beta[0, at, :, None]
            state += key[at, :, :, None] * error[:, None]
            out[0, at] = (query[at, :, :, None] * state).sum(1) * key.size(-1) ** -0.5
    return out, None


def delta_rule_one(A_log, dt_bias, q, k, v, a, b, initial_state_source, initial_state_indices, cu_seqlens, **_):  # noqa: N803
    out, _ = delta_rule(q, k, v, *gates(A_log, a, b, dt_bias), initial_state_source, cu_seqlens, initial_state_indices)
    return out.transpose(0, 1)


def gated_delta_layer(
    mixed_qkv: Tensor, b: Tensor, a: Tensor, core_attn_out: Tensor, layer_name: LayerNameType
) -> None:
    """vLLM's own takes only bfloat16, whose rounding would make the tokens depend on the batches."""
    context = gdn_attention.get_forward_context()
    layer = context.no_compile_layers[gdn_attention._resolve_layer_name(layer_name)]
    if context.attn_metadata:
        gdn_attention._cpu_gdn_attention_nonspec(
            layer, context.attn_metadata[layer.prefix], mixed_qkv, b, a, core_attn_out
        )


def install():
    torch.cpu._is_avx512_bf16_supported = lambda: False
    torch.ops._C.causal_conv1d_update_cpu_vec = convolve_one
    mamba_mixer2.mamba_chunk_scan_combined_varlen, mamba_mixer2.store_prefill_checkpoint = mamba_scan, keep_checkpoints
    _custom_ops.selective_state_update_cpu = mamba_update
    _custom_ops.fused_gdn_gating_cpu, _custom_ops.chunk_gated_delta_rule_cpu = gates, delta_rule
    _custom_ops.fused_sigmoid_gating_delta_rule_update_cpu = delta_rule_one
    gdn_attention.cpu_gdn_attention_core = gated_delta_layer
