"""`kvpool doctor` on the settings for which an engine would refuse to start, whatever its model."""

import argparse
import json
from typing import Any

from vllm_kvpool.ascend_store.worker import devices
from vllm_kvpool.cli import _transfer_config
from vllm_kvpool.cli.doctor import install
from vllm_kvpool.cli.doctor.findings import Finding, Findings
from vllm_kvpool.errors import ConfigError
from vllm_kvpool.host import releases
from vllm_kvpool.settings import ADDITIONAL_FEATURES, Settings, check_role
from vllm_kvpool.store.open import open_backend


def add_arguments(parser: argparse.ArgumentParser) -> None:
    group = parser.add_argument_group("the engine's flags that can make it refuse the pool")
    for flag in ("--additional-config", "--attention-config"):
        meaning = "the engine's, to find refused features"
        group.add_argument(flag, metavar="JSON", default="{}", help=meaning)
    group.add_argument("--enable-fault-tolerance", action="store_true", help="if the engine has it")


def check(args: argparse.Namespace, top: dict[str, Any], settings: Settings) -> None:
    """Raise the engine's own `ConfigError`. `top` is all of `--kv-transfer-config`."""
    check_role(top.get("kv_role", ""))  # MultiConnector needs one too
    additional = _read_object("--additional-config", args.additional_config)
    attention = _read_object("--attention-config", args.attention_config)
    in_use = {name for name in ADDITIONAL_FEATURES if _is_enabled(additional.get(name))}
    # vLLM turns HiSparse on for its connector too.
    has_connector = "HiSparseConnector" in _transfer_config.connector_names(top)
    if has_connector or attention.get("hisparse_config") is not None:
        in_use.add("hisparse_config")
    if args.enable_fault_tolerance:
        in_use.add("enable_fault_tolerance")
    settings.check_features(in_use)


def check_zero_copy(settings: Settings) -> Findings:
    """Asks the backend as a worker does. Nothing connects, and no device is touched."""
    if settings.zero_copy:
        context = settings.context(serving=False, npu=0 if install.ascend_version() else None)
        try:
            devices.choose_format(open_backend(settings.backends, context), settings)
        except ConfigError as refusal:
            yield Finding("settings", "fail", str(refusal))


def _read_object(flag: str, text: str) -> dict[str, Any]:
    try:
        value = json.loads(text.lstrip("\ufeff"))
    except (ValueError, RecursionError) as error:
        raise ConfigError(f"{flag} is not JSON: {error}. Put it in single quotes.") from None
    if not isinstance(value, dict):
        raise ConfigError(f"{flag} has {value!r} in place of an object, such as {{}}.")
    return value


def _is_enabled(section: object) -> bool:
    value = section.get("enabled") if isinstance(section, dict) else None
    if isinstance(value, str):
        return releases.text_is_true(value, install.ascend_version() or max(releases.VLLM_OF))
    return bool(value)
