"""Several stores as one, fastest first. Each has its own breaker, so a sick one is passed over."""

import ctypes
import math
import os
from collections import defaultdict
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from functools import partial
from typing import NamedTuple

from vllm_kvpool import runtime
from vllm_kvpool.backends.base import Backend, Context, Span, address_of
from vllm_kvpool.backends.expiry import split_expiry
from vllm_kvpool.backends.optional import Loan
from vllm_kvpool.backends.outcome import Outcome
from vllm_kvpool.backends.zero_copy import ZeroCopyBackend
from vllm_kvpool.device.buffers import BufferPool, Lease, aligned
from vllm_kvpool.device.device import Device
from vllm_kvpool.format.keys import is_older
from vllm_kvpool.runtime import NEVER, Deadline
from vllm_kvpool.store.calls import Call
from vllm_kvpool.store.chunks import Chunk, keys_of
from vllm_kvpool.store.guarded.breaker import StoreState
from vllm_kvpool.store.guarded.probe import SCRATCH_BYTES
from vllm_kvpool.store.guarded.store import GuardedStore
from vllm_kvpool.store.jobs import Job
from vllm_kvpool.store.outcomes import LACKING
from vllm_kvpool.store.trail import Trails
from vllm_kvpool.store.view import Layer, Move, Moved, StoreView
from vllm_kvpool.telemetry.metrics import Operation

# The best that any tier says of a key is the answer. No tier sees the caller's buffers, so none
# of those is ever ABANDONED.
_BEST_FIRST = (Outcome.OK, Outcome.DAMAGED, Outcome.ABSENT, Outcome.FULL, Outcome.FAILED)
_NO_BUFFER = "its buffers are all in use; raise staging_size"

# How long a promotion to a tier that the host shares waits for a buffer. A load's calls often end
# together, and each replica on the host would read again what is dropped.
PROMOTION_WAIT_S = 0.1


class _Answer(NamedTuple):
    """What one tier said of the keys that it was asked about."""

    outcomes: dict[str, Outcome]
    error: str = ""


class _Tier:
    """One store, with buffers of its own, so that a hung call never holds the caller's."""

    def __init__(self, number: int, backend: Backend, device: Device) -> None:
        self.number = number
        self._allocate = Device().allocate
        if isinstance(backend, ZeroCopyBackend):
            backend.moves_device_memory(False)
            self._allocate = device.allocate  # an NPU's links register only pinned host memory
        self.store = GuardedStore(backend)
        self.is_open = False

    def open(self, pool_bytes: int) -> None:
        memory = self._allocate(pool_bytes + SCRATCH_BYTES)
        self.store.use_buffers(BufferPool(memory[:pool_bytes]), memory[pool_bytes:])
        self.store.open(lambda: self.store.backend.register(Span(address_of(memory), len(memory))))
        self.is_open = True

    @property
    def is_healthy(self) -> bool:
        return self.store.state is StoreState.UP

    def key_filter(self) -> Callable[[str], bool]:
        """Which keys it takes now. An expiring object needs a tier that can remove it in time."""
        takes_expiring = self.store.can.save_expiring
        return lambda key: takes_expiring or split_expiry(key) is None

    def promotion_filter(self) -> Callable[[str], bool]:
        """As `key_filter`, without the older keys, which are only read."""
        takes = self.key_filter()
        return lambda key: takes(key) and not is_older(key)

    def get(self, keys: Sequence[str], into: Sequence[memoryview]) -> _Answer:
        deadline = Deadline.after(self.store.calls.timeout("get").seconds)
        with self._copies("get", into, math.inf) as (lease, buffers):
            call = self.store.get(keys, buffers, lease) if lease else self._refuse("get", keys)
            answer = _answer(keys, call, deadline)
            for outcome, buffer, target in zip(
                answer.outcomes.values(), buffers, into, strict=False
            ):
                if outcome is Outcome.OK:
                    _copy(buffer, target)
            return answer

    def start_put(
        self,
        keys: Sequence[str],
        values: Sequence[memoryview],
        used_ns: Sequence[int],
        *,
        wait_s: float,
    ) -> Call:
        """Waits for a buffer for at most `wait_s`. The caller may reuse `values` at once."""
        with self._copies("put", values, wait_s) as (lease, buffers):
            if lease is None:
                return self._refuse("put", keys)
            for value, buffer in zip(values, buffers, strict=True):
                _copy(value, buffer)
            return self.store.put(keys, buffers, used_ns, lease)

    @contextmanager
    def _copies(
        self, operation: Operation, buffers: Sequence[memoryview], wait_s: float
    ) -> Iterator[tuple[Lease | None, list[memoryview]]]:
        """Room for copies of `buffers`. None if there is no room in time, or no call to make."""
        lease = None
        if buffers and self.store.admits(operation):
            num_bytes = sum(aligned(len(buffer)) for buffer in buffers)
            half_s = self.store.calls.timeout(operation).seconds / 2  # the rest is for the call
            lease = self.store.take_buffer(operation, num_bytes, min(wait_s, half_s))
            if lease is None and wait_s == math.inf:  # any other call is made only if there is room
                self.store.failures.count(operation, ["timeout"], _NO_BUFFER)
        try:
            yield lease, lease.carve(map(len, buffers)) if lease else []
        finally:
            if lease:
                lease.release()

    def _refuse(self, operation: Operation, keys: Sequence[str]) -> Call:
        error = _NO_BUFFER if self.store.admits(operation) else "it is sick"
        return self.store.calls.refuse(keys, error)


