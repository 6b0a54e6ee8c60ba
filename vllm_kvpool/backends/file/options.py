"""The options of the `file` backend."""

import os
from typing import Annotated, NamedTuple

from pydantic import InstanceOf

from vllm_kvpool.backends._paths import cache_folder, read_folder, why_not_a_folder
from vllm_kvpool.backends.file.folder import Folder
from vllm_kvpool.backends.shares import ShareOptions
from vllm_kvpool.errors import ConfigError
from vllm_kvpool.schema import checked_by
from vllm_kvpool.sizes import parse_size


class Root(NamedTuple):
    path: str
    warnings: list[str]  # of a value that works, and looks like a mistake


def default_root() -> Root:
    return _root("fs_storage_path", cache_folder("fs_storage_path"), is_stated=False)


def _root(name: str, value: object, *, is_stated: bool = True) -> Root:
    path = read_folder(name, value)
    if not (is_stated and (mistake := why_not_a_folder(name, value))):
        return Root(path, [])
    if not os.path.isdir(Folder(path).top):
        raise ConfigError(mistake)
    return Root(path, [f"{mistake}. A folder of that very name holds a pool, and is used"])


def _capacity(name: str, asked: object) -> int:
    if not 0 < (size := parse_size(name, asked)) < 1 << 62:
        raise ConfigError(f'{name} is {asked!r}; give a size such as "200GB"')
    return size


class FileOptions(ShareOptions):
    fs_storage_path: Annotated[InstanceOf[Root] | None, checked_by(_root)] = None
    """The folder of `file`. Default: `~/.cache/vllm-kvpool`."""
    fs_capacity: Annotated[int, checked_by(_capacity)] = 0  # if it is unset
    """Its size, for all writers. Default: the last one set, or up to 32 GiB."""
