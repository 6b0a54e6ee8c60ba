"""The tests that every backend must pass. Needs pytest.

class TestMyStore(BackendContract):
    @pytest.fixture
    def backend(self):
        return MyBackend(Context(options={...}))

The suite connects the backend, registers its buffers and closes it. The store needs room for
32 MiB. It may hold other objects, which are left alone.

`entries`, `clear` and `usage` are optional. A subclass that lists those that its backend has, as
in `supports = frozenset({"clear"})`, also fails if one of them stops being implemented.
`clear_matching` is tested if it is there.
Lending, expiry and pins are tested as far as `lends_for_reads`, `lends_for_writes`, `keeps_expiry`
and `keeps_pins` declare them.

A store that evicts by `used_ns` also gives the fixture `small_backend`, to have its order tested.
"""

import mmap
import random
import time
import uuid
from collections.abc import Collection, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager, suppress
from typing import ClassVar

import pytest

from vllm_kvpool.backends.base import Backend, Entry, Span, address_of
from vllm_kvpool.backends.expiry import expiring_key
from vllm_kvpool.backends.optional import MARK_LIFE_MS, Loan
from vllm_kvpool.backends.outcome import Outcome
from vllm_kvpool.runtime import wall_ms

__all__ = ["BackendContract"]

OK, ABSENT, DAMAGED = Outcome.OK, Outcome.ABSENT, Outcome.DAMAGED
_HOUR_MS = 3_600_000


def _prefix_dates(used_ns: int, count: int) -> list[int]:
    return [used_ns - 160 * block for block in range(count)]


class _Store:
    """A connected backend, with buffers from one arena and values that derive from their keys."""

    def __init__(self, backend: Backend) -> None:
        self.backend = backend
        self.prefix = f"kvpool-contract-{uuid.uuid4().hex}:"
        self.named: set[str] = set()
        self.arena = memoryview(mmap.mmap(-1, 32 << 20))
        self._free = self.arena

    @classmethod
    @contextmanager
    def of(cls, backend: Backend) -> Iterator["_Store"]:
        store = cls(backend)
        backend.connect()
        try:
            backend.register(Span(address_of(store.arena), len(store.arena)))
            yield store
            backend.remove(sorted(store.named))
        finally:
            backend.close()

    def keys(self, count: int, stem: str = "") -> list[str]:
        keys = [f"{self.prefix}{stem}{index}" for index in range(count)]
        self.named.update(keys)
        return keys

    def expiring(self, stem: str, expires_ms: int) -> str:
        key = expiring_key(stem, expires_ms)
        self.named.add(key)
        return key

    def buffer(self, size: int) -> memoryview:
        buffer, self._free = self._free[:size], self._free[size:]
        return buffer

    def value(self, key: str, size: int) -> memoryview:
        buffer = self.buffer(size)
        buffer[:] = random.Random(key).randbytes(size)
        return buffer

    def put(self, keys: Sequence[str], size: int = 4096) -> list[memoryview]:
        values = [self.value(key, size) for key in keys]
        assert self.backend.put(keys, values, [time.time_ns()] * len(keys)) == [OK] * len(keys)
        return values

    def put_prefix(self, keys: list[str], used_ns: int) -> list[str]:
        """Objects of 16 KiB, dated as a request dates its blocks."""
        values = [self.value(key, 16 << 10) for key in keys]
        assert self.backend.put(keys, values, _prefix_dates(used_ns, len(keys))) == [OK] * len(keys)
        return keys

    @contextmanager
    def holding(self, answers: Sequence[Loan | Outcome]) -> Iterator[list[Loan]]:
        """The loans among `answers`, which must lie in the stable memory if there is any."""
        loans = [answer for answer in answers if isinstance(answer, Loan)]
        stable = [Span(address_of(part), len(part)) for part in self.backend.stable_memory()]
        try:
            for memory, _ in loans if stable else ():
                assert any(
                    0 <= address_of(memory) - at <= size - len(memory) for at, size in stable
                )
            yield loans
        finally:
            self.backend.give_back(loans)

    def check(self, keys: Sequence[str], values: Sequence[memoryview]) -> None:
        into = [self.buffer(len(value)) for value in values]
        assert self.backend.get(keys, into) == [OK] * len(keys)
        equal = [bytes(a) == bytes(b) for a, b in zip(into, values, strict=True)]
        assert equal == [True] * len(keys)


