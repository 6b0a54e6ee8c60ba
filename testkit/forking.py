"""What a fork server of testkit/engines.py does, whichever vLLM it holds.

Nothing of the pool is imported here, so each engine finds and loads the plugin by itself.
"""

import atexit
import ctypes
import functools
import gc
import importlib
import logging
import logging.config
import multiprocessing
import os
import runpy
import signal
import sys
import threading
from pathlib import Path
from unittest import mock

import torch
import vllm.logger
import zmq
from vllm.distributed.device_communicators.shm_broadcast import SpinCondition
from vllm.model_executor.models import registry
from vllm.utils import system_utils


def _notify(self, send=SpinCondition.notify):
    """ZMQ drops a ping until it notices that the last has left, which can take 3 million cycles.

    A reader that no longer spins would then sleep for 5 s. Reading EVENTS makes ZMQ notice at once.
    """
    self.local_notify_socket.get(zmq.EVENTS)
    send(self)


def _configure_logging(config):
    """Python empties every logger's cache once for each logger, and vLLM has a thousand."""
    with mock.patch.object(logging.Manager, "_clear_cache", lambda _: None):
        logging.config.dictConfig(config)
    logging.root.manager._clear_cache()


vllm.logger.dictConfig = _configure_logging
# vLLM starts a fresh interpreter for the core, for each worker and to inspect the model class.
system_utils.get_mp_context = lambda: multiprocessing.get_context("fork")
registry._run_in_subprocess = lambda inspect: inspect()
# An idle engine spins for a second, on a core that the engine under test needs.
SpinCondition.__init__ = functools.partialmethod(SpinCondition.__init__, busy_loop_s=0.001)
SpinCondition.notify = _notify
atexit.register(os._exit, 0)  # taking vLLM's modules apart is slow and noisy


def preload(modules):
    """Import these now, and keep the collector of each fork from walking them."""
    for module in modules:
        importlib.import_module(module)
    gc.freeze()


def run(argv, env, log, beside):
    """Become `python -m ...`, as if just started with these arguments and this environment."""
    os.setsid()
    os.chdir(log.parent)
    for namespace in ("user", "net") if beside else ():
        with open(f"/proc/{beside}/ns/{namespace}") as handle:
            if ctypes.CDLL(None, use_errno=True).setns(handle.fileno(), 0):
                raise OSError(ctypes.get_errno(), f"cannot enter the {namespace} namespace")
    threading.Thread(target=_die_with_the_tests, daemon=True).start()
    with open(log, "ab") as output:
        os.dup2(output.fileno(), 1)
        os.dup2(output.fileno(), 2)
    os.environ.update(env)
    if env.get("HIDE_AVX512_BF16"):
        torch.cpu._is_avx512_bf16_supported = lambda: False
    checkout = str(Path(__file__).parents[1])
    first = [folder for folder in env.get("PYTHONPATH", "").split(os.pathsep) if folder]
    sys.path[:] = first + [folder for folder in sys.path if folder not in ("", checkout)]
    if first:  # those folders may hold another copy of what the call to this function imported
        for name in [name for name in sys.modules if name.startswith("vllm_kvpool")]:
            del sys.modules[name]
    importlib.invalidate_caches()
    _python, _m, *sys.argv = argv
    sys.modules.pop(sys.argv[0], None)
    runpy.run_module(sys.argv[0], run_name="__main__")


def _die_with_the_tests():
    multiprocessing.parent_process().join()
    os.killpg(0, signal.SIGKILL)
