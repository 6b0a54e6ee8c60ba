"""Which weights this rank has loaded. vLLM builds the connector only after it has loaded them."""

import logging
import os
import re
import secrets
import stat
import time
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from vllm_kvpool.config import Settings
from vllm_kvpool.errors import ConfigError
from vllm_kvpool.format.fingerprint import checkpoint_digest, weight_files

logger = logging.getLogger("vllm.kvpool")

# What trainers keep beside the weights. Any other file counts, since a model's code may read it.
_TRAINING_STATE = re.compile(
    r"(.*[_.-])?(optim|optimizer|scheduler|scaler|rng|random_states?|dataloader|sampler"
    r"|extra_state|train(er|ing)?_(args|state))([_.-].*)?\.(bin|pt|pth)"
    r"|optimizer([_.-].*)?\.safetensors"
)
_PICKLED_COPY = re.compile(r"pytorch_model.*\.bin")
_PICKLE_LOAD_FORMATS = ("pt", "npcache")  # every other format prefers safetensors
_MAX_LINKS = 40  # on one path, as in Linux
_CLOCK_SLACK_NS = 10**9  # clocks that are kept in step differ by less


def identify(model: Any, vllm_config: Any, settings: Settings, *, must_read: bool) -> str | None:
    """A digest of the checkpoint's content, or whatever else identifies its weights.

    Weights that cannot be known get a value that no other engine has. With `must_read`, weights
    that cannot be read and have no namespace are refused instead. Without it, None stands for
    a rank that has no copy of its own to compare with the first rank's.
    """
    load = vllm_config.load_config
    if load.load_format == "dummy":
        return f"dummy seed={model.seed} tp={vllm_config.parallel_config.tensor_parallel_size}"
    source = _source(model)
    if not (must_read or os.path.exists(source)):  # they came from a hub, a bucket or a peer
        return None
    try:
        checkpoint = locate(source, model.revision, load)
        if files := _loaded_files(checkpoint, load.load_format):
            found = checkpoint_digest(files)
            watched = files + _guides(checkpoint)
            changed = changed_since_start(source, checkpoint, watched, vllm_config)
            return unknown(f"{changed} changed during start-up", "KV") if changed else found
        problem = "it holds no weight file"
    except Exception as error:  # each model hub has its own errors
        problem = f"{type(error).__name__}: {error}"
    if settings.namespace:
        return f"named by the namespace: {source}" if must_read else None
    if not must_read:
        return unknown(f"this rank cannot read the weights of {source!r} ({problem})", "KV")
    raise ConfigError(
        f"the weights of {source!r} cannot be read to identify them ({problem}). Serve a local "
        "copy, or set `namespace` to a name that you change whenever the weights change"
    )


def as_released(model: Any, vllm_config: Any) -> str | None:
    """The digest that release 0.1.0 made, which covered the files that are not loaded too.

    None if that is the present digest, or if it may not stand for this rank's weights.
    """
    load = vllm_config.load_config
    if load.load_format == "dummy":
        return None
    source = _source(model)
    try:
        checkpoint = locate(source, model.revision, load)
        files, loaded = weight_files(checkpoint), _loaded_files(checkpoint, load.load_format)
        # An engine with another load format ran those, and had the same digest.
        skips_safetensors = any(file.match("model*.safetensors") for file in {*files} - {*loaded})
        if files == loaded or not loaded or skips_safetensors:
            return None
        found = checkpoint_digest(files)
        return None if changed_since_start(source, checkpoint, loaded, vllm_config) else found
    except Exception:  # `identify` reports whatever matters to the engine
        return None


def unknown(cause: str, what: str) -> str:
    """A part that no other engine has, for an engine that cannot tell what it has loaded."""
    logger.warning(
        "kvpool shares no %s with other engines: %s, so what this engine loaded is unknown. "
        "Restart it once every node has the model's files, and they no longer change",
        what,
        cause,
    )
    return f"unknown {secrets.token_hex(16)}"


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


def changed_since_start(
    source: str, checkpoint: Path, files: list[Path], vllm_config: Any
) -> Path | None:
    """One of the checkpoint's `files`, or a link or folder on the way to one, that is newer than
    the engine. Call it after reading the files."""
    # vLLM's id for an engine starts with the time at which its config was made. The age of the
    # process would not do: a training script writes a checkpoint, and then starts an engine.
    started = re.match(r"\d{18,}", getattr(vllm_config, "instance_id", ""))
    if started is None:
        return None
    if Path(source) != checkpoint:
        # The engine itself may have downloaded the files. It had config.json before it started,
        # so a newer one belongs to another revision.
        files = [checkpoint / "config.json"]
    steps = dict.fromkeys(step for file in files for step in _steps_to(file))
    return next((step for step in steps if _changed_since(step, int(started[0]))), None)


def _changed_since(path: Path, since_ns: int) -> bool:
    """Goes by ctime, because tools that copy files set mtime back."""
    status = path.lstat()
    # A time that is yet to come is from a file server whose clock is ahead, and says nothing.
    if not since_ns <= status.st_ctime_ns <= time.time_ns() + _CLOCK_SLACK_NS:
        return False
    if not stat.S_ISDIR(status.st_mode):
        return True
    # A new entry sets both of a folder's times. A move sets its ctime, and its parent's mtime.
    return status.st_mtime_ns != status.st_ctime_ns and path.parent.stat().st_mtime_ns >= since_ns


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


def _source(model: Any) -> str:
    return str(getattr(model, "model_weights", "") or model.model)


def _guides(checkpoint: Path) -> list[Path]:
    """The files that say which weights are read, and how they are quantized."""
    return [*checkpoint.glob("*.index.json"), *checkpoint.glob("quant_model_description.json")]


def _loaded_files(checkpoint: Path, load_format: str) -> list[Path]:
    """The weight files, but for those that the engine is known not to read."""
    if checkpoint.is_file():
        return [checkpoint]
    files = [file for file in weight_files(checkpoint) if not _TRAINING_STATE.fullmatch(file.name)]
    if load_format in _PICKLE_LOAD_FORMATS:
        return [file for file in files if file.suffix != ".safetensors"]
    if any(file.match("model*.safetensors") for file in files):
        return [file for file in files if not _PICKLED_COPY.fullmatch(file.name)]
    return files
