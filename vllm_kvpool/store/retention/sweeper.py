"""Removes what must not stay in a store for as long as the engine runs, also while it is idle."""

from collections.abc import Callable, Iterable
from contextlib import suppress
from itertools import islice

from vllm_kvpool import runtime
from vllm_kvpool.backends.outcome import Outcome
from vllm_kvpool.format.keys import PREFIXES
from vllm_kvpool.logs import ThrottledWarnings
from vllm_kvpool.store.guarded.store import GuardedStore
from vllm_kvpool.store.retention import marks
from vllm_kvpool.store.retention.erasure import (
    LISTING_PREFIX,
    Erasure,
    Erasures,
    salt_prefixes,
    salt_tag_of,
)

EVERY_S = 15.0
# An expired object stays this long, unread, so that a lookup can still tell why it misses.
LINGER_MS = 20_000
PAGE_KEYS = 256
PATTERNS_AT_ONCE = 16
RECENT_MS = 24 * 3_600_000  # a pattern is matched against every key, so older erasures get none
REST_PER_LISTING = 20  # so that frequent erasures in a large pool take a twentieth of the time


class Sweeper:
    """A thread for one tier, so a sweep that hangs holds up nothing but the next one.

    Given the `erasures` of all tiers, it also removes the objects that their marks cover. That
    takes a listing, so one rank on each host is enough. Each sweep starts with `measure`.
    """

    def __init__(
        self,
        tier: GuardedStore,
        erasures: Erasures | None = None,
        measure: Callable[[], None] = lambda: None,
    ) -> None:
        self._measure = measure
        self._tier = tier
        self._erased = erasures and _ErasedObjects(tier, erasures)
        self._warnings = ThrottledWarnings()
        self._periodic = runtime.Periodic("sweeper", EVERY_S, self._sweep)

    def close(self) -> None:
        self._periodic.stop()

    def _sweep(self) -> None:
        backend = self._tier.backend
        self._attempt("selecting the device", backend.context.enter_thread)
        self._attempt("measuring it", self._measure)
        if self._erased:
            self._attempt("removing erased objects", self._erased.remove_if_due)
        if not self._tier.admits("exists"):
            return
        if self._tier.can.find_expiring:
            self._attempt("removing expired objects", self._remove_expired)
        self._attempt("wiping leftovers", backend.wipe_leftovers)

    def _remove_expired(self) -> None:
        self._tier.backend.remove_expired(runtime.wall_ms() - LINGER_MS)

    def _attempt(self, what: str, step: Callable[[], None]) -> None:
        try:
            step()
        except Exception as error:
            self._tier.failures.count("remove", ["failed"])
            failure = self._tier.calls.describe_failure(what, repr(error))
            self._warnings.warn(what, f"kvpool will try again, since {failure}")


class _ErasedObjects:
    """What the command could not remove from a tier: it lies on another host, or landed later.

    The tier is listed after each erasure, start and outage. A put can land any time later, but
    seldom much later, so it is listed again whenever the time since the erasure has doubled.
    """

    def __init__(self, tier: GuardedStore, erasures: Erasures) -> None:
        self._tier = tier
        self._erasures = erasures
        self._erased_ms = 0  # the latest erasure that a whole listing has known of
        self._due_ms = 0
        self._rests_until = 0.0  # on the monotonic clock

    def remove_if_due(self) -> None:
        latest = self._erasures.find(marks.ANY_SALT)
        if not latest.is_certain:  # meanwhile, saves may not have seen a mark
            self._erased_ms = 0
        is_due = latest.erased_ms != self._erased_ms or runtime.wall_ms() >= self._due_ms
        started_at, started_ms = runtime.now(), runtime.wall_ms()
        if not (latest.erased_ms and is_due and started_at >= self._rests_until):
            return
        if self._tier.admits("exists"):
            try:
                if self._remove():
                    self._erased_ms = latest.erased_ms
                    self._due_ms = 2 * started_ms - latest.erased_ms
            finally:
                self._rests_until = started_at + REST_PER_LISTING * (runtime.now() - started_at)

    def _remove(self) -> bool:
        """Whether every tier said of every salt when it was erased."""
        is_quick = self._tier.can.clear_by_pattern
        erasures: dict[str, Erasure] = {}  # by salt tag
        with suppress(NotImplementedError):  # with no listing, the command has said what stays
            (self._remove_by_pattern if is_quick else self._remove_listed)(erasures)
        return all(erasure.is_certain for erasure in erasures.values())

    def _remove_listed(self, erasures: dict[str, Erasure]) -> None:
        backend, prefixes = self._tier.backend, [LISTING_PREFIX]
        if self._tier.can.list_by_folder:
            prefixes = salt_prefixes(backend, self._marked_tags())
        listed = (entry.key for prefix in prefixes for entry in backend.entries(prefix))
        salted = (key for key in listed if key.startswith(PREFIXES) and salt_tag_of(key))
        while page := list(islice(salted, PAGE_KEYS)):
            self._find(erasures, map(salt_tag_of, page))
            erased = [key for key in page if erasures[salt_tag_of(key)].covers(key)]
            removal = self._tier.remove(erased)
            if {Outcome.FAILED, Outcome.ABANDONED} & set(removal.wait()):
                raise OSError(removal.error)

    def _remove_by_pattern(self, erasures: dict[str, Erasure]) -> None:
        """Lists only the marks, since a listing of Mooncake's objects leases them."""
        backend = self._tier.backend
        self._find(erasures, self._marked_tags())
        since_ms = runtime.wall_ms() - RECENT_MS
        patterns = (each.pattern for each in erasures.values() if each.erased_ms > since_ms)
        while some := list(islice(patterns, PATTERNS_AT_ONCE)):
            backend.clear_matching(f"(?:{'|'.join(some)})")

    def _marked_tags(self) -> set[str]:
        """Also those that this rank has seen, since this tier may have missed or lost a mark."""
        entries = self._tier.backend.entries(marks.PREFIX)
        listed = {marks.salt_tag_of_mark(entry.key) for entry in entries}
        return (listed | self._erasures.seen_tags()) - {marks.ANY_SALT}

    def _find(self, erasures: dict[str, Erasure], salt_tags: Iterable[str]) -> None:
        new_tags = list(set(salt_tags) - erasures.keys())
        erasures.update(zip(new_tags, self._erasures.find_all(new_tags), strict=True))
