"""A save stores the right bytes, whatever becomes of its request or its blocks."""

from testkit.sim.model import Ask, Model, tokens
from tests.sim.scenarios.support import ASK, DECODE_SAVES, PROMPT, Gate, each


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
