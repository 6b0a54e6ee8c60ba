"""A mover's copies between KV and its buffers, with no store behind them, for the self-test."""

from collections.abc import Sequence
from typing import NamedTuple

from vllm_kvpool.memory.device import Device
from vllm_kvpool.memory.layout import ObjectLayout

READ_BYTES = 1 << 20  # of a device buffer at once, since a thread keeps the memory that it reads to


class HostPath(NamedTuple):
    """Moves the first `num_tokens` of a block through `buffers`, one for each of its objects."""

    device: Device
    layout: ObjectLayout
    num_tokens: int
    buffers: Sequence[memoryview]

    def save(self, block_id: int) -> Sequence[memoryview]:
        """Returns what the buffers then hold, in memory that the host can read."""
        seeds = [0] * len(self.buffers)
        self.device.gather(self.layout, [block_id], [self.num_tokens], self.buffers, seeds)
        return self.buffers

    def load(self, block_id: int) -> None:
        seeds = [0] * len(self.buffers)
        self.device.scatter(self.layout, [block_id], [self.num_tokens], self.buffers, seeds)


class DevicePath(HostPath):
    """The same, with one buffer in device memory."""

    def save(self, block_id: int) -> Sequence[memoryview]:
        self.device.pack(self.layout, [block_id], [self.num_tokens], self.buffers)
        (buffer,) = self.buffers
        parts = (buffer[at : at + READ_BYTES] for at in range(0, len(buffer), READ_BYTES))
        return [memoryview(b"".join(self.device.read([part]) for part in parts))]

    def load(self, block_id: int) -> None:
        self.device.unpack(self.layout, [block_id], [self.num_tokens], self.buffers)
