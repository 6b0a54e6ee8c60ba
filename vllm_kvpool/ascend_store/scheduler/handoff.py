"""The hand-off of a prompt's KV from a prefiller to a decoder, through the pool.

The prefiller saves as any engine does, and replies with a hint in `kv_transfer_params`. The
router copies the hint into the decoder's request. The decoder then repeats its lookup until the
pool has what the hint promises, or its time is up.
"""

import time
from dataclasses import dataclass
from typing import Any

import msgspec

from vllm_kvpool.ascend_store.engine.versions import Request
from vllm_kvpool.ascend_store.scheduler.cursor import SaveCursor
from vllm_kvpool.ascend_store.scheduler.identity import Identity
from vllm_kvpool.ascend_store.scheduler.search import PrefixSearch
from vllm_kvpool.ascend_store.scheduler.workers import Workers
from vllm_kvpool.logs import ThrottledWarnings
from vllm_kvpool.metrics import HandoffResult, Metric, Recorder
from vllm_kvpool.transfer.breaker import StoreState
from vllm_kvpool.transfer.identity.evidence import Claim, Reading, Suspicion

HINT_FIELD = "kvpool"
# A decoder asks again after an eighth of its wait so far, within these bounds.
MIN_POLL_S = 0.001
MAX_POLL_S = 0.05
MAX_POLLS_PER_S = 200  # of all of a decoder's hand-offs together
EXPIRED_WAIT_S = 1.0  # for a prefiller to replace a block that has expired


class Hint(msgspec.Struct, frozen=True):
    """From a prefiller, or a client posing as one. It decides only how long this request waits."""

    fingerprint: str  # the prefiller's
    tokens: int | None  # the longest hit that the prefiller's saves make; None if it dropped them
    prompt: str | None = None  # `Identity.prefix_digest` of those tokens
    pool: Claim | None = None  # which stores the prefiller saves to, if it knows


@dataclass(frozen=True, slots=True)
class TransferParams:
    """A request's `kv_transfer_params`, whatever a client put there."""

    remote_decode: bool  # a router will send this request on to a decoder
    remote_prefill: bool  # a point-to-point connector will bring this request's KV
    hint: Hint | None


def read_params(request: Request) -> TransferParams:
    params = request.kv_transfer_params if isinstance(request.kv_transfer_params, dict) else {}
    try:
        hint = msgspec.convert(params.get(HINT_FIELD), Hint | None)
    except (msgspec.MsgspecError, UnicodeError):
        hint = None
    return TransferParams(
        remote_decode=bool(params.get("do_remote_decode")),
        remote_prefill=bool(params.get("do_remote_prefill")),
        hint=hint,
    )


def params_for_decoder(hint: Hint) -> dict[str, Any]:
    return {HINT_FIELD: msgspec.to_builtins(hint)}


@dataclass(slots=True, eq=False)
class HandoffWait:
    """A decoder's wait for the KV that one hint promises. Only `Handoffs` changes it."""

    hint: Hint
    arrived_at: float  # the wait runs from the request's arrival, whether or not vLLM asks
    deadline: float
    num_promised_tokens: int = 0  # of what the hint promises, the hit that this request can use
    is_polling: bool = False  # a lookup has fallen short of that

    @property
    def suspicion(self) -> Suspicion | None:
        return Suspicion(self.hint.pool, self.arrived_at) if self.hint.pool else None


class Handoffs:
    """The decoder's half: whether each wait can succeed, how often it asks, and how it ended."""

    def __init__(self, workers: Workers, timeout_s: float, recorder: Recorder) -> None:
        self._workers = workers
        self._timeout_s = timeout_s
        self._recorder = recorder
        self._warnings = ThrottledWarnings()
        self._polling: set[HandoffWait] = set()
        self._reading: Reading | None = None

    def on_reading(self, reading: Reading | None) -> None:
        self._reading = reading or self._reading

    def hint(self, cursor: SaveCursor | None) -> Hint:
        """The prefiller's part: what it promises of a request that has finished."""
        fingerprint = self._workers.fingerprint
        store_takes_saves = self._workers.store_state < StoreState.NO_SAVES
        if not cursor or cursor.has_failed or not store_takes_saves:
            return Hint(fingerprint, None)
        identity, num_tokens = cursor.identity, cursor.num_promised_tokens
        if identity.retention.has_expired(time.time_ns()):
            return Hint(fingerprint, None)
        return Hint(
            fingerprint,
            num_tokens,
            identity.prefix_digest(num_tokens),
            self._reading.claim() if self._reading else None,
        )

    def begin(self, hint: Hint, arrived_at: float) -> HandoffWait:
        return HandoffWait(hint, arrived_at, arrived_at + self._timeout_s)

    def can_come(self, wait: HandoffWait, identity: Identity, search: PrefixSearch) -> bool:
        """False, having ended the wait, if the hint itself shows that its KV cannot come."""
        hint = wait.hint
        if wait.is_polling:
            return True
        if hint.fingerprint != self._workers.fingerprint:
            self.end(wait, "fingerprint")
        elif hint.tokens is None:
            self.end(wait, "dropped")
        elif hint.prompt not in (None, identity.prefix_digest(hint.tokens)):
            self.end(wait, "prompt")
        else:
            wait.num_promised_tokens = search.usable_tokens(hint.tokens)
            return True
        return False

    def next_poll_at(self, wait: HandoffWait) -> float:
        """When to ask again for KV that is not there yet; at the deadline at the latest."""
        wait.is_polling = True
        self._polling.add(wait)
        now = time.monotonic()
        pause_s = min(max((now - wait.arrived_at) / 8, MIN_POLL_S), MAX_POLL_S)
        others_s = (len(self._polling) - 1) / MAX_POLLS_PER_S
        return min(now + max(pause_s, others_s), wait.deadline)

    def on_expired(self, wait: HandoffWait) -> None:
        """A block has expired. If the prefiller still found it stored, it will not come."""
        wait.deadline = min(wait.deadline, time.monotonic() + EXPIRED_WAIT_S)

    def cancel(self, wait: HandoffWait) -> None:
        self._polling.discard(wait)

    def end(self, wait: HandoffWait, result: HandoffResult) -> None:
        """Count the wait, and say why if the decoder lacks what it hoped to load."""
        self.cancel(wait)
        waited_s = time.monotonic() - wait.arrived_at
        self._recorder.record(Metric.HANDOFF_WAIT_SECONDS, waited_s, result)
        reasons = {
            "fingerprint": f"the producer's fingerprint is {wait.hint.fingerprint[:80]!r} and this "
            f"engine's is {self._workers.fingerprint!r}; `kvpool doctor` compares their logs",
            "dropped": "the producer dropped the save",
            "prompt": "the producer had other tokens, or another salt, adapter or image",
            "pool": "the pools differ: the identities kept in the producer's stores and in this "
            "engine's show that they share none. Point both at one store",
            "timeout": "its KV did not come within ASCEND_TRANSFER_TIMEOUT",
        }
        if result in reasons:
            message = f"kvpool lacks part of a hand-off: {reasons[result]}"
            self._warnings.warn(result, message)
