"""Where a request's lookup, its load and its last object end."""

from typing import Any

from vllm_kvpool.ascend_store.scheduler.lookup import Lookup
from vllm_kvpool.ascend_store.scheduler.request.tracked import LoadPlan, TrackedRequest
from vllm_kvpool.ascend_store.scheduler.search import PrefixSearch
from vllm_kvpool.ascend_store.scheduler.speeds import Speeds
from vllm_kvpool.ascend_store.scheduler.workers import Workers
from vllm_kvpool.host import facts
from vllm_kvpool.host.kv_cache import KVCache
from vllm_kvpool.settings import Settings
from vllm_kvpool.telemetry.hit_rule import HitRule


class Reach:
    def __init__(
        self, vllm_config: Any, cache: KVCache, settings: Settings, workers: Workers, speeds: Speeds
    ) -> None:
        self._cache = cache
        self._settings = settings
        self._workers = workers
        self._speeds = speeds
        self._lookahead_tokens = facts.lookahead_tokens(vllm_config)

    @property
    def rule(self) -> HitRule:
        """Holds once every worker has said hello."""
        at_boundaries = self._cache.resumes_only_at_boundaries
        return HitRule(
            boundary=self._cache.alignment,
            lookahead=self._lookahead_tokens,
            recurrent=self._cache.recurrent,
            allows_tails=self._workers.allow_tails and not at_boundaries,
            stops_before_last_token=at_boundaries or self._workers.have_opaque_pages,
        )

    def new_lookup(self, tracked: TrackedRequest) -> Lookup:
        request, identity, legs = tracked.request, tracked.identity, tracked.legs
        end_token = min(request.num_tokens - self._lookahead_tokens, identity.num_known_tokens)
        if self.rule.stops_before_last_token:
            end_token = min(end_token, request.num_tokens - 1)
        end_token = self._cache.align_down(max(0, end_token))
        if request.num_tokens == request.num_prompt_tokens:
            is_handoff = legs.is_prefill or legs.is_decode
            end_token = self.tail_end(tracked, is_handoff=is_handoff) or end_token
        search = PrefixSearch(self._cache, identity.chain, end_token, request.num_tokens)
        is_proof = tracked.fields.explains or tracked.fields.operation is not None
        return Lookup(identity, search, tracked.num_local_tokens, tracked.arrived_at, is_proof)

    def tail_end(self, tracked: TrackedRequest, *, is_handoff: bool) -> int | None:
        """Where the prompt's tail ends, if the prompt has a tail that is to be an object."""
        is_routed = tracked.legs.goes_to_decoder or tracked.legs.hint is not None
        if not ((self._settings.tails or (is_handoff and is_routed)) and self.rule.allows_tails):
            return None
        end = tracked.identity.prompt_end
        has_tail = end % self._cache.alignment and end <= tracked.identity.num_known_tokens
        return end if has_tail else None

    def load_end(self, tracked: TrackedRequest, lookup: Lookup) -> int:
        """As a rule, where the hit ends."""
        hit_end, hint = lookup.num_hit_tokens, tracked.legs.hint
        if hint and not self._settings.can_recompute and self._workers.fingerprint:
            # Try the whole hand-off, so that the request fails if some is missing.
            num_handed_off = lookup.search.end_token if hint.tokens is None else hint.tokens
            return max(lookup.search.usable_tokens(num_handed_off), hit_end)
        must_load = tracked.legs.is_decode or not self._settings.can_recompute
        if must_load or hit_end == lookup.num_local_tokens:
            return hit_end
        tracked.load_plan = tracked.load_plan or self._plan_load(tracked, lookup, hit_end)
        if (max_end := tracked.load_plan.max_end_token) is None:
            return hit_end
        return lookup.search.longest_hit(lookup.num_local_tokens, at_most=max_end)

    def _plan_load(self, tracked: TrackedRequest, lookup: Lookup, hit_end: int) -> LoadPlan:
        local_end = lookup.num_local_tokens
        num_tokens = self._speeds.tokens_worth_loading(
            hit_end - local_end, tracked.request.num_tokens, lookup.notes.tier
        )
        end = lookup.search.shortest_hit(local_end, local_end + num_tokens) if num_tokens else 0
        return LoadPlan(max_end_token=end if end < hit_end else None)
