"""The device `npu`. A tensor that is asked for there is made in the CPU's memory, and says so."""

import functools
import inspect
import threading

import torch
from torch.overrides import TorchFunctionMode
from torch.utils._device import DeviceContext

from testkit.ascend.standins.absent import do_nothing
from testkit.ascend.standins.imports import after_import

# Their functions refuse a tensor whose `device.type` is not "npu", or take another path for it.
ASK_FOR_THE_DEVICE_TYPE = [
    "vllm_ascend.ops.triton.dcp.dcp_a2a",
    "vllm_ascend.ops.triton.mamba.cached_decode",
    "vllm_ascend.ops.triton.mamba.state_ops",
    "vllm_ascend.patch.worker.patch_mamba_utils",
]


def _is_npu(device):
    if isinstance(device, torch.device):
        return device.type == "npu"
    # A bare index means the accelerator.
    return type(device) is int or (isinstance(device, str) and device.startswith("npu"))


class _NpuIsTheCpu(TorchFunctionMode):
    def __torch_function__(self, function, _types, args=(), kwargs=None):
        kwargs = kwargs or {}
        if _is_npu(kwargs.get("device")):
            kwargs["device"] = "cpu"
        if kwargs.get("pin_memory"):
            kwargs["pin_memory"] = False
        if function is torch.Tensor.to and len(args) > 1 and _is_npu(args[1]):
            args = (args[0], "cpu", *args[2:])
        return function(*args, **kwargs)


class _CpuGenerators(type):
    """`torch.Generator` is a C++ class, whose arguments no mode sees."""

    real = torch.Generator

    def __call__(cls, device=None):
        return cls.real()

    def __instancecheck__(cls, value):
        return isinstance(value, cls.real)


def _start_thread(thread, start=threading.Thread._bootstrap_inner):
    with _NpuIsTheCpu():  # a mode holds for one thread only
        start(thread)


def _default_device(context, device, init=DeviceContext.__init__):
    init(context, "cpu" if _is_npu(device) else device)


@functools.wraps(torch.library.Library.impl)
def _register(library, name, function, dispatch_key="", **options):
    """The host registers its custom operators for the NPU's dispatch key."""
    if (library.ns, dispatch_key) == ("vllm", "PrivateUse1"):
        dispatch_key = "CPU"
    return _register.__wrapped__(library, name, function, dispatch_key, **options)


def _say_cpu_for_npu(module):
    for function in filter(inspect.isfunction, vars(module).values()):
        if function.__module__ == module.__name__:
            code = function.__code__
            constants = ("cpu" if value == "npu" else value for value in code.co_consts)
            function.__code__ = code.replace(co_consts=tuple(constants))


def install():
    for name in ASK_FOR_THE_DEVICE_TYPE:
        after_import(name, _say_cpu_for_npu)
    _NpuIsTheCpu().__enter__()
    threading.Thread._bootstrap_inner = _start_thread
    DeviceContext.__init__ = _default_device
    torch.Generator = _CpuGenerators("Generator", (), {})
    torch.library.Library.impl = _register
    torch.Tensor.npu = lambda tensor, *_args, **_kwargs: tensor.clone()
    torch.Tensor.is_npu = property(lambda _tensor: False)
    torch.Tensor.pin_memory = lambda tensor: tensor
    torch.Tensor.is_pinned = lambda _tensor: True
    torch.Tensor.record_stream = do_nothing
    torch.nn.Module.npu = lambda module: module
