"""Different users, root and containers on one folder. The kernel checks each of their calls."""

import ctypes
import errno
import os
import platform
import shutil
import signal
import struct
import subprocess
import time
from contextlib import contextmanager
from pathlib import Path

import pytest

from testkit.stores.file_pools import (
    ABSENT,
    OK,
    command,
    fill,
    is_served,
    names,
    open_pool,
    path_of,
    prefix_times,
    put,
    stored,
    temporaries,
    value,
)
from vllm_kvpool.backends import ConfigError, Outcome

ROOT, ALICE, BOB, ENGINES = 0, 1001, 1002, 2000
# Anyone but root needs a range of ids in /etc/subuid, which `useradd` gives.
AS_ROOT = ["unshare"] if os.geteuid() == 0 else ["unshare", "--map-root-user", "--map-auto"]


@contextmanager
def user(uid):
    os.setgroups([ENGINES] if uid else [])
    os.setresgid(uid, uid, ROOT)
    os.setresuid(uid, uid, ROOT)
    try:
        yield
    finally:
        os.setresuid(ROOT, ROOT, ROOT)
        os.setresgid(ROOT, ROOT, ROOT)


def in_new_folder(name, owner, group, mode):
    """Runs a story on a filesystem that only this process sees, and every user can reach."""
    subprocess.run(["mount", "-t", "tmpfs", "tmpfs", "/mnt"], check=True)
    (root := Path("/mnt/pool")).mkdir()
    os.chown(root, owner, group)
    root.chmod(mode)
    os.umask(0o077)
    globals()[name](root)


def tell(story, owner=ROOT, group=ENGINES, mode=0o770):
    argv = command(in_new_folder, story.__name__, owner, group, mode)
    subprocess.run([*AS_ROOT, "--mount", *argv], check=True)


def hits_keep_a_prefixs_start(root):
    groups = [names("full", 16), names("sliding", 16)]
    with user(ALICE):
        alices = open_pool(root, 48)
        for keys in groups:
            put(alices, keys, prefix_times(16, time.time_ns() - 10**9))
        fill(alices, names("unused", 8))
    with user(BOB):
        pool, times = open_pool(root), prefix_times(16)
        for keys in groups:  # in chunks, start first
            pool.touch(keys[:8], times[:8])
            pool.touch(keys[8:], times[8:])
        fill(pool, names("new", 24))
    assert stored(root) == {*groups[0][:12], *groups[1][:12], *names("new", 24)}

    with user(ALICE):  # the owner's later use counts too, though the note is Bob's
        alices.touch(["full11"], [time.time_ns()])
        fill(alices, names("newer", 24))
    assert stored(root) == {"full11", *names("new", 24)[1:], *names("newer", 24)}
    assert [path.name for path in root.rglob("*.used")] == ["full11.safetensors.used"]


def test_a_hit_on_another_users_prefix_keeps_its_order():
    tell(hits_keep_a_prefixs_start)


def anothers_wrong_clock(root):
    with user(ALICE):
        put(open_pool(root, 20), names("old", 20), prefix_times(20, time.time_ns() + 10**13))
    with user(BOB):
        put(open_pool(root), names("new", 8), prefix_times(8))
        (root / "kvpool-v1/victims").unlink()  # so that the next put reads the times again
        put(open_pool(root), names("newer", 8), prefix_times(8))
    assert stored(root) == {*names("old", 4), *names("new", 8), *names("newer", 8)}


def test_another_users_objects_from_the_future_are_evicted_in_order():
    tell(anothers_wrong_clock)


def take_turns(root, users):
    for turn, uid in enumerate(users):
        with user(uid):
            pool = open_pool(root, 30)
            assert all(is_served(pool, key) for key in stored(root))
            fill(pool, names(f"{turn}-", 40))
            assert stored(root) == set(names(f"{turn}-", 40)[10:])


def root_and_the_owner(root):
    take_turns(root, [ROOT, ALICE, ROOT, ALICE])


def test_root_locks_no_user_out_of_their_private_folder():
    tell(root_and_the_owner, ALICE, ALICE, 0o700)


def a_group_and_a_deletion(root):
    take_turns(root, [ROOT, ALICE, BOB])
    for restorer in (ROOT, ALICE):
        with user(restorer):
            pool = open_pool(root)
        shutil.rmtree(root)
        with user(restorer):
            fill(pool, ["a"])
        assert (root.stat().st_gid, root.stat().st_mode & 0o777) == (ENGINES, 0o770)
        take_turns(root, [BOB, ALICE])


def test_a_group_keeps_its_access_whoever_restores_a_deleted_folder():
    tell(a_group_and_a_deletion)


def readable_by(uid, root):
    with user(uid):
        found = subprocess.run(["find", root, "-type", "f", "-readable"], capture_output=True)
    return found.stdout.split()


