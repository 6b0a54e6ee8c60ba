"""Mends what some releases' schedulers get wrong while earlier batches are still in flight."""

from collections import deque
from typing import Any

from vllm_kvpool.host.facts import Request
from vllm_kvpool.host.patches.installer import Inner


class ResumeAfterOutput:
    """Keeps a preempted request waiting until no batch in flight has it.

    Several schedulers would resume it at once, sample its last token again, and deliver both.
    """

    def __init__(self, max_batches: int) -> None:
        self._latest_batches: deque[dict[str, int]] = deque(maxlen=max_batches - 1)

    def schedule(self, inner: Inner, *args: Any, **kwargs: Any) -> Any:
        output = inner(*args, **kwargs)
        self._latest_batches.append(output.num_scheduled_tokens)
        return output

    def get_num_new_matched_tokens(self, inner: Inner, request: Request, *args: Any) -> Any:
        # A lookup moves a request to another queue. If its last token then ends it, vLLM before
        # 0.27 leaves it there, and dies on it.
        return (0, False) if self._awaits_output(request) else inner(request, *args)

    def allocate_slots(self, inner: Inner, request: Request, *args: Any, **kwargs: Any) -> Any:
        return None if self._awaits_output(request) else inner(request, *args, **kwargs)

    def _awaits_output(self, request: Request) -> bool:
        is_preempted = request.status.name == "PREEMPTED"
        return is_preempted and any(request.request_id in batch for batch in self._latest_batches)


class FreePreemptedAtOnce:
    """With any connector that may load, vLLM frees a request's blocks only after its last batch.
    So a preemption yields none, and some schedulers go on until they have preempted every request.
    If each then gets only as far as before, none ever ends.

    That delay guards against a load that overtakes the batch. The pool's loads cannot, since each
    waits for a fence on the device.
    """

    def __init__(self, scheduler: Any) -> None:
        self._scheduler = scheduler

    def preempt_request(self, inner: Inner, *args: Any, **kwargs: Any) -> Any:
        self._scheduler.defer_block_free = False
        try:
            return inner(*args, **kwargs)
        finally:
            self._scheduler.defer_block_free = True


class KeepWindowsForDrafts:
    """Frees a window's blocks as if every draft in flight were wrong.

    vLLM counts those drafts as computed. After a rejection the window lies further back, on a
    block that another request may have by then.
    """

    def __init__(self, scheduler: Any) -> None:
        self._scheduler = scheduler

    def remove_skipped_blocks(
        self, inner: Inner, request_id: str, num_computed_tokens: int
    ) -> None:
        # A step in flight has a placeholder for each draft, and one for the token that it samples.
        num_drafts = max(0, self._scheduler.requests[request_id].num_output_placeholders - 1)
        inner(request_id, max(0, num_computed_tokens - num_drafts))


class LiftFences:
    """In a pipeline, vllm-ascend fences a request off from each decode step until the last one's
    output is here. It lifts the fence, and takes the next drafts, in a method that the recompute
    scheduler replaces. So no request would get its second token."""

    def __init__(self, scheduler: Any, vllm_config: Any) -> None:
        from vllm_ascend.patch.platform import patch_pp_mtp

        self._scheduler = scheduler
        self._has_fences = patch_pp_mtp._use_pp_ipc_runtime_patch(vllm_config, use_pp=True)
        self._hosts_patch = patch_pp_mtp
        self._speculates = vllm_config.speculative_config is not None

    def update_from_output(self, inner: Inner, scheduler_output: Any, model_output: Any) -> Any:
        by_client = inner(scheduler_output, model_output)
        if not self._has_fences:
            return by_client
        scheduler = self._scheduler
        for request_id in scheduler_output.num_scheduled_tokens.keys() & scheduler.requests.keys():
            scheduler.requests[request_id].next_decode_eligible_step = 0
        if self._speculates:
            self._hosts_patch._update_pp_mtp_spec_token_ids(
                scheduler, scheduler_output, model_output
            )
        return by_client
