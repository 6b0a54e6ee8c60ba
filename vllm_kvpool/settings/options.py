"""The schema of `kv_connector_extra_config`, and of the two timeouts in the environment.

Each backend has a schema for its own options.
"""

import re
from collections.abc import Mapping, Sequence
from typing import Annotated, Any, Literal

from pydantic import Field

from vllm_kvpool import backends
from vllm_kvpool.backends._paths import read_folder, why_not_a_folder
from vllm_kvpool.errors import ConfigError, Mistakes
from vllm_kvpool.schema import (
    NUMBER,
    Schema,
    Switch,
    SwitchOrUnset,
    checked_by,
    kind,
    suggestion,
)
from vllm_kvpool.settings import sparse, ucm
from vllm_kvpool.sizes import parse_size

OnReset = Literal["isolate", "keep", "weight_version"]
OnLoadFailure = Literal["recompute", "fail"]


def _staging_bytes(name: str, value: object) -> int:
    if not (size := parse_size(name, value)):
        raise ConfigError(f'{name}={value!r} leaves no room. Give a size such as "256MB".')
    return size


def _folder(name: str, value: object) -> str:
    path = read_folder(name, value)
    if mistake := why_not_a_folder(name, value):
        raise ConfigError(mistake)
    return path


def _layers_per_stage(name: str, value: object) -> tuple[int, ...]:
    text = ",".join(map(str, value)) if isinstance(value, list | tuple) else str(value)
    if not all(re.fullmatch(r"\s*[1-9][0-9]{0,5}\s*", part) for part in text.split(",")):
        raise ConfigError(f'{name}={value!r} is not valid. Give layers per stage, such as "30,31".')
    return tuple(map(int, text.split(",")))


def _milliseconds(name: str, text: str) -> int:
    """Mooncake reads the same variable and ignores all but plain digits, so accept no more."""
    if not (re.fullmatch(r"[0-9]{1,10}", text) and 0 < int(text) < 2**31):
        raise ConfigError(
            f"{name}={text!r} is not valid. Give milliseconds as plain digits, from 1 to "
            f"{2**31 - 1}, such as {name}=10000."
        )
    return int(text)


_Count = Annotated[int | None, kind("a whole number from 1", ge=1), NUMBER]


class ParallelSizes(Schema):
    """Other keys, such as `pp_size`, belong to the point-to-point connectors."""

    tp_size: _Count = None
    dp_size: _Count = None


def _parallel_sizes(name: str, value: object) -> ParallelSizes:
    if not isinstance(value, Mapping):
        raise ConfigError(
            f'{name}={value!r} is not valid. Give an object such as {{"tp_size": 2}}.'
        )
    return ParallelSizes.read(value, where=lambda size: f"{name}.{size}")


_Namespace = Annotated[str | None, kind("text of at most 64 characters, in quotes", max_length=64)]
_Version = Annotated[str, Field(pattern=r"^\d+\.\d[\w.+-]*$")]


