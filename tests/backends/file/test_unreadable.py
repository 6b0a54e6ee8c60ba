"""An object that exists and cannot be read. One that is closed to a user is in test_users.py."""

import os
import time

import pytest

from testkit.stores.file_pools import OK, fill, is_served, open_pool, path_of, value
from vllm_kvpool.backends import Outcome

pytestmark = pytest.mark.timeout(20, method="thread")  # no signal ends a wait for a FIFO

SPOILERS = {
    "EIO": lambda path: path.symlink_to("/proc/self/mem"),  # nothing is mapped at address 0
    "folder": lambda path: (path / "inside").mkdir(parents=True),
    "dangling link": lambda path: path.symlink_to("nowhere"),
    "looping link": lambda path: path.symlink_to(path.name),
    "FIFO": os.mkfifo,
}


@pytest.fixture(params=SPOILERS)
def path(tmp_path, request):
    fill(open_pool(tmp_path), ["bad", "good"])
    path = path_of(tmp_path, "bad")
    path.unlink()
    SPOILERS[request.param](path)
    return path


def test_it_is_damaged_and_untouched_until_it_is_removed(tmp_path, path):
    pool, before = open_pool(tmp_path), path.lstat().st_mtime_ns

    assert pool.get(["bad", "good"], [value("a"), value("b")]) == [Outcome.DAMAGED, OK]
    assert str(path) in pool.last_error
    pool.touch(["bad"], [time.time_ns() + 10**9])
    assert path.lstat().st_mtime_ns == before and list(path.parent.iterdir()) == [path]
    assert pool.remove(["bad"]) == [OK] and not os.path.lexists(path)


def test_the_next_put_of_any_writer_replaces_it(tmp_path, path):
    fill(pool := open_pool(tmp_path), ["bad"])
    assert is_served(pool, "bad")


def test_clear_takes_it(tmp_path, path):
    pool = open_pool(tmp_path, serving=False)

    assert {entry.key for entry in pool.entries("")} == {"bad", "good"}
    assert pool.clear("") == 2 and not os.path.lexists(path)


def test_a_regular_file_with_a_bad_sector_is_untouched_and_replaced(tmp_path, monkeypatch):
    fill(pool := open_pool(tmp_path), ["bad"])
    before = path_of(tmp_path, "bad").stat()
    with monkeypatch.context() as patch:
        patch.setattr("vllm_kvpool._files.read", lambda *_: [-5])
        assert pool.get(["bad"], [value("bad")]) == [Outcome.DAMAGED]

    pool.touch(["bad"], [time.time_ns()])
    assert path_of(tmp_path, "bad").stat().st_mtime_ns == before.st_mtime_ns
    fill(pool, ["bad"])
    assert path_of(tmp_path, "bad").stat().st_ino != before.st_ino
