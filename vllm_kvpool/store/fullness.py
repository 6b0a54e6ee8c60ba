"""Records how full a tier is, and what this rank has evicted from it."""

import math
from contextlib import suppress

from vllm_kvpool.store.guarded.store import GuardedStore
from vllm_kvpool.telemetry.metrics import Metric, Recorder, tier_label


class Fullness:
    """Each rank counts its own evictions. All see the same usage, so one `tells_usage`."""

    def __init__(self, tier: GuardedStore, recorder: Recorder, *, tells_usage: bool) -> None:
        self._tier = tier
        self._label = tier_label(tier.backend)
        self._recorder = recorder
        self._tells_usage = tells_usage
        self._evicted_bytes: int | None = None  # as last recorded

    def record(self) -> None:
        """It may hang with the store, so call it on a thread that nothing waits for."""
        with suppress(NotImplementedError):
            before, self._evicted_bytes = self._evicted_bytes, self._tier.backend.evicted_bytes()
            if self._evicted_bytes != before:
                newly_evicted = max(0, self._evicted_bytes - (before or 0))
                self._recorder.record(Metric.EVICTED_BYTES, newly_evicted, self._label)
        if self._tells_usage:
            used_bytes, capacity_bytes = self._usage()
            self._recorder.record(Metric.USED_BYTES, used_bytes, self._label)
            self._recorder.record(Metric.CAPACITY_BYTES, capacity_bytes, self._label)

    def _usage(self) -> tuple[float, float]:
        if self._tier.admits("exists"):
            with suppress(Exception):  # the breaker judges the store, by the calls that matter
                return self._tier.backend.counted_usage()
        return math.nan, math.nan