def a_stranger_reads_nothing(root):
    with user(ALICE):
        fill(pool := open_pool(root), ["a"])
        assert is_served(pool, "a")
    assert readable_by(ALICE, root) and not readable_by(BOB, root)


@pytest.mark.parametrize(("owner", "mode"), [(ALICE, 0o755), (ALICE, 0o750), (ROOT, 0o1777)])
def test_a_folder_is_private_unless_it_was_opened_to_other_writers(owner, mode):
    tell(a_stranger_reads_nothing, owner, ENGINES, mode)


def an_open_pool_is_closed(root):
    for uid in (ALICE, ROOT):
        with user(ALICE):
            fill(open_pool(root), ["a"])
        subprocess.run(["chmod", "-R", "go+rX", root], check=True)  # as release 0.1.0 left it
        assert readable_by(BOB, root)
        with user(uid):
            assert is_served(open_pool(root), "a")
        assert not readable_by(BOB, root)


def test_a_start_up_closes_a_pool_that_others_could_read():
    tell(an_open_pool_is_closed, ALICE, ENGINES, 0o755)


def a_planted_pool_is_refused(root):
    with user(BOB):
        fill(open_pool(root), ["planted"])
    subprocess.run(["chmod", "-R", "go+rwX", root / "kvpool-v1"], check=True)
    for uid in (ALICE, ROOT):
        with user(uid), pytest.raises(ConfigError, match=f"belongs to user {BOB}.*folder of your"):
            open_pool(root)


def test_another_users_pool_in_a_folder_like_tmp_is_refused():
    tell(a_planted_pool_is_refused, ROOT, ROOT, 0o1777)


def closed_files(root):
    with user(ALICE):
        fill(pool := open_pool(root, 10), ["bucket", "file", "other"])
    for path in (path_of(root, "bucket").parent, path_of(root, "file")):  # as release 0.1.0's root
        os.chown(path, ROOT, ROOT)
    before = path_of(root, "file").stat().st_mtime_ns
    with user(ALICE):
        assert pool.exists(["bucket", "other"]) == [ABSENT, OK]
        assert pool.get(["bucket", "file"], [value("a")] * 2) == [ABSENT, Outcome.DAMAGED]
        pool.touch(["file"], [time.time_ns()])
        assert path_of(root, "file").stat().st_mtime_ns == before
        fill(open_pool(root), ["file"])
        assert is_served(pool, "file")
        fill(pool, names("k", 20))  # which scans past the closed bucket
    open_pool(root)
    with user(ALICE):
        assert is_served(pool, "bucket")


def test_what_is_closed_to_a_user_costs_only_its_keys_until_root_starts_again():
    tell(closed_files, ALICE, ALICE, 0o700)


def refuse_chosen_times():
    """Has the kernel refuse `utimensat` for good, as some mounts do for all but one user."""
    number = {"x86_64": 280, "aarch64": 88}[platform.machine()]
    load_number, jump_if_equal, give, refusal, allow = 0x20, 0x15, 0x06, 0x50000, 0x7FFF0000
    steps = [(load_number, 0, 0, 0), (jump_if_equal, 0, 1, number)]
    steps += [(give, 0, 0, refusal | errno.EPERM), (give, 0, 0, allow)]
    code = ctypes.create_string_buffer(b"".join(struct.pack("HBBI", *step) for step in steps))
    program = struct.pack("HP", len(steps), ctypes.addressof(code))
    set_seccomp, as_filter = 22, 2
    assert ctypes.CDLL(None).prctl(set_seccomp, as_filter, program, 0, 0) == 0


def without_chosen_times(root):
    refuse_chosen_times()
    pool = open_pool(root, 32)
    put(pool, names("hit", 16), prefix_times(16))
    put(pool, names("saved", 16), prefix_times(16))
    pool.touch(names("hit", 16), prefix_times(16))
    fill(pool, names("new", 4))
    assert stored(root) == {*names("hit", 16), *names("saved", 12), *names("new", 4)}
    fill(pool, names("newer", 16))
    assert stored(root) == {*names("hit", 12), *names("new", 4), *names("newer", 16)}


def test_a_prefix_keeps_its_order_where_no_mtime_can_be_chosen():
    tell(without_chosen_times)


def contained(root, role):
    """Each container has the same host name, and no process but this one."""
    subprocess.run(["mount", "-t", "tmpfs", "tmpfs", "/proc"], check=True)
    if role == "writer" and os.fork():  # under a process id that the other container lacks
        return os.wait()
    pool = open_pool(root)
    if role == "writer":
        os.rename = lambda *_: os.kill(os.getpid(), signal.SIGKILL)
        put(pool, ["a"])
    return None


def test_a_container_that_cannot_tell_its_host_leaves_anothers_temporary_files(tmp_path):
    for role in ("writer", "newcomer"):
        argv = command(contained, tmp_path, role)
        subprocess.run(["unshare", "-Urmpf", *argv], check=True)
        assert len(temporaries(tmp_path)) == 1
