"""Draw time to first token from the JSON of `python -m benchmarks ttft`."""

import argparse
import json
from pathlib import Path
from typing import Any

from matplotlib.figure import Figure

from benchmarks.latency import NO_CACHE, OWN_CACHE
from benchmarks.report import RESULTS

OURS, PEER, ENGINE = "#0b6fa4", "#e0913a", "#a6a6a6"


def draw(result: dict[str, Any]) -> Figure:
    """One panel a table, since only the sides of one table were measured in turn."""
    tables = result["tables"]
    panels = [{k: v for k, v in table["sides"].items() if k != NO_CACHE} for table in tables]
    longest = max(row["max"] for panel in panels for row in panel.values())
    figure = Figure(figsize=(8.5, 5.2), dpi=130, layout="constrained")
    all_axes = figure.subplots(len(panels), sharex=True, height_ratios=list(map(len, panels)))
    for axes, table, panel in zip(all_axes, tables, panels, strict=True):
        rows = sorted(panel.items(), key=lambda item: item[1]["median"], reverse=True)
        for y, (side, row) in enumerate(rows):
            median = row["median"]
            colour = OURS if side.startswith("ours") else ENGINE if side == OWN_CACHE else PEER
            spread = [[median - row["min"]], [row["max"] - median]]
            axes.barh(y, median, 0.7, color=colour, xerr=spread, error_kw={"lw": 1, "capsize": 2})
            axes.text(row["max"] + longest / 80, y, f"{median:,.0f} ms", va="center")
        axes.set_yticks(range(len(rows)), [_name(side) for side, _ in rows])
        title = table["title"].partition(": ")[2]
        cold = table["sides"].get(NO_CACHE)
        note = f" (no cache: {cold['median']:,.0f} ms)" if cold else ""
        axes.set_title(title[0].upper() + title[1:] + note, loc="left", fontsize=10, weight="bold")
        axes.set_xlim(0, longest * 1.15)
        axes.spines[["top", "right"]].set_visible(False)
        axes.tick_params(left=False)
    all_axes[-1].set_xlabel("Milliseconds: median, least and most. Shorter is better.")
    machine = "{cpu}, {cores} cores, vLLM {vllm}, no NPU".format(**result["machine"])
    figure.suptitle(f"{tables[0]['title'].partition(': ')[0]}\n{machine}", fontsize=11)
    return figure


def _name(side: str) -> str:
    name = side.partition(",")[0].replace("ours", "vllm-kvpool")
    names = {"peer": "vLLM's MooncakeStoreConnector", OWN_CACHE: "The engine's own prefix cache"}
    return names.get(name, name)


def main() -> None:
    parser = argparse.ArgumentParser(prog="python -m benchmarks.plot", description=__doc__)
    parser.add_argument("--input", type=Path, default=RESULTS / "ttft.json")
    parser.add_argument("--output", type=Path, default=RESULTS.parents[1] / "docs/img/ttft.png")
    args = parser.parse_args()
    if not args.input.is_file():
        parser.error(f"there is no {args.input}; run `make bench ARGS=ttft` first")
    args.output.parent.mkdir(parents=True, exist_ok=True)
    draw(json.loads(args.input.read_text())).savefig(args.output)
    print(f"Wrote {args.output}")


if __name__ == "__main__":
    main()
