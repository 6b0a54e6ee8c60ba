"""What a `kvpool copy` says of each store that it writes to."""

from collections import Counter
from dataclasses import dataclass, field
from typing import Any

from vllm_kvpool.logs import without_salt_tags
from vllm_kvpool.sizes import format_size

# Each is a field of the JSON, and follows its number in the text.
COUNTS = {
    "present": "were there already",
    "gone": "left the source meanwhile",
    "damaged": "are damaged, and were not copied",
    "expired": "have expired, and were not copied",
    "no_expiry": "have a time to live that this store cannot keep, and were not copied",
    "erased": "are of an erased salt, and were not copied",
    "untagged": "of release 0.1.0 may be of an erased salt, and were not copied",
    "removed": "are of an erased salt, and were removed from this store",
    "unchecked": "have no checksum, and were copied as they are",
    "unpinned": "have a pin that this store cannot keep",
}


@dataclass
class Report:
    backend: str
    store: str
    counts: Counter[str] = field(default_factory=Counter)
    warnings: list[str] = field(default_factory=list)
    error: str | None = None

    def warn(self, message: str) -> None:
        if message not in self.warnings:
            self.warnings.append(message)

    def as_json(self) -> dict[str, Any]:
        counts = {name: self.counts[name] for name in ("copied", "copied_bytes", *COUNTS)}
        said = {"warnings": self.warnings, "error": self.error and without_salt_tags(self.error)}
        return {"backend": self.backend, "store": self.store} | counts | said

    def as_lines(self) -> list[str]:
        size = format_size(self.counts["copied_bytes"])
        lines = [f"Copied {self.counts['copied']:,} objects ({size}) to {self.store}"]
        lines += [f"  {n:,} {text}" for name, text in COUNTS.items() if (n := self.counts[name])]
        if not self.counts.total():
            lines.append("Nothing matched. `kvpool stats` shows what the source holds.")
        return lines
