"""The Mooncake backend over TCP, on a real master."""

import itertools
import os
import socket
import subprocess
import sys
import time
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from types import SimpleNamespace
from unittest import mock

import pytest

from testkit.servers import MooncakeLender, MooncakeMaster, MooncakePeer, free_port
from testkit.stores.tools import (
    ABSENT,
    DAMAGED,
    FAILED,
    FULL,
    OK,
    buffer,
    eventually,
    get,
    put,
)
from testkit.stores.tools import own_environment as own_environment
from vllm_kvpool.backends import Context, Span, address_of
from vllm_kvpool.backends.contract import BackendContract
from vllm_kvpool.backends.mooncake import MooncakeBackend, reader, tcp
from vllm_kvpool.backends.mooncake import backend as module
from vllm_kvpool.backends.mooncake.startup import setup as set_up


def connect(master, context=None, **settings):
    with mock.patch.dict(os.environ, master.env(**settings)):
        backend = MooncakeBackend(context or Context())
        backend.connect()
    return backend


@pytest.fixture(scope="module")
def remote(tmp_path_factory):
    """A backend whose objects all lie in another process."""
    with MooncakeMaster(tmp_path_factory.mktemp("mooncake")) as master, MooncakePeer(master):
        backend = connect(master, global_segment_size=0)
        assert put(backend, ["greeting"]) == get(backend, ["greeting"]) == [OK]
        yield backend
        backend.close()


@pytest.fixture(scope="module")
def neighbour(tmp_path_factory):
    """As `remote`, with a segment that the backend can map."""
    with MooncakeMaster(tmp_path_factory.mktemp("mooncake")) as master, MooncakeLender(master):
        backend = connect(master, global_segment_size=0)
        yield backend
        backend.close()


@pytest.fixture(scope="module")
def local(tmp_path_factory):
    with MooncakeMaster(tmp_path_factory.mktemp("mooncake")) as master:
        backend = connect(master, preferred_segment=True)
        yield backend
        backend.close()


@pytest.fixture
def master(tmp_path):
    with MooncakeMaster(tmp_path, client_ttl=120) as master:
        yield master


class Borrowed:
    """Lends a connected backend to one test, since Mooncake takes two seconds to close."""

    def __init__(self, backend):
        self.backend = backend

    def __getattr__(self, name):
        return getattr(self.backend, name)

    def connect(self):
        pass

    def register(self, memory):
        self.memory = memory
        self.backend.register(memory)

    def close(self):
        with self.backend._client.use() as store:
            assert store.unregister_buffer(self.memory.address) == 0


class TestMooncake(BackendContract):
    supports = frozenset({"clear", "entries", "usage"})

    @pytest.fixture(params=["local", "neighbour", "remote"])
    def backend(self, request):
        return Borrowed(request.getfixturevalue(request.param))


@pytest.mark.parametrize("where", ["local", "neighbour", "remote"])
def test_reads_from_a_known_segment_avoid_the_stores_slow_get(request, where, monkeypatch):
    backend, keys = request.getfixturevalue(where), [f"quiet-{index}" for index in range(8)]
    assert put(backend, keys) == [OK] * 8
    with backend._client.use() as store:
        monkeypatch.delattr(type(store), "batch_get_into")
    assert get(backend, keys) == [OK] * 8


def test_large_batches_at_once_do_not_overflow_the_tcp_queue(remote):
    batches = [[f"many-{thread}-{index}" for index in range(3000)] for thread in range(3)]
    with ThreadPoolExecutor(3) as threads:
        for move in (put, get):
            assert list(threads.map(move, [remote] * 3, batches)) == [[OK] * 3000] * 3


def test_scattered_values_come_back_in_another_scattering(remote):
    memory = buffer(300)
    memory[:150] = bytes(range(150))
    at = address_of(memory)
    assert remote.put_spans(["runs"], [[Span(at + 100, 50), Span(at, 50)]]) == [OK]
    assert remote.get_spans(["runs"], [[Span(at + 150, 30), Span(at + 200, 70)]]) == [OK]
    assert bytes(memory[150:180]) + bytes(memory[200:270]) == bytes([*range(100, 150), *range(50)])
    assert remote.get_spans(["runs", "none"], [[Span(at, 99)], [Span(at, 9)]]) == [DAMAGED, ABSENT]


