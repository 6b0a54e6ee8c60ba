"""Real stores on loopback, for tests and benchmarks. Each is a context manager.

with MooncakeMaster(folder) as master, MooncakePeer(master, "1GB"):
    env = master.env(global_segment_size=0)  # for an engine that lends no memory
"""

import importlib.util
import itertools
import json
import os
import random
import shutil
import signal
import socket
import subprocess
import sys
import time
import urllib.parse
import urllib.request
import uuid
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import psutil

START_TIMEOUT_S = 90
PARENT = ThreadPoolExecutor(1)  # a server dies with the thread that started it; this one lasts


_PORTS = itertools.cycle(random.SystemRandom().sample(range(20000, 32000), 12000))


def free_port():
    """Below the kernel's ephemeral range, so that no client takes it while a server restarts."""
    while True:
        port = next(_PORTS)
        with socket.socket() as probe:
            try:
                probe.bind(("127.0.0.1", port))
            except OSError:
                continue
        return port


def listening(port):
    with socket.socket() as probe:
        return probe.connect_ex(("127.0.0.1", port)) == 0


def has_ended(process):
    """A process shows as a zombie once its first thread ends, while others still hold its files."""
    try:
        return process.status() == psutil.STATUS_ZOMBIE and process.num_threads() <= 1
    except psutil.NoSuchProcess:
        return True


def package_folder(name):
    return Path(importlib.util.find_spec(name).submodule_search_locations[0])


class Server:
    """One process, which never outlives this one. `with` starts and kills it."""

    _numbers = itertools.count()

    def __init__(self, folder):
        self.folder = Path(folder) / f"{type(self).__name__}-{next(self._numbers)}"
        self.folder.mkdir(parents=True, exist_ok=True)
        self.log = self.folder / "log"
        self.process = None

    def command(self):
        raise NotImplementedError

    def environment(self):
        return {}

    def ready(self):
        raise NotImplementedError

    def start(self):
        with self.log.open("wb") as log:
            self.process = PARENT.submit(
                subprocess.Popen,
                ["setpriv", "--pdeathsig=KILL", *map(str, self.command())],
                cwd=self.folder,
                env=os.environ | self.environment(),
                stdin=subprocess.DEVNULL,
                stdout=log,
                stderr=log,
            ).result()
        deadline = time.monotonic() + START_TIMEOUT_S
        while not self.ready():
            if self.process.poll() is not None or time.monotonic() > deadline:
                self.kill()
                raise RuntimeError(f"{self.folder.name} did not start:\n{self.log.read_text()}")
            time.sleep(0.02)
        return self

    def kill(self):
        if self.process:
            self.process.kill()
            self.process.wait()
            self.process = None

    def restart(self):
        """On the same port, and empty."""
        self.kill()
        self.start()

    def freeze(self):
        self.process.send_signal(signal.SIGSTOP)
        os.waitid(os.P_PID, self.process.pid, os.WSTOPPED)

    def thaw(self):
        self.process.send_signal(signal.SIGCONT)

    def __enter__(self):
        return self.start()

    def __exit__(self, *_):
        self.kill()


class MooncakeMaster(Server):
    """Keywords become flags, such as `client_ttl=2` or `default_kv_lease_ttl=500`."""

    def __init__(self, folder, host="127.0.0.1", **flags):
        super().__init__(folder)
        self.host, self.port, self.metrics_port = host, free_port(), free_port()
        self.address = f"{host}:{self.port}"
        self.flags = flags

    def command(self):
        flags = {
            "rpc_address": self.host,
            "rpc_port": self.port,
            "metrics_host": "127.0.0.1",
            "undefok": "metrics_host",  # which Mooncake has only from 0.3.13 on
            "metrics_port": self.metrics_port,
            "logtostderr": "true",
        } | self.flags
        program = package_folder("mooncake") / "mooncake_master"
        return [program, *(f"--{name}={value}" for name, value in flags.items())]

    def ready(self):
        with socket.socket() as probe:
            return probe.connect_ex((self.host, self.port)) == 0 and listening(self.metrics_port)

    def write_config(self, **settings):
        """Write a new mooncake.json for this master and return its path."""
        path = self.folder / f"mooncake-{next(self._numbers)}.json"
        defaults = {
            "metadata_server": "P2PHANDSHAKE",
            "protocol": "tcp",
            "device_name": "",
            "master_server_address": self.address,
            "master_metrics_address": f"127.0.0.1:{self.metrics_port}",
            "global_segment_size": "256MB",
            "local_buffer_size": "16MB",
        }
        path.write_text(json.dumps(defaults | settings, indent=2))
        return path

    def env(self, **settings):
        """What an engine needs in its environment. Keywords go into its mooncake.json."""
        return {
            "MOONCAKE_CONFIG_PATH": str(self.write_config(**settings)),
            "MC_TCP_BIND_ADDRESS": self.host,
            "VLLM_HOST_IP": self.host,
        }

    def keys(self):
        return self._page("get_all_keys").split()

    def replicas(self, keys):
        """The master's own account of where they lie, as JSON."""
        return self._page(f"batch_query_keys?keys={','.join(keys)}")

    def metric(self, name):
        """Such as master_key_count, master_allocated_bytes or master_total_capacity_bytes."""
        lines = self._page("metrics").splitlines()
        return next(float(line.split()[1]) for line in lines if line.startswith(name + " "))

    def _page(self, name):
        opener = urllib.request.build_opener(urllib.request.ProxyHandler({}))
        with opener.open(f"http://127.0.0.1:{self.metrics_port}/{name}", timeout=30) as page:
            return page.read().decode()


