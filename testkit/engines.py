"""Engines for tests. They fork from one process that has already imported vLLM.

A cold `vllm serve` imports vLLM in each of its processes, which is nearly all of its start-up time.
"""

import contextlib
import functools
import importlib
import multiprocessing
import multiprocessing.forkserver
import multiprocessing.spawn
import multiprocessing.util
import os
import re
import signal
import threading
from pathlib import Path
from unittest import mock

import psutil

from vllm_kvpool.cli.engines import servers

CHECKOUT = Path(__file__).parents[1]
# One unbound thread each: the models are tiny, and several engines share few cores.
THREADS = {"OMP_NUM_THREADS": "1", "VLLM_CPU_OMP_THREADS_BIND": "nobind"}


class ForkServer:
    """A process that imports the module `preloaded` under `env`, and then only forks."""

    _starting = threading.Lock()

    def __init__(self, preloaded, env):
        self._preloaded = preloaded
        self._server = multiprocessing.forkserver.ForkServer()
        self._server.set_forkserver_preload([preloaded])
        env = {"PYTHONPATH": str(CHECKOUT), **env, **THREADS}
        env["TMPDIR"] = multiprocessing.util.get_temp_dir()  # vLLM leaves its sockets behind
        with mock.patch.dict(os.environ, env):
            self._server.ensure_running()

    def fork(self, *arguments):
        """A started `multiprocessing.Process` that calls `forking.run` with these arguments."""
        context = multiprocessing.get_context("forkserver")
        child = context.Process(target=_run, args=(self._preloaded, *arguments))
        # multiprocessing knows of one server only, and a process can hold only one vLLM.
        ours = {"connect_to_new_process": self._server.connect_to_new_process}
        with (
            self._starting,
            mock.patch.multiple(multiprocessing.forkserver, **ours),
            mock.patch.object(multiprocessing.spawn, "get_preparation_data", _without_main),
        ):
            child.start()
        return child


class Forked:
    """`python -m ...` in a child of a fork server, with Popen's `pid` and `poll`.

    It runs in the log's folder, and in the network of process `beside` if one is given.
    """

    def __init__(self, argv, env, log, beside=None, server=None):
        log.write_bytes(b"")
        self._child = (server or _fork_server()).fork(argv, {**env, **THREADS}, log, beside)
        self.pid = self._child.pid

    def poll(self):
        return self._child.exitcode


class Engine(servers.SmallEngine):
    clean_up_s = 0  # forked engines use the tests' resource tracker

    def _launch(self, argv, env):
        return launch(argv, env, self.log)

    def stop(self):
        """Kill it, as vLLM does with its core and its workers as soon as it gets SIGTERM.

        Also removes the shared memory that the ranks of a CPU engine leave behind.
        """
        mapped = set()
        if self.process.poll() is None:
            with contextlib.suppress(psutil.Error):
                for child in psutil.Process(self.process.pid).children(recursive=True):
                    maps = Path(f"/proc/{child.pid}/maps")
                    with contextlib.suppress(OSError):
                        mapped.update(re.findall(r"/dev/shm/vllm_dist_\S+", maps.read_text()))
            self.send(signal.SIGKILL)
        super().stop()
        for path in mapped:
            Path(path).unlink(missing_ok=True)


def launch(argv, env, log, beside=None):
    """Start a `python -m ...` that uses vLLM's CPU engine, as the leader of a new process group."""
    return Forked(argv, env, log, beside)


def entering(pid):
    """The start of a command that runs in the user and network namespaces of a process."""
    return ["nsenter", f"--target={pid}", "--user", "--net", "--preserve-credentials"]


@functools.cache
def _fork_server():
    # Or an engine that drafts from n-grams compiles for 10 s, and then spins on every core.
    numba = {"NUMBA_DISABLE_JIT": "1", "NUMBA_NUM_THREADS": "1"}
    return ForkServer("testkit.preloaded", servers.ENV | servers.CPU_ENV | numba)


def _without_main(name, describe=multiprocessing.spawn.get_preparation_data):
    """What a child takes over from this process, but for the main module, which is often pytest."""
    return {key: value for key, value in describe(name).items() if "init_main" not in key}


def _run(preloaded, *arguments):
    importlib.import_module(preloaded)  # again, since the server hides an ImportError
    from testkit import forking

    del os.environ["PYTHONPATH"]
    forking.run(*arguments)
