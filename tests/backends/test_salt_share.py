"""`salt_share` on a real folder, a real arena, and both as tiers."""

import itertools
import mmap
import random
import time
from collections import Counter
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack
from pathlib import Path

import pytest

from testkit.servers import Arena
from testkit.stores.file_pools import run_on_tmpfs
from testkit.stores.tools import ABSENT, OK, get, put, value
from vllm_kvpool.backends import Context, Span, address_of, expiring_key
from vllm_kvpool.backends.base import PROBE_KEY
from vllm_kvpool.backends.file import eviction
from vllm_kvpool.backends.file.folder import Folder
from vllm_kvpool.backends.shares import tenant_of
from vllm_kvpool.format import keys
from vllm_kvpool.runtime import wall_ms
from vllm_kvpool.store.open import open_backend
from vllm_kvpool.store.retention.erasure import Erasure

SIZE, SLOTS = 16 << 10, 64  # an object, and how many a pool has room for
HOUR_MS = 3_600_000
_numbers = itertools.count()


def prompt(salt, length, erased_ms=0):
    """The keys of a new prompt's blocks."""
    tag = salt and Erasure(keys.salt_tag(salt), erased_ms).tag
    prefix = keys.tagged_prefix(keys.pool_prefix("", "0" * 32), tag)
    return [keys.object_key(prefix, 0, 0, 0, keys.digest(next(_numbers))) for _ in range(length)]


def save(engine, names, size=SIZE, age_s=0, batch=4):
    """Dated as a request dates its blocks. No share makes a store look full to its breaker."""
    used_ns = time.time_ns() - age_s * 10**9
    for first in range(0, len(names), batch):
        some = names[first : first + batch]
        dates = [used_ns - 160 * (first + index) for index in range(len(some))]
        assert engine.put(some, [value(key, size) for key in some], dates) == [OK] * len(some)
    return names


