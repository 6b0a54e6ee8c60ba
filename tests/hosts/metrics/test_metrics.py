import json
import os
import re
import shutil
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import pytest
from prometheus_client.parser import text_string_to_metric_families

from vllm_kvpool.metrics import METRICS

ROOT = Path(__file__).parents[3]
ALERTS = ROOT / "monitoring/alerts.yml"
CASES = Path(__file__).with_name("alerts_cases.yml")
VERSIONS = ("0.23.0", "0.32.0", "0.35.0")
everywhere = pytest.mark.parametrize("version", VERSIONS)
each_set_up = pytest.mark.parametrize("set_up", ["alone", "nested", "two pools"])


@pytest.fixture(scope="module")
def served(tmp_path_factory):
    folder = tmp_path_factory.mktemp("metrics")

    def run(version):
        host = ROOT / ".venv/hosts" / version  # the CPU engine's vLLM is the installed one
        env = os.environ | {"PYTHONPATH": str(host), "VLLM_PLUGINS": ""}
        command = [sys.executable, "-m", "tests.hosts.metrics.serve_metrics", folder / version]
        subprocess.run(command, cwd=ROOT, env=env, check=True)
        result = json.loads((folder / version).read_text())
        assert result["version"].startswith(version)
        return result

    with ThreadPoolExecutor() as pool:
        return dict(zip(VERSIONS, pool.map(run, VERSIONS), strict=True))


def samples(page, engine):
    """Keyed by the name and the values of the pool's own labels."""
    return {
        (s.name, *(v for k, v in s.labels.items() if k not in ("engine", "model_name"))): s.value
        for family in text_string_to_metric_families(page)
        for s in family.samples
        if s.labels.get("engine") == engine and not s.name.endswith("_created")
    }


def promtool(*args):
    program = shutil.which("promtool", path=f"{sys.prefix}/bin:{os.environ['PATH']}")
    assert program, "promtool, from Prometheus, must be in the environment or on PATH"
    done = subprocess.run([program, *args], capture_output=True, text=True, check=False)
    assert done.returncode == 0, done.stdout + done.stderr


def dashboard_queries():
    panels = json.loads((ROOT / "monitoring/dashboard.json").read_text())["panels"]
    return [target["expr"] for panel in panels for target in panel["targets"]]


@everywhere
@each_set_up
def test_every_series_is_served_as_zero_before_the_first_request(served, version, set_up):
    before = samples(served[version][set_up]["before"], "1")
    assert set(before.values()) == {0}
    assert before.keys() == samples(served[version][set_up]["after"], "1").keys()
    assert all(any(key[0].startswith(f"vllm:kvpool_{name}") for key in before) for name in METRICS)


@everywhere
@each_set_up
def test_samples_add_up_over_ranks_and_steps_under_their_own_engine(served, version, set_up):
    page = served[version][set_up]["after"]
    after = samples(page, "1")
    assert after["vllm:kvpool_hit_tokens_total",] == 256
    assert after["vllm:kvpool_held_blocks",] == 3
    assert after["vllm:kvpool_failures_total", "full", "put"] == 4
    assert after["vllm:kvpool_operation_seconds_bucket", "0.0025", "get"] == 2
    assert after["vllm:kvpool_operation_seconds_sum", "get"] == pytest.approx(0.404)
    assert set(samples(page, "0").values()) == {0}


@everywhere
@each_set_up
def test_the_log_has_one_line_for_what_happened_since_the_last(served, version, set_up):
    (line,) = served[version][set_up]["log"]
    assert dict(re.findall(r"kvpool_(\w+)(?:=|': )([\d.]+)", line)) == {
        "failures_put_full": "4",
        "held_blocks": "3",
        "hit_tokens": "256",
        "operation_seconds_get_count": "4",
        "operation_seconds_get_avg": "0.101",
    }


def test_each_metric_and_label_that_monitoring_names_is_served(served):
    families = text_string_to_metric_families(served["0.32.0"]["alone"]["before"])
    series = [sample for family in families for sample in family.samples]
    for text in (ALERTS.read_text(), *dashboard_queries()):
        named = re.findall(r"(vllm:\w+)(?:\{(.*?)\})?", text)
        assert named
        for name, selector in named:
            found = {pair for s in series if s.name == name for pair in s.labels.items()}
            assert found, name
            assert set(re.findall(r'(\w+)!?="(\w+)"', selector)) <= found
    for query in dashboard_queries():
        name = re.search(r"vllm:\w+", query)[0]
        labels = next(sample.labels for sample in series if sample.name == name)
        for grouping in re.findall(r"by \((.*?)\)", query):
            assert set(grouping.split(", ")) <= {*labels, "instance"}, query


def test_each_alert_fires_for_its_fault_and_not_for_a_healthy_engine():
    promtool("check", "rules", "--lint-fatal", ALERTS)
    promtool("test", "rules", CASES)
    alerts = set(re.findall(r"alert: (\w+)", ALERTS.read_text()))
    assert alerts == set(re.findall(r'alertname="(\w+)"', CASES.read_text()))


def test_the_dashboards_queries_are_valid_and_show_every_metric(tmp_path):
    queries = [query.replace("$__rate_interval", "1m") for query in dashboard_queries()]
    rules = [{"record": f"panel:{i}", "expr": query} for i, query in enumerate(queries)]
    (tmp_path / "rules.yml").write_text(json.dumps({"groups": [{"name": "g", "rules": rules}]}))
    promtool("check", "rules", tmp_path / "rules.yml")
    assert [name for name in METRICS if f"vllm:kvpool_{name}" not in "".join(queries)] == []


def test_the_docs_name_every_metric_label_value_and_alert():
    page = (ROOT / "docs/metrics.md").read_text()
    rows = re.findall(r"^\| `vllm:kvpool_(\w+?)(?:_total)?`", page, re.MULTILINE)
    assert sorted(rows) == sorted(METRICS)
    words = [value for m in METRICS.values() for values in m.labels.values() for value in values]
    words += re.findall(r"alert: (\w+)", ALERTS.read_text())
    assert [word for word in words if f"`{word}`" not in page] == []
