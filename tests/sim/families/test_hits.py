"""Each family and each kind of parallelism: who writes, what hits, and what must miss."""

import json
from dataclasses import replace
from pathlib import Path

import pytest

from testkit.families import FAMILIES
from testkit.sim.model import Ask, tokens
from vllm_kvpool.format.fingerprint import short_digest

# As format 3 stores them. A change here makes every stored pool of that family miss.
RECORDED = json.loads(Path(__file__).with_name("keys.json").read_text())
LAYOUT_PARTS = ("kv_format", "layers", "shards", "cut")
KVPP = {"additional": {"enable_kvpp": True}}
TWO_STAGES = {"num_hidden_layers": 4, "compress_ratios": [4, 128, 4, 128]}
PARALLEL = [
    ("gqa", {"tp": 2, "pcp": 2}),
    ("gqa_mxfp8", {"tp": 2}),
    ("mla", {"tp": 4, "dcp": 2}),
    ("mla", {"pcp": 2, "tp": 2, "dcp": 4}),
    ("glm_5", {"pcp": 2, "pp": 2}),
    ("glm_5", {"tp": 2, "dcp": 2}),
    ("glm_5", {"tp": 2, "pcp": 2} | KVPP),
    ("mla", {"tp": 2, "pp": 2} | KVPP),
    ("kimi_k31", {"pcp": 2, "dcp": 2}),
    ("deepseek_v4", {"tp": 2, "pcp": 2}),
    ("deepseek_v4_fp8", {"pp": 2, "flags": {"hf_overrides": TWO_STAGES}}),
    ("deepseek_v41_replay", {"pcp": 2}),
    ("glm_53_flash", {"tp": 2, "pcp": 2}),
    ("qwen4", {"tp": 2, "pp": 2}),
    ("minimax_m3", {"tp": 2, "pp": 2}),
]
each = pytest.mark.parametrize


def cached(world, engine, prompt):
    """What the pool alone gives the engine, less any tokens that it replays."""
    assert engine.scheduler.reset_prefix_cache()
    reply = world.serve(engine, Ask(prompt, 3))
    assert reply.ended == "answered"
    return reply.cached and reply.cached + engine.scheduler.prefix_replay_tokens


def stored_format(world):
    """A digest of the objects, and of the parts of the fingerprint that the tensors decide."""
    line = next(line for line in world.log if line.startswith("kvpool fingerprint"))
    parts = json.loads(line.partition(": ")[2])
    objects = {key.split(":", 3)[3]: world.store.sizes[key] for key in world.store.sizes}
    return short_digest([[parts.get(name) for name in LAYOUT_PARTS], objects])


def place(key):
    return key.split(":")[-4:-1]  # group, band and shard


@each(("family", "sizes"), [(name, {}) for name in FAMILIES] + PARALLEL, ids=str)
def test_each_object_has_one_writer_and_a_hit_needs_them_all(world, family, sizes):
    writer, reader = world.start(family, **sizes), world.start(family, **sizes)
    step = writer.boundary * -(-256 // writer.boundary)  # longer than a replay
    prompt = tokens(0, 2 * step + 37)
    assert cached(world, writer, prompt) == 0
    assert {len(ranks) for ranks in world.writers.of.values()} == {1}
    assert stored_format(world) == RECORDED[f"{family} {sizes}"]

    assert cached(world, reader, prompt) == 2 * step
    needed = list(world.store.gets)
    for end in range(writer.boundary, 2 * step, writer.boundary):
        world.store.fault = lambda operation, *_: "full" if operation == "put" else None
        cached(world, reader, prompt[: end + 1])
    world.store.fault = lambda *_: None
    assert world.store.gets.keys() == world.store.sizes.keys()  # nothing is stored in vain

    last_of_each_band = {tuple(place(key)[:2]): key for key in sorted(needed, key=place)}
    for key in last_of_each_band.values():
        world.store.evict(key)
        assert cached(world, reader, prompt) < 2 * step
        assert key in world.store.sizes  # what the engine computed has repaired the pool
    assert not reader.metrics["failed_loads"]


def test_with_dcp_a_recurrent_model_leaves_a_state_on_each_boundary(world):
    """The host itself ends its steps on the state's blocks, which DCP does not lengthen."""
    engine = world.start("kimi_k31", pcp=2, dcp=2, chunk=8192)
    prompt = tokens(0, engine.boundary * 3 // 2 + 37)
    assert [cached(world, engine, prompt) for _ in range(2)] == [0, engine.boundary]


@each(
    "family", ["deepseek_v4", "deepseek_v41_replay", "qwen4", "step_5", "gqa_mxfp8", "minimax_m3"]
)
def test_a_hit_on_opaque_pages_never_ends_inside_a_block(world, family):
    """A ring or a row would be needed there. So there are no tails either, whatever is asked."""
    engine = world.start(family, {"discard_partial_chunks": False})
    step = engine.boundary * -(-256 // engine.boundary)
    prompt = tokens(0, 2 * step + 37)
    cached(world, engine, prompt[: step + 1])
    cached(world, engine, prompt)
    assert cached(world, engine, prompt) == 2 * step
    assert cached(world, engine, prompt[: 2 * step]) == 2 * step - engine.boundary


@each("family", ["deepseek_v4", "deepseek_v41_replay", "glm_53_flash", "gqa_dflash"])
def test_a_damaged_object_is_recomputed_and_repaired(world, family):
    engine = world.start(family)
    prompt = tokens(0, 2 * max(engine.boundary, 256) + 37)
    cached(world, engine, prompt)
    hit = cached(world, engine, prompt)
    key = max(world.store.gets, key=place)
    world.store.replace(key, world.store.read(key)[::-1])
    assert [cached(world, engine, prompt) for _ in range(2)] == [0, hit]
    assert engine.metrics["failed_loads"] == [1]


@each(
    ("family", "writers", "readers"),
    [
        ("deepseek_v4", {"tp": 2, "pcp": 2}, {}),
        ("glm_5", {"pcp": 2}, {"tp": 2}),
        ("gqa", {"pcp": 2}, {}),
    ],
    ids=str,
)
def test_pages_that_are_equal_on_all_ranks_are_stored_once_for_any_size(
    world, family, writers, readers
):
    writer, reader = world.start(family, **writers), world.start(family, **readers)
    prompt = tokens(0, 4096 + 1)
    cached(world, writer, prompt)
    assert set(world.store.writers) == set(writer.ranks)  # they take turns
    assert cached(world, reader, prompt) == 4096
    assert world.store.gets.keys() == world.store.sizes.keys()


@each(
    ("family", "one", "other"),
    [
        ("mla", {"tp": 2, "dcp": 2}, {"tp": 2, "flags": {"block_size": 256}}),
        ("mla", {"tp": 4, "dcp": 4}, {"tp": 4, "dcp": 2, "flags": {"block_size": 256}}),
        ("mla", {"tp": 2} | KVPP, {"tp": 4} | KVPP),
        ("glm_53_flash", {"tp": 2}, {"pcp": 2}),
        ("minimax_m3", {}, {"chip": "A2"}),
    ],
    ids=str,
)
def test_engines_whose_pages_differ_in_cut_or_chip_never_share(world, family, one, other):
    other = dict(other)
    on_its_chip = replace(FAMILIES[family], chip=other.pop("chip", FAMILIES[family].chip))
    writer, reader = world.start(family, **one), world.start(on_its_chip, **other)
    prompt = tokens(0, 1025)
    cached(world, writer, prompt)
    assert cached(world, reader, prompt) == 0
    assert cached(world, writer, prompt) == 1024 - 1024 % writer.boundary > 0
