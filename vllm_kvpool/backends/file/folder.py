"""Where the `file` backend keeps things. Engines of every release share this layout.

ROOT/kvpool-v1/<bucket>/<key>.safetensors        an object; its mtime is its last use
ROOT/kvpool-v1/<bucket>/<key>.safetensors.used   a note of its last use, where the mtime cannot be
ROOT/kvpool-v1/tmp/<host>-<pid>-<random>         an object that is being written
ROOT/kvpool-v1/ledger                            the bytes in each bucket; see usage.py
ROOT/kvpool-v1/victims                           what to evict next; see victims.py
ROOT/kvpool-v1/shares                            the same by tenant; see shares.py
ROOT/kvpool-v1/pins                              what to evict last; see pins.py
ROOT/kvpool-v1/expiry/                           when objects expire; see expiry.py

A bucket is the low byte of the key's CRC-32, in hex. Whatever else lies there is left alone.

An object is renamed into place, so readers take no lock and see all of it or nothing. It is not
synced, since one that a power cut damages fails its checksum.

Only a file's owner may choose its mtime, and on NFS a new mtime drops the file from every
client's page cache. Some filesystems keep only whole seconds of it. Hence the notes, which
`fs_capacity` does not count. A note's time is its mtime, or its 8 bytes if it has any.
"""

import errno
import os
import re
import shutil
import socket
import zlib
from collections.abc import Iterable, Mapping, Sequence
from contextlib import suppress
from typing import NamedTuple

from vllm_kvpool import _files
from vllm_kvpool.backends.file.access import Access
from vllm_kvpool.backends.file.clock import NS_PER_S, Clock

BUCKETS = 256
GONE = (errno.ENOENT, errno.ESTALE)  # NFS gives the second for a file that another host deleted
KEY = "[A-Za-z0-9_:-]+"
NOTE_SUFFIX = ".used"
OBJECT = re.compile(rf"({KEY})\.safetensors")
_TEMPORARY = re.compile(r"([0-9a-f]{8})-([0-9]{1,9})-[0-9a-f]+")
_ORPHAN_AGE_S = 30  # at least. With a sweep every 15 s, expired KV then goes within a minute
# A time that a filesystem must keep to within 100 ns, since a prefix's blocks are hardly further
# apart.
_FINE_TIME_NS = 1_600_000_001_999_999_900


def bucket_of(key: str) -> int:
    return zlib.crc32(key.encode()) % BUCKETS


class Stored(NamedTuple):
    """What lies under an object's name. Anything but a regular file has no size."""

    key: str
    size: int
    used_ns: int
    has_note: bool


