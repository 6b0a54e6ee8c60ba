"""Decorators that put a reference where the host looks for the kernel of the same name."""

import functools

import torch

from testkit.ascend.standins import graphs, triton_ascend
from testkit.ascend.standins.absent import provide
from testkit.ascend.standins.imports import after_import


def as_kernel(reference):
    @functools.wraps(reference)
    def kernel(*args, **kwargs):
        if torch.compiler.is_compiling():
            return reference(*args, **kwargs)
        return graphs.launch(reference, *args, **kwargs)

    return kernel


def torch_npu_kernel(reference):
    kernel = as_kernel(reference)
    provide("torch_npu", **{reference.__name__: kernel})
    return kernel


def extension_kernel(reference):
    kernel = as_kernel(reference)
    setattr(torch.ops._C_ascend, reference.__name__, kernel)
    return kernel


def host_function(module):
    """For a function of vllm-ascend that does nothing but launch kernels."""

    def replace(reference):
        kernel = as_kernel(reference)
        after_import(module, lambda loaded: setattr(loaded, reference.__name__, kernel))
        return kernel

    return replace


def triton_kernel(reference):
    triton_ascend.REFERENCES[reference.__name__] = reference
    return reference


def require(condition, what):
    if not condition:
        raise NotImplementedError(f"this kernel's reference does not cover {what}")
