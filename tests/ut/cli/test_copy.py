"""`kvpool copy` between folders and arenas, whose ranks then hit with the right KV."""

import io
import itertools
import os
import stat
import tarfile
import time
import tracemalloc
from contextlib import ExitStack
from hashlib import sha512
from pathlib import Path

import pytest

from testkit import commands
from testkit.stores.in_memory import DictBackend
from testkit.stores.retention import BLOCK_BYTES, Pool, Prompt, in_an_hour
from vllm_kvpool import backends
from vllm_kvpool.backends import Outcome, expiring_key
from vllm_kvpool.backends.file import FileBackend
from vllm_kvpool.cli.copy import batches, copying
from vllm_kvpool.cli.main import main
from vllm_kvpool.format import header, keys, row_sums
from vllm_kvpool.runtime import wall_ms

SALT = "secret-of-alice"
RELEASED = Path(__file__).parents[2] / "e2e/release/pools"


@pytest.fixture
def new_pool(tmp_path):
    numbers = itertools.count()
    with ExitStack() as stack:

        def make(*names, capacity="1MB"):
            folder = tmp_path / f"pool-{next(numbers)}"
            return stack.enter_context(Pool.on(names, folder, capacity))

        yield make


@pytest.fixture(params=["file file", "file memory", "memory file"])
def pools(request, new_pool):
    return map(new_pool, request.param.split())


@pytest.fixture
def folders(new_pool):
    return new_pool("file"), new_pool("file")


def to(pool):
    return "--to", commands.pool(**pool.options)[1]


def copy(source, target, *flags, code=0):
    (report,) = source.kvpool("copy", *to(target), *flags, code=code)
    return report


def counts(report):
    return {name: n for name, n in report.items() if n and type(n) is int and "bytes" not in name}


def save(pool, *prompts):
    rank = pool.rank()
    for prompt in prompts:
        assert rank.save(prompt).failure is None


def connected(pool):
    backend = pool.backend()
    backend.connect()
    pool.callback(backend.close)
    return backend


def put(pool, values, used_ns=None):
    views = [memoryview(bytearray(value)) for value in values.values()]
    used_ns = used_ns or [time.time_ns()] * len(values)
    assert set(connected(pool).put(list(values), views, used_ns)) == {Outcome.OK}


def key_of(number):
    return keys.object_key(keys.pool_prefix("", "f"), 0, 0, 0, keys.digest(number))


def whole(key, size=4096):
    header.complete(value := memoryview(bytearray(os.urandom(size))), key, header.Labels())
    return value


def fill(pool, names, size=4096, used_ns=None):
    put(pool, {key: whole(key, size) for key in names}, used_ns)


def erase(pool):
    pool.kvpool("clear", "--yes", "--salt", SALT)


def before_each_put(monkeypatch, step):
    """Of KV, and one batch of one object at a time."""
    real, numbers = FileBackend.put, itertools.count()

    def put(self, names, values, used_ns):
        if names[0].startswith(keys.PREFIXES):
            step(next(numbers))
        return real(self, names, values, used_ns)

    monkeypatch.setattr(FileBackend, "put", put)
    monkeypatch.setattr(batches, "BATCH_BYTES", 1)
    monkeypatch.setattr(copying, "NUM_THREADS", 1)


def test_a_copy_hits_and_keeps_expiry_last_use_and_pins(pools):
    source, target = pools
    prompts = [
        Prompt(1),
        Prompt(2, salt=SALT),
        Prompt(3, expires_ms=in_an_hour()),
        Prompt(4, pinned_until_ms=in_an_hour()),
    ]
    save(source, *prompts)
    report = copy(source, target)
    assert (counts(report), report["copied_bytes"]) == ({"copied": 32}, 16 * BLOCK_BYTES)
    assert report["warnings"] == []

    def dated(pool):  # an arena has a pin in place of the last use
        entries = connected(pool).dated_entries("kvp2:")
        return {each.key: each.pinned_until_ms or each.used_ns for each in entries}

    assert dated(target) == dated(source)
    assert connected(target).pinned_bytes() == 4 * BLOCK_BYTES
    assert all(map(target.rank().hits, prompts))
    assert counts(copy(source, target)) == {"present": 32}
    assert connected(target).remove_expired(in_an_hour()) == 8


