"""Which tiers a lookup or a job has found its objects in, and brought them to.

A call for a batch of keys does not know whose it is. So each open `Trail` hears all that the tiers
say meanwhile, and picks out its own keys afterwards. No store is asked anything for this.
"""

from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from typing import NamedTuple

from vllm_kvpool.backends.expiry import split_expiry
from vllm_kvpool.backends.outcome import Outcome
from vllm_kvpool.store.chunks import Chunk, keys_of
from vllm_kvpool.store.jobs import Job
from vllm_kvpool.store.notes import TierNotes
from vllm_kvpool.store.outcomes import LACKING
from vllm_kvpool.store.view import Layer, Move, Moved, StoreView


class Sighting(NamedTuple):
    """What one call has shown of one tier. A key that failed is in neither set."""

    tier: int
    has: set[str]
    lacks: set[str]
    is_read: bool


class Trail:
    def __init__(self, num_tiers: int) -> None:
        self.sightings: list[Sighting] = []
        self._num_tiers = num_tiers

    def nearest_tiers(self, keys: Sequence[str], *, may_expire: bool) -> list[int]:
        """Of the stored objects of a prefix, by their usual keys. A prefix is evicted from its end,
        so one that was not asked for lies where the next does. The last tier has all the rest."""
        tier_of: dict[str, int] = {}
        for seen in sorted(self.sightings, key=lambda seen: -seen.tier):
            tier_of.update(dict.fromkeys(has := list(seen.has), seen.tier))
            if may_expire:
                tier_of.update((parts[0], seen.tier) for parts in map(split_expiry, has) if parts)
        tier = self._num_tiers - 1
        return [tier := tier_of.get(key, tier) for key in reversed(keys)][::-1]

    def summarize(self, moved: Moved) -> list[TierNotes]:
        """For each tier. Loads of one object at the same time may count each other's reads."""
        chunks = [*moved.found, *moved.written]
        keys = set(keys_of(chunks))
        unread, bytes_left = keys, moved.result.num_bytes
        tiers = []
        for tier in reversed(range(self._num_tiers)):
            has: set[str] = set()
            lacks: set[str] = set()
            read: set[str] = set()
            for seen in self.sightings:
                if seen.tier == tier:
                    has |= keys & seen.has
                    lacks |= keys & seen.lacks
                    read |= unread & seen.has if seen.is_read else set()
            loaded_ids = moved.result.moved_block_ids
            num_bytes = _num_bytes(chunks, read, loaded_ids) if tier and bytes_left else bytes_left
            unread, bytes_left = unread - read, bytes_left - num_bytes
            unconfirmed, lacking = _blocks(chunks, keys - has), _blocks(chunks, lacks - has)
            tiers.append(TierNotes(num_bytes, unconfirmed, lacking))
        return tiers[::-1]


class Trails:
    """Those that are open on one store. Safe on any thread, since each change is atomic."""

    def __init__(self, num_tiers: int) -> None:
        self._num_tiers = num_tiers
        self._open: set[Trail] = set()

    @contextmanager
    def follow(self) -> Iterator[Trail]:
        self._open.add(trail := Trail(self._num_tiers))
        try:
            yield trail
        finally:
            self._open.discard(trail)

    def note(self, tier: int, said: Mapping[str, Outcome], *, is_read: bool = False) -> Sighting:
        has = {key for key, outcome in said.items() if outcome is Outcome.OK}
        lacks = {key for key in said.keys() - has if said[key] in LACKING}
        sighting = Sighting(tier, has, lacks, is_read)
        for trail in self._open.copy():
            trail.sightings.append(sighting)
        return sighting


class TrailLayer(Layer):
    """Notes each tier's part in a job, for the metrics and the KV events."""

    def __init__(self, inner: StoreView, trails: Trails) -> None:
        super().__init__(inner)
        self._trails = trails

    def read(self, job: Job, chunks: Sequence[Chunk], move: Move) -> Moved:
        with self._trails.follow() as trail:
            moved = super().read(job, chunks, move)
        self.notes.by_tier = trail.summarize(moved)
        return moved

    def write(self, job: Job, chunks: Sequence[Chunk], move: Move) -> Moved:
        with self._trails.follow() as trail:
            moved = super().write(job, chunks, move)
        self.notes.by_tier = trail.summarize(moved)
        return moved


def _blocks(chunks: Sequence[Chunk], keys: set[str]) -> frozenset[int]:
    return frozenset(
        block_id
        for chunk in (chunks if keys else ())
        for key, block_id in zip(chunk.keys, chunk.block_of_objects(), strict=True)
        if key in keys
    )


def _num_bytes(chunks: Sequence[Chunk], keys: set[str], block_ids: frozenset[int]) -> int:
    return sum(
        size
        for chunk in (chunks if keys else ())
        for key, block_id, size in zip(
            chunk.keys, chunk.block_of_objects(), chunk.payload_sizes(), strict=True
        )
        if key in keys and block_id in block_ids
    )
