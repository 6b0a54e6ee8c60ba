"""What is removed from Mooncake leaves the memory of its lenders, or the backend says why not."""

import os
import socket
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, closing
from types import SimpleNamespace

import mooncake.store
import pytest

from testkit.commands import kvpool
from testkit.servers import MooncakeLender, MooncakeMaster, MooncakePeer, free_port
from testkit.stores.tools import ABSENT, FAILED, OK, buffer, eventually, get, put, value
from testkit.stores.tools import own_environment as own_environment
from tests.backends.mooncake.test_mooncake import connect
from vllm_kvpool.backends import Context, address_of, expiring_key
from vllm_kvpool.backends.mooncake import metrics_port
from vllm_kvpool.backends.mooncake.retention import overwrite
from vllm_kvpool.cli.qualify.cleanup import Cleanup
from vllm_kvpool.format import keys
from vllm_kvpool.runtime import wall_ms
from vllm_kvpool.store.capabilities import Capabilities
from vllm_kvpool.store.retention import marks

SIZE = 100_000
SALTED = f"00000000:{keys.salt_tag('a')}-f:"
LONG_AGO_MS = 10**12
SMALL = {"global_segment_size": "16MB"}


def held(lenders, names):
    """Those of the objects whose start or end is in a lender's memory."""

    def is_held(name):
        data = bytes(value(name, SIZE))
        return any(each.holds(data[:64]) or each.holds(data[-64:]) for each in lenders)

    return list(filter(is_held, names))


@pytest.fixture(scope="module")
def pool(tmp_path_factory):
    """A lender that is mapped, one that is not, and a backend that lends nothing."""
    with ExitStack() as stack:
        master = stack.enter_context(MooncakeMaster(tmp_path_factory.mktemp("mooncake")))
        lenders = [stack.enter_context(k(master, "16MB")) for k in (MooncakeLender, MooncakePeer)]
        backend = stack.enter_context(closing(connect(master, global_segment_size=0)))
        yield SimpleNamespace(master=master, lenders=lenders, backend=backend)


def test_a_removal_zeroes_every_replica_and_no_neighbour(pool):
    names = ["before", "twice", "after"]
    placement, data = mooncake.store.ReplicateConfig(), value("twice", SIZE)
    placement.replica_num = 2
    assert put(pool.backend, ["before"], SIZE) == [OK]
    with pool.backend._client.use() as store:
        assert store.batch_put_from(["twice"], [address_of(data)], [SIZE], placement) == [0]
    assert put(pool.backend, ["after"], SIZE) == [OK]
    assert all(held([lender], ["twice"]) for lender in pool.lenders)

    assert pool.backend.remove(["twice", "never-stored"]) == [OK, OK]

    eventually(lambda: not held(pool.lenders, ["twice"]), 5)  # 0.3.11 waits for one replica
    assert get(pool.backend, names, SIZE) == [OK, ABSENT, OK]


@pytest.mark.parametrize(
    ("scope", "expires"),
    [(["--salt", "a"], False), pytest.param(["--expired"], True, marks=pytest.mark.soak)],
)
def test_the_command_leaves_no_byte_under_either_prefix(pool, scope, expires):
    gone = [f"{prefix}{SALTED}{expires}" for prefix in ("kvp1:", "kvp2:")]
    kept = [f"theirs:kvp2:{SALTED}{expires}"]
    if expires:
        gone, kept = ([expiring_key(stem, LONG_AGO_MS) for stem in each] for each in (gone, kept))
    assert put(pool.backend, gone + kept, SIZE) == [OK] * 3
    assert held(pool.lenders, gone) == gone

    done = kvpool("clear", "--yes", *scope, env=pool.master.env())

    assert done.returncode == 0, done.stderr
    assert held(pool.lenders, gone + kept) == kept


def test_a_sweep_zeroes_what_an_engine_that_has_ended_wrote(pool, monkeypatch):
    monkeypatch.setattr(metrics_port, "PART_BYTES", 10)  # so that each key spans two parts
    due = [expiring_key(f"kvp2:due-{number}", LONG_AGO_MS) for number in range(3)]
    later = [expiring_key("kvp2:later", wall_ms() + 10**7)]
    with closing(connect(pool.master, global_segment_size=0)) as writer:
        assert put(writer, due + later, SIZE) == [OK] * 4

    assert pool.backend.remove_expired(wall_ms()) == 3

    eventually(lambda: held(pool.lenders, due + later) == later, 5)
    assert "due-" not in " ".join(pool.master.keys())


