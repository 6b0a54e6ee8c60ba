"""The names of a pool's objects, under PREFIX/kvpool-v1/. notes.py has the others there.

kvp2:/NAMESPACE:/TAG-/XX/REST   a value. A key with no salt has its fingerprint in the tag's place
objects/KEY                     any other value: those of release 0.1.0, and the marks of erasures
...-until-/EXPIRY               either with a time to live, so one listing finds a stem's expiries

XX is a hash of the stem, since MinIO reads all of a folder for any page of its listing.
"""

import re
import zlib

from vllm_kvpool.backends.expiry import MARK, NUM_DIGITS, split_expiry

FLAT = "objects"
NESTED_PREFIX = "kvp2:"  # of the keys that lie in folders
_FIELD = re.compile(r"[^:-]*[:-]")
_DEPTH = 3


def object_name(key: str) -> str:
    if parts := split_expiry(key):
        return f"{stem_folder(parts[0])}/{key[-NUM_DIGITS:]}"
    return _place(key)


def stem_folder(stem: str) -> str:
    return _place(stem) + MARK


def key_of_object(name: str) -> str | None:
    """None for a name that the pool would not give."""
    key = re.sub(f"^{FLAT}/|/[0-9a-f]{{2}}/|/", "", name)
    return key if object_name(key) == name else None


def nested_folder(prefix: str) -> str:
    """The innermost one that has every nested key with this start."""
    return "/".join(_FIELD.findall(prefix)[:_DEPTH]) or NESTED_PREFIX


def _place(stem: str) -> str:
    if not stem.startswith(NESTED_PREFIX):
        return f"{FLAT}/{stem}"
    folder = nested_folder(stem[:-1])
    rest = stem.removeprefix(folder.replace("/", ""))
    return f"{folder}/{zlib.crc32(stem.encode()) & 0xFF:02x}/{rest}"
