"""What the pool asks of a store: bytes under keys, and nothing of vLLM or tensors."""

import ctypes
import time
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from enum import Enum
from typing import Any, ClassVar, NamedTuple

MAX_PINNED_SHARE = 0.25  # of a store's capacity
MARK_LIFE_MS = 3650 * 24 * 3_600_000  # of what `put_marks` stores
MARK_PREFIX = "kvpool-mark:"  # starts its keys


class Outcome(Enum):
    """What became of one key in a batch."""

    OK = "ok"
    ABSENT = "absent"  # a plain miss
    DAMAGED = "damaged"  # stored, but not as it was put; the pool removes it
    FULL = "full"  # no room for a put
    FAILED = "failed"  # the store is sick; `Backend.last_error` says how
    ABANDONED = "abandoned"  # failed, and the store may still touch the buffer


class Span(NamedTuple):
    address: int
    size: int


# The address and size of each piece of one value. There may be one for each layer, so they are the
# copy engine's plain tuples, and no Python code should run for each.
Runs = Sequence[tuple[int, int]]


class Entry(NamedTuple):
    key: str
    size: int


class Usage(NamedTuple):
    used_bytes: int
    capacity_bytes: int


class Loan(NamedTuple):
    """The place of one value in the store's own memory, until it is given back."""

    memory: memoryview
    ticket: Any = None  # whatever the backend needs to take it back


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
    # ASCEND_GLOBAL_RESOURCE_CONFIG is set. In 0.23 that variable configures the shared engine.
    allows_own_transfer_engine: bool = True


class Backend(ABC):
    """A store. Every method may be called from several threads at once.

    A key has at most 200 characters from letters, digits and `-_:`. Batches give one outcome
    per key, in order, and name no key twice. A call that raises fails for all of its keys. A
    call may hang, since the pool stops waiting by itself, but must not hold the GIL meanwhile.
    """

    option_names: ClassVar[frozenset[str]] = frozenset()  # its keys in `Context.options`
    # True for a store that ignores the `used_ns` of a put, and evicts by when it was last asked for
    # a key. After each save, the pool then touches the request's whole prefix.
    evicts_by_last_call: bool = False
    # True for a store in which each key costs a request and a long round trip. A lookup then asks
    # for a sample of its blocks, and a transfer keeps more calls in flight.
    is_distant: bool = False
    # True for a store that has `borrow` and `give_back`. Loads then copy once, and not twice.
    lends_for_reads: bool = False
    # True for such a store that also has `borrow_room` and `publish`, which do the same for saves.
    lends_for_writes: bool = False
    # True for a store that has `expiries` and `remove_expired`. No other gets an expiring object.
    keeps_expiry: bool = False
    keeps_pins: bool = False  # True for a store that has `pin`
    last_error: str = ""  # why the latest key was FULL, FAILED or ABANDONED, for the log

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
        """Fill each buffer exactly. A value of any other size is DAMAGED."""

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

    def clear_matching(self, pattern: str) -> int:
        """As `clear`, for the keys whose start matches a regular expression.

        It raises in place of removing a key whose bytes only a later call could erase.
        """
        raise NotImplementedError

    @property
    def clears_by_pattern(self) -> bool:
        """Whether it has `clear_matching`, which an engine's sweeps then prefer to a listing."""
        return type(self).clear_matching is not Backend.clear_matching

    def usage(self) -> Usage:
        """Where the store can tell."""
        raise NotImplementedError

    # Erasure. The bytes of an object that is removed, cleared or swept must be gone.

    def wipe_leftovers(self) -> None:
        """Remove or zero the KV that lies under no key, such as a dead writer's, or raise.

        Each rank calls it every 15 s, so it should cost little when there is none. `kvpool clear`
        calls it after its removals, and takes a return to mean that none is left.
        """

    def what_stays(self) -> str:
        """What stays of removed objects and how an operator gets rid of it, in whole sentences.

        Empty if nothing does. Holds once connected, and must answer at once. If something stays,
        the store gets no expiring object, and `kvpool clear --salt` and `--expired` fail with this.
        """
        return ""

    @property
    def takes_expiring(self) -> bool:
        """Whether a new object's time to live would be kept."""
        return self.keeps_expiry and not self.what_stays()

    def put_marks(self, keys: Sequence[str], value: memoryview) -> list[Outcome]:
        """As `put`, for the few tiny objects by which `kvpool clear --salt` tells the engines.

        No traffic may evict them, and they must outlast the command. Only `exists` and `expiries`
        ask for them, so `value`, one byte of registered memory, need not be kept.
        """
        until_ms = time.time_ns() // 1_000_000 + MARK_LIFE_MS
        outcomes = self.put(keys, [value] * len(keys), [until_ms * 1_000_000] * len(keys))
        if self.keeps_pins and set(outcomes) == {Outcome.OK}:
            return self.pin(keys, [len(value)] * len(keys), until_ms)
        return outcomes

    # Time to live. An expiring object has its expiry in its key: `expiring_key(stem, expires_ms)`,
    # which `split_expiry` undoes. Every other method takes that key as any other, so an object
    # never changes, and the pool itself refuses to read one that has expired. The store only has
    # to find such objects, by stem and by expiry. `put` is the place to note them in an index.

    def expiries(self, stems: Sequence[str]) -> list[int | Outcome]:
        """For each stem, the latest expiry that it is stored with, even if that has passed.

        ABSENT if it has none; an object whose key is the stem itself does not count. Once the
        latest of a stem's objects is gone, the earlier ones need not be found.

        A lookup calls this for the first block that `exists` lacks, and goes on only if that is
        found. A save calls it for all that `exists` lacks. So ask for a batch at once.
        """
        raise NotImplementedError

    def remove_expired(self, as_of_ms: int) -> int:
        """Remove the objects whose expiry is at most `as_of_ms`, and count them.

        Each rank of each engine calls it every 15 s, so it should cost little when nothing is
        due. Where all ranks see the same objects, it may leave the work to `context.rank` 0.
        """
        raise NotImplementedError

    # Pins.

    def pin(self, keys: Sequence[str], sizes: Sequence[int], until_ms: int) -> list[Outcome]:
        """Evict these stored objects last, until that wall-clock time. Never shortens a pin.

        ABSENT for a key that is not stored. If the keys that have no pin yet would take all pins
        past a quarter of the capacity, each of them is FULL. A pin stops no removal.
        """
        raise NotImplementedError

    def pass_pins(self, keys: Sequence[str], heirs: Sequence[str]) -> list[Outcome]:
        """Each key's pin, if it has one, passes to its heir, a stored copy of equal size.

        The share is not checked, an heir's own pin is never shortened, and nothing changes if the
        heir is absent.
        """
        return [Outcome.OK] * len(keys)

    def pinned_bytes(self) -> int:
        """Of the objects whose pins have not ended, where the store can tell."""
        raise NotImplementedError

    # Lending. The pool touches lent memory with no deadline, so that must neither hang nor fault:
    # it is anonymous or tmpfs memory whose pages are all allocated, and never a disk's. Only
    # `borrow` and `borrow_room` may hang. If one raises, it has lent nothing.

    def borrow(self, keys: Sequence[str], sizes: Sequence[int]) -> list[Loan | Outcome]:
        """As `get`, with a loan of each value in place of a copy.

        OK in place of a loan means that the value cannot be lent, as when it is on another host,
        and that the pool should `get` it. Lent bytes may change, unless they lie in
        `stable_memory`; the pool then finds them damaged.
        """
        raise NotImplementedError

    def borrow_room(
        self, keys: Sequence[str], sizes: Sequence[int], used_ns: Sequence[int]
    ) -> list[Loan | Outcome]:
        """As `put`, with a loan of room for each value, which nobody else sees before `publish`.

        OK in place of a loan means that there is nothing to write, as when the key exists.
        """
        raise NotImplementedError

    def publish(self, loans: Sequence[Loan]) -> None:
        """These loans from `borrow_room` now have their values."""
        raise NotImplementedError

    def give_back(self, loans: Sequence[Loan]) -> None:
        """Called once for every loan, also after `close`. Unpublished room is free again."""
        raise NotImplementedError

    def stable_memory(self) -> Sequence[memoryview]:
        """The mappings in which all loans lie, if a lent value cannot change until it is given
        back. An NPU borrows only from those. Each starts on a page, and lasts as its view does."""
        return ()


