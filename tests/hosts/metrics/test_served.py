"""Samples pass through vLLM's own metrics classes. The Makefile runs this on each host."""

import math
import re
from types import SimpleNamespace

import msgspec
import prometheus_client
import pytest
from prometheus_client.parser import text_string_to_metric_families
from vllm.config import KVTransferConfig
from vllm.distributed.kv_transfer.kv_connector.v1 import metrics, multi_connector
from vllm.v1.metrics.prometheus import unregister_vllm_metrics

from tests.hosts.metrics.test_monitoring import ALERTS, dashboard_queries
from vllm_kvpool import plugin
from vllm_kvpool.telemetry.metrics import METRICS, Metric, Recorder
from vllm_kvpool.telemetry.prometheus import PoolStats

SET_UPS = {
    "alone": ["AscendStoreConnector"],
    "nested": ["ExampleConnector", "AscendStoreConnector"],
    "two pools": ["AscendStoreConnector", "FileStoreConnector"],
}


def step(held_blocks):
    """Two ranks' samples, merged as vLLM merges them."""
    ranks = Recorder(), Recorder()
    for rank, seconds in zip(ranks, (0.002, 0.2), strict=True):
        rank.record(Metric.OPERATION_SECONDS, seconds, "get")
        rank.record(Metric.FAILURES, 1, "put", "full")
    ranks[0].record(Metric.HIT_TOKENS, 128)
    ranks[0].record(Metric.HELD_BLOCKS, held_blocks)
    first, second = (PoolStats(rank.take()) for rank in ranks)
    return PoolStats().aggregate(first).aggregate(second)


def first_values():
    """Of the series that do not start at zero."""
    recorder = Recorder()
    recorder.record(Metric.IS_SHARING, 1)
    for metric in (Metric.USED_BYTES, Metric.CAPACITY_BYTES, Metric.EVICTED_BYTES):
        recorder.record(metric, 4096, "file")
    recorder.record(Metric.USED_BYTES, math.nan, "s3")
    return PoolStats(recorder.take())


def serve(*names, steps=None):
    """The /metrics page before and after some steps, and the log lines."""
    plugin.register()
    entries = [{"kv_connector": name, "kv_role": "kv_both"} for name in names]
    config = KVTransferConfig(**entries[0])
    if len(names) > 1:
        config = KVTransferConfig(
            kv_connector="MultiConnector",
            kv_role="kv_both",
            kv_connector_extra_config={"connectors": entries},
        )
    unregister_vllm_metrics()
    prom = metrics.KVConnectorProm(
        SimpleNamespace(kv_transfer_config=config),
        ["model_name", "engine"],
        {0: ["m", "0"], 1: ["m", "1"]},
    )
    log, lines = metrics.KVConnectorLogging(config), []
    before = prometheus_client.generate_latest().decode()
    for stats in steps or (step(held_blocks=7), step(held_blocks=3)):
        if len(names) > 1:
            stats = multi_connector.MultiKVConnectorStats({names[-1]: stats})
        payload = stats.to_dict() if hasattr(stats, "to_dict") else stats.data
        payload = msgspec.msgpack.decode(msgspec.msgpack.encode(payload))  # core -> API server
        log.observe(payload)
        prom.observe(payload, 1)
    for _ in range(2):
        log.log(lambda text, *args: lines.append(text % args))
    return {"before": before, "after": prometheus_client.generate_latest().decode(), "log": lines}


@pytest.fixture(scope="module", params=SET_UPS)
def served(request):
    return serve(*SET_UPS[request.param])


def samples(page, engine):
    """Keyed by the name and the values of the pool's own labels."""
    return {
        (s.name, *(v for k, v in s.labels.items() if k not in ("engine", "model_name"))): s.value
        for family in text_string_to_metric_families(page)
        for s in family.samples
        if s.labels.get("engine") == engine and not s.name.endswith("_created")
    }


def test_the_series_that_start_at_zero_are_served_before_the_first_request(served):
    before = samples(served["before"], "1")
    assert set(before.values()) == {0}
    assert before.keys() == samples(served["after"], "1").keys()
    for name, metric in METRICS.items():
        is_served = any(key[0].startswith(f"vllm:kvpool_{name}") for key in before)
        assert is_served == metric.starts_at_zero, name


def test_the_others_appear_only_for_the_engine_and_the_tiers_that_have_a_value():
    page = serve("AscendStoreConnector", steps=[first_values()])["after"]
    told = samples(page, "1")
    new = {key: told[key] for key in told.keys() - samples(page, "0").keys()}
    assert math.isnan(new.pop(("vllm:kvpool_used_bytes", "s3")))
    assert new == {
        ("vllm:kvpool_is_sharing",): 1,
        ("vllm:kvpool_used_bytes", "file"): 4096,
        ("vllm:kvpool_capacity_bytes", "file"): 4096,
        ("vllm:kvpool_evicted_bytes_total", "file"): 4096,
    }


def test_samples_add_up_over_ranks_and_steps_under_their_own_engine(served):
    page = served["after"]
    after = samples(page, "1")
    assert after["vllm:kvpool_hit_tokens_total",] == 256
    assert after["vllm:kvpool_held_blocks",] == 3
    assert after["vllm:kvpool_failures_total", "full", "put"] == 4
    assert after["vllm:kvpool_operation_seconds_bucket", "0.0025", "get"] == 2
    assert after["vllm:kvpool_operation_seconds_sum", "get"] == pytest.approx(0.404)
    assert set(samples(page, "0").values()) == {0}


def test_the_log_has_one_line_for_what_happened_since_the_last(served):
    (line,) = served["log"]
    assert dict(re.findall(r"kvpool_(\w+)(?:=|': )([\d.]+)", line)) == {
        "failures_put_full": "4",
        "held_blocks": "3",
        "hit_tokens": "256",
        "operation_seconds_get_count": "4",
        "operation_seconds_get_avg": "0.101",
    }


def test_each_metric_and_label_that_monitoring_names_is_served():
    page = serve("AscendStoreConnector", steps=[first_values()])["after"]
    families = text_string_to_metric_families(page)
    series = [sample for family in families for sample in family.samples]
    # That one is vLLM's own, so only a whole engine serves it.
    queries = [each for each in dashboard_queries() if "prompt_tokens_cached_by_source" not in each]
    for text in (ALERTS.read_text(), *queries):
        named = re.findall(r"(vllm:\w+)(?:\{(.*?)\})?", text)
        assert named
        for name, selector in named:
            found = {pair for s in series if s.name == name for pair in s.labels.items()}
            assert found, name
            assert set(re.findall(r'(\w+)!?="(\w+)"', selector)) <= found
    for query in queries:
        name = re.search(r"vllm:\w+", query)[0]
        labels = next(sample.labels for sample in series if sample.name == name)
        for grouping in re.findall(r"by \((.*?)\)", query):
            assert set(grouping.split(", ")) <= {*labels, "instance"}, query
