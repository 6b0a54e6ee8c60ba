"""`kvpool demo`: two real engines share a long prompt through a pool in a temporary folder."""

import argparse
import importlib.util
import json
import tempfile
import time
from contextlib import ExitStack
from pathlib import Path
from typing import Any

from vllm_kvpool.cli._output import table
from vllm_kvpool.cli._progress import progress
from vllm_kvpool.cli._signals import interruptible
from vllm_kvpool.cli.engines.client import Client, Completion, EngineError
from vllm_kvpool.cli.engines.servers import Engine, Router, SmallEngine, connector
from vllm_kvpool.errors import ConfigError

MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
SAVE_TIMEOUT_S = 60
COLOURS = ("red", "green", "blue", "yellow", "black", "white", "silver")
THINGS = ("kite", "violin", "compass", "lantern", "teapot", "helmet", "map", "drum", "scarf")
PROMPT = (
    "The only key to the station's lockers is kept by the old baker on Mill Street.\n"
    + "".join(f"Locker {n} holds a {COLOURS[n % 7]} {THINGS[n % 9]}.\n" for n in range(1, 330))
    + "The only key to the station's lockers is kept by"
)


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "--pd", action="store_true", help="split prefill and decode behind vllm-router"
    )
    parser.add_argument("--model", default=MODEL, help="a name or a folder (default: %(default)s)")


def run(args: argparse.Namespace) -> int:
    if args.pd and importlib.util.find_spec("vllm_router") is None:
        raise ConfigError("--pd needs the router. Run `pip install vllm-router`.")
    with interruptible(), ExitStack() as stack:
        folder = Path(stack.enter_context(tempfile.TemporaryDirectory(prefix="kvpool-demo-")))
        roles = ("kv_producer", "kv_consumer") if args.pd else ("kv_both", "kv_both")
        first, second = (
            stack.enter_context(_engine(args.model, role, folder, f"engine-{n}.log"))
            for n, role in enumerate(roles)
        )
        with progress(f"Starting two engines with {args.model}"):
            for engine in (first, second):
                engine.wait()
                engine.complete("Hello")  # an engine's first request is slow
        if args.pd:
            router = stack.enter_context(Router(first, second, log=folder / "router.log"))
            computed, pooled, cached = _hand_off(first, second, router)
        else:
            computed, pooled, cached = _share(first, second)
    report = {
        "model": args.model,
        "prompt_tokens": computed.prompt_tokens,
        "cached_tokens": cached,
        "outputs_agree": computed.tokens == pooled.tokens,
        "computed": {"ttft_s": computed.ttft_s, "text": computed.text},
        "pooled": {"ttft_s": pooled.ttft_s, "text": pooled.text},
    }
    print(json.dumps(report) if args.json else _table(report, args.pd))
    return 0 if report["outputs_agree"] and cached else 1


def _engine(model: str, role: str, folder: Path, log: str) -> Engine:
    pool = str(folder / "pool")
    kv = connector(role, backend="file", fs_storage_path=pool, discard_partial_chunks=False)
    return SmallEngine(model, log=folder / log, kv=kv)


def _share(first: Engine, second: Engine) -> tuple[Completion, Completion, int]:
    """The computed answer, the answer from the pool, and the tokens that the pool supplied."""
    saved = first.metric("vllm:kvpool_saved_tokens_total")
    computed = _ask("The first engine computes the prompt", first)
    deadline = time.monotonic() + SAVE_TIMEOUT_S
    while first.metric("vllm:kvpool_saved_tokens_total") < saved + computed.prompt_tokens - 1:
        if time.monotonic() > deadline:
            raise EngineError(f"The prompt was not saved. The engine's log ends:\n{first.tail()}")
        time.sleep(0.1)
    time.sleep(1)  # an engine spins for this long after its last step, on the same cores
    pooled = _ask("The second engine loads it from the pool", second)
    return computed, pooled, pooled.cached_tokens


def _hand_off(
    prefill: Engine, decode: Engine, router: Router
) -> tuple[Completion, Completion, int]:
    """As `_share`, with one engine prefilling for the other."""
    with progress("Starting vllm-router"):
        router.wait()
    computed = _ask("One engine does it all", prefill, cache_salt="not shared with the next")
    pooled = _ask("One engine prefills and the other decodes", router)
    # The router reports the prefiller's cached tokens, so ask the decoder.
    return computed, pooled, int(decode.metric("vllm:kvpool_loaded_tokens_total"))


def _ask(step: str, client: Client, **fields: Any) -> Completion:
    with progress(step):
        return client.complete(PROMPT, **fields)


def _table(report: dict[str, Any], pd: bool) -> str:
    names = ("One engine", "Prefill, then decode") if pd else ("First engine", "Second engine")
    answers = (report["computed"], report["pooled"])
    rows = [("", "First token", "Cached tokens", "  Answer")]
    for name, answer, cached in zip(names, answers, (0, report["cached_tokens"]), strict=True):
        rows.append((name, f"{answer['ttft_s']:.3f} s", f"{cached:,}", f"  {answer['text']!r}"))
    lines = [
        f"\nA prompt of {report['prompt_tokens']:,} tokens\n",
        *table(rows, ("<22", ">11", ">15", ""), gap=""),
        "\nThe outputs agree." if report["outputs_agree"] else "\nThe outputs DIFFER.",
    ]
    return "\n".join(lines)
