"""The KV tensors that each model runner of a vllm-ascend release registers, cut by its own code.

A runner's reshape function serves every model. Here it gets plain ones, so each of its helpers
that asks about another kind of model answers no.
"""

import ast
import builtins
import functools
import logging
import re
from types import SimpleNamespace as Fields

import torch

from testkit.hosts.selected import HOSTS, between
from testkit.npu import npu_layouts
from testkit.npu.npu_layouts import BF16, BLOCKS, DIM, INDEX, INT8, NOPE, PAGE, ROPE, source

V1, V2 = "worker/model_runner_v1.py", "worker/v2/attn_utils.py"
_RESHAPE = {V1: "_reshape_kv_cache_tensors", V2: "_reshape_kv_cache_v2"}
_HELPERS = {
    V1: ("_adjust_kv_layout",),
    V2: (
        "_reshape_combined_attention_kv_cache",
        "_reshape_combined_mla_kv_cache",
        "_reshape_mamba_kv_cache",
        "_runtime_cache_groups",
        "_adjust_dsv4_kv_layout",
        "create_cache_component_views",
    ),
}


def runners(release):
    """vllm-ascend 0.23 has a v2 runner too, but never selects it."""
    found = [V1] if (HOSTS / release / "vllm_ascend" / V1).exists() else []
    return found + [V2] * (release in between("0.24.0rc1"))


@functools.cache
def _tree(release, path):
    return ast.parse(source(release, path))


def _definition(release, path, name):
    """The function or class of this name, or None."""
    return next((n for n in ast.walk(_tree(release, path)) if getattr(n, "name", 0) == name), None)


@functools.cache
def spec_class(release, name):
    """A stand-in with the ancestors that the release gives the class."""
    definition = _definition(release, "core/kv_cache_interface.py", name)
    if definition is None:
        return None
    ancestors = {"FullAttentionSpec": npu_layouts.FullAttentionSpec, "MLAAttentionSpec": _MLA}
    return type(name, (ancestors[ast.unparse(definition.bases[0])],), {})


_MLA = type("MLAAttentionSpec", (npu_layouts.FullAttentionSpec,), {})


def indexer_layer(release):
    """The layer that owns the indexer's keys. It is vLLM's, unless the release has a subclass."""
    files = (HOSTS / release / "vllm_ascend/attention").glob("*.py")
    has_own = any("class AscendSFAIndexerCache(" in file.read_text() for file in files)
    return type("AscendSFAIndexerCache" if has_own else "DeepseekV32IndexerCache", (), {})()


def sparse_c8_fields(release):
    """The names of the specs' flags for the main cache and for the indexer."""
    if re.search(r"\bcache_sparse_c8:", source(release, "core/kv_cache_interface.py")):
        return "cache_sparse_c8", "cache_sparse_c8"
    return "cache_sparse_sfa_c8", "cache_sparse_li_c8"


@functools.cache
def _backend(release, path, name, layout):
    """The backend's own `get_kv_cache_shape`."""
    method = next(
        node
        for node in _definition(release, path, name).body
        if getattr(node, "name", 0) == "get_kv_cache_shape"
    )
    scope = _Scope(
        envs_vllm=Fields(VLLM_KV_CACHE_LAYOUT=layout), _uses_hnd_kv_cache=lambda _: layout == "HND"
    )
    exec(npu_layouts.compiled([method], path), scope)
    return Fields(
        get_kv_cache_shape=scope["get_kv_cache_shape"],
        get_supported_kernel_block_sizes=lambda: [PAGE],
    )


def _no(*args, **kwargs):
    return None


class _Scope(dict):
    """The globals of a reshape function. An unknown class has no instances; a function says no."""

    def __missing__(self, name):
        if hasattr(builtins, name):
            return getattr(builtins, name)
        return type(name, (), {}) if name[0].isupper() else _no


@functools.cache
def _code(release, runner):
    names = (_RESHAPE[runner], *_HELPERS[runner])
    return npu_layouts.compiled(
        [found for name in names if (found := _definition(release, runner, name))], runner
    )


def _is_packed(spec):
    return any(getattr(spec, f"cache_sparse_{name}", False) for name in ("c8", "sfa_c8"))


