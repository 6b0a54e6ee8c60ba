"""Prefill and decode through the pool."""

from dataclasses import replace

from testkit.sim.model import PREFILL, Ask, Model, tokens
from tests.sim.scenarios.support import (
    ASK,
    PROMPT,
    Gate,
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


def test_a_decoder_says_that_its_prefiller_has_another_fingerprint(world):
    producer = world.start(Model(weights=1), role="kv_producer")
    consumer = world.start(role="kv_consumer")
    assert world.serve(consumer, prefill(world, producer)).cached == 0
    assert len(consumer.metrics["handoff_wait_seconds|fingerprint"]) == 1
    assert any("the prefiller's fingerprint is" in line for line in world.log)


def test_behind_a_proxy_that_passes_nothing_a_decoder_loads_all_from_a_slow_store(world):
    producer, consumer = pair(world)
    world.store.link_bytes_per_s = 2e4
    for seed in range(5):  # past the number of slow loads after which another engine would compute
        ask = Ask(tokens(seed, 22))
        reply = producer.add(ask)
        world.until(lambda reply=reply: reply.ended)
        assert reply.params is None
        assert world.serve(consumer, ask).cached == 21


def test_a_decoder_computes_at_once_what_was_evicted_after_the_reply(world):
    producer, consumer = pair(world)
    ask = prefill(world, producer)
    world.store.evict(*keys_at(world, 12))
    started = world.loop.now
    assert world.serve(consumer, ask).cached == 12
    assert world.loop.now - started < 1
    assert len(consumer.metrics["handoff_wait_seconds|pool"]) == 1
    assert any("stored KV that this engine does not find" in line for line in world.log)


def test_a_prefiller_saves_again_what_it_loaded_if_the_store_has_lost_it_since(world):
    producer, consumer = pair(world)
    world.serve(producer, Ask(PROMPT[:17]))
    reply = producer.add(Ask(PROMPT, params=PREFILL))
    world.until(lambda: producer.ranks[0].scattered == 4)
    world.store.evict(*world.store.sizes)
    world.until(lambda: reply.ended)
    assert world.serve(consumer, Ask(PROMPT, params=reply.params)).cached == 21


def test_large_hits_leave_a_prefiller_room_to_save_what_it_computes(world):
    producer, consumer = pair(world, producer={"blocks": 48}, consumer={"blocks": 256})
    prompts = [tokens(seed, 42) for seed in range(4)]  # which together fill the prefiller's cache
    for prompt in prompts:
        world.serve(producer, Ask(prompt[:36]))
    gate, replies = Gate(world, "get"), [producer.add(Ask(one, params=PREFILL)) for one in prompts]
    world.until(lambda: len(gate.waiting) == 4)
    gate.opened.update(producer.ranks + consumer.ranks)
    world.settle()
    asks = [Ask(reply.ask.prompt, params=reply.params) for reply in replies]
    assert [world.serve(consumer, ask).cached for ask in asks] == [41] * 4
    assert not producer.metrics["dropped_saves|held_cap"]


@each("role", ["kv_producer", "kv_both"])
@each("prefix_cache", [False, True])
def test_a_shared_tier_gets_a_lost_prefix_again_from_an_engine_whose_own_tier_has_it(
    world, role, prefix_cache
):
    tiers = {"backend": ["memory", "file"]}
    writer = world.start(role=role, options=tiers, prefix_cache=prefix_cache)
    reader = world.start(role="kv_consumer", options=tiers)
    world.serve(writer, Ask(PROMPT[:16] + tokens(1, 5)))
    world.store.evict(*world.store.sizes)
    assert world.serve(writer, Ask(PROMPT)).cached == 16
    assert world.serve(reader, Ask(PROMPT)).cached >= 20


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
