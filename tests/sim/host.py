"""vLLM's real `EngineCore` with no device, and all that differs between its versions."""

import copy
import functools
import json
import logging
import tempfile
from contextlib import contextmanager
from pathlib import Path

import torch
import vllm.platforms
from safetensors.torch import save_file
from vllm.platforms.interface import UnspecifiedPlatform


class Platform(UnspecifiedPlatform):
    """The CPU platform would turn async scheduling off, and MLA's prefix cache too."""

    device_type = "cpu"

    @classmethod
    def support_hybrid_kv_cache(cls):
        return True

    @classmethod
    def is_pin_memory_available(cls):
        return False


vllm.platforms._current_platform = Platform()

logging.getLogger("vllm").setLevel(logging.CRITICAL)

from vllm import ModelRegistry, config  # noqa: E402
from vllm.distributed.kv_transfer import kv_transfer_state  # noqa: E402
from vllm.v1 import kv_cache_interface as specs  # noqa: E402
from vllm.v1.core import single_type_kv_cache_manager as managers  # noqa: E402
from vllm.v1.engine import core  # noqa: E402
from vllm.v1.outputs import ModelRunnerOutput  # noqa: E402

VERSION = tuple(int(part) for part in vllm.__version__.split(".")[:2])
OLD, NEW = VERSION < (0, 32), VERSION >= (0, 35)
MAX_TOKENS = 64
DRAFTS = 2
FOLDER = tempfile.TemporaryDirectory(prefix="kvpool-sim-")

if NEW:
    from vllm.v1.worker.gpu.kv_connector import ActiveKVConnector
else:
    from vllm.v1.worker.kv_connector_model_runner_mixin import KVConnectorModelRunnerMixin as Mixin

# An engine is built for each schedule, and these are meant to run once in a process.
core.freeze_gc_heap = core.enable_envs_cache = lambda: None


class Architecture(torch.nn.Module):
    """Stands in for the model class, which vLLM would inspect in a slow subprocess."""

    supports_pp = True

    def __init__(self, *, vllm_config, prefix=""): ...
    def embed_input_ids(self, input_ids): ...
    def make_empty_intermediate_tensors(self, batch_size, dtype, device): ...
    def forward(self, input_ids, positions, intermediate_tensors=None): ...
    def compute_logits(self, hidden_states): ...


for name in ("MiMoForCausalLM", "MiMoMTPModel", "DeepseekV3ForCausalLM", "DeepSeekMTPModel"):
    ModelRegistry.register_model(name, Architecture)


@functools.cache
def model_config(model):
    """A checkpoint on disk, of an architecture for which vLLM knows an MTP draft."""
    folder = Path(tempfile.mkdtemp(dir=FOLDER.name))
    settings = {
        "architectures": ["DeepseekV3ForCausalLM" if model.mla else "MiMoForCausalLM"],
        "model_type": "deepseek_v3" if model.mla else "qwen2",
        "num_hidden_layers": len(model.layers),
        "num_nextn_predict_layers": 1,
        "num_attention_heads": 8,
        "num_key_value_heads": 8 if model.mla else model.heads,
        "hidden_size": 64,
        "vocab_size": 1000,
    }
    (folder / "config.json").write_text(json.dumps(settings))
    save_file({"weight": torch.full((4,), float(model.weights))}, folder / "model.safetensors")
    return config.ModelConfig(
        model=str(folder),
        skip_tokenizer_init=True,
        dtype="float32",
        max_model_len=MAX_TOKENS,
        enforce_eager=True,
    )


@functools.cache
def speculative_config(model):
    if model.speculation is None:
        return None
    return config.SpeculativeConfig(
        method=model.speculation,
        num_speculative_tokens=DRAFTS,
        target_model_config=model_config(model),
        target_parallel_config=config.ParallelConfig(),
        **({"prompt_lookup_max": 2} if model.speculation == "ngram" else {}),
    )


@functools.cache
def _plain_config(model):
    made = config.VllmConfig(
        model_config=model_config(model),
        device_config=config.DeviceConfig("cpu"),
        speculative_config=speculative_config(model),
        cache_config=config.CacheConfig(block_size=16),
        scheduler_config=config.SchedulerConfig(
            max_model_len=MAX_TOKENS,
            is_encoder_decoder=False,
            async_scheduling=False,
            disable_hybrid_kv_cache_manager=False,
        ),
    )
    writer = type("AscendMLAImpl" if model.mla else "AscendAttentionBackendImpl", (), {})
    for layer in model.layers + model.draft_layers:
        made.compilation_config.static_forward_context[layer.name] = writer()
    return made


