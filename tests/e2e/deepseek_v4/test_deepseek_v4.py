"""A real DeepSeek-V4 forward pass reads what the pool loaded.

The engine, the model's code, its specs, cache managers and tensors are vLLM's. The kernels are
those of kernels.py, unless `python -m tests.e2e.deepseek_v4` runs this.
"""

import os

import pytest

from testkit import models
from testkit.engines import CHECKOUT
from testkit.rig import PoolEngine, Rig, prompt
from tests.e2e.deepseek_v4 import NATIVE_VARIABLE
from tests.e2e.test_hand_off import hint_from

BOUNDARY = 256  # where the blocks of all groups end together
# A cold prefill then takes the same steps as one after a hit, so FP8 rounds both alike.
FLAGS = ["--kv-cache-dtype=fp8", f"--max-num-batched-tokens={BOUNDARY}", "--tokenizer-mode=hf"]
if os.environ.get(NATIVE_VARIABLE):
    FLAGS.append("--dtype=bfloat16")  # which is all that those kernels take
GROUPS = 6  # the compressed rows, a window for each layer, and the state of each compression
INDEXED_FROM = 4 * 512  # with fewer tokens, attention takes every row and ignores the indexer


class DeepseekEngine(PoolEngine):
    def _launch(self, argv, env):
        python, _m, _vllm, *arguments = argv
        argv = [python, "-m", "tests.e2e.deepseek_v4.serve", *arguments]
        return super()._launch(argv, env | {"PYTHONPATH": str(CHECKOUT)})


@pytest.fixture(scope="module")
def engines(tmp_path_factory):
    with Rig(tmp_path_factory.mktemp("deepseek-v4"), DeepseekEngine) as rig:
        plain, pool = rig.plain(models.deepseek_v4(), *FLAGS), rig.pool()
        first = rig.engine(plain, pool, role="kv_producer")
        second = rig.engine(plain, pool, role="kv_consumer")
        yield first, second, pool


def test_a_second_engine_hits_in_a_prompt_long_enough_to_need_the_indexer(engines):
    first, second, _ = engines
    tokens = prompt(INDEXED_FROM + 2 * BOUNDARY + 5)
    first.complete(tokens, 1)
    first.settle()
    assert second.hit(tokens) == INDEXED_FROM + 2 * BOUNDARY


def test_a_prompt_that_branches_off_hits_up_to_the_last_boundary_that_it_shares(engines):
    first, second, _ = engines
    tokens = prompt(3 * BOUNDARY + 1)
    assert first.hit(tokens) == 0
    assert second.hit(tokens[: BOUNDARY + 100] + prompt(40)) == BOUNDARY


def test_a_decoder_loads_up_to_the_last_boundary(engines):
    prefill, decode, _ = engines
    for length in (5, BOUNDARY + 1, 2 * BOUNDARY):
        tokens = prompt(length)
        hint = hint_from(prefill, tokens)
        assert decode.hit(tokens, kv_transfer_params=hint) == (length - 1) // BOUNDARY * BOUNDARY
    assert decode.metric("vllm:kvpool_handoff_wait_seconds_count", result="timeout") == 0


def test_a_damaged_object_of_any_group_is_recomputed(engines):
    first, second, pool = engines
    for group in range(GROUPS):
        tokens, old = prompt(BOUNDARY + 5), set(pool.files())
        first.complete(tokens, 1)
        first.settle()
        file = next(f for f in set(pool.files()) - old if f.stem.split(":")[3] == str(group))
        data = file.read_bytes()
        file.write_bytes(data[:-1] + bytes([data[-1] ^ 1]))
        found = second.counting("checksum_failures")
        second.hit(tokens)
        assert found() > 0
