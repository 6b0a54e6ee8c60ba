"""What a store holds, by namespace and fingerprint, for `kvpool stats` and `kvpool clear`."""

import itertools
from collections import defaultdict
from contextlib import suppress
from dataclasses import dataclass, field
from typing import Any

from vllm_kvpool.backends import Entry, Outcome
from vllm_kvpool.backends.expiry import split_expiry
from vllm_kvpool.cli._output import printable, table
from vllm_kvpool.cli._store import MAX_OBJECT_BYTES, CommandStore
from vllm_kvpool.format import header, keys
from vllm_kvpool.sizes import format_size

OLDER_ADVICE = (
    'To keep their hits, give engines the option "migrate_from": "0.1.0", which vouches that the '
    "objects came from their checkpoint. `kvpool clear --older` removes them; else they age out."
)
_SAMPLES = 4  # objects tried for a group's labels, since one may be evicted or damaged


@dataclass
class _Group:
    """The objects of one namespace and fingerprint."""

    num_objects: int = 0
    num_bytes: int = 0
    num_expiring_bytes: int = 0
    num_salted_bytes: int = 0
    samples: list[Entry] = field(default_factory=list)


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
            if header.HEADER_BYTES < entry.size <= MAX_OBJECT_BYTES:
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
