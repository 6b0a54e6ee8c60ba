"""The facade that vLLM calls. Each method passes on to the scheduler side or to the worker side."""

import functools
import logging
import os
from contextlib import ExitStack
from typing import TYPE_CHECKING, Any

from vllm.distributed.kv_transfer.kv_connector.v1 import base

from vllm_kvpool import config
from vllm_kvpool.ascend_store import old_drivers, preflight
from vllm_kvpool.ascend_store.engine import fingerprint, patches, support, versions
from vllm_kvpool.ascend_store.engine.in_process import InProcessStepping
from vllm_kvpool.ascend_store.engine.kv_cache import KVCache
from vllm_kvpool.ascend_store.engine.patches.failed_loads import follow_on_load_failure
from vllm_kvpool.ascend_store.engine.versions import Request
from vllm_kvpool.ascend_store.frontend.install import has_frontend, install
from vllm_kvpool.ascend_store.idle import GatingScheduler, IdleScheduler, IdleWorker
from vllm_kvpool.ascend_store.messages import Plan, Report
from vllm_kvpool.ascend_store.prometheus import PoolPromMetrics, PoolStats
from vllm_kvpool.ascend_store.scheduler.scheduler import PoolScheduler
from vllm_kvpool.ascend_store.weights import live
from vllm_kvpool.ascend_store.weights.hooks import Core
from vllm_kvpool.ascend_store.worker import devices
from vllm_kvpool.ascend_store.worker.load_errors import LoadErrors
from vllm_kvpool.ascend_store.worker.worker import Worker
from vllm_kvpool.config.sparse import SparseDecode
from vllm_kvpool.errors import Mistakes

if TYPE_CHECKING:
    from vllm_kvpool.ascend_store.sparse.attention import SparseAttention
    from vllm_kvpool.ascend_store.sparse.requests import SparseRequests

logger = logging.getLogger("vllm.kvpool")

install()  # vLLM imports this module when it checks its config, with or without the plugin


@functools.cache
def _environment(engine_id: str) -> dict[str, str]:
    """As it was when this process first read that engine's settings, before any connector was
    built. vllm-ascend's point-to-point connectors set ASCEND_TRANSFER_TIMEOUT for themselves."""
    return {name: value for name, value in os.environ.items() if name.startswith("ASCEND_")}


