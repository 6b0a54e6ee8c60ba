"""Mooncake's `ascend` protocol on the mock NPU: device buffers, zero copy and older keys.

The worker, the C++, the backend, the host's holder of the transfer engine and Mooncake's master
and client are real. Only the transport is not: its rules are faked, and TCP moves the bytes.
"""

import ctypes
import os
import sys
import threading
import time
from contextlib import ExitStack
from functools import partial
from hashlib import sha512

import mooncake.store
import pytest
import safetensors.torch
import torch
import vllm.logger
from msgspec.structs import asdict

from testkit.npu.driven import wait_until
from testkit.npu.npu_layouts import LAYOUTS, PAGE
from testkit.npu.npu_rank import Rank
from testkit.stores.tools import own_environment as own_environment
from tests.backends.mooncake.test_mooncake_ascend import (
    RESOURCES,
    Engine,
    Store,
    both_hosts,
)
from tests.backends.mooncake.test_mooncake_ascend import host as host
from tests.backends.mooncake.test_mooncake_ascend import pool as pool
from tests.npu.test_npu_transfers import (
    BATCH,
    BY_RELEASE,
    MLA,
    ONE_BLOCK_A_CHUNK,
    SINGLE,
    expected_memory,
    real_size,
    round_trip,
)
from tests.npu.test_npu_transfers import npu as npu
from tests.npu.test_self_test import assert_pool_is_off
from tests.npu.test_self_test import log as log
from vllm_kvpool import runtime
from vllm_kvpool.ascend_store.messages import GroupQuery, Query
from vllm_kvpool.ascend_store.worker.runner import LOAD_THREADS
from vllm_kvpool.backends.base import PROBE_KEY
from vllm_kvpool.backends.mooncake import backlog
from vllm_kvpool.backends.mooncake.startup import setup as mooncake_setup
from vllm_kvpool.cli.doctor.compare import _STORE
from vllm_kvpool.device import buffers
from vllm_kvpool.device.npu import BOUNCE_BYTES
from vllm_kvpool.format import header
from vllm_kvpool.format.keys import KeyPrefix, as_older
from vllm_kvpool.host import facts
from vllm_kvpool.store.guarded.breaker import StoreState
from vllm_kvpool.store.jobs import LoadJob

GQA = LAYOUTS["0.35 gqa"]
TRANSFER_FAILED = -800


class DeviceStore(Store):
    """Reaches registered device memory. `on_get(keys, read)` stands between a get and its bytes."""

    def __init__(self, real, npu):
        super().__init__(real)
        self._npu = npu
        self.on_get = lambda keys, read: read()

    def batch_get_into_multi_buffers(self, keys, addresses, sizes):
        read = partial(super().batch_get_into_multi_buffers, keys, addresses, sizes)
        return read() if keys[0].startswith(PROBE_KEY) else self.on_get(keys, read)

    def _move(self, move, keys, addresses, sizes):
        def through_windows(keys, addresses, sizes):
            rows = zip(addresses, sizes, strict=True)
            windows = [list(map(ctypes.addressof, map(self._npu.window, *row))) for row in rows]
            return move(keys, windows, sizes)

        return super()._move(through_windows, keys, addresses, sizes)


class Objects:
    """The pool as another client sees it."""

    def __init__(self, real):
        self._real = real

    def read(self, key):
        value = ctypes.create_string_buffer(self._real.get_size(key))
        self._real.batch_get_into([key], [ctypes.addressof(value)], [len(value)])
        return value.raw

    def remove(self, key):
        assert self._real.batch_remove([key], True) == [0]

    def replace(self, key, data):
        self.remove(key)
        self.put(key, data)

    def put(self, key, data):
        value = ctypes.create_string_buffer(data, len(data))
        assert self._real.batch_put_from([key], [ctypes.addressof(value)], [len(data)]) == [0]

    def has(self, key):
        return self._real.is_exist(key) == 1


@pytest.fixture
def objects(pool):
    return Objects(pool[1])


