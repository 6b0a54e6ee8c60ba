"""What a trainer does to an engine."""

from tests.sim.scenarios.support import ASK


def pause(world, engine, *, clear_cache=True):
    """A served engine steps until the pool's jobs have ended, and only then resets."""
    engine.pause("PAUSED_ALL")
    world.until(lambda: not engine.busy)
    engine.core.pause_scheduler(mode="keep", clear_cache=clear_cache)


def write_weights(
    engine, calls=("start_weight_update", "update_weights", "finish_weight_update"), step=1
):
    """A request that has blocks goes on from the old weights' KV, as it does with no pool."""
    for method in calls:
        engine.core.collective_rpc(method)
    engine.weights += step
    with_blocks = engine.parked() | {request.request_id for request in engine.scheduler.running}
    for name, reply in engine.replies.items():
        if name not in with_blocks:
            reply.states = reply.ask.states(engine.weights)


def hits(world, *engines, ask=ASK):
    return [world.serve(engine, ask).cached for engine in engines]
