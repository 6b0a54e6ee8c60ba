"""Loads take turns, and disturb no request that runs."""

from dataclasses import replace
from types import SimpleNamespace

import pytest

from testkit.sim.engine import host
from testkit.sim.engine.config import edit
from testkit.sim.model import Ask, Model, tokens
from testkit.sim.world import World
from tests.sim.scenarios.queue.support import (
    PRIVATE,
    fill_pool,
)
from tests.sim.scenarios.support import (
    ASK,
    PROMPT,
    TIMEOUT_S,
    Gate,
    always,
    each,
    total,
)


@each("slots", [4, 40])
def test_no_load_times_out_behind_others_on_a_slow_link(world, slots):
    asks = [Ask(tokens(seed, 9), 2) for seed in range(40)]
    fill_pool(world, asks)
    world.store.link_bytes_per_s = sum(world.store.sizes.values()) / 40 / 0.5  # each takes 0.5 s
    engine = world.start(batch=slots, blocks=256)
    world.step_s = 0.1
    replies = [engine.add(ask) for ask in asks]
    admitted = []
    world.after_step = lambda: admitted.append(len(engine.parked()) + len(engine.scheduler.running))
    world.settle()
    assert [reply.cached for reply in replies] == [8] * 40
    assert max(admitted) == slots


def test_behind_a_link_too_slow_for_any_load_a_queue_waits_out_few_timeouts(world):
    asks = [Ask(tokens(seed, 41)) for seed in range(32)]
    fill_pool(world, asks)
    engine = world.start(batch=32, blocks=512, options={"staging_size": "160KB"})
    world.store.fault = lambda operation, *_: operation == "get" and _after(world, 4.0)
    for mover in (rank.connector._worker._transfers.mover for rank in engine.ranks):
        mover.blocks_per_chunk = lambda layout: 1
    started = world.loop.now
    replies = [engine.add(ask) for ask in asks]
    world.until(lambda: all(reply.ended for reply in replies))
    assert world.loop.now - started < 4 * TIMEOUT_S
    assert total(engine, "failed_loads") > 16


def _after(world, seconds):
    end = world.loop.now + seconds
    return lambda: world.loop.now >= end


def stream(world, model, asks, **setup):
    """The preemptions, the longest gap in any stream in steps, and the cache's peak use."""
    engine = world.start(model, **setup)
    replies = [engine.add(replace(ask, params=PRIVATE)) for ask in asks]
    gaps, used = {reply: [0, 0] for reply in replies}, []
    longest = 0

    def watch():
        nonlocal longest
        used.append(engine.pool.num_gpu_blocks - engine.pool.get_num_free_blocks())
        for reply, seen in gaps.items():
            stalled = reply.tokens and not reply.ended and len(reply.tokens) == seen[0]
            seen[:] = len(reply.tokens), seen[1] + 1 if stalled else 0
            longest = max(longest, seen[1])

    world.after_step, world.step_s = watch, 0.01
    world.settle()
    world.engines.remove(engine)
    preemptions = sum(
        reply.request.num_preemptions or reply.ended != "answered" for reply in replies
    )
    return preemptions, longest, max(used), sum(reply.cached for reply in replies)


@each(
    ("asks", "setup"),
    [
        ([Ask(tokens(seed, 16), 5) for seed in range(40)], {"batch": 4, "blocks": 48}),
        ([Ask(tokens(seed, 16), 20) for seed in range(16)], {"batch": 4, "blocks": 30}),
        (
            [Ask(tokens(seed, 5 + seed * 7 % 40), 2 + seed * 5 % 16) for seed in range(40)],
            {"batch": 8, "blocks": 240},
        ),
    ],
    ids=["few slots", "few blocks", "mixed lengths"],
)
def test_a_warm_pool_disturbs_running_requests_no_more_than_a_cold_one(world, asks, setup):
    cold = stream(world, Model(), asks, **setup)
    fill_pool(world, asks)
    warm = stream(world, Model(), asks, **setup)
    assert warm[0] <= cold[0]
    assert warm[1] <= cold[1]
    assert warm[2] <= cold[2] * 1.25
    assert (cold[3], warm[3]) == (0, sum(min(len(a.prompt) - 1, len(a.prompt) & ~3) for a in asks))


