"""A real store behind a wrapper that can stall, fail or write late, and a rank built on it."""

import abc
import functools
import inspect
import threading

import torch

from vllm_kvpool.ascend_store.worker.data_path import open_transfers
from vllm_kvpool.backends import Backend, Context
from vllm_kvpool.backends.file import FileBackend
from vllm_kvpool.backends.optional import OptionalMethods
from vllm_kvpool.device.device import Device
from vllm_kvpool.device.layout import ObjectLayout, view_of
from vllm_kvpool.device.sharding import place_rank
from vllm_kvpool.format.header import Labels
from vllm_kvpool.format.keys import HashChain, KeyPrefix
from vllm_kvpool.store.jobs import GroupBlocks, LoadJob
from vllm_kvpool.store.open import Store
from vllm_kvpool.telemetry.metrics import Recorder

PREFIX = "kvp2:00000000:test:"
BLOCK, BLOCKS = 16, 64


HANGS = "hangs"
_METHODS = [name for name, value in vars(OptionalMethods).items() if inspect.isfunction(value)]
_METHODS += ["exists", "get", "remove", "touch", "connect", "register", "close", "check_host"]
_METHODS += ["entries", "clear", "usage"]
_BATCHES = ("exists", "get", "put", "remove", "touch", "expiries")
FLAGS = [name for name, value in vars(OptionalMethods).items() if value is False]


class Faulty(Backend):
    """The one way to give a real store faults. `store` is a backend, or else a folder for one.

    `before[operation](keys, *args)` runs first; if it returns outcomes, those are the answer.
    `faults[operation](key)` gives None, an outcome for that key, or HANGS for its whole call.
    `changes` replace its flags and methods.
    """

    def __init__(self, store, timeout_s=60.0, **changes):
        if not isinstance(store, Backend):
            store = FileBackend(Context({"fs_storage_path": str(store)}, timeout_s, timeout_s))
        super().__init__(Context(store.context.options, timeout_s, timeout_s))
        self.store = store
        self.before, self.faults, self.calls = {}, {}, []
        self.is_broken = False  # then connecting, lookups, gets and puts raise
        self.go, self.late = Gate(), threading.Semaphore(0)
        self.hung = []  # the operation of each call that has met HANGS. It waits for `go`
        self.on_hang = lambda: None
        self._stalled = set()
        vars(self).update({flag: getattr(store, flag) for flag in FLAGS} | changes)

    @classmethod
    def of_folder(cls, **changes):
        """A class that `backends.load` could give: the `file` backend, with these changes."""

        def __init__(self, context):
            cls.__init__(self, FileBackend(context), context.transfer_timeout_s, **changes)

        return type(
            "Folder", (cls,), {"__init__": __init__, "option_names": FileBackend.option_names}
        )

    def __getattr__(self, name):
        """Such as a folder's `root`."""
        return getattr(vars(self)["store"], name)

    def stall(self, operation):
        """Its calls wait for `go`, and release `late` when they have ended."""
        self._stalled.add(operation)
        self.before[operation] = self.go
        return self

    def describe(self):
        return self.store.describe()

    def keys(self, operation):
        return [key for name, keys in self.calls if name == operation for key in keys]

    def _pass_on(self, operation, *args):
        if operation in _BATCHES:
            self.calls.append((operation, list(args[0])))
        if self.is_broken and operation in ("connect", "exists", "get", "put"):
            raise OSError("broken")
        is_stalled = operation in self._stalled
        try:
            outcomes = self.before.get(operation, lambda *_: None)(*args)
            return outcomes or self._with_faults(operation, *args)
        finally:
            if is_stalled:
                self.late.release()

    def _with_faults(self, operation, *args):
        faults = list(map(self.faults[operation], args[0])) if operation in self.faults else []
        if HANGS in faults:
            self.on_hang()
            self.hung.append(operation)
            self.go()
        elif faults and None not in faults:
            self.last_error = f"injected into {operation}"
            return faults
        self.store.last_error = ""
        answer = getattr(self.store, operation)(*args)
        if self.store.last_error:
            self.last_error = self.store.last_error
        if not faults:
            return answer
        pairs = zip(faults, answer, strict=True)
        return [outcome if fault in (None, HANGS) else fault for fault, outcome in pairs]


for _name in set(_METHODS) - {"clear_matching"}:  # which no store has by default
    setattr(Faulty, _name, functools.partialmethod(Faulty._pass_on, _name))
abc.update_abstractmethods(Faulty)


class Gate(threading.Event):
    """Stalls the calls that reach it until it is set."""

    def __call__(self, *_):
        assert self.wait(60)


class Rank:
    """One layer of two heads, with room to stage four blocks."""

    def __init__(self, backend, seed=0):
        self.kv = torch.rand(BLOCKS, BLOCK, 2, 32, generator=torch.Generator().manual_seed(seed))
        views = (view_of(self.kv, "thd", BLOCKS),)
        self.layout = ObjectLayout(0, 0, place_rank(2, 1, 0, repack=True), BLOCK, BLOCKS, views)
        self.recorder = Recorder()
        self.device = Device()
        self.store = Store(backend, self.recorder)
        self.transfers = open_transfers(
            self.store,
            [self.layout],
            self.device,
            self.recorder,
            labels=Labels("m", "n"),
            staging_bytes=4 * 6144,
        )
        self.buffers = self.store._buffers

    def run(self, direction, job):
        getattr(self.transfers, direction)(job, KeyPrefix(PREFIX), self.device.fence())
        return self.transfers.results.get(timeout=60)


def job(ids, tokens=None, salt=b""):
    tokens = tokens or len(ids) * BLOCK
    hashes = HashChain(salt.ljust(32), list(range(tokens)), BLOCK).blocks(BLOCK, 0, tokens)
    groups = [GroupBlocks(0, range(len(ids)), ids, hashes)]
    return LoadJob(1, groups, tokens, used_ns=10**18, request_id="")  # which can be saved too