def test_clear_takes_its_prefix_as_text(local):
    assert put(local, ["a-b:1", "aXb:1"]) == [OK, OK]
    assert (local.clear("a.b"), local.clear("(["), local.clear("a-b")) == (0, 0, 1)
    assert local.exists(["a-b:1", "aXb:1"]) == [ABSENT, OK]


def test_a_pool_full_of_leased_objects_refuses_puts_and_serves_gets(local, monkeypatch):
    monkeypatch.setattr(module, "CROWDED_S", 0)  # other tests share the backend
    keys, outcomes = [], [OK]
    while outcomes == [OK]:
        keys.append(f"filler-{len(keys)}")
        outcomes = local.put(keys[-1:], [buffer(32 << 20)], [0])
        local.exists(keys)
        assert len(keys) < 100
    assert outcomes == [FULL] and "the pool is full" in local.last_error
    assert OK in local.get(keys[-2:-1], [buffer(32 << 20)])
    local.clear("filler-")


def test_a_pool_that_has_refused_a_put_evicts_new_objects_again(tmp_path):
    """No lease ends in this test, so each object that the backend leases stays for good."""
    with MooncakeMaster(tmp_path, default_kv_lease_ttl=600_000) as master:
        backend = connect(master, global_segment_size="16MB")
        keys = (f"flood-{number}" for number in itertools.count())

        def save(key):
            outcomes = put(backend, [key], 1 << 20)
            backend.touch([key], [0])
            return outcomes == [OK]

        # In one call, since the master may evict in between two, and then never has to refuse.
        assert FULL in put(backend, list(itertools.islice(keys, 17)), 1 << 20)
        backend.clear("flood-")
        for key in itertools.islice(keys, 32):
            eventually(lambda: save(key))  # noqa: B023
        backend.close()


def test_a_put_of_a_key_that_another_writer_left_unfinished_is_not_done(local):
    with local._client.use() as store:
        assert store.batch_put_session_start(["unfinished"], [4096]) == [0]
        assert put(local, ["unfinished", "beside"]) == [ABSENT, OK]
        assert store.batch_put_session_revoke(["unfinished"]) == [0]
    assert put(local, ["unfinished"]) == get(local, ["unfinished"]) == [OK]


def test_a_slow_read_fails_only_if_its_object_has_lost_its_place(remote, monkeypatch):
    keys, wait = ["slow-kept", "slow-evicted"], tcp.TcpEngine.wait
    assert put(remote, keys) == [OK, OK]

    def outlast_the_lease(*arguments):
        time.sleep(reader.SHORTEST_LEASE_S)
        with remote._client.use() as store:  # as eviction, which overwrites nothing
            store.remove("slow-evicted", True)
        return wait(*arguments)

    monkeypatch.setattr(tcp.TcpEngine, "wait", outlast_the_lease)
    assert get(remote, keys) == [OK, FAILED]
    assert "outlasted its lease" in remote.last_error


def test_a_setup_that_keeps_failing_is_tried_ever_more_seldom(master, monkeypatch):
    import mooncake.store

    clock, tried_at, engines = SimpleNamespace(now=1000), [], []

    def setup(**settings):
        tried_at.append(clock.now - 1000)
        return -1

    monkeypatch.setattr(mooncake.store, "MooncakeDistributedStore", lambda: mock.Mock(setup=setup))
    monkeypatch.setattr(set_up, "TcpEngine", lambda *_: engines.append(1) or mock.Mock())
    monkeypatch.setattr(set_up, "probe", lambda *_: "127.0.0.1")
    monkeypatch.setattr(set_up, "time", SimpleNamespace(monotonic=lambda: clock.now))
    os.environ.update(master.env())
    backend = MooncakeBackend(Context())
    for clock.now in range(1000, 1500, 10):
        with pytest.raises(ConnectionError, match="setup failed with code -1"):
            backend.connect()
    assert tried_at == [0, 10, 70, 190, 430] and len(engines) == 5


