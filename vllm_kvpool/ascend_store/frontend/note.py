"""What the check tells the scheduler side of a request."""

from typing import Any

import msgspec

from vllm_kvpool.ascend_store.frontend.fields import Values

# The trace headers are the one free field that sampling and pooling requests both have. No client
# can write this one, and no worker sees it.
_HEADER = "kvpool"


class Note(msgspec.Struct, frozen=True, array_like=True):
    """vLLM repeats it with each of the request's outputs, so it is short."""

    arrived_s: float  # when the server received the client's request
    values: Values = {}  # the privacy fields anywhere in its body
    named_media: tuple[int, ...] = ()  # the indexes of the items that vLLM did not hash
    shows_hits: bool = False  # the client may learn how much of its prompt was cached
    is_complete: bool = True  # false if the body may have had fields that nobody has read


def read_note(request: Any) -> Note | None:
    text = (request.trace_headers or {}).get(_HEADER)
    try:
        return msgspec.json.decode(text, type=Note) if text else None
    except msgspec.MsgspecError:
        return None


def attach_note(request: Any, note: Note) -> None:
    text = msgspec.json.encode(note).decode()
    request.trace_headers = {**(request.trace_headers or {}), _HEADER: text}
