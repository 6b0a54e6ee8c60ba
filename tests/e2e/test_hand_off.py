"""Prefill and decode on separate engines, with nothing but the pool between them."""

import signal
import sys
from functools import partial

import pytest

from testkit.engines import CHECKOUT, Engine
from testkit.models import model, spell
from testkit.rig import assert_same, prompt, together
from vllm_kvpool.cli import demo
from vllm_kvpool.cli.engines.servers import Router, Server, free_port
from vllm_kvpool.cli.main import main

PROXY = CHECKOUT / ".venv/examples/load_balance_proxy_server_example.py"
FOR_PREFILL = {"do_remote_decode": True, "do_remote_prefill": False}
NGRAM = '{"method":"ngram","num_speculative_tokens":3,"prompt_lookup_max":3,"prompt_lookup_min":1}'


class ExampleProxy(Server):
    """vllm-ascend's own, unchanged."""

    health_path = "/healthcheck"

    def __init__(self, prefill, decode, log):
        port = free_port()
        argv = [sys.executable, str(PROXY), "--host=127.0.0.1", f"--port={port}", "--workers=1"]
        for side, engine in (("prefiller", prefill), ("decoder", decode)):
            argv += [f"--{side}-hosts=127.0.0.1", f"--{side}-ports={engine.url.split(':')[-1]}"]
        env = {"TMPDIR": str(log.parent)}
        super().__init__(argv, f"http://127.0.0.1:{port}", decode.model, log, env)


def start_router(rig, prefill, decode, kind=Router):
    router = rig.enter_context(kind(prefill, decode, log=rig.path("router.log")))
    router.wait()
    return router


def loaded(decode, router, tokens, max_tokens=4):
    """How many tokens the decoder loaded for a right answer. Routers rewrite `cached_tokens`."""
    grown = decode.counting("loaded_tokens")
    decode.hit(spell(tokens), max_tokens, via=router)
    return grown()


def hint_from(prefill, tokens, **params):
    """What a router would pass on to the decoder."""
    body = {"model": prefill.model, "prompt": tokens, "max_tokens": 1}
    body["kv_transfer_params"] = FOR_PREFILL | params
    return prefill.post("/v1/completions", body)["kv_transfer_params"]


@pytest.mark.parametrize(
    "plain_and_pool",
    [
        ("gqa", "file"),
        ("mla", "mooncake"),
        pytest.param(("gqa", "memory"), marks=pytest.mark.soak),
        pytest.param(("gqa", "mooncake"), marks=pytest.mark.soak),
        pytest.param(("mla", "file"), marks=pytest.mark.soak),
    ],
    indirect=True,
    ids="-".join,
)
class TestBehindARouter:
    @pytest.fixture(scope="class")
    @staticmethod
    def engines(plain_and_pool):
        rig, plain, pool = plain_and_pool
        prefill = rig.engine(plain, pool, role="kv_producer")
        decode = rig.engine(plain, pool, role="kv_consumer", consumer_is_to_put=True)
        return prefill, decode, start_router(rig, prefill, decode)

    def test_the_decoder_loads_all_but_the_last_token(self, engines):
        _, decode, router = engines
        edges = [n * decode.block + step for n in (1, 2) for step in (-1, 0, 1, 2)]
        for length in (1, 2, 3, *edges, 1000):
            assert loaded(decode, router, prompt(length)) == length - 1
        assert decode.metric("vllm:kvpool_handoff_wait_seconds_count", result="timeout") == 0

    def test_a_batch_is_handed_off(self, engines):
        _, decode, router = engines
        prompts = [prompt(length) for length in (5, 130, 256, 300, 500, 700)]
        grown = decode.counting("loaded_tokens")
        together(*(partial(decode.ask, spell(tokens), via=router) for tokens in prompts))
        decode.settle()
        assert grown() == sum(len(tokens) - 1 for tokens in prompts)

    def test_the_example_proxy_of_vllm_ascend_hands_off_too(self, engines, rig):
        prefill, decode, _ = engines
        proxy = start_router(rig, prefill, decode, ExampleProxy)
        for length in (5, decode.block, 2 * decode.block + 1):
            assert loaded(decode, proxy, prompt(length)) == length - 1

    def test_turn_two_hits_on_the_answer_of_turn_one(self, engines):
        prefill, decode, router = engines
        block = decode.block
        question = prompt(2 * block - 10)
        answer = decode.ask(spell(question), 15, via=router).tokens
        decode.settle()
        assert prefill.hit(question + answer + prompt(9)) == 2 * block

    def test_a_block_that_ends_on_the_last_sampled_token_is_not_saved_as_whole(self, engines):
        prefill, decode, router = engines
        block = decode.block
        question = prompt(2 * block - 10)
        answer = decode.ask(spell(question), 10, via=router).tokens
        decode.settle()
        assert block <= prefill.hit(question + answer + prompt(9)) < 2 * block


