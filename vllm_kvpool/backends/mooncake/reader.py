"""Loads on the `tcp` protocol, each by the quickest way to its object.

The master says where objects lie. One in a segment of this host is lent or copied from a mapping,
one on another host is read through the transfer engine, and whatever is unusual is left to the
store, whose own `get` is the slowest.
"""

import ctypes
import time
from collections.abc import Iterable, Sequence
from typing import Any, NamedTuple

from vllm_kvpool.backends.base import Span
from vllm_kvpool.backends.mooncake.codes import LEASE_EXPIRED, TRANSFER_FAILED
from vllm_kvpool.backends.mooncake.mapped import MappedSegments, Segment
from vllm_kvpool.backends.mooncake.tcp import TcpEngine

# The master does not say how long its leases are. A read that is over sooner is taken to be inside.
SHORTEST_LEASE_S = 0.25


class Place(NamedTuple):
    """Where an object lies in memory."""

    endpoint: str  # of the process that has lent the memory
    address: int  # in that process
    size: int


class Reader:
    """Safe on any thread. There is no `tcp` where the store has made its own transfer engine."""

    def __init__(self, tcp: TcpEngine | None) -> None:
        self._tcp = tcp
        self._mapped = MappedSegments()

    def views(self, store: Any, keys: list[str], sizes: list[int]) -> list[memoryview | None]:
        """Each object of that size that lies in a mapped segment. Only its lease keeps it there."""
        places, segments = self._locate(store, keys, sizes)
        return [
            segment.view(place.address, place.size) if place and segment else None
            for place, segment in zip(places, segments, strict=True)
        ]

    def get(self, store: Any, keys: list[str], into: Sequence[Span]) -> list[int]:
        """As the store's `batch_get_into`. No read is under way when it returns."""
        tcp, leased_at = self._tcp, time.monotonic()
        codes = [span.size for span in into]  # the code for success is the number of bytes read
        places, segments = self._locate(store, keys, codes)
        reads = {}  # the engine's handle of each read under way, by index
        rest = []  # the indexes that are left to the store
        try:
            for i, (place, segment, span) in enumerate(zip(places, segments, into, strict=True)):
                if place and segment:
                    # A place outside of the segment is that of a dead lender with this endpoint.
                    if not segment.copy(place.address, place.size, span.address):
                        codes[i] = TRANSFER_FAILED
                elif not (place and tcp and place.endpoint in tcp.known_peers):
                    rest.append(i)
                elif place.endpoint == tcp.name:  # the store has one thread for all such copies
                    ctypes.memmove(span.address, place.address, span.size)
                else:
                    reads[i] = tcp.start_read(place.endpoint, place.address, span)
            if rest:
                columns = zip(*((keys[i], *into[i]) for i in rest), strict=True)
                for i, code in zip(rest, store.batch_get_into(*map(list, columns)), strict=True):
                    codes[i] = code
                    if tcp and code > 0 and (place := places[i]):
                        tcp.known_peers.add(place.endpoint)
        finally:
            started = time.monotonic()
            for i, read in reversed(reads.items()):
                if not (tcp and tcp.wait(read, started)):
                    codes[i] = TRANSFER_FAILED
        if time.monotonic() - leased_at > SHORTEST_LEASE_S:
            ours = sorted({i for i, code in enumerate(codes) if code > 0}.difference(rest))
            for i, place in zip(ours, _places(store, [keys[i] for i in ours]), strict=True):
                if place != places[i]:  # another object may have taken its place since
                    codes[i] = LEASE_EXPIRED
        return codes

    def close(self) -> None:
        self._mapped.close()

    def _locate(
        self, store: Any, keys: list[str], sizes: Sequence[int]
    ) -> tuple[list[Place | None], list[Segment | None]]:
        """The place of each object that has the right size, and its segment if that is mapped."""
        places = [
            place if place and place.size == size else None
            for place, size in zip(_places(store, keys), sizes, strict=True)
        ]
        endpoints = {place.endpoint for place in places if place}
        segments = {endpoint: self._mapped.find(endpoint) for endpoint in endpoints}
        return places, [segments[place.endpoint] if place else None for place in places]


def _places(store: Any, keys: list[str]) -> list[Place | None]:
    """Leases the objects, as a get does."""
    replicas = store.batch_get_replica_desc(keys) if keys else {}
    return [_place(replicas.get(key, ())) for key in keys]


def _place(replicas: Iterable[Any]) -> Place | None:
    """An object's place in memory, if it has just one."""
    places = memory_places(replicas)
    return places[0] if len(places) == 1 else None


def memory_places(replicas: Iterable[Any]) -> list[Place]:
    """The master lists only whole replicas."""
    in_memory = (replica for replica in replicas if replica.is_memory_replica())
    found = (replica.get_memory_descriptor().buffer_descriptor for replica in in_memory)
    return [Place(each.transport_endpoint, each.buffer_address, each.size) for each in found]
