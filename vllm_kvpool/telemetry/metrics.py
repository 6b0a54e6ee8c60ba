"""The metrics, and where threads record them until the engine's next step."""

from collections import defaultdict
from collections.abc import Mapping
from enum import Enum
from typing import Literal, NamedTuple, get_args

from vllm_kvpool import runtime

# The values that labels take.
Operation = Literal["exists", "get", "put", "remove", "touch"]
CallFailure = Literal[
    "absent",  # evicted or cleared between lookup and load, or not there after its put
    "damaged",  # the object's size is not the one expected
    "full",  # no room, or a read-only folder
    "failed",  # the store gave an error
    "abandoned",  # it gave an error, and may still touch the buffer
    "timeout",
]
JobFailure = Literal[
    "held_cap",  # saves already hold their share of the KV cache
    "breaker",  # the store is known to be down, or to refuse saves
    "timeout",
    "full",
    "store",  # any other error of the store's
    "device",  # a copy from the device failed
    "adapter",  # the LoRA adapter could not be identified, or the ranks have different copies
    "expired",  # the request has outlasted its time to live
    "no_expiry",  # the store cannot keep a time to live
    "erased",  # the request's salt was cleared after it arrived
    "unchecked",  # it may have lost a privacy field, or pools with no salt and no namespace
    "weights",  # the ranks were checking their weights until it ended
]
LookupFailure = Literal[
    "breaker",  # the store is known to be down, for at least one rank
    "timeout",
    "store",
    "unreadable",  # the hit ends before an object that the store has and could not deliver
    "adapter",  # the LoRA adapter is not loaded yet, or could not be identified
    "worker",  # a worker has not reported its KV cache, or the first does not answer
    "weights",  # the ranks are hashing or checking the weights, or those have no version
]
HandoffResult = Literal[
    "complete",  # the decoder found all that the prefiller stored
    "timeout",  # the prefiller's saves outlasted its transfer timeout
    "dropped",  # the prefiller dropped a save, or its store refuses saves
    "fingerprint",  # the two engines cannot share
    "prompt",  # the prefiller had other tokens, or another salt, adapter or image
    "store",  # the decoder's lookup was given up, or one of its tiers is down
    "pool",  # the prefiller stored KV that the decoder does not find
]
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
    """Each is served as `vllm:kvpool_` and its name in lower case.

    `make reference` writes them to docs/metrics.md.
    """

    REQUESTS = Definition(
        "counter", "Requests, by why their hit ended.", {"reason": get_args(Reason)}
    )
    LOOKUP_TOKENS = Definition("counter", "Tokens looked up, since the engine's cache lacked them.")
    HIT_TOKENS = Definition("counter", "Tokens that the pool had.")
    LOADED_TOKENS = Definition("counter", "Tokens of loads that succeeded on every rank.")
    SAVED_TOKENS = Definition("counter", "Tokens newly written to the pool.")
    SAVED_SECONDS = Definition(
        "counter",
        "Estimated time to the first token that hits saved. Failed or slow loads count against it.",
    )
    TIER_LOADED_BYTES = Definition(
        "counter", "Bytes loaded, by the tier that had them.", {"tier": TIER_NAMES}
    )
    USED_BYTES = Definition(
        "gauge",
        "Bytes in a tier, from all writers, so take the maximum over engines. NaN if unknown.",
        {"tier": TIER_NAMES},
        starts_at_zero=False,
    )
    CAPACITY_BYTES = Definition(
        "gauge",
        "Bytes that a tier may hold. NaN if unknown.",
        {"tier": TIER_NAMES},
        starts_at_zero=False,
    )
    EVICTED_BYTES = Definition(
        "counter",
        "Bytes that this engine evicted. Absent for a store that evicts by itself.",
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
        "Store calls that failed, and that no other tier made good.",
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
        "1 while other engines can use what this one saves. Absent if it neither loads nor saves.",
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
