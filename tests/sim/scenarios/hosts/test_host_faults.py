"""What a host gets wrong with no pool, and so what the pool mends.

Where it takes a connector, the point-to-point one runs alone. If a test here fails, the host has
mended its fault, and the workaround can go.
"""

import pytest

from testkit.sim.engine import host
from testkit.sim.engine.core import Setup
from testkit.sim.engine.memory import WrongKV
from testkit.sim.engine.schedulers import CHOICES
from testkit.sim.model import Ask, Model, tokens
from tests.sim.scenarios.hosts import provoke
from tests.sim.scenarios.support import ASK, PROMPT, each


def only_on(*minors):
    is_affected = host.ASCEND and host.MINOR in minors
    return pytest.mark.skipif(not is_affected, reason="this host does not have the fault")


def test_a_load_that_fails_within_a_step_spoils_the_next_step_in_flight(plain_world):
    engine = plain_world.start(peer="alone", overlap=True)
    with pytest.raises((WrongKV, IndexError)):
        plain_world.serve(engine, provoke.BROKEN)


def test_a_load_that_fails_within_a_step_leaves_garbage_in_the_prefix_cache(plain_world):
    engine = plain_world.start(peer="alone", prefix_cache=True)
    engine.evicts_bad_blocks = False
    broken = engine.add(provoke.BROKEN)
    plain_world.until(lambda: broken.broke_at_once)
    engine.abort(broken)
    with pytest.raises(WrongKV):
        plain_world.serve(engine, ASK)


@only_on(35)
@each("scheduler", ["balance", "dyntra", "recompute"])
def test_a_pause_waits_for_ever_for_a_request_that_is_loading(plain_world, scheduler):
    role = "kv_both" if scheduler == "balance" else "kv_consumer"
    engine = plain_world.start(peer="alone", role=role, scheduler=scheduler)
    engine.add(provoke.LOADED)
    engine.step()
    engine.pause("PAUSED_NEW")
    with pytest.raises(AssertionError, match="stuck"):
        plain_world.settle()


@only_on(*range(24, 30))
def test_with_a_consumer_one_preemption_takes_every_running_request(plain_world):
    engine = plain_world.start(peer="alone", **provoke.THREE_FIT)
    replies = provoke.outgrow_the_cache(plain_world, engine)
    assert all(reply.request.num_preemptions for reply in replies)


@only_on(23)
def test_the_recompute_scheduler_never_finishes_a_request_that_it_drops(plain_world):
    engine = plain_world.start(peer="alone", role="kv_consumer", scheduler="recompute", blocks=18)
    engine.aborts_dropped = False
    replies = [engine.add(Ask(tokens(seed, 30), 20)) for seed in range(2)]
    plain_world.until(lambda: all(reply.ended for reply in replies))
    (dropped,) = [reply for reply in replies if reply.ended == "dropped"]
    assert not dropped.request.is_finished()


@only_on(23, 24)
def test_the_recompute_scheduler_takes_its_padding_for_tokens_after_a_local_hit(plain_world):
    engine = plain_world.start(
        Model(speculation="ngram"),
        peer="alone",
        role="kv_consumer",
        scheduler="recompute",
        prefix_cache=True,
    )
    plain_world.serve(engine, ASK)
    reply = engine.add(ASK)
    step = engine.scheduler.schedule()
    assert step.num_scheduled_tokens[reply.request.request_id] > len(PROMPT) - 20
    assert not step.scheduled_spec_decode_tokens


@only_on(27, 28, 29, 30)
def test_a_consumer_runs_a_recurrent_prompt_past_its_last_boundary(plain_world):
    """So no state exists there for the pool to save."""
    engine = plain_world.start(Model("recurrent"), peer="alone", chunk=8)
    reply, step_ends = engine.add(Ask(PROMPT)), set()
    while not reply.ended:
        plain_world.tick()
        step_ends.add(reply.request.num_computed_tokens)
    assert step_ends == {8, 16, 22}


