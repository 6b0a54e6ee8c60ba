"""Reads a YAML file of settings: UCM's, or that of `vllm serve --config`."""

from typing import Any

import yaml

from vllm_kvpool.errors import ConfigError
from vllm_kvpool.text import read_settings

MAX_BYTES = 128 << 10  # several times UCM's own list of metrics, which its file may hold


def read_yaml(path: str, where: str, wanted: str) -> Any:
    """For errors, `where` names the setting and its value, and `wanted` the kind of file."""
    try:
        text = read_settings(path, MAX_BYTES)
        _check_values(yaml.compose(text, yaml.SafeLoader))
        return yaml.safe_load(text)
    except OSError as error:
        raise ConfigError(
            f"{where} cannot be read: {error.strerror}. Give the path of {wanted}."
        ) from None
    except ConfigError as error:
        raise ConfigError(f"{where} {error}") from None
    except Exception as error:  # for a value that does not suit its tag, PyYAML may raise anything
        cause = " ".join(str(error).replace('in "<unicode string>", ', "at ").split())
        raise ConfigError(f"{where} is not YAML: {cause}. Correct the file.") from None


def _check_values(root: yaml.Node | None) -> None:
    """Through aliases, a few lines can stand for more than fits in memory, or for themselves."""
    nodes = [root] if root else []
    size = 0
    while nodes:
        node = nodes.pop()
        if (size := size + len(node.value)) > MAX_BYTES:
            raise ConfigError(
                f"is larger than {MAX_BYTES:,} bytes once its aliases are written out. Remove them."
            )
        if isinstance(node, yaml.MappingNode):
            nodes += (each for pair in node.value for each in pair)
        elif isinstance(node, yaml.SequenceNode):
            nodes += node.value
        elif "\ufffd" in node.value:  # a comment may be in any encoding, but a path may not
            line = node.start_mark.line + 1
            raise ConfigError(f"has an invalid byte in line {line}. Save the file as UTF-8.")
