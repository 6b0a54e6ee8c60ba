"""Gives each engine request a `Note`, which tells the scheduler side what its client asked."""

from typing import Any

from vllm_kvpool.host.frontend import fields, media, routes
from vllm_kvpool.host.frontend.calls import Call, current_call
from vllm_kvpool.host.frontend.nesting import check_nesting
from vllm_kvpool.host.frontend.note import Note, attach_note
from vllm_kvpool.host.patches.installer import Inner, install

_DROPPED = (
    f"{fields.OPERATION} works only in vllm_xargs, on a route that passes those on. Put it there, "
    "and use /v1/completions or /v1/chat/completions, with no beam search."
)


def check_requests(processor: Any, *, is_offline: bool) -> None:
    install({"InputProcessor": processor}, CheckRequests(is_offline=is_offline))
    media.mark_hashed_media(processor.renderer, processor.vllm_config)
    routes.watch_routes()


class CheckRequests:
    """Every request gets its id from the processor, as the last step before the engine core."""

    def __init__(self, *, is_offline: bool) -> None:
        self._is_offline = is_offline

    def assign_request_id(self, inner: Inner, request: Any, *args: Any, **kwargs: Any) -> Any:
        _check(request, current_call(is_offline=self._is_offline))
        return inner(request, *args, **kwargs)


def _check(request: Any, call: Call) -> None:
    if call.refusal:
        raise routes.RefusalError(call.refusal)
    check_nesting(_free_form_values(request))
    request.cache_salt = request.cache_salt or call.salt or None
    _check_operation(request, call)
    features = request.mm_features or ()
    named = tuple(index for index, item in enumerate(features) if not media.is_hashed(item))
    attach_note(request, Note(call.arrived_s, call.values, named, call.shows_hits, call.is_read))


def _check_operation(request: Any, call: Call) -> None:
    extra_args = getattr(request.sampling_params, "extra_args", None) or {}
    values = fields.read_values(fields.places_in(extra_args, extra_args.get(fields.PARAMS)))
    if call.asks_operation and call.is_vllms and fields.OPERATION not in values:
        raise routes.RefusalError(_DROPPED)  # or its client would take a 200 for a removal
    has_salt = bool(request.cache_salt)
    if refusal := fields.why_refused(values, has_salt=has_salt, shows_hits=call.shows_hits):
        raise routes.RefusalError(refusal)


def _free_form_values(request: Any) -> list[tuple[Any, Any]]:
    """For a request that came with no body, or whose route has parsed a text in it."""
    if (sampling := request.sampling_params) is None:
        return list((request.pooling_params.extra_kwargs or {}).items())
    schema = sampling.structured_outputs and sampling.structured_outputs.json
    return [*(sampling.extra_args or {}).items(), ("structured_outputs", schema)]
