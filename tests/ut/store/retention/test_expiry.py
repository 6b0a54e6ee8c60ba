import errno
import os
import time
from functools import partial
from unittest import mock

import pytest

from testkit.stores.faulty import Faulty
from testkit.stores.retention import BLOCK_BYTES, HOUR_MS, Prompt, in_an_hour
from testkit.stores.tools import eventually
from vllm_kvpool import runtime
from vllm_kvpool.ascend_store import preflight
from vllm_kvpool.backends import ConfigError, Context, split_expiry
from vllm_kvpool.backends.file import FileBackend
from vllm_kvpool.cli.doctor.store import check_store
from vllm_kvpool.errors import Mistakes
from vllm_kvpool.runtime import wall_ms
from vllm_kvpool.settings import reading
from vllm_kvpool.store.capabilities import check_time_to_live
from vllm_kvpool.store.retention import sweeper
from vllm_kvpool.store.tiers import Tiers


@pytest.fixture
def two_hours_pass(monkeypatch):
    """For the ranks. The stores have no clock for expiry."""

    def skip():
        monkeypatch.setattr(runtime, "wall_ms", lambda: wall_ms() + 2 * HOUR_MS)

    return skip


def expiries(pool):
    return {parts and parts[1] for parts in map(split_expiry, pool.keys())}


def test_an_object_hits_for_any_request_until_it_expires(pool, two_hours_pass):
    writer, reader = pool.rank(), pool.rank()
    assert writer.save(Prompt(1, expires_ms=in_an_hour())).failure is None
    assert reader.hits(Prompt(1))
    assert not reader.look_up(Prompt(2)).notes.ends_at_expired

    two_hours_pass()
    found = reader.look_up(Prompt(1))
    assert (any(found.present[0]), found.notes.ends_at_expired) == (False, True)
    late = reader.load(Prompt(1))  # as after a lookup that was just in time
    assert (late.failure, late.moved_block_ids, reader.kv.any()) == ("expired", set(), False)


def test_a_load_that_outlasts_its_objects_counts_for_nothing(tmp_path, new_pool, two_hours_pass):
    rank = new_pool("file").rank(Faulty(tmp_path))
    rank.save(Prompt(1, expires_ms=in_an_hour()))
    rank.store.backend.before["get"] = lambda *_: two_hours_pass()
    result = rank.load(Prompt(1))
    assert (result.failure, result.moved_block_ids) == ("expired", set())


def test_neither_a_hit_nor_a_save_from_an_engines_own_cache_extends_it(pool):
    rank, expires_ms = pool.rank(), in_an_hour()
    rank.save(Prompt(1, expires_ms=expires_ms))
    for again in (Prompt(1), Prompt(1, expires_ms=expires_ms + HOUR_MS)):
        assert rank.hits(again)
        assert not rank.save(again).moved_block_ids
    assert expiries(pool) == {expires_ms}


def test_a_request_with_a_time_to_live_leaves_what_others_stored_as_it_is(pool, two_hours_pass):
    rank, longer = pool.rank(), Prompt(1, 60, expires_ms=in_an_hour())
    shorter = Prompt(1, 2)
    shorter.kv = longer.kv[:2]
    rank.save(shorter)
    assert len(rank.save(longer).moved_block_ids) == 58
    assert rank.hits(longer)
    two_hours_pass()
    assert rank.look_up(longer).present[0].count(1) == 2
    assert rank.hits(shorter)


def test_a_later_request_replaces_what_has_expired(pool, two_hours_pass):
    rank, later_ms = pool.rank(), wall_ms() + 3 * HOUR_MS
    rank.save(Prompt(1, expires_ms=in_an_hour()))
    two_hours_pass()
    rank.save(Prompt(1, expires_ms=later_ms))
    assert rank.hits(Prompt(1))
    assert expiries(pool) == {later_ms}


