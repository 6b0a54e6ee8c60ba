"""References in torch for the operators that vllm-ascend's attention calls."""

import functools

import torch
import torch_npu


def attend(query, keys, values, scale):
    """The last tokens of a sequence, over all of it. Each tensor is (tokens, heads, channels)."""
    mask = torch.ones(len(query), len(keys), dtype=torch.bool).tril(len(keys) - len(query))
    by_head = (tensor.float().transpose(0, 1) for tensor in (query, keys, values))
    attention = torch.nn.functional.scaled_dot_product_attention
    return attention(*by_head, mask, scale=scale, enable_gqa=True).transpose(0, 1).to(query.dtype)


def by_token(cache, num_heads):
    """A cache in any of the kernels' forms, as (blocks, tokens, heads, channels)."""
    if cache.ndim == 3:
        return cache.unflatten(2, (num_heads, -1))
    return cache.transpose(1, 2) if cache.shape[1] == num_heads else cache


def _batch(query, caches, num_heads, block_table, query_ends, lengths, scale):
    assert block_table.dtype == torch.int32
    assert block_table.is_contiguous()
    outputs = []
    spans = zip([0, *query_ends[:-1]], query_ends, block_table, lengths, strict=True)
    for start, end, blocks, length in spans:
        keys, values = (by_token(c, num_heads)[blocks].flatten(0, 1)[:length] for c in caches)
        outputs.append(attend(query[start:end], keys, values, scale))
    return torch.cat(outputs)


def _fused(*, query, key, value, num_key_value_heads, block_table, scale, **given):
    ends, lengths = given["actual_seq_lengths"], given["actual_seq_lengths_kv"]
    return _batch(query, (key, value), num_key_value_heads, block_table, ends, lengths, scale), None


def _paged(*, query, key_cache, value_cache, num_kv_heads, block_table, context_lens, out, **given):
    assert (context_lens.dtype, context_lens.device.type) == (torch.int32, "cpu")
    caches, ends = (key_cache, value_cache), range(1, len(query) + 1)
    scale = given["scale_value"]
    out[:] = _batch(query, caches, num_kv_heads, block_table, ends, context_lens, scale)


def _write(key, value, key_cache, value_cache, slot_mapping=None, slot_indices=None, **_):
    slots = (slot_indices if slot_mapping is None else slot_mapping).long()
    for new, cache in ((key, key_cache), (value, value_cache)):
        cache = by_token(cache, new.shape[1])
        cache[slots // cache.shape[1], slots % cache.shape[1]] = new


def install(patch):
    put = functools.partial(patch.setattr, raising=False)  # the driver is a mock
    put(torch_npu, "npu_fused_infer_attention_score", _fused)
    put(torch_npu, "_npu_paged_attention", _paged)
    put(torch_npu, "_npu_reshape_and_cache", _write)
    put(torch_npu, "npu_scatter_pa_kv_cache", _write)
    put(torch.ops._C_ascend, "npu_scatter_pa_kv_cache", _write)
    put(torch.Tensor, "pin_memory", lambda tensor, *_: tensor)
