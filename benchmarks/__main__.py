"""Run the benchmarks: print their tables, and write their JSON to build/bench/."""

import argparse
import importlib
import json
import os
import signal
import subprocess
import sys
import tempfile
import time
from collections.abc import Iterator
from contextlib import closing
from pathlib import Path
from typing import Any

from benchmarks import report
from benchmarks.fleet import Fleet
from benchmarks.report import Invalid, Table
from benchmarks.serving import handoff, hits, saving, slow_store, start_up, throughput
from vllm_kvpool.backends import Context, Outcome
from vllm_kvpool.backends.file import FileBackend
from vllm_kvpool.cli.bench import trace as traces
from vllm_kvpool.errors import ConfigError
from vllm_kvpool.store.chunks import date_blocks

ON_ENGINES = {
    "ttft": hits.shared_memory,
    "ttft-mooncake": hits.mooncake,
    "builtin": hits.builtin,
    "fixed": hits.fixed_cost,
    "overhead": saving.overhead,
    "slow": slow_store.slow_store,
    "handoff": handoff.handoff,
    "startup": start_up.start_up,
    "conversations": throughput.conversations,
}
# The module of each section that is a function of its own name. Most import torch or vLLM.
BY_MODULE = {
    "npu": "npu.loads",
    "replicas": "replicas",
    "growth": "scheduler.growth",
    "queue": "scheduler.queue",
    "compressed": "scheduler.compressed",
    "burst": "scheduler.burst",
    "housekeeping": "housekeeping",
    "sweeps": "sweeps",
    "s3": "s3",
    "s3_requests": "s3_requests",
    "trace_replay": "trace_replay",
    "copying": "copying",
    "shares": "shares",
}
SECTIONS = (
    *ON_ENGINES,
    "replay",
    *BY_MODULE,
    "datapath",
    "files",
    "capacity",
    "sparse",
)
NEED_A_TRACE = ("replay", "capacity")
CAPACITIES = (3000, 10000, 30000)  # in blocks


def main() -> int:
    args = _arguments()
    signal.signal(signal.SIGTERM, signal.default_int_handler)  # so that the engines are stopped
    folder = report.RESULTS / ("smoke" if args.smoke else "stock" if args.stock else "")
    print("{cpu}, {cores} cores, {memory_gib} GiB, vLLM {vllm}".format(**report.machine()))
    if args.smoke:
        print("A smoke run: it shows that the benchmarks work, and its figures mean nothing.")
    unmet, failed = [], []
    with Fleet(folder / "logs", smoke=args.smoke, stock=args.stock) as fleet:
        for section in args.sections:
            started, tables = time.monotonic(), []
            print(f"\n== {section}", flush=True)
            (folder / f"{section}.json").unlink(missing_ok=True)
            result: dict[str, Any] = {"tables": tables}
            try:
                for table in _run(section, fleet, args.trace, result):
                    print(table, flush=True)
                    tables.append(table)
            except (Invalid, OSError, subprocess.CalledProcessError) as error:
                print(f"{section} failed: {error}\nLogs are in {fleet.logs}.", file=sys.stderr)
                failed.append(section)
                continue
            finally:
                fleet.clear()
            report.write(folder, section, result)
            checks = [check for table in tables for check in table.checks]
            unmet += [
                f"{check['verdict'].capitalize()}, {section}: {check['name']}"
                for check in checks
                if check["verdict"] not in (None, "met")
            ]
            print(f"\n{section} took {time.monotonic() - started:.0f} s", flush=True)
    print(f"\nResults are in {folder}.")
    for line in unmet + [f"Failed: {name}" for name in failed]:
        print(line)
    return 1 if failed else 0


def _arguments() -> argparse.Namespace:
    parser = argparse.ArgumentParser(prog="python -m benchmarks", description=__doc__)
    add = parser.add_argument
    add("sections", nargs="*", metavar="section", help=f"any of {', '.join(SECTIONS)}")
    add("--trace", type=Path, metavar="FILE", help="in Mooncake's format, for replay and capacity")
    add("--smoke", action="store_true", help="check the benchmarks: a tiny model, few rounds")
    add("--stock", action="store_true", help="do not fork the engines that take turns; slower")
    args = parser.parse_args()
    if unknown := [name for name in args.sections if name not in SECTIONS]:
        parser.error(f"no section named {unknown[0]!r}; choose from {', '.join(SECTIONS)}")
    if not args.trace and (needy := [name for name in args.sections if name in NEED_A_TRACE]):
        parser.error(f"{needy[0]} needs --trace FILE")
    if args.trace:
        try:
            traces.read(args.trace)
        except ConfigError as error:
            parser.error(str(error))
    chosen = args.sections or [name for name in SECTIONS if args.trace or name not in NEED_A_TRACE]
    args.sections = [name for name in SECTIONS if name in chosen]
    return args


