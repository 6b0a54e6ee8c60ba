"""The alerts and the dashboard, as Prometheus reads them, and the page about the metrics."""

import json
import os
import re
import shutil
import subprocess
import sys
from pathlib import Path

from vllm_kvpool.telemetry.metrics import METRICS

ROOT = Path(__file__).parents[3]
ALERTS = ROOT / "monitoring/alerts.yml"
CASES = Path(__file__).with_name("alerts_cases.yml")


def promtool(*args):
    program = shutil.which("promtool", path=f"{sys.prefix}/bin:{os.environ['PATH']}")
    assert program, "promtool, from Prometheus, must be in the environment or on PATH"
    done = subprocess.run([program, *args], capture_output=True, text=True, check=False)
    assert done.returncode == 0, done.stdout + done.stderr


def dashboard_queries():
    panels = json.loads((ROOT / "monitoring/dashboard.json").read_text())["panels"]
    return [target["expr"] for panel in panels for target in panel["targets"]]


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


def test_the_docs_name_every_metric_and_label_value():
    page = (ROOT / "docs/metrics.md").read_text()
    rows = re.findall(r"^\| `(\w+?)(?:_total)?`", page.split("## Labels")[0], re.MULTILINE)
    assert sorted(rows) == sorted(METRICS)
    words = [value for m in METRICS.values() for values in m.labels.values() for value in values]
    assert [word for word in words if f"`{word}`" not in page] == []
