"""Writes weights as the rollout servers of TRL and ms-swift do, by a method of their own."""

from pathlib import Path

import torch
from folder_weights import Extension as FolderExtension
from safetensors.torch import load_file
from vllm.distributed.device_communicators.cpu_communicator import CpuCommunicator


class Extension(FolderExtension):
    def update_named_param(self, name, folder):
        new = load_file(Path(folder, "model.safetensors"))[name]
        self.get_model().get_parameter(name).data.copy_(new)

    def scale_own_experts(self, factor):
        """Only in the second data-parallel engine."""
        for name, weight in self.get_model().named_parameters():
            if name.endswith("w2_weight") and self.parallel_config.data_parallel_rank == 1:
                weight.data.mul_(float(factor))


# vLLM's CPU platform lacks the two collectives by which data-parallel engines share experts.


def _gather(communicator, value):
    values = [None] * communicator.world_size
    torch.distributed.all_gather_object(values, value, group=communicator.cpu_group)
    return values


def _all_gatherv(communicator, tensors, dim=0, sizes=None):
    return [torch.cat(parts, dim) for parts in zip(*_gather(communicator, tensors), strict=True)]


def _reduce_scatterv(communicator, tensor, dim=0, sizes=None):
    return sum(_gather(communicator, tensor)).split(sizes, dim)[communicator.rank_in_group]


CpuCommunicator.all_gatherv = _all_gatherv
CpuCommunicator.reduce_scatterv = _reduce_scatterv
