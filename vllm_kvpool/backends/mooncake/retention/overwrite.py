"""Zeroes objects where they lie, in every replica, and then drops their records.

A reader meanwhile gets zeros, which fail its checksum. So this is not for the `ascend` protocol,
the only one on which an object may have none.
"""

import mmap
import threading
import time
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

from vllm_kvpool import versions
from vllm_kvpool.backends import clients
from vllm_kvpool.backends.base import Span, address_of
from vllm_kvpool.backends.mooncake.codes import (
    BEING_COPIED,
    BEING_REMOVED,
    NO_ROOM,
    TRANSFER_FAILED,
)
from vllm_kvpool.backends.mooncake.reader import Place, memory_places
from vllm_kvpool.backends.mooncake.tcp import TcpEngine

BATCH_KEYS = 32  # so that a batch is written well within its lease
PAUSE_S = 0.02
# From this version on, an upsert of a leased object goes to other memory and leaves the old bytes.
UPSERT_MOVES_FROM = "0.3.14"


def upserts_in_place() -> bool:
    version = clients.installed("mooncake")
    return version is not None and versions.is_before(version, UPSERT_MOVES_FROM)


class Overwriter:
    """Safe on any thread. It writes through `tcp` if it has one, and otherwise by an upsert, which
    loses the record if it fails, and with it the chance to try again."""

    def __init__(self, tcp: TcpEngine | None, wait_s: float, *, registers: bool) -> None:
        self._tcp = tcp
        self._wait_s = wait_s  # for another remover of the same objects, or for zeros to land
        self._registers = registers
        self._lock = threading.Lock()
        self._zeros: list[memoryview] = []  # ever larger. The store may still read the earlier ones

    def remove(self, store: Any, keys: list[str]) -> list[int]:
        """Mooncake's code for each key, which is 0 also for one that is absent."""
        codes: dict[str, int] = {}
        left, deadline = keys, time.monotonic() + self._wait_s
        while True:
            found = dict(zip(left, store.batch_is_exist(left), strict=True))
            codes |= {key: code for key, code in found.items() if code != 1}
            with _claimed(store, [key for key in left if key not in codes]) as claimed:
                codes |= self._remove_claimed(store, claimed)
            left = [key for key in left if key not in codes]
            if not left or time.monotonic() > deadline:
                return [codes.get(key, BEING_REMOVED) for key in keys]
            time.sleep(PAUSE_S)

    def _remove_claimed(self, store: Any, keys: list[str]) -> dict[str, int]:
        """Has no code for a key whose place the master did not give."""
        replicas = store.batch_get_replica_desc(keys) if keys else {}  # which also leases them
        places = {key: memory_places(replicas[key]) for key in keys if replicas.get(key)}
        codes = dict.fromkeys(places, 0)
        if in_memory := {key: each for key, each in places.items() if each}:
            codes |= self._zero(store, in_memory)
        if zeroed := [key for key, code in codes.items() if not code]:
            codes |= zip(zeroed, store.batch_remove(zeroed, True), strict=True)
        return codes

    def _zero(self, store: Any, places: dict[str, list[Place]]) -> dict[str, int]:
        keys, sizes = list(places), [each[0].size for each in places.values()]
        zeros = self._zeros_for(store, max(sizes))
        if not (tcp := self._tcp):
            codes = store.batch_upsert_from(keys, [zeros] * len(keys), sizes)
            rows = zip(keys, sizes, codes, strict=True)
            return {key: self._after_upsert(store, key, size, code) for key, size, code in rows}
        started = time.monotonic()
        writes = [
            (key, tcp.start_write(place.endpoint, place.address, Span(zeros, place.size)))
            for key in keys
            for place in places[key]
        ]
        return {key: TRANSFER_FAILED for key, write in writes if not tcp.wait(write, started)}

    def _after_upsert(self, store: Any, key: str, size: int, code: int) -> int:
        """Before 0.3.13, a TCP write ends when it is sent. Zeros that are still on their way must
        land before the memory goes to another object."""
        if code == BEING_COPIED:  # to a file, of which the backend says that it stays
            return 0
        if code or self._registers or can_claim(store):
            return code
        found, deadline = bytearray(size), time.monotonic() + self._wait_s
        while store.get_into(key, *_span(memoryview(found))) == size:
            if found == bytes(size):
                return 0
            if time.monotonic() > deadline:
                break
            time.sleep(PAUSE_S)
        return TRANSFER_FAILED

    def _zeros_for(self, store: Any, size: int) -> int:
        """The address of so many. Private pages that are only read take no memory."""
        with self._lock:
            if not self._zeros or len(self._zeros[-1]) < size:
                zeros = memoryview(mmap.mmap(-1, 1 << size.bit_length(), mmap.MAP_PRIVATE))
                if self._registers and (code := store.register_buffer(*_span(zeros))):
                    raise OSError(f"Mooncake cannot register memory to overwrite from: code {code}")
                self._zeros.append(zeros)
            return address_of(self._zeros[-1])


def _span(memory: memoryview) -> Span:
    return Span(address_of(memory), len(memory))


def can_claim(store: Any) -> bool:
    return hasattr(store, "batch_put_session_start")  # from 0.3.13 on


@contextmanager
def _claimed(store: Any, keys: list[str]) -> Iterator[list[str]]:
    """Those of the keys that nobody else is removing. Else one remover could free memory, and the
    other's zeros land on the object that is put there next.

    A claim is a put that never ends, which the master grants to one client, and takes back from
    one that has died. A pool that has no byte left for it must still be able to remove.
    """
    if not (keys and can_claim(store)):
        yield keys
        return
    names = [f"kvpool-removing:{key}:" for key in keys]
    codes = store.batch_put_session_start(names, [1] * len(keys))
    try:
        yield [key for key, code in zip(keys, codes, strict=True) if code in (0, NO_ROOM)]
    finally:
        if held := [name for name, code in zip(names, codes, strict=True) if code == 0]:
            store.batch_put_session_revoke(held)
