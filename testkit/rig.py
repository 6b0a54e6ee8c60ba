"""Engines whose every answer is compared with that of an engine with no connector."""

import functools
import itertools
import json
import random
import re
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack
from pathlib import Path
from typing import ClassVar

import pytest

from testkit import models
from testkit.answers import TOLERANCE
from testkit.engines import Engine
from testkit.servers import Arena, MooncakeMaster
from vllm_kvpool.cli.engines.servers import connector

MAX_ENGINES = 4
PATIENCE_S = 120
SMALL_CACHE = "--kv-cache-memory-bytes=134217728"
BUSY = ("vllm:kvpool_held_blocks", "vllm:kv_cache_usage_perc", "vllm:num_requests_running")
# The scheduler and the worker in one process, as an NPU engine has them at TP=1.
ONE_PROCESS = {"VLLM_ENABLE_V1_MULTIPROCESSING": "0"}

_seeds = itertools.count()


def prompt(length):
    """Tokens that no other prompt starts with."""
    seed = next(_seeds)
    rng, words = random.Random(seed), range(models.FIRST_WORD, models.VOCAB)
    return [words[seed % len(words)], *rng.choices(words, k=length - 1)]


def eventually(condition, what):
    deadline = time.monotonic() + PATIENCE_S
    while not (result := condition()):
        assert time.monotonic() < deadline, f"gave up waiting until {what}"
        time.sleep(0.03)
    return result


def together(*calls):
    with ThreadPoolExecutor(len(calls)) as threads:
        return [future.result() for future in [threads.submit(call) for call in calls]]


def assert_same(answer, expected):
    assert answer.tokens == expected.tokens
    assert answer.logprobs == pytest.approx(expected.logprobs, abs=TOLERANCE)
    assert len(answer.logprobs) == len(answer.tokens) > 0


class PoolEngine(Engine):
    """`plain` is the engine with no connector that gives the right answers."""

    plain = None

    def ask(self, tokens, max_tokens=4, *, via=None, **fields):
        """A right answer, from this engine or through the router `via`."""
        answer = (via or self).complete(tokens, max_tokens, **fields)
        fields = {k: v for k, v in fields.items() if k not in ("kv_transfer_params", "headers")}
        assert_same(answer, self.plain.recall(tokens, max_tokens, **fields))
        return answer

    def recall(self, tokens, max_tokens, **fields):
        """As `complete`, for an engine with no connector: it computes each answer only once."""
        question = json.dumps([tokens, max_tokens, fields], sort_keys=True)
        if question not in self._answers:
            self._answers[question] = self.complete(tokens, max_tokens, **fields)
        return self._answers[question]

    def post(self, *args, **kwargs):
        self._answers.clear()  # since this may load an adapter or other weights
        return super().post(*args, **kwargs)

    def hit(self, tokens, max_tokens=4, **fields):
        """The cached tokens of a right answer, once the engine has let go of all its blocks."""
        answer = self.ask(tokens, max_tokens, **fields)
        self.settle()
        return answer.cached_tokens

    def settle(self):
        eventually(lambda: not self.metric(*BUSY), "the engine holds no block")

    def count(self, name, **labels):
        return self.metric(f"vllm:kvpool_{name}_total", **labels)

    def counting(self, name, **labels):
        """A function that gives a counter's growth since this call."""
        before = self.count(name, **labels)
        return lambda: self.count(name, **labels) - before

    def forget(self):
        """Empty the engine's own prefix cache, so that the next hit is the pool's."""
        self.settle()
        assert self.post("/reset_prefix_cache")["success"]

    @functools.cached_property
    def _answers(self):
        return {}

    @functools.cached_property
    def block(self):
        return int(re.search(r'[{,]block_size="(\d+)"', self.get("/metrics"))[1])


class FilePool:
    def __init__(self, folder):
        self.folder = folder
        self.options = {"backend": "file", "fs_storage_path": str(folder)}
        self.env = {}

    def files(self):
        return list(self.folder.rglob("kvp?:*.safetensors"))

    def keys(self):
        return [file.stem for file in self.files()]


class MooncakePool:
    def __init__(self, master, **settings):
        self.master = master
        self.options = {}  # the variable alone selects this backend
        self.env = master.env(**settings)

    def keys(self):
        return [key for key in self.master.keys() if key.startswith(("kvp2:", "kvp1:"))]  # noqa: SIM118


class Rig(ExitStack):
    """Starts pools and engines in one folder, and stops them at its end."""

    _engines: ClassVar = []  # of all rigs

    def __init__(self, folder, engine_class=PoolEngine):
        super().__init__()
        self.folder, self._engine_class = Path(folder), engine_class
        self._numbers = itertools.count()

    def path(self, name):
        return self.folder / f"{next(self._numbers)}-{name}"

    def image_chat_flags(self):
        """For a chat template that gives the vision model each part of a message."""
        template = self.path("template.jinja")
        template.write_text(
            "{% for part in messages[0].content %}"
            "{{ part.text if part.type == 'text' else '<image>' }} {% endfor %}"
        )
        return f"--chat-template={template}", "--chat-template-content-format=openai"

    def pool(self, backend="file", client_ttl=3, **settings):
        if backend == "file":
            return FilePool(self.path("pool"))
        if backend == "memory":
            return self.enter_context(Arena("128MB"))
        master = self.enter_context(MooncakeMaster(self.folder, client_ttl=client_ttl))
        return MooncakePool(master, **settings)

    def plain(self, model, *flags, env=None):
        """An engine with no connector. Those that are like it get its `flags` and `env`."""
        engine = self._start(model, flags, None, ONE_PROCESS | (env or {}))
        engine.flags, engine.env = flags, env or {}
        return self._ready(engine)

    def engine(self, plain, pool, *flags, role="kv_both", model=None, env=None, kv=None, **options):
        """An engine like `plain` that uses `pool`. `kv` overrides parts of its transfer config."""
        config = connector(role, **pool.options, **options) | (kv or {})
        env = pool.env | plain.env | (env or {})
        engine = self._start(model or plain.model, (*plain.flags, *flags), config, env)
        engine.plain = plain
        return self._ready(engine)

    def _start(self, model, flags, kv, env):
        running = [engine.log for engine in self._engines if engine.process.poll() is None]
        assert len(running) < MAX_ENGINES, f"no room for another engine beside {running}"
        env = {"VLLM_SERVER_DEV_MODE": "1", **env}
        log = self.path("engine.log")
        engine = self._engine_class(model, SMALL_CACHE, *flags, log=log, kv=kv, env=env)
        self._engines.append(engine)
        self.callback(self._engines.remove, engine)
        return self.enter_context(engine)

    def _ready(self, engine):
        engine.wait()
        return engine
