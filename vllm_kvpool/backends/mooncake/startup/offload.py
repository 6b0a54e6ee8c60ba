"""A rank's folder for SSD offload.

Mooncake numbers its files from the highest that it finds. So two live clients in one folder write
the same files, and each then reads the other's bytes as its own.
"""

import fcntl
import itertools
import os
import weakref
from contextlib import ExitStack

from vllm_kvpool.errors import ConfigError

LOCK_NAME = "kvpool.lock"


class OffloadFolder:
    """The first of `rank_N`, `rank_N_1`, ... that no live rank holds, so a restarted engine finds
    the files that were left. It is held until `close`, or until the process ends."""

    def __init__(self, parent: str, rank: int) -> None:
        try:
            for number in itertools.count():
                self.path = os.path.join(parent, f"rank_{rank}" + (f"_{number}" if number else ""))
                if self._take():
                    break
        except OSError as error:
            raise ConfigError(
                f"ssd_offload_path: {error}. Name a writable folder that supports file locks."
            ) from None
        _FOLDERS.add(self)

    def close(self) -> None:
        self._lock.close()

    def _take(self) -> bool:
        was_there = os.path.isdir(self.path)
        try:
            os.makedirs(self.path, 0o700, exist_ok=True)
            with ExitStack() as on_failure:
                self._lock = on_failure.enter_context(open(f"{self.path}/{LOCK_NAME}", "ab"))
                fcntl.flock(self._lock, fcntl.LOCK_EX | fcntl.LOCK_NB)
                if os.stat(self.path).st_uid == os.geteuid():
                    os.chmod(self.path, 0o700)  # since any user may read Mooncake's files
                on_failure.pop_all()
        except BlockingIOError:
            return False
        except PermissionError:
            if not was_there:
                raise
            return False  # it is another user's
        return True


def _disown_folders() -> None:
    """A forked child must not keep a dead rank's folder from its successor."""
    for folder in _FOLDERS:
        folder.close()


_FOLDERS: "weakref.WeakSet[OffloadFolder]" = weakref.WeakSet()
os.register_at_fork(after_in_child=_disown_folders)
