"""What `on_reset` means.

isolate         After a reset, a resume or a call to the workers, the pool is off until they have
                checked their weights. The keys name the weights that they find.
keep            The keys name the checkpoint and the version, on the operator's word.
weight_version  The same, but from an update until its version is set, the pool is off.

Under the last two, nothing is saved from a sleep that discards the weights until they are back.
"""

import logging
import math
import re
from collections.abc import Callable

from vllm_kvpool import runtime
from vllm_kvpool.ascend_store.scheduler.weights.checks import WeightChecks
from vllm_kvpool.format.keys import digest, text_bytes
from vllm_kvpool.host.facts import Request
from vllm_kvpool.host.patches.weights import SET_VERSION_RPC
from vllm_kvpool.host.weights.core import Core, has_stale_kv
from vllm_kvpool.host.weights.named import Weights, WeightsCheck
from vllm_kvpool.settings import OnReset
from vllm_kvpool.telemetry.metrics import Reason

logger = logging.getLogger("vllm.kvpool")

FIRST_VERSION = "default"  # vLLM's name for the checkpoint's own weights
# The workers' methods that write weights: vLLM's own, and the usual names in trainers' extensions.
_UPDATE = re.compile(r"(update|load|reset)_weight|(start|finish)_(draft_)?weight_update")
BETWEEN_CALLS_S = 5.0  # a trainer whose last call to the workers is older than this has finished


class WeightVersions:
    """Follows one engine's weights. It calls `start_over` whenever the requests that are in the
    engine may have KV of other weights, or must have other keys."""

    def __init__(
        self,
        on_reset: OnReset,
        num_ranks: int,
        start_over: Callable[[], None],
        *,
        has_peers: bool = False,
    ) -> None:
        """Peers are the engines that share experts with this one."""
        self._has_peers = has_peers
        self.checks = WeightChecks(num_ranks, self._drop_cached_kv)
        self._policy = on_reset
        self._start_over = start_over
        self._core: Core | None = None
        self._are_discarded = False
        self._last_call_at = -math.inf
        self._version: str | None = FIRST_VERSION  # None from an update until it gets a version
        self._stale_media: frozenset[str] = frozenset()  # encoded by the weights before these

    def follow(self, core: Core) -> None:
        self._core = core

    @property
    def known(self) -> Weights | None:
        """None while the pool must be off."""
        return None if self._version is None else self.checks.weights

    @property
    def version(self) -> str | None:
        """The version that keys must name, if any."""
        is_named = self._policy != "isolate" and self._version != FIRST_VERSION
        return self._version if is_named else None

    @property
    def why_apart(self) -> Reason | None:
        """Why the engine cannot hit what was stored before its last reset or update, unless a
        version says so."""
        if self._version is None:
            return "no_weight_version"
        weights = self.checks.weights
        if weights is None:
            return "isolated" if self.checks.last_known else None  # else it is still starting
        return None if weights.are_as_loaded else "isolated"

    @property
    def epoch(self) -> str:
        """Seeds every hash chain, so a job names its own weights, whenever it reaches a rank."""
        if self.version is not None:
            return f"version {digest(text_bytes(self.version)).hex()[:32]}"
        weights = self.checks.last_known
        return "" if weights is None or weights.are_as_loaded else weights.parts["weights"]

    @property
    def needs_empty_steps(self) -> bool:
        """Not after a worker call, unless a peer may wait for the answer. A trainer makes hundreds
        of calls in a row, and then a reset."""
        is_due = self.checks.is_open and (self._has_peers or not self.checks.follows_call)
        return is_due and not self._is_sleeping

    @property
    def are_shared(self) -> bool:
        """Whether the engine saves under keys that another with these weights would have."""
        return self.known is not None and not (self.known.are_private or self._are_discarded)

    def are_left_alone(self) -> bool:
        """Whether a step that nothing needs would disturb no sleep, pause or update."""
        return not self._is_sleeping and runtime.now() > self._last_call_at + BETWEEN_CALLS_S

    def ask_in_step(self, *, runs_model: bool) -> WeightsCheck | None:
        """A pause can let requests run to their end. The weights are then still there."""
        if self.checks.is_open and (runs_model or not self._is_sleeping):
            return self.checks.ask_in_step(runs_model=runs_model)
        return None

    def may_save(self, request: Request) -> bool:
        """Whether all of the request's KV will come from the weights that the keys name."""
        media = (feature.identifier for feature in request.mm_features)
        is_stale = has_stale_kv(request) or not self._stale_media.isdisjoint(media)
        return self._version is not None and not (is_stale or self._are_discarded)

    # What the patch `WatchCore` hears.

    def on_reset_or_resume(self) -> None:
        if self._policy == "isolate":
            self.checks.begin()

    def on_discard(self) -> None:
        """A plain `wake_up` lets requests run before the weights are back."""
        if self._policy != "isolate":
            self._are_discarded = True
            self._start_over()
            logger.info(
                "kvpool saves nothing after this sleep until the weights are reloaded or get a "
                "version"
            )

    def on_worker_call(self, name: str) -> None:
        self._last_call_at = runtime.now()
        if self._policy == "isolate":
            self.checks.begin(follows_call=True)
        if not _UPDATE.search(name):
            return
        # Under `isolate`, a long check would drop it too late for the requests that do not wait.
        if self._policy == "isolate" or self._are_discarded:
            self._are_discarded = False
            self._drop_cached_kv()
        if self._policy == "weight_version" and self._version is not None:
            self._version = None
            self._start_over()
            logger.info(
                "kvpool weight version is unknown, so the pool is off until the update gets one "
                "from finish_weight_update, update_weight_version or %s",
                SET_VERSION_RPC,
            )

    def on_version(self, version: str) -> None:
        if version == self._version and not self._are_discarded:
            return
        self._version = version
        self._are_discarded = False
        self._drop_cached_kv()
        if self._policy == "isolate":
            self.checks.begin()
        else:
            logger.info("kvpool weight version is %r", version)

    @property
    def _is_sleeping(self) -> bool:
        return self._core is not None and self._core.is_sleeping

    def _drop_cached_kv(self) -> None:
        if self._core:
            self._core.drop_cached_kv()
            self._stale_media = self._core.encoded_media()
        self._start_over()
