"""Sets Mooncake's client up, with the transfer engine, segment and folder that it needs.

On 0.3.14, a set-up that follows a failed one and a restart of the master fails too. The next works.
"""

import ctypes
import logging
import os
import threading
import time
from contextlib import ExitStack, suppress
from typing import Any

from vllm_kvpool.backends.base import Context
from vllm_kvpool.backends.mooncake.ascend import AscendTransport
from vllm_kvpool.backends.mooncake.config import P2P, MooncakeConfig, transport_defaults
from vllm_kvpool.backends.mooncake.lender import SharedSegment
from vllm_kvpool.backends.mooncake.startup import ports
from vllm_kvpool.backends.mooncake.startup.offload import OffloadFolder
from vllm_kvpool.backends.mooncake.startup.probe import probe, require_offload
from vllm_kvpool.backends.mooncake.tcp import TcpEngine
from vllm_kvpool.errors import ConfigError

logger = logging.getLogger("vllm.kvpool")

# A failed `setup` stops every thread for seconds. From the second on, a growing pause follows.
FIRST_PAUSE_S = 60
LONGEST_PAUSE_S = 3600


class Setup:
    """`ascend` is for a process that has an NPU. `abandoned` is `NativeClient`'s."""

    def __init__(
        self,
        context: Context,
        config: MooncakeConfig,
        ascend: AscendTransport | None,
        abandoned: threading.Event,
    ) -> None:
        self._context = context
        self._config = config
        self._ascend = ascend
        self._abandoned = abandoned
        self.tcp: TcpEngine | None = None  # the transfer engine, if the pool has started it
        self.segment: SharedSegment | None = None  # the lent memory, if the pool has made it
        self._offload: OffloadFolder | None = None
        self._failure = ""
        self._pause_s = 0
        self._next_try_at = 0.0  # on the monotonic clock

    def run(self) -> tuple[Any, Any]:
        """The module `mooncake.store` and a connected client. Raises as `Backend.connect` does."""
        config, context = self._config, self._context
        for name, value in transport_defaults(context).items():
            os.environ.setdefault(name, value)
        mooncake = _import_mooncake()
        local_address = probe(config, context.connect_timeout_s)
        if config.enable_ssd_offload and context.serving:
            require_offload(config.master_server_address, local_address, context.connect_timeout_s)
        if time.monotonic() < self._next_try_at:
            raise ConnectionError(self._failure)
        host = os.environ.get("VLLM_HOST_IP") or local_address
        store = self._set_up_shared(mooncake.MooncakeDistributedStore, host)
        if store is None:
            store = self._set_up(mooncake.MooncakeDistributedStore, host)
        return mooncake, store

    def close(self) -> None:
        """Follows the client's own `close`."""
        if self._offload and not self._abandoned.is_set():  # else Mooncake may yet write
            self._offload.close()
        self.tcp = None  # its ports close once all have let go of it

    def _set_up(self, store_class: Any, host: str, **changes: Any) -> Any:
        store = store_class()
        offloads = self._config.enable_ssd_offload and self._context.serving
        with ports.bound_to(self._advertised(host), offloads=offloads):
            settings = self._arguments(host) | changes
            try:
                code = store.setup(**settings)
            except TypeError:
                raise ConfigError(
                    "This Mooncake is too old for tenant_id or enable_ssd_offload. Upgrade it, or "
                    "take them out of mooncake.json."
                ) from None
        if code != 0:
            self._on_failure(code)
            raise ConnectionError(self._failure)
        return store

    def _advertised(self, host: str) -> set[str]:
        if self._ascend:
            host = self._ascend.address()
        if self._config.metadata_server == P2P:
            return {host}
        # Left unset, Mooncake would advertise the first interface that it finds.
        return {host, os.environ.setdefault("MC_TCP_BIND_ADDRESS", host)}

    def _set_up_shared(self, store_class: Any, host: str) -> Any:
        """A store whose segment this host's engines can map. None if Mooncake must make its own."""
        size = self._config.global_segment_size
        if not (self._config.protocol == "tcp" and self._context.serving and size):
            return None
        if "MC_STORE_USE_HUGEPAGE" in os.environ or not hasattr(store_class, "mount_segment"):
            return None
        try:
            segment = SharedSegment(size)
        except OSError as error:
            _warn_of_unshared(error)
            return None
        with ExitStack() as on_failure:
            on_failure.callback(segment.close)
            store = self._set_up(store_class, host, global_segment_size=0)
            if not segment.mount(store):
                _warn_of_unshared("the master has refused it, as --memory_allocator=cachelib does")
                store.close()  # whose transfer engine still has the memory registered
                return None
            on_failure.pop_all()
        self.segment = segment
        try:
            segment.offer(store.get_hostname())
        except OSError as error:
            _warn_of_unshared(error)
        return store

    def _on_failure(self, code: int) -> None:
        pause_s = self._pause_s
        self._failure = f"Mooncake's setup failed with code {code}; its log says why"
        if pause_s:
            self._failure += f". Each try stalls the engine, so the next waits {pause_s} s"
        self._next_try_at = time.monotonic() + pause_s
        self._pause_s = min(2 * pause_s or FIRST_PAUSE_S, LONGEST_PAUSE_S)

    def _arguments(self, host: str) -> dict[str, Any]:
        """The arguments of `setup`, with the transfer engine started if it is not the store's."""
        config, serving = self._config, self._context.serving
        settings: dict[str, Any] = {
            "local_hostname": host,
            "metadata_server": config.metadata_server,
            "global_segment_size": config.global_segment_size if serving else 0,
            "local_buffer_size": config.local_buffer_size if serving else 0,
            "protocol": config.protocol,
            "rdma_devices": config.device_name,
            "master_server_addr": config.master_server_address,
        }
        if config.tenant_id != "default":
            settings["tenant_id"] = config.tenant_id
        if config.enable_ssd_offload and serving:
            self._offload = self._offload or OffloadFolder(
                config.ssd_offload_path, self._context.rank
            )
            settings |= {"enable_ssd_offload": True, "ssd_offload_path": self._offload.path}
        if self._ascend:
            settings |= self._ascend.setup_arguments()
        elif config.protocol == "ascend":  # with no NPU, as in `kvpool`, it can only look keys up
            settings["protocol"] = "rpc_only"
        elif config.protocol == "tcp" and config.metadata_server == P2P and ":" not in host:
            # A new one for each try: a failed `setup` leaves its memory registered in the old one.
            tcp = self.tcp = TcpEngine(host, self._abandoned)
            settings |= {"local_hostname": tcp.name, "engine": tcp.engine.get_engine()}
        return settings


def _import_mooncake() -> Any:
    # Mooncake 0.3.11 brings a libunwind. If torch was loaded first, its C++ exceptions start in
    # libgcc and go on in that, and crash the process. A dead peer raises one. This comes too late
    # if another connector has already imported Mooncake.
    with suppress(OSError):
        ctypes.CDLL("libgcc_s.so.1", os.RTLD_GLOBAL)
    try:
        import mooncake.store as module
    except ImportError as error:
        raise ConfigError(
            f"Mooncake cannot be imported: {error}. Install the wheel for this host and its "
            "system libraries (libibverbs1, libnuma1 and libcurl4 on Debian)."
        ) from None
    return module


def _warn_of_unshared(cause: object) -> None:
    logger.warning(
        "kvpool cannot share its Mooncake segment, so this host's engines read it over TCP: %s",
        cause,
    )
