"""vLLM's `EngineCore` on an executor whose ranks live in this process."""

import pickle
from collections import defaultdict, deque
from dataclasses import dataclass, field
from functools import partial

from tests.sim import host  # isort: skip  # it picks the platform before vLLM does

from vllm import SamplingParams
from vllm.distributed.kv_transfer.kv_connector.factory import KVConnectorFactory
from vllm.distributed.kv_transfer.kv_connector.utils import KVOutputAggregator
from vllm.distributed.kv_transfer.kv_connector.v1 import KVConnectorRole
from vllm.distributed.utils import get_pp_indices
from vllm.lora.request import LoRARequest
from vllm.multimodal.inputs import MultiModalFeatureSpec, PlaceholderRange
from vllm.v1.core.encoder_cache_manager import EncoderCacheManager
from vllm.v1.engine import FinishReason
from vllm.v1.outputs import DraftTokenIds
from vllm.v1.request import Request

from tests.sim.model import STOP_TOKEN, Ask
from tests.sim.runner import Batch, Memory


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
    peer: str | None = None  # under MultiConnector, whether the other connector is first or last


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
    spoiled: bool = False  # a load within this step has failed, so the step computes garbage


def shipped(value):
    """As another process would get it."""
    return pickle.loads(pickle.dumps(value))


class Rank:
    building = None

    def __init__(self, engine, cache_config, pp_rank, tp_rank):
        self.engine, self.pp_rank, self.tp_rank = engine, pp_rank, tp_rank
        groups = [engine.layers_of(group) for group in cache_config.kv_cache_groups]
        self.memory = Memory(
            engine.model, groups, cache_config.num_blocks, engine.setup.tp, tp_rank
        )
        self.inbox, self.outbox = deque(), deque()
        self.connector = None
        self.scattered = 0  # blocks that the pool has written into
        if engine.config.kv_transfer_config:
            Rank.building = self
            self.connector = KVConnectorFactory.create_connector(
                engine.config, KVConnectorRole.WORKER, cache_config
            )
            self.hooks = host.Hooks(engine.config, self.connector, self.memory.caches)

    def step(self):
        scheduled, metadata, work = self.inbox.popleft()
        memory, sampled_at = self.memory, 0

        def prepare():
            copies = getattr(scheduled, "kv_cache_block_copies", None)
            if scheduled.new_block_ids_to_zero or copies:
                memory.enqueue(memory.prepare, scheduled.new_block_ids_to_zero or [], copies or [])

        def forward():
            nonlocal sampled_at
            memory.enqueue(memory.forward, work, False)
            sampled_at = memory.queued

        draft = partial(memory.enqueue, memory.forward, work, True)
        transfers = None
        if self.connector:
            scheduled.kv_connector_metadata = pickle.loads(metadata)
            transfers = shipped(self.hooks.step(scheduled, prepare, forward, draft))
        else:
            prepare()
            if scheduled.total_num_scheduled_tokens:
                forward()
                draft()
        self.outbox.append((sampled_at, transfers))

    def output(self):
        """Sampled tokens need the forward pass, but not the draft's work after it."""
        if not self.outbox:
            self.step()
        sampled_at, transfers = self.outbox.popleft()
        self.memory.run_until(sampled_at)
        return transfers


class Pending:
    """A step's future. Ranks take the step when the schedule says so, or else now."""

    def __init__(self, executor, names, sampled):
        self._executor, self._names, self._sampled = executor, names, sampled

    def done(self):
        return True

    def result(self):
        executor = self._executor
        executor.engine.world.meanwhile()
        outputs = [
            host.runner_output(self._names, self._sampled, rank.output()) for rank in executor.ranks
        ]
        if executor.aggregator and len(outputs) > 1:
            return executor.aggregator.aggregate(outputs, len(outputs) - executor.engine.setup.tp)
        return outputs[0]


