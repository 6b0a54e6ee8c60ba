"""Where a Mooncake segment can be mapped and where not. `python -m tests.soak.stores` runs them."""

import os
import resource
import subprocess
from contextlib import closing, contextmanager
from pathlib import Path

import pytest

from testkit.servers import MooncakeLender, MooncakeMaster, free_port
from testkit.stores.tools import OK, eventually, get, put, value
from testkit.stores.tools import own_environment as own_environment
from tests.backends.mooncake.test_mooncake import connect
from tests.backends.mooncake.test_mooncake_mapped import place_of
from tests.soak.stores.mooncake_stories import offload
from vllm_kvpool.backends import Loan

CONTAINER = ["unshare", "--mount", "--pid", "--ipc", "--fork", "--kill-child", "--mount-proc"]


def is_lent(backend, key, size=4096):
    """Also checks the bytes, whichever way they come."""
    assert get(backend, [key], size) == [OK]
    (answer,) = backend.borrow([key], [size])
    assert answer is OK or answer.memory == value(key, size)
    return isinstance(answer, Loan)


def require_own_network():
    """For tests that change the network, which `python -m tests.soak.stores` gives them."""
    eventually(lambda: subprocess.check_output(["ip", "-brief", "link"]).count(b"\n") == 1, 10)


@contextmanager
def reader_of(master, **settings):
    with closing(connect(master, global_segment_size=0, **settings)) as backend:
        yield backend


def test_a_container_on_this_network_is_mapped_however_small_its_shared_memory(tmp_path):
    tiny = ["sh", "-c", 'mount -t tmpfs -o size=64k none /dev/shm && exec "$@"', "-"]
    with (
        MooncakeMaster(tmp_path) as master,
        MooncakeLender(master, wrapper=CONTAINER + tiny),
        reader_of(master) as backend,
    ):
        assert put(backend, ["a"], 64 << 20) == [OK]
        eventually(lambda: is_lent(backend, "a", 64 << 20))


def test_a_container_with_a_network_of_its_own_is_read_over_tcp(tmp_path):
    require_own_network()
    join = (
        f"ip link add far type veth peer name near netns {os.getpid()} && "
        "ip address add 10.9.0.2/24 dev far && ip link set far up && ip link set lo up && "
        f"nsenter --net=/proc/{os.getpid()}/ns/net sh -c "
        "'ip address add 10.9.0.1/24 dev near && ip link set near up' && exec \"$@\""
    )
    wrapper = ["unshare", "--net", "sh", "-c", join, "-", *CONTAINER]
    with MooncakeMaster(tmp_path, rpc_address="0.0.0.0") as master:
        env = {"MOONCAKE_MASTER": f"10.9.0.1:{master.port}"}
        with (
            MooncakeLender(master, env=env, host="10.9.0.2", wrapper=wrapper),
            reader_of(master) as backend,
        ):
            assert put(backend, ["a"]) == [OK]
            assert not is_lent(backend, "a") and not is_lent(backend, "a")


def test_a_lender_that_restarts_at_the_same_port_and_address_gives_its_new_bytes(tmp_path):
    """Mooncake draws its two ports from these, so every other start has the same endpoint."""
    require_own_network()
    Path("/proc/sys/net/ipv4/tcp_max_tw_buckets").write_text("0")  # so the ports are free at once
    env = {"MC_MIN_RPC_PORT": "19000", "MC_MAX_RPC_PORT": "19001"}
    with MooncakeMaster(tmp_path, client_ttl=2) as master, reader_of(master) as backend:
        lender = MooncakeLender(master, env=env, wrapper=["setarch", "--addr-no-randomize"])
        backend._reader._mapped._watch = lambda *_: None  # as if it had not run yet
        places = []
        while len(set(places)) == len(places):
            assert len(places) < 20
            key = f"life-{len(places)}"
            with lender:
                eventually(lambda: put(backend, [key]) == [OK])  # noqa: B023
                eventually(lambda: is_lent(backend, key))  # noqa: B023
                places.append(place_of(backend, key))
            assert backend.borrow([key], [4096]) == [OK]
            eventually(lambda: master.metric("master_total_capacity_bytes") == 0)


def test_a_segment_is_still_mapped_after_the_master_has_restarted(tmp_path):
    with MooncakeMaster(tmp_path) as master, closing(connect(master)) as backend:
        assert put(backend, ["old"]) == [OK] and is_lent(backend, "old")
        master.restart()
        eventually(lambda: put(backend, ["new"]) == [OK])
        assert is_lent(backend, "new") and backend.borrow(["old"], [4096]) == [OK]


def test_a_segment_is_mapped_with_a_metadata_server(tmp_path):
    port = free_port()
    flags = {"http_metadata_server_host": "127.0.0.1", "http_metadata_server_port": port}
    url = f"http://127.0.0.1:{port}/metadata"
    with (
        MooncakeMaster(tmp_path, enable_http_metadata_server="true", **flags) as master,
        closing(connect(master, metadata_server=url)) as backend,
    ):
        assert put(backend, ["a"]) == [OK] and is_lent(backend, "a")


def test_a_mapped_segment_is_offloaded_and_its_objects_are_still_listed_on_0_3_13(tmp_path):
    with (
        MooncakeMaster(tmp_path, enable_offload="true") as master,
        closing(connect(master, **offload(tmp_path))) as backend,
    ):
        keys = [f"spilled-{number}" for number in range(600)]
        assert set(put(backend, keys)) == {OK} and is_lent(backend, keys[0])
        eventually(lambda: master.metric("master_allocated_file_size_bytes") > 0, 60)
        assert sorted(backend.entries("spilled-")) == [(key, 4096) for key in sorted(keys)]
        assert is_lent(backend, keys[0])


@pytest.mark.parametrize("obstacle", ["allocator", "file size"])
def test_mooncake_makes_its_own_segment_where_a_shared_one_is_refused(tmp_path, obstacle, caplog):
    flags = {"memory_allocator": "cachelib"} if obstacle == "allocator" else {}
    limits = resource.getrlimit(resource.RLIMIT_FSIZE)
    with MooncakeMaster(tmp_path, **flags) as master:
        try:
            if obstacle == "file size":
                resource.setrlimit(resource.RLIMIT_FSIZE, (64 << 20, limits[1]))
            backend = connect(master)
        finally:
            resource.setrlimit(resource.RLIMIT_FSIZE, limits)
        with closing(backend):
            assert put(backend, ["a"]) == [OK]
            # The allocator takes a mapping that happens to start on one of its slabs.
            assert is_lent(backend, "a") == ("cannot share" not in caplog.text)
            assert obstacle == "allocator" or "File too large" in caplog.text
            assert master.metric("master_total_capacity_bytes") == 256 << 20
