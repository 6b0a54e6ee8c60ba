import io
import logging
import time
from unittest import mock

import pytest

from testkit.commands import pool as pool_arguments
from testkit.stores.faulty import Faulty, Gate
from testkit.stores.retention import Prompt, in_an_hour
from testkit.stores.tools import eventually
from vllm_kvpool import backends
from vllm_kvpool.backends import Backend, Context
from vllm_kvpool.backends.file import FileBackend
from vllm_kvpool.backends.memory.shared_file import SharedFile
from vllm_kvpool.cli.main import main
from vllm_kvpool.format import keys
from vllm_kvpool.transfer import breaker
from vllm_kvpool.transfer.breaker import StoreState
from vllm_kvpool.transfer.retention import erasure
from vllm_kvpool.transfer.tiers import Tiers, tier_stores

SALT = "secret-of-alice"
ERASE = ("clear", "--yes", "--salt", SALT)


def test_clear_removes_one_salt_from_each_tier_and_namespace_and_nothing_else(pool, tmp_path):
    rank = pool.rank()
    others = [Prompt(1), Prompt(1, salt="bob"), Prompt(2, salt=SALT + "2", expires_ms=in_an_hour())]
    for prompt in others:
        rank.save(prompt)
    before = pool.keys()
    hers = [
        Prompt(1, salt=SALT, pinned_until_ms=in_an_hour()),
        Prompt(2, salt=SALT, expires_ms=in_an_hour()),
        Prompt(1, salt=SALT, namespace="other"),
    ]
    for prompt in hers:
        rank.save(prompt)
    assert all(map(rank.hits, hers))

    reports = pool.kvpool(*ERASE)

    assert {(report["removed"], report["untagged"]) for report in reports} == {(24, 8)}
    assert pool.keys() == before
    assert all(map(rank.hits, others)) and not any(map(rank.hits, hers))
    assert {report["pinned_bytes"] for report in pool.kvpool("stats")} == {0}
    for path in tmp_path.rglob("*"):
        content = path.read_bytes() if path.is_file() else b""
        assert SALT not in path.name and SALT.encode() not in content
        assert hers[0].job.groups[0].hashes[0].hex().encode() not in content


def test_a_request_from_before_the_clear_saves_nothing_and_a_later_one_does(pool):
    rank, running = pool.rank(), Prompt(1, salt=SALT)
    pool.kvpool(*ERASE)
    assert rank.save(running).failure == "erased"
    assert not pool.keys()
    time.sleep(0.002)
    assert rank.save(Prompt(1, salt=SALT)).failure is None
    assert rank.hits(Prompt(1, salt=SALT))


def test_a_save_in_flight_is_taken_back_before_it_is_reported(new_pool, tmp_path):
    pool, backend = new_pool("file"), Faulty(tmp_path)
    rank = pool.rank(backend)
    gate = backend.before["put"] = Gate()
    rank.start_save(Prompt(1, salt=SALT))
    eventually(lambda: backend.keys("put"))
    pool.kvpool(*ERASE)
    gate.set()
    assert rank.result().failure == "erased"
    assert not pool.keys()


class Late(Faulty):
    """Its puts wait for `gate`."""

    def __init__(self, folder, timeout_s=60.0):
        super().__init__(folder, timeout_s)
        self.gate = self.before["put"] = Gate()
        self.has_written = False

    def put(self, keys, values, used_ns):
        outcomes = super().put(keys, values, used_ns)
        self.has_written |= keys[0].startswith("kvp2:")
        return outcomes


def test_a_put_that_lands_after_its_save_has_timed_out_is_taken_back(new_pool, tmp_path):
    pool, backend = new_pool("file"), Late(tmp_path, timeout_s=0.5)
    assert pool.rank(backend).save(Prompt(1, 1, salt=SALT)).failure == "store"
    pool.kvpool(*ERASE)
    backend.gate.set()
    eventually(lambda: backend.has_written and not pool.keys())


def test_a_promotion_in_flight_is_taken_back(new_pool, tmp_path):
    pool, fast = new_pool("file", "memory"), Late(tmp_path)
    pool.rank(pool.backend("memory")).save(Prompt(1, 1, salt=SALT))
    assert pool.rank(Tiers(Context(), [fast, pool.backend("memory")])).hits(Prompt(1, 1, salt=SALT))
    eventually(lambda: fast.keys("put"))
    pool.kvpool(*ERASE)
    fast.gate.set()
    eventually(lambda: fast.has_written and not pool.keys())


@pytest.fixture
def short_pauses(monkeypatch):
    monkeypatch.setattr(breaker, "FIRST_PAUSE_S", 0.02)
    monkeypatch.setattr(erasure, "RETRY_S", 0.02, raising=False)


def take_down(store):
    """Until `before["exists"]` is taken from its backend."""
    store.backend.before["exists"] = mock.Mock(side_effect=OSError("gone"))
    store.exists(["any"]).wait()
    eventually(lambda: store.state is StoreState.DOWN)


@pytest.mark.parametrize("has_tiers", [False, True])
def test_a_put_that_lands_in_an_outage_is_taken_back_after_it(
    new_pool, tmp_path, short_pauses, has_tiers
):
    """The command runs on another host, so only the store that is down has the mark."""
    pool, shared = new_pool("file"), Late(tmp_path)
    local = new_pool("memory")
    rank = pool.rank(Tiers(Context(), [local.backend(), shared]) if has_tiers else shared)
    rank.start_save(Prompt(1, 1, salt=SALT))
    eventually(lambda: shared.keys("put"))
    take_down(tier_stores(rank.store)[-1])
    pool.kvpool(*ERASE)
    shared.gate.set()
    rank.result()
    assert pool.keys()
    del shared.before["exists"]
    eventually(lambda: not pool.keys() and not local.keys())


