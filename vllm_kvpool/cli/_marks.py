"""Reads and writes one store's marks of erasures. store/retention/marks.py has their keys."""

from collections.abc import Sequence
from contextlib import suppress

from vllm_kvpool.backends.outcome import Outcome
from vllm_kvpool.cli._store import CommandStore
from vllm_kvpool.store.retention import marks


def read(store: CommandStore, salt_tags: Sequence[str]) -> list[int]:
    """When each salt was last erased, or 0. Raises OSError unless the store says so of all."""
    backend = store.backend

    def ask(keys: list[str]) -> list[int | Outcome]:
        method = backend.expiries if store.can.find_expiring else backend.exists
        return store.call("exists", lambda: list(method(keys)))

    times = marks.read_marks(salt_tags, ask, keeps_expiry=store.can.find_expiring)
    store.require("exists", [Outcome.FAILED for erased_ms in times if erased_ms is None])
    return [erased_ms or 0 for erased_ms in times]


def replace(store: CommandStore, salt_tag: str, earlier_ms: int, erased_ms: int) -> None:
    backend, value = store.backend, store.one_byte

    def put(key: str) -> list[Outcome]:
        return store.call("put", lambda: list(backend.put_marks([key], value)))

    for key in marks.mark_keys(salt_tag, erased_ms, keeps_expiry=store.can.find_expiring):
        store.require("put", put(key))
    if read(store, [salt_tag])[0] < erased_ms:
        raise OSError("the store does not find it again")
    if earlier_ms and store.can.find_expiring:  # elsewhere the two marks share keys
        with suppress(OSError):
            store.remove(marks.mark_keys(salt_tag, earlier_ms, keeps_expiry=True))
