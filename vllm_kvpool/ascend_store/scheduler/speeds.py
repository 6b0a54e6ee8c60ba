"""Learns how fast this engine loads and computes, and gives up the hits that would be slower.

Each estimate errs towards loading, so a fast store loses no hit. Loads are timed for each tier, and
a load's time is never multiplied up for a longer hit, since much of it may be the store's latency.
"""

import itertools
import math
from collections import defaultdict, deque
from dataclasses import dataclass
from typing import NamedTuple

from vllm_kvpool import runtime
from vllm_kvpool.ascend_store.scheduler.savings import Savings
from vllm_kvpool.host.facts import Request
from vllm_kvpool.host.speed_record import SpeedRecord
from vllm_kvpool.store.jobs import Result
from vllm_kvpool.store.notes import Notes
from vllm_kvpool.telemetry.metrics import Recorder

# Computing is clearly quicker if a load would take both this much longer and so many times as long.
MIN_GAIN_S = 1.0
MIN_RATIO = 1.25
NUM_SLOW_LOADS = 3  # in a row of those at least half as long as a hit, before it is given up
# While hits are given up, a request loads the first part of its hit this often, to time the store.
RETRY_AFTER_S = 10.0
RETRY_SHARE = 0.25  # of the time that the request takes to compute
# An engine that only ever hits cannot know its own speed. Below this, it computes one to learn it.
SLOW_BYTES_PER_S = 100e6
FORGET_AFTER_S = 600.0


class TimedLoad(NamedTuple):
    """On its slowest rank."""

    num_tokens: int
    seconds: float  # for all of them. Of one that ran out of time, as far as its start shows
    bytes_per_s: float
    ended_at: float

    def least_s(self, num_tokens: int) -> float:
        """For another load from the same tier."""
        return self.seconds * min(1.0, num_tokens / self.num_tokens)

    def most_s(self, num_tokens: int) -> float:
        return self.seconds * max(1.0, num_tokens / self.num_tokens)


class _TierSpeed:
    """The latest loads of each size class, so that many short ones push out no long one."""

    def __init__(self) -> None:
        self._retried_at = -math.inf
        self._loads: dict[int, deque[TimedLoad]] = defaultdict(lambda: deque(maxlen=NUM_SLOW_LOADS))

    def quickest_like(self, num_tokens: int) -> TimedLoad | None:
        """Of the last loads that tell of so many tokens. None if there are too few."""
        latest = self._latest_like(num_tokens)
        if len(latest) < NUM_SLOW_LOADS:
            return None
        return min(latest, key=lambda load: load.least_s(num_tokens))

    def add(self, load: TimedLoad) -> None:
        """Earlier loads now count as no slower than this one shows that they would be."""
        for loads in self._loads.values():
            for position, earlier in enumerate(list(loads)):
                seconds = min(earlier.seconds, load.most_s(earlier.num_tokens))
                loads[position] = earlier._replace(seconds=seconds)
        self._loads[_size_class(load.num_tokens)].append(load)

    def take_retry(self, num_tokens: int) -> bool:
        """Whether it is time to try the store again for such a hit. Short loads put none off."""
        timed_at = max(
            [self._retried_at, *(load.ended_at for load in self._latest_like(num_tokens))]
        )
        if runtime.now() < timed_at + RETRY_AFTER_S:
            return False
        self._retried_at = runtime.now()
        return True

    def _latest_like(self, num_tokens: int) -> list[TimedLoad]:
        since = runtime.now() - FORGET_AFTER_S
        loads = [
            load
            for load in itertools.chain(*self._loads.values())
            if 2 * load.num_tokens >= num_tokens and load.ended_at > since
        ]
        return sorted(loads, key=lambda load: load.ended_at)[-NUM_SLOW_LOADS:]


@dataclass(slots=True)
class _PrefillSpeed:
    seconds_per_token: float | None  # None while the first such prefill is awaited
    known_at: float


class _Prefill(NamedTuple):
    request: Request
    started_at: float
    num_tokens: int  # that it computes
    num_pool_tokens: int

    @property
    def is_mostly_computed(self) -> bool:
        return 2 * self.num_tokens > self.request.num_prompt_tokens


