"""Which of a checkpoint's files count as its weights, and whether they have stayed the same."""

import json
import logging
import os
import re
import secrets
import stat
from collections.abc import Iterable, Iterator
from contextlib import suppress
from pathlib import Path
from typing import Any

from vllm_kvpool.format.fingerprint import weight_files
from vllm_kvpool.format.keys import digest
from vllm_kvpool.host.fingerprint.records import Hasher, status_of
from vllm_kvpool.host.weights.named import UNKNOWN

logger = logging.getLogger("vllm.kvpool")

# What trainers keep beside the weights.
_TRAINING_STATE = re.compile(
    r"(.*[_.-])?(optim|optimizer|scheduler|scaler|rng|random_states?|dataloader|sampler"
    r"|extra_state|train(er|ing)?_(args|state))([_.-].*)?\.(bin|pt|pth)"
    r"|optimizer([_.-].*)?\.safetensors"
)
# What the loader chooses among: the same model in other formats, and the shards of an earlier save.
_ALTERNATIVE = re.compile(
    r"(model|consolidated)([-.]\d+(-of-\d+)?)?\.(safetensors|pth)|pytorch_model.*\.bin"
)
_SIDE_FOLDERS = ("optional", "audio_tokenizer")  # of ModelSlim's rotations, and of MiMo
_GUIDES = ("*.safetensors.index.json", "quant_model_description.json")
_MAX_LINKS = 40  # on one path, as in Linux

_Status = os.stat_result | tuple[int, ...] | None  # of a folder; of a file or link; of neither


def locate(source: str, revision: str | None, load_config: Any) -> Path:
    """The local folder of a checkpoint that is named by a path or by a hub's id."""
    from vllm import envs

    if Path(source).exists():
        return Path(source)
    where = {"revision": revision, "cache_dir": load_config.download_dir}
    if envs.VLLM_USE_MODELSCOPE:
        from modelscope import snapshot_download  # type: ignore[import-not-found]

        return Path(snapshot_download(source, local_files_only=True, **where))
    from huggingface_hub import hf_hub_download

    return Path(hf_hub_download(source, "config.json", local_files_only=True, **where)).parent


def unknown(cause: str, what: str) -> str:
    """A part that no other engine has, for an engine that cannot tell what it has loaded."""
    logger.warning(
        "kvpool shares no %s with other engines: %s, so what this engine loaded is unknown. "
        "Restart it once every node has the model's files, and they no longer change",
        what,
        cause,
    )
    return UNKNOWN + secrets.token_hex(16)


