"""Run by test_metrics.py under each vLLM: passes samples through vLLM's own metrics classes.

Writes, for each connector set-up, the /metrics page before and after, and the log lines.
"""

import json
import sys
from pathlib import Path
from types import SimpleNamespace

import msgspec
import prometheus_client
import vllm
from vllm.config import KVTransferConfig
from vllm.distributed.kv_transfer.kv_connector.v1 import metrics, multi_connector
from vllm.v1.metrics.prometheus import unregister_vllm_metrics

from vllm_kvpool import plugin
from vllm_kvpool.ascend_store.prometheus import PoolStats
from vllm_kvpool.metrics import Metric, Recorder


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


def serve(*names):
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
    for stats in (step(held_blocks=7), step(held_blocks=3)):
        if len(names) > 1:
            stats = multi_connector.MultiKVConnectorStats({names[-1]: stats})
        payload = stats.to_dict() if hasattr(stats, "to_dict") else stats.data
        payload = msgspec.msgpack.decode(msgspec.msgpack.encode(payload))  # core -> API server
        log.observe(payload)
        prom.observe(payload, 1)
    for _ in range(2):
        log.log(lambda text, *args: lines.append(text % args))
    return {"before": before, "after": prometheus_client.generate_latest().decode(), "log": lines}


if __name__ == "__main__":
    plugin.register()
    results = {
        "version": vllm.__version__,
        "alone": serve("AscendStoreConnector"),
        "nested": serve("ExampleConnector", "AscendStoreConnector"),
        "two pools": serve("AscendStoreConnector", "FileStoreConnector"),
    }
    Path(sys.argv[1]).write_text(json.dumps(results))