def flood(engine, salt="mallory", slots=10 * SLOTS):
    """Gives its last prompt."""
    return [save(engine, prompt(salt, 4)) for _ in range(slots // 4)][-1]


class Pool(ExitStack):
    def __init__(self, stores, folder, capacity=SLOTS * SIZE):
        super().__init__()
        self.stores = stores
        self.options = self.enter_context(Arena(capacity)).options
        self.options |= {"fs_storage_path": str(folder), "fs_capacity": capacity}

    def engine(self, share=0.25, stores=None, serving=True):
        context = Context(self.options | {"salt_share": share}, 60, 60, serving=serving)
        backend = open_backend(stores or self.stores, context)
        self.callback(backend.close)
        backend.connect()
        memory = memoryview(mmap.mmap(-1, 4 << 20))
        backend.register(Span(address_of(memory), len(memory)))
        return backend

    def held(self, *salts, unit=SIZE):
        """What each salt holds, in a list for each store."""
        rows = []
        for store in self.stores:
            sizes = Counter()
            for key, size in self.engine(None, [store], serving=False).entries("kvp2:"):
                sizes[tenant_of(key)] += size / unit
            rows.append([sizes[salt and keys.salt_tag(salt)] for salt in salts])
        return rows

    def assert_holds(self, **slots):
        salts = ["" if salt == "unsalted" else salt for salt in slots]
        assert self.held(*salts) == [list(slots.values())] * len(self.stores)


@pytest.fixture(params=["file", "memory", "memory,file"])
def pool(request, tmp_path):
    with Pool(request.param.split(","), tmp_path) as pool:
        yield pool


one_store = pytest.mark.parametrize("pool", ["file", "memory"], indirect=True)


def test_without_the_option_a_flood_takes_everything_and_leaves_no_account(pool, tmp_path):
    engine = pool.engine(None)
    save(engine, prompt("alice", SLOTS))
    flood(engine, slots=SLOTS)
    pool.assert_holds(alice=0, mallory=64)
    assert not Path(Folder(str(tmp_path)).shares_file).exists()


def test_a_flood_takes_only_its_share_and_from_the_end_of_a_prefix(pool):
    engine = pool.engine()
    document = save(engine, prompt("alice", SLOTS))
    latest = flood(engine)
    pool.assert_holds(alice=48, mallory=16)
    assert get(engine, document + latest, SIZE) == [OK] * 48 + [ABSENT] * 16 + [OK] * 4


def test_free_room_is_anyones_until_a_tenant_within_its_share_wants_it(pool):
    engine = pool.engine()
    save(engine, prompt("alice", 8))
    flood(engine, slots=2 * SLOTS)
    pool.assert_holds(alice=8, mallory=56)
    for salt in ("alice", "bob", "alice", "bob"):
        save(engine, prompt(salt, 4))
        flood(engine, slots=16)
    pool.assert_holds(alice=16, bob=8, mallory=40)


@one_store
def test_among_tenants_within_their_shares_the_oldest_goes(pool):
    engine = pool.engine(0.5)
    documents = [save(engine, prompt(salt, 16)) for salt in "abcd"]
    engine.touch(documents[0], [time.time_ns()] * 16)
    flood(engine, slots=2 * SLOTS)
    pool.assert_holds(a=16, b=0, c=0, d=16, mallory=32)


@one_store
def test_a_prompt_longer_than_the_share_keeps_its_start_and_then_goes_from_its_end(pool):
    engine = pool.engine()
    save(engine, prompt("alice", SLOTS))
    long = save(engine, prompt("mallory", 40))
    assert engine.exists(long) == [OK] * 16 + [ABSENT] * 24
    save(engine, prompt("mallory", 5))
    assert engine.exists(long) == [OK] * 11 + [ABSENT] * 29


@one_store
@pytest.mark.parametrize(("share", "taken"), [(0, 0), (0.01, 0), (0.1, 6), (1, 64)])
def test_any_share_holds_and_none_keeps_out_a_probe_or_a_mark(pool, share, taken):
    engine = pool.engine(share)
    save(engine, prompt("alice", SLOTS))
    flood(engine, slots=2 * SLOTS)
    pool.assert_holds(alice=64 - taken, mallory=taken)
    own = [f"{PROBE_KEY}-0-1", "kvpool-mark:any"]
    assert put(engine, own[:1]) + engine.put_marks(own[1:], value("", 1)) == [OK, OK]
    assert engine.exists(own) == [OK, OK]


@one_store
def test_requests_with_no_salt_are_one_tenant(pool):
    engine = pool.engine()
    save(engine, prompt("alice", SLOTS))
    flood(engine, "", 2 * SLOTS)
    pool.assert_holds(alice=48, unsalted=16)


@one_store
def test_expiring_objects_and_those_from_after_an_erasure_count_as_their_salts(pool):
    engine = pool.engine()
    save(engine, prompt("alice", SLOTS))
    for turn in range(32):
        names = prompt("mallory", 4, erased_ms=turn % 3)
        save(engine, [expiring_key(key, wall_ms() + HOUR_MS + turn) for key in names])
    pool.assert_holds(alice=48, mallory=16)
    assert engine.remove_expired(wall_ms() + 2 * HOUR_MS) == 16
    save(engine, prompt("alice", 16))
    flood(engine, slots=SLOTS)
    pool.assert_holds(alice=48, mallory=16)


@one_store
def test_pins_count_towards_the_share_and_still_hold(pool):
    engine = pool.engine(0.125)
    pinned = save(engine, prompt("alice", 4))
    assert engine.pin(pinned, [SIZE] * 4, wall_ms() + HOUR_MS) == [OK] * 4
    save(engine, prompt("alice", SLOTS - 4))
    for _ in range(16):
        names = save(engine, prompt("mallory", 4))
        outcomes = engine.pin(names, [SIZE] * 4, wall_ms() + HOUR_MS)
        pinned += [key for key, outcome in zip(names, outcomes, strict=True) if outcome is OK]
    pool.assert_holds(alice=56, mallory=8)
    assert engine.exists(pinned) == [OK] * 12


@one_store
def test_what_nobody_has_used_for_a_day_is_anyones(pool):
    engine = pool.engine()
    save(engine, prompt("gone", 32), age_s=25 * 3600)
    save(engine, prompt("alice", 32), age_s=23 * 3600)
    flood(engine, slots=2 * SLOTS)
    pool.assert_holds(gone=0, alice=32, mallory=32)


def test_engines_that_flood_at_once_or_restart_have_one_share_between_them(pool):
    save(pool.engine(None), prompt("alice", SLOTS))  # from before the option was set
    for _ in range(2):
        engines = [pool.engine() for _ in range(4)]
        with ThreadPoolExecutor(4) as threads:
            list(threads.map(lambda engine: flood(engine, slots=80), engines))
        for engine in engines:
            engine.close()
        pool.assert_holds(alice=48, mallory=16)


@one_store
def test_a_flood_of_many_sizes_takes_at_most_a_sixteenth_more(pool):
    engine, rng = pool.engine(), random.Random(0)
    for _ in range(4 * SLOTS):
        save(engine, prompt("alice", 1), SIZE // 4, age_s=rng.randrange(1, 1000))
    for _ in range(5 * SLOTS):
        latest = save(engine, prompt("mallory", 1), rng.randrange(SIZE // 8, 2 * SIZE))
    ((alice, mallory),) = pool.held("alice", "mallory")
    assert alice >= SLOTS * (1 - 1 / 4 - 1 / 16) - 2 and 8 < mallory <= 16
    assert engine.exists(latest) == [OK]


def test_small_objects_take_only_their_share_of_an_arenas_records(tmp_path):
    with Pool(["memory"], tmp_path) as pool:
        engine = pool.engine()
        save(engine, prompt("alice", 4094), 64, batch=256)
        for _ in range(32):
            save(engine, prompt("mallory", 256), 64, batch=256)
        assert pool.held("alice", "mallory", unit=64) == [[3071, 1023]]


def test_a_share_holds_in_an_arena_that_is_sampled(tmp_path):
    """Four floods take turns, so that their records form a pattern."""
    count, size = 8320, 32 << 10
    with Pool(["memory"], tmp_path, count * size) as pool:
        engine = pool.engine(0.125)
        for salt in ["alice"] * (count // 16) + list("abcd") * (count // 32):
            dates = [time.time_ns()] * 16
            loans = engine.borrow_room(prompt(salt, 16), [size] * 16, dates)
            loans = [loan for loan in loans if loan is not OK]
            engine.publish(loans)
            engine.give_back(loans)
        for held in pool.held(*"abcd", unit=count * size)[0]:
            assert 0.09 < held < 0.13


def test_a_share_holds_in_a_folder_that_is_sampled_and_each_scan_is_bounded(tmp_path, monkeypatch):
    monkeypatch.setattr(eviction, "_OBJECTS_PER_SCAN", 512)
    with Pool(["file"], tmp_path, 2048 * 64) as pool:
        engine, scan, seen = pool.engine(), Folder.scan, []
        save(engine, prompt("alice", 2048), 64, batch=64)
        with monkeypatch.context() as patch:
            patch.setattr(Folder, "scan", lambda *args: seen.append(scan(*args)) or seen[-1])
            for _ in range(48):
                save(engine, prompt("mallory", 64), 64, batch=64)
        assert 0.15 < pool.held("mallory", unit=2048 * 64)[0][0] <= 0.26
        assert sum(map(len, seen)) < 16 * 48 * 64


@pytest.mark.parametrize("content", [None, b"", b"\xff" * 99, b"\x91" * 99_999])
def test_a_folders_account_may_be_lost_or_damaged(tmp_path, content):
    with Pool(["file"], tmp_path) as pool:
        engine, account = pool.engine(), Path(Folder(str(tmp_path)).shares_file)
        save(engine, prompt("alice", SLOTS))
        for _ in range(4):
            flood(engine, slots=12)
            account.unlink() if content is None else account.write_bytes(content)
        pool.assert_holds(alice=48, mallory=16)


def test_the_command_leaves_no_account_of_an_erased_salt(tmp_path):
    with Pool(["file"], tmp_path) as pool:
        flood(pool.engine(), slots=2 * SLOTS)
        pool.engine(serving=False).wipe_leftovers()
        assert not Path(Folder(str(tmp_path)).shares_file).exists()


def flood_a_small_filesystem(root):
    with Pool(["file"], root, 1 << 30) as pool:
        engine = pool.engine()
        for _ in range(60):
            save(engine, prompt("alice", 4), 4 * SIZE)
        ((before,),) = pool.held("alice")
        for _ in range(120):
            save(engine, prompt("mallory", 4), 4 * SIZE)
        ((alice, mallory),) = pool.held("alice", "mallory")
        assert alice >= 0.73 * before and mallory >= 0.2 * before


def test_a_share_holds_where_the_filesystem_fills_before_the_capacity(tmp_path):
    run_on_tmpfs(flood_a_small_filesystem, tmp_path, "size=12m")
