"""Time to first token of a hit, beside the engine's own cache and the peers."""

import statistics
from collections import defaultdict
from collections.abc import Iterator, Sequence
from functools import partial
from typing import NamedTuple

from benchmarks.fleet import PLAIN, Fleet, Side, in_turn, verify
from benchmarks.report import Invalid, Table
from vllm_kvpool.cli.engines.client import Completion
from vllm_kvpool.cli.engines.servers import Engine

ROUNDS, MOONCAKE_ROUNDS, STOCK_ROUNDS, FIXED_ROUNDS, MISS_ROUNDS = 96, 24, 24, 80, 16
BUILTIN_ROUNDS = 48
OUTPUT_TOKENS = 1  # whose logprob depends on all of the KV
ONE_BLOCK = 129  # and the token that is always computed
TITLE, NO_CACHE = "Time to first token", "no cache"

OWN_CACHE = Side("own prefix cache", flags=PLAIN.flags)
MEMORY_WRITER = Side("the writer on memory", "ours", "memory", pool="memory")
MEMORY = Side("ours on memory", "ours", "memory", pool="memory")
FILE = Side("ours on file", "ours", "file")
LMCACHE = Side("LMCache", "lmcache")
# Each connector has a master with one segment, which lies in its first engine.
OURS_OWN = Side("ours, own segment", "ours", "own", pool="ours")
OURS_OTHER = Side("ours, another process", "ours", "other", pool="ours")
PEER_OWN = Side("peer, own segment", "peer", "own", pool="peer")
PEER_OTHER = Side("peer, another process", "peer", "other", pool="peer")
OURS_TCP = Side("ours, over TCP", "ours", "other", pool="peer")  # whose segment cannot be mapped
# The same, beside vllm-ascend's connector, on a model with much KV and little to compute.
_wide = partial(Side, model="wide")
WIDE_PLAIN = _wide(OWN_CACHE.label, flags=PLAIN.flags)
BUILTIN_OWN = _wide("built-in, own segment", "builtin", "own", pool="builtin")
BUILTIN_OTHER = _wide("built-in", "builtin", "other", pool="builtin")
WIDE_TCP = _wide("ours over TCP", "ours", "other", pool="builtin")
WIDE_OWN = _wide("wide, own segment", "ours", "own", pool="ours")
WIDE_OTHER = _wide("ours on one host", "ours", "other", pool="ours")


def shared_memory(fleet: Fleet) -> Iterator[Table]:
    hits = _Hits(fleet, ROUNDS)
    engines = fleet.only(OWN_CACHE, MEMORY_WRITER, LMCACHE, FILE)
    cold_ms = [hits.compute(side, engine) for side, engine in engines.items()]
    whole, evened = hits.measure("shared memory", fleet.only(OWN_CACHE, MEMORY, LMCACHE, FILE))
    whole.paired(MEMORY.label, LMCACHE.label, at_most=0.75)
    whole.paired(FILE.label, LMCACHE.label, at_most=0.9)
    for table in (whole, evened):
        table.paired(MEMORY.label, OWN_CACHE.label, at_most=1.3)
        table.paired_difference(MEMORY.label, OWN_CACHE.label)
        yield table

    warm_ms = whole.sides[MEMORY.label]["samples"]
    samples = {NO_CACHE: cold_ms, MEMORY.label: warm_ms}
    table = Table("The same prompt when each engine first computed it", "ms", samples)
    table.ratio(NO_CACHE, MEMORY.label, at_least=30)
    yield table


def mooncake(fleet: Fleet) -> Iterator[Table]:
    """The peer reads another process's segment over TCP, whichever host that is on."""
    hits = _Hits(fleet, MOONCAKE_ROUNDS)
    for side, engine in fleet.only(PLAIN, PEER_OWN, OURS_OWN).items():
        hits.compute(side, engine)
    engines = fleet.only(PEER_OWN, OURS_OWN, PEER_OTHER, OURS_OTHER)
    for table in hits.measure("Mooncake on one host", engines):
        table.paired(OURS_OWN.label, PEER_OWN.label, at_most=1.0)
        table.paired(OURS_OTHER.label, PEER_OTHER.label, at_most=0.5)
        yield table

    engines = fleet.only(PEER_OWN, PEER_OTHER, OURS_TCP)
    hits.compute(OURS_TCP, engines[OURS_TCP])
    readers = {side: engines[side] for side in (PEER_OTHER, OURS_TCP)}
    for table in hits.measure("Mooncake as from another host", readers):
        table.paired(OURS_TCP.label, PEER_OTHER.label, at_most=0.85)
        yield table


def builtin(fleet: Fleet) -> Iterator[Table]:
    """Each side reads another process's segment, which the built-in connector does over TCP.

    The engine is vLLM's CPU engine, since on vllm-ascend's own worker the time would be that of the
    stand-ins. The model has 32 KiB of KV a token, as one rank of Qwen3-32B at TP 8 has.
    """
    hits = _Hits(fleet, BUILTIN_ROUNDS)
    for side, engine in fleet.only(WIDE_PLAIN, BUILTIN_OWN, WIDE_TCP).items():
        hits.compute(side, engine)
    engines = fleet.only(WIDE_PLAIN, BUILTIN_OWN, BUILTIN_OTHER, WIDE_TCP)
    readers = {side: engines[side] for side in (WIDE_PLAIN, BUILTIN_OTHER, WIDE_TCP)}
    for table in hits.measure("Mooncake as from another host", readers):
        table.paired(WIDE_TCP.label, BUILTIN_OTHER.label, at_most=0.4)
        table.paired(WIDE_PLAIN.label, BUILTIN_OTHER.label)  # what a load in no time would give
        yield table

    engines = fleet.only(BUILTIN_OWN, BUILTIN_OTHER, WIDE_OWN, WIDE_OTHER)
    hits.compute(WIDE_OWN, engines[WIDE_OWN])
    readers = {side: engines[side] for side in (BUILTIN_OTHER, WIDE_OTHER)}
    for table in hits.measure("Mooncake on one host", readers):
        table.paired(WIDE_OTHER.label, BUILTIN_OTHER.label, at_most=0.4)
        yield table


