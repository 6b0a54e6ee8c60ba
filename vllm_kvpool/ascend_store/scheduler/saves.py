"""Decides when each running request saves: as soon as a step makes a block's KV final."""

import time
from collections.abc import Iterable
from typing import Any, NamedTuple

from vllm_kvpool.ascend_store.engine import versions
from vllm_kvpool.ascend_store.engine.kv_cache import KVCache
from vllm_kvpool.ascend_store.engine.versions import Request
from vllm_kvpool.ascend_store.scheduler.cursor import SaveCursor
from vllm_kvpool.ascend_store.scheduler.inflight import InflightJobs
from vllm_kvpool.ascend_store.scheduler.workers import Workers
from vllm_kvpool.metrics import Metric, Recorder
from vllm_kvpool.transfer.jobs import SaveJob


class _SiblingLoad(NamedTuple):
    request: Request
    num_output_tokens: int  # when the load started
    block_ids: set[int]

    @property
    def is_verified(self) -> bool:
        """vLLM discards the token of a step whose load has failed."""
        return self.request.num_output_tokens > self.num_output_tokens


class SiblingLoads:
    """The loads that sibling connectors make within a step. vLLM puts their blocks in its prefix
    cache at once, although such a load can still fail and leave garbage in them."""

    def __init__(self, cache: KVCache) -> None:
        self._cache = cache
        self._loads: dict[str, _SiblingLoad] = {}  # by request id

    def add(self, request: Request, num_local_tokens: int) -> None:
        block_ids = self._block_ids(request, num_local_tokens)
        self._loads[request.request_id] = _SiblingLoad(
            request, request.num_output_tokens, block_ids
        )

    def forget(self, request_id: str) -> None:
        self._loads.pop(request_id, None)

    def is_verified(self, request_id: str) -> bool:
        return request_id not in self._loads or self._loads[request_id].is_verified

    def has_unverified_block(self, request: Request) -> bool:
        self._loads = {name: load for name, load in self._loads.items() if not load.is_verified}
        block_ids = self._block_ids(request, 0) if self._loads else set()
        return any(not block_ids.isdisjoint(load.block_ids) for load in self._loads.values())

    def _block_ids(self, request: Request, start_token: int) -> set[int]:
        return {
            block.block_id
            for group in self._cache.groups
            for block in self._cache.block_table(group, request.request_id)[
                start_token // group.block_size :
            ]
            if not block.is_null
        }


