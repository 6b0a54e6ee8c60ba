"""What the pool changes in the objects of vLLM and vllm-ascend."""

from vllm_kvpool.ascend_store.engine.patches.backports import backport_hooks
from vllm_kvpool.ascend_store.engine.patches.hosts import mend_scheduler
from vllm_kvpool.ascend_store.engine.patches.scheduler import (
    Parents,
    add_to_replies,
    call_before_reset,
    delay_reused_request_ids,
    end_steps_on_boundaries,
    find_parents,
    free_loaded_requests_on_reset,
    gate_first_allocations,
)
from vllm_kvpool.ascend_store.engine.patches.siblings import lets_loads_deadlock

__all__ = [
    "Parents",
    "add_to_replies",
    "backport_hooks",
    "call_before_reset",
    "delay_reused_request_ids",
    "end_steps_on_boundaries",
    "find_parents",
    "free_loaded_requests_on_reset",
    "gate_first_allocations",
    "lets_loads_deadlock",
    "mend_scheduler",
]
