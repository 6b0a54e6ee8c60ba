"""What the pool asks of a store: bytes under keys, and nothing of vLLM or tensors."""

import ctypes
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, ClassVar, NamedTuple

from vllm_kvpool.backends._last_error import ErrorOfCall
from vllm_kvpool.backends.optional import OptionalMethods, Usage
from vllm_kvpool.backends.outcome import Outcome

PROBE_KEY = "kvpool-probe"  # never stored; the keys of test objects start with it


class Span(NamedTuple):
    address: int
    size: int


class Entry(NamedTuple):
    key: str
    size: int


@dataclass(frozen=True)
class Context:
    """What a backend may know about the process that opens it."""

    options: Mapping[str, Any] = field(default_factory=dict)  # kv_connector_extra_config
    connect_timeout_s: float = 10.0
    transfer_timeout_s: float = 10.0
    rank: int = 0  # unique among the workers of one deployment, data-parallel ones included
    npu: int | None = None  # the device's index; None on a CPU engine and in `kvpool`
    serving: bool = True  # False in `kvpool`, which lends the store no memory
    enter_thread: Callable[[], None] = lambda: None  # selects the device on the calling thread
    # Whether vllm-ascend gives a store a Mooncake transfer engine of its own when
    # ASCEND_GLOBAL_RESOURCE_CONFIG is set. Before 0.28 it configures the shared engine.
    allows_own_transfer_engine: bool = True
    # Internal. What UCM's settings give in place of Mooncake's or Yuanrong's file, by its keys.
    ucm_settings: Mapping[str, Any] | None = None


class Backend(OptionalMethods, ABC):
    """A store. Every method may be called from several threads at once.

    A key has at most 200 characters from letters, digits and `-_:`. Batches give one outcome
    per key, in order, and name no key twice. A call that raises fails for all of its keys. A
    call may hang, since the pool stops waiting by itself, but must not hold the GIL meanwhile.

    optional.py has what only some stores can do.
    """

    option_names: ClassVar[frozenset[str]] = frozenset()  # its keys in `Context.options`
    last_error = ErrorOfCall()  # why the latest key was FULL, FAILED or ABANDONED, for the log

    def __init__(self, context: Context) -> None:
        """Check the settings and raise `ConfigError` for bad ones. Does not contact the store."""
        self.context = context

    def describe(self) -> str:
        """Which store, where and how large, for the start-up line."""
        return type(self).__name__

    def degraded(self) -> bool:
        """Whether a part of the store is sick while the rest works. Must answer at once."""
        return False

    def check_host(self) -> None:
        """Raise `ConfigError` for what would stop `connect` on this host, such as a closed folder.

        Called before the weights load, on an instance that is then closed. Changes nothing.
        """

    def connect(self) -> None:
        """Called before any batch, and again until it returns.

        At start-up `ConfigError` stops the engine; any other error only costs hits.
        """

    def register(self, memory: Span) -> None:
        """Called after `connect` for the host memory in which all later buffers lie."""

    @abstractmethod
    def exists(self, keys: Sequence[str]) -> list[Outcome]:
        """OK or ABSENT."""

    @abstractmethod
    def put(
        self, keys: Sequence[str], values: Sequence[memoryview], used_ns: Sequence[int]
    ) -> list[Outcome]:
        """Publish each value whole or not at all. A key that exists may keep its old value.

        `used_ns` is as for `touch`.
        """

    @abstractmethod
    def get(self, keys: Sequence[str], into: Sequence[memoryview]) -> list[Outcome]:
        """Fill each buffer exactly. A value of any other size is DAMAGED.

        A get or a put answers ABANDONED for a key whose buffer the store may touch even after the
        call has returned. The pool then keeps that buffer in quarantine.
        """

    @abstractmethod
    def remove(self, keys: Sequence[str]) -> list[Outcome]:
        """OK also for a key that is absent."""

    def touch(self, keys: Sequence[str], used_ns: Sequence[int]) -> list[Outcome]:
        """Advice for eviction: evict the lowest `used_ns` first, and never lower a key's.

        It is wall-clock time, set a little earlier for each block further into a prefix.
        """
        return [Outcome.OK] * len(keys)

    def close(self) -> None:
        """The last call. Others may still be hanging."""

    def entries(self, prefix: str) -> Iterator[Entry]:
        """The objects whose keys start with `prefix`, where the store can list."""
        raise NotImplementedError

    def clear(self, prefix: str) -> int:
        """Remove the objects whose keys start with `prefix`, and count them, where it can."""
        raise NotImplementedError

    def usage(self) -> Usage:
        """Where the store can tell."""
        raise NotImplementedError


def address_of(buffer: memoryview) -> int:
    """For stores that take pointers. The pool's buffers are always writable and never empty."""
    return ctypes.addressof(ctypes.c_char.from_buffer(buffer))
