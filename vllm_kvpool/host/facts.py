"""What the project reads from vLLM and vllm-ascend, in one form for all of their versions.

A default here stands for older releases. required.py keeps a newer one from reaching it.
"""

import importlib.metadata
from collections.abc import Iterable, Mapping, Sequence
from typing import Any, NamedTuple, Protocol

from vllm.distributed.kv_transfer.kv_connector.v1 import base

from vllm_kvpool.host import releases

# Before 0.30, vLLM lacks several connector hooks, which patches/backports.py supplies.
HAS_HOOKS = hasattr(base.KVConnectorBase_V1, "get_transfer_results")
HAS_SLEEP_HOOKS = hasattr(base.KVConnectorBase_V1, "unregister_kv_caches")


class Request(Protocol):
    """The fields of vLLM's `Request` that the scheduler side reads. Only weights/ writes any."""

    request_id: str
    status: Any  # a `RequestStatus`
    num_prompt_tokens: int
    num_computed_tokens: int  # while a step is planned, this does not yet count that step
    num_preemptions: int
    max_tokens: int
    arrival_time: float  # on the wall clock of its API server
    trace_headers: Mapping[str, str] | None  # they bring the frontend's note
    kv_transfer_params: object  # whatever the client sent
    sampling_params: Any  # its `extra_args` are the client's `vllm_xargs`

    # What the request's KV depends on, besides the engine.
    _all_token_ids: list[int]  # the list itself, since its read-only wrapper is slow to pack
    cache_salt: str | None
    lora_request: Any
    mm_features: Sequence[Any]
    prompt_embeds: Any
    pooling_params: Any
    resumable: bool  # a streaming session, whose tokens are rewritten

    block_hashes: Sequence[bytes]  # vLLM's own, used only in KV events

    @property
    def num_tokens(self) -> int: ...
    @property
    def num_output_tokens(self) -> int: ...


class Rank(NamedTuple):
    """A worker's place in each of its engine's parallel groups."""

    tp: int
    pp: int
    pcp: int = 0
    dcp: int = 0

    def in_stage(self, parallel_config: Any) -> int:
        """Its number among the workers of its pipeline stage."""
        return int(self.pcp * parallel_config.tensor_parallel_size + self.tp)

    def in_engine(self, parallel_config: Any) -> int:
        return self.pp * ranks_per_stage(parallel_config) + self.in_stage(parallel_config)


class CacheGroup(NamedTuple):
    """One of vLLM's KV cache groups: layers that share a block table."""

    number: int
    block_size: int  # the tokens that a block stands for, on all ranks together
    recurrent: bool  # a block holds the state at its end, and not one entry for each token
    specs: dict[str, Any]  # by layer name; a scheduler before 0.36 has the first stage's
    pooled: bool = True  # false if it cannot be prefix-cached; the engine rebuilds it after a hit
    compressed: bool = False  # in some layer, one row stands for several tokens
    dcp_size: int = 1  # the ranks among which a block's tokens are dealt out
    read_at_end: bool = False  # a drafter's window, read only past the request's last token
    num_replay_tokens: int = 0  # computed again at the end of each hit, to rebuild this group


class GroupSource(NamedTuple):
    """Where one version of vLLM keeps the facts about a KV cache group."""

    rules: Any  # has the block size, and says whether the group can be prefix-cached
    kind: type  # the class of the group's manager or, before 0.35, of its spec
    specs: dict[str, Any]

    @property
    def class_names(self) -> str:
        return " ".join(map(class_names, {self.kind, *map(type, self.specs.values())}))

    @property
    def recurrent(self) -> bool:
        return "Mamba" in self.class_names

    @property
    def prefix_cacheable(self) -> bool:
        return bool(getattr(self.rules, "prefix_cacheable", True))


class BoundaryState(NamedTuple):
    """A block that, says vLLM, holds a request's recurrent state after `num_tokens` tokens."""

    group: int
    block_id: int
    num_tokens: int


