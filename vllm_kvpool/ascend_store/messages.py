"""All that passes between the scheduler side and the workers.

A `Plan` goes out with each engine step, and a `Report` comes back with it. A `Query` and its
`Answer` travel over the lookup socket, so that a lookup need not wait for a step.
"""

from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import NamedTuple

import msgspec
from vllm.distributed.kv_transfer.kv_connector.v1.base import (
    KVConnectorMetadata,
    KVConnectorWorkerMetadata,
)

from vllm_kvpool.format.keys import BlockHash, KeySpace
from vllm_kvpool.host.tensors.band import Band
from vllm_kvpool.host.weights.named import Weights, WeightsCheck
from vllm_kvpool.store.guarded.breaker import StoreState
from vllm_kvpool.store.jobs import LoadJob, RemoveJob, Result, SaveJob
from vllm_kvpool.store.notes import Notes, StoreFacts
from vllm_kvpool.store.retention.terms import Retention
from vllm_kvpool.telemetry.metrics import LookupFailure, Samples

AdapterVote = tuple[int, str | None]  # a job's id, and the digest of its adapter on one rank


class Hello(msgspec.Struct, frozen=True):
    """A worker's first report. Only workers see the tensors, and each only its own stage's."""

    rank: int
    bands: Sequence[Band]
    fingerprint_parts: dict[str, str]  # all from rank 0; from others, those that can differ
    store: StoreFacts = StoreFacts()
    test_key: str = ""  # of the object that it leaves in the store for another rank's self-test


@dataclass
class Plan(KVConnectorMetadata):
    """One step's orders. Every rank reports each job exactly once."""

    lookup_address: str
    key_space: KeySpace = field(default_factory=KeySpace)  # while it is empty, there are no jobs
    loads: list[LoadJob] = field(default_factory=list)
    saves: list[SaveJob] = field(default_factory=list)  # their KV is final once this step has run
    removals: list[RemoveJob] = field(default_factory=list)  # they follow all saves so far
    has_no_running_request: bool = False  # so a worker may wait a moment for a load
    runs_model: bool = False  # the step has tokens to compute
    test_keys: Sequence[str] = ()  # by rank, in one plan, once every rank has connected
    weights_check: WeightsCheck | None = None  # in each plan until every rank has answered
    adapter_votes: Sequence[AdapterVote] = ()  # of all ranks, since the last plan


@dataclass
class Report(KVConnectorWorkerMetadata):
    """What one rank, or all ranks together, have to say in one step."""

    hellos: list[Hello] = field(default_factory=list)
    results: list[Result] = field(default_factory=list)
    store_states: dict[int, StoreState] = field(default_factory=dict)  # by rank: changed, or DOWN
    samples: list[Samples] = field(default_factory=list)
    weights: dict[int, tuple[int, Weights]] = field(default_factory=dict)  # by rank; a check's id
    weights_were_written: bool = False  # by a call that the engine core has not seen
    adapter_votes: list[AdapterVote] = field(default_factory=list)

    def aggregate(self, other: "Report") -> "Report":
        return Report(
            self.hellos + other.hellos,
            self.results + other.results,
            self.store_states | other.store_states,
            self.samples + other.samples,
            self.weights | other.weights,
            self.weights_were_written or other.weights_were_written,
            self.adapter_votes + other.adapter_votes,
        )


class BandShards(NamedTuple):
    """A band of a KV cache group, and how many objects each block has in that band."""

    band: int
    num_shards: int


class GroupQuery(msgspec.Struct, frozen=True, array_like=True):
    """Blocks of one request in one KV cache group, in order."""

    group: int
    bands: list[BandShards]
    block_size: int
    indexes: list[int]  # each block's position in the request's block table
    hashes: list[BlockHash]
    needs_every_block: bool  # as full attention does, so nothing past a missing block matters


class Query(msgspec.Struct, frozen=True, array_like=True):
    """Asks which of a request's blocks the pool has."""

    id: int
    key_space: KeySpace
    adapter: bytes | None  # an `adapter_reference`
    groups: list[GroupQuery]
    retention: Retention = Retention()  # for the store's optional layers
    is_exact: bool = False  # no block may be taken for present without asking for it


class Answer(msgspec.Struct, frozen=True, array_like=True):
    """Per group, a 1 for each block that has all its objects. Blocks left off are missing."""

    id: int
    present: list[bytes]
    answered_at: float  # on the machine's monotonic clock
    failure: LookupFailure | None = None  # why the search was cut short, if it was
    notes: Notes = msgspec.field(default_factory=Notes)  # from those layers
