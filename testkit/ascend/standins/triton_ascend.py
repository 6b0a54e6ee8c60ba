"""triton-ascend. The host's own Triton kernels run in Triton's interpreter (TRITON_INTERPRET=1).

That takes about a millisecond for each turn of a kernel's loop. So a kernel that loops over
tokens may be given a reference in `REFERENCES`. Dynamo cannot trace the interpreter, so for a
kernel outside any custom operator, a reference stands in for the function that launches it.
"""

import inspect
import math
import types

import numpy as np
import torch
import triton
import triton.language as tl
from triton.language.semantic import TritonSemantic
from triton.runtime import interpreter

from testkit.ascend.standins import graphs, runtime
from testkit.ascend.standins.absent import do_nothing, provide

REFERENCES = {}  # by the kernel's name; each is called with all of the kernel's arguments by name


class _Driver:
    utils = types.SimpleNamespace(
        get_device_properties=lambda _device: {
            "num_aicore": runtime.CUBE_CORES,
            "num_vectorcore": runtime.VECTOR_CORES,
        }
    )
    get_current_device = staticmethod(runtime.current_device)

    @staticmethod
    def is_active():
        return True

    @staticmethod
    def get_current_target():
        return types.SimpleNamespace(backend="npu", arch=runtime.CHIP, warp_size=0)

    @staticmethod
    def get_benchmarker():
        """Every choice of an autotuned kernel is as fast as the first."""
        return lambda _call, quantiles: [1.0] * len(quantiles)


def _launch(executor, *args, **kwargs):
    return graphs.launch(_run, executor, args, kwargs)


def _run(executor, args, kwargs, interpret=interpreter.GridExecutor.__call__):
    with torch._C.DisableTorchFunction():  # nothing below names the NPU
        if reference := REFERENCES.get(executor.fn.__name__):
            reference(**inspect.signature(executor.fn).bind(*args, **kwargs).arguments)
        else:
            interpret(executor, *args, **kwargs)


def _binary_op(builder, left, right, operator, compute=interpreter.InterpreterBuilder.binary_op):
    """The interpreter gives a comparison its operands' type, and a later broadcast trusts that."""
    result = compute(builder, left, right, operator)
    if result.data.dtype == np.bool_:
        result.dtype = tl.int1
    return result


def _arange(semantic, start, end, *, ret_ty=None):
    block = ret_ty or tl.block_type(tl.int32, [end - start])
    handle = semantic.builder.create_make_range(block.to_ir(semantic.builder), start, end)
    return semantic.make_tensor(handle, block)


def _number(value):
    return int(value.handle.data.item()) if isinstance(value, tl.tensor) else int(value)


def _window(offsets, sizes, strides):
    axes = zip(*(map(_number, each) for each in (offsets, sizes, strides)), strict=True)
    return tuple(slice(start, start + size * step, step) for start, size, step in axes)


def _block(data, dtype):
    return tl.tensor(interpreter.TensorHandle(data, dtype), tl.block_type(dtype, list(data.shape)))


def extract_slice(block, offsets, sizes, strides):
    return _block(block.handle.data[_window(offsets, sizes, strides)].copy(), block.dtype)


def insert_slice(block, part, offsets, sizes, strides):
    data = block.handle.data.copy()
    data[_window(offsets, sizes, strides)] = part.handle.data
    return _block(data, block.dtype)


def get_element(block, index):
    element = block.handle.data[tuple(map(_number, index))]
    return tl.tensor(interpreter.TensorHandle(np.array([element]), block.dtype), block.dtype)


def install():
    provide(
        "triton.language.extra.cann.extension",
        extract_slice=extract_slice,
        insert_slice=insert_slice,
        get_element=get_element,
    )
    triton.backends.backends.clear()
    triton.backends.backends["ascend"] = types.SimpleNamespace(driver=_Driver, compiler=None)
    triton.runtime.driver.set_active(_Driver)
    interpreter.GridExecutor.__call__ = _launch
    interpreter.InterpreterBuilder.binary_op = _binary_op
    # Tensors are on the host already, and some kernels reach them through stored addresses.
    interpreter.GridExecutor._init_args_hst = lambda _executor, args, kwargs: (args, kwargs)
    interpreter.GridExecutor._restore_args_dev = do_nothing
    # It would compute each integer sum twice, for a check that only its debug mode makes.
    interpreter.interpreter_builder.options = interpreter.InterpreterOptions(
        sanitize_overflow=False
    )
    # On an NPU, the sizes of a block need not be powers of two.
    TritonSemantic.arange = _arange
    triton._utils.validate_block_shape = tl.core.validate_block_shape = math.prod
