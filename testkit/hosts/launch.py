"""Runs Python on one host, since a process can import only one vLLM."""

import os
import subprocess
import sys
from pathlib import Path

from testkit.hosts import releases

ROOT = Path(__file__).parents[2]
STOCK = "stock"  # the CPU engine's vLLM, with no vllm-ascend
HOSTS = (STOCK, *releases.VLLM_OF)
IN_CI = (STOCK, "0.23.0.post1", "0.35.0rc1")  # with the newest stable release, and the newest
HOST_VARIABLE = "SIM_HOST"


def run(host, *arguments, **options):
    path = [ROOT] if host == STOCK else [releases.install(host), ROOT]
    env = os.environ | {
        HOST_VARIABLE: host,
        "PYTHONPATH": os.pathsep.join(map(str, path)),
        "PYTHONHASHSEED": "0",  # vLLM walks sets of request ids
        "VLLM_PLUGINS": "" if host == STOCK else "ascend,ascend_kv_connector",
        "VLLM_LOGGING_LEVEL": "ERROR",
        "HF_HUB_OFFLINE": "1",
        "OMP_NUM_THREADS": "1",
    }
    return subprocess.run([sys.executable, *arguments], env=env, cwd=ROOT, text=True, **options)


def run_scenarios(host, *arguments, **options):
    """`arguments` go to pytest, and may name files of scenarios."""
    pytest = ["-m", "pytest", "--override-ini=testpaths=tests/sim/scenarios"]
    return run(host, *pytest, *arguments, **options)
