"""Batches of file calls. Each releases the GIL once, where Python would for every system call,
and might then wait for the model's thread each time. A negative result is `-errno`.
"""

from collections.abc import Sequence

def exists(paths: Sequence[str]) -> list[int]:
    """0 for each name that exists."""

def read(paths: Sequence[str], into: Sequence[memoryview]) -> list[int]:
    """The bytes read; one more than the buffer holds if the file is longer."""

def write(
    paths: Sequence[str], values: Sequence[memoryview], used_ns: Sequence[int], mode: int
) -> list[int]:
    """Create each file, with that mtime, and give 0. A failure may leave a part of the file."""

def touch(paths: Sequence[str], used_ns: Sequence[int]) -> None:
    """Raise each mtime where possible. Another user's file allows only "now"."""

def scan(folder: str) -> list[tuple[str, int, int]]:
    """Each regular file's name, size and mtime; none if the folder is missing."""
