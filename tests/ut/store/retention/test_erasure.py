import errno
import logging
import os
import time
from contextlib import ExitStack
from unittest import mock

import pytest

from testkit.stores.faulty import Faulty, Gate
from testkit.stores.retention import BLOCK_BYTES, CAPACITY_BYTES, Prompt, in_an_hour
from testkit.stores.tools import eventually
from vllm_kvpool.backends import Context
from vllm_kvpool.backends.file.expiry import ExpiryIndex
from vllm_kvpool.format import keys
from vllm_kvpool.runtime import wall_ms
from vllm_kvpool.store.guarded import breaker
from vllm_kvpool.store.guarded.breaker import StoreState
from vllm_kvpool.store.retention import marks, sweeper
from vllm_kvpool.store.tiers import Tiers

SALT = "secret-of-alice"
ERASE = ("clear", "--yes", "--salt", SALT)


def test_clear_removes_one_salt_from_each_tier_and_namespace_and_nothing_else(pool, tmp_path):
    rank = pool.rank()
    others = [Prompt(1), Prompt(1, salt="bob"), Prompt(2, salt=SALT + "2", expires_ms=in_an_hour())]
    for prompt in others:
        rank.save(prompt)
    before = pool.keys()
    hers = [
        Prompt(1, salt=SALT, pinned_until_ms=in_an_hour()),
        Prompt(2, salt=SALT, expires_ms=in_an_hour()),
        Prompt(1, salt=SALT, namespace="other"),
    ]
    for prompt in hers:
        rank.save(prompt)
    assert all(map(rank.hits, hers))

    reports = pool.kvpool(*ERASE)

    assert {(report["removed"], report["untagged"]) for report in reports} == {(24, 0)}
    assert pool.keys() == before
    assert all(map(rank.hits, others)) and not any(map(rank.hits, hers))
    assert {report["pinned_bytes"] for report in pool.kvpool("stats")} == {0}
    for path in tmp_path.rglob("*"):
        content = path.read_bytes() if path.is_file() else b""
        assert SALT not in path.name and SALT.encode() not in content
        assert hers[0].job.groups[0].hashes[0].hex().encode() not in content


def test_a_request_from_before_the_clear_saves_nothing_and_a_later_one_does(pool):
    rank, running = pool.rank(), Prompt(1, salt=SALT)
    pool.kvpool(*ERASE)
    assert rank.save(running).failure == "erased"
    assert not pool.keys()
    time.sleep(0.002)
    assert rank.save(Prompt(1, salt=SALT)).failure is None
    assert rank.hits(Prompt(1, salt=SALT))


def test_a_save_in_flight_is_taken_back_before_it_is_reported(new_pool, tmp_path):
    pool, backend = new_pool("file"), Faulty(tmp_path)
    rank = pool.rank(backend)
    gate = backend.before["put"] = Gate()
    rank.start_save(Prompt(1, salt=SALT))
    eventually(lambda: backend.keys("put"))
    pool.kvpool(*ERASE)
    gate.set()
    assert rank.result().failure == "erased"
    assert not pool.keys()


@pytest.fixture
def sweep(monkeypatch):
    """Starts a rank's sweepers, as the first worker on a host does."""
    monkeypatch.setattr(sweeper, "EVERY_S", 0.02)
    monkeypatch.setattr(sweeper, "REST_PER_LISTING", 1)
    monkeypatch.setattr(breaker, "FIRST_PAUSE_S", 0.02)
    with ExitStack() as stack:

        def start(rank):
            for tier in rank.store.tiers:
                stack.callback(sweeper.Sweeper(tier, rank.store.erasures).close)

        yield start


def test_what_a_killed_engine_puts_late_is_never_read_and_any_other_sweeps_it(
    new_pool, tmp_path, sweep
):
    pool, killed = new_pool("file"), Faulty(tmp_path, timeout_s=0.2).stall("put")
    assert pool.rank(killed).save(Prompt(1, 1, salt=SALT)).failure == "store"
    pool.kvpool(*ERASE)
    killed.go.set()
    eventually(lambda: len(pool.keys()) == 2)
    late, rank = pool.keys(), pool.rank()
    assert not rank.hits(Prompt(1, 1, salt=SALT))
    others = [Prompt(1, 1, salt=SALT), Prompt(1, 1, salt="bob"), Prompt(1, 1)]
    for prompt in others:
        rank.save(prompt)
    sweep(rank)
    eventually(lambda: late.isdisjoint(pool.keys()))
    assert all(map(rank.hits, others))


