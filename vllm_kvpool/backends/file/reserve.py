"""The room that a pool leaves to the other users of its filesystem, whatever its capacity.

It is checked before each save and every second, so a neighbour that writes faster, or while no
engine runs, can still find the filesystem full. Several pools leave one reserve together, and each
evicts only its own objects. A container that mounts only a subfolder of /dev/shm sees no queues.
"""

import os
import time
from collections.abc import Iterable
from typing import NamedTuple

from vllm_kvpool.backends._paths import nearest_existing
from vllm_kvpool.backends.file.sparse_files import SHARED_MEMORY, SparseFile, list_sparse_files

_SHARE = 20  # a twentieth of the filesystem's bytes, and of its inodes
_MAX_BYTES = 4 << 30
_MAX_FILES = 10_000
# vLLM does not start unless each of its message queues would fit. The longest has 240 MiB.
_ENGINE_START_BYTES = 256 << 20
_LIST_EVERY_S = 1.0


class Room(NamedTuple):
    """An amount of a filesystem. A part that is not positive asks for nothing."""

    num_bytes: int = 0
    num_files: int = 0

    def __bool__(self) -> bool:
        return self.num_bytes > 0 or self.num_files > 0


class Reserve:
    """Tells how far the filesystem of the folder `root` is from having its reserve free."""

    def __init__(self, root: str) -> None:
        self._root = root
        self._for_engines_bytes = 0
        self._list_at = 0.0  # on the monotonic clock

    def size_bytes(self, disk: os.statvfs_result) -> int:
        total_bytes = disk.f_blocks * disk.f_frsize
        if time.monotonic() > self._list_at:
            self._for_engines_bytes = self._engines_need(total_bytes)
            self._list_at = time.monotonic() + _LIST_EVERY_S
        return min(total_bytes // _SHARE, _MAX_BYTES) + self._for_engines_bytes

    def shortfall(self, coming: Room) -> Room:
        """What must be freed before `coming` is written. Some filesystems state no totals."""
        disk = os.statvfs(self._root)
        num_bytes = coming.num_bytes + self.size_bytes(disk) - disk.f_bavail * disk.f_frsize
        num_files = coming.num_files + min(disk.f_files // _SHARE, _MAX_FILES) - disk.f_favail
        # CephFS counts only the inodes in use. Where none is really left, the write will say so.
        knows_inodes = disk.f_files > 0 and disk.f_favail > 0
        return Room(num_bytes if disk.f_blocks else 0, num_files if knows_inodes else 0)

    def _engines_need(self, total_bytes: int) -> int:
        try:
            if os.stat(nearest_existing(self._root)).st_dev != os.stat(SHARED_MEMORY).st_dev:
                return 0
        except OSError:
            return 0
        return bytes_for_engines(list_sparse_files(total_bytes))


def bytes_for_engines(files: Iterable[SparseFile]) -> int:
    """On shared memory, the pages that mapped files such as vLLM's queues have yet to take.

    A process that finds no page for one dies of SIGBUS. The sum has a bound, because the queues of
    another user's killed engines look like those of live ones.
    """
    num_bytes = sum(file.unallocated_bytes for file in files if file.is_in_use is not False)
    return min(max(num_bytes, _ENGINE_START_BYTES), _MAX_BYTES)
