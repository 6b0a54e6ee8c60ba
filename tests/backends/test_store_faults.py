"""Every backend behind the breaker, while its store is absent, frozen, killed or full.

Mooncake, Yuanrong and MinIO are real processes. MemCache is a fake. The folder and the arena are
real, behind a stand-in for a mount that hangs or fails.
"""

import errno
import logging
import os
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing, contextmanager
from unittest import mock

import pytest

from testkit.s3 import Bucket, Minio
from testkit.servers import Arena, MooncakeMaster, MooncakePeer, YuanrongWorker
from testkit.stores import fake_memcache
from testkit.stores.tools import FAILED, FULL, OK, buffer, eventually, value
from testkit.stores.tools import own_environment as own_environment
from tests.ut.store.test_key_faults import STORIES, Patient
from vllm_kvpool import backends
from vllm_kvpool.backends import Context, Outcome, Span, address_of, expiring_key
from vllm_kvpool.format.keys import KeyPrefix, object_key, pool_prefix
from vllm_kvpool.runtime import Deadline
from vllm_kvpool.store.guarded import breaker
from vllm_kvpool.store.guarded.breaker import StoreState
from vllm_kvpool.store.open import Store
from vllm_kvpool.store.removal import remove_objects
from vllm_kvpool.store.retention.terms import Retention
from vllm_kvpool.store.view import Refusal

TIMEOUT_S = 2
CAPACITY_MB = 32
SIZE = 4096
every_store = pytest.mark.parametrize("name", backends.BUILT_IN)


class Mount(fake_memcache.Service):
    """Stands between the pool and a store that has no server."""

    def attach(self, backend):
        def through(method):
            def call(*args):
                if not self.answers():
                    raise OSError(errno.EIO, os.strerror(errno.EIO))
                return method(*args)

            return call

        for name in ("connect", "exists", "get", "put"):
            setattr(backend, name, through(getattr(backend, name)))


class Pool:
    """A store that is not started yet, and a guarded backend that is not opened yet."""

    def __init__(self, name, folder, monkeypatch, caplog, lend_mb=CAPACITY_MB):
        options, self.arena = {}, Arena(CAPACITY_MB << 20)
        if name == "mooncake":
            self.server = MooncakeMaster(folder, client_ttl=3)
            os.environ.update(self.server.env(global_segment_size=lend_mb << 20))
        elif name == "yuanrong":
            self.server = YuanrongWorker(folder, CAPACITY_MB)
            os.environ.update(self.server.env())
        elif name == "memcache":
            self.server = fake_memcache.install(monkeypatch, folder)
        elif name == "s3":
            self.server = Minio(folder)
            bucket = Bucket(self.server, quota_bytes=CAPACITY_MB << 20)
            self.server.at_first_start, options = bucket.create, bucket.options
            os.environ.update(bucket.env)
        elif name == "memory":
            self.server, options = Mount(), self.arena.options
        else:
            self.server = Mount()
            options = {"fs_storage_path": str(folder), "fs_capacity": CAPACITY_MB << 20}
        backend = backends.load(name)(Context(options, TIMEOUT_S, TIMEOUT_S))
        if name in ("file", "memory"):
            self.server.attach(backend)
        self.store, self.caplog, self.ranks = Store(backend), caplog, []
        self.memory = buffer((CAPACITY_MB + 1) << 20)

    def open(self):
        span = Span(address_of(self.memory), len(self.memory))
        self.store.open(lambda: self.store.backend.register(span))

    def save(self, key):
        self.memory[:SIZE] = value(key, SIZE)
        return self.store.put([key], [self.memory[:SIZE]], [time.time_ns()]).wait()[0]

    def load(self, key):
        into = self.memory[SIZE : 2 * SIZE]
        (outcome,) = self.store.get([key], [into]).wait()
        assert outcome is not OK or into == value(key, SIZE)
        return outcome

    def serves(self, key):
        eventually(lambda: self.save(key) is OK and self.load(key) is OK)

    @contextmanager
    def outage(self, key, *words):
        """It starts inside, is healed inside, and ends by itself, with one line each way."""
        self.caplog.clear()
        yield
        self.serves(key)
        changes = ("kvpool store is down", "kvpool store refuses", "kvpool store is back")
        lines = [line for line in self.caplog.messages if line.startswith(changes)]
        assert len(lines) == 2 and "is back" in lines[1], lines
        assert all(word in lines[0] for word in words), lines

    def trips(self, *calls):
        """The calls fail in time while other threads run; after them, nothing waits."""
        outcomes = without_stalling(*calls)
        assert OK not in outcomes
        eventually(lambda: self.store.state is StoreState.DOWN, 3 * TIMEOUT_S)
        assert self.store.exists(["any"]).future.result(0) == [FAILED]


def without_stalling(*calls):
    """A held GIL would stop this thread for a whole timeout."""
    with ThreadPoolExecutor(len(calls)) as threads:
        started = beat = time.monotonic()
        running = [threads.submit(call) for call in calls]
        while not all(call.done() for call in running):
            time.sleep(0.01)
            assert time.monotonic() - beat < 0.9 * TIMEOUT_S
            beat = time.monotonic()
        assert beat - started < 3 * TIMEOUT_S
        return [call.result() for call in running]


def quick_probes():
    return mock.patch.multiple(breaker, FIRST_PAUSE_S=0.02, LONGEST_PAUSE_S=0.02)


