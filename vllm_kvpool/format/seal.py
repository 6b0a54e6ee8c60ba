"""What release 0.1.0 wrote from device buffers: a seal, the KV, and the same seal again.

A seal is the key's digest, and says nothing of the KV. Only `migrate_from` reads such objects.
"""

from hashlib import sha512

SEAL_BYTES = 64


def has_seals(value: memoryview, key: str) -> bool:
    return value[:SEAL_BYTES] == value[-SEAL_BYTES:] == sha512(key.encode()).digest()
