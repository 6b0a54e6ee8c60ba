"""KV on the mock NPU, through the real worker, layout, C++ and file backend."""

import threading
from contextlib import ExitStack
from functools import partial

import pytest
import torch

from testkit.hosts.selected import SELECTED
from testkit.npu import npu_layouts as layouts
from testkit.npu import release_layouts
from testkit.npu.device_store import DeviceStore, device_pool
from testkit.npu.driven import wait_until
from testkit.npu.mock_npu import INDEX, INTERNAL_ERROR, UNSUPPORTED, mock_npu
from testkit.npu.npu_layouts import BY_HEAD, LAYOUTS, PAGE, REPLICATED, TP_SPECIFIC
from testkit.npu.npu_rank import Rank
from testkit.servers import Arena
from vllm_kvpool.ascend_store.worker import set_up, worker
from vllm_kvpool.backends.file import FileBackend
from vllm_kvpool.backends.outcome import Outcome
from vllm_kvpool.device import npu as npu_module
from vllm_kvpool.device.npu import NpuDevice
from vllm_kvpool.errors import ConfigError
from vllm_kvpool.host import facts

GQA, MLA = LAYOUTS["0.35 gqa"], LAYOUTS["0.23 mla"]
BATCH, SINGLE, WAIT = (
    "aclrtMemcpyBatchAsync",
    "aclrtMemcpyAsync",
    "aclrtSynchronizeStreamWithTimeout",
)
each_route = pytest.mark.parametrize("layout", [GQA, MLA], ids=["bounced", "straight"])


@pytest.fixture
def npu(request):
    with mock_npu(old_cann=getattr(request, "param", None) == "old CANN") as device:
        yield device


@pytest.fixture
def rank(npu, tmp_path, monkeypatch):
    """Makes workers that share one pool."""
    for name in ("ASCEND_CONNECT_TIMEOUT", "ASCEND_TRANSFER_TIMEOUT"):
        monkeypatch.setenv(name, "60000")
    with ExitStack() as stack:

        def make(layout, staging="1MB", zero_copy=None, **kwargs):
            options = {"fs_storage_path": str(tmp_path), "staging_size": staging}
            options["zero_copy"] = zero_copy
            made = Rank(npu, layout, options, **kwargs)
            stack.callback(made.worker.close)
            return made

        yield make


def expected_memory(source, target, saved, loaded, tokens, zeroes_the_rest):
    """All of the target's memory, had torch indexing done the load."""
    before = [target.npu.peek(allocation).clone() for allocation in target.model.allocations]
    for group, ids in saved.items():
        pairs = zip(source.model.tensors(group), target.model.tensors(group), strict=True)
        for (theirs, has_tokens), (ours, _) in pairs:
            for index, (old, new) in enumerate(zip(ids, loaded[group], strict=True)):
                was = ours[new].clone()
                ours[new] = theirs[old]
                if has_tokens:
                    size = source.block_sizes[group]
                    position = index * size + torch.arange(size).view(ours.shape[1:3])
                    rest = position >= tokens
                    ours[new][rest] = 0 if zeroes_the_rest else was[rest]
    expected = target.memory()
    for allocation, kept in zip(target.model.allocations, before, strict=True):
        target.npu.peek(allocation).copy_(kept)
    return expected


def round_trip(source, target, saved, loaded, tokens, zeroes_the_rest=True):
    expected = expected_memory(source, target, saved, loaded, tokens, zeroes_the_rest)
    assert not torch.equal(target.memory(), expected)
    assert source.save(saved, tokens).failure is None
    assert target.load(loaded, tokens).failure is None
    assert torch.equal(target.memory(), expected)


@pytest.mark.parametrize("spare", [0, 5, PAGE - 1], ids=["whole", "tail", "short tail"])
@pytest.mark.parametrize("name", [name for name in LAYOUTS if "hybrid" not in name])
def test_each_layout_makes_a_round_trip_and_nothing_else_is_touched(rank, name, spare):
    source, target = rank(LAYOUTS[name]), rank(LAYOUTS[name])
    tokens = 3 * source.block_sizes[0] - spare
    round_trip(source, target, {0: [1, 5, 2]}, {0: [4, 0, 5]}, tokens)


