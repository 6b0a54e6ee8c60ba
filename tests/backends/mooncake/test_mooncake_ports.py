"""Mooncake's ports take connections only for the advertised address. All of it is on loopback."""

import os
import socket
import subprocess
import sys
from contextlib import ExitStack

import psutil
import pytest

from testkit.servers import MooncakeLender, MooncakeMaster, free_port
from testkit.stores.tools import eventually
from testkit.stores.tools import own_environment as own_environment
from vllm_kvpool.backends.mooncake.startup import ports

OTHER = "127.0.0.2"
# A socket filter would need that capability, which containers lack.
UNPRIVILEGED = ["setpriv", "--bounding-set=-net_admin"] if os.geteuid() == 0 else []
# In a process of its own, since Mooncake reads its variables once.
ROUND_TRIP = """
import os
from vllm_kvpool.backends import Context, Outcome, load
backend = load("mooncake")(Context())
backend.connect()
outcomes = backend.put(["a"], [memoryview(bytearray(b"value"))], [0]) + backend.remove(["a"])
os._exit(outcomes != [Outcome.OK] * 2)
"""


def accepts(host, port):
    try:
        socket.create_connection((host, port), 30).close()
    except (ConnectionRefusedError, ConnectionResetError):
        return False
    return True


def listening_ports(pid):
    sockets = psutil.Process(pid).net_connections("tcp")
    return {each.laddr.port for each in sockets if each.status == psutil.CONN_LISTEN}


def soak(*values, id):
    return pytest.param(*values, id=id, marks=pytest.mark.soak)


@pytest.mark.parametrize(
    ("host", "env", "settings"),
    [
        pytest.param("127.0.0.1", {}, {}, id="address"),
        soak("localhost", {}, {}, id="name"),
        soak("127.0.0.3", {"MC_TCP_BIND_ADDRESS": "127.0.0.1"}, {}, id="variable of no effect"),
        soak("::1", {"MC_USE_IPV6": "1"}, {}, id="IPv6"),
        soak("127.0.0.1", {"MC_TCP_BIND_ADDRESS": None}, {"metadata_server": "url"}, id="metadata"),
        soak("127.0.0.1", {}, {"enable_ssd_offload": True}, id="offload"),
    ],
)
def test_a_lender_serves_on_the_advertised_address_and_refuses_another(
    tmp_path, host, env, settings
):
    port, offloads = free_port(), "enable_ssd_offload" in settings
    flags = {"enable_offload": str(offloads).lower()}
    if "metadata_server" in settings:
        settings = {"metadata_server": f"http://127.0.0.1:{port}/metadata"}
        flags |= {"enable_http_metadata_server": "true", "http_metadata_server_port": port}
    with MooncakeMaster(tmp_path, http_metadata_server_host="127.0.0.1", **flags) as master:
        shared = {"VLLM_HOST_IP": host, "MC_TCP_BIND_ADDRESS": host} | env
        wrapper = [*UNPRIVILEGED, "env", *(f"-u{name}" for name in env if env[name] is None)]
        shared = {name: text for name, text in shared.items() if text}
        lent = master.env(global_segment_size="16MB", ssd_offload_path=str(tmp_path), **settings)
        lent["MOONCAKE_OFFLOAD_LOCAL_BUFFER_SIZE_BYTES"] = str(16 << 20)
        with MooncakeLender(master, env=lent | shared, wrapper=wrapper) as lender:
            opened = listening_ports(lender.process.pid)
            assert len(opened) == 2 + offloads
            eventually(lambda: not any(accepts(OTHER, port) for port in opened), 5)
            assert all(accepts(host, port) for port in opened)

            settings = settings | {"enable_ssd_offload": False, "global_segment_size": 0}
            env = os.environ | master.env(**settings) | shared
            subprocess.run([sys.executable, "-c", ROUND_TRIP], env=env, check=True)


@pytest.fixture
def listen():
    """Opens a port on every address, as Mooncake does."""
    os.environ.update(MC_MIN_RPC_PORT="20000", MC_MAX_RPC_PORT="32000")
    with ExitStack() as stack:

        def listen(inheritable=True):
            listener = stack.enter_context(socket.create_server(("", free_port())))
            listener.set_inheritable(inheritable)
            return listener.getsockname()[1], listener

        yield listen


def test_only_what_mooncake_may_have_opened_meanwhile_is_bound(listen):
    earlier, _ = listen()
    with ports.bound_to({"127.0.0.1"}, offloads=False):
        (pythons, _), (own, listener) = listen(inheritable=False), listen()
        early_bird = socket.create_connection((OTHER, own), 30)
        accepted, _ = listener.accept()
    with early_bird, accepted:
        assert early_bird.recv(1) == b""
    assert [accepts(OTHER, port) for port in (earlier, pythons, own)] == [True, True, False]


@pytest.mark.parametrize(
    ("hosts", "num_ports", "cause"),
    [
        ({"192.0.2.1"}, 1, "behind NAT"),
        ({"0.0.0.0"}, 1, "no single address"),
        ({"127.1"}, 1, "another address"),  # a name that only this host takes for loopback
        ({"127.0.0.1", "127.0.0.3"}, 1, "differ"),
        ({"127.0.0.1"}, 3, "may not be Mooncake's"),
    ],
)
def test_where_binding_could_lock_peers_out_it_warns_and_goes_on(
    listen, monkeypatch, hosts, num_ports, cause
):
    warnings = []
    monkeypatch.setattr(ports.logger, "warning", lambda text, *rest: warnings.append(text % rest))
    with ports.bound_to(hosts, offloads=False):
        opened = [listen()[0] for _ in range(num_ports)]
    assert all(accepts(OTHER, port) for port in opened)
    assert len(warnings) == num_ports and cause in warnings[0]
