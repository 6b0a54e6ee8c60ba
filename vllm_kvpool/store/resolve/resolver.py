"""Finds, reads and writes the objects that have a time to live.

An object's usual key is the stem of such a copy's key, and only the store knows the rest.
"""

from collections.abc import Callable, Iterable, Sequence
from contextlib import suppress
from enum import IntEnum
from typing import NamedTuple

from vllm_kvpool import runtime
from vllm_kvpool.backends.expiry import expiring_key, split_expiry
from vllm_kvpool.backends.outcome import Outcome
from vllm_kvpool.runtime import NEVER, Deadline
from vllm_kvpool.sizes import cdiv
from vllm_kvpool.store.chunks import Chunk, keys_of
from vllm_kvpool.store.guarded.store import GuardedStore
from vllm_kvpool.store.jobs import Job, Result
from vllm_kvpool.store.outcomes import ANSWERS, LACKING
from vllm_kvpool.store.resolve.runs import survey
from vllm_kvpool.store.view import Move, Moved, PlainView, Refusal


class State(IntEnum):
    """Of a copy, best first."""

    LIVE = 0
    ENDING = 1  # it expires too soon for this request, though others may use it
    EXPIRED = 2
    UNREADABLE = 3


class Copy(NamedTuple):
    """An object under another key than its usual one."""

    key: str
    state: State


class _Form(NamedTuple):
    """A copy's key without its block, which the objects of one run have in common."""

    prefix: str
    suffix: str
    state: State


_Resolve = Callable[[Sequence[str], Deadline], dict[str, Copy]]