class Checkpoint:
    """A folder or a single file, whose status is noted before the engine reads it."""

    def __init__(self, path: Path, *, is_download: bool, has_files_by_rank: bool) -> None:
        """Files may yet be added to a download. With files by rank, their names matter."""
        self._path = path
        self._is_download = is_download
        self._has_files_by_rank = has_files_by_rank
        self._loaded: list[Path] = []
        self._first_seen = self._list()
        self._before: dict[Path, _Status] = {}
        self._note(self._first_seen)

    def will_load(self, files: list[Path]) -> None:
        """The files that vLLM's default loader has chosen, in its order."""
        self._note(files)
        self._loaded = list(dict.fromkeys([*self._loaded, *files]))

    def digest(self, hasher: Hasher) -> str:
        """Call after the load, and then `find_change`. Raises if a file cannot be read.

        The tensors that the loader reads count by their names, whichever file has them. Any other
        weight file counts with its own name, since a model's code may read it.
        """
        files, guides = self._files_and_guides()
        if not files:
            raise FileNotFoundError(f"{self._path} holds no weight file")
        loaded = self._loaded or self._guess_loaded(files)
        hasher.add(files)
        entries = []
        for file in files:
            is_by_tensor = file in loaded and file.suffix == ".safetensors"
            place = "" if is_by_tensor else self._name(file)
            entries += [(place, name, found) for name, found in hasher.digests[file]]
        # Of two tensors with one name the later is loaded, so those keep their order.
        entries.sort(key=lambda entry: entry[:2])
        choices = [self._choices(guide, files, hasher) for guide in guides]
        return digest(entries, [each for each in choices if each]).hex()[:32]

    def find_change(self, since_ns: int | None = None) -> Path | None:
        """A file that counts, or a link or folder on the way to one, that is not as it was.

        `since_ns` also covers the time before this object was made, if the clocks agree.
        """
        files, guides = self._files_and_guides()
        steps = dict.fromkeys(step for file in files + guides for step in _steps_to(file))
        for step in steps:
            if self._has_changed(step) or (since_ns is not None and _is_newer(step, since_ns)):
                return step
        return None

    def _files_and_guides(self) -> tuple[list[Path], list[Path]]:
        """The weight files, the loader's first, and the files that say how to read them."""
        present = sorted({*self._first_seen, *self._list()})
        guides = [file for file in present if file.suffix == ".json"]
        others = [file for file in present if file not in {*guides, *self._loaded}]
        if self._loaded:
            others = [file for file in others if not _ALTERNATIVE.fullmatch(self._name(file))]
        return self._loaded + others, guides

    def _list(self) -> list[Path]:
        folders = [self._path, *(self._path / name for name in _SIDE_FOLDERS)]
        files = [file for folder in folders for file in weight_files(folder)]
        guides = [file for pattern in _GUIDES for file in self._path.glob(pattern)]
        return [file for file in files if not _TRAINING_STATE.fullmatch(file.name)] + guides

    def _name(self, file: Path) -> str:
        return os.path.relpath(file, self._path)

    def _guess_loaded(self, files: list[Path]) -> list[Path]:
        """For the other loaders, which do not tell. No file is left out for them."""
        return [] if self._has_files_by_rank else [f for f in files if f.parent == self._path]

    def _choices(self, guide: Path, files: list[Path], hasher: Hasher) -> dict[str, str]:
        """An index's map from tensors to files, unless that is plain from the files themselves."""
        if not guide.name.endswith(".index.json"):
            return {}
        weight_map: dict[str, str] = json.loads(guide.read_bytes())["weight_map"]
        named = {self._path / name for name in set(weight_map.values())}
        if named.isdisjoint(files):  # the index of an alternative
            return {}
        places = [
            (tensor, name)
            for name, file in ((self._name(file), file) for file in files)
            if file in named or not self._loaded
            for tensor, _ in hasher.digests[file]
            if tensor
        ]
        return {} if sorted(places) == sorted(weight_map.items()) else weight_map

    def _note(self, files: Iterable[Path]) -> None:
        for step in (step for file in files for step in _steps_to(file)):
            if step not in self._before:
                self._before[step] = _status(step)

    def _has_changed(self, step: Path) -> bool:
        if step not in self._before:
            return not self._is_download
        before, now = self._before[step], _status(step)
        if not (isinstance(before, os.stat_result) and isinstance(now, os.stat_result)):
            return before != now
        # A new entry sets both of a folder's times. A move, even away and back, sets only ctime.
        was_moved = now.st_ctime_ns not in (before.st_ctime_ns, now.st_mtime_ns)
        return was_moved or now.st_ino != before.st_ino


def _is_newer(path: Path, since_ns: int) -> bool:
    status = path.lstat()
    has_new_entry = stat.S_ISDIR(status.st_mode) and status.st_mtime_ns == status.st_ctime_ns
    return status.st_ctime_ns >= since_ns and not has_new_entry


def _status(path: Path) -> _Status:
    with suppress(OSError):
        status = path.lstat()
        if stat.S_ISDIR(status.st_mode):
            return status
        if stat.S_ISLNK(status.st_mode):
            return status.st_ino, status.st_ctime_ns
        with path.open("rb", buffering=0) as file:
            return status_of(file.fileno())
    return None


def _steps_to(path: Path) -> Iterator[Path]:
    """Each folder, link and file that the kernel passes to open `path`."""
    here, names, num_links = Path("/"), list(path.absolute().parts), 0
    while names and num_links <= _MAX_LINKS:
        step = Path(os.path.normpath(here / names.pop(0)))
        yield step
        if step.is_symlink():
            names[:0] = step.readlink().parts
            num_links += 1
        else:
            here = step
