"""Saves and loads of one rank's KV, by the engine's own transfer path."""

import ctypes
import os
import statistics
import time
from collections.abc import Callable
from contextlib import ExitStack, closing, suppress
from queue import Empty
from typing import Any, NamedTuple

from tqdm import tqdm

from vllm_kvpool.ascend_store.worker.data_path import open_transfers
from vllm_kvpool.backends.base import Span, address_of
from vllm_kvpool.backends.outcome import Outcome
from vllm_kvpool.cli import _output
from vllm_kvpool.cli.bench import npu
from vllm_kvpool.cli.bench.room import room_for
from vllm_kvpool.cli.bench.shape import ITEM_BYTES, Shape
from vllm_kvpool.device.device import Device
from vllm_kvpool.device.layout import DATA, HEAD, TOKEN, Axis, ObjectLayout, View
from vllm_kvpool.device.sharding import place_rank
from vllm_kvpool.errors import ConfigError
from vllm_kvpool.format import keys
from vllm_kvpool.format.header import HEADER_BYTES, Labels
from vllm_kvpool.format.keys import KeyPrefix
from vllm_kvpool.settings import Settings
from vllm_kvpool.sizes import cdiv, format_size
from vllm_kvpool.store.guarded.breaker import StoreState
from vllm_kvpool.store.jobs import GroupBlocks, LoadJob, SaveJob
from vllm_kvpool.store.open import Store, open_backend
from vllm_kvpool.telemetry.metrics import Recorder

NAMESPACE = "kvpool-bench"
_MAX_OBJECTS = 1 << 20  # of one round


class _Timing(NamedTuple):
    wall_s: float
    cpu_s: float


def measure(
    settings: Settings,
    shape: Shape,
    *,
    tp_size: int,
    block_size: int,
    tokens: int,
    rounds: int,
    allow_eviction: bool,
) -> dict[str, Any]:
    """Time a memcpy, a save and a load of one prompt's KV in each round."""
    device = Device()
    layout, kv = _one_rank(shape, tp_size, block_size, tokens, device)
    kv_copy = device.allocate(len(kv))
    _fill_with_noise(kv)
    block_ids = range(layout.num_blocks)
    shards = layout.placement.local_shards
    num_tokens = layout.num_blocks * layout.block_size
    num_objects = layout.num_blocks * len(shards)
    prefix = keys.pool_prefix(NAMESPACE, os.urandom(16).hex())
    times: dict[str, list[_Timing]] = {"memcpy": [], "save": [], "load": []}

    with ExitStack() as stack:
        stored_bytes = len(kv) + HEADER_BYTES * num_objects
        context = stack.enter_context(room_for(settings, stored_bytes, allow_eviction))
        backend = open_backend(settings.backends, context)
        store = stack.enter_context(closing(Store(backend)))
        transfers = open_transfers(
            store,
            [layout],
            device,
            Recorder(),
            labels=Labels("", NAMESPACE),
            staging_bytes=settings.staging_bytes,
        )
        stack.callback(transfers.close)
        if store.health is not StoreState.UP:
            raise OSError(f"no answer from {backend.describe()}. Run kvpool doctor.")

        def move(job: LoadJob | SaveJob) -> None:
            try:
                if isinstance(job, LoadJob):
                    transfers.load(job, KeyPrefix(prefix), device.fence())
                else:
                    transfers.save(job, KeyPrefix(prefix), device.fence())
                failure = transfers.results.get().failure
            except KeyboardInterrupt:
                with suppress(Empty):  # or the job would write on after the clean-up
                    transfers.results.get(timeout=settings.transfer_timeout_s)
                raise
            if failure:
                operation = "load" if isinstance(job, LoadJob) else "save"
                reason = store.latest_failure or "try fewer --tokens, or run kvpool doctor"
                raise OSError(f"a {operation} failed ({failure}): {reason}")

        for _ in tqdm(range(rounds + 1), leave=False, unit="round", disable=None):
            hashes = [keys.BlockHash(os.urandom(32)) for _ in block_ids]
            groups = [GroupBlocks(0, block_ids, block_ids, hashes)]
            save = SaveJob(0, groups, num_tokens, time.time_ns())
            load = LoadJob(0, groups, num_tokens, save.used_ns, request_id=NAMESPACE)
            names = [keys.object_key(prefix, 0, 0, shard, h) for h in hashes for shard in shards]
            try:
                times["memcpy"].append(_timed(kv_copy.__setitem__, slice(None), kv))
                times["save"].append(_timed(move, save))
                ctypes.memset(address_of(kv), 0, len(kv))
                times["load"].append(_timed(move, load))
            finally:
                removed = store.remove(names).wait()
            if set(removed) != {Outcome.OK}:
                raise OSError(f"could not remove the objects whose keys start with {prefix}")
            if not _equal(kv, kv_copy):
                raise OSError("the KV that was loaded differs from the KV that was saved")
        result = {"backend": backend.describe(), "model": shape.name, "tp": tp_size}

    result |= {"tokens": num_tokens, "bytes": len(kv), "objects": num_objects}
    return result | {"rounds": rounds, "npu": npu.measure()} | _summarize(times)


