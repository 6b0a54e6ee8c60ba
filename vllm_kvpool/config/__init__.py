"""Reads `kv_connector_extra_config` and the environment into one frozen, validated `Settings`.

docs/options.md describes each option.
"""

import os
import re
from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass
from typing import Annotated, Any, Literal, get_args

import msgspec
from msgspec import Meta

from vllm_kvpool import backends
from vllm_kvpool.backends import Backend, Context
from vllm_kvpool.backends._paths import read_folder, why_not_a_folder
from vllm_kvpool.config import sparse, ucm
from vllm_kvpool.config.values import convert, suggestion
from vllm_kvpool.errors import ConfigError, Mistakes
from vllm_kvpool.sizes import parse_size

_ROLES = ("kv_both", "kv_producer", "kv_consumer")
_DEFAULT_TIMEOUT_S = 10.0
OnReset = Literal["isolate", "keep", "weight_version"]

# The kinds of value that options take. A description completes the error message "Give ...".
_Flag = Annotated[bool, Meta(description="true or false")]
_Backends = Annotated[
    str | Annotated[list[str], Meta(min_length=1)],
    Meta(description='a name, or tiers such as ["mooncake", "file"]'),
]
_Namespace = Annotated[
    str,
    Meta(
        max_length=64,
        pattern=r"\A[^\ud800-\udfff]*\Z",  # a lone surrogate cannot be encoded for a key
        description="text of at most 64 characters, in quotes",
    ),
]
_ParallelSizes = Annotated[dict[Any, Any], Meta(description='an object such as {"tp_size": 2}')]
_NumRanks = Annotated[int, Meta(ge=1, description="a whole number from 1")]
_NumStages = Annotated[int, Meta(ge=1, description="a number from 1")]
_Seconds = Annotated[
    float, Meta(ge=0.001, le=3e8, description="seconds, from 0.001 to 300000000, such as 3600")
]
_OnReset = Annotated[
    OnReset, Meta(description='"isolate" (the default), "keep" or "weight_version"')
]
_Versions = Annotated[
    dict[Literal["vllm", "vllm_ascend"], Annotated[str, Meta(pattern=r"\A\d+\.\d[\w.+-]*\Z")]],
    Meta(description='versions, such as {"vllm": "0.23.0", "vllm_ascend": "0.23.0"}'),
]
_Release = Annotated[
    Literal["0.1.0"], Meta(description='"0.1.0", the release that filled the pool')
]
_OnLoadFailure = Annotated[
    Literal["recompute", "fail"], Meta(description='"recompute" (the default) or "fail"')
]


class _Options(msgspec.Struct, frozen=True):
    """The pool's own options, as the user gave them. None means unset."""

    backend: _Backends | None
    prefill: _ParallelSizes | None
    decode: _ParallelSizes | None
    consumer_is_to_put: _Flag | None
    save_decode_cache: _Flag | None
    discard_partial_chunks: _Flag | None
    prefill_pp_size: _NumStages | None
    prefill_pp_layer_partition: Any  # `_prefill_stages` checks it
    namespace: _Namespace | None
    cache_prefix: _Namespace | None  # vllm-ascend's name for `namespace`
    enable_lookup: _Flag | None
    consumer_is_to_load: _Flag | None
    zero_copy: _Flag | None
    staging_size: Any  # `_staging_bytes` checks it
    same_kv_as: _Versions | None
    migrate_from: _Release | None
    trace_path: Any  # `_trace_path` checks it
    on_reset: _OnReset | None
    on_load_failure: _OnLoadFailure | None
    ttl_s: _Seconds | None
    sparse_decode: Any  # `sparse.read` checks it


HONOURED = ucm.HONOURED.union(_Options.__struct_fields__)

# These tune parts of vllm-ascend that have no counterpart here, or that read them by themselves.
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

