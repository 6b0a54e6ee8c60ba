"""Hashes weight files, each only once among all the processes of a user.

A file's result is kept in a record, which is also the lock of whoever hashes it. A rank passes over
the files whose records are locked, and reads those records afterwards. So ranks divide the files
with no messages, and a later start hashes nothing. A record that cannot be used costs only time.
"""

import fcntl
import logging
import os
import stat
import tempfile
import time
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager, suppress
from pathlib import Path

import msgspec

from vllm_kvpool.backends._paths import cache_folder
from vllm_kvpool.errors import ConfigError
from vllm_kvpool.format.keys import digest
from vllm_kvpool.format.tensors import TensorDigests, tensor_digests

logger = logging.getLogger("vllm.kvpool")

# Every write to a file on these moves its ctime, which nobody can set. Not so on FUSE, on FAT, in
# an image, or on tmpfs, which misses writes through a mapping.
_HONEST_FILESYSTEMS = {
    *("ext4", "xfs", "btrfs", "zfs", "f2fs", "overlay"),
    *("nfs", "nfs4", "lustre", "gpfs", "ceph", "beegfs"),
}
MIN_AGE_S = 2.0  # a write within the same tick of the filesystem's clock would leave ctime as it is
# How long to wait for another process's hash. It may be frozen.
PATIENCE_S, SLOWEST_BYTES_PER_S = 30.0, 20e6
_POLL_S = 0.05
_NUM_SAMPLES, _SAMPLE_BYTES = 16, 4096
_UNUSED_LIFE_S = {".lasting": 30 * 24 * 3600, ".once": 2 * 3600}  # of a record, by its suffix
_CHECKSUM_BYTES = 32


def status_of(fd: int) -> tuple[int, ...]:
    """What a write changes. It takes an open file, since NFS answers a `stat` from its cache."""
    status = os.fstat(fd)
    return status.st_ino, status.st_size, status.st_mtime_ns, status.st_ctime_ns


