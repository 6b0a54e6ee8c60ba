"""The engines' half of `kvpool clear --salt`, which leaves a mark (marks.py) in each store.

A rank reads the mark before each salted lookup, load and save. From then on the salt's keys also
name the time of the erasure, so no older object is read again, in whatever tier it lies and however
late it has landed. The sweeps remove such objects. A request from before the mark saves nothing.
"""

from collections.abc import Sequence
from functools import partial
from typing import NamedTuple

from vllm_kvpool.backends.base import Outcome
from vllm_kvpool.format.keys import PREFIXES, split_key
from vllm_kvpool.transfer.guarded import GuardedStore
from vllm_kvpool.transfer.retention import marks
from vllm_kvpool.transfer.tiers import tier_stores

LISTING_PREFIX = "kvp"  # which all of `PREFIXES` start with, so that one listing has them all
# A regular expression for the `namespace_prefix` of any namespace, in any format.
ANY_NAMESPACE = f"(?:{'|'.join(PREFIXES)})[0-9a-f]+:"


class Erasure(NamedTuple):
    """What the stores say of one salt. The default stands for a request that has none."""

    salt_tag: str = ""
    erased_ms: int = 0  # of its latest erasure that this rank has seen; 0 for none
    is_certain: bool = True  # every tier has answered

    @property
    def tag(self) -> str:
        """For `tagged_prefix`."""
        if not self.erased_ms:
            return self.salt_tag
        return f"{self.salt_tag}-{marks.time_digits(self.erased_ms)}"

    def forbids(self, arrived_ms: int) -> bool:
        """Whether a request that arrived then must save nothing."""
        return 0 < self.erased_ms >= arrived_ms

    def covers(self, key: str) -> bool:
        """Whether that is one of the salt's objects from before the erasure."""
        tag = split_key(key)[1]
        return salt_tag_of(key) == self.salt_tag and tag < self.tag

    @property
    def pattern(self) -> str:
        """Matches the start of the keys that it `covers`, if no later erasure has come."""
        return f"{ANY_NAMESPACE}(?!{self.tag}-){self.salt_tag}-"


def salt_tag_of(key: str) -> str:
    """Without the time of an erasure. Empty if the key has no tag."""
    return split_key(key)[1].partition("-")[0]


def find_erasure(store: GuardedStore, salt_tag: str, deadline: float | None = None) -> Erasure:
    """Makes no store call for an empty tag."""
    return find_erasures(store, [salt_tag], deadline)[0] if salt_tag else Erasure()


def find_erasures(
    store: GuardedStore, salt_tags: Sequence[str], deadline: float | None = None
) -> list[Erasure]:
    by_tier = []
    for tier in tier_stores(store):
        keeps_expiry = tier.backend.keeps_expiry
        ask = partial(_expiries if keeps_expiry else _exists, tier, deadline)
        by_tier.append(marks.read_marks(salt_tags, ask, keeps_expiry=keeps_expiry))
    erasures = []
    for salt_tag, *times in zip(salt_tags, *by_tier, strict=True):
        known = [erased_ms for erased_ms in times if erased_ms is not None]
        erased_ms = store.seen_erasures.latest(salt_tag, max(known, default=0))
        erasures.append(Erasure(salt_tag, erased_ms, known == times))
    return erasures


def take_back(store: GuardedStore, before: Erasure, keys: Sequence[str]) -> bool:
    """After a save: remove its keys if the salt was erased meanwhile, and say whether it was.

    The command marks and then removes, and a rank writes and then looks, so one of them sees what
    the other did. What a failure leaves here goes with a sweep.
    """
    if not keys or find_erasure(store, before.salt_tag).erased_ms <= before.erased_ms:
        return False
    store.remove(keys).wait()
    return True


def _exists(tier: GuardedStore, deadline: float | None, keys: list[str]) -> list[Outcome]:
    return tier.exists(keys).wait(deadline)


def _expiries(tier: GuardedStore, deadline: float | None, stems: list[str]) -> list[int | Outcome]:
    found: dict[str, int] = {}
    answers = zip(stems, tier.expiries(stems, found).wait(deadline), strict=True)
    return [found[stem] if outcome is Outcome.OK else outcome for stem, outcome in answers]
