"""One backend, opened by a command that must never hang."""

import mmap
import os
import threading
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import suppress
from functools import cached_property
from itertools import islice
from typing import TypeVar

from vllm_kvpool import backends
from vllm_kvpool.backends import Context, Entry, Outcome, Span, address_of
from vllm_kvpool.backends.file import FileBackend
from vllm_kvpool.backends.optional import DatedEntry
from vllm_kvpool.errors import ConfigError
from vllm_kvpool.store.capabilities import Capabilities
from vllm_kvpool.store.guarded.store import GuardedStore
from vllm_kvpool.store.retention.erasure import LISTING_PREFIX

T = TypeVar("T")
E = TypeVar("E", Entry, DatedEntry)
MAX_OBJECT_BYTES = 1 << 30  # a store reads only whole objects, and a damaged one has any size
WIPE_S = 0.01  # for each removed object, whose older versions a bucket may have to look up
_PAGE_ENTRIES = 128  # per deadline, so a large pool is only slow, and writers get their turn


class CommandStore:
    """A backend whose calls have deadlines, and raise when they fail.

    A failure raises OSError with its cause, which an engine's breaker would only count. What the
    store cannot do raises NotImplementedError. Safe on any thread.
    """

    def __init__(self, name: str, context: Context) -> None:
        os.environ.setdefault("MC_LOG_LEVEL", "ERROR")  # Mooncake would fill the screen
        os.environ.setdefault("GLOG_minloglevel", "2")
        self.name = name
        self.backend = backends.load(name)(context)
        self._guarded = GuardedStore(self.backend)
        self._caller = threading.local()  # has the `last_error` of that thread's latest call
        self._buffers: list[memoryview] = []  # a store may touch them until it is closed

    def __enter__(self) -> "CommandStore":
        try:
            self.call("connect", self.backend.connect)
        except BaseException:
            self._guarded.close()
            raise
        return self

    def __exit__(self, *_: object) -> None:
        self._guarded.close()

    def call(self, what: str, function: Callable[[], T], extra_s: float = 0.0) -> T:
        """Run `function` with the timeout of the operation `what`, and `extra_s` more."""
        # A command removes objects in bulk, so it allows that as long as a put.
        timeout = self._guarded.calls.timeout("put" if what == "remove" else what)
        timeout = timeout._replace(seconds=timeout.seconds + extra_s)

        def run() -> tuple[T, str]:
            self.backend.last_error = ""
            return function(), self.backend.last_error  # which only this thread can read

        result, self._caller.last_error = self._guarded.calls.run_or_raise(what, run, timeout)
        return result

    @property
    def can(self) -> Capabilities:
        return self._guarded.can

    def exists(self, keys: Sequence[str]) -> list[Outcome]:
        return self.call("exists", lambda: list(self.backend.exists(keys)))

    def get(self, keys: Sequence[str], into: Sequence[memoryview]) -> list[Outcome]:
        return self.call("get", lambda: list(self.backend.get(keys, into)))

    def put(
        self, keys: Sequence[str], values: Sequence[memoryview], used_ns: Sequence[int]
    ) -> list[Outcome]:
        return self.call("put", lambda: list(self.backend.put(keys, values, used_ns)))

    def remove(self, keys: Sequence[str]) -> list[Outcome]:
        return self.call("remove", lambda: list(self.backend.remove(keys)))

    def require(
        self, operation: str, outcomes: Sequence[Outcome], kind: type[OSError] = OSError
    ) -> None:
        """Raise `kind` unless every outcome is OK."""
        if bad := next((outcome for outcome in outcomes if outcome is not Outcome.OK), None):
            cause = self._caller.last_error or f"an object is {bad.value}"
            raise kind(self._guarded.calls.describe_failure(operation, cause))

    def buffer(self, size: int) -> memoryview:
        """Memory that the store may read and write."""
        self.register(buffer := memoryview(mmap.mmap(-1, size)))
        return buffer

    def register(self, buffer: memoryview) -> None:
        self._buffers.append(buffer)
        self.call("register", lambda: self.backend.register(Span(address_of(buffer), len(buffer))))

    @cached_property
    def one_byte(self) -> memoryview:
        """The value of an object whose key says all."""
        return self.buffer(1)

    def pages(self, prefix: str) -> Iterator[list[Entry]]:
        """The objects whose keys start with `prefix`, a page at a time."""
        return self._pages(self.backend.entries, prefix)

    def pages_under(
        self, prefixes: Sequence[str], listing: Callable[[str], Iterable[E]]
    ) -> Iterator[list[E]]:
        """For a small part of the pool. Most stores list all of it, since each page has a deadline,
        and to fill one from that part, they might have to walk it all. So a page may be empty."""
        wanted = tuple(prefixes)
        for prefix in prefixes if self.can.list_by_folder else [LISTING_PREFIX]:
            for page in self._pages(listing, prefix):
                yield [entry for entry in page if entry.key.startswith(wanted)]

    def _pages(self, listing: Callable[[str], Iterable[T]], prefix: str) -> Iterator[list[T]]:
        root = self.backend.root if isinstance(self.backend, FileBackend) else ""
        named = self.backend.context.options.get("fs_storage_path")
        if root and named and not self.call("list", lambda: os.path.isdir(root)):
            raise ConfigError(
                f"fs_storage_path is {named!r}, but there is no such folder. Check its spelling, "
                "and that it is mounted on this host."
            )
        entries = self.call("list", lambda: iter(listing(prefix)))
        while page := self.call("list", lambda: list(islice(entries, _PAGE_ENTRIES))):
            yield page

    def usage(self, extra_s: float = 0.0) -> backends.Usage | None:
        with suppress(NotImplementedError):
            return self.call("usage", self.backend.usage, extra_s)
        return None