def test_a_removal_that_fails_is_tried_again(new_pool, tmp_path, short_pauses):
    pool, backend = new_pool("file"), Late(tmp_path)
    backend.remove = mock.Mock(side_effect=OSError("busy"))
    rank = pool.rank(backend)
    rank.start_save(Prompt(1, 1, salt=SALT))
    eventually(lambda: backend.keys("put"))
    pool.kvpool(*ERASE)
    backend.gate.set()
    assert rank.result().failure == "erased" and pool.keys()
    del backend.remove
    eventually(lambda: not pool.keys())


def test_a_tier_that_is_down_is_named_and_costs_no_salted_hit(new_pool, tmp_path, short_pauses):
    pool, shared = new_pool("memory"), Faulty(tmp_path)
    rank = pool.rank(Tiers(Context(), [pool.backend(), shared]))
    assert not rank.look_up(Prompt(2)).lacks_tier
    take_down(tier_stores(rank.store)[-1])
    assert rank.look_up(Prompt(2)).lacks_tier
    assert rank.save(Prompt(1, salt=SALT)).failure is None
    assert rank.hits(Prompt(1, salt=SALT))
    del shared.before["exists"]
    eventually(lambda: not rank.transfers._erasures._unsettled)
    assert rank.hits(Prompt(1, salt=SALT))


def clear(pool, capsys, *scope):
    code = main(["clear", "--yes", *scope, *pool_arguments(**pool.options)])
    out, err = capsys.readouterr()
    assert SALT not in out + err and keys.salt_tag(SALT) not in out + err
    return code, out, err


def test_the_command_warns_only_of_objects_that_it_cannot_attribute(new_pool, capsys, monkeypatch):
    pool = new_pool("file")
    rank = pool.rank()
    rank.save(Prompt(1, salt=SALT))
    rank.save(Prompt(1, salt="bob"))
    monkeypatch.setattr("sys.stdin", io.StringIO(f"{SALT}\r\n"))
    code, out, err = clear(pool, capsys, "--salt", "-")
    assert (code, "Removed 8 objects of that salt" in out, err) == (0, True, "")
    rank.save(Prompt(1))
    code, _, err = clear(pool, capsys, "--salt", SALT)
    assert (code, "has 8 objects that this command cannot attribute" in err) == (0, True)
    assert clear(pool, capsys, "--salt", "")[0] == 2


@pytest.mark.parametrize("scope", [("--namespace", "typo"), ("--salt", SALT), ("--expired",)])
def test_a_clear_that_matches_nothing_says_so_and_lists_what_exists(new_pool, capsys, scope):
    pool = new_pool("file")
    pool.rank().save(Prompt(1, salt="bob"))
    code, out, _ = clear(pool, capsys, *scope)
    assert (code, len(pool.keys())) == (0, 8)
    assert "Nothing matched" in out and out.splitlines()[-1].split()[:4] == ["m", "n", "f", "8"]


class Unlisted(FileBackend):
    keeps_expiry = False
    entries = Backend.entries


class Blind(Unlisted):
    clear = Backend.clear


@pytest.fixture
def plugins(monkeypatch):
    monkeypatch.setenv("ASCEND_TRANSFER_TIMEOUT", "500")
    load, added = backends.load, {"unlisted": Unlisted, "blind": Blind}
    monkeypatch.setattr(backends, "load", lambda name: added.get(name) or load(name))


def test_a_tier_that_cannot_clear_fails_the_command_and_stops_no_other(new_pool, plugins, capsys):
    pool = new_pool("memory", "file")
    rank = pool.rank()
    rank.save(Prompt(1, salt=SALT))
    pool.options["backend"] = ["memory", "blind"]
    code, out, err = clear(pool, capsys, "--salt", SALT)
    assert (code, "blind can neither list nor clear" in err) == (1, True)
    assert "Removed 8 objects of that salt from memory" in out


@pytest.mark.parametrize("names", [["memory"], ["memory", "unlisted"]])
def test_a_host_with_no_arena_gets_no_mark(new_pool, plugins, capsys, monkeypatch, names):
    monkeypatch.setattr(SharedFile, "make_private", made := mock.Mock())
    pool = new_pool("memory", *["file"] * (len(names) - 1))
    pool.options["backend"] = names
    code, _, err = clear(pool, capsys, "--salt", SALT)
    assert (code, made.called, "this host has no" in err) == (0, False, True)
    assert ("waits 0.5 s" in err) == ("unlisted" in names)


def test_a_store_that_only_clears_by_prefix_says_what_that_leaves_open(new_pool, plugins, capsys):
    pool = new_pool("file")
    rank = pool.rank()
    for salt in (SALT, "bob"):
        rank.save(Prompt(1, salt=salt))
    pool.options["backend"] = ["unlisted"]
    code, _, err = clear(pool, capsys, "--salt", SALT)
    assert code == 0 and "only the namespace ''" in err and "waits 0.5 s" in err
    assert rank.hits(Prompt(1, salt="bob")) and len(pool.keys()) == 8


def test_a_warning_that_names_a_key_leaves_out_its_salt_tag(
    new_pool, tmp_path, caplog, monkeypatch
):
    monkeypatch.setattr(logging.getLogger("vllm.kvpool"), "handlers", [caplog.handler])
    rank = new_pool("file").rank()
    rank.save(Prompt(1, salt=SALT))
    next(tmp_path.rglob("*.safetensors")).write_bytes(b"cut")
    assert rank.load(Prompt(1, salt=SALT)).failure
    assert "(salted)-f:" in caplog.text and keys.salt_tag(SALT) not in caplog.text
