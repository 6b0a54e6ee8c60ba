"""What the connector changes in the scheduler that built it, whatever that scheduler's class.

Each patch replaces a method of that one object, so no other engine in the process is touched.
"""

import functools
import inspect
from collections.abc import Callable
from typing import Any, NamedTuple, Protocol

from vllm_kvpool.ascend_store.engine.versions import Request, class_names


class Parents(NamedTuple):
    """The objects of vLLM that built a connector."""

    scheduler: Any  # None on a worker
    outer_transfer_config: Any  # MultiConnector's `KVTransferConfig`; None if there is none
    in_process_client: Any  # None unless the engine core runs on its caller's thread
    engine_core: Any = None  # None for a scheduler that is built on its own


class Gate(Protocol):
    """What `gate_first_allocations` asks of the admission window."""

    def has_admitted(self) -> bool: ...

    def slots_are_promised(self) -> bool: ...
    def num_reserved_blocks(self, request: Request, num_tokens: int, *, is_load: bool) -> int: ...
    def on_allocation(self, request: Request, *, is_load: bool, succeeded: bool) -> None: ...


def find_parents() -> Parents:
    """vLLM gives a connector no reference to the objects that build it, so find them on the call
    stack. Works only during the connector's `__init__`."""
    multi_connector = _under_construction("MultiConnector")
    return Parents(
        scheduler=_under_construction("Scheduler"),
        outer_transfer_config=multi_connector and multi_connector._kv_transfer_config,
        in_process_client=_under_construction("InprocClient"),
        engine_core=_under_construction("EngineCore"),
    )


def _under_construction(class_name: str) -> Any:
    frame = inspect.currentframe()
    while frame := frame and frame.f_back:
        if frame.f_code.co_name == "__init__":
            owner = frame.f_locals.get("self")
            if class_name in class_names(type(owner)).split():
                return owner
    return None


def gate_first_allocations(scheduler: Any, gate: Gate) -> None:
    """Make each waiting request's first allocation leave the blocks free that `gate` reserves.

    vllm-ascend's schedulers are copies of vLLM's from various times, and differ in what they
    reserve for loads. All of them get blocks from this one method.
    """
    allocate = scheduler.kv_cache_manager.allocate_slots
    signature = inspect.signature(allocate)

    @functools.wraps(allocate)  # the gate of a second pool reads the signature too
    def allocate_through_gate(request: Request, *args: Any, **kwargs: Any) -> Any:
        if request.num_computed_tokens:
            return allocate(request, *args, **kwargs)
        call = signature.bind(request, *args, **kwargs)
        call.apply_defaults()
        given = call.arguments
        is_load = given["delay_cache_blocks"]
        if is_load:
            # A load computes nothing. One scheduler passes the loaded tokens as new ones, and
            # others pass on the token that hosts.py made up.
            external = given["num_external_computed_tokens"] or given["num_new_tokens"]
            given.update(num_external_computed_tokens=external, num_new_tokens=0)
        num_tokens = (
            given["num_new_computed_tokens"]
            + given["num_external_computed_tokens"]
            + given["num_new_tokens"]
        )
        num_reserved = gate.num_reserved_blocks(request, num_tokens, is_load=is_load)
        # vLLM still reserves for a request whose load has failed, which may wait behind this one.
        hosts_reserve = given["reserved_blocks"] if gate.has_admitted() else 0
        given["reserved_blocks"] = max(hosts_reserve, num_reserved)
        blocks = None if gate.slots_are_promised() else allocate(*call.args, **call.kwargs)
        gate.on_allocation(request, is_load=is_load, succeeded=blocks is not None)
        return blocks

    scheduler.kv_cache_manager.allocate_slots = allocate_through_gate


def delay_reused_request_ids(scheduler: Any) -> None:
    """Queue a request whose id an aborted request still has, once that one's load has ended.

    vLLM keeps an aborted request until then, and dies on a second one with its id. Clients can
    repeat an id where VLLM_DISABLE_REQUEST_ID_RANDOMIZATION is set.
    """
    add_request = scheduler.add_request
    finish_requests = scheduler.finish_requests
    free_blocks = scheduler._free_blocks
    delayed: dict[str, Request] = {}

    def add_or_delay(request: Request) -> None:
        earlier = scheduler.requests.get(request.request_id)
        if earlier is not None and earlier.is_finished():
            delayed[request.request_id] = request
        else:
            add_request(request)

    def finish_delayed_too(request_ids: Any, *args: Any, **kwargs: Any) -> Any:
        # None means all that the scheduler knows, whose clients it then tells.
        if delayed and request_ids is not None:
            request_ids = [request_ids] if isinstance(request_ids, str) else list(request_ids)
            for request_id in request_ids:
                delayed.pop(request_id, None)
        return finish_requests(request_ids, *args, **kwargs)

    def free_and_add_delayed(request: Request, *args: Any, **kwargs: Any) -> None:
        free_blocks(request, *args, **kwargs)
        if successor := delayed.pop(request.request_id, None):
            add_request(successor)

    scheduler.add_request = add_or_delay
    scheduler.finish_requests = finish_delayed_too
    scheduler._free_blocks = free_and_add_delayed


