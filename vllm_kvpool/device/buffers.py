"""The pool of buffers through which objects pass on their way to and from a store.

A store call can outlive the job that began it, and touch its buffer late. So memory is used again
only when both of these hold:

- Its owner has released it, and every store call that borrowed it has returned.
- If a store answered ABANDONED for it, it has left quarantine. That takes `QUARANTINE_S` from
  the end of the store's backlog, and lasts for as long as the backend keeps a view of the memory.
"""

import ctypes
import math
import weakref
from collections.abc import Iterable
from typing import Any, NamedTuple

from vllm_kvpool import runtime
from vllm_kvpool.backends.base import Span, address_of

DEFAULT_POOL_BYTES = 256 << 20
MIN_SLOTS = 4  # a staging slot is the room for one chunk in the buffer pool
ALIGNMENT_BYTES = 64
QUARANTINE_S = 20.0
SAVES_SHARE = 0.5  # of a pool, so that puts that hang leave the rest to loads


def aligned(num_bytes: int) -> int:
    """The room that a buffer of this size takes in a lease."""
    return num_bytes + -num_bytes % ALIGNMENT_BYTES


def carve(memory: memoryview, sizes: Iterable[int]) -> list[memoryview]:
    """Consecutive aligned buffers of these sizes in bytes."""
    buffers = []
    offset = 0
    for size in sizes:
        buffers.append(memory[offset : offset + size])
        offset += aligned(size)
    return buffers


class _Extent(NamedTuple):
    """A half-open range of a pool's memory, as offsets in bytes."""

    start: int
    end: int


class _Claim:
    """Who keeps an extent out of use. Its pool's `_changed` guards it."""

    def __init__(self, num_bytes: int, for_save: bool) -> None:
        self.num_bytes = num_bytes
        self.for_save = for_save
        self.is_owned = True
        self.due_at = -math.inf  # when the calls that borrow it should have returned


class _Quarantined(NamedTuple):
    extent: _Extent
    until: float  # on the monotonic clock
    views: "weakref.ref[Any]"  # dead once no view of the memory is left


class BufferPool:
    """Leases out parts of one allocation. Safe on any thread.

    The lowest free range goes out first, so the same memory is used again while it is in cache.
    Waiters are served in their order of arrival. Memory is stuck if only a quarantine or an overdue
    call keeps it.
    """

    def __init__(self, memory: memoryview) -> None:
        self.span = Span(address_of(memory), len(memory))
        self._memory = memory
        self._changed = runtime.condition()
        # Guarded by `_changed`:
        self._taken: dict[_Extent, _Claim] = {}  # leased or in quarantine
        self._quarantine: list[_Quarantined] = []
        self._waiters: list[_Claim] = []  # in their order of arrival

    def take(
        self, num_bytes: int, timeout_s: float = 0.0, *, for_save: bool = False
    ) -> "Lease | None":
        """None if there is no room in time. Never waits for memory that is stuck."""
        claim = _Claim(num_bytes, for_save)
        with self._changed:
            self._end_quarantines()
            self._waiters.append(claim)
            try:
                start = self._room_in_turn(claim)
                if start is None and timeout_s > 0:
                    self._changed.wait_for(
                        lambda: self._room_in_turn(claim) is not None or self._is_hopeless(claim),
                        timeout_s,
                    )
                    start = self._room_in_turn(claim)
            finally:
                self._waiters.remove(claim)
                if self._waiters:
                    self._changed.notify_all()
            if start is None:
                return None
            extent = _Extent(start, start + num_bytes)
            self._taken[extent] = claim
        # Every view of the lease keeps this array alive, which is how the quarantine sees them.
        array = (ctypes.c_ubyte * num_bytes).from_buffer(self._memory, start)
        return Lease(self, extent, memoryview(array).cast("B"))

    @property
    def taken_bytes(self) -> int:
        """The memory that is leased or in quarantine."""
        with self._changed:
            self._end_quarantines()
            return sum(end - start for start, end in self._taken)

    def is_exhausted(self, num_bytes: int, *, for_save: bool = False) -> bool:
        """Whether stuck memory alone leaves no room for such a lease."""
        with self._changed:
            self._end_quarantines()
            return self._is_hopeless(_Claim(num_bytes, for_save))

    # The callers of the methods below hold `_changed`.

    def _room_in_turn(self, claim: _Claim) -> int | None:
        """A save that waits for the saves' share, and not for memory, holds up nobody."""
        for waiter in self._waiters:
            if self._is_within_share(waiter, self._taken):
                return self._find_room(claim.num_bytes, self._taken) if waiter is claim else None
        return None

    def _is_hopeless(self, claim: _Claim) -> bool:
        now = runtime.now()
        stuck = {
            extent: other
            for extent, other in self._taken.items()
            if not other.is_owned and other.due_at <= now
        }
        has_room = self._find_room(claim.num_bytes, stuck) is not None
        return not (has_room and self._is_within_share(claim, stuck))

    def _is_within_share(self, claim: _Claim, taken: dict[_Extent, _Claim]) -> bool:
        if not claim.for_save:
            return True
        saves_bytes = sum(other.num_bytes for other in taken.values() if other.for_save)
        return not saves_bytes or saves_bytes + claim.num_bytes <= SAVES_SHARE * self.span.size

    def _find_room(self, num_bytes: int, taken: Iterable[_Extent]) -> int | None:
        start = 0
        for extent in sorted(taken):
            if extent.start - start >= num_bytes:
                break
            start = extent.end
        return start if start + num_bytes <= self.span.size else None

    def _end_quarantines(self) -> None:
        for entry in self._quarantine.copy():
            if entry.until < runtime.now() and entry.views() is None:
                self._quarantine.remove(entry)
                del self._taken[entry.extent]
                self._changed.notify_all()


class Lease:
    """Memory from a pool. Its owner calls `release` once, and store calls borrow it meanwhile."""

    def __init__(self, pool: BufferPool, extent: _Extent, memory: memoryview) -> None:
        self.share = (extent.end - extent.start) / pool.span.size  # of the pool
        self._pool = pool
        self._extent = extent
        # Guarded by the pool's `_changed`:
        self._memory = memory
        self._num_users = 1  # the owner, and each store call that has not returned
        self._quarantine_until: float | None = None

    def carve(self, sizes: Iterable[int]) -> list[memoryview]:
        """`carve`, from the start of the lease. Only the owner calls it."""
        return carve(self._memory, sizes)

    def release(self) -> None:
        """The owner is done with the memory."""
        with self._pool._changed:
            self._pool._taken[self._extent].is_owned = False
            self._drop_user()

    def begin_call(self, due_at: float = -math.inf) -> None:
        """A store call borrows the memory until `end_call`, which should come by `due_at`."""
        with self._pool._changed:
            self._pool._taken[self._extent].due_at = due_at
            self._num_users += 1

    def end_call(self, *, abandoned: bool, backlog_s: float = 0.0) -> None:
        """The call has returned, or will never run. `abandoned`: the store may still touch it."""
        with self._pool._changed:
            self._pool._taken[self._extent].due_at = -math.inf
            if abandoned:
                self._quarantine_until = runtime.now() + backlog_s + QUARANTINE_S
            self._drop_user()

    def _drop_user(self) -> None:
        pool = self._pool
        self._num_users -= 1
        if self._num_users == 0:
            if self._quarantine_until is None:
                del pool._taken[self._extent]
            else:
                views = weakref.ref(self._memory.obj)
                pool._quarantine.append(_Quarantined(self._extent, self._quarantine_until, views))
            del self._memory
        pool._changed.notify_all()
