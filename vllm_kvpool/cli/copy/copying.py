"""The steps of a `kvpool copy` into one store. It keeps no record of its own: what the store has
already is skipped, so a run that was killed can be repeated."""

from collections import Counter, deque
from collections.abc import Iterator, Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from operator import attrgetter

from vllm_kvpool.cli._progress import progress
from vllm_kvpool.cli._store import WIPE_S, CommandStore
from vllm_kvpool.cli.copy import destination
from vllm_kvpool.cli.copy.batches import Moved, Mover, cut
from vllm_kvpool.cli.copy.erasures import Erasures, carry_marks, remove_erased
from vllm_kvpool.cli.copy.listing import Page, Selection, keys_of, lacking
from vllm_kvpool.cli.copy.report import Report
from vllm_kvpool.format import keys
from vllm_kvpool.sizes import format_size

NUM_THREADS = 4  # so that one batch is read or checked while others are written
_NUM_WITNESSES = 128
_MAKE_ROOM = (
    "Give it more room, or copy less with --namespace or --salt. With --allow-eviction, it keeps "
    "what was used last."
)


class Copying:
    def __init__(
        self,
        sources: Sequence[CommandStore],
        store: CommandStore,
        selection: Selection,
        erasures: Erasures,
    ) -> None:
        self.report = Report(store.name, store.backend.describe())
        self._sources = sources
        self._store = store
        self._selection = selection
        self._erasures = erasures
        self._mover = Mover(sources, store, erasures)
        self._witnesses: Page = []  # the copied objects that the store would evict first
        self._has_copied_untagged = False

    def run(self, *, may_evict: bool) -> None:
        """A failure goes in the report, and stops no other store's copy."""
        try:
            with progress("Listing the source"):
                total_bytes = sum(entry.size for _, page in self._pages() for entry in page)
                if not may_evict:
                    self._check_room(total_bytes)
                destination.make_arena(self._store)
                self.report.store = self._store.backend.describe()
                erased_at = self._erasures.latest()
                self._erase()
            self._copy(total_bytes)
            if not set(self._erasures.latest()) <= set(erased_at):
                self._erase_again()
            self._wipe()
            if not may_evict:
                self._check_witnesses()
        except OSError as error:
            self.report.error = f"{str(error).removesuffix('.')}."
        except NotImplementedError as error:
            self.report.error = f"this command cannot use one of the stores. {error}".strip()

    def _pages(self) -> Iterator[tuple[CommandStore, Page]]:
        for source in self._sources:
            try:
                for page in self._selection.pages(source):
                    yield source, page
            except NotImplementedError as error:
                refusal = f"{source.name} cannot list its objects, so it cannot be copied."
                raise OSError(f"{refusal} {error}".strip()) from None

    def _check_room(self, total_bytes: int) -> None:
        free_bytes = destination.free_bytes(self._store)
        if free_bytes is None or total_bytes <= free_bytes:
            return
        needed_bytes = 0
        for source, page in self._pages():
            page = self._mover.wanted(page, Counter())
            for earlier in (self._store, *self._sources[: self._sources.index(source)]):
                page = lacking(earlier, page)
            needed_bytes += sum(entry.size for entry in page)
        if needed_bytes > free_bytes:
            raise OSError(
                f"{self.report.store} has {format_size(free_bytes)} free, and the copy needs "
                f"{format_size(needed_bytes)}. {_MAKE_ROOM}"
            )

    def _copy(self, total_bytes: int) -> None:
        under_way: deque[Future[Moved]] = deque()
        with (
            progress(f"Copying to {self._store.name}", total_bytes) as advance,
            ThreadPoolExecutor(NUM_THREADS, "kvpool-copy") as threads,
        ):
            try:
                for source, page in self._pages():
                    for batch in cut(page):
                        under_way.append(threads.submit(self._mover.move, source, batch))
                        if len(under_way) >= 2 * NUM_THREADS:
                            advance(self._count(under_way.popleft().result()))
                while under_way:
                    advance(self._count(under_way.popleft().result()))
            finally:
                threads.shutdown(cancel_futures=True)

    def _count(self, moved: Moved) -> int:
        self.report.counts.update(moved.counts)
        self._has_copied_untagged |= any(map(keys.may_hide_salt, keys_of(moved.copied)))
        self._witnesses += (entry for entry in moved.copied if not entry.pinned_until_ms)
        self._witnesses = sorted(self._witnesses, key=attrgetter("used_ns"))[:_NUM_WITNESSES]
        return moved.listed_bytes

    def _erase(self) -> None:
        """Repeat the sources' erasures in the store. That also removes what a killed run wrote
        just after one."""
        if not any(self._erasures.latest()):
            return
        for source in self._sources:
            carry_marks(source, self._store)
        try:
            self.report.counts["removed"] += remove_erased(self._store, self._erasures)
        except NotImplementedError:
            self.report.warn(
                f"{self._store.name} cannot list its objects, so any that it has of an erased salt "
                "stay until they are evicted. They give no hits."
            )

    def _erase_again(self) -> None:
        with progress("Removing what was erased meanwhile"):
            self._erase()
        if self._has_copied_untagged:
            self.report.error = (
                "a salt was erased meanwhile, and objects of release 0.1.0 were copied whose keys "
                "do not say whether they have it. Run `kvpool clear --older` on the destination."
            )

    def _wipe(self) -> None:
        if num_removed := self.report.counts["removed"]:
            backend = self._store.backend
            extra_s = backend.context.connect_timeout_s + WIPE_S * num_removed
            self._store.call("clear", backend.wipe_leftovers, extra_s)
            if what_stays := backend.what_stays():
                self.report.warn(what_stays)

    def _check_witnesses(self) -> None:
        """A store can run out of something else than bytes, or be filled by its engines."""
        if lacking(self._store, self._mover.wanted(self._witnesses, Counter())):
            raise OSError(f"{self.report.store} has already evicted part of the copy. {_MAKE_ROOM}")
