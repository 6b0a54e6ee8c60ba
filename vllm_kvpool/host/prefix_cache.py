"""vLLM's own prefix cache, for a request that will get no blocks."""

from typing import Any

from vllm.v1.core.kv_cache_utils import BlockHashListWithBlockSize

from vllm_kvpool.host.facts import Request


class PrefixCache:
    def __init__(self, manager: Any) -> None:
        """`manager` is vLLM's `KVCacheManager`."""
        self._pool = manager.block_pool
        self._coordinator = manager.coordinator

    def num_hit_tokens(self, request: Request) -> int:
        """Changes nothing, not even the order of eviction."""
        if not self._pool.enable_caching:
            return 0
        hit = self._coordinator.find_longest_cache_hit(request.block_hashes, request.num_tokens - 1)
        return int(hit[1])

    def evict(self, request: Request, start_token: int) -> None:
        """The blocks that end after that token give no more hits. Their requests keep them."""
        hash_size = self._pool.hash_block_size
        for group, manager in enumerate(self._coordinator.single_type_managers):
            hashes = request.block_hashes[start_token // hash_size :]
            if (size := manager.block_size) % hash_size == 0:
                # Some releases name a larger block by all of its hashes, and not by its last.
                joined = BlockHashListWithBlockSize(request.block_hashes, hash_size, size)
                hashes += joined[start_token // size :]
            for block_hash in hashes:
                while blocks := self._pool.get_cached_block(block_hash, [group]):
                    self._pool.evict_blocks({block.block_id for block in blocks})
