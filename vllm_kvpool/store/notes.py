"""What a rank tells the scheduler side for the store's optional layers."""

from collections.abc import Mapping, Sequence
from typing import NamedTuple

import msgspec

from vllm_kvpool.telemetry.metrics import Metric, Recorder


class StoreFacts(NamedTuple):
    """In a rank's hello."""

    older_parts: Sequence[dict[str, str]] = ()  # of the fingerprints that `migrate_from` reads
    keeps_expiry: bool = False  # whether its store can find objects with a time to live


class TierNotes(NamedTuple):
    """One tier's part in a job, on one rank. Blocks are named by their ids."""

    num_bytes: int  # that a load took from it
    unconfirmed: frozenset[int]  # the blocks that it is not known to have
    lacking: frozenset[int]  # those of them that it is known to lack


class Notes(msgspec.Struct):
    """Of one lookup or job. The core passes them on unread, to the request's next job."""

    has_other_keys: bool = False  # some objects expire, or have older keys
    ends_at_expired: bool = False  # a block that the hit lacks is there, and has expired
    lacks_tier: bool = False  # a tier is down, and may have what the others lack
    erased_ms: int = 0  # when the request's salt was last erased; 0 for never
    expires_ms: int | None = None  # when the first of a load's objects expires
    ignored_pin: bool = False
    tier: int = 0  # of a hit: the first that has its last block, and so as a rule all of it
    earlier_tiers: Sequence[tuple[int, int]] = []  # of a hit: up to which token, and which tier
    by_tier: Sequence[TierNotes] = []  # of a job on several tiers
    expiries: Mapping[int, int] = {}  # of a job, by block id, for the blocks with a time to live

    def add(self, other: "Notes") -> None:
        """Take in what lasts of another rank's notes, or of an earlier lookup's."""
        self.has_other_keys |= other.has_other_keys
        self.ignored_pin |= other.ignored_pin
        if other.expires_ms:
            self.expires_ms = min(self.expires_ms or other.expires_ms, other.expires_ms)

    def record(self, recorder: Recorder) -> None:
        """A job has ended on every rank."""
        if self.ignored_pin:
            recorder.record(Metric.IGNORED_PINS, 1)
