"""Reads an engine's settings, and puts each side of the connector together for it."""

import functools
import os
from collections.abc import Iterator
from typing import Any

from vllm_kvpool import settings as options
from vllm_kvpool.ascend_store import preflight
from vllm_kvpool.ascend_store.idle import GatingScheduler, IdleScheduler, IdleWorker
from vllm_kvpool.ascend_store.scheduler.scheduler import PoolScheduler
from vllm_kvpool.ascend_store.worker import devices
from vllm_kvpool.ascend_store.worker.worker import Worker
from vllm_kvpool.errors import Mistakes
from vllm_kvpool.host import facts, fingerprint, old_drivers, support
from vllm_kvpool.host.frontend.install import install as check_frontends
from vllm_kvpool.host.kv_cache import KVCache
from vllm_kvpool.host.parents import find_parents
from vllm_kvpool.host.patches import engine as patches
from vllm_kvpool.host.patches.admission import AdmissionGate
from vllm_kvpool.host.patches.idle_steps import StepWhenIdle
from vllm_kvpool.host.patches.operations import AnswerOperations
from vllm_kvpool.host.patches.pauses import ReleaseWindows
from vllm_kvpool.host.patches.replies import HoldReplies
from vllm_kvpool.host.patches.resets import WatchResets
from vllm_kvpool.host.patches.weights import WatchCore
from vllm_kvpool.host.weights import live
from vllm_kvpool.host.weights.core import Core
from vllm_kvpool.settings import Settings

SchedulerSide = PoolScheduler | IdleScheduler
WorkerSide = Worker | IdleWorker

check_frontends()  # vLLM imports the connector to check its config, with or without the plugin


class Assembly:
    """Create it in the connector's constructor. It refuses an engine that the pool cannot serve."""

    def __init__(self, connector_name: str, vllm_config: Any, kv_cache_config: Any) -> None:
        self._vllm_config = vllm_config
        self._kv_cache_config = kv_cache_config
        self._parents = find_parents()
        is_nested = self._parents.outer_transfer_config is not None
        transfer_config = vars(vllm_config.kv_transfer_config)
        settings = _read_settings(connector_name, vllm_config, transfer_config, is_nested)
        self.settings = support.check(vllm_config, kv_cache_config, settings, self._parents)
        self._sparse = None
        if decode := self.settings.sparse_decode:
            from vllm_kvpool.ascend_store.sparse_sides import SparseSides

            self._sparse = SparseSides(
                vllm_config, kv_cache_config, decode, self._parents.scheduler
            )

    def worker_side(self) -> WorkerSide:
        side: WorkerSide = IdleWorker()
        if not self.settings.is_idle:
            side = Worker(self._vllm_config, self._kv_cache_config, self.settings)
        return self._sparse.around_worker(side) if self._sparse else side

    def scheduler_side(self) -> SchedulerSide:
        """Once vLLM's scheduler has its KV cache manager. This patches the engine core."""
        config, settings, scheduler = self._vllm_config, self.settings, self._parents.scheduler
        has_gate = patches.needs_gate(config, settings)
        needed: list[object] = []
        side: SchedulerSide
        if not settings.is_idle:
            cache = self._view_cache()
            side = self._pool_scheduler(cache)
            needed += self._patches_for(side, cache)
        elif has_gate:
            side = GatingScheduler(config, self._view_cache(), settings, lambda: scheduler.running)
        else:
            side = IdleScheduler(scheduler.kv_cache_manager, settings)
        if has_gate and isinstance(side, PoolScheduler | GatingScheduler):
            side.admission.queue_keeps_order = not facts.is_batch_job_scheduler(scheduler)
            needed.append(AdmissionGate(scheduler.kv_cache_manager, side.admission))
        needed.append(AnswerOperations(scheduler, side.operations))
        needed += patches.for_faults_of_host(scheduler, config, settings)
        if self._sparse:
            needed.append(self._sparse.patch())
        patches.patch_engine(self._parents, *needed)
        return self._sparse.around_scheduler(side) if self._sparse else side

    def _view_cache(self) -> KVCache:
        dcp_size = self._vllm_config.parallel_config.decode_context_parallel_size
        groups = facts.cache_groups(self._kv_cache_config, dcp_size)
        return KVCache(self._parents.scheduler.kv_cache_manager, groups)

    def _pool_scheduler(self, cache: KVCache) -> PoolScheduler:
        scheduler = self._parents.scheduler
        return PoolScheduler(
            self._vllm_config,
            cache,
            self.settings,
            running=lambda: scheduler.running,
            has_exact_output=self._sparse.is_dense if self._sparse else lambda _: True,
            has_frontend=self._parents.has_frontend,
        )

    def _patches_for(self, side: PoolScheduler, cache: KVCache) -> Iterator[object]:
        yield HoldReplies(side.replies)
        yield from patches.for_loads_and_saves(self._parents, self.settings, cache, side)
        if self.settings.save_decode:
            yield ReleaseWindows(side.saves.windows.release_all)
        if side.events.is_on:
            yield WatchResets(side.events.on_all_cleared)
        if core := self._parents.engine_core:
            side.weights.follow(Core(core, self._parents.scheduler))
            yield WatchCore(core, side.weights)
            if StepWhenIdle.suits(core):
                yield StepWhenIdle(core, side.weights.are_left_alone)


