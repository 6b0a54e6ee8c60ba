"""The `file` backend's calls."""

import errno
import logging
import os
import shutil
import time
from collections.abc import Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager, suppress
from itertools import islice

from vllm_kvpool import _files
from vllm_kvpool.backends._paths import (
    check_usable,
    nearest_existing,
)
from vllm_kvpool.backends.base import Backend, Context, Entry
from vllm_kvpool.backends.expiry import expiring_key
from vllm_kvpool.backends.file.capacity import Capacity
from vllm_kvpool.backends.file.eviction import Evictor, Written
from vllm_kvpool.backends.file.expiry import Unreadable
from vllm_kvpool.backends.file.folder import BUCKETS, GONE, Folder
from vllm_kvpool.backends.file.leftovers import Strays, describe_trash
from vllm_kvpool.backends.file.options import FileOptions, default_root
from vllm_kvpool.backends.file.pins import Pins
from vllm_kvpool.backends.file.reserve import Reserve, Room
from vllm_kvpool.backends.file.usage import UsageFile
from vllm_kvpool.backends.optional import MARK_PREFIX, DatedEntry, Usage
from vllm_kvpool.backends.outcome import Outcome
from vllm_kvpool.runtime import SYSTEM, Periodic
from vllm_kvpool.sizes import format_size

logger = logging.getLogger("vllm.kvpool")

_NO_SPACE = (errno.ENOSPC, errno.EDQUOT)
_READ_ONLY = (errno.EROFS, errno.EACCES, errno.EPERM)
_TRIES_ON_A_FULL_DISK = 4  # another writer may take the room that this one has made
# What reading gives for a bad sector, a closed file, a folder, a FIFO, a socket or a bad link.
_UNREADABLE = (
    *(errno.EIO, errno.EBADMSG, errno.EUCLEAN, errno.ENODATA, errno.EACCES, errno.EPERM),
    *(errno.EISDIR, errno.ESPIPE, errno.ENXIO, errno.ELOOP, errno.ENOTDIR),
)
_MAX_DAMAGED_KEYS = 4096  # that are remembered
_WATCH_EVERY_S = 1.0
_REMOVALS_PER_TURN = 128  # so that writers get the lock in between


