"""Runs Python on one host, since a process can import only one vLLM."""

import os
import subprocess
import sys
from pathlib import Path

from testkit.hosts import releases

ROOT = Path(__file__).parents[2]
STOCK = "stock"  # the CPU engine's vLLM, with no vllm-ascend
HOSTS = (STOCK, *releases.VLLM_OF)
HOST_VARIABLE = "SIM_HOST"


def environment(host):
    """The whole environment of a process on `host`, which is unpacked first if need be."""
    path = [ROOT] if host == STOCK else [releases.install(host), ROOT]
    return os.environ | {
        HOST_VARIABLE: host,
        "PYTHONPATH": os.pathsep.join(map(str, path)),
        "PYTHONHASHSEED": "0",  # vLLM walks sets of request ids
        "VLLM_PLUGINS": "" if host == STOCK else "ascend,ascend_kv_connector",
        "VLLM_LOGGING_LEVEL": "ERROR",
        "HF_HUB_OFFLINE": "1",
        "OMP_NUM_THREADS": "1",
    }


def run(host, *arguments, **options):
    command = [sys.executable, *arguments]
    return subprocess.run(command, env=environment(host), cwd=ROOT, text=True, **options)
