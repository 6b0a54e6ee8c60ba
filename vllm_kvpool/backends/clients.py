"""The versions of the stores' clients that the pool works with, and what an older one loses."""

import logging
import sys
from functools import cache
from importlib import metadata
from importlib.machinery import PathFinder
from pathlib import Path
from typing import NamedTuple

from vllm_kvpool.versions import is_before

logger = logging.getLogger("vllm.kvpool")


class _Client(NamedTuple):
    """One store's Python package."""

    module: str
    distribution: str  # what the names of its builds start with
    minimum: str
    complete: str  # the first version that loses nothing
    loss: str = ""  # from `minimum` up to `complete`


_CLIENTS = {
    # 0.3.11 also has no `tenant_id`, and a lease of 5 s by default. Its TCP puts end before their
    # bytes land, so a load right after one may find damage. Listing its objects leases them, which
    # resets the order of eviction. Its NPU wheel's master runs only as the user who installed it.
    "mooncake": _Client(
        "mooncake",
        "mooncake-transfer-engine",
        minimum="0.3.11",
        complete="0.3.13",
        loss="does not keep to the pool's timeouts for its master and for TCP. Requests still stop "
        "waiting in time, but a call to a frozen master or TCP peer can keep its thread and its "
        "staging buffer until that process thaws or dies. On 0.3.11 the master also evicts in a "
        "looser order, so it may take the start of a prefix before its end",
    ),
    # 0.9 has not run here. The calls that the pool makes are the same in its source.
    "yuanrong": _Client("yr", "openyuanrong-datasystem", minimum="0.8.1", complete="0.8.1"),
    "memcache": _Client(
        "memcache_hybrid",
        "memcache-hybrid",
        minimum="1.1",
        complete="1.3",
        loss="is untested, and zero_copy is held to 255 pieces of memory for each object",
    ),
}


def installed(backend: str) -> str | None:
    """The version of the client that an import would find. A source build may record none."""
    client = _CLIENTS.get(backend)
    spec = client and PathFinder.find_spec(client.module, sys.path)
    if not (client and spec and spec.submodule_search_locations):
        return None
    folder = Path(next(iter(spec.submodule_search_locations))).parent
    records = sorted(folder.glob(client.distribution.replace("-", "[-_]") + "*-info"))
    return metadata.Distribution.at(records[0]).version if records else None


def shortfall(backend: str) -> str | None:
    """What the installed client lacks and how to get it, or None if it lacks nothing."""
    if not (client := _CLIENTS.get(backend)):
        return None
    version = installed(backend)
    if version is None:
        if not PathFinder.find_spec(client.module, sys.path):
            return None  # the backend says how to install it
        problem = f"records no version. The minimum is {client.minimum}"
        problem += f", and one before {client.complete} {client.loss}" if client.loss else ""
    elif is_before(version, client.minimum):
        problem = f"{version} is below the minimum, {client.minimum}, so any call to it may fail"
    elif is_before(version, client.complete):
        problem = f"{version} {client.loss}"
    else:
        return None
    return f"{client.distribution} {problem}. Use {client.complete} or later on every host."


@cache
def warn_of_shortfall(backend: str) -> None:
    """Once in each process. An old client costs hits and gives no wrong KV, so it may run."""
    if message := shortfall(backend):
        logger.warning("kvpool: %s", message)
