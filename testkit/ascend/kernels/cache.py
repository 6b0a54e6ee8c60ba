"""The kernels that write and read a paged cache of (blocks, tokens, heads, channels).

A slot is a token's place in the cache, counted over all blocks. A negative one is padding.
"""

import torch

from testkit.ascend.kernels.registry import require, torch_npu_kernel
from testkit.ascend.standins.absent import provide


def write_slots(cache, slots, rows):
    is_token = slots >= 0
    slots, block_size = slots[is_token].long(), cache.shape[1]
    cache[slots // block_size, slots % block_size] = rows[: len(is_token)][is_token]


@torch_npu_kernel
def npu_scatter_pa_kv_cache(key, value, key_cache, value_cache, slot_mapping, *, cache_mode):
    require(cache_mode == "Norm", f"the cache mode {cache_mode}")
    write_slots(key_cache, slot_mapping, key)
    write_slots(value_cache, slot_mapping, value)


@torch_npu_kernel
def _npu_reshape_and_cache(key, value, key_cache, value_cache, slot_indices):
    write_slots(key_cache, slot_indices, key)
    write_slots(value_cache, slot_indices, value)


@torch_npu_kernel
def npu_gather_pa_kv_cache(
    key_cache, value_cache, block_tables, lengths, *, key, value, seq_offset
):
    """Copies `lengths` tokens of each request, from its `seq_offset` on, to `key` and `value`."""
    block_size, row = key_cache.shape[1], 0
    for table, first, length in zip(block_tables, seq_offset, lengths.tolist(), strict=False):
        positions = first + torch.arange(length)
        places = table[positions // block_size].long(), positions % block_size
        key[row : row + length], value[row : row + length] = key_cache[places], value_cache[places]
        row += length


def _paged_cache_load(*args, seq_starts, key, value):
    npu_gather_pa_kv_cache(*args, key=key, value=value, seq_offset=seq_starts)


provide("torch_npu.atb", npu_paged_cache_load=_paged_cache_load)  # the same, as 0.23 names it