class Speeds:
    """Attention makes a long prompt dearer for each token, so prefills are timed by size class."""

    def __init__(self, recorder: Recorder, record: SpeedRecord | None = None) -> None:
        self._savings = Savings(recorder, record)
        self._tiers: dict[int, _TierSpeed] = defaultdict(_TierSpeed)
        self._prefill_speeds: dict[int, _PrefillSpeed] = {}  # by size class
        self._prefills: dict[str, _Prefill] = {}  # those under way, by request id

    def tokens_worth_loading(self, num_hit_tokens: int, num_prompt_tokens: int, tier: int) -> int:
        """How many of a hit's tokens to load. Ask once for each request: a retry is used up."""
        speed = self._tiers[tier]
        load = speed.quickest_like(num_hit_tokens)
        if load is None or (load_s := load.least_s(num_hit_tokens)) < MIN_GAIN_S:
            return num_hit_tokens
        now = runtime.now()
        size_class = _size_class(num_prompt_tokens)
        compute_s_per_token = self._compute_s_per_token(size_class, now)
        if compute_s_per_token is None:
            if size_class in self._prefill_speeds or load.bytes_per_s > SLOW_BYTES_PER_S:
                return num_hit_tokens
            self._prefill_speeds[size_class] = _PrefillSpeed(None, now)
            return 0
        compute_s = num_hit_tokens * compute_s_per_token
        if load_s < max(compute_s + MIN_GAIN_S, compute_s * MIN_RATIO):
            return num_hit_tokens
        if not speed.take_retry(num_hit_tokens):
            return 0
        retry_s = RETRY_SHARE * max(compute_s, MIN_GAIN_S)
        return math.ceil(load.num_tokens * retry_s / load.seconds)

    def on_load_ended(
        self, notes: Notes, num_tokens: int, share_loaded: float, result: Result
    ) -> None:
        """`notes` are those of its lookup."""
        self._savings.on_load_ended(result.seconds)
        if share_loaded:
            bytes_per_s = result.num_bytes / result.seconds if result.seconds else math.inf
            seconds = result.seconds / share_loaded
            self._tiers[notes.tier].add(TimedLoad(num_tokens, seconds, bytes_per_s, runtime.now()))

    def on_run_started(self, request: Request, num_pool_tokens: int) -> None:
        """Time the request until its first token, if it hit or computes most of its prompt."""
        num_tokens = request.num_prompt_tokens - request.num_computed_tokens
        prefill = _Prefill(request, runtime.now(), num_tokens, num_pool_tokens)
        if not request.num_output_tokens and (num_pool_tokens or prefill.is_mostly_computed):
            self._prefills[request.request_id] = prefill

    def on_step(self) -> None:
        ended = [name for name, each in self._prefills.items() if each.request.num_output_tokens]
        for request_id in ended:
            self.end_prefill(request_id)
        self._savings.log_if_due()

    def end_prefill(self, request_id: str) -> None:
        """It has its first token, or the request is gone."""
        if (prefill := self._prefills.pop(request_id, None)) is None:
            return
        if prefill.num_pool_tokens:
            self._savings.on_served(prefill.num_pool_tokens)
        if not prefill.request.num_output_tokens:
            return
        now = runtime.now()
        seconds = now - prefill.started_at
        size_class = _size_class(prefill.request.num_prompt_tokens)
        if prefill.is_mostly_computed:
            seconds_per_token = seconds / prefill.num_tokens
            if (before := self._prefill_speeds.get(size_class)) and before.seconds_per_token:
                seconds_per_token = (seconds_per_token + before.seconds_per_token) / 2
            self._prefill_speeds[size_class] = _PrefillSpeed(seconds_per_token, now)
            self._savings.on_prefill_timed(size_class, seconds_per_token)
        if prefill.num_pool_tokens:
            num_tokens = prefill.num_pool_tokens + prefill.num_tokens
            self._savings.on_hit_timed(size_class, num_tokens, seconds)

    def close(self) -> None:
        self._savings.close()

    def _compute_s_per_token(self, size_class: int, now: float) -> float | None:
        """From prompts of this class or, failing that, of the next larger one that has run."""
        self._prefill_speeds = {
            each: speed
            for each, speed in self._prefill_speeds.items()
            if now < speed.known_at + FORGET_AFTER_S
        }
        for each, speed in sorted(self._prefill_speeds.items()):
            if each >= size_class and speed.seconds_per_token is not None:
                return speed.seconds_per_token
        return None


def _size_class(num_tokens: int) -> int:
    """Each class has prompts up to twice as long as the one before."""
    return num_tokens.bit_length()