def test_timeouts_reach_mooncake_unless_the_operator_set_them(master):
    master.kill()
    os.environ.update(master.env(), MC_RPC_CONNECT_TIMEOUT_MS="77")
    with pytest.raises(ConnectionError, match=f"no Mooncake master answers at {master.address}"):
        MooncakeBackend(Context(connect_timeout_s=1.5, transfer_timeout_s=2.5)).connect()
    expected = {
        "MC_RPC_CONNECT_TIMEOUT_MS": "77",
        "MC_RPC_TIMEOUT_MS": "1500",
        "MC_TCP_STATUS_TIMEOUT_SEC": "3",
        "ASCEND_CONNECT_TIMEOUT": "1500",
        "ASCEND_TRANSFER_TIMEOUT": "2500",
    }
    assert {name: os.environ[name] for name in expected} == expected


def test_a_metadata_server_is_probed_and_then_used(tmp_path):
    port = free_port()
    url = f"http://127.0.0.1:{port}/metadata"
    flags = {"http_metadata_server_host": "127.0.0.1", "http_metadata_server_port": port}
    with MooncakeMaster(tmp_path, enable_http_metadata_server="true", **flags) as master:
        with socket.create_server(("127.0.0.1", 0)) as mute:
            elsewhere = url.replace(str(port), str(mute.getsockname()[1]))
            with pytest.raises(ConnectionError, match="no metadata server answers"):
                connect(master, Context(connect_timeout_s=1.5), metadata_server=elsewhere)
        backend = connect(master, metadata_server=url)
        assert put(backend, ["a"]) == get(backend, ["a"]) == [OK]
        backend.close()
        assert master.metric("master_total_capacity_bytes") == 0, "close withdraws the segment"
        with pytest.raises(ConnectionError, match="not open"):
            backend.exists(["a"])


def test_no_byte_arrives_after_a_get_from_a_frozen_peer_has_failed(master):
    with MooncakePeer(master) as peer:
        os.environ.update(master.env(global_segment_size=0))
        backend = MooncakeBackend(Context(transfer_timeout_s=1))
        backend.connect()
        keys = ["a", "b"]
        eventually(lambda: put(backend, keys, 1 << 20) == get(backend, keys, 1 << 20) == [OK] * 2)
        peer.freeze()
        into = [buffer(1 << 20) for _ in keys]
        assert backend.get(keys, into) == [FAILED, FAILED]
        peer.thaw()
        eventually(lambda: get(backend, keys, 1 << 20) == [OK, OK])
        assert [bytes(found) for found in into] == [bytes(1 << 20)] * 2
        backend.close()


EXIT_UNDER_A_HANGING_CALL = """
import threading
from tests.backends.mooncake.test_mooncake import *
backend = MooncakeBackend(Context(connect_timeout_s=50, transfer_timeout_s=50))
backend.connect()
print(put(backend, ["a"]) == get(backend, ["a"]) == [OK], flush=True)
input()
threading.Thread(target=get, args=(backend, ["a"]), daemon=True).start()
eventually(lambda: backend._client._num_calls)
{ending}
print("done")
sys.exit(7)
"""


@pytest.mark.parametrize(("frozen", "ending"), [("master", ""), ("peer", "backend.close()")])
def test_a_process_ends_promptly_with_its_own_status_while_a_call_hangs(master, frozen, ending):
    os.environ.update(master.env(global_segment_size="16MB" if frozen == "master" else 0))
    command = [sys.executable, "-c", EXIT_UNDER_A_HANGING_CALL.format(ending=ending)]
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "cwd": Path(__file__).parents[3]}
    with MooncakePeer(master) as peer, subprocess.Popen(command, **pipes) as process:
        assert process.stdout.readline() == b"True\n"
        (master if frozen == "master" else peer).freeze()
        started = time.monotonic()
        assert (process.communicate(b"\n")[0], process.returncode) == (b"done\n", 7)
        assert time.monotonic() - started < 25  # half of the call's timeout