# The sections of --additional-config that turn on one of the features below, with "enabled".
ADDITIONAL_FEATURES = ("sparse_kv_offload_config", "hamming_sparse")
# The features of vllm-ascend that the pool refuses on any release and with any model, and why.
_REFUSED_FEATURES = {
    "enable_fault_tolerance": "the host restores only its own connectors",
    "hisparse_config": "HiSparse moves KV out of the registered cache",
    **dict.fromkeys(ADDITIONAL_FEATURES, "it keeps part of the KV outside the registered cache"),
}


@dataclass(frozen=True)
class Settings:
    """What this engine does with the pool, with every default and alias resolved."""

    backends: tuple[str, ...]  # several are tiers, fastest first
    options: Mapping[str, Any]  # kv_connector_extra_config with UCM's translated, for the backends
    role: str
    namespace: str
    loads: bool
    must_load: bool  # `enable_lookup` says so, which holds even where the engine cannot recompute
    saves: bool
    save_decode: bool  # generated blocks are saved too
    tails: bool  # a prompt's last partial block is an object too
    owns_handoff: bool  # else a point-to-point connector beside this one hands KV to decoders
    has_sibling_loader: bool  # another connector may load KV into this engine's blocks
    zero_copy: bool | None  # None: the backend chooses
    staging_bytes: int | None  # None: 256 MiB a rank, or what four blocks need
    same_kv_as: Mapping[str, str]  # the versions that the fingerprint names in place of its own
    trace_path: str | None
    on_reset: OnReset
    on_load_failure: Literal["recompute", "fail"]
    prefill_pp_size: int | None  # None: this engine's own stages
    prefill_pp_layer_partition: tuple[int, ...] | None
    parallel_sizes: Mapping[str, Mapping[str, int]]  # as stated for "prefill" and for "decode"
    connect_timeout_s: float
    transfer_timeout_s: float
    sparse_decode: sparse.SparseDecode | None
    has_store: bool  # False for UCM's pipeline `Empty`
    warnings: tuple[str, ...]  # about settings that may not do what the user expects
    ttl_s: float | None = None  # the default and the limit of each request's time to live
    migrate_from: str | None = None  # the release whose objects the operator vouches for
    # The options do not show these three. `support.check` sets them from the engine's config.
    can_recompute: bool = True
    prefill_writes_right_kv: bool = True
    activations: str | None = None  # how the shared KV's were quantized, if the role decides that

    @property
    def is_idle(self) -> bool:
        """Whether the engine neither loads nor saves, as most decoders beside another connector."""
        return not (self.loads or self.saves)

    @property
    def hands_off(self) -> bool:
        """Whether the engine is a prefiller or a decoder whose hand-offs go through the pool."""
        return self.owns_handoff and self.role != "kv_both"

    @property
    def opens_store(self) -> bool:
        """Whatever the model. Beside a sibling, one that cannot recompute may make it idle."""
        return self.saves or (self.loads and (self.must_load or not self.has_sibling_loader))

    def context(self, **fields: Any) -> Context:
        """What a backend is opened with. `fields` say which process opens it."""
        return Context(self.options, self.connect_timeout_s, self.transfer_timeout_s, **fields)

    def check_features(self, in_use: Collection[str]) -> None:
        """Raise if the pool cannot serve an engine that has these features of vllm-ascend on."""
        mistakes = Mistakes()
        for name, reason in _REFUSED_FEATURES.items():
            # Even an idle connector would keep the host from restoring the connector beside it.
            matters = not self.is_idle or name == "enable_fault_tolerance"
            if matters and name in in_use:
                mistakes.add(
                    f"{name} is not supported: {reason}. Turn it off, or set "
                    "KVPOOL_USE_HOST_CONNECTOR=1 to use vllm-ascend's own connector."
                )
        mistakes.raise_any()

    def check_expiry(self, store: Backend) -> None:
        """Raise if the engine promises a time to live that this store, or tier, cannot keep."""
        if self.ttl_s is not None and not store.takes_expiring:
            raise ConfigError(
                f"ttl_s={self.ttl_s:g} is a promise that {store.describe()} cannot keep. Remove "
                "ttl_s, or use stores that docs/retention.md lists with a time to live. "
                f"{store.what_stays()}".rstrip()
            )

    def check_sizes(self, *, tp_size: int, dp_size: int) -> None:
        """Compare the `prefill` and `decode` options with the engine's own parallel sizes."""
        mistakes = Mistakes()
        for side, other_role in (("prefill", "kv_consumer"), ("decode", "kv_producer")):
            stated = self.parallel_sizes[side] if self.role != other_role else {}
            for name, actual in (("tp_size", tp_size), ("dp_size", dp_size)):
                if stated.get(name, actual) != actual:
                    mistakes.add(
                        f"{side}.{name}={stated[name]}, but this {self.role} engine's is {actual}. "
                        f'Set it to {actual}, or remove "{side}", which the pool does not need.'
                    )
        mistakes.raise_any()


