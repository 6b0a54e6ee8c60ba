"""Nothing of an object that has left the arena is in its file after a wipe."""

import os
import random
import struct
import threading
from concurrent.futures import ThreadPoolExecutor

import pytest

from testkit.commands import kvpool, pool
from testkit.servers import Arena
from testkit.stores.tools import ABSENT, FULL, OK, get, put
from vllm_kvpool.backends import Loan
from vllm_kvpool.format import keys

MIB = 1 << 20
SOUNDNESS_AT, STAINS_AT, BUCKETS_AT = 28, 64, 4096  # as csrc/arena/layout.h has them


def room_of(arena, capacity=MIB):
    """The part of the file that holds objects."""
    return arena.path.read_bytes()[-capacity:]


def fill(backend, key, size, used_ns):
    """No byte of the value is zero, so that counting finds any that is left."""
    return backend.put([key], [memoryview(bytearray(b"\xa5" * size))], [used_ns])


def num_stray_bytes(arena, backend, capacity=MIB):
    stored_bytes = sum(entry.size for entry in backend.entries(""))
    return capacity - room_of(arena, capacity).count(0) - stored_bytes


def wipe(arena, timeout_s=10):
    """As `kvpool clear` does."""
    arena.backend(timeout_s, serving=False).wipe_leftovers()


