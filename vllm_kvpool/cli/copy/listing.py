"""The objects that a `kvpool copy` takes, a page at a time, so that no list grows with the pool."""

from collections.abc import Iterator, Sequence
from functools import partial
from typing import NamedTuple

from vllm_kvpool.backends import Backend, Outcome
from vllm_kvpool.backends.optional import DatedEntry
from vllm_kvpool.cli._store import CommandStore
from vllm_kvpool.format import keys
from vllm_kvpool.store.outcomes import ANSWERS
from vllm_kvpool.store.retention.erasure import salt_prefixes, salt_tag_of

Page = list[DatedEntry]


class Selection(NamedTuple):
    prefixes: Sequence[str] = keys.PREFIXES
    salt_tag: str = ""  # empty for every salt, and none

    def pages(self, store: CommandStore) -> Iterator[Page]:
        within = self.prefixes
        if self.salt_tag and store.can.list_by_folder:
            of_salt = store.call("list", lambda: salt_prefixes(store.backend, [self.salt_tag]))
            # Of two prefixes that overlap, the longer has what both cover.
            pairs = (sorted((a, b)) for a in within for b in of_salt)
            within = [longer for shorter, longer in pairs if longer.startswith(shorter)]
        for page in pages_under(store, within):
            yield (
                [e for e in page if salt_tag_of(e.key) == self.salt_tag] if self.salt_tag else page
            )


def pages_under(store: CommandStore, prefixes: Sequence[str]) -> Iterator[Page]:
    return store.pages_under(prefixes, partial(_entries, store.backend))


def _entries(backend: Backend, prefix: str) -> Iterator[DatedEntry]:
    try:
        return backend.dated_entries(prefix)
    except NotImplementedError:
        return (DatedEntry(*entry) for entry in backend.entries(prefix))


def keys_of(page: Page) -> list[str]:
    return [entry.key for entry in page]


def lacking(store: CommandStore, page: Page) -> Page:
    """Those that the store does not have."""
    outcomes = store.exists(keys_of(page)) if page else []
    store.require("exists", list(set(outcomes) - ANSWERS))
    return [entry for entry, said in zip(page, outcomes, strict=True) if said is not Outcome.OK]
