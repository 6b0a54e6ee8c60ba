"""What the pool hears from vLLM's engine core, and does to it, when the weights change.

Every release pauses, resets, updates and resumes by separate calls, in whatever order the trainer
makes them. The reset comes with the pause, and so before the update. From 0.27 there is also a
version, which `finish_weight_update` sets by a further call once the workers have the weights.
No connector hook tells of any of these. All calls run on the thread that schedules.
"""

import secrets
from typing import Any, Protocol

from vllm_kvpool.ascend_store.engine.versions import Request

SET_VERSION_RPC = "kvpool_set_weight_version"
# The workers' methods that are known to leave the weights alone.
_HARMLESS = frozenset(
    """execute_model sample_tokens execute_dummy_batch take_draft_token_ids probe_forward
    add_lora remove_lora pin_lora list_loras reset_mm_cache reset_encoder_cache
    release_late_interaction_query_cache check_health synchronize_device shutdown profile
    profile_prefill_latency set_metrics_level get_supported_tasks get_model_inspection
    get_kv_connector_handshake_metadata notify_kv_cache_ready set_kv_cache_reclaimable
    extend_kv_cache update_max_model_len save_sharded_state compute_weight_checksums
    has_incomplete_weight_update supports_draft_weight_updates get_encoder_timing_stats
    save_tensorized_model""".split()  # noqa: SIM905
)
_STALE_SALT = f"kvpool-stale-{secrets.token_hex(16)}-"  # no client can know it


def has_stale_kv(request: Request) -> bool:
    """Whether the request had blocks when `Core.drop_cached_kv` was called."""
    return (request.cache_salt or "").startswith(_STALE_SALT)


class Listener(Protocol):
    def on_reset_or_resume(self) -> None: ...
    def on_discard(self) -> None: ...
    def on_worker_call(self, name: str) -> None: ...
    def on_version(self, version: str) -> None: ...


class Core:
    """One `EngineCore` and its scheduler. Each patch replaces a method of that one object."""

    def __init__(self, engine_core: Any, scheduler: Any) -> None:
        self._core = engine_core
        self._scheduler = scheduler

    @property
    def is_sleeping(self) -> bool:
        """Or paused, which comes first."""
        return bool(self._core.is_sleeping())

    def watch(self, listener: Listener) -> None:
        """It hears of a call to the workers beforehand, since one that fails can do half a job."""
        self._watch_worker_calls(listener)
        core, scheduler = self._core, self._scheduler
        reset, set_pause_state = scheduler.reset_prefix_cache, scheduler.set_pause_state
        set_version = getattr(core, "set_weight_version", lambda version: None)

        def reset_prefix_cache(*args: Any, **kwargs: Any) -> Any:
            listener.on_reset_or_resume()
            return reset(*args, **kwargs)

        def pause_or_resume(pause_state: Any) -> None:
            set_pause_state(pause_state)
            if pause_state.name == "UNPAUSED":
                listener.on_reset_or_resume()

        def set_weight_version(weight_version: str) -> None:
            set_version(weight_version)
            listener.on_version(str(weight_version))

        scheduler.reset_prefix_cache = reset_prefix_cache
        scheduler.set_pause_state = pause_or_resume
        core.set_weight_version = set_weight_version

    def _watch_worker_calls(self, listener: Listener) -> None:
        executor = self._core.model_executor
        call_workers = executor.collective_rpc

        def collective_rpc(
            method: Any,
            timeout: float | None = None,
            args: Any = (),
            kwargs: Any = None,
            *more: Any,
            **options: Any,
        ) -> Any:
            if method == SET_VERSION_RPC:
                return [self._core.set_weight_version(*args, **kwargs or {})]
            if method == "sleep" and (kwargs or {}).get("level", 1) >= 2:
                listener.on_discard()
            if not isinstance(method, str):
                listener.on_worker_call(getattr(method, "__name__", ""))
            elif method not in _HARMLESS:
                listener.on_worker_call(method)
            return call_workers(method, timeout, args, kwargs, *more, **options)

        executor.collective_rpc = collective_rpc

    def drop_cached_kv(self) -> None:
        """Keep later requests from hitting any KV that the engine has now, or derives from it.

        vLLM resets its prefix cache only when no request has blocks. Here such a request keeps
        them, and gets a salt of its own, under which it caches whatever it goes on to compute.
        """
        manager = self._scheduler.kv_cache_manager
        tables = [each.req_to_blocks for each in manager.coordinator.single_type_managers]
        for request_id, request in self._scheduler.requests.items():
            if any(table.get(request_id) for table in tables):
                request.cache_salt = _STALE_SALT + secrets.token_hex(8)
                request.block_hashes.clear()
                request.update_block_hashes()
        pool = manager.block_pool
        pool.evict_blocks({block.block_id for block in pool.blocks if not block.is_null})

    def encoded_media(self) -> frozenset[str]:
        """The identifiers of the images and the like whose encoder outputs the engine keeps."""
        return frozenset(getattr(self._scheduler.encoder_cache_manager, "cached", ()))
