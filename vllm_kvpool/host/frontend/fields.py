"""The names and values of the pool's request fields. docs/request-fields.md describes each.

A value that makes no sense is read as `BAD`. That fails no request but one for an operation, which
has no other purpose.
"""

import math
import re
from collections.abc import Callable, Iterable
from typing import Any

from vllm_kvpool.telemetry.metrics import RequestField

STORE: RequestField = "kvpool_store"
TTL: RequestField = "kvpool_ttl_s"
PIN: RequestField = "kvpool_pin_s"
EXPLAIN: RequestField = "kvpool_explain"
OPERATION: RequestField = "kvpool_op"
FROM_TOKEN: RequestField = "kvpool_from_token"
UNKNOWN: RequestField = "unknown"  # stands for every near miss of a name
ARRIVED = "kvpool_arrived_ms"  # a prefiller's to set. A forged one can only make limits stricter
HINT = "kvpool"  # a prefiller's too
PARAMS = "kv_transfer_params"
BAD = "bad"
LOOKUP = "lookup"
FORGET = "forget"
MAX_SECONDS = 10 * 365 * 86400  # a longer time counts as this, as does a later token

_LOOKS_OURS = re.compile(r"[\W_]*kv[\W_]?pool", re.IGNORECASE)

Values = dict[RequestField, bool | float | str]
Place = tuple[str, Iterable[tuple[Any, Any]]]
"""The name of an object in a request, and that object's names and values."""


def places_in(extra_args: object, params: object) -> list[Place]:
    """Where an engine request has fields: its `vllm_xargs` and its `kv_transfer_params`."""
    places = (("vllm_xargs", extra_args), (PARAMS, params))
    return [(where, given.items()) for where, given in places if isinstance(given, dict)]


def read_values(places: Iterable[Place], known: Values | None = None) -> Values:
    """The value of each field in `places` and `known`. Of several, the strictest counts."""
    values = dict(known or {})
    for where, items in places:
        for name, given in items:
            if name in _READERS:
                if given is not None:
                    values[name] = _stricter(name, values.get(name), _READERS[name](given))
            elif _is_near_miss(name, where):
                values[UNKNOWN] = BAD
    return values


def why_refused(values: Values, *, has_salt: bool, shows_hits: bool) -> str | None:
    """For a request that asks for an operation, and may not have it."""
    operation = values.get(OPERATION)
    if operation == BAD:
        return f'{OPERATION} must be "{LOOKUP}" or "{FORGET}".'
    if FROM_TOKEN in values and operation != FORGET:
        return f'{FROM_TOKEN} goes only with "{OPERATION}": "{FORGET}".'
    if values.get(FROM_TOKEN) == BAD:
        return f"{FROM_TOKEN} must be a whole number of tokens, from 0."
    if operation == FORGET and not has_salt:
        return (
            f"{FORGET} needs the cache_salt that the prompt was sent with, so that a client "
            "removes only its own. For unsalted prompts, use `kvpool clear`."
        )
    if operation == LOOKUP and not (has_salt or shows_hits):
        return (
            f"{LOOKUP} would confirm a guess at another client's prompt. Give a cache_salt, or "
            "start the server with --enable-prompt-tokens-details."
        )
    return None


def _is_near_miss(name: object, where: str) -> bool:
    if not isinstance(name, str) or not _LOOKS_OURS.match(name):
        return False
    return not (where == PARAMS and name in (HINT, ARRIVED))


def _stricter(name: RequestField, earlier: Any, value: Any) -> Any:
    if value is None or earlier == BAD:
        return BAD
    if earlier is None or earlier == value:
        return value
    if name == OPERATION:
        return BAD
    return max(earlier, value) if name == EXPLAIN else min(earlier, value)


def _flag(value: object) -> bool | None:
    """`vllm_xargs` turns true and false into 1 and 0."""
    if value in (True, "true"):
        return True
    return False if value in (False, "false", "0") else None


def _wish_to_explain(value: object) -> bool | None:
    """A router passes a prefiller's explanation on to the decoder, in place of the client's 1."""
    return True if value == "1" or isinstance(value, dict) else _flag(value)


def _amount(value: object) -> float | None:
    if isinstance(value, bool) or not isinstance(value, int | float | str):
        return None
    try:
        seconds = float(value)
    except (ValueError, OverflowError):
        return None
    return min(seconds, MAX_SECONDS) if 0 <= seconds < math.inf else None


def _operation(value: object) -> str | None:
    return value if isinstance(value, str) and value in (LOOKUP, FORGET) else None


def _token_index(value: object) -> int | None:
    number = _amount(value)
    return int(number) if number is not None and number == int(number) else None


_READERS: dict[RequestField, Callable[[object], bool | float | str | None]] = {
    STORE: _flag,
    TTL: _amount,
    PIN: _amount,
    EXPLAIN: _wish_to_explain,
    OPERATION: _operation,
    FROM_TOKEN: _token_index,
}
