"""`torch.npu` and `torch.accelerator`: devices, streams, events and the count of free memory.

Every operator has finished when its call returns, so streams and events have nothing to order.
The driver is testkit/npu/mock_acl.cpp, through which the pool makes its copies.
"""

import contextlib
import ctypes
import functools
import importlib.metadata
import sys
import threading
import types

import torch

from testkit.ascend.standins.absent import do_nothing, provide

CHIP, SOC_VERSION = "Ascend910B1", 220  # an A2, which the releases' wheels are built for
NUM_DEVICES = 8
MEMORY_BYTES = 64 << 30
CUBE_CORES, VECTOR_CORES = 1, 2  # the host's Triton kernels run one program on each

driver = ctypes.CDLL("libacl_rt.so")
driver.mockCount.restype = ctypes.c_long
_thread = threading.local()


def _synchronize(*_args):
    """Once any task has failed in the device's default context, every wait in it fails."""
    if hasattr(_thread, "device") and (error := driver.mockWaitOfTheModel()):
        raise RuntimeError(f"a wait for the NPU failed with {error}")


class Event:
    __init__ = record = wait = do_nothing
    synchronize = _synchronize

    def query(self):
        return True


class Stream(contextlib.AbstractContextManager):
    __init__ = __exit__ = wait_event = wait_stream = do_nothing
    synchronize = _synchronize
    device = torch.device("cpu")
    npu_stream = 0  # the handle that ACL would know it by

    def record_event(self, event=None):
        return event or Event()


_STREAM = Stream()


def set_device(device):
    index = device if isinstance(device, int) else torch.device(device).index or 0
    if error := driver.aclrtSetDevice(index):
        raise RuntimeError(f"aclrtSetDevice({index}) failed with {error}")
    _thread.device = index


def current_device():
    return getattr(_thread, "device", 0)


def mem_get_info(_device=None):
    """Tensors are not counted, so an engine needs --kv-cache-memory-bytes."""
    return MEMORY_BYTES - driver.mockCount(b"device bytes"), MEMORY_BYTES


def _returning(value):
    """A new function each time, since Dynamo tells torch's functions apart by their identity."""
    return lambda *_args, **_kwargs: value


def _in_both_modules():
    counts = ("memory_allocated", "memory_reserved", "max_memory_allocated")
    no_work = ("set_stream", "empty_cache", "reset_peak_memory_stats")
    stats = {"allocated_bytes.all.peak": 0, "allocated_bytes.all.current": 0}
    return {
        **{name: _returning(0) for name in counts},
        **{name: _returning(None) for name in no_work},
        "synchronize": functools.partial(_synchronize),
        "memory_stats": _returning(stats),
        "device_count": _returning(NUM_DEVICES),
        "current_stream": _returning(_STREAM),
    }


def install():
    driver.mockTakeOtherMemoryForTheDevices()
    properties = types.SimpleNamespace(
        name=CHIP,
        uuid="0",
        total_memory=MEMORY_BYTES,
        cube_core_num=CUBE_CORES,
        vector_core_num=VECTOR_CORES,
        multi_processor_count=VECTOR_CORES,
    )
    provide(
        "torch_npu.npu",
        **_in_both_modules(),
        Event=Event,
        Stream=Stream,
        stream=_returning(contextlib.nullcontext()),
        device=_returning(contextlib.nullcontext()),
        default_stream=_returning(_STREAM),
        set_device=set_device,
        current_device=current_device,
        mem_get_info=mem_get_info,
        is_available=_returning(True),
        is_initialized=_returning(False),  # or vLLM would refuse to fork
        _is_in_bad_fork=_returning(False),
        get_device_name=_returning(CHIP),
        get_soc_version=_returning(SOC_VERSION),
        get_device_properties=_returning(properties),
        get_amp_supported_dtype=_returning([torch.float16, torch.bfloat16]),
        manual_seed_all=do_nothing,
        set_compile_mode=do_nothing,
        config=types.SimpleNamespace(),
    )
    provide("torch_npu", __version__=importlib.metadata.version("torch_npu"))
    provide("torch_npu.op_plugin.atb._atb_ops", _register_atb_extensions=do_nothing)
    torch.utils.rename_privateuse1_backend("npu")
    torch.npu = sys.modules["torch.npu"] = sys.modules["torch_npu.npu"]
    torch.version.cann = None

    # torch would send these to a C++ backend named npu, and there is none.
    vars(torch.accelerator).update(
        _in_both_modules(),
        is_available=_returning(False),
        current_accelerator=_returning(None),
        empty_host_cache=_returning(None),
        get_memory_info=mem_get_info,
        current_device_index=current_device,
        set_device_index=set_device,
    )
    torch._C._get_accelerator = _returning(torch.device("cpu"))
    torch.Event, torch.Stream = Event, Stream
