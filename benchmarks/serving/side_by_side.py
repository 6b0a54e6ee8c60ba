"""CPU times that can be compared to a fraction of a percent.

A shared machine's speed drifts by far more than that from one second to the next. So the set-ups
do the same work at the same time on the same cores, where the kernel gives each a few milliseconds
in turn, and all meet the same machine. A set-up's time is that of all its engines' processes and of
its store's. It counts a wait that spins, and leaves out one that sleeps.
"""

import os
from collections.abc import Callable, Mapping
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from typing import TypeVar

import psutil

from benchmarks.fleet import Fleet, Side
from benchmarks.report import cpu_seconds, family
from vllm_kvpool.cli.engines.servers import Engine

_T = TypeVar("_T")


class SideBySide:
    """Each set-up's first engine runs on one core, and its second on the next."""

    def __init__(self, fleet: Fleet, set_ups: Mapping[str, Mapping[Side, Engine]]) -> None:
        self._fleet = fleet
        self._pids: dict[str, set[int]] = {name: set() for name in set_ups}
        cores = sorted(os.sched_getaffinity(0), reverse=True)
        for name, engines in set_ups.items():
            for number, (side, engine) in enumerate(engines.items()):
                engine.post("/collective_rpc", {"method": "keep_freed_memory"})
                for process in family(engine.process.pid):
                    _confine(process, cores[number % len(cores)])
                    self._pids[name].add(process.pid)
                if side.connector and (server := getattr(fleet.store(side), "process", None)):
                    self._pids[name].update(process.pid for process in family(server.pid))

    def run(self, work: Callable[[str], _T]) -> dict[str, tuple[_T, float]]:
        """Each set-up's result, and the CPU seconds of all its processes, its store's included."""
        before_s = {name: cpu_seconds(pids) for name, pids in self._pids.items()}
        with ThreadPoolExecutor(len(self._pids)) as clients:
            results = dict(zip(self._pids, clients.map(work, self._pids), strict=True))
        self._fleet.pause(at_least_s=0.2)  # for the last saves
        return {
            name: (results[name], cpu_seconds(pids) - before_s[name])
            for name, pids in self._pids.items()
        }


def _confine(process: psutil.Process, core: int) -> None:
    for thread in process.threads():
        with suppress(ProcessLookupError):
            os.sched_setaffinity(thread.id, {core})
