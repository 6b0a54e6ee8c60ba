"""Whether the pool pays, as an operator reads it from Prometheus and from the log."""

import json
import math
import re
from types import SimpleNamespace

import pytest

from testkit.commands import kvpool
from testkit.commands import pool as pool_arguments
from testkit.engines import CHECKOUT
from testkit.rig import assert_same, eventually, prompt
from testkit.servers import Arena, Prometheus
from tests.e2e.support.pages import MODEL, Host
from tests.e2e.test_hand_off import FOR_PREFILL
from tests.hosts.metrics.test_monitoring import dashboard_queries
from vllm_kvpool.telemetry.metrics import METRICS

QUICK = {
    "kv": {"kv_connector_module_path": "quick_gauges"},
    "env": {
        "PYTHONPATH": f"{CHECKOUT}/tests/e2e/support:{CHECKOUT}",
        "VLLM_LOG_STATS_INTERVAL": "0.5",
    },
}
ARENA_BYTES, FOLDER_BYTES = 4 << 20, 64 << 20


def gauge(engine, name, **labels):
    return engine.metric(f"vllm:kvpool_{name}", **labels)


class TestAnEngineOnTwoTiers:
    @pytest.fixture(scope="class")
    @staticmethod
    def site(class_rig, gqa):
        pool, arena = class_rig.pool(), class_rig.enter_context(Arena(ARENA_BYTES))
        pool.options |= arena.options | {"backend": ["memory", "file"], "fs_capacity": FOLDER_BYTES}
        engine = class_rig.engine(gqa, pool, on_reset="weight_version", **QUICK)
        prometheus = class_rig.enter_context(Prometheus(class_rig.folder, engine.url))
        return SimpleNamespace(engine=engine, pool=pool, arena=arena, prometheus=prometheus)

    def test_every_metric_is_served_before_the_first_request(self, site):
        engine = site.engine
        eventually(
            lambda: gauge(engine, "capacity_bytes") == ARENA_BYTES + FOLDER_BYTES,
            "both tiers are measured",
        )
        eventually(lambda: gauge(engine, "is_sharing"), "the weights are known")
        page = engine.get("/metrics")
        for name, metric in METRICS.items():
            suffix = "_total" if metric.kind == "counter" else ""
            assert f"# TYPE vllm:kvpool_{name}{suffix} {metric.kind}\n" in page
        assert sorted(re.findall(r'kvpool_used_bytes.*tier="(\w+)"', page)) == ["file", "memory"]
        assert gauge(engine, "used_bytes") < 1 << 16  # the self-test's objects at most

    def test_the_periodic_log_line_shows_hits(self, site):
        engine, tokens = site.engine, prompt(257)
        assert [engine.hit(tokens), engine.hit(tokens)] == [0, 256]
        eventually(lambda: "kvpool_loaded_tokens=256" in engine.output(), "the log shows the hit")

    def test_every_panel_has_data(self, site):
        engine, prometheus = site.engine, site.prometheus
        first, second = prompt(1025), prompt(1025)
        assert [engine.hit(first), engine.hit(second)] == [0, 0]
        evicted = engine.counting("evicted_bytes", tier="memory")
        eventually(
            lambda: engine.hit(prompt(1025)) == 0 and evicted() > ARENA_BYTES,
            "both have left the first tier",
        )
        eventually(lambda: prometheus.query("vllm:kvpool_is_sharing"), "Prometheus has scraped")
        assert engine.hit(first) == 1024
        for series in (
            'vllm:kvpool_evicted_bytes_total{tier="memory"}',
            'vllm:kvpool_tier_loaded_bytes_total{tier="file"}',
            'vllm:prompt_tokens_cached_by_source_total{source="disk"}',
        ):
            eventually(lambda s=series: prometheus.query(f"{s} > 0"), series)
        body = {"model": engine.model, "prompt": first, "max_tokens": 1}
        reply = engine.post("/v1/completions", body | {"kv_transfer_params": FOR_PREFILL})
        assert engine.hit(first, kv_transfer_params=reply["kv_transfer_params"]) == 1024
        for file in site.pool.files():  # which is then neither readable nor removable
            file.unlink()
            (file / "inside").mkdir(parents=True)
        engine.hit(second)

        for query in dashboard_queries():
            query = re.sub(r"\$(model|instance)", ".*", query).replace("$__rate_interval", "5m")
            eventually(lambda q=query: any(map(math.isfinite, prometheus.query(q))), query)

    def test_an_idle_engine_sees_what_others_do_to_the_pool(self, site):
        engine = site.engine
        assert engine.hit(prompt(1025)) == 0
        eventually(lambda: gauge(engine, "used_bytes", tier="memory") > 1 << 19, "it is in use")
        assert (
            kvpool("clear", "--all", "--yes", *pool_arguments(**site.arena.options)).returncode == 0
        )
        eventually(lambda: gauge(engine, "used_bytes", tier="memory") < 1 << 16, "it is empty")

    def test_an_idle_engine_says_when_it_stops_sharing_and_when_it_starts_again(self, site):
        engine = site.engine
        assert gauge(engine, "is_sharing") == 1
        engine.post("/collective_rpc", {"method": "reload_weights"})
        eventually(lambda: gauge(engine, "is_sharing") == 0, "its weights have no version")
        engine.post("/collective_rpc", {"method": "kvpool_set_weight_version", "args": ["2"]})
        eventually(lambda: gauge(engine, "is_sharing") == 1, "they have one")


