"""Other kinds of model on vllm-ascend's own worker."""

import json
from pydoc_data.topics import topics

import huggingface_hub
import pytest
import tokenizers

from testkit.ascend import checks, models
from testkit.ascend.checks import LENGTH, assert_same, compute, load
from testkit.ascend.engine import STEP_TOKENS
from testkit.rig import prompt
from vllm_kvpool.cli.demo import MODEL

pytestmark = pytest.mark.soak


def test_a_real_model_finds_a_fact_in_the_kv_that_it_loaded(rig):
    model = huggingface_hub.snapshot_download(MODEL, allow_patterns=["*.json", "*.safetensors"])
    tokenizer = tokenizers.Tokenizer.from_file(f"{model}/tokenizer.json")
    text = f"The name of the manual's author is Marguerite Oyelaran.\n\n{topics['assert']}"
    question = tokenizer.encode("\n\nThe name of the manual's author is").ids
    tokens = tokenizer.encode(text).ids[:STEP_TOKENS] + question
    engine = rig.engine(model, rig.pool(), "--dtype=auto")
    assert "Marguerite Oyelaran" in checks.assert_own_hit(engine, tokens, max_tokens=8).text
    checks.assert_the_host_ran(engine)


def test_a_gated_delta_net_goes_on_from_the_state_that_it_loaded(rig):
    flags = "--language-model-only", "--enable-prefix-caching"
    model, pool, tokens = models.model("gated_delta"), rig.pool(), prompt(LENGTH)
    first, second = (rig.engine(model, pool, *flags) for _ in range(2))
    cold = compute(first, tokens)
    assert_same(load(second, tokens, STEP_TOKENS), cold)
    checks.assert_as_transformers(model, tokens, cold)
    checks.assert_the_host_ran(second)


def test_a_drafter_is_right_as_often_after_a_hit(rig):
    speculation = json.dumps({"method": "mtp", "num_speculative_tokens": 1})
    engine = rig.engine(models.model("mtp"), rig.pool(), f"--speculative-config={speculation}")
    tokens, max_tokens = list(range(100, 100 + LENGTH)), 32  # one after which some drafts are right

    def drafted_and_accepted():
        kinds = "draft", "accepted"
        return [engine.metric(f"vllm:spec_decode_num_{kind}_tokens_total") for kind in kinds]

    cold = compute(engine, tokens, max_tokens)
    drafted, accepted = drafted_and_accepted()
    assert 0 < accepted < drafted
    engine.forget()
    assert_same(load(engine, tokens, STEP_TOKENS, max_tokens), cold)
    assert drafted_and_accepted() == [2 * drafted, 2 * accepted]
    checks.assert_the_host_ran(engine)
