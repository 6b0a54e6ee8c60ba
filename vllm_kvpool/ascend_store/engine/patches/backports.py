"""Teaches the schedulers of vLLM 0.23 to 0.29 what later ones know. This file goes with them."""

from collections.abc import Callable
from functools import partial
from typing import Any


def backport_hooks(scheduler: Any, has_pending_work: Callable[[], bool]) -> None:
    has_requests = scheduler.has_requests
    scheduler.has_requests = lambda: has_requests() or has_pending_work()
    if len(scheduler.kv_cache_config.kv_cache_groups) > 1:
        scheduler._handle_invalid_blocks = partial(_restart_failed_loads, scheduler)
        _protect_local_hits(scheduler.kv_cache_manager.coordinator)


def _restart_failed_loads(scheduler: Any, invalid_block_ids: set[int], *_: Any) -> set[str]:
    """Older vLLM raises on a failed load if the model has several KV cache groups. This restarts
    such requests from their first token, or returns them if the policy is to fail them."""
    block_tables = scheduler.kv_cache_manager.get_block_ids
    failed = {
        request_id
        for request_id, request in scheduler.requests.items()
        if request.status.name == "WAITING_FOR_REMOTE_KVS"
        and any(not invalid_block_ids.isdisjoint(table) for table in block_tables(request_id))
    }
    if not scheduler.recompute_kv_load_failures:
        return failed
    for request_id in failed:
        scheduler.requests[request_id].num_computed_tokens = 0
    scheduler.failed_recving_kv_req_ids |= failed
    return set()


def _protect_local_hits(coordinator: Any) -> None:
    """Older vLLM allocates for a load group by group, so one group can be given a cached block
    that the next is about to take as its hit. The load would then overwrite that hit."""
    allocate = coordinator.allocate_new_computed_blocks

    def allocate_safely(
        request_id: str,
        new_computed_blocks: Any,
        num_local_computed_tokens: int,
        num_external_computed_tokens: int,
    ) -> None:
        num_computed_tokens = num_local_computed_tokens + num_external_computed_tokens
        hits = []
        managers = coordinator.single_type_managers
        for manager, blocks in zip(managers, new_computed_blocks, strict=True):
            num_skipped_tokens = max(0, manager.get_num_skipped_tokens(num_computed_tokens))
            needed = blocks[num_skipped_tokens // manager.block_size :]
            hits += [block for block in needed if not block.is_null]
        coordinator.block_pool.touch(hits)
        allocate(
            request_id, new_computed_blocks, num_local_computed_tokens, num_external_computed_tokens
        )
        coordinator.block_pool.free_blocks(hits)

    coordinator.allocate_new_computed_blocks = allocate_safely
