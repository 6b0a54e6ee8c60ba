"""Reads each new request, and keeps its state until it has finished."""

from collections.abc import Callable
from typing import Any

from vllm_kvpool import runtime
from vllm_kvpool.ascend_store.scheduler.cursor import SaveCursor
from vllm_kvpool.ascend_store.scheduler.handoff import Legs
from vllm_kvpool.ascend_store.scheduler.lookup import STALE_AFTER_S
from vllm_kvpool.ascend_store.scheduler.request.fields import Intake
from vllm_kvpool.ascend_store.scheduler.request.identity import UNLIMITED, Identity, identify
from vllm_kvpool.ascend_store.scheduler.request.own_cache import OwnCache
from vllm_kvpool.ascend_store.scheduler.request.tracked import TrackedRequest
from vllm_kvpool.ascend_store.scheduler.weights.policy import WeightVersions
from vllm_kvpool.host import facts
from vllm_kvpool.host.facts import Request
from vllm_kvpool.host.fingerprint.media import preprocessing_digest
from vllm_kvpool.host.kv_cache import KVCache
from vllm_kvpool.settings import Settings


class Tracker:
    def __init__(
        self,
        vllm_config: Any,
        cache: KVCache,
        settings: Settings,
        intake: Intake,
        own_cache: OwnCache,
        weights: WeightVersions,
        has_exact_output: Callable[[Request], bool],
    ) -> None:
        self._cache = cache
        self._settings = settings
        self._intake = intake
        self._own_cache = own_cache
        self._weights = weights
        self._has_exact_output = has_exact_output
        self._lookahead_tokens = facts.lookahead_tokens(vllm_config)
        self._preprocessing = preprocessing_digest(vllm_config)
        self.by_id: dict[str, TrackedRequest] = {}

    def track(self, request: Request) -> TrackedRequest:
        """The request's state, which starts with the first call."""
        if (tracked := self.by_id.get(request.request_id)) is None:
            tracked = self.by_id[request.request_id] = self.read(request)
        return tracked

    def read(self, request: Request) -> TrackedRequest:
        """A new state for the present weights, which is not kept."""
        legs = Legs.of(request, self._settings)
        fields, retention, named_media = self._intake.read(request)
        identity = identify(
            request,
            self._weights.epoch,
            self._cache.hash_block_size,
            self._lookahead_tokens,
            named_media=named_media,
            preprocessing=self._preprocessing,
        )
        identity.retention = retention._replace(min_life_s=self._min_life_s(legs))
        self._own_cache.on_new_request(request, identity.retention)
        cursor = self._cursor(request, identity, legs) if fields.may_store else None
        return TrackedRequest(request, identity, legs, fields, cursor, runtime.now())

    def forget(self, request_id: str) -> None:
        del self.by_id[request_id]

    def _cursor(self, request: Request, identity: Identity, legs: Legs) -> SaveCursor | None:
        settings = self._settings
        if not (settings.saves and identity.num_known_tokens and self._weights.may_save(request)):
            return None
        saves_output = settings.save_decode and self._has_exact_output(request)
        max_end = min(UNLIMITED if saves_output else identity.prompt_end, identity.num_known_tokens)
        # What was loaded may have older keys, or be missing from some tier or by now from all.
        saves_loaded = bool(settings.migrate_from) or len(settings.backends) > 1 or legs.is_prefill
        return SaveCursor(self._cache, request, identity, max_end, saves_loaded=saves_loaded)

    def _min_life_s(self, legs: Legs) -> float:
        """The time that an expiring copy must have left, where its expiry could fail a request."""
        settings = self._settings
        load_s = STALE_AFTER_S + settings.transfer_timeout_s  # from an answer to its load's end
        if legs.is_prefill:
            return 2 * load_s  # this engine's load, and then the decoder's
        if legs.is_decode and not settings.can_recompute:
            return 0.0  # it has no other way to get the KV
        return load_s if settings.on_load_failure == "fail" else 0.0
