"""Digests of what gives KV its meaning: adapters and settings."""

import json
from collections.abc import Mapping
from hashlib import sha256
from pathlib import Path

from vllm_kvpool.format.keys import digest

WEIGHT_SUFFIXES = (".safetensors", ".bin", ".pt", ".pth", ".gguf", ".tensors")


def fingerprint(parts: Mapping[str, str]) -> str:
    """What an engine's keys share. Engines with equal parts can use each other's KV."""
    return digest(dict(parts)).hex()[:32]


def short_digest(value: object) -> str:
    """A digest of anything that has a stable `str`, in any nesting of lists and dictionaries.

    It hashes JSON, where `keys.digest` hashes msgpack. Stored keys depend on both, so neither can
    replace the other.
    """
    return sha256(json.dumps(_canonical(value), sort_keys=True).encode()).hexdigest()[:32]


def _canonical(value: object) -> object:
    if isinstance(value, Mapping):
        return {str(key): _canonical(item) for key, item in value.items()}
    if isinstance(value, list | tuple):
        return [_canonical(item) for item in value]
    if isinstance(value, set | frozenset):
        return sorted(map(str, value))
    return str(value)


def weight_files(checkpoint: Path) -> list[Path]:
    if checkpoint.is_file():
        return [checkpoint]
    files = (path for path in checkpoint.glob("*") if path.suffix in WEIGHT_SUFFIXES)
    return sorted(path for path in files if path.is_file())


def adapter_digest(folder: Path) -> str:
    """A digest of every byte of a LoRA adapter: they are small, and often differ in few values."""
    hasher = sha256()
    for path in [folder / "adapter_config.json", *weight_files(folder)]:
        hasher.update(digest(path.name, path.stat().st_size))
        with path.open("rb") as file:
            while data := file.read(1 << 20):
                hasher.update(data)
    return hasher.hexdigest()
