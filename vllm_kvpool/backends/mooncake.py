"""Mooncake Store: memory that the engines lend, indexed by a master."""

import os
import socket
from collections.abc import Sequence
from typing import Any

from vllm_kvpool.backends.base import Backend, Context, Outcome, Span, address_of
from vllm_kvpool.backends.mooncake_config import read_config, transport_defaults
from vllm_kvpool.backends.settings import host_and_port


class MooncakeBackend(Backend):
    option_names = frozenset({"qos_priority"})

    def __init__(self, context: Context) -> None:
        super().__init__(context)
        self.config = read_config()
        self._store: Any = None

    def connect(self) -> None:
        for name, value in transport_defaults(self.context).items():
            os.environ.setdefault(name, value)
        from mooncake.store import MooncakeDistributedStore

        c = self.config
        with socket.create_connection(host_and_port("master", c.master_server_address), 5) as s:
            ip = os.environ.get("VLLM_HOST_IP") or s.getsockname()[0]
        store = MooncakeDistributedStore()
        size = c.global_segment_size if self.context.serving else 0
        if store.setup(ip, c.metadata_server, size, 0, c.protocol, "", c.master_server_address):
            raise ConnectionError("Mooncake's setup failed")
        self._store = store

    def register(self, memory: Span) -> None:
        self._store.register_buffer(*memory)

    def _failure(self, code: int) -> Outcome:
        self.last_error = f"Mooncake error {code}"
        known = {-704: Outcome.ABSENT, -200: Outcome.FULL, -600: Outcome.DAMAGED}
        return known.get(code, Outcome.FAILED)

    def exists(self, keys: Sequence[str]) -> list[Outcome]:
        codes = self._store.batch_is_exist(list(keys))
        return [self._failure(c) if c < 0 else Outcome.OK if c else Outcome.ABSENT for c in codes]

    def put(
        self, keys: Sequence[str], values: Sequence[memoryview], used_ns: Sequence[int]
    ) -> list[Outcome]:
        sizes = [v.nbytes for v in values]
        codes = self._store.batch_put_from(list(keys), list(map(address_of, values)), sizes)
        return [self._failure(c) if c else Outcome.OK for c in codes]

    def get(self, keys: Sequence[str], into: Sequence[memoryview]) -> list[Outcome]:
        sizes = [v.nbytes for v in into]
        codes = self._store.batch_get_into(list(keys), list(map(address_of, into)), sizes)
        return [
            self._failure(c) if c < 0 else Outcome.OK if c == size else Outcome.DAMAGED
            for c, size in zip(codes, sizes, strict=True)
        ]

    def remove(self, keys: Sequence[str]) -> list[Outcome]:
        codes = self._store.batch_remove(list(keys), True)
        return [Outcome.OK if c in (0, -704) else self._failure(c) for c in codes]