class Executor:
    aggregator = None

    def __init__(self, engine):
        self.engine = engine

    def get_kv_cache_specs(self):
        model, setup = self.engine.model, self.engine.setup
        stages = [
            model.layers[slice(*get_pp_indices(len(model.layers), stage, setup.pp))]
            for stage in range(setup.pp)
        ]
        stages[-1] += model.draft_layers
        return [
            {layer.name: host.layer_spec(model, layer, setup.tp) for layer in layers}
            for layers in stages
            for _ in range(setup.tp)
        ]

    get_kv_cache_layer_configs = get_kv_cache_specs

    def get_supported_kv_cache_layouts(self):
        return [["LBNHC"]]

    def determine_available_memory(self):
        return [1 << 30] * (self.engine.setup.tp * self.engine.setup.pp)

    def initialize_from_config(self, configs):
        engine = self.engine
        self.ranks = [
            Rank(engine, config, *divmod(rank, engine.setup.tp))
            for rank, config in enumerate(configs)
        ]
        groups = zip(*(config.kv_cache_groups for config in configs), strict=True)
        engine.groups = [
            sorted({layer for part in parts for layer in engine.layers_of(part)})
            for parts in groups
        ]
        self._batch = Batch(engine, engine.groups)

    def init_kv_output_aggregator(self, connector):
        self.aggregator = KVOutputAggregator.from_connector(connector, len(self.ranks))

    def get_kv_connector_handshake_metadata(self):
        return [
            {(rank.pp_rank, rank.tp_rank): shipped(metadata)}
            for rank in self.ranks
            if (metadata := rank.connector.get_handshake_metadata()) is not None
        ]

    def execute_model(self, scheduled, non_block):
        work, sampled = self._batch.plan(scheduled)
        metadata = pickle.dumps(scheduled.kv_connector_metadata)
        for rank in self.ranks:
            rank.inbox.append((scheduled, metadata, work))
        self._pending = Pending(self, list(scheduled.num_scheduled_tokens), sampled)
        return self._pending

    def sample_tokens(self, grammar, non_block):
        return self._pending

    def take_draft_token_ids(self):
        drafts, self._batch.drafts = self._batch.drafts, {}
        return DraftTokenIds(list(drafts), list(drafts.values()))

    def _ignore(self, *_):
        return []

    set_kv_cache_layout = compile_or_warm_up_model = collective_rpc = _ignore


class Engine:
    def __init__(self, world, model, setup, transfer):
        self.world, self.model, self.setup, self.random = world, model, setup, world.random
        self.weights = model.weights
        self.replies = {}
        self.metrics = defaultdict(list)
        self.events = []
        self.config = host.vllm_config(model, setup, transfer)
        self.core = host.core.EngineCore(self.config, lambda _: Executor(self), True)
        self.scheduler, self.ranks = self.core.scheduler, self.core.model_executor.ranks
        self.pool = self.scheduler.kv_cache_manager.block_pool
        self.scheduler.max_num_encoder_input_tokens = 1000  # as if the model took images
        self.scheduler.encoder_cache_manager = EncoderCacheManager(1000)
        if host.OLD and model.recurrent and model.speculation == "mtp":
            # Here vLLM's own hits claim a block that they do not have, even with no connector.
            manager = self.scheduler.kv_cache_manager
            manager.get_computed_blocks = lambda _: (manager.empty_kv_cache_blocks, 0)
        self.scheduler.kv_event_publisher.publish = lambda batch: self.events.extend(batch.events)

    def layers_of(self, group):
        layers = self.model.layers + self.model.draft_layers
        return [layer for layer in layers if layer.name in group.layer_names]

    def blurs(self, position):
        """Whether vLLM's own prefix cache may give this token the draft KV of another next token.

        Its hashes cover that token only from 0.35 on.
        """
        return self.world.blurred and (position + 1) % self.model.block == 0

    def add(self, ask):
        name = self.world.new_name()
        if ask.lora:
            self._load_adapter(ask.lora)
        images = []
        if ask.image:
            identifier, start, count = ask.image
            place = PlaceholderRange(offset=start, length=count)
            images = [MultiModalFeatureSpec(None, "image", identifier, place)]
        sampling = SamplingParams(
            max_tokens=ask.length + 4 * ask.stops,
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
            lora_request=ask.lora and LoRARequest(ask.lora, 1, "adapter"),
            cache_salt=ask.salt,
            block_hasher=self.core.request_block_hasher,
        )
        self.replies[name] = reply = Reply(ask, request, ask.states(self.weights))
        self.core.add_request(request)
        return reply

    def _load_adapter(self, name):
        for rank in self.ranks:
            for connector in getattr(rank.connector, "_connectors", [rank.connector]):
                if hasattr(connector, "_worker"):
                    connector._worker.adapters.record(name, f"the content of {name}")

    def abort(self, reply):
        reply.ended = reply.ended or "aborted"
        self.core.abort_requests([reply.request.request_id])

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
        for batch in (batches or {}).values():
            for output in batch.outputs:
                self._receive(self.replies[output.request_id], output)
            if batch.scheduler_stats and batch.scheduler_stats.kv_connector_stats:
                self._count(batch.scheduler_stats.kv_connector_stats)
        return ran

    def _receive(self, reply, output):
        self.world.progress()
        reply.tokens += output.new_token_ids
        reply.params = output.kv_transfer_params or reply.params
        if output.finish_reason is FinishReason.ERROR:
            reply.ended = "failed"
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
