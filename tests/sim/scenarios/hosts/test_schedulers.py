"""What must hold under every scheduler of the host, in every role, synchronous or not."""

import importlib
import pkgutil
import re
import sys
from unittest.mock import MagicMock

import pytest
from vllm.v1.core.sched.interface import SchedulerInterface

from testkit.sim.engine import host, schedulers
from testkit.sim.engine.refusals import failed_load_fails_request
from testkit.sim.model import Ask, Model, tokens
from tests.sim.scenarios.hosts import provoke
from tests.sim.scenarios.support import ASK, DECODE_SAVES, PROMPT, Gate, always, each, hit, total

LOADS = {"enable_lookup": True}  # which a consumer does only for a hand-off, by default
WAYS = [
    {"scheduler": name, "role": role, "overlap": overlap, **choice.needs}
    for name, choice in schedulers.CHOICES.items()
    for role in filter(None, choice.roles)
    for overlap in (False, True)
]


def name_of(way):
    return f"{way['scheduler']}-{way['role']}-{'async' if way['overlap'] else 'sync'}"


every_way = each("way", WAYS, ids=name_of)


def warm(world, model, asks, pp=1):
    """Fills the pool from a plain producer, for readers with `pp` stages."""
    options = {"prefill_pp_size": pp, "discard_partial_chunks": True}
    writer = world.start(model, role="kv_producer", options=options, blocks=512)
    for ask in asks:
        writer.add(ask)
    world.settle()
    world.engines.remove(writer)


def serve_at_once(world, engine, asks):
    replies = [engine.add(ask) for ask in asks]
    world.settle()
    return replies


@every_way
@each("shape", ["gqa", "mla", "sparse", "recurrent"])
def test_a_warm_prompt_hits_and_a_failed_load_is_recomputed(plain_world, way, shape):
    world, model = plain_world, Model(shape)
    engine = world.start(model, options=LOADS, **way)
    warm(world, model, [ASK], engine.setup.pp)
    assert world.serve(engine, ASK).cached == total(engine, "loaded_tokens") == hit(model)
    assert engine.scheduler.reset_prefix_cache()
    world.store.fault = always("fail", "get")
    reply = world.serve(engine, ASK)
    ending = ("failed", None) if failed_load_fails_request(model, engine.setup) else ("answered", 0)
    assert (reply.ended, reply.cached, total(engine, "failed_loads")) == (*ending, 1)


@pytest.mark.skipif(host.MINOR != 23, reason="only 0.23 keeps states with no prefix cache")
@every_way
def test_a_recurrent_model_hits_with_the_engines_own_cache_off(plain_world, way):
    world, model = plain_world, Model("recurrent")
    engine = world.start(model, options=LOADS, prefix_cache=False, **way)
    warm(world, model, [ASK], engine.setup.pp)
    assert world.serve(engine, ASK).cached == hit(model)


@each(
    ("way", "blocks", "speculation"),
    [(way, blocks, None) for way in WAYS for blocks in (21, 26)]
    # vLLM itself cannot draft in a pipeline with synchronous scheduling.
    + [(way, 21, "mtp") for way in WAYS if way["overlap"] or "pp" not in way],
    ids=lambda value: name_of(value) if isinstance(value, dict) else None,
)
def test_a_burst_of_warm_prompts_larger_than_the_cache_finishes(
    plain_world, way, blocks, speculation
):
    world, model = plain_world, Model(speculation=speculation)
    engine = world.start(model, options=LOADS, blocks=blocks, **way)
    asks = [Ask(tokens(seed, 22), 2) for seed in range(8)]
    warm(world, model, asks, engine.setup.pp)
    assert [reply.cached for reply in serve_at_once(world, engine, asks)] == [20] * 8


@every_way
def test_a_burst_of_half_warm_prompts_one_of_them_long_finishes(plain_world, way):
    world, model = plain_world, Model()
    engine = world.start(model, options=LOADS, blocks=21, **way)
    asks = [Ask(tokens(seed, length), 2) for seed, length in enumerate([60, *[22] * 7])]
    warm(world, model, [Ask(ask.prompt[:13]) for ask in asks], engine.setup.pp)
    assert [reply.cached for reply in serve_at_once(world, engine, asks)] == [12] * 8


@every_way
def test_recurrent_prompts_with_a_shared_prefix_each_start_from_the_right_state(plain_world, way):
    """Some hosts offer the attention layers' own hit, where no recurrent state was kept."""
    world, model = plain_world, Model("recurrent")
    engine = world.start(model, options=LOADS, **way)
    for seed in (1, 2):
        reply = world.serve(engine, Ask(tokens(0, 12) + tokens(seed, 10), 3))
        assert reply.ended == "answered"


@each("role", ["kv_both", "kv_producer", "kv_consumer"])
def test_no_request_starts_from_a_state_that_a_step_left_inside_a_block(plain_world, role):
    engine = plain_world.start(Model("recurrent"), role=role, chunk=7)
    for prompt in (PROMPT, PROMPT[:13] + tokens(1, 4)):
        assert plain_world.serve(engine, Ask(prompt)).ended == "answered"


