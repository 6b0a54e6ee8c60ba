"""What UCM's settings come to."""

from collections.abc import Collection, Iterable
from dataclasses import dataclass, field
from difflib import get_close_matches
from typing import Any

from vllm_kvpool.errors import ConfigError

_TYPO_SIMILARITY = 0.85


@dataclass
class Translation:
    options: dict[str, Any]  # the pool's own: those that were given, and those for UCM's settings
    file: str = ""  # UCM's YAML file
    names_in_file: Collection[str] = ()  # at its top level
    chose_store: bool = False  # UCM's settings name a store, which may be the empty one
    has_store: bool = True
    absent_arena: str | None = None  # the name of one that this host has no room for
    transfer_timeout_ms: int | None = None
    ucm_settings: dict[str, Any] | None = None  # in place of Mooncake's or Yuanrong's file
    warnings: list[str] = field(default_factory=list)

    def set(self, option: str, value: object, source: str) -> None:
        if (given := self.options.get(option)) not in (None, value):
            raise ConfigError(f"{option}={given!r} and UCM's {source} are one setting. Remove one.")
        self.options[option] = value

    def where(self, name: str) -> str:
        """A name at the top level, for the start of a message."""
        return f"{self.file}: {name}" if name in self.names_in_file else name

    def pass_over(self, name: object, place: str, heeded: Iterable[str]) -> None:
        """Each release of UCM adds names, so an unknown one stops start-up only if it looks like a
        slip for one that matters here. Its value may be a credential, and is not shown."""
        by_lower_case = {each.lower(): each for each in heeded}
        if near := get_close_matches(str(name).lower(), by_lower_case, 1, _TYPO_SIMILARITY):
            raise ConfigError(
                f"{name!r} in {place} is not a setting. Did you mean {by_lower_case[near[0]]!r}?"
            )
        self.warnings.append(
            f"{name!r} in {place} is unknown, and has no effect; docs/options.md "
            "lists UCM's settings"
        )
