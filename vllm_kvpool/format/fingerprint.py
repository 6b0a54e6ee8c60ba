"""Digests of what gives KV its meaning: checkpoints, adapters and settings."""

import json
import os
from collections.abc import Iterator, Mapping
from hashlib import sha256
from pathlib import Path

from vllm_kvpool.format.keys import digest

SAMPLE_BYTES = 64
MIN_SAMPLES = 3  # of each tensor: its start, middle and end
MAX_SAMPLES = 1024  # of each tensor, or of a weight file whose tensors cannot be found
CHECKPOINT_SAMPLES = 32768  # are shared among a checkpoint's tensors, within those limits
MAX_HEADER_BYTES = 100_000_000  # the limit of the safetensors format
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


def checkpoint_digest(files: list[Path]) -> str:
    """A digest of samples of each tensor. How safetensors are spread over files plays no part.

    An edit that misses every sample goes unnoticed; `namespace` is for that.
    """
    tensors = {path: list(_tensors(path)) for path in files}
    count = max(MIN_SAMPLES, CHECKPOINT_SAMPLES // max(1, sum(map(len, tensors.values()))))
    digests = []
    for path, entries in tensors.items():
        with path.open("rb", buffering=0) as file:
            os.posix_fadvise(file.fileno(), 0, 0, os.POSIX_FADV_RANDOM)
            for name, start, end in entries:
                samples = _sample(file.fileno(), start, end, min(count, MAX_SAMPLES))
                digests.append(digest(name, end - start, samples))
    return digest(sorted(digests)).hex()[:32]


def _tensors(path: Path) -> Iterator[tuple[str, int, int]]:
    """The name and byte range of each tensor. A file in any other format counts as one."""
    if path.suffix != ".safetensors":
        yield path.name, 0, path.stat().st_size
        return
    with path.open("rb") as file:
        size = min(int.from_bytes(file.read(8), "little"), MAX_HEADER_BYTES)
        header = json.loads(file.read(size))
    header.pop("__metadata__", None)
    for name, entry in header.items():
        start, end = entry["data_offsets"]
        yield f"{name} {entry['dtype']} {entry['shape']}", 8 + size + start, 8 + size + end


def _sample(fd: int, start: int, end: int, count: int) -> bytes:
    if end - start <= count * SAMPLE_BYTES:
        return os.pread(fd, end - start, start)
    room = end - start - SAMPLE_BYTES
    offsets = (start + room * i // (count - 1) for i in range(count))
    return b"".join(os.pread(fd, SAMPLE_BYTES, offset) for offset in offsets)


def file_digest(path: Path) -> str:
    return sha256(path.read_bytes()).hexdigest()


def adapter_digest(folder: Path) -> str:
    """A digest of every byte of a LoRA adapter: they are small, and often differ in few values."""
    hasher = sha256()
    for path in [folder / "adapter_config.json", *weight_files(folder)]:
        hasher.update(digest(path.name, path.stat().st_size))
        with path.open("rb") as file:
            while data := file.read(1 << 20):
                hasher.update(data)
    return hasher.hexdigest()
