"""Whether answers from the pool are right, by the measure of an engine that has no pool.

A hit changes which kernels compute a prompt's last tokens, and so their rounding. That is the
model's noise. A check counts only if wrong KV would have moved its answers by clearly more.
"""

import math
import statistics
from collections.abc import Sequence
from dataclasses import dataclass, replace

from vllm_kvpool.cli.qualify.cases import Cases, Prompt
from vllm_kvpool.cli.qualify.engine import Answer, Engine
from vllm_kvpool.cli.qualify.report import Row

NOISE_MARGIN = 3  # the tolerance is so many times the largest noise that was seen
MIN_TOLERANCE = 0.05  # a few dozen answers may show no noise on a model that has some
SIGNAL_MARGIN = 2  # wrong KV must move a logprob by so many tolerances

_FIXES = {
    "not_stored": "Check that the pool has room for the run's prompts, and read the engines' logs.",
    "expired": "Raise ttl_s for this command, above the time that an engine takes to start.",
    "load_failed": "The store failed, or gave other bytes. Check its memory, disks and network.",
    "cheaper_to_compute": "The store is slower than a prefill. Measure it with `kvpool bench`.",
}


@dataclass(frozen=True)
class Reference:
    """What an engine with no pool makes of the run's prompts."""

    right: dict[Prompt, Answer]
    signals: dict[Prompt, float]  # how far wrong KV moves each answer
    noise: float

    @property
    def tolerance(self) -> float:
        return max(MIN_TOLERANCE, NOISE_MARGIN * self.noise)

    def row(self) -> Row:
        detail = f"with no pool, logprobs vary by {self.noise:.3f}; {self.tolerance:.3f} is allowed"
        return Row("noise", "ok", detail, values={"noise": self.noise, "tolerance": self.tolerance})


def learn(engine: Engine, prompts: Sequence[Prompt], cases: Cases, *, sparse: bool) -> Reference:
    """Ask for each answer alone, then again in a batch, and then for its second half alone."""
    right = {prompt: engine.ask(prompt) for prompt in prompts}
    noises = list(map(distance, right.values(), engine.ask_together(prompts)))
    engine.forget()
    # Here a prefill computes what decoding did before. Sparse decoding differs in that by design.
    for prompt, answer in () if sparse else right.items():
        half = len(answer.tokens) // 2
        longer = replace(prompt, tokens=(*prompt.tokens, *answer.tokens[:half]), max_tokens=half)
        rest = Answer(answer.tokens[half:], answer.logprobs[half:])
        noises.append(distance(rest, engine.ask(longer)))
    signals = {
        prompt: distance(answer, engine.ask(cases.with_wrong_kv(prompt)))
        for prompt, answer in right.items()
    }
    return Reference(right, signals, max(noises))


def distance(one: Answer, other: Answer) -> float:
    """The most that two answers differ in the logprob of a token that either of them chose.

    Rounding can break a tie the other way, and what follows then cannot be compared.
    """
    if not len(one.logprobs) == len(other.logprobs) == len(one.tokens) == len(other.tokens) > 0:
        return math.inf
    largest = 0.0
    steps = zip(one.tokens, other.tokens, one.logprobs, other.logprobs, strict=True)
    for *chosen, ones, others in steps:
        for token in chosen:
            gap = abs(_logprob(ones, token) - _logprob(others, token))
            largest = max(largest, math.inf if math.isnan(gap) else gap)
        if chosen[0] != chosen[1]:
            break
    return largest


def _logprob(likeliest: dict[int, float], token: int) -> float:
    """For a token that is not among them, the most that it can be."""
    return likeliest.get(token, min(likeliest.values()))


def judge(check: str, answers: dict[Prompt, Answer], reference: Reference) -> Row:
    hit = sum(answer.hit for answer in answers.values())
    least = sum(prompt.least_hit for prompt in answers)
    off = max(distance(answer, reference.right[prompt]) for prompt, answer in answers.items())
    signal = statistics.median_low(reference.signals[prompt] for prompt in answers)
    tolerance = reference.tolerance
    values = {"hit_tokens": hit, "expected_tokens": least, "difference": off, "signal": signal}
    detail = f"hit {hit:,} of {least:,} tokens; logprobs off by {off:.3f}"
    short = [answer for prompt, answer in answers.items() if answer.hit < prompt.least_hit]
    if off > tolerance:
        detail += f", which is WRONG: the tolerance is {tolerance:.3f}"
        return Row(check, "fail", detail, "Do not serve with this pool. Report this table.", values)
    if short:
        reason = short[0].reason
        fix = _FIXES.get(reason, "Read the engines' logs.")
        return Row(check, "fail", f"{detail}; a hit fell short: {reason}", fix, values)
    if signal < SIGNAL_MARGIN * tolerance:
        detail += (
            f", but this cannot tell right KV from wrong: wrong KV moves them by {signal:.3f}, "
            f"and the tolerance is {tolerance:.3f}"
        )
        fix = "Try a trained model, or flags with which it repeats its answers more closely."
        return Row(check, "fail", detail, fix, values)
    return Row(check, "ok", f"{detail}, and by {signal:.3f} with wrong KV", values=values)