def _reshape(release, runner, spec, raw, *, layout="NHD", sparse=False, hybrid=False):
    """One layer through the runner. `raw` is its allocation, or a tuple of them."""
    if isinstance(spec, npu_layouts.FullAttentionSpec) and spec.head_size != DIM:
        backend = _backend(release, "attention/mla_v1.py", "AscendMLABackend", layout)
    else:
        backend = _backend(release, "attention/attention_v1.py", "AscendAttentionBackend", layout)
    group = Fields(
        backend=backend,
        kv_cache_spec=spec,
        layer_names=["layer"],
        kv_cache_group_id=0,
        kernel_block_size=None,
    )
    cache_config = Fields(num_blocks=BLOCKS, kv_cache_groups=[], kv_cache_tensors=[])
    model_config = Fields(hf_text_config=Fields(index_head_dim=INDEX))
    engine = Fields(
        kv_transfer_config=None, model_config=model_config, cache_config=Fields(cache_dtype="int8")
    )
    asks_for_both_runners = {
        "_get_layer_kv_cache_specs": lambda _: {"layer": spec},
        "_get_attention_kv_cache_dims": lambda *_: (NOPE, ROPE),
    }
    scope = _Scope(
        npu_layouts.LIBRARIES,
        **asks_for_both_runners,
        logger=logging.getLogger(__name__),
        AttentionSpec=npu_layouts.AttentionSpec,
        MambaSpec=npu_layouts.MambaSpec,
        MLAAttentionSpec=_MLA,
        get_current_vllm_config=lambda: engine,
        get_current_hardware_profile=lambda: Fields(supports=_no),
        HardwareCapability=Fields(FP8_ATTENTION=None),
        get_storage_block_size=lambda spec: spec.block_size,
        get_kv_cache_compression_ratio=lambda spec: 1,
        kv_cache_dtype_str_to_dtype=lambda *_: INT8,
        enable_sfa=lambda _: sparse,
        kv_cache_spec_uses_sparse_c8=_is_packed,
        kv_cache_spec_uses_sparse_sfa_c8=_is_packed,
        kv_cache_spec_uses_packed_sfa_main_cache=_is_packed,
        kv_cache_spec_uses_sparse_li_c8=lambda spec: getattr(spec, "cache_sparse_li_c8", False),
        sparse_kv_cache_has_indexer=lambda spec: hasattr(spec, "sparse_head_dim"),
    )
    for name in ("AscendMLAAttentionSpec", "AscendSFAIndexerCacheSpec"):
        scope[name] = spec_class(release, name) or scope[name]
    exec(_code(release, runner), scope)
    reshape, raws = scope[_RESHAPE[runner]], {"layer": raw}
    if runner == V2:
        return reshape([group], raws, "auto", [PAGE], {}, cache_config)["layer"]
    self = Fields(
        **asks_for_both_runners,
        _kv_cache_spec_attn_group_iterator=lambda: [group],
        _uses_page_strided_kv_layout=_no,
        _is_c8_mxfp_kv_cache=_no,
        _adjust_kv_layout=functools.partial(scope["_adjust_kv_layout"], None),
        runner_only_attn_layers=(),
        use_compress=False,
        sparse_kv_offload_enabled=False,
        use_sparse=sparse,
        use_hybrid_blocks=hybrid,
        hybrid_with_attn_and_mamba=hybrid,
        c8_cache_dtype=INT8,
        c8_k_cache_dtype=INT8,
        c8_k_scale_cache_dtype=torch.float16,
        vllm_config=engine,
        model_config=model_config,
    )
    takes_kernel_blocks = "kernel_block_sizes" in reshape.__code__.co_varnames
    return reshape(self, cache_config, raws, *[[PAGE]] * takes_kernel_blocks)["layer"]


def _completed(spec):
    """Adds the fields that later releases derive from the block size."""
    size = spec.block_size
    vars(spec).update(storage_block_size=size, num_states=size, page_size_padded=None)
    return spec


def _mla_spec(release, name, head_size, token_bytes, **fields):
    defaults = {"dtype": BF16, "sfa_dcp_replicated_indexer_size": 1, "indexer_cp_size": 1}
    spec = spec_class(release, name)(
        block_size=PAGE,
        num_kv_heads=1,
        head_size=head_size,
        page_size_bytes=PAGE * token_bytes,
        **defaults | fields,
    )
    return _completed(spec)


def gqa(release, runner, model, *, one_allocation=False, layout="NHD"):
    is_hnd = layout == "HND"
    for depth in (0, 1):
        spec = _completed(model.gqa_spec())
        half = spec.page_size_bytes // 2
        raw = model.raw(2 * half) if one_allocation else (model.raw(half), model.raw(half))
        cache = _reshape(release, runner, spec, raw, layout=layout)
        order = npu_layouts.heads_first if is_hnd else npu_layouts.plain
        model.add(depth, spec, cache, npu_layouts.gqa_layer(use_bnsd_kv_cache=is_hnd), order)