def parse(
    extra: Mapping[str, Any] | None,
    *,
    connector: str = "AscendStoreConnector",
    role: str = "kv_both",
    nested: bool = False,
    environment: Mapping[str, str] = os.environ,
    mistakes: Mistakes | None = None,
) -> Settings:
    """Read `kv_connector_extra_config`. `nested` means under MultiConnector, and `environment`
    has the timeouts.

    One error names every mistake. Given `mistakes`, they go there instead, and the result has
    defaults in their place. Each backend checks the values of its own options.
    """
    if not isinstance(extra, Mapping | None):
        raise ConfigError(
            f"kv_connector_extra_config must be a JSON object, not {type(extra).__name__}."
        )
    found = Mistakes() if mistakes is None else mistakes
    check = found.check
    check(check_role, role)
    extra = extra or {}
    translation = check(_translate, extra) or ucm.Translation(dict(extra))
    extra = translation.options
    options = _read_options(extra, found)
    is_file_connector = connector == "FileStoreConnector"
    backend_names: tuple[str, ...] = ()
    if options.backend or extra.get("backend") is None:  # else it is among the mistakes
        backend_names = check(_backend_names, options, is_file_connector) or ()
    _check_names(extra, backend_names, found)
    check(_check_layers_keep_their_kv, extra)
    sparse_decode = check(sparse.read, options.sparse_decode)
    if sparse_decode and nested:
        found.add(
            "Sparse decoding does not work under MultiConnector, whose other connectors would pass "
            "its approximate KV on. Use this connector alone, or remove sparse_decode or "
            "ucm_sparse_config."
        )

    is_consumer = role == "kv_consumer"
    save_decode = bool(options.save_decode_cache or (is_consumer and options.consumer_is_to_put))
    if options.discard_partial_chunks is None:
        hands_off = role != "kv_both" and not nested
        tails = is_file_connector or hands_off
    else:
        tails = not options.discard_partial_chunks
    parallel_sizes = {
        "prefill": _parallel_sizes("prefill", options.prefill or {}, found),
        "decode": _parallel_sizes("decode", options.decode or {}, found),
    }
    pp_size, partition = check(_prefill_stages, options) or (None, None)
    transfer_timeout_s, connect_timeout_s = (
        check(_timeout_s, name, environment) or _DEFAULT_TIMEOUT_S
        for name in ("ASCEND_TRANSFER_TIMEOUT", "ASCEND_CONNECT_TIMEOUT")
    )
    settings = Settings(
        backends=backend_names,
        options=extra,
        role=role,
        namespace=check(_namespace, options) or "",
        loads=translation.has_store and bool(check(_loads, options, is_consumer, nested)),
        must_load=bool(options.enable_lookup),
        saves=translation.has_store and (save_decode or not is_consumer),
        save_decode=save_decode,
        tails=tails,
        owns_handoff=not nested,
        has_sibling_loader=nested,
        zero_copy=options.zero_copy,
        staging_bytes=check(_staging_bytes, options.staging_size),
        same_kv_as={str(name): text for name, text in (options.same_kv_as or {}).items()},
        trace_path=check(_trace_path, options.trace_path),
        on_reset=options.on_reset or "isolate",
        on_load_failure=options.on_load_failure or "recompute",
        prefill_pp_size=pp_size,
        prefill_pp_layer_partition=partition,
        parallel_sizes=parallel_sizes,
        connect_timeout_s=connect_timeout_s,
        transfer_timeout_s=translation.transfer_timeout_s or transfer_timeout_s,
        ttl_s=options.ttl_s,
        migrate_from=options.migrate_from,
        sparse_decode=sparse_decode,
        has_store=translation.has_store,
        warnings=tuple(translation.warnings),
    )
    if mistakes is None:
        found.raise_any()
    return settings


