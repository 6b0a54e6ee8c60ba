"""The `mooncake` backend's calls."""

import re
import time
from collections.abc import Callable, Iterator, Sequence
from contextlib import suppress
from functools import partial
from operator import itemgetter
from typing import Any, NamedTuple

from vllm_kvpool.backends import clients
from vllm_kvpool.backends._confirm import confirm_puts
from vllm_kvpool.backends._native import NativeClient, in_batches, require
from vllm_kvpool.backends._settings import LinkOptions
from vllm_kvpool.backends.base import PROBE_KEY, Context, Entry, Span, address_of
from vllm_kvpool.backends.expiry import split_expiry
from vllm_kvpool.backends.mooncake.ascend import AscendTransport
from vllm_kvpool.backends.mooncake.backlog import STORE_WAIT_S, Backlog, has_stopped
from vllm_kvpool.backends.mooncake.codes import (
    ALREADY_EXISTS,
    BAD_ARGUMENT,
    CODES,
    NO_MASTER,
    NO_ROOM,
    TRANSFER_FAILED,
)
from vllm_kvpool.backends.mooncake.config import place_of_settings, read_config, resource_config
from vllm_kvpool.backends.mooncake.metrics_port import MetricsPort
from vllm_kvpool.backends.mooncake.reader import Reader
from vllm_kvpool.backends.mooncake.retention.notes import NOTE_PREFIX, ExpiryNotes
from vllm_kvpool.backends.mooncake.retention.overwrite import can_claim
from vllm_kvpool.backends.mooncake.retention.pins import LeasedPins
from vllm_kvpool.backends.mooncake.retention.removal import Removal
from vllm_kvpool.backends.mooncake.retention.signs import Signs
from vllm_kvpool.backends.mooncake.retention.sweeps import Sweeps
from vllm_kvpool.backends.mooncake.startup.setup import Setup
from vllm_kvpool.backends.optional import Loan, Usage
from vllm_kvpool.backends.outcome import Outcome
from vllm_kvpool.backends.zero_copy import DeviceLink, Runs, ZeroCopyBackend
from vllm_kvpool.errors import ConfigError, Mistakes
from vllm_kvpool.sizes import cdiv, format_size

BATCH_KEYS = 256  # so that four calls at once fit the TCP queue even at Mooncake's default size
LOOKUP_KEYS = 16384
LASTING_REPLICAS = 16  # of a mark, as far as there are lenders
TOUCH_SLICES = 16  # the master leases the keys of one lookup in any order
# A lookup leases its objects, and a pool that is full of leased objects refuses puts. So for this
# long after a refusal, no lookup is made just to confirm a put or to order a prefix.
CROWDED_S = 600
_ONE_BYTE = memoryview(bytearray(1))


class _Result(NamedTuple):
    """How one key's transfer ended."""

    code: int
    may_still_move: bool  # if it failed, the transport may yet read or write the memory


