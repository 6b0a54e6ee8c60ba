"""What DeepSeek-V4's groups cost: the scheduler's time in a lookup, and the bytes in the pool.

This runs in the simulation, on vllm-ascend's own model classes, planner and scheduler. It prints
its samples as JSON. The sockets are simulated, so no time includes ZMQ's send. A poll for the
answer runs the worker's part on this thread, so only the ratio means something.
"""

import json
import sys
import time
from collections import defaultdict
from collections.abc import Callable, Iterator
from typing import Any

from benchmarks.fleet import in_turn
from benchmarks.report import Invalid, Table
from testkit import families
from testkit.hosts import launch

PROMPT_TOKENS = 128 << 10
ROUNDS = 21
PLAIN, COMPRESSED = "GQA", "DeepSeek-V4"
FAMILY_OF = {PLAIN: "gqa", COMPRESSED: "deepseek_v4"}
LOOKUP_CALLS = ("on_new_request", "get_num_new_matched_tokens")
STORED, USED = "stored", "read by the hits at all boundaries"


def compressed(smoke: bool) -> Iterator[Table]:
    sizes = (8192, 1) if smoke else (PROMPT_TOKENS, ROUNDS)
    run = launch.run(families.HOST, "-m", __name__, *map(str, sizes), capture_output=True)
    if run.returncode:
        raise Invalid(run.stderr[-2000:])
    samples = json.loads(run.stdout.splitlines()[-1])
    table = Table(f"Scheduler thread: a lookup of {sizes[0]:,} tokens", "CPU ms", samples["lookup"])
    table.ratio(COMPRESSED, PLAIN, at_most=2)
    yield table
    table = Table(f"{COMPRESSED}: the objects of that prompt", "MB", samples["bytes"])
    table.ratio(STORED, USED, at_most=1.1)
    yield table


def _measure(num_tokens: int, num_rounds: int) -> dict[str, Any]:
    from testkit.sim.families.engine import FamilyWorld
    from testkit.sim.model import Ask, tokens

    prompt = tokens(0, num_tokens + 1)
    limit = 2 * num_tokens
    flags = {"max_model_len": limit, "hf_overrides": {"max_position_embeddings": limit}}
    spent_ms: list[float] = []
    lookup_ms = defaultdict(list)

    def hit(engine: Any, end_token: int) -> None:
        if world.serve(engine, Ask(prompt[: end_token + 1])).cached != end_token:
            raise Invalid(f"a prompt of {end_token} tokens did not hit")

    with FamilyWorld() as world:
        engines = {
            side: world.start(family, flags=flags, prefix_cache=False, blocks=4096)
            for side, family in FAMILY_OF.items()
        }
        world.serve(engines[COMPRESSED], Ask(prompt))
        boundary = engines[COMPRESSED].boundary
        for end_token in range(boundary, num_tokens + 1, boundary):
            hit(engines[COMPRESSED], end_token)
        sizes = world.store.sizes
        megabytes = {
            STORED: [sum(sizes.values()) / 1e6],
            USED: [sum(sizes[key] for key in world.store.gets) / 1e6],
        }

        world.serve(engines[PLAIN], Ask(prompt))
        for engine in engines.values():
            connector = engine.scheduler.connector
            for name in LOOKUP_CALLS:
                setattr(connector, name, _timed(getattr(connector, name), spent_ms))
        for _, turns in in_turn(list(engines), range(num_rounds)):
            for side in turns:
                spent_ms.clear()
                hit(engines[side], num_tokens)
                lookup_ms[side].append(sum(spent_ms))
    return {"lookup": lookup_ms, "bytes": megabytes}


def _timed(function: Callable[..., Any], spent_ms: list[float]) -> Callable[..., Any]:
    def timed(*args: Any) -> Any:
        started = time.thread_time()
        result = function(*args)
        spent_ms.append((time.thread_time() - started) * 1e3)
        return result

    return timed


if __name__ == "__main__":
    print(json.dumps(_measure(*map(int, sys.argv[1:]))))
