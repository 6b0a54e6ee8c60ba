"""Many writers on one folder's lock."""

import fcntl
import os
import time
from concurrent.futures import ThreadPoolExecutor
from types import SimpleNamespace

import pytest

from testkit.stores.file_pools import OK, fill, names, open_pool, put, stored
from vllm_kvpool import _files
from vllm_kvpool.backends.file import eviction, lock


@pytest.fixture
def held(tmp_path, monkeypatch):
    """The usage file, locked."""
    monkeypatch.setattr(lock, "_STUCK_AFTER_S", 0.2)
    monkeypatch.setattr(lock, "_LOOK_EVERY_S", 0.02)
    open_pool(tmp_path, 20)
    with open(tmp_path / "kvpool-v1/ledger", "r+b", buffering=0) as ledger:
        yield ledger


@pytest.fixture
def listed(monkeypatch):
    """The names that scans have seen."""
    found, scan = [], _files.scan
    monkeypatch.setattr(_files, "scan", lambda path: found.extend(new := scan(path)) or new)
    return found


def write_together(pools, count):
    with ThreadPoolExecutor(len(pools)) as threads:
        list(threads.map(lambda at: fill(pools[at], names(f"{at}-", count)), range(len(pools))))


def test_a_busy_lock_is_waited_for_however_long(tmp_path, held, monkeypatch):
    monkeypatch.setattr(lock, "_STUCK_AFTER_S", 40)
    monotonic, started_at = time.monotonic, time.monotonic()
    clock = SimpleNamespace(monotonic=lambda: 100 * (monotonic() - started_at))
    monkeypatch.setattr(lock, "time", clock)  # so that the wait seems to take over a minute
    pool = open_pool(tmp_path)
    fcntl.flock(held, fcntl.LOCK_EX)
    with ThreadPoolExecutor(1) as threads:
        saving = threads.submit(put, pool, ["a"])
        for _ in range(40):  # as one holder after another would
            os.utime(held.fileno())
            time.sleep(0.02)
        waited = not saving.done()
        fcntl.flock(held, fcntl.LOCK_UN)

    assert waited and saving.result() == [OK]


def test_writers_go_on_past_a_frozen_holder_and_keep_the_capacity(tmp_path, held):
    pools = [open_pool(tmp_path) for _ in range(8)]
    fcntl.flock(held, fcntl.LOCK_EX)
    write_together(pools[:1], 1)
    write_together(pools, 25)

    assert len(stored(tmp_path)) == 20
    assert not os.path.samestat(os.fstat(held.fileno()), os.stat(held.name))


def test_all_who_wait_for_a_frozen_holder_go_on(tmp_path, held):
    pools = [open_pool(tmp_path) for _ in range(8)]
    fcntl.flock(held, fcntl.LOCK_EX)
    write_together(pools, 2)

    assert len(stored(tmp_path)) == 16


def test_the_scans_for_eviction_do_not_grow_with_the_writers(tmp_path, listed):
    put(open_pool(tmp_path, 512), names("old", 512))
    pools = [open_pool(tmp_path) for _ in range(16)]
    write_together(pools, 8)

    assert len(stored(tmp_path)) == 512
    assert len(listed) < 4 * 512  # each scan lists 64 victims, and 128 were needed


def test_one_writers_audit_serves_all(tmp_path, listed, monkeypatch):
    put(open_pool(tmp_path), names("old", 100))
    pools = [open_pool(tmp_path) for _ in range(8)]
    monotonic = time.monotonic
    monkeypatch.setattr(time, "monotonic", lambda: monotonic() + 2 * eviction._AUDIT_EVERY_S)
    listed.clear()
    for index, pool in enumerate(pools):
        fill(pool, [f"new{index}"])

    assert 100 <= len(listed) < 200
