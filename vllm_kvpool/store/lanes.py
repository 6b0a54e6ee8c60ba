"""The threads of one operation, and which of their calls hang."""

from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager

from vllm_kvpool import runtime
from vllm_kvpool.runtime import DaemonPool, Deadline

# Calls that name one key may all hang on it, so together they get this much of their lane's
# threads and of the buffers. The next such call waits.
ONE_KEYS_SHARE = 0.25


class Flight:
    """A call, from its start until the backend has returned."""

    def __init__(self, keys: Sequence[str], timeout_s: float, share: float) -> None:
        self.keys = keys  # those that the backend is working on
        self.share = share  # of the threads or of the buffers, whichever is more
        self.started_at = runtime.now()
        self.due = Deadline(self.started_at + timeout_s)
        self.error = ""  # what the backend has said of this call's failure
        self.is_counted_late = False  # by one who waited for it, so its end is not counted again
        # For `Blame`, of a read:
        self.is_retry = False  # it is reading one key alone, which has failed before
        self.is_written_off = False  # its keys have been judged, by a hang or by its answer


class Lane:
    """Safe on any thread."""

    def __init__(self, name: str, num_threads: int, enter_thread: Callable[[], None]) -> None:
        self.num_threads = num_threads
        self.threads = DaemonPool(name, num_threads, enter_thread)
        self._changed = runtime.condition()
        self._flights: list[Flight] = []  # those inside the backend; guarded by `_changed`

    @contextmanager
    def turn(self, flight: Flight) -> Iterator[bool]:
        """Wait for the call's turn. False if it is overdue by then, or the calls before it are."""
        if not self._enter(flight):
            yield False
            return
        try:
            yield True
        finally:
            with self._changed:
                self._flights.remove(flight)
                self._changed.notify_all()

    def flights(self) -> list[Flight]:
        with self._changed:
            return self._flights.copy()

    def overdue(self) -> list[Flight]:
        now = runtime.now()
        return [flight for flight in self.flights() if flight.due.at <= now]

    @property
    def is_exhausted(self) -> bool:
        """Whether every thread is in a call that is overdue."""
        return len(self._flights) >= self.num_threads and len(self.overdue()) >= self.num_threads

    def _enter(self, flight: Flight) -> bool:
        with self._changed:
            ahead = self._ahead_of(flight)
            left_s = min(other.due for other in (flight, *ahead)).left_s
            if not left_s:
                return False
            if ahead and not self._changed.wait_for(lambda: not self._ahead_of(flight), left_s):
                return False
            self._flights.append(flight)
            return True

    def _ahead_of(self, flight: Flight) -> list[Flight]:
        """The calls that `flight` must wait for. The caller holds `_changed`."""
        now = runtime.now()
        rivals = [other for other in self._flights if other.due.at > now]
        if sum(other.share for other in rivals) < ONE_KEYS_SHARE:
            return []
        keys = set(flight.keys)
        rivals = [other for other in rivals if not keys.isdisjoint(other.keys)]
        return rivals if sum(other.share for other in rivals) >= ONE_KEYS_SHARE else []
