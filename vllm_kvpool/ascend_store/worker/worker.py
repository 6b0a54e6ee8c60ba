"""The worker side: starts the jobs of each step's plan, and reports each job once."""

from collections.abc import Callable, Sequence
from contextlib import suppress
from functools import partial
from queue import Empty
from typing import Any, NamedTuple, TypeVar

from vllm_kvpool import runtime
from vllm_kvpool.ascend_store.messages import Answer, Plan, Query, Report
from vllm_kvpool.ascend_store.rpc import LookupServer
from vllm_kvpool.ascend_store.worker import answers
from vllm_kvpool.ascend_store.worker.agreement import Agreement
from vllm_kvpool.ascend_store.worker.prefixes import key_prefix
from vllm_kvpool.ascend_store.worker.runner import Transfers
from vllm_kvpool.ascend_store.worker.set_up import SetUp
from vllm_kvpool.ascend_store.worker.weights import RankWeights
from vllm_kvpool.device.device import Fence
from vllm_kvpool.format.keys import KeyPrefix, KeySpace
from vllm_kvpool.host.weights.adapters import Adapters
from vllm_kvpool.runtime import Deadline
from vllm_kvpool.settings import Settings
from vllm_kvpool.store.guarded.breaker import StoreState
from vllm_kvpool.store.jobs import Job, LoadJob, Result

JobT = TypeVar("JobT", bound=Job)


# How long a step of an idle engine waits for a load to end. A new request may have to wait as long,
# so it is about one step of decoding.
IDLE_WAIT_S = 0.03
DRAIN_S = 2.0  # how long an engine that is about to close its links waits for its last jobs


class EndedLoads(NamedTuple):
    """The loads that have ended on this rank, in the terms that vLLM asks for."""

    finished: set[str]  # request ids, those in `failed` included
    failed: set[str]
    bad_blocks: set[int]  # blocks that a failed load left without their KV


