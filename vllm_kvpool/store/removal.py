"""Removes every copy of some objects from every tier, and checks that they are gone."""

from collections.abc import Sequence

from vllm_kvpool.backends.outcome import Outcome
from vllm_kvpool.device.layout import ObjectLayout
from vllm_kvpool.format.keys import KeyPrefix
from vllm_kvpool.runtime import Deadline
from vllm_kvpool.store.chunks import keys_of, plan_chunks
from vllm_kvpool.store.jobs import RemoveJob, Result
from vllm_kvpool.store.open import Store
from vllm_kvpool.store.resolve.resolver import Resolver
from vllm_kvpool.store.view import PlainView, Refusal

BATCH_KEYS = 256


def run_removal(
    store: Store,
    job: RemoveJob,
    layouts: Sequence[ObjectLayout],
    prefix: KeyPrefix,
    deadline: Deadline,
) -> Result:
    """Each replica removes all, since it may be on another host, with a tier of its own."""
    view = store.resolver(prefix, job.retention, deadline)
    chunks = plan_chunks(job, layouts, view.prefix, divide_among_replicas=False)
    remove_objects(store, view, keys_of(chunks), deadline)
    return Result(job.id)


def remove_objects(store: Store, view: PlainView, keys: Sequence[str], deadline: Deadline) -> None:
    """By their usual keys. Raises `Refusal` if any may be left, after it has tried them all."""
    are_gone = [
        _remove_batch(store, view, keys[first : first + BATCH_KEYS], deadline)
        for first in range(0, len(keys), BATCH_KEYS)
    ]
    if not all(are_gone):
        raise Refusal


def _remove_batch(store: Store, view: PlainView, stems: Sequence[str], deadline: Deadline) -> bool:
    """A store names only an object's best copy, behind which there may be another."""
    tried: set[str] = set()
    keys = list(stems)
    while keys:
        store.remove(keys).wait(deadline)
        tried.update(keys)
        copies = view.resolve(stems, deadline).values() if isinstance(view, Resolver) else ()
        keys = [copy.key for copy in copies if copy.key not in tried]
    checks = [tier.exists(list(tried)) for tier in store.tiers]
    return all(set(check.wait(deadline)) == {Outcome.ABSENT} for check in checks)