def free_loaded_requests_on_reset(scheduler: Any, awaits_first_run: Callable[[str], bool]) -> None:
    """Make a request that has loaded, but has not yet run, start over at a pause.

    A pause preempts the running requests and then raises if any block is in use. On vLLM 0.23
    that error ends the engine.
    """
    reset = scheduler.reset_prefix_cache

    def free_and_reset(reset_running_requests: bool = False, reset_connector: bool = False) -> Any:
        if reset_running_requests:
            for request_id, request in scheduler.requests.items():
                if awaits_first_run(request_id):
                    _free_if_loaded(scheduler, request)
        return reset(reset_running_requests, reset_connector)

    scheduler.reset_prefix_cache = free_and_reset
    if hasattr(scheduler, "kv_holding_waiting"):
        _end_pauses_without_loaders(scheduler, awaits_first_run)


def end_steps_on_boundaries(scheduler: Any, alignment: int) -> None:
    """Make a prefill step that would pass a boundary end there, so that it leaves a state to save.

    vLLM ends steps on the state's own blocks. Under DCP, only few of those are boundaries.
    """
    split = scheduler._mamba_block_aligned_split

    def split_at_boundary(request: Request, num_new_tokens: int, *hits: int) -> int:
        start = request.num_computed_tokens + sum(hits[:2])  # local and external
        end: int = start + split(request, num_new_tokens, *hits)
        last_boundary = min(end, request.num_prompt_tokens - 1) // alignment * alignment
        return (last_boundary if last_boundary > start else end) - start

    scheduler._mamba_block_aligned_split = split_at_boundary


def call_before_reset(scheduler: Any, free_blocks: Callable[[], None]) -> None:
    """vLLM tells a connector of a reset only after it has found every block free."""
    reset = scheduler.reset_prefix_cache

    def free_and_reset(*args: Any, **kwargs: Any) -> Any:
        free_blocks()
        return reset(*args, **kwargs)

    scheduler.reset_prefix_cache = free_and_reset


def add_to_replies(scheduler: Any, more_params: Callable[[Request], dict[str, Any]]) -> None:
    """Add to the `kv_transfer_params` of a finished request's reply.

    A connector cannot return them itself: beside another that does, `MultiConnector` may raise.
    """
    if (finish := getattr(scheduler, "_connector_finished", None)) is None:
        return  # a release that renames it still serves

    def finish_with_more(request: Request, *args: Any, **kwargs: Any) -> Any:
        more = more_params(request)
        delays_free, params = finish(request, *args, **kwargs)
        return delays_free, {**(params or {}), **more} if more else params

    scheduler._connector_finished = finish_with_more


def _end_pauses_without_loaders(scheduler: Any, awaits_first_run: Callable[[str], bool]) -> None:
    """From vLLM 0.32, a pause of new requests waits for those that have loaded to run. Some of
    vllm-ascend's schedulers never run them in a pause."""
    count_unfinished = scheduler.get_num_unfinished_requests

    def count_without_loaders() -> int:
        count: int = count_unfinished()
        if scheduler.pause_state.name == "PAUSED_NEW":
            count -= sum(awaits_first_run(r.request_id) for r in scheduler.kv_holding_waiting)
        return count

    scheduler.get_num_unfinished_requests = count_without_loaders


def _free_if_loaded(scheduler: Any, request: Any) -> None:
    just_loaded = request.request_id in scheduler.finished_recving_kv_req_ids
    if not just_loaded and request.status.name not in ("WAITING", "PREEMPTED"):
        return
    scheduler.kv_cache_manager.free(request)
    scheduler._inflight_prefills.discard(request)
    request.num_computed_tokens = 0
    if just_loaded:
        scheduler.failed_recving_kv_req_ids.add(request.request_id)