def test_a_copy_that_expires_too_soon_for_a_request_is_replaced_and_left_to_others(pool):
    rank, soon_ms, later_ms = pool.rank(), wall_ms() + HOUR_MS // 4, in_an_hour()
    rank.save(Prompt(1, expires_ms=soon_ms))
    careful = Prompt(1, expires_ms=later_ms, min_life_s=1800)
    assert rank.look_up(careful, min_life_s=1800).notes.ends_at_expired
    assert len(rank.save(careful).moved_block_ids) == 4
    assert expiries(pool) == {soon_ms, later_ms}
    for tier in rank.store.tiers:
        tier.backend.remove_expired(soon_ms)
    assert all(rank.look_up(careful, min_life_s=1800).present[0]) and rank.hits(careful)


def test_a_distant_store_loads_the_expiring_blocks_that_no_sample_met(
    new_pool, tmp_path, two_hours_pass
):
    backend, whole = Faulty(tmp_path), Prompt(1, 60)
    backend.is_distant = True
    rank = new_pool("file").rank(backend)
    for num_blocks, expires_ms in [(1, None), (3, in_an_hour()), (60, None)]:
        prompt = Prompt(1, num_blocks, expires_ms=expires_ms)
        prompt.kv = whole.kv[:num_blocks]
        rank.save(prompt)
    assert not rank.look_up(whole).notes.has_other_keys
    assert rank.hits(whole)
    two_hours_pass()
    assert rank.load(whole, has_other_keys=False).failure == "expired"


def test_a_request_that_has_outlived_its_time_saves_nothing(pool):
    assert pool.rank().save(Prompt(1, expires_ms=wall_ms())).failure == "expired"
    assert not pool.keys()


def test_a_damaged_object_is_repaired(new_pool, tmp_path):
    rank = new_pool("file").rank()
    rank.save(Prompt(1, expires_ms=in_an_hour()))
    next(tmp_path.rglob("*.safetensors")).write_bytes(b"cut")
    assert rank.load(Prompt(1)).failure == "store"
    assert not rank.hits(Prompt(1))
    assert len(rank.save(Prompt(1, expires_ms=in_an_hour())).moved_block_ids) == 1
    assert rank.hits(Prompt(1))


def test_a_promoted_copy_has_the_same_expiry(new_pool):
    pool, expires_ms = new_pool("memory", "file"), in_an_hour()
    pool.rank(pool.backend("file")).save(Prompt(1, 1, expires_ms=expires_ms))
    assert pool.rank().hits(Prompt(1, 1))
    fast = pool.rank(pool.backend("memory"))
    eventually(lambda: fast.hits(Prompt(1, 1)))
    assert expiries(pool) == {expires_ms}


def test_the_sweepers_remove_what_has_expired_from_each_tier(pool, two_hours_pass, monkeypatch):
    assert sweeper.EVERY_S + sweeper.LINGER_MS / 1000 < 60
    monkeypatch.setattr(sweeper, "EVERY_S", 0.01)
    rank, later_ms = pool.rank(), wall_ms() + 3 * HOUR_MS
    for name, expires_ms in enumerate([in_an_hour(), later_ms, None]):
        rank.save(Prompt(name, expires_ms=expires_ms))
    for store in rank.store.tiers:
        pool.callback(sweeper.Sweeper(store).close)
    two_hours_pass()
    eventually(lambda: expiries(pool) == {later_ms, None})
    assert [rank.hits(Prompt(name)) for name in range(3)] == [False, True, True]


def test_stats_shows_expiring_bytes_and_clear_removes_those_that_are_due(pool):
    rank, soon_ms = pool.rank(), wall_ms() + 500
    assert rank.save(Prompt(1, 3, expires_ms=soon_ms)).failure is None
    rank.save(Prompt(2, 2, expires_ms=in_an_hour()))
    rank.save(Prompt(3))
    assert {store["expiring_bytes"] for store in pool.kvpool("stats")} == {5 * BLOCK_BYTES}
    time.sleep(max(0, soon_ms - wall_ms()) / 1000)
    assert {store["removed"] for store in pool.kvpool("clear", "--expired")} == {6}
    assert {store["expiring_bytes"] for store in pool.kvpool("stats")} == {2 * BLOCK_BYTES}
    assert rank.hits(Prompt(2, 2)) and rank.hits(Prompt(3))


