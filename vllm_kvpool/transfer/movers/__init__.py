"""What the runner asks of a way to move chunks. There are four:

staged.py          through buffers in host memory, with checksums
borrowed.py        the same objects, straight to and from memory that the store lends
device_buffers.py  through buffers in device memory, with checksums (checked_copies.py)
zero_copy.py       the store reads and writes KV itself, and nothing is checked

paths.py has their copies alone, for the self-test.
"""

from collections.abc import Callable, Generator, Iterable
from contextlib import AbstractContextManager
from typing import Protocol

from vllm_kvpool.backends.base import Outcome
from vllm_kvpool.memory.layout import ObjectLayout
from vllm_kvpool.transfer.chunks import Chunk
from vllm_kvpool.transfer.movers.paths import CopyPath

# Each chunk that was tried, in order, with an outcome for each of its pending keys. A mover may
# give a chunk in several parts.
Moves = Generator[tuple[Chunk, list[Outcome]], None, None]


class Mover(Protocol):
    """Moves chunks between KV memory and the store. Several jobs may use one mover at once.

    No chunk starts after the deadline, which is on the monotonic clock.
    """

    def load(self, chunks: Iterable[Chunk], deadline: float) -> Moves: ...

    def save(self, chunks: Iterable[Chunk], deadline: float) -> Moves: ...

    def after_last_touch(self, job_id: int, then: Callable[[], None]) -> None:
        """The job has closed its moves. Call `then` once nothing can touch its blocks."""

    def blocks_per_chunk(self, layout: ObjectLayout) -> int:
        """The most blocks that `load` and `save` take in one chunk."""

    def test_path(self, layout: ObjectLayout, num_tokens: int) -> AbstractContextManager[CopyPath]:
        """Lends its buffers to the self-test. No job has started yet."""

    def register_memory(self) -> None:
        """Tell the backend, once it has connected, which memory it will read and write."""

    def sleep(self) -> None:
        """The engine is about to give up its KV memory. No job is running."""

    def wake(self) -> None:
        """The engine has its KV memory again."""

    def describe(self) -> str:
        """How objects move, for the start-up line."""
