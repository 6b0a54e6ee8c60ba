"""`kvpool copy` from folder to folder, against `cp -r`. Times include a process's start.

python -m benchmarks.copying [--smoke]

The source is in the page cache, and neither side waits for the disk. TMPDIR chooses the filesystem.
The command starts from compiled bytecode, as an installed one does.
"""

import json
import os
import shutil
import subprocess
import sys
import tempfile
import time
from collections.abc import Iterator
from functools import partial
from pathlib import Path

from benchmarks.report import Invalid, Table
from testkit import commands
from vllm_kvpool.sizes import format_size

# One shard of a block of 128 tokens of Qwen3-8B, and of 16 tokens of a small model.
POOLS = ((2304 << 10, 1024), (64 << 10, 16384))  # an object's bytes, and their number
ROUNDS = 6  # the fewest that give an interval


def copying(smoke: bool) -> Iterator[Table]:
    for size, count in POOLS:
        yield _compare(size, count // 128 if smoke else count, 1 if smoke else ROUNDS)


def _compare(size: int, count: int, rounds: int) -> Table:
    with tempfile.TemporaryDirectory() as folder:
        source, target = Path(folder, "source"), Path(folder, "target")
        commands.fill(source, count, size=size)
        to = commands.pool(fs_storage_path=target)[1]
        ours = [commands.BIN / "kvpool", "copy", *commands.pool(fs_storage_path=source)]
        sides = {
            "cp -r": ["cp", "-r", source, target],
            "kvpool copy": [*ours, "--json", "--to", to],
        }
        samples: dict[str, list[float]] = {side: [] for side in sides}
        env = os.environ | {"PYTHONDONTWRITEBYTECODE": "", "PYTHONPYCACHEPREFIX": f"{folder}/pyc"}
        run = partial(subprocess.run, env=env, capture_output=True, text=True, check=True)
        run([*ours, "--help"])
        os.sync()
        for number in range(rounds):
            for side in sorted(sides, reverse=bool(number % 2)):
                started = time.perf_counter()
                done = run(sides[side])
                samples[side].append(time.perf_counter() - started)
                if done.stdout and json.loads(done.stdout)["stores"][0]["copied"] != count:
                    raise Invalid(f"not every object was copied: {done.stdout}")
                shutil.rmtree(target)
    table = Table(f"Folder to folder, {count:,} objects of {format_size(size)}", "s", samples)
    table.paired("kvpool copy", "cp -r", at_most=2)
    return table


if __name__ == "__main__":
    for each in copying("--smoke" in sys.argv):
        print(each, flush=True)
