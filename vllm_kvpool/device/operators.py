"""Torch operators that move whole blocks between KV and a packed buffer on the same NPU.

tables.py has the two steps. The second takes an operator for each table, however many blocks it
moves. So the sorted buffer collects the chunks of any loads, and is scattered when it is full, or
when one of those loads ends.

The operators run on a stream of their own, but in the model's ACL context. They cannot be aborted,
so every method waits for them to end, also if it raises. While one hangs, the jobs that have work
on that stream keep their blocks, and others fail at the transfer timeout.

They share torch_npu's task queue and the AI cores with the model. A device fault in one, or a
launch that fails in that queue, ends the engine as the model's own would. An earlier error, such as
a lack of memory, fails only the loads in its batch.
"""

import threading
from array import array
from collections.abc import Callable, Collection, Iterator, Sequence
from contextlib import contextmanager
from typing import Any
from weakref import WeakKeyDictionary

import torch

from vllm_kvpool.device.device import OUTLASTED, memory_at
from vllm_kvpool.device.layout import ObjectLayout
from vllm_kvpool.device.tables import WORD_BYTES, Indexes, Table, Tables
from vllm_kvpool.device.task_queue import confirm_queue

CHUNKS_PER_BATCH = 4  # so a batch of 122 tables takes less time to launch than to cross the link

# Fills buffers in device memory from bytes on the host, as `Device.write` does.
Write = Callable[[Sequence[memoryview], bytes], None]


def memory_bytes(chunk_bytes: int) -> int:
    """What `Operators` takes of the NPU, but for indexes: 4.5 MiB for pieces of 256 bytes."""
    return (1 + CHUNKS_PER_BATCH) * chunk_bytes


class _Plan:
    """One layout's tables and indexes as tensors."""

    def __init__(self, layout: ObjectLayout, packed: Any, in_order: Any, write: Write) -> None:
        self._write = write
        self.tables = tables = Tables(layout)
        self.capacity = len(in_order) // tables.block_bytes  # in blocks
        self._pieces_per_block = tables.block_bytes // tables.piece_bytes
        self._packed = _as_rows(packed, tables.piece_bytes)
        self._sorted = _as_rows(in_order, tables.piece_bytes)
        self._places = self._new_index(self.capacity * self._pieces_per_block)
        self._upload([self._places], [tables.sorted_places(self.capacity)])
        self._indexes = [
            self._new_index(self.capacity * len(pattern.first_rows)) for pattern in tables.patterns
        ]
        self._kv = [_tensor_of(table) for table in tables.tables]
        self._sorted_rows = [
            _as_rows(in_order[self.capacity * table.start :], table.row_bytes)
            for table in tables.tables
        ]
        self._operands: list[tuple[Any, Any, Any]] = []  # views, for so many blocks:
        self._num_operand_blocks = 0

    def sort(self, num_blocks: int, first_block: int) -> None:
        """From the start of the packed buffer, to the sorted one from its `first_block` on."""
        count = num_blocks * self._pieces_per_block
        places = self._places.narrow(0, first_block * self._pieces_per_block, count)
        self._sorted.index_copy_(0, places, self._packed[:count])

    def pack(self, num_blocks: int) -> None:
        count = num_blocks * self._pieces_per_block
        torch.index_select(self._sorted, 0, self._places[:count], out=self._packed[:count])

    def scatter(self, block_ids: Sequence[int]) -> None:
        for kv, index, rows in self._for_each_table(block_ids):
            kv.index_copy_(0, index, rows)

    def gather(self, block_ids: Sequence[int]) -> None:
        for kv, index, rows in self._for_each_table(block_ids):
            torch.index_select(kv, 0, index, out=rows)

    def _for_each_table(self, block_ids: Sequence[int]) -> list[tuple[Any, Any, Any]]:
        """The table, the blocks' rows in it, and the same rows in the sorted buffer."""
        values = self.tables.rows(block_ids)
        indexes = [index[: len(rows)] for index, rows in zip(self._indexes, values, strict=True)]
        self._upload(indexes, values)
        if len(block_ids) != self._num_operand_blocks:  # full batches follow each other
            each = zip(self.tables.tables, self._kv, self._sorted_rows, strict=True)
            self._operands = [
                (kv, indexes[table.pattern], rows[: len(values[table.pattern])])
                for table, kv, rows in each
            ]
            self._num_operand_blocks = len(block_ids)
        return self._operands

    def _new_index(self, length: int) -> Any:
        return self._packed.new_empty(length, dtype=torch.int64)

    def _upload(self, indexes: Sequence[Any], values: Sequence[Indexes]) -> None:
        self._write(list(map(_memory_of, indexes)), b"".join(each.tobytes() for each in values))


