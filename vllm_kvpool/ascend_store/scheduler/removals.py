"""The jobs that remove a prompt from the pool, from their start until every rank has reported."""

from dataclasses import dataclass

from vllm_kvpool.ascend_store.messages import Plan
from vllm_kvpool.ascend_store.scheduler.request.identity import Identity
from vllm_kvpool.host.kv_cache import KVCache
from vllm_kvpool.store.jobs import GroupBlocks, RemoveJob, Result
from vllm_kvpool.telemetry.hit_rule import HitRule
from vllm_kvpool.telemetry.metrics import JobFailure


@dataclass(slots=True)
class Removal:
    job: RemoveJob
    num_ranks_left: int
    failure: JobFailure | None = None  # the first that a rank reported


class Removals:
    def __init__(self, cache: KVCache, num_ranks: int) -> None:
        self._cache = cache
        self._num_ranks = num_ranks
        self._open: dict[int, Removal] = {}  # by job id
        self._unsent: list[RemoveJob] = []

    def __len__(self) -> int:
        return len(self._open)

    def __contains__(self, job_id: int) -> bool:
        return job_id in self._open

    def start(self, job_id: int, identity: Identity, rule: HitRule, start_token: int) -> Removal:
        """Of the prompt's blocks that end after that token, and of its tail, which another engine
        may have saved. The result follows the ranks' reports."""
        cache = self._cache
        start_token = max(0, start_token - rule.lookahead)  # draft KV depends on what follows
        end_token = min(identity.prompt_end, identity.num_known_tokens)
        if not rule.allows_tails:
            end_token = cache.align_down(end_token)
        groups = []
        for group in cache.groups if start_token < end_token else ():
            size = group.block_size
            usable = cache.usable_blocks(group, cache.align_down(start_token), end_token)
            indexes = [index for index in usable if (index + 1) * size > start_token]
            hashes = identity.chain.select(size, indexes, end_token)
            groups.append(GroupBlocks(group.number, indexes, [0] * len(indexes), hashes))
        job = RemoveJob(job_id, groups, end_token, 0, identity.adapter, identity.retention)
        self._unsent.append(job)
        self._open[job_id] = Removal(job, self._num_ranks)
        return self._open[job_id]

    def send_with(self, plan: Plan) -> None:
        plan.removals, self._unsent = self._unsent, []

    def on_result(self, result: Result) -> None:
        removal = self._open[result.job_id]
        removal.failure = removal.failure or result.failure
        removal.num_ranks_left -= 1
        if not removal.num_ranks_left:
            del self._open[result.job_id]
