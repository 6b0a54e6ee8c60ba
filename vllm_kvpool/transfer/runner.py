"""Runs each load and save on a thread, and gives exactly one result for it."""

import logging
import time
from collections import Counter, deque
from collections.abc import Callable, Iterator, Sequence
from contextlib import closing
from functools import partial
from queue import SimpleQueue
from traceback import format_exc

import msgspec

from vllm_kvpool.backends.base import Outcome
from vllm_kvpool.backends.expiry import now_ms
from vllm_kvpool.format.header import HEADER_BYTES
from vllm_kvpool.format.keys import OlderPrefix
from vllm_kvpool.memory.device import Device, Fence
from vllm_kvpool.memory.layout import ObjectLayout
from vllm_kvpool.metrics import JobFailure, Metric, Operation, Recorder
from vllm_kvpool.transfer.chunks import Chunk, plan_chunks
from vllm_kvpool.transfer.guarded import GuardedStore
from vllm_kvpool.transfer.jobs import Job, LoadJob, Result, SaveJob
from vllm_kvpool.transfer.movers import Mover
from vllm_kvpool.transfer.naming import Naming, choose_naming
from vllm_kvpool.transfer.recency import RecentPrefixes
from vllm_kvpool.transfer.retention import expiring
from vllm_kvpool.transfer.retention.erasure import take_back
from vllm_kvpool.transfer.threads import DaemonPool

logger = logging.getLogger("vllm.kvpool")

LOAD_THREADS = 4  # several, so that one hung read holds up no other request
SAVE_THREADS = 1  # one, so that two requests with one prefix do not both write it


