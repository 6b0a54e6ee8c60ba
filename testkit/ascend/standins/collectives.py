"""HCCL. Ranks are real processes, which talk over gloo."""

import functools
import types

import torch.distributed as dist

from testkit.ascend.standins.absent import provide


def _over_gloo(make_group):
    @functools.wraps(make_group)
    def make_gloo_group(*args, pg_options=None, device_id=None, **kwargs):
        if kwargs.get("backend") == "hccl":
            kwargs["backend"] = "gloo"
        return make_group(*args, **kwargs)

    return make_gloo_group


def install():
    dist.init_process_group = _over_gloo(dist.init_process_group)
    dist.new_group = _over_gloo(dist.new_group)
    is_available = dist.is_backend_available
    dist.is_backend_available = lambda backend: backend == "hccl" or is_available(backend)
    dist.is_hccl_available = lambda: True
    hccl = types.SimpleNamespace(Options=types.SimpleNamespace)
    provide("torch_npu._C._distributed_c10d", ProcessGroupHCCL=hccl)
