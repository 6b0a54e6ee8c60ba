"""Reads UCM's YAML file."""

from typing import Any

from vllm_kvpool.errors import ConfigError
from vllm_kvpool.settings.yaml_file import read_yaml

NAME = "UCM_CONFIG_FILE"


def read(path: str) -> dict[str, Any]:
    where = f"{NAME}={path!r}"
    settings = read_yaml(path, where, "UCM's YAML file, which each host needs")
    if not isinstance(settings, dict) or NAME in settings:
        raise ConfigError(f"{where} must hold UCM's settings themselves, such as ucm_connectors.")
    return settings
