"""Each request is told why its hit ended, and counted once under that reason."""

import json

from testkit.sim.model import PREFILL, Ask
from tests.sim.scenarios.support import ASK, PROMPT, always, each, keys_at, pair, total
from vllm_kvpool.store.open import Store

EXPLAIN = {"kvpool_explain": 1}


def counts(engine):
    found = {series: sum(values) for series, values in engine.metrics.items() if values}
    return {s.partition("|")[2]: count for s, count in found.items() if s.startswith("requests|")}


def explained(world, engine, prompt=PROMPT):
    engine.metrics.clear()
    reply = world.serve(engine, Ask(prompt, 3, params=EXPLAIN))
    said = reply.params["kvpool_explain"]
    assert said["local_tokens"] + said["pool_tokens"] == reply.cached
    assert counts(engine) == {said["reason"]: 1}
    return said["local_tokens"], said["pool_tokens"], said["reason"]


def test_a_miss_a_hit_and_a_hit_that_the_engines_own_cache_starts(world):
    first, second = world.start(), world.start(prefix_cache=True)
    assert explained(world, first) == (0, 0, "not_stored")
    assert explained(world, second, PROMPT[:9]) == (0, 8, "complete")
    assert explained(world, second) == (8, 12, "complete")
    assert explained(world, second) == (20, 0, "complete")
    world.store.evict(*keys_at(world, 12))
    assert explained(world, first) == (0, 12, "not_stored")
    assert world.serve(first, ASK).params is None


def test_a_hit_in_the_engines_own_cache_is_complete_only_if_the_pool_has_it(plain_world):
    world, engine = plain_world, plain_world.start(prefix_cache=True)
    private = Ask(PROMPT, params=EXPLAIN | {"kvpool_store": 0})
    world.serve(engine, private)
    said = world.serve(engine, private).params["kvpool_explain"]
    assert said == {"local_tokens": 20, "pool_tokens": 0, "reason": "not_stored"}
    engine.metrics.clear()
    assert (world.serve(engine, ASK).cached, counts(engine)) == (20, {"bypassed": 1})
    assert explained(world, engine) == (20, 0, "complete")


def test_an_explanation_is_logged_with_its_requests_id(plain_world):
    world, engine = plain_world, plain_world.start()
    world.serve(engine, ASK)
    reply = world.serve(engine, Ask(PROMPT, params=EXPLAIN))
    said = json.dumps(reply.params["kvpool_explain"])
    lines = [line for line in world.log if "explains" in line]
    assert lines == [f"kvpool explains request {reply.request.request_id!r}: {said}"]


@each(
    ("fault", "operation", "reason"),
    [
        ("fail", "exists", "store_down"),
        ("hang", "exists", "lookup_timeout"),
        ("fail", "get", "load_failed"),
    ],
)
def test_a_sick_store_is_named(plain_world, fault, operation, reason):
    world, engine = plain_world, plain_world.start()
    world.serve(engine, ASK)
    world.store.fault = always(fault, operation)
    assert explained(world, engine) == (0, 0, reason)


def test_a_hit_that_ends_while_a_tier_is_down_says_so(plain_world, monkeypatch):
    world, engine = plain_world, plain_world.start()
    monkeypatch.setattr(Store, "has_tier_down", True)
    assert explained(world, engine) == (0, 0, "store_down")
    assert explained(world, engine) == (0, 20, "complete")


def test_a_load_that_fails_halfway_counts_what_arrived(plain_world):
    world, engine = plain_world, plain_world.start()
    world.serve(engine, ASK)
    world.store.unreadable.update(keys_at(world, 12))
    assert explained(world, engine) == (0, 12, "load_failed")


def test_an_engine_that_does_not_look_up_says_so(plain_world):
    engine = plain_world.start(options={"enable_lookup": False})
    assert explained(plain_world, engine) == (0, 0, "bypassed")


def test_a_hit_that_is_quicker_to_compute_says_so(plain_world):
    world, engine = plain_world, plain_world.start()
    world.serve(engine, ASK)
    engine.scheduler.connector._scheduler._speeds.tokens_worth_loading = lambda *_: 0
    assert explained(world, engine) == (0, 0, "cheaper_to_compute")


@each("peer", ["first", "last", "pool"])
def test_an_explanation_joins_the_reply_of_the_connector_beside_the_pool(plain_world, peer):
    engine = plain_world.start(role="kv_producer", peer=peer)
    silent = plain_world.serve(engine, Ask(PROMPT[:3], params=PREFILL)).params or {}
    params = plain_world.serve(engine, Ask(PROMPT, params=PREFILL | EXPLAIN)).params
    assert params.keys() == {*silent, "kvpool_explain"}


def test_a_time_to_live_on_a_store_that_has_none_stores_nothing_and_nobody_waits(plain_world):
    world = plain_world
    producer, consumer = pair(world)
    reply = world.serve(producer, Ask(PROMPT, params=PREFILL | {"kvpool_ttl_s": 60}))
    assert world.serve(consumer, Ask(PROMPT, 3, params=reply.params)).cached == 0
    assert not world.store.puts
    assert total(producer, "dropped_saves|no_expiry") == 1
    assert not consumer.metrics["handoff_wait_seconds|timeout"]
