"""`kvpool demo --json` keeps the fields that it was released with."""

import json

from testkit import engines, models
from tests.release import recorded
from tests.release.facts import json_fields
from vllm_kvpool.cli import demo
from vllm_kvpool.cli.main import main


def test_the_demo_keeps_its_json_fields(monkeypatch, capsys):
    monkeypatch.setattr(demo, "SmallEngine", engines.Engine)  # these start in seconds
    assert main(["demo", "--json", "--model", str(models.model("gqa"))]) == 0
    report = json.loads(capsys.readouterr().out)
    recorded.assert_still_true("json_fields", "demo", json_fields(report))
