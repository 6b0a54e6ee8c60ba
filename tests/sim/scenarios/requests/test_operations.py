"""A client can ask whether a prompt is stored, and remove it, and neither runs the model."""

from collections import defaultdict
from unittest import mock

from testkit.sim.model import PREFILL, Ask, Model, tokens
from tests.sim.scenarios.support import HYBRIDS, PROMPT, Gate, always, each, hit, keys_at, pair
from vllm_kvpool.host.weights.adapters import Adapters
from vllm_kvpool.sizes import cdiv

LOOKUP, FORGET = {"kvpool_op": "lookup"}, {"kvpool_op": "forget"}
SALT = "alice"
NUM_HEADS = 4
OWN = Ask(PROMPT, 3, salt=SALT)


def send(engine, fields, prompt=PROMPT, salt=SALT, **more):
    return engine.add(Ask(prompt, 0, salt=salt, params=fields, **more))


def said(reply):
    assert (reply.ended, reply.tokens, reply.cached) == ("answered", [], None)
    return tuple(reply.params["kvpool_explain"].values())


def answer(world, engine, fields, **more):
    reply = send(engine, fields, **more)
    world.settle()
    return said(reply)


def test_a_lookup_tells_both_caches_apart_and_moves_nothing(world):
    engine = world.start(prefix_cache=True)
    assert answer(world, engine, LOOKUP) == (0, 0, "not_stored")
    assert not world.store.puts
    world.serve(engine, OWN)
    assert answer(world, engine, LOOKUP) == (20, 20, "complete")
    assert answer(world, engine, LOOKUP, salt="bob") == (0, 0, "not_stored")
    world.store.evict(*keys_at(world, 12))
    num_puts = len(world.store.puts)
    assert answer(world, engine, LOOKUP) == (20, 12, "not_stored")
    assert (len(world.store.puts), len(world.store.gets)) == (num_puts, 0)


@each("shape", ["gqa", "mla", *HYBRIDS])
@each("ranks", [{}, {"tp": 2, "pp": 2}], ids=["one rank", "four"])
def test_a_forgotten_prompt_leaves_both_caches_and_no_other_does(world, shape, ranks):
    model = Model(shape=shape)
    engine = world.start(model, prefix_cache=True, **ranks)
    world.serve(engine, Ask(PROMPT, salt="bob"))
    of_bob = set(world.store.sizes)
    world.serve(engine, OWN)
    assert answer(world, engine, LOOKUP)[1:] == (hit(model), "complete")
    assert answer(world, engine, FORGET) == (0, 0, "not_stored")
    assert set(world.store.sizes) == of_bob
    assert world.serve(engine, OWN).cached == 0
    assert world.serve(engine, Ask(PROMPT, salt="bob")).cached == hit(model)


@each(("from_token", "left"), [(0, 0), (3, 0), (8, 8), (11, 8), (20, 20), (1000, 21)])
def test_the_blocks_before_a_token_stay(plain_world, from_token, left):
    world, options = plain_world, {"discard_partial_chunks": False, "backend": ["memory", "file"]}
    engine = world.start(prefix_cache=True, options=options)
    world.serve(engine, OWN)
    fields = FORGET | {"kvpool_from_token": from_token}
    assert answer(world, engine, fields)[:2] == (min(left, 20), left)
    assert len(engine.own_store.sizes) == len(world.store.sizes) == cdiv(left, 4) * NUM_HEADS
    assert world.serve(engine, OWN).cached == left


def test_a_removal_follows_the_saves_that_are_under_way(world):
    engine, gate = world.start(), Gate(world, "put")
    world.step_s, first = 0.05, engine.add(OWN)
    world.until(lambda: first.ended)
    reply = send(engine, FORGET)
    world.tick(20)
    assert not reply.ended
    gate.opened.update(engine.ranks)
    world.settle()
    assert (said(reply), bool(world.store.puts)) == ((0, 0, "not_stored"), True)
    assert not world.store.sizes


def test_a_removal_has_its_own_time_after_a_save_that_took_all_of_its(plain_world):
    world, engine = plain_world, plain_world.start()
    world.serve(engine, OWN)
    own_keys = set(world.store.sizes)
    world.store.fault = lambda operation, *_: {"put": "hang", "remove": "slow"}.get(operation)
    world.step_s, other = 0.01, engine.add(Ask(tokens(1, 9)))
    world.until(lambda: other.ended)
    assert answer(world, engine, FORGET) == (0, 0, "not_stored")
    assert own_keys.isdisjoint(world.store.sizes)


