"""A model whose every KV word is a function of the token prefix, the layer and the head."""

import functools
import zlib
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

MASK = 2**32 - 1
MAX_TOKENS = 64  # of a prompt and its answer
DEPTH = 4  # layers, less the draft's
DRAFTS = 2  # speculative tokens in a step
STOP_TOKEN = 998
PREFILL = {"do_remote_decode": True, "do_remote_prefill": False, "remote_engine_id": None}
SHAPES = {  # the kind of each layer
    "gqa": ("full",) * 4,
    "mla": ("full",) * 4,
    "sparse": ("full",) * 4,  # MLA, and each layer has an indexer with a cache of its own
    "sliding": ("sliding", "full") * 2,
    "unequal": ("sliding", "full") * 2,  # sliding blocks hold twice the tokens
    "recurrent": ("recurrent", "full") * 2,
}


class Layer(NamedTuple):
    index: int
    kind: str
    block: int  # tokens
    words: int  # for each token and head; for a recurrent layer, for each head
    draft: bool = False

    @property
    def name(self):
        module = {"recurrent": "mixer", "indexer": "self_attn.indexer.k_cache"}
        return f"model.layers.{self.index}.{module.get(self.kind, 'self_attn.attn')}"

    @property
    def tensors(self):
        """K and V, or MLA's two parts; an indexer has only keys."""
        return 1 if self.kind == "indexer" else 2


@dataclass(frozen=True)
class Model:
    shape: str = "gqa"
    heads: int = 4
    speculation: str | None = None  # "ngram" or "mtp"
    weights: int = 0
    block: int = 4
    window: int = 7
    max_tokens: int = MAX_TOKENS

    @property
    def mla(self):
        return self.shape in ("mla", "sparse")

    @property
    def sparse(self):
        return self.shape == "sparse"

    @property
    def recurrent(self):
        return self.shape == "recurrent"

    @functools.cached_property
    def layers(self):
        def layer(index, kind):
            if kind == "recurrent":
                return Layer(index, kind, self.block, 3)
            wide = kind == "sliding" and self.shape == "unequal"
            return Layer(index, kind, self.block * (2 if wide else 1), 2 if wide else 4)

        return self._with_indexers([layer(*pair) for pair in enumerate(SHAPES[self.shape])])

    @functools.cached_property
    def draft_layers(self):
        draft = Layer(DEPTH, "full", self.block, 4, draft=True)
        return self._with_indexers([draft]) if self.speculation == "mtp" else []

    def _with_indexers(self, layers):
        indexers = [layer._replace(kind="indexer", words=2) for layer in layers if self.sparse]
        return sorted(layers + indexers)

    def local_heads(self, tp):
        return 1 if self.mla else max(1, self.heads // tp)

    def heads_of(self, tp, rank):
        first = 0 if self.mla else rank * self.heads // tp
        return range(first, first + self.local_heads(tp))

    def page_words(self, tp):
        return self.block * self.local_heads(tp) * 4


def digest(*parts):
    return zlib.crc32(repr(parts).encode())


def extend(state, tokens):
    """The state after each of `tokens`. A token's KV derives from the state that includes it."""
    states = []
    for token in tokens:
        state = ((state ^ state >> 15) * 0x2C1B3C6D + token * 0x297A2D39 + 1) & MASK
        states.append(state)
    return states


def tokens(seed, count):
    return tuple(state >> 8 & 255 for state in extend(seed, [1] * count))


@functools.cache
def pattern(layer, heads):
    """`state + pattern` is one token's KV, as (tensor, head, word), or a flat recurrent state."""
    words = np.array(
        [[digest(layer.name, head, word) for word in range(layer.words)] for head in heads],
        np.uint32,
    )
    if layer.kind == "recurrent":
        return np.concatenate([words[:, :2].ravel(), words[:, 2]])
    return np.stack(np.split(words, layer.tensors, axis=1))


@dataclass(frozen=True)
class Ask:
    """A request. The same `prompt` and `seed` give the same answer."""

    prompt: tuple[int, ...]
    length: int = 1  # of the answer
    stops: bool = False  # it ends by a stop token, which the scheduler cannot foresee
    seed: int = 0
    salt: str | None = None
    lora: str | None = None
    image: tuple[str, int, int] | None = None  # its hash, first token and length
    prompt_logprobs: bool = False
    priority: int = 0  # lower runs first, on an engine that schedules by priority
    params: object = None  # kv_transfer_params

    def answer(self):
        """With the tokens that steps in flight may sample after its end."""
        start = digest(self.prompt, self.seed)
        tokens = [state >> 8 & 1 for state in extend(start, [1] * (self.length + 16))]
        if self.stops:
            tokens[self.length - 1] = STOP_TOKEN
        return tuple(tokens)

    def states(self, weights):
        """A salt changes no real KV. Here it does, so that a hit across salts shows."""
        tokens = list(self.prompt + self.answer())
        if self.image:
            name, start, count = self.image
            tokens[start : start + count] = [digest(name)] * count
        return extend(digest(weights, self.salt, self.lora), tokens)