@pytest.fixture
def borrower(npu, monkeypatch):
    """Makes workers that share one arena, on a kernel with which CANN can pin it."""
    monkeypatch.setattr(npu_module.platform, "release", lambda: "6.6.0-72.oe2403.aarch64")
    with Arena("16MB") as arena, ExitStack() as stack:

        def make(layout, **kwargs):
            made = Rank(npu, layout, arena.options | {"staging_size": "1MB"}, **kwargs)
            stack.callback(made.worker.close)
            return made

        make.arena = arena
        yield make


def test_the_device_copies_straight_to_and_from_an_arena(npu, borrower):
    source, target = borrower(MLA), borrower(MLA)
    assert npu.count("registered bytes") == 2 * (16 << 20)
    counts = ("bytes to registered memory", "bytes from registered memory", "bytes")
    at_start_up = [npu.count(name) for name in counts]

    round_trip(source, target, {0: [1, 5, 2]}, {0: [4, 0, 5]}, 3 * source.block_sizes[0])

    kv_bytes = 3 * source.block(1).nbytes
    moved = [npu.count(name) - before for name, before in zip(counts, at_start_up, strict=True)]
    assert moved == [kv_bytes, kv_bytes, 2 * kv_bytes]


@each_route
def test_heads_and_tails_are_cut_between_an_arena_and_the_bounce_buffer(borrower, layout):
    source, target = borrower(layout), borrower(layout)
    target.worker._store.take_buffer = source.worker._store.take_buffer = None
    round_trip(source, target, {0: [1, 5, 2]}, {0: [4, 0, 5]}, 3 * source.block_sizes[0] - 5)


def test_an_object_is_held_against_eviction_until_the_device_has_copied_it(npu, borrower):
    source, target, rival = borrower(MLA), borrower(MLA), borrower.arena.backend()
    assert source.save([1]).failure is None
    everything = ["rival"], [memoryview(bytearray(16 << 20))], [2**62]
    num_waits = npu.count(WAIT)
    npu.stall(True)
    target.start(loads=[target.job([4])])
    wait_until(lambda: npu.count(WAIT) > num_waits)  # it is checked, and its copy is queued

    assert rival.clear("") == 1
    assert rival.put(*everything) == [Outcome.FULL]
    npu.stall(False)

    assert target.finish().failure is None
    assert torch.equal(target.block(4), source.block(1))
    wait_until(lambda: rival.put(*everything) == [Outcome.OK])


@pytest.mark.parametrize(
    ("npu", "cause"),
    [("old CANN", "old CANN"), (None, "old kernel"), (None, "refusal")],
    indirect=["npu"],
)
def test_an_arena_that_cannot_be_pinned_is_staged(npu, borrower, monkeypatch, cause):
    if cause == "old kernel":
        monkeypatch.setattr(npu_module.platform, "release", lambda: "5.10.0-60.oe2203.aarch64")
    elif cause == "refusal":
        npu.fail("aclrtHostRegisterV2", times=2)
    source, target = borrower(MLA), borrower(MLA)

    round_trip(source, target, {0: [1, 5]}, {0: [4, 0]}, 2 * source.block_sizes[0])

    assert npu.count("registered bytes") == 0
    assert target.worker._transfers.mover.describe().startswith("staged")


BY_RELEASE = {
    name: layout
    for release in SELECTED
    for name, layout in release_layouts.layouts(release).items()
}


@pytest.mark.parametrize("name", BY_RELEASE)
def test_what_each_runner_of_a_release_registers_makes_a_round_trip(rank, name):
    source, target = rank(BY_RELEASE[name]), rank(BY_RELEASE[name])
    block_size = source.block_sizes[0]
    if "hybrid" in name:
        round_trip(source, target, {0: [1, 2], 1: [4]}, {0: [5, 3], 1: [0]}, 2 * block_size)
    else:
        round_trip(source, target, {0: [1, 5, 2]}, {0: [4, 0, 5]}, 3 * block_size - 5)


