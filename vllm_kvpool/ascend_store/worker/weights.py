"""Tells the scheduler side which weights a rank has."""

import logging
import secrets
from collections.abc import Iterator
from contextlib import ExitStack
from typing import Any, Literal

from vllm_kvpool import runtime
from vllm_kvpool.ascend_store.messages import Report
from vllm_kvpool.device.device import Device
from vllm_kvpool.host import fingerprint, parents
from vllm_kvpool.host.patches.installer import install
from vllm_kvpool.host.patches.weights import WatchWorker
from vllm_kvpool.host.weights import live
from vllm_kvpool.host.weights.named import FIRST_CHECK, UNKNOWN, Weights, WeightsCheck
from vllm_kvpool.host.weights.peers import Peers
from vllm_kvpool.settings import Settings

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
        self._worker = parents.find_worker()
        parallel = vllm_config.parallel_config
        stage = rank * parallel.pipeline_parallel_size // parallel.world_size
        is_last_stage = stage == parallel.pipeline_parallel_size - 1
        self._checkpoint = fingerprint.weight_parts(vllm_config, is_last_stage=is_last_stage)
        self._digest_as_loaded = ""
        self._check: WeightsCheck | None = None  # the latest that was asked for
        self._answering: Iterator[Weights | _Progress] | None = None  # until its answer
        self._watch = WatchWorker()
        self._closing = ExitStack()

    @property
    def were_written(self) -> bool:
        """Since the latest check began, and unknown to the scheduler side."""
        return self._watch.were_written

    def close(self) -> None:
        self._closing.close()

    def start(self, report: Report) -> None:
        """After the warm-up, and before anybody can write to the weights. As a rule, the first
        check is answered at once, in `report`."""
        self._digest_as_loaded = next(filter(None, self._digest()))
        if self._worker and self._settings.on_reset == "isolate":
            self._closing.callback(install({"Worker": self._worker}, self._watch))
            for model in live.models(self._worker):
                self._closing.callback(install({"Model": model}, self._watch))
        if self._settings.hands_off:  # no other engine could take its first requests' KV
            self._checkpoint.result()
        self.begin_step(FIRST_CHECK)
        self.work(report, is_idle=False)

    def begin_step(self, check: WeightsCheck | None) -> None:
        if check and check != self._check:
            self._check = check
            has_peers = Peers.exist(self._vllm_config.parallel_config)
            self._answering = self._answer_with_peers(check) if has_peers else self._answer(check)
            self._watch.were_written = False

    def work(self, report: Report, *, is_idle: bool) -> None:
        """Do one step's share of the check. Once it has its answer, that goes in `report`."""
        deadline = runtime.now() + (IDLE_STEP_S if is_idle else BUSY_STEP_S)
        while self._check and self._answering and not (self.were_written or self._watch.are_asleep):
            progress = next(self._answering)
            if isinstance(progress, Weights):
                report.weights[self._rank] = (self._check.id, progress)
                self._answering = None
            elif runtime.now() >= deadline or (progress == "waiting" and not is_idle):
                return
            elif progress == "waiting":
                runtime.sleep(POLL_S)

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
                weights = Weights(parts, are_as_loaded=True)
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
        deadline = runtime.now() + PEERS_CALL_S
        while True:
            yield peers.read(check.num_calls if runtime.now() < deadline else 0) or "waiting"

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
            yield UNKNOWN + secrets.token_hex(16)
