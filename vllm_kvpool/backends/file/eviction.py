"""Holds a folder to its capacity across all of its writers, without ever scanning all of it.

The usage file counts the bytes in each bucket. Writers lock it to add or remove an object. To
evict, a writer scans the next few buckets, which are a fair sample of the pool, and lists their
oldest objects. Each scan also corrects those buckets' counts, so a wrong count heals by itself.
Nothing worse than a wrong count follows when two writers get past the lock together.

A scan holds the lock and reads at least one bucket, so past about two million objects its pause
grows with the pool. Files that are still being written are not counted, and can add `staging_size`
for each rank. On NFS, each object takes a few round trips under the lock, which bounds the rate of
saves across all hosts, and cached attributes can make the order up to a minute stale.
"""

import os
import threading
import time
from collections.abc import Iterable, Iterator
from contextlib import contextmanager, suppress
from typing import NamedTuple

from vllm_kvpool.backends.file.clock import NS_PER_S
from vllm_kvpool.backends.file.expiry import ExpiryIndex
from vllm_kvpool.backends.file.folder import BUCKETS, GONE, Folder
from vllm_kvpool.backends.file.lock import locked_usage_file
from vllm_kvpool.backends.file.pins import Pins
from vllm_kvpool.backends.file.reserve import Room
from vllm_kvpool.backends.file.shares import Claim, PastShare, Shares
from vllm_kvpool.backends.file.usage import UsageFile
from vllm_kvpool.backends.file.victims import Victims

_OBJECTS_PER_SCAN = 8192  # the order of eviction is exact in a smaller pool
_SCANNED_PER_VICTIM = 8
_MIN_VICTIMS = 64  # after a scan of the whole pool, so that a small pool is not scanned at each put
_AUDIT_EVERY_S = 60.0
_NEWEST_NS = 2**63 - 1
_PATIENCE_S = 1.0  # for one scan, and in one turn for shrinking a pool that is far too large


class Written(NamedTuple):
    """An object in its temporary file, not yet published."""

    path: str
    size: int
    used_ns: int
    has_mtime: bool  # False if the filesystem refused `used_ns` as the file's mtime, or rounded it


