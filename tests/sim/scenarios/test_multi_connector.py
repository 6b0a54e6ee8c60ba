"""The pool beside another connector, under MultiConnector."""

import inspect
from collections import Counter
from dataclasses import replace

import pytest

from testkit.sim import world as world_module
from testkit.sim.engine import peer
from testkit.sim.model import PREFILL, Ask, Model, tokens
from testkit.sim.world import transfer_config
from tests.sim.scenarios.support import (
    ASK,
    DECODE_SAVES,
    HYBRIDS,
    PROMPT,
    Gate,
    always,
    each,
    hit,
    keys_at,
    pair,
    prefill,
    total,
)


@each("order", ["first", "last"])
@each("shape", ["gqa", "sliding"])
def test_when_both_connectors_have_a_prompt_the_loser_loads_nothing(world, order, shape):
    engine = world.start(Model(shape), peer=order, tp=2)
    world.serve(engine, ASK)
    reply = world.serve(engine, replace(ASK, params={"peer": "loads"}))
    ours = total(engine, "loaded_tokens"), any(rank.scattered for rank in engine.ranks)
    expected = (21, True, (0, False)) if order == "first" else (20, False, (20, True))
    assert (reply.cached, reply.by_peer, ours) == expected


@each("order", ["first", "last"])
def test_beside_a_point_to_point_connector_the_pool_caches_and_leaves_the_hand_off(world, order):
    producer, consumer = pair(
        world, producer={"peer": order}, consumer={"peer": order, "options": DECODE_SAVES}
    )
    ask = replace(prefill(world, producer), length=8)
    assert ask.params.items() >= peer.HANDOFF.items()
    assert "kvpool" not in ask.params
    world.settle()
    world.store.evict(*keys_at(world, 16))
    reply = world.serve(consumer, ask)
    assert (reply.cached, reply.by_peer, world.store.gets) == (21, True, {})
    turn_two = Ask(PROMPT + tuple(reply.tokens) + tokens(1, 3), params=PREFILL)
    assert world.serve(producer, turn_two).cached == 28


@each("order", ["first", "last"])
@each("way", ["breaks", "breaks at once"])
def test_kv_that_the_other_connector_failed_to_load_never_reaches_the_pool(world, order, way):
    engine = world.start(peer=order)
    assert world.serve(engine, replace(ASK, params={"peer": way})).ended == "answered"
    assert world.serve(engine, ASK).cached == 20


@each("order", ["first", "last"])
def test_a_request_that_shares_the_blocks_of_a_failing_load_saves_none_of_them(plain_world, order):
    world = plain_world  # some schedulers would start the second request first
    engine = world.start(peer=order, prefix_cache=True, options={"enable_lookup": False})
    loader = engine.add(replace(ASK, params={"peer": "breaks at once"}))
    sharer = engine.add(Ask(PROMPT[:20] + tokens(1, 6), 3))
    world.settle()
    assert (loader.ended, sharer.ended, sharer.cached) == ("answered", "answered", 20)
    assert world.serve(world.start(), ASK).cached == 20


def test_a_failed_load_of_less_than_a_block_leaves_no_tail_in_the_pool(world):
    engine = world.start(peer="first", options={"discard_partial_chunks": False})
    assert world.serve(engine, Ask(PROMPT[:3], params={"peer": "breaks at once"})).broke_at_once
    assert world.serve(engine, Ask(PROMPT[:3])).ended == "answered"


@each("namespace", ["", "back"])
@each("shape", ["gqa", "recurrent"])
def test_a_burst_hits_on_whichever_of_two_pools_has_it(world, shape, namespace):
    asks = [Ask(tokens(seed, 21), 3) for seed in range(12)]
    writer = world.start(Model(shape), options={"namespace": namespace})
    for ask in asks:
        world.serve(writer, ask)
    engine = world.start(Model(shape), peer="pool", batch=3, blocks=48)
    replies = [engine.add(ask) for ask in asks]
    world.settle()
    assert {(reply.ended, reply.cached) for reply in replies} == {("answered", 20)}


def replaced_methods(scheduler):
    manager = scheduler.kv_cache_manager
    parts = (scheduler, manager, manager.coordinator)
    return {
        name for part in parts for name, value in vars(part).items() if inspect.isfunction(value)
    }


@each("order", ["first", "last"])
def test_an_idle_decoder_builds_nothing_and_takes_no_more_steps(world, order):
    steps = Counter()
    engines = [world.start(role="kv_consumer", peer=way, tp=2) for way in ("alone", order)]
    assert (world.loop.tasks, world.sockets) == ([], {})
    replaced = replaced_methods(engines[1].scheduler) - replaced_methods(engines[0].scheduler)
    replaced -= {"add_request", "update_from_output", "finish_requests"}  # to answer `kvpool_op`
    mended = {"allocate_slots", "_mamba_block_aligned_split", "schedule"}
    assert replaced <= (set() if engines[1].setup.scheduler == "default" else mended)
    assert not any(engine.busy for engine in engines)
    world.after_step = lambda: steps.update(engine for engine in engines if engine.busy)
    for engine in engines:
        assert world.serve(engine, replace(ASK, params=peer.HANDOFF)).by_peer
    assert steps[engines[1]] == steps[engines[0]]


@each("ability", ["supports_divergent_local_hybrid_hits", "supports_transfer_polling"])
def test_an_idle_decoder_leaves_the_other_connector_its_abilities(
    plain_world, monkeypatch, ability
):
    monkeypatch.setattr(peer.Peer, ability, True, raising=False)
    for options, is_kept in (({}, True), ({"enable_lookup": True}, False)):
        engine = plain_world.start(role="kv_consumer", peer="first", options=options)
        both = engine.scheduler.connector
        assert getattr(both._connectors[1], ability) is is_kept
        assert getattr(both, ability, is_kept) is is_kept  # older hosts have no such property


