"""Makes vLLM's KV events for blocks that lie in another medium than the engine's own cache."""

from collections.abc import Iterable
from typing import Any

from vllm.distributed.kv_events import BlockRemoved
from vllm.v1.core.block_pool import BlockPool
from vllm.v1.core.kv_cache_utils import BlockHashListWithBlockSize, maybe_convert_block_hash

from vllm_kvpool.host.facts import CacheGroup, Request
from vllm_kvpool.host.kv_cache import KVCache

EventHash = bytes | int  # VLLM_KV_EVENTS_USE_INT_BLOCK_HASHES chooses


def event_hashes(
    cache: KVCache, request: Request, group: CacheGroup, indexes: Iterable[int], end_token: int
) -> dict[int, EventHash]:
    """By index, for those of these blocks that end by `end_token`, and that vLLM has hashed."""
    hash_size = cache.block_pool.hash_block_size
    if group.block_size % hash_size:  # a hybrid engine with no prefix cache may hash more coarsely
        return {}
    hashes = BlockHashListWithBlockSize(request.block_hashes, hash_size, group.block_size)
    end = min(len(hashes), end_token // group.block_size)
    return {index: maybe_convert_block_hash(hashes[index]) for index in indexes if index < end}


def stored_event(
    cache: KVCache, request: Request, group: CacheGroup, indexes: range, medium: str
) -> Any:
    """vLLM itself makes it, by caching the blocks in a pool that is then thrown away. So it has
    whatever fields this release gives to salts, adapters, media and drafts."""
    own = cache.block_pool
    pool = BlockPool(1 + len(indexes), True, own.hash_block_size, enable_kv_cache_events=True)
    pool.num_hash_lookahead_tokens = getattr(own, "num_hash_lookahead_tokens", 0)
    blocks = [pool.null_block] * indexes.start + pool.get_new_blocks(len(indexes))
    pool.cache_full_blocks(
        request, blocks, indexes.start, indexes.stop, group.block_size, group.number
    )
    (event,) = pool.take_events()
    event.medium = medium
    if kinds := cache.event_metadata:
        event.kv_cache_spec_kind, event.kv_cache_spec_sliding_window = kinds[group.number]
    return event


def removed_event(group_number: int, hashes: list[EventHash], medium: str) -> Any:
    return BlockRemoved(block_hashes=hashes, medium=medium, group_idx=group_number)
