"""Borrowed transfers: the store lends its own memory, and one pass copies KV and checks it.

The objects are those of staged.py, which also moves whatever the store does not lend. Asking for
a loan is a store call with a deadline, like any other. The pass runs on the job's own thread, since
lent memory can neither hang nor fault, so nothing touches KV once a job has ended.
"""

import itertools
import logging
import threading
import time
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import AbstractContextManager, closing, contextmanager

from vllm_kvpool.backends.base import Loan, Outcome, address_of
from vllm_kvpool.format.header import HEADER_BYTES, Labels
from vllm_kvpool.memory.device import Device
from vllm_kvpool.memory.layout import ObjectLayout
from vllm_kvpool.memory.patterns import WrongBytes
from vllm_kvpool.transfer.chunks import Chunk
from vllm_kvpool.transfer.guarded import Call, GuardedStore
from vllm_kvpool.transfer.guarded.probe import TEST_OBJECT_BYTES, new_test_key
from vllm_kvpool.transfer.movers import Moves
from vllm_kvpool.transfer.movers.paths import CopyPath
from vllm_kvpool.transfer.movers.staged import (
    StagedMover,
    gather_objects,
    scatter_objects,
    staged_block_bytes,
)
from vllm_kvpool.transfer.tiers import tier_stores

logger = logging.getLogger("vllm.kvpool")

CHUNK_BYTES = 64 << 20  # enough to hide a store call and to share among cores