@pytest.fixture
def rank(npu, host, pool, monkeypatch, request):
    """Makes workers that share one pool, each with its `store`. They share the transfer engine."""
    master, real = pool
    monkeypatch.setitem(sys.modules, "vllm.logger", vllm.logger)  # which `host` has replaced
    os.environ.update(master.env(protocol="ascend"))
    os.environ.update(ASCEND_CONNECT_TIMEOUT="60000", ASCEND_TRANSFER_TIMEOUT="60000")
    monkeypatch.setattr(Engine, "device_selected", True)
    monkeypatch.setattr(mooncake_setup, "probe", lambda *_: "127.0.0.1")  # it starts a process
    with ExitStack() as stack:

        def make(layout=GQA, *, options=None, **kwargs):
            store = DeviceStore(real, npu)
            monkeypatch.setattr(mooncake.store, "MooncakeDistributedStore", lambda: store)
            namespace = f"{hash(request.node.name):x}"
            options = {"staging_size": "1MB", "namespace": namespace} | (options or {})
            made = Rank(npu, layout, options, **kwargs)
            stack.callback(made.worker.close)
            made.store = store
            return made

        yield make


@pytest.fixture
def direct(rank):
    """Workers with `zero_copy: true`, whose objects are the release's. Each registers its KV."""
    os.environ[RESOURCES] = "{}"
    return partial(rank, options={"zero_copy": True})


def keys_read_by(target, blocks, tokens=None):
    read_keys = []
    target.store.on_get = lambda keys, read: read_keys.extend(keys) or read()
    assert target.load(blocks, tokens).failure is None
    return read_keys


def num_found(worker, num_blocks):
    hashes = worker.job(range(num_blocks)).groups[0].hashes
    engine = worker.engine
    group = GroupQuery(0, engine.bands[0], PAGE, list(range(len(hashes))), hashes, True)
    query = Query(0, engine.key_space, None, [group])
    return (worker.worker._answer(query).present[0] + b"\0").index(0)


def in_a_hurry(worker, monkeypatch):
    """Only loads get a short deadline, so that a busy machine can trip nothing else."""
    monkeypatch.setattr(
        worker.worker._transfers, "_new_deadline", lambda: runtime.Deadline.after(0.2)
    )
    return worker


def hang_gets(worker):
    """Gets wait for the event that is returned, and then deliver."""
    thawed, worker.landed = threading.Event(), []
    worker.store.on_get = lambda _, read: (thawed.wait(60), read(), worker.landed.append(1))[1]
    return thawed


def abandon_gets(worker, monkeypatch):
    """Gets fail, as Mooncake's do after 60 s. Returns their transfers, which are still queued."""
    monkeypatch.setattr(backlog, "DISCONNECT_S", 0)  # so that no failure counts as quick
    queued = []
    worker.store.on_get = lambda keys, read: queued.append(read) or [TRANSFER_FAILED] * len(keys)
    return queued


def taken_bytes(worker):
    return worker.worker._transfers.mover.buffers.taken_bytes


# Device buffers. test_damage.py has what the check catches.

EVERY_LAYOUT = LAYOUTS | BY_RELEASE


@pytest.mark.parametrize("name", [name for name in EVERY_LAYOUT if "hybrid" not in name])
def test_each_layout_makes_a_round_trip_with_its_tail(rank, name):
    source, target = rank(EVERY_LAYOUT[name]), rank(EVERY_LAYOUT[name])
    tokens = 3 * source.block_sizes[0] - 5
    round_trip(source, target, {0: [1, 5, 2]}, {0: [4, 0, 5]}, tokens, zeroes_the_rest=False)


@pytest.mark.parametrize(
    ("name", "saved", "loaded"),
    [
        ("0.23 hybrid", {0: [1, 2], 1: [4]}, {0: [5, 3], 1: [0]}),
        ("0.35 hybrid", {0: [1], 1: [2, 3], 2: [4]}, {0: [5], 1: [4, 0], 2: [2]}),
    ],
)
def test_hybrid_groups_make_a_round_trip(rank, name, saved, loaded):
    source, target = rank(LAYOUTS[name]), rank(LAYOUTS[name])
    round_trip(source, target, saved, loaded, len(saved[0]) * source.block_sizes[0])


