"""The capacity and the order of eviction outlast a lost usage file, and wrong clocks."""

import os
import shutil
import stat
import time
from types import SimpleNamespace

import pytest

from testkit.stores.file_pools import (
    OK,
    SIZE,
    fill,
    names,
    open_pool,
    path_of,
    prefix_times,
    put,
    stored,
    temporaries,
)

HOUR_NS = 3600 * 10**9
LOSSES = {
    "ledger": lambda root: (root / "kvpool-v1/ledger").unlink(),
    "content": lambda root: (root / "kvpool-v1/ledger").write_bytes(b"x"),
    "folder": shutil.rmtree,
}


@pytest.mark.parametrize("loss", LOSSES)
@pytest.mark.parametrize("survivor", ["setter", "follower"])
def test_any_writer_that_knew_the_capacity_restores_it(tmp_path, loss, survivor):
    root = tmp_path / "pool"
    writers = {"setter": open_pool(root, 5), "follower": open_pool(root)}
    LOSSES[loss](root)
    fill(writers[survivor], ["a"])
    fill(open_pool(root), names("k", 9))

    assert stored(root) == set(names("k", 9)[4:])
    assert open_pool(root, serving=False).usage().capacity_bytes == 5 * SIZE


def test_a_default_capacity_neither_shrinks_a_larger_pool_nor_grows_it(tmp_path, monkeypatch):
    fill(open_pool(tmp_path, 30), names("old", 30))
    LOSSES["ledger"](tmp_path)
    monkeypatch.setattr("vllm_kvpool.backends.file.capacity._MAX_DEFAULT_BYTES", 10 * SIZE)
    disk = os.statvfs(tmp_path)
    small = os.statvfs_result((SIZE, SIZE, 1000, 900, 900, *disk[5:]))
    monkeypatch.setattr(os, "statvfs", lambda _: small)
    writers = [open_pool(tmp_path), open_pool(tmp_path)]
    for index in range(40):
        fill(writers[index % 2], [f"new{index}"], size=SIZE - index % 3 * 1000)
        assert 28 * SIZE < writers[0].usage().used_bytes <= 30 * SIZE


def test_a_deleted_folder_comes_back_with_its_mode(tmp_path):
    (root := tmp_path / "pool").mkdir()
    root.chmod(0o2770)
    pool = open_pool(root)
    shutil.rmtree(root)
    fill(pool, ["a"])

    assert stat.S_IMODE(root.stat().st_mode) == 0o2770
    assert stat.S_IMODE(path_of(root, "a").stat().st_mode) == 0o660


@pytest.mark.parametrize("garbage", [b"", b"\xff" * 9, b"1\n5 ../../x\n7 k9\n\0\0"])
def test_a_damaged_list_of_victims_changes_no_order(tmp_path, garbage):
    fill(pool := open_pool(tmp_path, 10), names("k", 11))
    (tmp_path / "kvpool-v1/victims").write_bytes(garbage)
    fill(pool, ["a", "b"])

    assert stored(tmp_path) == {*names("k", 11)[3:], "a", "b"}


def set_clock(monkeypatch, ahead_ns):
    """This host's clock, as the backend sees it. The filesystem's stays right."""
    wrong = SimpleNamespace(**vars(time) | {"time_ns": lambda: time.time_ns() + ahead_ns})
    monkeypatch.setattr("vllm_kvpool.backends.file.clock.time", wrong)


@pytest.mark.parametrize("ahead_ns", [HOUR_NS // 60, HOUR_NS])
def test_new_prompts_displace_objects_from_the_future_which_go_from_their_end(tmp_path, ahead_ns):
    old = names("old", 100)
    put(open_pool(tmp_path, 100), old)
    for key, used_ns in zip(old, prefix_times(100, time.time_ns() + ahead_ns), strict=True):
        os.utime(path_of(tmp_path, key), ns=(used_ns, used_ns))
    pool, new = open_pool(tmp_path, 100), []
    for prompt in range(5):
        new += (keys := names(f"new{prompt}-", 16))
        assert put(pool, keys, prefix_times(16)) == [OK] * 16

    assert stored(tmp_path) == {*new, *old[:20]}


def test_victims_from_before_the_clock_went_back_are_chosen_again(tmp_path, monkeypatch):
    with monkeypatch.context() as patch:  # the host's clock and the filesystem's are both ahead
        set_clock(patch, HOUR_NS)
        patch.setattr("vllm_kvpool.backends.file.clock.Clock.compare", lambda _: None)
        pool = open_pool(tmp_path, 20)
        for key in names("old", 21):
            put(pool, [key], [time.time_ns() + HOUR_NS])
    put(pool, names("new", 8), prefix_times(8))

    assert stored(tmp_path) == {*names("new", 8), *names("old", 21)[9:]}


@pytest.mark.parametrize("ahead_ns", [HOUR_NS, -HOUR_NS])
def test_a_wrong_host_keeps_the_others_order_and_files(tmp_path, monkeypatch, ahead_ns):
    earlier_ns = time.time_ns() - 5 * 10**9
    put(open_pool(tmp_path, 10), names("k", 10), prefix_times(10, earlier_ns))
    (tmp_path / "kvpool-v1/tmp/00000000-1-ab").touch()  # another host is writing it
    set_clock(monkeypatch, ahead_ns)
    pool = open_pool(tmp_path, 10)
    pool.touch(["k9"], [time.time_ns() + ahead_ns])
    put(pool, names("new", 4), prefix_times(4, time.time_ns() + ahead_ns))

    assert stored(tmp_path) == {*names("k", 5), "k9", *names("new", 4)}
    assert abs(path_of(tmp_path, "new0").stat().st_mtime - time.time()) < 60
    assert temporaries(tmp_path)
