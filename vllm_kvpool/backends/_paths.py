"""Settings that name a folder. Any text is a valid path, so a mistake would make a stray folder."""

import os
import pwd
import re
from contextlib import suppress
from pathlib import Path

from vllm_kvpool.errors import ConfigError

_REMOTE = re.compile(r"\s*([\w.+@-]+:/+)")  # a URL, or host:/export
_VARIABLE = re.compile(r"\$(?:[A-Za-z_]\w*|\{[^}]*\}|\([^)]*\))|\{\{.*?\}\}|\A~[^/]*")


def read_folder(name: str, value: object) -> str:
    """The absolute path that a setting gives."""
    if isinstance(value, os.PathLike):
        value = os.fspath(value)
    with suppress(UnicodeError):
        if isinstance(value, str) and value.strip() and b"\0" not in os.fsencode(value):
            return os.path.abspath(os.path.expanduser(value))
    raise ConfigError(f'{name} is {value!r}; give a folder such as "/mnt/kvpool"')


def cache_folder(name: str) -> str:
    """The default of a setting: ours among the user's caches. As the XDG specification asks, a
    variable counts only if it holds an absolute path."""
    if os.path.isabs(caches := os.environ.get("XDG_CACHE_HOME", "")):
        return os.path.join(caches, "vllm-kvpool")
    if not os.path.isabs(home := os.environ.get("HOME", "")):
        with suppress(KeyError):  # a container's user may have no entry
            home = pwd.getpwuid(os.getuid()).pw_dir
    if not os.path.isabs(home):
        raise ConfigError(f"this user has no home folder; set {name}, XDG_CACHE_HOME or HOME")
    return os.path.join(home, ".cache", "vllm-kvpool")


def why_not_a_folder(name: str, value: object) -> str | None:
    """What a value that `read_folder` takes was meant to be instead, and the fix."""
    text = os.path.expanduser(str(value))
    if name == "fs_storage_path" and text.lstrip().startswith("s3://"):
        return (
            f"{name} starts with 's3://', so it is a URL or an address, and not a folder. For a "
            'bucket, set "backend": "s3" and give it as "s3_url"'
        )
    if remote := _REMOTE.match(text):  # the rest of a URL may hold a password
        return (
            f"{name} starts with {remote[1]!r}, so it is a URL or an address, and not a folder. "
            "Give the path at which that storage is mounted on this host"
        )
    if variable := _VARIABLE.search(text):
        return (
            f"{name} is {str(value)!r}, in which nothing has expanded {variable[0]}. A shell does "
            "not do that between single quotes, nor does JSON. Write the path out"
        )
    return None


def nearest_existing(path: str) -> Path:
    """The folder `path`, or what it will be created in."""
    return next(each for each in (Path(path), *Path(path).parents) if os.path.exists(each))


def check_usable(name: str, path: str, needs: int = os.X_OK) -> None:
    """Raise unless this user may make the folder, or has the access that it `needs` there."""
    nearest = nearest_existing(path)
    if not nearest.is_dir():
        raise ConfigError(f"{name} is {path!r}, but {nearest} is not a folder")
    if not os.access(nearest, needs if os.path.exists(path) else os.X_OK | os.W_OK):
        raise ConfigError(
            f"{name} is {path!r}, but this user may not use {nearest}; "
            "choose another folder, or change its permissions"
        )