class MooncakePeer(Server):
    """Another process that lends a segment, with Mooncake's own client and default settings.

    Nobody can map that segment, so it is read over TCP, as from another host.
    """

    SCRIPT = """
import signal, sys
from mooncake.store import MooncakeDistributedStore
host, master, size = sys.argv[1:]
store = MooncakeDistributedStore()
assert store.setup(host, "P2PHANDSHAKE", int(size), 0, "tcp", "", master) == 0
print("segment mounted", flush=True)
signal.pause()
"""

    def __init__(self, master, size="256MB", env=None, host=None):
        super().__init__(master.folder)
        self.master, self.extra_env = master, env or {}
        self.host = host or master.host
        self.size = (
            size if isinstance(size, int) else int(size[:-2]) << {"M": 20, "G": 30}[size[-2]]
        )

    def command(self):
        return [sys.executable, "-c", self.SCRIPT, self.host, self.master.address, self.size]

    def environment(self):
        return {"MC_TCP_BIND_ADDRESS": self.host} | self.extra_env

    def ready(self):
        return b"segment mounted" in self.log.read_bytes()

    def holds(self, data):
        """Whether these bytes are anywhere in a mapping that may be the lent memory."""
        process = Path("/proc", str(self.process.pid))
        with (process / "mem").open("rb", buffering=0) as memory:
            for line in (process / "maps").read_text().splitlines():
                start, end = (int(text, 16) for text in line.split()[0].split("-"))
                may_be_lent = " rw" in line and 0 <= end - start - self.size <= 256 << 20
                if may_be_lent and data in os.pread(memory.fileno(), end - start, start):
                    return True
        return False


class MooncakeLender(MooncakePeer):
    """Another process that lends a segment as an engine does, so that this host's engines map it.

    `wrapper` is a command to run it under, such as `unshare`.
    """

    SCRIPT = """
import signal
from vllm_kvpool.backends import Context, load
backend = load("mooncake")(Context())
backend.connect()
print("segment mounted", flush=True)
signal.pause()
"""

    def __init__(self, master, size="256MB", env=None, host=None, wrapper=()):
        super().__init__(master, size, env, host)
        self.wrapper = wrapper

    def command(self):
        return [*self.wrapper, sys.executable, "-c", self.SCRIPT]

    def environment(self):
        env = self.master.env(global_segment_size=self.size, local_buffer_size=0)
        return env | {"VLLM_HOST_IP": self.host} | super().environment()


class YuanrongWorker(Server):
    def __init__(self, folder, size_mb=256):
        super().__init__(folder)
        self.port, self.metastore_port, self.size_mb = free_port(), free_port(), size_mb
        self.address = f"127.0.0.1:{self.port}"
        self.package = package_folder("yr") / "datasystem"
        self.sockets = f"/tmp/kvpool-yuanrong-{self.port}"  # a socket's path must be short

    def command(self):
        return [
            self.package / "datasystem_worker",
            f"--worker_address={self.address}",
            "--start_metastore_service=true",
            f"--metastore_address=127.0.0.1:{self.metastore_port}",
            f"--shared_memory_size_mb={self.size_mb}",
            "--ready_check_path=./datasystem/probe/ready",
            f"--unix_domain_socket_dir={self.sockets}",
        ]

    def environment(self):
        return {"LD_LIBRARY_PATH": str(self.package / "lib"), "HOME": str(self.folder)}

    def start(self):
        shutil.rmtree(self.folder / "datasystem", ignore_errors=True)
        return super().start()

    def kill(self):
        super().kill()
        shutil.rmtree(self.sockets, ignore_errors=True)

    def ready(self):
        return (self.folder / "datasystem/probe/ready").exists()

    def env(self):
        return {
            "DS_WORKER_ADDR": self.address,
            "DATASYSTEM_CLIENT_LOG_DIR": str(self.folder / "clients"),
        }


