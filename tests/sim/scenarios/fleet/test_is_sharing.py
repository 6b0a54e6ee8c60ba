"""The gauge says 1 exactly while another engine can hit what this one saves."""

from testkit.sim.model import Ask, tokens
from tests.sim.scenarios.fleet.test_weight_updates import VERSIONED, set_version
from tests.sim.scenarios.fleet.training import hits, write_weights
from tests.sim.scenarios.support import always
from vllm_kvpool.host import fingerprint
from vllm_kvpool.host.fingerprint.checkpoint import unknown
from vllm_kvpool.host.weights import live


def shares(world, engine, other):
    """The gauge, once a new prompt has borne it out."""
    ask = Ask(tokens(len(engine.replies), 22))
    _, cached = hits(world, engine, other, ask=ask)
    assert engine.metrics["is_sharing"][-1] == bool(cached)
    return bool(cached)


def test_weights_with_no_version_are_not_shared(plain_world):
    world = plain_world
    pair = world.start(options=VERSIONED), world.start(options=VERSIONED)
    assert shares(world, *pair)
    for engine in pair:
        write_weights(engine)
    assert not shares(world, *pair)
    for engine in pair:
        set_version(engine, "1")
    assert shares(world, *pair)


def test_nothing_is_shared_after_a_sleep_that_discards_the_weights(plain_world):
    world = plain_world
    engine, other = world.start(options=VERSIONED), world.start(options=VERSIONED)
    engine.core.sleep(2)
    engine.core.wake_up()
    assert not shares(world, engine, other)


def test_new_weights_are_shared_unless_the_ranks_cannot_read_them(plain_world, monkeypatch):
    def fail(_):
        raise RuntimeError("no copy")

    world = plain_world
    pair = world.start(tp=2), world.start(tp=2)
    for engine in pair:
        write_weights(engine)
    assert shares(world, *pair)
    monkeypatch.setattr(live.LiveDigest, "advance", fail)
    for engine in pair:
        engine.core.reset_prefix_cache()
    assert not shares(world, *pair)


def test_an_engine_that_cannot_read_its_models_code_shares_nothing(plain_world, monkeypatch):
    parts = fingerprint.fingerprint_parts
    monkeypatch.setattr(
        fingerprint, "fingerprint_parts", lambda *args: parts(*args) | {"code": unknown("", "KV")}
    )
    assert not shares(plain_world, plain_world.start(), plain_world.start())


def test_nothing_is_shared_while_the_store_is_down(plain_world):
    world = plain_world
    pair = world.start(), world.start()
    assert shares(world, *pair)
    world.store.fault = always("fail", "exists", "get", "put")
    hits(world, *pair * 3)
    assert not shares(world, *pair)
