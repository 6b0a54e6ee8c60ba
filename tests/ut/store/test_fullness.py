"""How full a tier is, and what each rank has evicted from it."""

import math

import pytest

from testkit.stores.faulty import Faulty
from testkit.stores.retention import BLOCK_BYTES, CAPACITY_BYTES, Pool, Prompt
from vllm_kvpool.store.fullness import Fullness
from vllm_kvpool.telemetry.prometheus import PoolStats


@pytest.fixture
def pool(tmp_path):
    options = {"fs_storage_path": str(tmp_path), "fs_capacity": CAPACITY_BYTES}
    with Pool({"backend": ["file"], **options}) as pool:
        yield pool


def meter(rank, *, tells_usage=True):
    fullness = Fullness(rank.store, rank.recorder, tells_usage=tells_usage)

    def read():
        rank.recorder.take()
        fullness.record()
        return {series: value for series, (value,) in rank.recorder.take().items()}

    return read


def test_a_new_folder_is_empty_and_then_shows_what_others_save_without_a_listing(pool):
    reader, writer = pool.rank(), pool.rank()
    read = meter(reader)
    empty = {"used_bytes|file": 0, "capacity_bytes|file": CAPACITY_BYTES}
    assert read() == empty | {"evicted_bytes|file": 0}
    writer.save(Prompt(1))
    reader.store.backend.entries = None
    assert read() == empty | {"used_bytes|file": 4 * BLOCK_BYTES}


def test_each_evicted_byte_is_counted_once_by_the_rank_that_evicted_it(pool):
    ranks = pool.rank(), pool.rank()
    meters = meter(ranks[0]), meter(ranks[1], tells_usage=False)
    evicted_bytes = 0
    for name in range(12):
        assert ranks[name % 2].save(Prompt(name, 32)).failure is None
        first, second = (read() for read in meters)
        evicted_bytes += first.get("evicted_bytes|file", 0) + second.pop("evicted_bytes|file", 0)
        assert second == {}
        assert evicted_bytes + first["used_bytes|file"] == (name + 1) * 32 * BLOCK_BYTES
    assert evicted_bytes > CAPACITY_BYTES


def test_a_folder_that_has_lost_its_count_does_not_look_empty(pool):
    rank = pool.rank()
    rank.save(Prompt(1))
    with open(rank.store.backend._folder.usage_file, "w"):
        pass
    assert math.isnan(meter(rank)()["used_bytes|file"])
    rank.save(Prompt(2))
    assert meter(rank)()["used_bytes|file"] == 8 * BLOCK_BYTES


def test_a_store_that_cannot_tell_gives_no_figure(pool, tmp_path):
    def cannot_tell():
        raise NotImplementedError

    backend = Faulty(tmp_path / "other", counted_usage=cannot_tell, evicted_bytes=cannot_tell)
    samples = meter(pool.rank(backend))()
    assert list(samples) == ["used_bytes|other", "capacity_bytes|other"]
    assert all(map(math.isnan, samples.values()))
    assert PoolStats({series: [value] for series, value in samples.items()}).reduce() == {}
