"""The metrics, and where threads record them until the engine's next step."""

from collections import defaultdict
from collections.abc import Mapping
from enum import Enum
from typing import Literal, NamedTuple, get_args

from vllm_kvpool import runtime

# The values that labels take.
Operation = Literal["exists", "get", "put", "remove", "touch"]
CallFailure = Literal["absent", "damaged", "full", "failed", "abandoned", "timeout"]
JobFailure = Literal[
    "held_cap", "breaker", "timeout", "full", "store", "device", "adapter",
    "expired", "no_expiry", "erased", "unchecked", "weights",
]  # fmt: skip
LookupFailure = Literal["breaker", "timeout", "store", "unreadable", "adapter", "worker", "weights"]
HandoffResult = Literal["complete", "timeout", "dropped", "fingerprint", "prompt", "store", "pool"]
# Why a request's hit ended where it did.
Reason = Literal[
    "complete", "not_stored", "expired", "store_down", "lookup_timeout", "load_failed", "bypassed",
    "cheaper_to_compute", "isolated", "no_weight_version",
]  # fmt: skip
RequestField = Literal[
    "kvpool_store", "kvpool_ttl_s", "kvpool_pin_s", "kvpool_explain", "kvpool_op",
    "kvpool_from_token", "unknown",
]  # fmt: skip
TIER_NAMES = ("file", "memory", "mooncake", "yuanrong", "memcache", "s3", "other")

# The values recorded since the last step, by `series_name`. vLLM carries connector statistics
# between processes as a plain dictionary with text keys.
Samples = dict[str, list[float]]


class Definition(NamedTuple):
    kind: Literal["counter", "gauge", "histogram"]  # add the values; keep the last; observe each
    help: str
    labels: Mapping[str, tuple[str, ...]] = {}  # with every value that each can take
    starts_at_zero: bool = True  # else a series is absent until its first value, as 0 would mislead


class Metric(Enum):
    """Each is served as `vllm:kvpool_` and its name in lower case."""

    REQUESTS = Definition(
        "counter", "Requests, by why their hit ended.", {"reason": get_args(Reason)}
    )
    LOOKUP_TOKENS = Definition("counter", "Tokens looked up in the pool.")
    HIT_TOKENS = Definition("counter", "Tokens that the pool had.")
    LOADED_TOKENS = Definition("counter", "Tokens of loads that succeeded on every rank.")
    SAVED_TOKENS = Definition("counter", "Tokens newly written to the pool.")
    SAVED_SECONDS = Definition(
        "counter",
        "Time to the first token that hits saved, as an estimate: the time that their prompts take "
        "at the engine's measured prefill speed, less the time that they took, loads included.",
    )
    TIER_LOADED_BYTES = Definition(
        "counter", "Bytes loaded, by the tier that had them.", {"tier": TIER_NAMES}
    )
    USED_BYTES = Definition(
        "gauge",
        "Bytes in a tier, from all of its writers, so do not add up engines that share it. NaN "
        "while the store cannot tell.",
        {"tier": TIER_NAMES},
        starts_at_zero=False,
    )
    CAPACITY_BYTES = Definition(
        "gauge",
        "Bytes that a tier may hold, for all of its writers. NaN while the store cannot tell.",
        {"tier": TIER_NAMES},
        starts_at_zero=False,
    )
    EVICTED_BYTES = Definition(
        "counter",
        "Bytes that this engine evicted from a tier for lack of room, so engines add up. Absent "
        "for a store that evicts by itself.",
        {"tier": TIER_NAMES},
        starts_at_zero=False,
    )
    OPERATION_BYTES = Definition(
        "histogram", "Bytes per store call.", {"operation": ("get", "put")}
    )
    OPERATION_SECONDS = Definition(
        "histogram", "Time per store call.", {"operation": get_args(Operation)}
    )
    FAILURES = Definition(
        "counter",
        "Store calls that failed.",
        {"operation": get_args(Operation), "cause": get_args(CallFailure)},
    )
    TIER_FAILURES = Definition(
        "counter",
        "Calls that failed in one of several tiers.",
        {"tier": TIER_NAMES, "operation": get_args(Operation)},
    )
    DROPPED_LOOKUPS = Definition(
        "counter", "Lookups that were given up.", {"cause": get_args(LookupFailure)}
    )
    FAILED_LOADS = Definition("counter", "Loads that failed on some rank.")
    SKIPPED_LOADS = Definition("counter", "Hits that were computed, because that was quicker.")
    DROPPED_SAVES = Definition(
        "counter", "Saves that were cut short.", {"cause": get_args(JobFailure)}
    )
    IGNORED_PINS = Definition("counter", "Loads and saves whose pin the store did not take.")
    BAD_FIELDS = Definition(
        "counter", "Request fields with a bad value or name.", {"field": get_args(RequestField)}
    )
    CHECKSUM_FAILURES = Definition("counter", "Damaged objects found and removed.")
    HELD_BLOCKS = Definition("gauge", "KV blocks held for saves.")
    HANDOFF_WAIT_SECONDS = Definition(
        "histogram",
        "Time that a prefiller's reply waited for its saves, as its decoder is told.",
        {"result": get_args(HandoffResult)},
    )
    BREAKER_STATE = Definition("gauge", "Worst rank: 0 up, 1 a tier is sick, 2 saves fail, 3 down.")
    IS_SHARING = Definition(
        "gauge",
        "1 while other engines can use the KV that this one saves. 0 while the pool is off or down "
        "for it, or its keys are private. Absent if the connector neither loads nor saves.",
        starts_at_zero=False,
    )


METRICS: dict[str, Definition] = {metric.name.lower(): metric.value for metric in Metric}


def tier_label(backend: object) -> str:
    name = type(backend).__name__.removesuffix("Backend").lower()  # as in `backends.load`
    return name if name in TIER_NAMES else "other"


def series_name(name: str, *labels: str) -> str:
    """One metric with one value for each of its labels, such as `failures|get|timeout`."""
    return "|".join((name, *labels))


def split_series_name(series: str) -> list[str]:
    """The metric's name, and then its labels' values."""
    return series.split("|")


class Recorder:
    """Collects samples until a step takes them out of the process. Safe on any thread."""

    def __init__(self) -> None:
        self._lock = runtime.lock()
        self._samples: Samples = defaultdict(list)

    def record(self, metric: Metric, value: float, *labels: str) -> None:
        with self._lock:
            self._samples[series_name(metric.name.lower(), *labels)].append(value)

    def merge(self, samples: Samples) -> None:
        """Add what another recorder took."""
        with self._lock:
            for series, values in samples.items():
                self._samples[series] += values

    def take(self) -> Samples:
        """Everything recorded since the last call."""
        with self._lock:
            samples, self._samples = self._samples, defaultdict(list)
        return dict(samples)