@pytest.mark.parametrize("name", [name for name in BY_RELEASE if "mla" in name or "sparse" in name])
def test_every_release_stores_mla_and_its_indexer_once_for_all_ranks(rank, name):
    (band,) = rank(BY_RELEASE[name], tp=2, rank=1).bands
    assert band.num_shards == 1
    assert [band] == rank(BY_RELEASE[name]).bands


def test_a_layer_that_attends_both_ways_is_refused(rank):
    layer = type("PrefillPrefixLMAttention", (), vars(layouts.gqa_layer()))()
    with pytest.raises(ConfigError, match="attends both ways"):
        rank(partial(layouts.new_gqa, layer=layer))


def test_a_tail_may_end_before_a_blocks_last_kernel_block(rank):
    layout = LAYOUTS["0.35 gqa, padded kernel blocks"]
    round_trip(rank(layout), rank(layout), {0: [3]}, {0: [1]}, PAGE + 3)


@pytest.mark.parametrize(
    ("name", "saved", "loaded"),
    [
        ("0.23 hybrid", {0: [1, 2], 1: [4]}, {0: [5, 3], 1: [0]}),
        ("0.35 hybrid", {0: [1], 1: [2, 3], 2: [4]}, {0: [5], 1: [4, 0], 2: [2]}),
    ],
)
def test_hybrid_groups_that_overlay_one_allocation_make_a_round_trip(rank, name, saved, loaded):
    source, target = rank(LAYOUTS[name]), rank(LAYOUTS[name])
    round_trip(source, target, saved, loaded, len(saved[0]) * source.block_sizes[0])


@pytest.mark.parametrize("name", BY_HEAD)
def test_what_tp_2_saves_tp_1_loads_and_then_tp_4(rank, name):
    layout, blocks = BY_HEAD[name], [1, 2]
    halves, whole = [rank(layout, tp=2, rank=i) for i in range(2)], rank(layout)
    quarter = rank(layout, tp=4, rank=3)
    assert [half.save(blocks).failure for half in halves] == [None, None]
    assert whole.load(blocks).failure is None
    assert whole.save(blocks, prompt="b").failure is None
    assert quarter.load(blocks, prompt="b").failure is None
    ranks = (each.model.tensors(0) for each in (*halves, whole, quarter))
    for (first, _), (second, _), (joined, _), (last, _) in zip(*ranks, strict=True):
        assert torch.equal(joined[blocks], torch.cat([first, second], dim=3)[blocks])
        assert torch.equal(last[blocks], joined[blocks][:, :, :, 3:])


@pytest.mark.parametrize("name", REPLICATED)
def test_mla_objects_are_the_same_at_every_tp_size(rank, name):
    assert rank(LAYOUTS[name]).bands == rank(LAYOUTS[name], tp=2, rank=1).bands


@pytest.mark.parametrize("name", TP_SPECIFIC)
def test_state_and_scales_that_span_heads_never_cross_tp_sizes(rank, name):
    assert rank(LAYOUTS[name]).bands[-1] != rank(LAYOUTS[name], tp=2).bands[-1]
    assert rank(LAYOUTS[name], tp=2).bands[-1].num_shards == 2


@pytest.mark.parametrize(
    ("one", "other"),
    [
        (MLA, LAYOUTS["0.23 mla, nz"]),
        (LAYOUTS["0.23 mla, int8"], LAYOUTS["0.23 mla, fp8 on A5"]),
        (LAYOUTS["0.23 c8"], partial(layouts.old_gqa, dtype=layouts.INT8)),
        (LAYOUTS["0.35 sparse, int8 indexer"], layouts.new_sparse),
    ],
)
def test_formats_of_one_shape_have_different_fingerprints(rank, one, other):
    assert rank(one).bands[0].layers_digest != rank(other).bands[0].layers_digest


