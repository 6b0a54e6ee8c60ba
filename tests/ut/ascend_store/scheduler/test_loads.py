"""The job that a hit becomes, and the sharing of one load."""

from tests.ut.ascend_store.scheduler.engine_cache import FULL, EngineCache, identity, request
from vllm_kvpool.ascend_store.scheduler.loads import Loads
from vllm_kvpool.ascend_store.scheduler.lookup import Lookup
from vllm_kvpool.ascend_store.scheduler.search import PrefixSearch


def full_hit(cache, prompt, num_local_tokens=0):
    """A lookup that has found the whole prompt, its tail included."""
    known = identity(prompt)
    search = PrefixSearch(cache.view, known.chain, prompt.num_tokens, prompt.num_tokens)
    search.next_queries(num_local_tokens, {0: []})
    search.learn([b"\1" * prompt.num_tokens])
    return Lookup(known, search, num_local_tokens)


def start(loads, cache, prompt, num_local_tokens=0):
    lookup = full_hit(cache, prompt, num_local_tokens)
    cache.allocate(prompt, lookup.num_hit_tokens)
    return loads.start(0, prompt, lookup, lookup.num_hit_tokens - num_local_tokens)


def test_a_load_fills_the_blocks_past_the_engines_own_hit_to_the_end_of_its_tail():
    cache = EngineCache(FULL)
    prompt = request(14)
    job = start(Loads(cache.view), cache, prompt, num_local_tokens=4)
    assert (job.request_id, job.end_token) == (prompt.request_id, 14)
    assert job.block_ids == cache.block_ids(prompt)[0][1:]
    assert job.groups[0].hashes == identity(prompt).chain.blocks(4, 1, 14)


def test_a_request_waits_once_for_another_load_of_its_prefix():
    cache = EngineCache(FULL)
    loads = Loads(cache.view)
    loader = request(14)
    start(loads, cache, loader)
    follower = full_hit(cache, request(10))
    assert loads.waits_for_other_load(follower)
    assert not loads.waits_for_other_load(full_hit(cache, request(10, first_token=1)))

    loads.end(loader.request_id)
    assert not loads.waits_for_other_load(follower)
    start(loads, cache, request(14))
    assert not loads.waits_for_other_load(follower)