class Evictor:
    """Adds and removes a folder's objects, and evicts those with the earliest dates to make room.

    The methods that take a `UsageFile` must be called within `locked`, which gives one. `pins` is
    for use within it too.
    """

    def __init__(self, folder: Folder, salt_share: float | None = None) -> None:
        self._folder = folder
        self.expiry = ExpiryIndex(folder)
        self.pins = Pins(folder)
        self.evicted_bytes = 0  # by this writer
        self._only_pins_are_left = False  # by the latest scan, in this turn
        self._mutex = threading.Lock()
        self._victims = Victims(folder)
        self._shares = None if salt_share is None else Shares(folder, salt_share)
        self._audited_at = time.monotonic()
        self._turn_ends_at = 0.0  # when the lock's holder should let the others in

    def peek(self) -> UsageFile:
        """The usage file as it is now, read with no lock and no write access."""
        with suppress(OSError):
            fd = os.open(self._folder.usage_file, os.O_RDONLY | os.O_NONBLOCK)
            try:
                return UsageFile.read(fd)
            finally:
                os.close(fd)
        return UsageFile()

    @contextmanager
    def locked(self, coming: Iterable[tuple[str, int]] = ()) -> Iterator[UsageFile]:
        """Lock and read the usage file, and write it back at the end.

        `coming` has the keys and sizes of objects about to be added. They are counted on disk
        first, so that a writer killed here leaves too high a count and never too low a one.
        """
        with self._turn(must_shorten_pins=False) as fd:
            self._turn_ends_at = time.monotonic() + _PATIENCE_S
            usage = UsageFile.read(fd)
            with suppress(OSError):  # a full disk must not stop the eviction that cures it
                usage.write(fd, coming)
            try:
                yield usage
            finally:
                self._victims.save()
                if self._shares:
                    self._shares.save()
                self._only_pins_are_left = False
                try:
                    usage.write(fd)
                except OSError as error:
                    if error.errno not in GONE:
                        raise

    def forget_removed_pins(self) -> None:
        """So that the list of pins names no object that has been erased. Takes the lock itself."""
        if Pins(self._folder).has_dead_lines():
            with self._turn(must_shorten_pins=True):
                pass

    def audit(self, usage: UsageFile) -> None:
        """Find, now and then, what the counts have missed, since a pool with room never scans."""
        if usage.num_unscanned > 0:
            self._scan(usage)
        elif time.monotonic() > self._audited_at + _AUDIT_EVERY_S:
            age_s = (self._folder.clock.now_ns() - self._victims.scanned_ns) / NS_PER_S
            if abs(age_s) > _AUDIT_EVERY_S:  # else another writer has just scanned
                self._scan(usage)
            self._audited_at = time.monotonic()

    def admit(
        self, usage: UsageFile, key: str, written: Written, capacity: int, *, replace: bool
    ) -> None:
        """Make room for a written file and publish it, unless a sound copy is there already.

        One for which its tenant's share has no room is deleted, as if it were evicted at once.
        """
        if found := self._folder.find(key):
            if not replace and found.size == written.size and self._folder.may_read(key):
                self.expiry.add(key)
                self._folder.touch([key], [written.used_ns])
                os.unlink(written.path)
                return
            self.remove(usage, key)
        room = capacity - written.size
        claim = Claim(key, written.size, written.used_ns, capacity) if self._shares else None
        freed_bytes = 0
        try:
            while (
                usage.used_bytes > room and (freed := self._evict(usage, room, claim)) is not None
            ):
                freed_bytes += freed
                if freed_bytes >= 2 * written.size and time.monotonic() > self._turn_ends_at:
                    break  # the capacity was lowered a lot; later puts go on from here
        except PastShare:
            os.unlink(written.path)
            return
        self.expiry.add(key)
        self._folder.publish(written.path, key)
        usage.add(key, written.size)
        if not written.has_mtime:
            self._folder.redate({key: written.used_ns})
        self._victims.offer(written.used_ns, key)
        if self._shares:
            self._shares.add(key, written.size, written.used_ns)

    def free(self, usage: UsageFile, wanted: Room, for_key: str) -> Room:
        """Evict for the filesystem's sake, for one turn. Gives what is still wanted.

        Shares are then of what the pool holds, and `for_key` says whose save wants the room.
        """
        claim = Claim(for_key, wanted.num_bytes, _NEWEST_NS, usage.used_bytes)
        while wanted:
            try:
                evicted_bytes = self._evict(usage, -1, claim)
            except PastShare:  # the filesystem needs the room all the same
                evicted_bytes = self._evict_oldest(usage, -1)
            if evicted_bytes is None:
                break
            wanted = Room(wanted.num_bytes - evicted_bytes, wanted.num_files - 1)
            if time.monotonic() > self._turn_ends_at:
                break
        return wanted

    def remove(self, usage: UsageFile, key: str, used_ns: int | None = None) -> int | None:
        """The bytes freed, or None if the object is gone or its last use is not `used_ns`."""
        found = self._folder.find(key)
        if found and used_ns not in (None, found.used_ns):
            return None
        if found:
            self._folder.delete(found)
            usage.add(key, -found.size)
            if self._shares:
                self._shares.discard(key, found.size)
        self.expiry.discard(key)
        self.pins.discard(key)
        return found.size if found else None

    @contextmanager
    def _turn(self, *, must_shorten_pins: bool) -> Iterator[int]:
        with self._mutex:
            self.pins.prepare(must_shorten=must_shorten_pins)
            with locked_usage_file(self._folder) as fd, self.pins.turn():
                yield fd

    def _evict(self, usage: UsageFile, above: int, claim: Claim | None) -> int | None:
        """The bytes freed. None if the pool is empty, or holds no more than `above` bytes."""
        if self._shares and claim:
            for used_ns, key in self._shares.victims(claim, lambda: self._scan(usage)):
                if key not in self.pins:
                    with suppress(PermissionError):
                        if (evicted_bytes := self.remove(usage, key, used_ns)) is not None:
                            self.evicted_bytes += evicted_bytes
                            return evicted_bytes
        return self._evict_oldest(usage, above)

    def _evict_oldest(self, usage: UsageFile, above: int) -> int | None:
        if self._folder.clock.is_ahead(self._victims.scanned_ns):  # the clock has been put back
            self._victims.replace([], 0)
        refusal = None
        for num_scans in range(BUCKETS):
            while victim := self._victims.take():
                used_ns, key = victim
                if self.pins.is_for_good(key) or (
                    key in self.pins and not self._only_pins_are_left
                ):
                    continue
                try:
                    if (evicted_bytes := self.remove(usage, key, used_ns)) is not None:
                        self.evicted_bytes += evicted_bytes
                        return evicted_bytes
                except PermissionError as error:  # one such object must not stop all saves
                    refusal = error
            if refusal and num_scans:
                raise refusal
            if not self._scan(usage) or usage.used_bytes <= above:
                break
        return None

    def _scan(self, usage: UsageFile) -> bool:
        """Recount the next buckets, and list their oldest objects. False if there are none."""
        folder = self._folder
        folder.clock.compare()
        folder.remove_orphans()
        deadline = time.monotonic() + _PATIENCE_S
        sample: list[tuple[int, str]] = []
        min_victims = _MIN_VICTIMS
        sizes: list[tuple[str, int]] = []  # for the census
        num_buckets = 0
        while num_buckets < BUCKETS:
            num_buckets += 1
            found = []
            with suppress(PermissionError):  # a bucket that is closed to this user keeps its count
                found = folder.scan(usage.next_bucket)
                usage.bucket_bytes[usage.next_bucket] = sum(size for _, _, size in found)
            if self._shares:
                sizes += [(key, size) for _, key, size in found]
            sample += [(used_ns, key) for used_ns, key, _ in found]
            usage.next_bucket = (usage.next_bucket + 1) % BUCKETS
            usage.num_unscanned = max(0, usage.num_unscanned - 1)
            if len(sample) + len(found) > _OBJECTS_PER_SCAN or (
                sample and time.monotonic() > deadline
            ):
                min_victims = 1
                break
        if corrected := folder.clock.corrections(sample):
            folder.redate(corrected)
        dated = sorted((corrected.get(key, used_ns), key) for used_ns, key in sample)
        unpinned = [victim for victim in dated if victim[1] not in self.pins]
        self._only_pins_are_left = not unpinned
        if self._shares:
            self._shares.take_census(sizes, unpinned, BUCKETS / num_buckets)
        dated = unpinned or [victim for victim in dated if not self.pins.is_for_good(victim[1])]
        num_victims = max(min_victims, len(sample) // _SCANNED_PER_VICTIM)
        self._victims.replace(dated[:num_victims], folder.clock.now_ns())
        self._audited_at = time.monotonic()
        return bool(dated)
