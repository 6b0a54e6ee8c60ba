"""Remembers each recent request's keys, for a store with `Backend.evicts_by_last_call`.

A request saves its prefix from the start, often in several jobs. Such a store would evict it from
the start too, and the rest would be of no use. So a save ends with a touch of the whole prefix, if
that has grown by `GROWTH` since its last touch. All of a request's touches then take linear time.
"""

import threading
from collections import OrderedDict
from collections.abc import Iterable
from dataclasses import dataclass, field

from vllm_kvpool.transfer.chunks import Chunk

MAX_KEYS = 65536  # about 16 MB
GROWTH = 1.125


@dataclass
class _Prefix:
    """What one request has loaded or saved."""

    used_ns: dict[str, int] = field(default_factory=dict)  # by key
    num_touched_keys: int = 0


class RecentPrefixes:
    """The keys that each request has loaded or saved, with their `used_ns`. Safe on any thread.

    A request is known by its jobs' `used_ns`, which they all have in common.
    """

    def __init__(self) -> None:
        self._lock = threading.Lock()
        self._by_request: OrderedDict[int, _Prefix] = OrderedDict()  # the latest is last
        self._num_keys = 0

    def extend(self, request_ns: int, chunks: Iterable[Chunk]) -> tuple[list[str], list[int]]:
        """Add a job's chunks to its request. Returns the keys to touch now, and their times."""
        added = {
            key: used_ns
            for chunk in chunks
            for key, used_ns in zip(chunk.keys, chunk.used_ns, strict=True)
            if key
        }
        with self._lock:
            prefix = self._by_request.pop(request_ns, None) or _Prefix()
            known = prefix.used_ns
            self._num_keys -= len(known)
            known.update(added)
            while self._by_request and self._num_keys + len(known) > MAX_KEYS:
                self._num_keys -= len(self._by_request.popitem(last=False)[1].used_ns)
            if known:
                self._by_request[request_ns] = prefix
                self._num_keys += len(known)
            if len(known) < GROWTH * prefix.num_touched_keys:
                return [], []
            prefix.num_touched_keys = len(known)
            return list(known), list(known.values())
