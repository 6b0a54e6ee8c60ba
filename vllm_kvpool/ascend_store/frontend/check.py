"""Gives each engine request a `Note`, which tells the scheduler side what its client asked."""

import functools
from typing import Any

from vllm.v1.engine.llm_engine import LLMEngine

from vllm_kvpool.ascend_store.frontend import media, routes
from vllm_kvpool.ascend_store.frontend.calls import Call, current_call
from vllm_kvpool.ascend_store.frontend.nesting import check_nesting
from vllm_kvpool.ascend_store.frontend.note import Note, attach_note


def check_requests(processor: Any, engine: object) -> None:
    """Every request gets its id from `processor`, as the last step before the engine core."""
    assign_request_id = processor.assign_request_id
    is_offline = isinstance(engine, LLMEngine)

    @functools.wraps(assign_request_id)
    def check_and_assign(request: Any, *args: Any, **kwargs: Any) -> Any:
        _check(request, current_call(is_offline=is_offline))
        return assign_request_id(request, *args, **kwargs)

    processor.assign_request_id = check_and_assign
    media.mark_hashed_media(processor.renderer, processor.vllm_config)
    routes.watch_routes()


def _check(request: Any, call: Call) -> None:
    if call.refusal:
        raise routes.RefusalError(call.refusal)
    check_nesting(_free_form_values(request))
    request.cache_salt = request.cache_salt or call.salt or None
    features = request.mm_features or ()
    named = tuple(index for index, item in enumerate(features) if not media.is_hashed(item))
    attach_note(request, Note(call.arrived_s, call.values, named, call.shows_hits, call.is_read))


def _free_form_values(request: Any) -> list[tuple[Any, Any]]:
    """For a request that came with no body, or whose route has parsed a text in it."""
    if (sampling := request.sampling_params) is None:
        return list((request.pooling_params.extra_kwargs or {}).items())
    schema = sampling.structured_outputs and sampling.structured_outputs.json
    return [*(sampling.extra_args or {}).items(), ("structured_outputs", schema)]
