"""The stores' slow stories, and the contract suite on the Mooncake that vllm-ascend's images have.

They run in a network namespace, since SSD offload and that Mooncake's master listen everywhere.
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
)


def pytest(*arguments, **env):
    isolated = ["unshare", "--map-root-user", "--net", "sh", "-c", 'ip link set lo up && exec "$@"']
    env["PATH"] = f"{os.environ['PATH']}:/usr/sbin:/sbin"
    command = [*isolated, "-", sys.executable, "-m", "pytest", *arguments, *sys.argv[1:]]
    return subprocess.run(command, env=os.environ | env).returncode


older = str(Path(sys.prefix, "stores", "mooncake-0.3.11"))
older = os.pathsep.join(filter(None, [older, os.environ.get("PYTHONPATH")]))
statuses = [
    pytest(*STORIES, "-k", "not on_0_3_11"),
    # The namespace has only one user.
    pytest(*STORIES, *SUITES, "-k", "not on_0_3_13 and not another_user", PYTHONPATH=older),
]
sys.exit(any(statuses))