@pytest.mark.skipif(host.MINOR < 35, reason="vLLM has this flag from 0.35")
def test_the_operator_can_let_loads_start_while_the_slots_are_full(monkeypatch):
    from testkit.sim.engine import config

    shrink = config._shrink

    def with_flag(made, *args):
        shrink(made, *args)
        edit(made.scheduler_config, max_num_inflight_kv_loads=2)

    monkeypatch.setattr(config, "_shrink", with_flag)
    with World() as world:
        asks = [Ask(tokens(seed, 9), 30) for seed in range(6)]
        fill_pool(world, asks)
        engine = world.start(batch=1)
        replies = [engine.add(ask) for ask in asks]
        world.until(lambda: len(replies[1].tokens) > 20)
        assert len(engine.parked()) == 2
        world.settle()
        assert [reply.cached for reply in replies] == [8] * 6


@each("retry_is_aborted", [False, True])
def test_an_id_may_come_back_while_its_aborted_request_still_loads(world, retry_is_aborted):
    engine = world.start()
    world.serve(engine, ASK)
    gate, first = Gate(world, "get"), engine.add(ASK)
    world.until(lambda: gate.waiting)
    engine.abort(first)
    world.new_name = lambda: first.request.request_id
    retry = engine.add(ASK)
    world.tick(3)
    if retry_is_aborted:
        engine.abort(retry)
    gate.opened.update(engine.ranks)
    world.settle()
    expected = ("aborted", None) if retry_is_aborted else ("answered", 20)
    assert (retry.ended, retry.cached) == expected


def test_a_request_that_the_engine_has_cached_does_not_wait_behind_hung_loads(world):
    asks = [Ask(tokens(seed, 9), 2) for seed in range(4)]
    fill_pool(world, asks)
    engine, cached = world.start(batch=4, prefix_cache=True), Ask(tokens(50, 9))
    world.serve(engine, cached)
    world.store.fault, world.step_s = always("hang", "get"), 0.05
    for ask in asks:
        engine.add(ask)
    world.tick(5)
    started, reply = world.loop.now, engine.add(cached)
    world.until(lambda: reply.ended)
    assert world.loop.now - started < 1


def test_loads_for_adapters_that_cannot_run_yet_take_no_slots(world):
    asks = [Ask(tokens(seed, 9), 20, lora=f"adapter {seed % 4}") for seed in range(32)]

    def steps_to_serve():
        engine = world.start(batch=8, blocks=512)
        lora_config = SimpleNamespace(max_loras=1)  # a real one needs a model that takes adapters
        engine.scheduler.lora_config = engine.config.lora_config = lora_config
        for number, ask in enumerate(asks):
            engine.add(replace(ask, params=PRIVATE)).request.lora_request.lora_int_id += number % 4
        started, world.step_s = world.loop.now, 0.01
        world.settle()
        world.engines.remove(engine)
        return (world.loop.now - started) / world.step_s

    cold = steps_to_serve()
    fill_pool(world, asks)
    assert steps_to_serve() <= 1.2 * cold


def test_a_preempted_request_does_not_wait_for_ever_for_a_load_that_has_failed(world):
    """The loader is behind it in the queue, and so is asked about only after it."""
    other = Ask(tokens(7, 9))
    fill_pool(world, [ASK, other])
    engine = world.start(prefix_cache=True, priority=True, blocks=19)
    world.step_s, gate = 0.01, Gate(world, "get")
    engine.add(Ask(PROMPT, priority=2, params=PRIVATE))
    world.until(lambda: gate.waiting)
    world.store.fault = always("fail", "exists")  # so that the next request computes that prompt
    victim = engine.add(Ask(PROMPT, 30, priority=1, params=PRIVATE))
    world.until(lambda: victim.tokens)
    world.store.fault = lambda *_: None
    hog = engine.add(Ask(tokens(5, 3), 45, params=PRIVATE))
    world.until(lambda: hog.ended)
    assert victim.request.num_preemptions
    hit = engine.add(other)
    world.until(lambda: hit.ended)
    world.step_s = None
    world.tick(40)  # in which the load times out
    gate.opened.update(engine.ranks)
