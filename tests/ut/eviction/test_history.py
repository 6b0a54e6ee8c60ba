"""Journals in a real folder, and the dates that a bonus gives a real pool's objects."""

import os
import shutil
import stat
import time
from contextlib import closing

import pytest

from testkit.commands import pool
from testkit.stores import faulty
from testkit.stores.file_pools import names, open_pool, path_of, prefix_times, put, stored
from testkit.stores.tools import eventually
from tests.backends.file.test_lost_state import set_clock
from vllm_kvpool.backends import Context, FolderHistory, Record, history
from vllm_kvpool.backends.file.clock import Clock
from vllm_kvpool.cli.main import main
from vllm_kvpool.eviction.odds import Stretch
from vllm_kvpool.transfer.jobs import Job
from vllm_kvpool.transfer.tiers import Tiers

MINUTE_NS = 60 * 10**9
RECORDS = [Record(number, b"record %d" % number) for number in range(3)]


def pair(folder):
    return FolderHistory(str(folder)), FolderHistory(str(folder))


def test_a_damaged_record_is_skipped_and_a_torn_one_is_awaited(tmp_path):
    writer, reader = pair(tmp_path)
    writer.append(RECORDS)
    (journal,) = tmp_path.iterdir()
    data = journal.read_bytes().replace(b"record 0", b"damaged!")
    journal.write_bytes(data[:-3])
    os.mkfifo(tmp_path / f"{0:016}.journal")
    (tmp_path / f"{1:016}.journal").write_bytes(b"\xff" * 99)

    assert reader.read() == RECORDS[1:2]
    journal.write_bytes(data)
    assert reader.read() == RECORDS[2:]


def test_journals_rotate_and_old_ones_go(tmp_path):
    writer, reader = pair(tmp_path)
    record = Record(0, bytes(history.FULL_JOURNAL_BYTES // 2))
    for _ in range(100):
        writer.append([record])
        assert reader.read() == [record]
        for path in tmp_path.iterdir():
            os.utime(path, (0, path.stat().st_mtime - 100))
    num_bytes = sum(path.stat().st_size for path in tmp_path.iterdir())
    assert 0.9 < num_bytes / history.MAX_FOLDER_BYTES < 1.1


def test_a_journal_that_has_stopped_growing_is_seldom_opened_and_still_read(tmp_path, monkeypatch):
    writer, reader = pair(tmp_path)
    writer.append(RECORDS[:1])
    opened, real_open = [], os.open
    monkeypatch.setattr(os, "open", lambda *args: opened.append(args) or real_open(*args))
    assert [record for _ in range(1000) for record in reader.read()] == RECORDS[:1]
    assert len(opened) < 100

    writer.append(RECORDS[1:])
    assert [record for _ in range(30) for record in reader.read()] == RECORDS[1:]


def test_a_record_has_the_time_of_its_readers_clock(tmp_path):
    FolderHistory(str(tmp_path), clock_offset_ns=lambda: 7).append([Record(100, b"")])
    assert FolderHistory(str(tmp_path), clock_offset_ns=lambda: -3).read() == [Record(110, b"")]


def test_journals_have_the_pools_permissions_and_outlast_its_deletion(tmp_path):
    (root := tmp_path / "pool").mkdir()
    root.chmod(0o770)
    backend = open_pool(root)
    writer, reader = backend.open_history(), backend.open_history()
    writer.append(RECORDS[:1])
    shutil.rmtree(root)
    writer.append(RECORDS[1:])

    assert reader.read() == RECORDS[1:]
    (journal,) = root.rglob("*.journal")
    assert stat.S_IMODE(journal.stat().st_mode) == 0o660


def test_a_private_history_writes_into_no_other_users_folder(tmp_path, monkeypatch):
    monkeypatch.setattr(os, "geteuid", lambda: tmp_path.stat().st_uid + 1)
    with pytest.raises(PermissionError, match="another user"):
        FolderHistory(str(tmp_path)).append(RECORDS)


def test_clear_removes_the_journals(tmp_path):
    open_pool(tmp_path).open_history().append(RECORDS)
    assert main(["clear", "--yes", "--namespace", "a", *pool(fs_storage_path=tmp_path)]) == 0
    assert not list(tmp_path.rglob("*.journal"))


def test_a_bonus_is_not_taken_for_a_wrong_clock(tmp_path):
    backend = open_pool(tmp_path, 10)
    put(backend, names("likely", 5), prefix_times(5, time.time_ns() + 10 * MINUTE_NS))
    put(backend, names("new", 20))
    assert stored(tmp_path) == {*names("likely", 5), *names("new", 20)[15:]}


def test_a_clock_that_went_back_a_little_is_not_taken_for_a_bonus(tmp_path, monkeypatch):
    put(open_pool(tmp_path, 10), names("old", 10), prefix_times(10))
    set_clock(monkeypatch, -10 * MINUTE_NS)
    monkeypatch.setattr(Clock, "compare", lambda _: None)  # the filesystem's went back too
    # But new files do get the real time, and must not be taken for those of a write that has hung.
    backend = open_pool(tmp_path, 10, transfer_timeout_s=3600)
    put(backend, names("new", 5), prefix_times(5, time.time_ns() - 10 * MINUTE_NS))
    assert stored(tmp_path) == {*names("old", 5), *names("new", 5)}


def test_a_promoted_object_has_its_bonus(tmp_path):
    fast, slow = faulty.Faulty(tmp_path / "fast"), faulty.Faulty(tmp_path / "slow")
    plain = faulty.job([1])
    job = Job(1, plain.groups, plain.end_token, time.time_ns(), bonus=(Stretch(0, -MINUTE_NS * 9),))
    assert not faulty.Rank(slow).run("save", job).failure
    with closing(Tiers(Context(), [fast, slow])) as tiers:
        assert not faulty.Rank(tiers).run("load", job).failure
        eventually(lambda: stored(fast.root) == stored(slow.root))
    dates = {path_of(fast.root, key).stat().st_mtime_ns for key in stored(fast.root)}
    assert dates == {job.used_ns - MINUTE_NS * 9}
