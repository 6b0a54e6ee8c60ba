"""What saves, loads, expiry and erasure ask of a bucket, which charges for each request."""

import re
from urllib.parse import unquote

import pytest

from testkit.stores.retention import HOUR_MS, Prompt, in_an_hour
from testkit.stores.tools import OK, eventually, get, put
from vllm_kvpool.backends.expiry import expiring_key
from vllm_kvpool.format import keys
from vllm_kvpool.runtime import wall_ms
from vllm_kvpool.store.jobs import LoadJob, SaveJob
from vllm_kvpool.store.notes import Notes
from vllm_kvpool.store.retention import sweeper

FOLDER = "some/prefix/kvpool-v1"
BLOCKS, OBJECTS = 60, 120
with_and_without_expiry = pytest.mark.parametrize("expires", [False, True], ids=["lasting", "ttl"])
with_and_without_versioning = pytest.mark.parametrize("status", [None, "Enabled"])


@pytest.fixture
def listed(proxy):
    """The folders that have been listed."""
    folders = []

    def note(head):
        if found := re.match(r"GET \S*[?&]prefix=([^&\s]*)", head):
            folders.append(unquote(found[1]).removeprefix(f"{FOLDER}/"))

    proxy.answer = note
    return folders


def keys_with(bucket, part):
    stored = bucket.keys()
    return [key for key in stored if part in key]


def start_of(whole, num_blocks, **retention):
    prompt = Prompt(1, num_blocks, **retention)
    prompt.kv = whole.kv[:num_blocks]
    return prompt


@pytest.mark.parametrize(
    ("tiers", "expires"), [(["s3"], False), (["s3"], True), (["memory", "s3"], True)], ids=str
)
def test_a_save_or_a_load_takes_little_more_than_a_request_for_each_object(
    bucket, proxy, new_host, tiers, expires
):
    writer, reader = new_host(*tiers).rank(), new_host(*tiers).rank()
    put(bucket.backend(), [expiring_key("another", in_an_hour())])
    prompt = Prompt(1, BLOCKS, expires_ms=in_an_hour() if expires else None)
    for _ in ("new", "stored"):
        proxy.take_requests()
        assert writer.save(prompt).failure is None
        assert OBJECTS <= len(proxy.take_requests()) <= 1.1 * OBJECTS
    assert len(bucket.keys()) == OBJECTS + 1

    assert reader.load(prompt, has_other_keys=expires).failure is None
    assert OBJECTS <= len(proxy.take_requests()) <= 1.1 * OBJECTS
    assert reader.hits(prompt)


def test_a_conversations_turns_keep_their_own_expiries_and_take_few_listings(
    bucket, listed, new_host
):
    rank, whole, first_ms = new_host("s3").rank(), Prompt(1, BLOCKS), in_an_hour()
    turns = {7: None, 31: first_ms, BLOCKS: first_ms + HOUR_MS}
    for num_blocks, expires_ms in turns.items():
        assert rank.save(start_of(whole, num_blocks, expires_ms=expires_ms)).failure is None
    assert len(stored := bucket.keys()) == OBJECTS
    assert sum(key.endswith(str(first_ms)) for key in stored) == 2 * (31 - 7)

    def listings(action):
        listed.clear()
        assert action()
        return len(listed)

    assert listings(lambda: rank.save(whole).failure is None) <= 12 and bucket.keys() == stored
    assert listings(lambda: rank.load(whole).notes.expires_ms == first_ms) <= 12
    assert listings(lambda: rank.look_up(whole, is_exact=True).present == [b"\1" * BLOCKS]) <= 24
    assert rank.hits(whole)


@with_and_without_expiry
def test_a_save_fills_a_hole_and_a_load_finds_what_has_filled_it(bucket, new_host, expires):
    rank, prompt = new_host("s3").rank(), Prompt(1, 9, expires_ms=in_an_hour() if expires else None)
    assert rank.save(prompt).failure is None
    hole = keys_with(bucket, prompt.job.groups[0].hashes[3].hex())
    assert bucket.backend().remove(hole) == [OK, OK]
    assert rank.look_up(prompt, is_exact=True).present[0].index(0) == 3

    assert rank.save(Prompt(1, 9, expires_ms=in_an_hour() + HOUR_MS)).failure is None
    assert len(bucket.keys()) == 18 and rank.hits(prompt)
    assert rank.look_up(prompt, is_exact=True).present == [b"\1" * 9]


@with_and_without_versioning
def test_clearing_what_has_expired_lists_nothing_else(bucket, listed, new_host, status):
    host = new_host("s3")
    if status:
        bucket.set_versioning(status)
    put(bucket.backend(), ["kept", expiring_key("due", 7)])
    assert [host.kvpool("clear", "--expired")[0]["removed"] for _ in range(2)] == [1, 0]
    assert not any("objects/kept".startswith(each) or "kvp2:" in each for each in listed)
    assert "due/" in listed and bucket.versions() == [f"{FOLDER}/objects/kept"]


