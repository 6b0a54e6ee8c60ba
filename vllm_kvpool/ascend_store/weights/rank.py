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

# How long a step works on a check. An idle engine holds up only a request that has yet to arrive.
BUSY_STEP_S = 0.01
IDLE_STEP_S = 0.05
POLL_S = 0.005
PEERS_CALL_S = 60.0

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
        parallel = vllm_config.parallel_config
        stage = rank * parallel.pipeline_parallel_size // parallel.world_size
        is_last_stage = stage == parallel.pipeline_parallel_size - 1
        self._checkpoint = fingerprint.weight_parts(vllm_config, is_last_stage=is_last_stage)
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
        self.work(report, is_idle=False)

    def begin_step(self, check: WeightsCheck | None) -> None:
        if check and check != self._check:
            self._check = check
            has_peers = Peers.exist(self._vllm_config.parallel_config)
            self._answering = self._answer_with_peers(check) if has_peers else self._answer(check)
            self.were_written = False

    def work(self, report: Report, *, is_idle: bool) -> None:
        """Do one step's share of the check. Once it has its answer, that goes in `report`."""
        deadline = time.monotonic() + (IDLE_STEP_S if is_idle else BUSY_STEP_S)
        while self._check and self._answering and not (self.were_written or self._are_asleep):
            progress = next(self._answering)
            if isinstance(progress, Weights):
                report.weights[self._rank] = (self._check.id, progress)
                self._answering = None
            elif time.monotonic() >= deadline or (progress == "waiting" and not is_idle):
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
        yield weights

    def _answer_with_peers(self, check: WeightsCheck) -> Iterator[Weights | _Progress]:
        peers = Peers(self._vllm_config.parallel_config)
        peers.post(None, check.num_calls)
        for progress in self._answer(check):
            if isinstance(progress, Weights):
                peers.post(progress, check.num_calls)
            else:
                yield progress
        # A call that has not reached a peer by then was for this engine alone.
        deadline = time.monotonic() + PEERS_CALL_S
        while True:
            yield peers.read(check.num_calls if time.monotonic() < deadline else 0) or "waiting"

    def _digest(self) -> Iterator[str | None]:
        """Yields None after each piece, and last the digest of the live weights."""
        try:
            digest = live.LiveDigest(self._worker, self._device)
            while True:
                yield digest.advance()
        except (AttributeError, RuntimeError) as error:  # the host's model, or its driver
            logger.warning(
                "kvpool cannot read this rank's weights (%s), so after a reset the engine shares "
                'with no other. If they never change, set "on_reset": "keep"',
                error,
            )
            yield secrets.token_hex(16)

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