def mla(release, runner, model):
    for depth in (0, 1):
        spec = _mla_spec(release, "AscendMLAAttentionSpec", NOPE + ROPE, 2 * (NOPE + ROPE))
        raw = model.raw(PAGE * NOPE * 2), model.raw(PAGE * ROPE * 2)
        cache = _reshape(release, runner, spec, raw)
        model.add(depth, spec, cache, npu_layouts.attention("AscendMLAImpl"))


def sparse_mla(release, runner, model, *, c8=False, writer="AscendSFAImpl"):
    main_flag, indexer_flag = sparse_c8_fields(release)
    main = [NOPE + 2 * ROPE + 4] if c8 else [NOPE * 2, ROPE * 2]  # a token's bytes in each tensor
    indexer = [INDEX, 2] if c8 else [INDEX * 2]
    dtype = INT8 if c8 else BF16
    fields = {main_flag: c8, "dtype": dtype}
    indexer_is_a_layer = spec_class(release, "AscendSFAIndexerCacheSpec") is not None
    if not indexer_is_a_layer:
        fields |= {indexer_flag: c8, "sparse_head_dim": (main[0], ROPE, INDEX)}
        main += indexer

    def add(name, spec, widths, layer):
        raw = tuple(model.raw(PAGE * width) for width in widths)
        if runner == V2 and c8 and len(raw) == 1:
            (raw,) = raw
        model.add(name, spec, _reshape(release, runner, spec, raw, sparse=True), layer)

    for depth in (0, 1):
        head_size = main[0] if c8 else NOPE + ROPE
        spec = _mla_spec(release, "AscendMLAAttentionSpec", head_size, sum(main), **fields)
        add(f"model.layers.{depth}.self_attn.attn", spec, main, npu_layouts.attention(writer))
        if indexer_is_a_layer:
            scales = {"scale_dim": int(c8), "scale_dtype": torch.float16, indexer_flag: c8}
            scales |= {"dtype": dtype, "cache_sparse_li_c4": False}
            spec = _mla_spec(release, "AscendSFAIndexerCacheSpec", INDEX, sum(indexer), **scales)
            name = f"model.layers.{depth}.self_attn.indexer.k_cache"
            add(name, spec, indexer, indexer_layer(release))


def hybrid(release, runner, model):
    """Attention and state overlay one allocation, and a block is three kernel blocks."""
    spec = _completed(model.gqa_spec(3 * PAGE))
    conv_shape, state_shape = (3, 16), (3 * PAGE * model.heads * DIM // 2,)  # as large as K
    spec.page_size_bytes += 3 * 16 * 2
    spec.page_size_padded = spec.page_size_bytes
    state = _completed(npu_layouts.MambaSpec(block_size=3 * PAGE, dtypes=(BF16, torch.float32)))
    state.shapes = conv_shape, state_shape
    state.page_size_bytes = state.page_size_padded = spec.page_size_bytes
    raw = model.raw(spec.page_size_bytes)
    model.add(0, state, _reshape(release, runner, state, raw, hybrid=True), group=1)
    cache = _reshape(release, runner, spec, raw, hybrid=True)
    model.add(1, spec, cache, npu_layouts.gqa_layer())


def layouts(release):
    """By name, each layout that a runner of the release has, as a function of a `Model`."""
    found = {}
    for runner in runners(release):
        cases = {"gqa": gqa, "mla": mla}
        if release in between("0.28.0rc1"):
            cases["gqa, HND"] = functools.partial(gqa, layout="HND")
        if release in between("0.30.0rc1"):
            cases["gqa, one allocation"] = functools.partial(gqa, one_allocation=True)
        if runner == V1 or release in between("0.27.1rc1"):
            cases["sparse"] = sparse_mla
            cases["sparse, c8"] = functools.partial(sparse_mla, c8=True)
            cases["hybrid"] = hybrid
        if release in between("0.27.1rc1", "0.30.0rc2"):
            cases["sparse, DSA-CP"] = functools.partial(sparse_mla, writer="AscendSFADSACPImpl")
        for name, layout in cases.items():
            label = f"{release} {'v1' if runner == V1 else 'v2'} {name}"
            found[label] = functools.partial(layout, release, runner)
    return found
