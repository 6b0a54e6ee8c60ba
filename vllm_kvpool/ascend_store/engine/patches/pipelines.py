"""Mends what some releases' schedulers get wrong while earlier batches are still in flight."""

from collections import deque
from functools import wraps
from typing import Any

from vllm_kvpool.ascend_store.engine import releases, versions
from vllm_kvpool.ascend_store.engine.versions import Request


def mend_batches_in_flight(scheduler: Any, vllm_config: Any) -> None:
    # With two batches, the one in flight has ended by the step after a preemption.
    if vllm_config.max_concurrent_batches > 2:
        _resume_after_last_output(scheduler, vllm_config.max_concurrent_batches)
    if not versions.on_npu(vllm_config):
        return
    has_drafts = vllm_config.speculative_config and vllm_config.scheduler_config.async_scheduling
    if has_drafts and versions.ascend_has(releases.WINDOW_TRUSTS_DRAFTS):
        _keep_windows_for_rejected_drafts(scheduler)
    is_pipelined = vllm_config.parallel_config.pipeline_parallel_size > 1
    recomputes = "RecomputeScheduler" in versions.class_names(type(scheduler)).split()
    if is_pipelined and recomputes and versions.ascend_has(releases.RECOMPUTE_KEEPS_FENCES):
        _lift_fences_on_output(scheduler, vllm_config)


def _resume_after_last_output(scheduler: Any, max_batches: int) -> None:
    """Keep a preempted request waiting until no batch in flight has it.

    Several schedulers would resume it at once, sample its last token again, and deliver both.
    """
    schedule = scheduler.schedule
    ask_connector = scheduler.connector.get_num_new_matched_tokens
    allocate = scheduler.kv_cache_manager.allocate_slots
    latest_batches: deque[dict[str, int]] = deque(maxlen=max_batches - 1)

    def awaits_output(request: Request) -> bool:
        is_preempted = request.status.name == "PREEMPTED"
        return is_preempted and any(request.request_id in batch for batch in latest_batches)

    def schedule_and_note(*args: Any, **kwargs: Any) -> Any:
        output = schedule(*args, **kwargs)
        latest_batches.append(output.num_scheduled_tokens)
        return output

    def ask_unless_waiting(request: Request, num_local_tokens: int) -> Any:
        # A lookup moves a request to another queue. If its last token then ends it, vLLM before
        # 0.27 leaves it there, and dies on it.
        return (0, False) if awaits_output(request) else ask_connector(request, num_local_tokens)

    @wraps(allocate)  # the gate of a second pool reads the signature
    def allocate_unless_waiting(request: Request, *args: Any, **kwargs: Any) -> Any:
        return None if awaits_output(request) else allocate(request, *args, **kwargs)

    scheduler.schedule = schedule_and_note
    scheduler.connector.get_num_new_matched_tokens = ask_unless_waiting
    scheduler.kv_cache_manager.allocate_slots = allocate_unless_waiting


def _keep_windows_for_rejected_drafts(scheduler: Any) -> None:
    """Free a window's blocks as if every draft in flight were wrong.

    vLLM counts those drafts as computed. After a rejection the window lies further back, on a
    block that another request may have by then.
    """
    coordinator = scheduler.kv_cache_manager.coordinator
    kinds = " ".join(versions.class_names(type(each)) for each in coordinator.single_type_managers)
    if "SlidingWindow" not in kinds and "ChunkedLocal" not in kinds:
        return  # a recurrent group allows for drafts itself
    remove = coordinator.remove_skipped_blocks

    def remove_behind_drafts(request_id: str, num_computed_tokens: int) -> None:
        # A step in flight has a placeholder for each draft, and one for the token that it samples.
        num_drafts = max(0, scheduler.requests[request_id].num_output_placeholders - 1)
        remove(request_id, max(0, num_computed_tokens - num_drafts))

    coordinator.remove_skipped_blocks = remove_behind_drafts


def _lift_fences_on_output(scheduler: Any, vllm_config: Any) -> None:
    """In a pipeline, vllm-ascend fences a request off from each decode step until the last one's
    output is here. It lifts the fence, and takes the next drafts, in a method that the recompute
    scheduler replaces. So no request would get its second token."""
    from vllm_ascend.patch.platform import patch_pp_mtp

    if not patch_pp_mtp._use_pp_ipc_runtime_patch(vllm_config, use_pp=True):
        return
    update = scheduler.update_from_output

    def update_and_lift(scheduler_output: Any, model_output: Any) -> Any:
        outputs = update(scheduler_output, model_output)
        for request_id in scheduler_output.num_scheduled_tokens.keys() & scheduler.requests.keys():
            scheduler.requests[request_id].next_decode_eligible_step = 0
        if vllm_config.speculative_config:
            patch_pp_mtp._update_pp_mtp_spec_token_ids(scheduler, scheduler_output, model_output)
        return outputs

    scheduler.update_from_output = update_and_lift
