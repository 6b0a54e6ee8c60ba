"""The KV tensors that vllm-ascend registers, cut from mock device memory by the wheels' own code.

That code needs torch_npu to be imported, so single functions are taken from its source.
"""

import __future__

import ast
import functools
import math
from dataclasses import dataclass, field
from functools import partial
from types import SimpleNamespace

import numpy as np
import torch

from testkit.hosts.selected import HOSTS

OLD, NEW = "0.23.0", "0.35.0"
BLOCKS, PAGE, DIM = 6, 16, 64  # PAGE is a kernel block's tokens
NOPE, ROPE, INDEX = 64, 32, 32
BF16, INT8, FP8 = torch.bfloat16, torch.int8, torch.float8_e4m3fn
STATES = {"shapes": ((3, 16), (2, 8, 8)), "dtypes": (BF16, torch.float32)}
LIBRARIES = {"torch": torch, "np": np, "math": math, "get_dtype_size": lambda d: d.itemsize}


class AttentionSpec(SimpleNamespace): ...


class FullAttentionSpec(AttentionSpec): ...


class SlidingWindowSpec(AttentionSpec): ...


class AscendMLAAttentionSpec(FullAttentionSpec): ...


class MambaSpec(SimpleNamespace): ...


@functools.cache
def source(version, path):
    return (HOSTS / version / "vllm_ascend" / path).read_text()


@functools.cache
def _host_code(version, path, *names):
    found = [
        n for n in ast.walk(ast.parse(source(version, path))) if getattr(n, "name", 0) in names
    ]
    assert len(found) == len(names)
    return compiled(found, path)


def compiled(definitions, path):
    return compile(ast.Module(definitions, []), path, "exec", __future__.annotations.compiler_flag)


def host_functions(version, path, *names, **stand_ins):
    scope = LIBRARIES | stand_ins
    exec(_host_code(version, path, *names), scope)
    return SimpleNamespace(**{name: scope[name] for name in names})


def new_host():
    return host_functions(
        NEW,
        "worker/v2/attn_utils.py",
        "_reshape_combined_attention_kv_cache",
        "_reshape_combined_mla_kv_cache",
        "_reshape_mamba_kv_cache",
        "create_cache_component_views",
    )


def old_reshape(spec, raw, *, sparse=False, hybrid=False, dtypes=None):
    """One layer through 0.23's `_reshape_kv_cache_tensors`."""
    host = host_functions(
        OLD,
        "worker/model_runner_v1.py",
        "_reshape_kv_cache_tensors",
        AttentionSpec=AttentionSpec,
        AscendMLAAttentionSpec=AscendMLAAttentionSpec,
        MambaSpec=MambaSpec,
        kv_cache_spec_uses_sparse_sfa_c8=lambda s: getattr(s, "cache_sparse_sfa_c8", False),
        kv_cache_spec_uses_sparse_li_c8=lambda s: getattr(s, "cache_sparse_li_c8", False),
        sparse_kv_cache_has_indexer=lambda s: getattr(s, "sparse_head_dim", [0])[-1] > 0,
        is_hidden_state_cache_spec=lambda s: False,
        enable_fa_quant=lambda config: dtypes is not None,
    )
    is_mla = isinstance(spec, AscendMLAAttentionSpec)
    backend = SimpleNamespace(
        get_kv_cache_shape=lambda *shape: shape if is_mla else (2, *shape),
        get_supported_kernel_block_sizes=lambda: [PAGE],
    )
    group = SimpleNamespace(backend=backend, kv_cache_spec=spec, layer_names=["layer"])
    quantization = SimpleNamespace(get_kv_quant_dtype=lambda *_: dtypes)
    runner = SimpleNamespace(
        _get_layer_kv_cache_specs=lambda _: {"layer": spec},
        _kv_cache_spec_attn_group_iterator=lambda: [group],
        _get_attention_kv_cache_dims=lambda *_: (NOPE, ROPE),
        runner_only_attn_layers=(),
        use_compress=False,
        use_sparse=sparse,
        use_hybrid_blocks=hybrid,
        hybrid_with_attn_and_mamba=hybrid,
        c8_k_cache_dtype=INT8,
        c8_k_scale_cache_dtype=torch.float16,
        vllm_config=SimpleNamespace(quant_config=quantization),
        model_config=SimpleNamespace(hf_text_config=SimpleNamespace(index_head_dim=INDEX)),
    )
    config = SimpleNamespace(num_blocks=BLOCKS)
    return host._reshape_kv_cache_tensors(runner, config, {"layer": raw})["layer"]


