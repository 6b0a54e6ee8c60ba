"""Runs each call to a backend on a thread, so that its caller can stop waiting at a deadline."""

from collections.abc import Callable, Sequence
from functools import partial
from typing import NamedTuple, TypeVar

from vllm_kvpool.backends.base import Backend
from vllm_kvpool.backends.outcome import Outcome
from vllm_kvpool.backends.zero_copy import ZeroCopyBackend
from vllm_kvpool.device.buffers import Lease
from vllm_kvpool.errors import ConfigError
from vllm_kvpool.runtime import NEVER, Deadline, Future
from vllm_kvpool.store.lanes import Flight, Lane
from vllm_kvpool.telemetry.metrics import Operation

T = TypeVar("T")

# The calls that run at once. Each takes a thread, and threads start only when they are needed.
MAX_CALLS: dict[Operation, int] = {"exists": 32, "get": 64, "put": 32, "remove": 16, "touch": 16}
# These move no KV, and have the connect timeout. Anything else has the transfer timeout.
_SHORT_OPERATIONS = ("connect", "exists", "remove", "touch")


class Timeout(NamedTuple):
    seconds: float
    variable: str  # the environment variable that sets it


class Call(NamedTuple):
    """A call for a batch of keys. It runs whether or not anyone waits for it."""

    future: "Future[list[Outcome]]"
    num_keys: int
    flight: Flight
    on_timeout: Callable[[float], None]  # is given the seconds that the call had

    def wait(self, deadline: Deadline = NEVER) -> list[Outcome]:
        """One outcome per key. Once the timeout or `deadline` has passed, all are ABANDONED: the
        call goes on, and so the store may still touch its buffers."""
        deadline = min(deadline, self.flight.due)
        if deadline.wait_for(self.future) and not self.future.cancelled():
            return self.future.result()
        self.future.cancel()  # which works only if the call is still waiting for a thread
        self.flight.is_counted_late = True
        self.on_timeout(deadline.at - self.flight.started_at)
        return [Outcome.ABANDONED] * self.num_keys

    @property
    def error(self) -> str:
        """Why its keys failed, if they have."""
        return self.flight.error or "no answer"


class Calls:
    """Each operation has a `Lane` of threads, so that calls that hang stop no other kind.

    A `Flight` is one call's record there. `GuardedStore` starts each call that its breaker admits.
    """

    def __init__(self, backend: Backend) -> None:
        self._backend = backend
        self.lanes = {
            operation: Lane(operation, limit, backend.context.enter_thread)
            for operation, limit in MAX_CALLS.items()
        }

    def timeout(self, operation: str) -> Timeout:
        context = self._backend.context
        if operation in _SHORT_OPERATIONS:
            return Timeout(context.connect_timeout_s, "ASCEND_CONNECT_TIMEOUT")
        return Timeout(context.transfer_timeout_s, "ASCEND_TRANSFER_TIMEOUT")

    def start(
        self,
        operation: Operation,
        keys: Sequence[str],
        run: Callable[[Flight], list[Outcome]],
        lease: Lease | None,
        on_timeout: Callable[[float], None],
    ) -> Call:
        """The call keeps the `lease` of its buffers for as long as the store may touch them."""
        lane = self.lanes[operation]
        # Calls that name one key may hang on it together, so the lane limits their share of its
        # threads and of the buffers. Lookups often name the same keys, and must not queue.
        share = 0.0 if operation == "exists" else 1 / lane.num_threads
        flight = Flight(
            keys, self.timeout(operation).seconds, max(share, lease.share if lease else 0)
        )
        if lease:
            lease.begin_call(flight.due.at)
        future = lane.threads.call(partial(self._run_in_turn, lane, flight, run, lease))
        if lease:
            future.add_done_callback(partial(_end_call_if_cancelled, lease))
        return Call(future, len(keys), flight, on_timeout)

    def refuse(self, keys: Sequence[str], error: str) -> Call:
        """A call that has failed for all of its keys, and never reaches the backend."""
        future: Future[list[Outcome]] = Future()
        future.set_result([Outcome.FAILED] * len(keys))
        flight = Flight(keys, timeout_s=0.0, share=0.0)
        flight.error = error
        return Call(future, len(keys), flight, on_timeout=lambda _: None)

    def run_or_raise(self, what: str, function: Callable[[], T], timeout: Timeout) -> T:
        """For commands and checks, which report a failure where a request only counts it.

        A failure raises OSError with its cause. ConfigError and NotImplementedError pass as is.
        """
        future = self.lanes["get"].threads.call(function)
        if not Deadline.after(timeout.seconds).wait_for(future):
            cause = f"no answer within {timeout.seconds:.3g} s ({timeout.variable})"
            raise TimeoutError(self.describe_failure(what, cause))
        try:
            return future.result()
        except (ConfigError, NotImplementedError):
            raise
        except Exception as error:
            raise OSError(self.describe_failure(what, str(error) or repr(error))) from error

    def describe_failure(self, what: str, cause: str) -> str:
        return f"{what} failed on {self._backend.describe()}: {cause}"

    def backlog_s(self) -> float:
        """How long from now the store may yet start a transfer that it has answered ABANDONED."""
        return self._backend.backlog_s() if isinstance(self._backend, ZeroCopyBackend) else 0.0

    def close(self) -> None:
        for lane in self.lanes.values():
            lane.threads.close()

    def _run_in_turn(
        self,
        lane: Lane,
        flight: Flight,
        run: Callable[[Flight], list[Outcome]],
        lease: Lease | None,
    ) -> list[Outcome]:
        """On a thread of the lane, for as long as the backend takes."""
        outcomes = [Outcome.FAILED] * len(flight.keys)
        try:
            with lane.turn(flight) as has_turn:
                if has_turn:
                    outcomes = run(flight)
            return outcomes
        finally:
            if lease:
                lease.end_call(abandoned=Outcome.ABANDONED in outcomes, backlog_s=self.backlog_s())


def _end_call_if_cancelled(lease: Lease, future: "Future[list[Outcome]]") -> None:
    """A cancelled call never runs, and so would never give the lease back."""
    if future.cancelled():
        lease.end_call(abandoned=False)