class FileBackend(Backend):
    """Keeps objects as files under `fs_storage_path`, within `fs_capacity`."""

    option_names = frozenset(FileOptions.model_fields)
    keeps_expiry = True
    keeps_pins = True

    def __init__(self, context: Context) -> None:
        super().__init__(context)
        options = FileOptions.read(context.options)
        self.root, self.warnings = options.fs_storage_path or default_root()
        self.asked_bytes = options.fs_capacity
        self._folder = Folder(self.root, context.transfer_timeout_s)
        self._evictor = Evictor(self._folder, options.salt_share if context.serving else None)
        self._strays = Strays(self._folder)
        self._trash = ""  # for `what_stays`
        self._reserve = Reserve(self.root)
        self._capacity = Capacity(self.asked_bytes, may_resize=context.serving)
        self._limit_note = ""  # for `describe`, if the filesystem cannot hold the capacity
        self._temporaries: set[str] = set()
        self._damaged: set[str] = set()  # keys that a read found so, until they are replaced
        self._watcher: Periodic | None = None

    def describe(self) -> str:
        limit_bytes = self._capacity.limit_bytes()
        limit = f", up to {format_size(limit_bytes)}" if limit_bytes else ""
        return f"file in {self.root}{limit}{self._limit_note}"

    def check_host(self) -> None:
        check_usable("fs_storage_path", self.root)

    def connect(self) -> None:
        self.check_host()
        nearest = nearest_existing(self.root)
        self._folder.inspect()
        found = self._evictor.peek()
        self._capacity.choose_default(os.statvfs(nearest), found.used_bytes)
        if (shrinking := self._capacity.warning(found)) and shrinking not in self.warnings:
            self.warnings.append(shrinking)
        if self.context.serving:  # `kvpool` changes nothing by looking
            while self.warnings:
                logger.warning("kvpool: %s", self.warnings.pop(0))
            self._join()
        self.keeps_expiry = self.keeps_expiry and self._evictor.expiry.can_be_kept()
        self._trash = describe_trash(str(nearest_existing(self._folder.tmp)))
        usage = self._evictor.peek()
        self._capacity.follow(usage)
        disk = os.statvfs(nearest)
        reserve_bytes = self._reserve.size_bytes(disk)
        room_bytes = max(0, usage.used_bytes + disk.f_bavail * disk.f_frsize - reserve_bytes)
        if disk.f_blocks and room_bytes < self._capacity.limit_bytes():
            self._limit_note = (
                f" (only {format_size(room_bytes)} fit, since the pool leaves "
                f"{format_size(reserve_bytes)} of the filesystem free)"
            )

    def exists(self, keys: Sequence[str]) -> list[Outcome]:
        results = _files.exists(list(map(self._folder.path, keys)))
        return [self._lookup_failure(-result) if result else Outcome.OK for result in results]

    def get(self, keys: Sequence[str], into: Sequence[memoryview]) -> list[Outcome]:
        results = _files.read(list(map(self._folder.path, keys)), into)
        outcomes = []
        for key, result, buffer in zip(keys, results, into, strict=True):
            if result < 0:
                outcomes.append(self._read_failure(key, -result))
            else:
                outcomes.append(Outcome.OK if result == len(buffer) else Outcome.DAMAGED)
        if self._damaged:  # another process may have replaced them
            self._damaged.difference_update(
                key for key, result in zip(keys, results, strict=True) if result >= 0
            )
        return outcomes

    def put(
        self, keys: Sequence[str], values: Sequence[memoryview], used_ns: Sequence[int]
    ) -> list[Outcome]:
        """Each try writes what is left, and then evicts for what a full disk refused."""
        outcomes = dict.fromkeys(keys, Outcome.FULL)
        if not self._capacity.is_own:
            self._capacity.follow(self._evictor.peek())
        pending = {}
        for key, value, used in zip(keys, values, self._folder.clock.convert(used_ns), strict=True):
            if len(value) <= self._capacity.limit_bytes():
                pending[key] = (value, used)
            else:
                self.last_error = f"an object of {format_size(len(value))} exceeds fs_capacity"
        for tries_left in reversed(range(_TRIES_ON_A_FULL_DISK if pending else 0)):
            try:
                self._folder.prepare_to_write()
                if not self._keep_reserve(_room_for(pending), keys[0]):
                    self._explain_reserve()
                    break
                errors = self._store(pending)
            except OSError as error:
                errors = dict.fromkeys(pending, error.errno or errno.EIO)
            for key in pending:
                outcomes[key] = self._write_failure(errors[key]) if errors[key] else Outcome.OK
            pending = {key: item for key, item in pending.items() if errors[key] in _NO_SPACE}
            if not pending or tries_left == 0 or not self._free(_room_for(pending), keys[0]):
                break
        return list(outcomes.values())

    def touch(self, keys: Sequence[str], used_ns: Sequence[int]) -> list[Outcome]:
        outcomes = [Outcome.OK] * len(keys)
        if self._damaged:
            sound = [index for index, key in enumerate(keys) if key not in self._damaged]
            keys, used_ns = [keys[index] for index in sound], [used_ns[index] for index in sound]
        self._folder.touch(keys, self._folder.clock.convert(used_ns))
        return outcomes

    def remove(self, keys: Sequence[str]) -> list[Outcome]:
        outcomes = []
        try:
            with self._locked() as usage:
                for key in keys:
                    try:
                        self._evictor.remove(usage, key)
                        self._damaged.discard(key)
                        outcomes.append(Outcome.OK)
                    except OSError as error:
                        outcomes.append(self._write_failure(error.errno))
        except OSError as error:
            return [self._write_failure(error.errno)] * len(keys)
        return outcomes

    def close(self) -> None:
        if self._watcher:
            self._watcher.stop()
        for path in self._temporaries.copy():
            self._discard(path)

    def entries(self, prefix: str) -> Iterator[Entry]:
        for bucket in range(BUCKETS):
            for _, key, size in self._folder.scan(bucket, prefix):
                yield Entry(key, size)

    def clear(self, prefix: str) -> int:
        num_removed = 0
        for bucket in range(BUCKETS):
            for keys in _turns(key for _, key, _ in self._folder.scan(bucket, prefix)):
                with self._locked() as usage:
                    sizes = [self._evictor.remove(usage, key) for key in keys]
                num_removed += len(sizes) - sizes.count(None)
        return num_removed

    def usage(self) -> Usage:
        """Counts the files themselves, so it is right also after an operator's `rm`."""
        used_bytes = sum(entry.size for entry in self.entries(""))
        return Usage(used_bytes, self._capacity.limit_bytes(used_bytes))

    def why_other_capacity(self) -> str:
        return self._capacity.why_other()

    def counted_usage(self) -> Usage:
        usage = self._evictor.peek()
        if usage.num_unscanned > 0 and any(self.entries("")):
            raise NotImplementedError("Saves have yet to count all of the folder.")
        self._capacity.follow(usage)
        return Usage(usage.used_bytes, self._capacity.limit_bytes(usage.used_bytes))

    def evicted_bytes(self) -> int:
        return self._evictor.evicted_bytes

    def wipe_leftovers(self) -> None:
        self._folder.clock.compare()
        shutil.rmtree(self._folder.old_history, ignore_errors=True)
        if self.context.serving:
            self._strays.sweep()
            return
        with suppress(FileNotFoundError):  # it still counts and names what was removed
            os.unlink(self._folder.shares_file)
        self._strays.remove_all(self.context.connect_timeout_s / 2)
        for dangling in _turns(self._evictor.expiry.dangling()):
            with self._locked() as usage:
                for key, outcome in zip(dangling, self.exists(dangling), strict=True):
                    if outcome is Outcome.ABSENT:
                        self._evictor.remove(usage, key)
        self._evictor.forget_removed_pins()

    def what_stays(self) -> str:
        return self._trash

    def put_marks(self, keys: Sequence[str], value: memoryview) -> list[Outcome]:
        try:
            with self._locked():
                self._evictor.pins.add_for_good(keys)
        except OSError as error:
            return [self._write_failure(error.errno)] * len(keys)
        return self.put(keys, [value] * len(keys), [time.time_ns()] * len(keys))

    def expiries(self, stems: Sequence[str]) -> list[int | Outcome]:
        has_mark = any(stem.startswith(MARK_PREFIX) for stem in stems)
        if not (has_mark or self._evictor.expiry.is_in_use()):
            return [Outcome.ABSENT] * len(stems)
        noted = self._evictor.expiry.latest(stems)
        pairs = zip(stems, noted, strict=True)
        keys = [expiring_key(stem, ms) for stem, ms in pairs if isinstance(ms, int)]
        listed = iter(self.exists(keys))
        answers: list[int | Outcome] = []
        for expiry in noted:
            if isinstance(expiry, Unreadable):
                answers.append(self._lookup_failure(expiry.errno))
            else:
                outcome = next(listed)
                answers.append(expiry if outcome is Outcome.OK else outcome)
        return answers

    def remove_expired(self, as_of_ms: int) -> int:
        num_removed = 0
        refusal = None
        for keys in _turns(self._evictor.expiry.due(as_of_ms)):
            with self._locked() as usage:
                for key in keys:
                    try:
                        num_removed += self._evictor.remove(usage, key) is not None
                    except PermissionError as error:  # one such object must not keep the others
                        refusal = error
        if num_removed:
            self._evictor.forget_removed_pins()
        if refusal:
            raise refusal
        return num_removed

    def pin(self, keys: Sequence[str], sizes: Sequence[int], until_ms: int) -> list[Outcome]:
        try:
            with self._locked() as usage:
                found = dict(zip(keys, self.exists(keys), strict=True))
                sized = zip(keys, sizes, strict=True)
                stored = {key: size for key, size in sized if found[key] is Outcome.OK}
                capacity_bytes = self._capacity.limit_bytes(usage.used_bytes)
                pinned = self._evictor.pins.add(stored, until_ms, capacity_bytes)
        except OSError as error:
            return [self._write_failure(error.errno)] * len(keys)
        return list((found | dict.fromkeys(stored.keys() - pinned, Outcome.FULL)).values())

    def pass_pins(self, keys: Sequence[str], heirs: Sequence[str]) -> list[Outcome]:
        try:
            with self._locked():
                found = zip(keys, heirs, self.exists(heirs), strict=True)
                self._evictor.pins.pass_on({k: heir for k, heir, it in found if it is Outcome.OK})
        except OSError as error:
            return [self._write_failure(error.errno)] * len(keys)
        return [Outcome.OK] * len(keys)

    def pinned_bytes(self) -> int:
        return Pins(self._folder).num_bytes()

    def dated_entries(self, prefix: str) -> Iterator[DatedEntry]:
        ends_ms = Pins(self._folder).ends_ms()
        for bucket in range(BUCKETS):
            for used_ns, key, size in self._folder.scan(bucket, prefix):
                yield DatedEntry(key, size, used_ns, ends_ms.get(key, 0))

    def _join(self) -> None:
        """Become one of the folder's writers, as far as this user may."""
        try:
            self._folder.make(self._folder.tmp)
            self._folder.repair_access()
            with self._locked():
                pass  # which records the capacity
            self._folder.clock.compare()
            self._folder.has_coarse_times()
            self._folder.remove_orphans()
        except OSError as error:
            if error.errno not in _NO_SPACE + _READ_ONLY:
                raise
        if self._watcher is None:
            self._watcher = Periodic("reserve", _WATCH_EVERY_S, self._watch_reserve, SYSTEM)

    def _watch_reserve(self) -> None:
        """Give room back when others fill the filesystem, also while nothing is being saved."""
        with suppress(OSError):
            self._keep_reserve(Room())

    @contextmanager
    def _locked(self, coming: Sequence[tuple[str, int]] = ()) -> Iterator[UsageFile]:
        """As `Evictor.locked`. An engine also leaves the capacity there."""
        with self._evictor.locked(coming) as usage:
            self._capacity.follow(usage)
            try:
                yield usage
            finally:
                if self.context.serving:
                    self._capacity.record(usage)

    def _store(self, items: Mapping[str, tuple[memoryview, int]]) -> dict[str, int]:
        """Write each value under a temporary name, publish it, and give its errno or 0."""
        paths = self._folder.temporaries(len(items))
        errors: dict[str, int] = {}
        self._temporaries.update(paths)
        try:
            values, used_ns = zip(*items.values(), strict=True)
            results = self._folder.write(paths, values, used_ns)
            is_fine = not self._folder.has_coarse_times()
            written = {}
            for (key, (value, used)), path, result in zip(
                items.items(), paths, results, strict=True
            ):
                if result < 0:
                    errors[key] = -result
                else:
                    written[key] = Written(
                        path, len(value), used, has_mtime=result == 0 and is_fine
                    )
            with self._locked([(key, file.size) for key, file in written.items()]) as usage:
                self._evictor.audit(usage)
                limit_bytes = self._capacity.limit_bytes(usage.used_bytes)
                for key, file in written.items():
                    try:
                        is_damaged = key in self._damaged
                        self._evictor.admit(usage, key, file, limit_bytes, replace=is_damaged)
                    except PermissionError as error:  # such as a bucket that is closed to this user
                        errors[key] = error.errno or errno.EACCES
                        continue
                    self._damaged.discard(key)
                    self._temporaries.discard(file.path)
                    errors[key] = 0
        except OSError as error:
            return dict.fromkeys(items, error.errno or errno.EIO) | errors
        finally:
            for path in self._temporaries.intersection(paths):
                self._discard(path)
        return errors

    def _keep_reserve(self, coming: Room, for_key: str = "") -> bool:
        """Evict until `coming` fits beside the reserve. False if it still does not."""
        if not self._reserve.shortfall(coming):
            return True
        self._folder.remove_orphans()
        seen = self._evictor.peek()
        if seen.used_bytes == 0 and seen.num_unscanned <= 0:
            return not self._reserve.shortfall(coming)
        with self._locked() as usage:  # another writer may have made the room meanwhile
            return not self._evictor.free(usage, self._reserve.shortfall(coming), for_key)

    def _explain_reserve(self) -> None:
        reserve = format_size(self._reserve.size_bytes(os.statvfs(self.root)))
        self.last_error = (
            f"cannot write to {self.root}: No space beside the {reserve} that the pool leaves to "
            "others. Free or enlarge that filesystem, or move fs_storage_path"
        )

    def _free(self, wanted: Room, for_key: str) -> bool:
        """Evict after a refused write, as under a quota. False if there was nothing to evict."""
        with suppress(OSError), self._locked() as usage:
            self._folder.remove_orphans()
            return self._evictor.free(usage, wanted, for_key) != wanted
        return False

    def _discard(self, temporary: str) -> None:
        with suppress(OSError):
            os.unlink(temporary)
        self._temporaries.discard(temporary)

    def _read_failure(self, key: str, code: int) -> Outcome:
        """DAMAGED if the fault is this object's own, while the filesystem answers."""
        path = self._folder.path(key)
        try:
            is_bad = os.path.islink(path) if code in GONE else code in _UNREADABLE
            if is_bad:
                os.lstat(path)
                os.statvfs(self.root)  # which no cache answers
        except OSError as error:
            return self._lookup_failure(error.errno or code)
        if not is_bad:
            return self._lookup_failure(code)
        if len(self._damaged) >= _MAX_DAMAGED_KEYS:
            self._damaged.clear()
        self._damaged.add(key)
        self.last_error = f"cannot read {path}: {os.strerror(code)}"
        return Outcome.DAMAGED

    def _lookup_failure(self, code: int) -> Outcome:
        if code in GONE:
            return Outcome.ABSENT
        if code == errno.EACCES and os.access(self._folder.top, os.X_OK, effective_ids=True):
            return Outcome.ABSENT  # one bucket is closed to this user, and the others work
        self.last_error = f"cannot read from {self.root}: {os.strerror(code)}"
        return Outcome.FAILED

    def _write_failure(self, code: int | None) -> Outcome:
        """A read-only folder is FULL and not sick, since it still serves hits."""
        self.last_error = f"cannot write to {self.root}: {os.strerror(code or errno.EIO)}"
        return Outcome.FULL if code in _NO_SPACE + _READ_ONLY else Outcome.FAILED


def _turns(keys: Iterable[str]) -> Iterator[list[str]]:
    rest = iter(keys)
    while some := list(islice(rest, _REMOVALS_PER_TURN)):
        yield some


def _room_for(items: Mapping[str, tuple[memoryview, int]]) -> Room:
    return Room(sum(len(value) for value, _ in items.values()), len(items))