@pytest.mark.skipif(not host.ASCEND, reason="stock vLLM has no schedulers of vllm-ascend's")
def test_every_scheduler_class_of_the_host_is_selected_by_one_of_the_ways(plain_world):
    from vllm_ascend import core

    defined = set()
    for found in pkgutil.iter_modules(core.__path__, "vllm_ascend.core."):
        # The next test shows why dynamic batching is left out.
        if re.search("scheduler(?!_dynamic_batch)", found.name):
            defined |= {
                value
                for value in vars(importlib.import_module(found.name)).values()
                if isinstance(value, type)
                and issubclass(value, SchedulerInterface)
                and value.__module__.startswith("vllm_ascend.")
            }
    selected = {type(plain_world.start(peer="alone", **way).scheduler) for way in WAYS}
    assert len(defined) >= 4
    assert defined - selected == set()


@pytest.mark.skipif(not host.ASCEND or host.MINOR != 23, reason="only vllm-ascend 0.23 has it")
def test_the_dynamic_batch_scheduler_cannot_start_even_with_no_connector(plain_world, monkeypatch):
    monkeypatch.setitem(sys.modules, "pandas", MagicMock())  # for a table that it never reaches
    with pytest.raises(TypeError, match=r"SchedulerDynamicBatch.*hash_block_size"):
        plain_world.start(role=None, additional=schedulers.DYNAMIC_BATCH)


@pytest.mark.skipif("recompute" not in schedulers.CHOICES, reason="stock vLLM has no such one")
@each("speculation", ["ngram", "mtp"])
def test_a_speculating_decoder_computes_the_rest_of_a_local_hit(plain_world, speculation):
    setup = {"role": "kv_consumer", "scheduler": "recompute", "prefix_cache": True}
    engine = plain_world.start(Model(speculation=speculation), **setup)
    replies = [plain_world.serve(engine, ASK) for _ in range(2)]
    assert [reply.ended for reply in replies] == ["answered"] * 2
    assert replies[1].cached >= 16


@pytest.mark.skipif("batch_job" not in schedulers.CHOICES, reason="this host has no such one")
@each("overlap", [False, True])
def test_the_batch_job_scheduler_forgets_a_request_aborted_while_it_waits_for_blocks(
    plain_world, overlap
):
    """Its queue takes the second prompt for one that fits, and the admission window does not."""
    world, model = plain_world, Model()
    engine = world.start(model, scheduler="batch_job", overlap=overlap, blocks=18)
    warm(world, model, [Ask(tokens(0, 13))])
    gate = Gate(world, "get")
    loading = engine.add(Ask(tokens(0, 60)))
    world.until(lambda: gate.waiting)
    # A lookup would move it to another queue, and prompt logprobs need none.
    refused = engine.add(Ask(tokens(1, 22), prompt_logprobs=True))
    world.until(lambda: engine.scheduler.waiting._peeked is refused.request)
    engine.abort(refused)
    gate.opened.update(engine.ranks)
    assert world.serve(engine, Ask(tokens(2, 5))).ended == loading.ended == "answered"


@each("way", [way for way in WAYS if way["role"] == "kv_consumer"], ids=name_of)
@each("peer", ["first", "last"])
@each("options", [{}, DECODE_SAVES], ids=["idle", "saving"])
def test_a_decoder_whose_sibling_does_all_the_loading_never_deadlocks(
    plain_world, way, peer, options
):
    priority = not schedulers.CHOICES[way["scheduler"]].fcfs_only
    engine = plain_world.start(peer=peer, options=options, priority=priority, **provoke.TIGHT | way)
    replies = provoke.hand_over_more_than_fits(plain_world, engine)
    plain_world.settle()
    assert all(reply.by_peer for reply in replies)


@each("role", ["kv_both", "kv_producer", "kv_consumer"])
def test_a_drafting_recurrent_model_has_every_block_of_its_local_hit(plain_world, role):
    """A drafter's hit drops its last block, and one host keeps that block's recurrent state."""
    engine = plain_world.start(Model("recurrent", speculation="mtp"), chunk=4, role=role)
    for prompt in (PROMPT, PROMPT[:12] + tokens(1, 10)):
        assert plain_world.serve(engine, Ask(prompt)).ended == "answered"


def test_a_drafter_starts_from_no_state_that_a_step_left_inside_a_prompts_last_blocks(plain_world):
    engine = plain_world.start(Model("recurrent", speculation="mtp"), chunk=6)
    # The first prompt leaves the second a step of three tokens. Neither waits for a lookup.
    engine.add(Ask(tokens(2, 3)))
    first = plain_world.serve(engine, Ask(PROMPT[:7], 5, prompt_logprobs=True))
    assert plain_world.serve(engine, Ask((*PROMPT[:7], *first.tokens[:4]))).ended == "answered"