def test_a_slow_removal_holds_up_no_save(plain_world):
    world, engine = plain_world, plain_world.start()
    world.serve(engine, OWN)
    own_keys, gate = set(world.store.sizes), Gate(world, "remove")
    world.step_s, reply = 0.05, send(engine, FORGET)
    world.until(lambda: gate.waiting)
    engine.add(Ask(tokens(1, 9)))
    world.tick(20)
    assert world.store.sizes.keys() > own_keys
    gate.opened.update(engine.ranks)
    world.settle()
    assert said(reply) == (0, 0, "not_stored")


@each("backend", ["file", ["memory", "file"]], ids=["alone", "as a tier"])
def test_a_removal_is_not_confirmed_while_a_late_put_can_bring_the_prompt_back(
    plain_world, backend
):
    world, engine = plain_world, plain_world.start(options={"backend": backend})
    gate, first = Gate(world, "put"), engine.add(OWN)
    world.until(lambda: first.ended)
    assert answer(world, engine, FORGET)[2] == "store_down"
    gate.opened.update(engine.ranks)
    world.until(lambda: world.store.sizes)
    world.settle()
    assert answer(world, engine, FORGET) == (0, 0, "not_stored")
    assert not world.store.sizes


def test_a_removal_under_an_adapter_that_bypasses_the_pool_does_not_blame_the_store(plain_world):
    world, engine = plain_world, plain_world.start()
    with mock.patch.object(Adapters, "digest", return_value=None):  # as before its first request
        assert answer(world, engine, FORGET, lora="a")[2] == "bypassed"


@each("fault", ["fail", "hang"])
@each("backend", ["file", ["memory", "file"]], ids=["alone", "as a tier"])
def test_a_removal_that_fails_says_so(plain_world, fault, backend):
    world, engine = plain_world, plain_world.start(options={"backend": backend})
    world.serve(engine, OWN)
    world.store.fault = always(fault, "remove")
    assert answer(world, engine, FORGET)[2] == "store_down"


def test_an_operation_does_not_wait_behind_a_full_engine(world):
    engine = world.start(batch=1)
    others = [engine.add(Ask(tokens(seed, 9), 30)) for seed in (1, 2)]
    reply = send(engine, LOOKUP)
    world.until(lambda: reply.ended)
    assert (said(reply), others[0].ended) == ((0, 0, "not_stored"), None)


@each(
    "fields",
    [FORGET, {"kvpool_op": ["lookup"]}, {"kvpool_from_token": 4}, {"kvpool_op": "Lookup"}],
)
def test_a_refused_operation_that_no_frontend_has_stopped_does_nothing(plain_world, fields):
    world, engine = plain_world, plain_world.start()
    world.serve(engine, Ask(PROMPT))
    before, reply = set(world.store.sizes), send(engine, fields, salt=None)
    world.settle()
    assert (reply.ended, reply.params, set(world.store.sizes)) == ("answered", None, before)
    assert engine.metrics["bad_fields|kvpool_op"] == [1]


def test_a_decoder_whose_pool_is_idle_repeats_its_prefillers_answer(world):
    producer, consumer = pair(
        world, producer={"peer": "first"}, consumer={"peer": "first", "prefix_cache": True}
    )
    prefilled = world.serve(producer, Ask(PROMPT, salt=SALT, params=PREFILL))
    world.serve(consumer, Ask(PROMPT, 3, salt=SALT, params=prefilled.params))
    assert answer(world, consumer, LOOKUP) == (20, 0, "bypassed")
    for fields, expected in ((LOOKUP, (0, 20, "complete")), (FORGET, (0, 0, "not_stored"))):
        reply = send(producer, fields | PREFILL)
        world.settle()
        assert answer(world, consumer, fields | reply.params) == said(reply) == expected
    assert answer(world, consumer, LOOKUP) == (0, 0, "bypassed")


def test_both_of_an_engines_pools_forget(plain_world):
    world, engine = plain_world, plain_world.start(peer="pool")
    world.serve(engine, OWN)
    assert answer(world, engine, FORGET) == (0, 0, "not_stored")
    assert world.store.puts and not world.store.sizes


@each("is_aborted", [False, True])
def test_a_data_parallel_client_hears_once_of_an_operations_end(world, is_aborted):
    engine = world.start()
    engine.scheduler.finished_req_ids_dict = defaultdict(set)  # as with several engines
    world.serve(engine, OWN)
    gate, reply = Gate(world, "remove"), send(engine, FORGET)
    world.until(lambda: gate.waiting)
    assert reply.request.request_id not in engine.told_finished
    if is_aborted:
        engine.abort(reply)
    gate.opened.update(engine.ranks)
    world.settle()
    assert engine.told_finished.count(reply.request.request_id) == 1
    assert not world.store.sizes