class MemcacheService(Server):
    """MemCache's metadata service, which needs no driver. Nothing lends it memory.

    It takes a lock that lets only one run on a machine.
    """

    def __init__(self, folder):
        super().__init__(folder)
        self.port, store_port, self.metrics_port = free_port(), free_port(), free_port()
        shared = f"ock.mmc.meta_service_url = tcp://127.0.0.1:{self.port}\n"
        shared += "ock.mmc.log_level = error\n"
        store_url = f"config_store_url = tcp://127.0.0.1:{store_port}\n"
        (self.folder / "mmc-meta.conf").write_text(
            f"{shared}ock.mmc.meta_service.{store_url}ock.mmc.log_path = {self.folder}\n"
            f"ock.mmc.meta_service.metrics_url = http://127.0.0.1:{self.metrics_port}\n"
        )
        (self.folder / "mmc-local.conf").write_text(
            f"{shared}ock.mmc.local_service.{store_url}"
            "ock.mmc.local_service.protocol = host_shm\nock.mmc.local_service.dram.size = 64MB\n"
        )

    def command(self):
        return [sys.executable, "-c", "import memcache_hybrid as m; m.MetaService.main()"]

    def environment(self):
        return {"MMC_META_CONFIG_PATH": str(self.folder / "mmc-meta.conf")}

    def ready(self):
        return listening(self.metrics_port)

    def env(self):
        return {"MMC_LOCAL_CONFIG_PATH": str(self.folder / "mmc-local.conf")}


class Arena:
    """A `memory` pool with a name of its own, which `with` removes at its end.

    It imports the pool late. A forked engine may import this module and then the pool anew, and an
    extension cannot define its classes twice.
    """

    def __init__(self, capacity="32MB"):
        from vllm_kvpool.backends.memory.shared_file import SharedFile

        name = f"test-{uuid.uuid4().hex}"
        self.options = {"backend": "memory", "memory_name": name, "memory_capacity": capacity}
        self.path = Path(SharedFile(name).path)
        self.env = {}

    def backend(self, timeout_s=10, serving=True, **options):
        """One that is connected."""
        from vllm_kvpool.backends import Context, load

        context = Context(self.options | options, timeout_s, timeout_s, serving=serving)
        backend = load("memory")(context)
        backend.connect()
        return backend

    def keys(self):
        return [entry.key for entry in self.backend(serving=False).entries("")]

    def __enter__(self):
        return self

    def __exit__(self, *_):
        self.path.unlink(missing_ok=True)


class RedisServer(Server):
    def __init__(self, folder):
        super().__init__(folder)
        self.port = free_port()
        self.url = f"redis://127.0.0.1:{self.port}"

    def command(self):
        return ["redis-server", "--bind", "127.0.0.1", "--port", self.port, "--save", ""]

    def ready(self):
        return listening(self.port)


class Prometheus(Server):
    """Scrapes one engine five times a second."""

    def __init__(self, folder, engine_url):
        super().__init__(folder)
        self.port = free_port()
        targets = [{"targets": [engine_url.removeprefix("http://")]}]
        job = {"job_name": "vllm", "scrape_interval": "200ms", "static_configs": targets}
        (self.folder / "prometheus.yml").write_text(json.dumps({"scrape_configs": [job]}))

    def command(self):
        program = shutil.which("prometheus", path=f"{sys.prefix}/bin:{os.environ['PATH']}")
        assert program, "prometheus must be in the environment or on PATH"
        return [
            program,
            "--config.file=prometheus.yml",
            "--storage.tsdb.path=data",
            f"--web.listen-address=127.0.0.1:{self.port}",
        ]

    def ready(self):
        return "Server is ready" in self.log.read_text()

    def query(self, expression):
        """The value of each series in the answer."""
        url = f"http://127.0.0.1:{self.port}/api/v1/query?query={urllib.parse.quote(expression)}"
        with urllib.request.build_opener(urllib.request.ProxyHandler({})).open(url) as reply:
            return [float(each["value"][1]) for each in json.load(reply)["data"]["result"]]
