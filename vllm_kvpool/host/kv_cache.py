"""The engine's KV cache, as the scheduler side reads it."""

import math
from collections.abc import Sequence
from typing import Any

from vllm_kvpool.host.facts import CacheGroup, class_names
from vllm_kvpool.sizes import cdiv

# A step copies the state to a new block, and the old one is freed only a step later.
MAX_RECURRENT_GROWTH_BLOCKS = 2
_MANY_BOUNDARIES = 1 << 24  # more than any window spans


class KVCache:
    """A view of vLLM's `KVCacheManager`: its groups, their block sizes and the block tables."""

    def __init__(self, manager: Any, groups: Sequence[CacheGroup]) -> None:
        """`groups` are all of the engine's."""
        self.manager = manager
        self.block_pool = manager.block_pool
        self.event_metadata = getattr(manager, "kv_cache_event_metadata", ())  # by group
        self.all_groups = groups  # by number
        self.groups = [group for group in groups if group.pooled]  # those that the pool keeps
        self._managers = manager.coordinator.single_type_managers
        self._max_growth_blocks = list(map(_max_growth_blocks, groups, self._managers))

        self.recurrent = any(group.recurrent for group in groups)
        # A state cannot step back, nor can the engine go on inside a row or without its ring.
        self.resumes_only_at_boundaries = any(
            group.recurrent or group.compressed or not group.pooled for group in groups
        )
        # The tokens that the engine computes again at the end of each hit, to rebuild a window.
        self.num_replay_tokens = max(group.num_replay_tokens for group in groups)
        # Every group has a block boundary at each multiple of this, and hits end there.
        self.alignment = math.lcm(*(group.block_size for group in self.groups))
        self._skipping_numbers = {
            group.number for group in self.groups if self._skips_blocks(group)
        }
        # The windows beside compressed KV have blocks of as few as two tokens, which are too many
        # to hash. Other engines must hash as they always have, or their keys would change.
        unhashed = self.short_windows if any(group.compressed for group in groups) else []
        block_sizes = [group.block_size for group in self.groups if group not in unhashed]
        self.hash_block_size = math.gcd(self.alignment, *block_sizes)  # the tokens in one link

    @property
    def has_states_between_boundaries(self) -> bool:
        return any(group.recurrent and group.block_size < self.alignment for group in self.groups)

    @property
    def short_windows(self) -> list[CacheGroup]:
        """The windowed groups that free blocks on their way from one boundary to the next."""
        return [g for g in self.groups if g.number in self._skipping_numbers and not g.recurrent]

    def align_down(self, num_tokens: int) -> int:
        return num_tokens - num_tokens % self.alignment

    def align_up(self, num_tokens: int) -> int:
        return num_tokens + -num_tokens % self.alignment

    def block_table(self, group: CacheGroup, request_id: str) -> Sequence[Any]:
        """vLLM's live table. A block that has left a sliding window is the null block there."""
        table: Sequence[Any] = self._managers[group.number].req_to_blocks.get(request_id, ())
        return table

    def first_needed_token(self, group: CacheGroup, num_hit_tokens: int, num_tokens: int) -> int:
        """From where on a request of `num_tokens` needs the group's KV, to go on from its hit."""
        return self._num_skipped_tokens(group, num_tokens if group.read_at_end else num_hit_tokens)

    def usable_blocks(self, group: CacheGroup, start_token: int, end_token: int) -> Sequence[int]:
        """The indexes of the blocks in this range that a hit needs, if it ends on a boundary or at
        `end_token`. For a short window those are few."""
        size = group.block_size
        if group.number not in self._skipping_numbers:
            return range(start_token // size, cdiv(end_token, size))
        # A hit on a whole prompt stops one token short, where the engine can go on from there.
        margin = 0 if self.resumes_only_at_boundaries else 1
        first_boundary = self.align_down(start_token) + self.alignment
        indexes: list[int] = []
        for hit_end in (*range(first_boundary, end_token, self.alignment), end_token):
            first_token = max(start_token, self._num_skipped_tokens(group, hit_end - margin))
            indexes += range(first_token // size, cdiv(hit_end, size))
            start_token = hit_end
        return indexes

    def free_unneeded_blocks(self, request_id: str, num_tokens: int) -> None:
        """Before a load. vLLM backs a drafter's window at the end of the hit, although the request
        reads only the one at its own end. It would take the unfilled blocks for cached ones."""
        for group in self.groups:
            if group.read_at_end:
                self._managers[group.number].remove_skipped_blocks(request_id, num_tokens)

    def num_blocks_to_grow(self, num_tokens: int, end_token: int) -> int:
        """At most how many more blocks a request holds on its way from `num_tokens` on."""
        total = 0
        for group, max_blocks in zip(self.all_groups, self._max_growth_blocks, strict=True):
            num_blocks = cdiv(end_token, group.block_size) - cdiv(num_tokens, group.block_size)
            total += max(0, num_blocks if max_blocks is None else min(num_blocks, max_blocks))
        return total

    def _num_skipped_tokens(self, group: CacheGroup, num_computed_tokens: int) -> int:
        return int(self._managers[group.number].get_num_skipped_tokens(num_computed_tokens))

    def _skips_blocks(self, group: CacheGroup) -> bool:
        """Whether some of the blocks between two boundaries are of use to no hit."""
        if group.read_at_end or group.block_size == self.alignment:
            return False
        last_boundary = _MANY_BOUNDARIES * self.alignment
        num_skipped_tokens = self._num_skipped_tokens(group, last_boundary + self.alignment)
        return num_skipped_tokens >= last_boundary + group.block_size


def _max_growth_blocks(group: CacheGroup, manager: Any) -> int | None:
    """None for full attention. The other kinds of group free old blocks as they take new ones."""
    if group.recurrent:
        return MAX_RECURRENT_GROWTH_BLOCKS
    if "CircularBuffer" in class_names(type(manager)):  # a ring is among a request's first blocks
        return 0
    before_035 = getattr(manager, "_max_admission_blocks_per_request", None)
    return getattr(manager, "max_admission_blocks_per_request", before_035)
