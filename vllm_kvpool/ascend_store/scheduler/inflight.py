"""Jobs from their start until every rank has reported, and the blocks that saves hold."""

import itertools
from dataclasses import dataclass, field

from vllm_kvpool import runtime
from vllm_kvpool.ascend_store.messages import AdapterVote, Plan
from vllm_kvpool.ascend_store.scheduler.cursor import SaveCursor
from vllm_kvpool.ascend_store.scheduler.events import Events
from vllm_kvpool.ascend_store.scheduler.held_blocks import HeldBlocks
from vllm_kvpool.ascend_store.scheduler.request.explanation import Explanation
from vllm_kvpool.ascend_store.scheduler.speeds import Speeds
from vllm_kvpool.host.kv_cache import KVCache
from vllm_kvpool.store.jobs import LoadJob, Result, SaveJob
from vllm_kvpool.store.notes import Notes
from vllm_kvpool.telemetry.metrics import JobFailure, Metric, Recorder

QUICK_SAVE_S = 0.25  # a save that is younger than this is expected to end soon


@dataclass(slots=True)
class _Load:
    cursor: SaveCursor | None
    num_tokens: int
    num_blocks: int
    lookup_notes: Notes
    num_ranks_left: int
    explanation: Explanation | None
    has_failed: bool = False
    notes: Notes = field(default_factory=Notes)  # of the ranks so far
    slowest: Result | None = None  # of the ranks so far


@dataclass(slots=True)
class _Save:
    job: SaveJob
    cursor: SaveCursor
    started_at: float
    num_ranks_left: int
    failure: JobFailure | None = None  # the first that a rank reported
    notes: Notes = field(default_factory=Notes)
    written_block_ids: set[int] = field(default_factory=set)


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
        self._loads: dict[int, _Load] = {}  # by job id
        self._saves: dict[int, _Save] = {}  # by job id, oldest first
        self._unsent_loads: list[LoadJob] = []
        self._unsent_saves: list[SaveJob] = []
        self.unsent_votes: list[AdapterVote] = []  # the ranks count them
        self._num_held_recorded = 0

    def __len__(self) -> int:
        return len(self._loads) + len(self._saves)

    def frees_blocks_soon(self) -> bool:
        """Whether to wait for held blocks instead of preempting. Not behind a slow store."""
        oldest = next(iter(self._saves.values()), None)
        return oldest is not None and runtime.now() - oldest.started_at < QUICK_SAVE_S

    def ends_soon(self) -> bool:
        """Whether all jobs are saves that are expected to end soon."""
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
        num_blocks = len(job.block_ids)
        self._loads[job.id] = _Load(
            cursor, num_tokens, num_blocks, job.notes, self._num_ranks, explanation
        )
        self._unsent_loads.append(job)

    def start_save(self, job: SaveJob, cursor: SaveCursor) -> None:
        self.held_blocks.hold(job.block_ids)
        cursor.on_save_started()
        self._saves[job.id] = _Save(job, cursor, runtime.now(), self._num_ranks)
        self._unsent_saves.append(job)
        self._events.follow(job, cursor.request)

    def send_with(self, plan: Plan) -> None:
        """Put the jobs that have started since the last plan into this one."""
        plan.loads, self._unsent_loads = self._unsent_loads, []
        plan.saves, self._unsent_saves = self._unsent_saves, []
        plan.adapter_votes, self.unsent_votes = self.unsent_votes, []

    def on_result(self, result: Result) -> None:
        """Count one rank's report. The last rank's ends the job."""
        job = self._loads.get(result.job_id) or self._saves[result.job_id]
        job.notes.add(result.notes)
        if job.num_ranks_left == 1:
            job.notes.record(self._recorder)
        if isinstance(job, _Load):
            self._on_load_result(job, result)
        else:
            self._on_save_result(job, result)

    def record_held_blocks(self) -> None:
        if self._num_held_recorded != len(self.held_blocks):
            self._num_held_recorded = len(self.held_blocks)
            self._recorder.record(Metric.HELD_BLOCKS, self._num_held_recorded)

    def _on_load_result(self, load: _Load, result: Result) -> None:
        if load.cursor:
            load.cursor.load_notes.add(result.notes)
        if result.failure:
            load.has_failed = True
            if load.cursor:
                load.cursor.on_load_failed()
            if load.explanation:
                load.explanation.on_load_failed(result.failure)
        if load.slowest is None or result.seconds > load.slowest.seconds:
            load.slowest = result
        load.num_ranks_left -= 1
        if load.num_ranks_left:
            return
        del self._loads[result.job_id]
        slowest = load.slowest
        share_loaded = len(slowest.moved_block_ids) / max(1, load.num_blocks)
        self._speeds.on_load_ended(load.lookup_notes, load.num_tokens, share_loaded, slowest)
        if load.has_failed:
            self._recorder.record(Metric.FAILED_LOADS, 1)
        else:
            self._recorder.record(Metric.LOADED_TOKENS, load.num_tokens)

    def _on_save_result(self, save: _Save, result: Result) -> None:
        save.failure = save.failure or result.failure
        save.written_block_ids |= result.moved_block_ids
        save.num_ranks_left -= 1
        if save.num_ranks_left:
            return
        del self._saves[result.job_id]
        self.held_blocks.release(save.job.block_ids)
        save.cursor.on_save_ended()
        if save.failure:
            save.cursor.on_save_failed()
            self._recorder.record(Metric.DROPPED_SAVES, 1, save.failure)
            return
        self._recorder.record(Metric.SAVED_TOKENS, self._num_written_tokens(save))

    def _num_written_tokens(self, save: _Save) -> int:
        """Counted in the group that wrote the most, since a window writes only some blocks."""
        most = 0
        for group, blocks in zip(self._cache.groups, save.job.groups, strict=True):
            num_tokens, size = 0, group.block_size
            for index, block_id in zip(blocks.indexes, blocks.block_ids, strict=True):
                if block_id in save.written_block_ids:
                    num_tokens += min(size, save.job.end_token - index * size)
            most = max(most, num_tokens)
        return most