def test_each_tp_rank_gets_its_own_heads(rank):
    sources, targets = ([rank(tp=2, rank=i) for i in range(2)] for _ in range(2))
    assert sources[0].save([1]).failure is None
    assert num_found(targets[0], 1) == 0
    for source, target in zip(sources, targets, strict=True):
        round_trip(source, target, {0: [1]}, {0: [2]}, PAGE)
    assert num_found(targets[0], 1) == 1


@both_hosts
def test_the_store_reaches_only_aligned_buffers_and_a_sibling_can_still_register_kv(rank, host):
    source = rank()
    ((address, size),) = source.store.engine.regions.items()
    assert (address % (2 << 20), size) == (0, 1 << 20)
    kv = {each.data_ptr(): len(each) for each in source.model.allocations}
    host.shared.register_buffer(list(kv), list(kv.values()))  # as each of its connectors does
    assert source.store.engine.regions == {address: size} | kv
    round_trip(source, rank(), {0: [1]}, {0: [2]}, PAGE)


@pytest.mark.parametrize("has_hooks", [True, False], ids=["0.35", "0.23"])
def test_the_buffers_stay_registered_through_sleep_on_any_host(rank, monkeypatch, has_hooks):
    monkeypatch.setattr(facts, "HAS_SLEEP_HOOKS", has_hooks)
    source, target = rank(), rank(sleep_mode=True)
    regions = dict(target.store.engine.regions)
    target.worker.sleep()
    assert target.store.engine.regions == regions
    target.worker.wake()
    round_trip(source, target, {0: [1]}, {0: [2]}, PAGE)


def test_an_object_has_the_header_of_a_staged_one_with_its_labels(rank, objects):
    source = rank(MLA, options={"namespace": "labelled"})
    source.save([1])
    (key,) = keys_read_by(source, [2])
    value = objects.read(key)
    assert header.read_labels(memoryview(value)) == header.Labels("model", "labelled")
    assert header.is_whole(memoryview(value), key)
    assert torch.equal(safetensors.torch.load(value)["kv"], source.block(1))


@pytest.mark.parametrize("num_blocks", [1, 5])
def test_the_check_takes_the_same_few_copies_for_any_chunk(npu, rank, num_blocks):
    source, target, runs_per_block = rank(MLA), rank(MLA), 4

    def cost(job):
        before = npu.count(SINGLE), npu.count(BATCH)
        assert job(list(range(num_blocks))).failure is None
        return npu.count(SINGLE) - before[0] - num_blocks * runs_per_block, npu.count(
            BATCH
        ) - before[1]

    assert cost(source.save) == (1, 2)  # between the slots; to the host, and the headers back
    assert cost(target.load) == (1, 1)


def test_loads_take_turns_in_one_private_slot_and_pin_one_bounce_buffer_each(npu, rank):
    source, target = rank(MLA), rank(MLA, options={"staging_size": ONE_BLOCK_A_CHUNK})
    source.save([0])
    pinned, results = npu.count("pinned bytes"), []
    target.start(loads=[target.job([block]) for block in range(6) for _ in range(3)])
    wait_until(lambda: results.extend(target.results()) or len(results) == 18)
    assert {result.failure for result in results} == {None}
    assert all(torch.equal(target.block(block), source.block(0)) for block in range(6))
    assert 0 < npu.count("pinned bytes") - pinned <= LOAD_THREADS * BOUNCE_BYTES


