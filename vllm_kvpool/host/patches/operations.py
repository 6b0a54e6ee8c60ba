"""Ends a request that has `kvpool_op` as it arrives, and answers it once that is done."""

from typing import Any, Protocol

from vllm.v1.engine import EngineCoreEventType, EngineCoreOutput, FinishReason
from vllm.v1.request import RequestStatus

from vllm_kvpool.host.facts import Request
from vllm_kvpool.host.patches.installer import Inner
from vllm_kvpool.host.patches.replies import HoldReplies, Replies


class Operations(Replies, Protocol):
    def start(self, request: Request) -> bool: ...


class AnswerOperations(HoldReplies):
    """vLLM gives a connector no way to answer a request. To the scheduler and to any other
    connector this one is aborted at once, as with vLLM's own `abort_immediately`."""

    def __init__(self, scheduler: Any, operations: Operations) -> None:
        super().__init__(operations)
        self._scheduler = scheduler
        self._operations = operations

    def add_request(self, inner: Inner, request: Any) -> None:
        is_operation = self._operations.start(request)
        inner(request)
        if is_operation and not request.is_finished():  # as it is if the engine has a second pool
            self._scheduler.finish_requests(request.request_id, RequestStatus.FINISHED_ABORTED)
            request.record_event(EngineCoreEventType.SCHEDULED)  # vLLM's metrics count from it
            output = EngineCoreOutput(
                request.request_id,
                [],
                finish_reason=FinishReason.STOP,
                events=request.take_events(),
            )
            self._held[request.request_id] = request.client_index, output
