"""Works out the job that removes a prompt from the pool."""

from vllm_kvpool.ascend_store.scheduler.request.identity import Identity
from vllm_kvpool.host.kv_cache import KVCache
from vllm_kvpool.store.jobs import GroupBlocks, RemoveJob
from vllm_kvpool.telemetry.hit_rule import HitRule


def removal_job(
    job_id: int, cache: KVCache, identity: Identity, rule: HitRule, start_token: int
) -> RemoveJob:
    """Of the prompt's blocks that end after that token, and of its tail, which another engine may
    have saved."""
    start_token = max(0, start_token - rule.lookahead)  # draft KV depends on what follows
    end_token = min(identity.prompt_end, identity.num_known_tokens)
    if not rule.allows_tails:
        end_token = cache.align_down(end_token)
    groups = []
    for group in cache.groups if start_token < end_token else ():
        size = group.block_size
        usable = cache.usable_blocks(group, cache.align_down(start_token), end_token)
        indexes = [index for index in usable if (index + 1) * size > start_token]
        hashes = identity.chain.select(size, indexes, end_token)
        groups.append(GroupBlocks(group.number, indexes, [0] * len(indexes), hashes))
    return RemoveJob(job_id, groups, end_token, 0, identity.adapter, identity.retention)