def test_a_promotion_in_flight_is_swept(new_pool, tmp_path, sweep):
    pool, fast = new_pool("file", "memory"), Faulty(tmp_path).stall("put")
    pool.rank(pool.backend("memory")).save(Prompt(1, 1, salt=SALT))
    rank = pool.rank(Tiers(Context(), [fast, pool.backend("memory")]))
    assert rank.hits(Prompt(1, 1, salt=SALT))
    eventually(lambda: fast.keys("put"))
    pool.kvpool(*ERASE)
    fast.go.set()
    eventually(pool.keys)
    sweep(rank)
    eventually(lambda: not pool.keys())


def test_the_shared_tiers_mark_erases_another_hosts_arena(new_pool, sweep):
    shared, local = new_pool("file"), new_pool("memory")
    rank = shared.rank(Tiers(Context(), [local.backend(), shared.backend()]))
    rank.save(Prompt(1, salt=SALT))
    shared.kvpool(*ERASE)
    assert local.keys() and not rank.hits(Prompt(1, salt=SALT))
    sweep(rank)
    eventually(lambda: not local.keys())


def finds(rank, prompt):
    """Any block, also by a lookup that fails."""
    return any(map(any, rank.look_up(prompt).present))


def take_down(store):
    """Until `is_broken` is taken from its backend."""
    store.backend.is_broken = True
    store.exists(["any"]).wait()
    eventually(lambda: store.state is StoreState.DOWN)


def test_an_erasure_during_a_tiers_outage_holds_and_is_swept_after_it(new_pool, tmp_path, sweep):
    pool, local, shared = new_pool("file"), new_pool("memory"), Faulty(tmp_path)
    rank, running = pool.rank(Tiers(Context(), [local.backend(), shared])), Prompt(2, salt=SALT)
    rank.save(Prompt(1, salt=SALT))
    saved = local.keys()
    sweep(rank)
    take_down(rank.store.tiers[-1])
    pool.kvpool(*ERASE)
    assert not finds(rank, Prompt(1, salt=SALT)) and rank.load(Prompt(1, salt=SALT)).failure
    assert rank.save(running).failure == "store" and local.keys() == saved
    shared.is_broken = False
    eventually(lambda: not local.keys())


@pytest.mark.parametrize("fault", ["outage", "lost marks"])
def test_a_rank_does_not_forget_an_erasure(new_pool, tmp_path, sweep, fault):
    pool, local, shared = new_pool("file"), new_pool("memory"), Faulty(tmp_path)
    rank = pool.rank(Tiers(Context(), [local.backend(), shared]))
    rank.save(Prompt(1, salt=SALT))
    pool.kvpool(*ERASE)
    assert not rank.hits(Prompt(1, salt=SALT))
    assert rank.store.erasures.find(marks.ANY_SALT).erased_ms
    if fault == "outage":
        take_down(rank.store.tiers[-1])
    else:
        assert pool.backend().clear(marks.PREFIX) == 2
    assert local.keys() and not finds(rank, Prompt(1, salt=SALT))
    sweep(rank)
    eventually(lambda: not local.keys())


def test_a_rank_remembers_only_so_many_erasures(new_pool, monkeypatch):
    monkeypatch.setattr("vllm_kvpool.store.retention.erasure.MAX_SALTS", 2)
    pool = new_pool("file")
    store, tags = pool.rank().store, list(map(keys.salt_tag, "abc"))
    for salt in "abc":
        pool.kvpool("clear", "--yes", "--salt", salt)
    store.erasures.find_all([*tags, keys.salt_tag("never erased")])
    pool.backend().clear(marks.PREFIX)
    assert [bool(store.erasures.find(tag).erased_ms) for tag in tags] == [False, True, True]


def test_a_removal_that_fails_is_tried_again(new_pool, tmp_path, sweep):
    pool, backend = new_pool("file"), Faulty(tmp_path).stall("put")
    backend.remove = mock.Mock(side_effect=OSError("busy"))
    rank = pool.rank(backend)
    rank.start_save(Prompt(1, 1, salt=SALT))
    eventually(lambda: backend.keys("put"))
    pool.kvpool(*ERASE)
    backend.go.set()
    assert rank.result().failure == "erased"
    sweep(rank)
    eventually(lambda: backend.remove.call_count > 2)
    assert pool.keys()
    del backend.remove
    eventually(lambda: not pool.keys())


