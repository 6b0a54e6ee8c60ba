"""Starts engines and routers that answer on loopback."""

import contextlib
import importlib.metadata
import json
import os
import random
import signal
import socket
import subprocess
import sys
import time
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any, Protocol, TypeVar

from vllm_kvpool.cli.engines.client import Client, EngineError
from vllm_kvpool.errors import ConfigError

STOP_TIMEOUT_S = 30
POLL_S = 0.02

# These are the settings of a `SmallEngine`.
ENV = {"VLLM_HOST_IP": "127.0.0.1", "GLOO_SOCKET_IFNAME": "lo", "VLLM_NO_USAGE_STATS": "1"}
SMALL_CACHE = ["--kv-cache-memory-bytes=536870912", "--gpu-memory-utilization=0.1"]
# With the engine's own prefix cache off, every cached token in a reply came from the pool.
FLAGS = [
    "--enforce-eager",
    "--max-model-len=8192",
    "--no-enable-prefix-caching",
    "--enable-prompt-tokens-details",
    *SMALL_CACHE,
]
CPU_ENV = {
    "VLLM_CPU_NUM_OF_RESERVED_CPU": "0",  # or an engine with a connector gets fewer cores
    "TORCH_COMPILE_DISABLE": "1",  # even an eager engine compiles its sampler on the first request
}
# The CPU's fused rotary kernel is wrong for MLA.
CPU_FLAGS = ["--dtype=float32", '--compilation-config={"custom_ops":["all","-rotary_embedding"]}']

_Server = TypeVar("_Server", bound="Server")


class Process(Protocol):
    """The leader of an engine's process group."""

    pid: int

    def poll(self) -> int | None: ...


def on_cpu() -> bool:
    """Whether the installed vLLM is a CPU build."""
    try:
        return "cpu" in importlib.metadata.version("vllm")
    except importlib.metadata.PackageNotFoundError:
        raise ConfigError(
            f"vLLM is not installed for {sys.executable}. On an Ascend host, install vllm and "
            "vllm-ascend. Anywhere else, run `make demo`, which sets up a CPU engine."
        ) from None


def free_port() -> int:
    """Below the kernel's own range, so that no connection takes it while a server starts."""
    while True:
        port = random.SystemRandom().randrange(20000, 32000)
        with contextlib.suppress(OSError), socket.create_server(("127.0.0.1", port)):
            return port


def connector(role: str = "kv_both", **options: Any) -> dict[str, Any]:
    """A `--kv-transfer-config` value for the pool."""
    return {
        "kv_connector": "AscendStoreConnector",
        "kv_role": role,
        "kv_connector_extra_config": options,
    }


class Server(Client):
    """A process group that serves HTTP. It starts at once, so that several can start together."""

    health_path = "/health"
    start_timeout_s = 900
    clean_up_s = 2

    def __init__(
        self, argv: Sequence[str], url: str, model: str, log: Path, env: Mapping[str, str] | None
    ) -> None:
        super().__init__(url, model)
        self.log = log
        self.process = self._launch(list(argv), {**os.environ, **(env or {})})

    def __enter__(self: _Server) -> _Server:
        return self

    def __exit__(self, *_: object) -> None:
        self.stop()

    def wait(self) -> None:
        """Return once the server answers."""
        deadline = time.monotonic() + self.start_timeout_s
        while self.process.poll() is None and time.monotonic() < deadline:
            with contextlib.suppress(OSError):
                self.get(self.health_path)
                return
            time.sleep(POLL_S)
        self.stop()
        raise EngineError(f"{self.url} ({self.model}) did not start. Its log ends:\n{self.tail()}")

    def output(self) -> str:
        return self.log.read_text(errors="replace")

    def tail(self) -> str:
        """Enough to reach a worker's error, which the core's and the server's traces follow."""
        return "\n".join(self.output().splitlines()[-200:])

    def stop(self) -> None:
        """Send SIGTERM, as an operator would, then kill whatever that left."""
        if self.process.poll() is None:
            os.kill(self.process.pid, signal.SIGTERM)
        deadline = time.monotonic() + STOP_TIMEOUT_S
        while self.process.poll() is None and time.monotonic() < deadline:
            time.sleep(POLL_S)
        # Python's resource tracker outlives the rest for a moment, to free their shared memory.
        deadline = time.monotonic() + self.clean_up_s
        with contextlib.suppress(ProcessLookupError):
            while time.monotonic() < deadline:
                os.killpg(self.process.pid, 0)
                time.sleep(POLL_S)
        self.send(signal.SIGKILL)

    def send(self, signum: int) -> None:
        """Signal every process of the server."""
        with contextlib.suppress(ProcessLookupError):
            os.killpg(self.process.pid, signum)

    def _launch(self, argv: list[str], env: dict[str, str]) -> Process:
        with self.log.open("wb") as log:
            return subprocess.Popen(
                argv,
                env=env,
                stdin=subprocess.DEVNULL,
                stdout=log,
                stderr=log,
                start_new_session=True,
            )


class Engine(Server):
    """`vllm serve` with these flags and no others. Call `wait` before the first request."""

    def __init__(
        self,
        model: str | Path,
        *flags: str,
        log: Path,
        kv: Mapping[str, Any] | None = None,
        env: Mapping[str, str] | None = None,
    ) -> None:
        port = free_port()
        argv = [sys.executable, "-m", "vllm.entrypoints.cli.main", "serve", str(model)]
        argv += ["--host=127.0.0.1", f"--port={port}", *flags]
        if kv is not None:
            argv.append(f"--kv-transfer-config={json.dumps(kv)}")
        super().__init__(argv, f"http://127.0.0.1:{port}", str(model), log, env)


class SmallEngine(Engine):
    """One that starts quickly, and leaves room for others. `flags` and `env` override that."""

    def __init__(
        self,
        model: str | Path,
        *flags: str,
        log: Path,
        kv: Mapping[str, Any] | None = None,
        env: Mapping[str, str] | None = None,
    ) -> None:
        cpu_flags, cpu_env = (CPU_FLAGS, CPU_ENV) if on_cpu() else ([], {})
        env = {**ENV, **cpu_env, **(env or {})}
        super().__init__(model, *FLAGS, *cpu_flags, *flags, log=log, kv=kv, env=env)


class Router(Server):
    """The stock `vllm-router` in front of one prefiller and one decoder, which must be up."""

    def __init__(self, prefill: Client, decode: Client, *, log: Path) -> None:
        port = free_port()
        argv = [sys.executable, "-m", "vllm_router.launch_router", "--vllm-pd-disaggregation"]
        argv += ["--prefill", prefill.url, "--decode", decode.url]
        argv += ["--host=127.0.0.1", f"--port={port}", "--worker-startup-check-interval=1"]
        argv += ["--prometheus-host=127.0.0.1", f"--prometheus-port={free_port()}"]
        super().__init__(argv, f"http://127.0.0.1:{port}", decode.model, log, None)
