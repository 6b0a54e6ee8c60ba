"""The arguments of `kvpool copy`, and its run."""

import argparse
import json
import sys
from contextlib import ExitStack

from vllm_kvpool.cli import _config_file, _transfer_config
from vllm_kvpool.cli._output import printable
from vllm_kvpool.cli._salt import read_salt
from vllm_kvpool.cli._store import CommandStore
from vllm_kvpool.cli.copy import destination
from vllm_kvpool.cli.copy.copying import Copying
from vllm_kvpool.cli.copy.erasures import Erasures
from vllm_kvpool.cli.copy.listing import Selection
from vllm_kvpool.cli.copy.report import Report
from vllm_kvpool.errors import ConfigError
from vllm_kvpool.format import keys
from vllm_kvpool.logs import without_salt_tags
from vllm_kvpool.settings import Settings


def add_arguments(parser: argparse.ArgumentParser) -> None:
    _transfer_config.add_argument(parser)
    add = parser.add_argument
    add(
        "--to",
        metavar="JSON",
        required=True,
        help="the destination: its --kv-transfer-config, or the name of a file as for --config",
    )
    add("--namespace", metavar="NAME", help="only one namespace; '' is the default one")
    add("--salt", metavar="TEXT", help="only one cache_salt; - reads it from the input")
    add(
        "--allow-eviction",
        action="store_true",
        help="copy even if the destination has no room; it keeps what was used last",
    )


def run(args: argparse.Namespace) -> int:
    settings = _transfer_config.settings(args)
    sources = _stores(settings)
    to_settings, stores = _destination(args.to)
    selection = Selection(
        keys.PREFIXES if args.namespace is None else keys.namespace_prefixes(args.namespace),
        "" if args.salt is None else keys.salt_tag(read_salt(args.salt)),
    )
    reports = []
    with ExitStack() as connections:
        for store in (*sources, *stores):  # all of them, since any may know of an erasure
            connections.enter_context(store)
        erasures = Erasures([*sources, *stores])
        for store, its_sources in _routes(sources, stores).items():
            copying = Copying(its_sources, store, selection, erasures)
            copying.run(may_evict=args.allow_eviction)
            reports.append(report := copying.report)
            if args.namespace is None and settings.namespace != to_settings.namespace:
                report.warn(
                    f"objects keep their namespace, so those of {settings.namespace!r} give no "
                    f"hits in {to_settings.namespace!r}, which --to names."
                )
            for warning in destination.warnings(its_sources, store):
                report.warn(warning)
            if not args.json:
                _print(report)
    if args.json:
        print(json.dumps({"stores": [report.as_json() for report in reports]}))
    return 1 if any(report.error for report in reports) else 0


def _stores(settings: Settings) -> list[CommandStore]:
    return [CommandStore(name, settings.context(serving=False)) for name in settings.backends]


def _destination(text: str) -> tuple[Settings, list[CommandStore]]:
    if text.endswith((".yaml", ".yml")):  # as vLLM demands of the file's name
        text = str(_config_file.read(text, "--to")[_config_file.POOL])
    try:
        settings = _transfer_config.settings(argparse.Namespace(kv_transfer_config=text))
        return settings, _stores(settings)
    except ConfigError as error:
        raise ConfigError(f"--to: {error}") from None


def _routes(
    sources: list[CommandStore], stores: list[CommandStore]
) -> dict[CommandStore, list[CommandStore]]:
    """The sources of each store that has any. A tier is filled from its pool's other tiers."""
    twins = {
        store: each for store in stores for each in sources if destination.is_same(each, store)
    }
    if len(twins) == len(sources) == len(stores):
        where = " and ".join(store.backend.describe() for store in stores)
        raise ConfigError(f"--to names the source itself, {where}. Name another store.")
    routes = {store: [each for each in sources if each is not twins.get(store)] for store in stores}
    return {store: its_sources for store, its_sources in routes.items() if its_sources}


def _print(report: Report) -> None:
    if report.counts.total() or not report.error:
        print(*map(printable, report.as_lines()), sep="\n", flush=True)
    for message in filter(None, (*report.warnings, report.error)):
        print(f"kvpool copy: {printable(without_salt_tags(message))}", file=sys.stderr)