def test_a_tier_that_is_down_is_named_and_costs_salted_hits_only_meanwhile(
    new_pool, tmp_path, monkeypatch
):
    monkeypatch.setattr(breaker, "FIRST_PAUSE_S", 0.02)
    pool, shared = new_pool("memory"), Faulty(tmp_path)
    rank = pool.rank(Tiers(Context(), [pool.backend(), shared]))
    assert not rank.look_up(Prompt(2)).notes.lacks_tier
    assert rank.save(Prompt(1, salt=SALT)).failure is None
    take_down(rank.store.tiers[-1])
    assert rank.look_up(Prompt(2)).notes.lacks_tier
    assert rank.save(Prompt(3)).failure is None
    assert rank.hits(Prompt(3)) and not finds(rank, Prompt(1, salt=SALT))
    assert rank.look_up(Prompt(1, salt=SALT)).failure == "breaker"  # so no hand-off waits
    shared.is_broken = False
    eventually(lambda: finds(rank, Prompt(1, salt=SALT)))
    assert rank.hits(Prompt(1, salt=SALT))


def test_no_traffic_evicts_a_mark_even_once_clients_have_all_the_pins(pool):
    rank, running = pool.rank(), Prompt(1, salt=SALT)
    for name in range(1, CAPACITY_BYTES // 4 // BLOCK_BYTES + 2):
        last = rank.save(Prompt(name, 1, pinned_until_ms=in_an_hour()))
    assert last.notes.ignored_pin
    pool.kvpool(*ERASE)
    for name in range(2 * CAPACITY_BYTES // (32 * BLOCK_BYTES)):
        later = Prompt(100 + name, 32)
        later.arrived_ns += 3600 * 10**9
        rank.save(later)
    assert rank.save(running).failure == "erased"


def test_a_second_erasure_counts_although_its_clock_is_behind(pool, monkeypatch):
    rank = pool.rank()
    pool.kvpool(*ERASE)
    time.sleep(0.002)
    rank.save(Prompt(1, salt=SALT))
    before = rank.store.erasures.find(keys.salt_tag(SALT))
    monkeypatch.setattr("vllm_kvpool.cli.clear.salt.wall_ms", lambda: before.erased_ms - 1000)
    pool.kvpool(*ERASE)
    assert rank.store.erasures.find(keys.salt_tag(SALT)).erased_ms > before.erased_ms
    assert not pool.keys()
    for tier in rank.store.tiers:
        assert len(list(tier.backend.entries(marks.PREFIX))) == 2


def test_a_mark_does_not_make_a_folder_look_for_expiring_objects(new_pool):
    pool = new_pool("file")
    pool.kvpool(*ERASE)
    rank, running = pool.rank(), Prompt(1)
    with mock.patch.object(ExpiryIndex, "latest", side_effect=AssertionError):
        assert rank.save(running).failure is None
    assert rank.store.erasures.find(keys.salt_tag(SALT)).erased_ms


def test_a_folder_with_no_symbolic_links_is_marked_too(new_pool, monkeypatch):
    monkeypatch.setattr(os, "symlink", mock.Mock(side_effect=OSError(errno.EOPNOTSUPP, "no")))
    pool = new_pool("file")
    pool.kvpool("clear", "--yes", "--salt", "before any engine")
    rank = pool.rank()
    assert not rank.store.backend.keeps_expiry
    for _ in range(2):
        running = Prompt(1, salt=SALT)
        assert rank.save(running).failure is None and rank.hits(running)
        started_ms = wall_ms()
        pool.kvpool(*ERASE)
        assert started_ms <= rank.store.erasures.find(keys.salt_tag(SALT)).erased_ms <= wall_ms()
        assert rank.save(running).failure == "erased" and not pool.keys()
        time.sleep(0.002)


def test_a_warning_that_names_a_key_leaves_out_its_salt_tag(
    new_pool, tmp_path, caplog, monkeypatch
):
    monkeypatch.setattr(logging.getLogger("vllm.kvpool"), "handlers", [caplog.handler])
    rank = new_pool("file").rank()
    rank.save(Prompt(1, salt=SALT))
    next(tmp_path.rglob("kvp2:*.safetensors")).write_bytes(b"cut")
    assert rank.load(Prompt(1, salt=SALT)).failure
    assert "(salted)-f:" in caplog.text and keys.salt_tag(SALT) not in caplog.text
