"""A burst of warm prompts on a store whose lookups take time, at any size."""

from testkit.sim.model import Ask, Model, tokens
from vllm_kvpool.sizes import cdiv


def count_hits(world, *, num_prompts, num_tokens, block, exists_s_per_key):
    """How many of the prompts, which all arrive at once, get their whole hit.

    The engine's own prefix cache is off, so four different prompts stand for any number.
    """
    model = Model(heads=1, block=block, max_tokens=max(64, num_tokens + 8))
    asks = [Ask(tokens(seed, num_tokens + 1)) for seed in range(4)]
    engine = world.start(model, blocks=8 * cdiv(model.max_tokens, block), batch=4, chunk=256)
    for ask in asks:
        world.serve(engine, ask)
    world.store.exists_s_per_key = exists_s_per_key
    world.step_s, world.max_ticks = 0.02, 100 * num_prompts
    replies = [engine.add(asks[number % 4]) for number in range(num_prompts)]
    world.settle()
    return sum(reply.cached == num_tokens for reply in replies)
