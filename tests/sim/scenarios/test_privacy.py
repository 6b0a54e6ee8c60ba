"""Requests that ask not to be stored."""

from testkit.sim.model import PREFILL, Ask
from tests.sim.scenarios.support import DECODE_SAVES, PROMPT, pair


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