class Options(Schema):
    """The pool's own options, as the user gave them.

    Each docstring is a row of docs/options.md, for the fields above it. Run `make reference`.
    """

    backend: Annotated[
        str | Annotated[list[str], Field(min_length=1)] | None,
        kind('a name, or tiers such as ["mooncake", "file"]'),
    ] = None
    """`file`, `memory`, `mooncake`, `yuanrong`, `memcache`, `s3` or an installed backend. A list
    makes tiers, fastest first. Default: `mooncake` if `MOONCAKE_CONFIG_PATH` is set, else `file`.
    """

    namespace: _Namespace = None
    cache_prefix: _Namespace = None  # vllm-ascend's name for it
    """Up to 64 characters. Engines share only within one namespace."""

    enable_lookup: SwitchOrUnset = None
    consumer_is_to_load: SwitchOrUnset = None
    """Whether the engine loads. `consumer_is_to_load` applies only to a `kv_consumer`. A decoder
    that cannot recompute loads only with `"enable_lookup": true`, and then a failed load fails its
    request."""

    save_decode_cache: Switch = False
    consumer_is_to_put: Switch = False
    """`true` [saves generated blocks too](tutorials/agents.md), and lets a `kv_consumer` save.
    `consumer_is_to_put` applies only to that role."""

    discard_partial_chunks: SwitchOrUnset = None
    """`false` saves and loads tails, and `true` does not. Default: by role."""

    ttl_s: Annotated[
        float | None,
        kind("seconds, from 0.001 to 300000000, such as 3600", ge=0.001, le=3e8),
        NUMBER,
    ] = None
    """The default and the limit of each request's [time to live](retention.md#expiry)."""

    on_load_failure: Annotated[OnLoadFailure, kind('"recompute" (the default) or "fail"')] = (
        "recompute"
    )
    """`fail` ends a request whose load fails. It covers only the pool's own loads."""

    on_reset: Annotated[OnReset, kind('"isolate" (the default), "keep" or "weight_version"')] = (
        "isolate"
    )
    """`keep` and `weight_version` skip the [check of the
    weights](tutorials/reinforcement-learning.md) after a reset or update, and take your word."""

    same_kv_as: Annotated[
        dict[Literal["vllm", "vllm_ascend"], _Version],
        kind('versions, such as {"vllm": "0.23.0", "vllm_ascend": "0.23.0"}'),
    ] = Field(default_factory=dict)
    """Other versions that [compute the same KV](operations.md#upgrading-vllm), such as
    `{"vllm": "0.23.0", "vllm_ascend": "0.23.0"}`."""

    migrate_from: Annotated[
        Literal["0.1.0"] | None, kind('"0.1.0", the release that filled the pool')
    ] = None
    """`"0.1.0"` also reads [older formats](format.md), which you vouch for."""

    staging_size: Annotated[int | None, checked_by(_staging_bytes)] = None
    """Each rank's transfer buffer. Default: 256 MiB, or four blocks if larger."""

    zero_copy: SwitchOrUnset = None
    """On Mooncake's `ascend` protocol and MemCache, `true` lets the store use KV memory
    [unchecked](guarantees.md#known-ways-to-get-wrong-kv). `false` goes through host memory, so
    different TP sizes share."""

    prefill_pp_size: _Count = None
    prefill_pp_layer_partition: Annotated[tuple[int, ...] | None, checked_by(_layers_per_stage)] = (
        None
    )
    """The prefiller's pipeline stages, and their layers as in `"30,31"`, if this engine's differ.
    """

    prefill: Annotated[ParallelSizes, checked_by(_parallel_sizes)] = ParallelSizes()
    decode: Annotated[ParallelSizes, checked_by(_parallel_sizes)] = ParallelSizes()
    """If given, their `tp_size` and `dp_size` must match the engine's."""

    trace_path: Annotated[str | None, checked_by(_folder)] = None
    """A folder in which to [record a trace](cli.md#bench)."""

    sparse_decode: Annotated[sparse.SparseDecode | None, checked_by(sparse.read)] = None
    """`true` or an object turns on [approximate decoding](tutorials/sparse-decoding.md)."""


class Timeouts(Schema):
    """The environment's, in milliseconds."""

    ASCEND_CONNECT_TIMEOUT: Annotated[int, checked_by(_milliseconds)] = 10_000
    """Limits connecting, and each lookup. What is not found in time is computed."""

    ASCEND_TRANSFER_TIMEOUT: Annotated[int, checked_by(_milliseconds)] = 10_000
    """Limits a request's load, each write, and a prefiller's wait for its saves."""


HONOURED = ucm.HONOURED.union(Options.model_fields)

