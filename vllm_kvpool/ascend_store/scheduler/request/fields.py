"""What a client asks of the pool for one request, and how much of that the engine grants."""

from typing import Any, NamedTuple
from weakref import WeakKeyDictionary

from vllm_kvpool import runtime
from vllm_kvpool.format.keys import salt_tag
from vllm_kvpool.host.facts import Request
from vllm_kvpool.host.frontend.fields import (
    ARRIVED,
    BAD,
    EXPLAIN,
    FROM_TOKEN,
    OPERATION,
    PIN,
    STORE,
    TTL,
    UNKNOWN,
    Values,
    places_in,
    read_values,
    why_refused,
)
from vllm_kvpool.host.frontend.media import ClaimedHashes
from vllm_kvpool.host.frontend.note import Note, take_note
from vllm_kvpool.logs import ThrottledWarnings
from vllm_kvpool.settings import Settings
from vllm_kvpool.store.retention.terms import Retention
from vllm_kvpool.telemetry.metrics import Metric, Recorder

_UNCHECKED = (
    "kvpool: a request is not saved, since the pool could not read its body, which may have asked "
    "for privacy. Serve with vLLM's Python API server, and keep kvpool in VLLM_PLUGINS if you set "
    'that. Or have clients send "vllm_xargs": {"kvpool_store": true}.'
)
_UNSALTED_POOLING = (
    "kvpool: a pooling request with no cache_salt is not saved, since a router may have dropped "
    "its salt. If all clients of this engine may share KV, set the option namespace."
)


class Fields(NamedTuple):
    may_store: bool = True
    ttl_s: float | None = None
    pin_s: float | None = None
    explains: bool = False
    operation: str | None = None  # BAD for one that is refused
    from_token: int = 0

    def for_decoder(self) -> dict[str, Any]:
        """What a prefiller's reply repeats, since it replaces the client's `kv_transfer_params`."""
        values: dict[str, Any] = {TTL: self.ttl_s, PIN: self.pin_s}
        values[STORE] = None if self.may_store else False
        return {name: value for name, value in values.items() if value is not None}


class Terms(NamedTuple):
    """On which the pool serves one request."""

    fields: Fields
    retention: Retention
    named_media: frozenset[int]  # the indexes of the items whose identifier may not be their hash


class Intake:
    """Reads each new request, with the note that the check in the frontend gave it."""

    def __init__(self, settings: Settings, recorder: Recorder, *, has_frontend: bool) -> None:
        """With no frontend, the caller builds vLLM's `Request` itself, so nothing is lost."""
        self._settings = settings
        self._recorder = recorder
        self._has_frontend = has_frontend
        self._claimed = ClaimedHashes()  # through any of the engine's API servers
        self._warnings = ThrottledWarnings()
        self._terms: WeakKeyDictionary[Request, Terms] = WeakKeyDictionary()

    def read(self, request: Request) -> Terms:
        """A request is counted once, although it is read again after a change of weights."""
        if request not in self._terms:
            note = take_note(request) or self._in_place_of_note(request)
            fields = self._fields(request, note)
            retention = self._retention(request, fields, _arrival_ms(request, note))
            self._terms[request] = Terms(fields, retention, self._named_media(request, note))
        return self._terms[request]

    def _in_place_of_note(self, request: Request) -> Note:
        if not self._has_frontend:
            return Note(request.arrival_time, shows_hits=True)
        all_media = tuple(range(len(request.mm_features)))
        return Note(request.arrival_time, named_media=all_media, is_complete=False)

    def _fields(self, request: Request, note: Note) -> Fields:
        """A bad value is counted, and gets the private reading."""
        xargs = getattr(request.sampling_params, "extra_args", None)
        values = read_values(places_in(xargs, request.kv_transfer_params), known=note.values)
        if why_refused(values, has_salt=bool(request.cache_salt), shows_hits=note.shows_hits):
            values[OPERATION] = BAD  # it has passed no check in a frontend
        operation = str(values[OPERATION]) if OPERATION in values else None
        if values.get(EXPLAIN) and not (request.cache_salt or note.shows_hits):
            values[EXPLAIN] = BAD  # it would confirm a guess at another client's prompt
        for name, value in values.items():
            if value == BAD:
                self._recorder.record(Metric.BAD_FIELDS, 1, name)
                values[name] = False
        forbids = bool(operation) or not all(
            values.get(name, True) for name in (STORE, TTL, UNKNOWN)
        )
        return Fields(
            may_store=not (forbids or self._may_have_lost_fields(request, note, values)),
            ttl_s=float(values[TTL]) if TTL in values else None,
            pin_s=float(values.get(PIN, 0)) or None,
            explains=bool(values.get(EXPLAIN)),
            operation=None if request.resumable else operation,
            from_token=int(values.get(FROM_TOKEN, 0)),
        )

    def _may_have_lost_fields(self, request: Request, note: Note, values: Values) -> bool:
        is_shared = not (request.cache_salt or self._settings.namespace)
        if request.pooling_params is not None and is_shared:
            warning = _UNSALTED_POOLING
        elif not (note.is_complete or values.get(STORE)):
            warning = _UNCHECKED
        else:
            return False
        if self._settings.saves and not request.resumable:  # the pool serves no such session
            self._warnings.warn(warning, warning)
            self._recorder.record(Metric.DROPPED_SAVES, 1, "unchecked")
        return True

    def _retention(self, request: Request, fields: Fields, arrived_ms: int) -> Retention:
        """The engine's `ttl_s` is both the default and the limit."""
        tag = salt_tag(request.cache_salt) if request.cache_salt else ""
        ttl_s = _least(fields.ttl_s, self._settings.ttl_s)
        pin_s = _least(fields.pin_s, ttl_s) if fields.pin_s and fields.may_store else None
        return Retention(
            tag, _after_ms(arrived_ms, ttl_s), _after_ms(arrived_ms, pin_s), arrived_ms=arrived_ms
        )

    def _named_media(self, request: Request, note: Note) -> frozenset[int]:
        names = [feature.mm_hash or feature.identifier for feature in request.mm_features]
        for index in note.named_media:
            self._claimed.add(names[index])
        claimed = (index for index, name in enumerate(names) if name in self._claimed)
        return frozenset((*note.named_media, *claimed))


def _arrival_ms(request: Request, note: Note) -> int:
    """When the request's first server received it. That is its prefiller, if it has had one."""
    arrived_ms = max(
        1, int(min(runtime.wall_ns() / 1e9, request.arrival_time, note.arrived_s) * 1000)
    )
    params = request.kv_transfer_params
    stated = params.get(ARRIVED) if isinstance(params, dict) else None
    return stated if type(stated) is int and 0 < stated < arrived_ms else arrived_ms


def _least(first: float | None, second: float | None) -> float | None:
    return min((value for value in (first, second) if value is not None), default=None)


def _after_ms(start_ms: int, seconds: float | None) -> int | None:
    return None if seconds is None else start_ms + int(seconds * 1000)
