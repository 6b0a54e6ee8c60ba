"""What the ranks say of their weights, and how they are asked."""

from collections.abc import Sequence
from typing import NamedTuple

from vllm_kvpool.format.keys import digest

# What the part `weights` starts with, unless it names one checkpoint.
LIVE = "live"  # a digest of the ranks' memory
UNKNOWN = "unknown "  # starts a random value, which stands for what an engine could not read


MIXED = "mixed"  # the ranks have loaded different checkpoints


class Weights(NamedTuple):
    """What some ranks compute with, as the fingerprint's parts `weights` and `draft`."""

    parts: dict[str, str]
    are_as_loaded: bool
    are_private: bool = False  # some rank could not read them, and has made up their name

    @classmethod
    def named_by_digest(cls, live_digest: str, *, are_as_loaded: bool) -> "Weights":
        """For weights that no checkpoint's files name."""
        parts = {"weights": f"{LIVE} {live_digest}"}
        return cls(parts, are_as_loaded, are_private=live_digest.startswith(UNKNOWN))

    @classmethod
    def together(cls, ranks: Sequence["Weights"]) -> "Weights":
        """Only the last pipeline stage has the part `draft`."""
        are_as_loaded = all(each.are_as_loaded for each in ranks)
        are_private = any(each.are_private for each in ranks)
        parts = {name: part for each in ranks for name, part in each.parts.items()}
        if all(each.parts.items() <= parts.items() for each in ranks):
            return cls(parts, are_as_loaded, are_private)
        names = [each.parts["weights"] for each in ranks]
        kind = LIVE if any(name.startswith(LIVE) for name in names) else MIXED
        all_parts = digest([each.parts for each in ranks]).hex()[:32]
        return cls({"weights": f"{kind} {all_parts}"}, are_as_loaded, are_private)


class WeightsCheck(NamedTuple):
    """Asks each rank which weights it has."""

    id: int
    num_calls: int  # to the workers so far, of those that may write weights


FIRST_CHECK = WeightsCheck(id=0, num_calls=0)  # is for those that it has loaded