def test_a_decoder_that_is_idle_on_its_own_computes_right_kv(world):
    engine = world.start(Model("recurrent"), role="kv_consumer", options={"enable_lookup": False})
    for length in (22, 13, 22):
        assert world.serve(engine, Ask(PROMPT[:length], 3)).ended == "answered"
    assert (world.loop.tasks, world.store.sizes) == ([], {})


# Each connector's failed loads follow its own policy.

ENDINGS = {"recompute": "answered", "fail": "failed"}
each_mix = each(("ours", "theirs"), [("recompute", "fail"), ("fail", "recompute")])


@pytest.fixture
def start(world, monkeypatch):
    """Starts an engine with the pool's policy and vLLM's. Its requests may fail."""

    def start(ours, theirs, model=Model(), **fields):  # noqa: B008
        def with_policy(*args):
            return transfer_config(*args) | {"kv_load_failure_policy": theirs}

        with monkeypatch.context() as patch:
            patch.setattr(world_module, "transfer_config", with_policy)
            options = {} if ours == "recompute" else {"on_load_failure": ours}
            options["enable_lookup"] = True  # for a decoder
            return world.start(model, options=options, **{"peer": "last"} | fields)

    monkeypatch.setattr(world_module, "failed_load_fails_request", lambda *_: True)
    yield start
    world.settle()
    for engine in world.engines:  # the world's own last check comes after the patch is undone
        engine.replies.clear()


@each("shape", ["gqa", *HYBRIDS])
@each("overlap", [False, True])
def test_by_default_a_damaged_object_fails_no_request_and_is_repaired(world, start, shape, overlap):
    model = Model(shape)
    world.serve(world.start(model, tp=2), ASK)
    engine = start("recompute", "fail", model, tp=2, overlap=overlap)
    gate, reply = Gate(world, "get"), engine.add(ASK)
    world.until(lambda: gate.waiting)
    key = list(world.store.gets)[-1]
    value = world.store.read(key)
    value[-1] ^= 1
    world.store.replace(key, value)
    gate.opened.update(engine.ranks)
    world.settle()
    assert (reply.ended, total(engine, "failed_loads")) == ("answered", 1)
    assert reply.cached < hit(model)
    assert engine.scheduler.reset_prefix_cache()
    assert world.serve(engine, ASK).cached == hit(model)


@each("shape", ["gqa", "sliding"])
@each_mix
def test_the_pools_failed_load_follows_its_policy_on_two_pools(world, start, shape, ours, theirs):
    world.serve(world.start(Model(shape), tp=2), ASK)
    engine = start(ours, theirs, Model(shape), peer="pool", tp=2)
    world.store.fault = always("fail", "get")
    assert world.serve(engine, ASK).ended == ENDINGS[ours]


@each_mix
def test_the_pools_failed_load_follows_its_policy_on_a_decoder(world, start, ours, theirs):
    """Some of vllm-ascend's schedulers for decoders have their own copy of vLLM's update."""
    world.serve(world.start(), ASK)
    engine = start(ours, theirs, role="kv_consumer")
    world.store.fault = always("fail", "get")
    assert world.serve(engine, ASK).ended == ENDINGS[ours]
    assert total(engine, "failed_loads") == 1


@each_mix
@each("way", ["breaks", "breaks at once"])
def test_a_siblings_failed_load_follows_vllms_policy(world, start, ours, theirs, way):
    engine = start(ours, theirs)
    assert world.serve(engine, replace(ASK, params={"peer": way})).ended == ENDINGS[theirs]
    assert world.serve(engine, ASK).ended == "answered"


@each_mix
def test_loads_of_both_connectors_that_fail_in_one_step_each_follow_their_own_policy(
    world, start, ours, theirs
):
    world.serve(world.start(), ASK)
    engine = start(ours, theirs)
    update, num_bad_blocks = engine.scheduler.update_from_output, []

    def count_bad_blocks(scheduled, output):
        if output.kv_connector_output and output.kv_connector_output.invalid_block_ids:
            num_bad_blocks.append(len(output.kv_connector_output.invalid_block_ids))
        return update(scheduled, output)

    engine.scheduler.update_from_output = count_bad_blocks
    gate, pools = Gate(world, "get"), engine.add(ASK)
    world.until(lambda: gate.waiting)
    world.store.evict(*keys_at(world, 16))
    gate.opened.update(engine.ranks)
    world.loop.run(10**6)  # the load fails between two steps
    # Less than a block, so that it waits for no lookup.
    siblings = engine.add(Ask(tokens(1, 3), params={"peer": "breaks at once"}))
    world.settle()
    assert num_bad_blocks == [2]
    assert (pools.ended, siblings.ended) == (ENDINGS[ours], ENDINGS[theirs])


@each_mix
def test_a_siblings_blocks_stay_its_own_when_a_load_from_the_pool_goes_on_from_them(
    world, start, ours, theirs
):
    world.serve(world.start(), ASK)
    engine = start(ours, theirs, peer="first", prefix_cache=True, scheduler="default")
    siblings = engine.add(Ask(PROMPT[:9], params={"peer": "breaks at once"}))
    engine.add(ASK)
    world.settle()
    assert (siblings.ended, total(engine, "loaded_tokens")) == (ENDINGS[theirs], 20 - 8)
