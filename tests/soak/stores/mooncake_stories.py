"""Mooncake's faults that take seconds to bring about. `python -m tests.soak.stores` runs them."""

import multiprocessing
import os
import re
import shlex
import time
import uuid
from concurrent.futures import ProcessPoolExecutor, ThreadPoolExecutor
from contextlib import closing
from pathlib import Path

import pytest

from testkit.commands import kvpool
from testkit.servers import MooncakeMaster, MooncakePeer, listening
from testkit.stores.tools import FAILED, OK, buffer, eventually, get, put
from testkit.stores.tools import own_environment as own_environment
from tests.backends.mooncake.test_mooncake import connect
from vllm_kvpool.backends import ConfigError, Context, clients
from vllm_kvpool.backends.mooncake import MooncakeBackend
from vllm_kvpool.backends.mooncake.startup import setup as set_up
from vllm_kvpool.store.capabilities import Capabilities
from vllm_kvpool.store.open import Store


def offload(folder):
    os.environ["MOONCAKE_OFFLOAD_LOCAL_BUFFER_SIZE_BYTES"] = str(16 << 20)
    return {"enable_ssd_offload": True, "ssd_offload_path": str(folder / "ssd")}


def connect_and_read(keys, size):
    with closing(MooncakeBackend(Context())) as backend:
        backend.connect()
        eventually(lambda: get(backend, keys, size) == [OK] * len(keys))


def test_a_master_without_offload_is_named_and_stalls_no_thread(tmp_path):
    with MooncakeMaster(tmp_path) as master, ThreadPoolExecutor(1) as thread:
        os.environ.update(master.env(**offload(tmp_path)))
        backend = MooncakeBackend(Context())
        for _ in range(3):
            attempt, longest_stall_s = thread.submit(backend.connect), 0
            while not attempt.done():
                before = time.monotonic()
                time.sleep(0.01)
                longest_stall_s = max(longest_stall_s, time.monotonic() - before)
            assert isinstance(attempt.exception(), ConfigError)
            assert "--enable_offload" in str(attempt.exception()) and longest_stall_s < 1

        master.flags["enable_offload"] = "true"
        master.restart()
        with closing(backend):
            backend.connect()
            assert put(backend, ["a"]) == get(backend, ["a"]) == [OK]

        cleared = kvpool("clear", "--salt", "a", "--yes")
        assert cleared.returncode == 1
        assert f"delete {tmp_path}/ssd/rank_*" in cleared.stderr


def test_two_engines_with_one_file_each_read_their_own_offloaded_objects_on_0_3_13(tmp_path):
    os.environ["MOONCAKE_OFFLOAD_BUCKET_KEYS_LIMIT"] = "4"
    os.environ["MOONCAKE_OFFLOAD_HEARTBEAT_INTERVAL_SECONDS"] = "1"
    settings = offload(tmp_path) | {"global_segment_size": "16MB", "preferred_segment": True}
    size, all_keys = 256 << 10, []

    def offload_some(backend, name):
        keys = [f"{name}-{index}" for index in range(8)]
        assert put(backend, keys, size) == [OK] * 8
        all_keys.extend(keys)
        with backend._client.use() as store:

            def is_on_disk(key):
                return any(each.is_local_disk_replica() for each in store.get_replica_desc(key))

            eventually(lambda: all(map(is_on_disk, keys)))

    def evict_all(backend):
        def has_left_memory():
            put(backend, [uuid.uuid4().hex for _ in range(8)], size)
            return "buffer_address" not in master.replicas(all_keys)

        eventually(has_left_memory)

    with MooncakeMaster(tmp_path, enable_offload="true", default_kv_lease_ttl=500) as master:
        with closing(connect(master, **settings)) as first:
            offload_some(first, "early")
            with closing(connect(master, **settings)) as second:
                offload_some(second, "second")
                offload_some(first, "late")
                evict_all(first)
                assert [get(first, [key], size) for key in all_keys] == [[OK]] * 24
                assert not (
                    Capabilities.of(first).save_expiring or Capabilities.of(second).save_expiring
                )
                with closing(connect(master, global_segment_size=0)) as without_offload:
                    assert "other clients" in without_offload.what_stays()
        master.restart()
        # In a new process, as a restarted engine is. On 0.3.14, this one's next set-up would take
        # a dead connection of the clients that it has closed.
        os.environ.update(master.env(**settings))
        with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as restarted:
            restarted.submit(connect_and_read, ["early-0", "late-7"], size).result()


