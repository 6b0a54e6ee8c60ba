"""A folder that processes and hosts share, with one file for each object."""

import errno
import os
import shutil
from collections.abc import Iterator, Mapping, Sequence
from contextlib import suppress
from pathlib import Path

from platformdirs import user_cache_dir

from vllm_kvpool.backends.base import Backend, Context, Entry, Outcome, Usage
from vllm_kvpool.backends.file_eviction import Evictor, Written
from vllm_kvpool.backends.file_layout import BUCKETS, GONE, Folder
from vllm_kvpool.backends.units import format_size, parse_size
from vllm_kvpool.errors import ConfigError

_DEFAULT_CAPACITY = 32 << 30
_NO_SPACE = (errno.ENOSPC, errno.EDQUOT)
_READ_ONLY = (errno.EROFS, errno.EACCES, errno.EPERM)
_PAST_THE_END = bytearray(1)  # lets the read itself notice a file that is too long


class FileBackend(Backend):
    option_names = frozenset({"fs_storage_path", "fs_capacity"})

    def __init__(self, context: Context) -> None:
        super().__init__(context)
        self._folder = Folder(storage_path(context.options))
        self._evictor = Evictor(self._folder)
        self._asked = 0
        if (asked := context.options.get("fs_capacity")) is not None:
            self._asked = parse_size("fs_capacity", asked)
            if not 0 < self._asked < 1 << 62:
                raise ConfigError(f'fs_capacity is {asked!r}; give a size such as "200GB"')
        self._capacity = self._asked
        self._temporaries: set[str] = set()

    def describe(self) -> str:
        limit = f", up to {format_size(self._capacity)}" if self._capacity else ""
        return f"file in {self._folder.root}{limit}"

    def connect(self) -> None:
        root = self._folder.root
        nearest = next(path for path in (Path(root), *Path(root).parents) if os.path.exists(path))
        if not nearest.is_dir():
            raise ConfigError(f"fs_storage_path is {root!r}, but {nearest} is not a folder")
        if not os.access(nearest, os.X_OK if os.path.exists(root) else os.X_OK | os.W_OK):
            raise ConfigError(
                f"fs_storage_path is {root!r}, but this user may not use {nearest}; "
                "choose another folder, or change its permissions"
            )
        if self.context.serving:  # `kvpool` changes nothing by looking
            try:
                with self._evictor.locked() as ledger:
                    ledger.capacity = self._asked or ledger.capacity
                self._folder.sweep()
            except OSError as error:
                if error.errno not in _NO_SPACE + _READ_ONLY:
                    raise
        ledger, disk = self._evictor.peek(), shutil.disk_usage(nearest)
        default = min(_DEFAULT_CAPACITY, disk.total // 4, (disk.free + sum(ledger.counts)) // 2)
        self._capacity = self._asked or ledger.capacity or max(default, disk.total // 100)

    def exists(self, keys: Sequence[str]) -> list[Outcome]:
        path = self._folder.path
        return [Outcome.OK if os.access(path(key), os.F_OK) else Outcome.ABSENT for key in keys]

    def get(self, keys: Sequence[str], into: Sequence[memoryview]) -> list[Outcome]:
        return [self._read(key, buffer) for key, buffer in zip(keys, into, strict=True)]

    def put(
        self, keys: Sequence[str], values: Sequence[memoryview], used_ns: Sequence[int]
    ) -> list[Outcome]:
        outcomes = dict.fromkeys(keys, Outcome.OK)
        waiting: dict[str, Written] = {}
        try:
            for key, value, used in zip(keys, values, used_ns, strict=True):
                try:
                    waiting[key] = self._write(value, used)
                except OSError as error:
                    outcomes[key] = self._refusal(error)
            if waiting:
                self._publish(waiting)
        except OSError as error:
            outcomes.update(dict.fromkeys(waiting, self._refusal(error)))
        finally:
            for written in waiting.values():
                self._discard(written.path)
        return list(outcomes.values())

    def touch(self, keys: Sequence[str], used_ns: Sequence[int]) -> list[Outcome]:
        for key, used in zip(keys, used_ns, strict=True):
            self._folder.touch(key, used)
        return [Outcome.OK] * len(keys)

    def remove(self, keys: Sequence[str]) -> list[Outcome]:
        try:
            self._remove(keys)
        except OSError as error:
            return [self._refusal(error)] * len(keys)
        return [Outcome.OK] * len(keys)

    def close(self) -> None:
        for path in self._temporaries.copy():
            self._discard(path)

    def entries(self, prefix: str) -> Iterator[Entry]:
        for bucket in range(BUCKETS):
            for key, status in self._folder.scan(bucket, prefix):
                yield Entry(key, status.st_size)

    def clear(self, prefix: str) -> int:
        self._folder.sweep()
        buckets = ([key for key, _ in self._folder.scan(b, prefix)] for b in range(BUCKETS))
        return sum(self._remove(keys) for keys in buckets if keys)

    def usage(self) -> Usage:
        """Counts the files themselves, so it is right also after an operator's `rm`."""
        return Usage(sum(entry.size for entry in self.entries("")), self._capacity)

    def _read(self, key: str, buffer: memoryview) -> Outcome:
        try:
            fd = os.open(self._folder.path(key), os.O_RDONLY)
            try:
                done = step = os.readv(fd, (buffer, _PAST_THE_END))
                while step and done < len(buffer):
                    done += (step := os.readv(fd, (buffer[done:], _PAST_THE_END)))
            finally:
                os.close(fd)
        except OSError as error:
            if error.errno in GONE:
                return Outcome.ABSENT
            self.last_error = str(error)
            return Outcome.FAILED
        return Outcome.OK if done == len(buffer) else Outcome.DAMAGED

    def _write(self, value: memoryview, used_ns: int, retries: int = 2) -> Written:
        if len(value) > self._capacity:
            size, capacity = format_size(len(value)), format_size(self._capacity)
            raise OSError(errno.ENOSPC, f"one object takes {size}, and fs_capacity is {capacity}")
        path = self._folder.temporary()
        self._temporaries.add(path)
        try:
            fd = self._folder.create(path)
            try:
                done = 0
                while done < len(value):
                    done += os.write(fd, value[done:])
            finally:
                os.close(fd)  # NFS reports errors as late as this, and sets the mtime
            os.utime(path, ns=(used_ns, used_ns))
        except OSError as error:
            self._discard(path)
            if retries and error.errno in _NO_SPACE and self._free(len(value)):
                return self._write(value, used_ns, retries - 1)
            raise
        return Written(path, len(value), used_ns)

    def _publish(self, waiting: dict[str, Written]) -> None:
        """Takes each key out of `waiting` once it is stored."""
        with self._evictor.locked([(key, file.size) for key, file in waiting.items()]) as ledger:
            self._evictor.audit(ledger)
            capacity = self._capacity = self._asked or ledger.capacity or self._capacity
            for key, written in list(waiting.items()):
                try:
                    self._evictor.admit(ledger, key, written, capacity)
                except OSError as error:  # a full disk may have no room for the name
                    if error.errno not in _NO_SPACE or not self._evictor.free(ledger, written.size):
                        raise
                    self._evictor.admit(ledger, key, written, capacity)
                self._temporaries.discard(waiting.pop(key).path)

    def _free(self, size: int) -> bool:
        with self._evictor.locked() as ledger:
            return self._evictor.free(ledger, size)

    def _remove(self, keys: Sequence[str]) -> int:
        with self._evictor.locked() as ledger:
            return sum(self._evictor.remove(ledger, key) is not None for key in keys)

    def _discard(self, temporary: str) -> None:
        with suppress(OSError):
            os.unlink(temporary)
        self._temporaries.discard(temporary)

    def _refusal(self, error: OSError) -> Outcome:
        """A read-only folder is FULL and not sick, since it still serves hits."""
        self.last_error = f"cannot write to {self._folder.root}: {error.strerror}"
        return Outcome.FULL if error.errno in _NO_SPACE + _READ_ONLY else Outcome.FAILED


def storage_path(options: Mapping[str, object]) -> str:
    if (option := options.get("fs_storage_path")) is None:
        option = user_cache_dir("vllm-kvpool")
    if isinstance(option, os.PathLike):
        option = os.fspath(option)
    if not isinstance(option, str) or not option.strip() or "\0" in option:
        raise ConfigError(f'fs_storage_path is {option!r}; give a folder such as "/mnt/kvpool"')
    return os.path.abspath(os.path.expanduser(option))
