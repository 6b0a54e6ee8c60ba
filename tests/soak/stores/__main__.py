"""The stores' slow stories, and the suites on the two Mooncakes that vllm-ascend's images have.

They run in a network namespace, since SSD offload and 0.3.11's master listen everywhere.
"""

import os
import subprocess
import sys
from pathlib import Path

STORIES = "tests/soak/stores/mooncake_stories.py", "tests/soak/stores/mapped_stories.py"
SUITES = (
    "tests/backends/mooncake/test_mooncake.py::TestMooncake",
    "tests/backends/mooncake/test_mooncake_mapped.py",
    "tests/backends/mooncake/test_mooncake_stats.py",
    "tests/backends/mooncake/test_mooncake_erasure.py",
    "tests/backends/mooncake/test_mooncake_sweeps.py",
    "tests/backends/mooncake/test_mooncake_ports.py",
)
# Its master does not keep the order of quick lookups, and startup/setup.py tells of the second.
DIFFER_ON_0_3_14 = "evicts_a_prefix_from_its_end", "a_setup_that_failed_late"


def pytest(*arguments, **env):
    isolated = ["unshare", "--map-root-user", "--net", "sh", "-c", 'ip link set lo up && exec "$@"']
    env["PATH"] = f"{os.environ['PATH']}:/usr/sbin:/sbin"
    command = [*isolated, "-", sys.executable, "-m", "pytest", *arguments, *sys.argv[1:]]
    return subprocess.run(command, env=os.environ | env).returncode


def pytest_on(version, *paths, without):
    folder = Path(sys.prefix, "stores", f"mooncake-{version}")
    if not folder.is_dir():  # the installed Mooncake would pass in its place
        sys.exit(f"{folder} is missing; run `scripts/setup.sh soak`")
    first = os.pathsep.join(filter(None, [str(folder), os.environ.get("PYTHONPATH")]))
    left_out = " or ".join([*without, "another_user"])  # the namespace has only one user
    return pytest(*paths, "-k", f"not ({left_out})", PYTHONPATH=first)


statuses = [
    pytest(*STORIES, "-k", "not on_0_3_11"),
    pytest_on("0.3.11", *STORIES, *SUITES, without=["on_0_3_13"]),
    pytest_on(
        "0.3.14", *STORIES, "tests/backends/mooncake", without=["on_0_3_11", *DIFFER_ON_0_3_14]
    ),
]
sys.exit(any(statuses))
