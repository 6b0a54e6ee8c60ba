"""Who holds a block during a save, and what each rank's report changes."""

from types import SimpleNamespace

import pytest

from tests.ut.ascend_store.scheduler.engine_cache import FULL, EngineCache
from vllm_kvpool.ascend_store.messages import Plan
from vllm_kvpool.ascend_store.scheduler.events import Events
from vllm_kvpool.ascend_store.scheduler.inflight import InflightJobs
from vllm_kvpool.ascend_store.scheduler.speeds import Speeds
from vllm_kvpool.store.jobs import LoadJob, Result, SaveJob
from vllm_kvpool.telemetry.metrics import Recorder


class TwoRanks:
    def __init__(self):
        self.cache = EngineCache(FULL, num_blocks=16)
        self.recorder = Recorder()
        events = Events(SimpleNamespace(kv_events_config=None), self.cache.view, ["file"], None)
        self.jobs = InflightJobs(self.cache.view, 2, Speeds(self.recorder), self.recorder, events)
        self.cursor = self.cache.running(8)

    def start_save(self):
        groups, end_token = self.cursor.advance(8, self.jobs.held_blocks.room)
        job = SaveJob(self.jobs.new_job_id(), groups, end_token, used_ns=0)
        self.jobs.start_save(job, self.cursor)
        return job


@pytest.fixture
def engine():
    return TwoRanks()


def test_a_save_holds_its_blocks_past_their_request_until_the_last_rank_reports(engine):
    num_free = engine.cache.block_pool.get_num_free_blocks
    job = engine.start_save()
    engine.cache.manager.free(engine.cursor.request)
    result = Result(job.id, None, frozenset(job.block_ids))

    engine.jobs.on_result(result)
    assert (num_free(), engine.jobs.held_blocks.room, len(engine.jobs)) == (13, 6, 1)
    engine.jobs.on_result(result)
    assert (num_free(), engine.jobs.held_blocks.room, len(engine.jobs)) == (15, 8, 0)
    assert engine.recorder.take() == {"saved_tokens": [8]}


def test_a_save_that_fails_on_one_rank_is_dropped_and_frees_its_blocks(engine):
    job = engine.start_save()
    engine.jobs.on_result(Result(job.id, "full"))
    engine.jobs.on_result(Result(job.id, None, frozenset(job.block_ids)))
    assert engine.recorder.take() == {"dropped_saves|full": [1]}
    assert engine.cursor.has_failed
    assert len(engine.jobs.held_blocks) == 0


@pytest.mark.parametrize(
    ("failure", "samples", "num_promised"),
    [(None, {"loaded_tokens": [7]}, 8), ("store", {"failed_loads": [1]}, 0)],
)
def test_a_load_holds_nothing_and_succeeds_only_on_all_ranks(
    engine, failure, samples, num_promised
):
    engine.cursor.on_load_started(range(8))
    engine.jobs.start_load(LoadJob(5, [], 8, 0, request_id="r"), engine.cursor, num_tokens=7)
    assert len(engine.jobs.held_blocks) == 0
    engine.jobs.on_result(Result(5, failure))
    engine.jobs.on_result(Result(5))
    assert engine.recorder.take() == samples
    assert engine.cursor.num_covered_tokens == num_promised


def test_each_job_goes_out_in_exactly_one_plan(engine):
    job = engine.start_save()
    plans = [Plan(""), Plan("")]
    for plan in plans:
        engine.jobs.send_with(plan)
    assert [plan.saves for plan in plans] == [[job], []]
