"""The prompt, the faults and the steps that many scenarios share."""

import pytest

from testkit.sim.model import PREFILL, Ask, Model, tokens

PROMPT = tokens(0, 22)  # five blocks and two tokens
ASK = Ask(PROMPT, 3)
TIMEOUT_S = 10.0
DECODE_SAVES = {"save_decode_cache": True}
HYBRIDS = ("sliding", "unequal", "recurrent")
each = pytest.mark.parametrize


class Gate:
    """Holds the store's calls of one operation until it opens for their rank."""

    def __init__(self, world, operation):
        self.opened, self.waiting = set(), []

        def fault(called, keys, rank):
            if called == operation:
                self.waiting.append(rank)
                return lambda: rank in self.opened
            return None

        world.store.fault = fault


def always(fault, *operations):
    return lambda operation, *_: fault if operation in operations else None


def total(engine, series):
    return sum(engine.metrics[series])


def keys_at(world, token):
    return [key for key in world.store.sizes if world.oracle.place(key)[3] == token]


def hit(model):
    """Of `PROMPT`, on a full pool."""
    return 16 if model.shape == "unequal" else 20


def pair(world, model=Model(), producer=None, consumer=None):  # noqa: B008
    return (
        world.start(model, role="kv_producer", **producer or {}),
        world.start(model, role="kv_consumer", **consumer or {}),
    )


def prefill(world, producer, prompt=PROMPT):
    """Returns the request for the decoder, as soon as the producer has answered."""
    reply = producer.add(Ask(prompt, params=PREFILL))
    world.until(lambda: reply.ended)
    return Ask(prompt, 3, params=reply.params)
