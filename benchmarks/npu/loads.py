"""The `npu` section: calls and modelled times of a long load, and what loads cost the model."""

import statistics
import threading
import time
from collections import defaultdict
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import NamedTuple

import torch

from benchmarks.npu.rank import (
    DEVICE_BUFFERS,
    FILE,
    MEMORY,
    STAGED,
    Model,
    Rank,
    a_core_for_each_checksum,
)
from benchmarks.report import Table
from testkit.npu.clock import A2, A3
from vllm_kvpool._copy import checksum

TOKENS, SMOKE_TOKENS = 32_768, 1024
STEP_TOKENS, STEP_CALLS, NUM_STEPS = 8192, 3000, 40
QWEN_8 = Model("Qwen3-32B, TP 8", 64, 8, (128, 128), 8)
QWEN_4 = Model("Qwen3-32B, TP 4", 64, 8, (128, 128), 4)
DEEPSEEK = Model("DeepSeek-V3", 61, 1, (512, 64), 8)
LINK_TARGETS = {MEMORY: 1.5, STAGED: 1.5, DEVICE_BUFFERS: 1.2}
OPERATORS, RUNS, LINK, IDLE = "operators", "runs", "the link alone", "idle"
WITH_CORES = "operators, with three free cores"


class Transport(NamedTuple):
    """From MemCache's and HIXL's published rates between two hosts, for 32,768 tokens.

    The built-in connector hands its runs straight to the transport, so nothing is added for its
    Python or for a check. Ours go through device buffers, checked, as large objects.
    """

    name: str
    chip: dict[str, float]
    bytes_per_s: float  # of large objects
    built_in_ms: dict[Model, float]  # at the sizes of the model's runs
    target: float  # 1 where the built-in connector is bound by its calls


TRANSPORTS = (
    Transport("MemCache, A3", A3, 46e9, {DEEPSEEK: 50}, 1.2),
    Transport("MemCache, A2", A2, 22.8e9, {DEEPSEEK: 101}, 1.2),
    Transport("Mooncake, A3's fabric", A3, 54e9, {DEEPSEEK: 124, QWEN_8: 107}, 1),
    Transport("Mooncake, A2, hixl_cs", A2, 22e9, {DEEPSEEK: 105, QWEN_8: 49}, 1.2),
    Transport("Mooncake, A2, HIXL's default", A2, 22e9, {DEEPSEEK: 735, QWEN_8: 811}, 1),
)


def npu(smoke: bool) -> Iterator[Table]:
    num_tokens, num_rounds = (SMOKE_TOKENS, 2) if smoke else (TOKENS, 9)
    speeds = _checksum_speeds(num_rounds)
    yield speeds
    core_bytes_per_s = speeds.sides["one thread"]["median"] * 1e9
    for model in (QWEN_8, QWEN_4, DEEPSEEK):
        for path in LINK_TARGETS:
            yield _against_the_link(model, path, num_tokens, num_rounds, core_bytes_per_s)
    for transport in TRANSPORTS:
        for model in transport.built_in_ms:
            yield _against_the_built_in(transport, model, num_tokens, num_rounds)
    for path in (MEMORY, FILE):
        yield _steps_beside_loads(path, min(num_tokens, STEP_TOKENS), num_rounds)


def _checksum_speeds(num_rounds: int) -> Table:
    """They limit a load through host memory."""
    parts = [bytes([number + 1]) * (256 << 20) for number in range(3)]
    rates = defaultdict(list)
    for _ in range(num_rounds):
        for side, num_threads in (("one thread", 1), ("three threads", 3)):
            with ThreadPoolExecutor(num_threads) as threads:
                started_at = time.perf_counter()
                list(threads.map(checksum, parts))
                rates[side].append(sum(map(len, parts)) / (time.perf_counter() - started_at) / 1e9)
    return Table("This host's CRC-32C, measured", "GB/s", rates)