class Saves:
    """Follows the cursors of the requests that run, and starts their save jobs."""

    def __init__(
        self,
        vllm_config: Any,
        cache: KVCache,
        workers: Workers,
        inflight: InflightJobs,
        recorder: Recorder,
    ) -> None:
        self._cache = cache
        self._workers = workers
        self._inflight = inflight
        self._recorder = recorder
        self._lookahead_tokens = versions.lookahead_tokens(vllm_config)
        self._speculates = vllm_config.speculative_config is not None
        self._followed: dict[str, SaveCursor] = {}  # by request id
        self._pinned_block_ids: dict[str, list[int]] = {}  # the same

    def follow(self, cursor: SaveCursor) -> None:
        """From now on, save the request's blocks as steps make them final."""
        self._followed[cursor.request.request_id] = cursor

    def unfollow(self, request_id: str) -> None:
        self._unpin(request_id)
        self._followed.pop(request_id, None)

    def on_step(self, scheduler_output: Any, new_request_ids: Iterable[str]) -> None:
        """Start the saves whose KV is final once this step has run."""
        for request_id in list(self._pinned_block_ids):
            if self._followed[request_id].request.status.name != "RUNNING":  # it was preempted
                self._unpin(request_id)
        for request_id in [*self._requests_due_to_save(scheduler_output), *new_request_ids]:
            if cursor := self._followed.get(request_id):
                request = cursor.request
                num_new_tokens = scheduler_output.num_scheduled_tokens[request_id]
                step_end = request.num_computed_tokens + num_new_tokens
                # Draft tokens may be taken back, and draft KV depends on the tokens that follow.
                certain_end = request.num_tokens - self._lookahead_tokens
                self._save(cursor, min(step_end, certain_end))
                if certain_end < cursor.due_end <= step_end:
                    self._pin(cursor)

    def _pin(self, cursor: SaveCursor) -> None:
        """The step may pass a boundary with its draft tokens. By the time that this is certain,
        a short window has slid past the blocks that a hit there needs. So hold them now."""
        request_id = cursor.request.request_id
        if request_id in self._pinned_block_ids or not self._cache.short_windows:
            return
        block_ids = cursor.pin_windows()
        if len(block_ids) <= self._inflight.held_blocks.room:
            self._inflight.held_blocks.hold(block_ids)
            self._pinned_block_ids[request_id] = block_ids
        else:
            cursor.unpin_windows()

    def unpin_all(self) -> None:
        for request_id in list(self._pinned_block_ids):
            self._unpin(request_id)

    def _unpin(self, request_id: str) -> None:
        if (block_ids := self._pinned_block_ids.pop(request_id, None)) is not None:
            self._followed[request_id].unpin_windows()
            self._inflight.held_blocks.release(block_ids)

    def _requests_due_to_save(self, scheduler_output: Any) -> list[str]:
        """The running requests that reach their next save. This loop runs for each request in
        each step, so it reads the step's own lists and no request."""
        running = scheduler_output.scheduled_cached_reqs
        num_new_tokens = scheduler_output.num_scheduled_tokens
        followed = self._followed
        return [
            request_id
            for request_id, num_computed_tokens in zip(
                running.req_ids, running.num_computed_tokens, strict=True
            )
            if request_id in followed
            and num_computed_tokens + num_new_tokens[request_id] >= followed[request_id].due_end
        ]

    def note_final_states(
        self, cursor: SaveCursor, num_new_tokens: int, offered: Iterable[versions.BoundaryState]
    ) -> None:
        """A recurrent block is overwritten in place until a step ends on its boundary. Where
        speculation can take tokens back, only vLLM knows which steps do, and it offers those."""
        request = cursor.request
        step_end = request.num_computed_tokens + num_new_tokens
        is_certain = not self._speculates or step_end <= request.num_prompt_tokens
        if is_certain and step_end % self._cache.hash_block_size == 0:
            cursor.on_state_final(step_end)
        for state in offered:
            group = self._cache.all_groups[state.group]
            num_blocks, remainder = divmod(state.num_tokens, group.block_size)
            table = self._cache.block_table(group, request.request_id)
            if not remainder and table[num_blocks - 1].block_id == state.block_id:
                cursor.on_state_final(state.num_tokens)

    def save_rest(self, cursor: SaveCursor) -> None:
        """Start the last saves of a request that has finished, and still has its blocks."""
        request = cursor.request
        num_tokens_without_kv = 1 if request.num_output_tokens else 0  # the last one sampled
        certain_end = request.num_tokens - max(self._lookahead_tokens, num_tokens_without_kv)
        final_end = min(request.num_computed_tokens, certain_end)
        self._save(cursor, final_end)
        if cursor.due_end <= final_end:
            cursor.on_save_failed()
            why_unusable = self._workers.why_unusable(time.monotonic())
            cause = {None: "held_cap", "weights": "weights"}.get(why_unusable, "breaker")
            self._recorder.record(Metric.DROPPED_SAVES, 1, cause)

    def _save(self, cursor: SaveCursor, final_end: int) -> None:
        if self._workers.why_unusable(time.monotonic()):
            return  # hold no block in vain; a later step tries again
        identity = cursor.identity
        while cursor.due_end <= final_end:
            retention = identity.retention
            if retention.pinned_until_ms and cursor.due_end > identity.prompt_end:
                retention = retention._replace(pinned_until_ms=None)  # a pin is for the prompt
            to_save = cursor.advance(final_end, self._inflight.held_blocks.room)
            if to_save is None:  # too many blocks are held; a later step tries again
                return
            if to_save.num_blocks:
                job_id = self._inflight.new_job_id()
                job = SaveJob(
                    job_id,
                    to_save.groups,
                    to_save.end_token,
                    identity.used_ns,
                    identity.adapter,
                    retention,
                    loaded_block_ids=to_save.loaded_block_ids,
                )
                self._inflight.start_save(job, cursor)
            self._unpin(cursor.request.request_id)