class Folder:
    """The paths in one pool's folder, and the calls that create, find and list its files.

    Whatever it creates is open to the users who may write to the root, whatever the umask.
    """

    def __init__(self, root: str, write_timeout_s: float = 0.0) -> None:
        self.root = root
        self.top = os.path.join(root, "kvpool-v1")
        self.tmp = os.path.join(self.top, "tmp")
        self.usage_file = os.path.join(self.top, "ledger")
        self.victims_file = os.path.join(self.top, "victims")
        self.shares_file = os.path.join(self.top, "shares")
        self.pins_file = os.path.join(self.top, "pins")
        self.old_history = os.path.join(self.top, "history")  # release 0.1.0's hashes of prompts
        self.clock = Clock(self.tmp)
        self.is_nfs = False
        self._has_coarse_times: bool | None = None
        self._access = Access()  # as last seen, which outlasts a deleted root
        self.buckets = [f"{self.top}/{bucket:02x}/" for bucket in range(BUCKETS)]
        self._host = _host_tag()
        self._orphan_age_s = max(_ORPHAN_AGE_S, write_timeout_s)

    def path(self, key: str) -> str:
        return f"{self.buckets[bucket_of(key)]}{key}.safetensors"

    def temporaries(self, count: int) -> list[str]:
        stem = f"{self.tmp}/{self._host}-{os.getpid()}-{os.urandom(8).hex()}"
        return [f"{stem}{index:x}" for index in range(count)]

    def inspect(self) -> None:
        """Learn who may use the folder and what it lies on, if it exists. Changes nothing."""
        self.is_nfs = _files.is_nfs(self.root)
        with suppress(FileNotFoundError):
            self._access = Access.of(self.root, self.top)

    def make(self, *folders: str) -> None:
        """Create the root, the top folder and `folders`, where they are missing."""
        if not os.path.isdir(self.root):
            os.makedirs(os.path.dirname(self.root), exist_ok=True)
            self._access.make_folder(self.root, self._access.root_mode)
        self.inspect()
        for folder in (self.top, *folders):
            self._access.make_folder(folder, self._access.folder_mode)
        self.inspect()  # again, since another user may have made the top folder meanwhile

    def repair_access(self) -> None:
        files = (self.usage_file, self.victims_file, self.shares_file, self.pins_file)
        paths = (self.tmp, *files, *self.buckets)
        with suppress(OSError):
            self._access.repair(self.top, (os.path.basename(path.rstrip("/")) for path in paths))

    def open_shared(self, path: str) -> int:
        """Open a file that all writers change, and create it if it is missing."""
        with suppress(FileNotFoundError):
            return os.open(path, os.O_RDWR | os.O_NOFOLLOW)
        self.make(self.tmp)
        try:
            fd = os.open(path, os.O_RDWR | os.O_CREAT | os.O_EXCL, 0o600)
        except FileExistsError:
            return os.open(path, os.O_RDWR | os.O_NOFOLLOW)
        self._access.grant(fd, self._access.file_mode)
        return fd

    def read_shared(self, path: str, max_bytes: int) -> bytes:
        fd = os.open(path, os.O_RDONLY | os.O_NOFOLLOW | os.O_NONBLOCK)
        try:
            return os.pread(fd, min(os.fstat(fd).st_size, max_bytes), 0)
        finally:
            os.close(fd)

    def prepare_to_write(self) -> None:
        if os.path.isdir(self.tmp):
            self._access = Access.of(self.root, self.top)
        else:
            self.make(self.tmp)

    def has_coarse_times(self) -> bool:
        """Whether mtimes would lose the order of a prefix. False until a file can be made."""
        if self._has_coarse_times is None:
            (path,) = self.temporaries(1)
            with suppress(OSError):
                if (result := self.write([path], [memoryview(b"")], [_FINE_TIME_NS])[0]) >= 0:
                    was_kept = os.stat(path).st_mtime_ns == _FINE_TIME_NS
                    self._has_coarse_times = result == 0 and not was_kept
                    os.unlink(path)
        return bool(self._has_coarse_times)

    def write(
        self, temporaries: Sequence[str], values: Sequence[memoryview], used_ns: Sequence[int]
    ) -> list[int]:
        """As `_files.write`."""
        return _files.write(temporaries, values, used_ns, self._access.for_files)

    def touch(self, keys: Sequence[str], used_ns: Sequence[int]) -> None:
        """Raise each object's last use."""
        self._stamp(keys, used_ns, may_lower=False, keep_mtime=self.is_nfs)

    def redate(self, used_ns: Mapping[str, int]) -> None:
        """Set each object's last use, to an earlier time too."""
        self._stamp(used_ns, list(used_ns.values()), may_lower=True, keep_mtime=False)

    def _stamp(
        self, keys: Iterable[str], used_ns: Sequence[int], *, may_lower: bool, keep_mtime: bool
    ) -> None:
        paths, access = list(map(self.path, keys)), self._access.for_files
        _files.stamp(paths, used_ns, access, may_lower, keep_mtime, self.has_coarse_times())

    def publish(self, temporary: str, key: str) -> None:
        """Rename a written file into place, creating its bucket if that is missing."""
        path = self.path(key)
        for _ in range(2):
            with suppress(FileNotFoundError):
                return os.rename(temporary, path)
            if os.path.exists(path) and not os.path.exists(temporary):
                return None  # NFS can resend a rename that has succeeded
            self.make(os.path.dirname(path))
        raise FileNotFoundError(errno.ENOENT, os.strerror(errno.ENOENT), temporary)

    def find(self, key: str) -> Stored | None:
        if (found := _files.find(self.path(key))) is None:
            return None
        size, mtime_ns, note = found
        return Stored(key, size, _last_use_ns(mtime_ns, note), note is not None)

    def may_read(self, key: str) -> bool:
        return os.access(self.path(key), os.R_OK, effective_ids=True)

    def delete(self, stored: Stored) -> None:
        path = self.path(stored.key)
        try:
            os.unlink(path)
        except IsADirectoryError:
            shutil.rmtree(path)
        except OSError as error:
            if error.errno not in GONE:
                raise
        if stored.has_note:
            with suppress(OSError):
                os.unlink(path + NOTE_SUFFIX)

    def scan(self, bucket: int, prefix: str = "") -> list[tuple[int, str, int]]:
        """The date, key and size of the pool's own objects in one bucket."""
        entries = _files.scan(self.buckets[bucket])
        notes = {
            name.removesuffix(NOTE_SUFFIX): (noted_ns, ctime_ns)
            for name, _, noted_ns, ctime_ns in entries
            if name.endswith(NOTE_SUFFIX)
        }
        return [
            (_last_use_ns(mtime_ns, notes.get(name)) if notes else mtime_ns, key, size)
            for name, size, mtime_ns, _ in entries
            if (match := OBJECT.fullmatch(name))
            and (key := match[1]).startswith(prefix)
            and bucket_of(key) == bucket
        ]

    def list_temporaries(self) -> list[str]:
        return [f"{self.tmp}/{name}" for name in list_names(self.tmp) if _TEMPORARY.fullmatch(name)]

    def is_old(self, ctime_ns: int) -> bool:
        """Whether a transfer that last changed a file at this time has ended, or been given up."""
        return abs(self.clock.now_ns() - ctime_ns) > self._orphan_age_s * NS_PER_S

    def is_orphan(self, name: str, ctime_ns: int) -> bool:
        """Whether a killed writer left it: at once if that ran here, else once it is old."""
        if not (match := _TEMPORARY.fullmatch(name)):
            return False
        return (match[1] == self._host and not _is_running(int(match[2]))) or self.is_old(ctime_ns)

    def remove_orphans(self) -> None:
        for name, _, _, ctime_ns in _files.scan(self.tmp):
            if self.is_orphan(name, ctime_ns):
                with suppress(OSError):
                    os.unlink(os.path.join(self.tmp, name))


def list_names(folder: str) -> list[str]:
    """Empty for a folder that is gone."""
    try:
        return os.listdir(folder)
    except OSError as error:
        if error.errno not in GONE:
            raise
    return []


def _last_use_ns(mtime_ns: int, note: tuple[int, int] | None) -> int:
    if note is None:
        return mtime_ns
    noted_ns, note_ctime_ns = note
    # An mtime from after the note was set by an engine that writes no notes.
    return max(mtime_ns, noted_ns) if mtime_ns > note_ctime_ns else noted_ns


def _host_tag() -> str:
    """Equal only for processes that see the same process ids. Containers share host names."""
    try:
        with open("/proc/sys/kernel/random/boot_id") as boot:
            name = socket.gethostname() + boot.read() + os.readlink("/proc/self/ns/pid")
    except OSError:
        return os.urandom(4).hex()
    return f"{zlib.crc32(os.fsencode(name)):08x}"


def _is_running(pid: int) -> bool:
    try:
        os.kill(pid, 0)
    except OSError as error:
        return error.errno != errno.ESRCH
    return True
