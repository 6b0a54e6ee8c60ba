"""What a client asks of the pool reaches a prefiller and a decoder through `vllm-router`."""

import json
import time
from functools import partial
from types import SimpleNamespace

import pytest

from testkit.commands import fill, kvpool
from testkit.commands import pool as pool_arguments
from testkit.engines import CHECKOUT
from testkit.models import spell
from testkit.rig import assert_same, eventually, prompt, together
from tests.e2e.test_hand_off import FOR_PREFILL, hint_from, start_router
from vllm_kvpool.backends import split_expiry
from vllm_kvpool.format.keys import salt_tag
from vllm_kvpool.store.retention import sweeper

CAPACITY_BYTES = 8 << 20
SALT = "secret-of-alice"


class TestBehindARouter:
    @pytest.fixture(scope="class")
    @staticmethod
    def fleet(class_rig, gqa):
        pool = class_rig.pool()
        pool.options["fs_capacity"] = CAPACITY_BYTES
        pool.env = {"PYTHONPATH": f"{CHECKOUT}/tests/e2e/support"}
        start = partial(
            class_rig.engine, gqa, pool, kv={"kv_connector_module_path": "quick_sweeps"}
        )
        prefill = start(role="kv_producer")
        decode = start(role="kv_consumer", consumer_is_to_put=True)
        router = start_router(class_rig, prefill, decode)

        def ask(tokens, salt=None, **xargs):
            """The decoder's explanation of a right answer, which vLLM gives only unstreamed."""
            body = {"model": decode.model, "prompt": spell(tokens), "max_tokens": 12}
            body |= {"temperature": 0, "ignore_eos": True, "logprobs": 0, "return_token_ids": True}
            body |= {"vllm_xargs": {"kvpool_explain": 1, **xargs}, "cache_salt": salt}
            expected = gqa.complete(spell(tokens), 12)  # before any time to live starts
            reply = router.post("/v1/completions", body)
            (choice,) = reply["choices"]
            answer = SimpleNamespace(
                tokens=choice["token_ids"], logprobs=choice["logprobs"]["token_logprobs"]
            )
            assert_same(answer, expected)
            prefill.settle()
            decode.settle()
            return reply["kv_transfer_params"]["kvpool_explain"]

        def run(*arguments):
            done = kvpool(*arguments, "--json", *pool_arguments(**pool.options))
            assert done.returncode == 0, done.stderr
            return json.loads(done.stdout)["stores"][0]

        def operate(tokens, operation):
            body = {"model": decode.model, "prompt": spell(tokens), "cache_salt": SALT}
            reply = router.post("/v1/completions", body | {"vllm_xargs": {"kvpool_op": operation}})
            assert reply["choices"][0]["text"] == ""
            return reply["kv_transfer_params"]["kvpool_explain"]

        return SimpleNamespace(
            pool=pool, prefill=prefill, decode=decode, ask=ask, operate=operate, kvpool=run
        )

    # The answer to each prompt of 250 tokens fills a block, which the decoder saves.

    def test_a_reply_explains_its_hit_and_a_metric_counts_it(self, fleet):
        misses = fleet.prefill.counting("requests", reason="not_stored")
        hits = fleet.decode.counting("requests", reason="complete")
        explanation = fleet.ask(prompt(250))
        assert explanation == {"local_tokens": 0, "pool_tokens": 249, "reason": "complete"}
        assert (misses(), hits()) == (1, 1)

    @pytest.mark.parametrize("xargs", [{"kvpool_store": False}, {"kvpool_ttl_s": "an hour"}])
    def test_neither_engine_saves_a_private_request(self, fleet, xargs):
        before = set(fleet.pool.keys())
        assert fleet.ask(prompt(250), **xargs)["reason"] == "not_stored"
        assert set(fleet.pool.keys()) == before

    def test_what_both_engines_save_expires_and_then_leaves_the_store(self, fleet):
        tokens, before = prompt(250), set(fleet.pool.keys())
        saved_by_decoder = fleet.decode.counting("saved_tokens")
        assert fleet.ask(tokens, kvpool_ttl_s=5)["pool_tokens"] == 249
        written = set(fleet.pool.keys()) - before
        assert saved_by_decoder() > 0 and all(map(split_expiry, written))
        assert fleet.decode.hit(tokens, 1) == 249  # to a prefiller, so short a life is over

        time.sleep(max(0, max(split_expiry(key)[1] for key in written) / 1000 - time.time()))
        expired = fleet.ask(tokens, kvpool_store=0)
        assert expired == {"local_tokens": 0, "pool_tokens": 0, "reason": "expired"}
        started = time.monotonic()
        eventually(lambda: written.isdisjoint(fleet.pool.keys()), "the idle engines have swept")
        spared_s = sweeper.LINGER_MS / 1000 + sweeper.EVERY_S  # at most, by quick_sweeps.py
        assert time.monotonic() - started + spared_s < 60

    def test_a_pinned_prompt_outlasts_a_flood_and_its_answer_is_not_pinned(self, fleet):
        pinned, other, before = prompt(250), prompt(250), set(fleet.pool.files())
        fleet.ask(pinned, kvpool_pin_s=600)
        written_bytes = sum(file.stat().st_size for file in set(fleet.pool.files()) - before)
        assert 0 < fleet.kvpool("stats")["pinned_bytes"] < written_bytes
        fleet.ask(other)
        fill(fleet.pool.folder, 2 * CAPACITY_BYTES // 4096)
        assert [fleet.prefill.hit(tokens) for tokens in (pinned, other)] == [249, 0]

    def test_a_prompt_is_looked_up_and_forgotten(self, fleet):
        tokens, missing = prompt(250), {"local_tokens": 0, "pool_tokens": 0, "reason": "not_stored"}
        assert fleet.operate(tokens, "lookup") == missing
        assert fleet.ask(tokens, SALT, kvpool_ttl_s=600, kvpool_pin_s=600)["pool_tokens"] == 249
        assert fleet.operate(tokens, "lookup")["pool_tokens"] == 249
        assert fleet.operate(tokens, "forget") == missing
        assert fleet.prefill.hit(tokens, cache_salt=SALT) == 0

    def test_clear_forgets_one_tenant_whose_salt_is_in_no_log(self, fleet):
        tokens = prompt(250)
        assert fleet.ask(tokens, "bob")["pool_tokens"] == 249
        assert fleet.ask(tokens, SALT)["pool_tokens"] == 249
        assert fleet.kvpool("clear", "--yes", "--salt", SALT)["removed"] > 0
        assert [fleet.prefill.hit(tokens, cache_salt=salt) for salt in (SALT, "bob")] == [0, 249]
        logs = fleet.prefill.output() + fleet.decode.output()
        assert SALT not in logs and salt_tag(SALT) not in logs

    def test_a_prefiller_repeats_the_fields_that_came_in_kv_transfer_params(self, fleet):
        tokens, before = prompt(250), set(fleet.pool.keys())
        params = hint_from(fleet.prefill, tokens, kvpool_ttl_s=600)
        assert fleet.decode.hit(tokens, 12, kv_transfer_params=params) == 249
        assert all(map(split_expiry, set(fleet.pool.keys()) - before))

    def test_no_bad_value_fails_a_request(self, fleet):
        names = ("kvpool_store", "kvpool_ttl_s", "kvpool_pin_s", "kvpool_explain")
        engine, before = fleet.prefill, set(fleet.pool.keys())
        counts = [engine.counting("bad_fields", field=name) for name in names]
        fields = [{"vllm_xargs": dict.fromkeys(names, junk)} for junk in ("", "nan", -1, [2])]
        fields += [{"kv_transfer_params": FOR_PREFILL | {name: [{}] for name in names}}]
        together(*(partial(engine.ask, prompt(130), 1, **each) for each in fields))
        engine.settle()
        assert [count() for count in counts] == [len(fields)] * len(names)
        assert set(fleet.pool.keys()) <= before
