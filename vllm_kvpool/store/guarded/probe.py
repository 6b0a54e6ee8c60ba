"""Tells a sick store from a sick key, with calls that depend on no request's objects."""

import logging
from collections import deque
from collections.abc import Callable
from contextlib import suppress
from functools import partial
from typing import NamedTuple

from vllm_kvpool import runtime
from vllm_kvpool.backends.base import PROBE_KEY, Backend, Span, address_of
from vllm_kvpool.backends.outcome import Outcome
from vllm_kvpool.backends.zero_copy import ZeroCopyBackend
from vllm_kvpool.device.device import Device
from vllm_kvpool.device.patterns import WrongBytes, expect_bytes, pattern
from vllm_kvpool.runtime import NEVER, DaemonPool, Deadline
from vllm_kvpool.store.outcomes import FAULTS

logger = logging.getLogger("vllm.kvpool")

TEST_OBJECT_BYTES = 4096
SCRATCH_BYTES = 2 * TEST_OBJECT_BYTES  # for a test put and a test get
# Of the connect timeout, for each of the self-test's writes. Slow writes must not cost hits.
SELF_TEST_WRITE_SHARE = 0.2
TRIES = 3  # failures in a row that fail the probe. One timeout does too
MAX_HUNG_READS = 3  # past which the probe waits for those, so a hung store collects no threads


def new_test_key(rank: int) -> str:
    return f"{PROBE_KEY}-{rank}-{runtime.wall_ns():x}"


class Scratch(NamedTuple):
    """Registered memory for test objects. A get that lands late costs one more try at most."""

    for_puts: memoryview  # apart, since a put that is late still reads it
    for_gets: memoryview
    device: Device | None  # whose memory it is, if not the host's

    def put(self, backend: Backend, key: str) -> list[Outcome]:
        memory = self.for_puts
        (self.device or Device()).write([memory], pattern(key, len(memory)))
        if self.device is None:
            return backend.put([key], [memory], [runtime.wall_ns()])
        assert isinstance(backend, ZeroCopyBackend)
        return backend.put_spans([key], [[Span(address_of(memory), len(memory))]])

    def get(self, backend: Backend, key: str) -> list[Outcome]:
        """Raises `WrongBytes` if an object arrives that is not what `put` writes."""
        memory, device = self.for_gets, self.device or Device()
        device.write([memory], bytes(len(memory)))
        if self.device is None:
            outcomes = backend.get([key], [memory])
        else:
            assert isinstance(backend, ZeroCopyBackend)
            outcomes = backend.get_spans([key], [[Span(address_of(memory), len(memory))]])
        if outcomes == [Outcome.DAMAGED]:
            raise WrongBytes(f"the test object {key} came back damaged")
        if outcomes == [Outcome.OK]:
            expect_bytes(device.read([memory]), pattern(key, len(memory)), f"the test object {key}")
        return outcomes