class Operators:
    """Safe on any thread that has selected the device. Its methods may raise RuntimeError."""

    def __init__(self, kv: Any, chunk_bytes: int, write: Write, wait_s: float) -> None:
        """`kv` is any tensor on the device. Threads wait for their turn for at most `wait_s`."""
        self._chunk_bytes = chunk_bytes
        self._write = write
        self._wait_s = wait_s
        self._stream = torch.npu.Stream()
        with self._running():
            self._packed = kv.new_empty(chunk_bytes, dtype=torch.int8)
            self._sorted = kv.new_empty(CHUNKS_PER_BATCH * chunk_bytes, dtype=torch.int8)
        self._packed_memory = _memory_of(self._packed)
        self._packed_lock = threading.Lock()  # taken first
        self._sorted_lock = threading.Lock()
        # Guarded by `_packed_lock`:
        self._plans = WeakKeyDictionary[ObjectLayout, _Plan]()
        self._factors: dict[bytes, tuple[Any, Any]] = {}  # by their weights: a matrix and a scale
        self._product: Any = None
        # Guarded by `_sorted_lock`:
        self._sorted_plan: _Plan | None = None
        self._sorted_ids: list[int] = []  # the blocks in the sorted buffer
        self._owed_ids: set[int] = set()  # those, until their operators have ended
        self._lost_ids: set[int] = set()  # of batches that failed, until their loads end

    @contextmanager
    def packed_buffer(self) -> Iterator[memoryview]:
        """This thread's turn in the packed buffer, which no store sees. The next three methods are
        for a thread that has it."""
        with self._turn(self._packed_lock):
            yield self._packed_memory
        # Only now, so that the next chunk can cross the link while the operators are launched.
        if self._has_full_batch():
            with self._turn(self._sorted_lock):
                if self._has_full_batch():
                    self._scatter_sorted()

    def scatter(self, layout: ObjectLayout, block_ids: Sequence[int]) -> None:
        """Takes the blocks from the packed buffer. They are in KV once `settle` has returned."""
        plan = self._plan_of(layout)
        plan.tables.check(block_ids)
        with self._turn(self._sorted_lock):
            has_room = len(self._sorted_ids) + len(block_ids) <= plan.capacity
            if plan is not self._sorted_plan or not has_room:
                self._scatter_sorted()
            with self._running():
                plan.sort(len(block_ids), first_block=len(self._sorted_ids))
            self._sorted_plan = plan
            self._sorted_ids += block_ids
            self._owed_ids.update(block_ids)

    def gather(self, layout: ObjectLayout, block_ids: Sequence[int]) -> None:
        """Fills the packed buffer with the blocks."""
        plan = self._plan_of(layout)
        with self._turn(self._sorted_lock):
            self._scatter_sorted()
            with self._running():
                plan.gather(block_ids)
                plan.pack(len(block_ids))
        confirm_queue(self._stream)  # or the buffer might still have another chunk's KV

    def row_sums(self, weights: bytes, row_bytes: int) -> memoryview:
        """As `_copy.row_sums`, in device memory. It is always of the whole packed buffer, so that
        the self-test proves the very shape that jobs use."""
        import torch_npu

        with self._running():
            if weights not in self._factors:
                self._factors[weights] = self._upload_factors(weights, row_bytes)
            rows = self._packed[: self._chunk_bytes // row_bytes * row_bytes].view(-1, row_bytes)
            self._product = torch_npu.npu_quant_matmul(
                rows, *self._factors[weights], output_dtype=torch.int32
            )
        return _memory_of(self._product)

    def settle(self, block_ids: Collection[int]) -> None:
        """Once this has ended, no operator writes the blocks. It raises if one has not arrived."""
        if self._owed_ids.isdisjoint(block_ids) and self._lost_ids.isdisjoint(block_ids):
            return
        with self._sorted_lock:  # for however long, since its holder may be writing them
            try:
                if not self._owed_ids.isdisjoint(block_ids):
                    self._scatter_sorted()
                if not self._lost_ids.isdisjoint(block_ids):
                    raise RuntimeError("the operators that were to scatter these blocks failed")
            finally:
                self._lost_ids.difference_update(block_ids)

    def _has_full_batch(self) -> bool:
        """Whether another whole chunk would not fit."""
        plan = self._sorted_plan
        return plan is not None and (
            len(self._sorted_ids) + self._chunk_bytes // plan.tables.block_bytes > plan.capacity
        )

    def _scatter_sorted(self) -> None:
        plan, self._sorted_plan = self._sorted_plan, None
        block_ids, self._sorted_ids = self._sorted_ids, []
        if plan is None:
            return
        try:
            with self._running():
                plan.scatter(block_ids)
        except Exception:
            self._lost_ids.update(block_ids)
            raise
        finally:
            self._owed_ids.clear()

    def _plan_of(self, layout: ObjectLayout) -> _Plan:
        if layout not in self._plans:
            with self._running():
                self._plans[layout] = _Plan(layout, self._packed, self._sorted, self._write)
        return self._plans[layout]

    def _upload_factors(self, weights: bytes, row_bytes: int) -> tuple[Any, Any]:
        """The operator wants a scale, and does not apply it to a result in int32."""
        num_sums = len(weights) // row_bytes
        matrix = self._packed.new_empty((row_bytes, num_sums))
        scale = self._packed.new_empty(num_sums, dtype=torch.float32)
        transposed = b"".join(weights[column::row_bytes] for column in range(row_bytes))
        ones = array("f", [1.0] * num_sums).tobytes()
        self._write([_memory_of(matrix), _memory_of(scale)], transposed + ones)
        return matrix, scale

    @contextmanager
    def _running(self) -> Iterator[None]:
        try:
            with torch.inference_mode(), torch.npu.stream(self._stream):
                yield
        finally:
            self._stream.record_event().synchronize()

    @contextmanager
    def _turn(self, lock: threading.Lock) -> Iterator[None]:
        if not lock.acquire(timeout=self._wait_s):
            raise TimeoutError(OUTLASTED)
        try:
            yield
        finally:
            lock.release()


def _tensor_of(table: Table) -> Any:
    """A view of the table's allocation, whatever the strides of the tensors in it."""
    tensor = table.view.tensor
    item_bytes = tensor.element_size()
    first_item = (table.address - table.view.allocation.address) // item_bytes
    num_items = table.num_rows * table.row_bytes // item_bytes
    items = tensor.as_strided((num_items,), (1,), first_item)  # torch checks the bounds
    return items.view(torch.int32).view(table.num_rows, -1)


def _as_rows(buffer: Any, row_bytes: int) -> Any:
    whole_rows = buffer[: len(buffer) // row_bytes * row_bytes]
    return whole_rows.view(torch.int32).view(-1, row_bytes // WORD_BYTES)


def _memory_of(tensor: Any) -> memoryview:
    return memory_at(tensor.data_ptr(), tensor.nbytes)
