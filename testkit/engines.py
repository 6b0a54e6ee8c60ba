"""Engines for tests. On a CPU they fork from one process that has already imported vLLM.

A cold `vllm serve` imports vLLM in each of its processes, which is nearly all of its start-up time.
"""

import contextlib
import functools
import multiprocessing
import multiprocessing.forkserver
import multiprocessing.util
import os
import re
import subprocess
from pathlib import Path
from unittest import mock

import psutil

from vllm_kvpool.cli.engines import servers

CHECKOUT = Path(__file__).parents[1]
# One unbound thread each: the models are tiny, and several engines share few cores.
THREADS = {"OMP_NUM_THREADS": "1", "VLLM_CPU_OMP_THREADS_BIND": "nobind"}


class Forked:
    """`python -m ...` in a child of the fork server, with Popen's `pid` and `poll`.

    It runs in the log's folder, and in the network of process `beside` if one is given.
    """

    def __init__(self, argv, env, log, beside=None):
        log.write_bytes(b"")
        arguments = (argv, {**env, **THREADS}, log, beside)
        self._child = _fork_server().Process(target=_run, args=arguments)
        self._child.start()
        self.pid = self._child.pid

    def poll(self):
        return self._child.exitcode


class Engine(servers.SmallEngine):
    clean_up_s = 0 if servers.on_cpu() else 2  # forked engines use the tests' resource tracker

    def _launch(self, argv, env):
        return launch(argv, env, self.log)

    def stop(self):
        """Also removes the shared memory that the ranks of a CPU engine leave behind."""
        mapped = set()
        if self.process.poll() is None:
            with contextlib.suppress(psutil.Error):
                for child in psutil.Process(self.process.pid).children(recursive=True):
                    maps = Path(f"/proc/{child.pid}/maps")
                    with contextlib.suppress(OSError):
                        mapped.update(re.findall(r"/dev/shm/vllm_dist_\S+", maps.read_text()))
        super().stop()
        for path in mapped:
            Path(path).unlink(missing_ok=True)


def launch(argv, env, log, beside=None):
    """Start a `python -m ...` that uses vLLM, as the leader of a new process group."""
    if servers.on_cpu():
        return Forked(argv, env, log, beside)
    with log.open("wb") as output:
        return subprocess.Popen(
            [*(entering(beside) if beside else ()), *argv],
            env=env,
            cwd=log.parent,
            stdout=output,
            stderr=output,
            start_new_session=True,
        )


def entering(pid):
    """The start of a command that runs in the user and network namespaces of a process."""
    return ["nsenter", f"--target={pid}", "--user", "--net", "--preserve-credentials"]


@functools.cache
def _fork_server():
    context = multiprocessing.get_context("forkserver")
    context.set_forkserver_preload(["testkit.preloaded"])
    env = {**servers.ENV, **servers.CPU_ENV, **THREADS, "PYTHONPATH": str(CHECKOUT)}
    env["TMPDIR"] = multiprocessing.util.get_temp_dir()  # vLLM leaves its sockets behind
    with mock.patch.dict(os.environ, env):
        multiprocessing.forkserver.ensure_running()
    return context


def _run(*arguments):
    from testkit import preloaded

    del os.environ["PYTHONPATH"]
    preloaded.run(*arguments)
