"""Counts the calls that fail: those of a whole store, or those of one tier."""

from collections.abc import Collection

from vllm_kvpool.backends.base import Backend
from vllm_kvpool.logs import ThrottledWarnings
from vllm_kvpool.telemetry.metrics import Metric, Operation, Recorder, tier_label


class Failures:
    """Of a whole store, whose breaker does the logging. Safe on any thread."""

    def __init__(self, recorder: Recorder | None) -> None:
        self._recorder = recorder

    def count(self, operation: Operation, causes: Collection[str], reason: str = "") -> None:
        """One call has failed. The `causes` are for the metric, and a `reason` is for the log."""
        for cause in causes:
            self._record(Metric.FAILURES, operation, cause)

    def _record(self, metric: Metric, *labels: str) -> None:
        if self._recorder:
            self._recorder.record(metric, 1, *labels)


class TierFailures(Failures):
    """Of one tier, whose faults the others hide from requests and from the whole store's count."""

    def __init__(self, backend: Backend, recorder: Recorder | None) -> None:
        super().__init__(recorder)
        self._backend = backend
        self._warnings = ThrottledWarnings()

    def count(self, operation: Operation, causes: Collection[str], reason: str = "") -> None:
        if operation == "get" and set(causes) == {"absent"}:  # the next tier is asked
            return
        self._record(Metric.TIER_FAILURES, tier_label(self._backend), operation)
        if reason:
            message = f"kvpool tier failed a call of {operation}: {reason}"
            self._warnings.warn(operation, f"{message} ({self._backend.describe()})")
