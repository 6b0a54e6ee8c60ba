"""What the workers have said of themselves: their layers, their weights and their stores' state."""

import json
import logging
import math
from collections import defaultdict

from vllm_kvpool import runtime
from vllm_kvpool.ascend_store.messages import BandShards, Hello, Report
from vllm_kvpool.ascend_store.scheduler.weights.policy import WeightVersions
from vllm_kvpool.format.fingerprint import fingerprint, short_digest
from vllm_kvpool.format.keys import KeySpace
from vllm_kvpool.host.fingerprint import older
from vllm_kvpool.host.weights.named import MIXED, UNKNOWN
from vllm_kvpool.store.guarded.breaker import StoreState
from vllm_kvpool.telemetry.metrics import LookupFailure, Metric, Recorder

logger = logging.getLogger("vllm.kvpool")

HELLO_STEPS = 16  # more steps than any engine has in flight, so each worker has had its turn
# A rank whose store is down says so in every step. Older news is from before an idle spell.
DOWN_NEWS_S = 1.0


class Workers:
    """Makes the engine's fingerprint from what the workers say, and follows their breakers."""

    def __init__(self, num_ranks: int, hello_timeout_s: float, weights: WeightVersions) -> None:
        self.num_ranks = num_ranks
        self.key_space = KeySpace()  # empty until every worker has said hello and named its weights
        self.bands: dict[int, list[BandShards]] = defaultdict(list)  # by KV cache group
        self.allow_tails = False
        self.have_opaque_pages = False
        self.keep_expiry = True  # until a hello says otherwise
        self._weights = weights
        self._parts: dict[str, str] = {}  # of the fingerprint, but for the weights'
        self._hello_timeout_s = hello_timeout_s
        self._hellos: dict[int, Hello] = {}  # by rank
        self._num_steps_without_hellos = 0
        self._first_step_at = 0.0
        self._gave_up_on_hellos = False
        self._last_reported_down_at = -math.inf
        self._store_states: dict[int, StoreState] = {}  # by rank
        self._test_keys: list[str] = []  # by rank, until they are sent
        self._has_unknown_code = False  # so no other engine has its fingerprint
        self._was_sharing: bool | None = None  # as last recorded

    @property
    def fingerprint(self) -> str:
        return self.key_space.fingerprint

    @property
    def store_state(self) -> StoreState:
        """The worst of any rank."""
        return max(self._store_states.values(), default=StoreState.UP)

    @property
    def awaits_hellos(self) -> bool:
        return not self._parts and not self._gave_up_on_hellos

    @property
    def checks_weights(self) -> bool:
        """Whether an engine with no request should step for that."""
        return bool(self._parts) and self._weights.needs_empty_steps

    def awaits_weights(self, *, is_handoff: bool) -> bool:
        """Whether a request should wait for the ranks to name their weights."""
        return bool(self._parts) and self._weights.checks.makes_wait(is_handoff=is_handoff)

    def store_state_is_known(self, as_of: float) -> bool:
        """False if a store was down well before `as_of`, with no news since. A step tells."""
        has_news = self._last_reported_down_at >= as_of - DOWN_NEWS_S
        return has_news or self.store_state is not StoreState.DOWN

    def why_unusable(self, as_of: float) -> LookupFailure | None:
        """Why no load or save could succeed. Every rank must do its part of each."""
        if not self._parts:
            return "worker"
        if self._weights.known is None:
            return "weights"
        if self.store_state is StoreState.DOWN and self.store_state_is_known(as_of):
            return "breaker"
        return None

    def record_sharing(self, recorder: Recorder) -> None:
        has_pool = bool(self._parts) and self.store_state is not StoreState.DOWN
        is_sharing = has_pool and self._weights.are_shared and not self._has_unknown_code
        if is_sharing != self._was_sharing:
            self._was_sharing = is_sharing
            recorder.record(Metric.IS_SHARING, int(is_sharing))

    def take_test_keys(self) -> list[str]:
        """Nothing while some rank has yet to connect, and so to store its test object."""
        if self.store_state is StoreState.DOWN:
            return []
        keys, self._test_keys = self._test_keys, []
        return keys

    def on_step(self) -> None:
        """Stop holding requests back for a hello that does not come. A late one still counts."""
        if not self.awaits_hellos:
            return
        if not self._num_steps_without_hellos:
            self._first_step_at = runtime.now()
        self._num_steps_without_hellos += 1
        is_late = runtime.now() > self._first_step_at + self._hello_timeout_s
        if is_late and self._num_steps_without_hellos > HELLO_STEPS:
            self._gave_up_on_hellos = True
            logger.warning(
                "kvpool serves without the pool: ranks %s have not reported their KV caches "
                "within ASCEND_CONNECT_TIMEOUT. Their model runner does not pass on the "
                "connector's worker metadata",
                sorted(set(range(self.num_ranks)) - self._hellos.keys()),
            )

    def on_report(self, report: Report) -> None:
        self._store_states |= report.store_states
        if StoreState.DOWN in report.store_states.values():
            self._last_reported_down_at = runtime.now()
        self._hellos.update((hello.rank, hello) for hello in report.hellos)
        if report.hellos and len(self._hellos) == self.num_ranks:
            self._combine_hellos()
        self._weights.checks.on_report(report)
        if report.hellos or report.weights:
            self.make_fingerprint()

    def make_fingerprint(self) -> None:
        """While the weights are in doubt it stays as it is, for the jobs from before."""
        weights = self._weights.known
        if weights is None or not self._parts:
            return
        parts = self._parts | weights.parts
        if (version := self._weights.version) is not None:
            parts["weight_version"] = json.dumps(version)[1:-1]
        if (current := fingerprint(parts)) == self.fingerprint:
            return
        ranks = [hello.store.older_parts for _, hello in sorted(self._hellos.items())]
        self.key_space = KeySpace(
            current, older.fingerprints(parts, ranks) if weights.are_as_loaded else ()
        )
        logger.info(
            "kvpool fingerprint %s: %s", self.fingerprint, json.dumps(parts, sort_keys=True)
        )
        if parts["weights"].startswith(MIXED):
            logger.warning(
                "kvpool shares only with engines whose ranks differ in the same way, since these "
                "ranks have loaded different weights. Give every node the same checkpoint"
            )

    def _parts_of_all_ranks(self) -> dict[str, str]:
        """The first rank's parts, and one more if another rank has other settings."""
        parts = dict(self._hellos[0].fingerprint_parts)
        differences = {
            f"{name} on rank {rank}": value
            for rank, hello in sorted(self._hellos.items())
            for name, value in hello.fingerprint_parts.items()
            if value != parts.get(name, "")
        }
        if differences:
            parts["other_ranks"] = short_digest([self.num_ranks, differences])
            logger.warning(
                "kvpool shares only with engines whose ranks differ in the same way, since these "
                "differ from rank 0: %s. Give every node the same environment",
                ", ".join(differences),
            )
        return parts

    def _combine_hellos(self) -> None:
        bands = sorted({band for hello in self._hellos.values() for band in hello.bands})
        self.bands.clear()
        for group, band, num_shards in sorted({(b.group, b.band, b.num_shards) for b in bands}):
            self.bands[group].append(BandShards(band, num_shards))
        self.allow_tails = all(band.allows_tails for band in bands)
        self.have_opaque_pages = any(band.opaque for band in bands)
        self.keep_expiry = all(hello.store.keeps_expiry for hello in self._hellos.values())
        self._test_keys = [self._hellos[rank].test_key for rank in sorted(self._hellos)]
        self._has_unknown_code = any(
            part.startswith(UNKNOWN)
            for hello in self._hellos.values()
            for part in hello.fingerprint_parts.values()
        )
        parts = self._parts_of_all_ranks()
        parts["kv_format"] = ", ".join(sorted({name for band in bands for name in band.formats}))
        parts["shards"] = " ".join(f"{b.group}:{b.band}:{b.num_shards}" for b in bands)
        parts["layers"] = short_digest([band.layers_digest for band in bands])
        if cuts := sorted({f"{band.group}: {band.cut}" for band in bands if band.cut}):
            parts["cut"] = ", ".join(cuts)
        self._parts = parts
