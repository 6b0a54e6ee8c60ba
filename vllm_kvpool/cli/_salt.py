"""The flag `--salt`, whose value is never printed."""

import sys

from vllm_kvpool.errors import ConfigError


def read_salt(given: str) -> str:
    if given == "-":  # which keeps it out of the list of processes, and the shell's history
        given = sys.stdin.readline().removesuffix("\n").removesuffix("\r") if sys.stdin else ""
    if not given:
        raise ConfigError("--salt is empty. Give the cache_salt of the tenant's requests.")
    return given
