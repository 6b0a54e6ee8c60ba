"""Which names `kv_connector_extra_config` may hold. docs/options.md describes each."""

from collections.abc import Mapping, Sequence
from difflib import get_close_matches
from typing import Any

from vllm_kvpool import backends
from vllm_kvpool.errors import ConfigError

HONOURED = frozenset(
    """backend namespace cache_prefix zero_copy staging_size on_reset on_load_failure
    discard_partial_chunks enable_lookup consumer_is_to_load consumer_is_to_put save_decode_cache
    prefill_pp_size prefill_pp_layer_partition prefill decode""".split()  # noqa: SIM905
)

# These tune parts of vllm-ascend that have no counterpart here, or that read them by themselves.
NO_EFFECT = frozenset(
    """load_async lookup_rpc_port mooncake_rpc_port use_scheduler_lookup
    prefill_tp_size decode_tp_size prefill_dcp_size decode_dcp_size prefill_pcp_size decode_pcp_size
    layerwise_prefetch_layers layerwise_max_transfer_blocks layerwise_max_transfer_bytes
    layerwise_num_shared_buffers layerwise_independent_layers h2d_stagger_us
    store_tp_size store_lease_ttl_ms coalesce_prefix_reads shared_pool_prefetch
    parallel_prefix_group_lookup ascend_local_comm_res_path use_ascend_direct""".split()  # noqa: SIM905
)

_UCM_STORE = (
    'it configures a UCM store. For UCM\'s NFS store, set "backend": "file" and give the folder '
    'as "fs_storage_path"; see docs/tutorials/migration.md.'
)
# Each is accepted when it is off: false, null or empty.
REFUSED = {
    "use_layerwise": "the pool moves whole blocks while other requests compute, never layer by "
    "layer. Remove it, or set KVPOOL_USE_HOST_CONNECTOR=1 for vllm-ascend's connector.",
    "ucm_sparse_config": "sparse attention changes what the model computes and needs UCM's "
    "patches to vLLM, while this pool only stores and restores exact KV. Remove it to serve with "
    "full attention, or stay on UCM.",
    "UCM_CONFIG_FILE": _UCM_STORE,
    "ucm_connectors": _UCM_STORE,
    "ucm_connector_name": _UCM_STORE,
    "ucm_connector_config": _UCM_STORE,
    "storage_backends": _UCM_STORE,
    "load_only_first_rank": "it is a UCM setting, and here each rank loads its own KV. Remove it.",
    "enable_event_sync": "it is a UCM setting, and saves always wait for the device. Remove it.",
}


def check_names(extra: Mapping[str, Any], in_use: Sequence[str]) -> None:
    """Raise for the first option that neither the pool nor a backend in use would heed."""
    known = HONOURED.union(NO_EFFECT, *(backends.load(name).option_names for name in in_use))
    for name, reason in REFUSED.items():
        if extra.get(name) and name not in known:
            raise ConfigError(f"{name}={extra[name]!r} is not supported: {reason}")
    for name, value in extra.items():
        if name in known or name in REFUSED:
            continue
        others = {other: backends.load(other).option_names for other in backends.BUILT_IN}
        if owners := [other for other, names in others.items() if name in names]:
            raise ConfigError(
                f"{name}={value!r} is an option of the {' or '.join(owners)} backend, but this "
                f'engine uses {" and ".join(in_use)}. Set "backend": "{owners[0]}", or remove it.'
            )
        nearest = get_close_matches(str(name).lower(), known.union(REFUSED, *others.values()), 1)
        fix = f"Did you mean {nearest[0]!r}?" if nearest else "Remove it."
        raise ConfigError(
            f"{name}={value!r} in kv_connector_extra_config is not an option. {fix} "
            "docs/options.md lists them all."
        )
