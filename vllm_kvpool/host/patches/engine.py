"""Chooses the patches that an engine core needs, by its release, scheduler and settings."""

from collections.abc import Iterator
from typing import Any, Protocol

from vllm_kvpool.host import facts, releases
from vllm_kvpool.host.kv_cache import KVCache
from vllm_kvpool.host.parents import Parents, is_a
from vllm_kvpool.host.patches import (
    backports,
    failed_loads,
    local_hits,
    pauses,
    pipelines,
    requests,
    states,
)
from vllm_kvpool.host.patches.in_process import Jobs, StepInProcess
from vllm_kvpool.host.patches.installer import install
from vllm_kvpool.settings import Settings


class Pool(Jobs, Protocol):
    """What the patches ask of the scheduler side."""

    def awaits_first_run(self, request_id: str) -> bool: ...


def patch_engine(parents: Parents, *patches: object) -> None:
    scheduler, core = parents.scheduler, parents.engine_core
    manager = scheduler.kv_cache_manager
    owners = {
        "Scheduler": scheduler,
        "KVConnectorBase_V1": scheduler.connector,
        "KVCacheManager": manager,
        "KVCacheCoordinator": manager.coordinator,
        "HybridKVCacheCoordinator": manager.coordinator,
        "BlockPool": manager.block_pool,
        "EngineCore": core,
        "Executor": core and core.model_executor,
        "InprocClient": parents.in_process_client,
    }
    install(owners, *patches)


def needs_gate(vllm_config: Any, settings: Settings) -> bool:
    """Whether the admission window applies. It covers a sibling's loads too."""
    gates_sibling = settings.saves or _lets_loads_deadlock(vllm_config)
    return settings.loads or (settings.has_sibling_loader and gates_sibling)


def for_loads_and_saves(
    parents: Parents, settings: Settings, cache: KVCache, pool: Pool
) -> Iterator[object]:
    """For a pool that is not idle."""
    scheduler = parents.scheduler
    yield from follow_on_load_failure(scheduler, settings, pool)
    if settings.loads:
        yield requests.DelayReusedIds(scheduler)
        yield pauses.FreeLoaded(scheduler, pool.awaits_first_run)
    if settings.loads and hasattr(scheduler, "kv_holding_waiting"):
        yield pauses.PauseWithoutLoaders(scheduler, pool.awaits_first_run)
    if settings.saves and cache.has_states_between_boundaries:
        yield states.EndOnBoundary(cache.alignment)
    if not facts.HAS_HOOKS:
        yield backports.StepForJobs(pool.has_pending_work)
    if not facts.HAS_HOOKS and len(cache.all_groups) > 1:
        yield backports.RestartFailedLoads(scheduler)
        yield backports.ProtectLocalHits(scheduler.kv_cache_manager.coordinator)
    if parents.in_process_client:
        yield StepInProcess(parents.in_process_client, scheduler, pool)


def follow_on_load_failure(scheduler: Any, settings: Settings, pool: Pool) -> list[object]:
    """A sibling's failed loads go on following `kv_load_failure_policy`, unless the engine cannot
    recompute. The policy is set on the scheduler, since vllm-ascend checks the config again."""
    recomputes = settings.on_load_failure == "recompute"
    if not settings.has_sibling_loader or (settings.loads and not settings.can_recompute):
        scheduler.recompute_kv_load_failures = recomputes
    elif settings.loads and recomputes != scheduler.recompute_kv_load_failures:
        return [
            failed_loads.OwnFailuresFirst(scheduler, pool.awaits_first_run, recomputes=recomputes)
        ]
    return []


