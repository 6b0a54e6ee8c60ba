"""Notes which tiers a hit would be loaded from, by what they have told its lookup."""

from collections.abc import Sequence

from vllm_kvpool.ascend_store.messages import GroupQuery
from vllm_kvpool.format.keys import object_key
from vllm_kvpool.store.trail import Trail
from vllm_kvpool.store.view import StoreView


def note(
    view: StoreView, trail: Trail, groups: Sequence[GroupQuery], present: Sequence[bytes]
) -> None:
    """A block's first object stands for it. Of a window or a state, only the end is loaded."""
    notes = view.notes
    for group, flags in zip(groups, present, strict=True):
        rows = [row for row, is_present in enumerate(flags) if is_present]
        rows = rows if group.needs_every_block else rows[-1:]
        band = group.bands[0].band
        keys = [object_key(view.prefix, group.group, band, 0, group.hashes[row]) for row in rows]
        tiers = trail.nearest_tiers(keys, may_expire=notes.has_other_keys)
        notes.tier = max([notes.tier, *tiers[-1:]])
        notes.earlier_tiers = notes.earlier_tiers or [
            ((group.indexes[row] + 1) * group.block_size, tier)
            for row, tier, next_tier in zip(rows, tiers, tiers[1:], strict=False)
            if tier != next_tier
        ]
