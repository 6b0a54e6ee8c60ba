"""Store calls with deadlines, behind the circuit breaker. A fault costs no more than its keys.

lanes.py          threads for each operation, and the calls that are inside the backend
unreadable.py     the keys that the store lists and could not deliver
probe.py          the test that tells a sick store from a sick key
seen_erasures.py  what outlasts the store's marks
"""

import threading
import time
from collections.abc import Callable, Collection, Sequence
from concurrent import futures
from contextlib import suppress
from functools import partial
from typing import Any, NamedTuple, TypeVar

from vllm_kvpool.backends.base import Backend, Loan, Outcome, Runs, ZeroCopyBackend
from vllm_kvpool.errors import ConfigError
from vllm_kvpool.logs import ThrottledWarnings
from vllm_kvpool.memory.buffers import BufferPool, Lease
from vllm_kvpool.memory.device import Device, Fence
from vllm_kvpool.metrics import Metric, Operation, Recorder
from vllm_kvpool.transfer.breaker import STRIKES_PER_TIMEOUT, Breaker, StoreState
from vllm_kvpool.transfer.guarded.lanes import Flight, Lane
from vllm_kvpool.transfer.guarded.probe import SICK, TEST_OBJECT_BYTES, Probe, Scratch
from vllm_kvpool.transfer.guarded.seen_erasures import SeenErasures
from vllm_kvpool.transfer.guarded.unreadable import UnreadableKeys

T = TypeVar("T")

CLOSE_S = 2.0  # how long `close` waits for the backend
# The calls that run at once. Each takes a thread, and threads start only when they are needed.
MAX_CALLS: dict[Operation, int] = {"exists": 32, "get": 64, "put": 32, "remove": 16, "touch": 16}
# These move no KV, and have the connect timeout. Anything else has the transfer timeout.
_SHORT_OPERATIONS = ("connect", "exists", "remove", "touch")
_ANSWERS = {Outcome.OK, Outcome.ABSENT, Outcome.DAMAGED}
_Judged = Sequence[Outcome | None]


class Timeout(NamedTuple):
    seconds: float
    variable: str  # the environment variable that sets it


class Call(NamedTuple):
    """A store call under way. It runs whether or not anyone waits for it."""

    future: "futures.Future[list[Outcome]]"
    num_keys: int
    started_at: float  # on the monotonic clock
    timeout_s: float
    on_timeout: Callable[[float], None]  # is given the seconds that the call had

    def wait(self, deadline: float | None = None) -> list[Outcome]:
        """One outcome per key. All are ABANDONED once the timeout, or `deadline`, has passed."""
        deadline = min(self.started_at + self.timeout_s, deadline or float("inf"))
        try:
            return self.future.result(max(0.0, deadline - time.monotonic()))
        except futures.TimeoutError:
            self.future.cancel()  # which works only if the call is still waiting for a thread
        self.on_timeout(deadline - self.started_at)
        return [Outcome.ABANDONED] * self.num_keys


class _Batch(NamedTuple):
    """A backend's batch method, and its arguments."""

    method: Callable[..., list[Outcome]]
    keys: Sequence[str]
    columns: Sequence[Sequence[Any]] = ()  # each has one value per key
    lent: Collection[str] | None = None  # for a borrowed read, the keys that have been lent

    def only(self, rows: Sequence[int]) -> "_Batch":
        keys, *columns = ([column[row] for row in rows] for column in (self.keys, *self.columns))
        return self._replace(keys=keys, columns=columns)


