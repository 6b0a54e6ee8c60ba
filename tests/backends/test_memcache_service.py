"""MemCache's real client and metadata service, in every call that needs no Ascend driver.

The client is one per process and can crash it, so each story runs in a process of its own.
"""

import inspect
import json
import os
import re
import subprocess
import sys
from pathlib import Path

import pytest

from testkit.commands import kvpool, pool
from testkit.servers import MemcacheService
from testkit.stores import fake_memcache
from testkit.stores.tools import ABSENT, FAILED, FULL, OK, buffer, eventually, get, put
from vllm_kvpool.backends import Context, Span, address_of
from vllm_kvpool.backends.memcache import MAX_SPANS, MemcacheBackend


def run_alone(story, folder):
    code = f"from tests.backends.test_memcache_service import *; {story.__name__}(sys.argv[1])"
    with (folder / "output").open("w+", errors="replace") as output:
        streams = {"stdout": output, "stderr": output, "cwd": Path(__file__).parents[2]}
        status = subprocess.run([sys.executable, "-c", code, folder], timeout=120, **streams)
        output.seek(0)
        assert status.returncode == 0, output.read()[-3000:]


def kill(service):
    """A call that the client makes before it has noticed the broken link waits for a minute."""
    service.kill()
    output = service.folder.parent / "output"
    eventually(lambda: b"HandleLinkBroken" in output.read_bytes())


def parameters_of_real(method):
    """Names and defaults, from pybind11's docstring. The pool passes no ReplicateConfig."""
    listed = re.findall(r"(\w+): [^,=]+?(?: = ([^,]+))?(?:, |\) ->)", method.__doc__.split("\n")[0])
    return [(name, default) for name, default in listed if name != "replicateConfig"]


def parameters_of_fake(method):
    return [
        (
            "arg0" if p.kind is p.POSITIONAL_ONLY and name != "self" else name,
            "" if p.default is p.empty else str(p.default),
        )
        for name, p in inspect.signature(method).parameters.items()
    ]


def codes_of(store):
    memory = buffer(8)
    at = address_of(memory)
    codes = {
        "exists": store.batch_is_exist(["a", "x" * 256]),
        "exists, one": store.is_exist("a"),
        "remove": store.remove_batch(["a"]),
        "size": store.get_key_info("a").size(),
        "get": store.batch_get_into(["a"], [at], [8], direct=2),
        "put": store.batch_put_from(["a"], [at], [8], direct=3),
    }
    if codes["exists, one"] == 0:
        codes["long key"] = store.batch_is_exist(["x" * 257, "a"])
        codes["many keys"] = store.batch_is_exist(list(map(str, range(16385))))
        for method in ("batch_get_into_layers", "batch_put_from_layers"):
            for direction in range(4):
                for count in (1, MAX_SPANS, MAX_SPANS + 1):
                    columns = ["a", "b"], [[at] * count, [at]], [[8] * count, [8]]
                    call = getattr(store, method)
                    codes[method, direction, count] = call(*columns, direct=direction)
    return codes


def compare_the_fake(folder):
    service = MemcacheService(folder)
    os.environ.update(service.env())  # which MemCache reads when it is imported
    from memcache_hybrid import DistributedObjectStore

    for name, method in vars(fake_memcache.Store).items():
        if not name.startswith("_"):
            expected = parameters_of_real(getattr(DistributedObjectStore, name))
            assert parameters_of_fake(method) == expected, (name, expected)

    with service:
        fake_service = fake_memcache.Service(capacity=0).start()
        real, fake = DistributedObjectStore(), fake_service.DistributedObjectStore()
        assert real.init(0, init_bm=False) == fake.init(0, init_bm=False) == 0
        for _ in ("running", "killed"):
            expected, found = codes_of(real), codes_of(fake)
            assert found == expected, {k: v for k, v in expected.items() if found.get(k) != v}
            kill(service)
            fake_service.kill()
            eventually(lambda: real.is_exist("a") == fake_memcache.NO_LINK)
    os._exit(0)


def test_the_fake_has_the_real_clients_signatures_and_codes(tmp_path):
    run_alone(compare_the_fake, tmp_path)


def use_the_backend(folder):
    service = MemcacheService(folder)
    os.environ.update(service.env())
    import memcache_hybrid

    class WithNoDriver(memcache_hybrid.DistributedObjectStore):
        def init(self, device_id, init_bm):
            return super().init(device_id, init_bm=False)

    memcache_hybrid.DistributedObjectStore = WithNoDriver
    backend, memory = MemcacheBackend(Context(npu=0)), buffer(8)
    spans = [[Span(address_of(memory), 8)] * MAX_SPANS]
    with pytest.raises(ConnectionError, match=f"no MemCache metadata .*{service.port}.*refused"):
        backend.connect()

    with service:
        backend.connect()
        assert backend.exists(list(map(str, range(20_000)))) == [ABSENT] * 20_000
        assert backend.exists(["a-b_c:" + "x" * 194]) == [ABSENT]
        assert get(backend, ["a"]) == backend.get_spans(["a"], spans) == [ABSENT]
        assert backend.remove(["a"]) == [OK]
        assert put(backend, ["a"]) == backend.put_spans(["a"], spans) == [FULL]
        assert "the pool is full" in backend.last_error

        kill(service)
        eventually(lambda: backend.exists(["a"]) == [FAILED])
        assert put(backend, ["a"]) == get(backend, ["a"]) == [FAILED]
        assert backend.put_spans(["a"], spans) == backend.get_spans(["a"], spans) == [FAILED]
        assert "cannot be reached" in backend.last_error

        service.start()
        eventually(lambda: backend.exists(["a"]) == [ABSENT])
        backend.close()


def test_a_service_that_is_absent_then_full_then_killed_is_told_apart(tmp_path):
    run_alone(use_the_backend, tmp_path)


def test_doctor_reaches_the_service_and_names_the_version(tmp_path):
    with MemcacheService(tmp_path) as service:
        done = kvpool("doctor", *pool(backend="memcache"), "--json", env=service.env())
    report = json.loads(done.stdout)  # MemCache's own log must stay out of it
    assert done.returncode == 0, report
    assert "connected to memcache" in done.stdout and "memcache-hybrid 1.3" in done.stdout
