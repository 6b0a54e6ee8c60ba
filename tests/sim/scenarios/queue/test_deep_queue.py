"""Far more requests wait than the engine has slots."""

from statistics import mean

from testkit.sim.model import Ask, tokens
from tests.sim.scenarios.queue.support import PRIVATE, fill_pool
from tests.sim.scenarios.support import each
from vllm_kvpool.host import facts

SLOTS = 4


def cold(count, lengths=(1,)):
    """Their first blocks differ."""
    starts = [(1 + seed % 40, 1 + seed // 40) for seed in range(count)]
    return [
        Ask(start + tokens(0, 7), lengths[seed % len(lengths)], params=PRIVATE)
        for seed, start in enumerate(starts)
    ]


def count_questions(world, engine):
    """How often vLLM asks the connector in each step."""
    connector, counts = engine.scheduler.connector, [0]
    ask = connector.get_num_new_matched_tokens

    def counted(*args):
        counts[-1] += 1
        return ask(*args)

    connector.get_num_new_matched_tokens = counted
    world.after_step = lambda: counts.append(0)
    return counts


@each("is_warm", [False, True])
def test_a_step_asks_about_few_requests_however_many_wait(world, is_warm):
    asks = cold(4) * 25 if is_warm else cold(100, (1, 3))
    if is_warm:
        fill_pool(world, [Ask(ask.prompt) for ask in asks[:4]])
    engine = world.start(batch=SLOTS)
    replies = [engine.add(ask) for ask in asks]
    counts = count_questions(world, engine)
    world.settle()
    assert [reply.cached for reply in replies] == [8 * is_warm] * 100
    goes_through_all = facts.is_batch_job_scheduler(engine.scheduler)  # see AdmissionWindow
    assert max(counts) <= (100 + SLOTS if goes_through_all else 20)


@each("lengths", [(1,), (2, 3, 4, 5, 6)])
def test_cold_requests_with_short_answers_keep_the_slots_in_use(plain_world, lengths):
    world, engine = plain_world, plain_world.start(batch=SLOTS)
    schedule, in_use = engine.scheduler.schedule, []

    def counted(*args, **kwargs):
        output = schedule(*args, **kwargs)
        if engine.scheduler.waiting:
            in_use.append(len(output.num_scheduled_tokens) / SLOTS)
        return output

    engine.scheduler.schedule, world.step_s = counted, 0.02
    for ask in cold(400, lengths):
        engine.add(ask)
    world.settle()
    assert mean(in_use) >= 0.95
