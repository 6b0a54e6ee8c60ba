"""Times to live and pins on Mooncake, whose objects have no expiry and no metadata."""

import heapq
import threading
from collections.abc import Callable, Sequence
from contextlib import suppress

from vllm_kvpool.backends.base import Backend, Outcome
from vllm_kvpool.backends.expiry import MARK, NUM_DIGITS, expiring_key, split_expiry
from vllm_kvpool.backends.pins import PinTable

NOTE_PREFIX = "kvpool-expiry:"  # before a stem, it names an object that holds its expiry
IN_USE_KEY = "kvpool-expiry-in-use"  # without which no engine has the master search its keys
OWN_KEYS = "^(kvp[0-9]+:|kvpool-)"  # other programs may keep objects under the same master
MAX_OWN_NOTES = 1 << 18  # that a rank remembers, to remove them. The store evicts any others
RENEW_EVERY_S = 2.0  # well within the master's default lease of 10 s


class ExpiryNotes:
    """Finds expiring objects through a small note for each stem. Safe on any thread.

    A note is only a hint: the object that it names must exist. Notes move through memory that is
    not registered, which only the `tcp` protocol allows.
    """

    def __init__(self, backend: Backend) -> None:
        self._backend = backend
        self._lock = threading.Lock()
        self._own: list[tuple[int, str]] = []  # a heap of this rank's notes: expiry and stem
        self._has_met_any = False
        self._abandoned: list[memoryview] = []  # the store may still touch them

    def is_in_use(self) -> bool:
        return self._has_met_any or self._backend.exists([IN_USE_KEY]) != [Outcome.ABSENT]

    def expiries(self, stems: Sequence[str]) -> list[int | Outcome]:
        noted = self._read(stems)
        keys = {stem: expiring_key(stem, ms) for stem, ms in noted.items() if isinstance(ms, int)}
        for stem, outcome in zip(keys, self._backend.exists(list(keys.values())), strict=True):
            self._has_met_any = True
            if outcome is not Outcome.OK:
                noted[stem] = outcome
        return list(noted.values())

    def add(self, keys: Sequence[str], outcomes: list[Outcome]) -> list[Outcome]:
        """Note the expiring objects of a put. Returns its outcomes, OK only with a note."""
        written = {
            parts[0]: (row, parts[1])
            for row, key in enumerate(keys)
            if outcomes[row] is Outcome.OK and (parts := split_expiry(key))
        }
        if not written:
            return outcomes
        self._has_met_any = True
        known = dict(zip(written, self.expiries(list(written)), strict=True))
        later = {
            stem: ms
            for stem, (_, ms) in written.items()
            if isinstance(known_ms := known[stem], Outcome) or known_ms < ms
        }
        names = [NOTE_PREFIX + stem for stem in later]
        self._backend.remove(names)  # since a put keeps the old value
        values = [memoryview(bytearray(b"%0*d" % (NUM_DIGITS, ms))) for ms in (*later.values(), 0)]
        results = self._backend.put([*names, IN_USE_KEY], values, [0] * len(values))
        self._keep_if_abandoned(values, results)
        with self._lock:
            for (stem, ms), result in zip(later.items(), results, strict=False):
                outcomes[written[stem][0]] = result
                if len(self._own) < MAX_OWN_NOTES:
                    heapq.heappush(self._own, (ms, stem))
        return outcomes

    def remove_own(self, as_of_ms: int) -> None:
        """Remove the notes that this rank wrote and that are due, unless they were renewed."""
        stems = set()
        with self._lock:
            while self._own and self._own[0][0] <= as_of_ms:
                stems.add(heapq.heappop(self._own)[1])
        noted = self._read(list(stems)).items()
        due = [stem for stem, ms in noted if isinstance(ms, int) and ms <= as_of_ms]
        self._backend.remove([NOTE_PREFIX + stem for stem in due])

    def _read(self, stems: Sequence[str]) -> dict[str, int | Outcome]:
        found = self._backend.exists([NOTE_PREFIX + stem for stem in stems])
        noted: dict[str, int | Outcome] = dict(zip(stems, found, strict=True))
        if present := [stem for stem in stems if noted[stem] is Outcome.OK]:
            values = [memoryview(bytearray(NUM_DIGITS)) for _ in present]
            results = self._backend.get([NOTE_PREFIX + stem for stem in present], values)
            self._keep_if_abandoned(values, results)
            for stem, value, result in zip(present, values, results, strict=True):
                # A note on a lender that has died says nothing of the store, and is replaced.
                is_sound = result is Outcome.OK and bytes(value).isdigit()
                noted[stem] = int(bytes(value)) if is_sound else Outcome.ABSENT
        return noted

    def _keep_if_abandoned(self, values: list[memoryview], results: list[Outcome]) -> None:
        if Outcome.ABANDONED in results:
            self._abandoned += values


def expired_pattern(as_of_ms: int) -> str:
    """Matches the pool's keys whose expiry is at most `as_of_ms`."""
    digits = f"{as_of_ms:0{NUM_DIGITS}d}"
    lower = [
        f"{digits[:at]}[0-{int(digit) - 1}][0-9]{{{NUM_DIGITS - at - 1}}}"
        for at, digit in enumerate(digits)
        if digit != "0"
    ]
    return f"{OWN_KEYS}.*{MARK}({'|'.join([*lower, digits])})$"


class LeasedPins:
    """Keeps pinned objects by looking them up again and again, since the master evicts no object
    that a lookup has leased. Mooncake's own pins can be set only by an object's first put.

    Each rank pins within its share of the memory that it lends, so all do within the pool's.
    """

    def __init__(self, exists: Callable[[Sequence[str]], list[Outcome]], lent_bytes: int) -> None:
        self._exists = exists
        self._lent_bytes = lent_bytes
        self._lock = threading.Lock()
        self._table = PinTable()
        self._renewer: threading.Thread | None = None
        self._closed = threading.Event()

    def pin(self, keys: Sequence[str], sizes: Sequence[int], until_ms: int) -> list[Outcome]:
        found = dict(zip(keys, self._exists(keys), strict=True))
        stored = {
            key: size for key, size in zip(keys, sizes, strict=True) if found[key] is Outcome.OK
        }
        with self._lock:
            pinned = self._table.add(stored, until_ms, self._lent_bytes)
            if pinned and self._renewer is None:
                self._renewer = threading.Thread(None, self._renew, "kvpool-pins", daemon=True)
                self._renewer.start()
        return list((found | dict.fromkeys(stored.keys() - pinned, Outcome.FULL)).values())

    def close(self) -> None:
        self._closed.set()

    def _renew(self) -> None:
        while not self._closed.wait(RENEW_EVERY_S):
            with self._lock:
                self._table.forget_ended()
                keys = list(self._table.pins)
            notes = [NOTE_PREFIX + parts[0] for parts in map(split_expiry, keys) if parts]
            with suppress(Exception):  # the breaker learns of a sick master from the pool's calls
                found = self._exists(keys + notes)
                with self._lock:
                    for key, outcome in zip(keys, found, strict=False):
                        if outcome is Outcome.ABSENT:  # so its share is free
                            self._table.pins.pop(key, None)
