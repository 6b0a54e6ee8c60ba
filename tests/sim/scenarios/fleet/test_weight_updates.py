"""Weights that change in a running engine, through the calls that vLLM makes of its engine core.

Every KV word depends on the weights, so a hit across versions fails the simulation's own checks.
"""

from dataclasses import replace

from testkit.sim.engine import host
from testkit.sim.model import Ask, Model, tokens
from tests.sim.scenarios.fleet.training import hits, pause, write_weights
from tests.sim.scenarios.support import ASK, PROMPT, Gate, each, pair, prefill

VERSIONED = {"on_reset": "weight_version"}


def set_version(engine, version):
    if host.MINOR >= 27:
        engine.core.set_weight_version(version)
        assert engine.core.get_weight_version() == version
    else:
        engine.core.collective_rpc("kvpool_set_weight_version", args=(version,))


def update(world, engine, version):
    pause(world, engine)
    write_weights(engine)
    set_version(engine, version)
    engine.core.resume_scheduler()


def test_a_fleet_shares_within_a_version_and_never_across(world):
    first, second = world.start(options=VERSIONED), world.start(options=VERSIONED)
    assert hits(world, first, second, world.start()) == [0, 20, 20]
    for version in ("step 1", "step \ud800"):
        update(world, first, version)
        assert hits(world, first, first, second) == [0, 20, 20]
        other = Ask(tokens(len(world.store.puts), 22))
        assert hits(world, second, first, ask=other) == [0, 0]
        update(world, second, version)
        assert hits(world, second) == hits(world, second, ask=other) == [20]


def test_a_pause_or_the_same_version_again_keeps_the_pool_and_the_engines_own_cache(plain_world):
    world = plain_world
    engine = world.start(options=VERSIONED, prefix_cache=True)
    update(world, engine, "1")
    assert hits(world, engine) == [0]
    set_version(engine, "1")
    engine.core.collective_rpc("compute_weight_checksums")
    assert hits(world, engine) == [20]
    assert not engine.metrics["loaded_tokens"]
    pause(world, engine)
    engine.core.resume_scheduler()
    assert hits(world, engine) == engine.metrics["loaded_tokens"] == [20]


@each("calls", [["start_weight_update"], ["reload_weights"], ["update_weights_from_ipc"]])
def test_new_weights_neither_load_nor_save_until_they_have_a_version(plain_world, calls):
    world = plain_world
    engine, old = world.start(options=VERSIONED), world.start(options=VERSIONED)
    assert hits(world, old) == [0]
    num_puts = world.store.puts.total()
    write_weights(engine, calls)
    assert hits(world, engine, engine) == [0, 0]
    assert world.store.puts.total() == num_puts
    assert "kvpool_set_weight_version" in world.log[-1]
    engine.core.collective_rpc("kvpool_set_weight_version", kwargs={"weight_version": "1"})
    assert hits(world, engine, engine, old) == [0, 20, 20]


@each("shape", ["gqa", "sliding", "recurrent"])
@each("overlap", [False, True])
def test_no_kv_from_before_an_update_with_no_pause_is_used_or_saved(world, shape, overlap):
    """A request is part-way through its prompt, and goes on caching blocks in the engine."""
    setup = {"options": VERSIONED | {"save_decode_cache": True}, "prefix_cache": True}
    engine = world.start(Model(shape), chunk=8, overlap=overlap, **setup)
    other = world.start(Model(shape), **setup)
    cached, long = Ask(tokens(1, 22)), Ask(tokens(0, 42), 12)
    world.serve(engine, cached)
    spanning = engine.add(long)
    world.until(lambda: spanning.request.num_computed_tokens >= 16)
    for each_engine in (engine, other):
        write_weights(each_engine)
        set_version(each_engine, "1")
    world.settle()
    assert spanning.ended == "answered"
    assert hits(world, other, ask=Ask(long.prompt, params={"kvpool_store": False})) == [0]
    assert hits(world, engine, other, ask=cached) == [0, 20]
    # This caches the prompt's first blocks anew, which lead to those of the spanning request.
    assert hits(world, engine, ask=Ask(long.prompt[:25])) == [0]
    assert hits(world, engine, ask=long) == [24]


def test_a_request_that_loads_across_an_update_saves_nothing_and_shares_nothing(world):
    engine = world.start(options=VERSIONED, prefix_cache=True)
    world.serve(world.start(), ASK)
    longer = Ask(PROMPT + tokens(1, 12))
    gate, loading = Gate(world, "get"), engine.add(longer)
    world.until(lambda: gate.waiting)
    write_weights(engine)
    set_version(engine, "1")
    num_puts = world.store.puts.total()
    gate.opened.update(engine.ranks)
    world.settle()
    assert (loading.cached, world.store.puts.total()) == (20, num_puts)
    assert hits(world, engine, ask=longer) == [0]


