"""What a step reads and writes, worked out from the scheduler's output."""

from dataclasses import dataclass, field
from typing import NamedTuple

import numpy as np

from testkit.sim.model import DRAFTS

WRONG_TOKEN = 999
GARBAGE = 0xBAD0BAD


@dataclass
class Row:
    """What the workers know of a running request."""

    name: str
    states: list[int]
    tokens: tuple[int, ...]  # all that it will ever have
    known: int  # tokens sampled so far, and the prompt
    computed: int
    tables: list[list[int]]
    state_at: int  # the index of the block that holds the recurrent state
    accepted: int = 0  # drafts, whose states lie in the blocks after `state_at`
    fresh: bool = True
    spoiled: bool = False
    first_token: int = 0  # that it computed after it was admitted
    hit_end: int = 0  # past `first_token` if the engine replays the end of a hit


class Step(NamedTuple):
    """One request's tokens in a step, as the ends of three ranges from `start` on."""

    start: int
    certain: int  # the tokens that are not drafts
    good: int  # and the drafts that will be accepted
    end: int


@dataclass
class Slots:
    """Tokens in KV memory, and the state that each one's KV derives from."""

    blocks: list[int] = field(default_factory=list)
    offsets: list[int] = field(default_factory=list)
    states: list[int] = field(default_factory=list)
    owners: list[tuple[str, int]] = field(default_factory=list)

    def add(self, name, table, size, positions, states):
        self.blocks += [table[position // size] for position in positions]
        self.offsets += [position % size for position in positions]
        self.states += states
        self.owners += [(name, position) for position in positions]

    def freeze(self):
        self.blocks, self.offsets = np.array(self.blocks, int), np.array(self.offsets, int)
        self.states = np.array(self.states, np.uint32)[:, None, None, None]


class Attention(NamedTuple):
    writes: Slots
    reads: Slots


class Recurrence(NamedTuple):
    """One request's step: copy, read, write, copy. A copy is a list of (from, to) blocks."""

    owner: tuple[str, int]
    before: list[tuple[int, int]]
    reads: list[tuple[int, int]]  # block, state
    writes: list[tuple[int, int]]
    after: list[tuple[int, int]]


class Batch:
    """Follows the scheduler's output as a model runner does, and plans each step for all ranks."""

    def __init__(self, engine, groups):
        self.engine, self.model = engine, engine.model
        self.groups = groups  # the layers of each
        self.rows = {}
        self.drafts = {}

    def plan(self, scheduled):
        """Returns the work for each (group, whether it is the draft's), and the sampled tokens."""
        self._update(scheduled)
        if not scheduled.num_scheduled_tokens:
            return {}, []
        work = self._new_work()
        self.drafts = {}
        sampled = [
            self._advance(
                self.rows[name], count, scheduled.scheduled_spec_decode_tokens.get(name, ()), work
            )
            for name, count in scheduled.num_scheduled_tokens.items()
        ]
        self._freeze(work)
        return work, sampled

    def _new_work(self):
        return {
            (group, layer.draft): [] if layer.kind == "recurrent" else Attention(Slots(), Slots())
            for group, layers in enumerate(self.groups)
            for layer in layers
        }

    def _freeze(self, work):
        for part in work.values():
            if isinstance(part, Attention):
                part.writes.freeze()
                part.reads.freeze()

    def _update(self, scheduled):
        for name in scheduled.finished_req_ids:
            self.rows.pop(name, None)
        for new in scheduled.scheduled_new_reqs:
            self._admit(new.req_id, new.num_computed_tokens, new.block_ids)
        old = scheduled.scheduled_cached_reqs
        for name, computed, added in zip(
            old.req_ids, old.num_computed_tokens, old.new_block_ids, strict=True
        ):
            if name in getattr(old, "resumed_req_ids", ()):
                self._admit(name, computed, added)
                continue
            if self.rows[name].spoiled:  # the scheduler has taken the step back
                self._admit(name, computed, self.rows[name].tables)
            if added:
                for table, blocks in zip(self.rows[name].tables, added, strict=True):
                    table += blocks

    def _admit(self, name, computed, tables):
        reply = self.engine.replies[name]
        if reply.cached is None:
            reply.cached = computed
        self.rows[name] = Row(
            name,
            reply.states,
            reply.ask.prompt + reply.ask.answer(),
            known=reply.request.num_tokens,
            computed=computed,
            tables=[list(table) for table in tables],
            state_at=(computed - 1) // self.model.block,
            # The request whose load fails computes garbage, as does any that shares its blocks.
            spoiled=not self.engine.bad_blocks.isdisjoint(tables[0]),
        )

    def _advance(self, row, count, drafts, work):
        random = self.engine.random
        start, end = row.computed, row.computed + count
        certain = end - len(drafts)
        if drafts and drafts[0] < 0:  # placeholders for drafts that only the worker has, or padding
            accepted = 0 if row.fresh else random.randint(0, len(drafts))
        else:
            accepted = [*drafts, WRONG_TOKEN].index(WRONG_TOKEN)
        good = certain + accepted
        self._add_work(row, Step(start, certain, good, end), work)
        row.computed, row.fresh = good, False
        if certain < row.known:
            return []
        row.known = good + 1
        right = random.randint(0, DRAFTS)
        guesses = [*row.tokens[row.known : row.known + right], *[WRONG_TOKEN] * DRAFTS]
        self.drafts[row.name] = guesses[:DRAFTS]
        return list(row.tokens[certain : good + 1])

    def _add_work(self, row, step, work):
        start, certain, good, end = step
        for (group, draft), part in work.items():
            layer, table = self.groups[group][0], row.tables[group]
            if layer.kind == "recurrent":
                part.append(self._recur(row, table, start, certain, good, end))
                continue
            size, states = layer.block, row.states[draft:]
            if row.spoiled:
                part.writes.add(row.name, table, size, range(start, end), [GARBAGE] * (end - start))
                continue
            last = min(end + draft * (DRAFTS - 1), len(table) * size)
            written = states[start:good] + [GARBAGE] * (last - good)
            part.writes.add(row.name, table, size, range(start, last), written)
            first = max(0, start - self.model.window + 1) if layer.kind == "sliding" else 0
            read = [p for p in range(first, good) if not (draft and self.engine.blurs(p))]
            part.reads.add(row.name, table, size, read, [states[position] for position in read])

    def _recur(self, row, table, start, certain, good, end):
        """vLLM's `preprocess_mamba`, the layer, and `postprocess_mamba`, in align mode."""
        size = self.model.block
        at, before, after = (end - 1) // size, [], []
        if row.state_at not in (-1, at):
            before, row.accepted = [(table[row.state_at + row.accepted], table[at])], 0
        reads = [(table[at + row.accepted], row.states[start - 1])] if start else []
        states = row.states[certain - 1 : good] + [GARBAGE] * (end - good)
        writes = [(table[at + i], state) for i, state in enumerate(states)]
        row.state_at, row.accepted = at, good - certain
        edge = good // size * size
        if self.model.speculation and edge >= certain:
            after = [(table[at + edge - certain], table[edge // size - 1])]
            if edge // size - 1 == at:
                row.accepted = 0
        return Recurrence((row.name, start - 1), before, reads, writes, after)
