"""Faults that test_host_faults.py shows in a host on its own, on an engine that has the pool."""

import pytest

from testkit.sim.engine import host
from testkit.sim.engine.core import Setup
from testkit.sim.engine.schedulers import CHOICES
from testkit.sim.model import Ask, Model, tokens
from testkit.sim.world import World
from tests.sim.scenarios.hosts import provoke
from tests.sim.scenarios.support import ASK, DECODE_SAVES, PROMPT, each

IDLE = {"role": "kv_consumer", "peer": "first"}
ROLES = [{"role": "kv_both"}, {"role": "kv_consumer"}, IDLE]


@each("seed", range(3))
def test_a_rejected_draft_finds_its_window_and_the_pool_gets_only_right_kv(seed, monkeypatch):
    provoke.drop_the_hosts_mend_of_windows(monkeypatch)
    with World(seed) as world:
        engine = world.start(provoke.WINDOWED, options=DECODE_SAVES, **provoke.CROWDED)
        misled = engine.ranks[0].memory.misled = set()  # so that only the oracle can object
        replies = provoke.crowd(engine)
        world.settle()
        assert not misled
        first = replies[0]
        next_turn = world.serve(engine, Ask((*first.ask.prompt, *first.tokens)))
        assert next_turn.cached > len(first.ask.prompt)


def test_the_oracle_sees_what_a_request_saves_after_one_wrong_read(plain_world):
    engine = plain_world.start(options=DECODE_SAVES)
    memory = engine.ranks[0].memory
    memory.misled = set()
    reply = engine.add(Ask(PROMPT, 20))
    plain_world.until(lambda: len(reply.tokens) == 3)
    (table,) = engine.scheduler.kv_cache_manager.get_block_ids(reply.request.request_id)
    memory.raw[:, table[0]] += 1  # which is saved already
    with pytest.raises(AssertionError, match="stored wrong KV for tokens 24-28"):
        plain_world.settle()


@each(
    "way",
    [
        role | {"scheduler": name} | choice.needs | {"pp": 3}
        for name, choice in CHOICES.items()
        for role in ROLES
        if choice.fits(Setup(**role | choice.needs | {"pp": 3}))
    ],
    ids=lambda way: "-".join(map(str, way.values())),
)
@each("length", [1, 6])
def test_a_request_preempted_with_a_token_in_flight_gives_it_once(plain_world, way, length):
    """With one token, that token ends the request while it waits."""
    engine = plain_world.start(blocks=18, **way)
    reply = provoke.preempt_with_a_token_in_flight(plain_world, engine, Ask(PROMPT, length))
    plain_world.settle()
    assert tuple(reply.tokens) == reply.ask.answer()[:length]


def test_a_request_preempted_in_a_deep_pipeline_resumes_from_the_pool(plain_world):
    engine = plain_world.start(pp=3)
    plain_world.serve(engine, ASK)
    provoke.preempt_with_a_token_in_flight(plain_world, engine, ASK)
    plain_world.settle()
    assert engine.metrics["loaded_tokens"] == [20, 20]


@pytest.mark.skipif("recompute" not in CHOICES, reason="stock vLLM has no such scheduler")
@each("peer", [None, "first"])
@each(("overlap", "speculation"), [(False, None), (True, None), (True, "mtp")])
def test_the_recompute_scheduler_decodes_in_a_pipeline(plain_world, peer, overlap, speculation):
    setup = {"role": "kv_consumer", "scheduler": "recompute", "pp": 2}
    engine = plain_world.start(Model(speculation=speculation), peer=peer, overlap=overlap, **setup)
    replies = [engine.add(Ask(tokens(seed, 9), 8)) for seed in range(3)]
    plain_world.settle()
    assert [reply.ended for reply in replies] == ["answered"] * 3


def test_a_siblings_failed_load_leaves_no_garbage_for_the_next_request_to_save(plain_world):
    engine = plain_world.start(peer="first", prefix_cache=True)
    engine.ranks[0].memory.misled = set()
    broken = engine.add(provoke.BROKEN)
    plain_world.until(lambda: broken.broke_at_once)
    engine.abort(broken)
    assert plain_world.serve(engine, ASK).cached == 0
    assert plain_world.serve(plain_world.start(), ASK).cached == 20


@each("is_aborted", [False, True])
def test_a_siblings_load_that_fails_under_the_next_batch_gives_no_token_and_no_kv(
    plain_world, is_aborted
):
    world = plain_world
    engine = world.start(peer="first", prefix_cache=True, overlap=True, options=DECODE_SAVES)
    engine.ranks[0].memory.misled = set()
    broken = engine.add(provoke.BROKEN)
    world.until(lambda: broken.broke_at_once)
    if is_aborted:  # before the failure is reported
        engine.abort(broken)
    world.until(lambda: not engine.busy)
    assert (broken.ended, broken.tokens) == ("aborted" if is_aborted else "failed", [])
    world.forget()  # or the world would object to the failed request
    assert world.serve(engine, ASK).cached == 0
    assert world.serve(world.start(), ASK).cached == 20


@pytest.mark.skipif(host.MINOR < 32, reason="older schedulers pause without waiting for loads")
@each("scheduler", sorted(CHOICES.keys() & {"default", "balance", "dyntra", "recompute"}))
def test_a_pause_ends_once_a_siblings_load_has_run_and_starts_no_other(plain_world, scheduler):
    role = "kv_both" if scheduler == "balance" else "kv_consumer"
    engine = plain_world.start(peer="first", role=role, scheduler=scheduler)
    loading = engine.add(provoke.LOADED)
    plain_world.until(engine.parked)
    engine.pause("PAUSED_NEW")
    queued = engine.add(Ask(tokens(1, 3)))
    plain_world.until(lambda: not engine.busy)
    assert (loading.ended, queued.request.num_computed_tokens) == ("answered", 0)
    engine.pause("UNPAUSED")
    plain_world.settle()
    assert queued.ended == "answered"


@each(
    "way",
    [
        role | {"scheduler": name} | choice.needs
        for name, choice in CHOICES.items()
        for role in ROLES[:2]
        if choice.fits(Setup(**role | choice.needs)) and "recompute" not in name  # which drops
    ],
    ids=lambda way: "-".join(map(str, way.values())),
)
def test_a_preemption_spares_the_request_that_needed_the_blocks(plain_world, way):
    engine = plain_world.start(**provoke.THREE_FIT, **way)
    replies = provoke.outgrow_the_cache(plain_world, engine)
    assert all(tuple(reply.tokens) == reply.ask.answer()[:30] for reply in replies)
    preemptions = [reply.request.num_preemptions for reply in replies]
    assert min(preemptions) == 0 < max(preemptions)


@pytest.mark.skipif("recompute" not in CHOICES, reason="this host has no such scheduler")
@each("role", ROLES[1:], ids=["alone", "idle beside a peer"])
def test_a_local_hit_with_no_load_gives_the_right_answer_with_drafts(plain_world, role):
    model = Model(speculation="ngram")
    engine = plain_world.start(model, scheduler="recompute", prefix_cache=True, **role)
    plain_world.serve(engine, ASK)
    reply = plain_world.serve(engine, ASK)
    assert reply.cached == 20 and tuple(reply.tokens) == ASK.answer()[: ASK.length]
