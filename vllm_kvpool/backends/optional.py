"""The part of `Backend` that only some stores have: erasure, expiry, pins, lending and metrics."""

from abc import abstractmethod
from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple

from vllm_kvpool import runtime
from vllm_kvpool.backends.outcome import Outcome

MAX_PINNED_SHARE = 0.25  # of a store's capacity
MARK_LIFE_MS = 3650 * 24 * 3_600_000  # of what `put_marks` stores
MARK_PREFIX = "kvpool-mark:"  # starts its keys


class Loan(NamedTuple):
    """The place of one value in the store's own memory, until it is given back."""

    memory: memoryview
    ticket: Any = None  # whatever the backend needs to take it back


class DatedEntry(NamedTuple):
    """An object, with what decides when it is evicted."""

    key: str
    size: int
    used_ns: int = 0  # its last use; 0 if the store cannot tell
    pinned_until_ms: int = 0


class Usage(NamedTuple):
    used_bytes: int
    capacity_bytes: int


class OptionalMethods:
    """The pool reads the flags in store/capabilities.py, and calls no method that they rule out."""

    # True for a store that ignores the `used_ns` of a put, and evicts by when it was last asked for
    # a key. After each save, the pool then touches the request's whole prefix.
    evicts_by_last_call: bool = False
    # True for a store in which each key costs a request and a long round trip. A lookup then asks
    # for a sample of its blocks, and a transfer keeps more calls in flight.
    is_distant: bool = False
    # True for a store in memory that all ranks of a host share. As the first tier, it lets those
    # that load the same objects read each only once from the later tiers.
    is_shared_on_host: bool = False
    # True for a store that has `folders`, and whose `entries` reads little besides what it gives.
    # An erasure then lists only its salt's objects.
    lists_by_folder: bool = False
    # True for a store that has `borrow` and `give_back`. Loads then copy once, and not twice.
    lends_for_reads: bool = False
    # True for such a store that also has `borrow_room` and `publish`, which do the same for saves.
    lends_for_writes: bool = False
    # True for a store that has `expiries` and `remove_expired`. No other gets an expiring object.
    keeps_expiry: bool = False
    keeps_pins: bool = False  # True for a store that has `pin`

    @abstractmethod
    def put(
        self, keys: Sequence[str], values: Sequence[memoryview], used_ns: Sequence[int]
    ) -> list[Outcome]: ...

    def why_other_capacity(self) -> str:
        """How to resize the store, in whole sentences, if its capacity is not that of the options.

        Holds once connected, and must answer at once.
        """
        return ""

    # Erasure. The bytes of an object that is removed, cleared or swept must be gone.

    def clear_matching(self, pattern: str) -> int:
        """As `clear`, for the keys whose start matches a regular expression.

        It raises in place of removing a key whose bytes only a later call could erase.
        """
        raise NotImplementedError

    def folders(self, prefix: str) -> list[str]:
        """The starts of the keys under `prefix`, the first field of a key, up to the next colon."""
        raise NotImplementedError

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

    def put_marks(self, keys: Sequence[str], value: memoryview) -> list[Outcome]:
        """As `put`, for the few tiny objects by which `kvpool clear --salt` tells the engines.

        No traffic may evict them, and they must outlast the command. Only `exists` and `expiries`
        ask for them, so `value`, one byte of registered memory, need not be kept.
        """
        until_ms = runtime.wall_ms() + MARK_LIFE_MS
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

        A lookup calls this for the first object that `exists` lacks, and goes on only if that is
        found. A save calls it for all that `exists` lacks. So ask for a batch at once.
        """
        raise NotImplementedError

    def announce(self, keys: Sequence[str]) -> list[Outcome]:
        """Advice to a distant store: one save is about to put these expiring keys, in several
        batches, so it may index them all at once. A put can also come unannounced."""
        return [Outcome.OK] * len(keys)

    def remove_expired(self, as_of_ms: int) -> int:
        """Remove the objects whose expiry is at most `as_of_ms`, and count them.

        Each rank of each engine calls it every 15 s, so it should cost little when nothing is
        due. Where all ranks see the same objects, it may leave the work to `context.rank` 0.
        `kvpool clear` calls a distant store until it counts none, so there it may stop early.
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

    def dated_entries(self, prefix: str) -> Iterator[DatedEntry]:
        """As `entries`, for `kvpool copy`, where the store can tell last uses or pins."""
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

    # Metrics. A store that cannot tell raises NotImplementedError.

    def counted_usage(self) -> Usage:
        """As `usage`, where the store keeps count, and at a cost that does not grow with the pool.

        Each engine calls it every 15 s, for its metrics.
        """
        raise NotImplementedError

    def evicted_bytes(self) -> int:
        """What this instance has evicted for lack of room so far, where the store can tell.

        Objects that have expired or were removed do not count. Must answer at once.
        """
        raise NotImplementedError
