"""Asks the first worker which of a waiting request's blocks the pool has."""

import itertools
import math
import time
from collections.abc import Callable
from dataclasses import dataclass
from enum import Enum, auto

from vllm_kvpool.ascend_store.messages import Answer, Query
from vllm_kvpool.ascend_store.rpc import LookupClient
from vllm_kvpool.ascend_store.scheduler.handoff import Handoffs, HandoffWait
from vllm_kvpool.ascend_store.scheduler.identity import Identity
from vllm_kvpool.ascend_store.scheduler.search import PrefixSearch
from vllm_kvpool.ascend_store.scheduler.workers import Workers
from vllm_kvpool.config import Settings
from vllm_kvpool.logs import ThrottledWarnings
from vllm_kvpool.metrics import LookupFailure, Metric, Recorder

# The queries that are out cover at most this many tokens, or there is just one. That bounds the
# hashing in one step, and the queue at the worker.
MAX_ASKED_TOKENS = 256 << 10
MIN_QUERY_TOKENS = 4 << 10  # what a short query counts for, since each has a fixed cost
# A request that has to wait after its lookup asks again, since a store evicts and fills meanwhile.
RENEW_AFTER_S = 2.0
STALE_AFTER_S = 5.0
# An engine's only request waits this long for its first answer, which saves it an empty step.
FIRST_ANSWER_MS = 5

_WARNINGS: dict[LookupFailure, str] = {
    "timeout": "kvpool cut a lookup short, which took longer than ASCEND_CONNECT_TIMEOUT",
    "worker": "kvpool gets no answer to lookups: run the first worker on the scheduler's host",
}


class LookupState(Enum):
    """The life cycle of a lookup, which docs/architecture.md draws."""

    TO_ASK = auto()  # its next query goes out from `ask_at` on, when there is room for it
    ASKED = auto()  # a query is out. A decoder that still lacks its hand-off goes back to TO_ASK
    SETTLED = auto()  # the hit is known. Back to TO_ASK when that knowledge ages
    DROPPED = auto()  # the pool could not tell, so the hit is what was found. It ages too


@dataclass(slots=True, eq=False)
class Lookup:
    """One request's stay in the waiting queue. A preempted request gets a new lookup."""

    identity: Identity
    search: PrefixSearch
    num_local_tokens: int  # the engine's own hit, when vLLM last asked about the request
    arrived_at: float = 0.0  # of the request
    handoff: HandoffWait | None = None  # set while a hand-off is awaited
    names_pool: bool = False  # the request is a prefiller's, whose hint says which pool it has
    state: LookupState = LookupState.TO_ASK
    ask_at: float = 0.0

    # The latest query.
    query_id: int = 0
    asked_at: float = 0.0
    asked_from_token: int = 0  # the pool was not asked about the blocks before this token
    asked_for_all: bool = False  # and not only for the blocks that a hand-off still lacks

    # The age of what is known. A hit stays usable while it is being renewed.
    renew_at: float = -math.inf
    stale_at: float = -math.inf
    was_stale_on_arrival: bool = False  # the latest answer, when the scheduler side read it

    # What the answers say besides the hit.
    failure: LookupFailure | None = None  # why it is DROPPED
    has_other_keys: bool = False  # some blocks expire, or have older keys
    ends_at_expired: bool = False
    lacks_tier: bool = False

    # `Lookups` owns the fields above, and `Loads` these two.
    waits_for: str | None = None  # the request that is loading the same prefix
    has_waited: bool = False

    @property
    def num_hit_tokens(self) -> int:
        """The longest prefix that the engine and the pool are known to have between them."""
        return self.search.longest_hit(self.num_local_tokens)

    @property
    def awaits_prefiller(self) -> bool:
        """Whether the pool has answered, and what it lacks is still on its way there."""
        return self.handoff is not None and self.handoff.is_polling


