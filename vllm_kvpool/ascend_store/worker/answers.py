"""Answers the scheduler side's queries, on the first worker's lookup threads."""

from vllm_kvpool import runtime
from vllm_kvpool.ascend_store.messages import Answer, Query
from vllm_kvpool.ascend_store.worker import hit_tier, presence
from vllm_kvpool.ascend_store.worker.sampling import SampledLookup
from vllm_kvpool.format.keys import KeyPrefix
from vllm_kvpool.runtime import Deadline
from vllm_kvpool.store.notes import Notes
from vllm_kvpool.store.open import Store
from vllm_kvpool.store.view import Refusal
from vllm_kvpool.telemetry.metrics import LookupFailure


def look_up(store: Store, prefix: KeyPrefix, query: Query, *, is_exact: bool = False) -> Answer:
    """Takes at most the connect timeout, from now.

    If it `is_exact`, no block is taken for present without asking for it.
    """
    deadline = Deadline.after(store.calls.timeout("exists").seconds)
    was_down = not store.admits("exists")  # and not by this lookup's own failures
    try:
        view = store.resolver(prefix, query.retention, deadline)
    except Refusal:
        cause = "breaker" if store.has_tier_down else _why_no_answer(deadline, was_down)
        nothing = [b""] * len(query.groups)
        return Answer(
            query.id, nothing, runtime.now(), cause, Notes(lacks_tier=store.has_tier_down)
        )
    with store.trails.follow() as trail:
        if store.can.is_distant and not is_exact:
            found = SampledLookup(view).find_blocks(query.groups)
        else:
            found = presence.find_blocks(view, query.groups)
    failure: LookupFailure | None = "unreadable" if found.has_unreadable else None
    if found.is_cut_short:
        failure = _why_no_answer(deadline, was_down)
    view.notes.lacks_tier = store.has_tier_down
    if len(store.tiers) > 1:
        hit_tier.note(view, trail, query.groups, found.present)
    return Answer(query.id, found.present, runtime.now(), failure, view.notes)


def tell_of_erasure(store: Store, query: Query) -> Answer:
    """For a query of no blocks. The engine's own prefix cache needs to know too."""
    erasure = store.erasures.find(query.retention.salt_tag)
    failure: LookupFailure | None = None if erasure.is_certain else "store"
    return Answer(query.id, [], runtime.now(), failure, Notes(erased_ms=erasure.erased_ms))


def _why_no_answer(deadline: Deadline, was_down: bool) -> LookupFailure:
    if deadline.has_passed:
        return "timeout"
    return "breaker" if was_down else "store"
