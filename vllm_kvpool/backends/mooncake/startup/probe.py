"""Finds out whether Mooncake's `setup` would succeed, since it holds the GIL until it knows."""

import http.client
import os
import re
import signal
import socket
import subprocess
import tempfile
from urllib.parse import urlsplit

from vllm_kvpool.backends._native import python_command
from vllm_kvpool.backends.base import PROBE_KEY
from vllm_kvpool.backends.mooncake.codes import NO_OFFLOAD
from vllm_kvpool.backends.mooncake.config import P2P, MooncakeConfig
from vllm_kvpool.errors import ConfigError

SLACK_S = 30  # for a busy host to start Python; Mooncake's own timeouts end a probe first
_EXIT_NO_OFFLOAD = 3


def probe(config: MooncakeConfig, timeout_s: float) -> str:
    """Return this host's address on the way to the master, or raise `ConnectionError`."""
    master = config.master_server_address
    try:
        address = _reach(master, timeout_s)
        # A frozen master still accepts connections, so a real client must talk to it.
        command = python_command(handshake, address, master, int(timeout_s) + SLACK_S)
        result = subprocess.run(command, stdin=subprocess.DEVNULL, capture_output=True)
        if result.returncode:
            logged = re.search(r"^E\d+ [^\]]*\] (.*)", result.stderr.decode(errors="replace"), re.M)
            raise OSError(logged[1] if logged else "no answer")
    except OSError as error:
        raise ConnectionError(f"no Mooncake master answers at {master}: {error}") from None
    try:
        if config.metadata_server != P2P:
            _reach(config.metadata_server, timeout_s)
    except (OSError, http.client.HTTPException) as error:
        raise ConnectionError(
            f"no metadata server answers at {config.metadata_server}: {error}"
        ) from None
    return address


def require_offload(master: str, address: str, timeout_s: float) -> None:
    """Raise `ConfigError` if the master refuses SSD offload, which `setup` finds out last."""
    with tempfile.TemporaryDirectory(prefix=f"{PROBE_KEY}-") as folder:
        command = python_command(try_offload, address, master, int(timeout_s) + SLACK_S, folder)
        result = subprocess.run(command, stdin=subprocess.DEVNULL, capture_output=True)
    if result.returncode == _EXIT_NO_OFFLOAD:
        raise ConfigError(
            f"enable_ssd_offload is set, but the Mooncake master at {master} refuses offload. "
            "Start it with --enable_offload, or take enable_ssd_offload out of mooncake.json."
        )


def _reach(servers: str, timeout_s: float) -> str:
    """`servers` is host:port, a URL, or a list such as etcd://a:2379;b:2379. One is enough."""
    scheme, _, addresses = servers.rpartition("://")
    if scheme == "k8s":  # names a lease, not a host
        return socket.gethostbyname(socket.gethostname())
    for address in re.split("[;,]", addresses):
        try:
            url = urlsplit("//" + address)
            port = url.port or {"http": 80, "https": 443, "redis": 6379}.get(scheme, 2379)
            with socket.create_connection((url.hostname, port), timeout_s) as connection:
                if scheme == "http":
                    connection.sendall(b"GET / HTTP/1.0\r\n\r\n")
                    http.client.HTTPResponse(connection).begin()
                return str(connection.getsockname()[0])
        except (OSError, ValueError) as error:
            failure = error
    raise OSError(failure)


def handshake(address: str, master: str, limit_s: str) -> None:
    """Runs in the child, which ends by itself even if the engine is killed meanwhile."""
    signal.alarm(int(limit_s))
    from mooncake.store import MooncakeDistributedStore

    store = MooncakeDistributedStore()
    code = store.setup(address, P2P, 0, 0, "rpc_only", "", master)
    os._exit(0 if code == 0 else 1)


def try_offload(address: str, master: str, limit_s: str, folder: str) -> None:
    """As `handshake`. The child lends no memory, so nothing is offloaded to its folder."""
    signal.alarm(int(limit_s))
    os.environ.update(MC_FORCE_TCP="1", MOONCAKE_OFFLOAD_LOCAL_BUFFER_SIZE_BYTES=str(16 << 20))
    from mooncake.store import MooncakeDistributedStore

    store = MooncakeDistributedStore()
    offload = {"enable_ssd_offload": True, "ssd_offload_path": folder}
    code = store.setup(address, P2P, 0, 0, "tcp", "", master, **offload)
    os._exit(_EXIT_NO_OFFLOAD if code == NO_OFFLOAD else 0)
