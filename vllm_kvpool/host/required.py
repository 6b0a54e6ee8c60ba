"""What the project needs of vLLM and vllm-ascend, and the check of a release that is not tested.

What the patches need comes from their table. The lists here add what the pool only reads.
The check reads their source. So it sees the attributes that only a constructor sets, and
`kvpool doctor` can run it without importing either package. It cannot see a change in what a name
means.
"""

import ast
import functools
import importlib.util
import re
from collections.abc import Callable, Iterable, Iterator
from pathlib import Path
from typing import NamedTuple

from vllm_kvpool.errors import ConfigError
from vllm_kvpool.host import releases
from vllm_kvpool.host.patches import table


class Needs(NamedTuple):
    """The names that the project uses of one class, or of one module."""

    place: str  # a file, or a folder in which the class may move
    owner: str  # the class, or "One|Other"; empty for the names of the file itself
    names: str  # separated by spaces. "old|new" is met by either


def _needs_of_patches(presence: table.Presence, reads: dict[str, str]) -> Iterator[Needs]:
    targets = [(each.owner, each.method) for each in table.PATCHES if each.presence is presence]
    for owner, names in (*targets, *reads.items()):
        if place := table.PLACES.get(owner):
            yield Needs(place, "" if owner.islower() else owner, names)


_CONFIG = "vllm/config"
_CONNECTORS = "vllm/distributed/kv_transfer/kv_connector"
_CORE = "vllm/v1/core"
_CACHE = "vllm/v1/kv_cache_interface.py"

# Every tested release has all of these. A name that is read with a default is in the next table.
REQUIRED = (
    *_needs_of_patches(table.Presence.ALL, table.READS),
    # The engine's config.
    Needs(
        _CONFIG,
        "VllmConfig",
        "additional_config attention_config cache_config compilation_config device_config "
        "instance_id kv_events_config kv_transfer_config load_config lora_config "
        "max_concurrent_batches model_config parallel_config quant_config scheduler_config "
        "speculative_config",
    ),
    Needs(
        _CONFIG,
        "ModelConfig",
        "disable_sliding_window dtype enable_sleep_mode get_total_num_hidden_layers "
        "get_total_num_kv_heads hf_config hf_text_config is_attention_free is_hybrid "
        "is_prefix_caching_supported max_model_len model model_impl multimodal_config "
        "quantization revision runner_type seed served_model_name trust_remote_code use_mla "
        "using_transformers_backend",
    ),
    Needs(
        _CONFIG,
        "ParallelConfig",
        "cp_kv_cache_interleave_size data_parallel_index data_parallel_size "
        "decode_context_parallel_size distributed_executor_backend enable_expert_parallel "
        "eplb_config local_world_size pipeline_parallel_size prefill_context_parallel_size "
        "tensor_parallel_size world_size",
    ),
    Needs(
        _CONFIG,
        "KVTransferConfig",
        "is_kv_consumer is_kv_producer kv_connector kv_connector_extra_config "
        "kv_load_failure_policy kv_role",
    ),
    Needs(_CONFIG, "ModelConfig", "architecture enforce_eager get_num_experts registry"),
    Needs(_CONFIG, "CacheConfig", "block_size cache_dtype enable_prefix_caching"),
    Needs(_CONFIG, "CompilationConfig", "cudagraph_mode static_forward_context"),
    Needs(_CONFIG, "DeviceConfig", "device_type"),
    Needs(_CONFIG, "KVEventsConfig", "enable_kv_cache_events"),
    Needs(_CONFIG, "LoadConfig", "download_dir load_format"),
    Needs(_CONFIG, "LoRAConfig", "max_loras"),
    Needs(_CONFIG, "MultiModalConfig", "mm_processor_cache_gb"),
    Needs(
        _CONFIG,
        "SchedulerConfig",
        "async_scheduling max_num_batched_tokens max_num_seqs policy scheduler_cls",
    ),
    Needs(
        _CONFIG,
        "SpeculativeConfig",
        "draft_load_config draft_model_config method num_speculative_tokens",
    ),
    Needs("vllm/lora/request.py", "LoRARequest", "is_3d_lora_weight"),
    # The hooks of a connector. One that vLLM renames would silently go uncalled.
    Needs(
        _CONNECTORS,
        "KVConnectorBase_V1",
        "bind_connector_metadata bind_gpu_block_pool build_connector_meta "
        "build_connector_worker_meta get_block_ids_with_load_errors "
        "get_finished|get_transfer_results get_num_new_matched_tokens register_kv_caches "
        "reset_cache start_load_kv update_connector_output update_state_after_alloc wait_for_save",
    ),
    Needs(_CONNECTORS, "SupportsHMA", "request_finished_all_groups"),
    Needs(_CONNECTORS, "MultiConnector", "_kv_transfer_config"),
    Needs(
        "vllm/v1/outputs.py",
        "KVConnectorOutput",
        "finished_recving invalid_block_ids kv_connector_worker_meta",
    ),
    # The KV cache, and what a request's KV depends on.
    Needs(_CACHE, "KVCacheConfig", "kv_cache_groups num_blocks"),
    Needs(
        "vllm/v1/request.py",
        "Request",
        "_all_token_ids block_hashes cache_salt kv_transfer_params lora_request mm_features "
        "num_computed_tokens num_output_tokens num_preemptions num_prompt_tokens num_tokens "
        "pooling_params prompt_embeds request_id resumable sampling_params "
        "skip_reading_prefix_cache|skip_reading_external_kv status update_block_hashes",
    ),
    # The check in the frontend. What else it lacks makes a request private, or its media unknown.
    Needs("vllm/v1/request.py", "Request", "arrival_time trace_headers"),
    Needs("vllm/sampling_params.py", "SamplingParams", "extra_args structured_outputs"),
    Needs("vllm/pooling_params.py", "PoolingParams", "extra_kwargs"),
    Needs("vllm/multimodal/inputs.py", "MultiModalFeatureSpec", "identifier mm_hash mm_position"),
    Needs("vllm/multimodal/processing/inputs.py", "ProcessorInputs", "mm_data_items mm_uuid_items"),
    # The engine core and the workers, whose updates of the weights the pool follows.
    Needs("vllm/v1/worker/worker_base.py", "WorkerBase", "get_model model_runner"),
    Needs(_CORE, "EncoderCacheManager", "cached"),
    # The scheduler.
    Needs(_CORE, "SchedulerOutput", "num_scheduled_tokens scheduled_cached_reqs"),
    Needs(
        _CORE,
        "SingleTypeKVCacheManager",
        "get_num_skipped_tokens remove_skipped_blocks req_to_blocks",
    ),
    Needs(_CORE, "KVCacheManager", "kv_cache_config"),
    Needs(_CORE, "BlockPool", "hash_block_size"),
    # vllm-ascend. Its attention classes are checked layer by layer, when KV is registered.
    Needs("vllm_ascend/ascend_config.py", "AscendConfig", "enable_fused_mc2 mega_moe_max_tokens"),
    Needs("vllm_ascend/utils.py", "", "get_ascend_device_type"),
    Needs("vllm_ascend/quantization/utils.py", "", "get_model_file"),
)

