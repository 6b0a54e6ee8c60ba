"""What `salt_share` adds to a save into a full pool, at two sizes of the pool."""

import itertools
import tempfile
import time
from collections.abc import Iterator
from contextlib import ExitStack, closing

from benchmarks.report import Invalid, Table
from testkit.servers import Arena
from vllm_kvpool.backends import Backend, Context, Outcome, load
from vllm_kvpool.format import keys

BATCH = 16
OBJECT_BYTES = {"file": 64, "memory": 32 << 10}  # an arena has a record for each 32 KiB
_numbers = itertools.count()


def shares(smoke: bool) -> Iterator[Table]:
    for store, size in OBJECT_BYTES.items():
        small, large = (64, 256) if smoke else (10_000, 40_000)
        per_round = 64 if smoke else 1024
        sides = {
            f"{large:,} objects, no share": (large, None),
            f"{small:,} objects": (small, 0.25),
            f"{large:,} objects": (large, 0.25),
        }
        samples: dict[str, list[float]] = {side: [] for side in sides}
        with ExitStack() as stack:
            pools = {side: _flooded(stack, store, *each) for side, each in sides.items()}
            for _ in range(2 if smoke else 9):
                for side, pool in pools.items():
                    start_s = time.thread_time()
                    _save(pool, "flood", per_round, size)
                    samples[side].append((time.thread_time() - start_s) * 1e6 / per_round)
        table = Table(f"{store}: a flood, {BATCH} objects at a time", "µs for each object", samples)
        plain, usual, larger = sides
        table.paired_totals(larger, usual, at_most=1.5)
        table.paired_difference(larger, plain)
        yield table


def _flooded(stack: ExitStack, store: str, count: int, share: float | None) -> Backend:
    size = OBJECT_BYTES[store]
    folder = stack.enter_context(tempfile.TemporaryDirectory(dir="/dev/shm"))
    options = stack.enter_context(Arena(count * size)).options | {"salt_share": share}
    options |= {"fs_storage_path": folder, "fs_capacity": count * size}
    backend = stack.enter_context(closing(load(store)(Context(options, 60, 60))))
    backend.connect()
    _save(backend, "other", count // 2, size)
    _save(backend, "flood", count // 2 + BATCH, size)
    return backend


def _save(backend: Backend, salt: str, count: int, size: int) -> None:
    prefix = keys.tagged_prefix(keys.pool_prefix("", "0" * 32), keys.salt_tag(salt))
    values = [memoryview(bytearray(size))] * BATCH
    for _ in range(count // BATCH):
        names = [f"{prefix}0:0:0:{next(_numbers):064x}" for _ in values]
        if set(backend.put(names, values, [time.time_ns()] * BATCH)) != {Outcome.OK}:
            raise Invalid(f"a put failed: {backend.last_error}")
