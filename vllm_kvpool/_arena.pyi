"""Objects under keys in one file of shared memory, for the `memory` backend.

Only the calls with a `timeout_s` take the arena's lock. They release the GIL, and raise
TimeoutError if the lock does not come in time. No other call waits for another process.
They also repair the damage that they meet, and raise OSError only if it keeps coming back.
"""

from collections.abc import Sequence

VERSION: int  # of the layout
ALIGNMENT_BYTES: int  # of each object. A capacity is a multiple of it
FOREVER_NS: int  # the `used_ns` of an object that is never evicted

# In place of a record. All are negative.
ABSENT: int
NEEDLESS: int  # the key is stored, or this object would be the one to evict
NO_ROOM: int

def file_bytes(capacity: int) -> int:
    """The size of an arena with room for so many bytes of objects."""

def format(file: int, capacity: int) -> None:
    """Make an arena of a file that has `file_bytes(capacity)` allocated zeros."""

def capacity_of(file: int) -> int:
    """0 unless the file is a whole arena of this version, with all of its pages allocated."""

class Arena:
    """Keeps the file open and mapped for as long as it lives. Safe on any thread.

    The bytes of an object that is held stay where they are, even if it is removed.
    """

    def __init__(self, file: int) -> None: ...
    @property
    def address(self) -> int:
        """Of the room for objects, from which offsets count."""

    @property
    def capacity(self) -> int: ...
    @property
    def end_record(self) -> int:
        """All objects so far have records before this one."""

    @property
    def num_records(self) -> int: ...
    @property
    def used_bytes(self) -> int:
        """The room that is taken, by the writers' own count."""

    @property
    def num_repairs(self) -> int:
        """How often this process has found the index damaged, and had it built anew."""

    @property
    def evicted_bytes(self) -> int:
        """Of the stored objects that `reserve` has evicted through this instance."""

    def populate(self) -> None:
        """Fill this process's page tables, with the GIL released."""

    def close_after_fork(self) -> None:
        """The only call that the child of a fork may make."""

    def exists(self, keys: Sequence[str]) -> list[bool]: ...
    def touch(self, keys: Sequence[str], used_ns: Sequence[int]) -> None: ...
    def hold(self, keys: Sequence[str]) -> list[tuple[int, int, int]]:
        """Each object's record, offset and size. It is held until `release`."""

    def reserve(
        self,
        keys: Sequence[str],
        sizes: Sequence[int],
        used_ns: Sequence[int],
        timeout_s: float,
        share: float | None = None,
    ) -> list[tuple[int, int, int]]:
        """As `hold`, for new objects, which nobody sees before `publish`. Evicts for them.

        `share` is the option `salt_share`; see backends/shares.py.
        """

    def publish(self, records: Sequence[int]) -> None: ...
    def release(self, records: Sequence[int]) -> None: ...
    def remove(self, keys: Sequence[str], timeout_s: float) -> int:
        """Zeroes the objects that nobody holds, and counts the keys that were stored."""

    def leftovers(self) -> list[tuple[int, int, int]]:
        """The record, offset and hash of each room that is not free and has no stored object."""

    def wipe_leftovers(self, timeout_s: float) -> None:
        """Zero and free those of the `leftovers` that nobody holds any more."""

    def audit(self, first_record: int, end_record: int, timeout_s: float) -> None:
        """Repair these records. An object that its key no longer finds joins the `leftovers`."""

    def wipe_gaps(self, timeout_s: float) -> bool:
        """Zero what eviction has freed until now, unless that room is among the `leftovers` again.

        False if it must be called again, since a writer has lost track of that room meanwhile.
        """

    def ages(self, keys: Sequence[str]) -> list[tuple[int, bool]]:
        """Each object's last use in ns and False, or its pin's end and True. 0 if it is absent."""

    def expiries(self, stems: Sequence[str]) -> list[int]:
        """The latest expiry that each stem is stored with, or ABSENT."""

    def expired(self, as_of_ms: int) -> list[str]:
        """The keys that have expired by then. Reads every record, with the GIL released."""

    def pin(
        self, keys: Sequence[str], until_ns: int, max_share: float, timeout_s: float
    ) -> list[int]:
        """0, ABSENT, or NO_ROOM if pins would take more than that share of the bytes or records."""

    def pass_pins(self, keys: Sequence[str], heirs: Sequence[str], timeout_s: float) -> None:
        """Move each key's pin, if it has one, to its heir, if that is stored."""

    def pinned_bytes(self, now_ns: int) -> int: ...
    def entries(self, first_record: int, end_record: int) -> list[tuple[str, int]]:
        """The key and size of each object in this range of records that its key finds."""
