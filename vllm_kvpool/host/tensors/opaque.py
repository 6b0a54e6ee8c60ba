"""Opaque pages: the KV of a layer whose byte order is not known, moved a whole page at a time.

Only engines that write a page in the same way may share it. So its label, which is part of the
fingerprint, has all that may decide that way: the class, its switches, the chip, the spec and each
shape. Each TP rank stores its own pages, unless the spec or the tables here say which are equal.

A page must depend only on the tokens up to its end, and hold no block numbers. vLLM's own prefix
cache assumes the same, and nothing can check it for a new class.
"""

import dataclasses
from typing import Any

from vllm_kvpool.device.layout import Layer, View, view_of
from vllm_kvpool.errors import ConfigError
from vllm_kvpool.format.fingerprint import short_digest
from vllm_kvpool.host import facts
from vllm_kvpool.host.tensors.placement import uniform_kv_heads

# The fields of a spec that say where pages lie, who reads them or how long they are kept.
_NOT_CONTENT = {
    "page_size_padded",
    "block_stride_alignment",
    "num_query_heads",
    "is_draft",
    "extra_retained_tokens",
}
# With these, an attention class orders or scales its bytes in a way that no shape need show.
_SWITCHES = ("enable_kv_nz", "fa_quant_layer", "use_bnsd_kv_cache", "use_hnd_kv_cache")
# A class for PCP gathers every rank's tokens, and then writes them as the plain class does.
_WRITES_AS = {
    "AscendDSAPCPImpl": "AscendDSAImpl",
    "AscendPCPQSACompressedKeyCache": "AscendQSACompressedKeyCache",
}
# Their specs do not say so, but projections that every TP rank has whole fill these caches.
_EQUAL_ON_TP_RANKS = {
    "AscendDeepseekV4SWACache",
    "AscendCompressorStateCache",
    "AscendDeepseekV41SWACache",
    "DeepseekV41DSparkSWACache",
    "AscendQSACompressedKeyCache",
}
# A page of these holds a rank's KV heads, each with its own scales, and nothing else.
_CUT_BY_HEAD = {"AscendC8MXFPAttentionBackendImpl", "AscendMiniMaxM3SparseImpl", "AscendQSAImpl"}


def describe_layer(vllm_config: Any, name: str, spec: Any, cache: Any, num_blocks: int) -> Layer:
    """`cache` is what the host registered for the layer. All of its tensors move."""
    module = vllm_config.compilation_config.static_forward_context[name]
    impl = getattr(module, "impl", module)
    writer = _WRITES_AS.get(type(impl).__name__, type(impl).__name__)
    content = _content_digest(vllm_config, impl, spec)
    label = f"opaque {writer} {facts.chip(vllm_config)} {type(spec).__name__} {content}"
    tensors = _tensors(name, cache)
    _check_blocks(name, tensors, spec, num_blocks)
    views = [_view(tensor, num_blocks, label) for tensor in tensors]
    max_tp_shards = _max_tp_shards(vllm_config, module, writer, spec)
    return Layer(views, opaque=True, max_tp_shards=max_tp_shards)


def _content_digest(vllm_config: Any, impl: Any, spec: Any) -> str:
    fields = [field.name for field in dataclasses.fields(spec) if field.name not in _NOT_CONTENT]
    switches = [switch for switch in _SWITCHES if getattr(impl, switch, False)]
    layout = getattr(vllm_config.cache_config, "kv_cache_layout", None)
    return short_digest([{field: getattr(spec, field) for field in fields}, switches, layout])[:16]


def _max_tp_shards(vllm_config: Any, module: Any, writer: str, spec: Any) -> int | None:
    """As for `Layer`."""
    if writer in _EQUAL_ON_TP_RANKS:
        return 1
    if writer in _CUT_BY_HEAD and spec.num_kv_heads == 1:  # ranks beyond the heads are replicas
        return getattr(module, "total_num_kv_heads", None) or uniform_kv_heads(vllm_config)
    is_cut_by_token = getattr(spec, "indexer_cp_size", 1) > 1
    return None if is_cut_by_token else getattr(spec, "max_tp_shards", None)


def _tensors(name: str, cache: Any) -> list[Any]:
    """Those that have bytes, in any nesting of lists and tuples."""
    if isinstance(cache, tuple | list):
        return [tensor for part in cache for tensor in _tensors(name, part)]
    if cache is None:
        return []
    if not hasattr(cache, "data_ptr"):
        raise _unsupported(name, f"the host registered a {type(cache).__name__} for it")
    return [cache] if cache.numel() else []


def _check_blocks(name: str, tensors: list[Any], spec: Any, num_blocks: int) -> None:
    """A block must be some consecutive entries of each first dimension, and fit in one page.

    Otherwise spare blocks, which some hosts allocate, could be taken for parts of a block.
    """
    if not tensors:
        raise _unsupported(name, "the host registered no tensor for it")
    fits = sum(tensor.nbytes for tensor in tensors) <= num_blocks * spec.page_size_bytes
    if not fits or any(tensor.ndim == 0 or len(tensor) % num_blocks for tensor in tensors):
        shapes = [tuple(tensor.shape) for tensor in tensors]
        raise _unsupported(name, f"tensors of shapes {shapes} do not show its {num_blocks} blocks")


def _view(tensor: Any, num_blocks: int, label: str) -> View:
    shape = [*tensor.shape[1:]]
    strides = tensor.stride()[1:]
    order = sorted((dim for dim in range(len(shape)) if shape[dim] > 1), key=lambda d: -strides[d])
    return view_of(tensor, "d" * len(shape), num_blocks, f"{label} {shape} {order}")


def _unsupported(name: str, why: str) -> ConfigError:
    return ConfigError(
        f"The KV cache of {name} is not supported: {why}. Run this model without the connector, "
        "or set KVPOOL_USE_HOST_CONNECTOR=1 to use vllm-ascend's own."
    )
