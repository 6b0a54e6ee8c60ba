"""Finds and names the objects that have a time to live.

A block's usual key is the stem of such an object's key, and only the store knows the rest.
"""

from collections.abc import Mapping, Sequence
from typing import NamedTuple

from vllm_kvpool.backends.base import Outcome
from vllm_kvpool.backends.expiry import expiring_key, now_ms, split_expiry
from vllm_kvpool.transfer.chunks import Chunk
from vllm_kvpool.transfer.guarded import GuardedStore


class Copies(NamedTuple):
    """The keys of the expiring objects that a store has, by stem."""

    live: dict[str, str]
    expired: dict[str, str]
    unreadable: dict[str, str]
    ending: dict[str, str]  # these expire too soon for the caller, though others may use them

    def is_too_old(self, stem: str) -> bool:
        return stem in self.expired or stem in self.ending


def find_copies(
    store: GuardedStore,
    stems: Sequence[str],
    deadline: float | None = None,
    min_life_s: float = 0.0,
) -> Copies | None:
    """None if the store did not answer."""
    copies = Copies({}, {}, {}, {})
    if not (stems and store.backend.keeps_expiry):
        return copies
    expiries: dict[str, int] = {}
    if not set(store.expiries(stems, expiries).wait(deadline)) <= {Outcome.OK, Outcome.ABSENT}:
        return None
    keys = {stem: expiring_key(stem, expires_ms) for stem, expires_ms in expiries.items()}
    hidden = store.hidden(list(keys.values()))
    as_of_ms = now_ms()
    for stem, key in keys.items():
        if expiries[stem] <= as_of_ms:
            copies.expired[stem] = key
        elif key in hidden:
            copies.unreadable[stem] = key
        elif expiries[stem] <= as_of_ms + 1000 * min_life_s:
            copies.ending[stem] = key
        else:
            copies.live[stem] = key
    return copies


def renamed(chunk: Chunk, keys: Mapping[str, str]) -> Chunk:
    """With each key that `keys` has replaced."""
    if not keys:
        return chunk
    return chunk._replace(keys=[key and keys.get(key, key) for key in chunk.keys])


def with_expiry(chunk: Chunk, expires_ms: int | None) -> Chunk:
    if expires_ms is None:
        return chunk
    return chunk._replace(keys=[key and expiring_key(key, expires_ms) for key in chunk.keys])


def first_expiry(chunks: Sequence[Chunk]) -> int | None:
    parts = (split_expiry(key) for chunk in chunks for key in chunk.pending_keys)
    return min((expires_ms for _, expires_ms in filter(None, parts)), default=None)


def has_passed(expires_ms: int | None) -> bool:
    return expires_ms is not None and expires_ms <= now_ms()
