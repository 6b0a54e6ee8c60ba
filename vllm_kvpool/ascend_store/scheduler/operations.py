"""The requests that have `kvpool_op`. They get no blocks, and their reply is an explanation."""

from collections.abc import Generator, Iterator
from dataclasses import dataclass
from typing import Any

from vllm_kvpool.ascend_store.scheduler.events import Events
from vllm_kvpool.ascend_store.scheduler.inflight import InflightJobs
from vllm_kvpool.ascend_store.scheduler.lookup import Lookups
from vllm_kvpool.ascend_store.scheduler.reach import Reach
from vllm_kvpool.ascend_store.scheduler.removals import removal_job
from vllm_kvpool.ascend_store.scheduler.request.explanation import Explanation, why_hit_ended
from vllm_kvpool.ascend_store.scheduler.request.fields import Fields, Intake
from vllm_kvpool.ascend_store.scheduler.request.own_cache import OwnCache
from vllm_kvpool.ascend_store.scheduler.request.tracker import Tracker
from vllm_kvpool.ascend_store.scheduler.weights.checks import WAIT_S
from vllm_kvpool.ascend_store.scheduler.weights.policy import WeightVersions
from vllm_kvpool.ascend_store.scheduler.workers import Workers
from vllm_kvpool.host.facts import Request
from vllm_kvpool.host.frontend.fields import BAD, EXPLAIN, FORGET
from vllm_kvpool.host.kv_cache import KVCache
from vllm_kvpool.host.prefix_cache import PrefixCache
from vllm_kvpool.runtime import Deadline
from vllm_kvpool.store.jobs import first_failure
from vllm_kvpool.telemetry.metrics import Reason

Params = dict[str, Any]  # for a reply's `kv_transfer_params`


@dataclass(slots=True)
class PoolAccess:
    """The parts of the scheduler side that reach the pool. Each `yield` waits for a step."""

    cache: KVCache
    requests: Tracker
    weights: WeightVersions
    workers: Workers
    reach: Reach
    lookups: Lookups
    inflight: InflightJobs
    events: Events

    def look_up(self, request: Request) -> Generator[None, None, tuple[int, Reason]]:
        """The tokens that the pool alone has, and why no more."""
        yield from self._await_keys()
        lookup = self.reach.new_lookup(self.requests.read(request))
        try:
            while not self.lookups.poll(lookup, num_local_tokens=0):
                yield
        finally:  # also if its client has gone
            self.lookups.cancel(lookup)
        self.events.on_lookup_ended(request, lookup)
        num_tokens = lookup.num_hit_tokens
        return num_tokens, why_hit_ended(lookup, num_tokens, self.weights.why_apart)

    def remove(self, request: Request, start_token: int) -> Generator[None, None, Reason | None]:
        """Returns why some of the blocks may be left, if that is so."""
        yield from self._await_keys()
        tracked = self.requests.read(request)
        if (why_unusable := self.workers.why_unusable(tracked.arrived_at)) == "weights":
            return self.weights.why_apart or "bypassed"
        if why_unusable == "worker":
            return "lookup_timeout"
        job_id = self.inflight.new_job_id()
        job = removal_job(job_id, self.cache, tracked.identity, self.reach.rule, start_token)
        results = self.inflight.start_removal(job)
        self.events.follow(job, request)
        while job_id in self.inflight:
            yield
        failure = first_failure(results)
        if failure in ("adapter", "weights"):  # a rank could not name the objects
            return "bypassed"
        return "store_down" if failure else None

    def _await_keys(self) -> Iterator[None]:
        while self.workers.awaits_hellos:
            yield
        deadline = Deadline.after(WAIT_S)  # an engine that sleeps checks no weights
        while self.workers.awaits_weights(is_handoff=False) and not deadline.has_passed:
            yield


class Operations:
    """Moves each operation on once in a step. host/patches/operations.py sends the replies."""

    def __init__(
        self,
        intake: Intake,
        prefix_cache: PrefixCache,
        own_cache: OwnCache,
        pool: PoolAccess | None,
    ) -> None:
        """An idle connector has no `pool`."""
        self._intake = intake
        self._prefix_cache = prefix_cache
        self._own_cache = own_cache
        self._pool = pool
        self._open: dict[str, Generator[None, None, Params]] = {}  # by request id

    def __len__(self) -> int:
        return len(self._open)

    def __contains__(self, request_id: str) -> bool:
        return request_id in self._open

    def start(self, request: Request) -> bool:
        """False for a request that is to run."""
        fields = self._intake.read(request).fields
        if fields.operation:
            self._open[request.request_id] = self._run(request, fields)
        return bool(fields.operation)

    def take_ready(self) -> dict[str, Params]:
        ready = {}
        for request_id, steps in list(self._open.items()):
            try:
                next(steps)
            except StopIteration as end:
                ready[request_id] = end.value
                del self._open[request_id]
        return ready

    def cancel(self, request_id: str) -> None:
        """Its client has gone. A removal that has started goes on."""
        self._open.pop(request_id, None)

    def _run(self, request: Request, fields: Fields) -> Generator[None, None, Params]:
        """`forget` ends with a lookup too, which shows what is left."""
        if fields.operation == BAD:
            return {}
        why_left = None
        if fields.operation == FORGET:
            why_left = yield from self._forget(request, fields.from_token)
        if self._pool:
            pool_tokens, reason = yield from self._pool.look_up(request)
        elif answer := _answer_of_prefiller(request):
            return {EXPLAIN: answer}
        else:
            pool_tokens, reason = 0, "bypassed"
        while not self._own_cache.may_keep_hit(request):
            yield
        local_tokens = self._prefix_cache.num_hit_tokens(request)
        return Explanation(local_tokens, pool_tokens, why_left or reason).tell(request.request_id)

    def _forget(self, request: Request, start_token: int) -> Generator[None, None, Reason | None]:
        """A hit in either cache meanwhile would fill the other one again."""
        self._prefix_cache.evict(request, start_token)
        if self._pool is None:
            return None
        why_left = yield from self._pool.remove(request, start_token)
        self._prefix_cache.evict(request, start_token)
        return why_left


def _answer_of_prefiller(request: Request) -> Params | None:
    """A router gives it to the decoder, and gives the client only the decoder's reply."""
    params = request.kv_transfer_params
    answer = params.get(EXPLAIN) if isinstance(params, dict) else None
    return answer if isinstance(answer, dict) else None
