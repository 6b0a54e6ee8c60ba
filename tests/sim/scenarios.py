"""Runs once for each vLLM version, in a process of its own: see test_simulation.py."""

import itertools
from dataclasses import replace

import pytest

from tests.sim.world import World  # isort: skip  # the first to import vLLM

from vllm.v1.core.kv_cache_utils import get_group_id
from vllm.v1.core.sched.interface import PauseState

from tests.sim import host, peer
from tests.sim.growth import growth_per_request
from tests.sim.model import SHAPES, Ask, Model
from tests.sim.runner import WrongKV
from tests.sim.schedule import PREFILL, explore, tokens

PROMPT = tokens(0, 22)  # five blocks and two tokens
ASK = Ask(PROMPT, 3)
TIMEOUT_S = 10.0
DECODE_SAVES = {"save_decode_cache": True}
HYBRIDS = ("sliding", "unequal", "recurrent")
each = pytest.mark.parametrize


@pytest.fixture
def world(tmp_path):
    """On the file backend. Each byte is checked throughout, and each block at the end."""
    with World(folder=tmp_path) as world:
        yield world
        world.settle()


class Gate:
    """Holds the store's calls of one operation until it opens for their rank."""

    def __init__(self, world, operation):
        self.opened, self.waiting = set(), []

        def fault(called, keys, rank):
            if called == operation:
                self.waiting.append(rank)
                return lambda: rank in self.opened
            return None

        world.store.fault = fault


def always(fault, *operations):
    return lambda operation, *_: fault if operation in operations else None


def total(engine, series):
    return sum(engine.metrics[series])


def keys_at(world, token):
    return [key for key in world.store.sizes if world.oracle.place(key)[3] == token]


def hit(model):
    """Of `PROMPT`, on a full pool."""
    return 16 if model.shape == "unequal" else 20


def pair(world, model=Model(), producer=None, consumer=None):  # noqa: B008
    return (
        world.start(model, role="kv_producer", **producer or {}),
        world.start(model, role="kv_consumer", **consumer or {}),
    )


def prefill(world, producer, prompt=PROMPT):
    """Returns the request for the decoder, as soon as the producer has answered."""
    reply = producer.add(Ask(prompt, params=PREFILL))
    world.until(lambda: reply.ended)
    return Ask(prompt, 3, params=reply.params)


def test_random_schedules_keep_every_invariant():
    seen = explore(130, seed=host.VERSION[1])
    wanted = [f"loads, {shape}" for shape in SHAPES]
    wanted += ["preemptions", "aborted", "failed_loads", "checksum_failures", "loaded by the peer"]
    wanted += ["dropped_saves|held_cap", "dropped_saves|store", "handoff_wait_seconds|complete"]
    assert [name for name in wanted if not seen[name]] == []


# The checks themselves.


@each("shape", SHAPES)
def test_the_model_notices_wrong_kv_in_each_layer(shape):
    model = Model(shape, speculation="mtp")
    for index in range(len(model.layers) + 1):
        with World() as world:
            engine = world.start(model, role=None)
            reply = engine.add(Ask(PROMPT, 12))
            world.until(lambda reply=reply: reply.tokens)
            memory = engine.ranks[0].memory
            memory.run_until(memory.queued)
            group, _, view, _ = next(part for part in memory.layers if part[1].index == index)
            view[engine.scheduler.kv_cache_manager.get_block_ids("r0")[group], ..., 0] ^= 1
            with pytest.raises(WrongKV, match=f"index={index}"):
                world.settle()


# Saves and hits.


@each("shape", SHAPES)
def test_a_second_engine_hits_on_what_the_first_saved(world, shape):
    model = Model(shape)
    first, second = world.start(model, chunk=8), world.start(model, overlap=True)
    assert world.serve(first, ASK).cached == 0
    assert world.serve(second, ASK).cached == total(second, "loaded_tokens") == hit(model)
    assert set(world.store.puts.values()) == {1}


