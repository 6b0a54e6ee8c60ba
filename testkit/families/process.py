"""Makes this process any one of vllm-ascend's workers, on any chip.

The worker's own patches and operators load. The stand-ins are the modules that are not installed,
and process groups, which know their ranks but cannot communicate.
"""

import importlib
import sys
from contextlib import ExitStack, contextmanager
from typing import NamedTuple
from unittest import mock

import torch

from testkit.families import HOST
from testkit.sim.engine import host

assert host.NAME == HOST, f"run this through testkit.hosts.launch, on {HOST}"

from vllm.config import set_current_vllm_config  # noqa: E402
from vllm.distributed import parallel_state  # noqa: E402
from vllm_ascend import ascend_config, utils  # noqa: E402
from vllm_ascend.device import device_config, hardware_profile  # noqa: E402
from vllm_ascend.distributed import parallel_state as ascend_parallel_state  # noqa: E402

_TORCH_GROUP = mock.MagicMock()


class Rank(NamedTuple):
    tp: int = 0
    pp: int = 0
    pcp: int = 0
    dcp: int = 0  # follows from the others


class _NotInstalled(host.MockDriver):
    PACKAGES = ("torchvision", "fla_npu", "scipy", "cann_ops_transformer")

    def find_spec(self, name, path, target=None):
        if name.partition(".")[0] in self.PACKAGES:
            return importlib.machinery.ModuleSpec(name, self, is_package=True)
        return None


def _boot_worker():
    sys.meta_path.append(_NotInstalled())
    del sys.modules["vllm_ascend.patch.worker.patch_qwen3_5"]  # the scheduler's boot mocks it
    # MiniMax-M3 tells the operator's version by its signature.
    cann = importlib.import_module("cann_ops_transformer.ops")
    cann.msa_index_score = cann.msa_index_score_v2 = lambda *, return_choice: None
    vars(torch.ops.cann_ops_transformer).update(key_pool=None, pool_key_indexer=None)  # GLM-5.3's
    utils.adapt_patch()
    importlib.import_module("vllm_ascend").register_model()


def select_chip(chip):
    """As if the wheel were built for `chip`: A2, A3 or A5. It stays so until the next call."""
    if device_config.get_ascend_device_type().name == chip:
        return
    importlib.import_module("vllm_ascend._build_info").__device_type__ = chip
    device_config.get_device_config.cache_clear()
    profile = hardware_profile.get_hardware_profile(device_config.get_ascend_device_type())
    hardware_profile._CURRENT_HARDWARE_PROFILE = profile
    # The one thing about a cache's shape that the host settles on import.
    layer = importlib.import_module("vllm_ascend.models.layer.attention.layer")
    layer.DSV4_BLOCK_SIZES.update(layer.get_dsv4_block_sizes())
    layer.DSV4_BLOCK_SIZES_A5_BF16.update(layer.get_dsv4_block_sizes(use_a5_bf16_kv=True))


def forget_model():
    """The host works these out once in a process, for the first model that it sees."""
    for name in ("_IS_MOE_MODEL", "_IS_DRAFTER_MOE_MODEL", "_IS_VL_MODEL", "_HAS_ROPE"):
        setattr(utils, name, None)
    ascend_config.clear_ascend_config()


def ranks(vllm_config):
    """Every worker of the engine, in the executor's order."""
    sizes = vllm_config.parallel_config
    pcp_size = sizes.prefill_context_parallel_size
    stage = [(pcp, tp) for pcp in range(pcp_size) for tp in range(sizes.tensor_parallel_size)]
    # A DCP group spans PCP first, but numbers its members in the executor's order.
    groups = [(tp * pcp_size + pcp) // sizes.decode_context_parallel_size for pcp, tp in stage]
    return [
        Rank(tp, pp, pcp, dcp=groups[:number].count(groups[number]))
        for pp in range(sizes.pipeline_parallel_size)
        for number, (pcp, tp) in enumerate(stage)
    ]


def _process_group(group_ranks, *_, group_name=None, **__):
    """One of vLLM's coordinators, without torch's groups behind it."""
    rank = torch.distributed.get_rank()
    (members,) = (members for members in group_ranks if rank in members)
    group = object.__new__(parallel_state.GroupCoordinator)
    vars(group).update(
        unique_name=group_name,
        rank=rank,
        local_rank=rank,
        ranks=members,
        group_ranks=group_ranks,
        world_size=len(members),
        rank_in_group=members.index(rank),
        device=torch.device("cpu"),
        device_group=_TORCH_GROUP,
        cpu_group=_TORCH_GROUP,
        device_communicator=None,
    )
    return group


@contextmanager
def as_worker(vllm_config, rank):
    """The host's own code lays out the process groups, and `get_tp_group` and its like answer."""
    sizes = vllm_config.parallel_config
    number = ranks(vllm_config).index(rank)
    with ExitStack() as stack:
        stack.enter_context(
            mock.patch.multiple(
                torch.distributed,
                is_initialized=lambda: True,
                get_rank=lambda *_, **__: number,
                get_world_size=lambda *_, **__: sizes.world_size_across_dp,
                get_backend=lambda *_: "hccl",
            )
        )
        for module in (parallel_state, ascend_parallel_state):
            unset = [n for n, value in vars(module).items() if value is None and n.isupper()]
            groups = dict.fromkeys(unset) | {"init_model_parallel_group": _process_group}
            stack.enter_context(mock.patch.multiple(module, **groups))
        stack.enter_context(mock.patch.object(sizes, "rank", number))
        stack.enter_context(set_current_vllm_config(vllm_config))
        ascend_config.init_ascend_config(vllm_config)
        parallel_state._WORLD = _process_group([list(range(sizes.world_size_across_dp))])
        parallel_state._NODE_COUNT = 1
        parallel_state.initialize_model_parallel(
            sizes.tensor_parallel_size,
            sizes.pipeline_parallel_size,
            sizes.prefill_context_parallel_size,
            sizes.decode_context_parallel_size,
        )
        ascend_parallel_state.init_ascend_model_parallel(sizes, vllm_config.engram_config)
        assert parallel_state.get_dcp_group().rank_in_group == rank.dcp
        yield


def _is_npu(value):
    return isinstance(value, str | torch.device) and str(value).startswith("npu")


class _NpuIsMeta(torch.overrides.TorchFunctionMode):
    def __torch_function__(self, function, types, args=(), kwargs=None):
        kwargs = dict(kwargs or {})
        if kwargs.get("device") is not None and str(kwargs["device"]) != "cpu":
            kwargs["device"] = "meta"
        return function(*("meta" if _is_npu(value) else value for value in args), **kwargs)


@contextmanager
def on_meta_device():
    """Tensors that would be on the NPU have shapes and no memory."""
    first_device = mock.patch.object(torch.npu, "current_device", lambda: 0)
    with torch.device("meta"), _NpuIsMeta(), first_device:
        yield


_boot_worker()
