"""What is known of the client's request that is being served.

One call may lead to many engine requests: one for each prompt, each turn and each step of each
beam. vLLM makes them all in tasks that inherit the call's context.
"""

import contextlib
import json
import time
from collections.abc import Iterator, Sequence
from contextvars import ContextVar
from dataclasses import dataclass, field
from typing import Any

from vllm_kvpool.ascend_store.frontend import fields
from vllm_kvpool.ascend_store.frontend.nesting import check_nesting, too_deep

Items = Sequence[tuple[str, Any]]

# The objects in which a client may put a field. `extra_body` is the OpenAI client's own argument.
_PLACES = frozenset(("vllm_xargs", fields.PARAMS, "sampling_params", "extra_args", "extra_body"))
# A gateway may remove the other fields from where vLLM reads them, so they get no second way in.
_PRIVACY_FIELDS = (fields.STORE, fields.TTL, fields.UNKNOWN)


@dataclass(slots=True, eq=False)
class Call:
    shows_hits: bool  # its client may learn how much of a prompt was cached
    is_read: bool = True  # false while it has a body that may hold fields
    arrived_s: float = field(default_factory=time.time)
    values: fields.Values = field(default_factory=dict)
    salt: str | None = None

    def read(self, body: Items) -> None:
        """Note what the body asks. Raises `ValueError` if it is to be refused."""
        check_nesting(body)
        places = list(_places("", body))
        values = fields.read_values(places)
        self.values = {name: values[name] for name in _PRIVACY_FIELDS if name in values}
        self.salt = None
        for _, items in places:
            for name, salt in items:
                if name == "cache_salt" and not isinstance(salt, str | None):
                    raise ValueError("cache_salt is not text. Give a long random string.")
                if name == "cache_salt":
                    self.salt = self.salt or salt
        self.is_read = True

    @contextlib.contextmanager
    def being_served(self) -> Iterator[None]:
        if _CURRENT.get() is self:
            yield
            return
        token = _CURRENT.set(self)
        _OPEN.add(self)
        try:
            yield
        finally:
            _OPEN.discard(self)
            _CURRENT.reset(token)


_CURRENT: ContextVar[Call | None] = ContextVar("kvpool_call", default=None)
_OPEN: set[Call] = set()


def current_call(*, is_offline: bool) -> Call:
    """The call that this task serves, or else a new one, of code that uses the engine directly.

    That code could be a route's helper that has lost its context, so it is not trusted while any
    call asks for privacy.
    """
    return _CURRENT.get() or Call(
        shows_hits=is_offline, is_read=not any(call.values or call.salt for call in list(_OPEN))
    )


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
