"""Tells cache-aware routers which blocks each tier has, as far as this engine's work shows it."""

import itertools
from collections import defaultdict
from collections.abc import Iterable, Sequence
from typing import Any, NamedTuple

from vllm_kvpool import runtime
from vllm_kvpool.ascend_store.scheduler.announced import Announced, Block, Entry
from vllm_kvpool.ascend_store.scheduler.lookup import Lookup, LookupState
from vllm_kvpool.ascend_store.scheduler.sources import kind_of
from vllm_kvpool.ascend_store.scheduler.workers import Workers
from vllm_kvpool.host.facts import CacheGroup, Request
from vllm_kvpool.host.kv_cache import KVCache
from vllm_kvpool.host.kv_events import EventHash, event_hashes, removed_event, stored_event
from vllm_kvpool.host.weights.core import has_stale_kv
from vllm_kvpool.store.jobs import (
    GroupBlocks,
    Job,
    LoadJob,
    RemoveJob,
    Result,
    SaveJob,
    first_failure,
)


class _EndedJob(NamedTuple):
    job: Job
    request: Request
    results: Sequence[Result]  # of every rank

    def tiers_of(self, block_id: int, before: int) -> int:
        """A bit for each tier that has the block now. Of some tiers a job learns nothing."""
        results = self.results
        if isinstance(self.job, RemoveJob):
            return 0  # also if it has failed, since it may have taken a part
        if isinstance(self.job, LoadJob) and any(
            block_id not in r.moved_block_ids for r in results
        ):
            return 0  # if it is still there, the save of what is now computed will find it
        if not results[0].notes.by_tier:  # a single store
            return 1
        tiers = before
        for tier, ranks in enumerate(zip(*(r.notes.by_tier for r in results), strict=True)):
            if any(block_id in notes.lacking for notes in ranks):
                tiers &= ~(1 << tier)
            elif not any(block_id in notes.unconfirmed for notes in ranks):
                tiers |= 1 << tier
        return tiers

    def expiry_of(self, block_id: int) -> int | None:
        expiries = (result.notes.expiries.get(block_id) for result in self.results)
        return min(filter(None, expiries), default=None)


class Events:
    """Without `--kv-events-config`, no method does anything."""

    def __init__(
        self, vllm_config: Any, cache: KVCache, backend_names: Sequence[str], workers: Workers
    ) -> None:
        config = vllm_config.kv_events_config
        self.is_on = bool(config and config.enable_kv_cache_events)
        self._cache = cache
        self._workers = workers
        self._medium_of = [kind_of(name).medium for name in backend_names]  # by tier
        self._announced = Announced()
        self._fingerprint = ""  # of the weights that those blocks are for
        self._followed: dict[int, tuple[Job, Request]] = {}  # by job id
        self._unsent: list[Any] = []

    @property
    def has_unsent(self) -> bool:
        """vLLM takes events only in a step."""
        return bool(self._unsent)

    def follow(self, job: Job, request: Request) -> None:
        """The job has started."""
        if self.is_on:
            self._check_weights()
            self._followed[job.id] = job, request

    def on_job_ended(self, job_id: int, results: Sequence[Result]) -> None:
        if job_id not in self._followed:
            return
        job, request = self._followed.pop(job_id)
        is_failed_save = isinstance(job, SaveJob) and first_failure(results)
        if not (is_failed_save or has_stale_kv(request)):
            for blocks in job.groups:
                self._announce(_EndedJob(job, request, results), blocks)

    def on_lookup_ended(self, request: Request, lookup: Lookup) -> None:
        """Stores evict without notice, so this is how most removals become known."""
        is_answered = lookup.state is LookupState.SETTLED or lookup.failure == "unreadable"
        if not (self._announced.entries and is_answered) or lookup.notes.lacks_tier:
            return
        search = lookup.search
        for group in self._cache.groups:
            missing = search.missing_blocks(group, lookup.asked.from_token)
            blocks = self._blocks(request, group, missing, search.end_token).values()
            # A job that has ended since the query went out knows better.
            self._withdraw(b for b in blocks if self._announced.get(b).seen_at <= lookup.asked.at)

    def on_all_cleared(self) -> None:
        """vLLM has published `AllBlocksCleared`, on which routers drop every medium of the engine.
        So each block is news again, when a job next meets it."""
        self._announced = Announced()

    def take(self) -> list[Any]:
        if self.is_on:
            self._check_weights()
            self._withdraw(self._announced.take_due())
        events, self._unsent = self._unsent, []
        return events

    def _check_weights(self) -> None:
        """Not `AllBlocksCleared`, since the engine may have cached KV of the new weights by now."""
        if self._fingerprint != self._workers.fingerprint:
            self._fingerprint = self._workers.fingerprint
            self._followed.clear()
            self._withdraw(list(self._announced.entries))

    def _announce(self, ended: _EndedJob, moved: GroupBlocks) -> None:
        job, request, _ = ended
        group, now = self._cache.all_groups[moved.group], runtime.now()
        block_ids = dict(zip(moved.indexes, moved.block_ids, strict=True))
        changes: dict[Block, Entry] = {}
        stored: dict[str, list[int]] = defaultdict(list)  # indexes, by medium
        for index, block in self._blocks(request, group, moved.indexes, job.end_token).items():
            before = self._announced.get(block).tiers
            if job.was_loaded and not before:  # such a save passes over what has expired since
                continue
            after = ended.tiers_of(block_ids[index], before)
            changes[block] = Entry(after, now, ended.expiry_of(block_ids[index]))
            for medium in self._media(after) - self._media(before):
                stored[medium].append(index)
        for medium, indexes in sorted(stored.items()):
            for run in _runs(indexes):
                self._unsent.append(stored_event(self._cache, request, group, run, medium))
        self._apply(changes)

    def _media(self, tiers: int) -> set[str]:
        return {medium for tier, medium in enumerate(self._medium_of) if tiers & 1 << tier}

    def _blocks(
        self, request: Request, group: CacheGroup, indexes: Iterable[int], end_token: int
    ) -> dict[int, Block]:
        hashes = event_hashes(self._cache, request, group, indexes, end_token)
        return {index: (group.number, block_hash) for index, block_hash in hashes.items()}

    def _withdraw(self, blocks: Iterable[Block]) -> None:
        self._apply(dict.fromkeys(blocks, Entry()))

    def _apply(self, changes: dict[Block, Entry]) -> None:
        """Publish the removals. A prefix's last block goes first, and is the first forgotten."""
        removed: dict[tuple[int, str], list[EventHash]] = defaultdict(list)
        for block, entry in reversed(changes.items()):
            group_number, block_hash = block
            if (before := self._announced.get(block).tiers) & ~entry.tiers:
                for medium in self._media(before) - self._media(entry.tiers):
                    removed[group_number, medium].append(block_hash)
            self._announced.put(block, entry)
        for (group_number, medium), hashes in sorted(removed.items()):
            self._unsent.append(removed_event(group_number, hashes, medium))


def _runs(indexes: Sequence[int]) -> Iterable[range]:
    """An event's blocks must follow each other."""
    for _, pairs in itertools.groupby(enumerate(indexes), key=lambda pair: pair[1] - pair[0]):
        run = [index for _, index in pairs]
        yield range(run[0], run[-1] + 1)
