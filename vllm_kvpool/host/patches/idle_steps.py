"""Has a served engine take an empty step now and then, so that its gauges stay right."""

from collections.abc import Callable
from typing import Any

from vllm.v1.engine import EngineCoreRequestType

from vllm_kvpool import runtime
from vllm_kvpool.host.patches.installer import Inner

EVERY_S = 15.0  # not less, since vLLM's workers spin for a second after a step


class StepWhenIdle:
    """A connector's metrics travel only with steps, and an idle engine core blocks on its input
    queue. Meanwhile other engines fill the pool, and stores fail and come back."""

    def __init__(self, engine_core: Any, may_step: Callable[[], bool]) -> None:
        self._input_queue = engine_core.input_queue
        self._may_step = may_step
        self._is_due = False
        self._periodic = runtime.Periodic("idle-steps", EVERY_S, self._wake)

    @staticmethod
    def suits(engine_core: Any) -> bool:
        """It has metrics, and a loop of its own. Otherwise its caller takes the steps."""
        before_035 = getattr(engine_core, "log_stats", False)
        has_metrics = getattr(engine_core, "collect_stats", before_035)
        return hasattr(engine_core, "input_queue") and bool(has_metrics)

    def has_requests(self, inner: Inner) -> bool:
        return inner() or (self._is_due and self._may_step())

    def schedule(self, inner: Inner, *args: Any, **kwargs: Any) -> Any:
        self._is_due = False
        return inner(*args, **kwargs)

    def _wake(self) -> None:
        self._is_due = True
        self._input_queue.put_nowait((EngineCoreRequestType.WAKEUP, None))
