"""`kvpool doctor` on one store: its settings, its room, and a round trip."""

import dataclasses
import os
import secrets
import time
from collections.abc import Callable

from vllm_kvpool.backends import Backend, Context, Outcome, Usage, clients
from vllm_kvpool.backends._paths import nearest_existing
from vllm_kvpool.backends.file import FileBackend
from vllm_kvpool.backends.file.folder import Folder
from vllm_kvpool.backends.file.reserve import Reserve
from vllm_kvpool.backends.memory import MemoryBackend
from vllm_kvpool.backends.mooncake import MooncakeBackend
from vllm_kvpool.cli._store import CommandStore
from vllm_kvpool.cli.doctor.findings import Finding, Findings
from vllm_kvpool.errors import ConfigError
from vllm_kvpool.format import header, keys
from vllm_kvpool.sizes import format_size

_OBJECTS = 8
_OBJECT_BYTES = 2 << 20
_FIXES = {
    "file": "Check that the folder is mounted, has free space, and is writable by this user.",
    "memory": "Check that no engine that uses the arena is frozen, or still starting.",
    "mooncake": "Check that mooncake_master runs at master_server_address, that an engine lends "
    "memory (global_segment_size), and that this host can reach both.",
    "yuanrong": "Check that datasystem_worker runs at that address.",
    "memcache": "Check that the metadata service runs at ock.mmc.meta_service_url.",
    "s3": "Check AWS_ENDPOINT_URL, that this host can reach it, and the bucket's policy and quota.",
}


class _Full(OSError):
    """The store had no room for the round trip's objects."""


def check_store(
    name: str,
    context: Context,
    *needs: Callable[[Backend], None],
    look_inside: Callable[[CommandStore], Findings] = lambda _: iter(()),
) -> Findings:
    """Each of `needs` raises `ConfigError` if the store lacks what the engine asks of it."""
    if shortfall := clients.shortfall(name):
        yield Finding(name, "warn", shortfall)
    try:
        with CommandStore(name, context) as store:
            yield Finding(name, "ok", f"connected to {store.backend.describe()}")
            for check in needs:
                check(store.backend)
            for warning in store.backend.warnings if isinstance(store.backend, FileBackend) else ():
                yield Finding(name, "warn", warning)
            yield from look_inside(store)
            usage = None
            try:
                if usage := store.usage():
                    yield _with_resizing(_check_room(store, usage), store.backend)
            except TimeoutError as error:  # the round trip tells a large pool from a hung one
                yield Finding(name, "warn", str(error), "`kvpool stats` can count a large pool.")
            try:
                yield _safe_round_trip(store, usage)
                return
            except _Full:
                if not _may_lend_memory(store):
                    raise
        # Before the first engine starts, Mooncake has no memory at all.
        os.environ["MOONCAKE_GLOBAL_SEGMENT_SIZE"] = str(4 * _OBJECTS * _OBJECT_BYTES)
        with CommandStore(name, dataclasses.replace(context, serving=True)) as store:
            detail = "the pool has no room, so the round trip uses memory lent by this command"
            yield Finding(name, "warn", detail, "None, if no engine has started yet.")
            yield _round_trip(store, None)
    except ConfigError as error:
        yield Finding(name, "fail", str(error))
    except NotImplementedError as error:
        fix = "Start an engine and watch vllm:kvpool_saved_tokens_total."
        yield Finding(name, "warn", f"no round trip was made: {error}", fix)
    except OSError as error:
        yield Finding(name, "fail", str(error), _FIXES.get(name, "Check that the store is up."))


def _may_lend_memory(store: CommandStore) -> bool:
    """Whether this command may lend Mooncake memory, as an engine would.

    With SSD offload it may not, since it would take over the spill folder of an engine's rank 0.
    """
    if not isinstance(store.backend, MooncakeBackend):
        return False
    config = store.backend.config
    return config.global_segment_size > 0 and not config.enable_ssd_offload


