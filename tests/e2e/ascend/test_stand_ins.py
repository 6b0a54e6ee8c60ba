"""The stand-ins fail loudly, so that no other test here passes by skipping work."""

import os
import subprocess
import sys

from testkit.ascend.environment import environment

SCRIPT = """
import pytest, torch, torch_npu
from testkit.ascend.standins.absent import NoStandIn

x = torch.ones(2, 1, 8, device="npu")
with pytest.raises(NoStandIn, match=r"torch_npu.npu_dynamic_quant.<torch.float32 .2, 1, 8.>"):
    torch_npu.npu_dynamic_quant(x)
with pytest.raises(AttributeError):
    torch.ops._C_ascend.npu_sparse_flash_attention(x)
with pytest.raises(NotImplementedError):
    torch.ops._C_ascend.bgmv_expand(x)
with pytest.raises(TypeError, match="unknown_option"):
    torch_npu.npu_swiglu(x, unknown_option=1)
with pytest.raises(NotImplementedError, match="PA_NZ"):
    torch_npu.npu_scatter_pa_kv_cache(x, x, x, x, x, cache_mode="PA_NZ")

graph, factors = torch.npu.NPUGraph(), [2]
with torch.npu.graph(graph):
    y = x * factors.pop()
x.fill_(5)
graph.replay()
assert y.eq(10).all() and not factors, "a replay reads its input anew, and runs no Python"
"""


def test_a_kernel_with_no_reference_raises_and_a_graph_replays_only_operators(release):
    subprocess.run(
        [sys.executable, "-c", SCRIPT], env=os.environ | environment(release), check=True
    )
