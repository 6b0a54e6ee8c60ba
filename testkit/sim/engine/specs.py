"""What each layer tells the engine about its KV cache, in the host's own spec classes."""

import dataclasses
from types import SimpleNamespace

import torch
from vllm.v1 import kv_cache_interface as specs
from vllm.v1.core import single_type_kv_cache_manager as managers

from testkit.sim.engine import host
from testkit.sim.engine.config import keeps_states
from testkit.sim.model import DRAFTS

if host.ASCEND:
    from vllm_ascend.core import kv_cache_interface as ascend_specs

# vllm-ascend 0.23 keeps a sparse layer's indexer keys as one more tensor of that layer.
INDEXER_IS_A_LAYER = not (host.ASCEND and host.MINOR == 23)


def own_layers(layers):
    """Those that the host knows by name, in the order in which a model builds them."""
    named = [layer for layer in layers if INDEXER_IS_A_LAYER or layer.kind != "indexer"]
    return sorted(named, key=lambda layer: (layer.index, layer.kind != "indexer"))


def layer_module(model, layer):
    """A stand-in with the class name of the code that writes the layer's KV."""
    if layer.kind == "indexer":
        name = "DeepseekV32IndexerCache" if host.MINOR < 32 else "AscendSFAIndexerCache"
        return type(name, (), {})()
    name = "AscendMLAImpl" if model.mla else "AscendAttentionBackendImpl"
    return SimpleNamespace(impl=type("AscendSFAImpl" if model.sparse else name, (), {})())


def layer_spec(vllm_config, model, layer):
    tp = vllm_config.parallel_config.tensor_parallel_size
    if layer.kind == "recurrent":
        return _recurrent(vllm_config, model, tp)
    shape = {
        "block_size": layer.block,
        "num_kv_heads": model.local_heads(tp),
        "head_size": layer.words if model.mla else layer.words // 2,
        "dtype": torch.float32,
    }
    window = {"sliding_window": model.window} if layer.kind == "sliding" else {}
    if host.MINOR < 35:
        if model.mla:
            return _latent(model, layer, shape)
        return (specs.SlidingWindowSpec if window else specs.FullAttentionSpec)(**shape, **window)

    from vllm_ascend.core.kv_cache_compat import bridge_attention_layout

    manager = managers.SlidingWindowManager if window else managers.FullAttentionManager
    spec = _latent(model, layer, shape) if model.mla else specs.AttentionSpec(**shape)
    made = dataclasses.replace(manager.layer_config(spec, **window), is_draft=layer.draft)
    return dataclasses.replace(made, spec=bridge_attention_layout(made))


def _latent(model, layer, shape):
    if not host.ASCEND:
        return specs.MLAAttentionSpec(**shape)
    if layer.kind == "indexer":
        return ascend_specs.AscendSFAIndexerCacheSpec(**shape)
    if model.sparse and not INDEXER_IS_A_LAYER:
        shape = shape | {"head_size": 6, "sparse_head_dim": (2, 2, 2)}  # nope, rope and indexer
    return ascend_specs.AscendMLAAttentionSpec(**shape)


def _recurrent(vllm_config, model, tp):
    heads, cache = model.local_heads(tp), vllm_config.cache_config
    drafts = DRAFTS if model.speculation else 0
    state = {
        "block_size": cache.mamba_block_size,
        "shapes": ((heads, 2), (heads, 1)),
        "dtypes": (torch.float32, torch.float32),
        "page_size_padded": 4 * model.page_words(tp),
    }
    if host.MINOR >= 35:
        return managers.MambaManager.layer_config(
            specs.MambaSpec(**state),
            enable_prefix_caching=keeps_states(vllm_config),
            num_speculative_blocks=drafts,
        )
    mode = cache.mamba_cache_mode
    return specs.MambaSpec(**state, mamba_cache_mode=mode, num_speculative_blocks=drafts)
