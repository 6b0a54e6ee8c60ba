"""An arena in which the release itself has evicted."""

import json
import subprocess
import sys

import pytest

from testkit.commands import kvpool, pool
from testkit.servers import Arena
from testkit.stores.tools import OK
from tests.e2e.release.package import LAST, released_package

MIB = 1 << 20
SAVE = """
import json, random, sys, time
from vllm_kvpool.backends import Context, load
backend, rng = load("memory")(Context(json.loads(sys.argv[1]))), random.Random(0)
backend.connect()
for number in range(200):
    value = memoryview(bytearray(b"\\xa5" * rng.randint(1, 100_000)))
    backend.put([f"{sys.argv[2]}{number}"], [value], [time.time_ns()])
"""


@pytest.mark.soak
def test_what_the_release_evicted_is_zeroed_and_what_it_stored_still_hits():
    with Arena("1MB") as arena:
        for turn in ("made", "shared"):  # the second finds the arena as this release left it
            argv = [sys.executable, "-c", SAVE, json.dumps(arena.options), turn]
            subprocess.run(argv, cwd=released_package(LAST), check=True)
            backend = arena.backend()
            sizes = dict(backend.entries(turn))
            assert arena.path.read_bytes()[-MIB:].count(0xA5) > sum(sizes.values()) > MIB // 2

            assert kvpool("clear", "--expired", *pool(**arena.options)).returncode == 0
            assert arena.path.read_bytes()[-MIB:].count(0) == MIB - sum(sizes.values())
            into = [memoryview(bytearray(size)) for size in sizes.values()]
            assert backend.get(list(sizes), into) == [OK] * len(sizes)
            assert {byte for each in into for byte in set(each)} == {0xA5}
