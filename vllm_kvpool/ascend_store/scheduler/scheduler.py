"""Follows each request from its lookup to its last save."""

import math
import time
from collections.abc import Callable, Sequence
from typing import Any

from vllm_kvpool.ascend_store.engine import versions
from vllm_kvpool.ascend_store.engine.fingerprint.media import preprocessing_digest
from vllm_kvpool.ascend_store.engine.kv_cache import KVCache
from vllm_kvpool.ascend_store.engine.versions import Request
from vllm_kvpool.ascend_store.hit_rule import HitRule
from vllm_kvpool.ascend_store.messages import Plan, Report
from vllm_kvpool.ascend_store.scheduler import handoff
from vllm_kvpool.ascend_store.scheduler.admission import AdmissionWindow
from vllm_kvpool.ascend_store.scheduler.cursor import SaveCursor
from vllm_kvpool.ascend_store.scheduler.identity import UNLIMITED, identify
from vllm_kvpool.ascend_store.scheduler.inflight import InflightJobs
from vllm_kvpool.ascend_store.scheduler.loads import Loads
from vllm_kvpool.ascend_store.scheduler.lookup import STALE_AFTER_S, Lookup, Lookups
from vllm_kvpool.ascend_store.scheduler.request.fields import Intake
from vllm_kvpool.ascend_store.scheduler.request.own_cache import OwnCache
from vllm_kvpool.ascend_store.scheduler.request.tracked import Phase, TrackedRequest
from vllm_kvpool.ascend_store.scheduler.saves import Saves, SiblingLoads
from vllm_kvpool.ascend_store.scheduler.search import PrefixSearch
from vllm_kvpool.ascend_store.scheduler.workers import Workers
from vllm_kvpool.ascend_store.speeds import Speeds
from vllm_kvpool.ascend_store.trace import TraceWriter
from vllm_kvpool.ascend_store.weights.versions import WeightVersions
from vllm_kvpool.config import Settings
from vllm_kvpool.format.keys import pool_prefix
from vllm_kvpool.metrics import Metric, Recorder, Samples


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
        is_sparse: Callable[[Request], bool] = lambda _: False,
        has_frontend: bool = False,
    ) -> None:
        """`running` gives the requests that have one of the engine's slots.

        A request that `is_sparse` has approximate KV past its prompt.
        """
        self._is_sparse = is_sparse
        self.admission = AdmissionWindow(vllm_config, cache, running)
        num_ranks = vllm_config.parallel_config.world_size
        has_peers = vllm_config.parallel_config.data_parallel_size > 1
        self.weights = WeightVersions(
            settings.on_reset, num_ranks, self._start_over, has_peers=has_peers
        )
        self._vllm_config = vllm_config
        self._cache = cache
        self._settings = settings
        self._lookahead_tokens = versions.lookahead_tokens(vllm_config)
        self._preprocessing = preprocessing_digest(vllm_config)
        self._recorder = Recorder()
        self._intake = Intake(settings, self._recorder, has_frontend=has_frontend)
        self._workers = Workers(num_ranks, settings.connect_timeout_s, self.weights)
        events = vllm_config.kv_events_config
        self._speeds = Speeds()
        self._inflight = InflightJobs(
            cache,
            self._workers.num_ranks,
            self._speeds,
            self._recorder,
            publishes_events=bool(events and events.enable_kv_cache_events),
        )
        self._handoffs = handoff.Handoffs(
            self._workers, settings.transfer_timeout_s, self._recorder
        )
        self._lookups = Lookups(self._workers, self._handoffs, settings, self._recorder)
        self._own_cache = OwnCache(cache.block_pool, self._lookups)
        self._trace = settings.trace_path and TraceWriter(settings.trace_path, cache.alignment)
        self._loads = Loads(cache)
        self._sibling_loads = SiblingLoads(cache)
        self._saves = Saves(vllm_config, cache, self._workers, self._inflight, self._recorder)
        self._tracked: dict[str, TrackedRequest] = {}
        self._admitted_in_step: dict[str, TrackedRequest] = {}
        self._caches_wrong_kv = False  # in its own prefix cache, after a prefill that it cannot do
        self._has_unsent_metrics = False
        self._num_empty_steps = 0

    def has_pending_work(self) -> bool:
        """True while the engine must keep stepping with no request: a job is in flight, metrics
        are unsent, or a worker has not said hello or named its weights. Workers can report only
        in a step."""
        return self._awaits_reports or self._workers.checks_weights

    def pending_work_ends_soon(self) -> bool:
        return self._awaits_reports and self._inflight.ends_soon()

    @property
    def _awaits_reports(self) -> bool:
        return len(self._inflight) > 0 or self._has_unsent_metrics or self._workers.awaits_hellos

    def frees_blocks_soon(self) -> bool:
        return self._inflight.frees_blocks_soon()

    def awaits_first_run(self, request_id: str) -> bool:
        """Whether the request has blocks for a load from the pool, and has not run since."""
        return request_id in self._tracked and self._tracked[request_id].phase is Phase.LOADING

    def on_new_request(self, request: Request) -> None:
        self._track(request)

    def may_load(self, request: Request) -> bool:
        if self._settings.has_sibling_loader and self._track(request).params.remote_prefill:
            return False
        return self._settings.loads and versions.may_load(request, self._vllm_config)

    def get_num_tokens_to_load(self, request: Request, num_local_tokens: int) -> int | None:
        """The tokens past the engine's own hit that the pool has, or None to be asked again.

        It moves the request's lookup on, but reserves no block: vLLM may ask many times.
        """
        # vLLM asks only about a request without blocks, so any load of this one has failed.
        self._end_load(request.request_id)
        if self._workers.awaits_hellos or self.admission.must_yield(request):
            return None
        tracked = self._track(request)
        if self._workers.awaits_weights(is_handoff=self._is_handoff(tracked)):
            return None
        tracked.num_local_tokens = num_local_tokens
        if request.num_preemptions != tracked.num_preemptions:
            tracked.phase = Phase.WAITING
        if tracked.phase is not Phase.WAITING:
            # Asked again with no preemption in between: the request's load failed. Compute it. A
            # retry could loop, and vLLM still counts the first load's blocks as reserved.
            return 0
        may_keep_hit = self._own_cache.may_keep_hit(request)  # first, as a lookup reads answers too
        num_tokens = self._look_up(tracked) if self.may_load(request) else 0
        return num_tokens if may_keep_hit else None

    def on_blocks_allocated(self, request: Request, num_tokens_to_load: int) -> None:
        """The request has got blocks: for the pool's load, for a sibling's load, or to run."""
        tracked = self._track(request)
        tracked.num_preemptions = request.num_preemptions
        if not tracked.identity.used_ns:
            tracked.identity.used_ns = time.time_ns()
            self._add_to_trace(tracked)
        tracked.explain(num_tokens_to_load)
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
        for request_id in versions.dropped_request_ids(scheduler_output):
            if tracked := self._tracked.get(request_id):
                self._forget(tracked)
        scheduled = scheduler_output.num_scheduled_tokens
        starting = [request_id for request_id in self._admitted_in_step if request_id in scheduled]
        for request_id in starting:
            self._start_running(self._admitted_in_step[request_id])
        self._admitted_in_step.clear()
        if self._cache.recurrent:
            self._note_final_states(scheduler_output)
        self._saves.on_step(scheduler_output, starting)
        self._speeds.on_step()
        self.admission.end_step()
        self._lookups.end_step()
        self._workers.on_step()
        self._inflight.record_held_blocks()
        self._has_unsent_metrics = False  # vLLM takes them with this step's output

        plan = Plan(self._lookups.address, self._workers.fingerprint, runs_model=bool(scheduled))
        plan.weights_check = self.weights.ask_in_step(runs_model=plan.runs_model)
        if plan.fingerprint:
            plan.test_keys = self._workers.take_test_keys()
            plan.older_fingerprints = self._workers.older_fingerprints
            self._inflight.send_with(plan)
        self._num_empty_steps = 0 if scheduled else self._num_empty_steps + 1
        plan.engine_is_idle = self._num_empty_steps > self._max_empty_steps_while_busy()
        return plan

    def on_request_finished(self, request: Request) -> dict[str, Any] | None:
        """Save what is left, while the request still has its blocks.

        Returns the `kv_transfer_params` of the reply, if the request goes on to a decoder.
        """
        tracked = self._tracked.get(request.request_id)
        if tracked is None:
            return None
        if tracked.cursor and self._kv_is_valid(tracked):
            self._saves.save_rest(tracked.cursor)
        self._forget(tracked)
        self._end_load(request.request_id)
        is_producer = self._vllm_config.kv_transfer_config.is_kv_producer
        if is_producer and self._settings.owns_handoff and tracked.params.remote_decode:
            hint = self._handoffs.hint(tracked.cursor)
            return handoff.params_for_decoder(hint) | tracked.for_decoder()
        return None

    def more_for_reply(self, request: Request) -> dict[str, Any]:
        """Before `on_request_finished`: what the reply says of the hit, if the client asked, and
        what a decoder must know if another connector hands the request to it."""
        tracked = self._tracked.get(request.request_id)
        if tracked is None:
            return {}
        more = tracked.final_explanation(self._recorder)
        if tracked.params.remote_decode and not self._settings.owns_handoff:
            more |= tracked.for_decoder()
        return more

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
            self._hit_rule().log()
        state_changed = self._workers.store_state is not state_before
        if state_changed or report.hellos:
            self._recorder.record(Metric.BREAKER_STATE, int(self._workers.store_state))
        if state_changed or report.hellos or report.samples or report.results:
            self._has_unsent_metrics = True
        for samples in report.samples:
            self._recorder.merge(samples)
        self._inflight.unsent_votes += report.adapter_votes
        for result in report.results:
            self._own_cache.on_result(result)
            self._inflight.on_result(result)

    def take_events(self) -> list[Any]:
        return self._inflight.take_events()

    def take_samples(self) -> Samples:
        return self._recorder.take()

    def unpin_windows(self) -> None:
        """Give back the blocks that are held for saves that have yet to start."""
        self._saves.unpin_all()

    def reset(self) -> None:
        """vLLM resets its caches, and the connectors' too."""
        self._inflight.held_blocks.finish_local_reset()

    def close(self) -> None:
        self._lookups.close()
        if self._trace:
            self._trace.close()

    def _start_over(self) -> None:
        """Give every request new keys, and save nothing more of those that have KV."""
        self._workers.make_fingerprint()
        for before in list(self._tracked.values()):
            self._forget(before)
            self._track(before.request).go_on_from(before)

    def _track(self, request: Request) -> TrackedRequest:
        if tracked := self._tracked.get(request.request_id):
            return tracked
        params = handoff.read_params(request)
        fields, retention, named_media = self._intake.read(request)
        identity = identify(
            request,
            self.weights.epoch,
            self._cache.hash_block_size,
            self._lookahead_tokens,
            named_media=named_media,
            preprocessing=self._preprocessing,
        )
        identity.retention = retention._replace(min_life_s=self._min_life_s(params))
        self._own_cache.on_new_request(request, identity.retention)
        cursor = None
        saves = self._settings.saves and self.weights.may_save(request)
        if saves and fields.may_store and identity.num_known_tokens:
            saves_output = self._settings.save_decode and not self._is_sparse(request)
            max_end = UNLIMITED if saves_output else identity.prompt_end
            max_end = min(max_end, identity.num_known_tokens)
            cursor = SaveCursor(self._cache, request, identity, max_end)
        tracked = TrackedRequest(request, identity, params, fields, cursor, time.monotonic())
        self._tracked[request.request_id] = tracked
        return tracked

    def _is_handoff(self, tracked: TrackedRequest) -> bool:
        params, settings = tracked.params, self._settings
        has_other_leg = params.remote_decode or params.hint is not None
        return settings.hands_off or (settings.owns_handoff and has_other_leg)

    def _min_life_s(self, params: handoff.TransferParams) -> float:
        """The time that an expiring copy must have left, where its expiry could fail a request."""
        settings = self._settings
        load_s = STALE_AFTER_S + settings.transfer_timeout_s  # from an answer to its load's end
        if params.remote_decode and settings.owns_handoff:
            return 2 * load_s  # this engine's load, and then the decoder's
        if params.hint and not settings.can_recompute:
            return 0.0  # it has no other way to get the KV
        return load_s if settings.on_load_failure == "fail" else 0.0

    def _forget(self, tracked: TrackedRequest) -> None:
        request_id = tracked.request.request_id
        self._end_lookup(tracked)
        self._loads.end(request_id)
        self._speeds.end_prefill(request_id)
        self._saves.unfollow(request_id)
        self._sibling_loads.forget(request_id)
        del self._tracked[request_id]

    def _tail_end(self, tracked: TrackedRequest, is_handoff: bool) -> int | None:
        """Where the prompt's tail ends, if the prompt has a tail that is to be an object."""
        wants_tail = self._settings.tails or (is_handoff and self._settings.owns_handoff)
        if (
            not wants_tail
            or not self._workers.allow_tails
            or self._cache.resumes_only_at_boundaries
        ):
            return None
        end = tracked.identity.prompt_end
        has_tail = end % self._cache.alignment and end <= tracked.identity.num_known_tokens
        return end if has_tail else None

    def _hit_rule(self) -> HitRule:
        """What `_tail_end` and `_begin_lookup` come to on this engine."""
        at_boundaries = self._cache.resumes_only_at_boundaries
        return HitRule(
            boundary=self._cache.alignment,
            lookahead=self._lookahead_tokens,
            recurrent=self._cache.recurrent,
            allows_tails=self._workers.allow_tails and not at_boundaries,
            stops_before_last_token=at_boundaries or self._workers.have_opaque_pages,
        )

    def _look_up(self, tracked: TrackedRequest) -> int | None:
        """The tokens to load for a request that may load, or None until they are known."""
        if tracked.lookup is None:
            tracked.lookup = self._begin_lookup(tracked)
        lookup = tracked.lookup
        needs_pool = lookup.search.max_hit_tokens > tracked.num_local_tokens
        if needs_pool and not self.admission.has_place(tracked.request):
            return None
        if self._lookups.poll(lookup, tracked.num_local_tokens, is_alone=len(self._tracked) == 1):
            num_tokens = self._num_tokens_to_try(tracked, lookup) - tracked.num_local_tokens
            if not (num_tokens and self._loads.waits_for_other_load(lookup)):
                return num_tokens
        if not lookup.awaits_prefiller:  # which may take long, and should hold up nobody
            self.admission.keep_place(tracked.request)
        return None

    def _num_tokens_to_try(self, tracked: TrackedRequest, lookup: Lookup) -> int:
        """Where the request's load is to end. As a rule, that is where its hit ends."""
        hint = tracked.params.hint if self._settings.owns_handoff else None
        if self._settings.can_recompute:
            return lookup.num_hit_tokens if hint else self._hit_worth_loading(tracked, lookup)
        if hint is None or not self._workers.fingerprint:
            return lookup.num_hit_tokens
        # Try the whole hand-off, so that the request fails if some is missing, and runs no prefill.
        num_handed_off = lookup.search.end_token if hint.tokens is None else hint.tokens
        return max(lookup.search.usable_tokens(num_handed_off), lookup.num_hit_tokens)

    def _hit_worth_loading(self, tracked: TrackedRequest, lookup: Lookup) -> int:
        """The hit, unless computing it is quicker. That is decided once for each lookup."""
        local_end = lookup.num_local_tokens
        hit_end = lookup.num_hit_tokens
        if tracked.max_load_end is None and hit_end > local_end:
            num_tokens = self._speeds.tokens_worth_loading(
                hit_end - local_end, tracked.request.num_tokens
            )
            end = lookup.search.shortest_hit(local_end, local_end + num_tokens) if num_tokens else 0
            tracked.max_load_end = end if end < hit_end else UNLIMITED
        if tracked.max_load_end in (None, UNLIMITED):
            return hit_end
        return lookup.search.longest_hit(local_end, at_most=tracked.max_load_end)

    def _begin_lookup(self, tracked: TrackedRequest) -> Lookup:
        request = tracked.request
        end_token = request.num_tokens - self._lookahead_tokens
        if self._cache.resumes_only_at_boundaries or self._workers.have_opaque_pages:
            end_token = min(end_token, request.num_tokens - 1)
        end_token = min(end_token, tracked.identity.num_known_tokens)
        end_token = self._cache.align_down(max(0, end_token))
        if request.num_tokens == request.num_prompt_tokens:
            is_handoff = tracked.params.remote_decode or tracked.params.hint is not None
            end_token = self._tail_end(tracked, is_handoff) or end_token
        search = PrefixSearch(self._cache, tracked.identity.chain, end_token, request.num_tokens)
        lookup = Lookup(tracked.identity, search, tracked.num_local_tokens, tracked.arrived_at)
        if tracked.params.hint and self._settings.owns_handoff and not request.num_preemptions:
            lookup.handoff = self._handoffs.begin(tracked.params.hint, tracked.arrived_at)
        lookup.names_pool = tracked.params.remote_decode and self._settings.owns_handoff
        return lookup

    def _end_lookup(self, tracked: TrackedRequest) -> None:
        if tracked.lookup:
            self._lookups.cancel(tracked.lookup)
            tracked.lookup = None
            tracked.max_load_end = None

    def _end_load(self, request_id: str) -> None:
        """The request has no blocks that await its first run, so nobody should wait for it."""
        self.admission.release(request_id)
        self._loads.end(request_id)

    def _add_to_trace(self, tracked: TrackedRequest) -> None:
        """A request that may not be stored, expires or can be erased is left out, and a decoder's
        is in its prefiller's trace."""
        identity, params, fingerprint = tracked.identity, tracked.params, self._workers.fingerprint
        is_decoders = params.hint is not None or params.remote_prefill
        may_end = identity.retention.salt_tag or identity.retention.expires_ms is not None
        if self._trace and fingerprint and tracked.cursor and not (is_decoders or may_end):
            scope = identity.scope(pool_prefix(self._settings.namespace, fingerprint))
            hashes = identity.whole_blocks(self._cache.alignment)
            self._trace.record(identity.used_ns, hashes, scope)

    def _start_load(self, tracked: TrackedRequest, num_tokens: int) -> None:
        lookup = tracked.lookup
        assert lookup is not None
        job_id = self._inflight.new_job_id()
        job = self._loads.start(job_id, tracked.request, lookup, num_tokens)
        if tracked.cursor:
            loaded = range(lookup.num_local_tokens, job.end_token)
            migrates = bool(self._workers.older_fingerprints)
            tracked.cursor.on_load_started(loaded, save_again=migrates)
        self._own_cache.on_load_started(job_id, tracked.request)
        self._inflight.start_load(job, tracked.cursor, num_tokens, tracked.explanation)

    def _start_running(self, tracked: TrackedRequest) -> None:
        request = tracked.request
        # Computed tokens that the engine's own cache did not have, and that the request did not
        # wait for, come from a sibling connector during this step.
        local_end = self._cache.align_down(tracked.num_local_tokens)
        sibling_loads_now = (
            self._settings.has_sibling_loader
            and not tracked.waited_for_load
            and request.num_computed_tokens > max(0, local_end - self._cache.num_replay_tokens)
        )
        self._speeds.on_run_started(request)
        if tracked.explanation:
            tracked.explanation.finish(request.num_computed_tokens, self._recorder)
        tracked.phase = Phase.RUNNING_UNVERIFIED if sibling_loads_now else Phase.RUNNING
        self._saves.unfollow(request.request_id)
        self._sibling_loads.forget(request.request_id)
        if self._sibling_loads.has_unverified_block(request):
            tracked.cursor = None  # nothing tells it whether the other request's load succeeds
        if not self._settings.prefill_writes_right_kv:
            runs_prefill = request.num_computed_tokens < request.num_tokens - 1
            self._caches_wrong_kv |= runs_prefill
            if runs_prefill or (tracked.num_local_tokens and self._caches_wrong_kv):
                tracked.cursor = None
        if (
            tracked.cursor
            and tracked.identity.retention.expires_ms
            and not self._workers.keep_expiry
        ):
            tracked.cursor = None
            self._recorder.record(Metric.DROPPED_SAVES, 1, "no_expiry")
        if sibling_loads_now:
            self._sibling_loads.add(request, local_end)
        if tracked.cursor is None:
            return
        tracked.cursor.on_run_started(self._tail_end(tracked, tracked.params.remote_decode))
        if not sibling_loads_now:
            self._saves.follow(tracked.cursor)

    def _note_final_states(self, scheduler_output: Any) -> None:
        offered = versions.boundary_states(scheduler_output)
        for request_id, num_new_tokens in scheduler_output.num_scheduled_tokens.items():
            tracked = self._tracked.get(request_id)
            if tracked and tracked.cursor:
                states = offered.get(request_id, ())
                self._saves.note_final_states(tracked.cursor, num_new_tokens, states)

    def _max_empty_steps_while_busy(self) -> float:
        """Pipelines and asynchronous scheduling have empty steps while requests run. Data-parallel
        engines step in time with each other, so none of them is ever idle by itself."""
        parallel = self._vllm_config.parallel_config
        return math.inf if parallel.data_parallel_size > 1 else parallel.pipeline_parallel_size

    def _kv_is_valid(self, tracked: TrackedRequest) -> bool:
        """Whether the computed tokens of a request that has finished really have their KV."""
        if tracked.request.status.name == "FINISHED_ERROR":
            return False
        if tracked.phase is Phase.RUNNING_UNVERIFIED:
            return self._sibling_loads.is_verified(tracked.request.request_id)
        return tracked.phase is Phase.RUNNING