class Transfers:
    """Runs one rank's jobs off the caller's thread. Each ends exactly once, in `results`.

    A job first waits for a thread, and for its `fence`: the device's work on its blocks. A load's
    transfer timeout starts only then. A save's starts at once, since it holds blocks meanwhile.
    `prefix` and `older` are as for `choose_naming`.
    """

    def __init__(
        self,
        layouts: Sequence[ObjectLayout],
        device: Device,
        store: GuardedStore,
        mover: Mover,
        recorder: Recorder,
    ) -> None:
        self.results: SimpleQueue[Result] = SimpleQueue()
        self.mover = mover
        self._layouts = layouts
        self._store = store
        self._recorder = recorder
        # Whether each of the latest loads ran out of time. Appends are atomic.
        self._were_late = deque([False], maxlen=LOAD_THREADS)
        self._loading_ids: set[int] = set()  # of the jobs on load threads; changes are atomic
        self._prefixes = RecentPrefixes() if store.backend.evicts_by_last_call else None
        self.load_threads = DaemonPool("load", LOAD_THREADS, device.enter_thread)
        self.save_threads = DaemonPool("save", SAVE_THREADS, device.enter_thread)

    def load(
        self, job: LoadJob, prefix: str, fence: Fence, older: Sequence[OlderPrefix] = ()
    ) -> None:
        move = partial(self._load_in_turn, job, prefix, older, self._new_deadline())
        self.load_threads.submit(partial(self._run, job.id, fence, move))

    def save(
        self, job: SaveJob, prefix: str, fence: Fence, older: Sequence[OlderPrefix] = ()
    ) -> None:
        move = partial(self._save, job, prefix, older, self._new_deadline())
        self.save_threads.submit(partial(self._run, job.id, fence, move))

    def close(self) -> None:
        """Let the threads end after the jobs so far. Does not wait."""
        self.load_threads.close()
        self.save_threads.close()

    def _new_deadline(self) -> float:
        return time.monotonic() + self._store.backend.context.transfer_timeout_s

    def _run(self, job_id: int, fence: Fence, move: Callable[[], Result]) -> None:
        try:
            fence()
            result = move()
        except Exception:  # store calls never raise, so the fault is the device's
            logger.error("kvpool could not copy KV, and lost one transfer:\n%s", format_exc())
            result = Result(job_id, "device")
        self.mover.after_last_touch(job_id, partial(self.results.put, result))

    def _load_in_turn(
        self, job: LoadJob, prefix: str, older: Sequence[OlderPrefix], deadline_with_wait: float
    ) -> Result:
        """Behind a store on which load after load runs out of time, the wait for a thread counts
        after all. Otherwise each request in the queue would wait out a timeout of its own."""
        deadline = deadline_with_wait if all(self._were_late.copy()) else self._new_deadline()
        started_at = time.monotonic()
        self._loading_ids.add(job.id)
        num_at_once = len(self._loading_ids)
        try:
            naming = choose_naming(self._store, prefix, job.retention.salt_tag, older, deadline)
            result = (
                self._plan_and_load(job, naming, deadline) if naming else Result(job.id, "store")
            )
            num_at_once = max(num_at_once, len(self._loading_ids))
        finally:
            self._loading_ids.discard(job.id)
        now = time.monotonic()
        self._were_late.append(now >= deadline)
        return msgspec.structs.replace(result, seconds=(now - started_at) / num_at_once)

    def _plan_and_load(self, job: LoadJob, naming: Naming, deadline: float) -> Result:
        """A lookup in a distant store samples, so it may not have met those with other keys."""
        planned = self._plan_load(job, naming, deadline)
        result = self._load_unless_expired(job, planned, deadline)
        if result.failure and self._store.backend.is_distant and not job.has_other_keys:
            job = msgspec.structs.replace(job, has_other_keys=True)
            replanned = self._plan_load(job, naming, deadline)
            if _keys_of(replanned) != _keys_of(planned):
                return self._load_unless_expired(job, replanned, deadline)
        return result

    def _plan_load(self, job: LoadJob, naming: Naming, deadline: float) -> list[Chunk]:
        planned: list[Chunk] = []
        for whole in plan_chunks(job, self._layouts, naming.prefix, divide_among_replicas=False):
            copies = None
            if job.has_other_keys and naming.may_have_copies:
                found = self._store.exists(whole.pending_keys).wait(deadline)
                lacking = whole.keeping(said in (Outcome.ABSENT, Outcome.DAMAGED) for said in found)
                copies = naming.find_copies(lacking.pending_keys, deadline)
            planned += naming.for_load(whole, copies) if copies else [whole]
        return planned

    def _load_unless_expired(
        self, job: LoadJob, planned: Sequence[Chunk], deadline: float
    ) -> Result:
        """Nothing counts as loaded if an object expires before the load ends."""
        expires_ms = expiring.first_expiry(planned) if job.has_other_keys else None
        if expiring.has_passed(expires_ms):
            return Result(job.id, "expired")
        result = self._load(job, planned, deadline)
        if expiring.has_passed(expires_ms):
            return Result(job.id, "expired")
        return self._pin(job, planned, msgspec.structs.replace(result, expires_ms=expires_ms))

    def _load(self, job: LoadJob, planned: Sequence[Chunk], deadline: float) -> Result:
        """Read the job's objects until one is missing, and remove any that are damaged."""
        chunks = [chunk for whole in planned for chunk in self._split(whole)]
        # A block is loaded once it has arrived in every layout of its group.
        layouts_left = Counter(block_id for whole in planned for block_id in whole.block_ids)
        answers: dict[str, Outcome] = {}
        num_bytes = 0
        with closing(self.mover.load(chunks, deadline)) as moves:
            for chunk, outcomes in moves:
                num_bytes += self._record_bytes("get", chunk, outcomes)
                per_block = chunk.objects_per_block
                for i, block_id in enumerate(chunk.block_ids):
                    if outcomes[i * per_block : (i + 1) * per_block].count(Outcome.OK) == per_block:
                        layouts_left[block_id] -= 1
                answers.update(zip(chunk.pending_keys, outcomes, strict=True))
                # Reading on past damage finds the rest of it, so one recompute repairs it all.
                if not set(outcomes) <= {Outcome.OK, Outcome.DAMAGED}:
                    break
        loaded = frozenset(block_id for block_id, left in layouts_left.items() if left == 0)
        is_whole = len(loaded) == len(layouts_left)
        if not is_whole:
            self._withdraw_bad_objects(answers, deadline)
        for read in planned:
            if not is_whole:
                read = read.keeping(answers.get(key or "") is Outcome.OK for key in read.keys)
            self._store.touch(read.pending_keys, read.select_pending(read.used_ns))
        if self._prefixes:
            self._prefixes.extend(job.used_ns, planned)
        return Result(job.id, None if is_whole else "store", loaded, num_bytes)

    def _withdraw_bad_objects(self, answers: dict[str, Outcome], deadline: float) -> None:
        """Keep lookups from offering again what a load has found damaged, or has not found."""
        if damaged := [key for key, outcome in answers.items() if outcome is Outcome.DAMAGED]:
            logger.warning("kvpool found %d damaged objects, such as %s", len(damaged), damaged[0])
            self._recorder.record(Metric.CHECKSUM_FAILURES, len(damaged))
            removals = zip(damaged, self._store.remove(damaged).wait(deadline), strict=True)
            kept = [key for key, outcome in removals if outcome is not Outcome.OK]
            self._store.hide(kept, "they are damaged, and could not be removed")
        absent = [key for key, outcome in answers.items() if outcome is Outcome.ABSENT]
        lookups = zip(absent, self._store.exists(absent).wait(deadline), strict=True)
        listed = [key for key, outcome in lookups if outcome is Outcome.OK]
        self._store.hide(listed, "the store lists them, but a read finds nothing")

    def _save(
        self, job: SaveJob, prefix: str, older: Sequence[OlderPrefix], deadline: float
    ) -> Result:
        """Write the job's objects that the store lacks or cannot read, and touch the others."""
        if refusal := self._why_not_to_save(job):
            return Result(job.id, refusal)
        if (naming := choose_naming(self._store, prefix, job.retention.salt_tag, older)) is None:
            return Result(job.id, "store" if self._store.admits("put") else "breaker")
        if naming.erasure.forbids(job.arrived_ms):
            return Result(job.id, "erased")
        chunks: list[Chunk] = []
        kept: list[Chunk] = []
        for whole in plan_chunks(job, self._layouts, naming.prefix, divide_among_replicas=True):
            if not self._store.admits("put"):
                return Result(job.id, "breaker")
            if time.monotonic() > deadline:
                return Result(job.id, "timeout")
            if (stored := self._find_stored(whole, job.retention.min_life_s)) is None:
                return Result(job.id, "store")
            self._store.touch(stored.pending_keys, stored.select_pending(stored.used_ns))
            kept.append(stored)
            lacking = whole.keeping([key is None for key in stored.keys])
            if (to_write := naming.for_save(lacking, job)) is None:
                return Result(job.id, "store")
            chunks += [chunk for each in to_write for chunk in self._split(each) if any(chunk.keys)]
        result = self._write(job.id, chunks, deadline)
        naming.on_written()
        if take_back(self._store, naming.erasure, _keys_of(chunks)):
            return Result(job.id, "erased")
        if self._prefixes:
            # The other replicas' blocks too, so that the rank that ends last orders them all.
            planned = plan_chunks(job, self._layouts, naming.prefix, divide_among_replicas=False)
            named = (expiring.with_expiry(whole, job.retention.expires_ms) for whole in planned)
            self._store.touch(*self._prefixes.extend(job.used_ns, named))
        return self._pin(job, kept + chunks, result)

    def _why_not_to_save(self, job: SaveJob) -> JobFailure | None:
        if job.retention.expires_ms is not None and not self._store.backend.takes_expiring:
            return "no_expiry"
        return "expired" if job.retention.has_expired(time.time_ns()) else None

    def _find_stored(self, whole: Chunk, min_life_s: float) -> Chunk | None:
        """The objects that the store has, under the keys that they have. None if it cannot tell.

        An object with over `min_life_s` left is stored, so a save never prolongs it. One that can
        no longer be read is removed, to make way for this save's.
        """
        found = self._store.exists(whole.pending_keys).wait()
        if not set(found) <= {Outcome.OK, Outcome.ABSENT, Outcome.DAMAGED}:
            return None
        keyed = list(zip(whole.pending_keys, found, strict=True))
        stems = [key for key, outcome in keyed if outcome is not Outcome.OK]
        if (copies := expiring.find_copies(self._store, stems, min_life_s=min_life_s)) is None:
            return None
        if useless := copies.expired | copies.unreadable:
            self._store.remove(list(useless.values())).wait()
        stored = whole.keeping(said is Outcome.OK or key in copies.live for key, said in keyed)
        return expiring.renamed(stored, copies.live)

    def _pin(self, job: Job, chunks: Sequence[Chunk], result: Result) -> Result:
        """Pin the chunks' objects if the job asks for that, and say in `result` if it failed."""
        until_ms = job.retention.pinned_until_ms
        if until_ms is None or until_ms <= now_ms():
            return result
        if self._store.backend.keeps_pins:
            payloads = (
                size for each in chunks for size in each.select_pending(each.payload_sizes())
            )
            sizes = [HEADER_BYTES + size for size in payloads]
            if set(self._store.pin(_keys_of(chunks), sizes, until_ms).wait()) <= {Outcome.OK}:
                return result
        return msgspec.structs.replace(result, ignored_pin=True)

    def _write(self, job_id: int, chunks: Sequence[Chunk], deadline: float) -> Result:
        """Put the chunks, until the store takes nothing of one."""
        written_block_ids: set[int] = set()
        failure: JobFailure | None = None
        num_tried = 0
        with closing(self.mover.save(chunks, deadline)) as moves:
            for chunk, outcomes in moves:
                self._record_bytes("put", chunk, outcomes)
                num_tried += len(outcomes)
                if set(outcomes) != {Outcome.OK}:
                    failure = "full" if Outcome.FULL in outcomes else "store"
                    if Outcome.OK not in outcomes:
                        break
                written_block_ids.update(chunk.select_pending(chunk.block_of_objects()))
        if failure is None and num_tried < sum(len(chunk.pending_keys) for chunk in chunks):
            failure = "timeout"
        return Result(job_id, failure, frozenset(written_block_ids))

    def _split(self, whole: Chunk) -> Iterator[Chunk]:
        return whole.split(self.mover.blocks_per_chunk(whole.layout))

    def _record_bytes(self, operation: Operation, chunk: Chunk, outcomes: Sequence[Outcome]) -> int:
        """Returns the bytes that were moved."""
        sized = zip(chunk.select_pending(chunk.payload_sizes()), outcomes, strict=True)
        moved_bytes = sum(size for size, outcome in sized if outcome is Outcome.OK)
        if moved_bytes:
            self._recorder.record(Metric.OPERATION_BYTES, moved_bytes, operation)
        return moved_bytes


def _keys_of(chunks: Sequence[Chunk]) -> list[str]:
    return [key for chunk in chunks for key in chunk.pending_keys]