# What the newest tested release has, and the project reads with a default or knows by its name. A
# newer release that lacked one would be taken for an older one, and could get wrong KV in silence.
# The switch of a feature that the pool refuses or keeps apart is not listed: it may go with it.
REQUIRED_OF_NEWER = (
    *_needs_of_patches(table.Presence.NEWER, table.READS_OF_NEWER),
    # What is in the keys.
    Needs(_CONFIG, "VllmConfig", "num_hash_lookahead_tokens"),
    Needs(_CONFIG, "ModelConfig", "model_weights quantization_config"),
    Needs(_CONFIG, "CacheConfig", "kv_cache_layout mamba_ssm_cache_dtype"),
    Needs(_CONFIG, "AttentionConfig", "indexer_kv_dtype"),
    Needs(_CONFIG, "LoRAConfig", "enable_tower_connector_lora target_modules"),
    Needs(_CONFIG, "MultiModalConfig", "media_io_kwargs mm_processor_kwargs video_pruning_rate"),
    # Which requests may share.
    Needs("vllm/v1/request.py", "Request", "prompt_is_token_ids"),
    Needs("vllm/entrypoints/launchers/app.py", "", "FastAPI"),
    Needs("vllm/lora/request.py", "_TensorLoRARequest", "_lora_tensors"),
    # What a block holds.
    Needs(
        _CACHE,
        "KVCacheGroup",
        "dcp_sharded enable_kv_transfer host_resident manager_cls prefix_cacheable "
        "prefix_replay_tokens",
    ),
    Needs(_CACHE, "KVCacheGroup|KVCacheConfig", "distinct_specs|global_kv_cache_groups"),
    Needs(_CACHE, "MLAAttentionSpec", "tokens_per_state"),
    Needs(
        f"{_CORE}/single_type_kv_cache_manager.py",
        "",
        "CircularBufferManager DFlashSlidingWindowManager MambaManager",
    ),
    Needs(_CORE, "PrefixLMScheduler", "schedule"),
    Needs(
        "vllm_ascend/quantization",
        "AscendModelSlimConfig",
        "enable_c8_quant enable_fa_quant quant_description",
    ),
    Needs("vllm_ascend/ascend_config.py", "", "is_mega_moe_supported"),
    Needs("vllm_ascend/attention/mla_v1.py", "AscendMLAImpl", "enable_kv_nz fa_quant_layer"),
    Needs("vllm_ascend/attention", "AscendAttentionBackendImpl", "use_bnsd_kv_cache"),
    Needs("vllm_ascend/attention", "AscendFlashAttentionImpl", "use_hnd_kv_cache"),
    Needs("vllm_ascend/core/kv_cache_interface.py", "AscendSFAIndexerCacheSpec", "indexer_cp_size"),
    # When a block is final, and when it is free.
    Needs(
        _CONNECTORS,
        "KVConnectorBase_V1",
        "get_transfer_results has_pending_block_frees has_pending_push_work on_new_request "
        "restore_kv_caches unregister_kv_caches",
    ),
    Needs(_CORE, "SchedulerOutput", "kv_connector_block_state"),
    Needs(_CORE, "KVConnectorBlockState", "boundary_state_offloads"),
    Needs(_CORE, "SingleTypeKVCacheManager", "max_admission_blocks_per_request"),
)


