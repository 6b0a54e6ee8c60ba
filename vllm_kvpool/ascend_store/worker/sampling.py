"""Finds a request's blocks in a distant store by asking for a few of them, in a few rounds.

Blocks are saved and evicted in long runs, so one between two that are present is taken to be
present. Where that is wrong the load fails, and what the engine then computes fills the hole.
"""

import time
from bisect import bisect_left
from collections.abc import Generator, Sequence
from typing import NamedTuple

from vllm_kvpool.ascend_store.messages import GroupQuery
from vllm_kvpool.backends.base import Outcome
from vllm_kvpool.format.keys import object_key
from vllm_kvpool.metrics import LookupFailure
from vllm_kvpool.transfer.naming import Naming

MAX_ROUNDS = 12  # of one lookup. What is not found by then is missing
ROUND_KEYS = 128  # what a store can be asked in the time of one round trip
MIN_ROUND_BLOCKS = 3
MAX_ROUND_BLOCKS = 12  # more would save a round at most, and cost many more keys


class _Question(NamedTuple):
    """Whether the store has a block."""

    group: GroupQuery
    position: int  # in the group's query
    is_whole: bool  # else the block's first object stands for it

    def keys(self, prefix: str) -> list[str]:
        group, block_hash = self.group.group, self.group.hashes[self.position]
        objects = [(band, shard) for band, count in self.group.bands for shard in range(count)]
        asked = objects if self.is_whole else objects[:1]
        return [object_key(prefix, group, band, shard, block_hash) for band, shard in asked]


_Flagged = tuple[GroupQuery, bytearray]  # with a 1 for each block that is present
# Yields each round's questions, and is sent their answers.
_Search = Generator[list[_Question], list[bool], None]


class SampledLookup:
    """One lookup, whose public attributes are those of `Presence`."""

    def __init__(self, naming: Naming, deadline: float, min_life_s: float) -> None:
        self.failure: LookupFailure | None = None
        self.has_other_keys = False
        self.ends_at_expired = False
        self._store = naming.store
        self._naming = naming
        self._deadline = deadline
        self._min_life_s = min_life_s
        self._rounds_left = MAX_ROUNDS
        self._asks_for_copies = False  # which costs more, so only where other objects end

    def find(self, groups: Sequence[GroupQuery]) -> list[bytes]:
        flagged = [(group, bytearray(len(group.hashes))) for group in groups]
        whole = [(group, flags) for group, flags in flagged if group.needs_every_block]
        windows = [(group, flags) for group, flags in flagged if not group.needs_every_block]
        self._search(whole)
        if self._naming.may_have_copies:
            self._asks_for_copies = True
            self._search(whole)
            self._asks_for_copies = self.has_other_keys or not whole
        gaps = [g.indexes[flags.index(0)] * g.block_size for g, flags in whole if 0 in flags]
        for group, flags in windows if gaps else ():  # no hit can reach past a gap
            del flags[bisect_left(group.indexes, min(gaps) // group.block_size) :]
        self._search(windows)
        return [bytes(flags) for _, flags in flagged]

    def _search(self, flagged: Sequence[_Flagged]) -> None:
        """Set the flags of more blocks. The groups share their rounds."""
        flagged = [(group, flags) for group, flags in flagged if 0 in flags]
        searches = [self._plan(group, flags, len(flagged)) for group, flags in flagged]
        asking = {search: next(search) for search in searches}
        while asking and self._rounds_left:
            self._rounds_left -= 1
            answers = self._ask([question for asked in asking.values() for question in asked])
            if answers is None:
                self._rounds_left = 0
                return
            for search, asked in list(asking.items()):
                own, answers = answers[: len(asked)], answers[len(asked) :]
                try:
                    asking[search] = search.send(own)
                except StopIteration:
                    del asking[search]

    def _plan(self, group: GroupQuery, flags: bytearray, num_groups: int) -> _Search:
        num_keys = max(1, ROUND_KEYS // (num_groups * self._naming.num_prefixes))
        num_blocks = num_keys // sum(num_shards for _, num_shards in group.bands)
        width = max(MIN_ROUND_BLOCKS, min(num_blocks, MAX_ROUND_BLOCKS))
        if group.needs_every_block:
            return _mark_run(group, flags, range(flags.index(0), len(flags)), width)
        return _mark_last_run(group, flags, width, reach=num_keys)

    def _ask(self, questions: list[_Question]) -> list[bool] | None:
        """One round. None if the store did not answer."""
        if not self._store.admits("exists"):
            self.failure = "breaker"
            return None
        blocks = [question.keys(self._naming.prefix) for question in questions]
        keys = [key for block in blocks for key in block]
        stems = keys if self._asks_for_copies else []
        call = self._store.exists(keys)  # which runs beside the next one
        copies = self._naming.find_copies(stems, self._deadline, self._min_life_s)
        found = dict(zip(keys, call.wait(self._deadline), strict=True))
        if copies is None or set(found.values()) <= {Outcome.FAILED, Outcome.ABANDONED}:
            self.failure = "timeout" if time.monotonic() >= self._deadline else "store"
            return None
        answers = []
        for block in blocks:
            lacking = {key for key in block if found[key] is not Outcome.OK}
            is_present = lacking <= copies.live.keys()
            if is_present:
                self.has_other_keys |= bool(lacking)
            elif any(found[key] is Outcome.DAMAGED for key in block):
                self.failure = "unreadable"
            else:
                self.ends_at_expired |= any(map(copies.is_too_old, lacking))
            answers.append(is_present)
        return answers


def _mark_run(group: GroupQuery, flags: bytearray, positions: range, width: int) -> _Search:
    """Mark `positions` up to the first block that is absent. A miss costs one question."""
    start, end = 0, len(positions)  # the blocks that are still in doubt
    samples = [0]
    while start < end:
        answers = yield [_Question(group, positions[sample], True) for sample in samples]
        for sample, is_present in zip(samples, answers, strict=True):
            if not is_present:
                end = sample
                break
            for position in positions[start : sample + 1]:
                flags[position] = 1
            start = sample + 1
        count = min(width, end - start)
        if end == len(positions):  # the last block is among them, so a whole run is known at once
            samples = [start + (end - start) * (i + 1) // count - 1 for i in range(count)]
        else:
            samples = [start + (end - start) * (i + 1) // (count + 1) for i in range(count)]


def _mark_last_run(group: GroupQuery, flags: bytearray, width: int, reach: int) -> _Search:
    """Mark the run that ends last: a hit needs only a window's last blocks, or one state.

    States are stored only here and there, so each block is tried, `reach` in a round.
    """
    left = range(len(flags) - 1, -1, -1)
    count = 1
    while left:
        answers = yield [_Question(group, position, False) for position in left[:count]]
        if True in answers:
            left = left[answers.index(True) :]
            yield from _mark_run(group, flags, left, width)
            if flags[left[0]]:
                return
            count = 1  # the block lacks another of its objects
        left, count = left[count:], reach
