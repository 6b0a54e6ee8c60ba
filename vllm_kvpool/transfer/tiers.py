"""Several stores as one, fastest first. Each has its own breaker, so a sick one is passed over."""

import ctypes
import os
import time
from collections.abc import Sequence
from concurrent import futures
from dataclasses import replace

from vllm_kvpool import backends
from vllm_kvpool.backends.base import (
    Backend,
    Context,
    Loan,
    Outcome,
    Span,
    ZeroCopyBackend,
    address_of,
)
from vllm_kvpool.backends.expiry import split_expiry
from vllm_kvpool.format.keys import is_older
from vllm_kvpool.memory.buffers import BufferPool, Lease, aligned
from vllm_kvpool.memory.device import Device
from vllm_kvpool.metrics import Operation
from vllm_kvpool.transfer.breaker import StoreState
from vllm_kvpool.transfer.guarded import Call, GuardedStore
from vllm_kvpool.transfer.guarded.probe import SCRATCH_BYTES

# The best that any tier says of a key is the answer. No tier sees the caller's buffers, so none
# of those is ever ABANDONED.
_BEST_FIRST = (Outcome.OK, Outcome.DAMAGED, Outcome.ABSENT, Outcome.FULL, Outcome.FAILED)


# What one tier said of the keys that it was asked about.
_Answer = dict[str, Outcome]


def open_backend(names: Sequence[str], context: Context, device: Device | None = None) -> Backend:
    """One backend, or tiers for several names, with buffers from `device`. Not yet connected."""
    if len(names) == 1:
        return backends.load(names[0])(context)
    num_shares = len(names) + 1  # so that a call can wait for every tier and still be in time
    per_tier = replace(
        context,
        connect_timeout_s=context.connect_timeout_s / num_shares,
        transfer_timeout_s=context.transfer_timeout_s / num_shares,
    )
    return Tiers(context, [backends.load(name)(per_tier) for name in names], device)


def tier_stores(store: GuardedStore) -> list[GuardedStore]:
    """Each of its tiers, or else the store itself."""
    return store.backend.stores if isinstance(store.backend, Tiers) else [store]


class _Tier:
    """One store, with buffers of its own, so that a hung call never holds the caller's."""

    def __init__(self, backend: Backend, device: Device) -> None:
        self._allocate = Device().allocate
        if isinstance(backend, ZeroCopyBackend):
            backend.choose_zero_copy(False)
            self._allocate = device.allocate  # an NPU's links register only pinned host memory
        self.store = GuardedStore(backend)
        self.is_open = False

    def open(self, pool_bytes: int) -> None:
        memory = self._allocate(pool_bytes + SCRATCH_BYTES)
        self.store.use_buffers(BufferPool(memory[:pool_bytes]), memory[pool_bytes:])
        self.store.open(lambda: self.store.backend.register(Span(address_of(memory), len(memory))))
        self.is_open = True

    def takes(self, key: str) -> bool:
        return self.store.backend.takes_expiring or split_expiry(key) is None

    def get(self, keys: Sequence[str], into: Sequence[memoryview]) -> list[Outcome]:
        deadline = time.monotonic() + self.store.timeout("get").seconds
        lease = self._lease("get", into, waits=True)
        if lease is None:
            return [Outcome.FAILED] * len(keys)
        try:
            buffers = lease.carve(map(len, into))
            outcomes = self.store.get(keys, buffers, lease).wait(deadline)
            for outcome, buffer, target in zip(outcomes, buffers, into, strict=True):
                if outcome is Outcome.OK:
                    _copy(buffer, target)
            return outcomes
        finally:
            lease.release()

    def start_put(
        self,
        keys: Sequence[str],
        values: Sequence[memoryview],
        used_ns: Sequence[int],
        *,
        waits: bool,
    ) -> Call | None:
        """None if this tier takes no put now. The caller may reuse `values` at once."""
        lease = self._lease("put", values, waits=waits)
        if lease is None:
            return None
        try:
            buffers = lease.carve(map(len, values))
            for value, buffer in zip(values, buffers, strict=True):
                _copy(value, buffer)
            return self.store.put(keys, buffers, used_ns, lease)
        finally:
            lease.release()

    def _lease(
        self, operation: Operation, buffers: Sequence[memoryview], *, waits: bool
    ) -> Lease | None:
        """Room for copies of `buffers`. None if there is no room in time, or no call to make."""
        if not buffers or not self.store.admits(operation):
            return None
        num_bytes = sum(aligned(len(buffer)) for buffer in buffers)
        wait_s = self.store.timeout(operation).seconds / 2 if waits else 0  # half is for the call
        lease = self.store.take_buffer(operation, num_bytes, wait_s)
        if lease is None:
            self.store.backend.last_error = "its buffers are all in use; raise staging_size"
        return lease


