"""The operators that vllm-ascend compiles itself, in `torch.ops._C_ascend`."""

import torch

from testkit.ascend.kernels.layers import npu_add_rms_norm, npu_rms_norm
from testkit.ascend.kernels.registry import extension_kernel

# The host attaches things to these as it starts. They have no kernel, so a call raises.
DECLARED = [
    "bgmv_expand",
    "device_print",
    "device_print_tensor",
    "get_masked_input_and_mask",
    "sgmv_expand",
]
_library = torch.library.Library("_C_ascend", "FRAGMENT")
for _name in DECLARED:
    _library.define(f"{_name}(Tensor x) -> Tensor")


@extension_kernel
def npu_add_rms_norm_bias(x, residual, gamma, bias, epsilon):
    normed, scale, total = npu_add_rms_norm(x, residual, gamma, epsilon)
    return normed if bias is None else normed + bias, scale, total


@extension_kernel
def npu_gemma_rms_norm(x, gamma, epsilon):
    return npu_rms_norm(x, 1 + gamma.float(), epsilon)