def test_a_request_that_a_pause_kept_is_computed_again_and_saved_under_the_new_version(world):
    engine, other = world.start(options=VERSIONED), world.start(options=VERSIONED)
    kept = engine.add(replace(ASK, length=12))
    world.until(lambda: kept.tokens)
    update(world, engine, "1")
    update(world, other, "1")
    world.settle()
    assert hits(world, other) == [20]


def test_an_image_that_the_old_weights_encoded_is_not_saved(plain_world):
    world = plain_world
    engine = world.start(options=VERSIONED)
    old, new = (replace(ASK, image=(name * 64, 8, 3)) for name in "ab")
    world.serve(engine, old)
    write_weights(engine)
    set_version(engine, "1")
    assert hits(world, engine, engine, ask=old) == [0, 0]
    assert hits(world, engine, engine, ask=new) == [0, 20]
    update(world, engine, "2")  # whose pause empties the encoder's cache
    assert hits(world, engine, engine, ask=old) == [0, 20]


@each("on_reset", ["isolate", "keep"])
def test_under_any_policy_a_new_version_ends_the_hits_on_old_kv(plain_world, on_reset):
    world = plain_world
    engines = [world.start(options={"on_reset": on_reset}, prefix_cache=True) for _ in range(2)]
    assert hits(world, *engines) == [0, 20]
    for engine in engines:
        write_weights(engine, calls=["a_method_that_the_pool_does_not_know"])
        set_version(engine, "1")
    assert hits(world, *engines) == [0, 20]


def test_both_pools_of_a_multi_connector_hear_of_a_version(plain_world):
    world = plain_world
    engine = world.start(options=VERSIONED, peer="pool")
    assert hits(world, engine) == [0]
    write_weights(engine, calls=[])
    engine.core.collective_rpc("kvpool_set_weight_version", args=("1",))
    assert hits(world, engine, engine) == [0, 20]


def test_a_decoder_loads_only_from_a_prefiller_of_its_own_version(plain_world):
    world = plain_world
    producer, consumer = pair(world, Model(), {"options": VERSIONED}, {"options": VERSIONED})
    update(world, producer, "1")
    assert world.serve(consumer, prefill(world, producer)).cached == 0
    assert len(consumer.metrics["handoff_wait_seconds|fingerprint"]) == 1
    update(world, consumer, "1")
    assert world.serve(consumer, prefill(world, producer, tokens(1, 22))).cached == 21


def test_an_engine_saves_no_kv_of_its_old_weights_from_its_own_cache(plain_world):
    world, engine = plain_world, plain_world.start(prefix_cache=True)
    assert hits(world, engine) == [0]
    write_weights(engine)
    assert hits(world, engine) == [0]
    engine.core.reset_prefix_cache()
    assert hits(world, engine) == engine.metrics["loaded_tokens"] == [20]


@each("on_reset", ["weight_version", "keep"])
def test_nothing_is_saved_from_a_deep_sleep_until_the_weights_are_back(plain_world, on_reset):
    world = plain_world
    engine = world.start(options={"on_reset": on_reset}, prefix_cache=True)
    engine.core.sleep(1)
    engine.core.wake_up()
    assert hits(world, engine, ask=Ask(tokens(1, 22))) == [0]
    assert (num_puts := world.store.puts.total())

    engine.core.sleep(2)
    engine.weights += 1  # whatever the memory holds after it wakes
    early = engine.add(ASK)
    engine.core.wake_up()
    world.settle()
    assert (early.ended, world.store.puts.total()) == ("answered", num_puts)

    engine.core.collective_rpc("reload_weights")
    engine.weights -= 1
    set_version(engine, "default")
    assert hits(world, engine) == [0]
    assert world.store.puts.total() > num_puts


@each(("options", "reason"), [({}, "isolated"), (VERSIONED, "no_weight_version")])
@each("fields", [{"kvpool_explain": 1}, {"kvpool_op": "lookup"}, {"kvpool_op": "forget"}])
def test_a_miss_after_an_update_names_the_update(plain_world, options, reason, fields):
    world, engine = plain_world, plain_world.start(options=options)
    assert hits(world, engine, engine, ask=Ask(PROMPT, salt="own")) == [0, 20]
    pause(world, engine)
    write_weights(engine)
    engine.core.resume_scheduler()
    ask = Ask(PROMPT, 0 if "kvpool_op" in fields else 1, salt="own", params=fields)
    said = world.serve(engine, ask).params["kvpool_explain"]
    assert said == {"local_tokens": 0, "pool_tokens": 0, "reason": reason}