def test_a_copy_that_hangs_in_the_private_slot_holds_up_no_load_for_good(npu, rank, caplog):
    source, target = rank(MLA), rank(MLA, options={"staging_size": ONE_BLOCK_A_CHUNK})
    source.save([1])
    target.worker._transfers.mover._copies._wait_s = 0.05
    npu.stall(True)
    target.start(loads=[target.job([2]), target.job([3])])
    assert target.finish().failure == "device"
    assert "other copies on the device have outlasted" in caplog.text
    npu.stall(False)
    assert target.finish().failure is None
    round_trip(source, target, {0: [1]}, {0: [4]}, PAGE)


@pytest.mark.parametrize("name", ["0.35 gqa", "0.23 hybrid", "0.23 sparse, int8 indexer"])
def test_sound_device_buffers_pass_the_self_test(rank, name):
    tested = rank(LAYOUTS[name], self_test=True)
    assert tested.store_state is StoreState.UP
    assert torch.equal(tested.memory(), tested.memory_at_first)


@pytest.mark.parametrize("how", ["nothing", "wrong byte"])
@pytest.mark.parametrize(
    ("copies", "step", "cause"),
    [
        ("within", "save", "byte"),
        ("to the host", "save", "byte"),
        ("to the device", "load", "an object that was just saved does not match its checksum"),
    ],
)
def test_the_self_test_proves_each_copy_of_the_check(npu, rank, log, how, copies, step, cause):
    npu.spoil(copies, how)
    assert_pool_is_off(rank(self_test=True), log, step, cause)


def test_a_get_that_hangs_ends_at_the_deadline_and_its_bytes_never_reach_kv(rank, monkeypatch):
    source, target = rank(), in_a_hurry(rank(), monkeypatch)
    source.save([1])
    before, thawed = target.memory(), hang_gets(target)
    assert target.load([2]).failure == "store"
    assert taken_bytes(target) > 0
    thawed.set()
    wait_until(lambda: target.landed and not taken_bytes(target))
    assert torch.equal(target.memory(), before)


def test_a_late_write_lands_in_quarantine_and_not_in_kv_or_the_next_load(rank, monkeypatch):
    source, target = rank(), rank()
    source.save([1])
    source.save([3], prompt="b")
    queued = abandon_gets(target, monkeypatch)
    assert target.load([2]).failure == "store"
    target.fill(2, 9)  # the block's next owner
    target.store.on_get = lambda keys, read: (read(), queued.pop()())[0]
    assert target.load([4], prompt="b").failure is None
    assert not queued
    assert (target.block(2) == 9).all()
    assert torch.equal(target.block(4), source.block(3))


def test_a_dead_lender_that_fails_more_gets_than_there_are_buffers_costs_only_its_keys(
    rank, monkeypatch
):
    monkeypatch.setattr(backlog, "DISCONNECT_S", 30)  # quick, even on a busy machine
    source, target = rank(), rank()
    source.save([1])
    alive = keys_read_by(target, [2])
    target.store.on_get = lambda keys, read: read() if keys == alive else [TRANSFER_FAILED]
    for number in range(8):
        assert target.load([2], prompt=f"lost {number}").failure == "store"
        assert target.load([3]).failure is None
    assert torch.equal(target.block(3), source.block(1))


@pytest.mark.parametrize("gave_up_waiting", [True, False])
def test_the_quarantine_outlasts_mooncakes_queue(rank, monkeypatch, gave_up_waiting):
    source, target = rank(), rank()
    source.save([1])
    monkeypatch.setattr(buffers, "QUARANTINE_S", 0)
    if gave_up_waiting:  # else every transfer of the call has ended
        monkeypatch.setattr(backlog, "STORE_WAIT_S", 0)
    abandon_gets(target, monkeypatch)
    assert target.load([2]).failure == "store"
    if gave_up_waiting:
        (entry,) = target.worker._transfers.mover.buffers._quarantine
        assert entry.until - time.monotonic() == pytest.approx(2 * (60 + 60), abs=30)
    else:
        wait_until(lambda: not taken_bytes(target))