class DeviceLink(Enum):
    """How a store's client uses the NPU's driver."""

    FABRIC = "fabric"  # it maps the pool into the NPU's address space, as on A3
    OTHER = "other"


class ZeroCopyBackend(Backend):
    """A store that can read and write device memory: the pool's buffers there, or KV itself."""

    def device_link(self) -> DeviceLink | None:
        """None if its client does not use the driver. Precedes `connect`."""
        return None

    @abstractmethod
    def choose_zero_copy(self, asked: bool | None) -> bool:
        """Whether to move device memory, given the option (None if unset). Precedes `connect`.

        It is KV itself only if `asked`, and otherwise device buffers. May raise `ConfigError`.
        """

    def register_device_buffers(self, memory: Span) -> None:
        """As `register`, for device buffers. They stay where they are while the engine sleeps."""
        self.register(memory)

    def check_spans(self, num_spans: int) -> None:
        """Raise `ConfigError` if a value cannot lie in so many spans. Precedes `connect`."""

    def backlog_s(self) -> float:
        """How long from now a transfer that was answered ABANDONED may yet wait for its turn."""
        return 0.0

    @abstractmethod
    def register_kv(self, memory: Sequence[Span]) -> None:
        """One span per allocation. Called after `connect`, and again after `unregister_kv`."""

    @abstractmethod
    def unregister_kv(self) -> None:
        """The engine is about to sleep. No transfer is running."""

    @abstractmethod
    def put_spans(self, keys: Sequence[str], spans: Sequence[Runs]) -> list[Outcome]:
        """As `put`, with each value scattered over device memory."""

    @abstractmethod
    def get_spans(self, keys: Sequence[str], spans: Sequence[Runs]) -> list[Outcome]:
        """As `get`, with each value scattered over device memory."""


def address_of(buffer: memoryview) -> int:
    """For stores that take pointers. The pool's buffers are always writable and never empty."""
    return ctypes.addressof(ctypes.c_char.from_buffer(buffer))
