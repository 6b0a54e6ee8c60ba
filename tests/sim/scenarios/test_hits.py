"""What is saved, what hits, and what belongs to something else and must miss."""

from dataclasses import replace

from vllm.v1.core.kv_cache_utils import get_group_id

from testkit.sim.model import SHAPES, Ask, Model, tokens
from tests.sim.scenarios.support import ASK, PROMPT, Gate, each, hit, total


@each("shape", SHAPES)
def test_a_second_engine_hits_on_what_the_first_saved(world, shape):
    model = Model(shape)
    first = world.start(model, chunk=8)
    second = world.start(model, overlap=True)
    assert world.serve(first, ASK).cached == 0
    assert world.serve(second, ASK).cached == total(second, "loaded_tokens") == hit(model)
    assert set(world.store.puts.values()) == {1}


@each("length", [1, 3, 4, 5, 8, 9])
def test_a_full_hit_leaves_the_last_token_to_compute(world, length):
    engine, ask = world.start(), Ask(tokens(0, length))
    world.serve(engine, ask)
    assert world.serve(engine, ask).cached == min(length - 1, length // 4 * 4)


def test_a_request_for_prompt_logprobs_fills_the_pool_and_never_reads_it(world):
    engine, ask = world.start(), replace(ASK, prompt_logprobs=True)
    assert [world.serve(engine, ask).cached for _ in range(2)] == [0, 0]
    assert world.serve(engine, ASK).cached == 20


def test_a_sliding_window_loads_only_its_last_blocks(world):
    engine = world.start(Model("sliding"))
    world.serve(engine, ASK)
    assert world.serve(engine, ASK).cached == 20
    sliding = next(i for i, layers in enumerate(engine.groups) if layers[0].kind == "sliding")
    places = map(world.oracle.place, world.store.gets)
    assert {token for group, _, _, token in places if group == sliding} == {12, 16}


def test_mla_is_stored_once_and_the_ranks_share_the_writing(world):
    writer, ask = world.start(Model("mla"), tp=4), Ask(tokens(0, 33))
    world.serve(writer, ask)
    assert list(world.store.puts.values()) == [1] * 8
    assert [world.store.writers[rank] for rank in writer.ranks] == [2] * 4
    assert world.serve(world.start(Model("mla")), ask).cached == 32


def test_sixteen_requests_with_one_pooled_prefix_load_it_once_and_hold_one_copy(world):
    world.serve(world.start(), Ask(tokens(0, 33)))
    engine = world.start(prefix_cache=True, blocks=256)
    replies = [engine.add(Ask(tokens(0, 32) + tokens(i + 1, 2), 8)) for i in range(16)]
    world.until(lambda: all(reply.tokens for reply in replies))
    assert [reply.cached for reply in replies] == [32] * 16
    assert list(world.store.gets.values()) == [1] * 8 * 4
    manager = engine.scheduler.kv_cache_manager
    assert len({tuple(manager.get_block_ids(name)[0][:8]) for name in engine.replies}) == 1


def test_with_mtp_a_hit_stops_before_the_block_whose_next_token_differs(world):
    engine = world.start(Model(speculation="mtp"))
    world.serve(engine, ASK)
    assert world.serve(engine, Ask(PROMPT[:16] + tokens(1, 6))).cached == 12
    assert world.serve(engine, Ask(PROMPT[:17] + tokens(1, 5))).cached == 16


# A hit that belongs to something else.


def test_salts_and_an_adapter_named_like_one_each_hit_only_their_own_objects(world):
    engine = world.start()
    asks = [ASK, replace(ASK, salt="a"), replace(ASK, salt="b"), replace(ASK, lora="a")]
    assert [world.serve(engine, ask).cached for ask in asks] == [0] * 4
    assert [world.serve(engine, ask).cached for ask in asks] == [20] * 4


@each("other", ["10" + "0" * 62, "0" * 62 + "01"], ids=["first byte", "last byte"])
def test_a_hit_ends_before_the_block_that_holds_another_image(world, other):
    engine, ask = world.start(), replace(ASK, image=("0" * 64, 10, 4))
    world.serve(engine, ask)
    assert world.serve(engine, replace(ask, image=(other, 10, 4))).cached == 8
    assert world.serve(engine, ask).cached == 20


@each("on_reset", ["isolate", "keep"])
def test_a_reset_during_a_save_loses_nothing(world, on_reset):
    engine, other = world.start(options={"on_reset": on_reset}), world.start()
    gate, reply = Gate(world, "put"), engine.add(ASK)
    world.until(lambda: reply.ended and gate.waiting)
    engine.scheduler.reset_prefix_cache(reset_connector=True)
    gate.opened.update(engine.ranks)
    world.settle()
    assert world.serve(engine, ASK).cached == 20
    assert world.serve(other, ASK).cached == 20


def test_a_load_evicts_no_block_of_another_groups_own_hit(world):
    """vLLM 0.23 takes the first group's new blocks before it has claimed the second's old ones."""
    world.serve(world.start(Model("sliding")), ASK)
    engine = world.start(Model("sliding"), prefix_cache=True)
    world.serve(engine, Ask(PROMPT[:13]))
    others = [
        block
        for block in engine.pool.blocks[1:]
        if not block.block_hash or get_group_id(block.block_hash) == 0
    ]
    engine.pool.touch(others)
    engine.pool.free_blocks(others)  # so that the second group's are the next to be evicted
    assert world.serve(engine, ASK).cached == 20
