"""The worker side: starts the jobs of each step's plan, and reports each job once."""

import logging
import time
from collections.abc import Callable, Sequence
from contextlib import suppress
from functools import partial
from queue import Empty
from typing import Any, NamedTuple, TypeVar

from msgspec.structs import replace

from vllm_kvpool.ascend_store import old_drivers
from vllm_kvpool.ascend_store.engine import fingerprint, versions
from vllm_kvpool.ascend_store.engine.fingerprint import older
from vllm_kvpool.ascend_store.messages import Answer, Band, Hello, Plan, Query, Report
from vllm_kvpool.ascend_store.rpc import LookupServer
from vllm_kvpool.ascend_store.weights.rank import RankWeights
from vllm_kvpool.ascend_store.worker import devices, presence, tensors
from vllm_kvpool.ascend_store.worker.lora import Adapters, Agreement
from vllm_kvpool.ascend_store.worker.self_test.steps import SelfTest
from vllm_kvpool.config import Settings
from vllm_kvpool.errors import ConfigError
from vllm_kvpool.format.header import Labels
from vllm_kvpool.format.keys import OlderFingerprint, OlderPrefix, pool_prefix
from vllm_kvpool.memory.device import Fence
from vllm_kvpool.memory.layout import ObjectLayout
from vllm_kvpool.metrics import Recorder
from vllm_kvpool.transfer import build_transfers
from vllm_kvpool.transfer.breaker import StoreState
from vllm_kvpool.transfer.guarded import GuardedStore
from vllm_kvpool.transfer.guarded.probe import new_test_key
from vllm_kvpool.transfer.identity.reader import PoolIdentity
from vllm_kvpool.transfer.jobs import Job, LoadJob, Result, SaveJob
from vllm_kvpool.transfer.retention.erasure import find_erasure
from vllm_kvpool.transfer.retention.sweeper import Sweeper
from vllm_kvpool.transfer.runner import Transfers
from vllm_kvpool.transfer.tiers import open_backend, tier_stores

