"""Shows the faults of one tier, which the others hide from requests and from the other metrics."""

from vllm_kvpool.backends.base import Backend
from vllm_kvpool.logs import ThrottledWarnings
from vllm_kvpool.telemetry.metrics import Metric, Operation, Recorder, tier_label


class TierFailures:
    """Safe on any thread."""

    def __init__(self, backend: Backend, recorder: Recorder | None) -> None:
        self._name = tier_label(backend)
        self._backend = backend
        self._recorder = recorder
        self._warnings = ThrottledWarnings()

    def count(self, operation: Operation) -> None:
        if self._recorder:
            self._recorder.record(Metric.TIER_FAILURES, 1, self._name, operation)

    def count_and_log(self, operation: Operation, reason: str) -> None:
        self.count(operation)
        message = f"kvpool tier failed a call of {operation}: {reason} ({self._backend.describe()})"
        self._warnings.warn(operation, message)
