"""One store's part in a `kvpool clear`. A store that fails stops no other."""

import re
import sys
import time
from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, suppress
from typing import Any, TypeVar

from vllm_kvpool.backends.mooncake import MooncakeBackend
from vllm_kvpool.cli._contents import list_contents
from vllm_kvpool.cli._output import printable
from vllm_kvpool.cli._store import WIPE_S, CommandStore
from vllm_kvpool.logs import without_salt_tags

T = TypeVar("T")


def warn(message: str) -> None:
    print(f"kvpool clear: {printable(without_salt_tags(message))}", file=sys.stderr)


class Clearing:
    def __init__(self, store: CommandStore) -> None:
        self.store = store
        self.where = store.backend.describe()
        self.num_removed = 0
        self.num_untagged: int | None = None  # counted by `--salt`, where the store can list
        self.contents: list[dict[str, Any]] | None = None  # listed if the command matched nothing
        self.is_connected = False
        self.faults: list[str] = []  # each says what stays, and makes the command fail
        self._has_failed = False
        self._listing_s = 0.0  # the longest so far

    @property
    def error(self) -> str | None:
        return " ".join(self.faults) or None

    def report(self) -> dict[str, Any]:
        return {
            "backend": self.store.name,
            "store": self.where,
            "removed": self.num_removed,
            "untagged": self.num_untagged,
            "contents": self.contents,
            "error": self.error and without_salt_tags(self.error),
        }

    def attempt(self, step: Callable[["Clearing"], object]) -> None:
        """Take the step, unless an earlier one has failed."""
        if self._has_failed:
            return
        try:
            step(self)
        except NotImplementedError:
            self._has_failed = True
            self.faults.append(
                f"{self.store.name} can neither list nor clear the pool's objects. Give the "
                'engines a new "namespace", and let the store evict the old one.'
            )
        except OSError as error:
            self._has_failed = True
            self.faults.append(f"{str(error).removesuffix('.')}. Run `kvpool doctor`.")

    def connect(self, connections: ExitStack) -> None:
        self.attempt(lambda _: connections.enter_context(self.store))
        self.is_connected = not self._has_failed

    def call_in_bulk(self, function: Callable[[], T], extra_s: float = 0.0) -> T:
        """For a call that may list every object again, so it gets twice the time of a listing."""
        extra_s += 2 * self._listing_s + self.store.backend.context.connect_timeout_s
        return self.store.call("clear", function, extra_s)

    def pages(self, within: Sequence[str]) -> Iterator[list[str]]:
        """The keys under these prefixes."""
        started = time.monotonic()
        for page in self.store.pages_under(within, self.store.backend.entries):
            yield [entry.key for entry in page]
        self._listing_s = max(self._listing_s, time.monotonic() - started)

    def remove_listed(self, matches: Callable[[str], bool], within: Sequence[str]) -> bool:
        """False if the store has no listing to remove by."""
        # With no bytes to overwrite, a pattern is quick, and spares what a reader has leased.
        if self.store.can.clear_by_pattern and self.store.backend.what_stays():
            return False
        with suppress(NotImplementedError):
            for page in self.pages(within):
                if names := list(filter(matches, page)):
                    self.store.require("remove", self.store.remove(names))
                    self.num_removed += len(names)
            return True
        return False

    def remove_matching(self, pattern: str, within: Sequence[str]) -> bool:
        """Remove the keys whose start matches. False if the store cannot find them."""
        backend, regex = self.store.backend, re.compile(pattern)
        was_listed = self.remove_listed(lambda key: regex.match(key) is not None, within)
        if self.store.can.clear_by_pattern:
            self.num_removed += self.call_in_bulk(lambda: backend.clear_matching(pattern))
        return was_listed or self.store.can.clear_by_pattern

    def remove_prefix(self, prefix: str, was_listed: bool = False) -> None:
        """After `remove_listed`, a store needs no `clear`."""
        try:
            self.num_removed += self.call_in_bulk(lambda: self.store.backend.clear(prefix))
        except NotImplementedError:
            if not was_listed:
                raise

    def remove_under(self, *prefixes: str) -> None:
        was_listed = self.remove_listed(lambda key: key.startswith(prefixes), prefixes)
        for prefix in prefixes:
            self.remove_prefix(prefix, was_listed)

    def wipe_leftovers(self) -> None:
        self.call_in_bulk(self.store.backend.wipe_leftovers, WIPE_S * self.num_removed)

    def what_stays(self) -> str:
        return self.store.backend.what_stays() if self.is_connected else ""

    def warn_of_evicted(self) -> None:
        """It is no fault, since nothing can overwrite them, and a full pool always evicts."""
        if self._has_failed or not isinstance(backend := self.store.backend, MooncakeBackend):
            return
        with suppress(NotImplementedError, OSError):
            if count := self.store.call("usage", backend.num_evicted):
                warn(
                    f"{self.where} has evicted {count:,} objects. Their bytes stay in the lent "
                    "memory until it is reused. To be rid of them, restart the engines that lend."
                )

    def list_contents(self) -> None:
        if not self._has_failed:
            with suppress(NotImplementedError, OSError):
                self.contents = list_contents(self.store)
