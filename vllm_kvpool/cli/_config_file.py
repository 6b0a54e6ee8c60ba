"""The YAML file of `vllm serve --config`, read as vLLM's `FlexibleArgumentParser` reads it."""

import json
import re
from contextlib import suppress
from typing import Any

from vllm_kvpool.errors import ConfigError
from vllm_kvpool.settings.yaml_file import read_yaml

POOL = "kv_transfer_config"
_JSON_FLAGS = (POOL, "additional_config", "attention_config")
_SWITCH = "enable_fault_tolerance"
_UNITS = {unit: 1000**power for power, unit in enumerate("kmgt", 1)}
_UNITS |= {unit: 1024**power for power, unit in enumerate("KMGT", 1)}


def read(path: str, flag: str, *, needs_pool: bool = True) -> dict[str, str | bool]:
    """The file's values for the engine's flags that a command may have, by argparse's names."""
    where = f"{flag} {path!r}"
    config = read_yaml(path, where, "the YAML file that `vllm serve --config` takes")
    if not isinstance(config, dict):
        raise ConfigError(f"{where} must hold the engine's flags, such as kv-transfer-config.")
    values: dict[str, str | bool] = {}
    dotted: dict[str, Any] = {}
    for key, value in config.items():
        name, *fields = str(key).removesuffix("+").split(".")
        name = name.replace("-", "_")
        if name == _SWITCH:
            values[name] = value is True
        elif name in _JSON_FLAGS and value is not False and value != []:  # vLLM drops those
            text = _as_argument(value, f"{where} has a value for {key} that vLLM cannot read")
            if not fields:
                values[name] = text
                continue
            nested = text.split(",") if key.endswith("+") else _dotted_value(text)
            for field in reversed((name, *fields)):
                nested = {field: nested}
            dotted = _merged(dotted, nested)
    values |= {name: json.dumps(value) for name, value in dotted.items()}  # these replace it whole
    if needs_pool and POOL not in values:
        raise ConfigError(
            f"{where} has no kv-transfer-config, so it names no pool. Put the pool's settings "
            "under that key, or give them as JSON."
        )
    return values


def _as_argument(value: object, refusal: str) -> str:
    match value:
        case dict():
            try:
                return json.dumps(value)
            except TypeError as error:  # such as a date
                raise ConfigError(f"{refusal}: {error}. Put it in quotes.") from None
        case [only]:
            return str(only)
        case list() | True | None:
            raise ConfigError(f"{refusal}. Write it as JSON, in single quotes.")
    return str(value)


def _dotted_value(text: str) -> Any:
    with suppress(ValueError, RecursionError):
        return json.loads(text)
    if size := re.fullmatch(r"(\d{1,30}|\d{1,30}\.\d+(?=[kmgt]))([kmgtKMGT])", text.strip()):
        return int(float(size[1]) * _UNITS[size[2]])
    with suppress(ValueError):
        return int(text)
    return text


def _merged(earlier: Any, later: Any) -> Any:
    if isinstance(earlier, dict) and isinstance(later, dict):
        return earlier | {key: _merged(earlier.get(key), value) for key, value in later.items()}
    return earlier + later if isinstance(earlier, list) and isinstance(later, list) else later