class Resolver(PlainView):
    """An expiring object counts if more than `min_life_s` of its time is left."""

    def __init__(
        self, store: GuardedStore, prefix: str, deadline: Deadline, min_life_s: float
    ) -> None:
        super().__init__(store, prefix, deadline)
        self._min_life_s = min_life_s
        self.num_prefixes = 1  # under which `resolve` searches

    def resolve(self, stems: Sequence[str], deadline: Deadline) -> dict[str, Copy]:
        """The best copy of each object that has one, by its usual key."""
        return self._expiring_copies(stems, deadline)

    def find(self, keys: Sequence[str], *, until_gap: bool = False) -> list[Outcome]:
        outcomes = list(self.find_usual(keys))
        rows = [row for row, outcome in enumerate(outcomes) if outcome is not Outcome.OK]
        # Where a gap ends the hit, its first object alone shows whether to ask for the rest.
        num_first = 1 if until_gap and not self.notes.has_other_keys else len(rows)
        for part in filter(None, (rows[:num_first], rows[num_first:])):
            stems = [keys[row] for row in part]
            if until_gap and len(stems) > 1 and self._store.can.is_distant:
                copies = self._resolve_runs(stems)
            else:
                copies = self.resolve(stems, self._deadline)
            for row in part:
                if self._counts(copies.get(keys[row])):
                    outcomes[row] = Outcome.OK
                elif until_gap:
                    return outcomes
        return outcomes

    def find_at_once(self, keys: Sequence[str]) -> list[Outcome]:
        """As `find`, in one round trip, for which it asks more."""
        usual = self._store.exists(keys)
        copies = self.resolve(keys, self._deadline)
        outcomes = usual.wait(self._deadline)
        if ANSWERS.isdisjoint(outcomes):
            raise Refusal
        return [
            Outcome.OK if outcome is Outcome.OK or self._counts(copies.get(key)) else outcome
            for key, outcome in zip(keys, outcomes, strict=True)
        ]

    def read(self, job: Job, chunks: Sequence[Chunk], move: Move) -> Moved:
        is_distant = self._store.can.is_distant
        if job.notes.has_other_keys:
            rename = self._with_guesses if is_distant else self._with_copies
            moved = self._read_copies(rename(chunks), move)
        else:
            moved = super().read(job, chunks, move)
        # In a distant store, lookups and guesses sample, so they may have passed over a copy.
        if moved.result.failure and is_distant:
            resolved = self._with_copies(chunks)
            if keys_of(resolved) != keys_of(moved.found):
                return self._read_copies(resolved, move)
        return moved

    def write(self, job: Job, chunks: Sequence[Chunk], move: Move) -> Moved:
        def announce_and_move(lacking: Sequence[Chunk]) -> Result:
            self._store.announce(list(filter(split_expiry, keys_of(lacking)))).wait(self._deadline)
            return move(lacking)

        is_distant = self._store.can.is_distant
        moved = super().write(job, chunks, announce_and_move if is_distant else move)
        self.notes.expiries = _expiries([*moved.found, *moved.written])
        return moved

    def _counts(self, copy: Copy | None) -> bool:
        """Whether a lookup may offer it."""
        state = copy.state if copy else None
        self.notes.has_other_keys |= state is State.LIVE
        self.notes.ends_at_expired |= state in (State.ENDING, State.EXPIRED)
        return state is State.LIVE

    def _with_copies(self, chunks: Sequence[Chunk]) -> list[Chunk]:
        resolved: list[Chunk] = []
        for whole in chunks:
            found = self._store.exists(whole.pending_keys).wait(self._deadline)
            lacking = whole.keeping(said in LACKING for said in found)
            copies = {}
            with suppress(Refusal):  # the blocks before the first copy can still be read
                copies = self.resolve(lacking.pending_keys, self._deadline)
            keys = _keys(copies, State.LIVE, State.ENDING, State.EXPIRED)
            resolved += self._by_format(whole.renamed(keys))
        return resolved

    def _with_guesses(self, chunks: Sequence[Chunk]) -> list[Chunk]:
        resolved: list[Chunk] = []
        for whole in chunks:
            guesses = {}
            with suppress(Refusal):  # as above
                stems, step = whole.pending_keys, whole.objects_per_block
                guesses = self._guess(stems, step, self.resolve, self._deadline)
            resolved += self._by_format(whole.renamed(_keys(guesses, *State)))
        return resolved

    def _resolve_runs(self, stems: Sequence[str]) -> dict[str, Copy]:
        """As `resolve`, up to the first that has no copy. It asks for keys, which is cheaper."""
        guesses = self._guess(stems, 1, self.resolve, self._deadline)
        right = self._confirm(_keys(guesses, State.LIVE), self._deadline)
        wrong = [stem for stem in _keys(guesses, State.LIVE, State.UNREADABLE) if stem not in right]
        for stem in wrong:
            del guesses[stem]
        return guesses | self.resolve(wrong, self._deadline)

    def _guess(
        self, stems: Sequence[str], step: int, resolve: _Resolve, deadline: Deadline
    ) -> dict[str, Copy]:
        """The likely key of each object that is likely stored, even if that is its usual one.

        Of each `step` objects, the first stands for all.
        """

        def ask(positions: list[int]) -> list[_Form | None]:
            asked = [stems[position * step] for position in positions]
            usual = self._confirm({stem: stem for stem in asked}, deadline)
            copies = resolve([stem for stem in asked if stem not in usual], deadline)
            copies |= {stem: Copy(stem, State.LIVE) for stem in usual}
            return [self._form(stem, copies[stem]) if stem in copies else None for stem in asked]

        forms = survey(cdiv(len(stems), step), ask)
        return {
            stem: Copy(form.prefix + stem.removeprefix(self.prefix) + form.suffix, form.state)
            for row, stem in enumerate(stems)
            if (form := forms[row // step])
        }

    def _form(self, stem: str, copy: Copy) -> _Form:
        prefix, _, suffix = copy.key.rpartition(stem.removeprefix(self.prefix))
        return _Form(prefix, suffix, copy.state)

    def _confirm(self, keys: dict[str, str], deadline: Deadline) -> dict[str, str]:
        """Those of the keys, by stem, that the store has."""
        outcomes = self._store.exists(list(keys.values())).wait(deadline)
        if not ANSWERS.issuperset(outcomes):
            raise Refusal
        return {
            stem: keys[stem]
            for stem, said in zip(keys, outcomes, strict=True)
            if said is Outcome.OK
        }

    def _by_format(self, whole: Chunk) -> Iterable[Chunk]:
        return [whole]

    def _read_copies(self, chunks: Sequence[Chunk], move: Move) -> Moved:
        """Nothing counts as loaded if an object expires before the load ends."""
        self.notes.expiries = _expiries(chunks)
        expires_ms = min(self.notes.expiries.values(), default=None)
        _refuse_if_expired(expires_ms)
        result = move(chunks)
        _refuse_if_expired(expires_ms)
        self.notes.has_other_keys, self.notes.expires_ms = True, expires_ms
        return Moved(result, chunks)

    def _sort(self, job: Job, whole: Chunk) -> tuple[Chunk, list[Chunk]]:
        """A live copy is stored, so a save never prolongs it."""
        stems = whole.pending_keys
        if self._store.can.is_distant:
            # What is guessed absent is put unasked. Nothing is taken for stored, so holes fill.
            guesses = self._guess(stems, whole.objects_per_block, self._expiring_copies, NEVER)
            live = self._confirm(_keys(guesses, State.LIVE), NEVER)
            likely = _keys(guesses, State.LIVE, State.UNREADABLE)
            live |= self._find_live([stem for stem in likely if stem not in live])
        else:
            live = self._find_live(stems)
        stored = whole.keeping(key in live for key in whole.keys).renamed(live)
        return stored, self._name_new(job, whole.keeping(key is None for key in stored.keys))

    def _find_live(self, stems: Sequence[str]) -> dict[str, str]:
        """The key of each that is stored. A copy that can no longer be read is removed, to make
        way for this save's."""
        usual = self._confirm({stem: stem for stem in stems}, NEVER)
        copies = self._expiring_copies([stem for stem in stems if stem not in usual], NEVER)
        if useless := _keys(copies, State.EXPIRED, State.UNREADABLE):
            self._store.remove(list(useless.values())).wait()
        return usual | _keys(copies, State.LIVE)

    def _name_new(self, job: Job, lacking: Chunk) -> list[Chunk]:
        """A block that was loaded, and has left the store since, keeps the expiry that it had."""
        own_ms, loaded_ms = job.retention.expires_ms, job.notes.expires_ms
        if not job.was_loaded or loaded_ms is None:
            return [with_expiry(lacking, own_ms)]
        if self._store.can.save_expiring and runtime.wall_ms() < loaded_ms:
            return [with_expiry(lacking, min(loaded_ms, own_ms or loaded_ms))]
        return []

    def _expiring_copies(self, stems: Sequence[str], deadline: Deadline) -> dict[str, Copy]:
        if not (stems and self._store.can.find_expiring):
            return {}
        expiries: dict[str, int] = {}
        outcomes = self._store.expiries(stems, expiries).wait(deadline)
        if not set(outcomes) <= {Outcome.OK, Outcome.ABSENT}:
            raise Refusal
        keys = {stem: expiring_key(stem, expires_ms) for stem, expires_ms in expiries.items()}
        hidden = self._store.blame.hidden(list(keys.values()))
        now_ms = runtime.wall_ms()

        def state(stem: str) -> State:
            if expiries[stem] <= now_ms:
                return State.EXPIRED
            if keys[stem] in hidden:
                return State.UNREADABLE
            return (
                State.ENDING if expiries[stem] <= now_ms + 1000 * self._min_life_s else State.LIVE
            )

        return {stem: Copy(key, state(stem)) for stem, key in keys.items()}


def with_expiry(chunk: Chunk, expires_ms: int | None) -> Chunk:
    if expires_ms is None:
        return chunk
    return chunk._replace(keys=[key and expiring_key(key, expires_ms) for key in chunk.keys])


def _expiries(chunks: Sequence[Chunk]) -> dict[int, int]:
    """By block id, when the first of the block's objects expires."""
    expiries: dict[int, int] = {}
    for chunk in chunks:
        for key, block_id in zip(chunk.keys, chunk.block_of_objects(), strict=True):
            if key and (parts := split_expiry(key)):
                expiries[block_id] = min(parts[1], expiries.get(block_id, parts[1]))
    return expiries


def _keys(copies: dict[str, Copy], *states: State) -> dict[str, str]:
    return {stem: copy.key for stem, copy in copies.items() if copy.state in states}


def _refuse_if_expired(expires_ms: int | None) -> None:
    if expires_ms is not None and expires_ms <= runtime.wall_ms():
        raise Refusal("expired")