class GuardedStore:
    """Makes a Backend's calls return in time and never raise. Safe on any thread.

    Each batch method starts the Backend's method of that name on another thread, and returns at
    once. If the breaker does not admit the call, every key is FAILED. Where buffers lie in a
    `lease`, the call borrows it for as long as the store may touch them.

    A key that could not be read is hidden for a time: `exists` says DAMAGED, a get fails at once,
    a touch leaves it out, and `put` replaces it.
    """

    def __init__(self, backend: Backend, recorder: Recorder | None = None) -> None:
        self.backend = backend
        self.seen_erasures = SeenErasures()
        self._recorder = recorder
        self._lanes = {
            operation: Lane(operation, limit, backend.context.enter_thread)
            for operation, limit in MAX_CALLS.items()
        }
        self._probe = Probe(backend)
        self._breaker = Breaker(backend.describe, self._find_failure)
        self._unreadable = UnreadableKeys()
        self._warnings = ThrottledWarnings()
        self._blaming = threading.Lock()  # orders a read's write-off and its late answer
        self._reads_are_in_doubt = False  # from a get that fails until a read succeeds
        self._num_good_reads = 0
        self._unwritable_key = ""  # the first key of the latest put that failed
        self._buffers: BufferPool | None = None
        self._slot_bytes = 0  # the size of the latest lease for a get
        self.spare: memoryview | None = None  # registered memory, for the store's identity alone
        self.moves_spans = False  # and so `spare` may be the device's

    def use_buffers(
        self, pool: BufferPool, scratch: memoryview, *, on_device: Device | None = None
    ) -> None:
        """Name the pool that `take_buffer` leases from.

        `scratch` is `SCRATCH_BYTES` of registered memory outside the pool, with which the probe
        tests reads. If both lie `on_device`, objects move by `get_spans` and `put_spans`.
        """
        self._buffers = pool
        self.moves_spans = on_device is not None
        for_puts, for_gets, self.spare = (
            scratch[at : at + TEST_OBJECT_BYTES] for at in range(0, len(scratch), TEST_OBJECT_BYTES)
        )
        self._probe.scratch = Scratch(for_puts, for_gets, on_device)

    def require_self_test(self, key_for_peer: str | None) -> None:
        """Before `open`: the store counts as down until a test object has come back right.

        Another is then left under `key_for_peer`, for a rank that calls `read_from_peer`.
        """
        self._probe.owes_self_test = True
        self._probe.key_for_peer = key_for_peer

    def read_from_peer(self, key: str) -> None:
        """Have the probe read another rank's test object. Does not wait."""
        self._probe.key_of_peer = key
        self._breaker.on_doubt()

    def open(self, *setup: Callable[[], None]) -> None:
        """Connect and run `setup`: now if the store answers in time, else as soon as it does."""
        self._probe.connect_steps.extend((self.backend.connect, *setup))
        attempt = self._probe.lane.spawn(self._probe.connect_and_test)
        try:
            attempt.result(self.timeout("connect").seconds)
        except ConfigError:
            raise
        except Exception as error:
            reason = str(error) or "no answer within ASCEND_CONNECT_TIMEOUT"
            self._breaker.on_connect_failed(reason, attempt)
        else:
            self._breaker.on_connected()

    def open_after(self, fence: Fence, *setup: Callable[[], None]) -> None:
        """As `open`, on another thread and behind the device's work. Every error is an outage."""
        self._probe.connect_steps.extend((fence, self.backend.connect, *setup))
        self._breaker.connect_by_probing()

    def close(self) -> None:
        self._breaker.close()
        futures.wait([self._probe.lane.spawn(self._probe.close)], CLOSE_S)
        for lane in (self._probe.lane, *self._lanes.values()):
            lane.close()

    @property
    def state(self) -> StoreState:
        """The breaker's state."""
        return self._breaker.state

    @property
    def health(self) -> StoreState:
        """The worse of the breaker's state and what the backend says of its parts."""
        return max(self.state, StoreState.DEGRADED if self.backend.degraded() else StoreState.UP)

    @property
    def zero_copy_backend(self) -> ZeroCopyBackend:
        assert isinstance(self.backend, ZeroCopyBackend)
        return self.backend

    @property
    def has_hung_read(self) -> bool:
        return bool(self._lanes["get"].overdue())

    def admits(self, operation: Operation) -> bool:
        """Whether a call would reach the store now, so that it is worth preparing one."""
        return self._breaker.admits(operation)

    def timeout(self, operation: str) -> Timeout:
        context = self.backend.context
        if operation in _SHORT_OPERATIONS:
            return Timeout(context.connect_timeout_s, "ASCEND_CONNECT_TIMEOUT")
        return Timeout(context.transfer_timeout_s, "ASCEND_TRANSFER_TIMEOUT")

    def take_buffer(self, operation: Operation, num_bytes: int, timeout_s: float) -> Lease | None:
        """A lease for a get or a put. If hung calls leave no room for it, the breaker is told."""
        assert self._buffers is not None
        for_save = operation == "put"
        if not for_save:
            self._slot_bytes = num_bytes
        lease = self._buffers.take(num_bytes, timeout_s, for_save=for_save)
        if lease is None and self._buffers.is_exhausted(num_bytes, for_save=for_save):
            self._on_failure(operation, _no_buffers("saves" if for_save else "loads"))
        return lease

    def hidden(self, keys: Sequence[str]) -> set[str]:
        """Those of `keys` that are hidden as unreadable."""
        self._write_off(self._lanes["get"].overdue())
        return self._unreadable.hidden(keys)

    def hide(self, keys: Sequence[str], reason: str) -> None:
        """For keys whose fault only the caller can see."""
        if keys:
            self._unreadable.on_failed(keys, is_retry=False)
            self._warn_of_unreadable(keys, reason)

    def backlog_s(self) -> float:
        """How long from now the store may yet start a transfer that it has answered ABANDONED."""
        return self.backend.backlog_s() if isinstance(self.backend, ZeroCopyBackend) else 0.0

    # Batches.

    def exists(self, keys: Sequence[str]) -> Call:
        return self._start("exists", _Batch(self._exists, keys))

    def get(
        self, keys: Sequence[str], into: Sequence[memoryview], lease: Lease | None = None
    ) -> Call:
        return self._start("get", _Batch(self.backend.get, keys, [into]), lease)

    def put(
        self,
        keys: Sequence[str],
        values: Sequence[memoryview],
        used_ns: Sequence[int],
        lease: Lease | None = None,
    ) -> Call:
        return self._start("put", _Batch(self._put, keys, [values, used_ns]), lease)

    def remove(self, keys: Sequence[str]) -> Call:
        return self._start("remove", _Batch(self.backend.remove, keys))

    def touch(self, keys: Sequence[str], used_ns: Sequence[int]) -> Call:
        return self._start("touch", _Batch(self.backend.touch, keys, [used_ns]))

    def expiries(self, stems: Sequence[str], found: dict[str, int]) -> Call:
        """Counts as an exists. It adds to `found` the expiry of each stem that is OK."""
        return self._start("exists", _Batch(partial(_note, found, self.backend.expiries), stems))

    def pin(self, keys: Sequence[str], sizes: Sequence[int], until_ms: int) -> Call:
        """Counts as a touch. A pin past the share is no fault, so its keys are ABSENT."""

        def pin(keys: Sequence[str], sizes: Sequence[int]) -> list[Outcome]:
            outcomes = self.backend.pin(keys, sizes, until_ms)
            return [Outcome.ABSENT if outcome is Outcome.FULL else outcome for outcome in outcomes]

        return self._start("touch", _Batch(pin, keys, [sizes]))

    def pass_pins(self, keys: Sequence[str], heirs: Sequence[str]) -> Call:
        """Counts as a touch."""
        return self._start("touch", _Batch(self.backend.pass_pins, keys, [heirs]))

    def borrow(self, keys: Sequence[str], sizes: Sequence[int], loans: dict[str, Loan]) -> Call:
        """Counts as a get. It adds to `loans`, which the caller gives back once the call has
        ended, however late that is."""
        borrow = partial(_note, loans, self.backend.borrow)
        return self._start("get", _Batch(borrow, keys, [sizes], loans))

    def borrow_room(
        self,
        keys: Sequence[str],
        sizes: Sequence[int],
        used_ns: Sequence[int],
        loans: dict[str, Loan],
    ) -> Call:
        """As `borrow`, and counts as a put."""
        borrow = partial(_note, loans, self._borrow_room)
        return self._start("put", _Batch(borrow, keys, [sizes, used_ns]))

    def get_spans(
        self, keys: Sequence[str], spans: Sequence[Runs], lease: Lease | None = None
    ) -> Call:
        return self._start("get", _Batch(self.zero_copy_backend.get_spans, keys, [spans]), lease)

    def put_spans(
        self, keys: Sequence[str], spans: Sequence[Runs], lease: Lease | None = None
    ) -> Call:
        """Replaces a hidden key only from a `lease`, whose objects are checked. Removing an
        object under its readers is safe only if they check what they read."""
        put = self._put_spans if lease else self.zero_copy_backend.put_spans
        return self._start("put", _Batch(put, keys, [spans]), lease)

    def _exists(self, keys: Sequence[str]) -> list[Outcome]:
        outcomes = list(self.backend.exists(keys))
        hidden = self.hidden(keys)
        for row, key in enumerate(keys if hidden else ()):
            if key in hidden and outcomes[row] is Outcome.OK:
                outcomes[row] = Outcome.DAMAGED
            elif key in hidden and outcomes[row] is Outcome.ABSENT:
                self._unreadable.on_replaced([key])
        return outcomes

    def _put(
        self, keys: Sequence[str], values: Sequence[memoryview], used_ns: Sequence[int]
    ) -> list[Outcome]:
        self._remove_unreadable(keys)
        return self.backend.put(keys, values, used_ns)

    def _borrow_room(
        self, keys: Sequence[str], sizes: Sequence[int], used_ns: Sequence[int]
    ) -> list[Loan | Outcome]:
        self._remove_unreadable(keys)
        return self.backend.borrow_room(keys, sizes, used_ns)

    def _put_spans(self, keys: Sequence[str], spans: Sequence[Runs]) -> list[Outcome]:
        self._remove_unreadable(keys)
        return self.zero_copy_backend.put_spans(keys, spans)

    def _remove_unreadable(self, keys: Sequence[str]) -> None:
        """An unreadable object is removed only once its replacement is at hand."""
        if unreadable := self._unreadable.to_replace(keys):
            with suppress(Exception):  # a store that forbids removals must still get the put
                removals = self.backend.remove(unreadable)
                self._unreadable.on_replaced(_having(unreadable, removals, [Outcome.OK]))

    # For commands, which report a failure where an engine only counts it.

    def call_or_raise(self, what: str, function: Callable[[], T], timeout: Timeout) -> T:
        """Run anything that may hang on the store, whatever the breaker says.

        A failure raises OSError with its cause. ConfigError and NotImplementedError pass as is.
        """
        future = self._lanes["get"].spawn(function)
        if not futures.wait([future], timeout.seconds).done:
            cause = f"no answer within {timeout.seconds:.3g} s ({timeout.variable})"
            raise TimeoutError(self.describe_failure(what, cause))
        try:
            return future.result()
        except (ConfigError, NotImplementedError):
            raise
        except Exception as error:
            raise OSError(self.describe_failure(what, str(error) or repr(error))) from error

    def describe_failure(self, what: str, cause: str) -> str:
        return f"{what} failed on {self.backend.describe()}: {cause}"

    # Running a call, and judging how it ended.

    def _start(self, operation: Operation, batch: _Batch, lease: Lease | None = None) -> Call:
        started_at = time.monotonic()
        timeout_s = self.timeout(operation).seconds
        lane = self._lanes[operation]
        if batch.keys and self.admits(operation) and self._has_threads(operation):
            # Lookups share their first keys and must not queue, so they count for nothing.
            share = 0.0 if operation == "exists" else 1 / lane.num_threads
            share = max(share, lease.share if lease else 0.0)
            flight = Flight(batch.keys, share, started_at, started_at + timeout_s)
            if lease:
                lease.begin_call(flight.due_at)
            future = lane.spawn(partial(self._invoke, operation, batch, flight, lease))
            if lease:
                future.add_done_callback(partial(_end_call_if_cancelled, lease))
        else:
            future = futures.Future()
            future.set_result([Outcome.FAILED] * len(batch.keys))
        on_timeout = partial(self._on_timeout, operation)
        return Call(future, len(batch.keys), started_at, timeout_s, on_timeout)

    def _has_threads(self, operation: Operation) -> bool:
        if not self._lanes[operation].is_exhausted:
            return True
        if operation in ("remove", "touch"):  # of which the breaker says nothing
            message = f"kvpool skips every {operation}: {_no_threads(operation)}"
            self._warnings.warn(operation, f"{message} ({self.backend.describe()})")
        self._record(Metric.FAILURES, 1, operation, "timeout")
        self._on_failure(operation, _no_threads(operation))
        return False

    def _invoke(
        self, operation: Operation, batch: _Batch, flight: Flight, lease: Lease | None
    ) -> list[Outcome]:
        """Runs on a store thread, for as long as the backend takes."""
        lane = self._lanes[operation]
        outcomes = [Outcome.FAILED] * len(batch.keys)
        try:
            if not lane.enter(flight):
                return outcomes
            try:
                for rows, is_retry in self._divide(operation, batch.keys):
                    if rows is None:
                        outcomes = self._call_backend(operation, batch, flight, is_retry)
                    elif time.monotonic() < flight.due_at:
                        part = self._call_backend(operation, batch.only(rows), flight, is_retry)
                        for row, outcome in zip(rows, part, strict=True):
                            outcomes[row] = outcome
            finally:
                lane.leave(flight)
            return outcomes
        finally:
            if lease:
                lease.end_call(abandoned=Outcome.ABANDONED in outcomes, backlog_s=self.backlog_s())

    def _divide(
        self, operation: Operation, keys: Sequence[str]
    ) -> list[tuple[list[int] | None, bool]]:
        """The rows of each call to the backend (None for all), and whether it is a retry."""
        left_out = self.hidden(keys) if operation in ("get", "touch") else set()
        if operation in ("put", "remove", "touch"):  # another such call would hang as well
            for flight in self._lanes[operation].overdue():
                left_out.update(flight.keys)
        alone = self._unreadable.suspects(keys) - left_out if operation == "get" else set()
        if not left_out and not alone:
            return [(None, False)]
        together = [row for row, key in enumerate(keys) if key not in left_out and key not in alone]
        retries = [[row] for row, key in enumerate(keys) if key in alone]
        return [(rows, rows is not together) for rows in (together, *retries) if rows]

    def _call_backend(
        self, operation: Operation, batch: _Batch, flight: Flight, is_retry: bool
    ) -> list[Outcome]:
        with self._blaming:
            flight.keys, flight.is_retry, flight.is_written_off = batch.keys, is_retry, False
        started_at = time.monotonic()
        try:
            answer = batch.method(batch.keys, *batch.columns)
            # A backend that gives too few or too many outcomes fails here.
            outcomes = [outcome for _, outcome in zip(batch.keys, answer, strict=True)]
            reason = self.backend.last_error
        except Exception as error:
            outcomes = [Outcome.FAILED] * len(batch.keys)
            reason = f"{type(error).__name__}: {error}"
        reason = reason or f"{operation}: {outcomes[0].value}"
        took_s = time.monotonic() - started_at
        self._record(Metric.OPERATION_SECONDS, took_s, operation)
        # A key that is left to `get` has not been read, and says nothing of itself or the store.
        judged = outcomes if batch.lent is None else _unless_unlent(batch, outcomes)
        if operation == "get":
            self._on_keys_read(flight, judged, reason)
        if any(judged) and took_s <= self.timeout(operation).seconds:  # else it counts as a timeout
            self._on_answer(operation, batch.keys, list(filter(None, judged)), reason)
        return outcomes

    def _on_answer(
        self, operation: Operation, keys: Sequence[str], outcomes: list[Outcome], reason: str
    ) -> None:
        seen = set(outcomes)
        # Only a get expects its keys to be there, and only a get finds damage.
        expected = {Outcome.OK} if operation == "get" else _ANSWERS
        for outcome in seen - expected:
            self._record(Metric.FAILURES, 1, operation, outcome.value)
        if operation == "get" and Outcome.OK in seen:
            self._reads_are_in_doubt = False
            self._num_good_reads += 1
        if Outcome.OK in seen or seen.isdisjoint(SICK):
            self._breaker.on_success(operation)
        elif operation == "put" and Outcome.FULL not in seen and keys[0] == self._unwritable_key:
            # One object that fails again says nothing new of the store.
            message = f"kvpool cannot write {keys[0]}: {reason} ({self.backend.describe()})"
            self._warnings.warn("put", message)
        else:
            if operation == "put":
                self._unwritable_key = keys[0]
            self._on_failure(operation, reason)

    def _on_timeout(self, operation: Operation, waited_s: float) -> None:
        self._record(Metric.FAILURES, 1, operation, "timeout")
        # A call that had little time was cut short by its job's deadline, not by the store.
        enough_s = self.timeout(operation).seconds / 2
        if operation == "get":  # the job's other calls may hang too, and it will not wait for them
            started_by = time.monotonic() - enough_s
            self._write_off([f for f in self._lanes["get"].flights() if f.started_at < started_by])
        elif waited_s > enough_s:
            reason = f"{operation} gave no answer in {waited_s:.1f} s"
            self._breaker.on_failure(operation, reason, STRIKES_PER_TIMEOUT)

    def _on_failure(self, operation: Operation, reason: str) -> None:
        if operation == "get":
            self._reads_are_in_doubt = True
        if operation in ("exists", "get"):
            self._breaker.on_doubt()
        else:
            self._breaker.on_failure(operation, reason)

    # Blaming keys for reads that fail or hang.

    def _on_keys_read(self, flight: Flight, outcomes: _Judged, reason: str) -> None:
        keys = flight.keys
        failed = [] if set(outcomes).isdisjoint(SICK) else _having(keys, outcomes, SICK)
        with self._blaming:
            was_written_off, flight.is_written_off = flight.is_written_off, True
            if self._unreadable.suspects(keys):
                self._unreadable.on_read(_having(keys, outcomes, [Outcome.OK]))
            if was_written_off:
                self._unreadable.on_hang_ended(keys)
                return
            if not failed:
                return
            self._unreadable.on_failed(failed, is_retry=flight.is_retry)
        self._warn_of_unreadable(failed, reason)

    def _write_off(self, reads: Sequence[Flight]) -> None:
        """Hide the keys of reads that hang."""
        for flight in reads:
            with self._blaming:
                if flight.is_written_off:
                    continue
                flight.is_written_off = True
                self._unreadable.on_failed(flight.keys, is_retry=flight.is_retry, hangs=True)
            reason = f"get gave no answer in {time.monotonic() - flight.started_at:.1f} s"
            self._warn_of_unreadable(flight.keys, reason)
            self._on_failure("get", reason)

    def _warn_of_unreadable(self, keys: Sequence[str], reason: str) -> None:
        self._warnings.warn(
            "get",
            f"kvpool could not read {len(keys)} objects, such as {keys[0]}, and computes them "
            f"again: {reason} ({self.backend.describe()})",
        )

    def _record(self, metric: Metric, value: float, *labels: str) -> None:
        if self._recorder:
            self._recorder.record(metric, value, *labels)

    def _find_failure(self) -> str | None:
        """The breaker's probe: why the store is of no use for loads, if that is so."""
        was_down = self.state is StoreState.DOWN
        num_good_reads = self._num_good_reads
        for operation in ("exists", "get"):
            if self._lanes[operation].is_exhausted:
                return _no_threads(operation)
        if self._buffers and self._buffers.is_exhausted(self._slot_bytes):
            return _no_buffers("loads")
        cause = self._probe.failure(test_reads=self._reads_are_in_doubt)
        if cause is not None and self._num_good_reads != num_good_reads and not was_down:
            cause = self._probe.failure(test_reads=False)  # a load has shown that reads work
        if cause is None and was_down:
            self._reads_are_in_doubt = False
            self._unreadable.on_outage_ended()
        return cause


