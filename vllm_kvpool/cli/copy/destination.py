"""What a `kvpool copy` must know of the store that it writes to."""

import os
from collections.abc import Iterator, Sequence

from vllm_kvpool.backends import Outcome
from vllm_kvpool.backends._paths import nearest_existing
from vllm_kvpool.backends.base import PROBE_KEY
from vllm_kvpool.backends.file import FileBackend
from vllm_kvpool.backends.file.reserve import Reserve
from vllm_kvpool.backends.memory import MemoryBackend
from vllm_kvpool.backends.mooncake import MooncakeBackend
from vllm_kvpool.cli._store import CommandStore
from vllm_kvpool.runtime import wall_ns

_USAGE_TIMEOUTS = 30  # for a call that may list every object


def make_arena(store: CommandStore) -> None:
    """If it is `memory` and no engine has made one. Its objects would else end with the command."""
    backend = store.backend
    if isinstance(backend, MemoryBackend) and not backend.has_arena:
        os.close(backend.file.open_or_make(backend.asked_bytes, backend.context.connect_timeout_s))
        store.call("connect", backend.connect)


def is_same(source: CommandStore, destination: CommandStore) -> bool:
    """By a test object, since links, mounts and aliases give one store many names."""
    if source.name != destination.name:
        return False
    if isinstance(destination.backend, MemoryBackend):  # which may have no arena to put one in
        assert isinstance(source.backend, MemoryBackend)
        return source.backend.file.path == destination.backend.file.path
    key = [f"{PROBE_KEY}-{os.urandom(8).hex()}"]
    destination.require("put", destination.put(key, [destination.one_byte], [wall_ns()]))
    try:
        return source.exists(key) == [Outcome.OK]
    finally:
        destination.remove(key)


def free_bytes(store: CommandStore) -> int | None:
    """What the store can take before it evicts. None if it has no limit, or cannot tell."""
    if (usage := store.usage(_USAGE_TIMEOUTS * store.backend.context.transfer_timeout_s)) is None:
        return None
    free = usage.capacity_bytes - usage.used_bytes
    if isinstance(store.backend, FileBackend):
        root = str(nearest_existing(store.backend.root))
        disk = store.call("usage", lambda: os.statvfs(root))
        if disk.f_blocks:
            free = min(free, disk.f_bavail * disk.f_frsize - Reserve(root).size_bytes(disk))
    return max(0, free)


def keeps_pins(store: CommandStore) -> bool:
    """Mooncake's end with the process that made them."""
    return store.can.pin and not isinstance(store.backend, MooncakeBackend)


def warnings(sources: Sequence[CommandStore], store: CommandStore) -> Iterator[str]:
    other_capacity = store.backend.why_other_capacity()
    if other_capacity and isinstance(store.backend, MemoryBackend):
        yield (
            "the arena was made with another memory_capacity. An engine with this one will make "
            "it anew, and empty, unless another engine uses it."
        )
    elif other_capacity:
        yield other_capacity
    for each in (*sources, store):
        if not isinstance(each.backend, FileBackend | MemoryBackend):
            yield f"{each.name} has no times of last use, so the order of eviction is not kept."
            break