def class_names(cls: type) -> str:
    """The names of a class and its ancestors. Hosts replace classes, so names are compared."""
    return " ".join(ancestor.__name__ for ancestor in cls.__mro__)


def vllm_version() -> str:
    try:
        return importlib.metadata.version("vllm").partition("+")[0]
    except importlib.metadata.PackageNotFoundError:
        import vllm

        return str(vllm.__version__).partition("+")[0]


def ascend_version() -> str:
    return importlib.metadata.version("vllm_ascend")


def ascend_has(trait: releases.Trait) -> bool:
    return releases.closest(ascend_version()) in trait


def on_npu(vllm_config: Any) -> bool:
    return bool(vllm_config.device_config.device_type == "npu")


def ascend_flag(vllm_config: Any, name: str, default: bool = False) -> bool:
    """A switch in `--additional-config`, read as vllm-ascend reads it."""
    return is_ascend_true((vllm_config.additional_config or {}).get(name, default))


def is_ascend_true(value: object) -> bool:
    return releases.text_is_true(value, ascend_version()) if isinstance(value, str) else bool(value)


def sparse_c8_flag(name: str) -> str:
    """This release's name for the switch of one sparse cache's C8 form."""
    return "enable_sparse_c8" if ascend_has(releases.HAS_ONE_SPARSE_C8_FLAG) else name


def has_indexer(vllm_config: Any) -> bool:
    """Whether the model has sparse attention, which keeps an indexer's keys beside its KV."""
    return hasattr(vllm_config.model_config.hf_text_config, "index_topk")


def ranks_per_stage(parallel_config: Any) -> int:
    return int(parallel_config.tensor_parallel_size * parallel_config.prefill_context_parallel_size)


def context_parallelism(parallel_config: Any) -> str | None:
    """A setting that turns on PCP or DCP, such as `decode_context_parallel_size=8`."""
    for name in ("decode_context_parallel_size", "prefill_context_parallel_size"):
        if (size := getattr(parallel_config, name)) > 1:
            return f"{name}={size}"
    return None


def worker_rank(vllm_config: Any) -> Rank:
    """A worker's config does not give its place in the groups."""
    from vllm.distributed import get_dcp_group, get_pcp_group, get_pp_group, get_tp_group

    parallel = vllm_config.parallel_config
    return Rank(
        get_tp_group().rank_in_group,
        get_pp_group().rank_in_group,
        get_pcp_group().rank_in_group if parallel.prefill_context_parallel_size > 1 else 0,
        get_dcp_group().rank_in_group if parallel.decode_context_parallel_size > 1 else 0,
    )


def kvpp_owners(vllm_config: Any, layer_names: Iterable[str]) -> Mapping[str, int]:
    """Under KVPP, the `Rank.in_stage` that keeps each layer's KV. Every rank keeps a draft's."""
    has_one_rank = ranks_per_stage(vllm_config.parallel_config) == 1
    if has_one_rank or not (on_npu(vllm_config) and ascend_flag(vllm_config, "enable_kvpp")):
        return {}
    from vllm_ascend.core.kv_cache_placement import map_kvpp_layers_to_owners

    return dict(map_kvpp_layers_to_owners(vllm_config, layer_names))


def chip(vllm_config: Any) -> str:
    """The kind of processor whose kernels write the KV, such as A3."""
    if on_npu(vllm_config):
        from vllm_ascend.utils import get_ascend_device_type

        return str(get_ascend_device_type().name)
    import torch

    return f"{torch.backends.cpu.get_cpu_capability()} amx={torch.cpu._is_amx_tile_supported()}"


def tokens_per_row(spec: Any) -> float:
    """Negative for recurrent state. Older releases of vllm-ascend call it `compress_ratio`."""
    return float(getattr(spec, "tokens_per_state", None) or getattr(spec, "compress_ratio", 1))


def group_source(group: Any) -> GroupSource:
    if hasattr(group, "manager_cls"):  # vLLM 0.35 keeps the rules apart from the specs
        return GroupSource(group, group.manager_cls, group.kv_cache_specs)
    rules = group.kv_cache_spec
    specs = getattr(rules, "kv_cache_specs", None) or dict.fromkeys(group.layer_names, rules)
    return GroupSource(rules, type(next(iter(specs.values()), rules)), specs)


