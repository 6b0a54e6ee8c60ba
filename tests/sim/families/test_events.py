"""The pool's KV events are the engine's own, also where a block is not what it seems."""

import pytest
from vllm.config import KVEventsConfig

from testkit.sim.events import by_block
from testkit.sim.model import Ask, tokens


@pytest.mark.parametrize(
    ("family", "sizes"), [("mla", {"tp": 4, "dcp": 2}), ("deepseek_v4", {})], ids=str
)
def test_but_for_its_medium_an_event_is_the_engines_own(world, family, sizes):
    config = KVEventsConfig(enable_kv_cache_events=True, publisher="null")
    engine = world.start(family, flags={"kv_events_config": config}, **sizes)
    world.serve(engine, Ask(tokens(0, 2 * engine.boundary + 37), salt="a tenant"))
    own, pooled = by_block(engine.events, "GPU"), by_block(engine.events, "STORAGE")
    assert len(both := own.keys() & pooled.keys()) >= 2
    assert {block: pooled[block] for block in both} == {block: own[block] for block in both}
