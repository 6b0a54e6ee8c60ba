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

from vllm_kvpool.host.frontend.calls import Call, Items, current_call
from vllm_kvpool.host.frontend.nesting import too_deep
from vllm_kvpool.host.patches.installer import Inner, install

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
    install({"FastAPI": fastapi.FastAPI, "HttpRequest": fastapi.Request}, OpenCalls(), ReadBodies())
    for module in filter(None, map(sys.modules.get, _BATCH_MODULES)):
        if {"BatchRequestInput", "run_request"} <= vars(module).keys():
            install({"run_batch": module}, OpenBatchCalls())
    if offline := sys.modules.get("vllm.entrypoints.llm"):
        install({"LLM": offline.LLM}, OpenBeamCalls())


class OpenCalls:
    """Every request passes its app, also in a server that a user has built around the engine."""

    async def call(self, inner: Inner, app: Any, scope: Any, receive: Any, send: Any) -> Any:
        if scope["type"] == "lifespan" or _SCOPE_KEY in scope:  # or an app within an app
            return await inner(app, scope, receive, send)
        flags = getattr(app.state, "args", None)
        call = scope[_SCOPE_KEY] = Call(
            shows_hits=getattr(flags, "enable_prompt_tokens_details", False),
            is_read=scope.get("method") == "GET",
            is_vllms=False,  # until its route is known
        )
        with call.being_served():
            return await inner(app, scope, receive, send)


class ReadBodies:
    """vLLM drops the fields that a route does not know, so they are read as the body is parsed."""

    async def json(self, inner: Inner, request: Any) -> Any:
        try:
            body = await inner(request)
        except RecursionError:
            raise RefusalError(too_deep("The body")) from None  # no route could serve it
        if isinstance(body, dict):
            self._read(request, list(body.items()))
        return body

    async def get_form(self, inner: Inner, request: Any, **limits: Any) -> Any:
        form = await inner(request, **limits)
        if items := form.multi_items():  # any other kind of body gives an empty form
            named = [(_FORM_MEMBER.sub(r"\1", name[:256]), value) for name, value in items]
            self._read(request, named)
        return form

    def _read(self, request: Any, body: Items) -> None:
        """Each middleware has a request object of its own. The last body is the route's."""
        if (call := request.scope.get(_SCOPE_KEY)) and "_kvpool_is_read" not in vars(request):
            route = request.scope.get("endpoint")  # a middleware has none yet
            call.route = getattr(route, "__code__", None)
            call.is_vllms = str(getattr(route, "__module__", "")).startswith(_VLLM_PACKAGES)
            call.read(body)
            if call.refusal and call.is_vllms:  # any other route may never use an engine
                raise RefusalError(call.refusal)
            request._kvpool_is_read = True


class OpenBatchCalls:
    """`vllm run-batch` calls the routes' handlers with no server. Its file arrives as a whole."""

    def __init__(self) -> None:
        self._first_line_s = functools.cache(time.time)

    def run_request(self, inner: Inner, handle: Any, line: Any, *args: Any, **kwargs: Any) -> Any:
        call = Call(shows_hits=True, arrived_s=self._first_line_s())

        async def read_and_handle(body: Any) -> Any:
            call.read(list(body))  # a model's items include those that it does not know
            if call.refusal:
                raise ValueError(call.refusal)
            with call.being_served():
                return await handle(body)

        return inner(read_and_handle, line, *args, **kwargs)


class OpenBeamCalls:
    """`LLM.beam_search` takes no fields, but all of its steps arrive with the first."""

    def beam_search(self, inner: Inner, *args: Any, **kwargs: Any) -> Any:
        with current_call(is_offline=True).being_served():
            return inner(*args, **kwargs)
