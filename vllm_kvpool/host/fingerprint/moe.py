"""Whether vllm-ascend's fused MoE operator can drop tokens, which changes all later layers' KV.

A rank takes a fixed number of tokens from its peers, and leaves out the rest. That depends on the
whole batch, so the KV of such an engine is approximate, and must reach no exact engine. So a
decoder whose batches are too small to overflow takes no hand-off from a prefiller whose are not.
"""

import logging
from typing import Any

from vllm_kvpool.host import facts, releases
from vllm_kvpool.sizes import cdiv

logger = logging.getLogger("vllm.kvpool")

PLAIN_OPERATOR_CAPACITY = 65536  # where no setting reaches `dispatch_ffn_combine`
_NAMES_OF_TOP_K = ("num_experts_per_tok", "num_experts_per_token", "top_k_experts", "moe_top_k")


def capacity_part(vllm_config: Any) -> dict[str, str]:
    """The part `moe_capacity`, for an engine on an NPU. Empty if no batch can exceed it."""
    capacity, setting = _capacity(vllm_config)
    if not capacity or capacity >= (worst_case := _worst_case(vllm_config)):
        return {}
    logger.warning(
        "kvpool: the fused MoE operator drops a rank's tokens past %d, and a batch can send it %d. "
        "So this engine shares KV only with those that can overflow the same limit. To share with "
        "all, set %s in --additional-config",
        *(capacity, worst_case, setting.format(worst_case)),
    )
    return {"moe_capacity": str(capacity)}


def _capacity(vllm_config: Any) -> tuple[int, str]:
    """The tokens that a rank takes, or 0 for any number; and the setting that lifts the limit."""
    if not vllm_config.parallel_config.enable_expert_parallel:
        return 0, ""
    from vllm_ascend import ascend_config

    # The host has merged its variables and defaults, and has turned each capped mode into 1.
    host = ascend_config.get_ascend_config()
    if host.enable_fused_mc2 != 1:
        return 0, ""
    if facts.ascend_has(releases.FIXES_MOE_CAPACITY) and not ascend_config.is_mega_moe_supported():
        return PLAIN_OPERATOR_CAPACITY, "enable_fused_mc2 to 0, or to 2 where CANN has MegaMoe,"
    return host.mega_moe_max_tokens, "mega_moe_max_tokens to {}"


def _worst_case(vllm_config: Any) -> int:
    """Each data-parallel rank has a full batch, whose every token picks one rank's experts."""
    parallel, model = vllm_config.parallel_config, vllm_config.model_config
    num_ranks = facts.ranks_per_stage(parallel) * parallel.data_parallel_size
    if num_ranks == 1:
        return 0  # the host fuses nothing
    num_tokens = vllm_config.scheduler_config.max_num_batched_tokens * parallel.data_parallel_size
    num_experts = model.get_num_experts()
    fields = model.hf_text_config.to_dict()
    top_k = next(filter(None, map(fields.get, _NAMES_OF_TOP_K)), num_experts)
    return int(num_tokens * min(top_k, cdiv(num_experts + _num_replicas(vllm_config), num_ranks)))


def _num_replicas(vllm_config: Any) -> int:
    """The experts that load balancing adds. Older releases have a setting of their own."""
    section = (vllm_config.additional_config or {}).get("eplb_config") or {}
    of_vllm = vllm_config.parallel_config.eplb_config.num_redundant_experts
    return int(section.get("num_redundant_experts") or of_vllm or 0)
