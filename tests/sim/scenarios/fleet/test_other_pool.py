"""A decoder stops waiting if its prefiller has another pool, and never if it has the same."""

from dataclasses import replace

import pytest

from testkit.sim.model import Model, tokens
from testkit.sim.store import Store
from tests.sim.scenarios.support import TIMEOUT_S, each, pair, prefill
from vllm_kvpool.transfer.identity.objects import IDENTITY_KEY


@pytest.fixture
def fleet(plain_world):
    plain_world.step_s = 0.1
    return plain_world


def rest(fleet, seconds):
    """An engine reads its identity at its first step."""
    fleet.settle()
    fleet.sleep(seconds)


def apart(fleet, roles=("kv_producer", "kv_consumer"), sealed=False):
    engines = []
    for role in roles:
        fleet.store = Store(fleet.oracle)
        fleet.store.reaches_devices = sealed
        engines.append(fleet.start(Model("mla"), role=role))
    rest(fleet, 2)
    return engines


def results(consumer):
    waits = {name.partition("|")[2]: s for name, s in consumer.metrics.items() if "handoff" in name}
    consumer.metrics.clear()
    return waits


def hand_off_slowly(fleet, producer, consumer, seed, meanwhile=lambda: None):
    """The KV comes three seconds after the decoder has begun to wait. Returns what it loaded.

    With no `consumer`, the decoder is the engine that started last.
    """
    is_due = [False]
    fleet.store.fault = lambda operation, keys, _: (
        operation == "put" and keys[0].startswith("kvp2:") and (lambda: is_due[0])
    )
    ask = prefill(fleet, producer, tokens(seed, 22))
    meanwhile()
    reply = (consumer or fleet.engines[-1]).add(ask)
    fleet.tick(30)
    is_due[0] = True
    fleet.settle()
    return reply.cached


@each("sealed", [False, True])
def test_a_decoder_on_another_pool_computes_at_once_and_says_why(fleet, sealed):
    producer, consumer = apart(fleet, sealed=sealed)
    for seed in range(3):
        assert fleet.serve(consumer, prefill(fleet, producer, tokens(seed, 22))).cached == 0
    waits = results(consumer)
    assert list(waits) == ["pool"]
    assert max(waits["pool"]) < 0.5
    assert sum("the pools differ" in line for line in fleet.log) == 1


def test_engines_with_both_roles_find_out_after_their_first_hand_off(fleet):
    fleet.step_s = None
    producer, consumer = apart(fleet, ("kv_both", "kv_both"))
    assert not fleet.store.backend._values
    for seed, result in enumerate(["timeout", "pool"]):
        fleet.serve(consumer, prefill(fleet, producer, tokens(seed, 22)))
        assert list(results(consumer)) == [result]


def test_a_hint_of_the_release_or_a_store_that_takes_no_identity_means_a_wait(fleet):
    fleet.step_s = None
    producer, consumer = apart(fleet)
    ask = prefill(fleet, producer)
    released = {name: value for name, value in ask.params["kvpool"].items() if name != "pool"}
    fleet.serve(consumer, replace(ask, params={"kvpool": released}))
    fleet.store.evict(IDENTITY_KEY)
    fleet.store.fault = lambda operation, *_: operation == "put" and "full"
    fleet.serve(consumer, ask)
    assert not any(name.startswith("failures") for name in consumer.metrics)
    waits = results(consumer)
    assert list(waits) == ["timeout"]
    assert min(waits["timeout"]) >= TIMEOUT_S


@each("lost", ["the identity", "everything"])
@each("when", ["before the prefill", "before the decoder asks", "before the decoder starts"])
def test_a_store_that_loses_its_identity_costs_no_hand_off(fleet, lost, when):
    producer, consumer = pair(fleet)
    rest(fleet, 60)

    def lose():
        fleet.store.evict(*fleet.store.backend._values if lost == "everything" else [IDENTITY_KEY])

    def lose_and_replace():
        """Another engine gives the store its next identity, and the hint is slow to come."""
        lose()
        fleet.start(role="kv_consumer")
        fleet.tick(20)

    if when == "before the prefill":
        lose()
    meanwhile = (lambda: None) if when == "before the prefill" else lose_and_replace
    decoder = None if when == "before the decoder starts" else consumer
    assert hand_off_slowly(fleet, producer, decoder, 0, meanwhile) == 21
    assert hand_off_slowly(fleet, producer, consumer, 1) == 21


def test_a_running_decoder_does_not_trust_the_prefillers_clock(fleet):
    """It has read the new identity before the hint of an old one arrives, dated in the future."""
    producer, consumer = pair(fleet)
    rest(fleet, 60)
    late = prefill(fleet, producer)
    late.params["kvpool"]["pool"]["read_ms"] += 3_600_000
    fleet.settle()
    fleet.store.evict(*fleet.store.backend._values)
    fleet.sleep(2)
    assert hand_off_slowly(fleet, producer, consumer, 1) == 21
    fleet.step_s = None
    fleet.serve(consumer, late)
    assert "pool" not in results(consumer)


def test_a_store_that_shows_each_engine_another_identity_costs_no_hand_off(fleet):
    """As a plugin might that caches values, since no KV object ever changes."""
    values = fleet.store.backend._values
    producer = fleet.start(role="kv_producer")
    rest(fleet, 1)
    views = {producer: values.pop(IDENTITY_KEY)}
    consumer = fleet.start(role="kv_consumer")
    rest(fleet, 60)
    views[consumer] = values[IDENTITY_KEY]
    assert views[producer] != views[consumer]
    values[IDENTITY_KEY] = views[producer]
    show_other = lambda: values.update({IDENTITY_KEY: views[consumer]})  # noqa: E731
    assert hand_off_slowly(fleet, producer, consumer, 0, show_other) == 21


def test_a_damaged_identity_is_replaced(fleet):
    producer, consumer = apart(fleet)
    values = fleet.store.backend._values
    values[IDENTITY_KEY] = bytes(4096)
    fleet.step_s = None
    for seed in range(5):
        fleet.serve(consumer, prefill(fleet, producer, tokens(seed, 22)))
    assert any(values[IDENTITY_KEY])
    assert results(consumer).keys() == {"timeout", "pool"}


def test_a_forged_claim_names_no_key_of_its_own_and_fails_no_request(fleet):
    producer, consumer = pair(fleet)
    ask = prefill(fleet, producer)
    fleet.settle()
    hint, asked = ask.params["kvpool"], set()
    fleet.store.fault = lambda _, keys, __: asked.update(keys)
    for odd in (None, -1, 2**63, "", [], ["../x"], ["\ud800"], ["0" * 32] * 999, {}):
        for name in hint["pool"]:
            forged = {"kvpool": hint | {"pool": hint["pool"] | {name: odd}}}
            assert fleet.serve(consumer, replace(ask, params=forged)).cached >= 20
    assert all(key.startswith(("kvp2:", "kvpool-mark:any")) for key in asked)  # or a sweep's
