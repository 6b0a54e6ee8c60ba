"""Keeps `kvpool bench` from evicting a live pool's objects."""

import os
import shutil
from collections.abc import Iterator
from contextlib import closing, contextmanager
from dataclasses import replace

from vllm_kvpool import backends
from vllm_kvpool.backends.base import Context
from vllm_kvpool.backends.file import FileBackend
from vllm_kvpool.backends.file.folder import Folder
from vllm_kvpool.backends.file.leftovers import Scratch
from vllm_kvpool.errors import ConfigError
from vllm_kvpool.settings import Settings
from vllm_kvpool.sizes import format_size
from vllm_kvpool.store.guarded.breaker import StoreState
from vllm_kvpool.store.guarded.store import GuardedStore


@contextmanager
def room_for(settings: Settings, size: int, allow_eviction: bool) -> Iterator[Context]:
    """The context of a run that stores `size` bytes, and evicts nothing from a live pool.

    Files go to a folder of their own inside the pool's. Other stores must show that they have room.
    """
    context = settings.context(serving=False)
    for name in settings.backends:
        with closing(GuardedStore(backends.load(name)(context))) as store:
            if name != "file" and allow_eviction:
                continue
            store.open()
            if store.state is not StoreState.UP:
                raise OSError(f"no answer from {store.backend.describe()}. Run kvpool doctor.")
            if name != "file" and not _has_room(store, size):
                raise ConfigError(
                    f"{name} cannot show that it has room for {format_size(size)}, so this run "
                    "might evict a live pool's objects. Add --allow-eviction to run anyway."
                )
    if "file" not in settings.backends:
        yield context
        return
    os.makedirs(root := FileBackend(context).root, 0o700, exist_ok=True)
    if shutil.disk_usage(root).free < 1.25 * size and not allow_eviction:
        raise ConfigError(f"{root} has too little room for {format_size(size)}. Lower --tokens.")
    with Scratch(Folder(root)) as folder:
        own = {"fs_storage_path": folder, "fs_capacity": 2 * size}
        yield replace(context, options={**settings.options, **own})


def _has_room(store: GuardedStore, size: int) -> bool:
    try:
        used, capacity = store.backend.usage()
    except NotImplementedError:
        return False
    return used + size <= 0.8 * capacity  # stores start to evict before they are full