def decodes_sparsely(extra: Mapping[str, Any] | None) -> bool:
    """vLLM needs this one answer before it has built a connector."""
    return sparse.read(_translate(extra or {}).options.get("sparse_decode")) is not None


def _translate(extra: Mapping[str, Any]) -> ucm.Translation:
    taken: set[str] = set()
    if not ucm.HONOURED.isdisjoint(extra):
        for name in _backend_names(_read_options(extra, Mistakes()), is_file_connector=False):
            taken.update(backends.load(name).option_names)
    return ucm.translate(extra, taken)


def check_role(role: object) -> None:
    if role not in _ROLES:
        raise ConfigError(f"kv_role={role!r} is not valid. Use one of {', '.join(_ROLES)}.")


def _read_options(extra: Mapping[str, Any], mistakes: Mistakes) -> _Options:
    """Converts one field at a time, so that an error can name the option, its value and the fix."""
    values = {}
    for field in msgspec.structs.fields(_Options):
        value = extra.get(field.name)
        if value is not None and field.type is not Any:
            kind, _none = get_args(field.type)
            value = mistakes.check(convert, field.name, value, kind)
        values[field.name] = value
    return _Options(**values)


def _check_names(extra: Mapping[str, Any], in_use: Sequence[str], mistakes: Mistakes) -> None:
    """Find each option that neither the pool nor a backend in use would heed."""
    stores = [store for name in in_use if (store := mistakes.check(backends.load, name))]
    if not in_use or len(stores) < len(in_use):  # so any store may be meant
        stores += map(backends.load, backends.BUILT_IN)
    known = HONOURED.union(NO_EFFECT, *(store.option_names for store in stores))
    for name, reason in REFUSED.items():
        if extra.get(name) and name not in known:
            mistakes.add(f"{name}={extra[name]!r} is not supported: {reason}")
    for name in extra:  # with no value, which may be a credential
        if name in known or name in REFUSED:
            continue
        others = {other: backends.load(other).option_names for other in backends.BUILT_IN}
        if owners := [other for other, names in others.items() if name in names]:
            mistakes.add(
                f"{name} is an option of the {' or '.join(owners)} backend, but this "
                f'engine uses {" and ".join(in_use)}. Set "backend": "{owners[0]}", or remove it.'
            )
            continue
        fix = suggestion(name, known.union(REFUSED, *others.values()))
        mistakes.add(
            f"{name} in kv_connector_extra_config is not an option. {fix} "
            "docs/options.md lists them all."
        )


def _check_layers_keep_their_kv(extra: Mapping[str, Any]) -> None:
    """vllm-ascend reads these two options itself, and takes any text for true."""
    num_buffers = extra.get("layerwise_num_shared_buffers")
    if extra.get("use_layerwise") and num_buffers is not None:
        raise ConfigError(
            f"layerwise_num_shared_buffers={num_buffers!r} with use_layerwise is not supported: "
            "the layers would overwrite each other's KV, and the pool does not reload it layer by "
            "layer. Remove it, or set KVPOOL_USE_HOST_CONNECTOR=1 to use vllm-ascend's own "
            "connector."
        )


