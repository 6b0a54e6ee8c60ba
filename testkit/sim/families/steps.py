"""Which pages a step reads and writes in each kind of group."""

import math

from vllm.v1.core import single_type_kv_cache_manager as managers

from testkit.sim.engine.batch import Batch
from testkit.sim.families.pages import Access, Page

NULL_BLOCK = 0


class PagedBatch(Batch):
    def __init__(self, engine, groups):
        """`groups` are the host's own."""
        super().__init__(engine, groups)
        self._dcp_size = engine.config.parallel_config.decode_context_parallel_size
        specs = [spec for group in groups for spec in group.distinct_specs]
        self._row_tokens = math.lcm(*(max(1, spec.tokens_per_state) for spec in specs))
        self._replay_tokens = max(group.prefix_replay_tokens for group in groups)

    def _new_work(self):
        return [[] for _ in self.groups]

    def _freeze(self, work): ...

    def _add_work(self, row, step, work):
        if row.fresh:
            # After a hit, a replay computes the last tokens again, for its window alone.
            row.first_token = step.start
            row.hit_end = step.start and step.start + self._replay_tokens
        for group, table, accesses in zip(self.groups, row.tables, work, strict=True):
            size = group.block_size * (self._dcp_size if group.dcp_sharded else 1)
            if issubclass(group.manager_cls, managers.MambaManager):
                reads, writes = self._recurrent(row, table, size, step)
            elif issubclass(group.manager_cls, managers.CircularBufferManager):
                reads, writes = self._ring(row, table, step)
            else:
                reads, writes = self._attention(row, table, size, step, group)
            accesses.append(Access(row.name, row.states, reads, writes))

    def _attention(self, row, table, size, step, group):
        start = max(step.start, row.hit_end) if group.prefix_cacheable else step.start
        first = 0 if group.prefix_cacheable else row.first_token
        if reach := group.sliding_window_reach:
            first = max(first, start - reach)
        if issubclass(group.manager_cls, managers.DFlashSlidingWindowManager):
            first = max(0, row.known - reach) if step.end >= row.known else start
        reads = [
            Page(table[index], min(start, (index + 1) * size) - 1)
            for index in range(first // size, -(-start // size) if first < start else 0)
        ]
        # A hit on a whole prompt has the last token's row too, which a plain layer writes again.
        if reads and row.fresh and start % size and self._row_tokens == 1:
            reads[-1] = reads[-1]._replace(or_token=start)
        writes = [
            Page(table[index], min(step.good, (index + 1) * size) - 1)
            if index * size < step.good
            else Page(table[index], None)
            for index in range(start // size, -(-step.end // size) if start < step.end else 0)
            if table[index] != NULL_BLOCK
        ]
        return reads, writes

    def _ring(self, row, table, step):
        """It holds the tokens of the row that is not yet complete."""
        start = max(step.start, row.hit_end)
        reads = [Page(table[0], start - 1)] if start % self._row_tokens else []
        return reads, [Page(table[0], step.good - 1)]

    def _recurrent(self, row, table, size, step):
        """With no speculation, a step goes on from the last state and leaves one of its own."""
        assert step.certain == step.end
        reads = [Page(table[(step.start - 1) // size], step.start - 1)] if step.start else []
        return reads, [Page(table[(step.end - 1) // size], step.end - 1)]
