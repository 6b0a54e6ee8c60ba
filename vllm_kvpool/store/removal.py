"""Removes every copy of some objects from every tier, and checks that they are gone.

Only each store call has a timeout. With one for the whole, a long prompt in a slow store would be
cut short at the same place at each try.
"""

from collections.abc import Sequence

from vllm_kvpool.backends.expiry import split_expiry
from vllm_kvpool.backends.outcome import Outcome
from vllm_kvpool.device.layout import ObjectLayout
from vllm_kvpool.format.keys import KeyPrefix
from vllm_kvpool.runtime import NEVER
from vllm_kvpool.store.chunks import keys_of, plan_chunks
from vllm_kvpool.store.jobs import RemoveJob, Result
from vllm_kvpool.store.open import Store
from vllm_kvpool.store.resolve.resolver import Resolver
from vllm_kvpool.store.view import PlainView, Refusal

BATCH_KEYS = 256


def run_removal(
    store: Store, job: RemoveJob, layouts: Sequence[ObjectLayout], prefix: KeyPrefix
) -> Result:
    """Each replica removes all, since it may be on another host, with a tier of its own."""
    view = store.resolver(prefix, job.retention, NEVER)
    chunks = plan_chunks(job, layouts, view.prefix, divide_among_replicas=False)
    remove_objects(store, view, keys_of(chunks))
    return Result(job.id)


def remove_objects(store: Store, view: PlainView, stems: Sequence[str]) -> None:
    """By their usual keys. Raises `Refusal` if any may be left, or may yet land."""
    being_put = _stems_being_put(store)
    for first in range(0, len(stems), BATCH_KEYS):
        _remove_batch(store, view, stems[first : first + BATCH_KEYS])
    if not being_put.isdisjoint(stems):
        raise Refusal


def _stems_being_put(store: Store) -> set[str]:
    """A put goes on after its save has given up on it."""
    flights = (each.calls.lanes["put"].flights() for each in {store, *store.tiers})
    keys = (key for of_store in flights for flight in of_store for key in flight.keys)
    return {parts[0] if (parts := split_expiry(key)) else key for key in keys}


def _remove_batch(store: Store, view: PlainView, stems: Sequence[str]) -> None:
    """A store names only an object's best copy, behind which there may be another."""
    tried: set[str] = set()
    keys = list(stems)
    while keys:
        store.remove(keys).wait()
        tried.update(keys)
        copies = view.resolve(stems, NEVER).values() if isinstance(view, Resolver) else ()
        keys = [copy.key for copy in copies if copy.key not in tried]
    checks = [tier.exists(list(tried)) for tier in store.tiers]
    if any(set(check.wait()) != {Outcome.ABSENT} for check in checks):
        raise Refusal