def test_an_object_that_cannot_be_read_is_replaced_by_the_next_save(rank, objects):
    source = rank()
    source.save([1])
    (key,) = keys_read_by(source, [2])
    whole = objects.read(key)
    objects.replace(key, whole[:100])  # Mooncake fails a read that is longer than the object
    assert source.load([2]).failure == "store"
    assert source.save([1]).failure is None
    assert objects.read(key) == whole


@pytest.mark.parametrize("path", ["rank", "direct"])
def test_the_doctor_finds_the_store_in_the_start_up_line(request, path):
    mover = request.getfixturevalue(path)().worker._transfers.mover
    assert _STORE.search(f"kvpool backend: there; {mover.describe()}")[1] == "there"


def test_a_device_error_in_a_load_fails_that_job_alone(npu, rank):
    source, target = rank(), rank()
    source.save([1])
    npu.fail("aclrtMemcpyAsync", after=1)
    assert target.load([2]).failure == "device"
    round_trip(source, target, {0: [1]}, {0: [3]}, PAGE)


def count_python_lines(function):
    """In the package, on the calling thread."""
    lines = []

    def trace(frame, event, _):
        if "vllm_kvpool" not in frame.f_code.co_filename:
            return None
        lines.append(event)
        return trace

    sys.settrace(trace)
    try:
        function()
    finally:
        sys.settrace(None)
    return len(lines)


@pytest.mark.parametrize("path", ["rank", "direct"])
def test_no_python_runs_for_each_layer_of_a_block(request, path):
    def cost(num_layers):
        worker = request.getfixturevalue(path)(real_size(num_layers, 1, (4, 4)), heads=1)
        transfers = worker.worker._transfers

        def save_and_load(prompt):
            job, deadline = worker.job([0, 1], 200, prompt), runtime.Deadline.after(60)
            assert transfers._save(job, KeyPrefix(f"{num_layers}{path}"), deadline).failure is None
            load = LoadJob(**asdict(job), request_id="")
            assert (
                transfers._load_in_turn(load, KeyPrefix(f"{num_layers}{path}"), deadline).failure
                is None
            )

        save_and_load("the first use of a layout lists its runs")
        return count_python_lines(partial(save_and_load, "a"))

    assert cost(50) - cost(2) < 48  # waits for other threads take a few lines more or fewer


def test_the_backend_runs_no_python_for_each_run_of_a_value(direct):
    worker = direct()
    backend, (start, _) = worker.worker._store.backend, min(worker.store.engine.regions.items())

    def cost(num_runs):
        batch = [f"runs{num_runs}"], [[(start + 8 * i, 4) for i in range(num_runs)]]
        return count_python_lines(lambda: (backend.put_spans(*batch), backend.get_spans(*batch)))

    assert cost(50) == cost(2)


# Objects with no checksum.

MIGRATES = {"migrate_from": "0.1.0"}


def as_released(migrating, objects, key, object_format):
    """Replaces a present object with what release 0.1.0 wrote, and returns that one's key."""
    engine = migrating.engine
    (older,) = (each for each in engine.key_space.older if each.object_format == object_format)
    older_key = as_older(key).replace(engine.fingerprint, older.fingerprint)
    seal = sha512(older_key.encode()).digest() if object_format == "sealed" else b""
    objects.put(older_key, seal + objects.read(key)[header.HEADER_BYTES :] + seal)
    objects.remove(key)
    return older_key


def test_no_default_engine_loads_an_object_of_zero_copy(rank, direct):
    source, target = direct(), rank()
    round_trip(source, direct(), {0: [1, 2]}, {0: [4, 3]}, 2 * PAGE - 5, zeroes_the_rest=False)
    assert num_found(target, 1) == 0
    assert target.load([1]).failure == "store"


