"""Finds out whether a folder is on a JuiceFS that keeps deleted files, as it does by default.

The test follows JuiceFS's source, and has not run on a real mount. It cannot see a JuiceFS behind
another mount, such as NFS.
"""

import os
import re
import tempfile
from contextlib import suppress
from pathlib import Path

from vllm_kvpool.backends.base import PROBE_KEY

_MOUNTS = "/proc/self/mountinfo"


def describe_trash(folder: str) -> str:
    """As `Backend.what_stays`, for the files in a folder that exists."""
    if not _is_juicefs(folder) or _deletes_for_good(folder):
        return ""
    return (
        f"{folder} is on JuiceFS, whose trash keeps deleted files. Run `juicefs config META-URL "
        "--trash-days=0`, and empty the volume's .trash."
    )


def _is_juicefs(folder: str) -> bool:
    with suppress(OSError):
        device = os.stat(folder).st_dev
        line = rf"(?m)^\d+ \d+ {os.major(device)}:{os.minor(device)} .* - fuse\.juicefs "
        return bool(re.search(line.encode(), Path(_MOUNTS).read_bytes()))
    return False


def _deletes_for_good(folder: str) -> bool:
    """Tries it, and gives False if it cannot. The volume's settings are open only to the user who
    mounted it, and a container that is given a subfolder does not see them at all."""
    with suppress(OSError):
        file, path = tempfile.mkstemp(prefix=f"{PROBE_KEY}-", dir=folder)
        try:
            os.unlink(path)
            os.utime(file)  # refused in the trash. The reply also replaces the kernel's own count
            return os.fstat(file).st_nlink == 0
        finally:
            os.close(file)
    return False
