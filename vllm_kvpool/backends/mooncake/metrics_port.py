"""What the master's HTTP port tells of the pool, since a client can neither list nor measure it."""

import http.client
import re
from collections.abc import Iterator, Sequence
from contextlib import closing, contextmanager
from itertools import islice
from typing import NamedTuple
from urllib.parse import quote

import msgspec

from vllm_kvpool.backends._settings import host_and_port
from vllm_kvpool.backends.base import Entry
from vllm_kvpool.backends.mooncake.retention.notes import NOT_KV
from vllm_kvpool.backends.optional import Usage

PAGE_KEYS = 256
PART_BYTES = 128 << 10
SAMPLES = 4  # from each part
_DISTINCTIVE = re.compile(f"\n(?!{NOT_KV})(.+)")  # not a note or a mark, which any pool may have


class Listing(NamedTuple):
    keys: list[str]
    samples: list[str]  # some of the other keys too, but none that every pool has
    is_empty: bool  # the master has no key at all


class _InMemory(msgspec.Struct):
    size: int = msgspec.field(name="size_")


class _OnDisk(msgspec.Struct):
    size: int = msgspec.field(name="object_size")


class _Replicas(msgspec.Struct):
    values: list[_InMemory] | None = None
    disk_values: list[_OnDisk] | None = None
    local_disk_values: list[_OnDisk] | None = None

    def size(self) -> int | None:
        """None for an object that has gone since it was listed."""
        replicas = self.values or self.local_disk_values or self.disk_values
        return replicas[0].size if replicas else None


class _Answer(msgspec.Struct):
    data: dict[str, _Replicas]


class MetricsPort:
    """Operators may close this port, and the pool works without it. So each failure raises
    NotImplementedError, as from a store that cannot tell."""

    def __init__(self, address: str, timeout_s: float, place: str = "mooncake.json") -> None:
        self._address = address
        self._place = place  # where the operator sets the address
        self._timeout_s = timeout_s

    def usage(self) -> Usage:
        """Of the memory that is lent, for all of the master's clients and tenants."""
        return Usage(*self._metrics(["master_allocated_bytes", "master_total_capacity_bytes"]))

    def num_evicted(self) -> int:
        """The objects of any client, since the master started."""
        return self._metrics(["master_evicted_key_count"])[0]

    def has_disks(self, timeout_s: float | None = None) -> bool:
        """Whether the master or any of its clients copies objects to files."""
        names = ["master_allocated_file_size_bytes", "master_total_file_capacity_bytes"]
        return any(self._metrics(names, timeout_s))

    def segments(self, timeout_s: float | None = None) -> list[str]:
        """The names of the lenders."""
        with self._response("/get_all_segments", timeout_s) as response:
            return response.read().decode(errors="replace").split()

    def keys(self, pattern: str) -> Listing:
        """Those of the default tenant whose start matches. The master gives all in one answer,
        which is searched a part at a time, so that the engine's threads get the GIL in between."""
        matching = re.compile(f"\n((?:{pattern}).*)", re.MULTILINE)
        keys: list[str] = []
        samples: list[str] = []
        is_empty = True
        with self._response("/get_all_keys") as response:
            while part := response.read(PART_BYTES):
                lines = "\n" + (part + response.readline()).decode(errors="replace")
                keys.extend(filter(None, matching.findall(lines)))
                samples.extend(found[1] for found in islice(_DISTINCTIVE.finditer(lines), SAMPLES))
                is_empty = is_empty and lines.isspace()
            if response.length:
                raise OSError("its list of keys breaks off")
        return Listing(keys, samples, is_empty)

    def entries(self, keys: Sequence[str]) -> Iterator[Entry]:
        """Asking a client for the sizes would lease every object, and so reorder eviction."""
        for at in range(0, len(keys), PAGE_KEYS):
            # Mooncake 0.3.11 does not decode the query, and the pool's keys need no other escape.
            query = ",".join(quote(key, safe=":") for key in keys[at : at + PAGE_KEYS])
            with self._response(f"/batch_query_keys?keys={query}") as response:
                page = response.read()
            try:
                answer = msgspec.json.decode(page, type=_Answer)
            except msgspec.MsgspecError as error:
                raise self.unusable(str(error)) from None
            for key, replicas in answer.data.items():
                if (size := replicas.size()) is not None:
                    yield Entry(key, size)

    def unusable(self, cause: str) -> NotImplementedError:
        where = f" at {self._address}" if self._address else ""
        return NotImplementedError(
            f"The master's metrics port{where} is of no use: {cause}. Set master_metrics_address "
            f"in {self._place} to the master's --metrics_host and --metrics_port."
        )

    def _metrics(self, names: Sequence[str], timeout_s: float | None = None) -> list[int]:
        with self._response("/metrics", timeout_s) as response:
            page = response.read().decode(errors="replace")
        values = []
        for name in names:
            if not (found := re.search(rf"^{name} (-?\d+)", page, re.MULTILINE)):
                raise self.unusable(f"it has no {name}")
            values.append(int(found[1]))
        return values

    @contextmanager
    def _response(
        self, path: str, timeout_s: float | None = None
    ) -> Iterator[http.client.HTTPResponse]:
        if not self._address:
            raise self.unusable("the address of replicated masters does not name the leader's")
        host, port = host_and_port("master_metrics_address", self._address)
        timeout_s = min(timeout_s or self._timeout_s, self._timeout_s)
        try:
            with closing(http.client.HTTPConnection(host, port, timeout_s)) as connection:
                connection.request("GET", path)
                response = connection.getresponse()
                if response.status != http.client.OK:
                    raise OSError(f"it answers {path.partition('?')[0]} with {response.status}")
                yield response
        except (OSError, http.client.HTTPException) as error:
            raise self.unusable(str(error)) from None
