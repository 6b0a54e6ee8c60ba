"""Mooncake's `ascend` transport. The client and the master are real, and the bytes go over TCP.

What is left of the device is its rule: the store moves only device memory that was registered.
The host cannot touch that memory, so TCP gets the mock driver's window on it.
"""

import ctypes
import os

from testkit.ascend.standins import runtime
from testkit.ascend.standins.imports import after_import

TRANSFER_FAILED = -800


def _over_tcp(protocol):
    if protocol != "ascend":
        return protocol
    os.environ["MC_FORCE_TCP"] = "1"  # else Mooncake takes any RDMA card that it finds
    return "tcp"


def _patch_engine(module):
    class TransferEngine(module.TransferEngine):
        def initialize(self, host, metadata_server, protocol, device_name):
            return super().initialize(host, metadata_server, _over_tcp(protocol), device_name)

    module.TransferEngine = TransferEngine


def _patch_store(module):
    class Store(module.MooncakeDistributedStore):
        _windows = None  # under `ascend`, the window on each registered range of addresses

        def setup(self, *, protocol, **settings):
            if protocol == "ascend":
                self._windows = {}
            return super().setup(protocol=_over_tcp(protocol), **settings)

        def register_buffer(self, address, size):
            if self._windows is None:
                return super().register_buffer(address, size)
            where = ctypes.c_void_p(address), ctypes.c_size_t(size), runtime.current_device()
            if not (window := runtime.driver.mockReach(*where)):
                return TRANSFER_FAILED
            self._windows[range(address, address + size)] = window
            return super().register_buffer(window, size)

        def batch_put_from_multi_buffers(self, *args):
            return self._move(super().batch_put_from_multi_buffers, *args)

        def batch_get_into_multi_buffers(self, *args):
            return self._move(super().batch_get_into_multi_buffers, *args)

        def _move(self, move, keys, addresses, sizes, *options):
            if self._windows is not None:
                rows = zip(addresses, sizes, strict=True)
                addresses = [list(map(self._window_on, *row)) for row in rows]
            return move(keys, addresses, sizes, *options)

        def _window_on(self, address, size):
            for region, window in self._windows.items():
                if address in region and address + size <= region.stop:
                    return window + address - region.start
            raise RuntimeError(f"the device memory at {address:#x} is not registered")

    module.MooncakeDistributedStore = Store


def install():
    runtime.driver.mockReach.restype = ctypes.c_void_p
    after_import("mooncake.engine", _patch_engine)
    after_import("mooncake.store", _patch_store)
