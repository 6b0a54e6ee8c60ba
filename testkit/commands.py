"""Runs the installed `kvpool`, and fills pools with objects as an engine writes them."""

import json
import os
import subprocess
import sys
import time
from pathlib import Path

from vllm_kvpool.backends import Context, Outcome
from vllm_kvpool.backends.file import FileBackend
from vllm_kvpool.format import header, keys

BIN = Path(sys.executable).parent
OBJECT_BYTES = 4096


def kvpool(*args, env=None, stdin=subprocess.DEVNULL):
    done = subprocess.run(
        [BIN / "kvpool", *map(str, args)],
        env=os.environ | (env or {}),
        stdin=stdin,
        capture_output=True,
        text=True,
        timeout=120,
    )
    assert "Traceback" not in done.stderr, done.stderr
    return done


def pool(role="kv_both", **extra):
    """The arguments that name a pool with these options."""
    config = {"kv_connector": "AscendStoreConnector", "kv_role": role}
    config["kv_connector_extra_config"] = extra
    return "--kv-transfer-config", json.dumps(config, default=str)


def fill(folder, count, model="qwen", namespace="", size=OBJECT_BYTES, **options):
    backend = FileBackend(Context({"fs_storage_path": str(folder), **options}))
    backend.connect()
    prefix = keys.pool_prefix(namespace, keys.digest(model).hex()[:32])
    names = [keys.object_key(prefix, 0, 0, 0, keys.digest(i)) for i in range(count)]
    noise = os.urandom(size)
    for first in range(0, count, 64):
        some = names[first : first + 64]
        values = [memoryview(bytearray(noise)) for _ in some]
        for name, value in zip(some, values, strict=True):
            header.complete(value, name, header.Labels(model, namespace))
        assert set(backend.put(some, values, [time.time_ns()] * len(some))) == {Outcome.OK}


def stored(folder):
    return sorted(Path(folder).glob("kvpool-v1/*/kvp?:*.safetensors"))
