"""How far a request hit, and why no further: for its reply, and for a metric."""

import json
import logging
from dataclasses import dataclass
from typing import Any

from vllm_kvpool.ascend_store.scheduler.lookup import Lookup
from vllm_kvpool.host.frontend.fields import EXPLAIN
from vllm_kvpool.telemetry.metrics import JobFailure, LookupFailure, Metric, Reason, Recorder

logger = logging.getLogger("vllm.kvpool")

_OF_FAILED_LOOKUPS: dict[LookupFailure, Reason] = {
    "breaker": "store_down",
    "store": "store_down",
    "timeout": "lookup_timeout",
    "worker": "lookup_timeout",
    "unreadable": "load_failed",
    "adapter": "bypassed",
}


@dataclass(slots=True)
class Explanation:
    """Of the first time that a request got blocks. What it loads after a preemption is left out."""

    local_tokens: int
    pool_tokens: int
    reason: Reason
    _load_has_failed: bool = False
    _is_final: bool = False

    def on_load_failed(self, failure: JobFailure) -> None:
        if not self._is_final:
            self._load_has_failed = True
            self.reason = "expired" if failure == "expired" else "load_failed"

    def finish(self, num_computed_tokens: int, recorder: Recorder) -> None:
        """The request starts to run after so many tokens, or has ended. Counts it once."""
        if self._is_final:
            return
        self._is_final = True
        if self._load_has_failed:
            self.pool_tokens = min(self.pool_tokens, num_computed_tokens - self.local_tokens)
            self.pool_tokens = max(0, self.pool_tokens)
        recorder.record(Metric.REQUESTS, 1, self.reason)

    def tell(self, request_id: str) -> dict[str, Any]:
        """The reply's parameters. Most streams have no place for those, so it is logged too."""
        said = {name: getattr(self, name) for name in ("local_tokens", "pool_tokens", "reason")}
        logger.info("kvpool explains request %r: %s", request_id, json.dumps(said))
        return {EXPLAIN: said}


def why_hit_ended(lookup: Lookup | None, end_token: int, why_apart: Reason | None) -> Reason:
    """For a hit up to `end_token`. `why_apart` is that of `WeightVersions`."""
    if lookup is None:
        return "bypassed"
    search = lookup.search
    if lookup.num_local_tokens >= search.max_hit_tokens > 0:  # the pool had no part in this hit
        if not lookup.is_proof:
            return "bypassed"
        end_token = search.longest_hit(0)
    elif end_token < lookup.num_hit_tokens:  # another connector loads it
        return "bypassed"
    if end_token >= search.max_hit_tokens:
        is_all_known = lookup.identity.num_known_tokens >= lookup.identity.prompt_end
        return "complete" if is_all_known else "bypassed"
    if lookup.failure == "weights":
        return why_apart or "bypassed"
    if lookup.failure:
        return _OF_FAILED_LOOKUPS[lookup.failure]
    if lookup.notes.ends_at_expired:
        return "expired"
    return "store_down" if lookup.notes.lacks_tier else why_apart or "not_stored"