class BackendContract:
    """Subclass it with a `backend` fixture that gives a backend that is not yet connected."""

    # Which of "entries", "clear" and "usage" the backend implements. None accepts either.
    supports: ClassVar[Collection[str] | None] = None

    @pytest.fixture
    def store(self, backend: Backend) -> Iterator[_Store]:
        with _Store.of(backend) as store:
            yield store

    @pytest.fixture
    def small_backend(self) -> Backend | None:
        """One that is empty and not yet connected, and has room for exactly 1 MiB."""
        return None

    @pytest.mark.parametrize("was_hit", [False, True])
    @pytest.mark.parametrize("ahead_ms", [-1000, _HOUR_MS], ids=["as usual", "a clock put back"])
    def test_new_prompts_displace_an_old_one_from_its_end(
        self, small_backend: Backend | None, ahead_ms: int, was_hit: bool
    ) -> None:
        if small_backend is None:
            return
        with _Store.of(small_backend) as store:
            old, new, old_ns = store.keys(64, "old"), [], time.time_ns() + ahead_ms * 1_000_000
            store.put_prefix(old, time.time_ns() - 2 * 10**9 if was_hit else old_ns)
            if was_hit:
                small_backend.touch(old, _prefix_dates(old_ns, len(old)))
            for prompt in range(5):
                new += store.put_prefix(store.keys(8, f"new{prompt}-"), time.time_ns())
            assert small_backend.exists(new + old) == [OK] * (40 + 24) + [ABSENT] * 40

    def test_only_what_goes_for_lack_of_room_counts_as_evicted(
        self, small_backend: Backend | None
    ) -> None:
        if small_backend is None or type(small_backend).evicted_bytes is Backend.evicted_bytes:
            return
        with _Store.of(small_backend) as store:
            old = store.put_prefix(store.keys(60, "old"), time.time_ns() - 10**9)
            small_backend.remove(old[-4:])
            if small_backend.keeps_expiry:
                store.put([store.expiring(old[-1], wall_ms() - 1000)])
                assert small_backend.remove_expired(wall_ms()) == 1
            assert small_backend.evicted_bytes() == 0
            store.put_prefix(store.keys(11, "new"), time.time_ns())
            assert small_backend.evicted_bytes() == 3 * (16 << 10)

    def test_it_describes_itself_in_one_line(self, store: _Store) -> None:
        assert len(store.backend.describe().splitlines()) == 1

    def test_values_of_any_size_come_back_as_they_were_put(self, store: _Store) -> None:
        sizes = [1, 1023, 4096, 65537, (4 << 20) + 3]
        keys = store.keys(len(sizes))
        values = [store.value(key, size) for key, size in zip(keys, sizes, strict=True)]
        assert store.backend.put(keys, values, [time.time_ns()] * len(keys)) == [OK] * len(keys)
        store.check(keys, values)

    def test_a_put_keeps_no_reference_to_its_buffer(self, store: _Store) -> None:
        keys = store.keys(1)
        store.put(keys)[0][:] = bytes(4096)
        store.check(keys, [store.value(keys[0], 4096)])

    def test_a_batch_has_one_outcome_per_key_in_order(self, store: _Store) -> None:
        keys = store.keys(5)
        values = store.put([keys[1], keys[4]])
        into = [store.buffer(4096) for _ in keys]
        assert store.backend.exists(keys) == [ABSENT, OK, ABSENT, ABSENT, OK]
        assert store.backend.get(keys, into) == [ABSENT, OK, ABSENT, ABSENT, OK]
        assert [into[1], into[4]] == values

    def test_a_batch_of_misses_is_no_failure(self, store: _Store) -> None:
        keys = store.keys(2)
        assert store.backend.get(keys, [store.buffer(64) for _ in keys]) == [ABSENT, ABSENT]

    def test_an_empty_batch_has_no_outcomes(self, store: _Store) -> None:
        backend = store.backend
        assert backend.exists([]) == backend.get([], []) == backend.put([], [], []) == []
        assert backend.remove([]) == backend.touch([], []) == []

    def test_a_lookup_may_name_very_many_keys(self, store: _Store) -> None:
        missing = [f"{store.prefix}missing{index}" for index in range(20_000)]
        keys = store.keys(1)
        store.put(keys)
        assert store.backend.exists(missing + keys) == [ABSENT] * len(missing) + [OK]

    def test_every_allowed_key_is_distinct(self, store: _Store) -> None:
        stems = ["a-b", "a_b", "a:b", "A:b", "x" * (199 - len(store.prefix))]
        keys = [store.keys(1, stem)[0] for stem in stems]
        store.check(keys, store.put(keys))

    @pytest.mark.parametrize("size", [4095, 4097])
    def test_a_value_of_another_size_is_damaged(self, store: _Store, size: int) -> None:
        keys = store.keys(2)
        values = store.put(keys)
        wrong, fence, right = store.buffer(size), store.buffer(64), store.buffer(4096)
        assert store.backend.get(keys, [wrong, right]) == [DAMAGED, OK]
        assert not any(fence) and right == values[1]

    def test_a_second_put_leaves_one_whole_value(self, store: _Store) -> None:
        keys = store.keys(1)
        old, new, into = store.put(keys)[0], store.value("new", 4096), store.buffer(4096)
        assert store.backend.put(keys, [new], [time.time_ns()]) == [OK]
        assert store.backend.get(keys, [into]) == [OK]
        assert into in (old, new)

    def test_remove_takes_only_its_keys_and_accepts_absent_ones(self, store: _Store) -> None:
        keys = store.keys(3)
        store.put(keys[:2])
        assert store.backend.remove(keys[1:]) == [OK, OK]
        assert store.backend.exists(keys) == [OK, ABSENT, ABSENT]

    def test_a_value_that_was_just_read_can_be_removed_and_repaired(self, store: _Store) -> None:
        keys = store.keys(1)
        store.check(keys, store.put(keys))
        assert store.backend.remove(keys) == [OK]
        store.check(keys, store.put(keys, size=5000))

    def test_touch_changes_no_value_and_creates_none(self, store: _Store) -> None:
        keys = store.keys(2)
        values = store.put(keys[:1])
        present, absent = store.backend.touch(keys, [time.time_ns()] * 2)
        assert present is OK and absent in (OK, ABSENT)
        assert store.backend.exists(keys) == [OK, ABSENT]
        store.check(keys[:1], values)

    def test_threads_see_whole_values_or_none(self, store: _Store) -> None:
        backend, keys, size = store.backend, store.keys(24), 128 << 10
        values = [store.value(key, size) for key in keys]

        def work(thread: int, into: memoryview) -> None:
            for index, key in enumerate(keys):
                if index % 4 in (thread, (thread + 1) % 4):  # two writers for each key
                    assert backend.put([key], [values[index]], [time.time_ns()]) == [OK]
                assert backend.exists([key]) in ([OK], [ABSENT])
                outcomes = backend.get([key], [into])
                whole = bytes(into) == bytes(values[index])
                assert outcomes == [ABSENT] or (outcomes == [OK] and whole)

        with ThreadPoolExecutor(4) as threads:
            list(threads.map(work, range(4), [store.buffer(size) for _ in range(4)]))
        store.check(keys, values)

    def test_entries_lists_a_prefix_or_is_not_implemented(self, store: _Store) -> None:
        keys = store.keys(3, "a:")
        store.put(keys + store.keys(2, "b:a:"), size=100)
        with self._optional("entries"):
            entries = sorted(store.backend.entries(store.prefix + "a:"))
            assert entries == [Entry(key, 100) for key in keys]

    def test_clear_removes_a_prefix_or_is_not_implemented(self, store: _Store) -> None:
        cleared = store.keys(3, "a:")
        kept = store.keys(1, store.prefix + "a:")
        store.check(cleared + kept, store.put(cleared + kept))
        expected = OK
        with self._optional("clear"):
            assert store.backend.clear(store.prefix + "a:") == 3
            expected = ABSENT
        assert store.backend.exists(cleared + kept) == [expected] * 3 + [OK]

    def test_usage_counts_what_was_put_or_is_not_implemented(self, store: _Store) -> None:
        store.put(store.keys(4), size=1 << 20)
        with self._optional("usage"):
            usage = store.backend.usage()
            assert 4 << 20 <= usage.used_bytes <= usage.capacity_bytes

    def test_counted_usage_follows_puts_where_the_store_keeps_count(self, store: _Store) -> None:
        try:
            before = store.backend.counted_usage()
        except NotImplementedError:
            return
        store.put(store.keys(4), size=1 << 20)
        usage = store.backend.counted_usage()
        assert 4 << 20 <= usage.used_bytes - before.used_bytes < 5 << 20
        assert usage.capacity_bytes == store.backend.usage().capacity_bytes

    def test_a_store_that_lends_for_reads_answers_as_get_does(self, store: _Store) -> None:
        if not store.backend.lends_for_reads:
            assert not store.backend.lends_for_writes
            return
        keys = store.keys(3)
        values = store.put(keys[:2])
        right, wrong, absent = answers = store.backend.borrow(keys, [4096, 4095, 4096])
        with store.holding(answers):
            assert right.memory == values[0] if isinstance(right, Loan) else right is OK
            assert wrong in (DAMAGED, OK) and absent in (ABSENT, OK)
        store.check(keys[:2], values)

    def test_a_value_in_stable_memory_outlasts_its_key_while_it_is_lent(
        self, store: _Store
    ) -> None:
        if not store.backend.stable_memory():
            return
        keys = store.keys(1)
        (value,) = store.put(keys)
        with store.holding(store.backend.borrow(keys, [4096])) as (loan,):
            assert store.backend.remove(keys) == [OK]
            store.put(store.keys(8, "other"))
            store.check(keys, store.put(keys, size=5000))
            assert loan.memory == value

    def test_room_that_is_lent_shows_only_once_it_is_published(self, store: _Store) -> None:
        if not store.backend.lends_for_writes:
            return
        backend, keys = store.backend, store.keys(2)
        values = [store.value(key, 4096) for key in keys]
        with store.holding(backend.borrow_room(keys, [4096] * 2, [time.time_ns()] * 2)) as loans:
            for loan, value in zip(loans, values, strict=True):
                loan.memory[:] = value
            assert backend.exists(keys) == [ABSENT, ABSENT]
            backend.publish(loans[:1])
        assert backend.exists(keys) == [OK, ABSENT]
        store.check(keys, values[:1] + store.put(keys[1:]))

    def test_an_expiring_object_is_found_by_its_stem_and_is_otherwise_like_any(
        self, store: _Store
    ) -> None:
        if not store.backend.keeps_expiry:
            return
        backend, later_ms = store.backend, wall_ms() + _HOUR_MS
        stems = store.keys(12)  # "1" is the start of "10" and "11"
        keys = [store.expiring(stems[10], later_ms), store.expiring(stems[2], wall_ms() - 1000)]
        store.check(keys, store.put(keys))
        store.put([stems[3]])
        expected: list[int | Outcome] = [ABSENT] * len(stems)
        expected[10], expected[2] = later_ms, int(keys[1][-13:])
        assert backend.expiries(stems) == expected
        assert backend.expiries([]) == []
        assert backend.exists([keys[0], stems[10]]) == [OK, ABSENT]
        with suppress(NotImplementedError):
            assert {entry.key for entry in backend.entries(store.prefix)} == {*keys, stems[3]}
        assert backend.remove(keys[:1]) == [OK]
        assert backend.expiries([stems[10]]) == [ABSENT]
        with suppress(NotImplementedError):
            assert backend.clear(store.prefix) == 2
            assert backend.expiries([stems[2]]) == [ABSENT]

    @pytest.mark.parametrize("hours", [(1, 2), (2, 1)])
    def test_a_stem_has_the_latest_of_its_expiries(
        self, store: _Store, hours: tuple[int, int]
    ) -> None:
        if not store.backend.keeps_expiry:
            return
        stems, start_ms = store.keys(1), wall_ms()
        for hour in hours:
            store.put([store.expiring(stems[0], start_ms + hour * _HOUR_MS)])
        assert store.backend.expiries(stems) == [start_ms + 2 * _HOUR_MS]
        assert store.backend.remove([expiring_key(stems[0], start_ms + _HOUR_MS)]) == [OK]
        assert store.backend.expiries(stems) == [start_ms + 2 * _HOUR_MS]

    def test_remove_expired_takes_what_is_due_and_nothing_else(self, store: _Store) -> None:
        if not store.backend.keeps_expiry:
            return
        backend, stems, as_of_ms = store.backend, store.keys(4), wall_ms()
        due = [store.expiring(stems[0], as_of_ms - _HOUR_MS), store.expiring(stems[1], as_of_ms)]
        kept = [
            store.expiring(stems[0], as_of_ms + _HOUR_MS),
            store.expiring(stems[2], as_of_ms + 1),
            stems[1],
        ]
        values = store.put(due + kept)
        assert backend.remove_expired(as_of_ms) >= len(due)
        assert backend.exists(due) == [ABSENT, ABSENT]
        assert backend.expiries(stems) == [as_of_ms + _HOUR_MS, ABSENT, as_of_ms + 1, ABSENT]
        store.check(kept, values[len(due) :])
        assert backend.remove_expired(as_of_ms) == 0

    def test_a_pin_creates_no_object_and_stops_no_removal(self, store: _Store) -> None:
        if not store.backend.keeps_pins:
            return
        backend, keys = store.backend, store.keys(2)
        values = store.put(keys[:1])
        assert backend.pin([], [], wall_ms()) == []
        for until_ms in (wall_ms() + _HOUR_MS, wall_ms()):  # the second shortens nothing
            assert backend.pin(keys, [4096] * 2, until_ms) == [OK, ABSENT]
        assert backend.exists(keys) == [OK, ABSENT]
        store.check(keys[:1], values)
        pinned_bytes = None
        with suppress(NotImplementedError):
            pinned_bytes = backend.pinned_bytes()
        assert backend.remove(keys) == [OK, OK]
        assert backend.exists(keys) == [ABSENT, ABSENT]
        if pinned_bytes is not None:
            assert backend.pinned_bytes() == pinned_bytes - 4096

    def test_a_pin_passes_on_without_changing_any_object(self, store: _Store) -> None:
        if not store.backend.keeps_pins:
            return
        backend, (key, heir, absent) = store.backend, store.keys(3)
        values = store.put([key, heir])
        assert backend.pin([key], [4096], wall_ms() + _HOUR_MS) == [OK]
        assert set(backend.pass_pins([key], [absent])) <= {OK, ABSENT}
        assert backend.pass_pins([key], [heir]) == [OK]
        assert backend.exists([absent]) == [ABSENT]
        store.check([key, heir], values)

    def test_wiping_leftovers_spares_every_object(self, store: _Store) -> None:
        keys = store.keys(4)
        values = store.put(keys)
        assert store.backend.remove(keys[::2]) == [OK, OK]
        store.backend.wipe_leftovers()
        assert store.backend.exists(keys) == [ABSENT, OK, ABSENT, OK]
        store.check(keys[1::2], values[1::2])

    def test_it_says_in_sentences_what_stays(self, store: _Store) -> None:
        what_stays = store.backend.what_stays()
        assert not what_stays or what_stays.endswith(".")

    def test_a_mark_is_found_and_outlasts_a_sweep(self, store: _Store) -> None:
        backend, (stem,), expires_ms = store.backend, store.keys(1), wall_ms() + MARK_LIFE_MS
        key = store.expiring(stem, expires_ms) if backend.keeps_expiry else stem
        for _ in range(2):  # two marks may share keys
            assert backend.put_marks([key], store.buffer(1)) == [OK]
        backend.wipe_leftovers()
        if backend.keeps_expiry:
            backend.remove_expired(wall_ms())
            assert backend.expiries([stem]) == [expires_ms]
        assert backend.exists([key]) == [OK]

    def test_clear_matching_takes_the_keys_whose_start_matches(self, store: _Store) -> None:
        if getattr(store.backend.clear_matching, "__func__", None) is Backend.clear_matching:
            return
        keys = [*store.keys(2, "a-"), *store.keys(1, "b-"), *store.keys(1, "c-a-")]
        store.put(keys)
        assert store.backend.clear_matching(f"{store.prefix}(?!a-1)(?:a|b)-") == 2
        assert store.backend.exists(keys) == [ABSENT, OK, ABSENT, OK]

    @contextmanager
    def _optional(self, method: str) -> Iterator[None]:
        """Lets the block raise NotImplementedError, and checks that against `supports`."""
        implemented = True
        try:
            yield
        except NotImplementedError:
            implemented = False
        if self.supports is not None:
            declared = method in self.supports
            assert implemented == declared, f"{method}: {implemented=}, but {declared=}"