def test_as_many_heads_as_tokens_are_told_apart_by_the_hosts_setting(rank):
    layout = LAYOUTS["0.35 gqa, HND"]
    source, target = rank(layout, heads=PAGE), rank(layout, heads=PAGE)
    round_trip(source, target, {0: [1]}, {0: [2]}, 5)


# Order on the device.


def remove_the_event_wait(monkeypatch):
    monkeypatch.setattr(NpuDevice, "fence", lambda self: lambda: None)


@pytest.mark.parametrize("waits", [True, False], ids=["as it is", "without the event wait"])
def test_a_save_waits_for_the_step_that_wrote_its_kv(npu, rank, monkeypatch, waits):
    if not waits:
        remove_the_event_wait(monkeypatch)
    source, target = rank(GQA), rank(GQA)
    npu.launch(lambda: source.fill(1, 7))
    assert source.save([1]).failure is None
    assert target.load([2]).failure is None
    assert bool((target.block(2) == 7).all()) is waits


@pytest.mark.parametrize("waits", [True, False], ids=["as it is", "without the event wait"])
def test_a_load_waits_for_work_queued_on_its_blocks(npu, rank, monkeypatch, waits):
    if not waits:
        remove_the_event_wait(monkeypatch)
    source, target = rank(GQA), rank(GQA)
    source.save([1])
    npu.launch(lambda: target.fill(2, 0))  # as a step in flight zeroes a new block
    assert target.load([2]).failure is None
    npu.synchronize()
    assert torch.equal(target.block(2), source.block(1)) is waits


def test_the_models_thread_never_waits_for_the_device(npu, rank):
    source, threads = rank(GQA), []
    npu.launch(lambda: threads.append(threading.current_thread()))
    source.save([1])
    assert len(threads) == 1
    assert threads[0] is not threading.current_thread()


def test_a_load_is_complete_only_once_its_stream_is_and_each_has_its_own(npu, rank):
    source, target = rank(GQA), rank(GQA)
    source.save([1])
    streams, waits = npu.count("aclrtCreateStream"), npu.count(WAIT)
    npu.stall(True)
    target.start(loads=[target.job([block]) for block in (2, 3, 4)])
    wait_until(lambda: npu.count(WAIT) == waits + 3)
    assert npu.count("aclrtCreateStream") == streams + 3
    assert target.results() == []
    npu.stall(False)
    results = []
    wait_until(lambda: results.extend(target.results()) or len(results) == 3)
    assert all(torch.equal(target.block(block), source.block(1)) for block in (2, 3, 4))


# Faults.


@each_route
@pytest.mark.parametrize("call", [BATCH, WAIT, "aclrtCreateContext", "aclrtCreateStream"])
def test_an_acl_error_fails_that_job_alone(npu, rank, tmp_path, caplog, layout, call):
    source, target = rank(layout), rank(layout)
    npu.fail(call)
    assert source.save([1, 2]).failure == "device"
    assert not list(tmp_path.rglob("*.safetensors"))
    assert f"{call} failed with ACL error {INTERNAL_ERROR}" in caplog.text
    assert source.save([1, 2]).failure is None

    npu.fail(call)
    failed = target.load([3, 4])
    assert (failed.failure, failed.moved_block_ids) == ("device", frozenset())
    round_trip(source, target, {0: [1, 2]}, {0: [0, 5]}, 2 * PAGE)


def test_a_bounce_buffer_that_cannot_be_pinned_fails_that_job_alone(npu, rank):
    source, target = rank(GQA), rank(GQA)
    npu.fail("aclrtMallocHost", 207001)
    assert source.save([1]).failure == "device"
    round_trip(source, target, {0: [1]}, {0: [2]}, PAGE)


def test_staging_that_cannot_be_pinned_stops_start_up_with_the_fix(npu, rank):
    npu.fail("aclrtMallocHost", 207001)
    with pytest.raises(ConfigError, match=r"207001.*lower staging_size"):
        rank(GQA)


