"""Gives the pool's failed loads a policy of their own, where vLLM has one for all connectors."""

from collections.abc import Callable, Iterable
from typing import Any

from vllm.v1.engine import EngineCoreOutput, EngineCoreOutputs
from vllm.v1.request import RequestStatus

from vllm_kvpool.ascend_store.engine import versions
from vllm_kvpool.config import Settings


def follow_on_load_failure(
    scheduler: Any, settings: Settings, is_pools_load: Callable[[str], bool]
) -> None:
    """A sibling's failed loads go on following `kv_load_failure_policy`, unless the engine cannot
    recompute. The policy is set on the scheduler, since vllm-ascend checks the config again."""
    recomputes = settings.on_load_failure == "recompute"
    if not settings.has_sibling_loader or (settings.loads and not settings.can_recompute):
        scheduler.recompute_kv_load_failures = recomputes
    elif settings.loads and recomputes != scheduler.recompute_kv_load_failures:
        _handle_own_failures_first(scheduler, is_pools_load, recomputes)


def _handle_own_failures_first(
    scheduler: Any, is_pools_load: Callable[[str], bool], recomputes: bool
) -> None:
    """The host's update then sees only the siblings' failures."""
    update = scheduler.update_from_output

    def update_after_own_failures(scheduler_output: Any, model_output: Any) -> Any:
        errors = []
        if output := model_output.kv_connector_output:
            request_ids, block_ids = _take_own_failures(scheduler, output, is_pools_load)
            if request_ids or block_ids:
                scheduled = scheduler_output.num_scheduled_tokens
                to_fail = _handle(scheduler, request_ids, block_ids, scheduled, recomputes)
                errors = [fail_request(scheduler, request_id) for request_id in to_fail]
        outputs = update(scheduler_output, model_output)
        for client_index, error in errors:
            outputs.setdefault(client_index, EngineCoreOutputs()).outputs.append(error)
        return outputs

    scheduler.update_from_output = update_after_own_failures


def _take_own_failures(
    scheduler: Any, output: Any, is_pools_load: Callable[[str], bool]
) -> tuple[set[str], set[int]]:
    """Remove from the workers' `output` the requests and the blocks that the pool has reported."""
    request_ids: set[str] = set()
    block_ids: set[int] = set()
    if versions.HAS_HOOKS and output.failed_recving:
        request_ids = set(filter(is_pools_load, output.failed_recving))
        output.failed_recving = output.failed_recving - request_ids
    if output.invalid_block_ids:
        block_ids = output.invalid_block_ids & blocks_of(
            scheduler, filter(is_pools_load, scheduler.requests)
        )
        # Such a request's local hit may be blocks that a sibling loads for a running request.
        block_ids -= blocks_of(scheduler, (request.request_id for request in scheduler.running))
        output.invalid_block_ids = output.invalid_block_ids - block_ids
    return request_ids, block_ids


def blocks_of(scheduler: Any, request_ids: Iterable[str]) -> set[int]:
    block_tables = scheduler.kv_cache_manager.get_block_ids
    return {block_id for each in request_ids for table in block_tables(each) for block_id in table}


def _handle(
    scheduler: Any,
    request_ids: set[str],
    block_ids: set[int],
    num_scheduled_tokens: dict[str, int],
    recomputes: bool,
) -> set[str]:
    """Run the host's own handlers under the pool's policy. Returns the requests that must fail."""
    hosts_policy = scheduler.recompute_kv_load_failures
    scheduler.recompute_kv_load_failures = recomputes
    to_fail: set[str] = set()
    try:
        if request_ids:
            to_fail |= scheduler._handle_failed_recving(request_ids)
        if block_ids:
            to_fail |= scheduler._handle_invalid_blocks(block_ids, num_scheduled_tokens)
    finally:
        scheduler.recompute_kv_load_failures = hosts_policy
    return to_fail


def fail_request(scheduler: Any, request_id: str) -> tuple[int, Any]:
    """End a request as the host would. Returns its client's index, and its last output."""
    request = scheduler.requests[request_id]
    scheduler.finish_requests(request_id, RequestStatus.FINISHED_ERROR)
    return request.client_index, EngineCoreOutput(
        request_id=request_id,
        new_token_ids=[],
        finish_reason=request.get_finished_reason(),
        events=request.take_events(),
        trace_headers=request.trace_headers,
    )
