"""Every method of the host that the pool wraps, with its patches in order.

A patch is an object of a class that is named here. For each of its targets it has a method of that
name, less underscores at either end, whose first argument is the next patch or the host's own
method. The class's docstring says why it exists.

The table has only names, so `kvpool doctor` can check a release against it and import neither.
"""

from enum import Enum, auto
from typing import NamedTuple


class Presence(Enum):
    """Which releases have a method."""

    ALL = auto()
    NEWER = auto()  # the newest tested one, and so any after it. Others need no patch
    ADDED = auto()  # none need to. Where it is missing, the patch is given None in its place
    UNCHECKED = auto()  # only its patch can tell, as it is chosen


class Target(NamedTuple):
    owner: str  # a key of `PLACES`
    method: str
    patches: str  # outermost first, and separated by spaces
    replacement: str = ""  # a patch that may skip the host's method. It comes after all others
    presence: Presence = Presence.ALL

    @property
    def order(self) -> list[str]:
        return [*self.patches.split(), *self.replacement.split()]


_CORE = "vllm/v1/core"
_CONNECTORS = "vllm/distributed/kv_transfer/kv_connector"

# The file or folder that defines each owner. A name in lower case is that of the module itself.
# The owners with no place are not vLLM's, or are of many classes.
PLACES = {
    "Scheduler": _CORE,
    "KVCacheManager": _CORE,
    "KVCacheCoordinator": _CORE,
    "HybridKVCacheCoordinator": _CORE,
    "BlockPool": _CORE,
    "KVConnectorBase_V1": _CONNECTORS,
    "KVConnectorFactory": _CONNECTORS,
    "EngineCore": "vllm/v1/engine/core.py",
    "InprocClient": "vllm/v1/engine/core_client.py",
    "Executor": "vllm/v1/executor",
    "WorkerWrapperBase": "vllm/v1/worker/worker_base.py",
    "DefaultModelLoader": "vllm/model_executor/model_loader/default_loader.py",
    "WorkerLoRAManager": "vllm/lora/worker_manager.py",
    "layer_utils": "vllm/model_executor/layers/utils.py",
    "InputProcessor": "vllm/v1/engine/input_processor.py",
    "BaseMultiModalProcessor": "vllm/multimodal/processing/processor.py",
    "run_batch": "vllm/entrypoints/launchers/run_batch.py",
}

_NEWER, _ADDED, _UNCHECKED = Presence.NEWER, Presence.ADDED, Presence.UNCHECKED

# On the objects of one engine core, so that no other engine in the process is touched.
ENGINE_CORE = (
    Target("Scheduler", "schedule", "StepWhenIdle RunLoadedInPauses ResumeAfterOutput"),
    Target(
        "Scheduler",
        "update_from_output",
        "HoldReplies AnswerOperations ContainFailures LiftFences OwnFailuresFirst "
        "ForgetFinishedHeads",
    ),
    Target("Scheduler", "add_request", "DelayReusedIds AnswerOperations"),
    Target(
        "Scheduler",
        "finish_requests",
        "HoldReplies AnswerOperations ForgetFinishedHeads DelayReusedIds",
    ),
    Target("Scheduler", "_preempt_request", "FreePreemptedAtOnce"),
    Target("Scheduler", "_free_blocks", "DelayReusedIds"),
    Target("Scheduler", "has_requests", "StepWhenIdle StepForJobs"),
    Target("Scheduler", "get_num_unfinished_requests", "PauseWithoutLoaders"),
    Target("Scheduler", "set_pause_state", "WatchCore"),
    Target("Scheduler", "reset_prefix_cache", "StepInProcess WatchCore ReleaseWindows FreeLoaded"),
    Target(
        "Scheduler",
        "_mamba_block_aligned_split",
        "AdmissionGate EndOnBoundary DrafterSplit",
        replacement="ConsumerSplit",
    ),
    Target("Scheduler", "_handle_invalid_blocks", "", replacement="RestartFailedLoads"),
    Target(
        "KVConnectorBase_V1", "get_num_new_matched_tokens", "RunLoadedInPauses ResumeAfterOutput"
    ),
    Target(
        "KVCacheManager",
        "allocate_slots",
        "RunLoadedInPauses ResumeAfterOutput DropPadding AdmissionGate",
    ),
    Target(
        "KVCacheCoordinator", "allocate_new_computed_blocks", "ProtectLocalHits", "", _UNCHECKED
    ),
    Target("KVCacheCoordinator", "remove_skipped_blocks", "KeepWindowsForDrafts"),
    Target("KVCacheCoordinator", "cache_blocks", "CacheOnlyExactKV"),
    Target(
        "HybridKVCacheCoordinator", "find_longest_cache_hit_per_group", "", "WholeLocalHits", _NEWER
    ),
    Target("BlockPool", "get_cached_block", "BlockTerms"),
    Target("BlockPool", "cache_full_blocks", "BlockTerms"),
    Target("BlockPool", "cache_partial_block", "BlockTerms", presence=_NEWER),
    Target("BlockPool", "move_block_hashes", "BlockTerms", presence=_NEWER),
    Target("BlockPool", "reset_prefix_cache", "WatchResets"),
    Target("EngineCore", "set_weight_version", "WatchCore", presence=_ADDED),
    Target("Executor", "collective_rpc", "WatchCore"),
    Target("InprocClient", "get_output", "StepInProcess"),
)

