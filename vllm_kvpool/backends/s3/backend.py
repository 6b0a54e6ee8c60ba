"""The `s3` backend's calls."""

import os
import time
from collections.abc import Callable, Iterable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from datetime import datetime
from itertools import chain, islice, takewhile
from typing import TYPE_CHECKING, ClassVar, TypeVar

from vllm_kvpool.backends.base import PROBE_KEY, Backend, Context, Entry
from vllm_kvpool.backends.expiry import MARK, NUM_DIGITS, has_expired
from vllm_kvpool.backends.optional import MARK_PREFIX, DatedEntry
from vllm_kvpool.backends.outcome import Outcome
from vllm_kvpool.backends.s3 import names, notes
from vllm_kvpool.backends.s3.batches import Batches
from vllm_kvpool.backends.s3.config import S3Options, open_client
from vllm_kvpool.backends.s3.faults import RefusedError, read_fault
from vllm_kvpool.backends.s3.versions import Versions
from vllm_kvpool.errors import ConfigError
from vllm_kvpool.runtime import wall_ms

if TYPE_CHECKING:
    from obstore.store import S3Store

T = TypeVar("T")

_PAGE_KEYS = 1000  # the most that S3 lists or removes in one request
_MAX_LISTINGS = 32  # for the versions of one page of keys. Past that, one covers them all
_NOTES_AT_ONCE = 16  # that a sweep reads, each of which has the keys of one save
_SWEEP_SHARE = 0.5  # of the connect timeout, after which the command's sweep begins no more
_CLOCK_SKEW_MS = 5000  # by which the host of a sweep may be ahead
_PIECE_BYTES = 256 << 10  # small enough to stay in cache, and to be copied with the GIL held
_NOTES_SEEN_S = 60.0  # for which a pool that has had an expiring object is taken to have some


