"""One engine computes a prompt and another loads it, both on vllm-ascend's own worker."""

import re
from types import SimpleNamespace

import pytest

from testkit import models
from testkit.answers import difference
from testkit.ascend import checks
from testkit.ascend.checks import LENGTH, OTHER_STEPS, assert_same, compute, load
from testkit.ascend.engine import STEP_TOKENS, AscendRig
from testkit.rig import eventually, prompt, together
from vllm_kvpool.cli.engines.servers import Router

PRIVATE = "a salt that keeps the cold request from every cache"
# Against float32. For MLA, the host rounds queries, keys and values to bfloat16 in a prefill.
ROUNDING = {"gqa": OTHER_STEPS, "mla": 0.2}


@pytest.fixture(scope="module", params=[("gqa", "memory"), ("mla", "file")], ids="-".join)
def pair(request, release, tmp_path_factory):
    kind, backend = request.param
    with AscendRig(tmp_path_factory.mktemp(kind), release) as rig:
        model, pool = models.model(kind), rig.pool(backend)
        first = rig.engine(model, pool, role="kv_producer")
        second = rig.engine(model, pool, role="kv_consumer")
        yield SimpleNamespace(rig=rig, kind=kind, first=first, second=second)


def with_saved_prefix(engine):
    """A new prompt whose whole blocks are in the pool, and its cold answer."""
    tokens = prompt(LENGTH)
    compute(engine, tokens[:STEP_TOKENS], 1)
    return tokens, compute(engine, tokens, cache_salt=PRIVATE)


def test_a_second_engine_hits_and_gives_the_cold_logprobs(pair):
    tokens, cold = with_saved_prefix(pair.first)
    assert_same(load(pair.second, tokens, STEP_TOKENS), cold)
    assert_same(cold, checks.from_transformers(pair.first.model, tokens, cold), ROUNDING[pair.kind])
    checks.assert_the_host_ran(pair.first)
    checks.assert_the_host_ran(pair.second)


def test_the_pool_tests_itself_after_the_capture_and_only_then_connects(pair):
    steps = r"Graph capturing finished|kvpool self-test passed.*byte order checked|kvpool backend:"
    for engine in (pair.first, pair.second):
        found = [line.split()[1] for line in re.findall(steps, engine.output())]
        assert found == ["capturing", "self-test", "backend:"]


def test_a_hit_is_loaded_while_another_request_decodes(pair):
    tokens, cold = with_saved_prefix(pair.first)
    other = prompt(5)
    other_cold = compute(pair.first, other, 12, cache_salt=PRIVATE)

    def join_in():
        eventually(lambda: pair.second.metric("vllm:num_requests_running"), "a request runs")
        return pair.second.complete(tokens, 4)

    answer, other_answer = together(join_in, lambda: pair.second.complete(other, 12))
    assert answer.cached_tokens == STEP_TOKENS
    assert_same(answer, cold, OTHER_STEPS)
    assert_same(other_answer, other_cold, OTHER_STEPS)


def test_a_router_hands_off_all_but_the_last_token(pair):
    router = Router(pair.first, pair.second, log=pair.rig.path("router.log"))
    pair.rig.enter_context(router).wait()
    # The prompt ends with a token that the first engine has decoded, as the second will.
    start = prompt(LENGTH - 1)
    cold = compute(pair.first, start, 5)
    tokens = [*start, cold.tokens[0]]
    answer = load(pair.second, models.spell(tokens), LENGTH - 1, via=router)
    rest = SimpleNamespace(tokens=cold.tokens[1:], logprobs=cold.logprobs[1:])
    assert_same(answer, rest, OTHER_STEPS)


def test_a_control_whose_loads_copy_nothing_fails_the_comparison(pair):
    tokens, cold = with_saved_prefix(pair.first)
    pair.second.on_workers("spoil_copies", "to the device", "nothing")
    try:
        answer = load(pair.second, tokens, STEP_TOKENS)
    finally:
        pair.second.on_workers("spoil_copies", "to the device", "")
    assert difference(answer, cold, max(ROUNDING.values())) is not None


def test_a_copy_that_fails_on_the_device_costs_one_hit_and_not_the_engine(pair):
    tokens, cold = with_saved_prefix(pair.first)
    pair.second.on_workers("fail_once", "aclrtSynchronizeStreamWithTimeout")
    assert_same(load(pair.second, tokens, 0), cold)
    pair.second.forget()
    assert_same(load(pair.second, tokens, STEP_TOKENS), cold)
