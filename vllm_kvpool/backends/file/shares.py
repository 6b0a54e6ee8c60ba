"""Chooses a folder's victims by the rule in backends/shares.py.

Each scan is a census, which the writers keep up to date in the file ROOT/kvpool-v1/shares. That is
only advice: one that is missing, damaged or old costs a scan.
"""

import bisect
import math
from collections import Counter, defaultdict
from collections.abc import Callable, Iterator, Sequence
from contextlib import suppress
from typing import Annotated, NamedTuple

import msgspec

from vllm_kvpool.backends.file.clock import NS_PER_S
from vllm_kvpool.backends.file.folder import KEY, Folder
from vllm_kvpool.backends.shares import tenant_of

_UNWANTED_NS = 24 * 3600 * NS_PER_S
_CENSUS_LIFE_NS = 60 * NS_PER_S  # since a writer without the option does not keep it up
_MAX_UNWANTED = 1024  # that one census lists
_MAX_FILE_BYTES = 16 << 20

_Victim = tuple[int, Annotated[str, msgspec.Meta(pattern=rf"\A{KEY}\Z")]]  # its last use and key


class Claim(NamedTuple):
    """Room that is wanted for an object."""

    key: str
    size: int
    used_ns: int
    capacity_bytes: int


class PastShare(Exception):
    """The object's tenant has no room left to give it."""


class _Census(msgspec.Struct):
    """Each list of victims has the oldest last."""

    taken_ns: int
    held_bytes: dict[str, int]  # by tenant
    victims: dict[str, list[_Victim] | None]  # by tenant. None if only a scan can find the next
    unwanted: list[_Victim]


class Shares:
    """One writer's copy of the census. It is read on first use, and `save` ends that use.

    Both must happen under the folder's lock.
    """

    def __init__(self, folder: Folder, share: float) -> None:
        self._folder = folder
        self._share = share
        self._census: _Census | None = None
        self._is_loaded = False
        self._claimant: str | None = None  # the tenant that last wanted room

    def take_census(
        self,
        sizes: Sequence[tuple[str, int]],
        unpinned: Sequence[tuple[int, str]],
        scale: float,
    ) -> None:
        """From a scan of one part in `scale` of the pool. `unpinned` has the oldest first."""
        tenants = {key: tenant_of(key) or "" for key, _ in sizes}
        num_bytes: Counter[str] = Counter()
        for key, size in sizes:
            num_bytes[tenants[key]] += size
        oldest_first = defaultdict(list)
        for victim in unpinned:
            oldest_first[tenants[victim[1]]].append(victim)
        counts, large_bytes = Counter(tenants.values()), self._share * num_bytes.total() / 2
        now_ns = self._folder.clock.now_ns()
        self._is_loaded = True
        self._census = _Census(
            taken_ns=now_ns,
            held_bytes={t: _upper_estimate(num_bytes[t], counts[t], scale) for t in counts},
            victims={
                tenant: _first_to_go(oldest_first[tenant])
                for tenant in counts
                if num_bytes[tenant] > large_bytes or tenant == self._claimant
            },
            unwanted=[v for v in unpinned[:_MAX_UNWANTED] if v[0] < now_ns - _UNWANTED_NS][::-1],
        )

    def add(self, key: str, size: int, used_ns: int) -> None:
        if (census := self._load()) is None:
            return
        tenant = tenant_of(key) or ""
        census.held_bytes[tenant] = census.held_bytes.get(tenant, 0) + size
        if listed := census.victims.get(tenant):  # it may be older, as a long prompt's end is
            bisect.insort(listed, (used_ns, key), key=lambda victim: -victim[0])
            del listed[0]
        else:
            census.victims[tenant] = None

    def discard(self, key: str, size: int) -> None:
        if census := self._load():
            tenant = tenant_of(key) or ""
            census.held_bytes[tenant] = max(0, census.held_bytes.get(tenant, 0) - size)

    def victims(self, claim: Claim, scan: Callable[[], object]) -> Iterator[_Victim]:
        """Those to try before the pool's oldest. Raises `PastShare` if no others may go.

        `scan` must call `take_census`.
        """
        self._claimant = tenant_of(claim.key)
        is_own = False
        for must_scan in (False, True):
            if must_scan:
                scan()
            if (census := self._load()) is None:
                continue
            while census.unwanted:
                yield census.unwanted.pop()
            if (payer := self._payer(census, claim)) is None:
                return
            is_own = payer == self._claimant
            while listed := census.victims.get(payer):
                if is_own and listed[-1][0] > claim.used_ns:
                    raise PastShare
                if len(listed) == 1:
                    census.victims[payer] = None
                yield listed.pop()
            if census.victims.get(payer) == [] or not census.held_bytes.get(payer):
                break  # another scan would find no more
        if is_own:
            raise PastShare

    def save(self) -> None:
        census, self._census, self._is_loaded = self._census, None, False
        if census:
            path = self._folder.shares_file
            with suppress(OSError), open(self._folder.open_shared(path), "wb") as file:
                file.write(msgspec.msgpack.encode(census))
                file.truncate()

    def _payer(self, census: _Census, claim: Claim) -> str | None:
        """The tenant whose object goes, unless the pool's oldest does."""
        held, limit_bytes = census.held_bytes, self._share * claim.capacity_bytes
        if self._claimant is not None and held.get(self._claimant, 0) + claim.size > limit_bytes:
            return self._claimant
        able = (tenant for tenant, listed in census.victims.items() if listed != [])
        most_bytes, largest = max(((held.get(t, 0), t) for t in able), default=(0, ""))
        return largest if most_bytes > limit_bytes else None

    def _load(self) -> _Census | None:
        if not self._is_loaded:
            self._is_loaded = True
            with suppress(OSError, ValueError, msgspec.DecodeError):
                data = self._folder.read_shared(self._folder.shares_file, _MAX_FILE_BYTES)
                census = msgspec.msgpack.decode(data, type=_Census)
                if abs(self._folder.clock.now_ns() - census.taken_ns) < _CENSUS_LIFE_NS:
                    self._census = census
        return self._census


def _upper_estimate(num_bytes: int, num_objects: int, scale: float) -> int:
    """Three standard errors high. What a low estimate lets a flood take, it never gives back."""
    return round(num_bytes * scale * (1 + 3 * math.sqrt((1 - 1 / scale) / num_objects)))


def _first_to_go(oldest_first: list[_Victim]) -> list[_Victim]:
    """An eighth, but of few objects up to half, so that they do not cost a scan each."""
    count = len(oldest_first)
    return oldest_first[: max(count // 8, min(64, count // 2 + 1))][::-1]
