"""The blocks that KV events have said the pool has, so that each change is published once.

Dynamo and llm-d count the events for a block, so one stored twice would outlive its removal.
"""

import heapq
import itertools
from collections import OrderedDict
from typing import NamedTuple

from vllm_kvpool import runtime

MAX_BLOCKS = 1 << 17  # about 40 MB at most, and all their removals fit in one batch of events

Block = tuple[int, bytes | int]  # its KV cache group, and its hash in events


class Entry(NamedTuple):
    tiers: int = 0  # a bit for each tier that has the block
    seen_at: float = 0.0  # when a job last told of it
    expires_ms: int | None = None


class Announced:
    def __init__(self) -> None:
        self.entries: OrderedDict[Block, Entry] = OrderedDict()  # the latest is last
        self._expiries: list[tuple[int, int, Block]] = []  # a heap, with outdated items too
        self._turns = itertools.count()

    def get(self, block: Block) -> Entry:
        return self.entries.get(block) or Entry()

    def put(self, block: Block, entry: Entry) -> None:
        before = self.entries.pop(block, None) or Entry()
        if entry.tiers:
            self.entries[block] = entry
            if entry.expires_ms and entry.expires_ms != before.expires_ms:
                heapq.heappush(self._expiries, (entry.expires_ms, next(self._turns), block))

    def take_due(self) -> list[Block]:
        """Those to withdraw now: they have expired, or there is no room to remember them. So a
        router never counts on a block whose removal could not be published."""
        due = list(itertools.islice(self.entries, max(0, len(self.entries) - MAX_BLOCKS)))
        heap = self._expiries
        while heap and (len(heap) > MAX_BLOCKS or heap[0][0] <= runtime.wall_ms()):
            expires_ms, _, block = heapq.heappop(heap)
            if self.get(block).expires_ms == expires_ms:
                due.append(block)
        return due
