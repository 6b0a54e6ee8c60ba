"""Ascend MemCache. Its copies need the driver, so they have run only on a fake."""

import logging
import os
import re
import socket
import time
from collections.abc import Sequence
from functools import partial
from operator import itemgetter
from typing import Any

from vllm_kvpool import versions
from vllm_kvpool.backends import clients
from vllm_kvpool.backends._confirm import confirm_puts
from vllm_kvpool.backends._native import NativeClient, in_batches, require
from vllm_kvpool.backends._settings import LinkOptions, checked_qos
from vllm_kvpool.backends.base import PROBE_KEY, Context, Span, address_of
from vllm_kvpool.backends.outcome import Outcome
from vllm_kvpool.backends.zero_copy import DeviceLink, Runs, ZeroCopyBackend
from vllm_kvpool.errors import ConfigError

logger = logging.getLogger("vllm.kvpool")

BATCH_KEYS = 16384  # 1.1 refuses more
MAX_SPANS = 8192  # of one object; one more fails its whole batch
MAX_SPANS_BEFORE_1_3 = 255
THREADS_START_S = 0.1  # vllm-ascend waits as long for the client's threads after `init`
QOS = "MF_DEVICE_UB_QOS"

# MemCache's directions of copy.
DEVICE_TO_POOL = 0
POOL_TO_DEVICE = 1
POOL_TO_HOST = 2
HOST_TO_POOL = 3

# Its codes. Those in OWN_CODES come before any copy starts. A failed copy has its transport's.
OWN_CODES = range(-3199, -2999)
UNSPECIFIED = -1  # a put found no room, or a get before 1.3 found no object
NOT_READABLE = -3007  # missing, or still being written
NO_SUCH_KEY = -3102
NO_ROOM = (-3001, -3013, -3016)
CAUSES = {
    -3000: "the metadata service cannot be reached, or refused an argument",
    -3004: "the metadata service did not answer in time",
    -3014: "the metadata service cannot be reached",
    -3017: "the metadata service cannot be reached",
}


