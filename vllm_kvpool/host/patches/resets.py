"""Hears of each reset of vLLM's own prefix cache. A connector's hook hears only of some."""

from collections.abc import Callable
from typing import Any

from vllm_kvpool.host.patches.installer import Inner


class WatchResets:
    """A reset publishes `AllBlocksCleared`, which also ends what the pool has told routers."""

    def __init__(self, on_reset: Callable[[], None]) -> None:
        self._on_reset = on_reset

    def reset_prefix_cache(self, inner: Inner, *args: Any, **kwargs: Any) -> Any:
        if is_reset := inner(*args, **kwargs):
            self._on_reset()
        return is_reset
