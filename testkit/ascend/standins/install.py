"""Puts every stand-in in place. torch calls this as it is imported, as it would load torch_npu."""

import importlib

from testkit.ascend.standins import (
    absent,
    collectives,
    compiler,
    graphs,
    mooncake_ascend,
    runtime,
    sleep,
    tensors,
    triton_ascend,
)

KERNELS = ("attention", "cache", "extension", "gated_delta", "latent", "layers")


def install():
    absent.install()  # first, since the rest fill in its modules
    runtime.install()
    tensors.install()
    graphs.install()
    collectives.install()
    compiler.install()
    sleep.install()
    mooncake_ascend.install()
    triton_ascend.install()
    for name in KERNELS:
        importlib.import_module(f"testkit.ascend.kernels.{name}")