def _against_the_link(
    model: Model, path: str, num_tokens: int, num_rounds: int, core_bytes_per_s: float
) -> Table:
    loads = {}
    with Rank(model, num_tokens, path, A2) as rank:
        for way in (RUNS, OPERATORS):
            rank.use(operators=way == OPERATORS)
            loads[way] = [rank.load() for _ in range(num_rounds)]
        if path != DEVICE_BUFFERS:
            with a_core_for_each_checksum(core_bytes_per_s):
                loads[WITH_CORES] = [rank.load() for _ in range(num_rounds)]
    times_ms = {way: [1e3 * load.seconds for load in each] for way, each in loads.items()}
    times_ms[LINK] = [1e3 * model.kv_bytes(num_tokens) / A2["link_bytes_per_s"]] * num_rounds
    table = Table(f"{model.name}, {num_tokens:,} tokens, {path}, A2", "modelled ms", times_ms)
    name = f"{model.name}, {path}"
    for way in loads:
        target = None if way == RUNS else LINK_TARGETS[path]
        table.paired(way, LINK, f"{name}: {way} / link", at_most=target)
    calls = {way: max(load.calls for load in loads[way]) for way in (RUNS, OPERATORS)}
    for way, count in calls.items():
        table.check(f"copies, launches and waits by {way}, counted", count)
    share = calls[OPERATORS] / calls[RUNS]
    table.check(f"{name}: calls, {OPERATORS} / {RUNS}", share, at_most=0.166)
    return table


def _against_the_built_in(
    transport: Transport, model: Model, num_tokens: int, num_rounds: int
) -> Table:
    with Rank(model, num_tokens, DEVICE_BUFFERS, transport.chip, transport.bytes_per_s) as rank:
        rank.use(operators=True)
        ours_ms = [1e3 * rank.load().seconds for _ in range(num_rounds)]
    theirs_ms = [transport.built_in_ms[model] * num_tokens / TOKENS] * num_rounds
    name = f"{transport.name}, {model.name}"
    table = Table(name, "modelled ms", {"ours": ours_ms, "built-in": theirs_ms})
    table.paired("ours", "built-in", f"{name}: ours / built-in", at_most=transport.target)
    return table


def _steps_beside_loads(path: str, num_tokens: int, num_rounds: int) -> Table:
    """A stand-in for the model's thread makes small torch calls, while loads run without pause.

    Quicker loads leave it less time in each second, so the table also has its loss for each GB.
    """
    steps_ms, gb_per_step = defaultdict(list), defaultdict(list)
    with Rank(QWEN_8, num_tokens, path, A2) as rank, ThreadPoolExecutor(1) as beside:
        for _ in range(num_rounds):
            steps_ms[IDLE].append(_mean_step_ms())
            for way in (RUNS, OPERATORS):
                rank.use(operators=way == OPERATORS)
                has_ended = threading.Event()
                loading = beside.submit(_load_until, rank, has_ended)
                started_at = time.perf_counter()
                steps_ms[way].append(_mean_step_ms())
                step_s = (time.perf_counter() - started_at) / NUM_STEPS
                has_ended.set()
                gb_per_step[way].append(
                    QWEN_8.kv_bytes(num_tokens) / loading.result() * step_s / 1e9
                )
    table = Table(f"The model thread's step beside loads from {path}, measured", "ms", steps_ms)
    for way, gigabytes in gb_per_step.items():
        target = 1.15 if way == OPERATORS else None
        table.paired(way, IDLE, f"{path}: a step beside loads by {way} / idle", at_most=target)
        lost_ms = sum(steps_ms[way]) - sum(steps_ms[IDLE])
        table.check(f"ms lost for each GB by {way}", lost_ms / sum(gigabytes))
    return table


def _load_until(rank: Rank, has_ended: threading.Event) -> float:
    """Returns the mean seconds of a load."""
    torch.npu.set_device(torch.npu.current_device())
    times_s = [rank.load().seconds]
    while not has_ended.is_set():
        times_s.append(rank.load().seconds)
    return statistics.mean(times_s)


def _mean_step_ms() -> float:
    """Without this thread's own waits for a core, of which an NPU's host has enough.

    Those of the GIL's holder remain, so this is an upper bound.
    """
    small, times_s = torch.ones(8), []
    for _ in range(NUM_STEPS):
        started_at = time.perf_counter() - _waited_for_a_core_s()
        for _ in range(STEP_CALLS):
            torch.add(small, small)
        times_s.append(time.perf_counter() - _waited_for_a_core_s() - started_at)
    return 1e3 * statistics.mean(times_s)


def _waited_for_a_core_s() -> float:
    return int(Path("/proc/thread-self/schedstat").read_text().split()[1]) / 1e9
