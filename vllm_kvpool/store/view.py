"""The store as one lookup or one job sees it.

`PlainView` is all that a plain hit needs. open.py adds a layer for each optional feature that the
store and the request have.
"""

from collections.abc import Callable, Sequence
from typing import NamedTuple, Protocol

from vllm_kvpool.backends.outcome import Outcome
from vllm_kvpool.runtime import Deadline
from vllm_kvpool.store.chunks import Chunk
from vllm_kvpool.store.guarded.store import GuardedStore
from vllm_kvpool.store.jobs import Job, Result
from vllm_kvpool.store.notes import Notes
from vllm_kvpool.store.outcomes import ANSWERS
from vllm_kvpool.telemetry.metrics import JobFailure

Move = Callable[[Sequence[Chunk]], Result]
"""The runner's: moves these objects between KV memory and the store."""


class Refusal(Exception):
    """Ends a lookup or a job, as a rule because the store has not answered."""

    def __init__(self, cause: JobFailure = "store") -> None:
        self.cause = cause


class Moved(NamedTuple):
    """How a job has ended, with its objects under the keys that the store has for them."""

    result: Result
    found: Sequence[Chunk]  # those that were there before
    written: Sequence[Chunk] = ()


class StoreView(Protocol):
    """Its callers name each object by its usual key: the one that `object_key` gives. Some layers
    find it under another. Any method may raise `Refusal`."""

    prefix: str  # of the usual keys
    notes: Notes  # what the layers have noticed; a plain hit leaves them empty

    def find(self, keys: Sequence[str], *, until_gap: bool = False) -> list[Outcome]:
        """OK for each object that a load could read. With `until_gap`, the caller has no use for
        those after the first that is missing."""

    def read(self, job: Job, chunks: Sequence[Chunk], move: Move) -> Moved: ...

    def write(self, job: Job, chunks: Sequence[Chunk], move: Move) -> Moved:
        """Move the objects that the store lacks or cannot read, and touch the others."""


class PlainView:
    """Each object lies under its usual key."""

    def __init__(self, store: GuardedStore, prefix: str, deadline: Deadline) -> None:
        self.prefix = prefix
        self.notes = Notes()
        self._store = store
        self._deadline = deadline

    def find(self, keys: Sequence[str], *, until_gap: bool = False) -> list[Outcome]:
        return self.find_usual(keys)

    def find_usual(self, keys: Sequence[str]) -> list[Outcome]:
        outcomes = self._store.exists(keys).wait(self._deadline)
        if ANSWERS.isdisjoint(outcomes):
            raise Refusal
        return outcomes

    def read(self, job: Job, chunks: Sequence[Chunk], move: Move) -> Moved:
        return Moved(move(chunks), chunks)

    def write(self, job: Job, chunks: Sequence[Chunk], move: Move) -> Moved:
        found, to_write = [], []
        for whole in chunks:
            if not self._store.admits("put"):
                raise Refusal("breaker")
            if self._deadline.has_passed:
                raise Refusal("timeout")
            stored, lacking = self._sort(job, whole)
            self._store.touch(stored.pending_keys, stored.select_pending(stored.used_ns))
            found.append(stored)
            to_write += lacking
        return Moved(move(to_write), found, to_write)

    def _sort(self, job: Job, whole: Chunk) -> tuple[Chunk, list[Chunk]]:
        """The objects that the store has, and those to write."""
        outcomes = self._store.exists(whole.pending_keys).wait()
        if not ANSWERS.issuperset(outcomes):
            raise Refusal
        stored = whole.keeping(outcome is Outcome.OK for outcome in outcomes)
        return stored, [whole.keeping(key is None for key in stored.keys)]


class Layer:
    """Passes each call on to the view inside it. A subclass adds one feature."""

    def __init__(self, inner: StoreView) -> None:
        self.prefix = inner.prefix
        self.notes = inner.notes
        self._inner = inner

    def find(self, keys: Sequence[str], *, until_gap: bool = False) -> list[Outcome]:
        return self._inner.find(keys, until_gap=until_gap)

    def read(self, job: Job, chunks: Sequence[Chunk], move: Move) -> Moved:
        return self._inner.read(job, chunks, move)

    def write(self, job: Job, chunks: Sequence[Chunk], move: Move) -> Moved:
        return self._inner.write(job, chunks, move)
