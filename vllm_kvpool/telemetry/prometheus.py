"""Serves the metrics on vLLM's /metrics and in its periodic log line."""

import math
from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from itertools import product
from typing import Any, ClassVar

from prometheus_client import Counter, Gauge, Histogram
from vllm.distributed.kv_transfer.kv_connector.v1.metrics import (
    KVConnectorPromMetrics,
    KVConnectorStats,
)

from vllm_kvpool.telemetry.metrics import METRICS, Samples, series_name, split_series_name

_BUCKETS = {  # by the unit that ends a histogram's name
    "seconds": [0.0005, 0.001, 0.0025, 0.005, 0.01, 0.025, 0.05, 0.1, 0.25, 0.5, 1, 2.5, 5, 10, 30],
    "bytes": [4**power for power in range(7, 16)],  # 16 KiB to 1 GiB
}


@dataclass
class PoolStats(KVConnectorStats):
    """Carries what `Recorder.take` returns from the engine core to the API server."""

    def reset(self) -> None:
        self.data: Samples = {}

    def is_empty(self) -> bool:
        return not self.data

    def aggregate(self, other: "PoolStats") -> "PoolStats":
        for series, values in other.data.items():
            self.data.setdefault(series, []).extend(values)
        return self

    def reduce(self) -> dict[str, int | float]:
        """The log line: what happened since the last one."""
        line: dict[str, int | float] = {}
        for series, values in sorted(self.data.items()):
            words = split_series_name(series)
            kind = METRICS[words[0]].kind
            name = "_".join(("kvpool", *words))
            if kind == "histogram":
                line[f"{name}_count"] = len(values)
                line[f"{name}_avg"] = round(sum(values) / len(values), 4)
            elif not math.isnan(value := sum(values) if kind == "counter" else values[-1]):
                line[name] = round(value, 3) if value % 1 else int(value)
        return line


class PoolPromMetrics(KVConnectorPromMetrics):
    """Feeds samples to Prometheus, in the API server.

    Most series exist from the start, so that `increase()` sees the first failure too.
    """

    _latest: ClassVar["PoolPromMetrics | None"] = None

    def __init__(
        self,
        vllm_config: Any,
        metric_types: dict[type, Any],
        labelnames: list[str],
        per_engine_labelvalues: dict[int, list[object]],
    ) -> None:
        super().__init__(vllm_config, metric_types, labelnames, per_engine_labelvalues)
        self._recorders: dict[tuple[int, str], Callable[[float], None]] = {}
        sibling = PoolPromMetrics._latest
        PoolPromMetrics._latest = self
        if sibling and sibling.per_engine_labelvalues is per_engine_labelvalues:
            # MultiConnector builds one of these for each connector name, but Prometheus
            # takes each metric only once.
            self._recorders = sibling._recorders
            return
        for name, metric in METRICS.items():
            kinds: dict[str, tuple[type, str, dict[str, Any]]] = {
                "counter": (Counter, "inc", {}),
                "gauge": (Gauge, "set", {"multiprocess_mode": "mostrecent"}),
                "histogram": (Histogram, "observe", {"buckets": _BUCKETS.get(name.split("_")[-1])}),
            }
            kind, method, settings = kinds[metric.kind]
            family = metric_types[kind](
                name=f"vllm:kvpool_{name}",
                documentation=metric.help,
                labelnames=[*labelnames, *metric.labels],
                **settings,
            )
            for engine, labels in product(per_engine_labelvalues, product(*metric.labels.values())):
                values = [*per_engine_labelvalues[engine], *labels]
                record: Callable[[float], None] = partial(_create_and_call, family, values, method)
                if metric.starts_at_zero:
                    record = getattr(family.labels(*values), method)
                    if kind is Gauge:
                        record(0)  # with several API servers, a gauge shows only once it is set
                self._recorders[engine, series_name(name, *labels)] = record

    def observe(self, transfer_stats_data: Samples, engine_idx: int = 0) -> None:
        for series, values in transfer_stats_data.items():
            for value in values:
                self._recorders[engine_idx, series](value)


def _create_and_call(family: Any, label_values: list[object], method: str, value: float) -> None:
    getattr(family.labels(*label_values), method)(value)
