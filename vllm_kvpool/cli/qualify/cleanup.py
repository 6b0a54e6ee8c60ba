"""Removes the run's objects, and nothing else."""

import os
import time
from collections.abc import Iterator
from contextlib import suppress

from vllm_kvpool import backends
from vllm_kvpool.backends import Backend
from vllm_kvpool.backends.memory import MemoryBackend
from vllm_kvpool.backends.mooncake import MooncakeBackend
from vllm_kvpool.cli._store import Store
from vllm_kvpool.cli.clear.clearing import Clearing
from vllm_kvpool.cli.qualify.pool import Pool
from vllm_kvpool.cli.qualify.report import Row
from vllm_kvpool.errors import ConfigError
from vllm_kvpool.format import keys

_CHECK = "clean-up"


class Cleanup:
    """Make it before the engines start, and run it once they have stopped."""

    def __init__(self, pool: Pool) -> None:
        self._namespace = pool.namespace
        self._backends = pool.settings.backends
        self._context = pool.settings.context(serving=False)
        self._prefix = keys.namespace_prefix(pool.namespace)
        memory = MemoryBackend(self._context) if "memory" in self._backends else None
        self._new_arena = memory if memory and not os.path.exists(memory.file.path) else None

    def run(self) -> Iterator[Row]:
        for name in reversed(self._backends):
            try:
                yield self._clear(name)
            except NotImplementedError:
                detail = f"{name} cannot list its objects, so the run's stay until they are evicted"
                yield Row(_CHECK, "note", detail)
            except (OSError, ConfigError) as error:
                yield Row(_CHECK, "fail", str(error), self._by_hand)
        # An arena that the run has made goes too, unless another engine has begun to use it.
        if self._new_arena:
            self._new_arena.file.remove()

    @property
    def _by_hand(self) -> str:
        return f"Run `kvpool clear --namespace {self._namespace}` on this pool."

    def _clear(self, name: str) -> Row:
        kind = backends.load(name)
        if kind.entries is Backend.entries and kind.clear is Backend.clear:
            raise NotImplementedError  # with no need to connect, which may take an NPU
        with Store(name, self._context) as store:
            clearing = Clearing(store)
            clearing.remove_under(self._prefix)
            is_clean = not isinstance(store.backend, MooncakeBackend) or self._finish(clearing)
        detail = f"removed {clearing.num_removed:,} objects from {name}"
        if not is_clean:
            return Row(_CHECK, "note", f"{detail}, but some may still be leased", self._by_hand)
        return Row(_CHECK, "ok", detail)

    def _finish(self, clearing: Clearing) -> bool:
        """Mooncake may also have the built-in connector's objects, and on the `ascend` protocol it
        spares leased ones. Says whether none is left."""
        prefixes = self._prefix, f"{self._namespace}-"
        # A lease should be just longer than both timeouts.
        lease_s = 2 * max(self._context.connect_timeout_s, self._context.transfer_timeout_s)
        for wait_s in (0, lease_s):
            time.sleep(wait_s)
            for prefix in prefixes:
                clearing.remove_prefix(prefix)
            with suppress(NotImplementedError):
                if not any(any(clearing.store.pages(prefix)) for prefix in prefixes):
                    return True
        return False
