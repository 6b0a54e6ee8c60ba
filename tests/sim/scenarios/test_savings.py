"""The time that the pool says it has saved, beside the simulation's own clock."""

import pytest

from testkit.sim.model import Ask, tokens
from tests.sim.scenarios.queue.support import fill_pool
from tests.sim.scenarios.queue.test_slow_store import ENGINE, LONG, STEP_S, slow_down, timed
from tests.sim.scenarios.support import total

AS_LONG = Ask(tokens(1, 61), params={"kvpool_store": False})


def lines(world):
    return [line.removeprefix("kvpool has served ") for line in world.log if "has served" in line]


def start(world, load_s, **setup):
    fill_pool(world, [LONG])
    engine = world.start(**ENGINE, **setup)
    slow_down(world, load_s)
    return engine


@pytest.mark.parametrize("load_s", [0.01, 0.8])
def test_a_hit_saves_the_time_of_a_miss_less_its_own(plain_world, load_s):
    world = plain_world
    engine = start(world, load_s)
    miss_s, _ = timed(world, engine, AS_LONG)
    assert lines(world) == []
    hit_s, cached = timed(world, engine)
    saved_s = total(engine, "saved_seconds")
    assert cached == 60
    assert saved_s == pytest.approx(miss_s - hit_s, abs=3 * STEP_S)  # the steps around a load
    assert lines(world) == [f"60 tokens since start-up, which saved about {saved_s:.2g} s"]


def test_a_hit_in_the_engines_own_cache_is_not_the_pools(plain_world):
    world = plain_world
    engine = world.start(prefix_cache=True)
    assert [world.serve(engine, LONG).cached for _ in range(2)] == [0, 60]
    assert (lines(world), total(engine, "saved_seconds")) == ([], 0)


def test_no_time_is_claimed_until_a_prompt_of_similar_length_is_computed(plain_world):
    world = plain_world
    engine = start(world, 0.01)
    timed(world, engine, Ask(tokens(2, 5)))
    assert timed(world, engine)[1] == 60
    assert total(engine, "saved_seconds") == 0
    assert "the time saved is unknown" in lines(world)[0]
    world.sleep(60)
    timed(world, engine, AS_LONG)
    assert total(engine, "saved_seconds") > 1
    assert lines(world)[1].startswith("60 tokens since start-up, which saved about 1.")


def test_a_slow_store_saves_nothing_and_its_cost_comes_off_later_hits(plain_world):
    world = plain_world
    engine = start(world, 4)
    timed(world, engine, AS_LONG)
    assert timed(world, engine)[1] == 60
    assert lines(world) == ["60 tokens since start-up, which was no quicker than computing them"]
    slow_down(world, 0.01)
    assert timed(world, engine)[1] == 60
    assert total(engine, "saved_seconds") == 0
    assert timed(world, engine)[1] == timed(world, engine)[1] == 60
    assert 0 < total(engine, "saved_seconds") < 3


def test_the_log_has_a_line_a_minute_at_most(plain_world):
    world = plain_world
    engine = start(world, 0.01)
    assert [timed(world, engine)[1] for _ in range(5)] == [60] * 5
    world.sleep(60)
    timed(world, engine)
    assert [line.split()[0] for line in lines(world)] == ["60", "300"]
