"""An engine as its clients see it: vLLM's `EngineCore`, its requests and their replies."""

import zlib
from collections import Counter, defaultdict
from dataclasses import dataclass, field
from pathlib import Path

from vllm import SamplingParams
from vllm.lora.request import LoRARequest
from vllm.multimodal.inputs import MultiModalFeatureSpec, PlaceholderRange
from vllm.v1.core.encoder_cache_manager import EncoderCacheManager
from vllm.v1.core.sched.interface import PauseState
from vllm.v1.engine import FinishReason, core
from vllm.v1.request import Request

from testkit.sim.engine.config import vllm_config
from testkit.sim.engine.executor import Executor
from testkit.sim.engine.specs import layer_module, own_layers
from testkit.sim.model import STOP_TOKEN, Ask
from testkit.sim.store import Store
from vllm_kvpool import runtime
from vllm_kvpool.host.weights.adapters import AdapterFiles

# An engine is built for each schedule, and these are meant to run once in a process.
core.freeze_gc_heap = core.enable_envs_cache = lambda: None

MAX_HOLD_S = 15.0  # the timeout, and the longest ticks of the batches in flight
_STEPS = Counter()  # by scheduler class, and the choice that selected it


def describe_schedulers():
    """One line for each scheduler class that has stepped in this process."""
    return sorted(
        f"{cls.__module__}.{cls.__name__} ({choice}): {count} steps"
        for (cls, choice), count in _STEPS.items()
    )


@dataclass(frozen=True)
class Setup:
    role: str | None = "kv_both"  # None: no connector
    options: dict = field(default_factory=dict)
    tp: int = 1
    pp: int = 1
    blocks: int = 128
    chunk: int = 64  # tokens in a step
    batch: int = 16  # requests in a step
    prefix_cache: bool = False
    overlap: bool = False  # async scheduling
    reserve: bool = True  # a request starts only if all of it fits
    events: bool = False
    # The other connector is "first" or "last" of two, is "alone", or is a second "pool".
    peer: str | None = None
    scheduler: str = "default"  # one of `schedulers.CHOICES`
    priority: bool = False  # the scheduling policy, instead of first come, first served
    additional: dict = field(default_factory=dict)  # more of --additional-config

    @property
    def pooled(self):
        return self.role is not None and self.peer != "alone"


@dataclass(eq=False)
class Reply:
    ask: Ask
    request: Request
    states: list[int]
    tokens: list[int] = field(default_factory=list)
    cached: int | None = None  # tokens that it did not have to compute when it first ran
    params: dict | None = None
    ended: str | None = None
    by_peer: bool = False
    broke_at_once: bool = False  # the peer failed to load it within a step


