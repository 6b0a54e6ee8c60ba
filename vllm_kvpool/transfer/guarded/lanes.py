"""Threads for store calls, apart for each operation, so that calls that hang stop no other kind."""

import threading
import time
from collections.abc import Callable, Sequence
from concurrent import futures
from typing import TypeVar

from vllm_kvpool.transfer.threads import DaemonPool

T = TypeVar("T")

# Calls that name one key may all hang on it, so together they get this much of their lane's
# threads and of the buffers. The next such call waits.
ONE_KEYS_SHARE = 0.25


def spawn(threads: DaemonPool, function: Callable[[], T]) -> "futures.Future[T]":
    future: futures.Future[T] = futures.Future()

    def task() -> None:
        if future.set_running_or_notify_cancel():
            try:
                future.set_result(function())
            except Exception as error:
                future.set_exception(error)

    threads.submit(task)
    return future


class Flight:
    """A call while it is inside the backend."""

    def __init__(self, keys: Sequence[str], share: float, started_at: float, due_at: float) -> None:
        self.keys = keys  # those that the backend is working on
        self.share = share  # of the threads or of the buffers, whichever is more
        self.started_at = started_at  # on the monotonic clock, as is `due_at`
        self.due_at = due_at
        self.is_retry = False  # it is reading one key alone, which has failed before
        self.is_written_off = False


class Lane:
    """Runs the calls of one operation, and knows which of them hang. Safe on any thread."""

    def __init__(self, name: str, num_threads: int, enter_thread: Callable[[], None]) -> None:
        self.num_threads = num_threads
        self._threads = DaemonPool(name, num_threads, enter_thread)
        self._changed = threading.Condition()
        self._flights: list[Flight] = []  # guarded by `_changed`

    def spawn(self, function: Callable[[], T]) -> "futures.Future[T]":
        return spawn(self._threads, function)

    def close(self) -> None:
        self._threads.close()

    def enter(self, flight: Flight) -> bool:
        """Wait for the call's turn. False if it is overdue by then, or the calls before it are."""
        with self._changed:
            ahead = self._ahead_of(flight)
            left_s = min(other.due_at for other in (flight, *ahead)) - time.monotonic()
            if left_s <= 0:
                return False
            if ahead and not self._changed.wait_for(lambda: not self._ahead_of(flight), left_s):
                return False
            self._flights.append(flight)
            return True

    def leave(self, flight: Flight) -> None:
        with self._changed:
            self._flights.remove(flight)
            self._changed.notify_all()

    def flights(self) -> list[Flight]:
        with self._changed:
            return self._flights.copy()

    def overdue(self) -> list[Flight]:
        now = time.monotonic()
        return [flight for flight in self.flights() if flight.due_at <= now]

    @property
    def is_exhausted(self) -> bool:
        """Whether every thread is in a call that is overdue."""
        return len(self._flights) >= self.num_threads and len(self.overdue()) >= self.num_threads

    def _ahead_of(self, flight: Flight) -> list[Flight]:
        """The calls that `flight` must wait for. The caller holds `_changed`."""
        now = time.monotonic()
        rivals = [other for other in self._flights if other.due_at > now]
        if sum(other.share for other in rivals) < ONE_KEYS_SHARE:
            return []
        keys = set(flight.keys)
        rivals = [other for other in rivals if not keys.isdisjoint(other.keys)]
        return rivals if sum(other.share for other in rivals) >= ONE_KEYS_SHARE else []
