"""Ranks that load the same objects read each once from the folder behind their host's arena."""

import random
import time
from contextlib import ExitStack, closing
from pathlib import Path

import pytest
import torch
from msgspec.structs import replace

from testkit.servers import Arena
from testkit.stores import faulty
from testkit.stores.faulty import BLOCK, HANGS, PREFIX
from testkit.stores.replicas import PLAIN, Link, Replica, random_kv
from testkit.stores.retention import in_an_hour
from testkit.stores.tools import FAILED, FULL, eventually, put
from vllm_kvpool.device.sharding import Seat, place_rank, whole_shard
from vllm_kvpool.format import keys
from vllm_kvpool.format.header import HEADER_BYTES
from vllm_kvpool.store import replicas, tiers
from vllm_kvpool.store.notes import Notes
from vllm_kvpool.store.retention.terms import Retention

RANKS, BLOCKS, WIDTH = 4, 48, 512
BLOCK_BYTES = 2 * BLOCK * WIDTH
IDS = random.Random(0).sample(range(BLOCKS), BLOCKS)
SHORT_S = 3.0  # a wait for a peer, on a busy machine. The timeout is ten times that
each = pytest.mark.parametrize
waits_out_the_grace = pytest.mark.usefixtures("brief_grace")


class Engine(ExitStack):
    """Its folder has one prefix, and its arenas are empty."""

    def __init__(self, folder, *, hosts=1, bands=1, capacity="32MB", saved=PLAIN, **options):
        super().__init__()
        self.job = replace(faulty.job(IDS), used_ns=time.time_ns())
        self.job = replace(self.job, retention=options.pop("retention", Retention()))
        self.folder, self.link = folder, Link(bytes_per_s=20e6)
        self.expected = random_kv(2, BLOCKS, BLOCK, WIDTH)
        with Replica(self.expected.chunk(bands), folder, self.link, None) as writer:
            assert writer.save(self.job, saved).failure is None
            self.keys = writer.folder.keys("put")  # in the order of the prefix, band by band
        self.arenas = [self.enter_context(Arena(capacity)) for _ in range(hosts)]
        self.kv = [torch.zeros_like(self.expected) for _ in range(RANKS)]
        self.ranks = []
        for rank, kv in enumerate(self.kv):
            seat, arena = Seat(rank, RANKS // hosts), self.arenas[rank * hosts // RANKS]
            replica = Replica(kv.chunk(bands), folder, self.link, arena, seat, RANKS, **options)
            self.ranks.append(self.enter_context(replica))

    def load(self, ranks=range(RANKS), prefix=PLAIN):
        """The results. Each block that one names must have the right KV."""
        self.link.num_bytes = 0
        for rank in ranks:
            self.kv[rank].zero_()
        for rank in ranks:
            self.ranks[rank].start_load(self.job, prefix)
        results = [self.ranks[rank].result() for rank in ranks]
        for rank, result in zip(ranks, results, strict=True):
            ids = list(result.moved_block_ids)
            assert torch.equal(self.kv[rank][:, ids], self.expected[:, ids])
            assert (result.failure is None) == (len(ids) == len(self.job.block_ids))
        return results

    def hit(self, *args, **options):
        """Returns the seconds that the slowest rank took."""
        results = self.load(*args, **options)
        assert [result.failure for result in results] == [None] * len(results)
        return max(result.seconds for result in results)

    @property
    def times_read(self):
        return self.link.num_bytes / (BLOCKS * BLOCK_BYTES + len(self.keys) * HEADER_BYTES)

    def file(self, place):
        (path,) = Path(self.folder).rglob(f"*{self.keys[place].rpartition(':')[2]}*.safetensors")
        return path

    def fault(self, tier, operation, fault):
        for rank in self.ranks:
            getattr(rank, tier).faults[operation] = fault


def usable(results):
    """The blocks before the first that a rank lacks."""
    loaded = frozenset.intersection(*(result.moved_block_ids for result in results))
    return next((place for place, block_id in enumerate(IDS) if block_id not in loaded), BLOCKS)


@pytest.fixture(params=["one round", "three rounds"])
def new_engine(request, tmp_path, monkeypatch):
    # On a busy machine, a healthy peer or promotion can lag by more than the real waits.
    monkeypatch.setattr(replicas, "GRACE_S", SHORT_S)
    monkeypatch.setattr(tiers, "PROMOTION_WAIT_S", 30 * tiers.PROMOTION_WAIT_S)
    if request.param == "three rounds":
        monkeypatch.setattr(replicas, "SHARE_BYTES", BLOCKS * BLOCK_BYTES // RANKS // 3)
    with ExitStack() as stack:
        yield lambda **options: stack.enter_context(Engine(tmp_path, **options))


@pytest.fixture
def engine(new_engine):
    return new_engine()


@pytest.fixture
def brief_grace(new_engine, monkeypatch):
    """For a test in which the wait for a peer runs out."""
    monkeypatch.setattr(replicas, "GRACE_S", 0.5)


@each("bands", [1, 2])
def test_a_host_reads_a_prefix_once_and_each_rank_counts_all_of_its_bytes(new_engine, bands):
    engine = new_engine(bands=bands)
    results = engine.load()

    assert usable(results) == BLOCKS and engine.times_read == 1
    for rank, result in zip(engine.ranks, results, strict=True):
        samples = rank.recorder.take()
        assert result.num_bytes == sum(samples["operation_bytes|get"]) == BLOCKS * BLOCK_BYTES
        assert not [series for series in samples if "failures" in series]


@waits_out_the_grace
def test_a_share_goes_in_one_call_for_each_round_and_so_does_that_of_a_dead_peer(engine):
    engine.hit([0, 1, 2])
    for rank in engine.ranks:
        assert len([name for name, _ in rank.folder.calls if name == "get"]) <= 2 * 3


def test_each_of_two_hosts_reads_it_once_and_waits_for_no_rank_of_the_other(new_engine):
    engine = new_engine(hosts=2)
    assert engine.hit() < replicas.GRACE_S
    assert engine.times_read == 2


def test_a_tail_is_shared_too(engine):
    engine.job = faulty.job(IDS[:6], 5 * BLOCK + 3, salt=b"tail")
    engine.expected[:, IDS[5], 3:] = 0
    with Replica([engine.expected], engine.folder, engine.link, None) as writer:
        writer.save(engine.job)
    engine.hit()
    assert sum(len(rank.folder.keys("get")) for rank in engine.ranks) == 6


def test_only_what_the_arena_lacks_is_read(engine):
    engine.hit()
    with closing(engine.arenas[0].backend()) as arena:
        arena.remove(engine.keys[5:10] + engine.keys[41:])
    engine.hit()
    assert engine.times_read == 12 / BLOCKS


def test_a_hit_in_the_arena_costs_one_lookup_more(engine):
    engine.hit()
    rank = engine.ranks[1]
    rank.arena.calls.clear()
    assert engine.hit([1]) < replicas.GRACE_S and engine.times_read == 0
    assert [name for name, _ in rank.arena.calls if name != "touch"] == ["exists"]


def test_an_expiring_prefix_is_read_once_and_keeps_its_expiry(new_engine):
    ends_ms = in_an_hour()
    engine = new_engine(retention=Retention(expires_ms=ends_ms))
    engine.job = replace(engine.job, retention=Retention(), notes=Notes(has_other_keys=True))
    results = engine.load()
    assert usable(results) == BLOCKS and engine.times_read == 1
    assert {result.notes.expires_ms for result in results} == {ends_ms}
    assert sorted(engine.arenas[0].keys()) == sorted(engine.keys)


def test_nobody_waits_for_older_objects_which_are_never_promoted(new_engine):
    engine = new_engine(saved=keys.KeyPrefix(keys.as_older(PREFIX)))
    engine.job = replace(engine.job, notes=Notes(has_other_keys=True))
    prefix = keys.KeyPrefix(PREFIX, [keys.OlderPrefix(PREFIX, "staged")])
    assert engine.hit(prefix=prefix) < replicas.GRACE_S
    assert engine.times_read == RANKS and not engine.arenas[0].keys()


def test_the_arena_evicts_the_prefix_from_its_end(new_engine):
    engine = new_engine(capacity="1MB")
    engine.hit()
    eventually(lambda: all(len(rank.arena.keys("touch")) == BLOCKS for rank in engine.ranks))
    with closing(engine.arenas[0].backend()) as arena:
        put(arena, [f"other-{i}" for i in range(32)], BLOCK_BYTES + HEADER_BYTES)
    left = set(engine.arenas[0].keys()).intersection(engine.keys)
    assert 0 < len(left) < BLOCKS and left == set(engine.keys[: len(left)])


def test_a_store_that_evicts_by_its_last_call_gets_the_whole_prefix_in_one_touch(engine):
    folder = engine.ranks[0].folder
    folder.evicts_by_last_call = True
    engine.hit()
    eventually(lambda: ("touch", engine.keys) in folder.calls)


def test_promotions_wait_for_the_arenas_buffers(new_engine):
    engine = new_engine(staging_bytes=8 * BLOCK_BYTES)
    for rank in engine.ranks:
        rank.arena.before["put"] = lambda *_: time.sleep(0.02)
    engine.hit()
    assert engine.times_read == 1


# Faults.


@waits_out_the_grace
def test_a_dead_peer_costs_one_short_wait_and_its_share_for_each_rank(engine):
    assert engine.hit([0, 1, 3]) < 2.5 * replicas.GRACE_S
    assert 1 <= engine.times_read <= 1.5


@waits_out_the_grace
def test_a_late_peer_finds_the_prefix_in_the_arena(engine):
    assert engine.hit([2]) < SHORT_S and engine.times_read == 1
    eventually(lambda: len(engine.arenas[0].keys()) == BLOCKS)
    engine.hit([0, 1, 3])
    assert engine.times_read == 0


def test_a_wait_for_a_peer_leaves_time_to_read_its_share(new_engine, monkeypatch):
    monkeypatch.setattr(replicas, "GRACE_S", 60)
    new_engine(timeout_s=3).hit([0])


@each("outcome", [FULL, FAILED])
@waits_out_the_grace
def test_an_arena_that_takes_nothing_costs_a_short_wait(engine, outcome):
    engine.fault("arena", "put", lambda _: outcome)
    assert engine.hit() < SHORT_S
    assert engine.times_read == RANKS


@waits_out_the_grace
def test_an_arena_that_does_not_answer_costs_a_short_wait(engine):
    engine.fault("arena", "exists", lambda _: HANGS)
    assert engine.hit() < SHORT_S


@each("gap", [0, 2, 21, BLOCKS - 1])
@each("ranks", [range(RANKS), [1]], ids=["together", "alone"])
@waits_out_the_grace
def test_a_missing_block_leaves_the_prefix_before_it(engine, gap, ranks):
    engine.file(gap).unlink()
    results = engine.load(ranks)
    assert usable(results) == gap
    assert max(result.seconds for result in results) < SHORT_S
    assert engine.times_read <= 1.1


@waits_out_the_grace
def test_one_load_removes_all_damage(engine):
    files = [engine.file(place) for place in (9, 10, 30, 47)]
    for file in files:
        file.write_bytes(file.read_bytes()[:-8] + b"damaged!")
    assert usable(engine.load()) == 9
    assert not [file for file in files if file.exists()]


@waits_out_the_grace
def test_a_store_that_hangs_costs_one_of_its_timeouts(new_engine):
    engine = new_engine(timeout_s=4.5)
    engine.fault("folder", "get", lambda key: HANGS if key in engine.keys else None)
    results = engine.load()
    assert usable(results) == 0
    assert max(result.seconds for result in results) < 2 * 1.5


def test_a_load_that_runs_out_of_time_keeps_its_first_rounds(tmp_path, monkeypatch):
    monkeypatch.setattr(replicas, "SHARE_BYTES", BLOCK_BYTES)
    with Engine(tmp_path, timeout_s=2) as engine:
        engine.link.bytes_per_s = BLOCKS * BLOCK_BYTES / 4
        assert 2 * RANKS <= usable(engine.load()) < BLOCKS


# Who shares a host.


def by_head(heads, tp, pcp=1):
    return lambda rank: place_rank(heads, tp, rank % tp, repack=True).replicated(
        pcp, rank // tp % pcp
    )


def by_token(tp, dcp):
    return lambda rank: whole_shard(rank % dcp, dcp).replicated(tp // dcp, rank % tp // dcp)


@each("ranks_per_host", [1, 4, 8, 12, 16, 32])
@each(
    "place",
    [by_head(1, 16), by_head(4, 16), by_head(32, 16), by_head(2, 8, 2), by_token(16, 2)],
    ids=["MLA", "few heads", "many heads", "PCP", "DCP"],
)
def test_a_ranks_peers_are_those_on_its_host_with_its_stage_and_shards(place, ranks_per_host):
    def kind(rank):
        return rank // ranks_per_host, rank // 16, place(rank).local_shards

    for rank in range(32):  # two pipeline stages
        peers = sorted(place(other).replica for other in range(32) if kind(other) == kind(rank))
        assert place(rank).replicas_on_host(Seat(rank, ranks_per_host)) == peers
