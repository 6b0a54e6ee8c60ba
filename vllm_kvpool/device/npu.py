"""How bytes move between KV in an Ascend NPU's memory and buffers.

To and from the host, the device only ever copies whole blocks, in long runs. A block that is one
object is loaded straight from that object's buffer, and saved straight to memory that a store
lends. Any other copy passes through a bounce buffer, which no store sees, and where the host cuts a
block by head or token. Within the device, a tail is copied as its own runs.

A block costs a driver call for each run, so one or two for each layer. On A2 and A3, CANN 9.1.0
turns even a batched copy into one call for each run. operator_device.py avoids that.

Each thread that copies has an ACL context, which takes two of the 1,984 streams of an A2 or A3.
"""

import logging
import math
import platform
import threading
from collections import deque
from collections.abc import Callable, Generator, Iterable, Iterator, Sequence
from dataclasses import replace
from functools import cached_property, partial
from typing import Any, NamedTuple
from weakref import WeakKeyDictionary, finalize

import torch

from vllm_kvpool import _acl
from vllm_kvpool._copy import CopyPlan, checksum
from vllm_kvpool.backends.base import Span, address_of
from vllm_kvpool.device.device import Buffers, Device, Fence, T, cut_like, memory_at
from vllm_kvpool.device.layout import ObjectLayout
from vllm_kvpool.device.patterns import expect_bytes, pattern
from vllm_kvpool.device.task_queue import confirm_queue
from vllm_kvpool.errors import ConfigError
from vllm_kvpool.runtime import NEVER, DaemonPool, Future
from vllm_kvpool.sizes import format_size
from vllm_kvpool.versions import is_before

logger = logging.getLogger("vllm.kvpool")

BOUNCE_BYTES = 8 << 20  # for each thread that copies, or one block if that is more
MAX_COPYING_THREADS = 15  # for all of a rank's jobs at once. They start when they are needed
MAX_TIMEOUT_MS = 2**31 - 1  # ACL takes a 32-bit integer
REGION_ALIGNMENT_BYTES = 2 << 20  # of device memory that HCCS is to reach
MIN_SCRATCH_BYTES = 64 << 10
FIRST_KERNEL_THAT_PINS = "5.11"  # CANN's guide says that aclrtHostRegisterV2 misbehaves before it

# What `reserve` has set aside, by the NPU's index. The size leaves out the room for alignment.
_reserved: dict[int, Span] = {}


class _BlockCopy(NamedTuple):
    """One block of a batch of device copies."""

    block_id: int
    num_tokens: int
    objects: slice  # of the caller's buffers, seeds and checksums
    host_memory: memoryview  # what the device reads or writes
    copy_plan: CopyPlan | None  # between `host_memory` and the objects; None if it is the object


class _ThreadState(threading.local):
    """What each thread has for itself. Nothing is taken from ACL before its first use."""

    def __init__(self, runtime: _acl.Runtime, timeout_ms: int) -> None:
        self.stream = _acl.Stream(runtime, timeout_ms)
        self.bounce = memoryview(b"")
        self.scratch = memoryview(b"")  # for `read` and `write`
        # For each layout, the plan of each slot of `bounce`.
        self.copy_plans = WeakKeyDictionary[ObjectLayout, dict[int, CopyPlan]]()


