"""Features of an engine or of the pool that reach into vllm-ascend's own worker."""

import pytest

from testkit import models
from testkit.ascend import checks
from testkit.ascend.checks import LENGTH, assert_own_hit, assert_same, compute, load
from testkit.ascend.engine import STEP_TOKENS, additional_config
from testkit.rig import prompt
from tests.e2e.sparse import reference

pytestmark = pytest.mark.soak


def test_an_engine_that_has_slept_loads_the_kv_that_it_gave_up(rig):
    flags = "--enable-sleep-mode", additional_config(weight_nz_mode=0)  # or the host will not wake
    engine = rig.engine(models.model("gqa"), rig.pool(), *flags)
    tokens = prompt(LENGTH)
    cold = compute(engine, tokens)
    engine.post("/sleep?level=1")
    assert engine.on_workers("describe_kv") == ["all NaN"]
    engine.post("/wake_up")
    assert_same(load(engine, tokens, STEP_TOKENS), cold)
    checks.assert_the_host_ran(engine)


def test_sparse_decoding_follows_its_reference_cold_and_after_a_hit(rig):
    # Always the same prompt, since rounding could change the choice between two blocks.
    model, tokens = models.model("gqa"), list(range(100, 100 + 4 * STEP_TOKENS + 44))
    engine = rig.engine(model, rig.pool(), sparse_decode=True)
    answer = assert_own_hit(engine, tokens, 4 * STEP_TOKENS, max_tokens=8)
    sparse = reference.follow(model, tokens, answer.tokens)
    assert answer.logprobs == pytest.approx(sparse.logprobs, abs=checks.FLOAT16)
    with pytest.raises(AssertionError):  # since that attends to all blocks
        checks.assert_as_transformers(model, tokens, answer)
    checks.assert_the_host_ran(engine, graphs="PIECEWISE")


def test_a_second_engine_hits_through_device_buffers_over_mooncakes_ascend_protocol(rig):
    model, tokens = models.model("gqa"), prompt(LENGTH)
    pool = rig.pool("mooncake", client_ttl=30, protocol="ascend")
    first = rig.engine(model, pool)
    cold = compute(first, tokens)  # now, so that all objects lie in the memory that it lends
    second = rig.engine(model, pool)
    assert_same(load(second, tokens, STEP_TOKENS), cold)
    assert "over ascend" in second.output()
    assert "sealed, through" in second.output()
    assert pool.keys()
    checks.assert_the_host_ran(second)


def test_an_engine_whose_loads_copy_nothing_from_the_start_serves_without_the_pool(rig):
    fault = {"MOCK_NPU_SPOIL": "to the device=nothing"}
    engine, tokens = rig.engine(models.model("gqa"), rig.pool(), env=fault), prompt(LENGTH)
    assert "kvpool self-test failed" in engine.output()
    answer = assert_own_hit(engine, tokens, 0)
    checks.assert_as_transformers(engine.model, tokens, answer)
