"""The kernels of multi-head latent attention (MLA), around the fused attention itself."""

import torch

from testkit.ascend.kernels.cache import write_slots
from testkit.ascend.kernels.layers import npu_rms_norm
from testkit.ascend.kernels.registry import require, torch_npu_kernel


@torch_npu_kernel
def npu_transpose_batchmatmul(x, weight, *, perm_y, perm_x1=(0, 1, 2), perm_x2=(0, 1, 2)):
    product = x.permute(perm_x1).float() @ weight.permute(perm_x2).float()
    return product.permute(perm_y).contiguous().to(x.dtype)


@torch_npu_kernel
def npu_interleave_rope(x, cos, sin):
    """Rotates pairs of neighbours, and returns all their first halves before their second."""
    first, second = x[..., 0::2], x[..., 1::2]
    return torch.cat([first, second], -1) * cos + torch.cat([-second, first], -1) * sin


@torch_npu_kernel
def npu_kv_rmsnorm_rope_cache(
    kv,
    gamma,
    cos,
    sin,
    slots,
    rope_cache,
    latent_cache,
    *,
    epsilon,
    cache_mode,
    c_kv_scale=None,
    is_output_kv=False,
):
    """Norms each token's latent vector, rotates the rest of its key, and caches both."""
    require(cache_mode == "PA" and c_kv_scale is None, f"a quantized or {cache_mode} cache")
    latent, _ = npu_rms_norm(kv[..., : len(gamma)], gamma, epsilon)
    rope = npu_interleave_rope(kv[..., len(gamma) :], cos, sin)
    write_slots(latent_cache, slots, latent[:, 0])
    write_slots(rope_cache, slots, rope[:, 0])
    return rope_cache, latent_cache, rope, latent
