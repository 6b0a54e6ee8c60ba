"""The arguments of `kvpool bench`, and its run."""

import argparse
import json
from collections.abc import Callable
from pathlib import Path

from vllm_kvpool.cli import _transfer_config
from vllm_kvpool.cli._signals import interruptible
from vllm_kvpool.cli.bench import speed, trace
from vllm_kvpool.cli.bench.shape import ITEM_BYTES, read_shape
from vllm_kvpool.cli.bench.trace_file import MAX_BLOCK_SIZE
from vllm_kvpool.errors import ConfigError


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.epilog = (
        "After SIGKILL, up to one prompt's objects stay until they are evicted, or until "
        f"`kvpool clear --namespace {speed.NAMESPACE}`."
    )
    add = parser.add_argument
    add("--model", type=Path, help="a model's folder or config.json (default: Qwen3-8B's shape)")
    add("--dtype", choices=ITEM_BYTES, help="the KV cache's type (default: the model's)")
    add(
        "--block-size",
        type=_count(MAX_BLOCK_SIZE),
        metavar="N",
        help="tokens in a block (default: 128, or a trace's own)",
    )
    _add_speed_flags(parser.add_argument_group("measuring a backend"))
    add = parser.add_argument_group("sizing a pool, with no store").add_argument
    add("--trace", type=Path, metavar="PATH", help="replay a trace, or an engine's trace_path")
    add(
        "--capacity",
        nargs="+",
        action="extend",
        default=[],
        metavar="SIZE",
        help="the capacities to try, in blocks or such as 200GB",
    )
    add("--plot", type=Path, metavar="FILE", help="draw hit rate against capacity (.png, .svg)")


def _add_speed_flags(group: argparse._ActionsContainer) -> None:
    _transfer_config.add_argument(group)
    add = group.add_argument
    for flag, default, most, meaning in (
        ("--tp", 1, 1024, "measure one of N ranks"),
        ("--tokens", 4096, 1 << 24, "tokens in the prompt"),
        ("--rounds", 5, 10_000, "timed rounds"),
    ):
        described = f"{meaning} (default: {default})"
        add(flag, type=_count(most), default=default, metavar="N", help=described)
    add("--allow-eviction", action="store_true", help="run even if the store may have to evict")


def _refuse_speed_flags(args: argparse.Namespace) -> None:
    _add_speed_flags(parser := argparse.ArgumentParser())
    for name, default in vars(parser.parse_args([])).items():
        if getattr(args, name) != default:
            raise ConfigError(
                f"--{name.replace('_', '-')} has no effect with --trace, which sizes a whole pool "
                "with no store. Leave one of them out."
            )


def run(args: argparse.Namespace) -> int:
    with interruptible():
        _report(args)
    return 0


def _report(args: argparse.Namespace) -> None:
    shape = read_shape(args.model, args.dtype)
    if args.trace:
        _refuse_speed_flags(args)
        figure = args.plot and trace.new_figure(args.plot)
        result = {"trace": str(args.trace), "model": shape.name}
        result |= trace.report(args.trace, args.capacity, args.block_size, shape.token_bytes)
        print(json.dumps(result) if args.json else trace.table(result))
        if figure:
            trace.plot(result, figure, args.plot)
    elif args.capacity or args.plot:
        raise ConfigError("--capacity and --plot describe a replay. Add --trace FILE.")
    else:
        result = speed.measure(
            _transfer_config.settings(args),
            shape,
            tp_size=args.tp,
            block_size=args.block_size or 128,
            tokens=args.tokens,
            rounds=args.rounds,
            allow_eviction=args.allow_eviction,
        )
        print(json.dumps(result) if args.json else speed.table(result))


def _count(most: int) -> Callable[[str], int]:
    def count(text: str) -> int:
        if not (text.isdecimal() and 1 <= int(text) <= most):
            raise argparse.ArgumentTypeError(f"{text!r} is not a whole number from 1 to {most}")
        return int(text)

    return count
