"""Estimates the time that hits save, for a metric and a line in the log.

A hit saves the time that its prompt takes at the measured speed of prompts of a similar length,
less the time that it took. Both are times to the first token, so what a request pays with or
without a hit cancels: the other requests in its steps, or the warm-up of an engine's first.
While that first prompt is the only one timed, its warm-up makes later hits' estimate too high.
"""

import logging
from collections import defaultdict
from dataclasses import dataclass

from vllm_kvpool.host.speed_record import SpeedRecord
from vllm_kvpool.runtime import Deadline
from vllm_kvpool.telemetry.metrics import Metric, Recorder

logger = logging.getLogger("vllm.kvpool")

QUIET_S = 60.0  # between two lines in the log, and between two writes of the record
# From this size class on, which has 1,024 tokens, a prefill's fixed cost is small. Its speed then
# stands for any longer prompt's, which attention only makes dearer.
LONG_CLASS = 11


@dataclass(slots=True)
class _Hits:
    num_tokens: int = 0  # loaded or computed
    seconds: float = 0.0  # to the first token, once loaded


class Savings:
    """`Speeds` tells it what it measures. A hit waits for its credit until a speed is known."""

    def __init__(self, recorder: Recorder, record: SpeedRecord | None = None) -> None:
        self._recorder = recorder
        self._record = record
        self._seconds_per_token = record.read() if record else {}  # by size class
        self._uncredited: dict[int, _Hits] = defaultdict(_Hits)  # by size class
        self._has_credited = False
        self._saved_s = 0.0  # falls if hits are slower than computing
        self._recorded_s = 0.0  # the most that it has been, since a counter cannot fall
        self._num_served_tokens = 0
        self._has_news = False
        self._next_line = self._next_write = Deadline.after(0)

    def on_load_ended(self, seconds: float) -> None:
        """A load that fails costs its time too."""
        self._saved_s -= seconds

    def on_prefill_timed(self, size_class: int, seconds_per_token: float) -> None:
        is_new = size_class not in self._seconds_per_token
        self._seconds_per_token[size_class] = seconds_per_token
        if self._record and (is_new or self._next_write.has_passed):
            self._record.write(self._seconds_per_token)
            self._next_write = Deadline.after(QUIET_S)
        self._credit()

    def on_served(self, num_tokens: int) -> None:
        self._num_served_tokens += num_tokens
        self._has_news = True

    def on_hit_timed(self, size_class: int, num_tokens: int, seconds: float) -> None:
        hits = self._uncredited[size_class]
        hits.num_tokens += num_tokens
        hits.seconds += seconds
        self._credit()

    def log_if_due(self) -> None:
        if not (self._has_news and self._next_line.has_passed):
            return
        self._has_news = False
        self._next_line = Deadline.after(QUIET_S)
        served = f"{self._num_served_tokens:,}"
        logger.info("kvpool has served %s tokens since start-up%s", served, self._describe_time())

    def close(self) -> None:
        if self._record:
            self._record.close()

    def _describe_time(self) -> str:
        if self._saved_s > 0:
            seconds = f"{self._saved_s:,.0f}" if self._saved_s >= 10 else f"{self._saved_s:.2g}"
            return f", which saved about {seconds} s{' or more' if self._uncredited else ''}"
        if self._has_credited and not self._uncredited:
            return ", which was no quicker than computing them"
        return "; the time saved is unknown until this engine computes a prompt of similar length"

    def _credit(self) -> None:
        for size_class in list(self._uncredited):
            if (seconds_per_token := self._speed_like(size_class)) is not None:
                hits = self._uncredited.pop(size_class)
                self._saved_s += hits.num_tokens * seconds_per_token - hits.seconds
                self._has_credited = self._has_news = True
        if self._saved_s > self._recorded_s:
            self._recorder.record(Metric.SAVED_SECONDS, self._saved_s - self._recorded_s)
            self._recorded_s = self._saved_s

    def _speed_like(self, size_class: int) -> float | None:
        """Of the nearest class. A short prompt's time is mostly fixed, so it is not multiplied."""
        shortest = min(size_class - 1, LONG_CLASS)
        known = [each for each in self._seconds_per_token if each >= shortest]
        nearest = min(known, key=lambda each: abs(each - size_class), default=None)
        return None if nearest is None else self._seconds_per_token[nearest]