# These tune parts of vllm-ascend that have no counterpart here, or that read them by themselves.
# Here loads are always asynchronous and move whole blocks, lookup sockets have random names, and an
# engine needs no size of its peer's. vllm-ascend's tutorials pass `register_buffer` and
# `tiered_pooling_mode`, which its code does not read either.
NO_EFFECT = ucm.NO_EFFECT.union(
    """load_async lookup_rpc_port mooncake_rpc_port use_scheduler_lookup
    prefill_tp_size decode_tp_size prefill_dcp_size decode_dcp_size prefill_pcp_size decode_pcp_size
    layerwise_prefetch_layers layerwise_max_transfer_blocks layerwise_max_transfer_bytes
    layerwise_num_shared_buffers layerwise_independent_layers h2d_stagger_us
    store_tp_size store_lease_ttl_ms coalesce_prefix_reads shared_pool_prefetch
    parallel_prefix_group_lookup ascend_local_comm_res_path use_ascend_direct
    register_buffer tiered_pooling_mode use_layerwise""".split()  # noqa: SIM905
)

REFUSED = ucm.REFUSED

# What a store that cannot hold a salt to a share offers instead.
_OWN_STORE = "give each tenant engines and a store of their own"
_IN_PLACE_OF_SHARES = {
    "mooncake": "give each tenant engines with their own tenant_id in mooncake.json, and a quota "
    "at a master that has --enable_multi_tenants",
    "s3": "nothing is evicted for room, so limit what tenants store with ttl_s, or give each "
    "engines and a bucket of their own, with a quota if the service has those",
}


def check_names(given: ucm.Translation, in_use: Sequence[str], mistakes: Mistakes) -> None:
    """Find each option that neither the pool nor a backend in use would heed.

    Those that UCM's file may have are dropped, with a warning.
    """
    extra = given.options
    stores = [store for name in in_use if (store := mistakes.check(backends.load, name))]
    if not in_use or len(stores) < len(in_use):  # so any store may be meant
        stores += map(backends.load, backends.BUILT_IN)
    known = HONOURED.union(NO_EFFECT, *(store.option_names for store in stores))
    for name, reason in REFUSED.items():
        if extra.get(name) and name not in known:
            mistakes.add(f"{given.where(name)}={extra[name]!r} is not supported: {reason}")
    for name in list(extra):  # with no value, which may be a credential
        if name in known or name in REFUSED or name == "salt_share":
            continue
        others = {other: backends.load(other).option_names for other in backends.BUILT_IN}
        if owners := [other for other, names in others.items() if name in names]:
            mistakes.add(
                f"{given.where(name)} is an option of the {' or '.join(owners)} backend, but this "
                f'engine uses {" and ".join(in_use)}. Set "backend": "{owners[0]}", or remove it.'
            )
        elif name in given.names_in_file:
            mistakes.check(given.pass_over, name, given.file, known.union(REFUSED) - NO_EFFECT)
            del extra[name]
        else:
            fix = suggestion(name, known.union(REFUSED, *others.values()))
            mistakes.add(
                f"{name} in kv_connector_extra_config is not an option. {fix} "
                "docs/options.md lists them all."
            )


def check_salt_share(given: ucm.Translation, in_use: Sequence[str]) -> None:
    """Raise if no store heeds it. Of tiers, one is enough, and each other one gets a warning."""
    if given.options.get("salt_share") is None:
        return
    lacking = [name for name in in_use if "salt_share" not in backends.load(name).option_names]
    advice = " ".join(f"On {n}, {_IN_PLACE_OF_SHARES.get(n, _OWN_STORE)}." for n in lacking)
    if lacking and len(lacking) == len(in_use):
        raise ConfigError(
            f"{given.where('salt_share')} works only on the file and memory backends, but this "
            f"engine uses {' and '.join(in_use)}. Remove it. {advice}"
        )
    if lacking:
        given.warnings.append(f"salt_share does not hold on {' or '.join(lacking)}. {advice}")


def check_layers_keep_their_kv(extra: Mapping[str, Any]) -> None:
    """vllm-ascend reads these two options itself, and takes any text for true."""
    num_buffers = extra.get("layerwise_num_shared_buffers")
    if extra.get("use_layerwise") and num_buffers is not None:
        raise ConfigError(
            f"layerwise_num_shared_buffers={num_buffers!r} with use_layerwise is not supported: "
            "the layers would overwrite each other's KV, and the pool does not reload it layer by "
            "layer. Remove it, or set KVPOOL_USE_HOST_CONNECTOR=1 to use vllm-ascend's own "
            "connector."
        )
