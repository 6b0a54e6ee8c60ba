"""A digest of every byte of the weights in a rank's memory.

It takes each tensor's storage as it lies, so it needs no device kernel and no device memory,
whatever the tensor's format.
"""

import ctypes
import functools
import os
import re
from collections.abc import Iterator
from concurrent import futures
from typing import Any

import torch
from blake3 import blake3

from vllm_kvpool.device.device import Device
from vllm_kvpool.format.keys import digest
from vllm_kvpool.host.patches.installer import Inner, install

PIECE_BYTES = 8 << 20
MAX_THREADS = 8
# Hosts keep rearranged weights as plain attributes, such as `w13_weight_list`, `W_UK_T` and
# `wd_qkv`, beside buffers that each step overwrites. The slots for adapters are no base weights.
_WEIGHT_NAME = re.compile(r"(?!.*(lora|_stacked$))(.*weight|w.?_)", re.IGNORECASE)
_PACKED = "kvpool_packed_digest"


class LiveDigest:
    """One pass over the weights of a vLLM worker's model and drafter, a piece at a time."""

    def __init__(self, worker: Any, device: Device) -> None:
        self._hasher = blake3(max_threads=min(MAX_THREADS, len(os.sched_getaffinity(0))))
        self._pieces = _pieces(worker, device)

    def advance(self) -> str | None:
        """Take in one more piece. Returns the digest once there is none."""
        piece = next(self._pieces, None)
        if piece is None:
            return self._hasher.hexdigest(16)
        self._hasher.update(piece)
        return None


def _pieces(worker: Any, device: Device) -> Iterator[bytes | memoryview]:
    device.fence()()
    numbers: dict[int, int] = {}  # of the storages so far, by address. Tensors can share one
    for name, weight in _named_weights(worker):
        if isinstance(weight, bytes):
            yield digest(name, weight)
            continue
        storage = weight.untyped_storage()
        address, size = storage.data_ptr(), storage.nbytes()
        is_new = address not in numbers
        number = numbers.setdefault(address, len(numbers))
        geometry = list(weight.shape), weight.stride(), weight.storage_offset()
        yield digest(name, str(weight.dtype), geometry, number, size)
        for start in range(0, size if is_new else 0, PIECE_BYTES):
            array = (ctypes.c_char * min(PIECE_BYTES, size - start)).from_address(address + start)
            piece = memoryview(array).cast("B")
            yield piece if weight.is_cpu else device.mirror(piece)


def _named_weights(worker: Any) -> Iterator[tuple[str, Any]]:
    """Tensors, and the digests of those that a kernel has taken over."""
    for number, model in enumerate(models(worker)):
        for path, module in model.named_modules(prefix=str(number)):
            for name, weight in sorted(_own_weights(module).items()):
                if isinstance(weight, bytes) or not (weight is None or weight.is_meta):
                    yield f"{path}.{name}", weight


def _own_weights(module: Any) -> dict[str, Any]:
    weights = dict(module.named_parameters(recurse=False))
    for name, buffer in module.named_buffers(recurse=False):
        if name not in module._non_persistent_buffers_set:
            weights[name] = buffer
    attention_kernels = getattr(getattr(module, "impl", None), "__dict__", {})
    for name, value in (vars(module) | attention_kernels).items():
        if _WEIGHT_NAME.match(name):
            for index, item in enumerate(value if isinstance(value, list | tuple) else [value]):
                if isinstance(item, torch.Tensor):
                    weights[f"{name} {index}"] = item
    if "cpu_linear" in vars(module) and not module.weight.numel():
        weights["weight"] = getattr(module, _PACKED)  # raises if the packing went unseen
    return weights


def models(worker: Any) -> list[Any]:
    """The model, and then the drafter's if it has one."""
    runner = worker.model_runner
    drafter = getattr(runner, "drafter", None) or getattr(runner, "speculator", None)
    found = (worker.get_model(), getattr(drafter, "model", None))
    return [model for model in found if hasattr(model, "named_modules")]


@functools.cache
def digest_before_cpu_packing() -> None:
    """vLLM's CPU kernels keep a linear layer's weights to themselves. Call this before the load."""
    from vllm.model_executor.layers import utils

    install({"layer_utils": utils}, DigestBeforePacking())


class DigestBeforePacking:
    """Digests a layer's weights while torch can still read them, and keeps that on the layer."""

    def dispatch_cpu_unquantized_gemm(self, inner: Inner, layer: Any, remove_weight: bool) -> None:
        if not remove_weight or layer.weight.is_meta:
            inner(layer, remove_weight)
            return
        data = layer.weight.detach().contiguous().view(torch.uint8).numpy().ravel()
        with futures.ThreadPoolExecutor(1, initializer=Device().enter_thread) as beside:
            packed_digest = beside.submit(lambda: blake3(data).digest())
            inner(layer, remove_weight)
        setattr(layer, _PACKED, packed_digest.result())
