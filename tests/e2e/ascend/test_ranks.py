"""Engines of two ranks, each a process with vllm-ascend's own worker."""

import pytest

from testkit import models
from testkit.ascend import checks
from testkit.ascend.checks import (
    LENGTH,
    NO_TIES,
    OTHER_STEPS,
    assert_own_hit,
    assert_same,
    compute,
    load,
)
from testkit.ascend.engine import STEP_TOKENS
from testkit.hosts.selected import NEWEST, SELECTED, STABLE
from testkit.rig import prompt

pytestmark = pytest.mark.soak


def test_two_tensor_ranks_hit_and_share_with_one(rig):
    model, pool, tokens = models.model("gqa"), rig.pool("memory"), prompt(LENGTH)
    two = rig.engine(model, pool, "--tensor-parallel-size=2")
    answer = assert_own_hit(two, tokens, **NO_TIES)
    checks.assert_the_host_ran(two, num_ranks=2)
    assert_same(load(rig.engine(model, pool), tokens, STEP_TOKENS, **NO_TIES), answer, OTHER_STEPS)


def test_two_pipeline_stages_hit(rig, release):
    is_async = release != STABLE  # where the pool refuses the two together
    flags = ["--pipeline-parallel-size=2", *([] if is_async else ["--no-async-scheduling"])]
    engine, tokens = rig.engine(models.model("gqa"), rig.pool(), *flags), prompt(LENGTH)
    answer = assert_own_hit(engine, tokens)
    checks.assert_as_transformers(engine.model, tokens, answer)
    checks.assert_the_host_ran(engine, num_ranks=2, is_async=is_async)


def test_one_data_parallel_rank_loads_what_the_other_saved(rig):
    flags = "--data-parallel-size=2", "--api-server-count=1"
    engine, tokens = rig.engine(models.model("gqa"), rig.pool(), *flags), prompt(LENGTH)
    cold = compute(engine, tokens, headers={"X-data-parallel-rank": "0"})
    assert_same(load(engine, tokens, STEP_TOKENS, headers={"X-data-parallel-rank": "1"}), cold)
    assert engine.count("loaded_tokens", engine="1") == STEP_TOKENS
    checks.assert_the_host_ran(engine)


@pytest.mark.parametrize("release", [name for name in SELECTED if name == NEWEST], indirect=True)
def test_two_ranks_that_each_hold_half_of_the_tokens_hit(rig):
    flags = ["--tensor-parallel-size=2", "--decode-context-parallel-size=2"]
    flags.append("--dtype=bfloat16")  # in float16, the host fails on a prompt's second step
    engine, tokens = rig.engine(models.model("mla"), rig.pool(), *flags), prompt(LENGTH)
    answer = assert_own_hit(engine, tokens)
    checks.assert_as_transformers(engine.model, tokens, answer, checks.BFLOAT16)
    checks.assert_the_host_ran(engine, num_ranks=2)