class Worker:
    """One rank's side of the connector.

    Only the model's thread calls it, and it never waits while a request runs. After `register` and
    `start`, each step calls `begin_step`, `start_loads`, `start_saves`, `collect` and `report`.
    """

    def __init__(self, vllm_config: Any, kv_cache_config: Any, settings: Settings) -> None:
        self._settings = settings
        self._set_up = set_up = SetUp(vllm_config, kv_cache_config, settings)
        self._store = set_up.store
        self._weights = RankWeights(vllm_config, settings, set_up.device, set_up.rank)
        self.adapters = Adapters(watches_loader=bool(vllm_config.lora_config))
        self._agreement = Agreement(self.adapters, vllm_config.parallel_config.world_size)
        self._transfers: Transfers | None = None  # until `start`
        self._lookup_server: LookupServer | None = None  # on rank 0, from the first step
        self._plan = Plan("")
        self._has_started_saves = True  # of that plan
        self._running: dict[int, Job] = {}  # by id, until `collect` takes the result
        self._report = Report()  # what the next call of `report` sends
        self._reported_state: StoreState | None = None

    def register(self, caches: dict[str, Any]) -> None:
        """Take the KV tensors by layer name, and refuse what the pool cannot serve."""
        self._set_up.register(caches)

    def start(self) -> None:
        """After the warm-up: test the copies, connect and say hello, unless that is done."""
        if self._set_up.is_due_to_start:
            self._weights.start(self._report)
            self._report.hellos.append(self._set_up.start())
            self._transfers = self._set_up.transfers

    def sleep(self) -> None:
        if self._transfers:
            self._transfers.mover.sleep()

    def wake(self) -> None:
        if self._transfers:
            self._transfers.mover.wake()

    def begin_step(self, plan: Plan) -> None:
        self.start()  # if the plugin has not, as when a module path names the connector
        if self._transfers and self._transfers.fatal_error:
            raise self._transfers.fatal_error
        # vLLM 0.23 does not ask for saves in a step with no forward, so some may be left over.
        self.start_saves()
        self._plan = plan
        self._weights.begin_step(plan.weights_check)
        self._has_started_saves = False
        for job_id in self._agreement.count(plan.adapter_votes):
            assert self._transfers is not None
            self._transfers.results.put(Result(job_id, "adapter"))
        if self._set_up.rank == 0 and self._lookup_server is None:
            self._lookup_server = LookupServer(plan.lookup_address, self._answer)
        if len(plan.test_keys) > 1:
            self._set_up.read_from_peer(plan.test_keys)

    def end_step(self) -> None:
        """Nothing to do: jobs outlast their step."""

    def start_loads(self) -> None:
        assert self._transfers is not None
        self._start(self._transfers.load, self._plan.loads)

    def start_saves(self) -> None:
        """Called once the step's KV writes, the drafter's too, are queued on the device."""
        assert self._transfers is not None
        if self._plan.runs_model:
            self._set_up.on_forward()
        if not self._has_started_saves:
            self._has_started_saves = True
            self._start(self._transfers.save, self._plan.saves)
            self._start(self._transfers.remove, self._plan.removals)

    def collect(self) -> EndedLoads:
        """Take the jobs that have ended. The next report holds their results."""
        ended = EndedLoads(set(), set(), set())
        if self._transfers is None:
            return ended
        results = self._transfers.results
        if self._plan.has_no_running_request and self._is_loading():
            # An idle engine polls in a busy loop, which takes the GIL and a core from the load.
            # So wait a moment for a result, and leave it for the loop below.
            with suppress(Empty):
                results.put(results.get(timeout=IDLE_WAIT_S))
        while not results.empty():
            result = results.get()
            job = self._running.pop(result.job_id)
            self._report.results.append(result)
            if isinstance(job, LoadJob):
                ended.finished.add(job.request_id)
                if result.failure:
                    ended.failed.add(job.request_id)
                    ended.bad_blocks.update(set(job.block_ids) - result.moved_block_ids)
        return ended

    def report(self) -> Report | None:
        """What is new since the last call; None if nothing is."""
        if self._transfers is None:
            return None
        report = self._report
        self._report = Report()
        if self._plan.weights_check:
            self._weights.work(report, is_idle=self._plan.has_no_running_request)
        report.weights_were_written = self._weights.were_written
        state = self._store.health
        if state is not self._reported_state or state is StoreState.DOWN:
            report.store_states[self._set_up.rank] = state
            self._reported_state = state
        if samples := self._set_up.recorder.take():
            report.samples.append(samples)
        is_empty = report == self._report
        return None if is_empty else report

    def drain(self) -> None:
        """Give the running jobs a moment to end. Their results are left for `collect`."""
        if self._transfers is None:
            return
        results = self._transfers.results
        deadline = Deadline.after(DRAIN_S)
        ended = []
        with suppress(Empty):
            for _ in self._running:
                ended.append(results.get(timeout=deadline.left_s))
        for result in ended:
            results.put(result)

    def close(self) -> None:
        self.drain()
        if self._lookup_server:
            self._lookup_server.close()
        self.adapters.close()
        self._weights.close()
        self._set_up.close()

    def _start(self, start: Callable[[JobT, KeyPrefix, Fence], None], jobs: Sequence[JobT]) -> None:
        if not jobs:
            return
        assert self._transfers is not None
        fence = self._set_up.device.fence()
        for job in jobs:
            self._running[job.id] = job
            self._report.adapter_votes += self._agreement.vote(job)
            if self._weights.were_written:
                self._transfers.results.put(Result(job.id, "weights"))
            elif prefix := self._key_prefix(self._plan.key_space, job.adapter):
                self._agreement.start_once_agreed(job, partial(start, job, prefix, fence))
            else:
                self._transfers.results.put(Result(job.id, "adapter"))

    def _answer(self, query: Query) -> Answer:
        """Runs on a lookup thread."""
        if not query.groups:
            return answers.tell_of_erasure(self._store, query)
        if self._weights.were_written:
            return Answer(query.id, [], runtime.now(), "weights")
        prefix = self._key_prefix(query.key_space, query.adapter)
        if prefix is None or (query.adapter and self.adapters.files_have_changed(query.adapter)):
            return Answer(query.id, [], runtime.now(), "adapter")
        is_exact = query.is_exact or self._settings.on_load_failure == "fail"
        return answers.look_up(self._store, prefix, query, is_exact=is_exact)

    def _key_prefix(self, key_space: KeySpace, adapter: bytes | None) -> KeyPrefix | None:
        return key_prefix(self._settings.namespace, key_space, adapter, self.adapters)

    def _is_loading(self) -> bool:
        loads = (job for job in self._running.values() if isinstance(job, LoadJob))
        return not all(map(self._agreement.holds_back, loads))
