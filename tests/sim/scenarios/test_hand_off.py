"""Prefill and decode through the pool."""

from dataclasses import replace

from testkit.sim.model import PREFILL, Ask, Model, tokens
from tests.sim.scenarios.support import (
    ASK,
    PROMPT,
    TIMEOUT_S,
    Gate,
    always,
    each,
    keys_at,
    pair,
    prefill,
)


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
    # Idle ticks grow to a second, and a poll takes two.
    assert TIMEOUT_S <= waited_s <= TIMEOUT_S + 2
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
