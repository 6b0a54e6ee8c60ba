"""`kvpool demo --json` keeps the fields that it was released with."""

import functools
import json
import signal

from testkit import engines, models
from tests.release import recorded
from tests.release.facts import json_fields
from vllm_kvpool.cli import demo
from vllm_kvpool.cli.main import main


def test_the_demo_keeps_its_json_fields(monkeypatch, capsys, request):
    monkeypatch.setattr(demo, "SmallEngine", engines.Engine)  # these start in seconds
    handler = signal.getsignal(signal.SIGTERM)
    request.addfinalizer(functools.partial(signal.signal, signal.SIGTERM, handler))
    assert main(["demo", "--json", "--model", str(models.model("gqa"))]) == 0
    report = json.loads(capsys.readouterr().out)
    recorded.assert_still_true("json_fields", "demo", json_fields(report))