@pytest.mark.parametrize("npu", ["old CANN"], indirect=True)
def test_copies_queued_before_an_error_never_land_after_the_job_has_failed(npu, rank):
    source, target = rank(MLA), rank(MLA)
    source.save([1])
    npu.fail(SINGLE, after=2)
    assert target.load([2]).failure == "device"
    target.fill(2, 9)  # the block's next owner
    npu.stall(False)
    assert (target.block(2) == 9).all()


def with_short_timeout(target):
    """Only the device's timeout is short, so that a busy machine cannot trip the store's."""
    target.worker._set_up.device._thread = NpuDevice(INDEX, timeout_s=0.02)._thread
    return target


@each_route
def test_no_copy_lands_in_a_block_after_its_load_timed_out(npu, rank, caplog, layout):
    source, target = rank(layout), with_short_timeout(rank(layout))
    source.save([1])
    npu.stall(True)
    assert target.load([2]).failure == "device"
    assert "ASCEND_TRANSFER_TIMEOUT" in caplog.text
    target.fill(2, 9)
    npu.stall(False)
    assert (target.block(2) == 9).all()
    round_trip(source, target, {0: [1]}, {0: [3]}, PAGE)


@each_route
def test_no_copy_lands_in_a_buffer_after_its_save_timed_out(npu, rank, layout):
    source, target = with_short_timeout(rank(layout)), rank(layout)
    npu.stall(True)
    assert source.save([1]).failure == "device"
    npu.stall(False)
    assert npu.count("copies") == 0
    round_trip(source, target, {0: [4]}, {0: [3]}, PAGE)


@pytest.mark.parametrize("npu", ["old CANN", "old chip"], indirect=True)
def test_a_stream_that_cannot_be_aborted_keeps_its_blocks_until_it_drains(npu, rank):
    source, target = rank(MLA), with_short_timeout(rank(MLA))
    source.save([1])
    npu.fail("aclrtStreamAbort", UNSUPPORTED)
    npu.stall(True)
    target.start(loads=[target.job([2])])
    wait_until(lambda: npu.count("endless waits"))
    assert target.results() == []
    npu.stall(False)
    assert target.finish().failure == "device"


@each_route
def test_a_damaged_object_leaves_zeros_on_the_device(rank, tmp_path, layout):
    source, target = rank(layout), rank(layout)
    source.save([1])
    path = next(tmp_path.rglob("*.safetensors"))
    data = bytearray(path.read_bytes())
    data[-1] ^= 1
    path.write_bytes(data)
    neighbour = target.block(3)
    assert target.load([2]).failure == "store"
    assert not target.block(2).any()
    assert torch.equal(target.block(3), neighbour)


@pytest.mark.parametrize("npu", ["old CANN", "old chip"], indirect=True)
def test_single_copies_stand_in_where_there_are_no_batches(npu, rank):
    npu.fail(BATCH, UNSUPPORTED, times=1000)
    source, target = rank(MLA), rank(MLA)
    round_trip(source, target, {0: [1, 2]}, {0: [4, 3]}, 2 * PAGE - 1)
    source.save([1, 2], prompt="b")
    assert npu.count(SINGLE) == 3 * 2 * 4  # jobs, blocks, tensors
    assert npu.count(BATCH) <= 2  # each worker asks once


# Cost.


def real_size(layers, heads, widths, interleaved=False):
    def layout(model):
        model.num_blocks, is_mla = 4, widths[0] != widths[1]
        spec = layouts.mla_spec(0, 128) if is_mla else model.gqa_spec(128)
        layer = layouts.attention("AscendMLAImpl") if is_mla else layouts.gqa_layer()
        for name in range(layers):
            if interleaved:
                raw = model.raw(128 * heads * sum(widths) * 2).view(layouts.BF16)
                cache = raw.view(4, 2, 128, heads, -1).unbind(1)
            else:
                raws = [model.raw(128 * heads * width * 2) for width in widths]
                cache = [raw.view(layouts.BF16).view(4, 128, heads, -1) for raw in raws]
            model.add(name, spec, cache, layer)

    return layout


