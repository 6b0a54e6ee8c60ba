"""The `memory` backend's calls."""

import ctypes
import logging
import os
import random
import shutil
import threading
import time
import weakref
from collections.abc import Iterator, Sequence
from typing import NamedTuple

from vllm_kvpool import _arena
from vllm_kvpool.backends.base import Backend, Context, Entry, address_of
from vllm_kvpool.backends.memory.options import MemoryOptions
from vllm_kvpool.backends.memory.shared_file import SharedFile
from vllm_kvpool.backends.optional import MAX_PINNED_SHARE, DatedEntry, Loan, Usage
from vllm_kvpool.backends.outcome import Outcome
from vllm_kvpool.errors import ConfigError
from vllm_kvpool.sizes import format_size

logger = logging.getLogger("vllm.kvpool")

_PAGE_RECORDS = 1024  # that are listed or cleared in one call, so that others get their turn
_PAGES_PER_SWEEP = 4  # that an engine checks for damage
_LOCK_SHARE = 0.5  # of a call's timeout, so that the call can still say why it failed
_TRIES_TO_WIPE = 3  # a writer that dies with the lock makes a wipe start again
_TURN_PAUSE_S = 0.0005  # between two turns with the lock, for which other writers poll
_PAUSE_S = 0.02  # between two looks at the room that others hold


class _Mapped(NamedTuple):
    arena: _arena.Arena
    memory: memoryview  # all of the room for objects. It and its slices keep `arena` alive


_arenas: "weakref.WeakSet[_arena.Arena]" = weakref.WeakSet()
_backends: "weakref.WeakSet[MemoryBackend]" = weakref.WeakSet()