class Tiers(Backend):
    """Reads take the first tier that has the object, and promote it. Writes go to every tier.

    The first tier's objects are lent, if it can do that. An expiring object goes only to the tiers
    that can remove it in time.
    """

    def __init__(
        self, context: Context, stores: Sequence[Backend], device: Device | None = None
    ) -> None:
        super().__init__(context)
        self._tiers = [_Tier(store, device or Device()) for store in stores]
        self._promotions: set[futures.Future[list[Outcome]]] = set()  # those under way
        self._lender = self._tiers[0].store
        self.lends_for_reads = self._lender.backend.lends_for_reads
        self.keeps_pins = any(store.backend.keeps_pins for store in self.stores)
        self.is_distant = any(store.is_distant for store in stores)

    @property
    def stores(self) -> list[GuardedStore]:
        return [tier.store for tier in self._tiers]

    @property
    def keeps_expiry(self) -> bool:  # type: ignore[override]  # a tier may learn it as it connects
        return any(tier.store.backend.keeps_expiry for tier in self._tiers)

    @property
    def takes_expiring(self) -> bool:
        return any(tier.store.backend.takes_expiring for tier in self._tiers)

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
            answers.append(dict(zip(unfound, tier.store.exists(unfound).wait(), strict=True)))
            unfound = [key for key in unfound if answers[-1][key] is not Outcome.OK]
        return self._best(keys, answers)

    def get(self, keys: Sequence[str], into: Sequence[memoryview]) -> list[Outcome]:
        answers: list[_Answer] = []
        buffers = dict(zip(keys, into, strict=True))
        unfound = keys
        for tier in self._tiers:
            outcomes = tier.get(unfound, [buffers[key] for key in unfound])
            answers.append(dict(zip(unfound, outcomes, strict=True)))
            unfound = [key for key in unfound if answers[-1][key] is not Outcome.OK]
        best = self._best(keys, answers)
        served = [key for key, outcome in zip(keys, best, strict=True) if outcome is Outcome.OK]
        self._promote({key: buffers[key] for key in served}, answers)
        return best

    def borrow(self, keys: Sequence[str], sizes: Sequence[int]) -> list[Loan | Outcome]:
        """What the first tier does not lend is left to `get`, which asks every tier."""
        if self._lender.has_hung_read:  # a wait for each chunk would use up the load's time
            return [Outcome.OK] * len(keys)
        loans: dict[str, Loan] = {}
        call = self._lender.borrow(keys, sizes, loans)
        if Outcome.OK in call.wait():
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
        takers = [tier for tier in self._tiers if all(map(tier.takes, keys))]
        calls = [tier.start_put(keys, values, used_ns, waits=True) for tier in takers]
        return self._best(keys, _wait_for(keys, [call for call in calls if call is not None]))

    def remove(self, keys: Sequence[str]) -> list[Outcome]:
        # A promotion that landed afterwards would bring a damaged object back.
        futures.wait(self._promotions.copy(), self.context.connect_timeout_s / 3)
        answers = _wait_for(keys, [tier.store.remove(keys) for tier in self._tiers])
        # A read-only tier goes on serving its copy, so the caller must hide the key.
        return [
            Outcome.FULL if any(answer[key] is Outcome.FULL for answer in answers) else best
            for key, best in zip(keys, self._best(keys, answers), strict=True)
        ]

    def touch(self, keys: Sequence[str], used_ns: Sequence[int]) -> list[Outcome]:
        for tier in self._tiers:
            tier.store.touch(keys, used_ns)
        return [Outcome.OK] * len(keys)

    def expiries(self, stems: Sequence[str]) -> list[int | Outcome]:
        stores = [store for store in self.stores if store.backend.keeps_expiry]
        found: list[dict[str, int]] = [{} for _ in stores]
        calls = [store.expiries(stems, into) for store, into in zip(stores, found, strict=True)]
        answers = _wait_for(stems, calls)
        if any(store.admits("exists") for store in self.stores if store not in stores):
            answers.append(dict.fromkeys(stems, Outcome.ABSENT))  # a tier that has no such object
        best = self._best(stems, answers)
        return [
            max(each.get(stem, 0) for each in found) if outcome is Outcome.OK else outcome
            for stem, outcome in zip(stems, best, strict=True)
        ]

    def remove_expired(self, as_of_ms: int) -> int:
        """An engine sweeps each tier apart instead, so that one that hangs stops no other."""
        keepers = [store.backend for store in self.stores if store.backend.keeps_expiry]
        return sum(backend.remove_expired(as_of_ms) for backend in reversed(keepers))

    def pin(self, keys: Sequence[str], sizes: Sequence[int], until_ms: int) -> list[Outcome]:
        """Each tier pins what it has, within its own share. One is enough."""
        futures.wait(self._promotions.copy(), self.context.connect_timeout_s / 3)
        stores = [store for store in self.stores if store.backend.keeps_pins]
        calls = [store.pin(keys, sizes, until_ms) for store in stores]
        return self._best(keys, _wait_for(keys, calls))

    def pass_pins(self, keys: Sequence[str], heirs: Sequence[str]) -> list[Outcome]:
        stores = [store for store in self.stores if store.backend.keeps_pins]
        return self._best(keys, _wait_for(keys, [store.pass_pins(keys, heirs) for store in stores]))

    def close(self) -> None:
        for tier in reversed(self._tiers):
            tier.store.close()

    def _promote(self, served: dict[str, memoryview], answers: Sequence[_Answer]) -> None:
        """Start to copy served objects to the tiers that lacked them, and to remove bad copies."""
        # The load ends with a touch that puts its prefix in order, and a touch never lowers a
        # time. So an object is dated from before the load began.
        used_ns = time.time_ns() - int(self.context.transfer_timeout_s * 1e9)
        for tier, answer in zip(self._tiers, answers, strict=True):
            tier.store.remove([key for key in served if answer.get(key) is Outcome.DAMAGED])
            bad = tier.store.hidden(list(served))  # which a put replaces
            keys = [key for key in served if answer.get(key) is Outcome.ABSENT or key in bad]
            keys = [key for key in keys if tier.takes(key) and not is_older(key)]  # only read
            values = [served[key] for key in keys]
            call = tier.start_put(keys, values, [used_ns] * len(keys), waits=False)
            if call is not None:
                self._promotions.add(call.future)
                call.future.add_done_callback(self._promotions.discard)

    def _best(self, keys: Sequence[str], answers: Sequence[_Answer]) -> list[Outcome]:
        best = dict.fromkeys(keys, Outcome.FAILED)
        for outcome in reversed(_BEST_FIRST):  # each overwrites the worse ones before it
            for answer in answers:
                best.update((key, said) for key, said in answer.items() if said is outcome)
        outcomes = list(best.values())
        if Outcome.FAILED in outcomes or Outcome.FULL in outcomes:
            errors = (tier.store.backend.last_error or "no answer" for tier in self._tiers)
            self.last_error = f"no tier is of use: {'; '.join(errors)}"
        return outcomes


def _wait_for(keys: Sequence[str], calls: Sequence[Call]) -> list[_Answer]:
    return [dict(zip(keys, call.wait(), strict=True)) for call in calls]


def _copy(source: memoryview, target: memoryview) -> None:
    ctypes.memmove(address_of(target), address_of(source), len(source))  # releases the GIL
