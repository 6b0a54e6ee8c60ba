"""No damage to an arena's index kills or hangs its users, or outlasts `kvpool clear`."""

import json
import mmap
import random
import subprocess
import time
from contextlib import closing, contextmanager

import pytest

from testkit.commands import kvpool, pool
from testkit.servers import Arena
from testkit.stores.file_pools import command
from testkit.stores.tools import ABSENT, OK, get, put
from vllm_kvpool.backends import expiring_key
from vllm_kvpool.format import keys
from vllm_kvpool.runtime import wall_ms

MIB = 1 << 20
# As csrc/arena/layout.h has them, for an arena of 1 MiB.
BUCKETS_AT, RECORD_BYTES, LINKS_BYTES = 4096, 272, 40
RECORDS_AT = BUCKETS_AT + 2048 * 64
LINKS_AT = RECORDS_AT + 4096 * RECORD_BYTES
NUM_USED = 150  # records, about


@contextmanager
def bytes_of(arena):
    with arena.path.open("r+b") as file, mmap.mmap(file.fileno(), 0) as mapped:
        yield mapped


def damage(data, rng):
    """One bit, word or page, in a part of the index that is in use."""
    record_at = RECORDS_AT + rng.randrange(NUM_USED) * RECORD_BYTES
    at = rng.choice(
        [
            rng.randrange(80),  # the header, and the count of wipes
            2176 + rng.randrange(24),  # the sums of the pins
            rng.randrange(BUCKETS_AT, RECORDS_AT),
            record_at + rng.randrange(40),
            record_at + rng.randrange(100),  # with the holders and the key
            *[LINKS_AT + rng.randrange(NUM_USED * LINKS_BYTES)] * 2,
        ]
    )
    if (chance := rng.random()) < 0.6:
        data[at] ^= 1 << rng.randrange(8)
    elif chance < 0.85:  # the number of another record, which no check of its range would catch
        at -= at % 4
        data[at : at + 4] = rng.randrange(NUM_USED).to_bytes(4, "little")
    else:
        at -= at % 4096
        data[at : at + 4096] = rng.choice([bytes(4096), rng.randbytes(4096)])


def use(backend, rng, num_calls):
    for _ in range(num_calls):
        stems = [f"key{number}" for number in rng.sample(range(300), 8)]
        names = [expiring_key(stem, 5) if stem.endswith("7") else stem for stem in stems]
        size, chance = rng.choice([100, 4096, 4096, 9000, 9000, 70_000]), rng.random()
        buffers = [memoryview(bytearray(b"\xa5" * size)) for _ in names]
        if chance < 0.6:
            backend.put(names, buffers, [time.time_ns()] * len(names))
        elif chance < 0.7:
            backend.get(names, buffers)
            backend.touch(names, [time.time_ns()] * len(names))
        elif chance < 0.8:
            backend.pin(names, [size] * len(names), wall_ms() + rng.choice([0, 60_000]))
            backend.pass_pins(names[:4], names[4:])
        elif chance < 0.9:
            backend.remove(names)
        elif chance < 0.95:
            backend.expiries(stems)
            backend.remove_expired(wall_ms())
        else:
            backend.usage()
            backend.wipe_leftovers()


def damage_at_random(first_seed, num_seeds):
    with Arena("1MB") as arena, closing(arena.backend(60)) as engine, bytes_of(arena) as data:
        clearer, whole = arena.backend(60, serving=False), memoryview(bytearray(MIB))
        for seed in range(first_seed, first_seed + num_seeds):
            print(seed, flush=True)
            use(engine, rng := random.Random(seed), 40)
            for _ in range(rng.randint(1, 3)):
                damage(data, rng)
                use(engine, rng, rng.choice([0, 20]))
            engine.wipe_leftovers()  # which drops the holds that damage has given it
            clearer.clear("")
            clearer.wipe_leftovers()
            assert arena.keys() == []
            assert engine.put(["whole"], [whole], [0]) == engine.exists(["whole"]) == [OK]
            engine.remove(["whole"])
            assert (
                engine.put(["a"], [whole[: MIB // 4]], [0]) == engine.pin(["a"], [0], 2**42) == [OK]
            )
            engine.remove(["a"])


@pytest.mark.parametrize("seeds", [(0, 100), pytest.param((100, 5000), marks=pytest.mark.soak)])
def test_random_damage_fails_no_call_and_costs_no_room(seeds):
    """In a process of its own, which the failure may kill."""
    argv = command(damage_at_random, *seeds)
    done = subprocess.run(argv, capture_output=True, text=True, timeout=600, check=False)
    assert done.returncode == 0, f"seed {done.stdout.split()[-1:]}: {done.stderr[-1000:]}"


@pytest.mark.parametrize("at", [0, 8, 16, 24, 32, 40, 44, 48, LINKS_AT + 2 * LINKS_BYTES])
def test_damage_to_what_is_derived_costs_no_object(arena, at):
    engine, names = arena.backend(), [f"key{number}" for number in range(100)]
    put(engine, names)
    with bytes_of(arena) as data:
        data[at + 3] ^= 0x40
    assert put(engine, ["new"]) == [OK]
    engine.wipe_leftovers()
    assert get(arena.backend(), [*names, "new"]) == [OK] * 101


def test_a_sweep_finds_a_tree_that_is_lost_and_says_so(arena, caplog):
    engine = arena.backend()
    put(engine, ["old"], MIB)
    with bytes_of(arena) as data:
        data[48:52] = bytes(4)  # the root of the ages, so that nothing seems evictable
    engine.wipe_leftovers()
    assert put(engine, ["new"]) == [OK] and "damaged, and rebuilt it" in caplog.text


def test_a_salts_object_with_a_damaged_key_fails_no_command_and_is_erased(arena):
    engine, prefix = arena.backend(), keys.pool_prefix("default", "0" * 32)
    due = expiring_key(keys.tagged_prefix(prefix, keys.salt_tag("gone")) + "key", 5)
    engine.put([due], [memoryview(bytearray(b"\xa5" * 100))], [1])
    put(engine, [prefix + "kept"], 1)
    with bytes_of(arena) as data:
        data[data.find(due.encode()) + 20] ^= 0x80

    assert engine.remove_expired(wall_ms()) == 0 and engine.exists([due]) == [ABSENT]
    (stats,) = json.loads(kvpool("stats", "--json", *pool(**arena.options)).stdout)["stores"]
    assert stats["used_bytes"] == 1
    assert kvpool("clear", "--salt=gone", "--yes", *pool(**arena.options)).returncode == 0
    assert b"\xa5" * 8 not in arena.path.read_bytes() and get(engine, [prefix + "kept"], 1) == [OK]


def test_a_record_whose_size_has_grown_costs_no_other_object():
    with Arena("1MB") as arena, closing(arena.backend(60)) as engine, bytes_of(arena) as data:
        names = [f"key{number}" for number in range(100)]
        assert engine.put(names, [memoryview(bytearray(4096))] * 100, [1] * 100) == [OK] * 100
        size_at = data.find((4096).to_bytes(8, "little"), RECORDS_AT)
        data[size_at + 2] ^= 4  # 256 KiB more
        engine.wipe_leftovers()
        assert engine.exists(names).count(OK) == 99
