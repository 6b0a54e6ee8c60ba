"""The process that holds Yuanrong's client, each of whose calls holds the GIL until it ends.

Requests come through a socket. Values pass through a window: a file in anonymous memory, in which
they lie end to end. The client logs under DATASYSTEM_CLIENT_LOG_DIR, or else in the home folder.
"""

import inspect
import json
import os
import signal
from itertools import accumulate
from multiprocessing.connection import Connection

from vllm_kvpool.backends.outcome import Outcome


class Store:
    """Yuanrong's client, with one method for each request that the engine can send."""

    def __init__(self, settings: str) -> None:
        from yr.datasystem.kv_client import KVClient
        from yr.datasystem.object_client import WriteMode

        self._mode = WriteMode.NONE_L2_CACHE_EVICT  # the default mode never evicts
        arguments = json.loads(settings)
        if "enable_exclusive_connection" not in inspect.signature(KVClient).parameters:
            del arguments["enable_exclusive_connection"]  # 0.9 has no such connections
        self._client = KVClient(**arguments)
        self._client.init()

    def exists(self, keys: list[str]) -> list[Outcome]:
        return [Outcome.OK if found else Outcome.ABSENT for found in self._client.exist(keys)]

    def put(self, keys: list[str], sizes: list[int], window: int) -> list[Outcome]:
        buffers = self._client.mcreate(keys, sizes, self._mode)
        os.preadv(window, [buffer.MutableData() for buffer in buffers], 0)
        self._client.mset_buffer(buffers)
        return [Outcome.OK] * len(keys)

    def get(self, keys: list[str], sizes: list[int], window: int) -> list[Outcome]:
        try:
            buffers = self._client.get_read_only_buffers(keys)
        except RuntimeError as error:
            if "Key not found" not in str(error):
                raise
            return [Outcome.ABSENT] * len(keys)
        outcomes = []
        for buffer, size, end in zip(buffers, sizes, accumulate(sizes), strict=True):
            if buffer is None:
                outcomes.append(Outcome.ABSENT)
            elif (value := buffer.immutable_data()).nbytes != size:
                outcomes.append(Outcome.DAMAGED)
            else:
                os.pwrite(window, value, end - size)
                outcomes.append(Outcome.OK)
        return outcomes

    def remove(self, keys: list[str]) -> list[Outcome]:
        failed = set(self._client.delete(keys))
        return [Outcome.FAILED if key in failed else Outcome.OK for key in keys]


def serve(descriptor: str, settings: str) -> None:
    """Answers each request with its outcomes or an error's text, until the engine is gone."""
    signal.signal(signal.SIGINT, signal.SIG_IGN)
    engine = Connection(int(descriptor))
    store = None
    try:
        while True:
            operation, *arguments = engine.recv()
            try:
                store = store or Store(settings)
                reply = getattr(store, operation)(*arguments)
            except Exception as error:
                reply = " ".join(str(error).split()) or repr(error)
            engine.send(reply)
    except (EOFError, OSError):
        os._exit(0)  # the client's destructor would wait for a sick worker