@each("length", [1, 3, 4, 5, 8, 9])
def test_a_full_hit_leaves_the_last_token_to_compute(world, length):
    engine, ask = world.start(), Ask(tokens(0, length))
    world.serve(engine, ask)
    assert world.serve(engine, ask).cached == min(length - 1, length // 4 * 4)


def test_a_request_for_prompt_logprobs_fills_the_pool_and_never_reads_it(world):
    engine, ask = world.start(), replace(ASK, prompt_logprobs=True)
    assert [world.serve(engine, ask).cached for _ in range(2)] == [0, 0]
    assert world.serve(engine, ASK).cached == 20


def test_a_sliding_window_loads_only_its_last_blocks(world):
    engine = world.start(Model("sliding"))
    world.serve(engine, ASK)
    assert world.serve(engine, ASK).cached == 20
    sliding = next(i for i, layers in enumerate(engine.groups) if layers[0].kind == "sliding")
    places = map(world.oracle.place, world.store.gets)
    assert {token for group, _, _, token in places if group == sliding} == {12, 16}


def test_mla_is_stored_once_and_the_ranks_share_the_writing(world):
    writer, ask = world.start(Model("mla"), tp=4), Ask(tokens(0, 33))
    world.serve(writer, ask)
    assert list(world.store.puts.values()) == [1] * 8
    assert [world.store.writers[rank] for rank in writer.ranks] == [2] * 4
    assert world.serve(world.start(Model("mla")), ask).cached == 32


def test_sixteen_requests_with_one_pooled_prefix_load_it_once_and_hold_one_copy(world):
    world.serve(world.start(), Ask(tokens(0, 33)))
    engine = world.start(prefix_cache=True, blocks=256)
    replies = [engine.add(Ask(tokens(0, 32) + tokens(i + 1, 2), 8)) for i in range(16)]
    world.until(lambda: all(reply.tokens for reply in replies))
    assert [reply.cached for reply in replies] == [32] * 16
    assert list(world.store.gets.values()) == [1] * 8 * 4
    manager = engine.scheduler.kv_cache_manager
    assert len({tuple(manager.get_block_ids(name)[0][:8]) for name in engine.replies}) == 1


def test_with_mtp_a_hit_stops_before_the_block_whose_next_token_differs(world):
    engine = world.start(Model(speculation="mtp"))
    world.serve(engine, ASK)
    assert world.serve(engine, Ask(PROMPT[:16] + tokens(1, 6))).cached == 12
    assert world.serve(engine, Ask(PROMPT[:17] + tokens(1, 5))).cached == 16


# A hit that belongs to something else.


def test_salts_and_an_adapter_named_like_one_each_hit_only_their_own_objects(world):
    engine = world.start()
    asks = [ASK, replace(ASK, salt="a"), replace(ASK, salt="b"), replace(ASK, lora="a")]
    assert [world.serve(engine, ask).cached for ask in asks] == [0] * 4
    assert [world.serve(engine, ask).cached for ask in asks] == [20] * 4


@each("other", ["10" + "0" * 62, "0" * 62 + "01"], ids=["first byte", "last byte"])
def test_a_hit_ends_before_the_block_that_holds_another_image(world, other):
    engine, ask = world.start(), replace(ASK, image=("0" * 64, 10, 4))
    world.serve(engine, ask)
    assert world.serve(engine, replace(ask, image=(other, 10, 4))).cached == 8
    assert world.serve(engine, ask).cached == 20


@each(("on_reset", "cached"), [("isolate", 0), ("keep", 20)])
def test_a_reset_during_a_save_isolates_only_that_engine(world, on_reset, cached):
    engine, other = world.start(options={"on_reset": on_reset}), world.start()
    gate, reply = Gate(world, "put"), engine.add(ASK)
    world.until(lambda: reply.ended and gate.waiting)
    engine.scheduler.reset_prefix_cache(reset_connector=True)
    gate.opened.update(engine.ranks)
    world.settle()
    assert world.serve(engine, ASK).cached == cached
    assert world.serve(other, ASK).cached == 20


def test_a_load_evicts_no_block_of_another_groups_own_hit(world):
    """vLLM 0.23 takes the first group's new blocks before it has claimed the second's old ones."""
    world.serve(world.start(Model("sliding")), ASK)
    engine = world.start(Model("sliding"), prefix_cache=True)
    world.serve(engine, Ask(PROMPT[:13]))
    others = [
        block
        for block in engine.pool.blocks[1:]
        if not block.block_hash or get_group_id(block.block_hash) == 0
    ]
    engine.pool.touch(others)
    engine.pool.free_blocks(others)  # so that the second group's are the next to be evicted
    assert world.serve(engine, ASK).cached == 20


# A save that stores the wrong bytes.


def test_a_stalled_save_outlives_the_preemption_of_its_request(world):
    engine, gate = world.start(blocks=25), Gate(world, "exists")
    gate.opened.update(engine.ranks)
    hog = engine.add(Ask(tokens(1, 42), 20, params={"kvpool_store": False}))
    world.until(lambda: hog.tokens)
    victim = engine.add(Ask(PROMPT, 40))
    world.until(lambda: gate.waiting[1:])
    # Its lookup is through; its save now stalls before it has copied anything.
    gate.opened.clear()
    world.until(lambda: victim.request.num_preemptions)
    assert len(engine.held()) == 5
    assert not world.store.puts
    resumed_from = len(victim.tokens)
    world.store.fault = lambda *_: None
    world.until(lambda: hog.ended and len(victim.tokens) > resumed_from)
    assert not victim.ended
    assert not world.store.puts
    gate.opened.update(engine.ranks)
    world.settle()
    assert world.serve(engine, ASK).cached == 20


@each("speculation", [None, "mtp"])
def test_a_save_waits_for_kv_that_lands_late_on_the_device(world, speculation):
    engine = world.start(Model(speculation=speculation), overlap=True)
    rank, reply = engine.ranks[0], engine.add(ASK)
    while not rank.inbox or not rank.inbox[-1][0].num_scheduled_tokens:
        world.tick()
    while rank.inbox:
        rank.step()
    assert rank.memory.done < rank.memory.queued
    world.meanwhile()
    assert len(world.store.puts) == 5 * 4
    world.until(lambda: reply.ended)
    assert world.serve(engine, ASK).cached == 20


@each("speculation", [None, "ngram", "mtp"])
@each("overlap", [False, True])
def test_an_answer_that_ends_on_a_block_edge_leaves_that_block_out(world, speculation, overlap):
    engine = world.start(Model(speculation=speculation), overlap=overlap, options=DECODE_SAVES)
    first = world.serve(engine, Ask(PROMPT, 10, stops=True))
    second = world.serve(engine, Ask(PROMPT + tuple(first.tokens) + tokens(1, 3)))
    assert second.cached == 28


def test_a_block_that_leaves_the_window_during_its_save_is_stored_right(world):
    engine, gate = world.start(Model("sliding"), chunk=8, blocks=64), Gate(world, "put")
    reply = engine.add(Ask(PROMPT, 30))
    world.until(lambda: len(reply.tokens) > 20)
    assert engine.held()
    gate.opened.update(engine.ranks)
    world.settle()
    assert world.serve(engine, Ask(PROMPT[:9])).cached == 8


# A load that fails.


@each("shape", ["gqa", *HYBRIDS])
@each("cause", ["evicted", "damaged"])
def test_a_load_that_fails_on_one_rank_recomputes_and_repairs(world, shape, cause):
    model = Model(shape)
    engine = world.start(model, tp=2, prefix_cache=True)
    world.serve(engine, ASK)
    assert engine.scheduler.reset_prefix_cache()
    gate, reply = Gate(world, "get"), engine.add(ASK)
    world.until(lambda: gate.waiting)
    key = list(world.store.gets)[-1]
    if cause == "evicted":
        world.store.evict(key)
    else:
        value = world.store.read(key)
        value[-1] ^= 1
        world.store.replace(key, value)
    gate.opened.update(engine.ranks)
    world.settle()
    assert reply.ended == "answered"
    assert reply.cached < hit(model)
    assert total(engine, "failed_loads") == 1
    assert world.serve(engine, ASK).cached > 0  # from the engine's own cache, which is right
    assert engine.scheduler.reset_prefix_cache()
    assert world.serve(engine, ASK).cached == hit(model)


@each("shape", ["gqa", "sliding"])
def test_a_store_that_fails_every_read_costs_a_request_one_try(world, shape):
    engine = world.start(Model(shape))
    world.serve(engine, ASK)
    world.store.fault = always("fail", "get")
    assert world.serve(engine, ASK).cached == 0
    assert set(world.store.gets.values()) == {1}


@each("shape", ["gqa", "sliding"])
def test_a_failed_load_fails_its_request_if_the_operator_says_so(world, shape):
    engine = world.start(Model(shape), options={"on_load_failure": "fail"})
    world.serve(engine, ASK)
    world.store.fault = always("fail", "get")
    assert world.serve(engine, ASK).ended == "failed"


def test_bytes_that_come_after_a_timeout_land_in_no_block(world):
    engine = world.start(blocks=17)
    world.serve(engine, ASK)
    gate, started = Gate(world, "get"), world.loop.now
    assert world.serve(engine, ASK).cached == 0
    assert world.loop.now - started < TIMEOUT_S + 3
    other = engine.add(Ask(tokens(1, 50), 10))
    world.until(lambda: other.tokens)
    gate.opened.update(engine.ranks)
    world.settle()
    assert engine.ranks[0].scattered <= 5


def test_a_missing_shard_of_a_band_ends_the_hit_and_the_next_save_fills_the_gap(world):
    engine = world.start(Model(heads=2), tp=2, pp=2)
    world.serve(engine, ASK)
    keys = keys_at(world, 8)
    assert len(keys) == 4
    for key in keys:
        world.store.evict(key)
        assert world.serve(engine, ASK).cached == 8
        assert world.serve(engine, ASK).cached == 20
    assert {key for key, count in world.store.puts.items() if count > 1} == set(keys)
    assert not total(engine, "failed_loads")


# Leaked blocks, stalls and crashes.


@each("fault", [None, "raise"])
def test_saves_that_write_nothing_still_end(world, fault):
    engine, ask = world.start(role="kv_producer", blocks=17), Ask(PROMPT, params=PREFILL)
    world.serve(engine, ask)
    world.store.fault = lambda *_: fault
    replies = [engine.add(ask) for _ in range(30)]
    world.settle()
    assert {reply.ended for reply in replies} == {"answered"}
    assert set(world.store.puts.values()) == {1}


def test_a_slow_store_holds_a_capped_share_of_the_cache_and_delays_no_request(world):
    engine = world.start(blocks=40)
    Gate(world, "put")
    started = world.loop.now
    for seed in range(10):
        reply = engine.add(Ask(tokens(seed, 40), 2))
        world.until(lambda reply=reply: reply.ended)
    assert world.loop.now - started < 1
    world.tick()  # which carries the last metrics out
    assert len(engine.held()) == 20
    assert total(engine, "dropped_saves|held_cap") == 8


def test_an_aborted_request_keeps_its_blocks_until_its_load_ends(world):
    engine = world.start()
    world.serve(engine, ASK)
    gate, reply = Gate(world, "get"), engine.add(ASK)
    world.until(lambda: gate.waiting)
    engine.abort(reply)
    world.tick(8)
    assert engine.pool.get_num_free_blocks() == engine.setup.blocks - 1 - 5
    gate.opened.update(engine.ranks)
    world.settle()


@each("operation", ["get", "put"])
@each("order", [(0, 1), (1, 0)])
@each("steps_between", [0, 3])
def test_transfers_of_an_aborted_request_end_in_any_order(world, operation, order, steps_between):
    engine = world.start(tp=2, overlap=True)
    world.serve(engine, Ask(PROMPT[:9]))
    gate, reply = Gate(world, operation), engine.add(Ask(PROMPT, 30))
    world.until(lambda: len(set(gate.waiting)) == 2)
    engine.abort(reply)
    for rank in order:
        assert engine.pool.get_num_free_blocks() < engine.setup.blocks - 1
        gate.opened.add(engine.ranks[rank])
        world.tick(steps_between)
    world.settle()


@each("order", list(itertools.permutations(range(3))), ids=str)
@each("reserve", [True, False])
def test_warm_prompts_that_each_need_over_half_of_the_cache_all_finish(world, order, reserve):
    """Lookups end in `order`, since each waits for its own hand-off."""
    producer, consumer = pair(world, consumer={"blocks": 20, "reserve": reserve})
    asks, hidden = [], []
    for seed in range(3):
        asks.append(prefill(world, producer, tokens(seed, 41)))
        world.settle()
        key = keys_at(world, 0)[-1]
        hidden.append((key, world.store.read(key)))
        world.store.evict(key)
    gate, replies = Gate(world, "get"), [consumer.add(ask) for ask in asks]
    for index in order:
        world.store.replace(*hidden[index])
        world.sleep(0.1)
        world.tick(3)
    gate.opened.update(consumer.ranks)
    world.settle()
    assert {reply.ended for reply in replies} == {"answered"}
    assert [reply.cached for reply in replies] == [40] * 3


@each("mode", ["PAUSED_NEW", "PAUSED_ALL"])
def test_a_pause_waits_for_a_save_so_that_its_reset_succeeds(world, mode):
    engine, gate = world.start(), Gate(world, "put")
    reply = engine.add(ASK)
    world.until(lambda: reply.ended)
    engine.scheduler.set_pause_state(PauseState[mode])
    world.tick(5)
    assert engine.busy
    gate.opened.update(engine.ranks)
    world.settle()
    assert engine.scheduler.reset_prefix_cache(True, reset_connector=True)


@each("mode", ["PAUSED_NEW", "PAUSED_ALL"])
def test_a_pause_during_a_load_can_reset(world, mode):
    engine = world.start()
    world.serve(engine, ASK)
    gate, reply = Gate(world, "get"), engine.add(ASK)
    world.until(lambda: gate.waiting)
    engine.scheduler.set_pause_state(PauseState[mode])
    gate.opened.update(engine.ranks)
    world.until(lambda: not engine.busy)
    assert engine.scheduler.reset_prefix_cache(True, reset_connector=True)
    engine.retrain()
    engine.scheduler.set_pause_state(PauseState.UNPAUSED)
    world.until(lambda: reply.ended)


@each("lengths", [(31, 34), (34, 31), (32, 36), (24, 20, 24)])
def test_loads_that_would_fill_the_cache_leave_room_for_draft_tokens(world, lengths):
    model, options = Model(speculation="mtp"), {"discard_partial_chunks": False}
    asks = [Ask(tokens(seed, length), 2) for seed, length in enumerate(lengths)]
    writer = world.start(model, options=options)
    for ask in asks:
        world.serve(writer, ask)
    for blocks in range(17, 21):
        engine = world.start(model, options=options, blocks=blocks)
        replies = [engine.add(ask) for ask in asks]
        world.settle()
        assert [reply.cached for reply in replies] == [length - 1 for length in lengths]


def test_a_failed_load_is_followed_by_no_second_load_that_could_never_fit(world):
    """vLLM still reserves blocks for the first, so the second would wait for itself."""
    engine, ask = world.start(blocks=18, peer="first"), Ask(tokens(0, 42))
    world.serve(engine, ask)
    assert world.serve(engine, replace(ask, params={"peer": "breaks"})).ended == "answered"


def test_a_preempted_request_may_end_by_a_token_that_was_still_in_flight():
    """With three steps in flight, vLLM 0.23 loses track of such a request if it is set aside."""
    preempted, private = 0, {"kvpool_store": False}
    for delay in range(14):
        with World() as world:
            engine = world.start(pp=3, blocks=17, reserve=False)
            engine.add(Ask(tokens(1, 38), 6, params=private))
            world.tick(delay)
            last = engine.add(Ask(tokens(0, 24), params=private))  # takes every free block
            world.settle()
            preempted += last.request.num_preemptions
    assert preempted or not host.OLD  # later versions let the step end first


def test_memory_is_flat():
    assert growth_per_request(1000) < 0.25


# Under MultiConnector.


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


# Prefill and decode through the pool.


@each("shape", ["gqa", "mla", "sliding", "unequal"])
@each("speculation", [None, "mtp"])
def test_a_decoder_loads_all_but_the_last_token(world, shape, speculation):
    producer, consumer = pair(world, Model(shape, speculation=speculation), {"tp": 2})
    for length in (1, 2, 3, 4, 5, 7, 8, 9, 17):
        reply = world.serve(consumer, prefill(world, producer, tokens(length, length)))
        assert reply.cached == length - 1


def test_a_decoder_of_a_recurrent_model_loads_to_the_last_boundary(world):
    producer, consumer = pair(world, Model("recurrent"))
    assert world.serve(consumer, prefill(world, producer)).cached == 20
    assert len(consumer.metrics["handoff_wait_seconds|complete"]) == 1


@each(("heads", "tps"), [(4, (4, 1)), (4, (1, 2)), (2, (4, 2)), (2, (1, 4))])
def test_a_flat_decoder_loads_from_and_saves_for_a_pipelined_prefiller(world, heads, tps):
    options = {"prefill_pp_size": 3, "consumer_is_to_put": True}
    producer, consumer = pair(
        world, Model(heads=heads), {"tp": tps[0], "pp": 3}, {"tp": tps[1], "options": options}
    )
    reply = world.serve(consumer, replace(prefill(world, producer), length=8))
    assert reply.cached == 21
    turn_two = Ask(PROMPT + tuple(reply.tokens) + tokens(1, 3), params=PREFILL)
    assert world.serve(producer, turn_two).cached == 28


def test_a_decoder_waits_for_a_slow_save_and_holds_up_no_other_request(world):
    (producer, consumer), gate = pair(world), Gate(world, "put")
    waiting = consumer.add(prefill(world, producer))
    other = consumer.add(Ask(tokens(1, 9), 5))
    world.until(lambda: other.ended)
    assert waiting.cached is None
    assert not world.store.puts
    gate.opened.update(producer.ranks)
    world.settle()
    assert waiting.cached == 21


def test_a_decoder_computes_what_does_not_come_in_time(world):
    producer, consumer = pair(world)
    ask = prefill(world, producer)
    world.settle()
    world.store.evict(*keys_at(world, 12))
    assert world.serve(consumer, ask).cached == 12
    (waited_s,) = consumer.metrics["handoff_wait_seconds|timeout"]
    assert (
        TIMEOUT_S <= waited_s <= TIMEOUT_S + 2
    )  # idle ticks grow to a second, and a poll takes two
    assert "ASCEND_TRANSFER_TIMEOUT" in world.log[-1]


@each("cause", ["breaker", "held_cap"])
def test_a_decoder_does_not_wait_for_a_save_that_was_dropped(world, cause):
    producer, consumer = pair(world, producer={"blocks": 40})
    world.store.fault = always("full" if cause == "breaker" else "hang", "put")
    for seed in range(4):
        prefill(world, producer, tokens(seed + 1, 20))
    reply = consumer.add(prefill(world, producer))
    world.until(lambda: reply.ended)
    assert reply.cached == 0
    assert consumer.metrics["handoff_wait_seconds|dropped"] == [0]
    assert any("the producer dropped the save" in line for line in world.log)


def test_a_decoder_does_not_wait_for_a_producer_with_another_fingerprint(world):
    producer = world.start(Model(weights=1), role="kv_producer")
    consumer = world.start(role="kv_consumer")
    assert world.serve(consumer, prefill(world, producer)).cached == 0
    assert consumer.metrics["handoff_wait_seconds|fingerprint"] == [0]
    assert any("the producer's fingerprint is" in line for line in world.log)


def test_no_kv_transfer_params_select_an_object_crash_or_stall_another_request(world):
    producer, consumer = pair(world)
    hint = prefill(world, producer).params["kvpool"]
    world.settle()
    odd = [
        None,
        True,
        -1,
        2**64 - 1,
        1.5,
        float("nan"),
        "",
        "x" * 10**5,
        "\ud800",
        [],
        [{}],
        {"": {}},
    ]
    hostile = [PREFILL, {"kvpool": hint}, {"kvpool": hint | {"tokens": 2**62}}]
    for value in odd:
        hostile += [{"kvpool": hint | {name: value}} for name in hint]
        hostile += [{name: value} for name in ("kvpool", "kvpool_store", *PREFILL)]
    for engine in (consumer, producer):
        replies = [
            engine.add(Ask(tokens(i + 1, 6), params=params)) for i, params in enumerate(hostile)
        ]
        started, plain = world.loop.now, engine.add(ASK)
        world.until(lambda plain=plain: plain.ended)
        assert world.loop.now - started < 1
        assert plain.cached >= 20
        world.settle()
        assert {(reply.ended, reply.cached) for reply in replies} == {("answered", 0)}


# Events and privacy.


def test_kv_events_come_once_every_rank_has_stored(world):
    engine, gate = world.start(tp=2, pp=2, events=True), Gate(world, "put")
    reply = engine.add(ASK)
    for rank in engine.ranks:
        world.tick(6)
        assert not engine.events
        gate.opened.add(rank)
    world.settle()
    assert tuple(token for event in engine.events for token in event.token_ids) == PROMPT[:20]
    hashes = [event.block_hashes[0] for event in engine.events]
    assert [event.parent_block_hash for event in engine.events] == [None, *hashes[:-1]]
    assert hashes == [int.from_bytes(h[-8:], "big") for h in reply.request.block_hashes[:5]]


def test_a_save_that_fails_on_one_rank_makes_no_event(world):
    engine = world.start(tp=2, events=True)
    world.store.fault = lambda operation, _, rank: operation == "put" and rank.tp_rank and "fail"
    world.serve(engine, ASK)
    assert world.store.puts
    assert not engine.events


def test_a_private_request_is_never_stored_and_still_hits(world):
    engine = world.start(events=True, options=DECODE_SAVES | {"discard_partial_chunks": False})
    private = Ask(PROMPT, 12, params={"kvpool_store": False})
    world.serve(engine, private)
    assert not world.store.puts
    assert not engine.events
    world.serve(engine, Ask(PROMPT[:8]))
    assert world.serve(engine, private).cached == 8


def test_a_private_request_stays_private_on_the_decoder(world):
    producer, consumer = pair(world, consumer={"options": DECODE_SAVES})
    reply = world.serve(producer, Ask(PROMPT, params=PREFILL | {"kvpool_store": False}))
    assert world.serve(consumer, Ask(PROMPT, 12, params=reply.params)).cached == 0
    assert not world.store.puts
    assert not consumer.metrics["handoff_wait_seconds|timeout"]
