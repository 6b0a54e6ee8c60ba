"""A section's samples and ratios, as a table and as JSON."""

import importlib.metadata
import json
import os
import platform
import re
import statistics
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

RESULTS = Path(__file__).parents[1] / "build" / "bench"


class Invalid(Exception):
    """A timed run did not do what its row says, so it gives no figure."""


def machine() -> dict[str, Any]:
    cpu = re.search(r"model name\s*: (.*)", Path("/proc/cpuinfo").read_text())
    return {
        "cpu": cpu[1] if cpu else platform.machine(),
        "cores": len(os.sched_getaffinity(0)),
        "memory_gib": round(os.sysconf("SC_PAGE_SIZE") * os.sysconf("SC_PHYS_PAGES") / 2**30),
        "vllm": importlib.metadata.version("vllm"),
    }


class Table:
    """Sides that were measured in turn. Only the sides of one table are compared."""

    def __init__(self, title: str, unit: str, samples: Mapping[str, Sequence[float]]) -> None:
        self.title, self.unit = title, unit
        self.sides = {
            side: {
                "median": statistics.median(values),
                "min": min(values),
                "max": max(values),
                "samples": list(values),
            }
            for side, values in samples.items()
        }
        self.checks: list[dict[str, Any]] = []

    def ratio(self, side: str, other: str, name: str = "", **target: float) -> None:
        value = self.sides[side]["median"] / self.sides[other]["median"]
        self.check(name or f"{side} / {other}", value, **target)

    def limit(self, side: str, at_most: float) -> None:
        self.check(f"{side}, in {self.unit}", self.sides[side]["median"], at_most=at_most)

    def check(
        self, name: str, value: float, at_most: float | None = None, at_least: float | None = None
    ) -> None:
        target, met = None, None
        if at_most is not None:
            target, met = f"at most {at_most}", value <= at_most
        elif at_least is not None:
            target, met = f"at least {at_least}", value >= at_least
        self.checks.append({"name": name, "value": value, "target": target, "met": met})

    def __str__(self) -> str:
        width = max(map(len, [*self.sides, *(check["name"] for check in self.checks)]))
        lines = [f"\n{self.title} ({self.unit})"]
        for side, row in self.sides.items():
            line, count = f"  {side:{width}}  {_figure(row['median']):>8}", len(row["samples"])
            spread = f"  median of {count}, from {_figure(row['min'])} to {_figure(row['max'])}"
            lines.append(line + spread if count > 1 else line)
        for check in self.checks:
            verdict = f"  {check['target']}: {'met' if check['met'] else 'MISSED'}"
            line = f"  {check['name']:{width}}  {check['value']:8.3f}"
            lines.append(line + verdict if check["target"] else line)
        return "\n".join(lines)


def _figure(value: float) -> str:
    return f"{value:,.0f}" if value >= 1000 else f"{value:.1f}" if value >= 10 else f"{value:#.3g}"


def write(folder: Path, section: str, result: Mapping[str, Any]) -> None:
    folder.mkdir(parents=True, exist_ok=True)
    text = json.dumps({"machine": machine(), **result}, indent=2, default=vars)
    (folder / f"{section}.json").write_text(text + "\n")