def check_release(vllm_version: str, ascend_version: str | None) -> str | None:
    """None for a tested release, and a warning for any other that has the required features.

    Raises `ConfigError` if it lacks one. `ascend_version` is None for vLLM on its own.
    """
    if releases.is_tested(vllm_version, ascend_version):
        return None
    if ascend_version is None:
        installed, tested = f"vLLM {vllm_version}", f"vLLM {releases.CPU_VLLM}"
    else:
        closest = releases.closest(ascend_version)
        installed = f"vllm-ascend {ascend_version} with vLLM {vllm_version}"
        tested = f"vllm-ascend {closest} with vLLM {releases.VLLM_OF[closest]}"
    newest, its_vllm = list(releases.VLLM_OF.items())[-1]
    lacking = _lacking("vllm", vllm_version, its_vllm)
    if ascend_version is not None:
        lacking += _lacking("vllm_ascend", ascend_version, newest)
    if lacking:
        way_out = f"Install {tested}, or upgrade vllm-kvpool"
        if ascend_version is not None:
            way_out += ", or set KVPOOL_USE_HOST_CONNECTOR=1 to use vllm-ascend's own connector"
        raise ConfigError(
            f"{installed} lacks what vllm-kvpool relies on: {', '.join(lacking)}. {way_out}."
        )
    return (
        f"{installed} is untested, but has the features that vllm-kvpool relies on. "
        f"Check it with `kvpool demo`, or install {tested}."
    )


def _lacking(package: str, version: str, newest_tested: str) -> list[str]:
    more = REQUIRED_OF_NEWER if releases.is_at_least(version, newest_tested) else ()
    return missing(package, _site(package), REQUIRED + more)


def missing(package: str, site: Path | None, needs: Iterable[Needs] = REQUIRED) -> list[str]:
    """The required names that `package` lacks. `site` is the folder that it is installed in."""
    read = functools.cache(Path.read_bytes)
    lacking = []
    for place, owner, names in needs:
        if place.partition("/")[0] != package:
            continue
        defined = defined_names(site / place, owner, read) if site else set()
        for name in names.split():
            if defined.isdisjoint(name.split("|")):
                lacking.append(f"{owner or place}.{name}".replace("|", " or "))
    return lacking


def _site(package: str) -> Path | None:
    spec = importlib.util.find_spec(package)
    folders = list(spec.submodule_search_locations or ()) if spec else []
    return Path(folders[0]).parent if folders else None


def defined_names(
    place: Path, owner: str, read: Callable[[Path], bytes] = Path.read_bytes
) -> set[str]:
    """The attributes of the class `owner`, with those of its ancestors that also lie in `place`.

    With no `owner`, the names that the file `place` defines or imports.
    """
    files = [place] if place.is_file() else sorted(place.rglob("*.py"))
    if not owner:
        return {name for file in files for name in _bound_names(ast.parse(read(file)))}
    names: set[str] = set()
    wanted = owner.split("|")
    for class_name in wanted:  # grows by the ancestors of each class that is found
        for definition in _class_definitions(class_name, map(read, files)):
            names.update(_bound_names(definition), _set_on_self(definition))
            parents = (ast.unparse(base).rpartition(".")[2] for base in definition.bases)
            wanted += [parent for parent in parents if parent not in wanted]
    return names


def _class_definitions(name: str, sources: Iterator[bytes]) -> Iterator[ast.ClassDef]:
    for source in sources:
        if re.search(rb"class %b\b" % re.escape(name).encode(), source):  # parsing is slow
            for node in ast.parse(source).body:
                if isinstance(node, ast.ClassDef) and node.name == name:
                    yield node


def _bound_names(scope: ast.AST) -> Iterator[str]:
    """The names that a module or a class body binds, under a condition or not."""
    for node in ast.iter_child_nodes(scope):
        if isinstance(node, ast.FunctionDef | ast.AsyncFunctionDef | ast.ClassDef):
            yield node.name
        elif isinstance(node, ast.alias):
            yield node.asname or node.name
        elif isinstance(node, ast.Name) and isinstance(node.ctx, ast.Store):
            yield node.id
        else:
            yield from _bound_names(node)


def _set_on_self(definition: ast.ClassDef) -> Iterator[str]:
    for node in ast.walk(definition):
        match node:
            case ast.Attribute(value=ast.Name(id="self"), ctx=ast.Store()):
                yield node.attr
