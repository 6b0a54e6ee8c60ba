"""Opens the configured backend."""

from collections.abc import Sequence

from vllm_kvpool import backends
from vllm_kvpool.backends.base import Backend, Context


def open_backend(names: Sequence[str], context: Context) -> Backend:
    (name,) = names
    return backends.load(name)(context)
