"""Follows each request from its lookup to its last save."""

import math
from collections.abc import Callable, Sequence
from typing import Any

from vllm_kvpool import runtime
from vllm_kvpool.ascend_store.messages import Plan, Report
from vllm_kvpool.ascend_store.scheduler.admission import AdmissionWindow
from vllm_kvpool.ascend_store.scheduler.events import Events
from vllm_kvpool.ascend_store.scheduler.handoff import Arrivals
from vllm_kvpool.ascend_store.scheduler.inflight import InflightJobs
from vllm_kvpool.ascend_store.scheduler.loads import Loads
from vllm_kvpool.ascend_store.scheduler.look_ahead import LookAhead
from vllm_kvpool.ascend_store.scheduler.lookup import Lookups
from vllm_kvpool.ascend_store.scheduler.operations import Operations, PoolAccess
from vllm_kvpool.ascend_store.scheduler.provenance import Provenance
from vllm_kvpool.ascend_store.scheduler.queries import Queries
from vllm_kvpool.ascend_store.scheduler.reach import Reach
from vllm_kvpool.ascend_store.scheduler.replies import Replies
from vllm_kvpool.ascend_store.scheduler.request.fields import Intake
from vllm_kvpool.ascend_store.scheduler.request.own_cache import OwnCache
from vllm_kvpool.ascend_store.scheduler.request.tracked import Phase, TrackedRequest
from vllm_kvpool.ascend_store.scheduler.request.tracker import Tracker
from vllm_kvpool.ascend_store.scheduler.saves import Saves
from vllm_kvpool.ascend_store.scheduler.sources import Sources
from vllm_kvpool.ascend_store.scheduler.speeds import Speeds
from vllm_kvpool.ascend_store.scheduler.states import FinalStates
from vllm_kvpool.ascend_store.scheduler.tracing import Tracing
from vllm_kvpool.ascend_store.scheduler.weights.policy import WeightVersions
from vllm_kvpool.ascend_store.scheduler.workers import Workers
from vllm_kvpool.host import facts
from vllm_kvpool.host.facts import Request
from vllm_kvpool.host.kv_cache import KVCache
from vllm_kvpool.host.prefix_cache import PrefixCache
from vllm_kvpool.host.speed_record import SpeedRecord
from vllm_kvpool.settings import Settings
from vllm_kvpool.telemetry.metrics import Metric, Recorder, Samples


