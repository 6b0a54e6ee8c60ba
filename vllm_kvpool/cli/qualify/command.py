"""The arguments of `kvpool qualify`, and what comes before and after its engines."""

import argparse
import json
import os
import shutil
import subprocess
import sys
import tempfile
from collections.abc import Iterator, Sequence
from contextlib import suppress
from pathlib import Path

from vllm_kvpool.cli import _transfer_config
from vllm_kvpool.cli._progress import progress
from vllm_kvpool.cli._signals import interruptible, uninterruptible
from vllm_kvpool.cli.engines import servers
from vllm_kvpool.cli.qualify import report
from vllm_kvpool.cli.qualify.cleanup import Cleanup
from vllm_kvpool.cli.qualify.flags import VISIBLE_DEVICES, Flags
from vllm_kvpool.cli.qualify.pool import Pool
from vllm_kvpool.cli.qualify.report import Row
from vllm_kvpool.cli.qualify.trial import FIRST, SECOND, StepError, Trial
from vllm_kvpool.errors import ConfigError


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.usage = (
        "%(prog)s MODEL [--kv-transfer-config JSON] [--config FILE] [--devices N,...] [--json] "
        "[-- FLAG...]"
    )
    parser.epilog = (
        "The engines answer on loopback, so flags for addresses, keys and KV events are left out. "
        "After SIGKILL, stop the engines yourself, and run `kvpool clear --namespace` with the "
        "namespace that the command printed."
    )
    parser.add_argument("model", metavar="MODEL", help="a name or a folder")
    _transfer_config.add_argument(parser)
    parser.add_argument(
        "--devices",
        metavar="N,...",
        default=os.environ.get(VISIBLE_DEVICES) or None,
        help=f"free NPUs, for one engine or better for two (default: {VISIBLE_DEVICES})",
    )
    # With "*", argparse would take no flags at once, and then refuse those after an option.
    flags = parser.add_argument(
        "flags", metavar="FLAG", nargs="+", default=[], help="the engine's other flags, after --"
    )
    flags.required = False


def run(args: argparse.Namespace) -> int:
    flags, pool = Flags(args.flags), Pool(args)
    shares = _shares(flags, args.devices)
    machine = report.machine()
    rows = list(_describe(machine, args.model, flags, pool))
    if args.config:
        fix = "Give the file's other settings as flags, after the --."
        rows.append(Row("engine", "note", "--config gave only the pool's settings", fix))
    with progress("Running kvpool doctor"):
        rows += _doctor(pool, shares[0])
    if report.passes(rows):
        rows += _try_engines(args.model, flags, pool, shares)
    facts = {"model": args.model, "namespace": pool.namespace, "machine": machine}
    print(report.as_json(facts, rows) if args.json else report.as_text(rows))
    return 0 if report.passes(rows) else 1


def _shares(flags: Flags, devices: str | None) -> list[str]:
    if devices is not None:
        return flags.share_out(devices)
    if not servers.on_cpu():
        raise ConfigError("name the NPUs that are free for the engines, as in --devices 0,1,2,3.")
    return ["", ""]


def _describe(
    machine: dict[str, str | None], model: str, flags: Flags, pool: Pool
) -> Iterator[Row]:
    yield Row("machine", "ok", ", ".join(f"{k} {value}" for k, value in machine.items() if value))
    sizes = ", ".join(f"{name} {size}" for name, size in flags.sizes.items())
    detail = f"{model} as {pool.settings.role}, {sizes}, with {' '.join(flags.names) or 'no flag'}"
    yield Row("engine", "ok", detail)
    if flags.dropped:
        yield Row("engine", "note", f"left out: {' '.join(flags.dropped)}")


def _doctor(pool: Pool, devices: str) -> Iterator[Row]:
    """In a process of its own, since a store's client may change variables and keep an NPU."""
    argv = [sys.executable, "-m", "vllm_kvpool.cli.main", "doctor", "--json"]
    argv.append(f"--kv-transfer-config={json.dumps(pool.ours())}")
    env = os.environ | ({VISIBLE_DEVICES: devices} if devices else {})
    done = subprocess.run(argv, env=env, capture_output=True, text=True, check=False)
    try:
        result = json.loads(done.stdout)
    except ValueError:
        print(done.stderr, file=sys.stderr)
        yield Row("doctor", "fail", f"it ended with status {done.returncode}, and no report")
        return
    if "error" in result:
        raise (ConfigError if done.returncode == 2 else OSError)(result["error"])
    for found in result["checks"]:
        status: report.Status = "note" if found["status"] == "warn" else found["status"]
        yield Row("doctor", status, f"{found['check']}: {found['detail']}", found["fix"])


def _try_engines(model: str, flags: Flags, pool: Pool, shares: Sequence[str]) -> list[Row]:
    folder = Path(tempfile.mkdtemp(prefix=f"{pool.namespace}-"))
    print(f"The namespace is {pool.namespace}, and the logs are in {folder}", file=sys.stderr)
    trial, cleanup = Trial(model, flags, pool, shares, folder), Cleanup(pool)
    with interruptible():
        try:
            trial.run()
        except StepError as error:
            trial.rows.append(error.row("engines"))
        finally:
            with uninterruptible():
                _say("Stopping the engines, and removing the run's objects")
                trial.stop()
                cleaned = list(cleanup.run())
            for row in cleaned if sys.exc_info()[0] else ():  # no report will say it
                _say(f"{row.detail}. {row.fix}")
    logs = {name: log for name in (FIRST, SECOND) if (log := folder / f"{name}.log").exists()}
    rows = [row for name, log in logs.items() for row in report.self_tests(name, log)]
    rows += [*trial.rows, *cleaned]
    if report.passes(rows) and not trial.built_in_has_failed:
        shutil.rmtree(folder)
    else:
        rows.append(Row("logs", "note", f"kept in {folder}; they have the engines' flags in full"))
    return rows


def _say(line: str) -> None:
    with suppress(OSError):  # Ctrl-C also ends a `tee`, and a hang-up the terminal
        print(line, file=sys.stderr)
