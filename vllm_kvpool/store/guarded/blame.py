"""Blames keys for the reads that fail or hang, so that a bad key costs no more than its prefix."""

from collections.abc import Callable, Collection, Sequence
from contextlib import suppress

from vllm_kvpool import runtime
from vllm_kvpool.backends.base import Backend
from vllm_kvpool.backends.outcome import Outcome
from vllm_kvpool.logs import ThrottledWarnings
from vllm_kvpool.store.guarded.unreadable import UnreadableKeys
from vllm_kvpool.store.lanes import Flight, Lane
from vllm_kvpool.store.outcomes import FAULTS

Judged = Sequence[Outcome | None]  # None for a key of which a call says nothing


class Blame:
    """Decides which keys are hidden as unreadable. Safe on any thread."""

    def __init__(self, backend: Backend, reads: Lane, on_hang: Callable[[str], None]) -> None:
        """`on_hang` is told why a read was given up."""
        self.unreadable = UnreadableKeys()
        self._backend = backend
        self._reads = reads
        self._on_hang = on_hang
        self._warnings = ThrottledWarnings()
        self._lock = runtime.lock()  # orders a read's write-off and its late answer

    def hidden(self, keys: Sequence[str]) -> set[str]:
        self._write_off(self._reads.overdue())
        return self.unreadable.hidden(keys)

    def hide(self, keys: Sequence[str], reason: str) -> None:
        """For keys whose fault only the caller can see."""
        if keys:
            self.unreadable.on_failed(keys, is_retry=False)
            self._warn(keys, reason)

    def mask(self, keys: Sequence[str], listed: Sequence[Outcome]) -> list[Outcome]:
        """What `exists` has said, with DAMAGED for each hidden key that is still there."""
        outcomes = list(listed)
        hidden = self.hidden(keys)
        for row, key in enumerate(keys if hidden else ()):
            if key in hidden and outcomes[row] is Outcome.OK:
                outcomes[row] = Outcome.DAMAGED
            elif key in hidden and outcomes[row] is Outcome.ABSENT:
                self.unreadable.on_replaced([key])
        return outcomes

    def make_way(self, keys: Sequence[str]) -> None:
        """Before a put. An unreadable object is removed only once its replacement is at hand."""
        if unreadable := self.unreadable.to_replace(keys):
            with suppress(Exception):  # a store that forbids removals must still get the put
                removals = self._backend.remove(unreadable)
                self.unreadable.on_replaced(_having(unreadable, removals, [Outcome.OK]))

    def on_call(self, flight: Flight, keys: Sequence[str], *, is_retry: bool) -> None:
        """The backend is about to work on these of the flight's keys."""
        with self._lock:
            flight.keys, flight.is_retry, flight.is_written_off = keys, is_retry, False

    def on_read(self, flight: Flight, outcomes: Judged, reason: str) -> None:
        keys = flight.keys
        failed = [] if set(outcomes).isdisjoint(FAULTS) else _having(keys, outcomes, FAULTS)
        with self._lock:
            was_written_off, flight.is_written_off = flight.is_written_off, True
            if self.unreadable.suspects(keys):
                self.unreadable.on_read(_having(keys, outcomes, [Outcome.OK]))
            if was_written_off:
                self.unreadable.on_hang_ended(keys)
                return
            if not failed:
                return
            self.unreadable.on_failed(failed, is_retry=flight.is_retry)
        self._warn(failed, reason)

    def give_up_on_reads(self, older_than_s: float) -> None:
        started_by = runtime.now() - older_than_s
        self._write_off([read for read in self._reads.flights() if read.started_at < started_by])

    def _write_off(self, reads: Sequence[Flight]) -> None:
        """Hide the keys of reads that hang."""
        for flight in reads:
            with self._lock:
                if flight.is_written_off:
                    continue
                flight.is_written_off = True
                self.unreadable.on_failed(flight.keys, is_retry=flight.is_retry, hangs=True)
            reason = f"get gave no answer in {runtime.now() - flight.started_at:.1f} s"
            self._warn(flight.keys, reason)
            self._on_hang(reason)

    def _warn(self, keys: Sequence[str], reason: str) -> None:
        self._warnings.warn(
            "get",
            f"kvpool could not read {len(keys)} objects, such as {keys[0]}, and computes them "
            f"again: {reason} ({self._backend.describe()})",
        )


def _having(keys: Sequence[str], outcomes: Judged, wanted: Collection[Outcome]) -> list[str]:
    return [key for key, outcome in zip(keys, outcomes, strict=True) if outcome in wanted]
