"""Which capacity a writer holds a folder to, also once the folder has forgotten it."""

import os

from vllm_kvpool.backends.file.usage import UsageFile
from vllm_kvpool.sizes import format_size

_MAX_DEFAULT_BYTES = 32 << 30


class Capacity:
    """This writer's `fs_capacity`, else the last that it saw in the usage file, else a default.

    Only an engine resizes a folder, so in a command the usage file comes first.
    """

    def __init__(self, asked_bytes: int, *, may_resize: bool) -> None:
        self._asked_bytes = asked_bytes  # 0 if this process has no `fs_capacity`
        self.is_own = may_resize and asked_bytes > 0  # whatever the usage file says
        self._known_bytes = asked_bytes
        self._default_bytes = 0

    def choose_default(self, disk: os.statvfs_result, used_bytes: int) -> None:
        total_bytes, free_bytes = disk.f_blocks * disk.f_frsize, disk.f_bavail * disk.f_frsize
        modest_bytes = min(_MAX_DEFAULT_BYTES, total_bytes // 4, (free_bytes + used_bytes) // 2)
        self._default_bytes = max(modest_bytes, total_bytes // 100)

    def why_other(self) -> str:
        if self._asked_bytes in (0, self._known_bytes):
            return ""
        return (
            f"fs_capacity is {format_size(self._asked_bytes)}, but "
            f"{format_size(self._known_bytes)} is in force. To resize the folder, restart every "
            "engine that uses it with the new value. It keeps the objects that fit."
        )

    def warning(self, usage: UsageFile) -> str | None:
        """Why this writer would shrink the pool that it finds, if it would."""
        if not 0 < self._asked_bytes < (pool_bytes := usage.capacity_bytes or usage.used_bytes):
            return None
        verb = "was last given" if usage.capacity_bytes else "holds"
        return (
            f"fs_capacity is {format_size(self._asked_bytes)}, but the pool {verb} "
            f"{format_size(pool_bytes)}. This engine's saves evict it down to the smaller size, "
            "for every engine that shares it. Give all of them one fs_capacity"
        )

    def follow(self, usage: UsageFile) -> None:
        """Take up what another engine has set or corrected."""
        if not self.is_own:
            self._known_bytes = usage.capacity_bytes or self._known_bytes

    def limit_bytes(self, used_bytes: int = 0) -> int:
        """A default never shrinks a pool: someone allowed it to grow to its size."""
        return self._known_bytes or max(self._default_bytes, used_bytes)

    def record(self, usage: UsageFile) -> None:
        """Put the capacity in a usage file that may have lost it. A default is not recorded."""
        usage.capacity_bytes = self._known_bytes
        is_counted = usage.num_unscanned <= 0
        if not self._known_bytes and is_counted and usage.used_bytes > self._default_bytes:
            usage.capacity_bytes = usage.used_bytes  # or each eviction would lower the limit
