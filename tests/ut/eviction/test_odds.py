"""The policy, on traffic of many kinds and on single requests."""

import os
import time
from contextlib import closing

import pytest

from tests.ut.eviction import traffic
from vllm_kvpool.backends import Context
from vllm_kvpool.backends.base import MAX_BONUS_NS
from vllm_kvpool.backends.file import FileBackend
from vllm_kvpool.cli.bench.replay import ExactPool, ideal_lru, replay
from vllm_kvpool.eviction.odds import Odds, Stretch
from vllm_kvpool.eviction.visits import NAME_BYTES, Visit, name_units, named_tokens
from vllm_kvpool.transfer.chunks import NS_PER_TOKEN, date_blocks


def points_over_lru(requests, pool, capacity, block_size=512):
    gain = replay(requests, pool, block_size) - ideal_lru(requests, capacity)
    return 100 * gain / sum(len(request.blocks) for request in requests)


@pytest.mark.parametrize("kind", traffic.KINDS)
def test_no_kind_of_traffic_loses_to_lru(kind):
    requests = traffic.make(kind)
    for capacity, block_size in ((100, 512), (300, 128), (1000, 512)):
        assert points_over_lru(requests, ExactPool(capacity), capacity, block_size) >= -0.3


def test_a_real_folder_beats_lru_on_chats(tmp_path):
    requests = traffic.make(traffic.chats)[:600]
    with closing(FileBackend(Context({"fs_storage_path": tmp_path, "fs_capacity": 300}))) as pool:
        pool.connect()
        assert points_over_lru(requests, pool, 300) > 2


def train(gap_s):
    """Short prompts return after `gap_s`, and long ones never do."""
    odds, earlier = Odds(), b""
    for turn in range(300):
        now_ns, short = turn * gap_s * 10**9, os.urandom(5 * NAME_BYTES)
        for names in (earlier, short, os.urandom(40 * NAME_BYTES)):
            odds.learn(Visit(now_ns, names, 0))
        earlier = short
    return odds, now_ns


@pytest.mark.parametrize("gap_s", [20, 5000])
def test_likely_blocks_are_dated_later_and_unlikely_ones_earlier_within_bounds(gap_s):
    odds, now_ns = train(gap_s)
    (short,) = odds.advise(Visit(now_ns, os.urandom(5 * NAME_BYTES), 0))
    (long,) = odds.advise(Visit(now_ns, os.urandom(40 * NAME_BYTES), 0))
    assert -MAX_BONUS_NS <= long.bonus_ns < 0 < short.bonus_ns <= MAX_BONUS_NS


def test_no_block_outlives_one_in_front_of_it():
    odds, now_ns = train(20)
    names = b""
    for _ in range(12):
        names += os.urandom(2 * NAME_BYTES)
        dates = date_blocks(now_ns, odds.advise(Visit(now_ns, names, 0)), range(100), 128)
        assert dates == sorted(set(dates), reverse=True)


def test_a_pool_that_carries_hand_offs_gives_no_bonus():
    odds, now_ns = train(20)
    assert not odds.advise(Visit(now_ns, os.urandom(40 * NAME_BYTES), 0, is_handoff=True))
    assert not odds.advise(Visit(now_ns, os.urandom(5 * NAME_BYTES), 0))


def test_a_block_has_the_bonus_of_its_last_token():
    bonus = (Stretch(0, 10**9), Stretch(512, 0))
    assert date_blocks(0, bonus, [0, 1], 512) == [10**9, -512 * NS_PER_TOKEN]
    assert date_blocks(0, bonus, [0], 1024) == [0]


@pytest.mark.parametrize("block_size", [16, 128, 768, 2048])
def test_units_do_not_depend_on_the_block_size_and_scopes_share_none(block_size):
    hashes = [os.urandom(32) for _ in range(6144 // block_size)]
    names = [name_units(hashes, block_size, os.urandom(32)) for _ in range(2)]
    first, second = (set(memoryview(each).cast("Q")) for each in names)
    assert named_tokens(len(first)) == 6144 and first.isdisjoint(second)


def test_a_visit_of_another_release_is_skipped():
    visit = Visit(time.time_ns(), b"8 bytes.", 5, is_handoff=True)
    assert Visit.decode(visit.time_ns, visit.encode()) == visit
    for data in (b"", visit.encode()[:-1], b"\2" + visit.encode()[1:]):
        assert Visit.decode(0, data) is None
