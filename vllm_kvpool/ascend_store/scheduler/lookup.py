"""Asks the first worker which of a waiting request's blocks the pool has."""

import math
from dataclasses import dataclass, field
from enum import Enum, auto
from functools import partial
from typing import NamedTuple

from vllm_kvpool import runtime
from vllm_kvpool.ascend_store.messages import Answer, Query
from vllm_kvpool.ascend_store.scheduler.queries import Queries
from vllm_kvpool.ascend_store.scheduler.request.identity import Identity
from vllm_kvpool.ascend_store.scheduler.search import PrefixSearch
from vllm_kvpool.ascend_store.scheduler.workers import Workers
from vllm_kvpool.logs import ThrottledWarnings
from vllm_kvpool.store.notes import Notes
from vllm_kvpool.telemetry.metrics import LookupFailure, Metric, Recorder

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
    """A lookup lasts until its request gets blocks, which it does in one of the last two."""

    TO_ASK = auto()  # its next query goes out when there is room for it
    ASKED = auto()  # a query is out
    SETTLED = auto()  # the hit is known. Back to TO_ASK when that knowledge ages
    DROPPED = auto()  # the pool could not tell, so the hit is what was found. It ages too


class _Asked(NamedTuple):
    """A lookup's latest query."""

    id: int = 0  # 0 if it needed none, or has sent none yet
    at: float = 0.0
    from_token: int = 0  # the pool was not asked about the blocks before this token


@dataclass(eq=False)
class Lookup:
    """One request's stay in the waiting queue. Only `Lookups` changes it.

    A preempted request gets a new lookup.
    """

    identity: Identity
    search: PrefixSearch
    num_local_tokens: int  # the engine's own hit, when vLLM last asked about the request
    arrived_at: float = 0.0  # of the request
    is_proof: bool = False  # its client will be told whether the pool has the prompt
    state: LookupState = LookupState.TO_ASK
    asked: _Asked = field(default_factory=_Asked)
    known_at: float = -math.inf  # when the hit was true. It stays usable while it is being renewed
    was_stale_on_arrival: bool = False  # the latest answer, when the scheduler side read it
    failure: LookupFailure | None = None  # why it is DROPPED
    notes: Notes = field(default_factory=Notes)

    @property
    def num_hit_tokens(self) -> int:
        """The longest prefix that the engine and the pool are known to have between them."""
        return self.search.longest_hit(self.num_local_tokens)


class Lookups:
    """Moves each lookup on whenever vLLM asks about its request. A lookup reserves nothing."""

    def __init__(self, queries: Queries, workers: Workers, recorder: Recorder) -> None:
        self._queries = queries
        self._workers = workers
        self._recorder = recorder
        self._warnings = ThrottledWarnings()

    def poll(self, lookup: Lookup, num_local_tokens: int, *, is_alone: bool = False) -> bool:
        """Receive and send what is due, and return whether the lookup's hit may be used.

        It waits only if the engine has no other request, and then briefly and once for a lookup.
        """
        self._queries.receive()
        now = runtime.now()
        lookup.num_local_tokens = num_local_tokens
        if failure := self._workers.why_unusable(lookup.arrived_at):
            lookup.search.forget()
            self._drop(lookup, failure)
            return True
        if not self._workers.store_state_is_known(lookup.arrived_at):
            return False
        self._age(lookup, now)
        if lookup.state is LookupState.TO_ASK:
            is_first = not lookup.asked.id
            self._ask(lookup, now)
            if is_alone and is_first and lookup.asked.id:
                self._queries.wait_and_receive(FIRST_ANSWER_MS)
        return now <= lookup.known_at + STALE_AFTER_S

    def can_ask(self) -> bool:
        """Whether a query could go out now, and be answered."""
        is_usable = not self._workers.why_unusable(runtime.now())
        return is_usable and self._queries.has_room(MIN_QUERY_TOKENS)

    def count(self, lookup: Lookup) -> None:
        """Record the hit of a request that is admitted. Until then it can still change."""
        num_local_tokens = lookup.num_local_tokens
        if (num_wanted_tokens := lookup.search.max_hit_tokens - num_local_tokens) > 0:
            self._recorder.record(Metric.LOOKUP_TOKENS, num_wanted_tokens)
            self._recorder.record(Metric.HIT_TOKENS, lookup.num_hit_tokens - num_local_tokens)

    def cancel(self, lookup: Lookup) -> None:
        """The request waits no more."""
        self._queries.take_back(lookup.asked.id)

    def _age(self, lookup: Lookup, now: float) -> None:
        state = lookup.state
        if lookup.num_local_tokens < lookup.asked.from_token and state is not LookupState.DROPPED:
            lookup.known_at = -math.inf  # the engine has evicted its own part of the hit
        if state is LookupState.ASKED:
            if self._queries.is_silent_since(lookup.asked.at):
                self._drop(lookup, "worker")
        elif now > lookup.known_at + RENEW_AFTER_S:
            lookup.state = LookupState.TO_ASK

    def _ask(self, lookup: Lookup, now: float) -> None:
        search, identity = lookup.search, lookup.identity
        from_token = lookup.num_local_tokens
        if lookup.is_proof and from_token >= search.max_hit_tokens:
            from_token = 0
        if from_token >= search.max_hit_tokens:  # the pool could add nothing
            lookup.asked = lookup.asked._replace(from_token=from_token)
            self._settle(lookup, known_at=now)
            return
        num_tokens = max(search.end_token, MIN_QUERY_TOKENS)
        if not self._queries.has_room(num_tokens):
            return
        query = Query(
            self._queries.new_id(),
            self._workers.key_space,
            identity.adapter,
            search.next_queries(from_token, self._workers.bands),
            identity.retention,
            is_exact=lookup.is_proof,
        )
        if self._queries.send(query, partial(self._on_answer, lookup), num_tokens):
            lookup.state = LookupState.ASKED
            lookup.asked = _Asked(query.id, now, from_token)
        elif self._queries.worker_never_connects:
            self._drop(lookup, "worker")

    def _on_answer(self, lookup: Lookup, answer: Answer) -> None:
        lookup.search.learn(answer.present)
        answer.notes.add(lookup.notes)
        lookup.notes = answer.notes
        if answer.failure:
            self._drop(lookup, answer.failure)
            return
        # An answer ages unread in a pause or a long step. If the next one does too, no fresher one
        # can be had.
        now = runtime.now()
        known_at = now if lookup.was_stale_on_arrival else answer.answered_at
        lookup.was_stale_on_arrival = now > known_at + STALE_AFTER_S
        self._settle(lookup, known_at)

    def _settle(self, lookup: Lookup, known_at: float) -> None:
        lookup.state = LookupState.SETTLED
        lookup.failure = None
        lookup.known_at = known_at

    def _drop(self, lookup: Lookup, failure: LookupFailure) -> None:
        # Asking again costs little, unless it means another wait for a timeout.
        lookup.known_at = math.inf if failure in ("timeout", "worker") else runtime.now()
        if lookup.state is LookupState.DROPPED:
            return
        self.cancel(lookup)
        lookup.state = LookupState.DROPPED
        lookup.failure = failure
        if lookup.search.max_hit_tokens > lookup.num_local_tokens:
            self._recorder.record(Metric.DROPPED_LOOKUPS, 1, failure)
        if failure in _WARNINGS and self._workers.fingerprint:
            self._warnings.warn(failure, _WARNINGS[failure])
