"""The lock on a folder's usage file. Writers wait while it changes hands, however many they are.

Each holder writes the file, so a file that stays unchanged has a frozen holder. A waiter then
puts a copy in its place, and all writers go on under the copy's lock. When the frozen one wakes,
its one batch can exceed the capacity until the next save.
"""

import fcntl
import os
import random
import threading
import time
from collections.abc import Iterator
from contextlib import contextmanager, suppress

from vllm_kvpool.backends.file.folder import GONE, Folder
from vllm_kvpool.backends.file.usage import UsageFile

_STUCK_AFTER_S = 4.0
_LOOK_EVERY_S = 0.25
_NFS_POLL_S = 0.02  # at most; each try is a round trip


@contextmanager
def locked_usage_file(folder: Folder) -> Iterator[int]:
    """The open file. It is not locked if the filesystem has no locks, or no room for a copy."""
    while True:
        fd = folder.open_shared(folder.usage_file)  # afresh, since it may have been replaced
        try:
            if _acquire(folder, fd):
                try:
                    yield fd
                finally:
                    with suppress(OSError):
                        fcntl.flock(fd, fcntl.LOCK_UN)  # a forked child may share the descriptor
                return
        finally:
            with suppress(OSError):
                os.close(fd)


def _acquire(folder: Folder, fd: int) -> bool:
    """False if `fd` is no longer the usage file."""
    if _try_lock(fd):
        return True
    wait = _Poller(fd).wait if folder.is_nfs else _Waiter(fd).wait
    changed_at = time.monotonic()
    seen = None
    while True:
        is_mine = wait(_LOOK_EVERY_S)
        state = _state(folder, fd)
        if is_mine or state is None:
            return state is not None
        now = time.monotonic()
        if state != seen:
            seen, changed_at = state, now
        if now - changed_at > _STUCK_AFTER_S:
            return not _replace(folder, state[1])


def _try_lock(fd: int) -> bool:
    """True also where there are no locks."""
    try:
        fcntl.flock(fd, fcntl.LOCK_EX | fcntl.LOCK_NB)
    except OSError as error:
        return not isinstance(error, BlockingIOError)
    return True


def _state(folder: Folder, fd: int) -> tuple[int, UsageFile] | None:
    """The usage file's mtime and content, or None if it is no longer the file `fd`."""
    try:
        with open(folder.usage_file, "rb", buffering=0) as file:  # opening makes NFS ask the server
            status = os.fstat(file.fileno())
            if os.path.samestat(status, os.fstat(fd)):
                return status.st_mtime_ns, UsageFile.read(file.fileno())
    except OSError as error:
        if error.errno not in GONE:
            raise
    return None


def _replace(folder: Folder, usage: UsageFile) -> bool:
    (copy,) = folder.temporaries(1)
    try:
        with open(folder.open_shared(copy), "wb") as file:
            usage.write(file.fileno())
        os.rename(copy, folder.usage_file)
    except OSError:
        with suppress(OSError):
            os.unlink(copy)
        return False
    return True


class _Waiter(threading.Thread):
    """Stands in the kernel's queue for a lock, which no call can leave at a chosen time.

    If its caller has closed the file by the time that the lock comes, the lock is dropped.
    """

    def __init__(self, fd: int) -> None:
        super().__init__(name="kvpool-lock", daemon=True)
        self._fd = os.dup(fd)
        self.start()

    def run(self) -> None:
        with suppress(OSError):
            fcntl.flock(self._fd, fcntl.LOCK_EX)
        os.close(self._fd)

    def wait(self, timeout_s: float) -> bool:
        self.join(timeout_s)
        return not self.is_alive()


class _Poller:
    """Waits for a lock on NFS, whose client may sleep for many seconds in a blocking call."""

    def __init__(self, fd: int) -> None:
        self._fd = fd

    def wait(self, timeout_s: float) -> bool:
        deadline = time.monotonic() + timeout_s
        while time.monotonic() < deadline:
            time.sleep(random.uniform(0, _NFS_POLL_S))
            if _try_lock(self._fd):
                return True
        return False