class Tiers(Backend):
    """Reads take the first tier that has the object, and promote it. Writes go to every tier.

    The first tier's objects are lent, if it can do that. `Capabilities.of_tiers` stands for the
    flags, and open.py alone knows that a store is of this class.
    """

    def __init__(
        self, context: Context, stores: Sequence[Backend], device: Device | None = None
    ) -> None:
        super().__init__(context)
        self._tiers = [_Tier(n, store, device or Device()) for n, store in enumerate(stores)]
        self.trails = Trails(len(stores))
        self._promotions: set[runtime.Future[list[Outcome]]] = set()  # those under way
        self._lender = self._tiers[0].store
        self._holders: dict[str, list[_Tier]] = {}  # by key, while a save fills the other tiers

    @property
    def stores(self) -> list[GuardedStore]:
        return [tier.store for tier in self._tiers]

    @property
    def has_hung_read(self) -> bool:
        return any(store.calls.lanes["get"].overdue() for store in self.stores)

    def degraded(self) -> bool:
        return any(tier.store.state is not StoreState.UP for tier in self._tiers)

    def describe(self) -> str:
        return "; then ".join(tier.store.backend.describe() for tier in self._tiers)

    def connect(self) -> None:
        """Mooncake copies its context's timeouts into the environment. A tier's are a fraction, so
        export the whole ones first. No sooner, or a connector beside this one would take them."""
        if any(isinstance(store.backend, ZeroCopyBackend) for store in self.stores):
            connect_s, transfer_s = self.context.connect_timeout_s, self.context.transfer_timeout_s
            os.environ.setdefault("ASCEND_CONNECT_TIMEOUT", f"{connect_s * 1e3:.0f}")
            os.environ.setdefault("ASCEND_TRANSFER_TIMEOUT", f"{transfer_s * 1e3:.0f}")

    def register(self, memory: Span) -> None:
        """Connects the tiers, each with as much room as all of the caller's buffers take."""
        for tier in self._tiers:
            if not tier.is_open:
                tier.open(memory.size)

    def exists(self, keys: Sequence[str]) -> list[Outcome]:
        answers: list[_Answer] = []
        unfound = keys
        for tier in self._tiers:
            answers.append(_answer(unfound, tier.store.exists(unfound)))
            self.trails.note(tier.number, answers[-1].outcomes)
            unfound = [key for key in unfound if answers[-1].outcomes[key] is not Outcome.OK]
        return self._best(keys, answers)

    def get(self, keys: Sequence[str], into: Sequence[memoryview]) -> list[Outcome]:
        answers: list[_Answer] = []
        buffers = dict(zip(keys, into, strict=True))
        unfound = keys
        for tier in self._tiers:
            answers.append(tier.get(unfound, [buffers[key] for key in unfound]))
            self.trails.note(tier.number, answers[-1].outcomes, is_read=True)
            unfound = [key for key in unfound if answers[-1].outcomes[key] is not Outcome.OK]
        best = self._best(keys, answers)
        served = [key for key, outcome in zip(keys, best, strict=True) if outcome is Outcome.OK]
        self._promote({key: buffers[key] for key in served}, answers)
        return best

    def promotable(self, keys: Sequence[str], deadline: Deadline) -> set[str]:
        """The keys that the first tier lacks, and that a `get` would bring there. None of them if
        that tier is sick, or does not answer in time."""
        first = self._tiers[0]
        if not first.is_healthy:
            return set()
        takes = first.promotion_filter()
        said = zip(keys, first.store.exists(keys).wait(deadline), strict=True)
        return {key for key, outcome in said if outcome in LACKING and takes(key)}

    def borrow(self, keys: Sequence[str], sizes: Sequence[int]) -> list[Loan | Outcome]:
        """What the first tier does not lend is left to `get`, which asks every tier."""
        if self._lender.calls.lanes["get"].overdue():  # a wait for each chunk would take too long
            return [Outcome.OK] * len(keys)
        loans: dict[str, Loan] = {}
        call = self._lender.borrow(keys, sizes, loans)
        if Outcome.OK in call.wait():
            self.trails.note(0, dict.fromkeys(loans, Outcome.OK), is_read=True)
            return [loans.get(key, Outcome.OK) for key in keys]
        call.future.add_done_callback(lambda _: self.give_back(list(loans.values())))
        return [Outcome.OK] * len(keys)

    def give_back(self, loans: Sequence[Loan]) -> None:
        self._lender.backend.give_back(loans)

    def stable_memory(self) -> Sequence[memoryview]:
        return self._lender.backend.stable_memory()

    def put(
        self, keys: Sequence[str], values: Sequence[memoryview], used_ns: Sequence[int]
    ) -> list[Outcome]:
        awaited: dict[_Tier, tuple[list[str], Call]] = {}
        holders = [self._holders.get(key, ()) for key in keys]
        has_healthy_tier = any(tier.is_healthy for tier in self._tiers)
        for tier in self._tiers:
            takes = tier.key_filter()
            rows = [row for row, key in enumerate(keys) if takes(key) and tier not in holders[row]]
            own_keys = [keys[row] for row in rows]
            # A tier that refuses saves gets one now and then, as a test. Nobody waits for that.
            waits = tier.is_healthy or not has_healthy_tier
            call = tier.start_put(
                own_keys,
                [values[row] for row in rows],
                [used_ns[row] for row in rows],
                wait_s=math.inf if waits else 0,
            )
            if waits:
                awaited[tier] = (own_keys, call)
        answers = [_answer(own_keys, call) for own_keys, call in awaited.values()]
        for tier, answer in zip(awaited, answers, strict=True):
            self.trails.note(tier.number, answer.outcomes)
        answers.append(_Answer({key: Outcome.OK for key in keys if key in self._holders}))
        return self._best(keys, answers)

    @contextmanager
    def filling(self, keys: Sequence[str]) -> Iterator[set[str]]:
        """Those of these stored keys that a healthy tier lacks. Meanwhile, a put of one goes only
        to such tiers. For one thread at a time."""
        self._await_promotions()
        calls = {tier: tier.store.exists(keys) for tier in self._tiers if tier.is_healthy}
        lacking: dict[str, list[_Tier]] = defaultdict(list)
        for tier, call in calls.items():
            takes = tier.key_filter()
            said = _answer(keys, call).outcomes
            self.trails.note(tier.number, said)
            for key, outcome in said.items():
                if outcome in LACKING and takes(key):
                    lacking[key].append(tier)
        self._holders = {
            key: [tier for tier in self._tiers if tier not in tiers]
            for key, tiers in lacking.items()
        }
        try:
            yield set(lacking)
        finally:
            self._holders = {}

    def remove(self, keys: Sequence[str]) -> list[Outcome]:
        # A promotion that landed afterwards would bring a damaged object back.
        self._await_promotions()
        answers = _wait_for(keys, [tier.store.remove(keys) for tier in self._tiers])
        # A read-only tier goes on serving its copy, so the caller must hide the key.
        return [
            Outcome.FULL if any(each.outcomes[key] is Outcome.FULL for each in answers) else best
            for key, best in zip(keys, self._best(keys, answers), strict=True)
        ]

    def touch(self, keys: Sequence[str], used_ns: Sequence[int]) -> list[Outcome]:
        for tier in self._tiers:
            tier.store.touch(keys, used_ns)
        return [Outcome.OK] * len(keys)

    def touch_in_order(self, chunks: Sequence[Chunk]) -> None:
        """For a prefix that was touched in parts, of which some tiers know only the last call."""
        used_ns = [date for chunk in chunks for date in chunk.select_pending(chunk.used_ns)]
        for store in self.stores:
            if store.can.needs_touches_in_order:
                store.touch(keys_of(chunks), used_ns)

    def expiries(self, stems: Sequence[str]) -> list[int | Outcome]:
        stores = [store for store in self.stores if store.can.find_expiring]
        found: list[dict[str, int]] = [{} for _ in stores]
        calls = [store.expiries(stems, into) for store, into in zip(stores, found, strict=True)]
        answers = _wait_for(stems, calls)
        for store, each in zip(stores, found, strict=True):
            self.trails.note(self.stores.index(store), dict.fromkeys(each.copy(), Outcome.OK))
        if any(store.admits("exists") for store in self.stores if store not in stores):
            answers.append(_Answer(dict.fromkeys(stems, Outcome.ABSENT)))  # it has no such object
        best = self._best(stems, answers)
        return [
            max(each.get(stem, 0) for each in found) if outcome is Outcome.OK else outcome
            for stem, outcome in zip(stems, best, strict=True)
        ]

    def announce(self, keys: Sequence[str]) -> list[Outcome]:
        for tier in self._tiers:
            if tier.is_healthy and tier.store.can.is_distant and tier.store.can.save_expiring:
                tier.store.announce(keys).wait()
        return [Outcome.OK] * len(keys)

    def pin(self, keys: Sequence[str], sizes: Sequence[int], until_ms: int) -> list[Outcome]:
        """Each tier pins what it has, within its own share. One is enough."""
        self._await_promotions()
        stores = [store for store in self.stores if store.can.pin]
        calls = [store.pin(keys, sizes, until_ms) for store in stores]
        return self._best(keys, _wait_for(keys, calls))

    def pass_pins(self, keys: Sequence[str], heirs: Sequence[str]) -> list[Outcome]:
        stores = [store for store in self.stores if store.can.pin]
        return self._best(keys, _wait_for(keys, [store.pass_pins(keys, heirs) for store in stores]))

    def close(self) -> None:
        for tier in reversed(self._tiers):
            tier.store.close()

    def _await_promotions(self) -> None:
        Deadline.after(self.context.connect_timeout_s / 3).wait_for(*self._promotions.copy())

    def _promote(self, served: dict[str, memoryview], answers: Sequence[_Answer]) -> None:
        """Start to copy served objects to the tiers that lacked them, and to remove bad copies."""
        # The load ends with a touch that puts its prefix in order, and a touch never lowers a
        # time. So an object is dated from before the load began.
        used_ns = runtime.wall_ns() - int(self.context.transfer_timeout_s * 1e9)
        for tier, (answer, _) in zip(self._tiers, answers, strict=True):
            tier.store.remove([key for key in served if answer.get(key) is Outcome.DAMAGED])
            bad = tier.store.blame.hidden(list(served))  # which a put replaces
            keys = [key for key in served if answer.get(key) is Outcome.ABSENT or key in bad]
            keys = list(filter(tier.promotion_filter(), keys))
            values = [served[key] for key in keys]
            is_awaited = tier.is_healthy and tier.store.can.is_shared_on_host
            wait_s = PROMOTION_WAIT_S if is_awaited else 0
            call = tier.start_put(keys, values, [used_ns] * len(keys), wait_s=wait_s)
            self._promotions.add(call.future)
            call.future.add_done_callback(self._promotions.discard)
            if keys and tier.is_healthy:  # no load waits for it, so it counts until it has failed
                sighting = self.trails.note(tier.number, dict.fromkeys(keys, Outcome.OK))
                call.future.add_done_callback(partial(_take_back_failed, sighting.has, keys))

    def _best(self, keys: Sequence[str], answers: Sequence[_Answer]) -> list[Outcome]:
        best = dict.fromkeys(keys, Outcome.FAILED)
        for outcome in reversed(_BEST_FIRST):  # each overwrites the worse ones before it
            for answer in answers:
                best.update((key, said) for key, said in answer.outcomes.items() if said is outcome)
        outcomes = list(best.values())
        if Outcome.FAILED in outcomes or Outcome.FULL in outcomes:
            errors = (answer.error for answer in answers if answer.error)
            self.last_error = f"no tier is of use: {'; '.join(errors)}"
        return outcomes