@pytest.mark.parametrize(
    ("layout", "tp", "calls", "runs", "bounced"),
    [
        pytest.param(real_size(36, 8, (128, 128)), 1, 6, 72, True, id="Qwen3-8B TP1 0.23"),
        pytest.param(real_size(36, 8, (128, 128), True), 1, 6, 36, True, id="Qwen3-8B TP1 0.35"),
        pytest.param(real_size(36, 1, (128, 128)), 8, 2, 72, False, id="Qwen3-8B TP8 0.23"),
        pytest.param(real_size(36, 1, (128, 128), True), 8, 2, 36, False, id="Qwen3-8B TP8 0.35"),
        pytest.param(real_size(61, 1, (512, 64)), 1, 4, 122, False, id="DeepSeek-V3"),
    ],
)
def test_a_block_costs_at_most_one_copy_call(npu, rank, layout, tp, calls, runs, bounced):
    worker = rank(layout, "128MB", heads=8, tp=tp)
    assert worker.save([0, 2, 1]).failure is None
    assert npu.count("copies") == 3 * runs
    assert worker.load([3, 0, 2]).failure is None
    assert (npu.count(BATCH), npu.count(SINGLE), npu.count("copies")) == (calls, 0, 6 * runs)
    block_bytes = len(worker.block(0))
    assert npu.count("bytes") == 6 * block_bytes
    most_bouncing_threads = 1 + 3 * bounced  # a save always bounces
    bounce_bytes = max(block_bytes, npu_module.BOUNCE_BYTES)
    assert (npu.count("pinned bytes") - (128 << 20)) / bounce_bytes in range(
        1 + bounced, most_bouncing_threads + 1
    )


def test_the_bounce_buffer_is_bounded_however_many_blocks_a_chunk_has(npu, rank, monkeypatch):
    source, target = rank(GQA), rank(GQA)
    monkeypatch.setattr(npu_module, "BOUNCE_BYTES", 2 * len(source.block(0)))
    staging = npu.count("pinned bytes")
    round_trip(source, target, {0: [0, 1, 2, 3, 4]}, {0: [5, 3, 1, 0, 2]}, 5 * PAGE)
    assert npu.count(BATCH) == 2 * 3
    assert npu.count("pinned bytes") - staging == 2 * npu_module.BOUNCE_BYTES


def test_the_bounce_buffer_grows_for_a_group_with_larger_blocks(npu, rank, monkeypatch):
    monkeypatch.setattr(npu_module, "BOUNCE_BYTES", 1)
    monkeypatch.setattr(npu_module, "MAX_COPYING_THREADS", 1)  # each thread has a buffer
    source, target = rank(layouts.new_hybrid), rank(layouts.new_hybrid)
    staging = npu.count("pinned bytes")
    round_trip(source, target, {1: [0, 1], 0: [2]}, {1: [3, 4], 0: [5]}, 2 * PAGE)
    assert npu.count("pinned bytes") - staging == 2 * len(source.block(0))
    assert source.save({1: [3]}, prompt="b").failure is None  # its old place is gone
    assert target.load({1: [0]}, prompt="b").failure is None
    assert torch.equal(target.block(0, group=1), source.block(3, group=1))


ONE_BLOCK_A_CHUNK = "32KB"  # of MLA


def test_the_device_copies_the_next_chunk_while_the_store_takes_one(npu, rank, monkeypatch):
    put, released = FileBackend.put, threading.Event()
    monkeypatch.setattr(FileBackend, "put", lambda *args: released.wait(60) and put(*args))
    source = rank(MLA, ONE_BLOCK_A_CHUNK)
    source.start(saves=[source.job([0, 1, 2, 3])])
    wait_until(lambda: npu.count("bytes") == 2 * len(source.block(0)))
    released.set()
    assert source.finish().failure is None


def test_the_store_reads_the_next_chunks_while_the_device_copies_one(npu, rank, monkeypatch):
    source, target = rank(MLA), rank(MLA, ONE_BLOCK_A_CHUNK)
    source.save([0, 1, 2, 3])
    get, read, copied = FileBackend.get, [], npu.count("bytes")
    monkeypatch.setattr(FileBackend, "get", lambda *args: (get(*args), read.append(1))[0])
    npu.stall(True)
    target.start(loads=[target.job([0, 1, 2, 3])])
    wait_until(lambda: len(read) == 3)
    assert npu.count("bytes") == copied
    npu.stall(False)
    assert target.finish().failure is None


