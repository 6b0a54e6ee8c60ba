"""The engines of vllm-ascend that cannot compute what the pool fails to deliver.

Such an engine loads only with `enable_lookup`, and a failed load then fails its request. What no
load covers still runs as a prefill: a miss with no hand-off, and the rest of a prompt past its last
boundary on a model with no tails. Where that prefill writes wrong KV, the pool saves nothing of
the request, nor from then on of any request with a local hit.

Only the config is read, so a few engines count whose kind of quantization or version of CANN would
have kept the weights for a prefill. The same fix applies to them.
"""

import dataclasses
import logging
import os
from typing import Any

from vllm_kvpool.errors import ConfigError
from vllm_kvpool.host import releases
from vllm_kvpool.host.facts import (
    ascend_flag,
    ascend_has,
    chip,
    has_indexer,
    is_ascend_true,
    sparse_c8_flag,
)
from vllm_kvpool.settings import Settings

logger = logging.getLogger("vllm.kvpool")

MLAPO_MAX_TOKENS = 1024  # a decoder with no larger batch than this frees its prefill weights


def adapt(config: Any, settings: Settings, role: str) -> Settings:
    """Raise `ConfigError`, or return the settings to run with. `role` is the top-level one."""
    wrong_kv = _prefill_writes_wrong_kv(config, role)
    obstacle = wrong_kv or _cannot_run_prefill(config, role)
    if not obstacle:
        return settings
    if settings.must_load:
        logger.warning(
            "kvpool fails a request whose load fails, and cannot keep one that the pool covers "
            "only in part from a prefill. This engine cannot recompute: %s",
            obstacle,
        )
    elif not settings.has_sibling_loader:
        raise ConfigError(
            f"This engine cannot recompute KV that the pool fails to deliver: {obstacle}. Or set "
            "enable_lookup to true, and such a request fails."
        )
    elif settings.loads:
        logger.warning("kvpool loads nothing, since this engine cannot recompute: %s", obstacle)
    return dataclasses.replace(
        settings,
        loads=settings.must_load,
        can_recompute=False,
        prefill_writes_right_kv=not wrong_kv,
    )


def _prefill_writes_wrong_kv(config: Any, role: str) -> str | None:
    """Why a prefill on this engine would leave wrong KV, and the fix. The host counts kv_both as
    a consumer."""
    if role == "kv_producer":
        return None
    if ascend_flag(config, "enable_kv_nz"):
        return "its prefill does not write the NZ order. Set enable_kv_nz to false"
    if getattr(config.quant_config, "enable_c8_quant", False):
        return "a consumer with C8 KV only decodes. Use a checkpoint without kv_cache_type C8"
    pads_prompts = ascend_has(releases.PADS_PROMPTS_WITH_DRAFTS) and _hands_back(config, role)
    if pads_prompts and config.model_config.is_hybrid and config.speculative_config is not None:
        return (
            "its recurrent layers would take the rest of a prompt for one speculative step. Set "
            "recompute_scheduler_enable to false"
        )
    if _is_quantized_dense_mla(config) and getattr(config.quant_config, "enable_fa_quant", False):
        if not ascend_has(releases.MLA_KV_FOLLOWS_CACHE_DTYPE):
            return "its prefill does not write int8 MLA KV. Use a checkpoint without fa_quant_type"
        if config.cache_config.cache_dtype in ("int8", "fp8"):
            return "its prefill does not write int8 MLA KV. Set --kv-cache-dtype auto"
    return None


def _cannot_run_prefill(config: Any, role: str) -> str | None:
    """Why a prefill would hang or crash this engine, and the fix."""
    if role == "kv_producer":
        return None
    if _hands_back(config, role) and _ranks_expect_no_prefill(config):
        return (
            "its expert-parallel ranks assume that none of them runs a prefill. Set "
            "recompute_scheduler_enable to false"
        )
    if config.model_config.use_mla and has_indexer(config):
        return _sparse_mla_obstacle(config, role)
    return _quantized_mla_obstacle(config, role) if _is_quantized_dense_mla(config) else None


def _hands_back(config: Any, role: str) -> bool:
    """Whether this is a decoder with vllm-ascend's recompute scheduler."""
    return role == "kv_consumer" and _scheduler_flag(config, "recompute_scheduler_enable")


def _is_quantized_dense_mla(config: Any) -> bool:
    """On A5, the kernels of such a model take a prefill too."""
    is_dense_mla = config.model_config.use_mla and not has_indexer(config)
    return bool(is_dense_mla and config.quant_config is not None and chip(config) != "A5")


def _ranks_expect_no_prefill(config: Any) -> bool:
    parallel = config.parallel_config
    in_lockstep = parallel.data_parallel_size > 1 and parallel.enable_expert_parallel
    may_expect_prefills = ascend_has(releases.HAS_DECODER_APPEND_PREFILL)
    expects_prefills = may_expect_prefills and _scheduler_flag(
        config, "decoder_append_prefill_enable"
    )
    return bool(in_lockstep and not expects_prefills)


def _sparse_mla_obstacle(config: Any, role: str) -> str | None:
    """Why a consumer with sparse MLA cannot run a prefill, and the fix."""
    is_quantized = config.quant_config is not None
    if ascend_has(releases.SPARSE_FREES_PREFILL_WEIGHTS):
        if role == "kv_consumer":
            return "its sparse attention may free its prefill weights. Set kv_role to kv_both"
        if is_quantized and _mlapo_frees_weights(config):
            return _mlapo_obstacle("enable_mlapo to false")
    if ascend_has(releases.SPARSE_C8_FREES_PREFILL_WEIGHTS) and role == "kv_consumer":
        flag = sparse_c8_flag("enable_sparse_sfa_c8")
        if is_quantized and ascend_flag(config, flag) and chip(config) != "A5":
            return f"it may free its prefill weights. Set {flag} to false"
    return None


def _quantized_mla_obstacle(config: Any, role: str) -> str | None:
    """Why a consumer with a quantized, dense MLA checkpoint cannot run a prefill, and the fix."""
    if role != "kv_consumer" or not _mlapo_frees_weights(config):
        return None
    if not ascend_has(releases.HAS_MLAPO_KEEP_PREFILL_WEIGHTS):
        return _mlapo_obstacle("enable_mlapo to false")
    if not ascend_flag(config, "mlapo_keep_prefill_weights"):
        return _mlapo_obstacle("mlapo_keep_prefill_weights to true")
    return None


def _mlapo_frees_weights(config: Any) -> bool:
    reads_variable = ascend_has(releases.HAS_MLAPO_VARIABLE)
    is_off_by_default = reads_variable and os.environ.get("VLLM_ASCEND_ENABLE_MLAPO") == "0"
    is_on = ascend_flag(config, "enable_mlapo", not is_off_by_default)
    return is_on and config.scheduler_config.max_num_batched_tokens <= MLAPO_MAX_TOKENS


def _mlapo_obstacle(fix: str) -> str:
    return (
        f"MLAPO frees its prefill weights. Set {fix} in --additional-config, or "
        f"--max-num-batched-tokens above {MLAPO_MAX_TOKENS}"
    )


def _scheduler_flag(config: Any, name: str) -> bool:
    """A release that has a section for the scheduler's switches still reads them outside it."""
    section = (config.additional_config or {}).get("scheduler_config") or {}
    if name in section and ascend_has(releases.HAS_SCHEDULER_SECTION):
        return is_ascend_true(section[name])
    return ascend_flag(config, name)
