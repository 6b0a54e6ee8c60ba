"""`--kv-transfer-config`, read as vLLM reads it."""

import argparse
import json
from collections.abc import Iterator
from typing import Any

from vllm_kvpool import plugin
from vllm_kvpool.errors import ConfigError, Mistakes
from vllm_kvpool.settings import Settings, parse

CONNECTORS = (
    "AscendStoreConnector",
    "FileStoreConnector",
    "MooncakeConnectorStoreV1",
    *plugin.UCM_NAMES,
)
_DEFAULT = '{"kv_connector": "AscendStoreConnector", "kv_role": "kv_both"}'
# The fields of vLLM's KVTransferConfig, in any supported version.
_FIELDS = frozenset(
    """kv_connector kv_role kv_connector_extra_config kv_connector_module_path engine_id
    kv_load_failure_policy kv_buffer_device kv_buffer_size kv_rank kv_parallel_size kv_ip kv_port
    enable_permute_local_kv""".split()  # noqa: SIM905
)


def add_argument(parser: argparse._ActionsContainer) -> None:
    parser.add_argument(
        "--kv-transfer-config",
        metavar="JSON",
        default=_DEFAULT,
        help="the same JSON as the engine's; without it, the default pool",
    )


def settings(args: argparse.Namespace) -> Settings:
    """Those of the one pool that a command is to work on."""
    top = read(args)
    pool, *others = pools_of(top)
    if others:
        raise ConfigError(
            f"--kv-transfer-config names {1 + len(others)} pools, and this command works on one. "
            "Give it one child of MultiConnector at a time."
        )
    found = settings_of(pool, top)
    if not found.has_store:
        raise ConfigError(
            "--kv-transfer-config names UCM's empty pipeline, which keeps nothing. Give the "
            "settings of the pool that you mean."
        )
    return found


def settings_of(
    pool: dict[str, Any], top: dict[str, Any], mistakes: Mistakes | None = None
) -> Settings:
    name = pool["kv_connector"]
    return parse(
        pool.get("kv_connector_extra_config"),
        connector="FileStoreConnector" if name in plugin.UCM_NAMES else name,
        role=pool.get("kv_role", ""),
        nested=pool is not top,
        mistakes=mistakes,
    )


def pools_of(top: Any) -> list[dict[str, Any]]:
    """The pool connectors in the JSON, which may be under MultiConnector. There is at least one."""
    pools = [entry for entry in connectors(top) if entry.get("kv_connector") in CONNECTORS]
    if not pools:
        names = ", ".join(map(repr, connector_names(top)))
        raise ConfigError(
            f"--kv-transfer-config must name a pool, but its kv_connector is {names or 'missing'}. "
            f"Use {CONNECTORS[0]} or {CONNECTORS[1]}."
        )
    return pools


def connector_names(top: Any) -> list[object]:
    return [entry.get("kv_connector") for entry in connectors(top)]


def read(args: argparse.Namespace) -> Any:
    """The parsed JSON. The argument is already text, but `$(cat FILE)` keeps a byte order mark."""
    try:
        return json.loads(args.kv_transfer_config.lstrip("\ufeff"))
    except (ValueError, RecursionError) as error:
        raise ConfigError(
            f"--kv-transfer-config is not JSON: {error}. Put it in single quotes, as in "
            f"'{_DEFAULT}', or give a file's text with \"$(cat FILE)\", or the engine's YAML "
            "file with --config."
        ) from None


def connectors(entry: Any) -> Iterator[dict[str, Any]]:
    """The entry itself, or for a MultiConnector each of its children."""
    if not isinstance(entry, dict):
        raise ConfigError(f"--kv-transfer-config has {entry!r} in place of an object: {_DEFAULT}")
    if unknown := sorted(entry.keys() - _FIELDS):
        raise ConfigError(
            f"--kv-transfer-config has no field {unknown[0]!r}. It takes kv_connector and kv_role, "
            "and the pool's options go inside kv_connector_extra_config."
        )
    if entry.get("kv_connector") != "MultiConnector":
        yield entry
        return
    extra = entry.get("kv_connector_extra_config")
    children = extra.get("connectors") if isinstance(extra, dict) else None
    if not isinstance(children, list):
        raise ConfigError('MultiConnector needs a list in kv_connector_extra_config["connectors"].')
    for child in children:
        yield from connectors(child)