@pytest.mark.parametrize(("put_s", "drain_s"), [(0.1, 60), (60, 0.1)], ids=["slow", "hung"])
def test_a_worker_that_stops_waits_a_while_for_its_saves(rank, monkeypatch, put_s, drain_s):
    put, released, stored = FileBackend.put, threading.Event(), []

    def put_late(*args):
        released.wait(put_s)
        stored.extend(outcomes := put(*args))
        return outcomes

    monkeypatch.setattr(FileBackend, "put", put_late)
    monkeypatch.setattr(worker, "DRAIN_S", drain_s)
    source = rank(MLA)
    source.start(saves=[source.job([0])])

    source.worker.close()

    assert stored == ([Outcome.OK] if put_s < drain_s else [])
    source.worker._running.clear()  # the fixture closes it again
    released.set()
    wait_until(lambda: stored)


# zero_copy.


@pytest.fixture
def direct(rank, fabrics):
    return partial(rank, zero_copy=True)


@pytest.fixture
def fabrics(npu, monkeypatch):
    """Each new worker's backend, in order."""
    made = []

    def open_backend(names, context, device):
        made.append(DeviceStore(context))
        return made[-1]

    monkeypatch.setattr(set_up, "open_backend", open_backend)
    with device_pool():
        yield made


@pytest.mark.parametrize("name", ["0.23 gqa", "0.35 gqa, padded kernel blocks", "0.23 sparse"])
def test_zero_copy_moves_kv_with_no_host_buffer_and_no_acl_copy(npu, direct, fabrics, name):
    source, target = direct(LAYOUTS[name]), direct(LAYOUTS[name])
    round_trip(source, target, {0: [1, 2]}, {0: [5, 0]}, 2 * source.block_sizes[0])
    assert npu.count("pinned bytes") == npu.count("copies") == 0


def test_zero_copy_registers_each_allocation_once_from_its_aligned_start(direct, fabrics):
    (allocation,) = direct(layouts.new_hybrid).model.allocations
    aligned = allocation[256:-256]
    assert fabrics[0].registered_kv == [(aligned.data_ptr(), len(aligned))]


def test_zero_copy_waits_for_the_step_that_wrote_its_kv(npu, direct, fabrics):
    source, target = direct(GQA), direct(GQA)
    npu.launch(lambda: source.fill(1, 7))
    source.save([1])
    target.load([2])
    assert (target.block(2) == 7).all()


def test_zero_copy_follows_kv_memory_through_sleep_and_wake(direct, fabrics, monkeypatch):
    monkeypatch.setattr(facts, "HAS_SLEEP_HOOKS", True)
    source, target = direct(GQA), direct(GQA, sleep_mode=True)
    awake = fabrics[1].registered_kv
    target.worker.sleep()
    assert fabrics[1].registered_kv == []
    target.worker.wake()
    assert fabrics[1].registered_kv == awake != []
    round_trip(source, target, {0: [1]}, {0: [2]}, PAGE)


def test_zero_copy_with_sleep_mode_is_refused_on_a_host_with_no_hooks(direct, fabrics, monkeypatch):
    monkeypatch.setattr(facts, "HAS_SLEEP_HOOKS", False)
    with pytest.raises(ConfigError, match="leave out zero_copy"):
        direct(GQA, sleep_mode=True)


@pytest.mark.parametrize(
    ("ascend", "allowed"),
    [("0.23.0", False), ("0.27.1rc1", False), ("0.28.0rc1", True), ("0.35.0rc1", True)],
)
def test_the_backend_is_told_whether_it_may_start_a_transfer_engine(rank, ascend, allowed):
    context = rank(GQA, ascend=ascend).worker._store.backend.context
    assert context.allows_own_transfer_engine is allowed