def _specs_of_all_stages(kv_cache_config: Any, number: int) -> Iterable[Any]:
    """Before 0.35 only this stage's are known, but the pool serves no compressed KV there."""
    if whole_groups := getattr(kv_cache_config, "global_kv_cache_groups", None):  # from vLLM 0.36
        return group_source(whole_groups[number]).specs.values()
    group = kv_cache_config.kv_cache_groups[number]
    if hasattr(group, "manager_cls"):
        return tuple(group.distinct_specs)
    return group_source(group).specs.values()


def cache_groups(kv_cache_config: Any, dcp_size: int = 1) -> list[CacheGroup]:
    """All of the engine's groups, also those that the pool skips."""
    groups = []
    for number, source in enumerate(map(group_source, kv_cache_config.kv_cache_groups)):
        num_token_shards = dcp_size if getattr(source.rules, "dcp_sharded", False) else 1
        all_specs = _specs_of_all_stages(kv_cache_config, number)
        groups.append(
            CacheGroup(
                number,
                source.rules.block_size * num_token_shards,
                source.recurrent,
                source.specs,
                pooled=source.prefix_cacheable or source.recurrent,
                compressed=any(tokens_per_row(spec) > 1 for spec in all_specs),
                dcp_size=num_token_shards,
                num_replay_tokens=getattr(source.rules, "prefix_replay_tokens", 0),
                read_at_end="DFlash" in class_names(source.kind),
            )
        )
    return groups


def lookahead_tokens(vllm_config: Any) -> int:
    """How many following tokens a position's draft KV depends on."""
    for name in ("num_hash_lookahead_tokens", "num_prefill_lookahead_tokens"):
        if hasattr(vllm_config, name):
            return int(getattr(vllm_config, name))
    speculation = vllm_config.speculative_config
    return 1 if speculation is not None and speculation.use_eagle() else 0


def num_draft_slots(vllm_config: Any) -> int:
    """At most how many positions past its last token a speculating request has blocks for."""
    speculation = vllm_config.speculative_config
    # A step verifies the last drafts and a sampled token, and the drafter writes the next drafts.
    return 2 * speculation.num_speculative_tokens + 1 if speculation else 0


def max_admitted_requests(vllm_config: Any) -> int:
    """The engine's slots, and the loads that the operator lets vLLM 0.35 start beyond them."""
    scheduler = vllm_config.scheduler_config
    num_slots = getattr(scheduler, "max_num_active_seqs", None) or scheduler.max_num_seqs
    return int(num_slots + (getattr(scheduler, "max_num_inflight_kv_loads", None) or 0))


def may_load(request: Request, vllm_config: Any) -> bool:
    """False for prompt logprobs, and whatever else needs every position computed."""
    model = vllm_config.model_config
    if request.pooling_params is not None and not model.is_prefix_caching_supported:
        return False
    flags = ("skip_reading_prefix_cache", "skip_reading_external_kv")
    return not any(getattr(request, flag, False) for flag in flags)


def dropped_request_ids(scheduler_output: Any) -> list[str]:
    """The requests that vllm-ascend 0.23's recompute scheduler dropped without finishing them."""
    dropped = getattr(scheduler_output, "recomputed_reqs", None) or ()
    return [request.request_id for request in dropped]


def boundary_states(scheduler_output: Any) -> Mapping[str, list[BoundaryState]]:
    """The recurrent states that this step makes final, by request. vLLM 0.23 names none."""
    block_state = getattr(scheduler_output, "kv_connector_block_state", None)
    offered = getattr(block_state, "boundary_state_offloads", {})
    return {
        request_id: [BoundaryState(*state) for state in states]
        for request_id, states in offered.items()
    }


def is_batch_job_scheduler(scheduler: Any) -> bool:
    return "BatchJobAware" in class_names(type(scheduler))
