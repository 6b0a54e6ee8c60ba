"""Lookups in a distant store, which ask for a sample of a request's blocks."""

from contextlib import closing

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from testkit.stores.faulty import Faulty
from testkit.stores.in_memory import DictBackend
from testkit.stores.lookups import look_up as find
from vllm_kvpool.ascend_store.messages import GroupQuery
from vllm_kvpool.backends import Context, Outcome
from vllm_kvpool.format import keys
from vllm_kvpool.store.notes import Notes
from vllm_kvpool.store.open import Store

NUM_BLOCKS = 8192  # 128k tokens, in the smallest blocks
HASHES = [index.to_bytes(4) for index in range(NUM_BLOCKS)]
EXPIRES = "expires"
examples = settings(derandomize=True, deadline=None, database=None, max_examples=15)


def distant_store(has, prefix, keeps_expiry):
    """`has(group, shard, index)` gives an outcome, EXPIRES, or whether the object is stored."""

    def find(key):
        start, group, _, shard, block = key.rsplit(":", 4)
        return start.startswith(prefix) and has(int(group), int(shard), int(block, 16))

    def exists(keys):
        outcomes = {True: Outcome.OK, False: Outcome.ABSENT, EXPIRES: Outcome.ABSENT}
        return [outcomes.get(found, found) for found in map(find, keys)]

    def expiries(stems):
        return [10**13 - 1 if find(stem) == EXPIRES else Outcome.ABSENT for stem in stems]

    backend = Faulty(DictBackend(Context()), is_distant=True, keeps_expiry=keeps_expiry)
    backend.before = {"exists": exists, "expiries": expiries}
    return backend


def look_up(
    has,
    *,
    num_windows=0,
    num_shards=8,
    num_blocks=NUM_BLOCKS,
    is_older=False,
    keeps_expiry=False,
    is_exact=False,
):
    """Group 0 is full attention. Returns the answer, and the keys in each call to the store."""
    blocks = list(range(num_blocks)), HASHES[:num_blocks]
    groups = [
        GroupQuery(number, [(0, num_shards)], 16, *blocks, needs_every_block=number == 0)
        for number in range(1 + num_windows)
    ]
    backend = distant_store(has, keys.OLDER_PREFIX if is_older else keys.PREFIX, keeps_expiry)
    with closing(Store(backend)) as store:
        store.open()
        older = [keys.OlderPrefix(keys.pool_prefix("", "old"), "staged")] * is_older
        answer = find(
            store, keys.KeyPrefix(keys.pool_prefix("", "new"), older), groups, is_exact=is_exact
        )
        return answer, [len(asked) for name, asked in backend.calls if name == "exists"]


def run(start, end, length=NUM_BLOCKS):
    return bytes(start) + b"\1" * (end - start) + bytes(length - end)


@examples
@given(st.integers(0, NUM_BLOCKS), st.sampled_from([1, 8, 32]), st.booleans())
def test_the_end_of_any_prefix_is_found_exactly(end, num_shards, is_older):
    answer, calls = look_up(lambda _, __, i: i < end, num_shards=num_shards, is_older=is_older)
    assert (answer.present, answer.failure) == ([run(0, end)], None)
    assert len(calls) <= (19 if is_older else 8)  # then two calls at once, and one round more
    assert sum(calls) <= 50 * num_shards * (1 + is_older)


@examples
@given(st.integers(0, NUM_BLOCKS), st.integers(0, NUM_BLOCKS))
def test_so_is_the_end_of_one_that_goes_on_in_expiring_objects(one, other):
    lasting, end = sorted((one, other))
    answer, calls = look_up(
        lambda _, __, i: i < lasting or (i < end and EXPIRES), keeps_expiry=True
    )
    assert (answer.present, answer.failure) == ([run(0, end)], None)
    assert answer.notes == Notes(has_other_keys=lasting < end)
    assert len(calls) <= 12


def test_a_block_that_only_an_earlier_release_has_is_reported_as_such():
    assert look_up(lambda *_: True, is_older=True)[0].notes.has_other_keys
    assert not look_up(lambda *_: True, keeps_expiry=True)[0].notes.has_other_keys


def test_a_miss_asks_for_one_block_and_a_whole_hit_takes_two_rounds():
    assert look_up(lambda *_: False, num_windows=2)[1] == [8]
    assert look_up(lambda *_: True)[1] == [8, 96]


def test_a_prefix_ends_where_the_slowest_ranks_save_did():
    answer, _ = look_up(lambda _, shard, i: i < (700 if shard == 5 else 4000))
    assert answer.present == [run(0, 700)]


@examples
@given(st.integers(300, NUM_BLOCKS), st.integers(0, 20))
def test_five_windows_are_found_where_they_last_end_within_twelve_rounds(end, lag):
    answer, calls = look_up(
        lambda group, _, i: i < (end - lag if group else end), num_windows=5, num_shards=8
    )
    assert answer.present == [run(0, end)] + [run(0, end - lag, end)] * 5
    assert len(calls) <= 12 and max(calls) <= 128


def test_a_window_is_not_taken_to_reach_further_back_than_it_does():
    answer, _ = look_up(lambda group, _, i: not group or i >= 8000, num_windows=1)
    assert answer.present[1] == run(8000, NUM_BLOCKS)


def test_the_last_whole_state_before_the_end_of_attention_is_found():
    def has(group, shard, index):
        return index in (10, 55, 300) or (index == 90 and shard < 7) if group else index < 200

    answer, _ = look_up(has, num_windows=1, num_blocks=512)
    assert answer.present[1] == run(55, 56, 200)


def test_the_search_for_a_state_that_is_nowhere_ends_after_twelve_rounds():
    answer, calls = look_up(lambda group, *_: not group, num_windows=1)
    assert not any(answer.present[1]) and len(calls) == 12


def test_an_exact_lookup_sees_a_hole_that_a_sample_misses():
    def has(_, __, index):
        return index != 37

    assert look_up(has, num_blocks=512)[0].present[0][37] == 1
    assert look_up(has, num_blocks=512, is_exact=True)[0].present[0][37] == 0


@pytest.mark.parametrize(
    ("outcome", "failure"), [(Outcome.FAILED, "store"), (Outcome.DAMAGED, "unreadable")]
)
def test_a_fault_is_told_from_a_miss_and_keeps_what_was_found(outcome, failure):
    answer, _ = look_up(lambda _, __, index: index == 0 or outcome)
    assert (answer.present, answer.failure) == ([run(0, 1)], failure)
