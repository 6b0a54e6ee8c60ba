"""The engine's own prefix cache gives no hit on what has expired or was erased."""

import gc

from testkit.sim.model import Ask, Model, tokens
from tests.sim.scenarios.support import ASK, HYBRIDS, PROMPT, always, each, hit, total

FOR_A_MINUTE = Ask(PROMPT, 3, params={"kvpool_ttl_s": 60})
ALICE, BOB = Ask(PROMPT, 3, salt="alice"), Ask(PROMPT, 3, salt="bob")
MODELS = [Model(shape) for shape in ("gqa", "recurrent", *HYBRIDS[:2])]
ONLY_LOADS = {"role": "kv_consumer", "options": {"consumer_is_to_load": True}}
IDLE = {"role": "kv_consumer", "peer": "first"}


def start(world, model=Model(), **setup):  # noqa: B008
    return world.start(model, prefix_cache=True, **setup)


def own_hit(world, engine, ask):
    """With an empty pool, so that no other hit counts."""
    world.store.evict(*world.store.sizes)
    return world.serve(engine, ask).cached


def erase(world, salt):
    world.sleep(1)
    world.store.mark(salt)
    world.sleep(0.01)


@each("overlap", [False, True])
@each("model", MODELS, ids=lambda model: model.shape)
def test_blocks_hit_until_their_expiry_and_no_hit_extends_that(plain_world, model, overlap):
    world = plain_world
    world.store.keeps_expiry = True
    engine = start(world, model, overlap=overlap)
    world.serve(engine, FOR_A_MINUTE)
    world.sleep(50)
    assert own_hit(world, engine, ASK) == hit(model)
    world.sleep(10)
    assert own_hit(world, engine, ASK) == 0
    world.sleep(100)
    assert own_hit(world, engine, ASK) == hit(model)


def test_an_expiry_spares_the_blocks_of_an_earlier_request(plain_world):
    world, engine = plain_world, start(plain_world)
    world.serve(engine, Ask(PROMPT[:10]))
    world.serve(engine, FOR_A_MINUTE)
    world.sleep(60)
    assert own_hit(world, engine, ASK) == 8


@each("setup", [{}, ONLY_LOADS, {"tp": 2}])
def test_loaded_blocks_expire_with_their_objects(plain_world, setup):
    world = plain_world
    world.store.keeps_expiry = True
    writer, reader = start(world), start(world, **setup)
    world.serve(writer, FOR_A_MINUTE)
    assert world.serve(reader, ASK).cached == 20
    world.sleep(50)
    assert own_hit(world, reader, ASK) == 20 == total(reader, "loaded_tokens")
    world.sleep(10)
    assert own_hit(world, reader, ASK) == 0


@each("keeps_expiry", [False, True])
@each("model", MODELS, ids=lambda model: model.shape)
def test_an_erasure_ends_one_salts_blocks_and_later_ones_hit(plain_world, model, keeps_expiry):
    world = plain_world
    world.store.keeps_expiry = keeps_expiry
    engine = start(world, model)
    for ask in (ALICE, BOB, ASK):
        world.serve(engine, ask)
    for _ in range(2):
        assert own_hit(world, engine, ALICE) == hit(model)
        erase(world, "alice")
        assert world.serve(engine, ALICE).cached == 0
        assert own_hit(world, engine, BOB) == own_hit(world, engine, ASK) == hit(model)


@each("setup", [ONLY_LOADS, {"role": "kv_producer"}, {"peer": "first"}, {"peer": "last"}])
def test_an_erasure_reaches_each_kind_of_engine_that_has_a_store(plain_world, setup):
    world, engine = plain_world, start(plain_world, **setup)
    world.serve(engine, ALICE)
    assert own_hit(world, engine, ALICE) == 20
    erase(world, "alice")
    assert own_hit(world, engine, ALICE) == 0


def test_a_request_that_runs_through_an_erasure_leaves_nothing_to_hit(plain_world):
    world, engine = plain_world, start(plain_world, chunk=4)
    world.serve(engine, Ask(tokens(1, 5)))
    reply = engine.add(ALICE)
    world.until(lambda: reply.request.num_computed_tokens >= 8)
    erase(world, "alice")
    world.settle()
    assert total(engine, "dropped_saves|erased")
    assert world.serve(engine, ALICE).cached == 0


def test_every_copy_of_a_block_ends(plain_world):
    """The last block of a whole prompt is computed again, and then cached twice."""
    world, engine = plain_world, start(plain_world)
    for _ in range(3):
        world.serve(engine, Ask(PROMPT[:4], 2, salt="alice"))
    erase(world, "alice")
    assert own_hit(world, engine, ALICE) == 0


@each("is_idle", [False, True])
def test_an_engine_that_cannot_read_marks_keeps_salted_blocks_for_a_minute(plain_world, is_idle):
    world, engine = plain_world, start(plain_world, **IDLE if is_idle else {})
    for ask in (ALICE, ASK):
        world.serve(engine, ask)
    world.store.fault = always("fail", "exists")
    assert own_hit(world, engine, ALICE) == 20
    world.sleep(60)
    assert [own_hit(world, engine, ask) for ask in (ALICE, ASK, ALICE)] == [0, 20, 20]


def test_an_idle_connector_ends_expired_blocks(plain_world):
    world, engine = plain_world, start(plain_world, **IDLE)
    world.serve(engine, FOR_A_MINUTE)
    assert own_hit(world, engine, ASK) == 20
    world.sleep(60)
    assert own_hit(world, engine, ASK) == 0


def test_plain_requests_pay_nothing_and_salts_are_forgotten_with_their_blocks(plain_world):
    world, engine = plain_world, start(plain_world, blocks=32)
    own_cache = engine.scheduler.connector._scheduler._own_cache
    for _ in range(2):
        world.serve(engine, ASK)
    assert "get_cached_block" not in vars(engine.pool)
    for number in range(40):
        world.serve(engine, Ask(PROMPT, salt=f"tenant {number}"))
    world.forget()
    gc.collect()
    assert 0 < len(own_cache._salts) < 16


def test_a_time_to_live_of_zero_leaves_nothing_to_hit(plain_world):
    world, engine = plain_world, start(plain_world)
    world.serve(engine, Ask(PROMPT, 3, params={"kvpool_store": False, "kvpool_ttl_s": 0}))
    assert world.serve(engine, ASK).cached == 0
