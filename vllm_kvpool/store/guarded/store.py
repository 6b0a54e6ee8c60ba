"""Store calls behind the circuit breaker. A fault costs no more than its keys."""

from collections.abc import Callable, Collection, Sequence
from functools import partial
from typing import Any, NamedTuple, TypeVar

from vllm_kvpool import runtime
from vllm_kvpool.backends.base import Backend
from vllm_kvpool.backends.optional import Loan
from vllm_kvpool.backends.outcome import Outcome
from vllm_kvpool.backends.zero_copy import Runs, ZeroCopyBackend
from vllm_kvpool.device.buffers import BufferPool, Lease
from vllm_kvpool.device.device import Device, Fence
from vllm_kvpool.errors import ConfigError
from vllm_kvpool.logs import ThrottledWarnings
from vllm_kvpool.runtime import Deadline
from vllm_kvpool.store.calls import MAX_CALLS, Call, Calls
from vllm_kvpool.store.capabilities import Capabilities, check_flags
from vllm_kvpool.store.guarded.blame import Blame, Judged
from vllm_kvpool.store.guarded.breaker import STRIKES_PER_TIMEOUT, Breaker, StoreState
from vllm_kvpool.store.guarded.failures import Failures
from vllm_kvpool.store.guarded.probe import TEST_OBJECT_BYTES, Probe, Scratch
from vllm_kvpool.store.lanes import Flight
from vllm_kvpool.store.outcomes import ANSWERS, FAULTS
from vllm_kvpool.telemetry.metrics import Metric, Operation, Recorder

T = TypeVar("T")

