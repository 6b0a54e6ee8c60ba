"""Listing and measuring a Mooncake pool, through a real master's metrics port."""

import json
import os
import socket
import time
from contextlib import closing

import pytest

from testkit.commands import kvpool
from testkit.servers import MooncakeMaster
from testkit.stores.tools import OK, put, value
from testkit.stores.tools import own_environment as own_environment
from tests.backends.mooncake.test_mooncake import connect
from vllm_kvpool.backends import Context, Entry
from vllm_kvpool.backends.mooncake import MooncakeBackend
from vllm_kvpool.backends.mooncake.metrics_port import PAGE_KEYS, MetricsPort
from vllm_kvpool.format import header, keys

LEASE_S = 0.2


@pytest.fixture(scope="module")
def master(tmp_path_factory):
    folder = tmp_path_factory.mktemp("mooncake")
    with MooncakeMaster(folder, default_kv_lease_ttl=int(LEASE_S * 1000)) as master:
        yield master


@pytest.fixture(scope="module")
def backend(master):
    with closing(connect(master)) as backend:
        yield backend


@pytest.mark.parametrize(("protocol", "model"), [("tcp", "qwen"), ("ascend", None)])
def test_stats_counts_the_pools_objects_and_names_those_it_can_read(
    master, backend, protocol, model
):
    prefix = keys.pool_prefix("team", "f" * 32)
    names = [keys.object_key(prefix, 0, 0, 0, keys.digest(i)) for i in range(PAGE_KEYS + 3)]
    values = list(map(value, names))
    for name, each in zip(names, values, strict=True):
        header.write_header(each, name, header.Labels("qwen", "team"))
    assert set(backend.put(names, values, [0] * len(names)) + put(backend, ["theirs"])) == {OK}

    done = kvpool("stats", "--json", env=master.env(protocol=protocol))

    (report,) = json.loads(done.stdout)["stores"]
    assert (done.returncode, report["error"], report["capacity_bytes"]) == (0, None, 256 << 20)
    assert report["used_bytes"] == master.metric("master_allocated_bytes") > 4096 * len(names)
    (row,) = report["contents"]
    assert (row["model"], row["objects"], row["bytes"]) == (model, len(names), 4096 * len(names))


def test_sizing_leases_nothing_and_skips_what_has_gone_on_0_3_13(master, backend):
    assert put(backend, ["idle"], 100) == [OK]
    time.sleep(2 * LEASE_S)
    port = MetricsPort(f"127.0.0.1:{master.metrics_port}", 30)
    assert list(port.entries(["gone", "idle"])) == [Entry("idle", 100)]
    with backend._client.use() as store:
        assert store.remove("idle") == 0


def test_a_closed_port_is_named_by_stats_and_hinders_no_other_command(master, backend):
    with socket.socket() as closed:
        closed.bind(("127.0.0.1", 0))
        address = f"127.0.0.1:{closed.getsockname()[1]}"
        env = master.env(master_metrics_address=address)
        done = kvpool("stats", env=env)
        assert done.returncode == 1
        assert address in done.stdout and "Set master_metrics_address" in done.stdout
        assert kvpool("doctor", env=env).returncode == 0


def test_a_silent_port_and_another_masters_are_refused(master, backend, tmp_path):
    with socket.create_server(("127.0.0.1", 0)) as mute:
        port = MetricsPort(f"127.0.0.1:{mute.getsockname()[1]}", 0.1)
        with pytest.raises(NotImplementedError, match="timed out"):
            port.usage()
    assert put(backend, ["here"]) == [OK]
    address = f"127.0.0.1:{master.metrics_port}"
    with MooncakeMaster(tmp_path) as other:
        stray = connect(other, Context(serving=False), master_metrics_address=address)
        with closing(stray), pytest.raises(NotImplementedError, match="another master's"):
            stray.entries("here")


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({"tenant_id": "a"}, "default tenant_id"),
        ({"master_server_address": "k8s://a/b", "master_metrics_address": None}, "replicated"),
    ],
)
def test_what_cannot_be_listed_says_why_without_a_connection(master, settings, message):
    os.environ.update(master.env(**settings))
    with pytest.raises(NotImplementedError, match=message):
        MooncakeBackend(Context()).entries("")
