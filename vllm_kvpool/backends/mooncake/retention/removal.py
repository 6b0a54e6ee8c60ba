"""Removes objects so that their bytes are gone, or says why they are not.

Only the master's metrics port can list keys, and an object whose key is unknown cannot be
overwritten. So erasure and expiry need that port.

Nothing can overwrite what the master has evicted, since it tells nobody, nor what an unfinished put
wrote, nor what lies with a running lender that the master has given up.
"""

import random
import re
from collections import deque
from collections.abc import Callable, Iterator, Sequence
from contextlib import suppress
from functools import partial
from itertools import chain
from typing import Any

from vllm_kvpool.backends._native import NativeClient, in_batches
from vllm_kvpool.backends.base import Backend, Entry
from vllm_kvpool.backends.mooncake.config import MooncakeConfig
from vllm_kvpool.backends.mooncake.metrics_port import MetricsPort
from vllm_kvpool.backends.mooncake.retention import overwrite
from vllm_kvpool.backends.mooncake.retention.notes import IN_USE_KEY
from vllm_kvpool.backends.mooncake.tcp import TcpEngine
from vllm_kvpool.backends.outcome import Outcome

CHECK_S = 2.0  # for the metrics port at start-up, which a silent one must not hold up
WITNESS_KEYS = 16  # of a listing. One of them must exist, to show that it is this master's
RECENT_CALLS = 1024

_IN_MEMORY = (
    "Removed objects stay in the memory that was lent to Mooncake, until new ones take their place "
    "or its lenders restart, because "
)
_ON_DISK = (
    "Mooncake keeps the files of offloaded objects, and they come back when its master restarts. "
    "Stop the engines, and delete {} on each of their hosts."
)