class FillingLayer(Layer):
    """A save skips what any tier has. This then gives it to each healthy tier that lacks it, under
    the same key and so with the same expiry. Otherwise a host's own tier would keep a prefix in
    use from ever returning to the shared one."""

    def __init__(self, inner: StoreView, tiers: Tiers) -> None:
        super().__init__(inner)
        self._tiers = tiers

    def write(self, job: Job, chunks: Sequence[Chunk], move: Move) -> Moved:
        moved = super().write(job, chunks, move)
        with self._tiers.filling(keys_of(moved.found)) as lacking:
            copies = [chunk.keeping(key in lacking for key in chunk.keys) for chunk in moved.found]
            move(copies)
        return moved._replace(written=[*moved.written, *copies])


def _take_back_failed(
    stored: set[str], keys: Sequence[str], put: "runtime.Future[list[Outcome]]"
) -> None:
    said = {} if put.cancelled() else dict(zip(keys, put.result(), strict=True))
    stored -= {key for key in keys if said.get(key) is not Outcome.OK}


def _wait_for(keys: Sequence[str], calls: Sequence[Call]) -> list[_Answer]:
    return [_answer(keys, call) for call in calls]


def _answer(keys: Sequence[str], call: Call, deadline: Deadline = NEVER) -> _Answer:
    return _Answer(dict(zip(keys, call.wait(deadline), strict=True)), call.error)


def _copy(source: memoryview, target: memoryview) -> None:
    ctypes.memmove(address_of(target), address_of(source), len(source))  # releases the GIL