def test_a_setup_that_failed_late_does_not_spoil_the_next(tmp_path, monkeypatch):
    monkeypatch.setattr(set_up, "require_offload", lambda *_: None)  # so `setup` itself fails
    with MooncakeMaster(tmp_path) as master:
        os.environ.update(master.env(**offload(tmp_path)))
        backend = MooncakeBackend(Context())
        with pytest.raises(ConnectionError, match="code -1300"):
            backend.connect()
        master.flags["enable_offload"] = "true"
        master.restart()
        with closing(backend):
            backend.connect()
            assert put(backend, ["a"]) == get(backend, ["a"]) == [OK]


@pytest.mark.parametrize("same_node", [True, False])
def test_objects_go_to_the_writers_own_host_first_on_0_3_13(tmp_path, same_node):
    """Mooncake gives 127.0.0.1 no host, so the two lenders need other addresses."""
    with MooncakeMaster(tmp_path, "127.0.0.2") as master, MooncakePeer(master, host="127.0.0.3"):
        keys = [f"placed-{index}" for index in range(64)]
        with closing(connect(master, prefer_alloc_in_same_node=same_node)) as backend:
            assert [put(backend, [key]) for key in keys] == [[OK]] * 64
            with backend._client.use() as store:
                replicas = store.batch_get_replica_desc(keys).values()
    places = (first.get_memory_descriptor().buffer_descriptor for (first,) in replicas)
    hosts = {place.transport_endpoint.partition(":")[0] for place in places}
    assert hosts == ({"127.0.0.2"} if same_node else {"127.0.0.2", "127.0.0.3"})


def test_a_read_whose_object_was_evicted_meanwhile_has_outlasted_its_lease(tmp_path):
    flags = {"default_kv_lease_ttl": 300, "client_ttl": 120}
    with MooncakeMaster(tmp_path, **flags) as master, MooncakePeer(master) as peer:
        backend = connect(master, global_segment_size=0)
        with closing(backend), ThreadPoolExecutor(1) as thread, backend._client.use() as store:
            assert put(backend, ["a"]) == get(backend, ["a"]) == [OK]
            peer.freeze()
            read = thread.submit(backend.get, ["a"], [buffer(4096)])
            time.sleep(0.5)
            eventually(lambda: store.remove("a") == 0)  # as eviction, which a lease holds off
            peer.thaw()
            assert read.result() == [FAILED] and "outlasted its lease" in backend.last_error


def test_the_tutorials_master_starts_and_doctor_names_the_loss_on_0_3_11(tmp_path):
    assert clients.installed("mooncake") == "0.3.11.post1"
    page = (Path(__file__).parents[3] / "docs/tutorials/mooncake.md").read_text()
    flags = shlex.split(
        re.search(r"^mooncake_master (.*?)```", page, re.M | re.S)[1].replace("\\", "")
    )

    class TutorialMaster(MooncakeMaster):
        def command(self):
            return [super().command()[0], *flags]

        def ready(self):
            return listening(50051)

    with TutorialMaster(tmp_path) as master:
        done = kvpool("doctor", env=master.env(master_server_address="127.0.0.1:50051"))
    assert done.returncode == 0 and "round trip of" in done.stdout, done.stdout
    assert "0.3.11.post1 does not keep to the pool's timeouts" in done.stdout


def test_a_frozen_peer_keeps_a_thread_but_no_request_on_0_3_11(tmp_path):
    with MooncakeMaster(tmp_path, client_ttl=120) as master, MooncakePeer(master) as peer:
        backend = connect(master, Context(transfer_timeout_s=1), global_segment_size=0)
        eventually(lambda: put(backend, ["a"]) == get(backend, ["a"]) == [OK])
        with closing(store := Store(backend)):
            backend.connect = lambda: None
            store.open()
            peer.freeze()
            call = store.get(["a"], [into := buffer(4096)])
            assert call.wait() != [OK]
            time.sleep(3)
            assert not call.future.done()
            peer.thaw()
            call.future.result(30)
            assert any(into)
