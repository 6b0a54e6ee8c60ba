"""The traffic that brings out some faults of the hosts, with the pool or without it."""

from dataclasses import replace

from testkit.sim.engine import host
from testkit.sim.engine.peer import HANDOFF
from testkit.sim.model import Ask, Model, tokens
from tests.sim.scenarios.support import ASK

LOADED = replace(ASK, params={"peer": "loads"})
BROKEN = replace(ASK, params={"peer": "breaks at once"})
WINDOWED = Model("sliding", speculation="mtp")
CROWDED = {"overlap": True, "blocks": 54, "reserve": False}
THREE_FIT = {"overlap": True, "blocks": 19, "reserve": False}
TIGHT = {"blocks": 18, "reserve": False}


def crowd(engine):
    """So many requests that a freed block goes to another at once."""
    return [engine.add(Ask(tokens(seed, 5 + seed), 30)) for seed in range(16)]


def drop_the_hosts_mend_of_windows(monkeypatch):
    """As where vllm-ascend 0.23 runs on a vLLM whose version is not exactly 0.23.0."""
    if host.ASCEND and host.MINOR == 23:
        from vllm.v1.core.single_type_kv_cache_manager import SingleTypeKVCacheManager as Manager

        original = Manager.remove_skipped_blocks.__wrapped__
        monkeypatch.setattr(Manager, "remove_skipped_blocks", original)


def preempt_with_a_token_in_flight(world, engine, ask):
    reply = engine.add(ask)
    world.until(lambda: reply.request.num_computed_tokens == len(ask.prompt))
    assert not reply.tokens
    engine.scheduler.running.remove(reply.request)
    engine.scheduler._preempt_request(reply.request, 0.0)
    if host.MINOR < 35:
        engine.scheduler.prev_step_scheduled_req_ids.clear()  # as the step that preempts would
    return reply


def outgrow_the_cache(world, engine):
    """For `THREE_FIT`. The first of three requests is the first to find no free block."""
    replies = [engine.add(Ask(tokens(seed, 13), 30)) for seed in range(3)]
    world.settle()
    return replies


def hand_over_more_than_fits(world, engine):
    """For `TIGHT`. A request then waits for blocks that loaded ones behind it have."""
    arrivals = [(29, 0, 1), (41, 1, 1), (41, 0, 3), (21, 1, 3), (22, 0, 1), (17, 1, 1)]
    replies = []
    for seed, (length, priority, ticks) in enumerate(arrivals):
        replies.append(engine.add(Ask(tokens(seed, length), 12, params=HANDOFF, priority=priority)))
        world.tick(ticks)
    return replies
