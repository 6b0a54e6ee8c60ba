"""The marks by which `kvpool clear --salt` tells the engines when it erased a salt.

A mark's keys say all, so nobody reads its bytes. In a store that keeps expiries it is one expiring
key, whose expiry is a fixed time after the erasure. In any other it is a key for each start of the
time's hexadecimal digits, which `exists` can follow to the latest.
"""

from collections.abc import Callable, Sequence

from vllm_kvpool.backends.expiry import expiring_key
from vllm_kvpool.backends.optional import MARK_LIFE_MS, MARK_PREFIX
from vllm_kvpool.backends.outcome import Outcome
from vllm_kvpool.store.outcomes import ANSWERS

PREFIX = MARK_PREFIX
ANY_SALT = "any"  # in place of a salt tag, names the mark of the latest erasure of all
NUM_DIGITS = 11
_DIGITS = "0123456789abcdef"

# A store's `expiries` if it keeps them, and otherwise its `exists`.
Ask = Callable[[list[str]], Sequence[int | Outcome]]


def time_digits(erased_ms: int) -> str:
    return f"{erased_ms:0{NUM_DIGITS}x}"


def mark_keys(salt_tag: str, erased_ms: int, *, keeps_expiry: bool) -> list[str]:
    """To be put one after the other, so that a reader never finds part of a time."""
    if keeps_expiry:
        return [expiring_key(PREFIX + salt_tag, erased_ms + MARK_LIFE_MS)]
    digits = time_digits(erased_ms)
    return [_digits_key(salt_tag, digits[:length]) for length in range(NUM_DIGITS, -1, -1)]


def salt_tag_of_mark(key: str) -> str:
    return key.removeprefix(PREFIX).partition("-")[0]


def read_marks(salt_tags: Sequence[str], ask: Ask, *, keeps_expiry: bool) -> list[int | None]:
    """When each salt was last erased: 0 for never, and None if the store did not answer."""
    keys = [PREFIX + tag if keeps_expiry else _digits_key(tag, "") for tag in salt_tags]
    times: list[int | None] = []
    for tag, answer in zip(salt_tags, ask(keys), strict=True):
        if isinstance(answer, int):
            times.append(max(0, answer - MARK_LIFE_MS))
        elif answer is Outcome.ABSENT:
            times.append(0)
        else:
            times.append(_follow_digits(tag, ask) if answer in ANSWERS else None)
    return times


def _follow_digits(salt_tag: str, ask: Ask) -> int | None:
    digits = ""
    while len(digits) < NUM_DIGITS:
        answers = ask([_digits_key(salt_tag, digits + digit) for digit in _DIGITS])
        if not ANSWERS.issuperset(answers):
            return None
        found = [d for d, said in zip(_DIGITS, answers, strict=True) if said is not Outcome.ABSENT]
        digits += max(found, default="0")  # if a key is lost, all readers still agree
    return max(1, int(digits, 16))


def _digits_key(salt_tag: str, digits: str) -> str:
    return f"{PREFIX}{salt_tag}-at{digits}"