# On the objects of one worker.
WORKER = (
    Target("Worker", "sleep", "WatchWorker", presence=_UNCHECKED),
    Target("Worker", "wake_up", "WatchWorker", presence=_UNCHECKED),
    Target("Model", "load_weights", "WatchWorker", presence=_UNCHECKED),
    Target("ModelRunner", "prepare_inputs", "RowOrder", presence=_UNCHECKED),
    Target("AttentionImpl", "forward", "SparseLayer"),
)

# On classes and modules, and so for the whole process, but for the two that are marked.
PROCESS = (
    Target("KVConnectorFactory", "register_connector", "KeepOurNames"),
    Target("KVConnectorFactory", "get_connector_class", "StandInForUcm", presence=_NEWER),
    Target("WorkerWrapperBase", "init_device", "StartUpSteps"),
    Target("WorkerWrapperBase", "determine_available_memory", "StartUpSteps", presence=_ADDED),
    Target("WorkerWrapperBase", "compile_or_warm_up_model", "StartUpSteps", presence=_ADDED),
    Target("DefaultModelLoader", "_prepare_weights", "WatchLoader"),
    Target("WorkerLoRAManager", "_load_adapter", "Adapters"),
    Target("layer_utils", "dispatch_cpu_unquantized_gemm", "DigestBeforePacking"),
    Target("InputProcessor", "__init__", "FindOurEngines"),
    Target("InputProcessor", "assign_request_id", "CheckRequests"),  # on one object
    Target(
        "Renderer", "_apply_prompt_embeds_to_engine_input", "MarkEmbeddings", "", _UNCHECKED
    ),  # too
    Target("BaseMultiModalProcessor", "apply", "MarkHashedMedia"),
    Target("FastAPI", "__call__", "OpenCalls"),
    Target("HttpRequest", "json", "ReadBodies"),
    Target("HttpRequest", "_get_form", "ReadBodies"),
    Target("run_batch", "run_request", "OpenBatchCalls", presence=_NEWER),
    Target("LLM", "beam_search", "OpenBeamCalls"),
)

PATCHES = (*ENGINE_CORE, *WORKER, *PROCESS)

# What the patches read or call of their owners, besides the targets.
READS = {
    "Scheduler": "_inflight_prefills connector failed_recving_kv_req_ids "
    "finished_recving_kv_req_ids has_unfinished_requests kv_cache_config kv_cache_manager "
    "pause_state recompute_kv_load_failures requests running waiting",
    "KVCacheManager": "block_pool coordinator evict_blocks free get_block_ids",
    "KVCacheCoordinator": "block_pool find_longest_cache_hit single_type_managers",
    "BlockPool": "enable_caching evict_blocks free_blocks hash_block_size touch",
    "EngineCore": "collective_rpc is_sleeping log_stats|collect_stats model_executor sleep",
    "WorkerWrapperBase": "global_rank",
    "InputProcessor": "renderer vllm_config",
}
READS_OF_NEWER = {
    "Scheduler": "_handle_failed_recving kv_holding_waiting",
    "EngineCore": "set_weight_version",
    "run_batch": "BatchRequestInput",
}