def test_an_object_that_another_client_is_removing_is_left_to_it_on_0_3_13(pool):
    """Else the first could free the memory, and this one's zeros land on its next object."""
    assert put(pool.backend, ["claimed"], SIZE) == [OK]
    with pool.backend._client.use() as store, ThreadPoolExecutor(1) as thread:
        with overwrite._claimed(store, ["claimed"]):
            removal = thread.submit(pool.backend.remove, ["claimed"])
            with pytest.raises(TimeoutError):
                removal.result(0.3)
            assert get(pool.backend, ["claimed"], SIZE) == [OK]
        assert removal.result() == [OK]
    assert not held(pool.lenders, ["claimed"])


def test_without_a_listing_it_fails_and_keeps_the_records_for_a_second_run(pool):
    names, started_ms = [f"kvp2:{SALTED}unlisted"], wall_ms()
    assert put(pool.backend, names, SIZE) == [OK]
    with socket.socket() as closed:
        closed.bind(("127.0.0.1", 0))
        env = pool.master.env(master_metrics_address=f"127.0.0.1:{closed.getsockname()[1]}")
        done = kvpool("clear", "--yes", "--salt", "a", env=env)
    assert done.returncode == 1
    assert "stay in the memory" in done.stderr and "Set master_metrics_address" in done.stderr
    assert pool.backend.exists(names) == [OK] and Capabilities.of(pool.backend).save_expiring
    (erased_ms,) = marks.read_marks([keys.salt_tag("a")], pool.backend.expiries, keeps_expiry=True)
    assert erased_ms >= started_ms

    done = kvpool("clear", "--yes", "--salt", "a", env=pool.master.env())
    assert done.returncode == 0 and "evicted" not in done.stderr
    assert not held(pool.lenders, names)


def test_the_command_warns_of_what_the_master_has_evicted(tmp_path):
    master = MooncakeMaster(tmp_path, default_kv_lease_ttl=50)
    with master, closing(connect(master, **SMALL)) as backend:
        for number in range(20):
            eventually(lambda n=number: put(backend, [f"kvp2:{SALTED}{n}"], 1 << 20) == [OK])
        done = kvpool("clear", "--yes", "--salt", "a", env=master.env())
    assert done.returncode == 0 and "has evicted" in done.stderr


@pytest.mark.soak
@pytest.mark.parametrize("in_both", [[], ["kvp2:a-popular-prompt"]], ids=["empty", "alike"])
def test_another_masters_port_fails_the_command_and_loses_no_record(tmp_path_factory, in_both):
    own, other = (MooncakeMaster(tmp_path_factory.mktemp("master")) for _ in range(2))
    with (
        own,
        other,
        closing(connect(own, **SMALL)) as backend,
        closing(connect(other, **SMALL)) as others_backend,
    ):
        assert put(backend, names := [f"kvp2:{SALTED}0"]) == [OK]
        for key in in_both:
            assert put(backend, [key]) == put(others_backend, [key]) == [OK]
        env = own.env(master_metrics_address=f"127.0.0.1:{other.metrics_port}")
        done = kvpool("clear", "--yes", "--salt", "a", env=env)
        assert done.returncode == 1 and "Set master_metrics_address" in done.stderr
        assert backend.exists(names) == [OK]


def test_on_ascend_the_command_leaves_a_mark_and_says_what_stays_on_0_3_13(pool):
    done = kvpool("clear", "--yes", "--salt", "b", env=pool.master.env(protocol="ascend"))

    assert done.returncode == 1 and "cannot overwrite them on the ascend" in done.stderr
    (erased_ms,) = marks.read_marks([keys.salt_tag("b")], pool.backend.exists, keeps_expiry=False)
    assert 0 <= wall_ms() - erased_ms < 60_000


@pytest.mark.soak
def test_a_mark_outlasts_a_flood_and_a_lender(tmp_path):
    master = MooncakeMaster(tmp_path, default_kv_lease_ttl=50, client_ttl=2)
    with (
        master,
        MooncakePeer(master, "16MB") as first,
        closing(connect(master, **SMALL)) as backend,
    ):
        assert backend.put_marks([expiring_key("kvpool-mark:a", 7)], buffer(1)) == [OK]
        flood = [f"flood-{number}" for number in range(96)]
        for name in flood:
            eventually(lambda name=name: put(backend, [name], 1 << 20) == [OK])
        assert backend.exists(flood[:1]) == [ABSENT]
        first.kill()
        assert backend.expiries(["kvpool-mark:a"]) != [ABSENT]
        eventually(lambda: master.metric("master_total_capacity_bytes") == 16 << 20)
        assert backend.expiries(["kvpool-mark:a"]) == [7]


