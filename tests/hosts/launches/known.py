"""A model of testkit/families: the host's own layers, plan and tensors, under a launch's flags."""

import dataclasses
from contextlib import contextmanager
from itertools import cycle, islice
from types import SimpleNamespace
from unittest import mock

import torch
from vllm.v1.worker import workspace
from vllm_ascend.quantization.configs.modelslim_config import AscendModelSlimConfig

from testkit.families import FAMILIES
from tests.hosts.launches import flags

# By `model_facts.family`, the checkpoints to try in turn.
_NAMES = {
    "GQA or unnamed": ["gqa"],
    "Qwen3.5-3.8 (GDN)": ["gdn"],
    "Qwen4 (QSA)": ["qwen4"],
    "Kimi-K2 (MLA)": ["mla"],
    "Kimi-K3": ["kimi_k3"],
    "GLM-5 (sparse MLA)": ["glm_5"],
    "GLM-5.3-Flash": ["glm_53_flash"],
    "DeepSeek-V4": ["deepseek_v4"],
    "DeepSeek-V4.1": ["deepseek_v41"],
    "MiniMax-M3": ["minimax_m3", "minimax_m3_int8"],  # M3, and M3.1, whose layers are all sparse
    "Step-5": ["step_5"],
}
# A family's other flags are a launch's to choose.
_KEPT_FLAGS = ("engram_config",)
# The flags that `Family.vllm_config` has other names for, with vLLM's defaults.
_RENAMED = {
    "tensor_parallel_size": ("tp", 1),
    "prefill_context_parallel_size": ("pcp", 1),
    "decode_context_parallel_size": ("dcp", 1),
    "pipeline_parallel_size": ("pp", 1),
    "max_num_batched_tokens": ("chunk", None),
    "enable_prefix_caching": ("prefix_cache", None),
    "async_scheduling": ("overlap", None),
}
# The sizes that ranks split among them, and values that any launch's ranks can split.
_WIDTHS = {
    "num_attention_heads": 64,
    "o_groups": 16,
    "num_heads": 32,
    "linear_num_heads": 32,
    "linear_num_key_heads": 16,
    "linear_num_value_heads": 32,
    "n_routed_experts": 128,
    "num_experts": 128,
}


def families_of(launch):
    facts = launch.model_facts
    if facts.family == "Kimi-K3" and facts.sparse_mla:
        return [FAMILIES["kimi_k31"]]
    return [FAMILIES[name] for name in _NAMES.get(facts.family, ())]


class KnownModel:
    def __init__(self, launch, family):
        arguments = flags.engine_arguments(launch) | {"language_model_only": True}
        self._is_quantized = bool(arguments.pop("quantization", None))
        self._has_experts = arguments.pop("enable_expert_parallel", False)
        for name in ("enforce_eager", "distributed_executor_backend"):  # the family sets them
            arguments.pop(name, None)
        renamed = {new: arguments.pop(old, default) for old, (new, default) in _RENAMED.items()}
        depth = sum(flags.stated_partition(launch))
        self._family = dataclasses.replace(
            family,
            checkpoint=_fitted(family.checkpoint, depth, renamed["pp"]),
            flags={name: family.flags[name] for name in _KEPT_FLAGS if name in family.flags},
            blocks=4 * family.blocks,  # for steps as long as a launch's
            chip=launch.chip,
        )
        self.vllm_config = self._family.vllm_config(
            launch.kv_transfer_config,
            additional=flags.additional_config(launch),
            **renamed,
            **arguments,
        )
        self.ranks = self._family.ranks(self.vllm_config)

    def as_worker(self, rank):
        return self._family.as_worker(self.vllm_config, rank)

    @contextmanager
    def planning(self):
        """The checkpoint has no quantized weights, and may have no experts. So its layers are
        built before the config says otherwise."""
        workspace.init_workspace_manager(torch.device("meta"))
        with mock.patch.object(torch.accelerator, "empty_cache"):  # a workspace calls it to grow
            for rank in self.ranks:
                with self.as_worker(rank) as worker:
                    if self.vllm_config.speculative_config:  # KVPP asks for the drafter's layers
                        worker.model_runner.speculator = SimpleNamespace(draft_attn_layer_names=[])
        self.vllm_config.parallel_config.enable_expert_parallel = self._has_experts
        if self._is_quantized:
            self.vllm_config.quant_config = AscendModelSlimConfig({})
        yield

    def layer_configs(self, rank):
        return self._family.build(self.vllm_config, rank)

    def layouts(self, rank):
        return self._family.layouts(self.vllm_config, rank)

    def caches(self, kv_cache_config, rank):
        return self._family.allocate(self.vllm_config, kv_cache_config, rank, torch.empty)[0]


def _fitted(checkpoint, depth, num_stages):
    """Wide enough for the launch's ranks, with `depth` layers or else its own for each stage."""
    own_depth = (checkpoint | checkpoint.get("text_config", {}))["num_hidden_layers"]
    depth = depth or own_depth * num_stages

    def fit(name, value):
        if isinstance(value, dict):
            fitted = {key: fit(key, item) for key, item in value.items()}
            if value.get("num_key_value_heads", 0) == value.get("num_attention_heads"):  # MLA
                fitted["num_key_value_heads"] = fitted["num_attention_heads"]
            return fitted
        if name == "num_hidden_layers":
            return depth
        if name in _WIDTHS:
            return max(value, _WIDTHS[name])
        if not isinstance(value, list) or name.endswith("_ids"):
            return value
        if name.endswith("_layers"):  # their numbers, from 1
            return [n for n in range(1, depth + 1) if (n - 1) % own_depth + 1 in value]
        return list(islice(cycle(value), depth)) if len(value) == own_depth else value

    return fit("", checkpoint)
