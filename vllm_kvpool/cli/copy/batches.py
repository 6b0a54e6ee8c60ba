"""Moves one batch of objects from a source to the destination, and says what became of each."""

import threading
from collections import Counter, defaultdict
from collections.abc import Iterator, Sequence
from functools import partial
from itertools import accumulate, pairwise
from typing import NamedTuple

from vllm_kvpool.backends import Outcome
from vllm_kvpool.backends.expiry import split_expiry
from vllm_kvpool.backends.optional import DatedEntry
from vllm_kvpool.cli._store import MAX_OBJECT_BYTES, CommandStore
from vllm_kvpool.cli.copy.destination import keeps_pins
from vllm_kvpool.cli.copy.erasures import Erasures
from vllm_kvpool.cli.copy.listing import Page, keys_of, lacking
from vllm_kvpool.format import header, keys, seal
from vllm_kvpool.runtime import wall_ms, wall_ns
from vllm_kvpool.settings.options import Options
from vllm_kvpool.store.outcomes import ANSWERS

BATCH_BYTES = 8 << 20  # or one object. Each call must end within the transfer timeout


def cut(page: Page) -> Iterator[Page]:
    batch, num_bytes = Page(), 0
    for entry in page:
        if batch and num_bytes + entry.size > BATCH_BYTES:
            yield batch
            batch, num_bytes = [], 0
        batch.append(entry)
        num_bytes += entry.size
    if batch:
        yield batch


class Moved(NamedTuple):
    listed_bytes: int
    copied: Page
    counts: Counter[str]  # by the names in `report.COUNTS`


class Mover:
    """Safe on any thread. A store's failure raises OSError."""

    def __init__(
        self, sources: Sequence[CommandStore], destination: CommandStore, erasures: Erasures
    ) -> None:
        self._sources = sources
        self._destination = destination
        self._erasures = erasures
        self._thread = threading.local()  # has that thread's `buffer`

    def wanted(self, batch: Page, counts: Counter[str]) -> Page:
        """Those that the destination may have. It counts the others."""
        forbidden, now_ms = self._erasures.forbidden(batch), wall_ms()
        keeps_expiry = self._destination.can.save_expiring
        wanted = []
        for entry in batch:
            expiry = split_expiry(entry.key)
            if entry.key in forbidden:
                counts["untagged" if keys.may_hide_salt(entry.key) else "erased"] += 1
            elif expiry and expiry[1] <= now_ms:
                counts["expired"] += 1
            elif expiry and not keeps_expiry:
                counts["no_expiry"] += 1
            elif not 0 < entry.size <= MAX_OBJECT_BYTES:
                counts["damaged"] += 1
            else:
                wanted.append(entry)
        return wanted

    def move(self, source: CommandStore, batch: Page) -> Moved:
        counts: Counter[str] = Counter()
        wanted = self.wanted(batch, counts)
        new = lacking(self._destination, wanted)
        new_keys = set(keys_of(new))
        present = [entry for entry in wanted if entry.key not in new_keys]
        try:
            copied = self._write(self._read(source, new, counts), counts)
        except OSError:
            self._thread.buffer = None  # which the store may still touch
            raise
        self._touch([entry for entry in present if entry.used_ns])
        self._pin(present + copied, counts)  # a killed run may have left some without their pins
        counts.update(present=len(present), copied=len(copied))
        counts.update(copied_bytes=sum(entry.size for entry in copied))
        return Moved(sum(entry.size for entry in batch), copied, counts)

    def _read(
        self, source: CommandStore, batch: Page, counts: Counter[str]
    ) -> dict[DatedEntry, memoryview]:
        """The values that pass their check."""
        if not batch:
            return {}
        offsets = [0, *accumulate(entry.size for entry in batch)]
        buffer = self._buffer(offsets[-1])
        values = [buffer[start:end] for start, end in pairwise(offsets)]
        outcomes = source.get(keys_of(batch), values)
        source.require("get", list(set(outcomes) - ANSWERS))
        sound = {}
        for entry, value, outcome in zip(batch, values, outcomes, strict=True):
            if outcome is not Outcome.OK:
                counts["gone" if outcome is Outcome.ABSENT else "damaged"] += 1
            elif header.is_whole(value, entry.key):
                sound[entry] = value
            elif _never_had_checksum(source, value, entry.key):
                sound[entry] = value
                counts["unchecked"] += 1
            else:
                counts["damaged"] += 1
        return sound

    def _write(self, values: dict[DatedEntry, memoryview], counts: Counter[str]) -> Page:
        """Gives those that stay."""
        store, batch = self._destination, list(values)
        if not batch:
            return []
        store.require("put", store.put(keys_of(batch), list(values.values()), _dates(batch)))
        if erased := self._erasures.forbidden(batch):
            store.require("remove", store.remove(list(erased)))
            counts["removed"] += len(erased)
        return [entry for entry in batch if entry.key not in erased]

    def _touch(self, batch: Page) -> None:
        store = self._destination
        if batch:
            store.call("touch", lambda: store.backend.touch(keys_of(batch), _dates(batch)))

    def _pin(self, batch: Page, counts: Counter[str]) -> None:
        store, now_ms, by_end = self._destination, wall_ms(), defaultdict(list)
        for entry in batch:
            if entry.pinned_until_ms > now_ms:
                by_end[entry.pinned_until_ms].append(entry)
        for until_ms, pinned in by_end.items():
            outcomes = [Outcome.FULL] * len(pinned)
            if keeps_pins(store):
                sizes = [entry.size for entry in pinned]
                pin = partial(store.backend.pin, keys_of(pinned), sizes, until_ms)
                outcomes = store.call("put", pin)
            store.require("pin", list(set(outcomes) - ANSWERS - {Outcome.FULL}))
            counts["unpinned"] += outcomes.count(Outcome.FULL)

    def _buffer(self, num_bytes: int) -> memoryview:
        """The stores keep each buffer until they close, so sizes are powers of two."""
        buffer: memoryview | None = getattr(self._thread, "buffer", None)
        if buffer is None or len(buffer) < num_bytes:
            size = max(BATCH_BYTES, 1 << (num_bytes - 1).bit_length())
            buffer = self._thread.buffer = self._destination.buffer(size)
            for source in self._sources:
                source.register(buffer)
        return buffer


def _never_had_checksum(source: CommandStore, value: memoryview, key: str) -> bool:
    """Only the pool's settings tell a `zero_copy` object from one that has lost its header."""
    is_zero_copy = Options.read(source.backend.context.options).zero_copy
    is_sealed = keys.is_older(key) and seal.has_seals(value, key)
    return is_sealed or bool(is_zero_copy and header.read_labels(value) is None)


def _dates(batch: Page) -> list[int]:
    """One that the source does not know, or that lies ahead, is now."""
    now_ns = wall_ns()
    return [entry.used_ns if 0 < entry.used_ns < now_ns else now_ns for entry in batch]