@pytest.mark.parametrize("name", ["0.23 gqa", "0.23 sparse, int8 indexer", "0.35 gqa, HND"])
def test_only_a_migration_loads_the_releases_formats_and_one_prefix_can_mix_them(
    rank, objects, name
):
    source, target = rank(LAYOUTS[name]), rank(LAYOUTS[name], options=MIGRATES)
    saved, loaded, tokens = {0: [0, 1, 2, 3]}, {0: [5, 4, 3, 2]}, 4 * PAGE - 5
    source.save(saved, tokens)
    keys = keys_read_by(source, saved, tokens)
    for index, object_format in [(0, "sealed"), (2, "zero_copy"), (3, "sealed")]:
        as_released(target, objects, keys[index], object_format)
    assert (num_found(source, 5), num_found(target, 5)) == (0, 4)

    expected = expected_memory(source, target, saved, loaded, tokens, zeroes_the_rest=False)
    assert target.load(loaded, tokens).failure is None
    assert torch.equal(target.memory(), expected)

    assert target.save(loaded, tokens).failure is None
    assert all(header.is_whole(memoryview(objects.read(key)), key) for key in keys)


@pytest.mark.parametrize("end", [0, -1])
def test_a_released_object_with_a_broken_seal_is_a_miss(rank, objects, end):
    source, target = rank(), rank(options=MIGRATES)
    source.save([1])
    key = as_released(target, objects, *keys_read_by(source, [1]), "sealed")
    value = bytearray(objects.read(key))
    value[end] ^= 1
    objects.replace(key, bytes(value))
    before = target.memory()
    assert target.load([2]).failure == "store"
    assert torch.equal(target.memory(), before)
    assert not objects.has(key)


# Zero copy.


def test_zero_copy_keeps_blocks_until_a_late_get_returns_but_holds_up_no_other_load(
    direct, monkeypatch
):
    source, target = direct(), in_a_hurry(direct(), monkeypatch)
    source.save([1])
    thawed = hang_gets(target)
    target.start(loads=[target.job([2])] + [target.job([3], prompt=str(n)) for n in range(3)])
    target.start(loads=[target.job([]) for _ in range(LOAD_THREADS)])
    results = []
    wait_until(lambda: results.extend(target.results()) or len(results) >= LOAD_THREADS)
    assert [result.failure for result in results] == [None] * LOAD_THREADS
    thawed.set()
    wait_until(lambda: results.extend(target.results()) or len(results) == LOAD_THREADS + 4)
    assert len(target.landed) >= 1


def test_zero_copy_keeps_the_blocks_of_an_abandoned_get_through_mooncakes_queue(
    direct, monkeypatch
):
    source, target = direct(), direct()
    source.save([1])
    monkeypatch.setattr(backlog, "STORE_WAIT_S", 0)
    slept, time_is_up = [], threading.Event()
    monkeypatch.setattr(runtime.SYSTEM, "sleep", lambda s: slept.append(s) or time_is_up.wait(60))
    abandon_gets(target, monkeypatch)
    target.start(loads=[target.job([2])])
    assert wait_until(lambda: slept or target.results()) == [pytest.approx(240 + 20, abs=15)]
    assert target.results() == []
    time_is_up.set()
    assert target.finish().failure == "store"


def test_kv_is_not_registered_by_a_store_that_comes_up_while_the_engine_sleeps(direct, monkeypatch):
    monkeypatch.setattr(facts, "HAS_SLEEP_HOOKS", True)
    is_up = threading.Event()
    monkeypatch.setattr(
        DeviceStore,
        "setup",
        lambda self, **given: Store.setup(self, **given) - (not is_up.is_set()),
    )
    target = direct(sleep_mode=True)
    target.worker.sleep()
    is_up.set()
    wait_until(lambda: target.worker._store.admits("get"))
    assert target.store.engine.regions == {}
    target.worker.wake()
    round_trip(target, direct(), {0: [1]}, {0: [2]}, PAGE)


# Host memory.


def test_a_mooncake_tier_registers_pinned_memory(npu, rank, tmp_path):
    options = {"backend": ["mooncake", "file"], "fs_storage_path": str(tmp_path)}
    ((address, size),) = rank(options=options).store.engine.regions.items()
    assert npu.acl.mockReach(ctypes.c_void_p(address), ctypes.c_size_t(size), -1)
