"""What is known of the client's request that is being served.

One call may lead to many engine requests: one for each prompt, each turn and each step of each
beam. vLLM makes them all in tasks that inherit the call's context.
"""

import contextlib
import itertools
import json
import sys
import time
import traceback
from collections.abc import Iterator, Sequence
from contextvars import ContextVar
from dataclasses import dataclass, field
from types import CodeType
from typing import Any, ClassVar

from vllm_kvpool.host.frontend import fields
from vllm_kvpool.host.frontend.nesting import check_nesting, too_deep

Items = Sequence[tuple[str, Any]]

# The objects in which a client may put a field. `extra_body` is the OpenAI client's own argument.
_PLACES = frozenset(("vllm_xargs", fields.PARAMS, "sampling_params", "extra_args", "extra_body"))
# A gateway may remove the other fields from where vLLM reads them, so they get no second way in.
_PRIVACY_FIELDS = (fields.STORE, fields.TTL, fields.UNKNOWN)
_BACKGROUND = "_run_background_request"  # this task of /v1/responses outlives its call


@dataclass(slots=True, eq=False)
class Call:
    # A call to a user's route has asked for privacy. Its job may wait in a queue for any time.
    privacy_may_be_queued: ClassVar[bool] = False

    shows_hits: bool  # its client may learn how much of a prompt was cached
    is_read: bool = True  # false while it has a body that may hold fields
    is_vllms: bool = True  # vLLM's code serves it, and starts no task that serves other calls
    arrived_s: float = field(default_factory=time.time)
    values: fields.Values = field(default_factory=dict)
    salt: str | None = None
    asks_operation: bool = False  # anywhere in its body
    refusal: str | None = None  # why it must not reach an engine
    route: CodeType | None = None  # of the function that its body was parsed for
    _is_alone: bool = True  # no other call has been open beside it

    def read(self, body: Items) -> None:
        """Note what the body asks, or why it is to be refused."""
        try:
            check_nesting(body)
            places = list(_places("", body))
            self.salt = _salt(places)
        except ValueError as error:
            self.refusal = str(error)
            return
        values = fields.read_values(places)
        self.values = {name: values[name] for name in _PRIVACY_FIELDS if name in values}
        self.asks_operation = fields.OPERATION in values
        if self.asks_operation:  # which a user's route may drop, and then runs the prompt
            self.values[fields.STORE] = False
        self.is_read, self.refusal = True, None

    @property
    def may_be_private(self) -> bool:
        return bool(self.values or self.salt or self.refusal)

    def owns_current_task(self) -> bool:
        """A task that has the call's context could be a worker, which serves other clients too."""
        callers = (frame.f_code for frame, _ in traceback.walk_stack(sys._getframe()))
        if self in _OPEN:
            return self.is_vllms or self._is_alone or any(code is self.route for code in callers)
        return self.is_vllms and any(code.co_name.startswith(_BACKGROUND) for code in callers)

    @contextlib.contextmanager
    def being_served(self) -> Iterator[None]:
        if _CURRENT.get() is self:
            yield
            return
        token = _CURRENT.set(self)
        if others := list(itertools.islice(_OPEN, 1)):  # any more have met already
            self._is_alone = others[0]._is_alone = False
        _OPEN.add(self)
        try:
            yield
        finally:
            Call.privacy_may_be_queued |= self.may_be_private and not self.is_vllms
            _OPEN.discard(self)
            _CURRENT.reset(token)


_CURRENT: ContextVar[Call | None] = ContextVar("kvpool_call", default=None)
_OPEN: set[Call] = set()


def current_call(*, is_offline: bool) -> Call:
    """The call that this task serves, or else a new one, of code that uses the engine directly.

    That code could be working for any call, so it is not trusted if one may have been private.
    """
    inherited = _CURRENT.get()
    if inherited and inherited.owns_current_task():
        return inherited
    in_doubt = Call.privacy_may_be_queued or any(call.may_be_private for call in list(_OPEN))
    if inherited:
        in_doubt |= inherited.may_be_private or not inherited.is_read
    return Call(shows_hits=is_offline, is_read=not in_doubt)


def _salt(places: Sequence[tuple[str, Items]]) -> str | None:
    salts = [salt for _, items in places for name, salt in items if name == "cache_salt"]
    if not all(isinstance(salt, str | None) for salt in salts):
        raise ValueError("cache_salt is not text. Give a long random string.")
    return next(filter(None, salts), None)


def _places(where: str, items: Items) -> Iterator[tuple[str, Items]]:
    yield where, items
    for name, value in items:
        if name in _PLACES:
            if isinstance(value, str):  # as in a form
                value = _parse(name, value)
            if isinstance(value, dict):
                yield from _places(name, list(value.items()))


def _parse(name: str, text: str) -> object:
    try:
        value = json.loads(text)
    except RecursionError:
        raise ValueError(too_deep(name)) from None
    except ValueError:
        return None
    check_nesting([(name, value)])
    return value