@only_on(27, 28, 29, 30)
def test_a_consumer_caches_a_state_from_inside_a_block_as_that_blocks_last(plain_world):
    engine = plain_world.start(Model("recurrent"), peer="alone", chunk=7)
    plain_world.serve(engine, Ask(PROMPT))
    with pytest.raises(WrongKV):
        plain_world.serve(engine, Ask(PROMPT[:13] + tokens(1, 4)))


@only_on(24)
def test_a_recurrent_model_crashes_beside_any_connector(plain_world):
    engine = plain_world.start(Model("recurrent"), peer="alone")
    with pytest.raises(TypeError, match="'int' object is not iterable"):
        plain_world.serve(engine, ASK)


@only_on(27)
def test_a_recurrent_model_crashes_the_balance_scheduler(plain_world):
    engine = plain_world.start(Model("recurrent"), role=None, scheduler="balance")
    with pytest.raises(TypeError, match="_mamba_block_aligned_split"):
        plain_world.serve(engine, ASK)


@only_on(24)
def test_a_drafters_local_hit_on_a_recurrent_model_lacks_its_last_block(plain_world):
    engine = plain_world.start(Model("recurrent", speculation="mtp"), role=None, chunk=4)
    plain_world.serve(engine, Ask(PROMPT))
    with pytest.raises(WrongKV):
        plain_world.serve(engine, Ask(PROMPT[:12] + tokens(1, 10)))


@only_on(23, 25, 26)
def test_a_drafter_caches_a_state_from_inside_a_prompts_last_whole_block(plain_world):
    engine = plain_world.start(Model("recurrent", speculation="mtp"), role=None, chunk=6)
    engine.add(Ask(tokens(2, 3)))
    first = plain_world.serve(engine, Ask(PROMPT[:7], 5))
    with pytest.raises(WrongKV, match="recurrent"):
        plain_world.serve(engine, Ask((*PROMPT[:7], *first.tokens[:4])))


@only_on(23, 24)
def test_a_window_loses_blocks_as_if_every_draft_in_flight_were_right(plain_world, monkeypatch):
    provoke.drop_the_hosts_mend_of_windows(monkeypatch)
    provoke.crowd(plain_world.start(provoke.WINDOWED, role=None, **provoke.CROWDED))
    with pytest.raises(WrongKV, match="sliding"):
        plain_world.settle()


def resumes_too_early(scheduler):
    lags = scheduler == "profiling_chunk" and host.MINOR < 30
    return host.MINOR <= 25 or scheduler == "balance" or lags


@each(
    "scheduler",
    [
        name
        for name in CHOICES
        if resumes_too_early(name) and CHOICES[name].fits(Setup(role=None, pp=3))
    ],
)
def test_a_request_that_resumes_with_a_token_in_flight_repeats_it(plain_world, scheduler):
    engine = plain_world.start(role=None, scheduler=scheduler, pp=3, blocks=18)
    reply = provoke.preempt_with_a_token_in_flight(plain_world, engine, Ask(PROMPT, 6))
    plain_world.until(lambda: len(reply.tokens) > 2)
    assert reply.tokens == [reply.ask.answer()[0], *reply.ask.answer()[:2]]


@only_on(24, 25, 26, 27)
def test_the_recompute_scheduler_gives_no_second_token_in_a_pipeline(plain_world):
    engine = plain_world.start(peer="alone", role="kv_consumer", scheduler="recompute", pp=2)
    reply = engine.add(ASK)
    with pytest.raises(AssertionError, match="stuck"):
        plain_world.settle()
    assert len(reply.tokens) == 1


@only_on(23, 24, 35)
def test_loads_take_the_blocks_of_a_request_that_goes_before_them(plain_world):
    way = {"scheduler": "dyntra"} if host.MINOR == 35 else {"priority": True}
    engine = plain_world.start(peer="alone", role="kv_consumer", **provoke.TIGHT | way)
    provoke.hand_over_more_than_fits(plain_world, engine)
    with pytest.raises(AssertionError, match="stuck"):
        plain_world.settle()
