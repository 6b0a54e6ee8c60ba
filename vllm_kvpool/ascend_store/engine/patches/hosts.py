"""Mends what some releases' schedulers get wrong as soon as an engine has a connector.

They were written for a point-to-point connector, which always brings a prompt's whole KV.
"""

import functools
import inspect
from typing import Any

from vllm_kvpool.ascend_store.engine import releases, versions
from vllm_kvpool.ascend_store.engine.patches.pipelines import mend_batches_in_flight
from vllm_kvpool.ascend_store.engine.patches.siblings import mend_siblings_loads
from vllm_kvpool.ascend_store.engine.versions import Request


def mend_scheduler(
    scheduler: Any, vllm_config: Any, *, has_gate: bool, is_guest: bool = False
) -> None:
    """Call it after `gate_first_allocations`, where that is called.

    A pool `is_guest` if it is idle beside another connector, whose hits it then leaves alone.
    """
    if not is_guest:
        _mend_hits(scheduler, vllm_config)
    if has_gate:
        _never_split_loads(scheduler)
    if "BatchJobAware" in versions.class_names(type(scheduler)):
        _forget_aborted_heads(scheduler)
    mend_batches_in_flight(scheduler, vllm_config)
    if "MultiConnector" in versions.class_names(type(scheduler.connector)):
        mend_siblings_loads(scheduler, vllm_config, is_guest=is_guest)


def _mend_hits(scheduler: Any, vllm_config: Any) -> None:
    _require_whole_local_hits(scheduler)
    on_npu = versions.on_npu(vllm_config)
    if on_npu and versions.ascend_has(releases.CONSUMER_SKIPS_STATE_SPLIT):
        _split_prompts_at_state_boundaries(scheduler)
    if on_npu and versions.ascend_has(releases.STATE_HIT_OUTRUNS_DRAFTER):
        _end_state_hits_with_attention_hits(scheduler.kv_cache_manager.coordinator)
    has_drafter = getattr(scheduler, "use_eagle", False)
    if on_npu and has_drafter and versions.ascend_has(releases.DRAFTER_SKIPS_STATE_SPLIT):
        _split_last_blocks_at_state_boundaries(scheduler)
    if on_npu and versions.ascend_has(releases.PADS_PROMPTS_WITH_DRAFTS) and _recomputes(scheduler):
        _drop_padding_after_local_hits(scheduler.kv_cache_manager)


def _recomputes(scheduler: Any) -> bool:
    return "RecomputeScheduler" in versions.class_names(type(scheduler)).split()


def _require_whole_local_hits(scheduler: Any) -> None:
    """Make the engine's own hit one that every KV cache group has.

    Several schedulers take the longest hit of any group, and expect the connector to bring the
    recurrent state for it. A pool may not have that state.
    """
    coordinator = scheduler.kv_cache_manager.coordinator
    if not hasattr(coordinator, "find_longest_cache_hit_per_group"):
        return
    # On vllm-ascend 0.23 and 0.24 this method gives one length, which is what their recompute
    # scheduler takes. Every other scheduler takes a length for each group.
    gives_one_length = isinstance(coordinator.find_longest_cache_hit_per_group([], 0)[1], int)
    takes_one_length = gives_one_length and _recomputes(scheduler)

    def find_common_hit(*args: Any, **kwargs: Any) -> tuple[Any, Any]:
        blocks, num_tokens, *_ = coordinator.find_longest_cache_hit(*args, **kwargs)
        return blocks, num_tokens if takes_one_length else (num_tokens,) * len(blocks)

    coordinator.find_longest_cache_hit_per_group = find_common_hit


def _end_state_hits_with_attention_hits(coordinator: Any) -> None:
    """With EAGLE or MTP, each group looks one block further and then drops a block. Recurrent
    groups drop none, so the hit would cover a block that the attention layers do not have."""
    for index, (spec, *_) in enumerate(getattr(coordinator, "attention_groups", ())):
        if "MambaSpec" in versions.class_names(type(spec)).split():
            coordinator.eagle_attn_group_indices.discard(index)


def _split_prompts_at_state_boundaries(scheduler: Any) -> None:
    """Have a consumer end its prefill steps on recurrent blocks' boundaries, as vLLM does.
    Otherwise it caches a state from inside a block as that block's last one."""
    ascend_split = scheduler._mamba_block_aligned_split
    vllm_split = inspect.unwrap(type(scheduler)._mamba_block_aligned_split)
    is_consumer = scheduler.vllm_config.kv_transfer_config.is_kv_consumer

    def split(request: Request, num_new_tokens: int, *hits: int) -> Any:
        hits = hits[:2]  # local and external; 0.27's balance scheduler passes one value too many
        num_tokens_left = request.num_tokens - request.num_computed_tokens - sum(hits)
        if is_consumer and num_new_tokens and num_tokens_left > 1:
            return vllm_split(scheduler, request, num_new_tokens, *hits)
        return ascend_split(request, num_new_tokens, *hits)

    scheduler._mamba_block_aligned_split = split


def _split_last_blocks_at_state_boundaries(scheduler: Any) -> None:
    """With EAGLE or MTP, older vLLM lets a step end anywhere in a prompt's last whole block, and
    caches that state as the block's last one. This is the rule of vLLM 0.27."""
    host_split = scheduler._mamba_block_aligned_split

    def split(request: Request, num_new_tokens: int, *hits: int) -> Any:
        start = request.num_computed_tokens + sum(hits[:2])  # local and external
        end = start + host_split(request, num_new_tokens, *hits)
        if end < max(request.num_prompt_tokens, request.num_tokens - 1):
            end -= end % scheduler.cache_config.block_size
        return max(0, end - start)

    scheduler._mamba_block_aligned_split = split


def _never_split_loads(scheduler: Any) -> None:
    """Some schedulers cut a load's zero new tokens to a recurrent block's boundary, take the zero
    for a lack of budget, and so never start the load. The gate takes back the token given here."""
    split = scheduler._mamba_block_aligned_split

    def split_unless_load(request: Request, num_new_tokens: int, *args: Any, **kwargs: Any) -> Any:
        is_load = not num_new_tokens and not request.num_computed_tokens
        return 1 if is_load else split(request, num_new_tokens, *args, **kwargs)

    scheduler._mamba_block_aligned_split = split_unless_load


def _forget_aborted_heads(scheduler: Any) -> None:
    """The batch job scheduler's queue remembers a first request that got no blocks, even once it
    is aborted. The next step would run that request, and end the engine."""
    finish_requests = scheduler.finish_requests

    def finish_and_forget(*args: Any, **kwargs: Any) -> Any:
        finished = finish_requests(*args, **kwargs)
        head = getattr(scheduler.waiting, "_peeked", None)
        if head is not None and head.is_finished():
            scheduler.waiting._peeked = None
        return finished

    scheduler.finish_requests = finish_and_forget


def _drop_padding_after_local_hits(kv_cache_manager: Any) -> None:
    """The recompute scheduler of 0.23 and 0.24 pads each new request with draft tokens. If the
    request then runs from a local hit with no load, it takes that padding for prompt tokens."""
    allocate = kv_cache_manager.allocate_slots

    @functools.wraps(allocate)
    def allocate_without_padding(request: Any, *args: Any, **kwargs: Any) -> Any:
        runs_from_hit = kwargs.get("num_new_computed_tokens") and not kwargs["delay_cache_blocks"]
        if runs_from_hit and request.spec_token_ids:
            request.spec_token_ids = []
            return None  # the next step counts its tokens again
        return allocate(request, *args, **kwargs)

    kv_cache_manager.allocate_slots = allocate_without_padding
