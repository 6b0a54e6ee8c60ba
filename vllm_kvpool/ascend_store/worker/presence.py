"""Answers a lookup: asks the store which of a request's blocks it has."""

import time
from bisect import bisect_left
from collections.abc import Sequence
from dataclasses import dataclass
from typing import NamedTuple

from vllm_kvpool.ascend_store.messages import GroupQuery
from vllm_kvpool.ascend_store.worker.sampling import SampledLookup
from vllm_kvpool.backends.base import Outcome
from vllm_kvpool.format.keys import OlderPrefix, object_key
from vllm_kvpool.metrics import LookupFailure
from vllm_kvpool.sizes import cdiv
from vllm_kvpool.transfer.breaker import StoreState
from vllm_kvpool.transfer.guarded import GuardedStore
from vllm_kvpool.transfer.naming import Naming, choose_naming
from vllm_kvpool.transfer.tiers import tier_stores

# Each batch is larger than the last, so that a miss is cheap and a long hit takes few calls.
FIRST_BATCH_KEYS = 64
MAX_BATCH_KEYS = 4096
BATCH_GROWTH = 8


class Presence(NamedTuple):
    """For each group, a 1 for each block that has every shard of every band, else a 0.

    Blocks that could not be part of a hit may be left off, as are those that `failure` hid.
    """

    present: list[bytes]
    failure: LookupFailure | None = None
    has_other_keys: bool = False  # some blocks expire, or have older keys
    ends_at_expired: bool = False  # a block that the hit lacks is there, and has expired
    lacks_tier: bool = False  # a tier is down, and may have what the others lack


@dataclass(slots=True)
class _Notes:
    """What a search has learnt so far, for those fields of `Presence`."""

    min_life_s: float  # which an expiring object must have left to count
    has_other_keys: bool = False
    ends_at_expired: bool = False


class _Batch(NamedTuple):
    """What the store said of some blocks of one group, under their usual keys."""

    first_position: int
    objects_per_block: int
    keys: list[str]
    found: list[Outcome]

    def lacking_keys(self, position: int) -> list[str]:
        start = (position - self.first_position) * self.objects_per_block
        rows = range(start, start + self.objects_per_block)
        return [self.keys[row] for row in rows if self.found[row] is not Outcome.OK]


def find(
    store: GuardedStore,
    prefix: str,
    groups: list[GroupQuery],
    is_exact: bool = False,
    min_life_s: float = 0.0,
    salt_tag: str = "",
    older: Sequence[OlderPrefix] = (),
) -> Presence:
    """Takes at most the connect timeout, from now.

    An object that has a time to live counts if over `min_life_s` of it is left. `prefix`,
    `salt_tag` and `older` are as for `choose_naming`.
    """
    deadline = time.monotonic() + store.timeout("exists").seconds
    if (naming := choose_naming(store, prefix, salt_tag, older, deadline)) is None:
        is_down = _lacks_tier(store) or not store.admits("exists")
        why = "breaker" if is_down else _why_no_answer(deadline)
        return Presence([b""] * len(groups), why, lacks_tier=_lacks_tier(store))
    if store.backend.is_distant and not is_exact:
        lookup = SampledLookup(naming, deadline, min_life_s)
        sampled = lookup.find(groups)
        return Presence(
            sampled,
            lookup.failure,
            lookup.has_other_keys,
            lookup.ends_at_expired,
            _lacks_tier(store),
        )
    present = {group.group: bytearray() for group in groups}
    failure = None
    notes = _Notes(min_life_s)
    hit_end_token = None  # no hit can reach past this token
    # Groups that need every block go first, since a gap in one shortens the search in the rest.
    for group in sorted(groups, key=lambda group: not group.needs_every_block):
        num_blocks = len(group.hashes)
        if hit_end_token is not None:
            num_blocks = bisect_left(group.indexes, cdiv(hit_end_token, group.block_size))
        flags = present[group.group]
        cause = _find_in_group(naming, group, num_blocks, flags, notes, deadline)
        failure = cause or failure
        if failure not in (None, "unreadable"):
            break
        if group.needs_every_block and 0 in flags:
            hit_end_token = group.indexes[flags.index(0)] * group.block_size
    found = [bytes(present[group.group]) for group in groups]
    return Presence(found, failure, notes.has_other_keys, notes.ends_at_expired, _lacks_tier(store))


def _lacks_tier(store: GuardedStore) -> bool:
    return any(tier.state is StoreState.DOWN for tier in tier_stores(store))


def _find_in_group(
    naming: Naming,
    group: GroupQuery,
    num_blocks: int,
    flags: bytearray,
    notes: _Notes,
    deadline: float,
) -> LookupFailure | None:
    """Add the flags of the group's first `num_blocks` blocks, or fewer if a gap ends the search."""
    store = naming.store
    objects = [(band, shard) for band, num_shards in group.bands for shard in range(num_shards)]
    batch_keys = FIRST_BATCH_KEYS
    unreadable: set[int] = set()  # positions in `flags`
    while len(flags) < num_blocks and not (group.needs_every_block and 0 in flags):
        if not store.admits("exists"):
            return "breaker"
        batch_blocks = max(1, batch_keys // len(objects))
        hashes = group.hashes[len(flags) : min(num_blocks, len(flags) + batch_blocks)]
        keys = [
            object_key(naming.prefix, group.group, band, shard, block_hash)
            for block_hash in hashes
            for band, shard in objects
        ]
        found = store.exists(keys).wait(deadline)
        if set(found).isdisjoint((Outcome.OK, Outcome.ABSENT, Outcome.DAMAGED)):
            return _why_no_answer(deadline)
        batch = _Batch(len(flags), len(objects), keys, found)
        missing = []  # positions in `flags`
        for position, at in enumerate(range(0, len(keys), len(objects)), len(flags)):
            outcomes = found[at : at + len(objects)]
            flags.append(outcomes.count(Outcome.OK) == len(objects))
            if not flags[position]:
                missing.append(position)
                if Outcome.DAMAGED in outcomes:
                    unreadable.add(position)
        if missing and naming.may_have_copies:
            # Where a gap ends the hit, the first block alone shows whether to ask for the rest.
            num_first = 1 if group.needs_every_block and not notes.has_other_keys else len(missing)
            for part in (missing[:num_first], missing[num_first:]):
                if not _find_copies(naming, group, batch, part, flags, notes, deadline):
                    return _why_no_answer(deadline)
                if not flags[missing[0]]:
                    break
        batch_keys = min(BATCH_GROWTH * batch_keys, MAX_BATCH_KEYS)
    # Waiting does not bring such a block, as it may one that is absent.
    return "unreadable" if any(not flags[position] for position in unreadable) else None


def _find_copies(
    naming: Naming,
    group: GroupQuery,
    batch: _Batch,
    positions: Sequence[int],
    flags: bytearray,
    notes: _Notes,
    deadline: float,
) -> bool:
    """Flag the blocks that copies make whole. False if the store did not answer."""
    lacking = {position: batch.lacking_keys(position) for position in positions}
    stems = [key for keys in lacking.values() for key in keys]
    copies = naming.find_copies(stems, deadline, notes.min_life_s)
    if copies is None:
        return False
    for position, keys in lacking.items():
        if all(key in copies.live for key in keys):
            flags[position] = 1
            notes.has_other_keys = True
            continue
        notes.ends_at_expired |= any(map(copies.is_too_old, keys))
        if group.needs_every_block:
            break
    return True


def _why_no_answer(deadline: float) -> LookupFailure:
    return "timeout" if time.monotonic() >= deadline else "store"