def vllm_config(model, setup, transfer):
    """Edits a copy, since validating a whole new config costs more than a schedule."""
    made = copy.copy(_plain_config(model))

    def edit(part, **fields):
        setattr(made, part, copy.copy(getattr(made, part)))
        vars(getattr(made, part)).update(fields)

    edit(
        "cache_config",
        block_size=model.block,
        num_gpu_blocks_override=setup.blocks,
        enable_prefix_caching=setup.prefix_cache,
    )
    if model.recurrent:
        edit("cache_config", mamba_cache_mode="align", mamba_block_size=model.block)
    edit(
        "scheduler_config",
        max_num_batched_tokens=setup.chunk,
        max_num_scheduled_tokens=setup.chunk,
        max_num_seqs=setup.batch,
        enable_chunked_prefill=True,
        async_scheduling=setup.overlap,
        scheduler_reserve_full_isl=setup.reserve,
    )
    edit(
        "parallel_config",
        tensor_parallel_size=setup.tp,
        pipeline_parallel_size=setup.pp,
        world_size=setup.tp * setup.pp,
    )
    made.kv_transfer_config = transfer and config.KVTransferConfig(**transfer)
    if setup.events:
        made.kv_events_config = config.KVEventsConfig(enable_kv_cache_events=True, publisher="null")
    return made


def layer_spec(model, layer, tp):
    """What the layer's module would tell the engine."""
    heads = model.local_heads(tp)
    if layer.kind == "recurrent":
        drafts = DRAFTS if model.speculation else 0
        state = {
            "block_size": model.block,
            "shapes": ((heads, 2), (heads, 1)),
            "dtypes": (torch.float32, torch.float32),
            "page_size_padded": 4 * model.page_words(tp),
        }
        if NEW:
            return managers.MambaManager.layer_config(
                specs.MambaSpec(**state), enable_prefix_caching=True, num_speculative_blocks=drafts
            )
        return specs.MambaSpec(**state, mamba_cache_mode="align", num_speculative_blocks=drafts)
    shape = {
        "block_size": layer.block,
        "num_kv_heads": heads,
        "head_size": layer.words if model.mla else layer.words // 2,
        "dtype": torch.float32,
    }
    window = {"sliding_window": model.window} if layer.kind == "sliding" else {}
    if NEW:
        manager = managers.SlidingWindowManager if window else managers.FullAttentionManager
        spec = specs.MLAAttentionSpec if model.mla else specs.AttentionSpec
        return manager.layer_config(spec(**shape), **window)
    if window:
        return specs.SlidingWindowSpec(**shape, **window)
    return (specs.MLAAttentionSpec if model.mla else specs.FullAttentionSpec)(**shape)


def runner_output(req_ids, sampled, transfers):
    index = {} if NEW else {"req_id_to_index": {req_id: i for i, req_id in enumerate(req_ids)}}
    return ModelRunnerOutput(
        req_ids=req_ids, sampled_token_ids=sampled, kv_connector_output=transfers, **index
    )


class Hooks:
    """Calls one rank's connector through the model runner's own code, and so in its order."""

    def __init__(self, vllm_config, connector, caches):
        self.config, self.connector = vllm_config, connector
        self.drafts = vllm_config.speculative_config is not None
        with self.selected():
            if NEW:
                self.active = ActiveKVConnector(vllm_config, caches)
            else:
                connector.register_kv_caches(caches)

    @contextmanager
    def selected(self):
        kv_transfer_state._KV_CONNECTOR_AGENT = self.connector
        try:
            yield
        finally:
            kv_transfer_state._KV_CONNECTOR_AGENT = None

    def step(self, scheduled, prepare, forward, draft):
        """Returns the step's `KVConnectorOutput`."""
        with self.selected():
            step = self._step_new if NEW else self._step_old
            return step(scheduled, prepare, forward, draft)

    def _step_old(self, scheduled, prepare, forward, draft):
        self.connector.handle_preemptions(scheduled.kv_connector_metadata)
        prepare()
        if not scheduled.total_num_scheduled_tokens:
            return Mixin.kv_connector_no_forward(scheduled, self.config).kv_connector_output
        with (
            vllm.forward_context.set_forward_context(None, self.config),
            Mixin.maybe_get_kv_connector_output(scheduled, defer_finalize=self.drafts) as output,
        ):
            forward()
        if self.drafts:
            draft()
            Mixin.finalize_kv_connector()
        return output

    def _step_new(self, scheduled, prepare, forward, draft):
        prepare()
        if not scheduled.total_num_scheduled_tokens:
            return self.active.no_forward(scheduled).kv_connector_output
        self.active.pre_forward(scheduled)
        forward()
        self.active.finish_forward()
        take = self.active.transfer_results_taker()
        transfers = self.active.post_forward(scheduled.finished_req_ids, defer_finalize=self.drafts)
        if self.drafts:
            draft()
            self.active.finalize_step()
        output = runner_output([], [], transfers)
        if take:
            take(output)
        return output.kv_connector_output
