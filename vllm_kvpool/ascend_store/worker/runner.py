"""Runs each load and save on a thread, and gives exactly one result for it."""

import itertools
import logging
from collections import Counter, deque
from collections.abc import Callable, Sequence
from contextlib import closing
from functools import partial
from queue import SimpleQueue
from traceback import format_exc

from msgspec.structs import replace

from vllm_kvpool import runtime
from vllm_kvpool.ascend_store.worker.movers.mover import Mover, has_gap
from vllm_kvpool.backends.outcome import Outcome
from vllm_kvpool.device.device import Device, Fence
from vllm_kvpool.device.layout import ObjectLayout
from vllm_kvpool.device.task_queue import has_ended_queue
from vllm_kvpool.format.keys import KeyPrefix
from vllm_kvpool.runtime import DaemonPool, Deadline
from vllm_kvpool.store.chunks import Chunk, plan_chunks
from vllm_kvpool.store.jobs import LoadJob, RemoveJob, Result, SaveJob
from vllm_kvpool.store.open import Store
from vllm_kvpool.store.removal import run_removal
from vllm_kvpool.store.view import Refusal
from vllm_kvpool.telemetry.metrics import JobFailure, Metric, Operation, Recorder

logger = logging.getLogger("vllm.kvpool")

LOAD_THREADS = 4  # several, so that one hung read holds up no other request
SAVE_THREADS = 1  # one, so that two requests with one prefix do not both write it


