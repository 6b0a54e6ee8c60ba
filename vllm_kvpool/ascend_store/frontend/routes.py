"""Opens a `Call` for each request of a client, and reads its body as vLLM parses it.

No route is named here, and no body is parsed twice. A route that gets at its body in another way
leaves its call unread, and so saves nothing.
"""

import functools
import re
import sys
import time
from typing import Any

import fastapi
from vllm.exceptions import VLLMValidationError

from vllm_kvpool.ascend_store.frontend.calls import Call, Items, current_call
from vllm_kvpool.ascend_store.frontend.nesting import too_deep

_SCOPE_KEY = "kvpool.call"
_FORM_MEMBER = re.compile(r"\w+\[(.+?)\].*")  # the OpenAI client sends vllm_xargs[kvpool_store]
# The last one wraps /invocations.
_VLLM_PACKAGES = ("vllm.", "vllm_ascend.", "model_hosting_container_standards.")
_BATCH_MODULES = (
    "vllm.entrypoints.launchers.run_batch",
    "vllm.entrypoints.openai.run_batch",  # in older releases
    "__main__",  # either of them, under `python -m`
)


class RefusalError(fastapi.HTTPException, VLLMValidationError, ValueError):
    """`AsyncLLM` lets only vLLM's own errors through, and any FastAPI app answers this with 400."""

    def __init__(self, message: str) -> None:
        fastapi.HTTPException.__init__(self, 400, message)
        VLLMValidationError.__init__(self, message)


@functools.cache
def watch_routes() -> None:
    _watch_apps()
    _watch_bodies()
    for module in filter(None, map(sys.modules.get, _BATCH_MODULES)):
        if {"BatchRequestInput", "run_request"} <= vars(module).keys():
            _watch_batches(module)
    if offline := sys.modules.get("vllm.entrypoints.llm"):
        _watch_offline_beams(offline.LLM)


def _watch_apps() -> None:
    app_class: Any = fastapi.FastAPI
    serve = app_class.__call__

    async def serve_as_call(app: Any, scope: Any, receive: Any, send: Any) -> Any:
        if scope["type"] == "lifespan" or _SCOPE_KEY in scope:  # or an app within an app
            return await serve(app, scope, receive, send)
        flags = getattr(app.state, "args", None)
        call = scope[_SCOPE_KEY] = Call(
            shows_hits=getattr(flags, "enable_prompt_tokens_details", False),
            is_read=scope.get("method") == "GET",
            is_vllms=False,  # until its route is known
        )
        with call.being_served():
            return await serve(app, scope, receive, send)

    app_class.__call__ = serve_as_call


def _watch_bodies() -> None:
    request_class: Any = fastapi.Request
    parse_json, parse_form = request_class.json, request_class._get_form

    def read(request: Any, body: Items) -> None:
        """Each middleware has a request object of its own. The last body is the route's."""
        if (call := request.scope.get(_SCOPE_KEY)) and "_kvpool_is_read" not in vars(request):
            route = request.scope.get("endpoint")  # a middleware has none yet
            call.route = getattr(route, "__code__", None)
            call.is_vllms = str(getattr(route, "__module__", "")).startswith(_VLLM_PACKAGES)
            call.read(body)
            if call.refusal and call.is_vllms:  # any other route may never use an engine
                raise RefusalError(call.refusal)
            request._kvpool_is_read = True

    async def parse_and_read_json(request: Any) -> Any:
        try:
            body = await parse_json(request)
        except RecursionError:
            raise RefusalError(too_deep("The body")) from None  # no route could serve it
        if isinstance(body, dict):
            read(request, list(body.items()))
        return body

    async def parse_and_read_form(request: Any, **limits: Any) -> Any:
        form = await parse_form(request, **limits)
        if items := form.multi_items():  # any other kind of body gives an empty form
            read(request, [(_FORM_MEMBER.sub(r"\1", name[:256]), value) for name, value in items])
        return form

    request_class.json = parse_and_read_json
    request_class._get_form = parse_and_read_form


def _watch_batches(module: Any) -> None:
    """`vllm run-batch` calls the routes' handlers with no server. Its file arrives as a whole."""
    run_request = module.run_request
    first_line_s = functools.cache(time.time)

    def run_as_call(handle: Any, line: Any, *args: Any, **kwargs: Any) -> Any:
        call = Call(shows_hits=True, arrived_s=first_line_s())

        async def read_and_handle(body: Any) -> Any:
            call.read(list(body))  # a model's items include those that it does not know
            if call.refusal:
                raise ValueError(call.refusal)
            with call.being_served():
                return await handle(body)

        return run_request(read_and_handle, line, *args, **kwargs)

    module.run_request = run_as_call


def _watch_offline_beams(llm_class: Any) -> None:
    """`LLM.beam_search` takes no fields, but all of its steps arrive with the first."""
    search = llm_class.beam_search

    @functools.wraps(search)
    def search_as_call(*args: Any, **kwargs: Any) -> Any:
        with current_call(is_offline=True).being_served():
            return search(*args, **kwargs)

    llm_class.beam_search = search_as_call
