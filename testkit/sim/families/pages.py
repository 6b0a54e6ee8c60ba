"""One rank's real KV tensors, and a forward pass that checks every byte of each page it reads.

A page's bytes are a function of its layer, the rank's share of that layer, and all tokens up to
the last one in it. Who holds equal bytes is worked out here from the host's specs alone.
"""

from typing import NamedTuple

import numpy as np
import torch
from numpy.lib.stride_tricks import as_strided
from vllm.v1.kv_cache_interface import MambaSpec
from vllm_ascend.core.kv_cache_placement import map_kvpp_layers_to_owners

from testkit.sim.engine.batch import GARBAGE
from testkit.sim.engine.memory import DeviceQueue, WrongKV
from testkit.sim.model import digest


class Page(NamedTuple):
    """A block that a step reads or writes."""

    block: int
    token: int | None  # the last that it holds; None for garbage
    or_token: int | None = None  # a read accepts this one too


class Access(NamedTuple):
    """What one request's step does in one group: first the reads, and then the writes."""

    request_id: str
    states: list[int]
    reads: list[Page]
    writes: list[Page]


class Tensor:
    """One of a layer's tensors, as an array of bytes for each block."""

    def __init__(self, layer, tensor, num_blocks, share):
        self.layer = layer
        size = tensor.element_size()
        storage = tensor.untyped_storage()
        whole = tensor.new_empty(0, dtype=torch.uint8).set_(storage).numpy()
        per_block = len(tensor) // num_blocks
        strides = [stride * size for stride in tensor.stride()]
        self.pages = as_strided(
            whole[tensor.storage_offset() * size :],
            (num_blocks, per_block, *tensor.shape[1:], size),
            (per_block * strides[0], *strides, 1),
        )
        random = np.random.default_rng(digest(layer, share, tuple(tensor.shape[1:])))
        self._noise = random.integers(0, 2**32, -(-self.pages[0].size // 4), np.uint32)

    def first_page_addresses(self):
        page = self.pages[0]
        grid = np.ix_(*(np.arange(n) * s for n, s in zip(page.shape, page.strides, strict=True)))
        return (page.ctypes.data + sum(grid)).ravel()

    def content(self, states):
        words = self._noise + np.array(states, np.uint32)[:, None]
        return words.view(np.uint8)[:, : self.pages[0].size].reshape(-1, *self.pages.shape[1:])


class Pages(DeviceQueue):
    def __init__(self, engine, cache_config, rank, caches):
        super().__init__()
        self.caches = caches
        self._groups = []  # for each, its tensors and the tokens that their layer looks ahead
        self._scratch = []  # under KVPP, where other ranks' layers pass through
        config = engine.config
        owners = {}
        if config.additional_config.get("enable_kvpp"):
            owners = map_kvpp_layers_to_owners(config, caches)
        own = rank.pcp * config.parallel_config.tensor_parallel_size + rank.tp
        for group in cache_config.kv_cache_groups:
            tensors = []
            for name, spec in sorted(group.kv_cache_specs.items()):
                share = _share(config, group, spec, rank)
                parts = [
                    Tensor(name, t, cache_config.num_blocks, share) for t in _parts(caches[name])
                ]
                (tensors if owners.get(name, own) == own else self._scratch).extend(parts)
            lookahead = config.num_hash_lookahead_tokens
            self._groups.append(
                [(t, lookahead * (t.layer in engine.draft_names)) for t in _distinct(tensors)]
            )

    def prepare(self, zeroed, copies):
        for tensor, _ in (pair for group in self._groups for pair in group):
            tensor.pages[zeroed] = 0
            for source, target in copies:
                tensor.pages[target] = tensor.pages[source]

    def forward(self, work, draft):
        if draft:
            return
        for tensors, accesses in zip(self._groups, work, strict=True):
            for access in accesses:
                for tensor, lookahead in tensors:
                    _check(tensor, access, access.states[lookahead:])
                    _write(tensor, access.writes, access.states[lookahead:])
                for tensor in self._scratch:
                    _write(tensor, [Page(page.block, None) for page in access.writes], ())


def _check(tensor, access, states):
    if not access.reads:
        return
    found = tensor.pages[[page.block for page in access.reads]]
    expected = tensor.content([states[page.token] for page in access.reads])
    for at in np.flatnonzero((found != expected).reshape(len(found), -1).any(axis=1)):
        page = access.reads[at]
        if page.or_token is None or (found[at] != tensor.content([states[page.or_token]])).any():
            raise WrongKV(f"{access.request_id} read a wrong {page} of {tensor.layer}")


def _write(tensor, pages, states):
    if pages:
        written = [GARBAGE if page.token is None else states[page.token] for page in pages]
        tensor.pages[[page.block for page in pages]] = tensor.content(written)


def _share(config, group, spec, rank):
    """Equal on ranks that hold the same bytes of a layer."""
    if isinstance(spec, MambaSpec):
        return () if spec.tp_replicated else (rank.tp, rank.pcp)
    own_tokens = rank.dcp if group.dcp_sharded else 0
    is_latent = any("MLA" in ancestor.__name__ for ancestor in type(spec).__mro__)
    if getattr(spec, "indexer_cp_size", 1) > 1:
        return rank.tp, own_tokens
    tp_size = config.parallel_config.tensor_parallel_size
    num_shards = spec.max_tp_shards or (1 if is_latent else tp_size)
    return rank.tp // max(1, tp_size // num_shards), own_tokens


def _parts(cache):
    if isinstance(cache, tuple | list):
        return [tensor for part in cache for tensor in _parts(part)]
    return [cache] if cache is not None and cache.numel() else []


def _distinct(tensors):
    """Without those that are another view of the bytes of a larger or earlier one."""
    kept = []
    for tensor in sorted(tensors, key=lambda tensor: -tensor.pages[0].size):
        near = [each for each in kept if np.may_share_memory(each.pages[0], tensor.pages[0])]
        seen = [each.first_page_addresses() for each in near]
        if not (near and np.isin(tensor.first_page_addresses(), np.concatenate(seen)).all()):
            kept.append(tensor)
    return kept