class TestHints:
    @pytest.fixture(scope="class")
    @staticmethod
    def engines(class_rig, gqa):
        pool = class_rig.pool()
        prefill = class_rig.engine(gqa, pool, role="kv_producer")
        return prefill, class_rig.engine(gqa, pool, role="kv_consumer"), pool

    def test_odd_transfer_params_get_a_right_answer_and_select_nothing(self, engines):
        prefill, decode, _ = engines
        hint = hint_from(prefill, prompt(300))
        junk = [None, True, -1, 2**62, 1.5, "", "../../x", "x" * 10_000, [], [[1]], {"a": {}}]
        params = [hint, FOR_PREFILL, {"do_remote_prefill": True, "remote_block_ids": [[1, 2]]}]
        params += [{name: value} for name in ("kvpool", "kvpool_store") for value in junk]
        params += [{"do_remote_decode": value} for value in junk]
        params += [{"kvpool": hint["kvpool"] | {f: v}} for f in hint["kvpool"] for v in junk]
        for engine in (prefill, decode):
            asks = [partial(engine.ask, prompt(20), 2, kv_transfer_params=p) for p in params]
            assert {answer.cached_tokens for answer in together(*asks)} == {0}
            engine.settle()

    def test_a_decoder_computes_what_has_left_the_pool_since_the_reply(self, engines):
        prefill, decode, pool = engines
        tokens = prompt(300)
        hint = hint_from(prefill, tokens)
        for file in pool.files():
            file.unlink()
        counted = partial(decode.metric, "vllm:kvpool_handoff_wait_seconds_count", result="pool")
        before = counted()
        assert decode.hit(tokens, kv_transfer_params=hint) == 0
        assert counted() == before + 1

    def test_a_decoder_does_not_wait_for_the_hint_of_another_prompt(self, engines):
        prefill, decode, _ = engines
        waits = partial(decode.metric, "vllm:kvpool_handoff_wait_seconds_count")
        timeouts, mismatches = waits(result="timeout"), waits(result="prompt")
        assert decode.hit(prompt(300), kv_transfer_params=hint_from(prefill, prompt(300))) == 0
        assert (waits(result="timeout"), waits(result="prompt")) == (timeouts, mismatches + 1)

    def test_a_decoder_does_not_wait_for_a_private_prompt(self, engines):
        prefill, decode, _ = engines
        tokens = prompt(300)
        waits = partial(decode.metric, "vllm:kvpool_handoff_wait_seconds_count", result="timeout")
        before = waits()
        hint = hint_from(prefill, tokens, kvpool_store=False)
        assert decode.hit(tokens, kv_transfer_params=hint) == 0
        assert waits() == before

    def test_a_decoder_says_that_a_producer_has_other_weights_and_does_not_wait(self, engines, rig):
        prefill, decode, pool = engines
        other = rig.engine(prefill.plain, pool, role="kv_producer", model=model("gqa", seed=1))
        tokens = prompt(300)
        assert decode.hit(tokens, kv_transfer_params=hint_from(other, tokens)) == 0
        assert decode.metric("vllm:kvpool_handoff_wait_seconds_count", result="fingerprint") >= 1

    def test_a_plain_consumer_saves_nothing(self, engines):
        _, decode, pool = engines
        keys = set(pool.keys())
        decode.hit(prompt(300))
        assert set(pool.keys()) == keys

    def test_a_producer_that_dies_right_after_its_reply_loses_nothing(self, engines, rig):
        prefill, decode, pool = engines
        doomed = rig.engine(prefill.plain, pool, role="kv_producer")
        tokens = prompt(300)
        hint = hint_from(doomed, tokens)
        doomed.send(signal.SIGKILL)
        assert decode.hit(tokens, kv_transfer_params=hint) == 299


def test_what_a_speculating_decoder_saves_is_right(rig, gqa):
    pool = rig.pool()
    speculating = rig.engine(gqa, pool, f"--speculative-config={NGRAM}", save_decode_cache=True)
    reader = rig.engine(gqa, pool, f"--speculative-config={NGRAM}")
    block = reader.block
    few = prompt(3)
    question = prompt(block - 40) + few * 10
    answer = speculating.complete(question, block + 20, allowed_token_ids=few)
    assert_same(answer, gqa.complete(question, block + 20, allowed_token_ids=few))
    drafted = speculating.metric("vllm:spec_decode_num_draft_tokens_total")
    assert 0 < speculating.metric("vllm:spec_decode_num_accepted_tokens_total") < drafted
    speculating.settle()
    assert reader.hit(question + answer.tokens) == 2 * block


def test_the_demo_hands_a_prompt_from_prefill_to_decode(monkeypatch, capsys):
    monkeypatch.setattr(demo, "SmallEngine", Engine)  # test_demo_command.py starts them cold
    assert main(["demo", "--pd", "--model", str(model("gqa"))]) == 0
    output = capsys.readouterr()
    assert "Starting two engines" in output.err
    lines = output.out.split("\n")
    length = int(lines[1].split()[3].replace(",", ""))
    assert lines[5].startswith("Prefill, then decode")
    assert f" {length - 1:,} " in lines[5]
    assert "The outputs agree." in lines