def test_a_new_folder_is_closed_to_other_users(folders):
    source, target = folders
    save(source, Prompt(1))
    copy(source, target)
    assert stat.S_IMODE(os.stat(target.options["fs_storage_path"]).st_mode) == 0o700


def test_a_namespace_or_a_salt_selects_and_the_salt_is_never_shown(folders, capsys, monkeypatch):
    source, target = folders
    prompts = [Prompt(1, salt=SALT), Prompt(2, namespace="a"), Prompt(3, salt="bob"), Prompt(4)]
    save(source, *prompts)
    monkeypatch.setattr("sys.stdin", io.StringIO(f"{SALT}\r\n"))
    command = ["copy", *commands.pool(**source.options), *to(target)]
    assert main([*command, "--salt", "-"]) == 0
    out, err = capsys.readouterr()
    assert out.startswith("Copied 8 objects (24 KiB) to file in ") and "100%" in err
    assert SALT not in out + err and keys.salt_tag(SALT) not in out + err
    assert counts(copy(source, target, "--namespace", "a")) == {"copied": 8}
    assert list(map(target.rank().hits, prompts)) == [True, True, False, False]
    assert main([*command, "--namespace", "a", "--salt", "bob"]) == 0
    assert "Nothing matched" in capsys.readouterr().out


def test_each_kind_of_object_is_checked_and_a_damaged_one_stays_behind(folders):
    source, target = folders
    payload = os.urandom(4096)

    def with_sums(key):
        return (
            bytes(header.with_sums(key, header.Labels(), 4096, row_sums.on_host(payload))) + payload
        )

    def sealed(key):
        return sha512(key.encode()).digest() + payload + sha512(key.encode()).digest()

    def flipped(value, index):
        (value := bytearray(value))[index] ^= 1
        return value

    new, old = map(key_of, itertools.count()), map(keys.as_older, map(key_of, itertools.count()))
    good, bad = {}, {next(new): whole(key_of(-1)), next(new): payload, next(new): b""}
    for kind, names in ((whole, new), (with_sums, new), (whole, old), (sealed, old)):
        sound, cut, *changed = itertools.islice(names, 5)
        good[sound], bad[cut] = kind(sound), kind(cut)[:-7]
        bad |= {key: flipped(kind(key), at) for key, at in zip(changed, (0, 40, -1), strict=True)}
    put(source, good | bad)
    assert counts(copy(source, target)) == {"copied": 4, "unchecked": 1, "damaged": len(bad)}
    assert target.keys() == set(good)


def test_objects_with_no_header_are_copied_only_from_a_zero_copy_pool(folders):
    source, target = folders
    put(source, {key_of(0): os.urandom(4096), key_of(1): whole(key_of(2))})
    source.options["zero_copy"] = True
    assert counts(copy(source, target)) == {"copied": 1, "unchecked": 1, "damaged": 1}


@pytest.mark.parametrize("release", ["30af946", "ec0b6bb"])
def test_what_a_release_stored_is_copied_whole(folders, release, tmp_path):
    source, target = folders
    with tarfile.open(RELEASED / f"{release}.tar.xz") as archive:
        archive.extractall(tmp_path, filter="data")
    source.options["fs_storage_path"] = str(tmp_path / "gqa")
    assert list(counts(copy(source, target))) == ["copied"]

    def contents(pool):
        return [(f.name, f.read_bytes()) for f in commands.stored(pool.options["fs_storage_path"])]

    assert contents(target) == contents(source) != []


