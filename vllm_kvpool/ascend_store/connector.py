"""The facade that vLLM calls. Each method passes on to the scheduler side or to the worker side."""

import logging
from contextlib import ExitStack
from typing import Any

from vllm.distributed.kv_transfer.kv_connector.v1 import base

from vllm_kvpool.ascend_store import assembly
from vllm_kvpool.ascend_store.messages import Plan, Report
from vllm_kvpool.ascend_store.worker.load_errors import LoadErrors
from vllm_kvpool.host import facts
from vllm_kvpool.host.facts import Request
from vllm_kvpool.telemetry.prometheus import PoolPromMetrics, PoolStats

logger = logging.getLogger("vllm.kvpool")


class AscendStoreConnector(base.KVConnectorBase_V1, base.SupportsHMA):
    """Keeps KV cache in a pool that engines share.

    vLLM builds one in the engine core, for the scheduler side, and one in each worker.
    """

    _name = "AscendStoreConnector"  # the connector name whose defaults apply
    _scheduler: assembly.SchedulerSide
    _worker: assembly.WorkerSide

    def __init__(self, vllm_config: Any, role: Any, kv_cache_config: Any) -> None:
        super().__init__(vllm_config, role, kv_cache_config)
        self._assembly = assembly.Assembly(self._name, vllm_config, kv_cache_config)
        self._settings = self._assembly.settings
        self._closing = ExitStack()
        self._load_errors = LoadErrors()
        if role == base.KVConnectorRole.WORKER:
            self._worker = self._assembly.worker_side()
            self._closing.callback(self._worker.close)

    @classmethod
    def requires_piecewise_for_cudagraph(cls, extra_config: dict[str, Any]) -> bool:
        return assembly.needs_piecewise_graphs(extra_config)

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
        self._scheduler = self._assembly.scheduler_side()
        self._closing.callback(self._scheduler.close)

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

    def get_external_cache_hit_sources(self, request: Request, num_tokens: int) -> dict[Any, int]:
        """Since 0.32, vLLM calls this right after `update_state_after_alloc`."""
        sources = self._scheduler.sources_of_last_load(num_tokens)
        return {base.CacheHitSource(source): count for source, count in sources.items()}

    def build_connector_meta(self, scheduler_output: Any) -> Plan:
        return self._scheduler.build_plan(scheduler_output)

    def update_connector_output(self, connector_output: Any) -> None:
        self._scheduler.on_workers_output(connector_output)

    def request_finished(
        self, request: Request, block_ids: Any
    ) -> tuple[bool, dict[str, Any] | None]:
        self._scheduler.on_request_finished(request)
        # vLLM may free the request at once, since each save holds the blocks that it needs.
        return False, None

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
        assembly.check_before_load(cls._name, vllm_config, transfer_config, is_first=is_first)

    @classmethod
    def reserve_device_memory(cls, vllm_config: Any, transfer_config: dict[str, Any]) -> None:
        """The plugin calls this on each worker, before vLLM sizes the KV cache."""
        assembly.reserve_device_memory(cls._name, vllm_config, transfer_config)

    def register_kv_caches(self, kv_caches: dict[str, Any]) -> None:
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

    def clear_connector_metadata(self) -> None:
        super().clear_connector_metadata()
        self._worker.end_step()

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
            return None if facts.HAS_HOOKS or self._settings.is_idle else PoolStats()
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
