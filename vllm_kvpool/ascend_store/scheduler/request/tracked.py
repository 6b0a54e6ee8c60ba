"""One request's state on the scheduler side."""

from dataclasses import dataclass
from enum import Enum, auto
from typing import Any, NamedTuple

from vllm_kvpool.ascend_store.scheduler.cursor import SaveCursor
from vllm_kvpool.ascend_store.scheduler.handoff import Legs
from vllm_kvpool.ascend_store.scheduler.lookup import Lookup
from vllm_kvpool.ascend_store.scheduler.request.explanation import Explanation, why_hit_ended
from vllm_kvpool.ascend_store.scheduler.request.fields import Fields
from vllm_kvpool.ascend_store.scheduler.request.identity import Identity
from vllm_kvpool.host.facts import Request
from vllm_kvpool.host.frontend.fields import ARRIVED
from vllm_kvpool.telemetry.metrics import Reason, Recorder


class Phase(Enum):
    """A request goes down this list, past LOADING if it has no hit, to one of the last two.

    A preemption takes it back to WAITING, and it can finish or be aborted in any phase. It saves
    as it goes while RUNNING. While RUNNING_UNVERIFIED, it saves only once it has finished.
    """

    WAITING = auto()  # it has no blocks: it is new, or vLLM has asked again after a preemption
    LOADING = auto()  # it got blocks for a load, which may have ended or failed, and has not run
    ADMITTED = auto()  # it has blocks to run, or for a sibling connector's load
    RUNNING = auto()  # its computed tokens have their KV, or get it in a step that is under way
    RUNNING_UNVERIFIED = auto()  # a sibling connector loaded it within a step, which can still fail


class LoadPlan(NamedTuple):
    """How much of a hit is worth loading."""

    max_end_token: int | None = None  # None for all of it. The rest is quicker to compute


@dataclass(slots=True)
class TrackedRequest:
    request: Request
    identity: Identity
    legs: Legs
    fields: Fields
    cursor: SaveCursor | None  # None if nothing of the request is to be saved
    arrived_at: float
    phase: Phase = Phase.WAITING
    lookup: Lookup | None = None  # only while WAITING
    num_local_tokens: int = 0  # the engine's own hit
    num_preemptions: int = 0  # the request's count when it last got blocks
    load_plan: LoadPlan | None = None  # from its lookup's first hit, for as long as that lookup
    waited_for_load: bool = False  # it was admitted after an asynchronous load, by any connector
    explanation: Explanation | None = None  # from when it first gets blocks

    @property
    def skips_part_of_hit(self) -> bool:
        """Whether that part is quicker to compute."""
        return self.load_plan is not None and self.load_plan.max_end_token is not None

    def stop_saving(self) -> None:
        """Nothing more of it is saved, whatever it goes on to compute."""
        self.cursor = None

    def go_on_from(self, before: "TrackedRequest") -> None:
        """Take over from the same request's state in the last epoch."""
        self.arrived_at = before.arrived_at
        self.identity.used_ns = before.identity.used_ns
        self.identity.retention = before.identity.retention
        self.explanation = before.explanation
        self.phase = before.phase
        self.num_preemptions = before.num_preemptions
        if self.request.num_computed_tokens:  # it has KV from the last epoch
            self.stop_saving()

    def for_decoder(self) -> dict[str, Any]:
        """What a prefiller's reply repeats. It replaces the client's own parameters on the way to
        the decoder, which may save too. Expiry and erasure count from the arrival here."""
        params, retention = self.fields.for_decoder(), self.identity.retention
        if retention.salt_tag or retention.expires_ms:
            params[ARRIVED] = retention.arrived_ms
        return params

    def explain(self, num_tokens_to_load: int, why_apart: Reason | None) -> None:
        """The request gets blocks, while it still has its lookup."""
        if self.explanation is None:
            reason: Reason = "cheaper_to_compute"
            if not self.skips_part_of_hit:
                end_token = self.num_local_tokens + num_tokens_to_load
                reason = why_hit_ended(self.lookup, end_token, why_apart)
            self.explanation = Explanation(self.num_local_tokens, num_tokens_to_load, reason)

    def final_explanation(self, recorder: Recorder) -> dict[str, Any]:
        """The request has finished, perhaps before it ran. Returns what goes in its reply."""
        if self.explanation is None:
            return {}
        if self.phase is Phase.LOADING and self.request.status.name == "FINISHED_ERROR":
            self.explanation.on_load_failed("store")  # vLLM ends it before the ranks' reports come
        self.explanation.finish(0, recorder)
        return self.explanation.tell(self.request.request_id) if self.fields.explains else {}
