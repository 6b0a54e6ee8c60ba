"""Hears of the calls after which an engine's weights may be different.

Every release pauses, resets, updates and resumes by separate calls, in whatever order the trainer
makes them. The reset comes with the pause, and so before the update. From 0.27 there is also a
version, which `finish_weight_update` sets by a further call once the workers have the weights.
No connector hook tells of any of these. All calls run on the thread that schedules.
"""

from typing import Any, Protocol

from vllm_kvpool.host.patches.installer import Inner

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


class Listener(Protocol):
    def on_reset_or_resume(self) -> None: ...
    def on_discard(self) -> None: ...
    def on_worker_call(self, name: str) -> None: ...
    def on_version(self, version: str) -> None: ...


class WatchCore:
    """Tells the listener of each such call, and gives every release a weight version."""

    def __init__(self, engine_core: Any, listener: Listener) -> None:
        self._core = engine_core
        self._listener = listener

    def reset_prefix_cache(self, inner: Inner, *args: Any, **kwargs: Any) -> Any:
        self._listener.on_reset_or_resume()
        return inner(*args, **kwargs)

    def set_pause_state(self, inner: Inner, pause_state: Any) -> None:
        inner(pause_state)
        if pause_state.name == "UNPAUSED":
            self._listener.on_reset_or_resume()

    def set_weight_version(self, inner: Inner | None, weight_version: str) -> None:
        if inner:
            inner(weight_version)
        self._listener.on_version(str(weight_version))

    def collective_rpc(
        self,
        inner: Inner,
        method: Any,
        timeout: float | None = None,
        args: Any = (),
        kwargs: Any = None,
        *more: Any,
        **options: Any,
    ) -> Any:
        """The listener hears of it beforehand, since a call that fails can do half a job."""
        if method == SET_VERSION_RPC:
            return [self._core.set_weight_version(*args, **kwargs or {})]
        if method == "sleep" and (kwargs or {}).get("level", 1) >= 2:
            self._listener.on_discard()
        if not isinstance(method, str):
            self._listener.on_worker_call(getattr(method, "__name__", ""))
        elif method not in _HARMLESS:
            self._listener.on_worker_call(method)
        return inner(method, timeout, args, kwargs, *more, **options)


class WatchWorker:
    """A trainer in a worker's process can reach the model and the worker past the engine core."""

    def __init__(self) -> None:
        self.are_asleep = False
        self.were_written = False  # since its owner last cleared this

    def load_weights(self, inner: Inner, *args: Any, **kwargs: Any) -> Any:
        self.were_written = True
        return inner(*args, **kwargs)

    def sleep(self, inner: Inner, *args: Any, **kwargs: Any) -> Any:
        self.are_asleep = self.were_written = True
        return inner(*args, **kwargs)

    def wake_up(self, inner: Inner, *args: Any, **kwargs: Any) -> Any:
        tags = args[0] if args else kwargs.get("tags")
        if not tags or "weights" in tags:
            self.are_asleep = False
            self.were_written = True
        return inner(*args, **kwargs)
