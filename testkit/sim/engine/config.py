"""The checkpoint of a simulated model, and the `VllmConfig` of an engine that serves it."""

import copy
import dataclasses
import functools
import json
import tempfile
from pathlib import Path

import torch
from safetensors.torch import save_file
from vllm import ModelRegistry, config

from testkit.sim.engine import host, schedulers
from testkit.sim.model import DEPTH, DRAFTS


class Architecture(torch.nn.Module):
    """Stands in for the model class, which vLLM would inspect in a slow subprocess."""

    supports_pp = True

    def __init__(self, *, vllm_config, prefix=""): ...
    def embed_input_ids(self, input_ids): ...
    def make_empty_intermediate_tensors(self, batch_size, dtype, device): ...
    def forward(self, input_ids, positions, intermediate_tensors=None): ...
    def compute_logits(self, hidden_states): ...


class HybridArchitecture(Architecture):
    """Its state is as large as 128 tokens' keys, which is what the host's sizing expects."""

    is_hybrid = True

    @classmethod
    def get_mamba_state_shape_from_config(cls, vllm_config):
        model = vllm_config.model_config
        heads = model.get_num_kv_heads(vllm_config.parallel_config)
        return (heads, 1), (heads, 128, model.get_head_size())

    @classmethod
    def get_mamba_state_dtype_from_config(cls, vllm_config):
        return torch.float32, torch.float32


@functools.cache
def _register_architectures():
    """Those for which vLLM knows an MTP draft, and the names that it gives those drafts."""
    for name in ("MiMoForCausalLM", "MiMoMTPModel", "DeepseekV3ForCausalLM", "DeepSeekMTPModel"):
        ModelRegistry.register_model(name, Architecture)
    ModelRegistry.register_model("Qwen3NextForCausalLM", HybridArchitecture)
    ModelRegistry.register_model("Qwen3NextMTP", Architecture)


@functools.cache
def model_config(model):
    _register_architectures()
    architecture, model_type = "MiMoForCausalLM", "qwen2"
    if model.mla:
        architecture, model_type = "DeepseekV3ForCausalLM", "deepseek_v3"
    elif model.recurrent:
        architecture, model_type = "Qwen3NextForCausalLM", "qwen3_next"
    settings = {
        "architectures": [architecture],
        "model_type": model_type,
        "num_hidden_layers": DEPTH,
        "num_nextn_predict_layers": 1,
        "num_attention_heads": 8,
        "num_key_value_heads": 8 if model.mla else model.heads,
        "hidden_size": 64,
        "vocab_size": 1000,
        "max_position_embeddings": model.max_tokens,
    }
    if model.sparse:
        settings |= {"index_topk": 2048, "index_head_dim": 2}
    folder = Path(tempfile.mkdtemp(dir=host.FOLDER.name))
    (folder / "config.json").write_text(json.dumps(settings))
    save_file({"weight": torch.full((4,), float(model.weights))}, folder / "model.safetensors")
    return config.ModelConfig(
        model=str(folder),
        skip_tokenizer_init=True,
        dtype="float32",
        max_model_len=model.max_tokens,
        enforce_eager=True,
    )


@functools.cache
def speculative_config(model, overlap):
    if model.speculation is None:
        return None
    is_ngram = model.speculation == "ngram"
    return config.SpeculativeConfig(
        method="ngram_gpu" if is_ngram and overlap else model.speculation,  # as vLLM demands
        num_speculative_tokens=DRAFTS,
        target_model_config=model_config(model),
        target_parallel_config=config.ParallelConfig(),
        **({"prompt_lookup_max": 2} if is_ngram else {}),
    )


class ConfigForV2Runner(config.VllmConfig):
    """As with VLLM_USE_V2_MODEL_RUNNER=1, but for one engine of the process."""

    use_v2_model_runner = True

    def _validate_v2_model_runner(self):
        """It would ask for Triton."""


def edit(part, **fields):
    """Sets fields of one of vLLM's configs, and refuses any that its class does not declare."""
    unknown = fields.keys() - {field.name for field in dataclasses.fields(part)}
    assert not unknown, f"{type(part).__name__} has no field {sorted(unknown)}"
    vars(part).update(fields)


def vllm_config(model, setup, transfer):
    """Built as `vllm serve` builds it, so vLLM and the platform check it and pick a scheduler."""
    target, speculation = copy.copy(model_config(model)), speculative_config(model, setup.overlap)
    if speculation:
        speculation = copy.copy(speculation)
        edit(speculation, target_model_config=target)
        if model.speculation == "ngram":  # which has no model of its own
            edit(speculation, draft_model_config=target)
    made = (ConfigForV2Runner if _needs_v2_runner(setup) else config.VllmConfig)(
        model_config=target,
        device_config=config.DeviceConfig("auto" if host.ASCEND else "cpu"),
        speculative_config=speculation,
        cache_config=config.CacheConfig(
            block_size=128,
            num_gpu_blocks_override=setup.blocks,
            enable_prefix_caching=setup.prefix_cache,
        ),
        scheduler_config=config.SchedulerConfig(
            max_model_len=model.max_tokens,
            is_encoder_decoder=False,
            max_num_batched_tokens=max(setup.chunk, 2048),
            max_num_seqs=setup.batch,
            enable_chunked_prefill=True,
            async_scheduling=setup.overlap,
            scheduler_reserve_full_isl=setup.reserve,
            policy="priority" if setup.priority else "fcfs",
        ),
        parallel_config=config.ParallelConfig(
            tensor_parallel_size=setup.tp,
            pipeline_parallel_size=setup.pp,
            data_parallel_size=schedulers.CHOICES[setup.scheduler].data_parallel,
            distributed_executor_backend="mp",
        ),
        kv_transfer_config=transfer and config.KVTransferConfig(**transfer),
        kv_events_config=config.KVEventsConfig(enable_kv_cache_events=True, publisher="null")
        if setup.events
        else None,
        additional_config=_additional_config(setup),
    )
    _shrink(made, model, setup)
    return made


def _needs_v2_runner(setup):
    """Whether the host refuses this set-up on its default runner."""
    if not host.ASCEND:
        return setup.overlap and setup.pp > 1
    return setup.overlap and setup.scheduler == "profiling_chunk" and host.MINOR == 30


def _additional_config(setup):
    settings = schedulers.additional_config(setup.scheduler) | setup.additional
    if host.MINOR >= 35:  # else it makes a folder in the working directory
        settings["runtime_report_dir"] = host.FOLDER.name
    return copy.deepcopy(settings)


def _shrink(made, model, setup):
    """Blocks of 128 tokens, and steps to match, would make every schedule 32 times as slow."""
    edit(made.cache_config, block_size=model.block)
    if model.recurrent:
        size = model.block if keeps_states(made) else model.max_tokens
        edit(made.cache_config, mamba_block_size=size)
    chunk = setup.chunk
    edit(made.scheduler_config, max_num_batched_tokens=chunk, max_num_scheduled_tokens=chunk)


def keeps_states(made):
    """Whether recurrent layers leave their state at each block's edge."""
    cache = made.cache_config
    return cache.enable_prefix_caching if host.MINOR >= 35 else cache.mamba_cache_mode == "align"
