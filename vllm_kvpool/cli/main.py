"""Chooses a command and turns its failures into exit codes.

Each command is a module with `add_arguments(parser)` and `run(args) -> int`. Only the chosen one
is imported, and `--json` is added for it, and `--config` if it works on a pool.
"""

import argparse
import importlib
import importlib.metadata
import io
import json
import os
import sys
from collections.abc import Sequence
from typing import Any, NoReturn

from vllm_kvpool.cli._output import printable
from vllm_kvpool.errors import ConfigError

COMMANDS = {
    "doctor": "check a pool's set-up, or find why two engines do not share",
    "stats": "show what a pool holds, by model and namespace",
    "clear": "remove one namespace, one salt, what has expired, or all that the pool wrote",
    "copy": "copy a pool's objects to another store",
    "bench": "measure a backend or replay a trace, without an engine",
    "demo": "watch a second engine answer from the pool",
    "qualify": "find out whether the pool is right and fast with your engine, on this machine",
}
_CONFIG_HELP = "the YAML file of `vllm serve --config`, for the pool's settings"


def main(argv: Sequence[str] | None = None) -> int:
    """0: done. 1: the pool or a check failed. 2: the command line or a setting is wrong."""
    argv = sys.argv[1:] if argv is None else argv
    try:
        parser, command = parsers(argv)
        args = parser.parse_args(argv)
    except ImportError as error:  # above all, an extension built for another Python or host
        print(f"kvpool: {error}. Reinstall vllm-kvpool on this host with pip.", file=sys.stderr)
        return 1
    if args.json and sys.stdout and sys.stdout is sys.__stdout__:
        _keep_stdout_for_python()
    if isinstance(sys.stdout, io.TextIOWrapper):
        sys.stdout.reconfigure(errors="backslashreplace")  # a namespace may be in any script
    try:
        if args.config is not None:
            command.set_defaults(**_read_config(args, command))
            args = parser.parse_args(argv)  # so that a flag wins over the file, as in vLLM
        code = int(args.run(args))
        sys.stdout.flush()
        return code
    except KeyboardInterrupt:
        return 130
    except BrokenPipeError:  # as in `kvpool stats | head`; Python would flush again at exit
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
        return 141
    except (ConfigError, OSError) as error:
        _report(args, str(error))
        return 2 if isinstance(error, ConfigError) else 1
    except MemoryError:
        pass  # only past this block is all that the command held freed
    _report(args, "out of memory. Raise this process's limit, or give it less to do.")
    return 1


def _report(args: argparse.Namespace, error: str) -> None:
    lines = f"kvpool {args.command}: {error}".split("\n")
    print(*map(printable, lines), sep="\n", file=sys.stderr)
    if args.json:
        print(json.dumps({"error": error}))


class _Parser(argparse.ArgumentParser):
    def error(self, message: str) -> NoReturn:
        super().error(printable(message))


def _keep_stdout_for_python() -> None:
    """MemCache's library logs to standard output, which would break the JSON there."""
    if sys.stderr:
        own = os.dup(1)
        os.dup2(2, 1)
        sys.stdout = os.fdopen(own, "w", encoding=sys.stdout.encoding)


def _read_config(args: argparse.Namespace, command: argparse.ArgumentParser) -> dict[str, Any]:
    from vllm_kvpool.cli import _config_file  # late, as the commands are

    if (default := command.get_default(_config_file.POOL)) is None:
        raise ConfigError("--config names a pool, and this command takes none. Leave it out.")
    return _config_file.read(args.config, "--config", needs_pool=args.kv_transfer_config is default)


def parsers(argv: Sequence[str]) -> tuple[argparse.ArgumentParser, argparse.ArgumentParser]:
    """That of the whole command line, and that of the command which it names."""
    parser = _Parser(prog="kvpool", description="Look after a vLLM KV cache pool.")
    version = importlib.metadata.version("vllm-kvpool")
    parser.add_argument("--version", action="version", version=f"kvpool {version}")
    parser.add_argument("--config", metavar="FILE", help=_CONFIG_HELP)
    commands = parser.add_subparsers(dest="command", required=True, metavar="COMMAND")
    for name, summary in COMMANDS.items():
        description = f"{summary.capitalize()}."
        commands.add_parser(name, help=summary, description=description, add_help=False)
    name = parser.parse_known_args(argv)[0].command
    command, module = commands.choices[name], importlib.import_module(f"vllm_kvpool.cli.{name}")
    command.add_argument("-h", "--help", action="help", help="show this help message and exit")
    module.add_arguments(command)
    if command.get_default("kv_transfer_config"):
        # With no default, which would replace a value from before the command's name.
        command.add_argument(
            "--config", metavar="FILE", default=argparse.SUPPRESS, help=_CONFIG_HELP
        )
    command.add_argument("--json", action="store_true", help="print JSON, for scripts")
    command.set_defaults(run=module.run)
    return parser, command


if __name__ == "__main__":
    sys.exit(main())
