"""The start-up self-test on the mock NPU, with a fault planted for each of its steps."""

import itertools
import logging
import re
import threading
from functools import partial
from types import SimpleNamespace

import pytest
import torch

from testkit.npu import npu_layouts as layouts
from testkit.npu.driven import wait_until
from testkit.npu.npu_layouts import LAYOUTS, NEW, OLD, PAGE
from tests.npu.test_npu_transfers import BY_RELEASE, GQA, MLA, WAIT, each_route, round_trip
from tests.npu.test_npu_transfers import borrower as borrower
from tests.npu.test_npu_transfers import npu as npu
from tests.npu.test_npu_transfers import rank as rank
from vllm_kvpool.backends.file import FileBackend
from vllm_kvpool.backends.outcome import Outcome
from vllm_kvpool.device.npu import NpuDevice
from vllm_kvpool.errors import ConfigError
from vllm_kvpool.host.tensors import opaque
from vllm_kvpool.store.guarded import breaker
from vllm_kvpool.store.guarded.breaker import StoreState

EVERY_LAYOUT = LAYOUTS | BY_RELEASE


@pytest.fixture
def log(caplog, monkeypatch):
    monkeypatch.setattr(logging.getLogger("vllm"), "propagate", True)
    caplog.set_level(logging.INFO, "vllm.kvpool")
    return caplog


@pytest.fixture
def tested(rank):
    return partial(rank, self_test=True)


def assert_pool_is_off(rank, log, step, cause):
    assert re.search(f'self-test failed on rank 0 at the step "{step}": {cause}', log.text)
    assert rank.first_report.store_states == {0: StoreState.DOWN}
    assert rank.save([1]).failure == "breaker"
    assert rank.load([2]).failure == "store"
    assert torch.equal(rank.memory(), rank.memory_at_first)


def stored_keys(folder):
    return [path.stem for path in folder.rglob("kvpool-probe*")]


@pytest.mark.parametrize("name", EVERY_LAYOUT)
def test_a_sound_device_passes_with_every_layout_and_keeps_its_bytes(tested, log, tmp_path, name):
    rank = tested(EVERY_LAYOUT[name])

    assert re.search(r"passed on rank 0 in .* s: A3, driver .*, CANN .*; blocks load at", log.text)
    assert rank.store_state is StoreState.UP
    assert torch.equal(rank.memory(), rank.memory_at_first)
    assert stored_keys(tmp_path) == []


# Saves and loads.


@each_route
@pytest.mark.parametrize("how", ["nothing", "wrong byte"])
@pytest.mark.parametrize(("copies", "step"), [("to the host", "save"), ("to the device", "load")])
def test_a_copy_that_goes_wrong_in_silence_turns_the_pool_off(
    npu, tested, log, layout, how, copies, step
):
    npu.spoil(copies, how)
    assert_pool_is_off(tested(layout), log, step, r"byte \d+ of a .* is 0x.., and should be 0x..")


def test_a_load_that_writes_past_its_block_turns_the_pool_off(npu, tested, log):
    npu.spoil("to the device", "overrun")
    assert_pool_is_off(tested(MLA), log, "load", "byte 0 of block 2, which lies beside")


def test_a_fence_that_does_not_wait_turns_the_pool_off(tested, log, monkeypatch):
    monkeypatch.setattr(NpuDevice, "fence", lambda self: lambda: None)
    assert_pool_is_off(tested(MLA), log, "save", r"byte \d+ of a saved object")


def test_a_tail_that_is_cut_wrongly_turns_the_pool_off(tested, log, monkeypatch):
    def scatter_one_token_less(self, layout, block_ids, num_tokens, buffers, *rest):
        if num_tokens[0] != PAGE:
            num_tokens = [num_tokens[0] - 1]
            sizes = layout.copy_plan.sizes(*num_tokens)
            buffers = [buffer[:size] for buffer, size in zip(buffers, sizes, strict=True)]
        return scatter(self, layout, block_ids, num_tokens, buffers, *rest)

    scatter = NpuDevice.scatter
    monkeypatch.setattr(NpuDevice, "scatter", scatter_one_token_less)
    assert_pool_is_off(tested(MLA), log, "load", r"byte \d+ of a loaded object of 9 tokens")


