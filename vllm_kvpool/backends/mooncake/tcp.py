"""Reads over TCP, without Mooncake's busy wait.

The store's own `get` spins on a core until its bytes arrive, which starves the threads that move
and check them. So this reads through the store's transfer engine, and sleeps meanwhile.
"""

import os
import threading
import time

from vllm_kvpool.backends.base import Span
from vllm_kvpool.backends.mooncake.config import P2P

# The pause between two polls of a read grows with the time that the read has taken.
MIN_POLL_S = 0.0003
MAX_POLL_S = 0.05
_COMPLETED = 1
_FAILED = -1


class TcpEngine:
    """A TCP transfer engine that the store is set up with, and that the pool also uses itself."""

    def __init__(self, host: str, abandoned: threading.Event) -> None:
        from mooncake.engine import TransferEngine

        self.engine = TransferEngine()
        self._abandoned = abandoned
        forced = "MC_FORCE_TCP" in os.environ
        os.environ.setdefault("MC_FORCE_TCP", "1")  # else it takes any NPU or RDMA card it finds
        try:
            if self.engine.initialize(host, P2P, "tcp", "") != 0:
                raise ConnectionError(f"Mooncake's TCP transport did not start on {host}")
        finally:
            if not forced:
                del os.environ["MC_FORCE_TCP"]
        self.name = f"{host}:{self.engine.get_rpc_port()}"
        # Segments that the store has read from. The engine's handshake with a new peer holds a
        # lock that all reads need, so a frozen new peer would hold up the healthy ones.
        self.known_peers = {self.name}

    def start_read(self, peer: str, address: int, into: Span) -> int:
        """The handle for `wait`."""
        start = self.engine.batch_transfer_async_read
        return int(start(peer, [into.address], [address], [into.size]))

    def start_write(self, peer: str, address: int, source: Span) -> int:
        """As `start_read`."""
        start = self.engine.batch_transfer_async_write
        return int(start(peer, [source.address], [address], [source.size]))

    def wait(self, transfer: int, started: float) -> bool:
        """Waits for it to end, as the transport's timeouts see to from Mooncake 0.3.13 on.

        An abandoned transfer keeps its buffer for ever.
        """
        if not transfer:  # it did not start
            return False
        check = self.engine.transfer_check_status
        while self._abandoned.is_set() or (status := check(transfer)) not in (_COMPLETED, _FAILED):
            time.sleep(min(MIN_POLL_S + (time.monotonic() - started) / 20, MAX_POLL_S))
        return bool(status == _COMPLETED)