class AscendStoreConnector(base.KVConnectorBase_V1, base.SupportsHMA):
    """Keeps KV cache in a pool that engines share.

    vLLM builds one in the engine core, for the scheduler side, and one in each worker.
    """

    _name = "AscendStoreConnector"  # the connector name whose defaults apply
    _scheduler: PoolScheduler | IdleScheduler
    _worker: Worker | IdleWorker
    # The two sides of sparse decoding, which an idle connector can have too.
    _sparse_requests: "SparseRequests | None" = None
    _sparse_attention: "SparseAttention | None" = None

    def __init__(self, vllm_config: Any, role: Any, kv_cache_config: Any) -> None:
        super().__init__(vllm_config, role, kv_cache_config)
        self._parents = patches.find_parents()
        settings = config.parse(
            vllm_config.kv_transfer_config.kv_connector_extra_config,
            connector=self._name,
            role=vllm_config.kv_transfer_config.kv_role,
            nested=self._parents.outer_transfer_config is not None,
            environment=_environment(vllm_config.instance_id),
        )
        self._settings = support.check(vllm_config, kv_cache_config, settings, self._parents)
        self._closing = ExitStack()
        self._load_errors = LoadErrors()
        if decode := self._settings.sparse_decode:
            self._start_sparse_decoding(decode)
        if self._settings.is_idle:
            self._worker = IdleWorker()
        elif role == base.KVConnectorRole.WORKER:
            self._worker = Worker(vllm_config, kv_cache_config, self._settings)
            self._closing.callback(self._worker.close)

    def _start_sparse_decoding(self, decode: SparseDecode) -> None:
        from vllm_kvpool.ascend_store.sparse import attention, requests
        from vllm_kvpool.ascend_store.sparse.support import check_engine

        block_size = check_engine(self._vllm_config, self._kv_cache_config)
        if self.role == base.KVConnectorRole.WORKER:
            self._sparse_attention = attention.SparseAttention(
                self._vllm_config, decode, block_size
            )
        else:
            logger.info("kvpool: %s", decode.describe())
            self._sparse_requests = requests.SparseRequests(
                self._parents.scheduler, decode, block_size
            )

    @classmethod
    def requires_piecewise_for_cudagraph(cls, extra_config: dict[str, Any]) -> bool:
        """A full graph replays without Python, so sparse decoding would silently not run."""
        return config.decodes_sparsely(extra_config)

    def shutdown(self) -> None:
        self._closing.close()

    # MultiConnector has each of these two only if all of its children do. An idle child must not
    # take them from the connector beside it.

    @property
    def supports_divergent_local_hybrid_hits(self) -> bool:
        return self._settings.is_idle and self._settings.has_sibling_loader

    @property
    def supports_transfer_polling(self) -> bool:
        return self._settings.is_idle and self._settings.has_sibling_loader

    # The scheduler side.

    requires_kv_delivery = False  # a decoder computes whatever does not come

    def bind_gpu_block_pool(self, gpu_block_pool: Any) -> None:
        """Every version of vLLM calls this, once its scheduler has a KV cache manager."""
        settings = self._settings
        if self._sparse_requests:
            self._sparse_requests.cap_prefix_cache()
        if settings.is_idle and self._has_gate:
            self._start_gate_alone(self._parents.scheduler)
        elif settings.is_idle:
            self._scheduler = IdleScheduler(gpu_block_pool, settings)
        else:
            self._start_scheduler(self._parents.scheduler)
        patches.mend_scheduler(
            self._parents.scheduler,
            self._vllm_config,
            has_gate=self._has_gate,
            is_guest=settings.is_idle and settings.has_sibling_loader,
        )

    @property
    def _has_gate(self) -> bool:
        """Whether the admission window applies. It covers a sibling's loads too."""
        gates_sibling = self._settings.saves or patches.lets_loads_deadlock(self._vllm_config)
        return self._settings.loads or (self._settings.has_sibling_loader and gates_sibling)

    def _view_cache(self, vllm_scheduler: Any) -> KVCache:
        dcp_size = self._vllm_config.parallel_config.decode_context_parallel_size
        groups = versions.cache_groups(self._kv_cache_config, dcp_size)
        return KVCache(vllm_scheduler.kv_cache_manager, groups)

    def _start_gate_alone(self, vllm_scheduler: Any) -> None:
        cache = self._view_cache(vllm_scheduler)
        self._scheduler = GatingScheduler(
            self._vllm_config, cache, self._settings, lambda: vllm_scheduler.running
        )
        patches.gate_first_allocations(vllm_scheduler, self._scheduler.admission)

    def _start_scheduler(self, vllm_scheduler: Any) -> None:
        cache = self._view_cache(vllm_scheduler)
        self._scheduler = scheduler = PoolScheduler(
            self._vllm_config,
            cache,
            self._settings,
            running=lambda: vllm_scheduler.running,
            is_sparse=self._sparse_requests.is_sparse if self._sparse_requests else lambda _: False,
            has_frontend=has_frontend(self._parents),
        )
        self._closing.callback(scheduler.close)
        follow_on_load_failure(vllm_scheduler, self._settings, scheduler.awaits_first_run)
        if self._has_gate:
            patches.gate_first_allocations(vllm_scheduler, scheduler.admission)
        if self._settings.loads:
            patches.delay_reused_request_ids(vllm_scheduler)
            patches.free_loaded_requests_on_reset(vllm_scheduler, scheduler.awaits_first_run)
        if self._settings.saves and cache.has_states_between_boundaries:
            patches.end_steps_on_boundaries(vllm_scheduler, cache.alignment)
        if self._settings.save_decode:
            patches.call_before_reset(vllm_scheduler, scheduler.unpin_windows)
        patches.add_to_replies(vllm_scheduler, scheduler.more_for_reply)
        if not versions.HAS_HOOKS:
            patches.backport_hooks(vllm_scheduler, scheduler.has_pending_work)
        if core := self._parents.engine_core:
            scheduler.weights.follow(Core(core, vllm_scheduler))
        if client := self._parents.in_process_client:
            InProcessStepping(client, vllm_scheduler, scheduler).install()

    def configure_dspark_prefix_cache(self, vllm_config: Any) -> bool:
        """vllm-ascend asks this on a DSpark prefiller beside `SfaRemoteD2HConnector`."""
        logger.warning(
            "kvpool loads nothing beside SfaRemoteD2HConnector with DSpark, which needs each "
            "prompt computed whole; set KVPOOL_USE_HOST_CONNECTOR=1 for hits on this engine"
        )
        return False

    def on_new_request(self, request: Request) -> None:
        self._scheduler.on_new_request(request)

    def may_load_async(self, request: Request) -> bool:
        """Lets vLLM 0.35's `--max-num-inflight-kv-loads` start loads while its slots are full."""
        return self._scheduler.may_load(request)

    def get_num_new_matched_tokens(
        self, request: Request, num_computed_tokens: int
    ) -> tuple[int | None, bool]:
        num_tokens = self._scheduler.get_num_tokens_to_load(request, num_computed_tokens)
        return num_tokens, bool(num_tokens)  # every load is asynchronous

    def update_state_after_alloc(
        self, request: Request, blocks: Any, num_external_tokens: int
    ) -> None:
        self._scheduler.on_blocks_allocated(request, num_external_tokens)

    def build_connector_meta(self, scheduler_output: Any) -> Plan:
        plan = self._scheduler.build_plan(scheduler_output)
        if self._sparse_requests:
            plan.sparse = self._sparse_requests.plan(scheduler_output)
        return plan

    def update_connector_output(self, connector_output: Any) -> None:
        self._scheduler.on_workers_output(connector_output)

    def request_finished(
        self, request: Request, block_ids: Any
    ) -> tuple[bool, dict[str, Any] | None]:
        # vLLM may free the request at once, since each save holds the blocks that it needs.
        return False, self._scheduler.on_request_finished(request)

    request_finished_all_groups = request_finished

    def has_pending_push_work(self) -> bool:
        return self._scheduler.has_pending_work()

    def has_pending_block_frees(self) -> bool:
        return self._scheduler.frees_blocks_soon()

    def take_events(self) -> list[Any]:
        return self._scheduler.take_events()

    def reset_cache(self) -> bool:
        self._scheduler.reset()
        return True

    # The worker side.

    @classmethod
    def check_settings(
        cls, vllm_config: Any, transfer_config: dict[str, Any], *, is_first: bool
    ) -> None:
        """The plugin calls this on each worker, before the weights load."""
        mistakes = Mistakes()
        settings = cls._read_settings(vllm_config, transfer_config, mistakes)
        support.check_flags(vllm_config, settings, mistakes)
        check_driver = functools.partial(old_drivers.check_role, vllm_config, settings.role)
        on_npu = versions.on_npu(vllm_config)
        preflight.check_stores(settings, mistakes, on_npu=on_npu, check_engine=check_driver)
        if is_first:  # which runs on the scheduler's host
            preflight.check_trace(settings, mistakes)
        mistakes.raise_any()
        if not settings.is_idle:  # whose digests are made as the weights load
            fingerprint.begin(vllm_config)
            live.digest_before_cpu_packing()

    @classmethod
    def reserve_device_memory(cls, vllm_config: Any, transfer_config: dict[str, Any]) -> None:
        """The plugin calls this on each worker, before vLLM sizes the KV cache."""
        settings = cls._read_settings(vllm_config, transfer_config)
        if not settings.is_idle:
            devices.reserve_buffers(vllm_config, settings)

    @classmethod
    def _read_settings(
        cls, vllm_config: Any, transfer_config: dict[str, Any], mistakes: Mistakes | None = None
    ) -> config.Settings:
        return config.parse(
            transfer_config.get("kv_connector_extra_config"),
            connector=cls._name,
            role=transfer_config.get("kv_role", "kv_both"),
            nested=vllm_config.kv_transfer_config.kv_connector.endswith("MultiConnector"),
            environment=_environment(vllm_config.instance_id),
            mistakes=mistakes,
        )

    def register_kv_caches(self, kv_caches: dict[str, Any]) -> None:
        if self._sparse_attention:
            self._sparse_attention.register(kv_caches)
        self._worker.register(kv_caches)

    def on_warmed_up(self) -> None:
        """The plugin calls this on each worker, once its graphs are captured."""
        self._worker.start()

    def drain_queued_saves(self) -> None:
        """vllm-ascend calls this before it closes Mooncake's links, for a trainer."""
        self._worker.drain()

    def unregister_kv_caches(self) -> None:
        self._worker.sleep()

    def restore_kv_caches(self) -> None:
        self._worker.wake()

    def bind_connector_metadata(self, connector_metadata: Plan) -> None:
        super().bind_connector_metadata(connector_metadata)
        self._worker.begin_step(connector_metadata)
        if self._sparse_attention and connector_metadata.sparse:
            self._sparse_attention.begin_step(connector_metadata.sparse)

    def clear_connector_metadata(self) -> None:
        super().clear_connector_metadata()
        if self._sparse_attention:
            self._sparse_attention.end_step()

    def start_load_kv(self, forward_context: Any, **kwargs: Any) -> None:
        self._worker.start_loads()

    def wait_for_layer_load(self, layer_name: str) -> None:
        """Nothing to wait for: a request runs only once all of its layers are loaded."""

    wait_for_layer_load_ready = wait_for_layer_load  # KVPP calls it, given `use_layerwise`

    def save_kv_layer(self, *args: Any, **kwargs: Any) -> None:
        """Nothing to do: an object spans layers, so saves start after the step."""

    def wait_for_save(self) -> None:
        self._worker.start_saves()

    def get_finished(self, finished_req_ids: set[str]) -> tuple[None, set[str] | None]:
        """Before 0.30, vLLM calls this, and hears of failed loads only by block."""
        loads = self._worker.collect()
        self._load_errors.add(loads.bad_blocks)
        return None, loads.finished or None

    def get_transfer_results(self, finished_req_ids: set[str]) -> Any:
        loads = self._worker.collect()
        results = base.KVConnectorTransferResults(finished_recving=loads.finished)
        if len(self._kv_cache_config.kv_cache_groups) > 1:  # vLLM then takes only whole requests
            results.failed_recving = loads.failed
        else:  # by block, so that the blocks before the first bad one are kept
            self._load_errors.add(loads.bad_blocks)
        return results

    def get_block_ids_with_load_errors(self) -> set[int]:
        return self._load_errors.take()

    def build_connector_worker_meta(self) -> Report | None:
        return self._worker.report()

    # Metrics. Workers send theirs to the scheduler side, in their reports.

    def get_kv_connector_stats(self) -> PoolStats | None:
        if self.role == base.KVConnectorRole.WORKER:
            # vLLM 0.23 asks the scheduler side only if a worker has returned something.
            return None if versions.HAS_HOOKS or self._settings.is_idle else PoolStats()
        samples = self._scheduler.take_samples()
        return PoolStats(samples) if samples else None

    @classmethod
    def build_kv_connector_stats(cls, data: dict[str, Any] | None = None) -> PoolStats:
        return PoolStats(data or {})

    @classmethod
    def build_prom_metrics(cls, *args: Any, **kwargs: Any) -> PoolPromMetrics:
        return PoolPromMetrics(*args, **kwargs)


class FileStoreConnector(AscendStoreConnector):
    """`AscendStoreConnector` with the `file` backend, and with tails by default."""

    _name = "FileStoreConnector"


UCMConnector = UnifiedCacheConnectorV1 = (
    FileStoreConnector  # UCM's names, where it is not installed
)


class MooncakeConnectorStoreV1(AscendStoreConnector):
    """A deprecated name of `AscendStoreConnector`."""

    def __init__(self, vllm_config: Any, role: Any, kv_cache_config: Any) -> None:
        logger.warning("MooncakeConnectorStoreV1 is deprecated; use AscendStoreConnector")
        super().__init__(vllm_config, role, kv_cache_config)