class MemcacheBackend(ZeroCopyBackend):
    """Keeps objects in MemCache, which the file at MMC_LOCAL_CONFIG_PATH sets up."""

    option_names = frozenset(LinkOptions.model_fields)

    def __init__(self, context: Context) -> None:
        super().__init__(context)
        self._path = os.environ.get("MMC_LOCAL_CONFIG_PATH", "")
        if not (os.path.isfile(self._path) and os.access(self._path, os.R_OK)):
            raise ConfigError(
                f"MMC_LOCAL_CONFIG_PATH is {self._path!r}. backend='memcache' needs it to name a "
                "readable mmc-local.conf."
            )
        self._qos = LinkOptions.read(context.options).qos_priority
        if self._qos is None and (stated := os.environ.get(QOS, "").strip()):
            checked_qos(QOS, int(stated) if stated.isdecimal() else stated)
        require("memcache_hybrid", "memcache-hybrid")
        if context.serving:
            clients.warn_of_shortfall("memcache")
        self._is_before_1_3 = versions.is_before(clients.installed("memcache") or "0", "1.3")
        self._client = NativeClient(ping=lambda store: store.is_exist(PROBE_KEY) >= 0)
        self._registered_kv: list[Span] = []

    def describe(self) -> str:
        return f"memcache as {self._path!r} sets it up"

    def device_link(self) -> DeviceLink:
        is_sdma = self._setting("local_service.protocol") == "device_sdma"
        return DeviceLink.FABRIC if is_sdma else DeviceLink.OTHER

    def moves_device_memory(self, asked: bool | None) -> bool:
        """On a `device_*` protocol, MemCache takes each host buffer through one on the NPU."""
        if asked and self.context.npu is None:
            raise ConfigError("zero_copy=true needs an NPU on MemCache. Leave zero_copy out.")
        if asked is None and self.context.npu is not None:
            return self._setting("local_service.protocol").startswith("device_")
        return bool(asked)

    def check_spans(self, num_spans: int) -> None:
        limit = MAX_SPANS_BEFORE_1_3 if self._is_before_1_3 else MAX_SPANS
        if num_spans > limit:
            raise ConfigError(
                f"a block of this model can lie in {num_spans} pieces of memory, and this MemCache "
                f"takes at most {limit}. Leave zero_copy out."
            )

    def connect(self) -> None:
        try:
            from memcache_hybrid import DistributedObjectStore
        except (ImportError, OSError) as error:
            raise ConfigError(
                f"MemCache cannot be imported: {error}. Install memcache-hybrid with its "
                "dependencies, and source CANN's set_env.sh."
            ) from None
        self._reach_metadata_service()
        if self._qos is not None:
            os.environ[QOS] = str(self._qos)
        self.context.enter_thread()
        store = DistributedObjectStore()
        if code := store.init(self.context.npu or 0, init_bm=self.context.serving):
            raise ConnectionError(
                f"MemCache's init failed with code {code}; check the Ascend driver, the metadata "
                "service and MemCache's log"
            )
        time.sleep(THREADS_START_S)
        self._client.adopt(store)

    def _reach_metadata_service(self) -> None:
        """After an `init` that finds no service, the next says 0 but never links up.

        So if the service dies just after this check, only a restart of the engine helps.
        """
        url = re.fullmatch(r"tcp://\[?([\w.:-]+)\]?:(\d+)", self._setting("meta_service_url"))
        if not url:  # any other form is left to MemCache
            return
        try:
            socket.create_connection((url[1], int(url[2])), self.context.connect_timeout_s).close()
        except OSError as error:
            raise ConnectionError(
                f"no MemCache metadata service answers at {url[1]}:{url[2]}: {error}"
            ) from None

    def _setting(self, name: str) -> str:
        """The last value of `ock.mmc.NAME` in mmc-local.conf, or "" if it has none."""
        with open(self._path, encoding="utf-8-sig", errors="replace") as file:
            values = re.findall(rf"^\s*ock\.mmc\.{re.escape(name)}\s*=(.*)$", file.read(), re.M)
        return values[-1].strip() if values else ""

    def register(self, memory: Span) -> None:
        with self._client.use() as store:  # a client for lookups would crash on this call
            if self.context.serving and (code := store.register_buffer(*memory)):
                logger.warning("MemCache did not register the staging memory: code %d", code)

    def register_kv(self, memory: Sequence[Span]) -> None:
        """As vllm-ascend does, goes on if MemCache refuses: not every protocol registers."""
        with self._client.use() as store:
            codes = {s: store.register_buffer(*s) for s in memory if s not in self._registered_kv}
        self._registered_kv += [span for span, code in codes.items() if not code]
        if refusals := [code for code in codes.values() if code]:
            logger.warning(
                "MemCache did not register %d regions of the KV cache: code %d. If transfers "
                "fail, leave zero_copy out",
                len(refusals),
                refusals[0],
            )

    def unregister_kv(self) -> None:
        while self._registered_kv:
            with self._client.use() as store:
                if code := store.unregister_buffer(*self._registered_kv[-1]):
                    raise RuntimeError(f"MemCache cannot unregister the KV cache: code {code}")
            self._registered_kv.pop()

    def exists(self, keys: Sequence[str]) -> list[Outcome]:
        known = {1: Outcome.OK, 0: Outcome.ABSENT, NOT_READABLE: Outcome.ABSENT}
        return [known.get(c) or self._failure(c) for c in self._call("batch_is_exist", keys)]

    def put(
        self, keys: Sequence[str], values: Sequence[memoryview], used_ns: Sequence[int]
    ) -> list[Outcome]:
        codes = self._copy_buffers("batch_put_from", keys, values, HOST_TO_POOL)
        return self._save_outcomes(keys, codes)

    def put_spans(self, keys: Sequence[str], spans: Sequence[Runs]) -> list[Outcome]:
        codes = self._copy_spans("batch_put_from_layers", keys, spans, DEVICE_TO_POOL)
        return self._save_outcomes(keys, codes)

    def get(self, keys: Sequence[str], into: Sequence[memoryview]) -> list[Outcome]:
        codes = self._copy_buffers("batch_get_into", keys, into, POOL_TO_HOST)
        return self._load_outcomes(keys, codes, [buffer.nbytes for buffer in into])

    def get_spans(self, keys: Sequence[str], spans: Sequence[Runs]) -> list[Outcome]:
        codes = self._copy_spans("batch_get_into_layers", keys, spans, POOL_TO_DEVICE)
        return self._load_outcomes(keys, codes, [sum(map(itemgetter(1), v)) for v in spans])

    def remove(self, keys: Sequence[str]) -> list[Outcome]:
        codes = self._call("remove_batch", keys)
        return [Outcome.OK if code in (0, NO_SUCH_KEY) else self._failure(code) for code in codes]

    def close(self) -> None:
        self._client.close()

    def _copy_buffers(
        self, method: str, keys: Sequence[str], buffers: Sequence[memoryview], direction: int
    ) -> list[int]:
        if not self.context.serving:
            raise NotImplementedError("MemCache moves bytes only in an engine")
        sizes = [buffer.nbytes for buffer in buffers]
        return self._call(method, keys, list(map(address_of, buffers)), sizes, direct=direction)

    def _copy_spans(
        self, method: str, keys: Sequence[str], spans: Sequence[Runs], direction: int
    ) -> list[int]:
        addresses, sizes = ([list(map(itemgetter(i), value)) for value in spans] for i in (0, 1))
        return self._call(method, keys, addresses, sizes, direct=direction)

    def _call(self, method: str, *columns: Sequence[Any], **options: int) -> list[int]:
        with self._client.use() as store:
            return in_batches(BATCH_KEYS, partial(getattr(store, method), **options), *columns)

    def _save_outcomes(self, keys: Sequence[str], codes: list[int]) -> list[Outcome]:
        # Before 1.3, a service that is gone gives the same code as one that has no room.
        is_full = UNSPECIFIED in codes and self.exists(keys[:1]) != [Outcome.FAILED]
        outcomes = [
            self._failure(code, is_full and code == UNSPECIFIED) if code else Outcome.OK
            for code in codes
        ]
        return confirm_puts(self, keys, outcomes)

    def _load_outcomes(
        self, keys: Sequence[str], codes: list[int], sizes: list[int]
    ) -> list[Outcome]:
        """No code is known to tell a value of another size from a failed copy, so ask."""
        outcomes = [Outcome.ABSENT if code else Outcome.OK for code in codes]
        failed = [row for row, code in enumerate(codes) if code not in (0, NOT_READABLE)]
        for row, found in zip(failed, self.exists([keys[row] for row in failed]), strict=True):
            code = codes[row]
            if found is Outcome.OK and self._stored_bytes(keys[row]) not in (0, sizes[row]):
                outcomes[row] = Outcome.DAMAGED
            elif found is not Outcome.OK and code == UNSPECIFIED and self._is_before_1_3:
                outcomes[row] = found
            elif code in OWN_CODES:
                outcomes[row] = self._failure(code)
            else:  # the transport does not promise that a failed copy has stopped
                self.last_error = f"a copy failed (MemCache code {code}); its log says why"
                outcomes[row] = Outcome.ABANDONED
        return outcomes

    def _stored_bytes(self, key: str) -> int:
        """0 if MemCache cannot tell."""
        with self._client.use() as store:
            return int(store.get_key_info(key).size())

    def _failure(self, code: int, is_full: bool = False) -> Outcome:
        if is_full or code in NO_ROOM:
            cause = "the pool is full, or no local service lends it memory (dram.size)"
            self.last_error = f"{cause} (MemCache code {code})"
            return Outcome.FULL
        self.last_error = f"{CAUSES.get(code, 'its log says why')} (MemCache code {code})"
        return Outcome.FAILED
