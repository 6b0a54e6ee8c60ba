"""Traffic for two engines, in waves: requests that are sent together, and need no other of them."""

import random
from collections import defaultdict
from collections.abc import Iterator, Sequence
from typing import NamedTuple

from benchmarks.report import Invalid
from testkit import models

OPENING_TOKENS = 1024  # a document, or a long system prompt
QUESTION_TOKENS = range(48, 145)
TOKENS_PER_ID, MAX_IDS = 16, 33  # an id is 512 tokens in the trace

_WORDS = range(models.FIRST_WORD, models.VOCAB)


class Request(NamedTuple):
    tokens: list[int]
    follows: int | None = None  # the request whose prompt and answer come before `tokens`


Wave = list[Request]


def conversations(count: int, turns: int) -> list[Wave]:
    """Each wave has a turn of every conversation. Their order moves on by one each time, so a
    conversation's turns go to the engines in turn."""
    rng = random.Random(0)
    waves = [[Request(rng.choices(_WORDS, k=OPENING_TOKENS)) for _ in range(count)]]
    for turn in range(turns - 1):
        earlier = [turn * count + (place + 1) % count for place in range(count)]
        lengths = rng.choices(QUESTION_TOKENS, k=count)
        questions = [rng.choices(_WORDS, k=length) for length in lengths]
        waves.append(list(map(Request, questions, earlier)))
    return waves


def trace_slice(trace: Sequence[Sequence[int]], count: int, wave_size: int) -> list[Wave]:
    """Whole conversations, picked at random, in the trace's order. Turns are minutes apart, so a
    run of consecutive requests would lose the trace's reuse."""
    turns = defaultdict(list)
    for number, ids in enumerate(trace):
        if ids:
            turns[_conversation(ids)].append(number)
    chosen = list(turns.values())
    random.Random(0).shuffle(chosen)
    numbers = [number for conversation in chosen for number in conversation][:count]
    if len(numbers) < 2:
        raise Invalid("the trace needs at least two requests")
    waves = _in_waves([trace[number][:MAX_IDS] for number in sorted(numbers)], wave_size)
    return [[Request(_tokens(ids)) for ids in wave] for wave in waves]


def _in_waves(requests: list[Sequence[int]], size: int) -> Iterator[list[Sequence[int]]]:
    """A turn waits for a later wave than that of its conversation's last one."""
    while requests:
        wave, later = {}, []
        for ids in requests:
            if len(wave) < size and _conversation(ids) not in wave:
                wave[_conversation(ids)] = ids
            else:
                later.append(ids)
        yield list(wave.values())
        requests = later


def _conversation(ids: Sequence[int]) -> tuple[int, ...]:
    """The first block is often a system prompt that all share."""
    return tuple(ids[:2])


def _tokens(ids: Sequence[int]) -> list[int]:
    return [token for each in ids for token in random.Random(each).choices(_WORDS, k=TOKENS_PER_ID)]