def _note(
    values: dict[str, T],
    method: Callable[..., Sequence[T | Outcome]],
    keys: Sequence[str],
    *columns: Sequence[int],
) -> list[Outcome]:
    """For a method that gives a value, such as a loan, in place of OK."""
    outcomes = []
    for key, answer in zip(keys, method(keys, *columns), strict=True):
        if not isinstance(answer, Outcome):
            values[key] = answer
            answer = Outcome.OK
        outcomes.append(answer)
    return outcomes


def _unless_unlent(batch: _Batch, outcomes: Sequence[Outcome]) -> _Judged:
    return [
        None if outcome is Outcome.OK and key not in (batch.lent or ()) else outcome
        for key, outcome in zip(batch.keys, outcomes, strict=True)
    ]


def _having(keys: Sequence[str], outcomes: _Judged, wanted: Collection[Outcome]) -> list[str]:
    return [key for key, outcome in zip(keys, outcomes, strict=True) if outcome in wanted]


def _no_threads(operation: Operation) -> str:
    return f"{MAX_CALLS[operation]} calls of {operation} hang, which are all that may run at once"


def _no_buffers(jobs: str) -> str:
    return (
        f"calls that hang or were abandoned hold all the staging buffers that {jobs} may use; "
        "a larger staging_size outlasts more of them"
    )


def _end_call_if_cancelled(lease: Lease, future: "futures.Future[list[Outcome]]") -> None:
    """A cancelled call never reaches `_invoke`, which would have given the lease back."""
    if future.cancelled():
        lease.end_call(abandoned=False)