def _backend_names(options: _Options, is_file_connector: bool) -> tuple[str, ...]:
    given = options.backend
    if given is None:
        uses_mooncake = os.environ.get("MOONCAKE_CONFIG_PATH") and not is_file_connector
        return ("mooncake",) if uses_mooncake else ("file",)
    names = tuple(name.strip().lower() for name in ([given] if isinstance(given, str) else given))
    if len(set(names)) < len(names):
        raise ConfigError(f"backend={given!r} names a store twice. List each one once.")
    if is_file_connector and names != ("file",):
        raise ConfigError(
            f"backend={given!r} contradicts FileStoreConnector, which always uses files. Remove "
            'it, or set "kv_connector": "AscendStoreConnector".'
        )
    return names


def _namespace(options: _Options) -> str:
    namespace, alias = options.namespace, options.cache_prefix
    if None not in (namespace, alias) and namespace != alias:
        raise ConfigError(
            f"namespace={namespace!r} and cache_prefix={alias!r} are one setting. "
            "Remove cache_prefix."
        )
    return namespace or alias or ""


def _loads(options: _Options, is_consumer: bool, nested: bool) -> bool:
    """Unless told, a consumer under MultiConnector leaves loading to the connector beside it."""
    lookup = options.enable_lookup
    to_load = options.consumer_is_to_load if is_consumer else None
    if None not in (lookup, to_load) and lookup != to_load:
        raise ConfigError(
            f"enable_lookup={lookup} contradicts consumer_is_to_load={to_load}. Remove one."
        )
    if lookup is not None:
        return lookup
    if to_load is not None:
        return to_load
    return not (is_consumer and nested)


def _staging_bytes(value: object) -> int | None:
    if value is None:
        return None
    if not (size := parse_size("staging_size", value)):
        raise ConfigError(f'staging_size={value!r} leaves no room. Give a size such as "256MB".')
    return size


def _trace_path(value: object) -> str | None:
    if value is None:
        return None
    path = read_folder("trace_path", value)
    if mistake := why_not_a_folder("trace_path", value):
        raise ConfigError(mistake)
    return path


def _parallel_sizes(side: str, given: Mapping[str, Any], mistakes: Mistakes) -> dict[str, int]:
    """Other keys, such as `pp_size`, belong to the point-to-point connectors."""
    return {
        name: size
        for name in ("tp_size", "dp_size")
        if given.get(name) is not None
        and (size := mistakes.check(convert, f"{side}.{name}", given[name], _NumRanks))
    }


def _prefill_stages(options: _Options) -> tuple[int | None, tuple[int, ...] | None]:
    """The number of the prefill engines' pipeline stages, and the number of layers in each."""
    size, value = options.prefill_pp_size, options.prefill_pp_layer_partition
    if value is None:
        return size, None
    name = "prefill_pp_layer_partition"
    text = ",".join(map(str, value)) if isinstance(value, list | tuple) else str(value)
    if not all(re.fullmatch(r"\s*[1-9][0-9]{0,5}\s*", part) for part in text.split(",")):
        raise ConfigError(f'{name}={value!r} is not valid. Give layers per stage, such as "30,31".')
    partition = tuple(map(int, text.split(",")))
    if size not in (None, len(partition)):
        raise ConfigError(
            f"{name}={value!r} has {len(partition)} stages, but prefill_pp_size={size}. Give both "
            "as the prefill engines have them."
        )
    return len(partition), partition


def _timeout_s(name: str, environment: Mapping[str, str]) -> float:
    """Mooncake reads the same variable and ignores all but plain digits, so accept no more."""
    if not (text := environment.get(name)):
        return _DEFAULT_TIMEOUT_S
    if not (re.fullmatch(r"[0-9]{1,10}", text) and 0 < int(text) < 2**31):
        raise ConfigError(
            f"{name}={text!r} is not valid. Give milliseconds as plain digits, from 1 to "
            f"{2**31 - 1}, such as {name}=10000."
        )
    return int(text) / 1000