def test_a_folder_keeps_no_trace_of_objects_that_are_gone(new_pool, tmp_path):
    rank = new_pool("file").rank()
    for name in range(8):  # more than the folder holds
        rank.save(Prompt(name, 30, expires_ms=in_an_hour()))

    def links():
        return [path for path in tmp_path.rglob("*") if path.is_symlink()]

    files = list(tmp_path.rglob("*.safetensors"))
    assert 0 < len(links()) == 2 * len(files) < 2 * 8 * 60
    os.unlink(files[0])  # as release 0.1.0 evicts
    assert rank.store.backend.remove_expired(wall_ms() + 2 * HOUR_MS) == len(files) - 1
    assert links() == []


def test_a_store_that_cannot_expire_is_given_nothing_that_expires(new_pool, tmp_path):
    pool, forgetful = new_pool("memory"), Faulty(tmp_path, keeps_expiry=False)
    assert pool.rank(forgetful).save(Prompt(1, expires_ms=in_an_hour())).failure == "no_expiry"
    tiers = pool.rank(Tiers(Context(), [Faulty(tmp_path, keeps_expiry=False), pool.backend()]))
    assert tiers.save(Prompt(1, expires_ms=in_an_hour())).failure is None
    assert tiers.hits(Prompt(1))  # which would promote it
    assert tiers.store.remove(["waits for promotions"]).wait()
    assert not list(tmp_path.rglob("*.safetensors"))


def test_a_folder_with_no_symbolic_links_says_that_it_cannot_expire(new_pool, monkeypatch):
    monkeypatch.setattr(os, "symlink", mock.Mock(side_effect=OSError(errno.EOPNOTSUPP, "no links")))
    rank = new_pool("file").rank()
    assert rank.save(Prompt(1, expires_ms=in_an_hour())).failure == "no_expiry"
    assert rank.save(Prompt(1)).failure is None


def test_a_tier_with_no_expiry_works_on_while_the_one_that_has_it_is_sick(new_pool, tmp_path):
    pool, sick = new_pool("file"), Faulty(tmp_path / "sick")
    rank = pool.rank(Tiers(Context(), [sick, Faulty(tmp_path, keeps_expiry=False)]))
    sick.expiries = sick.exists = mock.Mock(side_effect=OSError("gone"))
    assert not rank.hits(Prompt(1))
    assert rank.save(Prompt(1)).failure is None
    assert rank.hits(Prompt(1))
    assert rank.save(Prompt(1, salt="a")).failure == "store"  # the sick one may have a mark


def test_the_checks_before_start_up_and_doctor_refuse_ttl_s_on_such_a_store(tmp_path, monkeypatch):
    monkeypatch.setattr(FileBackend, "keeps_expiry", False)
    settings, mistakes = reading.parse({"ttl_s": 60, "fs_storage_path": str(tmp_path)}), Mistakes()
    preflight.check_stores(settings, mistakes, on_npu=False)
    with pytest.raises(ConfigError, match=r"ttl_s=60 is a promise that file in .* cannot keep"):
        mistakes.raise_any()
    *_, last = check_store(
        "file", settings.context(serving=False), partial(check_time_to_live, ttl_s=60)
    )
    assert (last.status, "cannot keep" in last.detail) == ("fail", True)


def test_a_plain_hit_asks_nothing_of_expiry_and_a_plain_miss_asks_for_one_object(
    new_pool, tmp_path
):
    backend, asked = Faulty(tmp_path), []
    rank = new_pool("file").rank(backend)
    rank.save(Prompt(1, 60))
    backend.expiries = lambda stems: asked.append(stems) or Faulty.expiries(backend, stems)
    backend.calls.clear()
    assert rank.hits(Prompt(1, 60))
    assert (asked, len(backend.keys("exists"))) == ([], 120)
    assert not rank.hits(Prompt(2, 60))
    assert list(map(len, asked)) == [1]