@pytest.mark.soak
def test_two_ranks_show_mooncakes_usage_once_and_none_while_its_master_is_gone(rig, gqa):
    pool = rig.pool("mooncake")
    engine, tokens = rig.engine(gqa, pool, "--tensor-parallel-size=2", **QUICK), prompt(513)
    assert [engine.hit(tokens), engine.hit(tokens)] == [0, 512]
    for ours, masters in (("used", "allocated"), ("capacity", "total_capacity")):
        expected = pool.master.metric(f"master_{masters}_bytes")
        eventually(lambda o=ours, e=expected: gauge(engine, f"{o}_bytes") == e > 0, ours)
    assert "vllm:kvpool_evicted_bytes_total{" not in engine.get("/metrics")
    pool.master.kill()
    eventually(lambda: math.isnan(gauge(engine, "used_bytes")), "the usage is unknown")


def test_after_the_readmes_command_and_a_restart_one_line_tells_of_the_first_hit(rig, gqa):
    (command,) = re.findall(r"^vllm serve MODEL .*", (CHECKOUT / "README.md").read_text(), re.M)
    command, host, tokens = command.replace("MODEL", MODEL), Host(rig, gqa.model), prompt(2049)
    body = {"model": MODEL, "prompt": tokens, "max_tokens": 4, "temperature": 0, "logprobs": 0}
    body |= {"ignore_eos": True, "return_token_ids": True}

    def ask():
        curl = 'curl -s localhost:8000/v1/completions --json "$BODY"'
        (choice,) = json.loads(host.run(curl, BODY=json.dumps(body)).stdout)["choices"]
        logprobs = choice["logprobs"]["token_logprobs"]
        answer = SimpleNamespace(tokens=choice["token_ids"], logprobs=logprobs)
        assert_same(answer, gqa.recall(tokens, 4))

    def count(name):
        page = host.run("curl -s localhost:8000/metrics").stdout
        return float(re.search(rf"^vllm:{name}_total\S* (\S+)$", page, re.M)[1])

    with host.serve(command, 8000) as engine:
        ask()
        ask()
        eventually(lambda: count("kvpool_saved_tokens") == 2048, "the prompt is saved")
        assert count("prefix_cache_hits") == 2048
        assert "kvpool has served" not in engine.output()
    with host.serve(command, 8000) as engine:
        ask()
        (line,) = eventually(
            lambda: re.findall(r"INFO .*kvpool has served .*", engine.output()), "the log tells"
        )
    # On a crowded machine, a hit on so small a model may be the slower.
    verdict = r"saved about [\d.]+ s|was no quicker than computing them"
    assert re.search(rf"served 2,048 tokens since start-up, which ({verdict})$", line)
