"""`kvpool stats` by tenant, and the capacity that it and `doctor` show."""

import json

import pytest

from testkit.commands import fill, kvpool, pool, stored
from testkit.servers import Arena
from testkit.stores.tools import put
from vllm_kvpool.backends import Context, expiring_key, load
from vllm_kvpool.format import keys
from vllm_kvpool.runtime import wall_ms
from vllm_kvpool.store.retention.erasure import Erasure

ALICE, MALLORY = "alice's secret", "租户 secret"


def names(salt, count, namespace="", erased_ms=0):
    tag = salt and Erasure(keys.salt_tag(salt), erased_ms).tag
    prefix = keys.tagged_prefix(keys.pool_prefix(namespace, "0" * 32), tag)
    return [keys.object_key(prefix, 0, 0, 0, keys.digest(index)) for index in range(count)]


def stores(*args, **kwargs):
    return json.loads(kvpool("stats", "--json", *args, **kwargs).stdout)["stores"]


@pytest.fixture
def tiers(tmp_path):
    """The options of an arena and a folder, each of 1 MiB and with the same objects."""
    with Arena("1MB") as arena:
        options = arena.options | {"backend": ["memory", "file"], "fs_capacity": "1MB"}
        options["fs_storage_path"] = str(tmp_path / "pool")
        objects = names(ALICE, 2) + names("", 3) + names(MALLORY, 60) + names(MALLORY, 2, "other")
        objects += names(MALLORY, 1, erased_ms=wall_ms())
        objects += [expiring_key(key, wall_ms() + 10**7) for key in names(MALLORY, 1, "third")]
        for name in options["backend"]:
            backend = load(name)(Context(options))
            backend.connect()
            put(backend, objects)
            backend.close()
        yield options


def test_each_salt_has_one_row_and_the_largest_is_first(tiers):
    expected = [(keys.salt_tag(MALLORY), 64, 4096), (None, 3, 0), (keys.salt_tag(ALICE), 2, 0)]
    rows = [store["salts"] for store in stores("--by", "salt", *pool(**tiers))]
    assert [[(r["tag"], r["objects"], r["expiring_bytes"]) for r in each] for each in rows] == [
        expected
    ] * 2
    lines = kvpool("stats", "--by=salt", *pool(**tiers)).stdout.splitlines()
    assert [line.split() for line in lines[-3:-1]] == [
        [keys.salt_tag(MALLORY), "64", "256", "KiB", "25%"],
        ["(no", "salt)", "3", "12", "KiB", "1%"],
    ]


@pytest.mark.parametrize(("salt", "num_objects"), [(MALLORY, 64), ("another secret", 0)])
def test_one_salt_is_named_on_the_input_and_never_printed(tiers, tmp_path, salt, num_objects):
    (file := tmp_path / "salt").write_bytes(f"{salt}\r\n".encode())
    with file.open() as stdin:
        done = kvpool("stats", "--by", "salt", "--salt", "-", *pool(**tiers), stdin=stdin)
    assert done.returncode == 0 and "secret" not in done.stdout + done.stderr
    assert done.stdout.splitlines()[-1].split()[:2] == [keys.salt_tag(salt), str(num_objects)]
    (row,) = stores("--salt", salt, *pool(**tiers))[0]["salts"]
    assert (row["tag"], row["bytes"]) == (keys.salt_tag(salt), num_objects * 4096)


def test_an_empty_salt_is_refused_and_an_empty_pool_is_said_to_be(tmp_path):
    done = kvpool("stats", "--salt", "-", *pool(fs_storage_path=tmp_path))
    assert done.returncode == 2 and "--salt is empty" in done.stderr
    assert "is empty" in kvpool("stats", "--by=salt", *pool(fs_storage_path=tmp_path)).stdout


@pytest.mark.parametrize("asked", ["2MB", "1000TB"])
def test_the_capacity_in_force_is_shown_with_how_to_resize(tiers, asked):
    assert [store["warning"] for store in stores(*pool(**tiers))] == [None, None]
    other = pool(**tiers | {"fs_capacity": asked, "memory_capacity": "2MB"})
    for store in stores(*other):
        assert store["capacity_bytes"] == 1 << 20 and "up to 1 MiB" in store["store"]
        assert "but 1 MiB is in force. To resize" in store["warning"]
    assert kvpool("stats", *other).stdout.count("To resize") == 2
    checks = json.loads(kvpool("doctor", "--json", *other).stdout)["checks"]
    rooms = [found for found in checks if "of 1 MiB used" in found["detail"]]
    assert [(found["status"], "To resize" in found["fix"]) for found in rooms] == [
        ("warn", True)
    ] * 2


def test_an_erasure_with_a_smaller_capacity_does_not_shrink_the_folder(tmp_path):
    fill(tmp_path, 100, fs_capacity="1MB")
    smaller = pool(fs_storage_path=tmp_path, fs_capacity="64KB")
    assert kvpool("clear", "--yes", "--salt", ALICE, *smaller).returncode == 0
    assert len(stored(tmp_path)) == 100