class PoolScheduler:
    """The scheduler side of the connector. It owns each request's `Phase`.

    In one step, vLLM calls `get_num_tokens_to_load` and `on_blocks_allocated` for waiting requests,
    and then `build_plan`. After the workers have run, it calls `on_request_finished` and
    `on_workers_output`.
    """

    def __init__(
        self,
        vllm_config: Any,
        cache: KVCache,
        settings: Settings,
        running: Callable[[], Sequence[Request]],
        has_exact_output: Callable[[Request], bool] = lambda _: True,
        has_frontend: bool = False,
    ) -> None:
        """`running` gives the requests that have one of the engine's slots."""
        self._vllm_config = vllm_config
        self._settings = settings
        self._recorder = recorder = Recorder()
        self._speeds = Speeds(recorder, SpeedRecord(vllm_config) if has_frontend else None)
        self._tracing = Tracing(settings, cache.alignment)

        # What the engine is.
        parallel = vllm_config.parallel_config
        has_peers = parallel.data_parallel_size > 1
        self.weights = WeightVersions(
            settings.on_reset, parallel.world_size, self._start_over, has_peers=has_peers
        )
        self._workers = workers = Workers(
            parallel.world_size, settings.connect_timeout_s, self.weights
        )

        # A request's way, in order.
        self._queries = Queries(settings.connect_timeout_s)
        self._own_cache = OwnCache(cache.block_pool, self._queries)
        intake = Intake(settings, recorder, has_frontend=has_frontend)
        self._requests = Tracker(
            vllm_config, cache, settings, intake, self._own_cache, self.weights, has_exact_output
        )
        self.admission = AdmissionWindow(vllm_config, cache, running)
        self._reach = Reach(vllm_config, cache, settings, workers, self._speeds)  # where hits end
        self._lookups = Lookups(self._queries, workers, recorder)
        self._look_ahead = LookAhead(2 * facts.max_admitted_requests(vllm_config))
        self._arrivals = Arrivals(workers, recorder)  # counts hand-offs
        self._loads = Loads(cache)
        self._sources = Sources(settings.backends, recorder)  # counts where loads come from
        self.events = Events(vllm_config, cache, settings.backends, workers)  # for routers
        self._inflight = InflightJobs(cache, workers.num_ranks, self._speeds, recorder, self.events)
        self._provenance = Provenance(cache, settings, workers, recorder)  # whose KV may be saved
        self._states = FinalStates(vllm_config, cache)
        self.saves = Saves(vllm_config, cache, workers, self._inflight, recorder)
        self.replies = Replies(workers, settings.transfer_timeout_s, recorder)

        # The requests that only ask about a prompt, or remove it.
        access = PoolAccess(
            cache,
            self._requests,
            self.weights,
            workers,
            self._reach,
            self._lookups,
            self._inflight,
            self.events,
        )
        self.operations = Operations(intake, PrefixCache(cache.manager), self._own_cache, access)

        self._admitted_in_step: dict[str, TrackedRequest] = {}
        self._has_unsent_metrics = False
        self._num_empty_steps = 0

    def has_pending_work(self) -> bool:
        """True while the engine must keep stepping with no request: a job is in flight, metrics
        or events are unsent, or a worker has not said hello or named its weights. Workers can
        report only in a step."""
        return self._awaits_reports or self._workers.checks_weights

    def pending_work_ends_soon(self) -> bool:
        return self._awaits_reports and self._inflight.ends_soon()

    @property
    def _awaits_reports(self) -> bool:
        has_open_work = len(self._inflight) + len(self.replies) + len(self.operations) > 0
        has_unsent = self._has_unsent_metrics or self.events.has_unsent
        return has_open_work or has_unsent or self._workers.awaits_hellos

    def frees_blocks_soon(self) -> bool:
        return self._inflight.frees_blocks_soon()

    def awaits_first_run(self, request_id: str) -> bool:
        """Whether the request has blocks for a load from the pool, and has not run since."""
        tracked = self._requests.by_id.get(request_id)
        return tracked is not None and tracked.phase is Phase.LOADING

    def on_new_request(self, request: Request) -> None:
        self._requests.track(request)
        self._look_ahead.on_new_request(request.request_id)

    def may_load(self, request: Request) -> bool:
        if self._requests.track(request).legs.sibling_brings_kv:
            return False
        return self._settings.loads and facts.may_load(request, self._vllm_config)

    def get_num_tokens_to_load(self, request: Request, num_local_tokens: int) -> int | None:
        """The tokens past the engine's own hit that the pool has, or None to be asked again.

        It moves the request's lookup on, but reserves no block: vLLM may ask many times.
        """
        # vLLM asks only about a request without blocks, so any load of this one has failed.
        self._end_load(request.request_id)
        if self.admission.is_closed():
            return 0  # and it gets no blocks
        if self._workers.awaits_hellos or self.admission.must_yield(request):
            self.admission.pass_over(request)
            return None
        tracked = self._requests.track(request)
        if self._workers.awaits_weights(
            is_handoff=tracked.legs.is_prefill or tracked.legs.is_decode
        ):
            return None
        tracked.num_local_tokens = num_local_tokens
        if request.num_preemptions != tracked.num_preemptions:
            tracked.phase = Phase.WAITING
        if tracked.phase is not Phase.WAITING:
            # Asked again with no preemption in between: the request's load failed. Compute it. A
            # retry could loop, and vLLM still counts the first load's blocks as reserved.
            return 0
        # False only while the store is asked whether a salted request's local hit was erased. This
        # comes first, since a lookup reads that answer too.
        may_keep_hit = self._own_cache.may_keep_hit(request)
        num_tokens = self._look_up(tracked) if self.may_load(request) else 0
        return num_tokens if may_keep_hit else None

    def on_blocks_allocated(self, request: Request, num_tokens_to_load: int) -> None:
        """The request has got blocks: for the pool's load, for a sibling's load, or to run."""
        tracked = self._requests.track(request)
        tracked.num_preemptions = request.num_preemptions
        if not tracked.identity.used_ns:  # these are its first blocks
            tracked.identity.used_ns = runtime.wall_ns()
            self._look_ahead.forget(request.request_id)
            self._tracing.record(tracked, self._workers.fingerprint)
            if tracked.lookup and tracked.legs.hint:
                self._arrivals.count(tracked.legs.hint, tracked.lookup)
        tracked.explain(num_tokens_to_load, self.weights.why_apart)
        if tracked.lookup:
            self._lookups.count(tracked.lookup)
            if tracked.skips_part_of_hit:
                self._recorder.record(Metric.SKIPPED_LOADS, 1)
        if num_tokens_to_load:
            tracked.phase = Phase.LOADING
            self._start_load(tracked, num_tokens_to_load)
        else:
            tracked.phase = Phase.ADMITTED
            tracked.waited_for_load = request.num_computed_tokens > 0
            if tracked.waited_for_load:
                self._end_load(request.request_id)
            self._admitted_in_step[request.request_id] = tracked
        self._end_lookup(tracked)

    def build_plan(self, scheduler_output: Any) -> Plan:
        """The step is scheduled. Start its saves, and return the workers' orders."""
        for request_id in facts.dropped_request_ids(scheduler_output):
            if tracked := self._requests.by_id.get(request_id):
                self._forget(tracked)
        scheduled = scheduler_output.num_scheduled_tokens
        starting = [request_id for request_id in self._admitted_in_step if request_id in scheduled]
        for request_id in starting:
            self._start_running(self._admitted_in_step[request_id])
        self._admitted_in_step.clear()
        self._states.on_step(scheduler_output, self._requests.by_id)
        self.saves.on_step(scheduler_output, starting)
        self._speeds.on_step()
        self._start_lookups_ahead()
        self.admission.end_step()
        self._queries.end_step()
        self._workers.on_step()
        self._inflight.record_held_blocks()
        self._has_unsent_metrics = False  # vLLM takes them with this step's output

        plan = Plan(self._queries.address, self._workers.key_space, runs_model=bool(scheduled))
        plan.weights_check = self.weights.ask_in_step(runs_model=plan.runs_model)
        if plan.key_space.fingerprint:
            plan.test_keys = self._workers.take_test_keys()
            self._inflight.send_with(plan)
        self._num_empty_steps = 0 if scheduled else self._num_empty_steps + 1
        plan.has_no_running_request = self._num_empty_steps > self._max_empty_steps_while_busy()
        return plan

    def on_request_finished(self, request: Request) -> None:
        """Save what is left, while the request still has its blocks."""
        if (tracked := self._requests.by_id.get(request.request_id)) is None:
            return
        if tracked.cursor and self._provenance.is_verified(tracked):
            self.saves.save_rest(tracked.cursor)
        self.replies.on_finished(tracked)
        self._look_ahead.on_finished()
        self._forget(tracked)
        self._end_load(request.request_id)

    def on_workers_output(self, connector_output: Any) -> None:
        """Take in what the workers of all connectors said in one step."""
        if report := connector_output.kv_connector_worker_meta:
            self.on_report(report)
        self.admission.on_loads_ended(connector_output.finished_recving or ())

    def on_report(self, report: Report) -> None:
        state_before = self._workers.store_state
        had_fingerprint = bool(self._workers.fingerprint)
        self._workers.on_report(report)
        if self._workers.fingerprint and not had_fingerprint:
            self._reach.rule.log()
        state_changed = self._workers.store_state is not state_before
        if state_changed or report.hellos:
            self._recorder.record(Metric.BREAKER_STATE, int(self._workers.store_state))
        if state_changed or report.hellos or report.weights or report.samples or report.results:
            self._has_unsent_metrics = True
        for samples in report.samples:
            self._recorder.merge(samples)
        self._inflight.unsent_votes += report.adapter_votes
        for result in report.results:
            self._own_cache.on_result(result)
            self._inflight.on_result(result)
            self._sources.on_result(result)

    def sources_of_last_load(self, num_tokens: int) -> dict[str, int]:
        return self._sources.of_last_load(num_tokens)

    def take_events(self) -> list[Any]:
        return self.events.take()

    def take_samples(self) -> Samples:
        self._workers.record_sharing(self._recorder)
        return self._recorder.take()

    def reset(self) -> None:
        """vLLM resets its caches, and the connectors' too."""
        self._inflight.held_blocks.finish_local_reset()

    def close(self) -> None:
        self._queries.close()
        self._tracing.close()
        self._speeds.close()

    def _start_over(self) -> None:
        """Give every request new keys, and save nothing more of those that have KV."""
        self._workers.make_fingerprint()
        for before in list(self._requests.by_id.values()):
            self._forget(before)
            self._requests.track(before.request).go_on_from(before)

    def _forget(self, tracked: TrackedRequest) -> None:
        request_id = tracked.request.request_id
        self._end_lookup(tracked)
        self._look_ahead.forget(request_id)
        self._loads.end(request_id)
        self._speeds.end_prefill(request_id)
        self.saves.unfollow(request_id)
        self._provenance.forget(request_id)
        self._requests.forget(request_id)

    def _look_up(self, tracked: TrackedRequest) -> int | None:
        """The tokens to load for a request that may load, or None until they are known."""
        if tracked.lookup is None:
            tracked.lookup = self._reach.new_lookup(tracked)
        lookup = tracked.lookup
        needs_pool = lookup.search.max_hit_tokens > tracked.num_local_tokens
        if needs_pool and not self.admission.has_place(tracked.request):
            self.admission.pass_over(tracked.request)
            return None
        if self._lookups.poll(
            lookup, tracked.num_local_tokens, is_alone=len(self._requests.by_id) == 1
        ):
            # The whole hit, unless the store has been so slow that computing is quicker.
            num_tokens = self._reach.load_end(tracked, lookup) - tracked.num_local_tokens
            if not (num_tokens and self._loads.waits_for_other_load(lookup)):
                return num_tokens
        self.admission.keep_place(tracked.request)
        return None

    def _start_lookups_ahead(self) -> None:
        while self._look_ahead.has_next() and self._lookups.can_ask():
            tracked = self._requests.by_id[self._look_ahead.take_next()]
            if tracked.lookup is None and self.may_load(tracked.request):
                tracked.lookup = self._reach.new_lookup(tracked)
            if tracked.lookup:
                self._lookups.poll(tracked.lookup, tracked.num_local_tokens)

    def _end_lookup(self, tracked: TrackedRequest) -> None:
        if tracked.lookup:
            self.events.on_lookup_ended(tracked.request, tracked.lookup)
            self._lookups.cancel(tracked.lookup)
            tracked.lookup = None
            tracked.load_plan = None

    def _end_load(self, request_id: str) -> None:
        """The request has no blocks that await its first run, so nobody should wait for it."""
        self.admission.release(request_id)
        self._loads.end(request_id)

    def _start_load(self, tracked: TrackedRequest, num_tokens: int) -> None:
        lookup = tracked.lookup
        assert lookup is not None
        job_id = self._inflight.new_job_id()
        job = self._loads.start(job_id, tracked.request, lookup, num_tokens)
        if tracked.cursor:
            tracked.cursor.on_load_started(range(lookup.num_local_tokens, job.end_token))
        self._own_cache.on_load_started(job_id, tracked.request)
        self._inflight.start_load(job, tracked.cursor, num_tokens, tracked.explanation)
        self._sources.on_load_started(job, lookup.num_local_tokens)
        self.events.follow(job, tracked.request)

    def _start_running(self, tracked: TrackedRequest) -> None:
        request = tracked.request
        if explanation := tracked.explanation:
            explanation.finish(request.num_computed_tokens, self._recorder)
        self._speeds.on_run_started(request, explanation.pool_tokens if explanation else 0)
        self.saves.unfollow(request.request_id)
        tracked.phase = self._provenance.on_run_started(tracked)
        if tracked.cursor:
            tail_end = self._reach.tail_end(tracked, is_handoff=tracked.legs.is_prefill)
            tracked.cursor.on_run_started(tail_end)
            if tracked.phase is Phase.RUNNING:
                self.saves.follow(tracked.cursor)

    def _max_empty_steps_while_busy(self) -> float:
        """Pipelines and asynchronous scheduling have empty steps while requests run. Data-parallel
        engines step in time with each other, so none of them is ever idle by itself."""
        parallel = self._vllm_config.parallel_config
        return math.inf if parallel.data_parallel_size > 1 else parallel.pipeline_parallel_size
