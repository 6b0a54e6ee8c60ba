"""What the tests on vllm-ascend's own worker assert: the hit, the output, and what ran."""

from types import SimpleNamespace

import torch

from testkit.answers import difference
from testkit.ascend.engine import STEP_TOKENS
from testkit.hosts.selected import NEWEST, STABLE

WORKER = "vllm_ascend.worker.worker.NPUWorker"
RUNNERS = {
    STABLE: "vllm_ascend.worker.model_runner_v1.NPUModelRunner",
    NEWEST: "vllm_ascend.worker.v2.model_runner.NPUModelRunner",
}
LENGTH = STEP_TOKENS + 44  # of a prompt with two whole blocks, and a part of a third
# A hit that ends where one of the cold request's steps ended repeats its sums exactly. Any other
# is cut into other steps, which round differently in 16 bits. Wrong KV moves a logprob far more.
SAME_STEPS, OTHER_STEPS = 1e-3, 0.03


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


def assert_own_hit(engine, tokens, num_tokens=STEP_TOKENS, max_tokens=4):
    """An engine computes a prompt, forgets it, and loads it. Returns the cold answer."""
    cold = compute(engine, tokens, max_tokens)
    engine.forget()
    assert_same(load(engine, tokens, num_tokens, max_tokens), cold)
    return cold


def assert_same(answer, cold, tolerance=SAME_STEPS):
    assert difference(answer, cold, tolerance) is None


def from_transformers(model, tokens, answer):
    """At each step of `answer`, the token that transformers would take, and its logprob."""
    import transformers

    torch.set_num_threads(1)  # the engines need the other cores
    network = transformers.AutoModelForCausalLM.from_pretrained(model, dtype=torch.float32)
    with torch.inference_mode():
        logits = network(torch.tensor([[*tokens, *answer.tokens[:-1]]])).logits
    logprobs, best = logits[0, len(tokens) - 1 :].log_softmax(-1).max(-1)
    return SimpleNamespace(tokens=best.tolist(), logprobs=logprobs.tolist())


def assert_the_host_ran(
    engine, num_ranks=1, graph_mode="FULL_AND_PIECEWISE", async_scheduling=True
):
    """Call it after a request. The defaults are those of both releases."""
    ranks = engine.what_runs()
    assert len(ranks) == num_ranks
    for rank in ranks:
        print(
            f"\nvllm-ascend {engine.release}: {rank['worker']} with {rank['runner']}; "
            f"{rank['graph_mode']} graphs, {rank['captures']} captured and {rank['replays']} "
            f"replayed; async scheduling {'on' if rank['async_scheduling'] else 'off'}"
        )
        assert (rank["worker"], rank["runner"]) == (WORKER, RUNNERS[engine.release])
        assert (rank["graph_mode"], rank["async_scheduling"]) == (graph_mode, async_scheduling)
        assert rank["captures"] > 0
        assert rank["replays"] > 0