def _check_room(store: CommandStore, usage: Usage) -> Finding:
    detail = f"{format_size(usage.used_bytes)} of {format_size(usage.capacity_bytes)} used"
    if isinstance(store.backend, MemoryBackend):
        return _check_arena(store.name, store.backend, usage, detail)
    if isinstance(store.backend, FileBackend):
        root = store.backend.root
        disk = store.call("statfs", lambda: os.statvfs(nearest_existing(root)))
        free = disk.f_bavail * disk.f_frsize
        reserve = store.call("statfs", lambda: Reserve(root).size_bytes(disk))
        room = max(0, usage.used_bytes + free - reserve)
        detail += f", and the disk has {format_size(free)} free"
        asked_bytes = store.backend.asked_bytes or usage.capacity_bytes  # which an engine would set
        if asked_bytes <= header.HEADER_BYTES:
            fix = 'A plain number counts bytes. Give fs_capacity a unit, as in "200GB".'
            return Finding(store.name, "fail", f"{detail}; no object fits", fix)
        if (excess := usage.used_bytes - asked_bytes) > 0:
            detail += f"; an engine with these settings would evict {format_size(excess)}"
            return Finding(store.name, "warn", detail, "Raise fs_capacity, unless you mean that.")
        if disk.f_blocks and not room:
            detail += f"; no object fits beside the reserve of {format_size(reserve)}"
            fix = "Free space, move fs_storage_path, or raise a container's --shm-size."
            return Finding(store.name, "fail", detail, fix)
        if disk.f_blocks and asked_bytes > room:
            detail += f", so the pool would fill it but for a reserve of {format_size(reserve)}"
            fix = f"Set fs_capacity below {format_size(room)}, or free space."
            return Finding(store.name, "warn", detail, fix)
    return Finding(store.name, "ok", detail)


def _check_arena(name: str, backend: MemoryBackend, usage: Usage, detail: str) -> Finding:
    """Raises the `ConfigError` with which an engine would refuse to make the arena."""
    if not backend.has_arena:
        backend.file.check_room(usage.capacity_bytes)
        size = format_size(usage.capacity_bytes)
        return Finding(name, "ok", f"there is no arena yet, and an engine would make one of {size}")
    return Finding(name, "ok", detail)


def _with_resizing(room: Finding, backend: Backend) -> Finding:
    if not (why := backend.why_other_capacity()):
        return room
    status = "warn" if room.status == "ok" else room.status
    return room._replace(status=status, fix=f"{why} {room.fix}".rstrip())


def _safe_round_trip(store: CommandStore, usage: Usage | None) -> Finding:
    """A round trip that neither locks the engines out of a folder nor shrinks it."""
    if isinstance(store.backend, MemoryBackend) and not store.backend.has_arena:
        store.backend.asked_bytes = _OBJECTS * _OBJECT_BYTES  # for an arena of this command's own
    if not isinstance(store.backend, FileBackend):
        return _round_trip(store, usage)
    folder = Folder(store.backend.root)
    owners = (os.stat(path).st_uid for path in (folder.top, folder.root) if os.path.exists(path))
    if os.geteuid() == 0 and (owner := store.call("stat", lambda: next(owners, 0))):
        detail = f"no round trip was made: root's files could lock user {owner} out of the folder"
        return Finding(store.name, "warn", detail, "Run kvpool as the engines' user.")
    if usage and usage.used_bytes <= usage.capacity_bytes:
        return _round_trip(store, usage)
    # A put would shrink the folder to an `fs_capacity` that perhaps no engine has.
    context = store.backend.context
    options = {**context.options, "fs_capacity": None}
    with CommandStore(store.name, dataclasses.replace(context, options=options)) as uncapped:
        return _round_trip(uncapped, usage)


def _round_trip(store: CommandStore, usage: Usage | None) -> Finding:
    """Small enough to evict little. Should this be killed, `kvpool clear --all` finds its keys."""
    size = (
        min(_OBJECT_BYTES, usage.capacity_bytes // (4 * _OBJECTS) + 1) if usage else _OBJECT_BYTES
    )
    total = _OBJECTS * size
    prefix = keys.pool_prefix("kvpool doctor", secrets.token_hex(16))
    names = [f"{prefix}{index}" for index in range(_OBJECTS)]
    buffer = store.buffer(2 * total)
    data = os.urandom(total)
    buffer[:total] = data
    buffer[total:] = bytes(total)
    values = [buffer[at : at + size] for at in range(0, 2 * total, size)]

    started = time.perf_counter()
    written = store.put(names, values[:_OBJECTS], [time.time_ns()] * _OBJECTS)
    write_s = time.perf_counter() - started
    try:
        store.require("put", written, _Full if Outcome.FULL in written else OSError)
        store.require("exists", store.exists(names))
        started = time.perf_counter()
        store.require("get", store.get(names, values[_OBJECTS:]))
        read_s = time.perf_counter() - started
    finally:
        removed = store.remove(names) if Outcome.OK in written else []
    store.require("remove", removed)
    if bytes(buffer[total:]) != data:
        fix = "Check the store's memory, disks and network. Engines recompute what is damaged."
        return Finding(store.name, "fail", "other bytes came back than were written", fix)
    write, read = (format_size(int(total / seconds)) for seconds in (write_s, read_s))
    detail = f"round trip of {format_size(total)}: write {write}/s, read {read}/s"
    return Finding(store.name, "ok", detail)