class MemoryBackend(Backend):
    """Keeps objects in the arena `memory_name`, which has room for `memory_capacity`.

    Only an engine makes an arena. Where there is none, `kvpool` sees an empty pool, and its test
    objects go to an arena of its own, which ends with the command.
    """

    option_names = frozenset(MemoryOptions.model_fields)
    is_shared_on_host = True
    lends_for_reads = True
    lends_for_writes = True
    keeps_expiry = True
    keeps_pins = True

    def __init__(self, context: Context) -> None:
        super().__init__(context)
        options = MemoryOptions.read(context.options)
        self.file = SharedFile(options.memory_name)
        self.asked_bytes = options.memory_capacity
        self._share = options.salt_share if context.serving else None
        self._lock_wait_s = _LOCK_SHARE * context.connect_timeout_s  # in all but saves
        self._opening = threading.Lock()
        self._mapped: _Mapped | None = None
        self._is_connected = False
        self._found_no_arena = False
        self._num_logged_repairs = 0
        _backends.add(self)

    def describe(self) -> str:
        if (mapped := self._mapped) is None:
            return f"memory in {self.file.path}"
        text = f"memory in {self.file.path}, up to {format_size(mapped.arena.capacity)}"
        if self.why_other_capacity():
            text += " (memory_capacity applies once an engine starts while no other uses it)"
        return text

    @property
    def has_arena(self) -> bool:
        return self._mapped is not None

    def why_other_capacity(self) -> str:
        mapped = self._mapped
        if not (mapped and self.asked_bytes) or self.asked_bytes == mapped.arena.capacity:
            return ""
        return (
            f"memory_capacity is {format_size(self.asked_bytes)}, but "
            f"{format_size(mapped.arena.capacity)} is in force. To resize the arena, stop every "
            "engine that uses it, and start them with the new value. That empties it."
        )

    def check_host(self) -> None:
        if self.asked_bytes and not os.path.lexists(self.file.path):
            try:
                self.file.check_room(self.asked_bytes)
            except ConfigError:
                if not os.path.lexists(self.file.path):  # else another engine has just made it
                    raise

    def connect(self) -> None:
        with self._opening:
            if self._mapped is None and self.context.serving:
                self._map(self.file.open_or_make(self.asked_bytes, self._lock_wait_s))
            elif self._mapped is None:
                file = self.file.open(self._lock_wait_s)
                self._found_no_arena = file is None
                if file is not None:
                    self._map(file)
            self._is_connected = True

    def exists(self, keys: Sequence[str]) -> list[Outcome]:
        mapped = self._for_reading()
        found = mapped.arena.exists(keys) if mapped else [False] * len(keys)
        return [Outcome.OK if is_stored else Outcome.ABSENT for is_stored in found]

    def get(self, keys: Sequence[str], into: Sequence[memoryview]) -> list[Outcome]:
        answers = self.borrow(keys, list(map(len, into)))
        try:
            for answer, buffer in zip(answers, into, strict=True):
                if isinstance(answer, Loan):
                    _copy(answer.memory, buffer)
        finally:
            self.give_back(_loans(answers))
        return _outcomes(answers)

    def put(
        self, keys: Sequence[str], values: Sequence[memoryview], used_ns: Sequence[int]
    ) -> list[Outcome]:
        answers = self.borrow_room(keys, list(map(len, values)), used_ns)
        try:
            for answer, value in zip(answers, values, strict=True):
                if isinstance(answer, Loan):
                    _copy(value, answer.memory)
            self.publish(_loans(answers))
        finally:
            self.give_back(_loans(answers))
        return _outcomes(answers)

    def remove(self, keys: Sequence[str]) -> list[Outcome]:
        if mapped := self._for_reading():
            mapped.arena.remove(keys, self._lock_wait_s)
        return [Outcome.OK] * len(keys)

    def touch(self, keys: Sequence[str], used_ns: Sequence[int]) -> list[Outcome]:
        if mapped := self._for_reading():
            mapped.arena.touch(keys, used_ns)
        return [Outcome.OK] * len(keys)

    def close(self) -> None:
        """The arena stays mapped, and so in use, for as long as a view of its memory lasts."""
        self._is_connected = False
        self._mapped = None

    def entries(self, prefix: str) -> Iterator[Entry]:
        for page in self._pages(prefix):
            yield from page

    def clear(self, prefix: str) -> int:
        num_removed = 0
        for page in self._pages(prefix):
            if page and (mapped := self._for_reading()):
                num_removed += mapped.arena.remove([entry.key for entry in page], self._lock_wait_s)
        return num_removed

    def usage(self) -> Usage:
        """With no arena, the capacity is that of the one that an engine would make."""
        if mapped := self._for_reading():
            return Usage(sum(entry.size for entry in self.entries("")), mapped.arena.capacity)
        return Usage(0, self.asked_bytes or self.file.default_capacity())

    def counted_usage(self) -> Usage:
        mapped = self._for_reading()
        return Usage(mapped.arena.used_bytes, mapped.arena.capacity) if mapped else self.usage()

    def evicted_bytes(self) -> int:
        return mapped.arena.evicted_bytes if (mapped := self._mapped) else 0

    def expiries(self, stems: Sequence[str]) -> list[int | Outcome]:
        mapped = self._for_reading()
        found = mapped.arena.expiries(stems) if mapped else [_arena.ABSENT] * len(stems)
        return [Outcome.ABSENT if ms == _arena.ABSENT else ms for ms in found]

    def remove_expired(self, as_of_ms: int) -> int:
        if (mapped := self._for_reading()) is None:
            return 0
        keys = mapped.arena.expired(as_of_ms)
        return sum(
            mapped.arena.remove(keys[first : first + _PAGE_RECORDS], self._lock_wait_s)
            for first in range(0, len(keys), _PAGE_RECORDS)
        )

    def wipe_leftovers(self) -> None:
        """Zero what was evicted, was removed under its readers, or was never published.

        The command also waits for the saves under way, whose room may still have evicted KV.
        """
        shutil.rmtree(self.file.old_history_path, ignore_errors=True)
        if (mapped := self._for_reading()) is None:
            return
        arena, timeout_s = mapped.arena, self._lock_wait_s
        self._audit(arena, timeout_s)
        is_done = any(arena.wipe_gaps(timeout_s) for _ in range(_TRIES_TO_WIPE))
        arena.wipe_leftovers(timeout_s)
        if self.context.serving:
            return
        if not is_done:
            raise OSError(
                f"evicted KV stays in {self.file.path} while an engine of release 0.1.0 saves "
                "there. Stop that engine, and run this again"
            )
        deadline, held = time.monotonic() + timeout_s, set(arena.leftovers())
        while held := held.intersection(arena.leftovers()):
            if time.monotonic() > deadline:
                raise OSError(
                    f"a process that may be frozen still holds {len(held):,} places in "
                    f"{self.file.path} that may have removed KV. Thaw or stop it, and run this "
                    "again"
                )
            time.sleep(_PAUSE_S)
            arena.wipe_leftovers(timeout_s)

    def what_stays(self) -> str:
        if not self._found_no_arena:
            return ""
        return (
            f"This host has no {self.file.path}, so the engines' own arenas stay as they are. Run "
            "this command on each host that has engines, as their user and with their /dev/shm."
        )

    def put_marks(self, keys: Sequence[str], value: memoryview) -> list[Outcome]:
        if self._found_no_arena:  # a put would make one, which no engine sees
            raise OSError("this host has none")
        return self.put(keys, [value] * len(keys), [_arena.FOREVER_NS] * len(keys))

    def pin(self, keys: Sequence[str], sizes: Sequence[int], until_ms: int) -> list[Outcome]:
        if (mapped := self._for_reading()) is None:
            return [Outcome.ABSENT] * len(keys)
        codes = mapped.arena.pin(keys, until_ms * 1_000_000, MAX_PINNED_SHARE, self._lock_wait_s)
        outcomes = {0: Outcome.OK, _arena.ABSENT: Outcome.ABSENT, _arena.NO_ROOM: Outcome.FULL}
        return [outcomes[code] for code in codes]

    def pass_pins(self, keys: Sequence[str], heirs: Sequence[str]) -> list[Outcome]:
        if mapped := self._for_reading():
            mapped.arena.pass_pins(keys, heirs, self._lock_wait_s)
        return [Outcome.OK] * len(keys)

    def pinned_bytes(self) -> int:
        mapped = self._for_reading()
        return mapped.arena.pinned_bytes(time.time_ns()) if mapped else 0

    def dated_entries(self, prefix: str) -> Iterator[DatedEntry]:
        """A pin's end takes the place of the last use."""
        if mapped := self._for_reading():
            for page in self._pages(prefix):
                ages = mapped.arena.ages([entry.key for entry in page])
                for entry, (age_ns, is_pinned) in zip(page, ages, strict=True):
                    yield DatedEntry(*entry, age_ns, age_ns // 1_000_000 if is_pinned else 0)

    # Lending.

    def borrow(self, keys: Sequence[str], sizes: Sequence[int]) -> list[Loan | Outcome]:
        if (mapped := self._for_reading()) is None:
            return [Outcome.ABSENT] * len(keys)
        arena, memory = mapped
        answers: list[Loan | Outcome] = []
        for (record, offset, size), wanted in zip(arena.hold(keys), sizes, strict=True):
            if record == _arena.ABSENT:
                answers.append(Outcome.ABSENT)
            elif size == wanted:
                answers.append(Loan(memory[offset : offset + size], record))
            else:
                arena.release([record])
                answers.append(Outcome.DAMAGED)
        return answers

    def borrow_room(
        self, keys: Sequence[str], sizes: Sequence[int], used_ns: Sequence[int]
    ) -> list[Loan | Outcome]:
        arena, memory = self._for_writing()
        timeout_s = _LOCK_SHARE * self.context.transfer_timeout_s
        answers: list[Loan | Outcome] = []
        places = arena.reserve(keys, sizes, used_ns, timeout_s, self._share)
        for (record, offset, _), size in zip(places, sizes, strict=True):
            if record == _arena.NEEDLESS:
                answers.append(Outcome.OK)
            elif record == _arena.NO_ROOM:
                self.last_error = _why_no_room(size, arena.capacity)
                answers.append(Outcome.FULL)
            else:
                answers.append(Loan(memory[offset : offset + size], record))
        return answers

    def publish(self, loans: Sequence[Loan]) -> None:
        if mapped := self._mapped:
            mapped.arena.publish([loan.ticket for loan in loans])

    def give_back(self, loans: Sequence[Loan]) -> None:
        if mapped := self._mapped:  # else the end of the session ends its holds
            mapped.arena.release([loan.ticket for loan in loans])

    def stable_memory(self) -> list[memoryview]:
        return [mapped.memory] if (mapped := self._mapped) else []

    def _audit(self, arena: _arena.Arena, timeout_s: float) -> None:
        """The command checks every record, since a damaged one may have what it was to remove."""
        firsts: Sequence[int] = range(0, arena.num_records, _PAGE_RECORDS)
        if self.context.serving:
            in_use = firsts[: arena.end_record // _PAGE_RECORDS + 1]
            firsts = random.sample(in_use, min(len(in_use), _PAGES_PER_SWEEP))
        for first in firsts:
            arena.audit(first, first + _PAGE_RECORDS, timeout_s)
            if first < arena.end_record:
                time.sleep(_TURN_PAUSE_S)
        if self._num_logged_repairs < arena.num_repairs:
            self._num_logged_repairs = arena.num_repairs
            logger.warning("kvpool found the index of %s damaged, and rebuilt it", self.file.path)

    def _for_reading(self) -> _Mapped | None:
        mapped = self._mapped
        if not self._is_connected:
            raise ConnectionError("the arena is not open")
        return mapped

    def _for_writing(self) -> _Mapped:
        with self._opening:
            return self._for_reading() or self._map(self.file.make_private(self.asked_bytes))

    def _map(self, file: int) -> _Mapped:
        try:
            arena = _arena.Arena(file)
            _arenas.add(arena)
        finally:
            os.close(file)
        if self.context.serving:
            arena.populate()
        array = (ctypes.c_ubyte * arena.capacity).from_address(arena.address)
        array.arena = arena  # type: ignore[attr-defined]
        self._mapped = _Mapped(arena, memoryview(array).cast("B"))
        return self._mapped

    def _pages(self, prefix: str) -> Iterator[list[Entry]]:
        if mapped := self._for_reading():
            for first in range(0, mapped.arena.num_records, _PAGE_RECORDS):
                found = mapped.arena.entries(first, first + _PAGE_RECORDS)
                yield [Entry(key, size) for key, size in found if key.startswith(prefix)]


def _leave_to_parent() -> None:
    """A child that kept an arena open would keep its parent's holds and locks past its death."""
    for arena in _arenas:
        arena.close_after_fork()
    for backend in _backends:
        backend.close()


os.register_at_fork(after_in_child=_leave_to_parent)


def _loans(answers: Sequence[Loan | Outcome]) -> list[Loan]:
    return [answer for answer in answers if isinstance(answer, Loan)]


def _outcomes(answers: Sequence[Loan | Outcome]) -> list[Outcome]:
    return [Outcome.OK if isinstance(answer, Loan) else answer for answer in answers]


def _copy(source: memoryview, target: memoryview) -> None:
    ctypes.memmove(address_of(target), address_of(source), len(source))  # releases the GIL


def _why_no_room(size: int, capacity: int) -> str:
    if size > capacity:
        return f"an object of {format_size(size)} exceeds memory_capacity"
    return (
        "objects that are pinned, or are being read or written, leave no room for one of "
        f"{format_size(size)}; raise memory_capacity"
    )