def test_a_store_with_no_expiry_or_pins_gets_no_expiring_object(new_pool, monkeypatch):
    source, plain, load = new_pool("file"), DictBackend(backends.Context()), backends.load
    save(source, Prompt(1, expires_ms=in_an_hour()), Prompt(2, pinned_until_ms=in_an_hour()))
    fill(source, [expiring_key(key_of(0), wall_ms() - 1)])
    save(source, Prompt(3, salt=SALT))
    erase(source)
    same = type("Same", (DictBackend,), {"__new__": lambda *_: plain})
    monkeypatch.setattr(backends, "load", lambda name: same if name == "dict" else load(name))
    target = Pool({"backend": "dict"})
    report = copy(source, target)
    assert counts(report) == {"copied": 8, "unpinned": 8, "no_expiry": 8, "expired": 1}
    assert [word in str(report["warnings"]) for word in ("order of", "cannot list")] == [True] * 2
    rank = source.rank(plain)
    assert rank.hits(Prompt(2)) and rank.store.erasures.find(keys.salt_tag(SALT)).erased_ms
    assert "dict cannot list its objects" in copy(target, source, code=1)["error"]


def test_a_salt_that_the_destination_has_erased_does_not_come_back(pools):
    source, target = pools
    alice, bob = Prompt(1, salt=SALT), Prompt(2, salt="bob")
    save(source, alice, bob)
    fill(source, [keys.as_older(key_of(0))])  # which may be alice's
    save(target, Prompt(3))
    erase(target)
    assert counts(copy(source, target)) == {"copied": 8, "erased": 8, "untagged": 1}
    assert len(target.keys()) == 16 and list(map(target.rank().hits, (alice, bob))) == [False, True]


def test_an_erasure_travels_and_what_was_saved_after_it_hits(pools):
    source, target = pools
    save(source, before := Prompt(1, salt=SALT))
    copy(source, target)
    erase(source)
    after = Prompt(2, salt=SALT)
    after.retention = after.retention._replace(arrived_ms=in_an_hour())
    save(source, after)
    assert counts(copy(source, target)) == {"copied": 8, "removed": 8}
    assert target.keys() == source.keys()
    assert list(map(target.rank().hits, (before, after))) == [False, True]
    assert target.rank().save(before).failure == "erased"


@pytest.mark.parametrize("side", [0, 1], ids=["source", "destination"])
def test_a_salt_that_is_erased_during_the_copy_does_not_stay(folders, monkeypatch, side):
    source, target = folders
    save(source, Prompt(1, salt=SALT))
    before_each_put(monkeypatch, lambda number: number == 3 and erase(folders[side]))
    report = copy(source, target)
    assert (report["copied"], report["erased"], report["error"]) == (3, 4, None)
    assert target.keys() == set()
    assert target.rank().store.erasures.find(keys.salt_tag(SALT)).erased_ms


def test_an_erasure_during_a_copy_of_objects_with_no_tag_fails_it(folders, monkeypatch):
    source, target = folders
    fill(source, [keys.as_older(key_of(number)) for number in range(4)])

    def erase_on_second(number):
        if number == 1:
            source.kvpool("clear", "--yes", "--salt", SALT, code=1)

    before_each_put(monkeypatch, erase_on_second)
    assert "clear --older" in copy(source, target, code=1)["error"]
    assert len(target.keys()) == 1


def test_a_run_after_a_failure_copies_the_rest_with_its_pins(folders, monkeypatch):
    source, target = folders
    save(source, prompt := Prompt(1, pinned_until_ms=in_an_hour()))

    def fail(*_):
        raise OSError("the disk is gone")

    with monkeypatch.context() as patch:
        before_each_put(patch, lambda number: number >= 3 and fail())
        patch.setattr(FileBackend, "pin", fail)
        assert "the disk is gone" in copy(source, target, code=1)["error"]
    num_present = len(target.keys())  # the first failure ends the run, and may spare later batches
    assert counts(copy(source, target)) == {"present": num_present, "copied": 8 - num_present}
    assert connected(target).pinned_bytes() == 4 * BLOCK_BYTES and target.rank().hits(prompt)


@pytest.mark.parametrize("name", ["file", "memory"])
def test_a_destination_that_is_too_small_is_left_alone_or_keeps_the_latest(new_pool, name):
    source, target = new_pool("file", capacity="8MB"), new_pool(name)
    names = list(map(key_of, range(64)))
    fill(source, names, 64 << 10, [time.time_ns() - 10**9 * (64 - n) for n in range(64)])
    assert "has 1 MiB free, and the copy needs 4 MiB" in copy(source, target, code=1)["error"]
    assert target.keys() == set()
    copy(source, target, "--allow-eviction")
    assert set(names[-8:]) <= target.keys()


