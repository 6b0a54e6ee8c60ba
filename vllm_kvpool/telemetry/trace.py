"""Records which blocks an engine's prompts share, for `kvpool bench --trace`.

A block's id is a keyed hash, and the key is written nowhere. So a trace cannot be used to test a
guess at a prompt or a salt, as the pool's own hashes could. But a reader who also sends prompts to
the engine can see that they match another client's.
"""

import logging
import os
import secrets
from collections import deque
from collections.abc import Sequence
from hashlib import blake2b
from typing import BinaryIO, NamedTuple

import msgspec

from vllm_kvpool import runtime
from vllm_kvpool.errors import ConfigError
from vllm_kvpool.format.keys import digest
from vllm_kvpool.logs import ThrottledWarnings
from vllm_kvpool.sizes import format_size

logger = logging.getLogger("vllm.kvpool")

KEY_VARIABLE = "KVPOOL_TRACE_KEY"
MIN_KEY_CHARACTERS = 32
MAX_FILE_BYTES = 1 << 30
MAX_UNWRITTEN_REQUESTS = 1024
CLOSE_S = 1.0  # how long `close` waits for the last lines
_ID_BYTES = 6  # so that tools which read numbers as doubles keep an id exact


class _Request(NamedTuple):
    time_ns: int
    block_hashes: Sequence[bytes]
    scope: bytes


def read_key() -> bytes:
    """The one that a fleet's engines share, so that their traces can be joined, or a random one."""
    if not (text := os.environ.get(KEY_VARIABLE, "").strip()):
        return secrets.token_bytes(32)
    if len(text) < MIN_KEY_CHARACTERS:
        raise ConfigError(
            f"{KEY_VARIABLE} is short enough to guess. Give at least {MIN_KEY_CHARACTERS} random "
            "characters, as from `openssl rand -hex 32`, or unset it."
        )
    return digest(os.fsencode(text))


class TraceWriter:
    """Writes a line for each request to a new file in `folder`, on a thread of its own."""

    def __init__(self, folder: str, block_size: int) -> None:
        self._path = os.path.join(
            folder, f"kvpool-{runtime.wall_ms() // 1000}-{secrets.token_hex(4)}.jsonl"
        )
        self._block_size = block_size
        self._key = read_key()
        self._unwritten: deque[_Request] = deque()  # appends and pops are atomic
        self._warnings = ThrottledWarnings()
        self._is_closed = False
        self._has_work = runtime.event()
        self._has_ended = runtime.event()
        runtime.start_thread("trace", self._run)

    def record(self, time_ns: int, block_hashes: Sequence[bytes], scope: bytes) -> None:
        """Never waits. Blocks of different scopes get different ids."""
        if not block_hashes or self._has_ended.is_set():
            return
        if len(self._unwritten) >= MAX_UNWRITTEN_REQUESTS:
            message = f"kvpool leaves requests out of {self._path}, whose disk is too slow"
            self._warnings.warn("slow", message)
            return
        self._unwritten.append(_Request(time_ns, block_hashes, scope))
        self._has_work.set()

    def close(self) -> None:
        self._is_closed = True
        self._has_work.set()
        self._has_ended.wait(CLOSE_S)

    def _run(self) -> None:
        try:
            os.makedirs(os.path.dirname(self._path), exist_ok=True)
            with open(
                os.open(self._path, os.O_WRONLY | os.O_CREAT | os.O_EXCL, 0o600), "wb"
            ) as file:
                logger.info("kvpool records a trace in %s", self._path)
                self._write_until_closed(file)
        except OSError as error:
            logger.warning("kvpool has stopped its trace in %s: %s", self._path, error)
        finally:
            self._has_ended.set()

    def _write_until_closed(self, file: BinaryIO) -> None:
        while self._unwritten or not self._is_closed:
            self._has_work.clear()
            if not self._unwritten:
                file.flush()
                if not self._is_closed:
                    self._has_work.wait()
            elif file.tell() < MAX_FILE_BYTES:
                file.write(self._line(self._unwritten.popleft()))
            else:
                raise OSError(f"it has reached {format_size(MAX_FILE_BYTES)}")

    def _line(self, request: _Request) -> bytes:
        """Mooncake's format. It gives no length but that of the whole blocks."""
        key = digest(self._key, request.scope)
        ids = [
            int.from_bytes(blake2b(block_hash, key=key, digest_size=_ID_BYTES).digest(), "big")
            for block_hash in request.block_hashes
        ]
        timestamp = request.time_ns // 1_000_000
        line = {"timestamp": timestamp, "block_size": self._block_size, "hash_ids": ids}
        return msgspec.json.encode(line) + b"\n"
