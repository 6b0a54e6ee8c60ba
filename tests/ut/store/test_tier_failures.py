"""A save succeeds if one tier takes it, so only these counts and warnings show another's faults."""

import logging
import time

import pytest

from testkit.stores.faulty import Faulty
from testkit.stores.retention import Pool, Prompt
from testkit.stores.tools import ABSENT, FAILED, FULL, eventually
from vllm_kvpool.backends import BUILT_IN, Context
from vllm_kvpool.store.retention import sweeper
from vllm_kvpool.store.tiers import Tiers
from vllm_kvpool.telemetry.metrics import METRICS


@pytest.fixture
def pool(tmp_path):
    with Pool({"backend": ["file"], "fs_storage_path": str(tmp_path / "own")}) as pool:
        yield pool


@pytest.fixture
def shared(tmp_path):
    """To the metrics, a store of another package."""
    shared = Faulty(tmp_path / "shared")
    yield shared
    shared.go.set()


@pytest.fixture
def rank(pool, shared):
    return pool.rank(Tiers(Context({}, 90, 90), [pool.backend(), shared]))


@pytest.fixture
def warnings(caplog, monkeypatch):
    monkeypatch.setattr(logging.getLogger("vllm.kvpool"), "handlers", [caplog.handler])
    return lambda: {text for text in caplog.messages if text.startswith("kvpool tier")}


def failures(rank):
    samples = rank.recorder.take()
    return {series: sum(values) for series, values in samples.items() if "failures" in series}


def keys(backend):
    return {entry.key for entry in backend.entries("kvp2:")}


def test_each_built_in_store_has_a_label():
    assert METRICS["tier_failures"].labels["tier"] == (*BUILT_IN, "other")


@pytest.mark.parametrize("outcome", [FAILED, FULL, ABSENT])
def test_puts_that_fail_in_part_are_counted_and_logged_and_made_again(
    pool, rank, shared, warnings, outcome
):
    def refuse_the_first(keys, values, used_ns):
        shared.last_error = "slow down"
        return [outcome, *shared.store.put(keys[1:], values[1:], used_ns[1:])]

    shared.before["put"] = refuse_the_first
    assert [rank.save(Prompt(name)).failure for name in (1, 2)] == [None, None]

    num_calls = sum(operation == "put" for operation, _ in shared.calls)
    assert failures(rank) == {"tier_failures|other|put": num_calls}
    (warning,) = warnings()
    assert all(text in warning for text in ("put", "slow down", shared.describe()))
    missed = pool.keys() - keys(shared)
    assert len(missed) == num_calls

    shared.before.clear()
    shared.calls.clear()
    assert [rank.save(Prompt(name)).failure for name in (1, 2)] == [None, None]
    assert sorted(shared.keys("put")) == sorted(missed) and keys(shared) == pool.keys()
    assert not failures(rank)


def test_a_miss_in_one_tier_is_no_failure(pool, rank, warnings):
    rank.save(Prompt(1))
    rank.store.tiers[0].backend.clear("kvp2:")
    assert rank.hits(Prompt(1)) and not rank.hits(Prompt(2))
    assert not failures(rank) and not warnings()


def test_a_read_that_the_next_tier_serves_is_counted_under_the_first_ones_name(rank, monkeypatch):
    rank.save(Prompt(1))
    own = rank.store.tiers[0].backend
    monkeypatch.setattr(own, "get", lambda keys, _: [FAILED] * len(keys))
    assert rank.hits(Prompt(1))
    assert failures(rank).keys() == {"tier_failures|file|get"}


@pytest.mark.parametrize("operation", ["exists", "remove", "touch"])
def test_any_call_that_fails_is_counted(rank, shared, warnings, operation):
    shared.faults[operation] = lambda key: FAILED if key == "a" else None
    columns = [[1]] if operation == "touch" else []
    getattr(rank.store, operation)(["a"], *columns).wait()
    eventually(warnings)
    assert failures(rank) == {f"tier_failures|other|{operation}": 1}


def test_a_put_that_hangs_is_counted(rank, shared, warnings):
    shared.stall("put").context = Context(shared.context.options, 60, 0.05)
    assert rank.save(Prompt(1, 1)).failure is None
    assert failures(rank) == {"tier_failures|other|put": 1} and warnings()


def test_a_put_that_finds_no_buffer_is_counted(rank, shared, warnings, monkeypatch):
    monkeypatch.setattr(rank.store.tiers[1], "take_buffer", lambda *_: None)
    assert rank.save(Prompt(1, 1)).failure is None
    assert failures(rank) == {"tier_failures|other|put": 1}
    assert "raise staging_size" in warnings().pop()


def test_a_sweep_that_fails_is_counted(pool, rank, shared, monkeypatch):
    monkeypatch.setattr(sweeper, "EVERY_S", 0.01)
    shared.before["remove_expired"] = lambda _: 1 / 0
    pool.callback(sweeper.Sweeper(rank.store.tiers[1]).close)
    eventually(lambda: "tier_failures|other|remove" in failures(rank))


def test_a_late_put_that_nobody_waits_for_is_counted(rank, shared, warnings):
    shared.context = Context(shared.context.options, 60, 0.05)
    shared.before["put"] = lambda *_: time.sleep(0.1)
    rank.store.tiers[1].put(["a"], [memoryview(b"KV")], [1]).future.result()
    assert failures(rank) == {"tier_failures|other|put": 1} and warnings()
