"""Every backend with no server behind it. Nothing here opens a connection or a pool's folder."""

import json
import os
from contextlib import contextmanager
from pathlib import Path
from unittest import mock

from vllm_kvpool import backends

_VARIABLES = ("MOONCAKE_", "MMC_", "YR_", "DS_", "ASCEND_", "KVPOOL_")


@contextmanager
def offline(folder):
    """Each backend checks its settings as ever, but skips the calls that need its server.

    Yields a list of the backends that were asked to connect.
    """
    connected, load = [], backends.load

    def load_offline(name):
        class Offline(load(name)):
            def connect(self):
                connected.append(self)

            def register(self, memory):
                pass

            register_kv = register_device_buffers = register

        return Offline

    with (
        mock.patch.dict(os.environ, _environment(folder), clear=True),
        mock.patch.object(backends, "load", load_offline),
    ):
        yield connected


def _environment(folder):
    """With the settings that a launch leaves to the operator, and none of this machine's."""
    mooncake, memcache = Path(folder, "mooncake.json"), Path(folder, "mmc-local.conf")
    mooncake.write_text(json.dumps({"master_server_address": "127.0.0.1:1", "protocol": "ascend"}))
    memcache.touch()
    kept = {name: value for name, value in os.environ.items() if not name.startswith(_VARIABLES)}
    return kept | {
        "MOONCAKE_CONFIG_PATH": str(mooncake),
        "MMC_LOCAL_CONFIG_PATH": str(memcache),
        "DS_WORKER_ADDR": "127.0.0.1:1",
    }