def test_a_backlog_of_expiries_may_take_longer_than_one_call_has(bucket, new_host, monkeypatch):
    monkeypatch.setattr("vllm_kvpool.backends.s3.backend._SWEEP_SHARE", 0)
    put(bucket.backend(), [expiring_key("due", expires_ms) for expires_ms in range(20)])
    assert new_host("s3").kvpool("clear", "--expired")[0]["removed"] == 20
    assert bucket.names() == []


@with_and_without_versioning
def test_an_erasure_lists_no_other_tenants_objects(bucket, listed, new_host, monkeypatch, status):
    host = new_host("s3")
    if status:
        bucket.set_versioning(status)
    rank, kept = host.rank(), [Prompt(1, 1), Prompt(2, 1, salt="kept")]
    erased = [Prompt(3, 1, salt="gone", namespace=name) for name in ("", "other")]
    assert [rank.save(prompt).failure for prompt in kept] == [None, None]
    others = bucket.names()
    assert [rank.save(prompt).failure for prompt in erased] == [None, None]
    late, direct = keys_with(bucket, keys.salt_tag("gone")), bucket.backend()

    listed.clear()
    assert [host.kvpool("clear", "--salt=gone", "-y")[0]["removed"] for _ in range(2)] == [4, 0]
    assert bucket.versions() == bucket.names()
    assert put(direct, late) == [OK] * 4
    monkeypatch.setattr(sweeper, "EVERY_S", 0.05)
    sweeps = sweeper.Sweeper(rank.store, rank.store.erasures)
    try:
        eventually(lambda: OK not in direct.exists(late))
    finally:
        sweeps.close()
    folders = set(listed) - {"kvp2:/"}  # of which only the namespaces' names are asked for
    assert not [name for name in others for each in folders if f"{FOLDER}/{each}" in name]
    assert listed.count("kvp2:/") and all(map(rank.hits, kept))


def test_a_bucket_as_release_0_1_0_filled_it_opens_expires_and_is_erased(bucket, new_host):
    start, tag = keys.as_older(keys.namespace_prefix("")), keys.salt_tag("gone")
    kept, due, erased = (f"{start}{each}f:0:0:0:ab" for each in ("1-", "2-", f"{tag}-"))
    lasting = [f"objects/{kept}", f"objects/{kept}-until-/4000000000000"]
    lasting.append(f"due/40000000/00000-{kept}")
    names = [f"objects/{due}-until-/1700000000007", f"due/17000000/00007-{due}"]
    names += [f"objects/{erased}", f"objects/{erased}-until-/4000000000000"]
    for name in [*lasting, *names, f"due/40000000/00000-{erased}"]:
        bucket.server.request("PUT", f"{bucket.name}/{FOLDER}/{name.replace(':', '%3A')}", "KV")

    backend, host, into = bucket.backend(), new_host("s3"), [memoryview(bytearray(2))] * 2
    assert backend.expiries([kept, due]) == [4 * 10**12, 1700000000007]
    assert backend.get([kept, expiring_key(kept, 4 * 10**12)], into) == [OK, OK]
    assert bytes(into[0]) == b"KV"
    assert host.kvpool("clear", "--expired")[0]["removed"] == 1
    assert host.kvpool("clear", "--salt=gone", "--yes")[0]["removed"] == 2
    left = {name.removeprefix(f"{FOLDER}/") for name in bucket.names() if "mark" not in name}
    assert left == set(lasting)


def test_a_migration_loads_older_objects_and_gives_each_copy_its_expiry(bucket, new_host):
    rank, whole = new_host("s3").rank(), Prompt(1, 9)
    for num_blocks, expires_ms in ((4, None), (9, in_an_hour())):
        prompt = start_of(whole, num_blocks, expires_ms=expires_ms)
        prompt.prefix = keys.as_older(whole.prefix)
        assert rank.save(prompt).failure is None
    originals = bucket.keys()

    prefix = keys.KeyPrefix(whole.prefix, [keys.OlderPrefix(whole.prefix, "staged")])
    rank.kv.zero_()
    load = whole.as_job(LoadJob, request_id="r", notes=Notes(has_other_keys=True))
    rank.transfers.load(load, prefix, rank.device.fence())
    assert rank.result().failure is None
    rank.transfers.save(whole.as_job(SaveJob, was_loaded=True), prefix, rank.device.fence())
    assert rank.result().failure is None and rank.hits(whole)
    assert sorted(map(keys.as_older, keys_with(bucket, keys.PREFIX))) == sorted(originals)


def test_a_damaged_note_removes_nothing_that_is_not_due(bucket):
    backend = bucket.backend()
    put(backend, kept := ["a", expiring_key("a", in_an_hour())])
    bucket.server.request("PUT", f"{bucket.name}/{FOLDER}/due/00000000/00007.ab", "a\n../é\n\n")
    backend.remove_expired(wall_ms())
    assert get(backend, kept) == [OK, OK] and not any("due/0" in name for name in bucket.names())