@pytest.mark.parametrize(
    "seed", [0, *(pytest.param(n, marks=pytest.mark.soak) for n in range(1, 8))]
)
def test_after_a_wipe_the_file_has_only_the_stored_objects(arena, seed):
    rng, backend, loans = random.Random(seed), arena.backend(), []
    largest = (300, 20_000, 200_000, 600_000)[seed % 4]  # the first runs out of records
    fill_count, num_stained = (5000 if largest == 300 else 0), 0
    for number in range(fill_count):
        fill(backend, f"small{number}", rng.randint(1, largest), number)
    for step in range(fill_count, fill_count + 1500):
        key, size, chance = f"key{rng.randrange(300)}", rng.randint(1, largest), rng.random()
        if chance < 0.7:
            fill(backend, key, size, step)
        elif chance < 0.8:
            backend.remove([key])
        elif chance < 0.85:
            (room,) = backend.borrow_room([key], [size], [step])
            if isinstance(room, Loan):
                room.memory[: size // 2] = b"\xa5" * (size // 2)
                loans.append(room)
        elif chance < 0.9 and (entries := list(backend.entries(""))):
            key, size = rng.choice(entries)
            loans += backend.borrow([key], [size])
            backend.remove([key] * rng.randrange(2))
        elif chance < 0.94:
            backend.wipe_leftovers()  # a sweep, while loans are out
        elif chance > 0.97:
            backend.give_back(loans)
            loans.clear()
            stored = set(backend.entries(""))
            num_stained += num_stray_bytes(arena, backend) > 0
            wipe(arena)
            assert num_stray_bytes(arena, backend) == 0
            assert set(backend.entries("")) == stored
    assert num_stained > 10


def test_the_key_of_an_object_goes_with_it(arena):
    backend = arena.backend()
    fill(backend, "a-long-key-of-an-evicted-tenant", MIB, 1)
    fill(backend, "new", 100, 2)
    fill(backend, "removed-tenant", 100, 3)
    backend.remove(["removed-tenant"])
    assert b"tenant" not in arena.path.read_bytes()


def test_a_wipe_touches_only_what_eviction_has_freed(arena):
    backend, bait_at = arena.backend(), MIB - 64
    for number in range(4100):  # past the records, and far short of the bytes
        fill(backend, f"key{number}", 100 if number < 4094 else 10, number)
    backend.stable_memory()[0][bait_at] = 1
    wipe(arena)
    assert num_stray_bytes(arena, backend) == room_of(arena)[bait_at] == 1


@pytest.mark.parametrize("soundness", [0, 1], ids=["a writer that died", "release 0.1.0"])
def test_all_free_room_is_zeroed_after_a_writer_that_kept_no_account(arena, soundness):
    backend = arena.backend()
    for number in range(5):
        fill(backend, f"key{number}", 1001, number)
    backend.remove(["key0", "key2"])
    with arena.path.open("r+b") as file:
        os.pwrite(file.fileno(), struct.pack("<I", soundness), SOUNDNESS_AT)
        os.pwrite(file.fileno(), bytes(BUCKETS_AT - STAINS_AT), STAINS_AT)
    backend.stable_memory()[0][:] = b"\xa5" * MIB
    wipe(arena)
    assert num_stray_bytes(arena, backend) == 0 and len(arena.keys()) == 3


def test_the_command_waits_for_a_loan_and_fails_if_it_is_kept(arena):
    engine = arena.backend()
    fill(engine, "evicted", MIB, 1)
    loans = engine.borrow_room(["new"], [MIB // 2], [2])  # which still has the other's bytes
    with pytest.raises(OSError, match="still holds 1 "):
        wipe(arena, timeout_s=0.1)
    threading.Timer(0.1, engine.give_back, [loans]).start()
    wipe(arena)
    assert room_of(arena) == bytes(MIB)


@pytest.mark.parametrize("num_wipes", [3, pytest.param(30, marks=pytest.mark.soak)])
def test_wipes_beside_saves_end_and_harm_no_object(num_wipes):
    done = threading.Event()

    def save(name):
        backend, rng, num_hits = arena.backend(), random.Random(name), 0
        while not done.is_set() or not num_hits:
            key, size = f"{name}{rng.random()}", rng.randint(1, 100_000)
            assert put(backend, [key], size) == [OK]
            num_hits += get(backend, [key], size) == [OK]

    with Arena("2MB") as arena, ThreadPoolExecutor(2) as threads:
        arena.backend()
        savers = [threads.submit(save, name) for name in "ab"]
        try:
            for _ in range(num_wipes):
                wipe(arena)
        finally:
            done.set()
        for saver in savers:
            saver.result()


def test_a_command_on_a_host_with_no_arena_says_where_to_run_it(arena):
    command = arena.backend(serving=False)
    put(command, ["test"])
    assert "each host" in command.what_stays()
    assert arena.backend().what_stays() == arena.backend(serving=False).what_stays() == ""


def test_a_mark_outlasts_all_else_and_takes_no_share_of_the_pins(arena):
    backend, until_ms = arena.backend(), 2**42
    assert put(backend, ["pinned"], MIB // 4) == backend.pin(["pinned"], [0], until_ms) == [OK]
    put(backend, ["rest"], 3 * MIB // 4)
    assert backend.put_marks(["mark"], memoryview(bytearray(1))) == [OK]
    assert backend.pinned_bytes() == MIB // 4

    assert fill(backend, "whole", MIB, 2**62) == [FULL]
    assert backend.exists(["mark", "pinned"]) == [OK, ABSENT]
    assert put(backend, ["next"], MIB // 4) == backend.pin(["next"], [0], until_ms) == [OK]


def test_a_pin_passes_to_its_heir(arena):
    backend, size = arena.backend(), MIB // 4
    put(backend, ["old", "heir", "plain"], size)
    assert backend.pin(["old"], [size], 2**42) == [OK]
    for key, heir in (("old", "absent"), ("plain", "old"), ("old", "heir")):
        assert backend.pass_pins([key], [heir]) == [OK] and backend.pinned_bytes() == size
    put(backend, ["a", "b", "c"], size)
    assert backend.exists(["old", "heir"]) == [ABSENT, OK]


def test_clear_leaves_no_byte_of_a_salt_whose_object_was_evicted_earlier(arena):
    backend, prefix = arena.backend(), keys.pool_prefix("default", "0" * 32)
    fill(backend, keys.tagged_prefix(prefix, keys.salt_tag("gone")) + "key", MIB, 1)
    backend.put([prefix + "key"], [memoryview(bytearray(1001))], [2])
    assert b"\xa5" * 16 in room_of(arena)
    assert kvpool("clear", "--salt=gone", "--yes", *pool(**arena.options)).returncode == 0
    assert b"\xa5\xa5" not in room_of(arena) and backend.exists([prefix + "key"]) == [OK]
