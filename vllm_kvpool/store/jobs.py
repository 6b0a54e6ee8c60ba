"""The loads and saves that the scheduler side orders, and how each ends on a rank."""

from collections.abc import Sequence

import msgspec

from vllm_kvpool.format.keys import BlockHash
from vllm_kvpool.store.notes import Notes
from vllm_kvpool.store.retention.terms import Retention
from vllm_kvpool.telemetry.metrics import JobFailure


class GroupBlocks(msgspec.Struct, frozen=True):
    """Some of a request's blocks in one KV cache group, in order."""

    group: int
    indexes: Sequence[int]  # each block's position in the request's block table
    block_ids: Sequence[int]  # each block's number in the KV cache
    hashes: Sequence[BlockHash]


class Job(msgspec.Struct, frozen=True):
    """Blocks of one request to move. Every rank runs the job, for its own share of each block."""

    id: int
    groups: Sequence[GroupBlocks]
    end_token: int  # a block that reaches past this token is a tail
    used_ns: int  # when the request first got blocks, for the store's order of eviction
    adapter: bytes | None = None  # stands for the request's LoRA adapter
    retention: Retention = Retention()  # for the store's optional layers, as is the next
    notes: Notes = msgspec.field(default_factory=Notes)  # of the request's lookup, or of its load
    was_loaded: bool = False  # of a save: its blocks came from the pool

    @property
    def block_ids(self) -> list[int]:
        """The blocks of all groups."""
        return [block_id for blocks in self.groups for block_id in blocks.block_ids]


class LoadJob(Job, frozen=True, kw_only=True):
    """Fills blocks from the pool. vLLM holds them, and its request waits, until ranks report."""

    request_id: str


class SaveJob(Job, frozen=True):
    """Writes blocks to the pool. The scheduler side holds them until every rank reports."""


class RemoveJob(Job, frozen=True):
    """Removes these blocks' objects from the whole store. It uses no block of the KV cache."""


class Result(msgspec.Struct, frozen=True):
    """How a job ended on one rank, which does not touch the job's blocks again."""

    job_id: int
    failure: JobFailure | None = None
    moved_block_ids: frozenset[int] = frozenset()  # loaded whole, or written in any part
    # Of a load: what arrived, and how long that took. Loads that ran at once share their time.
    num_bytes: int = 0
    seconds: float = 0.0
    notes: Notes = msgspec.field(default_factory=Notes)


def first_failure(results: Sequence[Result]) -> JobFailure | None:
    """A job has failed if it has on any rank."""
    return next((result.failure for result in results if result.failure), None)
