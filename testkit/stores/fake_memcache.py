"""A strict stand-in for memcache_hybrid 1.3, whose copies need the Ascend driver.

tests/backends/test_memcache_service.py holds its signatures and codes to the real client's.
What only a copy would show follows the source of MemCache 1.1.
"""

import ctypes
import sys
import threading
from types import SimpleNamespace

ERROR = -1
INVALID_PARAM = -3000
TIMEOUT = -3004
NOT_READABLE = -3007
NO_LINK = -3014
UNMATCHED_KEY = -3102
MAX_LAYERS = 8192


class Service:
    """The metadata service and the pool. Has the controls of a server, and serves as the module."""

    def __init__(self, capacity=32 << 20):
        self.capacity, self.objects, self.clients = capacity, {}, []
        self.running, self.thawed = False, threading.Event()
        self.copy_error = 0
        self.unfinished = set()  # keys that a writer has taken and not filled
        self.thawed.set()
        self.freeze, self.thaw = self.thawed.clear, self.thawed.set

    def start(self):
        self.running = True
        return self

    def kill(self):
        self.running, self.objects = False, {}
        self.thaw()

    def answers(self):
        self.thawed.wait()
        return self.running

    def DistributedObjectStore(self):
        self.clients.append(Store(self))
        return self.clients[-1]


class Store:
    def __init__(self, service):
        self.service, self.device, self.lends, self.regions = service, None, None, []
        self.closed = False
        self.directions = set()  # of the copies so far

    def init(self, device_id, init_bm=True):
        assert type(device_id) is int and device_id >= 0
        if not self.service.answers():
            return ERROR
        self.device, self.lends = device_id, init_bm
        return 0

    def close(self):
        assert self.service.thawed.is_set(), "it would hang with the GIL held"
        self.closed = True
        return 0

    def register_buffer(self, buffer_ptr, size):
        assert self.lends, "a client for lookups crashes"
        self.regions.append(range(buffer_ptr, buffer_ptr + size + 1))
        return 0

    def unregister_buffer(self, buffer_ptr, size):
        self.regions.remove(range(buffer_ptr, buffer_ptr + size + 1))
        return 0

    def is_exist(self, key, /):
        return self.batch_is_exist([key])[0]

    def batch_is_exist(self, keys):
        def exists(key):
            if not 0 < len(key) <= 256:
                return INVALID_PARAM
            unfinished = key in self.service.unfinished
            return NOT_READABLE if unfinished else int(key in self.service.objects)

        return self._batch(keys, NO_LINK, exists)

    def remove_batch(self, keys, /):
        objects = self.service.objects
        return self._batch(keys, NO_LINK, lambda k: 0 if objects.pop(k, None) else UNMATCHED_KEY)

    def get_key_info(self, key, flag=1):
        return SimpleNamespace(size=lambda: len(self.service.objects.get(key, b"")))

    def batch_put_from(self, keys, buffer_ptrs, sizes, direct=3):
        assert direct == 3, "the buffers are host memory"
        return self.batch_put_from_layers(keys, *_one_layer(buffer_ptrs, sizes), direct)

    def batch_get_into(self, keys, buffer_ptrs, sizes, direct=2):
        assert direct == 2, "the buffers are host memory"
        return self.batch_get_into_layers(keys, *_one_layer(buffer_ptrs, sizes), direct)

    def batch_put_from_layers(self, keys, buffer_ptrs, sizes, direct=3):
        def put(key, addresses, sizes):
            if sum(sizes) > self.service.capacity:
                return ERROR
            self._check(addresses, sizes, direct)
            if key not in self.service.unfinished:
                value = b"".join(map(ctypes.string_at, addresses, sizes))
                self.service.objects.setdefault(key, value)
            return 0

        return self._copy(put, direct in (0, 3), keys, buffer_ptrs, sizes)

    def batch_get_into_layers(self, keys, buffer_ptrs, sizes, direct=2):
        def get(key, addresses, sizes):
            if (stored := self.service.objects.get(key)) is None:
                return NOT_READABLE
            if len(stored) != sum(sizes):
                return ERROR
            self._check(addresses, sizes, direct)
            for address, size in zip(addresses, sizes, strict=True):
                ctypes.memmove(address, stored, size)
                stored = stored[size:]
            return self.service.copy_error

        return self._copy(get, direct in (1, 2), keys, buffer_ptrs, sizes)

    def _copy(self, each, direction_fits, keys, addresses, sizes):
        if not direction_fits or not all(0 < len(layers) <= MAX_LAYERS for layers in addresses):
            return [INVALID_PARAM] * len(keys)
        return self._batch(keys, INVALID_PARAM, each, addresses, sizes)

    def _check(self, addresses, sizes, direction):
        assert self.lends, "a client for lookups moves no bytes"
        self.directions.add(direction)
        for address, size in zip(addresses, sizes, strict=True):
            assert any(address in r and address + size in r for r in self.regions), "not registered"

    def _batch(self, keys, unreachable, each, *columns):
        assert self.device is not None and not self.closed
        assert all(type(column) is list for column in (keys, *columns))
        if not self.service.answers():
            return [unreachable] * len(keys)
        return [each(*row) for row in zip(keys, *columns, strict=True)]


def _one_layer(*columns):
    return ([[value] for value in column] for column in columns)


def install(monkeypatch, folder):
    (path := folder / "mmc-local.conf").write_text("ock.mmc.local_service.protocol = host_tcp\n")
    monkeypatch.setenv("MMC_LOCAL_CONFIG_PATH", str(path))
    monkeypatch.setitem(sys.modules, "memcache_hybrid", service := Service())
    return service