# Each of these reads a tensor as the host's kernels do: (kernel blocks, tokens, heads, ...).


def plain(tensor):
    return tensor


def heads_first(tensor):
    return tensor.transpose(1, 2)


def c8_order(heads):
    view = host_functions(NEW, "attention/attention_v1.py", "_nz_5d_view")._nz_5d_view
    impl = SimpleNamespace(num_kv_heads=heads, head_size=DIM)
    return lambda tensor: view(impl, tensor, PAGE).permute(0, 3, 1, 2, 4)


def mla_nz_order(tensor):
    """As `_forward_decode` in mla_v1.py: tiles of 32 for int8, and otherwise of 16."""
    tile = 32 if tensor.dtype == INT8 else 16
    return tensor.view(-1, 1, tensor.shape[-1] // tile, PAGE, tile).permute(0, 3, 1, 2, 4)


def attention(writer, **fields):
    """A layer whose `impl` has the host's class name."""
    return SimpleNamespace(impl=type(writer, (SimpleNamespace,), {})(**fields))


@dataclass
class Model:
    """What one rank's model runner would hand to the connector."""

    npu: object
    heads: int = 1
    num_blocks: int = BLOCKS
    groups: dict = field(default_factory=dict)  # number -> {layer name: spec}
    caches: dict = field(default_factory=dict)
    layers: dict = field(default_factory=dict)
    orders: dict = field(default_factory=dict)  # None for recurrent state
    allocations: list = field(default_factory=list)

    def raw(self, page_bytes):
        """Like the host, this aligns within a larger allocation."""
        self.allocations.append(self.npu.tensor(self.num_blocks * page_bytes + 512))
        return self.allocations[-1][256:-256]

    def add(self, name, spec, cache, layer=None, order=plain, group=0):
        name = f"model.layers.{name}.attn" if isinstance(name, int) else name
        self.groups.setdefault(group, {})[name] = spec
        self.caches[name], self.layers[name] = cache, layer
        self.orders[name] = None if isinstance(spec, MambaSpec) else order

    def gqa_spec(self, block_size=PAGE, dtype=BF16, v_dim=DIM, kind=FullAttentionSpec):
        return kind(
            block_size=block_size,
            num_kv_heads=self.heads,
            head_size=DIM,
            head_size_v=v_dim,
            dtype=dtype,
            page_size_bytes=block_size * self.heads * (DIM + v_dim) * dtype.itemsize,
        )

    def tensors(self, group):
        """Each tensor's bytes as (block, kernel block, token, head, ...); a state's as they are."""
        for name in self.groups[group]:
            cache, order = self.caches[name], self.orders[name]
            for tensor in cache if isinstance(cache, tuple | list) else [cache]:
                seen = self.npu.peek(tensor)
                if order:
                    seen = order(seen).unflatten(0, (self.num_blocks, -1))
                if seen.numel():
                    yield seen.view(torch.uint8), order is not None


def mla_spec(token_bytes, block_size=PAGE, **fields):
    return AscendMLAAttentionSpec(
        block_size=block_size,
        num_kv_heads=1,
        head_size=NOPE + ROPE,
        dtype=BF16,
        page_size_bytes=block_size * token_bytes,
        sfa_dcp_replicated_indexer_size=1,
        **fields,
    )


def gqa_layer(**fields):
    return attention("AscendAttentionBackendImpl", **fields)


def c8_layer(scales):
    layer = attention("AscendC8AttentionBackendImpl")
    layer.k_cache_scale = torch.ones(scales)
    return layer


def old_gqa(model, dtype=BF16, v_dim=DIM, layer=None, order=plain, names=(0, 1)):
    spec, row = model.gqa_spec(dtype=dtype, v_dim=v_dim), PAGE * model.heads * dtype.itemsize
    for name in names:
        cache = old_reshape(spec, (model.raw(row * DIM), model.raw(row * v_dim)))
        model.add(name, spec, cache, layer or gqa_layer(), order)


def old_mla(model, dtypes=None, order=plain, names=(0, 1), **impl):
    widths = NOPE * (dtypes or [BF16])[0].itemsize, ROPE * 2
    for name in names:
        spec, raw = mla_spec(sum(widths)), tuple(model.raw(PAGE * width) for width in widths)
        cache = old_reshape(spec, raw, dtypes=dtypes)
        model.add(name, spec, cache, attention("AscendMLAImpl", **impl), order)


def old_sparse(model, sfa_c8=False, li_c8=False):
    main = [NOPE + 2 * ROPE + 4] if sfa_c8 else [NOPE * 2, ROPE * 2]
    for name, indexer in enumerate(([INDEX, 2] if li_c8 else [INDEX * 2], [])):
        spec = mla_spec(
            sum(main + indexer),
            sparse_head_dim=(main[0], ROPE, INDEX * bool(indexer)),
            cache_sparse_sfa_c8=sfa_c8,
            cache_sparse_li_c8=li_c8,
        )
        raw = tuple(model.raw(PAGE * width) for width in main + indexer)
        model.add(name, spec, old_reshape(spec, raw, sparse=True), attention("AscendSFAImpl"))


def old_hybrid(model):
    """Both groups overlay one allocation, and a block is three kernel blocks."""
    spec = model.gqa_spec(3 * PAGE)
    spec.page_size_bytes += 3 * 16 * 2  # room for the convolution's state
    shapes = (3, 16), (3 * PAGE * model.heads * DIM // 2,)  # the other state is as large as K
    state = MambaSpec(
        block_size=3 * PAGE, page_size_bytes=spec.page_size_bytes, **STATES | {"shapes": shapes}
    )
    raw = model.raw(spec.page_size_bytes)
    model.add(0, state, old_reshape(state, raw), group=1)
    model.add(1, spec, old_reshape(spec, raw, hybrid=True), gqa_layer())


def new_gqa(model, hnd=False, pages=1, padding=0, dtype=BF16, layer=None, order=None):
    for name in (0, 1):
        spec = model.gqa_spec(pages * PAGE, dtype)
        cache = _new_pair(model, spec, model.raw(spec.page_size_bytes + padding), hnd)
        writer = layer or gqa_layer(use_bnsd_kv_cache=hnd)
        model.add(name, spec, cache, writer, order or (heads_first if hnd else plain))


def _new_pair(model, spec, raw, hnd=False):
    pages, inner = spec.block_size // PAGE, (model.heads, PAGE) if hnd else (PAGE, model.heads)
    return new_host()._reshape_combined_attention_kv_cache(
        raw, (2, BLOCKS * pages, *inner, DIM), spec.dtype, len(raw) // BLOCKS, pages
    )


def new_mla(model, fused=False, pages=1, rope=ROPE, writer="AscendMLAImpl"):
    page_bytes = pages * (PAGE * (NOPE + rope) * 2 + 64)
    for name in (0, 1):
        raw, rows = model.raw(page_bytes), (BLOCKS * pages, PAGE, 1)
        if fused:
            (cache,) = new_host().create_cache_component_views(
                raw, [(*rows, NOPE + rope)], [BF16], page_bytes // pages
            )
        else:
            cache = new_host()._reshape_combined_mla_kv_cache(
                raw, (*rows, NOPE), (*rows, rope), BF16, page_bytes, pages
            )
        model.add(name, mla_spec(0, pages * PAGE), cache, attention(writer))


def new_sparse(model, scale=(1,), scale_dtype=torch.float16, **flags):
    new_mla(model, writer="AscendSFAImpl")
    page_bytes, rows = PAGE * (INDEX + math.prod(scale) * scale_dtype.itemsize), (BLOCKS, PAGE, 1)
    cache = new_host().create_cache_component_views(
        model.raw(page_bytes), [(*rows, INDEX), (*rows, *scale)], [INT8, scale_dtype], page_bytes
    )
    indexer = type("AscendSFAIndexerCache", (), {})()
    model.add("model.layers.0.self_attn.indexer.k_cache", mla_spec(0, **flags), cache, indexer)


def new_hybrid(model):
    """Full attention, a sliding window with smaller blocks, and state, in one allocation."""
    full, window = model.gqa_spec(2 * PAGE), model.gqa_spec(kind=SlidingWindowSpec)
    state = MambaSpec(block_size=2 * PAGE, page_size_padded=full.page_size_bytes, **STATES)
    raw = model.raw(full.page_size_bytes)
    model.add(0, full, _new_pair(model, full, raw), gqa_layer())
    model.add(1, window, _new_pair(model, window, raw), gqa_layer(), group=1)
    model.add(2, state, new_host()._reshape_mamba_kv_cache(raw, state), group=2)


def shared_kv(model):
    old_gqa(model)
    name = "model.layers.1.attn"
    model.add(2, model.groups[0][name], model.caches[name], gqa_layer())


def old_c8(model):
    old_gqa(model, INT8, layer=c8_layer(4 * DIM), order=c8_order(model.heads))


def new_c8(model):
    new_gqa(model, hnd=True, dtype=INT8, layer=c8_layer(4 * DIM), order=c8_order(model.heads))


BY_HEAD = {
    "0.23 gqa": old_gqa,
    "0.23 gqa, narrower V": partial(old_gqa, v_dim=32),
    "0.23 gqa, mtp": partial(old_gqa, names=(0, 1, "mtp.0.attn")),
    "0.23 gqa, shared KV": shared_kv,
    "0.23 c8": old_c8,
    "0.35 gqa": new_gqa,
    "0.35 gqa, HND": partial(new_gqa, hnd=True),
    "0.35 gqa, padded kernel blocks": partial(new_gqa, pages=3, padding=192),
    "0.35 c8, HND": new_c8,
}
REPLICATED = {
    "0.23 mla": old_mla,
    "0.23 mla, mtp": partial(old_mla, names=(0, 1, 61)),
    "0.23 mla, nz": partial(old_mla, order=mla_nz_order, enable_kv_nz=True),
    "0.23 mla, int8": partial(
        old_mla, dtypes=(INT8, BF16), order=mla_nz_order, fa_quant_layer=True
    ),
    "0.23 mla, fp8 on A5": partial(old_mla, dtypes=(FP8, BF16), fa_quant_layer=True),
    "0.23 sparse": old_sparse,
    "0.23 sparse, int8 indexer": partial(old_sparse, li_c8=True),
    "0.23 sparse, packed": partial(old_sparse, sfa_c8=True, li_c8=True),
    "0.35 mla": new_mla,
    "0.35 mla, kernel blocks": partial(new_mla, pages=2),
    "0.35 mla, fused": partial(new_mla, fused=True),
    "0.35 mla, no rope": partial(new_mla, rope=0),
    "0.35 sparse, int8 indexer": partial(new_sparse, cache_sparse_li_c8=True),
    "0.35 sparse, 4-bit indexer": partial(
        new_sparse, scale=(2, 2), scale_dtype=torch.uint8, cache_sparse_li_c4=True
    ),
}
TP_SPECIFIC = {
    "0.23 c8, one scale": lambda m: old_gqa(m, INT8, layer=c8_layer(1), order=c8_order(m.heads)),
    "0.35 gqa, fp8": partial(new_gqa, dtype=FP8),
    "0.23 hybrid": old_hybrid,
    "0.35 hybrid": new_hybrid,
}
LAYOUTS = BY_HEAD | REPLICATED | TP_SPECIFIC