class Removal:
    """Safe on any thread. `failure` gives the outcome of a code, and notes its cause."""

    def __init__(
        self,
        backend: Backend,
        config: MooncakeConfig,
        client: NativeClient,
        port: MetricsPort,
        failure: Callable[[int], Outcome],
    ) -> None:
        self._backend = backend
        self._config = config
        self._client = client
        self._port = port
        self._failure = failure
        self._on_ascend = config.protocol == "ascend"
        self._overwriter: overwrite.Overwriter | None = None
        self._checked: deque[Sequence[str]] = deque(maxlen=RECENT_CALLS)
        self._segment = ""  # the name of the memory that this process lends
        self._signs = [IN_USE_KEY]  # this master's listing has those of them that exist
        self._others_offload = False
        self._why_not_overwritten = ""
        if self._on_ascend:
            self._why_not_overwritten = "the pool cannot overwrite them on the ascend protocol."
        self._why_unlisted = ""
        if config.tenant_id != "default":
            self._why_unlisted = "Its master lists only those of the default tenant_id."

    def start(self, store: Any, tcp: TcpEngine | None) -> None:
        """With the store that is about to be used."""
        if not self._on_ascend:
            tcp = tcp if overwrite.can_claim(store) else None
            if tcp or overwrite.upserts_in_place():
                wait_s = self._backend.context.transfer_timeout_s / 2
                registers = self._config.protocol != "tcp"
                self._overwriter = overwrite.Overwriter(tcp, wait_s, registers=registers)
            else:
                self._why_not_overwritten = (
                    f"from Mooncake {overwrite.UPSERT_MOVES_FROM} on, the pool can overwrite them "
                    "only over tcp, with P2PHANDSHAKE and an IPv4 address."
                )
        if self._backend.context.serving and self._config.global_segment_size:
            self._segment = store.get_hostname()
        self.check(CHECK_S)

    def close(self) -> None:
        self._overwriter = None  # and with it the transfer engine

    def what_stays(self) -> str:
        sentences = []
        if self._why_not_overwritten:
            sentences.append(_IN_MEMORY + self._why_not_overwritten)
        elif self._why_unlisted:
            sentences.append(f"{_IN_MEMORY}the pool cannot list them. {self._why_unlisted}")
        if self._config.enable_ssd_offload:
            sentences.append(_ON_DISK.format(f"{self._config.ssd_offload_path}/rank_*"))
        elif self._others_offload:
            sentences.append(_ON_DISK.format("the offloaded files of the master's other clients"))
        return " ".join(sentences)

    def check(self, timeout_s: float | None = None) -> None:
        """Bring `what_stays` up to date."""
        if self._overwriter and self._config.tenant_id == "default":
            try:
                self._others_offload = self._port.has_disks(timeout_s)
                if self._segment and self._segment not in self._port.segments(timeout_s):
                    raise self._port.unusable("it does not list the memory that this rank lends")
                self._why_unlisted = ""
            except NotImplementedError as error:
                self._why_unlisted = str(error)

    def note_marked(self, keys: Sequence[str]) -> None:
        self._signs = [IN_USE_KEY, *keys]

    def note_checked(self, keys: Sequence[str]) -> None:
        """This rank has moved these keys' objects with a checksum, so all of their readers do."""
        if self._on_ascend:
            self._checked.append(keys)

    def remove(self, keys: Sequence[str]) -> list[Outcome]:
        """By force, since whoever has found an object damaged has just leased it.

        That hands its memory to the next put, even under a reader. So on `ascend`, a leased object
        whose readers may have no checksum is spared, and is FULL, since the store is healthy.
        """
        if overwriter := self._overwriter:
            with self._client.use() as store:
                codes = in_batches(overwrite.BATCH_KEYS, partial(overwriter.remove, store), keys)
            return self._outcomes(codes)
        checked = set(chain(*self._checked.copy()) if self._on_ascend else keys)
        forced = [key for key in keys if key in checked]
        others = [key for key in keys if key not in checked]
        outcomes = self.drop(forced) + self.drop(others, force=False)
        by_key = dict(zip(forced + others, outcomes, strict=True))
        return [by_key[key] for key in keys]

    def drop(self, keys: Sequence[str], *, force: bool = True) -> list[Outcome]:
        """Remove only the records."""
        with self._client.use() as store:
            return self._outcomes(store.batch_remove(list(keys), force) if keys else [])

    def remove_matching(self, pattern: str) -> int:
        """Remove and count the objects whose keys start with a match, whatever then stays."""
        if self._overwriter:
            with suppress(NotImplementedError):
                if (keys := self._listed(pattern)) is not None:
                    return self._remove_all(keys)
        count = self.drop_matching(pattern)
        if count and self._overwriter and not self._why_unlisted:
            self._why_unlisted = str(self._port.unusable("it lists none of this master's objects"))
        return count

    def erase_matching(self, pattern: str) -> int:
        """As `remove_matching`, but raises and keeps the records while the port is of no use."""
        if self._overwriter and self._config.tenant_id == "default":
            return len(self.sweep(pattern))
        return self.drop_matching(pattern)

    def sweep(self, pattern: str) -> list[str]:
        """As `remove_matching`, and gives the keys. It removes nothing that it cannot list, since
        a record that went without its bytes would keep another engine from overwriting them."""
        keys = self.listed(pattern)
        self._remove_all(keys)
        return keys

    def listed(self, pattern: str) -> list[str]:
        """The keys that start with a match. The master goes through all of its keys for this."""
        try:
            return self._listed(pattern) or []
        except NotImplementedError as error:
            raise ConnectionError(str(error)) from None

    def drop_matching(self, pattern: str) -> int:
        """Remove only the records. On `ascend` it spares leased ones, for `remove`'s reason."""
        with self._client.use() as store:
            count = int(store.remove_by_regex(f"^(?:{pattern})", not self._on_ascend))
        if count < 0:
            self._failure(count)
            raise ConnectionError(self._backend.last_error)
        return count

    def entries(self, prefix: str) -> Iterator[Entry]:
        return self._port.entries(self._listed(re.escape(prefix)) or [])

    def _listed(self, pattern: str) -> list[str] | None:
        """None if the port lists no key at all, which does not show whose port it is."""
        if self._config.tenant_id != "default":
            raise NotImplementedError(self._why_unlisted)
        try:
            wanted = "|".join([pattern, *map(re.escape, self._signs)])
            keys, samples, is_empty = self._port.keys(wanted)
            witnesses = random.sample(samples, min(len(samples), WITNESS_KEYS))
            has_witness = not witnesses or any(map(self._exists, witnesses))
            if not has_witness or any(map(self._exists, set(self._signs).difference(keys))):
                raise self._port.unusable("it lists another master's objects")
        except NotImplementedError as error:
            self._why_unlisted = str(error)
            raise
        return None if is_empty else list(filter(re.compile(pattern).match, keys))

    def _exists(self, key: str) -> bool:
        if (outcome := self._backend.exists([key])[0]) is Outcome.FAILED:
            raise ConnectionError(self._backend.last_error)
        return outcome is Outcome.OK

    def _remove_all(self, keys: Sequence[str]) -> int:
        if num_left := sum(outcome is not Outcome.OK for outcome in self.remove(keys)):
            cause = self._backend.last_error
            raise ConnectionError(f"{num_left:,} objects were not overwritten: {cause}")
        return len(keys)

    def _outcomes(self, codes: Sequence[int]) -> list[Outcome]:
        outcomes = [self._failure(code) if code else Outcome.OK for code in codes]
        return [Outcome.OK if outcome is Outcome.ABSENT else outcome for outcome in outcomes]
