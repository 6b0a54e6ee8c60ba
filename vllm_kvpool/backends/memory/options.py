"""The options of the `memory` backend."""

import re
from typing import Annotated

from vllm_kvpool import _arena
from vllm_kvpool.backends.shares import ShareOptions
from vllm_kvpool.errors import ConfigError
from vllm_kvpool.schema import checked_by
from vllm_kvpool.sizes import parse_size

MIN_CAPACITY_BYTES = 1 << 20


def _name(option: str, name: object) -> str:
    if isinstance(name, str) and re.fullmatch(r"[\w.-]{1,64}", name, re.ASCII):
        return name
    raise ConfigError(
        f'{option} is {name!r}; give up to 64 letters, digits and "._-", such as "team-a"'
    )


def _capacity(option: str, asked: object) -> int:
    size = parse_size(option, asked)
    if not MIN_CAPACITY_BYTES <= size < 1 << 60:
        raise ConfigError(f'{option} is {asked!r}; give 1MB or more, such as "32GB"')
    return size - size % _arena.ALIGNMENT_BYTES


class MemoryOptions(ShareOptions):
    memory_name: Annotated[str, checked_by(_name)] = "default"
    """Engines with one name and user share a `memory` store."""
    memory_capacity: Annotated[int | None, checked_by(_capacity)] = None
    """Its size, allocated at start-up. Default: its present size, or up to 4 GiB."""
