"""The kernels of a gated delta net, the recurrent layer of Qwen3.5.

A request has two states in its slot: the convolution's last inputs, as (inputs, channels), and a
matrix for each head, as (heads, value channels, key channels). Slot 0 and below are padding.

vllm-ascend 0.35 takes the kernels from fla_npu, and 0.23 compiles its own.
"""

import itertools

import torch
from torch.nn import functional

from testkit.ascend.kernels.layers import npu_rms_norm
from testkit.ascend.kernels.registry import as_kernel, extension_kernel, host_function, require
from testkit.ascend.standins.absent import provide


def _convolve(x, weight, bias, states, starts, slots, has_state=None):
    """`x` is (tokens, channels) and `weight` (width, channels). SiLU follows."""
    output, kept = torch.zeros_like(x), len(weight) - 1
    slots = slots.reshape(len(slots), -1)[:, 0].tolist()
    for request, (start, end) in enumerate(itertools.pairwise(starts.tolist())):
        if start == end or slots[request] <= 0:
            continue
        state = states[slots[request], :kept]
        is_fresh = has_state is not None and not has_state[request]
        inputs = torch.cat([torch.zeros_like(state) if is_fresh else state, x[start:end]]).float()
        sums = (inputs.unfold(0, len(weight), 1) * weight.T).sum(-1)
        output[start:end] = functional.silu(sums if bias is None else sums + bias)
        state[...] = inputs[-kept:]
    return output


def _delta_rule(query, key, value, log_decay, beta, state, scale):
    """One request, token by token. Returns its outputs and its last state."""
    group = value.shape[1] // key.shape[1]
    query, key = (x.float().repeat_interleave(group, 1) for x in (query, key))
    state, outputs = state.float(), []
    for q, k, v, decay, rate in zip(query, key, value, log_decay.float().exp(), beta, strict=True):
        state = state * decay[:, None, None]
        surprise = v - (state * k[:, None]).sum(-1)
        state = state + (rate[:, None] * surprise)[..., None] * k[:, None]
        outputs.append((state * q[:, None]).sum(-1) * scale)
    return torch.stack(outputs), state


@as_kernel
def causal_conv1d_fn(
    x,
    weight,
    bias,
    *,
    conv_states,
    query_start_loc,
    cache_indices,
    has_initial_state,
    activation,
    pad_slot_id,
    null_block_id,
    head_num,
):
    """With `head_num`, the result is (heads, tokens, channels)."""
    require(activation == "silu", f"the activation {activation}")
    output = _convolve(
        x, weight, bias, conv_states, query_start_loc, cache_indices, has_initial_state
    )
    return output.unflatten(1, (head_num, -1)).transpose(0, 1).contiguous() if head_num else output


@as_kernel
def causal_conv1d_update(
    x,
    states,
    weight,
    *,
    bias,
    activation,
    conv_state_indices,
    query_start_loc,
    max_query_len,
    null_block_id,
    out,
):
    require(activation == "silu", f"the activation {activation}")
    return out.copy_(_convolve(x, weight, bias, states, query_start_loc, conv_state_indices))


@extension_kernel
def npu_causal_conv1d_custom(
    out,
    x,
    weight,
    *,
    conv_state,
    bias_opt,
    query_start_loc_opt,
    cache_indices_opt,
    initial_state_mode_opt,
    num_accepted_tokens_opt,
    activation_mode,
    pad_slot_id,
    run_mode,
):
    require(activation_mode == 1 and num_accepted_tokens_opt is None, "speculation, or no SiLU")
    places = query_start_loc_opt, cache_indices_opt, initial_state_mode_opt
    out.copy_(_convolve(x, weight, bias_opt, conv_state, *places))


@extension_kernel
def npu_fused_gdn_gating(log_rate, a, b, bias):
    log_decay = -log_rate.float().exp() * functional.softplus(a.float() + bias)
    return log_decay[None], b.sigmoid()[None]


@extension_kernel
def npu_recurrent_gated_delta_rule(
    query, key, value, state, *, g, beta, scale, actual_seq_lengths, ssm_state_indices
):
    """A decode step, with one token for each request."""
    output = torch.zeros_like(value)
    for row, slot in enumerate(ssm_state_indices[: len(query)].tolist()):
        if slot > 0:
            token = (x[row : row + 1] for x in (query, key, value, g, beta))
            output[row : row + 1], state[slot] = _delta_rule(*token, state[slot], scale)
    return output


@host_function("vllm_ascend.ops.triton.fla.chunk")
def chunk_gated_delta_rule(
    *,
    q,
    k,
    v,
    g,
    beta,
    initial_state,
    output_final_state,
    cu_seqlens,
    prebuilt_meta,
    head_first,
    use_qk_l2norm_in_kernel,
):
    """A prefill. Here alone, states have their key channels first."""
    require(use_qk_l2norm_in_kernel and not head_first, "other options")
    q, k = (
        x.float() * torch.rsqrt(x.float().square().sum(-1, keepdim=True) + 1e-6) for x in (q, k)
    )
    output, final_state = torch.zeros_like(v), initial_state.clone()
    for request, (start, end) in enumerate(itertools.pairwise(cu_seqlens.tolist())):
        tokens = (x[0, start:end] for x in (q, k, v, g, beta))
        state = final_state[request].mT
        output[0, start:end], state[...] = _delta_rule(*tokens, state, q.shape[-1] ** -0.5)
    return output, final_state


@host_function("vllm_ascend.ops.triton.layernorm_gated")
def layer_norm_fwd_npu(
    x,
    weight,
    bias,
    eps,
    *,
    z,
    group_size,
    norm_before_gate,
    is_rms_norm,
    activation="silu",
    out=None,
):
    is_plain = (
        bias is None and group_size in (None, x.shape[-1]) and activation in ("silu", "swish")
    )
    require(is_plain and is_rms_norm and norm_before_gate, "other options")
    normed, scale = npu_rms_norm(x, weight, eps)
    gated = normed * functional.silu(z).reshape_as(x)
    return gated if out is None else out.copy_(gated), None, scale


provide(
    "fla_npu.ops.ascendc",
    causal_conv1d_fn=causal_conv1d_fn,
    causal_conv1d_update=causal_conv1d_update,
    recurrent_gated_delta_rule=npu_recurrent_gated_delta_rule,
)
