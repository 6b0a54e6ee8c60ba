"""Lets a layer's own kernel write a few marked tokens, and looks for them where the pool would.

Strides do not show the order in which a kernel writes, and a block that is cut by head or by token
in the wrong order gives wrong KV with a right checksum.

Sparse MLA, its indexer, and MLA whose cache is quantized or strided go unchecked, since their
kernels write only within a step.
"""

from collections.abc import Callable
from types import SimpleNamespace
from typing import Any

import torch

from vllm_kvpool.ascend_store.worker.self_test.blocks import block_of, put_back
from vllm_kvpool.device.layout import DATA, HEAD, TOKEN, Layer, View
from vllm_kvpool.device.task_queue import has_ended_queue

BLOCK_ID = 1

Mark = tuple[int, int]  # a token of the block and a head. Only its values are not zero
# Given the attention layer, its registered cache, its views, the marks, and their slots.
Writer = Callable[[Any, Any, Layer, list[Mark], Any], None]


class NotChecked(Exception):
    """Nothing was learnt of the order. The text says why."""


def misplaced_mark(module: Any, cache: Any, layer: Layer) -> str | None:
    """Where a mark lies that should not lie there. None if all lie where `layer` says."""
    name = type(getattr(module, "impl", module)).__name__
    if name not in _WRITERS:
        raise NotChecked(f"{name} writes only within a step")
    views = layer.views
    num_tokens, num_heads = views[0].tokens or 0, views[0].heads
    marks = sorted({(1, num_heads - 1), (num_tokens // 2, 0), (num_tokens - 2, num_heads // 2)})
    slots = torch.tensor([BLOCK_ID * num_tokens + token for token, _ in marks], dtype=torch.int32)
    with put_back(views, [BLOCK_ID]):
        block = block_of(views, BLOCK_ID)
        for tensor in block:
            tensor.zero_()
        try:
            _WRITERS[name](module, cache, layer, marks, slots.to(block[0].device))
        except NotChecked:
            raise
        except Exception as error:  # a release may want more of a step than is given here
            if has_ended_queue(error):
                raise
            raise NotChecked(f"{name} could not be called: {error!r}") from error
        found = [_marks_in(view, tensor) for view, tensor in zip(views, block, strict=True)]
    if strays := set().union(*found).difference(marks):
        token, head = min(strays)
        return f"{name} was given (token, head) {marks}, and wrote to ({token}, {head})"
    if not all(found):
        raise NotChecked(f"{name} left a tensor unwritten")
    return None


def _marks_in(view: View, tensor: Any) -> set[Mark]:
    """Each token and head that has a byte other than zero."""
    dims = [axis.dim for axis in view.tensor_axes]
    data_axes = tuple(1 + i for i, dim in enumerate(dims) if dim == DATA)
    is_marked = tensor.cpu().numpy().any(axis=data_axes)
    if dims.index(HEAD) < dims.index(TOKEN):
        is_marked = is_marked.swapaxes(1, 2)
    tokens, heads = is_marked.reshape(view.tokens, view.heads).nonzero()
    return set(zip(tokens.tolist(), heads.tolist(), strict=True))


def _keys_and_values(layer: Layer, marks: list[Mark]) -> list[Any]:
    """A row for each mark, in the cache's own type."""
    tensors = []
    for view in layer.views:
        head_size = view.tensor[0].numel() * view.kernel_blocks // (view.heads * (view.tokens or 1))
        rows = torch.zeros(len(marks), view.heads, head_size, dtype=torch.float32, device="cpu")
        for row, (_, head) in enumerate(marks):
            rows[row, head] = 1
        tensors.append(rows.to(view.tensor.dtype).to(view.tensor.device))
    return tensors


def _write_gqa(module: Any, cache: Any, layer: Layer, marks: list[Mark], slots: Any) -> None:
    key, value = _keys_and_values(layer, marks)
    module.impl.do_kv_cache_update(module, key, value, cache, slots)


def _write_gqa_on_cpu(module: Any, cache: Any, layer: Layer, marks: list[Mark], slots: Any) -> None:
    _write_gqa(module, cache, layer, marks, slots.long())


def _write_c8(module: Any, cache: Any, layer: Layer, marks: list[Mark], slots: Any) -> None:
    key, value = _keys_and_values(layer, marks)
    if key.dtype != torch.int8:
        raise NotChecked("another kernel writes a C8 layer's cache that is not quantized")
    step = SimpleNamespace(slot_mapping=slots, num_actual_tokens=len(marks))
    module.impl._reshape_and_cache(None, key, value, cache, step, None)


def _write_mla(module: Any, cache: Any, layer: Layer, marks: list[Mark], slots: Any) -> None:
    """The kernel normalizes and rotates the latent, which leaves it other than zero."""
    impl = module.impl
    if impl.fa_quant_layer:
        raise NotChecked("another kernel writes a cache that is quantized")
    # On a strided cache, this kernel would first copy all of the layer's blocks.
    if isinstance(cache, torch.Tensor) or not all(part.is_contiguous() for part in cache):
        raise NotChecked("another kernel writes a cache that is not dense")
    weight = impl.kv_a_layernorm.weight
    latent = weight.new_ones(len(marks), impl.kv_lora_rank + impl.qk_rope_head_dim)
    cos = weight.new_ones(len(marks), 1, 1, impl.qk_rope_head_dim)
    impl.exec_kv_decode(latent, cos, torch.zeros_like(cos), cache, slots)


# By attention class.
_WRITERS: dict[str, Writer] = {
    "AscendAttentionBackendImpl": _write_gqa,
    "AscendFlashAttentionImpl": _write_gqa,
    "AscendFAImpl": _write_gqa,
    "AscendC8AttentionBackendImpl": _write_c8,
    "AscendMLAImpl": _write_mla,
    "CPUAttentionBackendImpl": _write_gqa_on_cpu,
}