class Transfers:
    """Runs one rank's jobs off the caller's thread. Each ends exactly once, in `results`.

    A job first waits for a thread, and for its `fence`: the device's work on its blocks. A load's
    transfer timeout starts only then. A save's starts at once, since it holds blocks meanwhile.
    """

    def __init__(
        self,
        layouts: Sequence[ObjectLayout],
        device: Device,
        store: Store,
        mover: Mover,
        recorder: Recorder,
    ) -> None:
        self.results: SimpleQueue[Result] = SimpleQueue()
        self.fatal_error: Exception | None = None  # of the device, which runs nothing any more
        self.mover = mover
        self._layouts = layouts
        self._device = device
        self._store = store
        self._recorder = recorder
        # Whether each of the latest loads ran out of time. Appends are atomic.
        self._were_late = deque([False], maxlen=LOAD_THREADS)
        self._loading_ids: set[int] = set()  # of the jobs on load threads; changes are atomic
        self.load_threads = DaemonPool("load", LOAD_THREADS, device.enter_thread)
        self.save_threads = DaemonPool("save", SAVE_THREADS, device.enter_thread)
        self._remove_threads = DaemonPool("removal", 1, device.enter_thread)

    def load(self, job: LoadJob, prefix: KeyPrefix, fence: Fence) -> None:
        load = partial(self._load_in_turn, job, prefix, self._new_deadline())
        self.load_threads.submit(partial(self._run, job.id, fence, load))

    def save(self, job: SaveJob, prefix: KeyPrefix, fence: Fence) -> None:
        save = partial(self._save, job, prefix, self._new_deadline())
        self.save_threads.submit(partial(self._run, job.id, fence, save))

    def remove(self, job: RemoveJob, prefix: KeyPrefix, fence: Fence) -> None:
        """After the saves so far, so that none brings an object back, and beside later ones."""
        remove = partial(run_removal, self._store, job, self._layouts, prefix)
        run = partial(self._run, job.id, fence, remove)
        self.save_threads.submit(partial(self._remove_threads.submit, run))

    def use_layouts(self, layouts: Sequence[ObjectLayout]) -> None:
        """The KV cache has other tensors of the same kind. No job is running."""
        self._layouts = layouts
        self.mover.use_layouts(layouts)

    def close(self) -> None:
        """Let the threads end after the jobs so far. Does not wait."""
        self.load_threads.close()
        self.save_threads.close()
        self._remove_threads.close()

    def _new_deadline(self) -> Deadline:
        return Deadline.after(self._store.backend.context.transfer_timeout_s)

    def _run(self, job_id: int, fence: Fence, work: Callable[[], Result]) -> None:
        try:
            fence()
            result = work()
        except Refusal as refusal:
            result = Result(job_id, refusal.cause)
        except Exception as error:  # store calls never raise, so the fault is the device's
            if has_ended_queue(error):
                self.fatal_error = error
            logger.error("kvpool could not copy KV, and lost one transfer:\n%s", format_exc())
            result = Result(job_id, "device")
        self.mover.after_last_touch(job_id, partial(self.results.put, result))

    def _load_in_turn(
        self, job: LoadJob, prefix: KeyPrefix, deadline_with_wait: Deadline
    ) -> Result:
        """Behind a store on which load after load runs out of time, the wait for a thread counts
        after all. Otherwise each request in the queue would wait out a timeout of its own."""
        deadline = deadline_with_wait if all(self._were_late.copy()) else self._new_deadline()
        started_at = runtime.now()
        self._loading_ids.add(job.id)
        num_at_once = len(self._loading_ids)
        try:
            result = self._load(job, prefix, deadline)
            num_at_once = max(num_at_once, len(self._loading_ids))
        finally:
            self._loading_ids.discard(job.id)
            self._were_late.append(deadline.has_passed)
        return replace(result, seconds=(runtime.now() - started_at) / num_at_once)

    def _load(self, job: LoadJob, prefix: KeyPrefix, deadline: Deadline) -> Result:
        view = self._store.view(prefix, job.retention, deadline)
        chunks = plan_chunks(job, self._layouts, view.prefix, divide_among_replicas=False)
        moved = view.read(job, list(chunks), partial(self._read, job.id, deadline))
        return replace(moved.result, notes=view.notes)

    def _save(self, job: SaveJob, prefix: KeyPrefix, deadline: Deadline) -> Result:
        view = self._store.view(prefix, job.retention, deadline)
        chunks = plan_chunks(job, self._layouts, view.prefix, divide_among_replicas=True)
        moved = view.write(job, list(chunks), partial(self._write, job.id, deadline))
        return replace(moved.result, notes=view.notes)

    def _read(self, job_id: int, deadline: Deadline, planned: Sequence[Chunk]) -> Result:
        """Read the job's objects until one is missing, and remove any that are damaged."""
        chunks = self._split(planned)
        # A block is loaded once it has arrived in every layout of its group.
        layouts_left = Counter(block_id for whole in planned for block_id in whole.block_ids)
        answers: dict[str, Outcome] = {}
        num_bytes = 0
        with (
            self._device.loading(layouts_left),
            closing(self.mover.load(chunks, deadline)) as moves,
        ):
            for chunk, outcomes in moves:
                num_bytes += self._record_bytes("get", chunk, outcomes)
                per_block = chunk.objects_per_block
                for i, block_id in enumerate(chunk.block_ids):
                    if outcomes[i * per_block : (i + 1) * per_block].count(Outcome.OK) == per_block:
                        layouts_left[block_id] -= 1
                answers.update(zip(chunk.pending_keys, outcomes, strict=True))
                if has_gap(outcomes):
                    break
        loaded = frozenset(block_id for block_id, left in layouts_left.items() if left == 0)
        is_whole = len(loaded) == len(layouts_left)
        if not is_whole:
            self._withdraw_bad_objects(answers, deadline)
        for read in planned:
            if not is_whole:
                read = read.keeping(answers.get(key or "") is Outcome.OK for key in read.keys)
            self._store.touch(read.pending_keys, read.select_pending(read.used_ns))
        return Result(job_id, None if is_whole else "store", loaded, num_bytes)

    def _withdraw_bad_objects(self, answers: dict[str, Outcome], deadline: Deadline) -> None:
        """Keep lookups from offering again what a load has found damaged, or has not found."""
        if damaged := [key for key, outcome in answers.items() if outcome is Outcome.DAMAGED]:
            logger.warning("kvpool found %d damaged objects, such as %s", len(damaged), damaged[0])
            self._recorder.record(Metric.CHECKSUM_FAILURES, len(damaged))
            removals = zip(damaged, self._store.remove(damaged).wait(deadline), strict=True)
            kept = [key for key, outcome in removals if outcome is not Outcome.OK]
            self._store.blame.hide(kept, "they are damaged, and could not be removed")
        absent = [key for key, outcome in answers.items() if outcome is Outcome.ABSENT]
        lookups = zip(absent, self._store.exists(absent).wait(deadline), strict=True)
        listed = [key for key, outcome in lookups if outcome is Outcome.OK]
        self._store.blame.hide(listed, "the store lists them, but a read finds nothing")

    def _write(self, job_id: int, deadline: Deadline, planned: Sequence[Chunk]) -> Result:
        """Put the objects, until the store takes nothing of one chunk."""
        chunks = self._split(planned)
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

    def _split(self, planned: Sequence[Chunk]) -> list[Chunk]:
        """Into as much as the mover takes at once."""
        parts = (whole.split(self.mover.blocks_per_chunk(whole.layout)) for whole in planned)
        return [chunk for chunk in itertools.chain(*parts) if any(chunk.keys)]

    def _record_bytes(self, operation: Operation, chunk: Chunk, outcomes: Sequence[Outcome]) -> int:
        """Returns the bytes that were moved."""
        sized = zip(chunk.select_pending(chunk.payload_sizes()), outcomes, strict=True)
        moved_bytes = sum(size for size, outcome in sized if outcome is Outcome.OK)
        if moved_bytes:
            self._recorder.record(Metric.OPERATION_BYTES, moved_bytes, operation)
        return moved_bytes
