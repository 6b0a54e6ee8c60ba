"""The arguments of `kvpool clear`, and its run."""

import argparse
import json
import re
import sys
from contextlib import ExitStack
from dataclasses import replace

from vllm_kvpool.cli import _transfer_config
from vllm_kvpool.cli._contents import contents_table
from vllm_kvpool.cli._output import printable
from vllm_kvpool.cli._salt import read_salt
from vllm_kvpool.cli._store import CommandStore
from vllm_kvpool.cli.clear import scopes
from vllm_kvpool.cli.clear.clearing import Clearing, warn
from vllm_kvpool.cli.clear.salt import Salt
from vllm_kvpool.errors import ConfigError
from vllm_kvpool.format import keys
from vllm_kvpool.settings import Settings


def add_arguments(parser: argparse.ArgumentParser) -> None:
    _transfer_config.add_argument(parser)
    scope = parser.add_mutually_exclusive_group()
    scope.add_argument("--namespace", metavar="NAME", help="one namespace; '' is the default one")
    scope.add_argument("--all", action="store_true", help="every namespace")
    scope.add_argument("--salt", metavar="TEXT", help="one cache_salt; - reads it from the input")
    scope.add_argument("--expired", action="store_true", help="what is past its time to live")
    scope.add_argument(
        "--older", action="store_true", help="the older formats that migrate_from reads"
    )
    parser.add_argument(
        "--fingerprint", metavar="HEX", help="one row of `kvpool stats`; --namespace narrows it"
    )
    parser.add_argument("-y", "--yes", action="store_true", help="do not ask first")


def run(args: argparse.Namespace) -> int:
    settings = _transfer_config.settings(args)
    if settings.absent_arena:  # the engines' hosts may have one, of which the user must hear
        options = {**settings.options, "memory_name": settings.absent_arena}
        settings = replace(settings, backends=("memory", *settings.backends), options=options)
    scope = _scope(args, settings)
    context = settings.context(serving=False)
    # Slowest tier first, or a read would promote its objects into a tier just cleared.
    clearings = [Clearing(CommandStore(name, context)) for name in reversed(settings.backends)]
    # What has expired is never served again, so there is nothing to ask.
    if not (args.yes or args.expired or _confirmed(scope, clearings)):
        raise OSError("nothing was removed")
    with ExitStack() as connections:
        for clearing in clearings:
            clearing.connect(connections)
        scope.clear(clearings)
        for clearing in clearings:
            clearing.attempt(Clearing.wipe_leftovers)
            if (what_stays := clearing.what_stays()) and scope.promises_erasure(clearing):
                clearing.faults.append(what_stays)
            elif what_stays:
                warn(what_stays)
            elif scope.promises_erasure(clearing):
                clearing.warn_of_evicted()
        if not any(clearing.num_removed for clearing in clearings):
            for clearing in clearings:
                # Routine removals often find nothing, and must not walk a bucket for that.
                if not (clearing.store.can.is_distant and scope.promises_erasure(clearing)):
                    clearing.list_contents()
    scope.after_closing(clearings)
    clearings.reverse()
    if args.json:
        print(json.dumps({"stores": [clearing.report() for clearing in clearings]}))
    else:
        for clearing in clearings:
            _print(scope, clearing)
    return 1 if any(clearing.error for clearing in clearings) else 0


def _scope(args: argparse.Namespace, settings: Settings) -> scopes.Scope:
    if args.fingerprint is not None:
        if args.all or args.expired or args.older or args.salt is not None:
            raise ConfigError("--fingerprint goes only with --namespace. Leave the other one out.")
        if not re.fullmatch("[0-9a-f]+", args.fingerprint):
            raise ConfigError("--fingerprint is not hexadecimal. Copy it from `kvpool stats`.")
        return scopes.Fingerprint(args.fingerprint, args.namespace, settings)
    if args.expired:
        return scopes.Expired()
    if args.all:
        return scopes.Everything()
    if args.older:
        return scopes.Prefixes("release 0.1.0's KV", keys.OLDER_PREFIX)
    if args.namespace is not None:
        prefixes = keys.namespace_prefixes(args.namespace)
        return scopes.Prefixes(f"namespace {args.namespace!r}", *prefixes)
    if args.salt is None:
        raise ConfigError(
            "say what to remove: --namespace, --all, --salt, --expired, --older or --fingerprint."
        )
    return Salt(read_salt(args.salt), settings)


def _confirmed(scope: scopes.Scope, clearings: list[Clearing]) -> bool:
    if not (sys.stdin and sys.stdin.isatty()):
        raise ConfigError("there is no terminal to ask on. Add --yes to go ahead.")
    where = printable(" and ".join(clearing.where for clearing in clearings))
    print(f"Remove {scope.name} from {where}? [y/N] ", end="", file=sys.stderr, flush=True)
    return sys.stdin.readline().strip().lower() in ("y", "yes")


def _print(scope: scopes.Scope, clearing: Clearing) -> None:
    if clearing.num_removed or not clearing.error:
        done = f"Removed {clearing.num_removed:,} objects of {scope.name} from {clearing.where}"
        print(printable(done))
    if clearing.contents:
        print("Nothing matched. It holds:", *contents_table(clearing.contents), sep="\n")
    elif clearing.contents is not None:
        print("Nothing matched. The pool is empty.")
    if clearing.error:
        warn(clearing.error)
