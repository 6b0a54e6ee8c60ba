"""The memory pools under vllm-ascend's own allocator for sleep mode.

On an NPU, sleep gives up the memory behind the weights and the KV cache and keeps the addresses.
Here it fills that memory with 0xFF, which is NaN in any float, and waking fills it with zeros.
"""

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
_callbacks = types.SimpleNamespace()  # the host's, by which it keeps its list of allocations


class MemPool(TorchDispatchMode):
    """While it is entered, it tells the host of the storage that each operator creates."""

    def __init__(self, _allocator):
        super().__init__()

    def __torch_dispatch__(self, operator, _types, args=(), kwargs=None):
        results = operator(*args, **(kwargs or {}))
        for storage in _storages(results) - _storages((args, kwargs)):
            size, address = storage.nbytes(), storage.data_ptr()
            if size >= MIN_POOLED_BYTES:
                _callbacks.on_malloc((runtime.current_device(), size, address, 0))
                weakref.finalize(storage, _callbacks.on_free, address).atexit = False
        return results

    def snapshot(self):
        """The host looks here for memory that is pooled but unused, and there is none."""
        return []


def _storages(tree):
    tensors = [leaf for leaf in tree_leaves(tree) if isinstance(leaf, torch.Tensor)]
    return {tensor.untyped_storage() for tensor in tensors if tensor.is_cpu}


def _init_module(on_malloc, on_free):
    _callbacks.on_malloc, _callbacks.on_free = on_malloc, on_free


def _filling_with(byte):
    return lambda _device, size, address, _handle: ctypes.memset(address, byte, size)


def install():
    provide(
        "torch_npu.npu.memory",
        MemPool=MemPool,
        use_mem_pool=lambda pool: pool,
        NPUPluggableAllocator=lambda *_names: types.SimpleNamespace(_allocator=None),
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
