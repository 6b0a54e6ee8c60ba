"""Keeps what `kvpool clear --salt` has erased, on either side, out of a copy's destination.

That command marks the salt, then marks `ANY_SALT`, and then removes. A copy writes a batch and
then looks at the marks, as an engine does, so one of the two sees what the other did.
Other removals leave no mark, so a copy undoes them.
"""

import threading
from collections.abc import Sequence

from vllm_kvpool.cli import _marks
from vllm_kvpool.cli._store import CommandStore
from vllm_kvpool.cli.copy.listing import Page, keys_of, pages_under
from vllm_kvpool.format import keys
from vllm_kvpool.store.retention import marks
from vllm_kvpool.store.retention.erasure import MAX_SALTS, Erasure, salt_prefixes, salt_tag_of


class Erasures:
    """The latest erasure of each salt that any of the stores knows of. Safe on any thread."""

    def __init__(self, stores: Sequence[CommandStore]) -> None:
        self._stores = stores
        self._lock = threading.Lock()
        self._known: dict[str, Erasure] = {}  # by salt tag; guarded by `_lock`
        self._known_as_of: list[int] = []  # a value of `latest`

    def latest(self) -> list[int]:
        """When any salt was last erased in each store, which changes with every erasure."""
        return [_marks.read(store, [marks.ANY_SALT])[0] for store in self._stores]

    def forbidden(self, page: Page) -> set[str]:
        """The keys of what was erased, and of what may have been, since its key has no tag."""
        salted = {key: tag for key in keys_of(page) if "-" in key and (tag := salt_tag_of(key))}
        untagged = set(filter(keys.may_hide_salt, keys_of(page)))
        if not (salted or untagged):
            return set()
        with self._lock:
            latest = self.latest()
            if latest != self._known_as_of or len(self._known) > MAX_SALTS:
                self._known, self._known_as_of = {}, latest
            if new_tags := list(set(salted.values()) - self._known.keys()):
                by_store = [_marks.read(store, new_tags) for store in self._stores]
                for tag, *times in zip(new_tags, *by_store, strict=True):
                    self._known[tag] = Erasure(tag, max(times))
            erased = {key for key, tag in salted.items() if self._known[tag].covers(key)}
        return erased | untagged if any(latest) else erased


def carry_marks(source: CommandStore, destination: CommandStore) -> None:
    if _marks.read(source, [marks.ANY_SALT]) != [0]:  # which spares most pools a listing
        for tag in (*_marked_tags(source), marks.ANY_SALT):
            (erased_ms,), (earlier_ms,) = (
                _marks.read(source, [tag]),
                _marks.read(destination, [tag]),
            )
            if erased_ms > earlier_ms:
                _marks.replace(destination, tag, earlier_ms, erased_ms)


def remove_erased(store: CommandStore, erasures: Erasures) -> int:
    """Remove and count the objects of erased salts. Those with no tag stay, as they do for
    `kvpool clear --salt`."""
    within: Sequence[str] = keys.PREFIXES
    if store.can.list_by_folder:
        tags = _marked_tags(store)
        within = store.call("list", lambda: salt_prefixes(store.backend, tags))
    num_removed = 0
    for page in pages_under(store, within):
        if erased := erasures.forbidden([entry for entry in page if salt_tag_of(entry.key)]):
            store.require("remove", store.remove(list(erased)))
            num_removed += len(erased)
    return num_removed


def _marked_tags(store: CommandStore) -> set[str]:
    listed = (entry.key for page in pages_under(store, [marks.PREFIX]) for entry in page)
    return set(map(marks.salt_tag_of_mark, listed)) - {marks.ANY_SALT}
