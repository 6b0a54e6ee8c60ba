"""The objects that a folder evicts last, in the file ROOT/kvpool-v1/pins.

The first line is random, and tells a rewritten file from one that has grown. Each other line has
when a pin ends, the object's size and its key. A key's last line counts, so a pin is removed by a
line that has ended. Once most lines no longer count, a writer makes a short copy while it has no
lock, and puts that in place in its turn.
"""

import os
import re
from collections.abc import Iterable, Iterator, Mapping
from contextlib import contextmanager, suppress
from typing import NamedTuple

from vllm_kvpool.backends.file.folder import KEY, Folder
from vllm_kvpool.backends.pins import Pin, PinTable

_LINE = re.compile(rf"^([0-9]{{1,19}}) ([0-9]{{1,19}}) ({KEY})\n".encode(), re.MULTILINE)
_FIRST_LINE_BYTES = 17
_READ_BYTES = 1 << 20  # at once. The file counts only up to a line that is longer
_MIN_LINES_TO_SHORTEN = 1024
_FOR_GOOD = Pin(until_ms=2**62, size=0)  # never evicted, and takes none of the pins' share
_REMOVED = Pin(until_ms=0, size=0)


class _Position(NamedTuple):
    """How far one version of the file has been read."""

    first_line: bytes = b""
    num_bytes: int = 0
    num_lines: int = 0  # after the first


class Pins:
    """One writer's copy of the file, which catches up on first use in each turn.

    A writer calls `prepare` before it takes the folder's lock, and makes its changes within `turn`,
    under that lock. Reading needs neither.
    """

    def __init__(self, folder: Folder) -> None:
        self._folder = folder
        self._table = PinTable()
        self._position = _Position()
        self._is_current = False
        self._changes: dict[str, Pin] = {}  # that the table has, and the file does not
        self._copy: tuple[str, _Position] | None = None  # a temporary file with the table

    def __contains__(self, key: str) -> bool:
        return self._current().get(key) is not None

    def is_for_good(self, key: str) -> bool:
        return self._current().get(key) == _FOR_GOOD

    def num_bytes(self) -> int:
        return self._current().num_bytes()

    def ends_ms(self) -> dict[str, int]:
        return {key: pin.until_ms for key, pin in self._current().copy().items()}

    def has_dead_lines(self) -> bool:
        return len(self._current()) < self._position.num_lines

    def prepare(self, *, must_shorten: bool) -> None:
        """Does all whose cost grows with the number of pins."""
        max_lines = max(_MIN_LINES_TO_SHORTEN, 2 * len(self._current()))
        self._copy = None
        if must_shorten or self._position.num_lines > max_lines:
            (path,) = self._folder.temporaries(1)
            try:
                self._copy = path, self._write(path, _Position(), self._table.copy())
            except OSError:
                _discard_file(path)
        self._is_current = False

    @contextmanager
    def turn(self) -> Iterator[None]:
        if self._copy:
            with suppress(OSError):
                self._put_in_place(*self._copy)
            _discard_file(self._copy[0])
        try:
            yield
        finally:
            with suppress(OSError):
                self._save()
            self._is_current = False

    def add(self, sizes: Mapping[str, int], until_ms: int, capacity_bytes: int) -> dict[str, Pin]:
        """As `PinTable.add`."""
        pins = self._current().add(sizes, until_ms, capacity_bytes)
        self._changes |= pins
        self._save()
        return pins

    def add_for_good(self, keys: Iterable[str]) -> None:
        for key in keys:
            self._set(key, _FOR_GOOD)
        self._save()

    def pass_on(self, heirs: Mapping[str, str]) -> None:
        """Move each key's pin, if it has one, to its heir."""
        table = self._current()
        for key, heir in heirs.items():
            if pin := table.get(key):
                self.discard(key)
                self._set(heir, max(pin, table.get(heir) or pin))
        self._save()

    def discard(self, key: str) -> None:
        """The object is gone, so its share is free."""
        if key in self:
            self._table.discard(key)
            self._changes[key] = _REMOVED

    def _set(self, key: str, pin: Pin) -> None:
        self._current().set(key, pin)
        self._changes[key] = pin

    def _start_over(self, first_line: bytes = b"") -> None:
        self._table, self._position = PinTable(), _Position(first_line, len(first_line))

    def _current(self) -> PinTable:
        if not self._is_current:
            self._is_current = True
            self._catch_up()
        return self._table

    def _catch_up(self) -> dict[str, Pin]:
        """Gives the lines that are new."""
        news = {}
        try:
            for key, pin in self._read_on():
                self._table.set(key, pin)
                news[key] = pin
        except OSError:  # as a rule, there is no such file
            self._start_over()
        return news

    def _read_on(self) -> Iterator[tuple[str, Pin]]:
        fd = os.open(self._folder.pins_file, os.O_RDONLY | os.O_NOFOLLOW | os.O_NONBLOCK)
        try:
            first_line, size = os.pread(fd, _FIRST_LINE_BYTES, 0), os.fstat(fd).st_size
            if first_line != self._position.first_line or size < self._position.num_bytes:
                self._start_over(first_line)
            _, offset, num_lines = self._position
            while data := os.pread(fd, min(max(0, size - offset), _READ_BYTES), offset):
                if b"\n" not in data:
                    break  # the next line overwrites a cut one
                offset += data.rfind(b"\n") + 1
                for until_ms, num_bytes, key in _LINE.findall(data):
                    num_lines += 1
                    yield key.decode(), Pin(int(until_ms), int(num_bytes))
            self._position = _Position(first_line, offset, num_lines)
        finally:
            os.close(fd)

    def _put_in_place(self, copy: str, end: _Position) -> None:
        """With what others have added since it was made, unless one of them has done the same."""
        table = self._table
        news = self._catch_up()
        if self._table is table and os.path.exists(copy):
            end = self._write(copy, end, news)
            os.rename(copy, self._folder.pins_file)
            self._position = end

    def _save(self) -> None:
        changes, self._changes = self._changes, {}
        if not changes:
            return
        try:
            self._position = self._write(self._folder.pins_file, self._position, changes)
        except OSError:
            self._start_over()
            self._is_current = False
            raise

    def _write(self, path: str, after: _Position, pins: Mapping[str, Pin]) -> _Position:
        """Ends the file with these pins. One with no first line gets one."""
        first_line, offset, num_lines = after
        data = _lines(pins)
        if len(first_line) < _FIRST_LINE_BYTES:
            first_line = os.urandom(_FIRST_LINE_BYTES // 2).hex().encode() + b"\n"
            offset, data = 0, first_line + data
        with open(self._folder.open_shared(path), "wb") as file:
            file.seek(offset)
            file.write(data)
            file.truncate()
        return _Position(first_line, offset + len(data), num_lines + len(pins))


def _lines(pins: Mapping[str, Pin]) -> bytes:
    return "".join(f"{pin.until_ms} {pin.size} {key}\n" for key, pin in pins.items()).encode()


def _discard_file(path: str) -> None:
    with suppress(OSError):
        os.unlink(path)
