"""How fast one engine prefills, hits, and decodes while it saves."""

import statistics
from collections.abc import Iterator, Mapping
from dataclasses import dataclass, replace

from vllm_kvpool.cli.qualify.cases import Cases
from vllm_kvpool.cli.qualify.engine import Engine
from vllm_kvpool.cli.qualify.report import Row, Status

ROUNDS = 3
OURS, HOSTS, NO_POOL = "kvpool", "built_in", "no_pool"
_NAMES = {OURS: "this pool", HOSTS: "the built-in connector", NO_POOL: "no pool"}


@dataclass(frozen=True)
class Timing:
    """Medians. The first two are the time to a long prompt's first token."""

    cold_s: float
    hit_s: float | None  # None if it never hit
    token_s: float  # of a request that decodes while new prompts are computed and saved
    prompt_tokens: int


def measure(engine: Engine, cases: Cases, *, has_pool: bool = True) -> Timing:
    colds, hits, tokens = [], [], []
    for _ in range(ROUNDS):
        prompt = replace(cases.long(), max_tokens=1)
        colds.append(engine.ask(prompt, logprobs=False).seconds)
        engine.forget()
        if has_pool and (again := engine.ask(prompt, logprobs=False)).hit:
            hits.append(again.seconds)
        decoded, *_others = engine.ask_together(cases.burst(), logprobs=False)
        tokens.append(decoded.seconds / len(decoded.tokens))
        engine.settle()
    median = statistics.median
    return Timing(median(colds), median(hits) if hits else None, median(tokens), len(prompt.tokens))


def rows(timings: Mapping[str, Timing]) -> Iterator[Row]:
    """Only a pool that does not hit fails. How fast is fast enough is for the operator to say."""
    ours, plain = timings[OURS], timings[NO_POOL]
    length = f"{ours.prompt_tokens:,} tokens"
    yield _row("cold prefill", length, {side: each.cold_s for side, each in timings.items()})
    hits = {side: each.hit_s for side, each in timings.items() if side != NO_POOL}
    status: Status = "ok"
    fix = ""
    if ours.hit_s is None:
        status, fix = "fail", "Check that the pool has room for a prompt of this length."
    elif ours.hit_s > plain.cold_s:
        status, fix = "note", "A hit is slower than a prefill. Try `kvpool bench` on the store."
    yield _row("hit", length, hits)._replace(status=status, fix=fix)
    tokens = {side: each.token_s for side, each in timings.items()}
    yield _row("decoding", "a token, beside new prompts", tokens)


def _row(check: str, what: str, seconds: Mapping[str, float | None]) -> Row:
    times = (
        f"{'no hit' if value is None else f'{value * 1000:,.1f} ms'} with {_NAMES[side]}"
        for side, value in seconds.items()
    )
    values = {f"{side}_s": value for side, value in seconds.items()}
    return Row(check, "ok", f"{what}: {', '.join(times)}", values=values)