def needs_piecewise_graphs(extra_config: dict[str, Any]) -> bool:
    """A full graph replays without Python, so sparse decoding would silently not run."""
    return options.decodes_sparsely(extra_config)


def check_before_load(
    connector_name: str, vllm_config: Any, transfer_config: dict[str, Any], *, is_first: bool
) -> None:
    """Name every mistake that can be known before the weights load."""
    mistakes = Mistakes()
    is_nested = _is_nested(vllm_config)
    settings = _read_settings(connector_name, vllm_config, transfer_config, is_nested, mistakes)
    support.check_flags(vllm_config, settings, mistakes)
    check_driver = functools.partial(old_drivers.check_role, vllm_config, settings.role)
    on_npu = facts.on_npu(vllm_config)
    preflight.check_stores(settings, mistakes, on_npu=on_npu, check_engine=check_driver)
    if is_first:  # which runs on the scheduler's host
        preflight.check_trace(settings, mistakes)
    mistakes.raise_any()
    if not settings.is_idle:  # whose digests are made as the weights load
        fingerprint.begin(vllm_config)
        live.digest_before_cpu_packing()


def reserve_device_memory(
    connector_name: str, vllm_config: Any, transfer_config: dict[str, Any]
) -> None:
    settings = _read_settings(connector_name, vllm_config, transfer_config, _is_nested(vllm_config))
    if not settings.is_idle:
        devices.reserve_buffers(vllm_config, settings)


def _is_nested(vllm_config: Any) -> bool:
    """By the engine's own config. A connector under MultiConnector is given one of its own."""
    return bool(vllm_config.kv_transfer_config.kv_connector.endswith("MultiConnector"))


def _read_settings(
    connector_name: str,
    vllm_config: Any,
    transfer_config: dict[str, Any],
    is_nested: bool,
    mistakes: Mistakes | None = None,
) -> Settings:
    return options.parse(
        transfer_config.get("kv_connector_extra_config"),
        connector=connector_name,
        role=transfer_config.get("kv_role", "kv_both"),
        nested=is_nested,
        environment=_environment(vllm_config.instance_id),
        mistakes=mistakes,
    )


@functools.cache
def _environment(engine_id: str) -> dict[str, str]:
    """As it was when this process first read that engine's settings, before any connector was
    built. vllm-ascend's point-to-point connectors set ASCEND_TRANSFER_TIMEOUT for themselves."""
    return {name: value for name, value in os.environ.items() if name.startswith("ASCEND_")}
