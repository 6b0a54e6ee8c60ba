"""A layout's KV as tables of equal rows, which an operator can read or write by index.

An indexed write to a strided tensor copies all of it. So a table is a plain stretch of one
allocation, and its rows are as long as every block's runs allow. Blocks reach it in two steps:

    packed:  block 0's payloads, block 1's payloads, ...
               one operator moves each piece to its place in
    sorted:  table 0's rows of all blocks, table 1's rows of all blocks, ...
               one operator for each table moves the rows to
    KV

CANN's source shows that `index_copy_` runs in place on contiguous int32. Nothing here touches a
device.
"""

from collections.abc import Sequence
from typing import NamedTuple, TypeAlias

import numpy as np
from numpy.typing import NDArray

from vllm_kvpool._copy import CopyPlan
from vllm_kvpool.device.layout import ObjectLayout, View

WORD_BYTES = 4  # operators move int32, which is what an NPU's AI cores index
MIN_ROW_BYTES = 32  # an index takes 8 bytes for each row

Indexes: TypeAlias = NDArray[np.int64]


class NoTables(ValueError):
    """The layout's runs are too short, or not aligned."""


class Table(NamedTuple):
    view: View  # any that lies in its allocation
    address: int
    num_rows: int
    row_bytes: int
    pattern: int  # its position in `Tables.patterns`
    start: int  # of one block's bytes in their sorted order, where this table's begin


class Pattern(NamedTuple):
    """Which rows a block has. As a rule, all layers have one pattern."""

    first_rows: Indexes  # those of block 0
    block_strides: Indexes  # for each of those, the rows from one block to the next


class _Runs(NamedTuple):
    """Contiguous parts of block 0, as parallel arrays."""

    addresses: Indexes
    sizes: Indexes
    block_strides: Indexes
    allocations: Indexes  # the address of each one's

    def select(self, which: Indexes | slice) -> "_Runs":
        return _Runs(*(values[which] for values in self))

    def cut(self, piece_bytes: int) -> "_Runs":
        counts = self.sizes // piece_bytes
        pieces = self.select(np.repeat(np.arange(len(counts)), counts))
        numbers = np.arange(counts.sum()) - np.repeat(counts.cumsum() - counts, counts)
        sizes = np.full_like(pieces.sizes, piece_bytes)
        return pieces._replace(addresses=pieces.addresses + numbers * piece_bytes, sizes=sizes)

    def joined(self) -> "_Runs":
        """With each run that continues the one before it made part of that."""
        has_gap = np.diff(self.addresses) != self.sizes[:-1]
        starts = np.flatnonzero([True, *(has_gap | (np.diff(self.block_strides) != 0))])
        return self.select(starts)._replace(sizes=np.add.reduceat(self.sizes, starts))


class Tables:
    """Of one layout's whole blocks. The constructor may raise `NoTables`."""

    def __init__(self, layout: ObjectLayout) -> None:
        self.tables: list[Table] = []
        self.patterns: list[Pattern] = []
        self._num_blocks = layout.num_blocks
        runs = _packed_runs(layout)
        self.block_bytes = int(runs.sizes.sum())
        self.piece_bytes = _common_unit(runs.sizes)
        pieces = runs.cut(self.piece_bytes)
        self._packed_positions = np.argsort(pieces.addresses, kind="stable")  # of sorted pieces
        pieces = pieces.select(self._packed_positions)
        _, starts, counts = np.unique(pieces.allocations, return_index=True, return_counts=True)
        # For each sorted piece, its table's first piece and number of pieces.
        self._starts, self._counts = np.repeat(starts, counts), np.repeat(counts, counts)
        views = {view.allocation.address: view for view in layout.views}
        for start, count in zip(starts.tolist(), counts.tolist(), strict=True):
            own = pieces.select(slice(start, start + count)).joined()
            self._add_table(views[own.allocations[0]], own, start * self.piece_bytes)

    def sorted_places(self, capacity: int) -> Indexes:
        """For each piece of so many packed blocks, its place in a sorted buffer for as many."""
        within_table = np.arange(len(self._starts)) - self._starts
        first_block = self._starts * capacity + within_table
        places = np.empty((capacity, len(first_block)), np.int64)
        places[:, self._packed_positions] = first_block + np.outer(range(capacity), self._counts)
        return places.ravel()

    def rows(self, block_ids: Sequence[int]) -> list[Indexes]:
        """The blocks' rows in each pattern. On an NPU, a row out of range would end the engine."""
        self.check(block_ids)
        return [(first + np.outer(block_ids, strides)).ravel() for first, strides in self.patterns]

    def check(self, block_ids: Sequence[int]) -> None:
        for block_id in block_ids:
            if not 0 <= block_id < self._num_blocks:
                raise ValueError(f"block {block_id} is not among the {self._num_blocks} blocks")

    def _add_table(self, view: View, runs: _Runs, start: int) -> None:
        """It reaches from the first block's first row to the last block's last."""
        address = int(runs.addresses[0])
        offsets = runs.addresses - address
        row_bytes = _common_unit(np.concatenate([offsets, runs.sizes, runs.block_strides]))
        if (address - view.allocation.address) % WORD_BYTES:
            raise NoTables(f"a tensor does not start on a multiple of {WORD_BYTES} bytes")
        rows = runs.cut(row_bytes)
        pattern = Pattern((rows.addresses - address) // row_bytes, rows.block_strides // row_bytes)
        last_rows = pattern.first_rows + (self._num_blocks - 1) * pattern.block_strides
        num_rows = int(last_rows.max()) + 1
        self.tables.append(Table(view, address, num_rows, row_bytes, self._number(pattern), start))

    def _number(self, pattern: Pattern) -> int:
        for number, known in enumerate(self.patterns):
            if np.array_equal(known, pattern):
                return number
        self.patterns.append(pattern)
        return len(self.patterns) - 1


def _packed_runs(layout: ObjectLayout) -> _Runs:
    """In the order of a block's payloads."""
    num_shards = len(layout.placement.local_shards)
    runs = []
    for shard in range(num_shards):
        for view in layout.views:
            plan = CopyPlan([view.regions(shard, num_shards)], layout.num_blocks)
            (own_runs,) = plan.runs(0, layout.block_size)
            block_stride = view.kernel_blocks * view.kernel_stride
            runs += [(*run, block_stride, view.allocation.address) for run in own_runs]
    return _Runs(*np.array(runs, np.int64).T)


def _common_unit(lengths: Indexes) -> int:
    unit = int(np.gcd.reduce(lengths))
    if unit < MIN_ROW_BYTES or unit % WORD_BYTES:
        raise NoTables(f"a block's runs have only {unit} bytes in common")
    return unit
