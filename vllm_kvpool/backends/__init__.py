"""Stores, by name. A package adds its own through the `vllm_kvpool.backends` entry point."""

from difflib import get_close_matches
from importlib.metadata import EntryPoint, entry_points

from vllm_kvpool.backends.base import Backend, Context, Entry, Span, address_of
from vllm_kvpool.backends.expiry import expiring_key, split_expiry
from vllm_kvpool.backends.optional import Loan, Usage
from vllm_kvpool.backends.outcome import Outcome
from vllm_kvpool.errors import ConfigError

__all__ = [
    "Backend",
    "ConfigError",
    "Context",
    "Entry",
    "Loan",
    "Outcome",
    "Span",
    "Usage",
    "address_of",
    "expiring_key",
    "load",
    "split_expiry",
]

BUILT_IN = ("file", "memory", "mooncake", "yuanrong", "memcache", "s3")
_GROUP = "vllm_kvpool.backends"
_REFUSED = {
    "hccl": "HCCL connects engines to each other and is not a store. For Ascend's fabrics, use "
    '"mooncake" with "protocol": "ascend" in mooncake.json.',
    "mooncake_memfabric": 'it serves only HiSparse, which vllm-kvpool lacks. Use "mooncake", or '
    "set KVPOOL_USE_HOST_CONNECTOR=1 for vllm-ascend's connector.",
}


def load(name: str) -> type[Backend]:
    """The class of the backend `name`, in any letter case. Imports no other backend."""
    name = name.strip().lower()
    if name in _REFUSED:
        raise ConfigError(f"backend={name!r} is not supported: {_REFUSED[name]}")
    if name in BUILT_IN:
        point = EntryPoint(name, f"{__name__}.{name}:{name.title()}Backend", _GROUP)
    else:
        installed = {point.name.lower(): point for point in entry_points(group=_GROUP)}
        if name not in installed:
            names = [*BUILT_IN, *sorted(installed)]
            guess = "".join(f" Did you mean {n!r}?" for n in get_close_matches(name, names, 1))
            raise ConfigError(
                f"backend={name!r} is unknown.{guess} Choose from {', '.join(names)}, or install "
                "the package that provides it."
            )
        point = installed[name]
    try:
        backend = point.load()
    except Exception as error:
        raise ConfigError(
            f"backend={name!r} cannot be loaded from {point.value}: {error!r}. Reinstall its "
            "package with its dependencies."
        ) from error
    if not (isinstance(backend, type) and issubclass(backend, Backend)):
        raise ConfigError(
            f"backend={name!r} names {point.value}, which must be a subclass of {_GROUP}.Backend."
        )
    return backend