@pytest.mark.soak
def test_a_failed_overwrite_keeps_the_record_for_the_next_try_on_0_3_13(tmp_path):
    with MooncakeMaster(tmp_path, client_ttl=120) as master, MooncakePeer(master, "16MB") as peer:
        context = Context(transfer_timeout_s=1)
        with closing(connect(master, context, global_segment_size=0)) as backend:
            assert put(backend, ["a"], SIZE) == [OK]
            peer.freeze()
            assert (backend.remove(["a"]), backend.exists(["a"])) == ([FAILED], [OK])
            peer.thaw()
            eventually(lambda: backend.remove(["a"]) == [OK])
            assert not held([peer], ["a"])


@pytest.mark.soak
@pytest.mark.parametrize("way", ["rdma", "metadata server"])
def test_with_no_transfer_engine_of_its_own_it_overwrites_or_says_that_it_cannot(tmp_path, way):
    """With no card, the bytes of `rdma` go over TCP."""
    os.environ["MC_FORCE_TCP"], port = "1", free_port()
    flags = {"http_metadata_server_host": "127.0.0.1", "http_metadata_server_port": port}
    url = f"http://127.0.0.1:{port}/metadata"
    settings = {"protocol": way} if way == "rdma" else {"metadata_server": url}
    with MooncakeMaster(tmp_path, enable_http_metadata_server="true", **flags) as master:
        lender = MooncakeLender(master, "16MB", env=master.env(**SMALL | settings))
        with lender, closing(connect(master, global_segment_size=0, **settings)) as backend:
            assert put(backend, ["a"], SIZE) == [OK] and held([lender], ["a"])
            assert (backend.remove(["a"]), backend.exists(["a"])) == ([OK], [ABSENT])
            assert bool(backend.what_stays()) is not overwrite.upserts_in_place()
            eventually(lambda: backend.what_stays() or not held([lender], ["a"]), 5)


@pytest.mark.soak
def test_another_masters_port_promises_nothing_and_loses_no_record(pool, tmp_path):
    others = ["theirs", "kvpool-expiry-in-use", *(f"kvpool-record-{n}" for n in range(300))]
    assert set(put(pool.backend, others)) == {OK}
    address = f"127.0.0.1:{pool.master.metrics_port}"
    due = [expiring_key("kvp2:due", LONG_AGO_MS)]
    settings = SMALL | {"master_metrics_address": address}
    with MooncakeMaster(tmp_path) as master, closing(connect(master, **settings)) as stray:
        assert not Capabilities.of(stray).save_expiring
        with closing(connect(master, global_segment_size=0)) as writer:
            assert put(writer, due) == [OK]
        with pytest.raises(ConnectionError, match="another master's"):
            stray.remove_expired(wall_ms())
        assert stray.exists(due) == [OK]


def test_qualify_cleans_up_after_a_lender_that_the_master_still_lists(tmp_path, monkeypatch):
    context = Context(serving=False, connect_timeout_s=2, transfer_timeout_s=2)
    settings = SimpleNamespace(backends=["mooncake"], context=lambda serving: context)
    with MooncakeMaster(tmp_path, client_ttl=3) as master, MooncakePeer(master, "16MB") as lender:
        for name, setting in master.env(global_segment_size=0).items():
            monkeypatch.setenv(name, setting)
        with closing(connect(master, global_segment_size=0)) as backend:
            assert put(backend, [f"{keys.pool_prefix('trial', 'f' * 32)}0"]) == [OK]
        lender.kill()

        (row,) = Cleanup(SimpleNamespace(namespace="trial", settings=settings)).run()

        assert row.status == "ok", row.detail


def test_qualify_cleans_up_on_ascend_where_a_listing_would_lease_the_objects_on_0_3_13(
    tmp_path, monkeypatch
):
    context = Context(serving=False, connect_timeout_s=2, transfer_timeout_s=2)
    settings = SimpleNamespace(backends=["mooncake"], context=lambda serving: context)
    with MooncakeMaster(tmp_path, default_kv_lease_ttl=3000) as master, MooncakePeer(master):
        with closing(connect(master, global_segment_size=0)) as backend:
            assert put(backend, [f"{keys.pool_prefix('trial', 'f' * 32)}0", "other"]) == [OK, OK]
        for name, setting in master.env(protocol="ascend").items():
            monkeypatch.setenv(name, setting)

        (row,) = Cleanup(SimpleNamespace(namespace="trial", settings=settings)).run()

        assert (row.status, row.detail) == ("ok", "removed 1 objects from mooncake")
        assert master.keys() == ["other"]