logger = logging.getLogger("vllm.kvpool")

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
        self._vllm_config = vllm_config
        self._kv_cache_config = kv_cache_config
        self._settings = settings
        parallel = vllm_config.parallel_config
        self._rank = versions.worker_rank(vllm_config).in_engine(parallel)
        self._device = devices.open_device(vllm_config, settings)
        on_ascend_023 = versions.on_npu(vllm_config) and versions.is_ascend_023()
        context = settings.context(
            rank=parallel.data_parallel_index * parallel.world_size + self._rank,
            npu=self._device.npu,
            enter_thread=self._device.enter_thread,
            allows_own_transfer_engine=not on_ascend_023,
        )
        backend = open_backend(settings.backends, context, self._device)
        self._recorder = Recorder()
        self._store = GuardedStore(backend, self._recorder)
        for tier in tier_stores(self._store):
            old_drivers.check_role(vllm_config, settings.role, tier.backend)
        self._object_format = devices.choose_format(backend, settings)
        needs_sleep_hooks = (
            self._object_format == "zero_copy" and vllm_config.model_config.enable_sleep_mode
        )
        if needs_sleep_hooks and not versions.HAS_SLEEP_HOOKS:
            raise ConfigError(
                "zero_copy cannot follow KV memory through sleep on this vLLM version; leave out "
                "zero_copy, or --enable-sleep-mode"
            )
        self._weights = RankWeights(vllm_config, settings, self._device, self._rank)
        self.adapters = Adapters()
        self._agreement = Agreement(self.adapters, parallel.world_size)
        if vllm_config.lora_config:
            self.adapters.watch()

        self._caches: dict[str, Any] = {}
        self._unsent_hello: Hello | None = None  # from `register` until `start`
        self._transfers: Transfers | None = None  # until `start`
        self._connects_after_forward = False
        self._lookup_server: LookupServer | None = None  # on rank 0, from the first step
        self._sweepers: list[Sweeper] = []  # one for each tier
        self._identity = PoolIdentity(self._store, self._device)  # only rank 0 uses it
        self._plan = Plan("")
        self._unstarted_saves: list[SaveJob] = []
        self._running: dict[int, Job] = {}  # by id, until `collect` takes the result
        self._report = Report()  # what the next call of `report` sends
        self._reported_state: StoreState | None = None

    def register(self, caches: dict[str, Any]) -> None:
        """Take the KV tensors by layer name, and refuse what the pool cannot serve."""
        config, settings = self._vllm_config, self._settings
        self._caches = caches
        self._build_layouts()
        parts = fingerprint.fingerprint_parts(config, settings, self._rank)
        parts["transfer"] = self._object_format
        older_parts = older.rank_parts(config, settings, self._rank, self._object_format)
        self._unsent_hello = Hello(self._rank, [], parts, older_parts)

    def start(self) -> None:
        """Test the copies, connect to the store and say hello, unless that is done.

        This comes after the warm-up. A store's set-up can fail while a graph is captured, and
        vllm-ascend ends the warm-up by moving each page that the rank has mapped to its NUMA node.
        """
        if (hello := self._unsent_hello) is None:
            return
        self._unsent_hello = None
        self._weights.start(self._report)
        bands, is_sound = self._build_and_test()
        assert self._transfers is not None
        tiers = tier_stores(self._store)
        has_peers = self._vllm_config.parallel_config.world_size > 1
        test_key = new_test_key(self._store.backend.context.rank)
        for tier in tiers:
            tier.require_self_test(test_key if has_peers else None)
        if is_sound:  # else the store stays down
            self._connect()
        parallel = self._vllm_config.parallel_config
        is_placed_by_ray = parallel.distributed_executor_backend == "ray"  # on any host
        is_first_on_host = is_placed_by_ray or self._rank % parallel.local_world_size == 0
        whole = self._store if is_first_on_host else None
        self._sweepers = [Sweeper(tier, self._recorder, whole) for tier in tiers]
        # `takes_expiring` can change, so each save asks for that.
        keeps_expiry = any(tier.backend.keeps_expiry for tier in tiers)
        hello = replace(hello, bands=bands, keeps_expiry=keeps_expiry, test_key=test_key)
        self._report.hellos.append(hello)
        if self._rank == 0:
            store = self._store.backend.describe()
            logger.info("kvpool backend: %s; %s", store, self._transfers.mover.describe())

    def sleep(self) -> None:
        if self._transfers:
            self._transfers.mover.sleep()

    def wake(self) -> None:
        if self._transfers:
            self._transfers.mover.wake()

    def begin_step(self, plan: Plan) -> None:
        self.start()  # if the plugin has not, as when a module path names the connector
        # vLLM 0.23 does not ask for saves in a step with no forward, so some may be left over.
        self.start_saves()
        self._plan = plan
        self._weights.begin_step(plan.weights_check)
        self._unstarted_saves = plan.saves
        for job_id in self._agreement.count(plan.adapter_votes):
            assert self._transfers is not None
            self._transfers.results.put(Result(job_id, "adapter"))
        if self._rank == 0 and self._lookup_server is None:
            self._lookup_server = LookupServer(plan.lookup_address, self._answer)
            if self._settings.hands_off:
                self._identity.start_reading()
        if len(plan.test_keys) > 1:
            for tier in tier_stores(self._store):
                tier.read_from_peer(plan.test_keys[self._rank - 1])

    def start_loads(self) -> None:
        assert self._transfers is not None
        self._start(self._transfers.load, self._plan.loads)

    def start_saves(self) -> None:
        """Called once the step's KV writes, the drafter's too, are queued on the device."""
        assert self._transfers is not None
        if self._connects_after_forward and self._plan.runs_model:
            self._connects_after_forward = False
            self._store.open_after(self._device.fence(), self._transfers.mover.register_memory)
        saves = self._unstarted_saves
        self._unstarted_saves = []
        self._start(self._transfers.save, saves)

    def collect(self) -> EndedLoads:
        """Take the jobs that have ended. The next report holds their results."""
        ended = EndedLoads(set(), set(), set())
        if self._transfers is None:
            return ended
        results = self._transfers.results
        if self._plan.engine_is_idle and self._is_loading():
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
            self._weights.work(report, is_idle=self._plan.engine_is_idle)
        report.weights_were_written = self._weights.were_written
        state = self._store.health
        if state is not self._reported_state or state is StoreState.DOWN:
            report.store_states[self._rank] = state
            self._reported_state = state
        if samples := self._recorder.take():
            report.samples.append(samples)
        is_empty = report == self._report
        return None if is_empty else report

    def drain(self) -> None:
        """Give the running jobs a moment to end. Their results are left for `collect`."""
        if self._transfers is None:
            return
        results = self._transfers.results
        deadline = time.monotonic() + DRAIN_S
        ended = []
        with suppress(Empty):
            for _ in self._running:
                ended.append(results.get(timeout=max(0.0, deadline - time.monotonic())))
        for result in ended:
            results.put(result)

    def close(self) -> None:
        self.drain()
        if self._transfers:
            self._transfers.close()
        if self._lookup_server:
            self._lookup_server.close()
        for sweeper in self._sweepers:
            sweeper.close()
        self._identity.close()
        self._store.close()

    def _build_layouts(self, **checks: tensors.OrderCheck) -> list[tuple[ObjectLayout, Band]]:
        config, caches = self._vllm_config, self._caches
        repack = self._object_format == "staged"  # only the host can cut blocks by head cheaply
        return tensors.build_layouts(
            config, self._kv_cache_config, caches, self._settings, repack=repack, **checks
        )

    def _build_and_test(self) -> tuple[list[Band], bool]:
        """Build the data path. Returns its bands, and whether it has passed the self-test."""
        self_test = SelfTest(self._vllm_config, self._rank)
        has_layouts = True
        try:
            built = self._build_layouts(confirms_order=self_test.confirms_order)
        except (ConfigError, RuntimeError) as error:  # no opaque pages either, or torch has failed
            self_test.log_failure(f'at the step "byte order": {error}')
            built, has_layouts = self._build_layouts(), False
        layouts = [layout for layout, _ in built]
        model_name = str(self._vllm_config.model_config.served_model_name)
        self._transfers = build_transfers(
            self._store,
            layouts,
            self._device,
            self._recorder,
            labels=Labels(model_name, self._settings.namespace),
            staging_bytes=self._settings.staging_bytes,
            object_format=self._object_format,
        )
        is_sound = has_layouts and self_test.passes(layouts, self._device, self._transfers)
        return [band for _, band in built], is_sound

    def _connect(self) -> None:
        assert self._transfers is not None
        stores = [tier.backend for tier in tier_stores(self._store)]
        is_late = any(old_drivers.must_connect_late(self._vllm_config, store) for store in stores)
        if is_late and self._settings.can_recompute:  # else no request could run first
            logger.info(
                "kvpool connects after the first request has begun, as this model needs with a "
                "driver before HDK %s. Until then the store counts as down",
                old_drivers.FIRST_GOOD_DRIVER,
            )
            self._connects_after_forward = True
            return
        self._store.open(self._transfers.mover.register_memory)
        for store in stores:  # again, since connecting can tell a store more
            self._settings.check_expiry(store)

    def _start(
        self, start: Callable[[JobT, str, Fence, list[OlderPrefix]], None], jobs: Sequence[JobT]
    ) -> None:
        if not jobs:
            return
        assert self._transfers is not None
        fence = self._device.fence()
        for job in jobs:
            self._running[job.id] = job
            self._report.adapter_votes += self._agreement.vote(job)
            if self._weights.were_written:
                self._transfers.results.put(Result(job.id, "weights"))
            elif prefix := self._key_prefix(self._plan.fingerprint, job.adapter):
                older_prefixes = self._older_prefixes(self._plan.older_fingerprints, job.adapter)
                start_job = partial(start, job, prefix, fence, older_prefixes)
                self._agreement.start_once_agreed(job, start_job)
            else:
                self._transfers.results.put(Result(job.id, "adapter"))

    def _is_loading(self) -> bool:
        loads = (job for job in self._running.values() if isinstance(job, LoadJob))
        return not all(map(self._agreement.holds_back, loads))

    def _answer(self, query: Query) -> Answer:
        """Runs on a lookup thread."""
        if query.asks_if_erased:
            erasure = find_erasure(self._store, query.salt_tag)
            answer = Answer(query.id, [], time.monotonic(), erased_ms=erasure.erased_ms)
            return answer if erasure.is_certain else replace(answer, failure="store")
        if self._weights.were_written:
            return Answer(query.id, [], time.monotonic(), "weights")
        prefix = self._key_prefix(query.fingerprint, query.adapter)
        if prefix is None or (query.adapter and self.adapters.files_have_changed(query.adapter)):
            return Answer(query.id, [], time.monotonic(), "adapter")
        inquiry = self._identity.inquire(query.names_pool, query.suspicion)
        found = presence.find(
            self._store,
            prefix,
            query.groups,
            query.is_exact,
            query.min_life_s,
            query.salt_tag,
            self._older_prefixes(query.older_fingerprints, query.adapter),
        )
        reading, differ = inquiry()
        return Answer(
            query.id,
            answered_at=time.monotonic(),
            reading=reading,
            pools_differ=differ,
            **found._asdict(),
        )

    def _older_prefixes(
        self, fingerprints: Sequence[OlderFingerprint], adapter: bytes | None
    ) -> list[OlderPrefix]:
        return [
            OlderPrefix(prefix, each.object_format)
            for each in fingerprints
            if (prefix := self._key_prefix(each.fingerprint, adapter))
        ]

    def _key_prefix(self, engine_fingerprint: str, adapter: bytes | None) -> str | None:
        """What a request's keys start with; None if its LoRA adapter must bypass the pool."""
        adapter_digest = None
        if adapter is not None:
            adapter_digest = self.adapters.digest(adapter)
            if adapter_digest is None:
                return None
        return pool_prefix(self._settings.namespace, engine_fingerprint, adapter_digest)
