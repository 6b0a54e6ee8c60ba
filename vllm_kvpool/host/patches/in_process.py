"""Steps an in-process engine for the pool's jobs.

A served engine steps for as long as the connector has work. With VLLM_ENABLE_V1_MULTIPROCESSING=0
the caller drives the steps, and stops at its last request's last token. Saves would then keep
their blocks for good, and no reset, pause or sleep could succeed.
"""

from collections import deque
from typing import Any, Protocol

from vllm.v1.core.sched.interface import PauseState

from vllm_kvpool import runtime
from vllm_kvpool.host.patches.installer import Inner

IDLE_STEP_S = 0.001  # the pause after an empty step, as in a served engine


class Jobs(Protocol):
    def has_pending_work(self) -> bool: ...
    def pending_work_ends_soon(self) -> bool: ...


class StepInProcess:
    """Keeps the caller stepping while jobs end, and takes the steps itself before a reset."""

    def __init__(self, client: Any, scheduler: Any, jobs: Jobs) -> None:
        self._step = client.get_output  # with a second pool, this passes through this patch too
        self._is_draining = False
        self._scheduler = scheduler
        self._jobs = jobs
        self._withheld_outputs: list[Any] = []
        self._unclaimed_batches: deque[Any] = deque()  # from the steps that a reset took

    def get_output(self, inner: Inner) -> Any:
        """Withhold the last requests' final outputs while their saves are about to end. The
        caller then keeps stepping, and so collects the saves' metrics and events too."""
        if self._is_draining:
            return inner()
        batch = self._unclaimed_batches.popleft() if self._unclaimed_batches else inner()
        batch.outputs = [*self._withheld_outputs, *batch.outputs]
        self._withheld_outputs = []
        if not self._scheduler.has_unfinished_requests():
            if self._jobs.pending_work_ends_soon():
                self._withheld_outputs, batch.outputs = batch.outputs, []
            if not batch.outputs:
                runtime.sleep(IDLE_STEP_S)
        return batch

    def reset_prefix_cache(self, inner: Inner, *args: Any, **kwargs: Any) -> Any:
        """Take empty steps until every job has ended, as a served engine does before a pause."""
        pause_state = self._scheduler.pause_state
        self._scheduler.set_pause_state(PauseState.PAUSED_ALL)
        self._is_draining = True
        try:
            while self._jobs.has_pending_work():
                batch = self._step()
                stats = batch.scheduler_stats
                if batch.outputs or (stats and stats.kv_connector_stats):
                    self._unclaimed_batches.append(batch)
                runtime.sleep(IDLE_STEP_S)
        finally:
            self._is_draining = False
            self._scheduler.set_pause_state(pause_state)
        return inner(*args, **kwargs)