class NpuDevice(Device):
    """Copies KV through ACL, on a stream for each thread, and never on the model's stream."""

    chunk_bytes = 36 << 20  # the link moves less in the time that Python takes for a chunk
    lent_chunk_bytes = chunk_bytes
    copies_at_once = 3  # one crosses the link, and two cores check as fast as it brings them

    def __init__(self, index: int, timeout_s: float) -> None:
        self.npu: int = index
        try:
            self._runtime = _acl.Runtime(_acl.LIBRARIES, index)
        except RuntimeError as error:
            raise ConfigError(
                f"CANN's runtime was not found ({error}); source the toolkit's set_env.sh"
            ) from None
        timeout_ms = min(math.ceil(timeout_s * 1000), MAX_TIMEOUT_MS)
        self._thread = _ThreadState(self._runtime, timeout_ms)
        self._runs = WeakKeyDictionary[ObjectLayout, dict[int, _acl.Runs]]()  # by count of tokens
        enter_thread = partial(torch.npu.set_device, index)
        self._copy_threads = DaemonPool("copy", MAX_COPYING_THREADS, enter_thread)
        finalize(self, self._copy_threads.close).atexit = False

    def enter_thread(self) -> None:
        torch.npu.set_device(self.npu)

    def allocate(self, num_bytes: int) -> memoryview:
        try:
            address = self._runtime.allocate(num_bytes)
        except RuntimeError as error:
            raise ConfigError(
                f"{num_bytes} bytes of host memory could not be pinned ({error}); "
                "lower staging_size"
            ) from None
        return memory_at(address, num_bytes)

    def free(self, memory: memoryview) -> None:
        self._runtime.free(address_of(memory))

    def page_lock(self, memory: memoryview) -> None:
        release = platform.release()
        if is_before(release, FIRST_KERNEL_THAT_PINS):
            raise RuntimeError(f"CANN cannot pin mapped memory on Linux {release}")
        self._runtime.pin(address_of(memory), len(memory))
        finalize(self, _unpin, self._runtime, memory).atexit = False

    def check_reach(self, memory: memoryview) -> None:
        # A driver that cannot pin a mapping may say that it has.
        on_device = memory_at(self._runtime.allocate_on_device(len(memory)), len(memory))
        try:
            memory[:] = sent = pattern("to the device", len(memory))
            self._thread.stream.write([on_device], [memory])
            expect_bytes(self.read([on_device]), sent, "a copy from it")
            sent = pattern("from the device", len(memory))
            self.write([on_device], sent)
            self._thread.stream.read([memory], [on_device])
            expect_bytes(bytes(memory), sent, "a copy to it")
        finally:
            self._runtime.free_on_device(address_of(on_device))

    def fence(self) -> Fence:
        # torch_npu passes the record to ACL later, and ACL takes an event that is not yet
        # recorded for complete. So only torch_npu's own wait will do, never the raw handle.
        # It has no timeout, and polls without sleeping while the task queue is behind.
        event = torch.npu.Event()
        event.record()
        idle_stream = self._idle_stream

        def wait() -> None:
            event.synchronize()
            confirm_queue(idle_stream)

        return wait

    @cached_property
    def _idle_stream(self) -> Any:
        return torch.npu.Stream()

    def in_order(self, copies: Iterable[Callable[[], T]]) -> Generator[T, None, None]:
        running: deque[Future[T]] = deque()
        try:
            for copy in copies:
                running.append(self._copy_threads.call(copy))
                while running and (len(running) == self.copies_at_once or running[0].done()):
                    yield running.popleft().result()
            while running:
                yield running.popleft().result()
        finally:
            NEVER.wait_for(*running)

    def gather(
        self,
        layout: ObjectLayout,
        block_ids: Sequence[int],
        num_tokens: Sequence[int],
        buffers: Buffers,
        seeds: Sequence[int],
        are_lent: bool = False,
    ) -> list[int]:
        crcs = list(seeds)
        for batch in self._batches(layout, block_ids, num_tokens, buffers, straight=are_lent):
            self._thread.stream.to_host(self._runs_of(layout), *_ends(batch))
            for _, count, objects, host_memory, plan in batch:
                if plan:
                    crcs[objects] = plan.gather([0], [count], buffers[objects], seeds[objects])
                else:
                    crcs[objects] = [checksum(host_memory, seeds[objects.start])]
        return crcs

    def scatter(
        self,
        layout: ObjectLayout,
        block_ids: Sequence[int],
        num_tokens: Sequence[int],
        buffers: Buffers,
        seeds: Sequence[int],
        in_parallel: bool = False,
    ) -> list[int]:
        """On one thread in any case, since several chunks are copied at once."""
        crcs = list(seeds)
        for batch in self._batches(layout, block_ids, num_tokens, buffers, straight=True):
            for _, count, objects, _, plan in batch:
                if plan:
                    crcs[objects] = plan.scatter([0], [count], buffers[objects], seeds[objects])
            self._thread.stream.to_device(self._runs_of(layout), *_ends(batch))
            for _, _, objects, host_memory, plan in batch:
                if not plan:  # only now, so that it shows what was written before the copy ended
                    crcs[objects] = [checksum(host_memory, seeds[objects.start])]
        return crcs

    def zero(self, layout: ObjectLayout, block_ids: Sequence[int]) -> None:
        zeros, plan = self._bounce_slot(layout, 0)
        plan.zero([0])
        self._thread.stream.to_device(self._runs_of(layout), block_ids, [zeros] * len(block_ids))

    def reserve(self, num_bytes: int) -> None:
        # From ACL and not from torch, whose memory a sleeping engine may give up.
        held = _reserved.get(self.npu)
        if held and held.size >= num_bytes:
            return
        if held:
            self._runtime.free_on_device(_reserved.pop(self.npu).address)
        try:
            address = self._runtime.allocate_on_device(num_bytes + REGION_ALIGNMENT_BYTES)
        except RuntimeError as error:
            raise ConfigError(
                f"the NPU has no {format_size(num_bytes)} free for the pool's buffers ({error}); "
                "lower staging_size, --gpu-memory-utilization or --kv-cache-memory-bytes"
            ) from None
        _reserved[self.npu] = Span(address, num_bytes)

    def allocate_on_device(self, num_bytes: int) -> memoryview:
        reserved_bytes = _reserved[self.npu].size if self.npu in _reserved else 0
        if reserved_bytes < num_bytes:
            logger.warning(
                "kvpool takes %s of NPU memory that vLLM did not count when it sized the KV cache. "
                "To have it counted, let the kvpool plugin load and set staging_size to %d",
                format_size(num_bytes - reserved_bytes),
                num_bytes,
            )
            self.reserve(num_bytes)
        address = _reserved.pop(self.npu).address
        return memory_at(address + -address % REGION_ALIGNMENT_BYTES, num_bytes)

    def pack(
        self,
        layout: ObjectLayout,
        block_ids: Sequence[int],
        num_tokens: Sequence[int],
        buffers: Sequence[memoryview],
    ) -> None:
        self._copy_on_device(self._thread.stream.pack, layout, block_ids, num_tokens, buffers)

    def unpack(
        self,
        layout: ObjectLayout,
        block_ids: Sequence[int],
        num_tokens: Sequence[int],
        buffers: Sequence[memoryview],
    ) -> None:
        self._copy_on_device(self._thread.stream.unpack, layout, block_ids, num_tokens, buffers)

    def copy(self, buffers: Sequence[memoryview], sources: Sequence[memoryview]) -> None:
        self._thread.stream.copy(buffers, sources)

    def mirror(self, buffer: memoryview) -> memoryview:
        on_host = self._bounce(len(buffer))[: len(buffer)]
        self._thread.stream.read([on_host], [buffer])
        return on_host

    def read(self, buffers: Sequence[memoryview]) -> bytes:
        scratch = self._scratch(sum(map(len, buffers)))
        self._thread.stream.read(cut_like(scratch, buffers), buffers)
        return bytes(scratch)

    def write(self, buffers: Sequence[memoryview], data: bytes) -> None:
        scratch = self._scratch(len(data))
        scratch[:] = data
        self._thread.stream.write(buffers, cut_like(scratch, buffers))

    def _copy_on_device(
        self,
        copy: Callable[[_acl.Runs, Sequence[int], Sequence[memoryview]], None],
        layout: ObjectLayout,
        block_ids: Sequence[int],
        num_tokens: Sequence[int],
        buffers: Sequence[memoryview],
    ) -> None:
        """One call for the whole blocks, and one for a tail."""
        for count in set(num_tokens):
            alike = [i for i, each in enumerate(num_tokens) if each == count]
            runs = self._runs_of(layout, count)
            copy(runs, [block_ids[i] for i in alike], [buffers[i] for i in alike])

    def _scratch(self, num_bytes: int) -> memoryview:
        """Pinned memory of this thread's, which the next call uses again."""
        thread = self._thread
        if len(thread.scratch) < num_bytes:
            outgrown = thread.scratch
            thread.scratch = self.allocate(max(MIN_SCRATCH_BYTES, 2 * num_bytes))
            if outgrown:
                self.free(outgrown)
        return thread.scratch[:num_bytes]

    def _batches(
        self,
        layout: ObjectLayout,
        block_ids: Sequence[int],
        num_tokens: Sequence[int],
        buffers: Buffers,
        *,
        straight: bool,
    ) -> Iterator[list[_BlockCopy]]:
        """The blocks that have a buffer, in as few batches as the bounce buffer allows.

        With `straight`, a block that is one object bypasses the bounce buffer.
        """
        per_block = len(layout.placement.local_shards)
        block_bytes = self._runs_of(layout).size
        batch: list[_BlockCopy] = []
        num_bounced = 0
        for i, (block_id, count) in enumerate(zip(block_ids, num_tokens, strict=True)):
            objects = slice(i * per_block, (i + 1) * per_block)
            given = [buffer for buffer in buffers[objects] if buffer is not None]
            if straight and given and per_block == 1 and len(given[0]) == block_bytes:
                batch.append(_BlockCopy(block_id, count, objects, given[0], None))
            elif given:
                if num_bounced == max(1, BOUNCE_BYTES // block_bytes):
                    yield batch
                    batch = []
                    num_bounced = 0
                host_memory, plan = self._bounce_slot(layout, num_bounced)
                batch.append(_BlockCopy(block_id, count, objects, host_memory, plan))
                num_bounced += 1
        yield batch

    def _bounce(self, min_bytes: int) -> memoryview:
        """This thread's bounce buffer, which is pinned."""
        thread = self._thread
        if len(thread.bounce) < min_bytes:
            outgrown = thread.bounce
            thread.bounce = self.allocate(max(BOUNCE_BYTES, min_bytes))
            thread.copy_plans.clear()
            if outgrown:
                self.free(outgrown)
        return thread.bounce

    def _bounce_slot(self, layout: ObjectLayout, slot: int) -> tuple[memoryview, CopyPlan]:
        """Room for one block in this thread's bounce buffer, and how to cut the block there."""
        block_bytes = self._runs_of(layout).size
        memory = self._bounce(block_bytes)[slot * block_bytes : (slot + 1) * block_bytes]
        plans = self._thread.copy_plans.setdefault(layout, {})
        if slot not in plans:
            plans[slot] = _packed(layout, address_of(memory)).copy_plan
        return memory, plans[slot]

    def _runs_of(self, layout: ObjectLayout, num_tokens: int | None = None) -> _acl.Runs:
        """The contiguous runs of device memory that make up a block, or its first tokens."""
        num_tokens = num_tokens or layout.block_size
        known = self._runs.setdefault(layout, {})
        if num_tokens not in known:
            runs = []
            for view in layout.views:
                block_stride = view.kernel_blocks * view.kernel_stride
                all_heads = CopyPlan([view.regions(0, 1)], layout.num_blocks)
                (first_block,) = all_heads.runs(0, num_tokens)
                runs += [(address, block_stride, size) for address, size in first_block]
            known[num_tokens] = _acl.Runs(runs, layout.num_blocks)
        return known[num_tokens]


def _unpin(runtime: _acl.Runtime, memory: memoryview) -> None:
    """Takes the view and not its address, so that the memory stays mapped while it is pinned."""
    runtime.unpin(address_of(memory))


def _ends(batch: Sequence[_BlockCopy]) -> tuple[list[int], list[memoryview]]:
    """The two ends of each copy: the block on the device, and the memory on the host."""
    return [copy.block_id for copy in batch], [copy.host_memory for copy in batch]


def _packed(layout: ObjectLayout, address: int) -> ObjectLayout:
    """One block of `layout` as the device leaves it at `address`: the same order, with no gaps."""
    views = []
    for view in layout.views:
        lengths = [axis.length for axis in view.axes]
        axes = [a._replace(stride=math.prod(lengths[i + 1 :])) for i, a in enumerate(view.axes)]
        memory = Span(address, view.kernel_blocks * math.prod(lengths))
        views.append(
            replace(view, memory=memory, kernel_stride=math.prod(lengths), axes=tuple(axes))
        )
        address += memory.size
    return replace(layout, num_blocks=1, views=tuple(views))
