"""Reads the objects of release 0.1.0, and saves them again under the present keys.

Only an engine with `migrate_from` gets here. Its scheduler side has saves cover loaded blocks too.
"""

import itertools
from collections.abc import Iterator, Sequence

from vllm_kvpool.backends.base import Outcome
from vllm_kvpool.backends.expiry import expiring_key, split_expiry
from vllm_kvpool.format.keys import (
    ObjectFormat,
    OlderPrefix,
    as_older,
    is_older,
    may_hide_salt,
    tagged_prefix,
)
from vllm_kvpool.transfer.chunks import Chunk
from vllm_kvpool.transfer.guarded import GuardedStore
from vllm_kvpool.transfer.jobs import SaveJob
from vllm_kvpool.transfer.naming.usual import Naming
from vllm_kvpool.transfer.retention import expiring
from vllm_kvpool.transfer.retention.erasure import Erasure


class MigratingNaming(Naming):
    """Also counts an older object as a copy, if the store has no present one."""

    def __init__(
        self, store: GuardedStore, pool_prefix: str, erasure: Erasure, older: Sequence[OlderPrefix]
    ) -> None:
        super().__init__(store, pool_prefix, erasure)
        self._is_salted = bool(erasure.salt_tag)
        # The read-only prefixes, best first. The release's first commit put no tag in any key.
        self._formats: dict[str, ObjectFormat] = {
            tagged_prefix(as_older(each.prefix), tag): each.object_format
            for tag in (erasure.salt_tag, "")
            for each in older
        }
        self.num_prefixes = 1 + len(self._formats)
        self._heirs: dict[str, str] = {}  # by older key, the key that this job writes in its place

    @property
    def may_have_copies(self) -> bool:
        return True

    def find_copies(
        self, stems: Sequence[str], deadline: float | None = None, min_life_s: float = 0.0
    ) -> expiring.Copies | None:
        older = {
            prefix + stem.removeprefix(self.prefix): stem
            for prefix in self._formats
            for stem in stems
        }
        call = self.store.exists(list(older))  # which runs beside the next one
        may_expire = [key for key in older if not self._hides_salt(key)]
        found = super().find_copies([*stems, *may_expire], deadline, min_life_s)
        outcomes = dict(zip(older, call.wait(deadline), strict=True))
        if found is None or {Outcome.FAILED, Outcome.ABANDONED} & set(outcomes.values()):
            return None
        found.live.update((key, key) for key in older if outcomes[key] is Outcome.OK)
        copies = expiring.Copies({}, {}, {}, {})  # by present stem, the best of each kind
        for key, stem in [*zip(stems, stems, strict=True), *older.items()]:
            for kind, kind_found in zip(copies, found, strict=True):
                if key in kind_found:
                    kind.setdefault(stem, kind_found[key])
        for kind, stem in itertools.product((copies.expired, copies.ending), copies.live):
            kind.pop(stem, None)
        return copies

    def for_load(self, whole: Chunk, copies: expiring.Copies) -> Iterator[Chunk]:
        """One chunk for each stretch of blocks whose objects have one format. Formats differ
        only in device memory, where a block is one object."""
        whole = expiring.renamed(whole, copies.expired | copies.ending | copies.live)
        formats = map(self._older_format, whole.pending_keys[:: whole.objects_per_block])
        end_block = 0
        for older_format, blocks in itertools.groupby(formats):
            first_block, end_block = end_block, end_block + len(list(blocks))
            yield whole.part(first_block, end_block)._replace(older_format=older_format)

    def for_save(self, lacking: Chunk, job: SaveJob) -> list[Chunk] | None:
        """An object that the store has under an older key is written with that one's expiry,
        wherever its KV now comes from."""
        copies = self.find_copies(lacking.pending_keys, min_life_s=job.retention.min_life_s)
        if copies is None:
            return None
        names = {}
        for stem, original in copies.live.items():
            if heir := self._heir(original, stem):
                names[stem] = self._heirs[original] = heir
        lasting = {stem for stem, heir in names.items() if stem == heir}
        ending = lacking.keeping(key in names and key not in lasting for key in lacking.keys)
        new = lacking.keeping(key not in copies.live for key in lacking.keys)
        # Apart, since a tier with no time to live takes no batch that has an expiring object.
        return [
            lacking.keeping(key in lasting for key in lacking.keys),
            expiring.renamed(ending, names),
            *(super().for_save(new, job) or ()),
        ]

    def on_written(self) -> None:
        if self.store.backend.keeps_pins:
            self.store.pass_pins(list(self._heirs), list(self._heirs.values())).wait()

    def _heir(self, original: str, stem: str) -> str | None:
        """The key for a copy of `original`. None if it may have no copy."""
        if not is_older(original):  # another engine has just saved it
            return None
        if self._hides_salt(original):  # its tenant may have been erased, to no effect on it
            return None
        if (parts := split_expiry(original)) is None:
            return stem
        return expiring_key(stem, parts[1]) if self.store.backend.takes_expiring else None

    def _hides_salt(self, key: str) -> bool:
        return self._is_salted and may_hide_salt(key)

    def _older_format(self, key: str) -> ObjectFormat | None:
        formats = (each for prefix, each in self._formats.items() if key.startswith(prefix))
        return next(formats, None)
