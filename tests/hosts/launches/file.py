"""A file of launches: a JSON list of `Launch`. Fields that are not named here are ignored."""

from pathlib import Path
from typing import Any, Literal

import msgspec

RELEASE_OF = {"0.23.0": "0.23.0", "0.35.0": "0.35.0rc1"}  # a launch names its host by its vLLM


class BadFile(Exception):
    pass


class Cache(msgspec.Struct, frozen=True):
    """One kind of attention cache. Classes go by their names in the host."""

    spec: str
    manager: str
    writer: str | None = None  # the attention class
    tokens_per_state: int = 1


class ModelFacts(msgspec.Struct, frozen=True):
    family: str
    caches: list[Cache]
    mla: bool = False
    sparse_mla: bool = False
    recurrent: bool = False


class Launch(msgspec.Struct, frozen=True):
    source: str  # a name for it, such as where it was published
    host: Literal["0.23.0", "0.35.0"]
    chip: Literal["A2", "A3", "A5"]
    kv_transfer_config: dict[str, Any]
    model_facts: ModelFacts
    additional_config: dict[str, Any] | None = None
    flags: dict[str, Any] = {}  # of `vllm serve`, with underscores

    @property
    def connectors(self):
        """Each connector's config, with a MultiConnector's children in its place."""
        return list(_leaves(self.kv_transfer_config))

    @property
    def uses_ucm(self):
        return any(str(each.get("kv_connector")).startswith("UCM") for each in self.connectors)


def read(path):
    try:
        return msgspec.json.decode(Path(path).read_bytes(), type=list[Launch])
    except OSError as error:
        raise BadFile(f"cannot read {path}: {error.strerror}") from None
    except (msgspec.DecodeError, UnicodeError) as error:
        raise BadFile(
            f"{path} is not a list of launches: {error}. See tests/hosts/launches/own.json"
        ) from None


def _leaves(config):
    extra = config.get("kv_connector_extra_config")
    children = extra.get("connectors") if isinstance(extra, dict) else None
    if config.get("kv_connector") != "MultiConnector" or not isinstance(children, list):
        yield config
        return
    for child in children:
        if isinstance(child, dict):
            yield from _leaves(child)
