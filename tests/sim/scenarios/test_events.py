"""What a router learns from the KV events, and what the metrics say of tiers."""

from testkit.sim.events import by_block, known
from testkit.sim.model import Ask, Model, tokens
from tests.sim.scenarios.fleet.training import write_weights
from tests.sim.scenarios.support import ASK, HYBRIDS, PROMPT, Gate, always, each, keys_at, total
from vllm_kvpool.ascend_store.scheduler import announced

TIERS = {"backend": ["memory", "file"]}
NO_SAVE = Ask(PROMPT, 3, params={"kvpool_store": False})
OWN = Ask(PROMPT, 3, salt="alice")
ALL = [0, 4, 8, 12, 16]  # the first tokens of the prompt's whole blocks
OTHER = Ask(tokens(9, 2))  # an engine publishes only when it steps


def starts(engine, reply, media=("CPU", "STORAGE")):
    """By medium, where the blocks of this request start that a router now counts on."""
    hashes = [int.from_bytes(each[-8:], "big") for each in reply.request.block_hashes]
    found = {
        medium: [4 * index for index, each in enumerate(hashes) if (0, each) in blocks]
        for medium, blocks in known(engine.events).items()
    }
    return {medium: blocks for medium, blocks in found.items() if blocks and medium in media}


def start_operation(engine, name, **fields):
    return engine.add(Ask(PROMPT, 0, salt=OWN.salt, params={"kvpool_op": name, **fields}))


def pool_of(engine):
    return engine.scheduler.connector._scheduler


def test_events_come_once_every_rank_has_stored(world):
    engine, gate = world.start(tp=2, pp=2, events=True), Gate(world, "put")
    reply = engine.add(ASK)
    for rank in engine.ranks:
        world.tick(6)
        assert not engine.events
        gate.opened.add(rank)
    world.settle()
    assert starts(engine, reply) == {"STORAGE": ALL}


def test_a_save_that_fails_on_one_rank_makes_no_event(world):
    engine = world.start(tp=2, events=True)
    world.store.fault = lambda operation, _, rank: operation == "put" and rank.tp_rank and "fail"
    world.serve(engine, ASK)
    assert world.store.puts
    assert not engine.events


@each(("shape", "drafts"), [("gqa", "mtp"), *((shape, None) for shape in ("gqa", *HYBRIDS))])
def test_but_for_its_medium_an_event_is_the_engines_own(plain_world, shape, drafts):
    world, model = plain_world, Model(shape, speculation=drafts)
    engine = world.start(model, events=True, prefix_cache=True, chunk=8, options=TIERS)
    for kind in ({}, {"salt": "a tenant"}, {"lora": "a"}, {"image": ("ab" * 32, 6, 9)}):
        engine.events.clear()
        world.serve(engine, Ask(tokens(len(repr(kind)), 22), **kind))
        own, cpu, storage = (by_block(engine.events, each) for each in ("GPU", "CPU", "STORAGE"))
        assert cpu == storage
        assert len(both := cpu.keys() & own.keys()) >= 4
        assert {block: cpu[block] for block in both} == {block: own[block] for block in both}
        assert cpu.keys() == own.keys() or model != Model()


@each("shape", ["gqa", "mla"])
def test_a_load_publishes_what_it_finds_and_what_it_brings_nearer(plain_world, shape):
    world = plain_world
    world.serve(world.start(Model(shape)), ASK)
    engine = world.start(Model(shape), tp=2, events=True, options=TIERS)
    assert (reply := world.serve(engine, NO_SAVE)).cached == 20
    # Replicas read through the first tier, so no rank sees all of the second.
    assert starts(engine, reply)["CPU"] == ALL
    assert starts(engine, reply).get("STORAGE") == ALL or shape == "mla"
    num_events = len(engine.events)
    assert world.serve(engine, NO_SAVE).cached == 20
    assert len(engine.events) == num_events


@each("is_written_here", [False, True])
def test_a_tier_that_takes_nothing_is_not_named(plain_world, is_written_here):
    world = plain_world
    engine = world.start(events=True, options=TIERS)
    engine.own_store.fault = always("full", "put")
    world.serve(engine if is_written_here else world.start(), ASK)
    assert (reply := world.serve(engine, ASK)).cached == 20
    assert starts(engine, reply) == {"STORAGE": ALL}


