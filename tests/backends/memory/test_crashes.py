"""Processes that are killed or frozen while they use an arena."""

import fcntl
import itertools
import os
import random
import signal
import struct
import time
import traceback
from collections import Counter

import pytest

from testkit.stores.tools import FULL, OK, get, put, value
from vllm_kvpool.backends import Loan

MIB = 1 << 20
SIZES = {f"k{i}": 1 + (i * 7919) % (40_000 if i % 50 == 0 else 3000) for i in range(1500)}
VALUES = {key: value(key, size) for key, size in SIZES.items()}
WRITERS_BYTE, IS_SOUND_AT = 256, 28  # as csrc/arena/layout.h has them

pytestmark = pytest.mark.filterwarnings("ignore:.*fork.*:DeprecationWarning")


@pytest.fixture
def children():
    """The ids of the processes that are still to be killed."""
    pids = []
    yield pids
    for pid in pids:
        os.kill(pid, signal.SIGKILL)
        os.waitpid(pid, 0)


def start(children, work):
    """Runs `work(ready)` in a child, and waits until it has called `ready`."""
    wait_end, ready_end = os.pipe()
    if (pid := os.fork()) == 0:
        try:
            work(lambda: os.write(ready_end, b"."))
            signal.pause()
        except BaseException:
            traceback.print_exc()
        finally:
            os._exit(1)
    children.append(pid)
    os.close(ready_end)
    with open(wait_end, "rb") as pipe:
        assert pipe.read(1)
    return pid


def kill(children, pid):
    children.remove(pid)
    os.kill(pid, signal.SIGKILL)
    assert os.waitpid(pid, 0)[1] == signal.SIGKILL, "it had failed by itself"


def freeze(pid):
    os.kill(pid, signal.SIGSTOP)
    os.waitid(os.P_PID, pid, os.WSTOPPED | os.WEXITED | os.WNOWAIT)


def read(backend, keys):
    """Checks each hit twice, so that its bytes must also stay while it is held."""
    answers = backend.borrow(keys, [SIZES[key] for key in keys])
    loans = {key: loan for key, loan in zip(keys, answers, strict=True) if isinstance(loan, Loan)}
    for key, loan in [*loans.items()] * 2:
        assert bytes(loan.memory) == VALUES[key].obj
    backend.give_back(list(loans.values()))
    return len(loans)


def write(backend, keys):
    return backend.put(keys, [VALUES[key] for key in keys], [time.time_ns()] * len(keys))


def test_random_kills_and_freezes_leave_right_bytes_and_all_of_the_room(arena, children):
    rng, seeds, seen = random.Random(0), itertools.count(), Counter()
    backend, names = arena.backend(timeout_s=0.02), list(SIZES)

    def churn(ready):
        own, turns = arena.backend(timeout_s=60), random.Random(seed)
        batches = [turns.sample(names, 100) for _ in range(8)]
        ready()
        for keys in itertools.cycle(batches):
            if seed % 3 == 0:
                read(own, keys)
                own.touch(keys, [time.time_ns()] * len(keys))
            else:
                write(own, keys)
                own.remove(turns.choice(batches)[:30])

    def is_unsound():
        with arena.path.open("rb") as file:
            return os.pread(file.fileno(), 4, IS_SOUND_AT) == bytes(4)

    while seen["rounds"] < 150 or seen["killed within a change"] < 5:
        seen["rounds"] += 1
        assert seen["rounds"] < 5000, seen
        while len(children) < 3:
            seed = next(seeds)
            start(children, churn)
        time.sleep(rng.uniform(0, 0.003))
        pid = rng.choice(children)
        if rng.random() < 0.4:
            kill(children, pid)
            continue
        freeze(pid)
        started = time.monotonic()
        seen["hits"] += read(backend, rng.sample(names, 100))
        try:
            assert set(write(backend, rng.sample(names, 10))) <= {OK, FULL}
            os.kill(pid, signal.SIGCONT)
        except TimeoutError:  # it has the lock
            seen["killed within a change"] += is_unsound()
            kill(children, pid)
        assert time.monotonic() - started < 5

    for pid in children.copy():
        kill(children, pid)
    assert seen["hits"]
    assert read(backend, names) == len({entry.key for entry in backend.entries("")})
    arena.backend(serving=False).wipe_leftovers()
    num_zeros = sum(VALUES[key].obj.count(0) - size for key, size in backend.entries(""))
    assert arena.path.read_bytes()[-MIB:].count(0) == MIB + num_zeros  # nothing else is left
    assert put(backend, ["whole"], MIB) == get(backend, ["whole"], MIB) == [OK]
    assert put(backend, [f"n{i}" for i in range(4094)], 1) == [OK] * 4094
    assert len(list(backend.entries("n"))) == 4094  # no record is lost either


def test_a_writer_that_is_frozen_with_the_lock_costs_saves_and_no_hit(arena):
    backend = arena.backend(timeout_s=0.1)
    put(backend, ["key"])
    with arena.path.open("r+b") as file:
        lock = struct.pack("hhqqi", fcntl.F_WRLCK, os.SEEK_SET, WRITERS_BYTE, 1, 0)
        fcntl.fcntl(file, fcntl.F_OFD_SETLK, lock)
        with pytest.raises(TimeoutError, match="may be frozen"):
            put(backend, ["new"])
        newcomer = arena.backend()
        assert newcomer.exists(["key"]) == newcomer.touch(["key"], [0]) == [OK]
        assert get(newcomer, ["key"]) == [OK]
    assert put(backend, ["new"]) == [OK]


def test_what_a_killed_process_held_is_free_although_its_child_lives(arena, children):
    backend = arena.backend()
    put(backend, ["read"])
    stay_end, leave_end = os.pipe()

    def hold(ready):
        own = arena.backend()
        loans = own.borrow(["read"], [4096]) + own.borrow_room(["written"], [4096], [2**62])
        if os.fork() == 0:
            os.close(leave_end)
            ready()
            os.read(stay_end, 1)
            os._exit(0)
        while loans:
            signal.pause()

    try:
        pid = start(children, hold)
        assert put(backend, ["whole"], MIB) == [FULL]
        kill(children, pid)
        assert put(backend, ["whole"], MIB) == [OK]
    finally:
        os.close(leave_end)
        os.close(stay_end)


def test_a_maker_that_is_frozen_or_killed_holds_nobody_past_the_deadline(arena, children):
    def make(ready):
        def stop(*_):
            ready()
            signal.pause()

        os.posix_fallocate = stop
        arena.backend()

    pid = start(children, make)
    for serving in (True, False):
        with pytest.raises(TimeoutError, match="still making"):
            arena.backend(timeout_s=0.05, serving=serving)
    kill(children, pid)
    assert arena.keys() == []
    assert put(arena.backend(), ["key"]) == [OK]
