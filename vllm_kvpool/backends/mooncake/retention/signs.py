"""Shows that a rank has ended, and left expiring objects whose names only it knew.

Each rank that has such objects keeps one key, its sign, which names when the first is due. While it
runs, its sweeps move the sign on. A sign that is overdue is therefore an ended rank's. Signs have
few enough names that a lookup finds them all. If the hosts' clocks differ by more than a few
seconds, a running rank looks ended, which costs listings.
"""

import random
from collections.abc import Callable, Iterable, Sequence

from vllm_kvpool.backends.base import Backend
from vllm_kvpool.backends.outcome import Outcome

PREFIX = "kvpool-due:"
PATTERN = f"{PREFIX}[0-9]+:"
SLOT_MS = 5000  # times are rounded down to this
# From the start of its slot. That is the slot, the 15 s between two sweeps, and 5 s to spare.
OVERDUE_MS = 25_000
NAMES_PER_SLOT = 256
NAMES_TRIED = 8  # if all are taken, two ranks share a sign, and put it back if the other drops it


def slot_of(time_ms: int) -> int:
    return time_ms // SLOT_MS


class Signs:
    """One thread at a time may call `keep` or `renew`."""

    def __init__(
        self,
        backend: Backend,
        put: Callable[[str], Outcome],
        drop: Callable[[Sequence[str]], object],
    ) -> None:
        """`put` stores a key that neither eviction nor the end of this rank takes."""
        self._backend = backend
        self._put = put
        self._drop = drop
        self._own = ""

    def keep(self, slot: int) -> Outcome:
        """See to it that this rank has a sign, for that slot at the latest."""
        is_in_time = self._own and _slot_of_sign(self._own) <= slot
        if is_in_time and self._backend.exists([self._own]) == [Outcome.OK]:
            return Outcome.OK
        return self.renew(slot)

    def renew(self, slot: int | None) -> Outcome:
        """Replace this rank's sign, so that new lenders have a copy too. None takes it away."""
        new = ""
        if slot is not None:
            names = random.SystemRandom().sample(_names(slot), NAMES_TRIED)  # ranks share a seed
            found = self._backend.exists(names)
            if Outcome.FAILED in found:
                return Outcome.FAILED
            new = names[found.index(Outcome.ABSENT) if Outcome.ABSENT in found else 0]
            if (outcome := self._put(new)) is not Outcome.OK:
                return Outcome.FAILED if outcome is Outcome.ABANDONED else outcome
        old, self._own = self._own, new
        if old not in ("", new):
            self._drop([old])
        return Outcome.OK

    def any_overdue(self, after_ms: int, until_ms: int) -> bool:
        """Whether any sign has become overdue between these times."""
        slots = range(_last_overdue(after_ms) + 1, _last_overdue(until_ms) + 1)
        found = self._backend.exists([name for slot in slots for name in _names(slot)])
        if Outcome.FAILED in found:
            raise ConnectionError(self._backend.last_error)
        return Outcome.OK in found

    def drop_overdue(self, signs: Iterable[str], as_of_ms: int) -> None:
        self._drop([sign for sign in signs if _slot_of_sign(sign) <= _last_overdue(as_of_ms)])


def _names(slot: int) -> list[str]:
    return [f"{PREFIX}{slot}:{number}" for number in range(NAMES_PER_SLOT)]


def _slot_of_sign(sign: str) -> int:
    return int(sign.split(":")[1])


def _last_overdue(as_of_ms: int) -> int:
    return slot_of(as_of_ms - OVERDUE_MS)
