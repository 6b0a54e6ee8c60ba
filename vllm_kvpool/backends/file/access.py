"""Opens what the pool creates to all who may write to its folder, and to nobody else.

A prompt can be recovered from its KV, so the right to read a folder is not enough: a plain `mkdir`
gives that to every user.
"""

import os
import stat
from collections.abc import Iterable
from contextlib import suppress
from typing import NamedTuple

from vllm_kvpool.errors import ConfigError

_PRIVATE = 0o700


class Access(NamedTuple):
    """The owner, group and mode of a pool's root folder, which all inside it takes after."""

    owner: int = -1  # -1 leaves the creator, as for `os.chown`
    group: int = -1
    root_mode: int = _PRIVATE

    @classmethod
    def of(cls, root: str, top: str) -> "Access":
        status = os.stat(root)
        if status.st_mode & stat.S_ISVTX:
            _require_own(top)
        owner = -1
        if os.geteuid() == 0:  # only root can give files away, and its own would lock users out
            owner = status.st_uid
            if owner == 0:  # an administrator may have given a user only the top folder
                with suppress(OSError):
                    owner = os.stat(top).st_uid
        return cls(owner or -1, status.st_gid, stat.S_IMODE(status.st_mode))

    @property
    def folder_mode(self) -> int:
        """Never sticky, since users evict each other's objects."""
        return self._shared_rights | _PRIVATE | stat.S_ISGID

    @property
    def file_mode(self) -> int:
        return 0o600 | self._shared_rights & 0o066

    @property
    def _shared_rights(self) -> int:
        """Of the group and of others. A sticky folder, such as /tmp, is for each user's own."""
        if self.root_mode & stat.S_ISVTX:
            return 0
        of_group = stat.S_IRWXG if self.root_mode & stat.S_IWGRP else 0
        of_others = stat.S_IRWXO if self.root_mode & stat.S_IWOTH else 0
        return self.root_mode & (of_group | of_others)

    @property
    def for_files(self) -> tuple[int, int]:
        """As `_files` takes it. A file gets its group from its folder."""
        return self.file_mode, self.owner

    def make_folder(self, path: str, mode: int) -> None:
        """Leaves a folder that exists as it is."""
        with suppress(FileExistsError):
            os.mkdir(path, _PRIVATE)
            fd = os.open(path, os.O_RDONLY | os.O_DIRECTORY | os.O_NOFOLLOW)
            try:
                self.grant(fd, mode)
            finally:
                os.close(fd)

    def grant(self, fd: int, mode: int) -> None:
        """Does as much as this user and this filesystem allow."""
        with suppress(OSError):
            os.fchown(fd, self.owner, self.group)
        with suppress(OSError):
            os.fchmod(fd, mode)

    def repair(self, top: str, names: Iterable[str]) -> None:
        """Open up the top folder and `names` in it, where this user has left them closed, and
        close the top folder to all who have no right to it.

        Root follows no link here, since it may be giving away whatever it opens.
        """
        flags = os.O_RDONLY | os.O_NOFOLLOW | os.O_NONBLOCK
        top_fd = os.open(top, flags | os.O_DIRECTORY)
        try:
            top_mode = stat.S_IMODE(os.fstat(top_fd).st_mode)
            if excess := top_mode & 0o077 & ~self._shared_rights:
                with suppress(OSError):  # only its owner and root can
                    os.fchmod(top_fd, top_mode & ~excess)
            for name in (".", *set(names).intersection(os.listdir(top_fd))):
                with suppress(OSError):
                    if self._mode_to_restore(os.lstat(name, dir_fd=top_fd)):
                        fd = os.open(name, flags, dir_fd=top_fd)
                        if mode := self._mode_to_restore(os.fstat(fd)):
                            self.grant(fd, mode)
                        os.close(fd)
        finally:
            os.close(top_fd)

    def _mode_to_restore(self, status: os.stat_result) -> int | None:
        """For what root did not give away, or a killed writer had only just created."""
        if status.st_uid != os.geteuid():
            return None
        if stat.S_ISDIR(status.st_mode):
            mode, as_created = self.folder_mode, _PRIVATE
        elif stat.S_ISREG(status.st_mode) and status.st_nlink == 1:
            mode, as_created = self.file_mode, 0o600
        else:
            return None
        is_unfinished = stat.S_IMODE(status.st_mode) == as_created != mode
        return mode if is_unfinished or self.owner >= 0 else None


def _require_own(top: str) -> None:
    """Anyone may have made it, and so may read what is saved there and choose what is loaded."""
    with suppress(FileNotFoundError):
        if (owner := os.lstat(top).st_uid) != os.geteuid():
            raise ConfigError(
                f"{top} belongs to user {owner}, in a sticky folder. Set fs_storage_path to a "
                "folder of your own, or share one by a group, as docs/stores.md shows."
            )
