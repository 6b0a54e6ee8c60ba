"""One tenant's flood through a real engine leaves another's hits."""

import json

from testkit.commands import kvpool
from testkit.commands import pool as pool_arguments
from testkit.rig import prompt
from testkit.servers import Arena
from vllm_kvpool.format.keys import salt_tag

CAPACITY = 6 << 20


def test_a_flood_of_ten_times_the_capacity_leaves_another_tenants_document(rig, gqa):
    pool, arena = rig.pool(), rig.enter_context(Arena(CAPACITY))
    pool.options |= arena.options | {"backend": ["memory", "file"], "fs_capacity": CAPACITY}
    engine = rig.engine(gqa, pool, "--no-enable-prefix-caching", salt_share=0.5)
    document = prompt(300)
    assert engine.hit(document, cache_salt="alice") == 0
    alice_bytes = sum(file.stat().st_size for file in pool.files())
    blocks_per_prompt, block_bytes = 4, alice_bytes // 2
    for _ in range(10 * CAPACITY // (blocks_per_prompt * block_bytes) + 1):
        latest = prompt(blocks_per_prompt * engine.block + 1)
        engine.complete(latest, 1, cache_salt="mallory")
    engine.settle()

    done = kvpool("stats", "--json", "--by=salt", *pool_arguments(**pool.options))
    for store in json.loads(done.stdout)["stores"]:
        mallory, alice = store["salts"]
        assert (alice["tag"], alice["bytes"]) == (salt_tag("alice"), alice_bytes)
        assert mallory["bytes"] > CAPACITY - alice_bytes - 2 * block_bytes
    assert engine.hit(document, cache_salt="alice") == 256
    assert engine.hit(latest, cache_salt="mallory") == len(latest) - 1
