"""One rank's KV memory, and the forward pass that checks every word it reads."""

import math
from collections import deque

import numpy as np
import torch

from testkit.sim.engine.batch import GARBAGE
from testkit.sim.engine.specs import INDEXER_IS_A_LAYER
from testkit.sim.model import pattern


class WrongKV(AssertionError):
    pass


class DeviceQueue:
    """Work is queued, and runs only when something waits for it or the schedule says so."""

    def __init__(self):
        self._queue = deque()
        self.queued = self.done = 0

    def enqueue(self, function, *args):
        self._queue.append((function, args))
        self.queued += 1

    def run_until(self, position):
        while self.done < position:
            self.done += 1
            function, args = self._queue.popleft()
            function(*args)


class Memory(DeviceQueue):
    """One rank's KV, laid out as on an NPU. Groups overlay each other, as in vLLM."""

    # If this is a set, attention goes on after a wrong read, as a real model's does. The request's
    # name is added, and all KV that it computes from then on is wrong.
    misled = None

    def __init__(self, model, groups, blocks, tp, tp_rank):
        super().__init__()
        heads = model.heads_of(tp, tp_rank)
        depth = max(map(len, groups))
        self.raw = np.full((depth, blocks, model.page_words(tp)), GARBAGE, np.uint32)
        raw = torch.from_numpy(self.raw.view(np.float32))
        self.caches, self.layers = {}, []
        for group, layers in enumerate(groups):
            for slot, layer in enumerate(layers):
                if layer.kind == "recurrent":
                    count = len(heads)
                    cache = raw[slot, :, : 3 * count].split([2 * count, count], 1)
                    cache = [part.unflatten(1, (count, -1)) for part in cache]
                    view = self.raw[slot, :, : 3 * count]
                else:
                    shape = (layer.tensors, layer.block, len(heads), layer.words // layer.tensors)
                    page = np.s_[slot, :, : math.prod(shape)]
                    cache = raw[page].unflatten(1, shape).unbind(1)
                    view = self.raw[page].reshape(blocks, *shape)
                owner = layer if INDEXER_IS_A_LAYER or layer.kind != "indexer" else layers[slot - 1]
                self.caches[owner.name] = (*self.caches.get(owner.name, ()), *cache)
                self.layers.append((group, layer, view, pattern(layer, heads)))

    def prepare(self, zeroed, copies):
        self.raw[:, zeroed] = 0
        for source, target in copies:
            self.raw[:, target] = self.raw[:, source]

    def forward(self, work, draft):
        for group, layer, view, words in self.layers:
            if layer.draft == draft:
                step = self._recur if layer.kind == "recurrent" else self._attend
                step(work[group, draft], layer, view, words)

    def _attend(self, work, layer, view, words):
        writes, reads = work
        view[writes.blocks, :, writes.offsets] = writes.states + words
        wrong = (view[reads.blocks, :, reads.offsets] != reads.states + words).nonzero()[0]
        if self.misled is not None:
            self.misled.update(reads.owners[at][0] for at in wrong)
            spoiled = [name in self.misled for name, _ in writes.owners]
            view[writes.blocks[spoiled], :, writes.offsets[spoiled]] = GARBAGE
        elif wrong.size:
            at = wrong[0]
            raise WrongKV(f"(request, token) {reads.owners[at]}, block {reads.blocks[at]}, {layer}")

    def _recur(self, work, layer, view, words):
        for step in work:
            for source, target in step.before:
                view[target] = view[source]
            for block, state in step.reads:
                if (view[block] != words + state).any():
                    raise WrongKV(f"(request, token) {step.owner}, block {block}, {layer}")
            for block, state in step.writes:
                view[block] = words + state
            for source, target in step.after:
                view[target] = view[source]