class Hasher:
    """One rank's share of the work, and all the results. For one thread at a time."""

    def __init__(self, start_id: str) -> None:
        """The ranks of an engine have the same `start_id`, and no other start has it."""
        self.digests: dict[Path, TensorDigests] = {}
        self.hashed_bytes = 0  # by this rank
        self.cpu_s = 0.0
        self._start_id = start_id

    def add(self, files: Sequence[Path]) -> None:
        """Put the files in `digests`, in this order as far as possible."""
        folder = records_folder()
        for waits in (False, True):
            for file in files:
                if file not in self.digests:
                    with file.open("rb", buffering=0) as opened:
                        self._add(file, opened.fileno(), folder, waits)

    def _add(self, file: Path, fd: int, folder: Path | None, waits: bool) -> None:
        status = status_of(fd)
        name = self._record_name(file, fd, status)
        deadline = time.monotonic() + PATIENCE_S + os.fstat(fd).st_size / SLOWEST_BYTES_PER_S
        with _opened(folder, name) as record:
            while not _lock(record) and time.monotonic() < deadline:
                if not waits:
                    return
                time.sleep(_POLL_S)
            if (found := _read(record, name)) is None:
                before_s = time.thread_time()
                found = tensor_digests(fd, file.suffix == ".safetensors")
                self.cpu_s += time.thread_time() - before_s
                self.hashed_bytes += os.fstat(fd).st_size
                if status_of(fd) == status:
                    _write(record, name, found)
        self.digests[file] = found

    def _record_name(self, file: Path, fd: int, status: tuple[int, ...]) -> str:
        """Where a file's status may not show the next write, its record serves only this start."""
        details = os.fstat(fd)
        kind, source = _filesystem(fd)
        places = (details.st_size * number // _NUM_SAMPLES for number in range(_NUM_SAMPLES))
        samples = [os.pread(fd, _SAMPLE_BYTES, place) for place in places]
        identity = (kind, source, status, file.suffix, samples)
        # An image's times are fixed, at a whole second. Lustre has no finer ones.
        has_real_time = details.st_ctime_ns % 10**9 or kind == "lustre"
        is_settled = time.time() - details.st_ctime >= MIN_AGE_S
        if kind in _HONEST_FILESYSTEMS and has_real_time and is_settled:
            return f"{digest(identity).hex()}.lasting"
        here = (self._start_id, os.uname().nodename, details.st_dev)
        return f"{digest(identity, here).hex()}.once"


def _filesystem(fd: int) -> tuple[str, str]:
    """Its type and source, such as nfs4 and server:/models, which every host calls the same."""
    with suppress(OSError, IndexError):
        mount_id = Path(f"/proc/self/fdinfo/{fd}").read_text().partition("mnt_id:")[2].split()[0]
        for line in Path("/proc/self/mountinfo").read_text(errors="replace").splitlines():
            if line.startswith(f"{mount_id} "):
                fields = line.partition(" - ")[2].split(" ")
                return fields[0], fields[1]
    return "", ""


def records_folder() -> Path | None:
    """The first that only this user can write to, cleared of the records that nobody uses."""
    places: list[Callable[[], str]] = [
        lambda: f"{cache_folder('XDG_CACHE_HOME')}-digests",
        lambda: f"{tempfile.gettempdir()}/vllm-kvpool-digests-{os.geteuid()}",
    ]
    for place in places:
        with suppress(OSError, ConfigError):
            folder = Path(place())
            folder.mkdir(0o700, parents=True, exist_ok=True)
            status = folder.lstat()
            is_shared = status.st_mode & (stat.S_IWGRP | stat.S_IWOTH)  # as every link is
            if status.st_uid == os.geteuid() and not is_shared and os.access(folder, os.W_OK):
                _remove_unused(folder)
                return folder
    logger.warning(
        "kvpool has no private folder for the digests of weight files, so every rank hashes all of "
        "them at every start. Set XDG_CACHE_HOME to a folder that this user can write to"
    )
    return None


def _remove_unused(folder: Path) -> None:
    for suffix, life_s in _UNUSED_LIFE_S.items():
        for record in folder.glob(f"*{suffix}"):
            with suppress(OSError):
                if time.time() - record.stat().st_mtime > life_s:
                    record.unlink()


@contextmanager
def _opened(folder: Path | None, name: str) -> Iterator[int | None]:
    """A record, which is empty if it is new; None if there can be none."""
    record = None
    if folder:
        with suppress(OSError):
            record = os.open(folder / name, os.O_RDWR | os.O_CREAT, 0o600)
            os.utime(record)
    try:
        yield record
    finally:
        if record is not None:
            with suppress(OSError):  # a forked child would keep the lock past the close
                fcntl.flock(record, fcntl.LOCK_UN)
            with suppress(OSError):  # NFS reports a failed write here
                os.close(record)


def _lock(record: int | None) -> bool:
    """False only if another has the lock. The kernel takes it from one that is killed."""
    try:
        if record is not None:
            fcntl.flock(record, fcntl.LOCK_EX | fcntl.LOCK_NB)
    except OSError as error:  # some filesystems have no locks
        return not isinstance(error, BlockingIOError)
    return True


def _read(record: int | None, name: str) -> TensorDigests | None:
    """None for a record that is empty, half written, damaged or another file's."""
    if record is not None:
        with suppress(OSError):
            data = os.pread(record, os.fstat(record).st_size, 0)
            checksum, body = data[:_CHECKSUM_BYTES], data[_CHECKSUM_BYTES:]
            if checksum == digest(name, body):
                return msgspec.msgpack.decode(body, type=TensorDigests)
    return None


def _write(record: int | None, name: str, digests: TensorDigests) -> None:
    if record is not None:
        body = msgspec.msgpack.encode(digests)
        with suppress(OSError):
            os.ftruncate(record, os.pwrite(record, digest(name, body) + body, 0))
