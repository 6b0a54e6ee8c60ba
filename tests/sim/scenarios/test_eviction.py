"""Engines that share a history, and the dates that they give their blocks."""

import os
from collections import defaultdict

import pytest

from testkit.sim import loop, store
from testkit.sim.model import Ask, Model, tokens
from tests.sim.scenarios.support import DECODE_SAVES, each, pair, prefill
from vllm_kvpool.backends import FolderHistory, Record
from vllm_kvpool.eviction.visits import NAME_BYTES, Visit
from vllm_kvpool.transfer.guarded.probe import PROBE_KEY

MODEL = Model(heads=2, block=128, max_tokens=2304)
ROOMY = {"blocks": 64, "chunk": 2304}
SHORT, LONG = tokens(1, 520), tokens(2, 2100)


class SickHistory(FolderHistory):
    fault = None

    def read(self):
        if self.fault == "raise":
            raise OSError("injected history fault")
        if self.fault == "hang":
            loop.wait(lambda: not self.fault)
        return super().read()


class Pool:
    """Gives the simulated store a history in a real folder, and notes the date of each put."""

    def __init__(self, world, folder, monkeypatch):
        self.world, self.folder = world, str(folder)
        self.histories, self.dates = [], {}
        put = store.Client.put

        def noting_put(client, keys, values, used_ns):
            if not keys[0].startswith(PROBE_KEY):
                self.dates.update(zip(keys, used_ns, strict=True))
            return put(client, keys, values, used_ns)

        def open_history(_):
            self.histories.append(SickHistory(self.folder))
            return self.histories[-1]

        monkeypatch.setattr(store.Client, "put", noting_put)
        monkeypatch.setattr(store.Client, "open_history", open_history)

    def visits(self):
        self.world.sleep(2)
        return [Visit.decode(*record) for record in sorted(FolderHistory(self.folder).read())]

    def add_past(self):
        """Another engine has found that short prompts return after 100 s, and long ones never."""
        visits = []
        for seconds_ago in range(1100, 100, -10):
            time_ns = loop.TIME.time_ns() - seconds_ago * 10**9
            short, long = os.urandom(4 * NAME_BYTES), os.urandom(7 * NAME_BYTES)
            visits += [(time_ns, short), (time_ns, long), (time_ns + 100 * 10**9, short)]
        records = [Record(at_ns, Visit(at_ns, names, 0).encode()) for at_ns, names in visits]
        FolderHistory(self.folder).append(records)

    def start(self, **fields):
        engine = self.world.start(MODEL, **ROOMY, **fields)
        self.world.sleep(2)
        self.world.serve(engine, Ask(SHORT[:3], 8))  # in whose steps it reads the past
        return engine

    def bonuses_s(self, engine, ask):
        """Of the blocks that a request saves. All ranks must agree on each."""
        self.dates.clear()
        arrived_ns = loop.TIME.time_ns()
        assert self.world.serve(engine, ask).ended == "answered"
        by_block = defaultdict(set)
        for key, date in self.dates.items():
            by_block[key.rpartition(":")[2]].add(date)
        assert {len(dates) for dates in by_block.values()} == {1}
        return {round((date - arrived_ns) / 1e9) for date in self.dates.values()}


@pytest.fixture
def pool(plain_world, tmp_path, monkeypatch):
    return Pool(plain_world, tmp_path / "history", monkeypatch)


def test_a_new_engine_learns_from_the_past_and_its_ranks_agree(pool):
    pool.add_past()
    engine = pool.start(tp=2, pp=2)
    assert max(pool.bonuses_s(engine, Ask(LONG))) < 0 < min(pool.bonuses_s(engine, Ask(SHORT)))
    assert len(pool.histories) == 1


def test_an_engine_knows_a_prompt_that_only_another_has_seen(pool):
    pool.add_past()
    first, second = pool.start(), pool.start()
    assert min(pool.bonuses_s(first, Ask(SHORT))) > 0
    pool.world.forget()
    pool.world.sleep(3)
    assert max(pool.bonuses_s(second, Ask(SHORT))) < 0  # no prompt has yet come a third time


@each("fault", ["raise", "hang"])
def test_an_engine_with_a_sick_history_serves_at_once_and_gives_no_bonus(pool, fault):
    pool.add_past()
    engine, world = pool.start(), pool.world
    pool.histories[0].fault = fault
    world.sleep(15)
    began = world.loop.now
    assert pool.bonuses_s(engine, Ask(LONG)) == {0}
    assert world.loop.now < began + 1
    pool.histories[0].fault = None
    world.sleep(70)
    assert min(pool.bonuses_s(engine, Ask(SHORT))) > 0


def test_a_local_hit_is_recorded_and_a_private_request_is_not(pool):
    engine = pool.start(prefix_cache=True)
    for params in (None, {"kvpool_store": False}, None):
        pool.world.serve(engine, Ask(SHORT, params=params))
    first, second = pool.visits()
    assert first.names == second.names
    assert (first.num_hit_tokens, second.num_hit_tokens) == (0, 512)


def test_a_preempted_request_is_recorded_once(pool):
    engine, world = pool.start(), pool.world
    reply = engine.add(Ask(SHORT, 20))
    world.until(lambda: reply.tokens)
    engine.scheduler._preempt_request(engine.scheduler.running.pop(), 0.0)
    world.settle()
    assert reply.request.num_preemptions == 1
    assert len(pool.visits()) == 1


def test_a_hand_off_is_recorded_once_and_is_not_dated_early(pool):
    pool.add_past()
    world, num_past = pool.world, len(pool.visits())
    producer, consumer = pair(world, MODEL, ROOMY, ROOMY | {"options": DECODE_SAVES})
    world.sleep(2)
    for engine in (producer, consumer):
        world.serve(engine, Ask(SHORT[:3], 8))
    arrived_ns = loop.TIME.time_ns()
    assert world.serve(consumer, prefill(world, producer, LONG)).cached == len(LONG) - 1
    assert min(pool.dates.values()) > arrived_ns - 10**9
    assert [visit.is_handoff for visit in pool.visits()[num_past:]] == [True]
