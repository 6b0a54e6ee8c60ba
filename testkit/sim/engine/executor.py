"""An executor whose ranks live in this process, and step when the schedule says so."""

import pickle
from collections import deque
from functools import partial
from types import SimpleNamespace

import torch
from vllm.distributed.kv_transfer.kv_connector.factory import KVConnectorFactory
from vllm.distributed.kv_transfer.kv_connector.utils import KVOutputAggregator
from vllm.distributed.kv_transfer.kv_connector.v1 import KVConnectorRole
from vllm.distributed.utils import get_pp_indices
from vllm.v1.outputs import DraftTokenIds

from testkit.sim.engine.batch import Batch
from testkit.sim.engine.hooks import Hooks, runner_output
from testkit.sim.engine.memory import Memory
from testkit.sim.engine.specs import layer_spec, own_layers
from testkit.sim.model import DEPTH


def shipped(value):
    """As another process would get it."""
    return pickle.loads(pickle.dumps(value))


class Worker:
    """What the pool sees of vLLM's worker: a model, whose one weight is the engine's number."""

    def __init__(self, engine):
        self._engine = engine
        self._model = torch.nn.Linear(1, 1, bias=False).requires_grad_(False)
        self._model.load_weights = lambda weights: None
        self.model_runner = SimpleNamespace()

    def get_model(self):
        self._model.weight.fill_(self._engine.weights)
        return self._model


class Rank:
    building = None

    def __init__(self, engine, cache_config, pp_rank, tp_rank, memory):
        self.engine, self.pp_rank, self.tp_rank, self.memory = engine, pp_rank, tp_rank, memory
        self.inbox, self.outbox = deque(), deque()
        self.connector, self.worker = None, Worker(engine)
        self.scattered = 0  # blocks that the pool has written into
        if engine.config.kv_transfer_config:
            Rank.building = self
            self.connector = KVConnectorFactory.create_connector(
                engine.config, KVConnectorRole.WORKER, cache_config
            )
            last_stage = pp_rank == engine.setup.pp - 1
            self.hooks = Hooks(
                engine.config, self.connector, self.memory.caches, last_stage=last_stage
            )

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
            runner_output(self._names, self._sampled, rank.output()) for rank in executor.ranks
        ]
        if executor.aggregator and len(outputs) > 1:
            return executor.aggregator.aggregate(outputs, len(outputs) - executor.engine.setup.tp)
        return outputs[0]


class Executor:
    aggregator = None
    is_sleeping = False

    def __init__(self, engine):
        self.engine, self.vllm_config = engine, engine.config

    def get_kv_cache_specs(self):
        model, setup = self.engine.model, self.engine.setup
        stages = [range(*get_pp_indices(DEPTH, stage, setup.pp)) for stage in range(setup.pp)]
        return [
            {
                layer.name: layer_spec(self.engine.config, model, layer)
                for layer in own_layers(model.layers + model.draft_layers)
                if layer.index - layer.draft in stage  # the draft is with the last layer
            }
            for stage in stages
            for _ in range(setup.tp)
        ]

    get_kv_cache_layer_configs = get_kv_cache_specs

    def get_supported_kv_cache_layouts(self):
        return [["LBNHC"]]

    def determine_available_memory(self):
        return [1 << 30] * (self.engine.setup.tp * self.engine.setup.pp)

    def initialize_from_config(self, configs):
        engine = self.engine
        self.ranks = []
        for rank, config in enumerate(configs):
            pp_rank, tp_rank = divmod(rank, engine.setup.tp)
            layers = [engine.layers_of(group) for group in config.kv_cache_groups]
            memory = Memory(engine.model, layers, config.num_blocks, engine.setup.tp, tp_rank)
            self.ranks.append(Rank(engine, config, pp_rank, tp_rank, memory))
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

    def collective_rpc(self, method, timeout=None, args=(), kwargs=None):
        if method == "profile_prefill_latency":  # in milliseconds, for the chunk of `args`
            return [10 + args[0] + args[0] ** 2 / 50]
        return []

    def sleep(self, level):
        self.collective_rpc("sleep", kwargs={"level": level})
        self.is_sleeping = True

    def wake_up(self, tags):
        self.collective_rpc("wake_up", kwargs={"tags": tags})
        self.is_sleeping = False

    def _ignore(self, *_):
        return []

    set_kv_cache_layout = set_mamba_block_size = compile_or_warm_up_model = shutdown = _ignore
    reset_mm_cache = reset_encoder_cache = _ignore