@pytest.fixture
def make_pool(tmp_path, monkeypatch, caplog):
    monkeypatch.setattr(breaker, "FIRST_PAUSE_S", 0.5)
    monkeypatch.setattr(breaker, "LONGEST_PAUSE_S", 0.5)
    monkeypatch.setattr(logging.getLogger("vllm.kvpool"), "propagate", False)
    monkeypatch.setattr(logging.getLogger("vllm.kvpool"), "handlers", [caplog.handler])
    caplog.set_level(logging.INFO, "vllm.kvpool")
    pools = []

    def make(name, **settings):
        pools.append(Pool(name, tmp_path, monkeypatch, caplog, **settings))
        return pools[-1]

    yield make
    for pool in pools:
        pool.store.close()
        pool.server.kill()
        pool.arena.path.unlink(missing_ok=True)


@every_store
def test_a_store_that_is_absent_then_full_then_frozen_then_killed_costs_only_hits(make_pool, name):
    """One story, because real stores take seconds to start and to close."""
    pool = make_pool(name)
    store, server = pool.store, pool.server
    loads = [lambda: pool.load("first")] * breaker.STRIKES

    with pool.outage("first", "is down", name):
        pool.trips(pool.open)
        server.start()

    for story in STORIES:
        with quick_probes(), closing(Patient(store.backend)) as rank:
            pool.ranks.append(rank)  # whose buffers stay registered
            story(rank)

    with pool.outage("after-full", "refuses saves"):
        for _ in range(breaker.STRIKES):
            assert store.put(["huge"], [pool.memory], [0]).wait() != [OK]
        assert store.state is StoreState.NO_SAVES
        eventually(lambda: store.exists(["huge"]).wait() == [backends.Outcome.ABSENT])

    pool.serves("first")
    with pool.outage("after-freeze", "is down"):
        server.freeze()
        pool.trips(*loads)
        server.thaw()

    with pool.outage("after-restart", "is down"):
        server.kill()
        pool.trips(*loads)
        server.start()


@pytest.mark.parametrize("name", ["file", "memcache", "mooncake"])
def test_a_store_that_is_frozen_at_start_holds_up_no_thread(make_pool, name):
    pool = make_pool(name)
    pool.server.start()
    with pool.outage("first", "is down"):
        pool.server.freeze()
        pool.trips(pool.open)
        pool.server.thaw()


def test_a_mooncake_pool_with_no_segment_and_then_a_dead_one_costs_only_hits(make_pool):
    pool = make_pool("mooncake", lend_mb=0)
    peer = MooncakePeer(pool.server.start())
    pool.open()
    eventually(lambda: pool.store.state is StoreState.UP)
    try:
        with pool.outage("first", "refuses saves", "global_segment_size"):
            assert [pool.save("first") for _ in range(breaker.STRIKES)] == [FULL] * breaker.STRIKES
            peer.start()

        peer.kill()
        assert pool.load("first") is not OK
        eventually(lambda: pool.server.metric("master_total_capacity_bytes") == 0)
        peer.start()
        pool.serves("second")
        assert pool.load("first") is not OK
    finally:
        peer.kill()


def test_a_dead_mooncake_lender_costs_only_its_own_objects(make_pool):
    pool = make_pool("mooncake", lend_mb=0)
    pool.server.flags["client_ttl"] = 600  # so that the master lists its objects throughout
    lent = [f"lent{number}" for number in range(2 * breaker.STRIKES)]
    with MooncakePeer(pool.server.start()) as doomed:
        pool.store.backend.connect()
        with quick_probes(), closing(Patient(pool.store.backend)) as rank:
            assert all(map(rank.saves, lent))
            with MooncakePeer(pool.server):
                doomed.kill()
                # The master still places objects in the dead segment, and those saves fail.
                names = map("kept{}".format, range(200))
                kept = next(name for name in names if eventually_saves(rank, name))

                for _ in range(3):
                    assert not any(map(rank.loads, lent))
                    assert rank.lookup(kept) == [OK, OK]
                assert rank.stays_up() and rank.loads(kept)
                assert not any(OK in rank.lookup(name) for name in lent)
                assert "is down" not in pool.caplog.text


def eventually_saves(rank, name):
    eventually(lambda: rank.store.admits("put"))
    return rank.saves(name)


@every_store
def test_a_removal_takes_every_copy_pinned_or_not_and_says_if_it_cannot(make_pool, name):
    pool = make_pool(name)
    pool.server.start()
    pool.open()
    store, prefix, in_an_hour = pool.store, pool_prefix("", "f"), time.time_ns() // 10**6 + 3600_000
    plain, other, expiring = (object_key(prefix, 0, 0, 0, bytes([n]) * 32) for n in range(3))
    copies = [expiring_key(expiring, in_an_hour + ms) for ms in (0, 1) if store.can.save_expiring]
    for key in (plain, other, *copies):
        pool.serves(key)
    if store.can.pin:
        assert store.pin([plain], [SIZE], in_an_hour).wait() == [OK]

    def remove(*keys):
        deadline = Deadline.after(4 * TIMEOUT_S)
        view = store.resolver(KeyPrefix(prefix), Retention(), deadline)
        remove_objects(store, view, keys)
        return view.find([plain, other, expiring])

    assert remove(plain, expiring) == [Outcome.ABSENT, OK, Outcome.ABSENT]
    assert pool.load(other) is OK and pool.load(plain) is not OK
    with mock.patch.object(store.backend, "remove", side_effect=OSError), pytest.raises(Refusal):
        remove(other)
