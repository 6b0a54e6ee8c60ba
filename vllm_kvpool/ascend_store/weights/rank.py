"""Tells the scheduler side which weights a rank has."""

import functools
import inspect
import logging
import secrets
import time
from collections.abc import Callable, Iterator
from typing import Any, Literal

from vllm_kvpool.ascend_store.engine import fingerprint
from vllm_kvpool.ascend_store.engine.versions import class_names
from vllm_kvpool.ascend_store.messages import FIRST_CHECK, Report, Weights, WeightsCheck
from vllm_kvpool.ascend_store.weights import live
from vllm_kvpool.ascend_store.weights.peers import Peers
from vllm_kvpool.config import Settings
from vllm_kvpool.memory.device import Device

logger = logging.getLogger("vllm.kvpool")

# How long a step works on a check. An empty step holds up only a request that has yet to arrive.
BUSY_STEP_S = 0.01
EMPTY_STEP_S = 0.05
POLL_S = 0.005
MAX_PEER_WAIT_S = 600.0

_Progress = Literal["working", "waiting"]


class RankWeights:
    """Works only on the model's thread and within a step, when nothing else writes or unmaps the
    weights. So a check takes many steps, each of which does a little of it."""

    def __init__(self, vllm_config: Any, settings: Settings, device: Device, rank: int) -> None:
        self._vllm_config = vllm_config
        self._settings = settings
        self._device = device
        self._rank = rank
        self._worker = find_worker()
        self._checkpoint = fingerprint.weight_parts(vllm_config)
        self._digest_as_loaded = ""
        self._check: WeightsCheck | None = None  # the latest that was asked for
        self._answering: Iterator[Weights | _Progress] | None = None  # until its answer
        self._are_asleep = False
        self.were_written = False  # since that check began, and unknown to the scheduler side

    def start(self, report: Report) -> None:
        """After the warm-up, and before anybody can write to the weights. As a rule, the first
        check is answered at once, in `report`."""
        self._digest_as_loaded = next(filter(None, self._digest()))
        if self._worker and self._settings.on_reset == "isolate":
            self._watch_worker()
        if self._settings.hands_off:  # no other engine could take its first requests' KV
            self._checkpoint.result()
        self.begin_step(FIRST_CHECK)
        self.work(report, runs_model=True)

    def begin_step(self, check: WeightsCheck | None) -> None:
        if check and check != self._check:
            self._check = check
            self._answering = self._answer(check)
            self.were_written = False

    def work(self, report: Report, *, runs_model: bool) -> None:
        """Do one step's share of the check. Once it has its answer, that goes in `report`."""
        deadline = time.monotonic() + (BUSY_STEP_S if runs_model else EMPTY_STEP_S)
        while self._check and self._answering and not (self.were_written or self._are_asleep):
            progress = next(self._answering)
            if isinstance(progress, Weights):
                report.weights[self._rank] = (self._check.id, progress)
                self._answering = None
            elif time.monotonic() >= deadline or (progress == "waiting" and runs_model):
                return
            elif progress == "waiting":
                time.sleep(POLL_S)

    def _answer(self, check: WeightsCheck) -> Iterator[Weights | _Progress]:
        """Yields after each bit of work, and last the answer."""
        digest: str | None = self._digest_as_loaded if check == FIRST_CHECK else None
        digests = self._digest()
        while digest is None:
            digest = next(digests)
            yield "working"
        weights = Weights.named_by_digest(digest, are_as_loaded=digest == self._digest_as_loaded)
        if weights.are_as_loaded:
            while not self._checkpoint.done():
                yield "waiting"
            found = self._checkpoint.result()
            parts = {name: part for name, part in found.items() if part}
            if parts == found:
                weights = weights._replace(parts=parts)
        yield from self._with_peers(weights, check.num_calls)

    def _with_peers(self, own: Weights, num_calls: int) -> Iterator[Weights | _Progress]:
        parallel = self._vllm_config.parallel_config
        if not Peers.exist(parallel):
            yield own
            return
        peers = Peers(parallel)
        peers.post(own, num_calls)
        deadline = time.monotonic() + MAX_PEER_WAIT_S
        while time.monotonic() < deadline:
            yield peers.read(num_calls) or "waiting"
        cause = "the engines whose experts it uses have not checked their weights; reset them all"
        yield Weights.named_by_digest(_unknown_digest(cause), are_as_loaded=False)

    def _digest(self) -> Iterator[str | None]:
        """Yields None after each piece, and last the digest of the live weights."""
        try:
            digest = live.LiveDigest(self._worker, self._device)
            while True:
                yield digest.advance()
        except (AttributeError, RuntimeError) as error:  # the host's model, or its driver
            yield _unknown_digest(f"they cannot be read ({error})")

    def _watch_worker(self) -> None:
        """A trainer in this process can reach the model and the worker past the engine core."""
        for model in live.models(self._worker):
            _call_before(model, "load_weights", self._on_write)
        _call_before(self._worker, "sleep", self._on_sleep)
        _call_before(self._worker, "wake_up", self._on_wake)

    def _on_write(self, *_args: Any, **_kwargs: Any) -> None:
        self.were_written = True

    def _on_sleep(self, *_args: Any, **_kwargs: Any) -> None:
        self._are_asleep = self.were_written = True

    def _on_wake(self, tags: list[str] | None = None) -> None:
        if not tags or "weights" in tags:
            self._are_asleep = False
            self.were_written = True


def find_worker() -> Any:
    """vLLM gives a connector no reference to its worker, which is on the call stack."""
    frame = inspect.currentframe()
    while frame := frame and frame.f_back:
        owner = frame.f_locals.get("self")
        if "WorkerBase" in class_names(type(owner)).split():
            return owner
    return None


def _call_before(owner: Any, name: str, listener: Callable[..., None]) -> None:
    if method := getattr(owner, name, None):

        @functools.wraps(method)
        def tell_and_call(*args: Any, **kwargs: Any) -> Any:
            listener(*args, **kwargs)
            return method(*args, **kwargs)

        setattr(owner, name, tell_and_call)


def _unknown_digest(cause: str) -> str:
    logger.warning(
        "kvpool cannot tell whether this rank's weights change, since %s. After a reset, the "
        'engine shares with no other. If they never change, set "on_reset": "keep"',
        cause,
    )
    return secrets.token_hex(16)
