"""Writes weights as the rollout servers of TRL and ms-swift do, by a method of their own."""

from pathlib import Path

from folder_weights import Extension as FolderExtension
from safetensors.torch import load_file


class Extension(FolderExtension):
    def update_named_param(self, name, folder):
        new = load_file(Path(folder, "model.safetensors"))[name]
        self.get_model().get_parameter(name).data.copy_(new)

    def scale_own_experts(self, factor):
        """Only in the second data-parallel engine."""
        for name, weight in self.get_model().named_parameters():
            if name.endswith("w2_weight") and self.parallel_config.data_parallel_rank == 1:
                weight.data.mul_(float(factor))
