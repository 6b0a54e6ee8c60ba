"""Mends what the schedulers get wrong about the loads of another connector beside the pool."""

from functools import wraps
from typing import Any

from vllm.v1.core.sched.interface import PauseState
from vllm.v1.engine import EngineCoreOutputs

from vllm_kvpool.ascend_store.engine import versions
from vllm_kvpool.ascend_store.engine.patches.failed_loads import blocks_of, fail_request
from vllm_kvpool.ascend_store.engine.versions import Request


def lets_loads_deadlock(vllm_config: Any) -> bool:
    """Whether any connector's loads can take the blocks of a request that goes before them, so
    that neither runs. vLLM's own scheduler prevents that only for first come, first served."""
    scheduler_config = vllm_config.scheduler_config
    return scheduler_config.policy == "priority" or scheduler_config.scheduler_cls is not None


def mend_siblings_loads(scheduler: Any, vllm_config: Any, *, is_guest: bool) -> None:
    if not is_guest:
        _contain_failures_within_steps(scheduler, vllm_config.max_concurrent_batches > 1)
    # The balance scheduler takes the place of vLLM's class, and serves only that role.
    may_balance = scheduler.vllm_config.kv_transfer_config.kv_role == "kv_both"
    is_ascends = may_balance or vllm_config.scheduler_config.scheduler_cls is not None
    if versions.on_npu(vllm_config) and is_ascends and hasattr(scheduler, "kv_holding_waiting"):
        _run_loaded_requests_in_pauses(scheduler)


def _contain_failures_within_steps(scheduler: Any, has_next_batch: bool) -> None:
    """Keep the garbage of a load that fails within a step from later requests, which would save it.

    vLLM leaves those blocks in its prefix cache. Nor does it take back the request's next step, if
    that is in flight: its token would be wrong, so such a request fails whatever the policy says.
    """
    update = scheduler.update_from_output

    def update_without_garbage(scheduler_output: Any, model_output: Any) -> Any:
        output = model_output.kv_connector_output
        if not (output and (bad := output.invalid_block_ids)):
            return update(scheduler_output, model_output)
        running = {r.request_id: blocks_of(scheduler, [r.request_id]) for r in scheduler.running}
        spoiled = [request_id for request_id, blocks in running.items() if blocks & bad]
        # The step still knows the blocks of a request that has been aborted or preempted since.
        for blocks in (*running.values(), *_blocks_of_admitted(scheduler_output)):
            if blocks & bad:
                scheduler.kv_cache_manager.evict_blocks(blocks)
        errors = [fail_request(scheduler, each) for each in spoiled] if has_next_batch else []
        outputs = update(scheduler_output, model_output)
        for client_index, error in errors:
            outputs.setdefault(client_index, EngineCoreOutputs()).outputs.append(error)
        return outputs

    scheduler.update_from_output = update_without_garbage


def _blocks_of_admitted(scheduler_output: Any) -> list[set[int]]:
    new = [request.block_ids for request in scheduler_output.scheduled_new_reqs]
    resumed = filter(None, scheduler_output.scheduled_cached_reqs.new_block_ids)
    return [set().union(*tables) for tables in (*new, *resumed)]


def _run_loaded_requests_in_pauses(scheduler: Any) -> None:
    """A pause of new requests waits for those that have loaded, which some of vllm-ascend's
    schedulers never run in a pause. So lift it for each step, but give no request first blocks."""
    schedule = scheduler.schedule
    ask_connector = scheduler.connector.get_num_new_matched_tokens
    allocate = scheduler.kv_cache_manager.allocate_slots
    is_lifted = False

    def schedule_loaded(*args: Any, **kwargs: Any) -> Any:
        nonlocal is_lifted
        if scheduler.pause_state is not PauseState.PAUSED_NEW or not scheduler.kv_holding_waiting:
            return schedule(*args, **kwargs)
        is_lifted, scheduler._pause_state = True, PauseState.UNPAUSED  # the setter would log
        try:
            return schedule(*args, **kwargs)
        finally:
            is_lifted, scheduler._pause_state = False, PauseState.PAUSED_NEW

    def ask_unless_paused(request: Request, num_local_tokens: int) -> Any:
        return (None, False) if is_lifted else ask_connector(request, num_local_tokens)

    @wraps(allocate)  # the gate of a second pool reads the signature
    def allocate_unless_paused(request: Request, *args: Any, **kwargs: Any) -> Any:
        is_new = is_lifted and not request.num_computed_tokens
        return None if is_new else allocate(request, *args, **kwargs)

    scheduler.schedule = schedule_loaded
    scheduler.connector.get_num_new_matched_tokens = ask_unless_paused
    scheduler.kv_cache_manager.allocate_slots = allocate_unless_paused
