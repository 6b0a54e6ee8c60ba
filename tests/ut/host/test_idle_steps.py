"""When an engine with no request takes a step for its gauges."""

from queue import Queue
from types import SimpleNamespace

import pytest

from vllm_kvpool.ascend_store.scheduler.weights import policy
from vllm_kvpool.host.patches import idle_steps
from vllm_kvpool.host.patches.installer import install


@pytest.fixture
def engine(monkeypatch):
    """One that has been woken once."""
    core = SimpleNamespace(input_queue=Queue(), is_sleeping=False)
    core.scheduler = SimpleNamespace(has_requests=lambda: False, schedule=lambda: None)
    core.weights = policy.WeightVersions("isolate", 1, start_over=lambda: None)
    core.weights.follow(core)
    monkeypatch.setattr(policy, "BETWEEN_CALLS_S", 3600)
    monkeypatch.setattr(idle_steps, "EVERY_S", 3600)
    patch = idle_steps.StepWhenIdle(core, core.weights.are_left_alone)
    install({"Scheduler": core.scheduler}, patch)
    assert not core.scheduler.has_requests()
    patch._wake()
    yield core
    patch._periodic.stop()


def test_it_takes_one_step_for_each_wake_up(engine):
    assert engine.input_queue.get_nowait()[0].name == "WAKEUP"
    assert engine.scheduler.has_requests()
    engine.scheduler.schedule()
    assert not engine.scheduler.has_requests()


def test_it_takes_none_until_a_sleep_has_ended(engine):
    engine.is_sleeping = True
    assert not engine.scheduler.has_requests()
    engine.is_sleeping = False
    assert engine.scheduler.has_requests()


def test_it_takes_none_between_a_trainers_calls(engine):
    engine.weights.on_worker_call("send_bucket")
    assert not engine.scheduler.has_requests()


@pytest.mark.parametrize("name", ["log_stats", "collect_stats"])
@pytest.mark.parametrize("has_metrics", [False, True])
def test_it_suits_a_served_engine_with_metrics_on_any_release(name, has_metrics):
    core = SimpleNamespace(input_queue=Queue(), **{name: has_metrics})
    assert idle_steps.StepWhenIdle.suits(core) is has_metrics