def test_what_a_full_destination_has_already_needs_no_room(folders):
    source, target = folders
    fill(source, map(key_of, range(12)), 64 << 10)
    copy(source, target)
    fill(source, [key_of(12)], 64 << 10)
    assert counts(copy(source, target)) == {"copied": 1, "present": 12}


def test_a_destination_that_evicts_the_copy_fails_it(folders, monkeypatch):
    source, target = folders
    save(source, Prompt(1))
    traffic = list(map(key_of, range(16)))
    before_each_put(monkeypatch, lambda number: number == 7 and fill(target, traffic, 64 << 10))
    assert "has already evicted part of the copy" in copy(source, target, code=1)["error"]


def test_a_tier_is_filled_from_the_pools_other_tiers(new_pool):
    tiers = new_pool("memory", "file")
    rank = tiers.rank(tiers.backend("file"))
    assert rank.save(prompt := Prompt(1)).failure is None
    arena = Pool(
        {k: v for k, v in tiers.options.items() if "fs_" not in k} | {"backend": ["memory"]}
    )
    assert counts(copy(tiers, arena)) == {"copied": 8}
    assert tiers.rank(arena.backend()).hits(prompt)


def test_mistakes_are_refused_and_the_source_stays(new_pool, tmp_path, capsys):
    source, arena = new_pool("file"), new_pool("memory")
    save(source, Prompt(1))
    (tmp_path / "link").symlink_to(source.options["fs_storage_path"])
    from_source = commands.pool(**source.options)
    for arguments, message in [
        ((*from_source, "--to", commands.pool(fs_storage_path=tmp_path / "link")[1]), "itself"),
        ((*commands.pool(**arena.options), *to(arena)), "--to names the source itself"),
        ((*from_source, "--to", "/mnt/pool"), "--to: --kv-transfer-config is not JSON"),
        ((*from_source, "--to", "no.yaml"), "--to 'no.yaml' cannot be read"),
        ((*from_source, "--to", commands.pool(fs_capacity="big")[1]), "--to: fs_capacity"),
        ((*from_source, *to(arena), "--salt", ""), "--salt is empty"),
        ((*commands.pool(fs_storage_path=tmp_path / "typo"), *to(arena)), "no such folder"),
    ]:
        assert main(["copy", *arguments]) == 2
        assert message in capsys.readouterr().err
    assert {entry.key for entry in connected(source).entries("")} == source.keys() != set()


def test_another_namespace_or_capacity_gets_a_warning(new_pool):
    source, target = new_pool("file"), new_pool("memory")
    save(source, Prompt(1))
    save(target, Prompt(2))
    target.options |= {"namespace": "b", "memory_capacity": "2MB"}
    namespace, capacity = copy(source, target)["warnings"]
    assert "objects keep their namespace" in namespace and "make it anew" in capacity


def test_a_folder_keeps_the_capacity_in_force_and_says_so(new_pool):
    source, target = new_pool("file"), new_pool("file", capacity="1MB")
    save(source, Prompt(1))
    save(target, Prompt(2))
    target.options["fs_capacity"] = "2MB"
    (warning,) = copy(source, target)["warnings"]
    assert "fs_capacity is 2 MiB, but 1 MiB is in force" in warning


def test_memory_does_not_grow_with_the_pool(new_pool):
    def peak_bytes(count):
        source, target = (new_pool("file", capacity="1GB") for _ in range(2))
        fill(source, map(key_of, range(count)), 1100)
        tracemalloc.start()
        try:
            assert copy(source, target)["copied"] == count
            return tracemalloc.get_traced_memory()[1]
        finally:
            tracemalloc.stop()

    few, many = peak_bytes(2000), peak_bytes(12000)
    assert many - few < 10000 * len(key_of(0))  # which a mere list of the keys would take