CLOSE_S = 2.0  # how long `close` waits for the backend
_WORST_FIRST = (*FAULTS, Outcome.DAMAGED, Outcome.ABSENT)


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
        check_flags(backend)
        self.backend = backend
        self.calls = Calls(backend)
        self.blame = Blame(backend, self.calls.lanes["get"], partial(self._on_failure, "get"))
        self.latest_failure = ""  # of any call, for a command that makes few
        self.failures = Failures(recorder)
        self._recorder = recorder
        self._probe = Probe(backend)
        self._breaker = Breaker(backend.describe, self._find_failure)
        self._warnings = ThrottledWarnings()
        self._reads_are_in_doubt = False  # from a get that fails until a read succeeds
        self._num_good_reads = 0
        self._unwritable_key = ""  # the first key of the latest put that failed
        self._buffers: BufferPool | None = None
        self._slot_bytes = 0  # the size of the latest lease for a get

    def use_buffers(
        self, pool: BufferPool, scratch: memoryview, *, on_device: Device | None = None
    ) -> None:
        """Name the pool that `take_buffer` leases from.

        `scratch` is `SCRATCH_BYTES` of registered memory outside the pool, with which the probe
        tests reads. If both lie `on_device`, objects move by `get_spans` and `put_spans`.
        """
        self._buffers = pool
        for_puts, for_gets = scratch[:TEST_OBJECT_BYTES], scratch[TEST_OBJECT_BYTES:]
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
        attempt = self._probe.threads.call(self._probe.connect_and_test)
        if not Deadline.after(self.calls.timeout("connect").seconds).wait_for(attempt):
            self._breaker.on_connect_failed("no answer within ASCEND_CONNECT_TIMEOUT", attempt)
        elif isinstance(error := attempt.exception(), ConfigError):
            raise error
        elif error:
            self._breaker.on_connect_failed(str(error) or repr(error), attempt)
        else:
            self._breaker.on_connected()

    def open_after(self, fence: Fence, *setup: Callable[[], None]) -> None:
        """As `open`, on another thread and behind the device's work. Every error is an outage."""
        self._probe.connect_steps.extend((fence, self.backend.connect, *setup))
        self._breaker.connect_by_probing()

    def close(self) -> None:
        self._breaker.close()
        Deadline.after(CLOSE_S).wait_for(self._probe.threads.call(self._probe.close))
        self._probe.threads.close()
        self.calls.close()

    @property
    def can(self) -> Capabilities:
        return Capabilities.of(self.backend)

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

    def admits(self, operation: Operation) -> bool:
        """Whether a call would reach the store now, so that it is worth preparing one."""
        return self._breaker.admits(operation)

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

    def announce(self, keys: Sequence[str]) -> Call:
        """Counts as a touch."""
        return self._start("touch", _Batch(self.backend.announce, keys))

    def pin(self, keys: Sequence[str], sizes: Sequence[int], until_ms: int) -> Call:
        """Counts as a touch. A pin past the share is no fault, so its keys are ABSENT."""

        def pin(keys: Sequence[str], sizes: Sequence[int]) -> list[Outcome]:
            outcomes = self.backend.pin(keys, sizes, until_ms)
            return [Outcome.ABSENT if outcome is Outcome.FULL else outcome for outcome in outcomes]

        return self._start("touch", _Batch(pin, keys, [sizes]))

    def count_if_unpinned(self, pin: "runtime.Future[list[Outcome]]") -> None:
        """For a `pin` that nobody has waited for, once it has ended."""
        if pin.cancelled() or not set(pin.result()) <= {Outcome.OK}:
            self._record(Metric.IGNORED_PINS, 1)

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
        return self.blame.mask(keys, self.backend.exists(keys))

    def _put(
        self, keys: Sequence[str], values: Sequence[memoryview], used_ns: Sequence[int]
    ) -> list[Outcome]:
        self.blame.make_way(keys)
        return self.backend.put(keys, values, used_ns)

    def _borrow_room(
        self, keys: Sequence[str], sizes: Sequence[int], used_ns: Sequence[int]
    ) -> list[Loan | Outcome]:
        self.blame.make_way(keys)
        return self.backend.borrow_room(keys, sizes, used_ns)

    def _put_spans(self, keys: Sequence[str], spans: Sequence[Runs]) -> list[Outcome]:
        self.blame.make_way(keys)
        return self.zero_copy_backend.put_spans(keys, spans)

    # Running a call, and judging how it ended.

    def _start(self, operation: Operation, batch: _Batch, lease: Lease | None = None) -> Call:
        if not (batch.keys and self.admits(operation)):
            return self.calls.refuse(batch.keys, self._breaker.cause)
        if not self._has_threads(operation):
            return self.calls.refuse(batch.keys, _no_threads(operation))
        run = partial(self._run, operation, batch)
        on_timeout = partial(self._on_timeout, operation)
        return self.calls.start(operation, batch.keys, run, lease, on_timeout)

    def _has_threads(self, operation: Operation) -> bool:
        if not self.calls.lanes[operation].is_exhausted:
            return True
        if operation in ("remove", "touch"):  # of which the breaker says nothing
            message = f"kvpool skips every {operation}: {_no_threads(operation)}"
            self._warnings.warn(operation, f"{message} ({self.backend.describe()})")
        self.failures.count(operation, ["timeout"], _no_threads(operation))
        self._on_failure(operation, _no_threads(operation))
        return False

    def _run(self, operation: Operation, batch: _Batch, flight: Flight) -> list[Outcome]:
        outcomes = [Outcome.FAILED] * len(batch.keys)
        for rows, is_retry in self._divide(operation, batch.keys):
            if rows is None:
                return self._call_and_judge(operation, batch, flight, is_retry)
            if not flight.due.has_passed:
                part = self._call_and_judge(operation, batch.only(rows), flight, is_retry)
                for row, outcome in zip(rows, part, strict=True):
                    outcomes[row] = outcome
        return outcomes

    def _divide(
        self, operation: Operation, keys: Sequence[str]
    ) -> list[tuple[list[int] | None, bool]]:
        """The rows of each call to the backend (None for all), and whether it is a retry."""
        left_out = self.blame.hidden(keys) if operation in ("get", "touch") else set()
        if operation in ("put", "remove", "touch"):  # another such call would hang as well
            for flight in self.calls.lanes[operation].overdue():
                left_out.update(flight.keys)
        alone = self.blame.unreadable.suspects(keys) - left_out if operation == "get" else set()
        if not left_out and not alone:
            return [(None, False)]
        together = [row for row, key in enumerate(keys) if key not in left_out and key not in alone]
        retries = [[row] for row, key in enumerate(keys) if key in alone]
        return [(rows, rows is not together) for rows in (together, *retries) if rows]

    def _call_and_judge(
        self, operation: Operation, batch: _Batch, flight: Flight, is_retry: bool
    ) -> list[Outcome]:
        self.blame.on_call(flight, batch.keys, is_retry=is_retry)
        started_at = runtime.now()
        outcomes, error = _call(self.backend, batch)
        took_s = runtime.now() - started_at
        self._record(Metric.OPERATION_SECONDS, took_s, operation)
        if error:
            flight.error = self.latest_failure = error
        worst = next((each for each in _WORST_FIRST if each in outcomes), Outcome.OK)
        reason = error or f"{operation}: {worst.value}"
        # A key that is left to `get` has not been read, and says nothing of itself or the store.
        judged = outcomes if batch.lent is None else _unless_unlent(batch, outcomes)
        if operation == "get":
            self.blame.on_read(flight, judged, reason)
        is_in_time = took_s <= self.calls.timeout(operation).seconds  # else it counts as a timeout
        if any(judged) and is_in_time:
            self._on_answer(operation, batch.keys, list(filter(None, judged)), reason)
        elif not (is_in_time or flight.is_counted_late):
            self.failures.count(operation, ["timeout"], f"it took {took_s:.1f} s")
        return outcomes

    def _on_answer(
        self, operation: Operation, keys: Sequence[str], outcomes: list[Outcome], reason: str
    ) -> None:
        seen = set(outcomes)
        if unexpected := seen - ({Outcome.OK} if operation in ("get", "put") else ANSWERS):
            self.failures.count(operation, [outcome.value for outcome in unexpected], reason)
        if operation == "get" and Outcome.OK in seen:
            self._reads_are_in_doubt = False
            self._num_good_reads += 1
        if Outcome.OK in seen or seen.isdisjoint(FAULTS):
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
        self.failures.count(operation, ["timeout"], f"no answer in {waited_s:.1f} s")
        # A call that had little time was cut short by its job's deadline, not by the store.
        enough_s = self.calls.timeout(operation).seconds / 2
        if operation == "get":  # the job's other calls may hang too, and it will not wait for them
            self.blame.give_up_on_reads(older_than_s=enough_s)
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

    def _record(self, metric: Metric, value: float, *labels: str) -> None:
        if self._recorder:
            self._recorder.record(metric, value, *labels)

    def _find_failure(self) -> str | None:
        """The breaker's probe: why the store is of no use for loads, if that is so."""
        was_down = self.state is StoreState.DOWN
        num_good_reads = self._num_good_reads
        for operation in ("exists", "get"):
            if self.calls.lanes[operation].is_exhausted:
                return _no_threads(operation)
        if self._buffers and self._buffers.is_exhausted(self._slot_bytes):
            return _no_buffers("loads")
        cause = self._probe.failure(test_reads=self._reads_are_in_doubt)
        if cause is not None and self._num_good_reads != num_good_reads and not was_down:
            cause = self._probe.failure(test_reads=False)  # a load has shown that reads work
        if cause is None and was_down:
            self._reads_are_in_doubt = False
            self.blame.unreadable.on_outage_ended()
        return cause


def _call(backend: Backend, batch: _Batch) -> tuple[list[Outcome], str]:
    """The outcomes, and what the backend says of those that failed."""
    backend.last_error = ""
    try:
        answer = batch.method(batch.keys, *batch.columns)
        # A backend that gives too few or too many outcomes fails here.
        outcomes = [outcome for _, outcome in zip(batch.keys, answer, strict=True)]
    except Exception as error:
        return [Outcome.FAILED] * len(batch.keys), f"{type(error).__name__}: {error}"
    return outcomes, backend.last_error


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


def _unless_unlent(batch: _Batch, outcomes: Sequence[Outcome]) -> Judged:
    return [
        None if outcome is Outcome.OK and key not in (batch.lent or ()) else outcome
        for key, outcome in zip(batch.keys, outcomes, strict=True)
    ]


def _no_threads(operation: Operation) -> str:
    return f"{MAX_CALLS[operation]} calls of {operation} hang, which are all that may run at once"


def _no_buffers(jobs: str) -> str:
    return (
        f"calls that hang or were abandoned hold all the staging buffers that {jobs} may use; "
        "a larger staging_size outlasts more of them"
    )
