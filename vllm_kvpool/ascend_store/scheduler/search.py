"""Which blocks of one request to ask the pool for, and the longest hit that the answers allow."""

from bisect import bisect_left
from collections.abc import Mapping, Sequence
from typing import NamedTuple

from vllm_kvpool.ascend_store.messages import BandShards, GroupQuery
from vllm_kvpool.format.keys import HashChain
from vllm_kvpool.host.facts import CacheGroup
from vllm_kvpool.host.kv_cache import KVCache
from vllm_kvpool.sizes import cdiv


class _UsableBlocks(NamedTuple):
    """The blocks of one group that some hit of the request could need."""

    group: CacheGroup
    indexes: Sequence[int]  # in the request's block table
    present: bytearray  # a 1 for each of them that the pool is known to have


class PrefixSearch:
    """What is known so far of which blocks of one request the pool has. It keeps no time.

    The request's objects cover tokens `[0, end_token)`. A hit is at most `max_hit_tokens` of them,
    because the engine computes the last of its `num_tokens` even where that KV was loaded.
    """

    def __init__(self, cache: KVCache, chain: HashChain, end_token: int, num_tokens: int) -> None:
        self.end_token = end_token
        self.max_hit_tokens = min(end_token, num_tokens - 1)
        self._num_request_tokens = num_tokens
        self._cache = cache
        self._chain = chain
        self._blocks = {group.number: self._usable_blocks(group) for group in cache.groups}
        self._last_queries: list[GroupQuery] = []

    def _usable_blocks(self, group: CacheGroup) -> _UsableBlocks:
        indexes = self._cache.usable_blocks(group, self._first_needed(group, 0), self.end_token)
        indexes = indexes[: bisect_left(indexes, cdiv(self.max_hit_tokens, group.block_size))]
        return _UsableBlocks(group, indexes, bytearray(len(indexes)))

    def next_queries(
        self, num_local_tokens: int, bands: Mapping[int, list[BandShards]]
    ) -> list[GroupQuery]:
        """Asks for each group's blocks past the engine's own hit."""
        self._last_queries = []
        for group, indexes, _ in self._blocks.values():
            first = bisect_left(indexes, num_local_tokens // group.block_size)
            self._last_queries.append(
                GroupQuery(
                    group.number,
                    bands[group.number],
                    group.block_size,
                    list(indexes[first:]),
                    self._chain.select(group.block_size, indexes[first:], self.end_token),
                    needs_every_block=not self._first_needed(group, self.max_hit_tokens),
                )
            )
        return self._last_queries

    def learn(self, answer: list[bytes]) -> None:
        """Take in the answer to `next_queries`."""
        for query, flags in zip(self._last_queries, answer, strict=False):
            num_blocks = len(query.hashes)
            present = self._blocks[query.group].present
            present[len(present) - num_blocks :] = flags[:num_blocks].ljust(num_blocks, b"\0")

    def forget(self) -> None:
        """Take every block for missing."""
        for blocks in self._blocks.values():
            blocks.present[:] = bytes(len(blocks.present))

    def missing_blocks(self, group: CacheGroup, from_token: int) -> list[int]:
        """The indexes of those that the pool is not known to have, from this token on."""
        _, indexes, present = self._blocks[group.number]
        first = bisect_left(indexes, from_token // group.block_size)
        return [indexes[row] for row in range(first, len(indexes)) if not present[row]]

    def usable_tokens(self, num_stored_tokens: int) -> int:
        """The hit if the pool had the objects of a prompt that is this request's first tokens.

        That prompt's tail is of use only if this request's objects end at the same token.
        """
        if num_stored_tokens != self.end_token:
            num_stored_tokens = self._cache.align_down(min(num_stored_tokens, self.end_token))
        return min(num_stored_tokens, self.max_hit_tokens)

    def longest_hit(self, num_local_tokens: int, at_most: int | None = None) -> int:
        """The longest prefix, in tokens, that the engine's own cache and the pool can restore.

        Full attention needs every block of the prefix, a sliding window its last blocks, and a
        recurrent group the state at its end.
        """
        num_tokens = self.max_hit_tokens
        if at_most is not None and at_most < num_tokens:
            num_tokens = self._cache.align_down(at_most)
        while num_tokens > num_local_tokens:
            gap_token = self._first_gap(num_local_tokens, num_tokens)
            if gap_token is None:
                return num_tokens
            # A shorter prefix that ends in the gap or past it needs the gap too.
            num_tokens = self._cache.align_down(gap_token)
        return num_local_tokens

    def shortest_hit(self, num_local_tokens: int, at_least: int) -> int:
        """The first boundary from `at_least` on at which a hit can end, or else the longest hit."""
        longest = self.longest_hit(num_local_tokens)
        for end in range(self._cache.align_up(at_least), longest, self._cache.alignment):
            if self._first_gap(num_local_tokens, end) is None:
                return end
        return longest

    def _first_gap(self, num_local_tokens: int, num_tokens: int) -> int | None:
        """Where the first block starts that a hit of `num_tokens` needs and the pool lacks."""
        gap_tokens = []
        for group, indexes, present in self._blocks.values():
            size = group.block_size
            start_token = max(num_local_tokens, self._first_needed(group, num_tokens))
            first = bisect_left(indexes, start_token // size)
            end = bisect_left(indexes, cdiv(num_tokens, size))
            if (gap := present.find(0, first, end)) >= 0:
                gap_tokens.append(indexes[gap] * size)
        return min(gap_tokens, default=None)

    def _first_needed(self, group: CacheGroup, num_hit_tokens: int) -> int:
        return self._cache.first_needed_token(group, num_hit_tokens, self._num_request_tokens)
