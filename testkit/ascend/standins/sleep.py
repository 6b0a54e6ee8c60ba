"""The memory pools under vllm-ascend's own allocator for sleep mode.

On an NPU, sleep gives up the memory behind the weights and the KV cache and keeps the addresses.
Here it fills that memory with 0xFF, which is NaN in any float, and waking fills it with zeros.
"""

import contextlib
import ctypes
import types
import weakref

import torch
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves

from testkit.ascend.standins import runtime
from testkit.ascend.standins.absent import EXTENSION, provide

# The runner also makes small buffers for the CPU, which look the same here and must survive.
MIN_POOLED_BYTES = 128 << 10
_allocator = types.SimpleNamespace(on_malloc=None)


class MemPool(TorchDispatchMode):
    """While it is entered, it notes the storage that each operator creates."""

    def __init__(self, _allocator):
        super().__init__()
        self.created = weakref.WeakSet()
        self.kept = []

    def __torch_dispatch__(self, operator, _types, args=(), kwargs=None):
        results = operator(*args, **(kwargs or {}))
        self.created |= _storages(results) - _storages((args, kwargs))
        return results

    def snapshot(self):
        """The host looks here for allocations that are no longer in use, and none is reported."""
        return []


def _storages(tree):
    tensors = [leaf for leaf in tree_leaves(tree) if isinstance(leaf, torch.Tensor)]
    return {tensor.untyped_storage() for tensor in tensors if tensor.is_cpu}


@contextlib.contextmanager
def use_mem_pool(pool):
    with pool:
        yield
    pool.kept = [storage for storage in pool.created if storage.nbytes() >= MIN_POOLED_BYTES]
    for storage in pool.kept:
        _allocator.on_malloc((runtime.current_device(), storage.nbytes(), storage.data_ptr(), 0))


def _init_module(on_malloc, _on_free):
    _allocator.on_malloc = on_malloc


def _filling_with(byte):
    return lambda _device, size, address, _handle: ctypes.memset(address, byte, size)


def install():
    provide(
        "torch_npu.npu.memory",
        MemPool=MemPool,
        use_mem_pool=use_mem_pool,
        NPUPluggableAllocator=lambda *_names: types.SimpleNamespace(_allocator=_allocator),
    )
    provide(
        "acl.rt", memcpy=lambda to, _room, source, size, _kind: ctypes.memmove(to, source, size)
    )
    provide(
        EXTENSION,
        init_module=_init_module,
        python_unmap_and_release=_filling_with(0xFF),
        python_create_and_map=_filling_with(0),
    )
