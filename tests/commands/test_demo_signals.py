"""The demo's engines have sessions of their own, so only the demo can stop them."""

import signal

import pytest

from vllm_kvpool.cli import demo
from vllm_kvpool.cli.engines.client import EngineError
from vllm_kvpool.cli.engines.servers import Server
from vllm_kvpool.cli.main import main


@pytest.mark.parametrize("number", [signal.SIGTERM, signal.SIGHUP])
def test_a_demo_that_is_told_to_stop_stops_its_engines(monkeypatch, number):
    started = []

    class SlowToStart(Server):
        def __init__(self, model, *, log, kv):
            super().__init__(["sleep", "60"], "", model, log, None)
            started.append(self.process)

        def wait(self):
            signal.raise_signal(number)
            raise EngineError("the demo did not heed the signal")

    monkeypatch.setattr(demo, "SmallEngine", SlowToStart)
    handler = signal.signal(number, lambda *_: None)  # the tests may run under nohup
    try:
        assert main(["demo"]) == 130
    finally:
        signal.signal(number, handler)
    assert [process.poll() for process in started] == [-signal.SIGTERM] * 2