class BorrowedMover:
    """A `Mover` for a backend that has `lends_for_reads`."""

    def __init__(
        self, staged: StagedMover, device: Device, store: GuardedStore, labels: Labels
    ) -> None:
        self._staged = staged
        self._device = device
        self._store = store
        self._labels = labels
        self._pinning = threading.Lock()
        self._is_pinned: dict[int, bool] = {}  # by the address of each part of the store's memory

    def load(self, chunks: Iterable[Chunk], deadline: float) -> Moves:
        if not self._device_can_borrow():
            return self._staged.load(self._for_staging(chunks), deadline)
        return self._load(chunks, deadline)

    def save(self, chunks: Iterable[Chunk], deadline: float) -> Moves:
        if not (self._store.backend.lends_for_writes and self._device_can_borrow()):
            return self._staged.save(self._for_staging(chunks), deadline)
        return self._save(chunks, deadline)

    def after_last_touch(self, job_id: int, then: Callable[[], None]) -> None:
        then()

    def blocks_per_chunk(self, layout: ObjectLayout) -> int:
        """A whole number of staged chunks."""
        num_staged = self._staged.blocks_per_chunk(layout)
        return num_staged * max(1, CHUNK_BYTES // (num_staged * staged_block_bytes(layout)))

    def test_path(self, layout: ObjectLayout, num_tokens: int) -> AbstractContextManager[CopyPath]:
        """The store's memory is tested once it is pinned."""
        return self._staged.test_path(layout, num_tokens)

    def register_memory(self) -> None:
        self._staged.register_memory()
        self._device_can_borrow()  # so that no job has to wait while memory is pinned

    def sleep(self) -> None:
        """Nothing to do: the store never sees KV memory."""

    def wake(self) -> None:
        """As `sleep`."""

    def describe(self) -> str:
        is_pinned = self._is_pinned.copy().values()
        if self._device.npu is not None and not (is_pinned and all(is_pinned)):
            return self._staged.describe()
        if self._store.backend.lends_for_writes:
            return "borrowed, so KV is copied straight to and from the store's memory"
        return (
            f"borrowed where the store can lend an object, and otherwise {self._staged.describe()}"
        )

    def _device_can_borrow(self) -> bool:
        """The host checks bytes as it copies them. An NPU copies them afterwards, so they must not
        change meanwhile, and it reaches only pinned memory. A tier may connect at any time."""
        if self._device.npu is None:
            return True
        with self._pinning:
            for memory in self._store.backend.stable_memory():
                if (address := address_of(memory)) not in self._is_pinned:
                    self._is_pinned[address] = self._pin(memory)
            return bool(self._is_pinned) and all(self._is_pinned.values())

    def _pin(self, memory: memoryview) -> bool:
        try:
            self._device.pin(memory)
            self._check_reach()
        except (RuntimeError, OSError) as error:
            if isinstance(error, WrongBytes):
                logger.warning('kvpool self-test falls back at the step "lent memory": %s', error)
            logger.warning(
                "kvpool stages its copies, since the NPU cannot use the store's memory: %s (%s)",
                error,
                self._store.backend.describe(),
            )
            return False
        return True

    def _check_reach(self) -> None:
        """Copy to and from room that is never published."""
        lender = tier_stores(self._store)[0].backend
        if not lender.lends_for_writes:
            raise RuntimeError("the store lends no room in which to test it")
        key = new_test_key(lender.context.rank)
        (loan,) = lender.borrow_room([key], [TEST_OBJECT_BYTES], [time.time_ns()])
        if not isinstance(loan, Loan):
            raise RuntimeError(f"the store has no room in which to test it ({loan.value})")
        try:
            self._device.check_reach(loan.memory)
        finally:
            lender.give_back([loan])

    def _load(self, chunks: Iterable[Chunk], deadline: float) -> Moves:
        """Unlent blocks in a row are staged together, so that the store never waits for a call."""
        for are_lent, stretches in itertools.groupby(self._borrow(chunks, deadline), _is_lent):
            if are_lent:
                yield from stretches
            else:
                unlent = self._for_staging(stretch for stretch, _ in stretches)
                with closing(self._staged.load(unlent, deadline)) as moves:
                    yield from moves

    def _borrow(
        self, chunks: Iterable[Chunk], deadline: float
    ) -> Iterator[tuple[Chunk, list[Outcome]]]:
        """Copy what is lent. A stretch of blocks that must be staged comes with no outcomes."""
        for chunk in chunks:
            if time.monotonic() > deadline:
                return
            keys = chunk.pending_keys
            loans: dict[str, Loan] = {}
            call = self._store.borrow(keys, _object_sizes(chunk), loans)
            with self._giving_back(call, loans):
                outcomes = list(call.wait(deadline))
                objects = _lent_memory(keys, outcomes, loans)
                per_block = chunk.objects_per_block
                to_stage = {
                    i // per_block
                    for i, obj in enumerate(objects)
                    if not obj and outcomes[i] is Outcome.OK
                }
                if any(objects):
                    scatter_objects(self._device, chunk, objects, outcomes, in_parallel=True)
            end = 0
            for stages, run in itertools.groupby(
                range(len(chunk.block_ids)), to_stage.__contains__
            ):
                first, end = end, end + len(list(run))
                found = [] if stages else outcomes[first * per_block : end * per_block]
                yield chunk.part(first, end), found

    def _save(self, chunks: Iterable[Chunk], deadline: float) -> Moves:
        for chunk in chunks:
            if time.monotonic() > deadline:
                return
            keys = chunk.pending_keys
            loans: dict[str, Loan] = {}
            used_ns = chunk.select_pending(chunk.used_ns)
            call = self._store.borrow_room(keys, _object_sizes(chunk), used_ns, loans)
            with self._giving_back(call, loans):
                outcomes = call.wait()
                lent = dict(zip(keys, _lent_memory(keys, outcomes, loans), strict=True))
                objects = [lent[key] if key else None for key in chunk.keys]
                gather_objects(self._device, chunk, objects, self._labels, are_lent=True)
                self._store.backend.publish([loans[key] for key in keys if lent[key]])
            yield chunk, outcomes

    @contextmanager
    def _giving_back(self, call: Call, loans: dict[str, Loan]) -> Iterator[None]:
        """The loans of a call that is late are given back when it returns."""
        try:
            yield
        finally:
            give_back = self._store.backend.give_back
            call.future.add_done_callback(lambda _: give_back(list(loans.values())))

    def _for_staging(self, chunks: Iterable[Chunk]) -> list[Chunk]:
        return [
            part
            for chunk in chunks
            for part in chunk.split(self._staged.blocks_per_chunk(chunk.layout))
            if any(part.keys)
        ]


def _is_lent(stretch: tuple[Chunk, list[Outcome]]) -> bool:
    return bool(stretch[1])


def _object_sizes(chunk: Chunk) -> list[int]:
    return [HEADER_BYTES + size for size in chunk.select_pending(chunk.payload_sizes())]


def _lent_memory(
    keys: Sequence[str], outcomes: Sequence[Outcome], loans: dict[str, Loan]
) -> list[memoryview | None]:
    """A call that is late may still add to `loans`, but none of its outcomes is OK."""
    return [
        loans[key].memory if outcome is Outcome.OK and key in loans else None
        for key, outcome in zip(keys, outcomes, strict=True)
    ]