class Engine:
    # A workaround for a host's own fault, which scenarios/hosts/test_host_faults.py shows.
    aborts_dropped = True  # early recompute schedulers never finish a request that they drop
    executor_class = Executor

    def __init__(self, world, model, setup, transfer):
        self.world, self.model, self.setup, self.random = world, model, setup, world.random
        self.weights = model.weights
        self.replies = {}
        self.own_store = Store(oracle=None)  # for the tier `memory`, which gets copies unchecked
        self.own_store.is_shared_on_host = True
        self.metrics = defaultdict(list)
        self.events = []
        self.told_finished = []  # the request ids in its outputs' `finished_requests`
        self._held_since = {}  # by reply, for the requests that have finished and not yet replied
        self.bad_blocks = set()  # that a load within the step being scheduled will fail to fill
        # vLLM leaves such blocks in its prefix cache. Where there is a pool, it must evict them.
        self.evicts_bad_blocks = not setup.pooled
        self.config = self._make_config(transfer)
        self.core = core.EngineCore(self.config, lambda _: self.executor_class(self), True)
        self.scheduler, self.ranks = self.core.scheduler, self.core.model_executor.ranks
        self.pool = self.scheduler.kv_cache_manager.block_pool
        self.scheduler.max_num_encoder_input_tokens = 1000  # as if the model took images
        self.scheduler.encoder_cache_manager = EncoderCacheManager(1000)
        self.scheduler.kv_event_publisher.publish = lambda batch: self.events.extend(batch.events)

    def _make_config(self, transfer):
        config = vllm_config(self.model, self.setup, transfer)
        modules = config.compilation_config.static_forward_context
        for layer in own_layers(self.model.layers + self.model.draft_layers):
            modules[layer.name] = layer_module(self.model, layer)
        return config

    def layers_of(self, group):
        layers = self.model.layers + self.model.draft_layers
        indexes = {layer.index for layer in layers if layer.name in group.layer_names}
        return [layer for layer in layers if layer.index in indexes]  # each with its indexer

    def blurs(self, position):
        """Whether vLLM's own prefix cache may give this token the draft KV of another next token.

        Its hashes cover that token only from 0.35 on.
        """
        return self.world.blurred and (position + 1) % self.model.block == 0

    def add(self, ask):
        name = self.world.new_name()
        lora = None
        if ask.lora:
            lora = LoRARequest(ask.lora, 1 + zlib.crc32(ask.lora.encode()), "adapter")
            self._load_adapter(lora)
        images = []
        if ask.image:
            identifier, start, count = ask.image
            place = PlaceholderRange(offset=start, length=count)
            images = [MultiModalFeatureSpec(None, "image", identifier, place)]
        sampling = SamplingParams(
            max_tokens=max(1, ask.length + 4 * ask.stops),
            stop_token_ids=[STOP_TOKEN],
            prompt_logprobs=0 if ask.prompt_logprobs else None,
            extra_args=None if ask.params is None else {"kv_transfer_params": ask.params},
        )
        request = Request(
            name,
            list(ask.prompt),
            sampling,
            None,
            mm_features=images,
            lora_request=lora,
            priority=ask.priority,
            # No two requests arrive at one instant. Of two that tie, the priority scheduler admits
            # and preempts the same one first, and may then never finish either.
            arrival_time=runtime.wall_ns() / 1e9 + len(self.replies) * 1e-6,
            cache_salt=ask.salt,
            block_hasher=self.core.request_block_hasher,
        )
        self.replies[name] = reply = Reply(ask, request, ask.states(self.weights))
        self.core.add_request(request)
        return reply

    def _load_adapter(self, lora):
        files = AdapterFiles(Path(lora.lora_path), [], f"the content of {lora.lora_name}")
        for rank in self.ranks:
            for connector in getattr(rank.connector, "_connectors", [rank.connector]):
                if type(connector).__name__ != "Peer" and not connector._settings.is_idle:
                    connector._worker.adapters.record(lora, files)

    def abort(self, reply):
        reply.ended = reply.ended or "aborted"
        self.core.abort_requests([reply.request.request_id])

    def pause(self, mode):
        """`mode` names a `PauseState`: PAUSED_NEW, PAUSED_ALL or UNPAUSED."""
        self.scheduler.set_pause_state(PauseState[mode])

    @property
    def preempts(self):
        """A producer on vllm-ascend 0.23 does not, so it refuses to reset while requests run."""
        return not getattr(self.scheduler, "_disable_preemption", False)

    def retrain(self):
        self.weights += 1
        for reply in self.replies.values():
            reply.states = reply.ask.states(self.weights)

    def parked(self):
        """The requests that have blocks and are not running."""
        tables = self.scheduler.kv_cache_manager.coordinator.single_type_managers[0].req_to_blocks
        running = {request.request_id for request in self.scheduler.running}
        return {name for name, table in tables.items() if table} - running

    @property
    def busy(self):
        """vLLM steps an engine only while this holds."""
        return self.scheduler.has_requests() or bool(self.core.batch_queue)

    def step(self):
        """Returns whether the model ran."""
        batches, ran = self.core.step_fn()
        self.core.post_step(ran)
        if self.evicts_bad_blocks:
            self.scheduler.kv_cache_manager.evict_blocks(self.bad_blocks)
        self.bad_blocks.clear()
        _STEPS[type(self.scheduler), self.setup.scheduler] += 1
        if "dyntra" in self.setup.scheduler:
            # While it balances ranks, the host's engine core starts loads between steps.
            self.scheduler._lb_kv_prefetch_enabled = True
            self.scheduler.prepare_dyntra_lb_step()
        for batch in (batches or {}).values():
            self.told_finished += batch.finished_requests or ()
            for output in batch.outputs:
                self._receive(self.replies[output.request_id], output)
            if batch.scheduler_stats and batch.scheduler_stats.kv_connector_stats:
                self._count(batch.scheduler_stats.kv_connector_stats)
        self._check_held_replies()
        return ran

    def _check_held_replies(self):
        now = self.world.loop.now
        for request_id in self.scheduler.finished_req_ids:
            if (reply := self.replies.get(request_id)) and not reply.ended:
                self._held_since.setdefault(reply, now)
        for reply, since in list(self._held_since.items()):
            if reply.ended:
                del self._held_since[reply]
            else:
                assert now < since + MAX_HOLD_S, "a reply is held past the timeout"

    def _receive(self, reply, output):
        self.world.progress()
        reply.tokens += output.new_token_ids
        reply.params = output.kv_transfer_params or reply.params
        if output.finish_reason is FinishReason.ERROR:
            reply.ended = "failed"
        elif (
            output.stop_reason == "recomputed"
        ):  # dropped instead of preempted, for a router to resend
            assert "recompute" in self.setup.scheduler
            reply.ended = "dropped"
            if self.aborts_dropped:
                self.core.abort_requests([output.request_id])
        elif output.finish_reason is not None:
            reply.ended = "answered"
            assert tuple(reply.tokens) == reply.ask.answer()[: reply.ask.length]

    def _count(self, samples):
        if self.setup.peer:
            samples = samples.get("AscendStoreConnector", {})
            samples = samples.get("data", samples) if isinstance(samples, dict) else samples.data
        for series, values in samples.items():
            self.metrics[series] += values

    def held(self):
        """The blocks in use that vLLM itself has no use for."""
        managers = self.scheduler.kv_cache_manager.coordinator.single_type_managers
        tables = [table for manager in managers for table in manager.req_to_blocks.values()]
        tables += [blocks for _, blocks in getattr(self.scheduler, "deferred_frees", ())]
        used = {block.block_id for block in self.pool.blocks if block.ref_cnt and not block.is_null}
        return used - {block.block_id for table in tables for block in table}

    def check_clean(self):
        for rank in self.ranks:
            rank.memory.run_until(rank.memory.queued)
        assert not self.scheduler.requests, f"never freed: {list(self.scheduler.requests)}"
        used = [block for block in self.pool.blocks if block.ref_cnt and not block.is_null]
        assert not used, f"blocks that never came back: {used}"
        assert self.pool.get_num_free_blocks() == len(self.pool.blocks) - 1
