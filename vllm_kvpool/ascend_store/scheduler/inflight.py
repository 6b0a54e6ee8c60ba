"""Jobs from their start until every rank has reported, and the blocks that saves hold."""

import itertools
from collections.abc import Sequence
from typing import NamedTuple

from vllm_kvpool import runtime
from vllm_kvpool.ascend_store.messages import AdapterVote, Plan
from vllm_kvpool.ascend_store.scheduler.cursor import SaveCursor
from vllm_kvpool.ascend_store.scheduler.events import Events
from vllm_kvpool.ascend_store.scheduler.held_blocks import HeldBlocks
from vllm_kvpool.ascend_store.scheduler.request.explanation import Explanation
from vllm_kvpool.ascend_store.scheduler.speeds import Speeds
from vllm_kvpool.host.kv_cache import KVCache
from vllm_kvpool.store.jobs import LoadJob, RemoveJob, Result, SaveJob, first_failure
from vllm_kvpool.store.notes import Notes
from vllm_kvpool.telemetry.metrics import Metric, Recorder

QUICK_SAVE_S = 0.25  # a save that is younger than this is expected to end soon


class _Load(NamedTuple):
    job: LoadJob
    cursor: SaveCursor | None
    num_tokens: int
    explanation: Explanation | None


class _Save(NamedTuple):
    job: SaveJob
    cursor: SaveCursor
    started_at: float


class InflightJobs:
    """The jobs that some rank has yet to report. Each save holds its blocks until then.

    A load's blocks need no hold, since vLLM keeps them until every rank has finished the load.
    """

    def __init__(
        self,
        cache: KVCache,
        num_ranks: int,
        speeds: Speeds,
        recorder: Recorder,
        events: Events,
    ) -> None:
        self.held_blocks = HeldBlocks(cache.block_pool)
        self._cache = cache
        self._num_ranks = num_ranks
        self._speeds = speeds
        self._recorder = recorder
        self._events = events
        self._job_ids = itertools.count()
        self._results: dict[int, list[Result]] = {}  # by job id, of the ranks so far
        self._loads: dict[int, _Load] = {}  # by job id
        self._saves: dict[int, _Save] = {}  # by job id, oldest first
        self._unsent_loads: list[LoadJob] = []
        self._unsent_saves: list[SaveJob] = []
        self._unsent_removals: list[RemoveJob] = []
        self.unsent_votes: list[AdapterVote] = []  # the ranks count them
        self._num_held_recorded = 0

    def __len__(self) -> int:
        return len(self._results)

    def __contains__(self, job_id: int) -> bool:
        return job_id in self._results

    def frees_blocks_soon(self) -> bool:
        """Whether to wait for held blocks instead of preempting. Not behind a slow store."""
        oldest = next(iter(self._saves.values()), None)
        return oldest is not None and runtime.now() - oldest.started_at < QUICK_SAVE_S

    def ends_soon(self) -> bool:
        """Whether no load is in flight, and any saves are expected to end soon."""
        return not self._loads and (not self._saves or self.frees_blocks_soon())

    def new_job_id(self) -> int:
        return next(self._job_ids)

    def start_load(
        self,
        job: LoadJob,
        cursor: SaveCursor | None,
        num_tokens: int,
        explanation: Explanation | None = None,
    ) -> None:
        self._results[job.id] = []
        self._loads[job.id] = _Load(job, cursor, num_tokens, explanation)
        self._unsent_loads.append(job)

    def start_save(self, job: SaveJob, cursor: SaveCursor) -> None:
        self.held_blocks.hold(job.block_ids)
        cursor.on_save_started()
        self._results[job.id] = []
        self._saves[job.id] = _Save(job, cursor, runtime.now())
        self._unsent_saves.append(job)
        self._events.follow(job, cursor.request)

    def start_removal(self, job: RemoveJob) -> Sequence[Result]:
        """Returns the ranks' results, which come in until the job ends."""
        self._results[job.id] = []
        self._unsent_removals.append(job)
        return self._results[job.id]

    def send_with(self, plan: Plan) -> None:
        """Put the jobs that have started since the last plan into this one."""
        plan.loads, self._unsent_loads = self._unsent_loads, []
        plan.saves, self._unsent_saves = self._unsent_saves, []
        plan.removals, self._unsent_removals = self._unsent_removals, []
        plan.adapter_votes, self.unsent_votes = self.unsent_votes, []

    def on_result(self, result: Result) -> None:
        """Count one rank's report. The last rank's ends the job."""
        if load := self._loads.get(result.job_id):
            self._on_load_result(load, result)
        self._results[result.job_id].append(result)
        if len(self._results[result.job_id]) == self._num_ranks:
            self._end(result.job_id)

    def record_held_blocks(self) -> None:
        if self._num_held_recorded != len(self.held_blocks):
            self._num_held_recorded = len(self.held_blocks)
            self._recorder.record(Metric.HELD_BLOCKS, self._num_held_recorded)

    def _on_load_result(self, load: _Load, result: Result) -> None:
        if load.cursor:
            load.cursor.load_notes.add(result.notes)
        if result.failure:
            if load.cursor:
                load.cursor.on_load_failed()
            if load.explanation:
                load.explanation.on_load_failed(result.failure)

    def _end(self, job_id: int) -> None:
        results, notes = self._results.pop(job_id), Notes()
        for result in results:
            notes.add(result.notes)
        notes.record(self._recorder)
        if load := self._loads.pop(job_id, None):
            self._end_load(load, results)
        elif save := self._saves.pop(job_id, None):
            self._end_save(save, results)
        self._events.on_job_ended(job_id, results)

    def _end_load(self, load: _Load, results: Sequence[Result]) -> None:
        slowest = max(results, key=lambda result: result.seconds)
        share_loaded = len(slowest.moved_block_ids) / max(1, len(load.job.block_ids))
        self._speeds.on_load_ended(load.job.notes, load.num_tokens, share_loaded, slowest)
        if first_failure(results):
            self._recorder.record(Metric.FAILED_LOADS, 1)
        else:
            self._recorder.record(Metric.LOADED_TOKENS, load.num_tokens)

    def _end_save(self, save: _Save, results: Sequence[Result]) -> None:
        self.held_blocks.release(save.job.block_ids)
        save.cursor.on_save_ended()
        if failure := first_failure(results):
            save.cursor.on_save_failed()
            self._recorder.record(Metric.DROPPED_SAVES, 1, failure)
        else:
            self._recorder.record(Metric.SAVED_TOKENS, self._num_written_tokens(save.job, results))

    def _num_written_tokens(self, job: SaveJob, results: Sequence[Result]) -> int:
        """Counted in the group that wrote the most, since a window writes only some blocks."""
        written = frozenset().union(*(result.moved_block_ids for result in results))
        most = 0
        for group, blocks in zip(self._cache.groups, job.groups, strict=True):
            num_tokens, size = 0, group.block_size
            for index, block_id in zip(blocks.indexes, blocks.block_ids, strict=True):
                if block_id in written:
                    num_tokens += min(size, job.end_token - index * size)
            most = max(most, num_tokens)
        return most