class Lookups:
    """Moves each lookup on whenever vLLM asks about its request. A lookup reserves nothing.

    The worker times a query from when it starts on it, so a wait for a turn costs no hit.
    """

    def __init__(
        self, workers: Workers, handoffs: Handoffs, settings: Settings, recorder: Recorder
    ) -> None:
        self._workers = workers
        self._handoffs = handoffs
        self._recorder = recorder
        self._loads_must_not_fail = settings.on_load_failure == "fail"
        # A live worker ends some query within one timeout.
        self.max_silence_s = 2 * settings.connect_timeout_s
        self._warnings = ThrottledWarnings()
        self._client = LookupClient()
        self._query_ids = itertools.count(1)
        self._asked: dict[int, Lookup] = {}  # the lookups in state ASKED, by query id
        self._asked_if_erased: dict[int, Callable[[Answer], None]] = {}  # the same
        self._num_asked_tokens = 0
        self._has_received = False  # in this step
        self._is_out_of_room = False  # in this step, so no shorter query overtakes a long one
        self._last_answer_at = -math.inf
        self._unreachable_since: float | None = None

    @property
    def address(self) -> str:
        """Where the first worker connects, to answer queries."""
        return self._client.address

    def poll(self, lookup: Lookup, num_local_tokens: int, *, is_alone: bool = False) -> bool:
        """Send or receive what is due, and return whether the lookup's hit may be used.

        It waits only if the engine has no other request, and then briefly and once for a lookup.
        """
        self.receive()
        now = time.monotonic()
        lookup.num_local_tokens = num_local_tokens
        if failure := self._workers.why_unusable(lookup.arrived_at):
            lookup.search.forget()
            self._drop(lookup, failure)
            return True
        if not self._workers.store_state_is_known(lookup.arrived_at):
            return False
        if num_local_tokens < lookup.asked_from_token and lookup.state is not LookupState.DROPPED:
            lookup.renew_at = lookup.stale_at = -math.inf  # the engine has evicted its own part
        if lookup.state in (LookupState.SETTLED, LookupState.DROPPED) and now > lookup.renew_at:
            lookup.state = LookupState.TO_ASK
        if lookup.state is LookupState.TO_ASK and now >= lookup.ask_at:
            is_first = not lookup.query_id
            self._ask(lookup, now)
            if is_alone and is_first and lookup.query_id:
                self._client.wait(FIRST_ANSWER_MS)
                self._has_received = False
                self.receive()
        elif lookup.state is LookupState.ASKED:
            silence_s = now - max(lookup.asked_at, self._last_answer_at)
            if silence_s > self.max_silence_s:
                self._drop(lookup, "worker")
        return now <= lookup.stale_at

    def ask_if_erased(self, salt_tag: str, on_answer: Callable[[Answer], None]) -> bool:
        """False if the first worker cannot be reached."""
        query = Query(next(self._query_ids), "", None, [], salt_tag=salt_tag, asks_if_erased=True)
        if is_sent := self._client.send(query):
            self._asked_if_erased[query.id] = on_answer
        return is_sent

    def end_step(self) -> None:
        """Read the answers also in a step in which vLLM asked about no request."""
        self.receive()
        self._has_received = False
        self._is_out_of_room = False

    def count(self, lookup: Lookup) -> None:
        """Record the hit of a request that is admitted. Until then it can still change."""
        num_local_tokens = lookup.num_local_tokens
        if (num_wanted_tokens := lookup.search.max_hit_tokens - num_local_tokens) > 0:
            self._recorder.record(Metric.LOOKUP_TOKENS, num_wanted_tokens)
            self._recorder.record(Metric.HIT_TOKENS, lookup.num_hit_tokens - num_local_tokens)

    def cancel(self, lookup: Lookup) -> None:
        """The request waits no more."""
        self._take_back_query(lookup)
        if lookup.handoff:
            self._handoffs.cancel(lookup.handoff)

    def close(self) -> None:
        self._client.close()

    def _ask(self, lookup: Lookup, now: float) -> None:
        search = lookup.search
        if lookup.num_local_tokens >= search.max_hit_tokens:
            lookup.asked_from_token = lookup.num_local_tokens
            lookup.renew_at = now + RENEW_AFTER_S
            self._settle(lookup)
            return
        if self._asked and self._num_asked_tokens + _cost_tokens(lookup) > MAX_ASKED_TOKENS:
            self._is_out_of_room = True
        if self._is_out_of_room:
            return
        if lookup.handoff and not self._handoffs.can_come(lookup.handoff, lookup.identity, search):
            lookup.handoff = None
        recheck = now > lookup.renew_at
        groups = search.next_queries(lookup.num_local_tokens, self._workers.bands, recheck=recheck)
        query_id = next(self._query_ids)
        fingerprint, older = self._workers.fingerprint, self._workers.older_fingerprints
        query = Query(
            query_id,
            fingerprint,
            lookup.identity.adapter,
            groups,
            older,
            lookup.identity.retention.salt_tag,
            names_pool=lookup.names_pool,
            suspicion=lookup.handoff.suspicion if lookup.handoff else None,
            # A hand-off's objects are still landing, in any order.
            is_exact=self._loads_must_not_fail or lookup.handoff is not None,
            min_life_s=lookup.identity.retention.min_life_s,
        )
        if not self._client.send(query):
            self._on_worker_not_connected(lookup, now)
            return
        self._unreachable_since = None
        self._asked[query_id] = lookup
        self._num_asked_tokens += _cost_tokens(lookup)
        lookup.state = LookupState.ASKED
        lookup.query_id = query_id
        lookup.asked_at = now
        lookup.asked_for_all = recheck
        lookup.asked_from_token = lookup.num_local_tokens

    def _on_worker_not_connected(self, lookup: Lookup, now: float) -> None:
        if self._unreachable_since is None:
            self._unreachable_since = now
        elif now > self._unreachable_since + self.max_silence_s:
            self._drop(lookup, "worker")

    def receive(self) -> None:
        """Once a step, so that the room for queries bounds the work of that step."""
        if self._has_received or not (self._asked or self._asked_if_erased):
            return
        self._has_received = True
        for answer in self._client.receive():
            self._last_answer_at = time.monotonic()
            if on_answer := self._asked_if_erased.pop(answer.id, None):
                on_answer(answer)
                continue
            if lookup := self._asked.get(answer.id):
                self._take_back_query(lookup)
                self._on_answer(lookup, answer)

    def _on_answer(self, lookup: Lookup, answer: Answer) -> None:
        now = time.monotonic()
        lookup.search.learn(answer.present)
        lookup.has_other_keys |= answer.has_other_keys
        lookup.ends_at_expired = answer.ends_at_expired
        lookup.lacks_tier = answer.lacks_tier
        if lookup.asked_for_all and not answer.failure:
            # An answer ages unread in a pause or a long step. If the next one does too, no
            # fresher one can be had.
            known_at = now if lookup.was_stale_on_arrival else answer.answered_at
            lookup.was_stale_on_arrival = now > known_at + STALE_AFTER_S
            lookup.renew_at = known_at + RENEW_AFTER_S
        self._handoffs.on_reading(answer.reading)
        handoff = lookup.handoff
        if handoff and answer.ends_at_expired:
            self._handoffs.on_expired(handoff)
        is_hopeless = answer.failure in ("adapter", "breaker", "unreadable", "weights")
        if handoff and not is_hopeless and lookup.num_hit_tokens < handoff.num_promised_tokens:
            # Only a query that went out after the deadline can show that the KV came too late.
            if lookup.asked_at < handoff.deadline and not answer.pools_differ:
                lookup.state = LookupState.TO_ASK
                lookup.ask_at = self._handoffs.next_poll_at(handoff)
                return
            if not answer.failure:
                self._handoffs.end(handoff, "pool" if answer.pools_differ else "timeout")
                lookup.handoff = None
        if answer.failure:
            self._drop(lookup, answer.failure)
        else:
            self._settle(lookup)

    def _settle(self, lookup: Lookup) -> None:
        lookup.state = LookupState.SETTLED
        lookup.failure = None
        lookup.stale_at = lookup.renew_at - RENEW_AFTER_S + STALE_AFTER_S
        if lookup.handoff:
            self._handoffs.end(lookup.handoff, "complete")
            lookup.handoff = None

    def _drop(self, lookup: Lookup, failure: LookupFailure) -> None:
        # Asking again costs little, unless it means another wait for a timeout.
        known_at = math.inf if failure in ("timeout", "worker") else time.monotonic()
        lookup.renew_at = known_at + RENEW_AFTER_S
        lookup.stale_at = known_at + STALE_AFTER_S
        if lookup.state is LookupState.DROPPED:
            return
        self._take_back_query(lookup)
        lookup.state = LookupState.DROPPED
        lookup.failure = failure
        if lookup.search.max_hit_tokens > lookup.num_local_tokens:
            self._recorder.record(Metric.DROPPED_LOOKUPS, 1, failure)
        if failure in _WARNINGS and self._workers.fingerprint:
            self._warnings.warn(failure, _WARNINGS[failure])
        if lookup.handoff:
            self._handoffs.end(lookup.handoff, "store")
            lookup.handoff = None

    def _take_back_query(self, lookup: Lookup) -> None:
        if self._asked.pop(lookup.query_id, None):
            self._num_asked_tokens -= _cost_tokens(lookup)


def _cost_tokens(lookup: Lookup) -> int:
    return max(lookup.search.end_token, MIN_QUERY_TOKENS)
