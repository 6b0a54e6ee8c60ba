"""The settings of vllm-ascend that the pool cannot serve.

Everything is read from the engine's config, so the scheduler and the workers agree.
"""

import dataclasses
import logging
from collections.abc import Sequence
from typing import Any

from vllm_kvpool.errors import ConfigError
from vllm_kvpool.host import releases, support_decoders
from vllm_kvpool.host.facts import (
    CacheGroup,
    ascend_flag,
    ascend_has,
    ascend_version,
    context_parallelism,
    has_indexer,
    is_ascend_true,
    sparse_c8_flag,
)
from vllm_kvpool.settings import ADDITIONAL_FEATURES, Settings

logger = logging.getLogger("vllm.kvpool")

_USE_HOST_CONNECTOR = "set KVPOOL_USE_HOST_CONNECTOR=1 to use vllm-ascend's own connector"


def check(vllm_config: Any, settings: Settings, role: str) -> Settings:
    """Raise `ConfigError`, or return the settings to run with. `role` is the top-level one."""
    check_features(vllm_config, settings)
    if settings.is_idle:
        return settings
    if getattr(vllm_config.quant_config, "enable_c8_quant", False) and role != "kv_consumer":
        raise ConfigError(
            f"C8 KV quantization is not supported with kv_role={role}: with any connector, "
            "vllm-ascend then skips attention in steps of one token a request. Turn it off, or "
            f"{_USE_HOST_CONNECTOR}."
        )
    check_age(vllm_config)
    if fault := _host_fault(vllm_config, role):
        raise ConfigError(f"On vllm-ascend {ascend_version()}, {fault}.")
    settings = _adapt_to_mixed_quantization(vllm_config, settings, role)
    return support_decoders.adapt(vllm_config, settings, role)


def check_features(vllm_config: Any, settings: Settings) -> None:
    settings.check_features(_features_in_use(vllm_config))


def check_age(vllm_config: Any) -> None:
    if setting := _needs_current_release(vllm_config):
        raise _too_old(setting)


def check_groups(groups: Sequence[CacheGroup]) -> None:
    is_plain = all(group.pooled and not group.compressed for group in groups)
    if not (is_plain or ascend_has(releases.HAS_CURRENT_CACHE_KINDS)):
        raise _too_old("A model with compressed KV, or with a cache that cannot be prefix-cached,")


def _too_old(subject: str) -> ConfigError:
    return ConfigError(
        f"{subject} is not supported on vllm-ascend {ascend_version()}. Upgrade to "
        f"{min(releases.HAS_CURRENT_CACHE_KINDS)}, or {_USE_HOST_CONNECTOR}."
    )


def _adapt_to_mixed_quantization(config: Any, settings: Settings, role: str) -> Settings:
    """With W8A8_MIX, a producer quantizes activations dynamically, as an engine with no connector
    does. The other roles do so statically, which gives coarser KV."""
    recipe = getattr(config.quant_config, "quant_description", None) or {}
    if "W8A8_MIX" not in recipe.values():
        return settings
    if role == "kv_both":
        logger.warning(
            "kvpool: with kv_role=kv_both, vllm-ascend quantizes the activations of a W8A8_MIX "
            "model statically, so answers differ from those with no connector. This engine shares "
            "KV only with other kv_both engines"
        )
        return dataclasses.replace(settings, activations="static")
    if role == "kv_consumer" and settings.saves:
        logger.warning(
            "kvpool saves nothing, since a kv_consumer with a W8A8_MIX model computes coarser KV "
            "than the producers whose keys it shares"
        )
        settings = dataclasses.replace(settings, saves=False, save_decode=False)
    return dataclasses.replace(settings, activations="dynamic")


def _features_in_use(config: Any) -> set[str]:
    """Of those that the pool refuses. `kvpool doctor` finds the same ones in the engine's flags."""
    in_use = {
        name
        for name in ADDITIONAL_FEATURES
        if is_ascend_true(((config.additional_config or {}).get(name) or {}).get("enabled"))
    }
    if getattr(config.attention_config, "hisparse_config", None) is not None:
        in_use.add("hisparse_config")
    if getattr(config.parallel_config, "enable_fault_tolerance", False):
        in_use.add("enable_fault_tolerance")
    return in_use


def _needs_current_release(config: Any) -> str | None:
    """A setting that the pool serves, but not on this release."""
    if ascend_has(releases.HAS_CURRENT_CACHE_KINDS):
        return None
    if ascend_flag(config, "enable_kvpp"):
        return "enable_kvpp"
    if config.cache_config.cache_dtype == "mxfp8":
        return "kv_cache_dtype=mxfp8"
    return context_parallelism(config.parallel_config)


def _host_fault(config: Any, role: str) -> str | None:
    """How this release would compute wrong KV, which the pool would spread, and the fix."""
    # A kv_producer samples only one token, so it never misses one.
    misses_tokens = ascend_has(releases.PRODUCER_SKIPS_TOKEN_BROADCAST) and role == "kv_both"
    is_pipelined = config.parallel_config.pipeline_parallel_size > 1
    if misses_tokens and is_pipelined and config.scheduler_config.async_scheduling:
        return (
            "kv_role=kv_both with pipeline parallelism and asynchronous scheduling gives wrong "
            "tokens, with any connector. Add --no-async-scheduling"
        )
    if ascend_has(releases.DUMMY_BATCH_KEEPS_SLOTS) and _dummy_batch_writes_indexer(config):
        return (
            "an idle data-parallel rank that runs a full graph can overwrite the indexer's keys "
            "while they are saved. Set c8_enable_reshape_optim to false"
        )
    return None


def _dummy_batch_writes_indexer(config: Any) -> bool:
    return bool(
        ascend_flag(config, "c8_enable_reshape_optim")
        and ascend_flag(config, sparse_c8_flag("enable_sparse_li_c8"))
        and has_indexer(config)
        and config.parallel_config.data_parallel_size > 1
        and config.compilation_config.cudagraph_mode.has_full_cudagraphs()
    )