def test_an_error_of_the_driver_turns_the_pool_off_and_spares_the_model(npu, tested, log):
    npu.fail(WAIT)
    assert_pool_is_off(tested(GQA), log, "save", f"{WAIT} failed")
    npu.synchronize()


# The path in use. test_device_transfers.py has the device buffers.


@pytest.mark.parametrize("how", ["nothing", "wrong byte"])
def test_an_arena_that_the_driver_only_claims_to_have_pinned_is_staged(npu, borrower, log, how):
    npu.spoil("registered", how)
    source, target = borrower(MLA), borrower(MLA)

    round_trip(source, target, {0: [1, 5]}, {0: [4, 0]}, 2 * PAGE)

    assert 'self-test falls back at the step "lent memory": byte' in log.text
    assert target.worker._transfers.mover.describe().startswith("staged")


# Byte order. Each writer is the host's own method, and only its kernel is a stand-in.


def scatter_rows(npu, order, cache, rows, slots):
    for row, slot in zip(rows, slots.tolist(), strict=True):
        place = order(npu.peek(cache))[slot // PAGE, slot % PAGE]
        npu.launch(partial(place.copy_, row.reshape(place.shape)))


def gqa_writer(npu, order):
    def kernel(key, value, key_cache, value_cache, slot_mapping, use_bnsd):
        scatter_rows(npu, order, key_cache, key, slot_mapping)
        scatter_rows(npu, order, value_cache, value, slot_mapping)

    host = layouts.host_functions(
        NEW,
        "attention/attention_v1.py",
        "do_kv_cache_update",
        AttentionType=SimpleNamespace(ENCODER_ONLY="encoder_only"),
        DeviceOperator=SimpleNamespace(reshape_and_cache=kernel),
    )
    layer = layouts.gqa_layer(attn_type="decoder", key_cache=None, use_bnsd_kv_cache=False)
    layer.impl.do_kv_cache_update = partial(host.do_kv_cache_update, layer.impl)
    return partial(layouts.new_gqa, layer=layer)


def c8_writer(npu, order):
    """`order` reads the 5-dimensional view that the host gives its kernel."""

    def kernel(key, value, key_cache, value_cache, slot_mapping):
        scatter_rows(npu, order, key_cache, key, slot_mapping)
        scatter_rows(npu, order, value_cache, value, slot_mapping)

    host = layouts.host_functions(
        OLD,
        "attention/attention_v1.py",
        "_reshape_and_cache",
        "_nz_5d_view",
        AttentionType=SimpleNamespace(ENCODER_DECODER="encoder_decoder"),
        torch_npu=SimpleNamespace(npu_scatter_pa_kv_cache=kernel),
        notify_kv_cache_written=lambda: None,
    )
    layer = layouts.c8_layer(4 * layouts.DIM)
    config = SimpleNamespace(cache_config=SimpleNamespace(block_size=PAGE))
    fields = {"num_kv_heads": 4, "head_size": layouts.DIM, "attn_type": "decoder"}
    methods = {name: partial(method, layer.impl) for name, method in vars(host).items()}
    vars(layer.impl).update(fields | methods, key_cache=None, vllm_config=config)
    return partial(layouts.old_gqa, dtype=torch.int8, layer=layer)


def mla_nz_writer(npu, order):
    def kernel(latent, weight, cos, sin, slots, rope_cache, nope_cache, *, cache_mode, **_):
        assert cache_mode == "PA_NZ"
        nope, rope = latent.split([layouts.NOPE, layouts.ROPE], dim=-1)
        scatter_rows(npu, order, nope_cache, nope * weight, slots)
        scatter_rows(npu, order, rope_cache, rope * cos, slots)
        return [None] * 4

    host = layouts.host_functions(
        OLD,
        "attention/mla_v1.py",
        "exec_kv_decode",
        torch_npu=SimpleNamespace(npu_kv_rmsnorm_rope_cache=kernel),
        get_ascend_device_type=lambda: "A3",
        AscendDeviceType=SimpleNamespace(A5="A5"),
    )
    weight = torch.ones(layouts.NOPE, dtype=layouts.BF16)
    fields = {
        "kv_a_layernorm": SimpleNamespace(weight=weight, variance_epsilon=1e-6),
        "kv_lora_rank": layouts.NOPE,
        "qk_rope_head_dim": layouts.ROPE,
        "num_kv_heads": 1,
        "enable_kv_nz": True,
        "fa_quant_layer": False,
    }
    writer = partial(host.exec_kv_decode, SimpleNamespace(**fields))
    return partial(layouts.old_mla, exec_kv_decode=writer, **fields)


def heads_before_tokens(tensor):
    return tensor.view(len(tensor), 4, PAGE, -1).transpose(1, 2)


# Each with the order that the pool assumes, and with another.
WRITERS = {
    "gqa": (gqa_writer, layouts.plain, heads_before_tokens),
    "c8": (c8_writer, lambda tiles: tiles.permute(0, 3, 1, 2, 4), heads_before_tokens),
    "mla, nz": (mla_nz_writer, layouts.mla_nz_order, layouts.plain),
}


@pytest.mark.parametrize("name", WRITERS)
def test_the_order_in_which_a_kernel_writes_is_confirmed(npu, tested, log, name):
    writer, order, _ = WRITERS[name]
    rank = tested(writer(npu, order))

    assert "byte order checked" in log.text
    assert [(band.opaque, band.allows_tails) for band in rank.bands] == [(False, True)]
    assert torch.equal(rank.memory(), rank.memory_at_first)


@pytest.mark.parametrize("name", WRITERS)
def test_a_kernel_that_writes_in_another_order_gets_opaque_pages(
    npu, tested, log, monkeypatch, name
):
    monkeypatch.setattr(opaque, "_content_digest", lambda *_: "")  # the specs here are stand-ins
    writer, _, order = WRITERS[name]
    source, target = tested(writer(npu, order)), tested(writer(npu, order))

    assert 'self-test falls back on rank 0 at the step "byte order"' in log.text
    assert [(band.opaque, band.allows_tails) for band in source.bands] == [(True, False)]
    round_trip(source, target, {0: [1, 5]}, {0: [4, 0]}, 2 * PAGE)


def test_another_order_that_opaque_pages_cannot_hold_turns_the_pool_off(
    npu, tested, log, monkeypatch
):
    def refuse(*_):
        raise ConfigError("its tensors do not show its blocks")

    monkeypatch.setattr(opaque, "describe_layer", refuse)
    rank = tested(gqa_writer(npu, heads_before_tokens))
    assert_pool_is_off(rank, log, "byte order", "its tensors")


def test_a_writer_whose_launch_ends_the_task_queue_stops_start_up(npu, tested):
    """The queue raises only once. An engine that went on would hang in its first step."""

    def end_queue(_):
        raise RuntimeError("The Inner error is reported. The process exits for this inner error")

    with pytest.raises(RuntimeError, match="process exits"):
        tested(gqa_writer(npu, end_queue))


def test_a_writer_that_cannot_be_called_changes_no_key(rank, tested, log):
    assert tested(GQA).bands == rank(GQA).bands
    assert "byte order not checked, since AscendAttentionBackendImpl could not be" in log.text


# The store.


@pytest.fixture
def garbled_keys(monkeypatch):
    """The store changes a byte of each object whose key starts with one of this list's."""

    def get(self, keys, into, get=FileBackend.get):
        outcomes = get(self, keys, into)
        for key, buffer in zip(keys, into, strict=True):
            if key.startswith(tuple(starts)):
                buffer[7] ^= 1
        return outcomes

    starts = []
    monkeypatch.setattr(FileBackend, "get", get)
    monkeypatch.setattr(breaker, "FIRST_PAUSE_S", 0.01)
    return starts


def test_a_store_that_returns_other_bytes_is_down_until_it_stops(tested, log, garbled_keys):
    garbled_keys.append("")
    rank = tested(MLA)

    assert 'self-test failed at the step "store": byte 7 of the test object' in log.text
    assert rank.first_report.store_states == {0: StoreState.DOWN}
    assert rank.save([1]).failure == "breaker"

    garbled_keys.clear()
    wait_until(lambda: rank.store_state is StoreState.UP)
    round_trip(rank, tested(MLA), {0: [1]}, {0: [4]}, PAGE)


def test_a_store_that_connects_late_is_tested_then(tested, log, garbled_keys, monkeypatch):
    def connect(self, connect=FileBackend.connect):
        if not garbled_keys:
            raise ConnectionError("not yet")
        connect(self)

    monkeypatch.setattr(FileBackend, "connect", connect)
    rank = tested(MLA)
    garbled_keys.append("")
    wait_until(lambda: 'self-test failed at the step "store"' in log.text)
    assert rank.store_state is StoreState.DOWN


def test_a_store_that_takes_no_writes_still_serves_hits(rank, tested, monkeypatch):
    source = rank(MLA)
    assert source.save([1]).failure is None
    monkeypatch.setattr(FileBackend, "put", lambda self, keys, *_: [Outcome.FAILED] * len(keys))

    target = tested(MLA)

    assert target.load([4]).failure is None
    assert torch.equal(target.block(4), source.block(1))


@pytest.fixture
def two_ranks(tested):
    ranks = [tested(MLA, tp=2, rank=number) for number in range(2)]
    return ranks, [rank.first_report.hellos[0].test_key for rank in ranks]


def test_each_rank_reads_and_removes_the_object_of_another(two_ranks, tmp_path):
    ranks, keys = two_ranks
    assert sorted(stored_keys(tmp_path)) == keys

    for each in ranks:
        each.start(test_keys=keys)

    wait_until(lambda: not stored_keys(tmp_path))
    assert [rank.store_state for rank in ranks] == [StoreState.UP] * 2


def test_a_link_that_garbles_another_ranks_object_is_an_outage(garbled_keys, two_ranks, log):
    ranks, keys = two_ranks
    garbled_keys.append(keys[0])

    ranks[1].start(test_keys=keys)

    wait_until(lambda: ranks[1].store_state is StoreState.DOWN)
    assert f"byte 7 of the test object {keys[0]}" in log.text
    garbled_keys.clear()
    wait_until(lambda: ranks[1].store_state is StoreState.UP)


def test_a_rank_that_stops_removes_the_object_that_nobody_has_read(two_ranks, tmp_path):
    ranks, keys = two_ranks
    ranks[0].worker.close()
    assert stored_keys(tmp_path) == keys[1:]


@pytest.fixture
def late_puts(monkeypatch):
    """A put for which `is_late(key)` holds reads its buffers only once `go` is set."""

    def put(self, keys, *arguments, put=FileBackend.put):
        if control.is_late(keys[0]):
            control.go.wait()
        return put(self, keys, *arguments)

    control = SimpleNamespace(go=threading.Event(), is_late=lambda key: True)
    monkeypatch.setattr(FileBackend, "put", put)
    yield control
    control.go.set()


def test_a_store_whose_writes_hang_is_up_at_once_and_the_log_says_what_was_skipped(
    tested, log, late_puts, monkeypatch
):
    monkeypatch.setenv("ASCEND_CONNECT_TIMEOUT", "3000")
    assert tested(MLA).first_report.store_states == {0: StoreState.UP}
    assert 'self-test skipped part of the step "store": no test object came back' in log.text


def test_a_late_put_of_the_object_for_another_rank_is_not_garbled_by_reads(
    tested, late_puts, tmp_path, monkeypatch
):
    monkeypatch.setenv("ASCEND_CONNECT_TIMEOUT", "3000")
    other = tested(MLA, tp=2, rank=1, self_test=False)
    put_numbers = itertools.count()
    late_puts.is_late = lambda key: next(put_numbers) == 1  # the one after its own object
    slow = tested(MLA, tp=2, rank=0)
    key = slow.first_report.hellos[0].test_key
    assert slow.worker._store._probe.failure(test_reads=True) is None

    late_puts.go.set()
    wait_until(lambda: stored_keys(tmp_path) == [key])
    other.start(test_keys=[key, ""])

    wait_until(lambda: not stored_keys(tmp_path) or other.store_state is StoreState.DOWN)
    assert other.store_state is StoreState.UP


def test_an_absent_object_of_another_rank_is_logged_and_is_no_outage(tested, log):
    rank = tested(MLA, tp=2, rank=1)
    rank.start(test_keys=["kvpool-probe-0-elsewhere", ""])
    wait_until(lambda: "another rank's test object is not there" in log.text)
    assert rank.store_state is StoreState.UP


@pytest.mark.parametrize("fused", [False, True], ids=["strided", "fused"])
def test_the_plain_mla_kernel_is_not_given_a_cache_that_the_host_keeps_from_it(tested, log, fused):
    def layout(model):
        layouts.new_mla(model, fused=fused)
        for layer in model.layers.values():
            layer.impl.fa_quant_layer = False

    tested(layout)
    assert "another kernel writes a cache that is not dense" in log.text