def _fill_with_noise(memory: memoryview) -> None:
    noise = os.urandom((1 << 20) + 1)  # of odd length, so that no two blocks are equal
    for at in range(0, len(memory), len(noise)):
        memory[at : at + len(noise)] = noise[: len(memory) - at]


def _summarize(times: dict[str, list[_Timing]]) -> dict[str, Any]:
    """The figures of each operation, without its first round, which is a warm-up."""
    memcpy_s = statistics.median(timing.wall_s for timing in times["memcpy"][1:])
    summary = {}
    for name, timings in times.items():
        wall_s, cpu_s = zip(*timings[1:], strict=True)
        summary[name] = {
            "seconds": statistics.median(wall_s),
            "min_seconds": min(wall_s),
            "max_seconds": max(wall_s),
            "cpu_seconds": statistics.median(cpu_s),
            "over_memcpy": statistics.median(wall_s) / memcpy_s,
        }
    return summary


def _one_rank(
    shape: Shape, tp_size: int, block_size: int, tokens: int, device: Device
) -> tuple[ObjectLayout, memoryview]:
    """Whole blocks in vllm-ascend's layout: each tensor is (blocks, tokens, heads, width)."""
    if shape.kv_heads % tp_size and tp_size % shape.kv_heads:
        raise ConfigError(f"--tp {tp_size} cannot split {shape.kv_heads} KV heads. Give another.")
    heads = max(1, shape.kv_heads // tp_size)
    blocks = cdiv(tokens, block_size)
    size = blocks * block_size * shape.token_bytes * heads // shape.kv_heads
    if 3 * size > os.sysconf("SC_PHYS_PAGES") * os.sysconf("SC_PAGE_SIZE"):
        raise ConfigError(f"{format_size(size)} of KV is too much for this host. Lower --tokens.")
    if blocks * heads > _MAX_OBJECTS:
        raise ConfigError(
            f"{blocks:,} blocks make more than {_MAX_OBJECTS:,} objects. Lower --tokens, or raise "
            "--block-size."
        )
    kv = device.allocate(size)
    whole = Span(address_of(kv), size)
    views = []
    at = 0
    for width in shape.widths * shape.layers:
        run = width * ITEM_BYTES[shape.dtype]
        axes = (Axis(TOKEN, block_size, heads * run), Axis(HEAD, heads, run), Axis(DATA, run, 1))
        memory = Span(whole.address + at, blocks * block_size * heads * run)
        views.append(View(memory, whole, 1, memory.size // blocks, axes, shape.dtype))
        at += memory.size
    placement = place_rank(shape.kv_heads, tp_size, 0, repack=True).without_replicas()
    return ObjectLayout(0, 0, placement, block_size, blocks, tuple(views)), kv


def _timed(function: Callable[..., None], *args: Any) -> _Timing:
    wall_s = time.perf_counter()
    cpu_s = time.process_time()
    function(*args)
    return _Timing(time.perf_counter() - wall_s, time.process_time() - cpu_s)


def _equal(a: memoryview, b: memoryview, step: int = 1 << 20) -> bool:
    return all(bytes(a[i : i + step]) == bytes(b[i : i + step]) for i in range(0, len(a), step))


def table(result: dict[str, Any]) -> str:
    lines = [
        result["backend"],
        (
            f"{result['model']}, one rank of {result['tp']}: {result['tokens']:,} tokens are "
            f"{format_size(result['bytes'])} in {result['objects']:,} objects"
        ),
    ]
    rows = [("", "Median ms", "Range", "GiB/s", "/ memcpy", "CPU ms")]
    for name in ("save", "load", "memcpy"):
        row = result[name]
        rows.append(
            (
                name,
                f"{1e3 * row['seconds']:.1f}",
                f"{1e3 * row['min_seconds']:.1f}-{1e3 * row['max_seconds']:.1f}",
                f"{result['bytes'] / row['seconds'] / 2**30:.2f}",
                f"{row['over_memcpy']:.2f}",
                f"{1e3 * row['cpu_seconds']:.1f}",
            )
        )
    lines += _output.table(rows, ("<6", ">10", ">16", ">7", ">9", ">8"))
    if result["npu"]:
        lines.append(npu.describe(result["npu"]))
    return "\n".join(lines)
