"""`kvpool stats`: what a pool holds."""

import argparse
import itertools
import json
import time
from collections import Counter, defaultdict
from contextlib import suppress
from dataclasses import dataclass, field
from typing import Any

from vllm_kvpool.backends import Context, Entry, Outcome
from vllm_kvpool.backends.expiry import split_expiry
from vllm_kvpool.cli import _transfer_config
from vllm_kvpool.cli._output import printable, table
from vllm_kvpool.cli._salt import read_salt
from vllm_kvpool.cli._store import CommandStore
from vllm_kvpool.format import header, keys
from vllm_kvpool.sizes import format_size
from vllm_kvpool.store.retention.erasure import salt_tag_of

OLDER_ADVICE = (
    'To keep their hits, give engines the option "migrate_from": "0.1.0", which vouches that the '
    "objects came from their checkpoint. `kvpool clear --older` removes them; else they age out."
)
_SAMPLES = 4  # objects tried for a group's labels, since one may be evicted or damaged
_MAX_SAMPLE_BYTES = 1 << 30  # a store reads only whole objects, and a damaged one has any size


@dataclass
class _Group:
    """The objects of one namespace and fingerprint."""

    num_objects: int = 0
    num_bytes: int = 0
    num_expiring_bytes: int = 0
    num_salted_bytes: int = 0
    samples: list[Entry] = field(default_factory=list)


def add_arguments(parser: argparse.ArgumentParser) -> None:
    _transfer_config.add_argument(parser)
    parser.add_argument("--by", choices=["salt"], help="a row for each cache_salt, by its tag")
    parser.add_argument("--salt", metavar="TEXT", help="only its row; - reads it from the input")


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


def list_contents(store: CommandStore) -> list[dict[str, Any]]:
    """One row for each namespace and fingerprint, whatever the salt."""
    groups: dict[str, _Group] = defaultdict(_Group)
    for page in itertools.chain(*map(store.pages, keys.PREFIXES)):
        for entry in page:
            prefix, salt_tag = keys.split_key(entry.key)
            group = groups[prefix]
            group.num_objects += 1
            group.num_bytes += entry.size
            group.num_expiring_bytes += entry.size if split_expiry(entry.key) else 0
            group.num_salted_bytes += entry.size if salt_tag else 0
            if header.HEADER_BYTES < entry.size <= _MAX_SAMPLE_BYTES:
                group.samples.append(entry)
                if len(group.samples) > _SAMPLES:
                    group.samples.remove(max(group.samples, key=lambda sample: sample.size))
    sizes = [entry.size for group in groups.values() for entry in group.samples]
    buffer = store.buffer(max(sizes, default=1))
    rows = []
    for prefix, group in sorted(groups.items(), key=lambda item: (-item[1].num_bytes, item[0])):
        labels = _labels(store, group.samples, buffer)
        rows.append(
            {
                "model": labels and labels.model,
                "namespace": labels and labels.namespace,
                "fingerprint": prefix.split(":")[-2],
                "objects": group.num_objects,
                "bytes": group.num_bytes,
                "expiring_bytes": group.num_expiring_bytes,
                "salted_bytes": group.num_salted_bytes,
                "older": keys.is_older(prefix),
            }
        )
    return rows


def _labels(store: CommandStore, samples: list[Entry], buffer: memoryview) -> header.Labels | None:
    """None also for `zero_copy` objects, which have no header."""
    with suppress(NotImplementedError):  # from a store that moves bytes only in an engine
        for key, size in samples:
            found = store.get([key], [buffer[:size]]) == [Outcome.OK]
            if found and (labels := header.read_labels(buffer)):
                return labels
    return None


def contents_table(contents: list[dict[str, Any]]) -> list[str]:
    rows = [("MODEL", "NAMESPACE", "FINGERPRINT", "OBJECTS", "SIZE")]
    for row in contents:
        namespace = "?" if row["namespace"] is None else row["namespace"] or "(default)"
        fingerprint = row["fingerprint"] + (" (0.1.0)" if row["older"] else "")
        cells = fingerprint, f"{row['objects']:,}", format_size(row["bytes"])
        rows.append((printable(row["model"] or "?"), printable(namespace), *cells))
    return list(map(printable, table(rows, gap="  ")))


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
