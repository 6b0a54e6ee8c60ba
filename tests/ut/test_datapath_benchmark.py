import json
import subprocess
import sys
from pathlib import Path


def test_the_benchmark_moves_the_right_bytes_on_every_path_and_reports_each():
    options = ["--json", "--case=blocks of 64", "--mib=1", "--rounds=1"]
    printed = subprocess.check_output(
        [sys.executable, "-m", "benchmarks.datapath", *options], cwd=Path(__file__).parents[2]
    )

    [case] = json.loads(printed)["cases"]
    assert case["bytes"] == 4096 * 36 * 2 * 128 * 2
    assert {row["operation"]: (row["baseline"], row["target"]) for row in case["operations"]} == {
        "memcpy": ("memcpy", None),
        "gather": ("memcpy", 1.3),
        "scatter": ("memcpy", 1.3),
        "file load": ("memcpy", 2.5),
        "Mooncake load": ("peer's scatter lists", 0.5),
        "peer's scatter lists": ("memcpy", None),
    }
    assert all(row["cpu_seconds"]["median"] > 0 for row in case["operations"])
