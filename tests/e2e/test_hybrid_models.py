"""Sliding windows and recurrent state, with vLLM's hybrid cache manager on."""

import pytest

from testkit.models import SLIDING_WINDOW, model
from testkit.rig import Rig, prompt
from tests.e2e.test_hand_off import hint_from

FLAGS = {
    # Recurrent state reaches a block only with prefix caching. Longer steps crash the CPU engine.
    "recurrent": ["--enable-prefix-caching", "--max-num-batched-tokens=128"],
    "sliding": ["--max-num-batched-tokens=256"],
}


@pytest.fixture(scope="module", params=list(FLAGS))
def engines(request, tmp_path_factory):
    with Rig(tmp_path_factory.mktemp(request.param)) as rig:
        plain, pool = rig.plain(model(request.param), *FLAGS[request.param]), rig.pool()
        prefill = rig.engine(plain, pool, role="kv_producer")
        decode = rig.engine(plain, pool, role="kv_consumer", consumer_is_to_put=True)
        yield prefill, decode, pool


recurrent_only = pytest.mark.parametrize("engines", ["recurrent"], indirect=True)


def test_a_second_engine_hits(engines):
    first, second, _ = engines
    block = first.block
    for blocks, more in ((1, 1), (2, 50), (6, 1)):
        tokens = prompt(blocks * block + more)
        assert first.hit(tokens) == 0
        assert second.hit(tokens + prompt(20)) == blocks * block


@recurrent_only
def test_engines_whose_conv_states_lie_in_another_order_do_not_share(rig, engines):
    first, _, pool = engines
    turned = rig.engine(first.plain, pool, env={"VLLM_SSM_CONV_STATE_LAYOUT": "DS"})
    tokens = prompt(2 * first.block + 1)
    assert [first.hit(tokens), turned.hit(tokens)] == [0, 0]
    turned.forget()
    assert turned.hit(tokens) == 2 * first.block


@recurrent_only
def test_what_follows_a_hit_inside_a_block_reaches_no_engine_without_such_hits(rig, engines):
    """vLLM's CPU engine computes wrong KV after such a hit, with or without a connector."""
    first, _, pool = engines
    fine_grained = rig.engine(first.plain, pool, "--prefix-match-unit=32")
    start = prompt(first.block + 64)
    tokens = start + prompt(first.block - 63)
    fine_grained.complete(start, 1)
    assert fine_grained.complete(tokens).cached_tokens % first.block
    fine_grained.settle()
    assert fine_grained.count("saved_tokens") >= 2 * first.block
    assert first.hit(tokens) == 0


def test_the_decoder_loads_all_that_it_can_go_on_from(engines):
    """That is all but the last token, or the last block edge before it for a recurrent state."""
    prefill, decode, _ = engines
    block = decode.block
    step = block if "recurrent" in decode.model else 1
    for length in (5, block, block + 1, block + 2, 5 * block - 1):
        tokens = prompt(length)
        hint = hint_from(prefill, tokens)
        assert decode.hit(tokens, kv_transfer_params=hint) == (length - 1) // step * step
    assert decode.metric("vllm:kvpool_handoff_wait_seconds_count", result="timeout") == 0


def test_turn_two_hits_on_the_answer_of_turn_one(engines):
    prefill, decode, _ = engines
    question = prompt(4 * decode.block - 10)
    answer = decode.ask(question, 15, kv_transfer_params=hint_from(prefill, question))
    decode.settle()
    assert prefill.hit(question + answer.tokens + prompt(9)) == 4 * decode.block


def test_only_the_last_window_or_state_is_loaded(engines):
    first, second, _ = engines
    read = []
    for length in (2 * SLIDING_WINDOW, 8 * SLIDING_WINDOW):
        tokens = prompt(length + 1)
        first.hit(tokens)
        before = second.metric("vllm:kvpool_operation_bytes_sum", operation="get")
        assert second.hit(tokens) == length
        read.append(second.metric("vllm:kvpool_operation_bytes_sum", operation="get") - before)
    assert read[0] < read[1] < 4 * read[0]  # loading every block would make them equal


@pytest.mark.parametrize("group", ["0", "1"])
def test_a_damaged_object_of_either_group_is_recomputed_and_repaired(engines, group):
    first, second, pool = engines
    tokens, old = prompt(4 * first.block + 1), set(pool.files())
    first.hit(tokens)
    for file in set(pool.files()) - old:
        if file.stem.split(":")[3] == group:
            data = file.read_bytes()
            file.write_bytes(data[:-1] + bytes([data[-1] ^ 1]))
    found = second.counting("checksum_failures")
    second.hit(tokens)
    assert found() > 0
    first.forget()
    assert first.hit(tokens) == len(tokens) - 1
