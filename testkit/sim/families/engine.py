"""An engine of a real family, and a world of such engines."""

import mmap
from collections import defaultdict

import torch

from testkit.families import FAMILIES
from testkit.sim.engine import core, executor, schedulers
from testkit.sim.families.pages import Pages
from testkit.sim.families.steps import PagedBatch
from testkit.sim.model import Model
from testkit.sim.world import World, capture_log, transfer_config


class FamilyExecutor(executor.Executor):
    def __init__(self, engine):
        super().__init__(engine)
        self._family, self._config = engine.family, engine.config
        self._places = self._family.ranks(self._config)

    def get_kv_cache_layer_configs(self):
        layers = [self._family.build(self._config, place) for place in self._places]
        self.engine.draft_names = {
            name for own in layers for name, layer in own.items() if layer.is_draft
        }
        return layers

    def get_supported_kv_cache_layouts(self):
        return [self._family.layouts(self._config, place) for place in self._places]

    def determine_available_memory(self):
        return [1 << 36] * len(self._places)

    def _zeros(self, size, *, dtype):
        """Memory that costs nothing until it is touched. Most blocks never are."""
        shape = torch.Size([size] if isinstance(size, int) else size)
        memory = mmap.mmap(-1, shape.numel() * dtype.itemsize, mmap.MAP_PRIVATE)
        self.engine.world.kv_memory.append(memory)
        return torch.frombuffer(memory, dtype=dtype).view(shape)

    def initialize_from_config(self, configs):
        self.ranks = []
        for place, config in zip(self._places, configs, strict=True):
            caches, _ = self._family.allocate(self._config, config, place, self._zeros)
            with self._family.as_worker(self._config, place):
                pages = Pages(self.engine, config, place, caches)
                self.ranks.append(executor.Rank(self.engine, config, place.pp, place.tp, pages))
        self.engine.groups = configs[0].kv_cache_groups
        self._batch = PagedBatch(self.engine, self.engine.groups)


class FamilyEngine(core.Engine):
    executor_class = FamilyExecutor

    def __init__(self, world, family, setup, flags):
        self.family, self._flags = family, flags
        super().__init__(world, Model(), setup, transfer_config(Model(), setup))
        self.boundary = self.scheduler.block_size  # the tokens from one hit's end to the next

    def _make_config(self, transfer):
        setup = self.setup
        config = self.family.vllm_config(
            transfer,
            tp=max(setup.tp, self.family.tp),
            pp=setup.pp,
            blocks=setup.blocks,
            chunk=setup.chunk,
            prefix_cache=setup.prefix_cache,
            overlap=setup.overlap,
            additional=schedulers.additional_config(setup.scheduler) | setup.additional,
            **self._flags,
        )
        capture_log()  # vLLM has just set up its loggers again
        return config


class Writers:
    """In the oracle's place. The engine that loads an object checks its bytes."""

    def __init__(self):
        self.of = defaultdict(list)  # the ranks that have put each key

    def note(self, job, request): ...

    def check(self, rank, key, payload):
        self.of[key].append(rank)


class FamilyWorld(World):
    def __init__(self, **options):
        super().__init__(**options)
        self.writers = self.oracle = self.store.oracle = Writers()
        self.kv_memory = []

    def __exit__(self, *error):
        super().__exit__(*error)
        for memory in self.kv_memory:  # the host's own caches may keep an engine alive
            memory.madvise(mmap.MADV_DONTNEED)

    def start(self, family, options=(), flags=(), *, pcp=1, dcp=1, **fields):
        """`family` is one, or its name. `flags` are of `vllm serve`, and `fields` of `Setup`."""
        family = FAMILIES[family] if isinstance(family, str) else family
        defaults = {"blocks": family.blocks, "chunk": 2048, "prefix_cache": True}
        # A model with an image encoder would otherwise need a tokenizer.
        flags = {"pcp": pcp, "dcp": dcp, "language_model_only": True} | dict(flags)
        setup = core.Setup(options={"staging_size": "16MB"} | dict(options), **defaults | fields)
        self.loop.may_block = True
        engine = FamilyEngine(self, family, setup, flags)
        self.loop.may_block = False
        self.engines.append(engine)
        return engine