class Probe:
    """Connects to a store and tests it, on threads that no other call can take.

    Only one thread at a time may call `failure`.
    """

    def __init__(self, backend: Backend) -> None:
        self._backend = backend
        # Besides the reads: one write, one attempt to connect, and `close`.
        self.threads = DaemonPool("probe", MAX_HUNG_READS + 3, backend.context.enter_thread)
        self.connect_steps: deque[Callable[[], None]] = deque()  # those that have yet to succeed
        self.scratch: Scratch | None = None  # without it, only lookups are tested
        # Until the next three are done with, every probe tests reads. A rank's own objects may
        # lie in its own memory, so only another rank's show that the link works.
        self.owes_self_test = False
        self.key_for_peer: str | None = None  # to be put
        self.key_of_peer: str | None = None  # to be read, and then removed
        self._left_for_peer: str | None = None
        self._reads: list[runtime.Future[Outcome]] = []
        self._write: runtime.Future[list[Outcome]] | None = None
        self._stored_key: str | None = None  # a test object that has yet to be removed

    def connect_and_test(self) -> None:
        self._connect()
        if self.owes_self_test and (cause := self.failure(test_reads=True)):
            raise OSError(cause)

    def close(self) -> None:
        """Remove the test objects that may be left, and close the backend."""
        if keys := [key for key in (self._stored_key, self._left_for_peer) if key]:
            with suppress(Exception):
                self._backend.remove(keys)
        self._backend.close()

    def _connect(self) -> None:
        while self.connect_steps:
            self.connect_steps[0]()
            self.connect_steps.popleft()

    def failure(self, *, test_reads: bool) -> str | None:
        """Why the store is of no use; None if it is of use. May take any time, and never raises."""
        cause = None
        for _ in range(TRIES):
            try:
                if self.connect_steps:
                    connecting = self.threads.call(self._connect)
                    NEVER.wait_for(connecting)
                    connecting.result()
                self._test(test_reads or self.owes_self_test or self.key_of_peer is not None)
            except WrongBytes as error:
                cause = f'kvpool self-test failed at the step "store": {error}'
            except Exception as error:
                cause = str(error) or repr(error)
                if self.connect_steps or isinstance(error, TimeoutError):
                    break
            else:
                return None
        return cause

    def _test(self, test_reads: bool) -> None:
        context = self._backend.context
        self._read("exists", lambda: self._backend.exists([PROBE_KEY]), context.connect_timeout_s)
        if test_reads and self.scratch:
            if not self._own_object_comes_back() and self.owes_self_test:
                self._log_skipped("no test object came back, as from a full or read-only store")
            self._trade_with_peers()
        self.owes_self_test = False

    def _own_object_comes_back(self) -> bool:
        self._get(PROBE_KEY)
        # Where no new object can be stored, one that could not be read earlier is tried again.
        # If there is none, the store's answer for the absent key is all that can be known.
        new_key = new_test_key(self._backend.context.rank)
        if not (self._wrote(lambda: self._replace_test_object(new_key)) or self._stored_key):
            return False
        key = self._stored_key or new_key
        outcome = self._get(key)
        self._stored_key = None
        self._wrote(lambda: self._backend.remove([key]))
        return outcome is Outcome.OK

    def _trade_with_peers(self) -> None:
        """An absent object shows nothing: a tier may be one host's own, or take no writes."""
        if own_key := self.key_for_peer:
            self.key_for_peer, self._left_for_peer = None, own_key
            self._wrote(lambda: self._put(own_key))
        if peers_key := self.key_of_peer:
            if self._get(peers_key) is Outcome.ABSENT:
                self._log_skipped("another rank's test object is not there")
            self.key_of_peer = None
            self._wrote(lambda: self._backend.remove([peers_key]))

    def _log_skipped(self, reason: str) -> None:
        store = self._backend.describe()
        logger.info('kvpool self-test skipped part of the step "store": %s (%s)', reason, store)

    def _read(self, operation: str, call: Callable[[], list[Outcome]], timeout_s: float) -> Outcome:
        self._reads = [read for read in self._reads if not read.done()]
        if len(self._reads) < MAX_HUNG_READS:
            self._reads.append(self.threads.call(partial(self._read_one, operation, call)))
            Deadline.after(timeout_s).wait_for(self._reads[-1])
        if not self._reads[-1].done():
            raise TimeoutError(f"{operation} gave no answer in {timeout_s:.1f} s")
        return self._reads[-1].result()

    def _read_one(self, operation: str, call: Callable[[], list[Outcome]]) -> Outcome:
        self._backend.last_error = ""
        (outcome,) = call()
        if outcome in FAULTS:
            raise OSError(self._backend.last_error or f"{operation}: {outcome.value}")
        return outcome

    def _wrote(self, call: Callable[[], list[Outcome]]) -> bool:
        """A store that takes no writes may still serve hits, so a failure here proves nothing."""
        if self._write is not None and not self._write.done():
            return False
        write = self._write = self.threads.call(call)
        context = self._backend.context
        self_test_s = SELF_TEST_WRITE_SHARE * context.connect_timeout_s
        deadline = Deadline.after(
            self_test_s if self.owes_self_test else context.transfer_timeout_s
        )
        return deadline.wait_for(write) and not write.exception() and write.result() == [Outcome.OK]

    def _replace_test_object(self, key: str) -> list[Outcome]:
        outcomes = self._put(key)
        if outcomes == [Outcome.OK]:
            old_key, self._stored_key = self._stored_key, key
            if old_key:
                self._backend.remove([old_key])
        return outcomes

    def _put(self, key: str) -> list[Outcome]:
        assert self.scratch
        return self.scratch.put(self._backend, key)

    def _get(self, key: str) -> Outcome:
        scratch, backend = self.scratch, self._backend
        assert scratch
        timeout_s = backend.context.transfer_timeout_s
        return self._read("get", lambda: scratch.get(backend, key), timeout_s)
