"""Where the product meets the simulation. Everything else in it runs as shipped."""

import concurrent.futures
import functools
import importlib
import pkgutil
import threading
import time
import types

import zmq
from vllm.distributed import model_parallel_is_initialized

import vllm_kvpool
from testkit.sim import loop, sockets
from testkit.sim.engine.executor import Rank
from vllm_kvpool import plugin
from vllm_kvpool.ascend_store.engine import versions
from vllm_kvpool.ascend_store.engine.fingerprint import code
from vllm_kvpool.ascend_store.scheduler import inflight
from vllm_kvpool.ascend_store.weights import rank
from vllm_kvpool.ascend_store.worker import devices, formats_npu, tensors, worker
from vllm_kvpool.backends import expiry
from vllm_kvpool.memory.device import Device
from vllm_kvpool.transfer import threads, tiers

# The command, the real stores, the NPU's driver and the real thread pool never run here.
NOT_SIMULATED = tuple(
    f"vllm_kvpool.{name}" for name in ("cli", "backends", "memory.npu", "transfer.threads")
)
# Where real clocks, threads and sockets come from.
OUTSIDE_WORLD = {"time", "datetime", "threading", "_thread", "concurrent", "asyncio"}
OUTSIDE_WORLD |= {"multiprocessing", "subprocess", "socket", "select", "selectors", "zmq"}


class LateDevice(Device):
    """Copies on a stream of its own: only a fence orders them after the model's queued work."""

    def __init__(self, rank):
        self._rank = rank

    def fence(self):
        memory = self._rank.memory
        return functools.partial(memory.run_until, memory.queued)

    def _check(self, blocks):
        engine = self._rank.engine
        loop.pause()
        for block in map(engine.pool.blocks.__getitem__, blocks):
            engine.world.expect(block.ref_cnt and not block.is_null, "copied a free or null block")
        if engine.world.device_fails():
            raise OSError("injected device fault")

    def gather(self, unit, blocks, *rest):
        self._check(blocks)
        return super().gather(unit, blocks, *rest)

    def scatter(self, unit, blocks, *rest):
        self._check(blocks)
        self._rank.scattered += len(blocks)
        return super().scatter(unit, blocks, *rest)


def _noting_saves(start_save):
    def wrapper(self, job, cursor):
        loop.Loop.current.world.oracle.note(job, cursor.request)
        start_save(self, job, cursor)

    return wrapper


def _open_backend(names, context, device):
    return Rank.building.engine.world.store.client(context, Rank.building)


def _weight_parts(vllm_config, *, is_last_stage=True):
    """The checkpoint's digest, as if it had been ready by the end of the load."""
    parts = {"weights": f"checkpoint {Rank.building.engine.model.weights}"}
    if is_last_stage and rank.fingerprint.draft_model(vllm_config):
        parts["draft"] = "drafter"
    future = concurrent.futures.Future()
    future.set_result(parts)
    return future


def _worker_rank(vllm_config, ask_process_groups=versions.worker_rank):
    if model_parallel_is_initialized():  # as it is for the workers of a real family
        return ask_process_groups(vllm_config)
    return versions.Rank(Rank.building.tp_rank, Rank.building.pp_rank)


@functools.cache
def simulated_modules():
    found = pkgutil.walk_packages(vllm_kvpool.__path__, "vllm_kvpool.")
    names = [module.name for module in found if not module.name.startswith(NOT_SIMULATED)]
    return [importlib.import_module(name) for name in names if "._" not in name]


def replace_everywhere(real, stand_in):
    """Under whatever name each module of the product has it. Raises if none does."""
    places = [
        (module, name)
        for module in simulated_modules()
        for name, value in vars(module).items()
        if value is real
    ]
    assert places, f"the product no longer uses {real!r}, so its stand-in would do nothing"
    for module, name in places:
        setattr(module, name, stand_in)


def replace_attribute(owner, name, stand_in):
    assert hasattr(owner, name), f"{owner!r} has no {name} for a stand-in to replace"
    setattr(owner, name, stand_in)


def reaches_outside(module):
    """The names under which `module` has a real clock, thread or socket."""

    def origin(value):
        is_module = isinstance(value, types.ModuleType)
        return str(value.__name__ if is_module else getattr(value, "__module__", "")).split(".")[0]

    return [name for name, value in vars(module).items() if origin(value) in OUTSIDE_WORLD]


def install():
    plugin.register()
    replace_everywhere(time, loop.TIME)
    replace_everywhere(expiry.now_ms, lambda: loop.TIME.time_ns() // 1_000_000)
    replace_everywhere(threading, loop.THREADING)
    replace_everywhere(concurrent.futures, loop.FUTURES)
    replace_everywhere(concurrent.futures.Future, loop.Future)
    replace_everywhere(threads.DaemonPool, loop.DaemonPool)
    replace_everywhere(zmq, sockets.ZMQ)
    replace_everywhere(versions.worker_rank, _worker_rank)
    replace_everywhere(devices.open_device, lambda *_: LateDevice(Rank.building))
    replace_attribute(rank.fingerprint, "weight_parts", _weight_parts)
    replace_attribute(rank.Peers, "exist", lambda _: False)  # a data-parallel engine is alone here
    replace_everywhere(rank.find_worker, lambda: Rank.building.worker)
    replace_everywhere(tiers.open_backend, _open_backend)
    assert "cpu" in tensors.FORMATS
    tensors.FORMATS["cpu"] = formats_npu.describe_layer  # stock vLLM gets the NPU's tensors too
    # The fake model has no kernels, and the fake device takes a copy of a free block for a fault.
    replace_attribute(worker.SelfTest, "confirms_order", lambda *_: True)
    replace_attribute(worker.SelfTest, "passes", lambda *_: True)
    replace_attribute(code, "package_code", lambda model: "")  # the model's class is a stand-in
    replace_attribute(worker, "IDLE_WAIT_S", 0)  # no load can end while the simulation stands still
    inflight.InflightJobs.start_save = _noting_saves(inflight.InflightJobs.start_save)
    for module in simulated_modules():
        names = reaches_outside(module)
        assert not names, f"{module.__name__} has no stand-in for {names}"
