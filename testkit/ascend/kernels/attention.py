"""CANN's fused attention, over a paged cache or over keys that are given whole."""

import itertools
import math

import torch

from testkit.ascend.kernels.registry import as_kernel, require, torch_npu_kernel

NO_MASK, CAUSAL, WINDOW = 0, 3, 4  # values of `sparse_mode`
UNLIMITED = 2**31 - 1


def _attend(queries, keys, values, scale, reach):
    """One request, in (tokens, heads, channels). Returns the output and each row's log-sum-exp.

    The queries are the last tokens. Each sees itself and `reach` tokens before, or all if None.
    """
    group = queries.shape[1] // keys.shape[1]
    keys, values = (x.float().repeat_interleave(group, 1).transpose(0, 1) for x in (keys, values))
    scores = queries.float().transpose(0, 1) @ keys.mT * scale
    if reach is not None:
        positions = torch.arange(keys.shape[1])
        behind = positions[-len(queries) :, None] - positions
        scores.masked_fill_((behind < 0) | (behind > reach), -math.inf)
    return (scores.softmax(-1) @ values).transpose(0, 1), scores.logsumexp(-1).T[..., None]


def _paged(cache, table, length, num_heads):
    """A request's tokens, from (blocks, tokens, all channels) or (blocks, heads, tokens, ...)."""
    require(cache.ndim in (3, 4), "a tiled cache")
    blocks = cache[table[: math.ceil(length / cache.shape[-2])].long()]
    blocks = blocks.transpose(1, 2) if cache.ndim == 4 else blocks.unflatten(2, (num_heads, -1))
    return blocks.flatten(0, 1)[:length]


@torch_npu_kernel
def npu_fused_infer_attention_score(
    query,
    key,
    value,
    *,
    num_heads,
    scale,
    input_layout,
    actual_seq_lengths_kv,
    actual_seq_lengths=None,
    num_key_value_heads=0,
    query_rope=None,
    key_rope=None,
    block_table=None,
    block_size=0,
    sparse_mode=NO_MASK,
    atten_mask=None,
    pre_tokens=UNLIMITED,
    next_tokens=UNLIMITED,
    softmax_lse_flag=False,
    antiquant_mode=0,
    antiquant_scale=None,
):
    """`input_layout` is the query's order of axes, and after an underscore the output's.

    T is all requests' tokens, B requests, S a request's tokens, N heads and D channels. Under TND
    the lengths are running totals, but for those of a paged cache.
    """
    require(antiquant_scale is None, "a quantized cache")
    require(sparse_mode != NO_MASK or atten_mask is None, "a mask of the caller's own")
    reach = {NO_MASK: None, CAUSAL: UNLIMITED, WINDOW: pre_tokens}[sparse_mode]
    order, _, output_order = input_layout.partition("_")
    if query_rope is not None:
        query = torch.cat([query, query_rope], -1)
    if order == "TND":
        query_ends = [int(end) for end in actual_seq_lengths]
    else:
        require(order == "BNSD" and query.shape[2] == 1, f"{input_layout} of {query.shape}")
        query, query_ends = query[:, :, 0], range(1, len(query) + 1)
    kv_heads = num_key_value_heads or num_heads
    lengths = [int(length) for length in actual_seq_lengths_kv]

    def tokens_of(request, tensor):
        if block_table is None:
            return tensor[lengths[request - 1] if request else 0 : lengths[request]]
        return _paged(tensor, block_table[request], lengths[request], kv_heads)

    has_merged_heads = block_table is not None and value.ndim == 3
    channels = value.shape[-1] // (kv_heads if has_merged_heads else 1)
    output = query.new_zeros(len(query), num_heads, channels)
    log_sums = torch.full((len(query), num_heads, 1), math.inf)  # as CANN marks a row with no key
    for request, (start, end) in enumerate(itertools.pairwise([0, *query_ends])):
        is_padding = start == end or request >= len(lengths) or not lengths[request]
        if is_padding or not len(keys := tokens_of(request, key)):
            continue
        if key_rope is not None:
            keys = torch.cat([keys, tokens_of(request, key_rope)], -1)
        output[start:end], log_sums[start:end] = _attend(
            query[start:end], keys, tokens_of(request, value), scale, reach
        )
    if order == "BNSD":
        output, log_sums = output[:, :, None], log_sums[:, :, None]
    if output_order:
        output = output.permute([order.index(axis) for axis in output_order]).contiguous()
    return output, log_sums


@torch_npu_kernel
def npu_fused_infer_attention_score_v2(
    query, key, value, *, num_query_heads, softmax_scale, actual_seq_kvlen, **others
):
    """The same kernel, with other names for its arguments."""
    return npu_fused_infer_attention_score(
        query,
        key,
        value,
        num_heads=num_query_heads,
        scale=softmax_scale,
        actual_seq_lengths=others.pop("actual_seq_qlen", None),
        actual_seq_lengths_kv=actual_seq_kvlen,
        softmax_lse_flag=others.pop("return_softmax_lse", False),
        **others,
    )


def _writing_to_out(attention):
    """The form that graphs capture, which fills the caller's tensors."""

    def fill(*args, out, workspace=None, **kwargs):
        output, log_sums = attention(*args, **kwargs)
        out[0].copy_(output[: len(out[0])].view_as(out[0]))
        if kwargs.get("softmax_lse_flag") or kwargs.get("return_softmax_lse"):
            out[1].copy_(log_sums.view_as(out[1]))

    return as_kernel(fill)


npu_fused_infer_attention_score.out = _writing_to_out(npu_fused_infer_attention_score)
npu_fused_infer_attention_score_v2.out = _writing_to_out(npu_fused_infer_attention_score_v2)


@torch_npu_kernel
def _npu_fused_infer_attention_score_get_max_workspace(*_args, **_kwargs):
    return torch.empty(1)


@torch_npu_kernel
def _npu_fused_infer_attention_score_v2_get_max_workspace(*_args, **_kwargs):
    return torch.empty(1)


@torch_npu_kernel
def npu_attention_update(log_sums, outputs, _update_type):
    """Joins the outputs of attention over several parts of the keys."""
    log_sums = torch.stack(list(log_sums))
    log_sums = log_sums.masked_fill(log_sums == math.inf, -math.inf)
    joined = (log_sums.softmax(0)[..., None] * torch.stack(list(outputs))).sum(0)
    return joined, log_sums.logsumexp(0)
