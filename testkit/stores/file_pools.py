"""What the tests of the file backend share."""

import json
import random
import subprocess
import sys
import time
from pathlib import Path

from vllm_kvpool.backends import Context, Outcome
from vllm_kvpool.backends.file import FileBackend
from vllm_kvpool.backends.file.folder import Folder

OK, ABSENT, FULL = Outcome.OK, Outcome.ABSENT, Outcome.FULL
SIZE = 4096


def open_pool(root, objects=None, **fields):
    options = {"fs_storage_path": str(root), "fs_capacity": objects and objects * SIZE}
    pool = FileBackend(Context(options, **fields))
    pool.connect()
    return pool


def value(key, size=SIZE):
    return memoryview(bytearray(random.Random(key).randbytes(size)))


def names(stem, count):
    return [f"{stem}{index}" for index in range(count)]


def put(pool, keys, used_ns=None, size=SIZE):
    used_ns = used_ns or [time.time_ns() + index for index in range(len(keys))]
    return pool.put(keys, [value(key, size) for key in keys], used_ns)


def fill(pool, keys, size=SIZE):
    for key in keys:
        assert put(pool, [key], size=size) == [OK], pool.last_error


def is_served(pool, key, size=SIZE):
    into = memoryview(bytearray(size))
    return pool.get([key], [into]) == [OK] and bytes(into) == bytes(value(key, size))


def stored(root):
    return {path.stem for path in Path(root).rglob("*.safetensors")}


def temporaries(root):
    return list(Path(root).glob("kvpool-v1/tmp/*"))


def command(function, *args):
    """Runs a function of a test module in a process of its own."""
    call = f"m.{function.__name__}(*json.loads(sys.argv[1]))"
    code = f"import json, sys, {function.__module__} as m; {call}"
    path = f"import sys; sys.path[:] = {sys.path!r}; "
    return [sys.executable, "-c", path + code, json.dumps(args, default=str)]


def run_on_tmpfs(function, root, options):
    mount = f'mount -t tmpfs -o {options} tmpfs "$0" && exec "$@"'
    subprocess.run(
        ["unshare", "-Urm", "sh", "-c", mount, root, *command(function, root)], check=True
    )


def path_of(root, key):
    return Path(Folder(str(root)).path(key))


def prefix_times(count, start_ns=None):
    """As a request stamps its blocks."""
    start_ns = start_ns or time.time_ns()
    return [start_ns - 1280 * index for index in range(count)]
