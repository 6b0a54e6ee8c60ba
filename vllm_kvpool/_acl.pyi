"""Copies between an Ascend NPU and pinned host memory. Calls into ACL release the GIL.

An ACL error raises RuntimeError with the call and its code. Bad bounds raise ValueError.
"""

from collections.abc import Sequence

LIBRARIES: list[str]  # where CANN keeps its runtime, newest first

class Runtime:
    """The first of `libraries` that dlopen finds with ACL's functions. Touches no device yet."""

    def __init__(self, libraries: Sequence[str], device: int) -> None: ...
    @property
    def name(self) -> str: ...
    @property
    def batches(self) -> bool:
        """Whether the library has batched copies, and the chip has not yet refused one."""

    def allocate(self, size: int) -> int:
        """The address of new pinned host memory."""

    def free(self, address: int) -> None: ...

class Runs:
    """Where a block lies in device memory: `(address in block 0, block stride, size)` for each
    contiguous run. In a buffer the runs follow each other."""

    def __init__(self, runs: Sequence[tuple[int, int, int]], num_blocks: int) -> None: ...
    @property
    def size(self) -> int:
        """A block's bytes."""

class Stream:
    """For one thread. Each call moves whole blocks, one pinned buffer each, in batches where
    CANN has them. Whether it returns or raises, no copy is left that could still land."""

    def __init__(self, runtime: Runtime, timeout_ms: int) -> None: ...
    def to_host(self, runs: Runs, blocks: Sequence[int], buffers: Sequence[memoryview]) -> None: ...
    def to_device(
        self, runs: Runs, blocks: Sequence[int], buffers: Sequence[memoryview]
    ) -> None: ...
