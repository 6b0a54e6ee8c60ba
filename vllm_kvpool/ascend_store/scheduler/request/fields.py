"""Reads what a client asks of the pool for one request. docs/retention.md describes each field.

No value fails a request. One that makes no sense is counted, and gets the private reading.
"""

import math
from collections.abc import Callable
from typing import Any, NamedTuple

from vllm_kvpool.ascend_store.engine.versions import Request
from vllm_kvpool.format.keys import salt_tag
from vllm_kvpool.metrics import Metric, Recorder, RequestField
from vllm_kvpool.transfer.jobs import Retention

STORE: RequestField = "kvpool_store"
TTL: RequestField = "kvpool_ttl_s"
PIN: RequestField = "kvpool_pin_s"
EXPLAIN: RequestField = "kvpool_explain"
_NAMES = frozenset((STORE, TTL, PIN, EXPLAIN))
ARRIVED = "kvpool_arrived_ms"  # a prefiller's to set. A forged one can only make limits stricter
MAX_SECONDS = 10 * 365 * 86400  # a longer time counts as this


class Fields(NamedTuple):
    may_store: bool = True
    ttl_s: float | None = None
    pin_s: float | None = None
    explains: bool = False

    def for_decoder(self) -> dict[str, Any]:
        """What a prefiller's reply repeats, since it replaces the client's `kv_transfer_params`."""
        values: dict[str, Any] = {TTL: self.ttl_s, PIN: self.pin_s}
        values[STORE] = None if self.may_store else False
        return {name: value for name, value in values.items() if value is not None}

    def retention(self, request: Request, arrived_ns: int, max_ttl_s: float | None) -> Retention:
        """Times count from the request's arrival at its first engine. `max_ttl_s` is also the
        default."""
        prefilled_ms = _earlier_arrival_ms(request, arrived_ns // 1_000_000)
        start_ms = prefilled_ms or arrived_ns // 1_000_000
        tag = salt_tag(request.cache_salt) if request.cache_salt else ""
        ttl_s = _least(self.ttl_s, max_ttl_s)
        pin_s = _least(self.pin_s, ttl_s) if self.pin_s and self.may_store else None
        return Retention(
            tag, _after_ms(start_ms, ttl_s), _after_ms(start_ms, pin_s), arrived_ms=start_ms
        )


_DEFAULTS = Fields()


def read_fields(request: Request, recorder: Recorder) -> Fields:
    """From `vllm_xargs` and `kv_transfer_params`. Where both have a field, the stricter counts."""
    places = (getattr(request.sampling_params, "extra_args", None), request.kv_transfer_params)
    given = [place for place in places if isinstance(place, dict) and not _NAMES.isdisjoint(place)]
    if not given:
        return _DEFAULTS

    def read(name: RequestField, convert: Callable[[object], Any], private: object) -> list[Any]:
        values = [convert(place[name]) for place in given if place.get(name) is not None]
        if None in values:
            recorder.record(Metric.BAD_FIELDS, 1, name)
        return [private if value is None else value for value in values]

    ttl_s = min(read(TTL, _seconds, 0.0), default=None)
    return Fields(
        may_store=all(read(STORE, _flag, False)) and ttl_s != 0,
        ttl_s=ttl_s or None,
        pin_s=min(read(PIN, _seconds, 0.0), default=None) or None,
        explains=any(read(EXPLAIN, _wish_to_explain, False)),
    )


def _earlier_arrival_ms(request: Request, arrived_ms: int) -> int | None:
    params = request.kv_transfer_params
    stated = params.get(ARRIVED) if isinstance(params, dict) else None
    return stated if type(stated) is int and 0 < stated < arrived_ms else None


def _flag(value: object) -> bool | None:
    """`vllm_xargs` turns true and false into 1 and 0."""
    if value in (True, "true"):
        return True
    return False if value in (False, "false", "0") else None


def _wish_to_explain(value: object) -> bool | None:
    """A router passes a prefiller's explanation on to the decoder, in place of the client's 1."""
    return True if value == "1" or isinstance(value, dict) else _flag(value)


def _seconds(value: object) -> float | None:
    if isinstance(value, bool) or not isinstance(value, int | float | str):
        return None
    try:
        seconds = float(value)
    except (ValueError, OverflowError):
        return None
    return min(seconds, MAX_SECONDS) if 0 <= seconds < math.inf else None


def _least(first: float | None, second: float | None) -> float | None:
    return min(first, second) if first and second else first or second


def _after_ms(start_ms: int, seconds: float | None) -> int | None:
    return None if seconds is None else start_ms + int(seconds * 1000)
