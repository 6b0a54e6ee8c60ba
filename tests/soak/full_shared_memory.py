"""A real engine whose pool is on a small /dev/shm, with an `fs_capacity` far above its size.

The engine must survive answers that need new pages of its queues, and must start again.
"""

import os
import shutil
import sys
import tempfile
from multiprocessing.shared_memory import SharedMemory
from pathlib import Path

from testkit import models
from testkit.rig import SMALL_CACHE, FilePool, PoolEngine, prompt
from vllm_kvpool.cli.engines.servers import connector

SIZE_BYTES = 512 << 20
POOL = FilePool(Path("/dev/shm/kvpool"))


def start(logs, name):
    config = connector(**POOL.options, fs_capacity="1GB")
    return PoolEngine(models.model("gqa"), SMALL_CACHE, log=Path(logs, name), kv=config)


def main(logs):
    with start(logs, "first.log") as engine:
        engine.wait()
        while engine.metric("vllm:kvpool_operation_bytes_sum", operation="put") < 1.1 * SIZE_BYTES:
            saved_tokens = engine.count("saved_tokens")
            engine.complete(last := prompt(1025), 1)
            engine.settle()
            assert engine.count("saved_tokens") > saved_tokens, "the pool stopped taking saves"
        for _ in range(3):
            body = {"model": engine.model, "max_tokens": 1, "prompt_logprobs": 20}
            engine.post("/v1/completions", body | {"prompt": prompt(1000)})
        engine.settle()
        free_mib = shutil.disk_usage("/dev/shm").free >> 20
        print(f"The pool holds {len(POOL.files())} objects, and leaves {free_mib} MiB free.")
    for path in Path("/dev/shm").glob("psm_*"):  # as the engine's resource tracker would
        SharedMemory(path.name).unlink()
    with start(logs, "second.log") as engine:
        engine.wait()
        assert engine.complete(last, 1).cached_tokens == 1024
    print("The engine started again, and hit.")


if __name__ == "__main__":
    if sys.argv[1:] != ["inside"]:
        mount = f'mount -t tmpfs -o size={SIZE_BYTES} tmpfs /dev/shm && exec "$@"'
        again = [sys.executable, "-m", __spec__.name, "inside"]
        os.execvp("unshare", ["unshare", "-Urm", "sh", "-c", mount, "sh", *again])
    with tempfile.TemporaryDirectory() as folder:
        main(folder)
