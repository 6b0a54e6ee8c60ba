"""`kvpool stats`: what a pool holds."""

import argparse
import itertools
import json
import time
from collections import Counter, defaultdict
from contextlib import suppress
from typing import Any

from vllm_kvpool.backends import Context
from vllm_kvpool.backends.expiry import split_expiry
from vllm_kvpool.cli import _transfer_config
from vllm_kvpool.cli._contents import OLDER_ADVICE, contents_table, list_contents
from vllm_kvpool.cli._output import printable, table
from vllm_kvpool.cli._salt import read_salt
from vllm_kvpool.cli._store import CommandStore
from vllm_kvpool.format import keys
from vllm_kvpool.sizes import format_size
from vllm_kvpool.store.retention.erasure import salt_tag_of


def add_arguments(parser: argparse.ArgumentParser) -> None:
    _transfer_config.add_argument(parser)
    parser.add_argument("--by", choices=["salt"], help="a row for each cache_salt, by its tag")
    parser.add_argument("--salt", metavar="TEXT", help="one cache_salt; - reads it from the input")


def run(args: argparse.Namespace) -> int:
    settings = _transfer_config.settings(args)
    tag = None if args.salt is None else keys.salt_tag(read_salt(args.salt))
    context = settings.context(serving=False)
    reports = [_report(name, context, by_salt=bool(args.by or tag)) for name in settings.backends]
    for report in reports:
        if tag and report["salts"] is not None:
            rows = [row for row in report["salts"] if row["tag"] == tag]
            report["salts"] = rows or [_salt_row(tag, Counter())]
    print(json.dumps({"stores": reports}) if args.json else "\n\n".join(map(_text, reports)))
    return 1 if any(report["error"] for report in reports) else 0


def _report(name: str, context: Context, *, by_salt: bool) -> dict[str, Any]:
    report: dict[str, Any] = {"backend": name, "store": name}
    report |= dict.fromkeys(("used_bytes", "capacity_bytes", "contents", "error"))
    report |= dict.fromkeys(("pinned_bytes", "expiring_bytes", "older_bytes", "salts", "warning"))
    try:
        with CommandStore(name, context) as store:
            report["store"] = store.backend.describe()
            report["warning"] = store.backend.why_other_capacity() or None
            started = time.monotonic()
            try:
                if by_salt:
                    report["salts"] = rows = _list_salts(store)
                    report["older_bytes"] = sum(row["older_bytes"] for row in rows)
                else:
                    report["contents"] = rows = list_contents(store)
                    report["older_bytes"] = sum(row["bytes"] for row in rows if row["older"])
                report["expiring_bytes"] = sum(row["expiring_bytes"] for row in rows)
            except NotImplementedError as error:
                report["error"] = f"{name} cannot list its objects. {error}".strip()
            # `usage` may list every object again, so it gets twice the time that listing took.
            if usage := store.usage(2 * (time.monotonic() - started)):
                report |= usage._asdict()
            report["pinned_bytes"] = _pinned_bytes(store)
    except OSError as error:
        report["error"] = f"{error}. Run `kvpool doctor`."
    return report


def _pinned_bytes(store: CommandStore) -> int | None:
    with suppress(NotImplementedError):
        return store.call("usage", store.backend.pinned_bytes) if store.can.pin else 0
    return None


def _list_salts(store: CommandStore) -> list[dict[str, Any]]:
    """One row for each salt, and one for no salt, whatever the namespace and the fingerprint."""
    sums: dict[str, Counter[str]] = defaultdict(Counter)
    for page in itertools.chain(*map(store.pages, keys.PREFIXES)):
        for key, size in page:
            tenant = sums[salt_tag_of(key)]
            tenant["objects"] += 1
            tenant["bytes"] += size
            tenant["expiring_bytes"] += size if split_expiry(key) else 0
            tenant["older_bytes"] += size if keys.is_older(key) else 0
    largest_first = sorted(sums, key=lambda tag: (-sums[tag]["bytes"], tag))
    return [_salt_row(tag, sums[tag]) for tag in largest_first]


def _salt_row(tag: str, sums: Counter[str]) -> dict[str, Any]:
    names = "objects", "bytes", "expiring_bytes", "older_bytes"
    return {"tag": tag or None, **{name: sums[name] for name in names}}


def _salts_table(salts: list[dict[str, Any]], capacity_bytes: int | None) -> list[str]:
    rows = [("SALT TAG", "OBJECTS", "SIZE", "OF CAPACITY")]
    for row in salts:
        share = f"{row['bytes'] / capacity_bytes:.0%}" if capacity_bytes else "-"
        cells = f"{row['objects']:,}", format_size(row["bytes"]), share
        rows.append((printable(row["tag"] or "(no salt)"), *cells))
    return list(table(rows, gap="  "))


def _text(report: dict[str, Any]) -> str:
    lines = [report["store"]]
    if (capacity := report["capacity_bytes"]) is not None:
        used = report["used_bytes"]
        share = f" ({used / capacity:.0%})" if capacity else ""
        lines.append(f"{format_size(used)} of {format_size(capacity)} used{share}")
    if report["warning"]:
        lines.append(f"warning: {report['warning']}")
    kept = {kind: report[f"{kind}_bytes"] for kind in ("pinned", "expiring")}
    if any(kept.values()):
        sizes = (f"{format_size(size)} {kind}" for kind, size in kept.items() if size is not None)
        lines.append(", ".join(sizes))
    if report["contents"]:
        lines += contents_table(report["contents"])
    elif report["salts"]:
        lines += _salts_table(report["salts"], capacity)
    elif [] in (report["contents"], report["salts"]):
        lines.append("The pool is empty.")
    if report["older_bytes"]:
        size = format_size(report["older_bytes"])
        lines += [f"Objects of release 0.1.0 take {size}, and miss by default.", OLDER_ADVICE]
    if report["error"]:
        lines.append(f"error: {report['error']}")
    return "\n".join(map(printable, lines))
