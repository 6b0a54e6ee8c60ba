"""The notes by which a sweep finds what has expired. S3 lists them in order of expiry.

due/EXP/IRY.RANDOM   its lines are stems that were about to be put with this expiry
due/EXP/IRY-STEM     release 0.1.0's, which is empty and stands for one object

A note is never replaced, so a sweep that removes one has read all that it says. It stays until
it is due, even if its objects are removed sooner. An object whose put timed out, and lands after
that sweep, is left to the bucket's lifecycle rule.
"""

import os
import re
from collections import defaultdict
from collections.abc import Iterable
from typing import TYPE_CHECKING, NamedTuple

from vllm_kvpool.backends.expiry import NUM_DIGITS, expiring_key, split_expiry
from vllm_kvpool.backends.optional import MARK_PREFIX
from vllm_kvpool.backends.s3.names import NESTED_PREFIX

if TYPE_CHECKING:
    from obstore.store import S3Store

FOLDER = "due"
_FOLDER_DIGITS = 8  # notes have a folder for each 100 s, since MinIO lists a folder all at once
_STEM = r"[\w:-]{1,200}"
_NAME = re.compile(rf"{FOLDER}/(\d{{8}})/(\d{{5}})(?:\.[0-9a-f]+|-({_STEM}))", re.ASCII)


class Note(NamedTuple):
    name: str
    expires_ms: int
    stem: str | None  # of a note for one object

    def read_keys(self, client: "S3Store", version_id: str | None = None) -> list[str]:
        """Each has the expiry in the note's name, so a damaged note removes nothing early."""
        if self.stem:
            return [expiring_key(self.stem, self.expires_ms)]
        try:
            reply = client.get(self.name, options={"version": version_id} if version_id else {})
        except FileNotFoundError:  # another engine has swept it
            return []
        lines = bytes(reply.bytes()).decode(errors="replace").splitlines()
        stems = (line for line in lines if re.fullmatch(_STEM, line, re.ASCII))
        return [expiring_key(stem, self.expires_ms) for stem in stems]


def parse(name: str) -> Note | None:
    """None for a name that the pool would not give."""
    found = _NAME.fullmatch(name)
    return Note(name, int(found[1] + found[2]), found[3]) if found else None


def needs_note(key: str) -> bool:
    """A mark has none, since that would stay for years."""
    return split_expiry(key) is not None and not key.startswith(MARK_PREFIX)


def compose(keys: Iterable[str]) -> list[tuple[str, bytes]]:
    """The name and the body of a new note for each of the keys' expiries."""
    stems = defaultdict(list)
    for stem, expires_ms in filter(None, map(split_expiry, keys)):
        stems[expires_ms].append(stem)
    return [
        (f"{start_of_name(expires_ms)}.{os.urandom(8).hex()}", "\n".join(lines).encode())
        for expires_ms, lines in stems.items()
    ]


def older_name(key: str) -> str | None:
    """Of the note that release 0.1.0 gave this object, if it can have one."""
    if (parts := split_expiry(key)) is None or key.startswith((NESTED_PREFIX, MARK_PREFIX)):
        return None
    return f"{start_of_name(parts[1])}-{parts[0]}"


def start_of_name(expires_ms: int) -> str:
    """The notes of earlier expiries are listed before it."""
    digits = f"{expires_ms:0{NUM_DIGITS}d}"
    return f"{FOLDER}/{digits[:_FOLDER_DIGITS]}/{digits[_FOLDER_DIGITS:]}"
