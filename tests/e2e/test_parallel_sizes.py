"""Engines of different parallel sizes share with no extra setting."""

import pytest

from testkit.models import model
from testkit.rig import prompt
from tests.e2e.test_hand_off import hint_from


@pytest.mark.parametrize(("kind", "backend"), [("gqa", "file"), ("mla", "mooncake")])
def test_tp_2_and_tp_1_hit_on_each_other(rig, gqa, kind, backend):
    plain = gqa if kind == "gqa" else rig.plain(model(kind))
    pool = rig.pool(backend)
    one = rig.engine(plain, pool, role="kv_producer")
    two = rig.engine(plain, pool, "--tensor-parallel-size=2", role="kv_producer")
    objects = []
    for writer, reader in ((two, one), (one, two)):
        tokens, before = prompt(3 * one.block + 9), len(pool.keys())
        assert writer.hit(tokens) == 0
        objects.append(len(pool.keys()) - before)
        assert reader.hit(tokens) == len(tokens) - 1
    assert objects[0] == objects[1]  # what both ranks hold is stored once


def test_a_tp_2_decoder_takes_over_from_a_tp_1_prefiller_and_saves_for_it(rig, gqa):
    pool = rig.pool("mooncake")
    prefill = rig.engine(gqa, pool, role="kv_producer")
    decode = rig.engine(
        gqa, pool, "--tensor-parallel-size=2", role="kv_consumer", consumer_is_to_put=True
    )
    question = prompt(2 * decode.block - 5)
    answer = decode.ask(question, 10, kv_transfer_params=hint_from(prefill, question))
    assert answer.cached_tokens == len(question) - 1
    decode.settle()
    assert prefill.hit(question + answer.tokens) == 2 * decode.block


def test_data_parallel_ranks_on_one_host_hit_on_each_other(rig, gqa):
    flags = ("--data-parallel-size=2", "--data-parallel-address=127.0.0.1", "--api-server-count=1")
    engine = rig.engine(gqa, rig.pool(), *flags)
    for writer, reader in ("01", "10"):
        tokens = prompt(2 * engine.block + 1)
        assert engine.hit(tokens, headers={"X-data-parallel-rank": writer}) == 0
        assert engine.hit(tokens, headers={"X-data-parallel-rank": reader}) == 2 * engine.block
        assert engine.count("loaded_tokens", engine=reader) == 2 * engine.block
