"""Orders the versions of Python packages, of Ascend's driver and of Linux."""

import re
from typing import NamedTuple

_STAGES = ("dev", "a", "b", "rc", "", "post")
_VERSION = re.compile(r"(\d*)\.?(\d*)\.?(\d*)\.?(dev|a|b|rc|post|)(\d*)")


class Version(NamedTuple):
    """Sorts 0.23.0rc1 before 0.23.0, and that before 0.23.0.post1."""

    numbers: tuple[int, int, int]
    stage: int
    serial: int


def parse(text: str) -> Version:
    """A missing number is 0, and a build's label, such as +cpu or -generic, is ignored."""
    found = _VERSION.match(text)
    assert found is not None  # every part is optional
    major, minor, patch, stage, serial = found.groups()
    numbers = int(major or 0), int(minor or 0), int(patch or 0)
    return Version(numbers, _STAGES.index(stage), int(serial or 0) if stage else 0)


def is_before(version: str, other: str) -> bool:
    """Compares the numbers only, so a release candidate counts as its release."""
    return parse(version).numbers < parse(other).numbers