def _run(section: str, fleet: Fleet, trace: Path | None, result: dict[str, Any]) -> Iterator[Table]:
    """A section that is another program puts that program's JSON into `result`."""
    if section in ON_ENGINES:
        return ON_ENGINES[section](fleet)
    if section in BY_MODULE:
        module = importlib.import_module(f"benchmarks.{BY_MODULE[section]}")
        return getattr(module, section)(fleet.smoke)
    match section:
        case "replay":
            return throughput.replay(fleet, trace)
        case "datapath":
            return _datapath(
                result, *(["--rounds=1", "--mib=16"] if fleet.smoke else ["--rounds=5"])
            )
        case "sparse":
            from benchmarks.serving.sparse import sparse

            return sparse(fleet.model, fleet.logs, fleet.smoke)
        case "files":
            return _files(result, *(["--files=20000"] if fleet.smoke else []))
    return _capacity(result, trace, *CAPACITIES)


def _json_of(module: str, *arguments: str) -> Any:
    """Its pools are in memory. On a disk, making a million files takes minutes."""
    argv, env = [sys.executable, "-m", module, *arguments, "--json"], {"TMPDIR": "/dev/shm"}
    run = subprocess.run(argv, env=os.environ | env, stdout=subprocess.PIPE, check=True)
    return json.loads(run.stdout)


def _datapath(result: dict[str, Any], *arguments: str) -> Iterator[Table]:
    from benchmarks import datapath

    result |= _json_of("benchmarks.datapath", *arguments)
    table = Table("The rows above that have a target", "ratios", {})
    for case in result["cases"]:
        print(datapath.table(case))
        for row in (row for row in case["operations"] if row["target"]):
            name = f"{case['case']}: {row['operation']}"
            table.check(name, row["ratio"]["median"], at_most=row["target"])
        for row in (row for row in case["operations"] if row["cpu_target"]):
            name = f"{case['case']}: {row['operation']}, in CPU time"
            table.check(name, row["cpu_memcpys"]["median"], at_most=row["cpu_target"])
    yield table


def _files(result: dict[str, Any], *arguments: str) -> Iterator[Table]:
    result |= _json_of("benchmarks.files", *arguments)
    few, many = (f"{files:,} files" for files in result["files"])
    samples = {
        f"{name}, {size}": [cost]
        for name, costs in result["cpu_us"].items()
        for size, cost in zip((few, many), costs, strict=True)
    }
    table = Table("The file backend's median cost", "CPU us", samples)
    for name in result["cpu_us"]:
        table.ratio(f"{name}, {many}", f"{name}, {few}", f"{name}, larger / smaller", at_most=1.5)
    yield table


def _capacity(result: dict[str, Any], trace: Path, *capacities: int) -> Iterator[Table]:
    """What `kvpool bench --trace` says at each capacity, and what a real folder then gives."""
    command = ("vllm_kvpool.cli.main", "bench", f"--trace={trace}")
    runs, cpu_s = [], {}
    for blocks in capacities:
        before_s = _children_cpu_s()
        runs.append(_json_of(*command, f"--capacity={blocks}"))
        cpu_s[f"{blocks:,} blocks"] = [_children_cpu_s() - before_s]
    result |= runs[0] | {"capacities": [row for run in runs for row in run["capacities"]]}
    print(traces.table(result))
    table = Table("kvpool bench --trace, for one capacity", "CPU s", cpu_s)
    for side in cpu_s:
        table.limit(side, at_most=15)
    yield table

    requests, num_references, _, block_size = traces.load(trace)
    for row in result["capacities"]:
        row["file_hit_rate"] = _file_hits(requests, block_size, row["blocks"]) / num_references
        names = {"file": "file_hit_rate", "LRU": "hit_rate"}
        rates = {side: 100 * row[name] for side, name in names.items()}
        samples = {side: [rate] for side, rate in rates.items()}
        table = Table(f"Hit rate at {row['blocks']:,} blocks", "%", samples)
        table.check("file - LRU", rates["file"] - rates["LRU"], at_least=-0.3)
        yield table


def _children_cpu_s() -> float:
    times = os.times()
    return times.children_user + times.children_system


def _file_hits(requests: list[list[int]], block_size: int, capacity: int) -> int:
    """With an engine's calls and dates. Each object has one byte, so the capacity counts blocks."""
    num_hits, one_byte = 0, memoryview(bytearray(1))
    with tempfile.TemporaryDirectory(prefix="kvpool-trace-", dir="/dev/shm") as folder:
        context = Context({"fs_storage_path": folder, "fs_capacity": capacity})
        with closing(FileBackend(context)) as pool:
            pool.connect()
            for second, blocks in enumerate(requests, start=1):
                starts = range(0, len(blocks) * block_size, block_size)
                keys = (f"{block:x}" for block in blocks)
                dates = dict(zip(keys, date_blocks(second * 10**9, starts), strict=True))
                found = dict(zip(dates, pool.exists(list(dates)), strict=True))
                num_hits += [*found.values(), Outcome.ABSENT].index(Outcome.ABSENT)
                stored = [key for key in dates if found[key] is Outcome.OK]
                new = [key for key in dates if found[key] is not Outcome.OK]
                pool.touch(stored, [dates[key] for key in stored])
                outcomes = pool.put(new, [one_byte] * len(new), [dates[key] for key in new])
                if set(outcomes) - {Outcome.OK}:
                    raise Invalid(f"the folder took no more objects: {pool.last_error}")
    return num_hits


if __name__ == "__main__":
    sys.exit(main())