class S3Backend(Backend):
    """Each value is one object, named by its key."""

    option_names = frozenset(S3Options.model_fields)
    is_distant = True
    keeps_expiry = True
    lists_by_folder = True
    _pid_of_requests: ClassVar[int | None] = None  # the process in which obstore has its threads

    def __init__(self, context: Context) -> None:
        super().__init__(context)
        self._location, self._store = open_client(context)
        self._versions = Versions(self._location, context, self._store)
        self._lookups = Batches("exists", 128, context.connect_timeout_s)
        self._listings = Batches("list", 128, context.connect_timeout_s)
        self._reads = Batches("get", 64, context.transfer_timeout_s)
        self._writes = Batches("put", 32, context.transfer_timeout_s)
        self._has_notes_until = 0.0  # on the monotonic clock
        self._listed: set[str] = set()  # starts of names, whose hidden versions the command deletes
        self._announced: frozenset[str] = frozenset()  # the latest save's keys, which have a note

    @property
    def _client(self) -> "S3Store":
        """For a request. The first starts threads, which a fork leaves behind."""
        S3Backend._pid_of_requests = S3Backend._pid_of_requests or os.getpid()
        return self._store

    def describe(self) -> str:
        return f"s3 at {self._location}"

    def connect(self) -> None:
        """A get, since the reply to a lookup has no body to say what is wrong."""
        if S3Backend._pid_of_requests not in (None, os.getpid()):
            raise ConfigError(
                "this process was forked from one that had used a bucket, so its requests would "
                "hang. Start it with spawn, as by VLLM_WORKER_MULTIPROC_METHOD=spawn."
            )
        try:
            self._client.get(PROBE_KEY)
        except Exception as error:
            fault = read_fault(error)
            if fault.is_mistake:
                raise ConfigError(f"s3_url={str(self._location)!r}: {fault.cause}.") from None
            if fault.code != "NoSuchKey":  # any web server can say 404
                raise OSError(fault.cause) from None
        self._versions.inspect()

    def exists(self, keys: Sequence[str]) -> list[Outcome]:
        def look_up(row: int) -> Outcome:
            self._client.head(names.object_name(keys[row]))
            return Outcome.OK

        return self._run(self._lookups, look_up, len(keys), may_miss=True)

    def get(self, keys: Sequence[str], into: Sequence[memoryview]) -> list[Outcome]:
        def read(row: int) -> Outcome:
            reply, buffer = self._client.get(names.object_name(keys[row])), into[row]
            if reply.meta["size"] != len(buffer):
                return Outcome.DAMAGED
            end = 0
            for piece in reply.stream(_PIECE_BYTES):
                start, end = end, end + len(piece)
                buffer[start:end] = piece
            return Outcome.OK if end == len(buffer) else Outcome.DAMAGED

        return self._run(self._reads, read, len(keys), may_miss=True)

    def put(
        self, keys: Sequence[str], values: Sequence[memoryview], used_ns: Sequence[int]
    ) -> list[Outcome]:
        def write(row: int) -> Outcome:
            key = keys[row]
            if key in unnoted and noted is not Outcome.OK:
                return noted
            # One request, so that a writer that dies leaves no parts behind. Its signature covers
            # the value, so the server refuses one that timed out and whose buffer has changed.
            self._client.put(names.object_name(key), values[row], use_multipart=False)
            if notes.needs_note(key) and has_expired(key, wall_ms() + _CLOCK_SKEW_MS):
                self._client.put(*notes.compose([key])[0])  # a sweep may have taken the first
            return Outcome.OK

        unnoted = set(filter(notes.needs_note, keys)) - self._announced
        noted = self._put_notes(unnoted)  # first, so that no sweep can overlook an object
        return self._run(self._writes, write, len(keys))

    def announce(self, keys: Sequence[str]) -> list[Outcome]:
        """One note for a whole save. A rank runs one save at a time."""
        if (outcome := self._put_notes(keys)) is Outcome.OK:
            self._announced = frozenset(keys)
        return [outcome] * len(keys)

    def remove(self, keys: Sequence[str]) -> list[Outcome]:
        def remove_page(row: int) -> Outcome:
            self._delete(pages[row])
            # The command leaves those that it has listed to one `wipe_leftovers`.
            if self.context.serving or pages[row][0].startswith(MARK_PREFIX):
                self._delete_versions(list(map(names.object_name, pages[row])))
            return Outcome.OK

        pages = list(_pages(keys))
        outcomes = self._run(self._writes, remove_page, len(pages))
        return [outcome for page, outcome in zip(pages, outcomes, strict=True) for _ in page]

    def entries(self, prefix: str) -> Iterator[Entry]:
        return (Entry(entry.key, entry.size) for entry in self.dated_entries(prefix))

    def dated_entries(self, prefix: str) -> Iterator[DatedEntry]:
        """A bucket knows only when an object was written."""
        with _without_secrets():
            yield from self._entries(prefix)

    def folders(self, prefix: str) -> list[str]:
        with _without_secrets():
            if self._versions.can_purge:
                found = list(self._versions.folders(prefix))
            else:
                found = list(self._client.list_with_delimiter(prefix)["common_prefixes"])
        return [name.replace("/", "") for name in found]

    def clear(self, prefix: str) -> int:
        return self._delete_all(entry.key for entry in self._entries(prefix))

    def wipe_leftovers(self) -> None:
        """It goes by the notes that are due and, in the command, by what that has listed."""
        # All of it, if it has walked the pool anyway, or if `folders` may have missed hidden ones.
        covers_all = f"{names.NESTED_PREFIX}/" in self._listed or not self._versions.can_purge
        if self._versions.what_stays:
            self._versions.inspect()
        if self._versions.can_purge and not self.context.rank:
            with _without_secrets():
                if covers_all and not self.context.serving:
                    self._versions.purge([""])
                else:
                    self._versions.purge(self._listed)
                    self._delete_expired_versions()

    def what_stays(self) -> str:
        return self._versions.what_stays

    def expiries(self, stems: Sequence[str]) -> list[int | Outcome]:
        """A listing is as dear as a put. One shows that a pool has no expiring object at all."""

        def look_for_notes(_row: int) -> Outcome:
            if next(self._list(notes.FOLDER), None) is None:
                return Outcome.ABSENT
            self._has_notes_until = time.monotonic() + _NOTES_SEEN_S
            return Outcome.OK

        def find_latest(row: int) -> int | Outcome:
            listed = self._list(names.stem_folder(stems[row]))
            found = [int(name[-NUM_DIGITS:]) for name, *_ in listed if names.key_of_object(name)]
            return max(found) if found else Outcome.ABSENT

        are_noted = not any(stem.startswith(MARK_PREFIX) for stem in stems)
        if len(stems) > 1 and are_noted and time.monotonic() > self._has_notes_until:
            (outcome,) = self._run(self._listings, look_for_notes, 1)
            if outcome is not Outcome.OK:
                return [outcome] * len(stems)
        return self._run(self._listings, find_latest, len(stems))

    def remove_expired(self, as_of_ms: int) -> int:
        if self.context.rank:
            return 0
        count, stop_at = 0, time.monotonic() + _SWEEP_SHARE * self.context.connect_timeout_s
        listed = filter(None, (notes.parse(name) for name, *_ in self._list(notes.FOLDER)))
        with _without_secrets():
            for due in _groups(takewhile(lambda note: note.expires_ms <= as_of_ms, listed)):
                count += self._sweep(due)
                if count and not self.context.serving and time.monotonic() > stop_at:
                    break
        return count

    def close(self) -> None:
        for batches in (self._lookups, self._listings, self._reads, self._writes):
            batches.close()

    def _entries(self, prefix: str) -> Iterator[DatedEntry]:
        listings = {}  # by the start of their names
        if not prefix.startswith(names.NESTED_PREFIX):
            start = f"{names.FLAT}/{prefix.partition(MARK)[0]}"
            listings[start] = self._list_flat(start)
        if prefix.startswith(names.NESTED_PREFIX) or names.NESTED_PREFIX.startswith(prefix):
            folder = names.nested_folder(prefix)
            listings[f"{folder}/"] = self._list(folder)
        if not self.context.serving:
            self._listed.update(listings)
        for name, size, written in chain(*listings.values()):
            if (key := names.key_of_object(name)) and key.startswith(prefix):
                yield DatedEntry(key, size, int(written.timestamp() * 1e9))

    def _list_flat(self, start: str) -> Iterator[tuple[str, int, datetime]]:
        """obstore lists only by folder, so this begins just before those names and stops after."""
        before = start[:-1] if len(start) > len(f"{names.FLAT}/x") else None
        listed = self._list(names.FLAT, after=before)
        return takewhile(lambda found: found[0][: len(start)] <= start, listed)

    def _list(self, folder: str, after: str | None = None) -> Iterator[tuple[str, int, datetime]]:
        """The name, size and time of each object, in order of name."""
        for page in self._client.list(folder, offset=after, chunk_size=_PAGE_KEYS):
            yield from ((found["path"], found["size"], found["last_modified"]) for found in page)

    def _put_notes(self, keys: Iterable[str]) -> Outcome:
        def write(row: int) -> Outcome:
            self._client.put(*new[row], use_multipart=False)
            return Outcome.OK

        new = notes.compose(keys)
        outcomes = self._run(self._writes, write, len(new))
        return next((outcome for outcome in outcomes if outcome is not Outcome.OK), Outcome.OK)

    def _sweep(self, due: list[notes.Note]) -> int:
        """Notes go last, so that an object that stays is still swept."""
        with ThreadPoolExecutor(_NOTES_AT_ONCE, "kvpool-s3-sweep") as threads:
            keys = set(chain(*threads.map(lambda note: note.read_keys(self._client), due)))
            list(threads.map(self._delete, _pages(keys)))
        self._client.delete([note.name for note in due])
        return len(keys)

    def _delete(self, keys: Sequence[str]) -> None:
        """A note that objects share stays until it is due."""
        self._client.delete(list(map(names.object_name, keys)))
        if own_notes := list(filter(None, map(notes.older_name, keys))):
            self._client.delete(own_notes)
        if self.context.serving:
            self._versions.inspect()  # since versioning may have begun meanwhile

    def _delete_versions(self, objects: list[str]) -> None:
        if self._versions.can_purge:
            if len(objects) > _MAX_LISTINGS:  # then, as a rule, they are of one salt
                objects = [os.path.commonprefix(objects)]  # noqa: RUF071  # S3 has no folders
            self._versions.purge(objects)

    def _delete_expired_versions(self) -> None:
        """Notes go last here too. A page with a locked version keeps them, and stops no other."""
        refusal = None
        for page in self._versions.hidden(f"{notes.FOLDER}/", end=notes.start_of_name(wall_ms())):
            keys = {
                key
                for version in page
                if (note := notes.parse(version.name)) and (note.stem or not version.is_marker)
                for key in note.read_keys(self._client, version.version_id)
            }
            try:
                self._versions.purge(map(names.object_name, keys))
                self._versions.delete(page)
            except RefusedError as error:
                refusal = error
        if refusal:
            raise refusal

    def _delete_all(self, keys: Iterable[str]) -> int:
        count = 0
        with _without_secrets():
            for page in _pages(keys):
                self._delete(page)
                count += len(page)
        return count

    def _run(
        self, batches: Batches, request: Callable[[int], T], count: int, *, may_miss: bool = False
    ) -> list[T | Outcome]:
        causes = []

        def attempt(row: int) -> T | Outcome:
            try:
                return request(row)
            except BaseException as error:  # a panic in obstore is no `Exception`
                fault = read_fault(error, may_miss=may_miss)
                if fault.outcome is not Outcome.ABSENT:
                    causes.append(fault.cause)
                return fault.outcome

        outcomes = batches.run(attempt, count)
        if causes or None in outcomes:
            self.last_error = causes[0] if causes else f"{count} requests took too long"
        return [Outcome.FAILED if outcome is None else outcome for outcome in outcomes]


def _pages(keys: Iterable[str]) -> Iterator[list[str]]:
    keys = iter(keys)
    while page := list(islice(keys, _PAGE_KEYS)):
        yield page


def _groups(due: Iterable[notes.Note]) -> Iterator[list[notes.Note]]:
    """Each has a page of notes at most, of which only a few have to be read."""
    group: list[notes.Note] = []
    num_to_read = 0
    for note in due:
        group.append(note)
        num_to_read += not note.stem
        if len(group) == _PAGE_KEYS or num_to_read == _NOTES_AT_ONCE:
            yield group
            group, num_to_read = [], 0
    if group:
        yield group


@contextmanager
def _without_secrets() -> Iterator[None]:
    try:
        yield
    except Exception as error:
        raise OSError(read_fault(error).cause) from None