def fixed_cost(fleet: Fleet) -> Iterator[Table]:
    """The forward pass is the same on both sides and has most of the noise, so it is taken off."""
    engines = fleet.only(OWN_CACHE, MEMORY)
    hit = fleet.prompt(ONE_BLOCK)
    for engine in engines.values():
        engine.complete(hit, OUTPUT_TOKENS)
    misses = [fleet.prompt(ONE_BLOCK) for _ in fleet.rounds(MISS_ROUNDS)]
    hits = [hit for _ in fleet.rounds(FIXED_ROUNDS)]
    yield from _costs(fleet, engines, "A hit of one block", hits, cached=ONE_BLOCK - 1)
    yield from _costs(fleet, engines, "A miss of one block", misses, cached=0)


def _costs(
    fleet: Fleet,
    engines: dict[Side, Engine],
    title: str,
    prompts: Sequence[list[int]],
    cached: int,
) -> Iterator[Table]:
    whole_ms, outside_ms, num_steps = (defaultdict(list) for _ in range(3))
    fleet.pause()
    for number, turns in in_turn(list(engines), range(len(prompts))):
        timed = {side: _time(fleet, engines[side], prompts[number]) for side in turns}
        for side, each in timed.items():
            verify(side.label, each.answer, timed[OWN_CACHE].answer, cached)
            whole_ms[side.label].append(each.whole_ms)
            outside_ms[side.label].append(each.whole_ms - each.forward_ms)
            num_steps[side.label].append(each.num_steps)
    for what, unit, samples in (
        ("time to first token", "ms", whole_ms),
        ("of that, outside the forward pass", "ms", outside_ms),
        ("engine steps to the first token", "steps", num_steps),
    ):
        table = Table(f"{title}: {what}", unit, samples)
        table.paired_difference(MEMORY.label, OWN_CACHE.label)
        yield table


class _Hits:
    """One prompt. The first engine to compute it must have no connector."""

    def __init__(self, fleet: Fleet, num_rounds: int) -> None:
        self._fleet, self._num_rounds, self._prompt = fleet, num_rounds, fleet.prompt()
        self._expected: Completion | None = None

    def compute(self, side: Side, engine: Engine) -> float:
        """Returns the miss's milliseconds, once the engine hits on what it has stored."""
        miss = engine.complete(self._prompt, OUTPUT_TOKENS)
        self._expected = self._expected or miss
        verify(side.label, miss, self._expected, cached=0)
        for _ in range(3):
            self._fleet.pause(at_least_s=0.5)
            if engine.complete(self._prompt, 1).cached_tokens == len(self._prompt) - 1:
                self._fleet.pause()
                return miss.ttft_s * 1e3
        raise Invalid(f"{side.label} does not hit on what it has computed")

    def measure(self, title: str, engines: dict[Side, Engine]) -> tuple[Table, Table]:
        """The times as they are, and the same with the forward pass's noise taken out.

        Every side makes the same forward pass, so in the second table each has the median one.
        That narrows the intervals, but would hide a connector that slows the pass itself.
        """
        for side, engine in engines.items():  # untimed, and it shows that another engine's KV hits
            self._hit(side, engine)
        hits = defaultdict(list)
        rounds = self._fleet.rounds(STOCK_ROUNDS if self._fleet.stock else self._num_rounds)
        for _, turns in in_turn(list(engines), rounds):
            for side in turns:
                hits[side.label].append(self._hit(side, engines[side]))
        forward_ms = statistics.median(hit.forward_ms for each in hits.values() for hit in each)
        whole = {side: [hit.whole_ms for hit in each] for side, each in hits.items()}
        evened = {
            side: [hit.whole_ms - hit.forward_ms + forward_ms for hit in each]
            for side, each in hits.items()
        }
        return (
            Table(f"{TITLE}, {len(self._prompt):,} tokens: {title}", "ms", whole),
            Table(f"The same, with every forward pass taken as {forward_ms:.0f} ms", "ms", evened),
        )

    def _hit(self, side: Side, engine: Engine) -> "_Timed":
        assert self._expected is not None
        timed = _time(self._fleet, engine, self._prompt)
        verify(side.label, timed.answer, self._expected, cached=len(self._prompt) - 1)
        return timed


class _Timed(NamedTuple):
    answer: Completion
    whole_ms: float  # to the first token, at the client
    forward_ms: float  # of that, the worker's time in the first step that runs the model
    num_steps: int  # up to that one, and with it


def _time(fleet: Fleet, engine: Engine, prompt: list[int]) -> _Timed:
    """Of an idle engine, which is idle again when this returns."""
    _take_steps(engine)
    answer = engine.complete(prompt, OUTPUT_TOKENS)
    steps = _take_steps(engine)
    fleet.pause()
    first = next(at for at, (num_tokens, _) in enumerate(steps) if num_tokens)
    return _Timed(answer, answer.ttft_s * 1e3, steps[first][1] * 1e3, first + 1)


def _take_steps(engine: Engine) -> list[tuple[int, float]]:
    """The tokens and the worker's seconds of each step since the last call."""
    [steps] = engine.post("/collective_rpc", {"method": "take_steps"})["results"]
    return steps
