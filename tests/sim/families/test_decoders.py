"""Hand-offs of each kind of family, and decoders that cannot recompute."""

import pytest

from testkit.sim.model import PREFILL, Ask, tokens

PROMPT = tokens(0, 300)
each = pytest.mark.parametrize


def prefill(world, producer, prompt):
    """Returns the request for the decoder, as soon as the producer has answered."""
    reply = producer.add(Ask(prompt, params=PREFILL))
    world.until(lambda: reply.ended)
    return Ask(prompt, 3, params=reply.params)


@each(
    ("family", "scheduler"),
    [
        ("deepseek_v4", "recompute"),
        ("deepseek_v41", "recompute"),
        ("deepseek_v41_replay", "default"),  # with the other, the host turns the replay off
        ("glm_53_flash", "recompute"),
        ("step_5", "dyntra"),
    ],
)
def test_a_hand_off_ends_on_a_boundary_and_nobody_waits_for_more(world, family, scheduler):
    producer = world.start(family, role="kv_producer")
    ranks = {"data_parallel_size": 2} if scheduler == "dyntra" else {}
    consumer = world.start(family, flags=ranks, role="kv_consumer", scheduler=scheduler)
    step = producer.boundary * -(-256 // producer.boundary)
    for seed, length in enumerate((step + 37, 2 * step)):
        world.serve(consumer, prefill(world, producer, tokens(seed, length)))
    assert consumer.metrics["loaded_tokens"] == [step, 2 * step - producer.boundary]
    waits = [name for name in consumer.metrics if "handoff" in name]
    assert waits == ["handoff_wait_seconds|complete"]


@each("loss", [None, "evicted", "damaged", "store down"])
def test_a_decoder_that_cannot_recompute_fails_a_hand_off_that_it_cannot_load(world, loss):
    """Its expert-parallel ranks would hang in a prefill."""
    experts = {"data_parallel_size": 2, "enable_expert_parallel": True}
    producer = world.start("glm_5", role="kv_producer")
    options = {"enable_lookup": True, "on_load_failure": "recompute"}
    decoder = world.start("glm_5", options, experts, role="kv_consumer", scheduler="recompute")
    ask = prefill(world, producer, PROMPT[:257])
    world.settle()
    key = next(iter(world.store.sizes))
    if loss == "evicted":
        world.store.evict(key)
    elif loss == "damaged":
        world.store.replace(key, world.store.read(key)[::-1])
    elif loss:
        world.store.fault = lambda *_: "fail"
    reply = decoder.add(ask)
    world.until(lambda: not decoder.busy)
    assert (reply.ended, reply.cached) == (("failed", None) if loss else ("answered", 256))
    decoder.check_clean()


def test_an_engine_whose_prefill_writes_wrong_kv_saves_none_of_it(world):
    options = {"enable_lookup": True, "save_decode_cache": True}
    decoder = world.start("mla", options, role="kv_consumer", additional={"enable_kv_nz": True})
    world.serve(decoder, Ask(PROMPT))
    assert world.serve(decoder, Ask(PROMPT[:257])).cached == 256  # from its own, wrong blocks
    assert not world.store.sizes
    world.serve(decoder, Ask(PROMPT[:1], 130))  # every step of this one is a decode
    assert len(world.store.sizes) == 1
