"""What the tests on vllm-ascend's own worker assert: the hit, the output, and what ran."""

from dataclasses import replace

import pytest
import torch

from testkit import models
from testkit.ascend.engine import STEP_TOKENS
from testkit.hosts.selected import NEWEST, STABLE

PLATFORM = "vllm_ascend.platform.NPUPlatform"
WORKER = "vllm_ascend.worker.worker.NPUWorker"
RUNNERS = {
    STABLE: "vllm_ascend.worker.model_runner_v1.NPUModelRunner",
    NEWEST: "vllm_ascend.worker.v2.model_runner.NPUModelRunner",
}
LENGTH = STEP_TOKENS + 44  # of a prompt with two whole blocks, and a part of a third

# How far a logprob may be off. Wrong KV moves one by about 2.
SAME_STEPS = 1e-3  # a hit that ends where a step of the cold request ended repeats its sums
OTHER_STEPS = 0.03  # other steps, batches or ranks round differently in float16
FLOAT16 = 0.1  # against float32
BFLOAT16 = 0.25  # likewise; the host rounds to it in a prefill of MLA, whatever the dtype
# Rounding could break a tie the other way. A request with these fields has only one token to take,
# and still reports the logprob that the model gave it.
NO_TIES = {"allowed_token_ids": [models.FIRST_WORD]}


def compute(engine, tokens, max_tokens=4, **fields):
    """The answer to a prompt that nobody has seen, once its KV is in the pool."""
    answer = engine.complete(tokens, max_tokens, **fields)
    engine.settle()
    assert answer.cached_tokens == 0
    return answer


def load(engine, tokens, num_tokens, max_tokens=4, via=None, **fields):
    """The answer of an engine that has loaded `num_tokens` of the prompt from the pool."""
    loaded = engine.counting("loaded_tokens")
    answer = (via or engine).complete(tokens, max_tokens, **fields)
    engine.settle()
    assert loaded() == num_tokens
    assert via or answer.cached_tokens == num_tokens  # a router rewrites that field
    return answer


def assert_same(answer, expected, tolerance=SAME_STEPS):
    assert answer.tokens == expected.tokens
    assert answer.logprobs == pytest.approx(expected.logprobs, abs=tolerance)
    assert len(answer.logprobs) == len(answer.tokens) > 0


def assert_own_hit(engine, tokens, num_tokens=STEP_TOKENS, max_tokens=4, **fields):
    """An engine computes a prompt, forgets it, and loads it. Returns the second answer."""
    cold = compute(engine, tokens, max_tokens, **fields)
    engine.forget()
    answer = load(engine, tokens, num_tokens, max_tokens, **fields)
    assert_same(answer, cold)
    return answer


def assert_as_transformers(model, tokens, answer, tolerance=FLOAT16):
    """Each token of the answer has the logprob that transformers gives it, in float32."""
    import transformers

    transformers.logging.disable_progress_bar()
    torch.set_num_threads(1)  # the engines need the other cores
    network = transformers.AutoModelForCausalLM.from_pretrained(model, dtype=torch.float32)
    with torch.inference_mode():
        logits = network(torch.tensor([[*tokens, *answer.tokens[:-1]]])).logits[0]
    logprobs = logits[len(tokens) - 1 :].log_softmax(-1)[range(len(answer.tokens)), answer.tokens]
    assert_same(answer, replace(answer, logprobs=logprobs.tolist()), tolerance)


def assert_the_host_ran(engine, num_ranks=1, graphs="FULL_AND_PIECEWISE", is_async=True):
    """Call it after a request. The defaults are those of both releases."""
    ranks = engine.what_runs()
    assert len(ranks) == num_ranks
    for rank in ranks:
        print(f"\nvllm-ascend {engine.release}, with no NPU")
        print("\n".join(f"  {name:17}{value}" for name, value in rank.items()))
        assert rank["platform"] == PLATFORM
        assert (rank["worker"], rank["runner"]) == (WORKER, RUNNERS[engine.release])
        assert (rank["graph_mode"], rank["async_scheduling"]) == (graphs, is_async)
        assert rank["captures"] > 0
        assert rank["replays"] > 0