class MooncakeBackend(ZeroCopyBackend):
    """Keeps objects in a Mooncake Store, over the protocol that mooncake.json names."""

    option_names = frozenset(LinkOptions.model_fields)
    evicts_by_last_call = True

    def __init__(self, context: Context) -> None:
        super().__init__(context)
        mistakes = Mistakes()
        config = mistakes.check(read_config, context.ucm_settings)
        resources = mistakes.check(resource_config, context) or ""  # on every protocol
        mistakes.raise_any()
        assert config is not None
        self.config = config
        on_ascend = self.config.protocol == "ascend"
        require("mooncake", f"mooncake-transfer-engine-{'npu' if on_ascend else 'non-cuda'}")
        if context.serving:
            clients.warn_of_shortfall("mooncake")
        # With replicated masters, the teardown waits up to 30 s for a thread that watches them.
        leave = self._withdraw_memory if "://" in config.master_server_address else None
        self._client = NativeClient(lambda store: store.is_exist(PROBE_KEY) >= 0, leave)
        self._ascend: AscendTransport | None = None
        if on_ascend:
            self._ascend = AscendTransport(context, self.config, self._client, resources)
        self._lookups_only = on_ascend and context.npu is None
        transport = None if self._lookups_only else self._ascend
        self._setup = Setup(context, config, transport, self._client.abandoned)
        self._backlog = Backlog()
        self._reader: Reader | None = None  # on the protocol tcp, once connected
        # Mooncake cannot promise that lent bytes stay as they are, which an NPU would need.
        self.lends_for_reads = self.config.protocol == "tcp" and context.npu is None
        # Half of the time, so that a port that is silent is named before the caller gives up.
        timeout_s = min(context.connect_timeout_s, context.transfer_timeout_s) / 2
        self._place = place_of_settings(context.ucm_settings)
        self._metrics_port = MetricsPort(config.master_metrics_address, timeout_s, self._place)
        self.keeps_expiry = self.config.protocol == "tcp"
        self.keeps_pins = self.config.global_segment_size > 0 or not context.serving
        self._removal = Removal(self, config, self._client, self._metrics_port, self._failure)
        self._notes = ExpiryNotes(self, self._put_lasting, self._removal.drop)
        self._sweeps = self._new_sweeps()
        self._pins = LeasedPins(self.exists, self.config.global_segment_size)
        self._placement: Any = None  # Mooncake's ReplicateConfig, once connected
        self._lasting: Any = None  # the same, for what must outlast eviction and lenders
        self._moves_unchecked = False
        self._rejoining = False  # from losing the master until a put succeeds
        self._crowded_until = 0.0  # on the monotonic clock

    def _new_sweeps(self) -> Sweeps:
        signs = Signs(self, self._put_sign, self._removal.drop)
        can_list = self.config.tenant_id == "default"
        return Sweeps(self, self._removal, self._notes, signs, can_list=can_list)

    def describe(self) -> str:
        config = self.config
        where = f"mooncake at {config.master_server_address} over {config.protocol}"
        lent = format_size(config.global_segment_size)
        return f"{where}, each rank lending {lent}" if self.context.serving else where

    def device_link(self) -> DeviceLink | None:
        if self._ascend is None:
            return None
        return DeviceLink.FABRIC if self._ascend.uses_fabric_memory else DeviceLink.OTHER

    def moves_device_memory(self, asked: bool | None) -> bool:
        if asked and not self._ascend:
            raise ConfigError(
                f"zero_copy=true is refused over Mooncake's {self.config.protocol} protocol, which "
                "cannot reach an NPU's memory. Leave zero_copy out, so that objects also keep "
                "their checksum."
            )
        if self._ascend and asked is False:
            self._ascend.check_host_memory()
        self._moves_unchecked = bool(asked)
        return self._ascend is not None and asked is not False

    def check_host(self) -> None:
        if self._lookups_only:
            raise ConfigError(
                'Mooncake\'s protocol is "ascend", its default, but this engine has no NPU. '
                f'Set "protocol": "tcp" in {self._place}.'
            )

    def connect(self) -> None:
        config, context = self.config, self.context
        if context.serving:
            self.check_host()
        mooncake, store = self._setup.run()
        self._placement = mooncake.ReplicateConfig()
        self._placement.prefer_alloc_in_same_node = config.prefer_alloc_in_same_node
        if config.preferred_segment:
            self._placement.preferred_segment = store.get_hostname()
        self._lasting = mooncake.ReplicateConfig()
        self._lasting.replica_num, self._lasting.with_hard_pin = LASTING_REPLICAS, True
        if config.protocol == "tcp":
            self._reader = Reader(self._setup.tcp)
        self._removal.start(store, self._setup.tcp)
        self._client.adopt(store)
        if self.keeps_expiry and context.serving and context.rank == 0:
            with suppress(ConnectionError):
                self._notes.is_in_use()  # now, since the sign may lie with a lender that soon ends

    def register(self, memory: Span) -> None:
        """Not through vllm-ascend's `global_te`, whose one registration is for the KV cache."""
        on_fabric = self._ascend is not None and self._ascend.uses_fabric_memory
        with self._client.use() as store:
            if not self._lookups_only and (code := store.register_buffer(*memory)):
                raise ConfigError(
                    f"Mooncake cannot register {format_size(memory.size)} of host memory (code "
                    f"{code}). Lower staging_size, or raise `ulimit -l`"
                    + (", or unset ASCEND_ENABLE_USE_FABRIC_MEM." if on_fabric else ".")
                )

    def register_device_buffers(self, memory: Span) -> None:
        if self._ascend:
            self._ascend.register_buffers(memory)

    def backlog_s(self) -> float:
        return self._backlog.remaining_s() if self._ascend else 0.0

    def register_kv(self, memory: Sequence[Span]) -> None:
        if self._ascend and self._placement:  # an engine may wake before its master has answered
            self._ascend.register_kv(memory)

    def unregister_kv(self) -> None:
        if self._ascend:
            self._ascend.unregister_kv()

    def exists(self, keys: Sequence[str]) -> list[Outcome]:
        with self._client.use() as store:
            codes: list[int] = in_batches(LOOKUP_KEYS, store.batch_is_exist, keys)
        known = {1: Outcome.OK, 0: Outcome.ABSENT}
        return [known.get(code) or self._failure(code) for code in codes]

    def put(
        self, keys: Sequence[str], values: Sequence[memoryview], used_ns: Sequence[int]
    ) -> list[Outcome]:
        if not any(map(split_expiry, keys)):
            return self._put_values(keys, values)
        if (announced := self._notes.announce()) is Outcome.OK:
            announced = self._sweeps.announce(keys)
        if announced is not Outcome.OK:
            return [announced] * len(keys)
        outcomes = self._put_values(keys, values)
        self._sweeps.remember(keys)  # again, since a sweep may have come before a slow put's end
        return self._notes.add(keys, outcomes, self._put_values)

    def put_marks(self, keys: Sequence[str], value: memoryview) -> list[Outcome]:
        if self._lookups_only:
            return confirm_puts(self, keys, [self._put_without_bytes(key) for key in keys])
        self._removal.note_marked(keys)
        outcomes = self._put_lasting(keys, [value] * len(keys))
        return self._notes.add(keys, outcomes, self._put_lasting)

    def _put_sign(self, key: str) -> Outcome:
        """If it can, with no transfer, which any one frozen lender would fail."""
        with self._client.use() as store:
            if can_claim(store):
                return self._put_without_bytes(key)
        return self._put_lasting([key], [_ONE_BYTE])[0]

    def _put_without_bytes(self, key: str) -> Outcome:
        with self._client.use() as store:
            if not can_claim(store):
                raise OSError("on the ascend protocol, a mark takes Mooncake 0.3.13 or later")
            (code,) = store.batch_put_session_start([key], [1], self._lasting)
            if code == 0:
                (code,) = store.batch_put_session_end([key])
        return Outcome.OK if code in (0, ALREADY_EXISTS) else self._failure(code)

    def _put_values(self, keys: Sequence[str], values: Sequence[memoryview]) -> list[Outcome]:
        return self._put(keys, _whole(values), self._placement)

    def _put_lasting(self, keys: Sequence[str], values: Sequence[memoryview]) -> list[Outcome]:
        return self._put(keys, _whole(values), self._lasting)

    def put_spans(self, keys: Sequence[str], spans: Sequence[Runs]) -> list[Outcome]:
        return self._put(keys, spans, self._placement)

    def _put(self, keys: Sequence[str], spans: Sequence[Runs], placement: Any) -> list[Outcome]:
        def write(store: Any, keys: list[str], spans: list[Runs]) -> Any:
            # A restarted master has no memory until the engines lend theirs again, which takes a
            # second or two. Retry meanwhile, so that this does not count as a second outage.
            deadline = time.monotonic() + self.context.transfer_timeout_s / 2
            while True:
                codes = store.batch_put_from_multi_buffers(
                    keys, *_addresses_and_sizes(spans), placement
                )
                if 0 in codes:
                    self._rejoining = False
                if not (self._rejoining and NO_ROOM in codes and time.monotonic() < deadline):
                    return codes
                time.sleep(0.1)

        outcomes = [
            Outcome.OK if code == 0 else self._failure(code, may_still_move)
            for code, may_still_move in self._transfer(write, keys, spans)
        ]
        if Outcome.FULL in outcomes:
            self._crowded_until = time.monotonic() + CROWDED_S
        return outcomes if self._is_crowded() else confirm_puts(self, keys, outcomes)

    def _is_crowded(self) -> bool:
        return time.monotonic() < self._crowded_until

    def get(self, keys: Sequence[str], into: Sequence[memoryview]) -> list[Outcome]:
        def read(store: Any, keys: list[str], spans: list[Span]) -> Any:
            if reader := self._reader:
                return reader.get(store, keys, spans)
            return store.batch_get_into(keys, *map(list, zip(*spans, strict=True)))

        spans = [Span(address_of(buffer), buffer.nbytes) for buffer in into]
        return self._load_outcomes(self._transfer(read, keys, spans), [span.size for span in spans])

    def borrow(self, keys: Sequence[str], sizes: Sequence[int]) -> list[Loan | Outcome]:
        """Lends what lies in this host's segments. For all else, `get` finds the outcome."""
        with self._client.use() as store:
            if (reader := self._reader) is None:
                return [Outcome.OK] * len(keys)
            views = in_batches(LOOKUP_KEYS, partial(reader.views, store), keys, sizes)
        return [Outcome.OK if view is None else Loan(view) for view in views]

    def give_back(self, loans: Sequence[Loan]) -> None:
        """Nothing to do: a loan keeps its segment mapped, and its lease ends by itself."""

    def get_spans(self, keys: Sequence[str], spans: Sequence[Runs]) -> list[Outcome]:
        def read(store: Any, keys: list[str], spans: list[Runs]) -> Any:
            return store.batch_get_into_multi_buffers(keys, *_addresses_and_sizes(spans))

        sizes = [sum(map(itemgetter(1), value)) for value in spans]
        return self._load_outcomes(self._transfer(read, keys, spans), sizes)

    def remove(self, keys: Sequence[str]) -> list[Outcome]:
        return self._removal.remove(keys)

    def touch(self, keys: Sequence[str], used_ns: Sequence[int]) -> list[Outcome]:
        """Mooncake evicts the oldest lease first, so look the keys up from the lowest `used_ns`."""
        if self._is_crowded():
            return super().touch(keys, used_ns)
        in_order = [key for _, key in sorted(zip(used_ns, keys, strict=True))]
        outcomes = in_batches(cdiv(len(keys), TOUCH_SLICES) or 1, self._exists_or_raise, in_order)
        found = dict(zip(in_order, outcomes, strict=True))
        return [found[key] for key in keys]

    def _exists_or_raise(self, keys: Sequence[str]) -> list[Outcome]:
        """So that a sick master costs a touch one timeout, and not one for each slice."""
        if Outcome.FAILED in (outcomes := self.exists(keys)):
            raise ConnectionError(self.last_error)
        return outcomes

    def entries(self, prefix: str) -> Iterator[Entry]:
        return self._removal.entries(prefix)

    def usage(self) -> Usage:
        return self._metrics_port.usage()

    counted_usage = usage  # the master keeps count

    def num_evicted(self) -> int:
        return self._metrics_port.num_evicted()

    def expiries(self, stems: Sequence[str]) -> list[int | Outcome]:
        return self._notes.expiries(stems)

    def remove_expired(self, as_of_ms: int) -> int:
        if not self.context.serving:
            return self._sweeps.sweep_once(as_of_ms)
        if self._notes.has_met_any or self.what_stays():
            self._removal.check()
        return self._sweeps.sweep(as_of_ms)

    def what_stays(self) -> str:
        return self._removal.what_stays()

    def pin(self, keys: Sequence[str], sizes: Sequence[int], until_ms: int) -> list[Outcome]:
        return self._pins.pin(keys, sizes, until_ms)

    def clear(self, prefix: str) -> int:
        return self._clear(self._removal.remove_matching, re.sub(r"([^\w:-])", r"\\\1", prefix))

    def clear_matching(self, pattern: str) -> int:
        return self._clear(self._removal.erase_matching, pattern)

    def _clear(self, remove: Callable[[str], int], pattern: str) -> int:
        count = remove(pattern)
        if self.keeps_expiry:
            self._removal.drop_matching(f"{NOTE_PREFIX}(?:{pattern})")
        return count

    def close(self) -> None:
        self._pins.close()
        for part in (self._setup.segment, self._reader):  # first, so none outlasts the endpoint
            if part:
                part.close()
        self._client.close()
        self._removal.close()
        self._setup.close()
        self._reader = None

    def _withdraw_memory(self, store: Any) -> None:
        """A segment that Mooncake has made itself stays listed until the master misses it."""
        if segment := self._setup.segment:
            segment.unmount(store)

    def _transfer(
        self, move: Callable[..., list[int]], keys: Sequence[str], spans: Sequence[Any]
    ) -> list[_Result]:
        """Call `move(store, keys, spans)` in batches."""
        if self._lookups_only:
            raise NotImplementedError("Mooncake's ascend protocol moves bytes only in an engine")
        if not self._moves_unchecked:
            self._removal.note_checked(keys)

        def batch(keys: list[str], spans: list[Any]) -> list[_Result]:
            started = time.monotonic()
            with self._backlog.call(len(keys)):
                codes = move(store, keys, spans)
            may_still_move = self._may_still_move(time.monotonic() - started)
            return [_Result(code, may_still_move) for code in codes]

        with self._client.use() as store:
            return in_batches(BATCH_KEYS, batch, keys, spans)

    def _may_still_move(self, took_s: float) -> bool:
        """Whether the failed transfers of a call that took so long may yet touch their memory."""
        if self._ascend:
            return not has_stopped(took_s)
        # A failed TCP transfer has lost its socket. Other transports promise nothing.
        return self.config.protocol != "tcp" or took_s >= STORE_WAIT_S

    def _load_outcomes(self, results: list[_Result], sizes: list[int]) -> list[Outcome]:
        def outcome(code: int, may_still_move: bool, size: int) -> Outcome:
            if code < 0 and code != BAD_ARGUMENT:
                return self._failure(code, may_still_move)
            return Outcome.OK if code == size else Outcome.DAMAGED

        return [outcome(*result, size) for result, size in zip(results, sizes, strict=True)]

    def _failure(self, code: int, may_still_move: bool = False) -> Outcome:
        outcome, cause = CODES.get(code, (Outcome.FAILED, "Mooncake's own log says why"))
        if code in NO_MASTER:
            self._rejoining = True
        if outcome is not Outcome.ABSENT:
            self.last_error = f"{cause} (Mooncake code {code})"
        return Outcome.ABANDONED if may_still_move and code == TRANSFER_FAILED else outcome


def _whole(values: Sequence[memoryview]) -> list[Runs]:
    return [[Span(address_of(value), value.nbytes)] for value in values]


def _addresses_and_sizes(
    spans: Sequence[Runs],
) -> tuple[list[list[int]], list[list[int]]]:
    address, size = itemgetter(0), itemgetter(1)
    return [list(map(address, v)) for v in spans], [list(map(size, v)) for v in spans]