def test_a_block_that_has_left_only_the_near_tier_is_removed_from_that_one(plain_world):
    world = plain_world
    engine = world.start(events=True, options=TIERS)
    world.serve(engine, ASK)
    engine.own_store.evict(*keys_at(world, 16))
    engine.own_store.fault = always("full", "put")
    assert (reply := world.serve(engine, ASK)).cached == 20
    assert starts(engine, reply) == {"CPU": ALL[:-1], "STORAGE": ALL}


def test_two_tiers_of_one_medium_publish_a_block_once(plain_world):
    engine = plain_world.start(events=True, options={"backend": ["memory", "mooncake"]})
    assert starts(engine, plain_world.serve(engine, ASK)) == {"CPU": ALL}


def test_a_lookup_removes_what_was_evicted_and_a_save_brings_it_back(world):
    engine = world.start(events=True)
    world.serve(engine, ASK)
    world.store.evict(*keys_at(world, 12), *keys_at(world, 16))
    assert (reply := world.serve(engine, NO_SAVE)).cached == 12
    assert starts(engine, reply) == {"STORAGE": ALL[:3]}
    assert starts(engine, world.serve(engine, ASK)) == {"STORAGE": ALL}


def test_a_lookup_that_gets_no_answer_removes_nothing(plain_world):
    engine = plain_world.start(events=True)
    plain_world.serve(engine, ASK)
    plain_world.store.fault = always("fail", "exists")
    assert (reply := plain_world.serve(engine, NO_SAVE)).cached == 0
    assert starts(engine, reply) == {"STORAGE": ALL}
    plain_world.store.fault = always(None)


def test_a_load_removes_a_damaged_block(plain_world):
    world = plain_world
    engine = world.start(tp=2, events=True)
    world.serve(engine, ASK)
    value = world.store.read(key := keys_at(world, 16)[0])
    value[-1] ^= 1
    world.store.replace(key, value)
    reply = world.serve(engine, NO_SAVE)
    assert total(engine, "failed_loads") == 1
    assert starts(engine, reply) == {"STORAGE": ALL[:-1]}


@each("is_written_here", [False, True])
def test_only_the_blocks_with_a_time_to_live_end_with_it(plain_world, is_written_here):
    world = plain_world
    world.store.keeps_expiry = True
    engine = world.start(events=True)
    writer = engine if is_written_here else world.start()
    world.serve(writer, Ask(PROMPT[:9]))
    world.serve(writer, Ask(PROMPT, params={"kvpool_ttl_s": 60}))
    assert (reply := world.serve(engine, NO_SAVE)).cached == 20
    assert starts(engine, reply) == {"STORAGE": ALL}
    world.sleep(61)
    world.serve(engine, OTHER)
    assert starts(engine, reply) == {"STORAGE": ALL[:2]}


def test_new_weights_remove_every_block_and_no_late_save_adds_one(plain_world):
    world = plain_world
    engine = world.start(events=True, options={"on_reset": "weight_version"})
    world.serve(engine, ASK)
    gate, late = Gate(world, "put"), engine.add(Ask(tokens(1, 22)))
    world.until(lambda: late.ended and gate.waiting)
    assert len(known(engine.events)["STORAGE"]) == 5
    write_weights(engine, calls=[])
    engine.core.collective_rpc("kvpool_set_weight_version", args=("1",))
    gate.opened.update(engine.ranks)
    world.serve(engine, OTHER)
    assert not known(engine.events)["STORAGE"]
    assert starts(engine, world.serve(engine, ASK)) == {"STORAGE": ALL}


def test_after_a_reset_has_cleared_the_router_a_hit_is_published_again(plain_world):
    world = plain_world
    engine = world.start(events=True, prefix_cache=True)
    reply = world.serve(engine, ASK)
    assert engine.scheduler.reset_prefix_cache()
    world.serve(engine, OTHER)
    assert starts(engine, reply) == {}
    assert world.serve(engine, ASK).cached == 20
    assert starts(engine, reply) == {"STORAGE": ALL}


