"""All that passes between the scheduler side and the workers.

A `Plan` goes out with each engine step, and a `Report` comes back with it. A `Query` and its
`Answer` travel over the lookup socket, so that a lookup need not wait for a step.
"""

from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import msgspec
from vllm.distributed.kv_transfer.kv_connector.v1.base import (
    KVConnectorMetadata,
    KVConnectorWorkerMetadata,
)

from vllm_kvpool.format.keys import BlockHash, OlderFingerprint, digest, text_bytes
from vllm_kvpool.metrics import LookupFailure, Samples
from vllm_kvpool.transfer.breaker import StoreState
from vllm_kvpool.transfer.identity.evidence import Reading, Suspicion
from vllm_kvpool.transfer.jobs import LoadJob, Result, SaveJob

# What the part `weights` starts with, unless it names one checkpoint.
LIVE = "live"  # a digest of the ranks' memory
MIXED = "mixed"  # the ranks have loaded different checkpoints


def adapter_reference(lora_request: Any) -> bytes:
    """How jobs and queries name a LoRA adapter. Only the worker knows its content."""
    name, path = text_bytes(lora_request.lora_name), text_bytes(lora_request.lora_path)
    return digest(name, str(lora_request.lora_int_id), path, lora_request.is_3d_lora_weight)


AdapterVote = tuple[int, str | None]  # a job's id, and the digest of its adapter on one rank


class Band(msgspec.Struct, frozen=True, order=True):
    """Describes the objects of one KV cache group in one band of layers.

    Every rank that holds the band describes it alike.
    """

    group: int
    band: int
    num_shards: int
    layers_digest: str  # of each layer's place and byte order
    formats: tuple[str, ...]  # the distinct byte orders, readable in the log
    allows_tails: bool  # whether part of a block can be cut out
    opaque: bool = False  # whether the order of some layer's bytes is not known
    cut: str = ""  # how context parallelism divides the bytes among the shards, if it does


class Hello(msgspec.Struct, frozen=True):
    """A worker's first report. Only workers see the tensors, and each only its own stage's."""

    rank: int
    bands: Sequence[Band]
    fingerprint_parts: dict[str, str]  # all from rank 0; from others, those that can differ
    older_parts: Sequence[dict[str, str]] = ()  # for `migrate_from`
    keeps_expiry: bool = False  # whether its store takes objects with a time to live
    test_key: str = ""  # of the object that it leaves in the store for another rank's self-test


class Weights(NamedTuple):
    """What some ranks compute with, as the fingerprint's parts `weights` and `draft`."""

    parts: dict[str, str]
    are_as_loaded: bool

    @classmethod
    def named_by_digest(cls, live_digest: str, *, are_as_loaded: bool) -> "Weights":
        """For weights that no checkpoint's files name."""
        return cls({"weights": f"{LIVE} {live_digest}"}, are_as_loaded)

    @classmethod
    def together(cls, ranks: Sequence["Weights"]) -> "Weights":
        """Only the last pipeline stage has the part `draft`."""
        are_as_loaded = all(each.are_as_loaded for each in ranks)
        parts = {name: part for each in ranks for name, part in each.parts.items()}
        if all(each.parts.items() <= parts.items() for each in ranks):
            return cls(parts, are_as_loaded)
        names = [each.parts["weights"] for each in ranks]
        kind = LIVE if any(name.startswith(LIVE) for name in names) else MIXED
        all_parts = digest([each.parts for each in ranks]).hex()[:32]
        return cls({"weights": f"{kind} {all_parts}"}, are_as_loaded)


class WeightsCheck(NamedTuple):
    """Asks each rank which weights it has."""

    id: int
    num_calls: int  # to the workers so far, of those that may write weights


FIRST_CHECK = WeightsCheck(id=0, num_calls=0)  # is for those that it has loaded


class SparseRow(NamedTuple):
    """A request that computes one token in this step, and attends to only part of its prompt."""

    num_prompt_tokens: int
    num_tokens: int  # with that one
    num_preemptions: int


class SparseStep(NamedTuple):
    rows: dict[str, SparseRow]  # by request id
    ended_request_ids: list[str]  # since the last step


@dataclass
class Plan(KVConnectorMetadata):
    """One step's orders. Every rank reports each job exactly once."""

    lookup_address: str
    fingerprint: str = ""  # empty, and no jobs, until every worker has named its weights
    loads: list[LoadJob] = field(default_factory=list)
    saves: list[SaveJob] = field(default_factory=list)  # their KV is final once this step has run
    engine_is_idle: bool = False  # no request is running, so a worker may wait a moment for a load
    older_fingerprints: Sequence[OlderFingerprint] = ()  # for `migrate_from`
    runs_model: bool = False  # the step has tokens to compute
    test_keys: Sequence[str] = ()  # by rank, in one plan, once every rank has connected
    weights_check: WeightsCheck | None = None  # in each plan until every rank has answered
    adapter_votes: Sequence[AdapterVote] = ()  # of all ranks, since the last plan
    sparse: SparseStep | None = None  # on an engine with `sparse_decode`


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
    fingerprint: str
    adapter: bytes | None  # an `adapter_reference`
    groups: list[GroupQuery]
    older_fingerprints: tuple[OlderFingerprint, ...] = ()
    salt_tag: str = ""
    names_pool: bool = False  # a prefiller wants its stores' identities, for its hint
    suspicion: Suspicion | None = None  # a decoder asks whether its prefiller has other stores
    is_exact: bool = False  # no block may be taken for present without asking for it
    min_life_s: float = 0.0  # a block that expires sooner counts as expired
    asks_if_erased: bool = False  # only that, of the salt, and for the engine's own prefix cache


class Answer(msgspec.Struct, frozen=True, array_like=True):
    """Per group, a 1 for each block that has all its objects. Blocks left off are missing."""

    id: int
    present: list[bytes]
    answered_at: float  # on the machine's monotonic clock
    failure: LookupFailure | None = None  # why the search was cut short, if it was
    has_other_keys: bool = False  # some blocks expire, or have older keys
    ends_at_expired: bool = False  # a block that the hit lacks is there, and has expired
    reading: Reading | None = None  # for `Query.names_pool`
    pools_differ: bool = False  # `Query.suspicion` is proved
    lacks_tier: bool = False  # a tier is down, and may have what the others lack
    erased_ms: int = 0  # for `Query.asks_if_erased`, when that last was; 0 for never
