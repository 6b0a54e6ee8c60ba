"""KV events, and requests that ask not to be stored."""

from testkit.sim.model import PREFILL, Ask
from tests.sim.scenarios.support import ASK, DECODE_SAVES, PROMPT, Gate, pair


def test_kv_events_come_once_every_rank_has_stored(world):
    engine, gate = world.start(tp=2, pp=2, events=True), Gate(world, "put")
    reply = engine.add(ASK)
    for rank in engine.ranks:
        world.tick(6)
        assert not engine.events
        gate.opened.add(rank)
    world.settle()
    assert tuple(token for event in engine.events for token in event.token_ids) == PROMPT[:20]
    hashes = [event.block_hashes[0] for event in engine.events]
    assert [event.parent_block_hash for event in engine.events] == [None, *hashes[:-1]]
    assert hashes == [int.from_bytes(h[-8:], "big") for h in reply.request.block_hashes[:5]]


def test_a_save_that_fails_on_one_rank_makes_no_event(world):
    engine = world.start(tp=2, events=True)
    world.store.fault = lambda operation, _, rank: operation == "put" and rank.tp_rank and "fail"
    world.serve(engine, ASK)
    assert world.store.puts
    assert not engine.events


def test_a_private_request_is_never_stored_and_still_hits(world):
    engine = world.start(events=True, options=DECODE_SAVES | {"discard_partial_chunks": False})
    private = Ask(PROMPT, 12, params={"kvpool_store": False})
    world.serve(engine, private)
    assert not world.store.puts
    assert not engine.events
    world.serve(engine, Ask(PROMPT[:8]))
    assert world.serve(engine, private).cached == 8


def test_a_private_request_stays_private_on_the_decoder(world):
    producer, consumer = pair(world, consumer={"options": DECODE_SAVES})
    reply = world.serve(producer, Ask(PROMPT, params=PREFILL | {"kvpool_store": False}))
    assert world.serve(consumer, Ask(PROMPT, 12, params=reply.params)).cached == 0
    assert not world.store.puts
    assert not consumer.metrics["handoff_wait_seconds|timeout"]