@each("fields", [None, {"kvpool_ttl_s": 600}])
def test_what_there_is_no_room_to_remember_is_withdrawn(plain_world, monkeypatch, fields):
    world = plain_world
    world.store.keeps_expiry = True
    monkeypatch.setattr(announced, "MAX_BLOCKS", 8)
    engine = world.start(events=True)
    replies = [world.serve(engine, Ask(tokens(seed, 22), params=fields)) for seed in range(3)]
    expected = [{}, {"STORAGE": ALL[:3]}, {"STORAGE": ALL}]
    assert [starts(engine, reply) for reply in replies] == expected
    assert len(pool_of(engine).events._announced._expiries) <= 8


@each(("from_token", "left"), [(0, []), (10, ALL[:2])])
def test_what_is_forgotten_is_removed_from_every_medium(plain_world, from_token, left):
    world = plain_world
    engine = world.start(tp=2, events=True, prefix_cache=True, options=TIERS)
    reply, of_bob = world.serve(engine, OWN), world.serve(engine, Ask(PROMPT, salt="bob"))
    assert starts(engine, reply) == {"CPU": ALL, "STORAGE": ALL}
    start_operation(engine, "forget", kvpool_from_token=from_token)
    world.settle()
    assert starts(engine, reply) == ({"CPU": left, "STORAGE": left} if left else {})
    assert starts(engine, of_bob) == {"CPU": ALL, "STORAGE": ALL}
    on_device = starts(engine, reply, media=["GPU"]).get("GPU", [])
    assert [start for start in on_device if start in ALL] == left  # one more has the reply's tokens
    assert world.serve(engine, OWN).cached == 4 * len(left)
    assert starts(engine, reply) == {"CPU": ALL, "STORAGE": ALL}


def test_a_removal_is_published_though_its_client_has_gone(world):
    engine = world.start(tp=2, events=True)
    reply = world.serve(engine, OWN)
    gate, forget = Gate(world, "remove"), start_operation(engine, "forget")
    world.until(lambda: gate.waiting)
    engine.abort(forget)
    assert starts(engine, reply) == {"STORAGE": ALL}
    gate.opened.update(engine.ranks)
    world.settle()
    assert (starts(engine, reply), len(world.store.sizes)) == ({}, 0)


def test_a_clients_lookup_removes_what_was_evicted(world):
    engine = world.start(events=True)
    reply = world.serve(engine, OWN)
    world.store.evict(*keys_at(world, 16))
    start_operation(engine, "lookup")
    world.settle()
    assert starts(engine, reply) == {"STORAGE": ALL[:-1]}


@each("fields", [None, {"kvpool_ttl_s": 600}])
def test_a_hit_is_counted_by_the_tiers_that_had_it(plain_world, fields):
    world = plain_world
    world.store.keeps_expiry = True
    engine = world.start(tp=2, options=TIERS)
    for rank in engine.ranks:  # they are built with the engine
        rank.connector._worker._store.tiers[0].backend.keeps_expiry = True
    world.serve(engine, Ask(PROMPT, params=fields))
    engine.own_store.evict(*far_keys(world))
    assert world.serve(engine, ASK).cached == 20
    assert pool_of(engine).sources_of_last_load(20) == {"host": 12, "disk": 8}
    assert pool_of(engine).sources_of_last_load(8) == {"host": 8}
    block_bytes = total(engine, "operation_bytes|get") / 5
    assert total(engine, "tier_loaded_bytes|memory") == 3 * block_bytes > 0
    assert total(engine, "tier_loaded_bytes|file") == 2 * block_bytes


def far_keys(world):
    """Those of the prompt's last two blocks."""
    return [key for key in world.store.sizes if world.oracle.place(key.split("-until-")[0])[3] > 8]


def test_a_single_store_counts_as_one_tier(plain_world):
    engine = plain_world.start()
    assert [plain_world.serve(engine, ASK).cached for _ in range(2)] == [0, 20]
    assert pool_of(engine).sources_of_last_load(20) == {"disk": 20}
    assert total(engine, "tier_loaded_bytes|file") == total(engine, "operation_bytes|get") > 0
