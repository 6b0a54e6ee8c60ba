"""Reads the objects of release 0.1.0, and saves them again under the present keys.

Only an engine with `migrate_from` gets here. Its saves cover loaded blocks too.
"""

import itertools
from collections.abc import Iterator, Sequence

from vllm_kvpool.backends.expiry import expiring_key, split_expiry
from vllm_kvpool.backends.outcome import Outcome
from vllm_kvpool.format.keys import (
    KeyPrefix,
    ObjectFormat,
    as_older,
    is_older,
    may_hide_salt,
    tagged_prefix,
)
from vllm_kvpool.runtime import NEVER, Deadline
from vllm_kvpool.store.chunks import Chunk
from vllm_kvpool.store.guarded.store import GuardedStore
from vllm_kvpool.store.jobs import Job
from vllm_kvpool.store.outcomes import ANSWERS
from vllm_kvpool.store.resolve.resolver import Copy, Resolver, State, with_expiry
from vllm_kvpool.store.retention.terms import Retention
from vllm_kvpool.store.view import Move, Moved, Refusal


class MigratingResolver(Resolver):
    """Also counts an older object as a copy, if the store has no present one."""

    def __init__(
        self, store: GuardedStore, prefix: KeyPrefix, retention: Retention, deadline: Deadline
    ) -> None:
        salt_tag = retention.salt_tag
        super().__init__(
            store, tagged_prefix(prefix.usual, salt_tag), deadline, retention.min_life_s
        )
        self._is_salted = bool(salt_tag)
        # The read-only prefixes, best first. The release's first commit put no tag in any key.
        self._formats: dict[str, ObjectFormat] = {
            tagged_prefix(as_older(each.prefix), tag): each.object_format
            for tag in (salt_tag, "")
            for each in prefix.older
        }
        self.num_prefixes += len(self._formats)
        self._heirs: dict[str, str] = {}  # by older key, the key that this job writes in its place

    def resolve(self, stems: Sequence[str], deadline: Deadline) -> dict[str, Copy]:
        older = {
            prefix + stem.removeprefix(self.prefix): stem
            for prefix in self._formats
            for stem in stems
        }
        call = self._store.exists(list(older))  # which runs beside the next one
        may_expire = [key for key in older if not self._hides_salt(key)]
        found = self._expiring_copies([*stems, *may_expire], deadline)
        outcomes = call.wait(deadline)
        if not ANSWERS.issuperset(outcomes):
            raise Refusal
        for key, outcome in zip(older, outcomes, strict=True):
            if outcome is Outcome.OK:
                found[key] = Copy(key, State.LIVE)
        best: dict[str, Copy] = {}
        for key, stem in [*zip(stems, stems, strict=True), *older.items()]:
            if (copy := found.get(key)) and (stem not in best or copy.state < best[stem].state):
                best[stem] = copy
        return best

    def write(self, job: Job, chunks: Sequence[Chunk], move: Move) -> Moved:
        moved = super().write(job, chunks, move)
        if self._store.can.pin:
            self._store.pass_pins(list(self._heirs), list(self._heirs.values())).wait()
        return moved

    def _by_format(self, whole: Chunk) -> Iterator[Chunk]:
        """One chunk for each stretch of blocks whose objects have one format. Formats differ
        only in device memory, where a block is one object."""
        formats = map(self._older_format, whole.pending_keys[:: whole.objects_per_block])
        end_block = 0
        for older_format, blocks in itertools.groupby(formats):
            first_block, end_block = end_block, end_block + len(list(blocks))
            yield whole.part(first_block, end_block)._replace(stored_format=older_format)

    def _name_new(self, job: Job, lacking: Chunk) -> list[Chunk]:
        """An object that the store has under an older key is written with that one's expiry,
        wherever its KV now comes from. One that was loaded and has gone may have been erased."""
        copies = self.resolve(lacking.pending_keys, NEVER)
        originals = {stem: copy.key for stem, copy in copies.items() if copy.state is State.LIVE}
        names = {}
        for stem, original in originals.items():
            if heir := self._heir(original, stem):
                names[stem] = self._heirs[original] = heir
        heirs = lacking.keeping(key in names for key in lacking.keys).renamed(names)
        if job.was_loaded:
            return [heirs]
        new = lacking.keeping(key not in originals for key in lacking.keys)
        return [heirs, with_expiry(new, job.retention.expires_ms)]

    def _heir(self, original: str, stem: str) -> str | None:
        """The key for a copy of `original`. None if it may have no copy."""
        if not is_older(original):  # another engine has just saved it
            return None
        if self._hides_salt(original):  # its tenant may have been erased, to no effect on it
            return None
        if (parts := split_expiry(original)) is None:
            return stem
        return expiring_key(stem, parts[1]) if self._store.can.save_expiring else None

    def _hides_salt(self, key: str) -> bool:
        return self._is_salted and may_hide_salt(key)

    def _older_format(self, key: str) -> ObjectFormat | None:
        formats = (each for prefix, each in self._formats.items() if key.startswith(prefix))
        return next(formats, None)