def for_faults_of_host(scheduler: Any, vllm_config: Any, settings: Settings) -> Iterator[object]:
    """For any pool. One that is idle beside another connector leaves that one's hits alone."""
    is_guest = settings.is_idle and settings.has_sibling_loader
    if not is_guest:
        yield from _for_hits(scheduler, vllm_config)
    recomputes = is_a(scheduler, "RecomputeScheduler")
    if recomputes and facts.ascend_has(releases.PADS_PROMPTS_WITH_DRAFTS):
        yield local_hits.DropPadding()
    if facts.is_batch_job_scheduler(scheduler):
        yield requests.ForgetFinishedHeads(scheduler)
    yield from _for_batches_in_flight(scheduler, vllm_config, settings)
    if settings.has_sibling_loader:
        yield from _for_siblings(scheduler, vllm_config, is_guest=is_guest)


def _for_hits(scheduler: Any, vllm_config: Any) -> Iterator[object]:
    coordinator = scheduler.kv_cache_manager.coordinator
    if hasattr(coordinator, "find_longest_cache_hit_per_group"):
        yield local_hits.WholeLocalHits(scheduler)
    if not facts.on_npu(vllm_config):
        return
    if facts.ascend_has(releases.CONSUMER_SKIPS_STATE_SPLIT):
        yield states.ConsumerSplit(scheduler)
    if facts.ascend_has(releases.STATE_HIT_OUTRUNS_DRAFTER):
        local_hits.end_state_hits_with_attention_hits(coordinator)
    has_drafter = getattr(scheduler, "use_eagle", False)
    if has_drafter and facts.ascend_has(releases.DRAFTER_SKIPS_STATE_SPLIT):
        yield states.DrafterSplit(scheduler)


def _for_batches_in_flight(
    scheduler: Any, vllm_config: Any, settings: Settings
) -> Iterator[object]:
    # With two batches, the one in flight has ended by the step after a preemption.
    if vllm_config.max_concurrent_batches > 2:
        yield pipelines.ResumeAfterOutput(vllm_config.max_concurrent_batches)
    if not facts.on_npu(vllm_config):
        return
    defers_frees = facts.ascend_has(releases.PREEMPTS_EVERY_REQUEST) and scheduler.defer_block_free
    if defers_frees and not settings.has_sibling_loader:
        yield pipelines.FreePreemptedAtOnce(scheduler)
    has_drafts = vllm_config.speculative_config and vllm_config.scheduler_config.async_scheduling
    if has_drafts and _has_windows(scheduler) and facts.ascend_has(releases.WINDOW_TRUSTS_DRAFTS):
        yield pipelines.KeepWindowsForDrafts(scheduler)
    is_pipelined = vllm_config.parallel_config.pipeline_parallel_size > 1
    recomputes = is_a(scheduler, "RecomputeScheduler")
    if is_pipelined and recomputes and facts.ascend_has(releases.RECOMPUTE_KEEPS_FENCES):
        yield pipelines.LiftFences(scheduler, vllm_config)


def _for_siblings(scheduler: Any, vllm_config: Any, *, is_guest: bool) -> Iterator[object]:
    if not is_guest:
        has_next_batch = vllm_config.max_concurrent_batches > 1
        yield failed_loads.ContainFailures(scheduler, has_next_batch=has_next_batch)
    # The balance scheduler takes the place of vLLM's class, and serves only that role.
    may_balance = scheduler.vllm_config.kv_transfer_config.kv_role == "kv_both"
    is_ascends = may_balance or vllm_config.scheduler_config.scheduler_cls is not None
    if facts.on_npu(vllm_config) and is_ascends and hasattr(scheduler, "kv_holding_waiting"):
        yield pauses.RunLoadedInPauses(scheduler)


def _has_windows(scheduler: Any) -> bool:
    """A recurrent group allows for drafts itself."""
    managers = scheduler.kv_cache_manager.coordinator.single_type_managers
    kinds = " ".join(facts.class_names(type(manager)) for manager in managers)
    return "SlidingWindow" in kinds or "ChunkedLocal" in kinds


def _lets_loads_deadlock(vllm_config: Any) -> bool:
    """Whether any connector's loads can take the blocks of a request that goes before them, so
    that neither runs. vLLM's own scheduler prevents that only for first come, first served."""
    scheduler_config = vllm_config.scheduler_config
    return scheduler_config.policy == "priority" or scheduler_config.scheduler_cls is not None
