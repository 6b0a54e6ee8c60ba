"""Reads `kv_connector_extra_config` and the environment into one `Settings`."""

import os
from collections.abc import Mapping
from contextlib import suppress
from typing import Any

from vllm_kvpool import backends
from vllm_kvpool.errors import ConfigError, Mistakes
from vllm_kvpool.settings import ucm
from vllm_kvpool.settings.options import (
    Options,
    Timeouts,
    check_layers_keep_their_kv,
    check_names,
    check_salt_share,
)
from vllm_kvpool.settings.resolved import Settings
from vllm_kvpool.settings.roles import Role, check_role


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
    found.check(check_role, role)
    translation = _translate(extra or {}, found)
    extra = translation.options
    options = Options.read(extra, translation.where, found)
    timeouts = Timeouts.read({name: text or None for name, text in environment.items()}, str, found)
    is_file_connector = connector == "FileStoreConnector"
    backend_names: tuple[str, ...] = ()
    if options.backend or extra.get("backend") is None:  # else it is among the mistakes
        only_files = is_file_connector and not translation.chose_store
        backend_names = found.check(_backend_names, options, only_files) or ()
    check_names(translation, backend_names, found)
    found.check(check_salt_share, translation, backend_names)
    found.check(check_layers_keep_their_kv, extra)
    _check_together(options, extra, role, nested, found)
    if mistakes is None:
        found.raise_any()

    does = Role.of(role, options, nested=nested, is_file_connector=is_file_connector)
    if translation.chose_store and translation.has_store and not (does.loads or does.saves):
        translation.warnings.append(
            f"UCM's store is not used, since this {role} neither loads nor saves; set "
            "enable_lookup to true to load from it"
        )
    partition = options.prefill_pp_layer_partition
    transfer_timeout_ms = translation.transfer_timeout_ms or timeouts.ASCEND_TRANSFER_TIMEOUT
    return Settings(
        backends=backend_names,
        options=extra,
        role=role,
        namespace=options.namespace or options.cache_prefix or "",
        loads=translation.has_store and does.loads,
        must_load=bool(options.enable_lookup),
        saves=translation.has_store and does.saves,
        save_decode=does.saves_output,
        tails=does.keeps_tails,
        has_sibling_loader=nested,
        zero_copy=options.zero_copy,
        staging_bytes=options.staging_size,
        same_kv_as={str(name): version for name, version in options.same_kv_as.items()},
        trace_path=options.trace_path,
        on_reset=options.on_reset,
        on_load_failure=options.on_load_failure,
        prefill_pp_size=len(partition) if partition else options.prefill_pp_size,
        prefill_pp_layer_partition=partition,
        parallel_sizes={"prefill": options.prefill, "decode": options.decode},
        connect_timeout_s=timeouts.ASCEND_CONNECT_TIMEOUT / 1000,
        transfer_timeout_s=transfer_timeout_ms / 1000,
        ttl_s=options.ttl_s,
        migrate_from=options.migrate_from,
        sparse_decode=options.sparse_decode,
        absent_arena=translation.absent_arena,
        has_store=translation.has_store,
        warnings=tuple(translation.warnings),
        ucm_settings=translation.ucm_settings,
    )


def decodes_sparsely(extra: Mapping[str, Any] | None) -> bool:
    """vLLM needs this one answer before it has built a connector, which names any mistakes."""
    ignored = Mistakes()
    options = Options.read(_translate(extra or {}, ignored).options, mistakes=ignored)
    return options.sparse_decode is not None


def _translate(extra: Mapping[str, Any], mistakes: Mistakes) -> ucm.Translation:
    """An installed backend may have an option with one of UCM's names."""
    taken: set[str] = set()
    if not ucm.HONOURED.isdisjoint(extra):
        with suppress(ConfigError):  # which is met again
            for name in _backend_names(Options.read(extra, mistakes=Mistakes()), False):
                taken.update(backends.load(name).option_names)
    return ucm.translate(extra, taken, mistakes)


def _backend_names(options: Options, only_files: bool) -> tuple[str, ...]:
    given = options.backend
    if given is None:
        uses_mooncake = os.environ.get("MOONCAKE_CONFIG_PATH") and not only_files
        return ("mooncake",) if uses_mooncake else ("file",)
    names = tuple(name.strip().lower() for name in ([given] if isinstance(given, str) else given))
    if len(set(names)) < len(names):
        raise ConfigError(f"backend={given!r} names a store twice. List each one once.")
    if only_files and names != ("file",):
        raise ConfigError(
            f"backend={given!r} contradicts FileStoreConnector, which always uses files. Remove "
            'it, or set "kv_connector": "AscendStoreConnector".'
        )
    return names


def _check_together(
    options: Options, extra: Mapping[str, Any], role: str, nested: bool, mistakes: Mistakes
) -> None:
    """Options that are valid by themselves may contradict each other."""
    namespace, alias = options.namespace, options.cache_prefix
    if None not in (namespace, alias) and namespace != alias:
        mistakes.add(
            f"namespace={namespace!r} and cache_prefix={alias!r} are one setting. "
            "Remove cache_prefix."
        )
    lookup, to_load = options.enable_lookup, options.consumer_is_to_load
    if role == "kv_consumer" and None not in (lookup, to_load) and lookup != to_load:
        mistakes.add(
            f"enable_lookup={lookup} contradicts consumer_is_to_load={to_load}. Remove one."
        )
    size, partition = options.prefill_pp_size, options.prefill_pp_layer_partition
    if partition and size not in (None, len(partition)):
        name = "prefill_pp_layer_partition"
        mistakes.add(
            f"{name}={extra[name]!r} has {len(partition)} stages, but prefill_pp_size={size}. Give "
            "both as the prefill engines have them."
        )
    if options.sparse_decode and nested:
        mistakes.add(
            "Sparse decoding does not work under MultiConnector, whose other connectors would pass "
            "its approximate KV on. Use this connector alone, or remove sparse_decode or "
            "ucm_sparse_config."
        )
