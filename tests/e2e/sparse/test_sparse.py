"""Sparse decoding on real engines, against a reference in torch and against dense engines."""

import http.client
import itertools
import json
import os
import sys
from contextlib import closing
from types import SimpleNamespace

import pytest

from testkit import models
from testkit.engines import CHECKOUT, launch
from testkit.rig import TOLERANCE, assert_same, eventually, prompt
from tests.e2e.sparse import reference
from vllm_kvpool.cli.engines.servers import ENV

SUPPORT = {"PYTHONPATH": f"{CHECKOUT}/tests/e2e/support:{CHECKOUT}"}
HALF = {"keep_ratio": 0.5}


def ucm_config(folder):
    """That of UCM's own example, with another folder."""
    return {
        "kv_connector": "UnifiedCacheConnectorV1",
        "kv_role": "kv_both",
        "kv_connector_module_path": "ucm.integration.vllm.uc_connector",
        "kv_connector_extra_config": {
            "ucm_connector_name": "UcmNfsStore",
            "ucm_connector_config": {"storage_backends": f"{folder}/", "transferStreamNumber": 32},
            "ucm_sparse_config": {
                "KvComp": {
                    "init_window_sz": 1,
                    "local_window_sz": 2,
                    "min_blocks": 4,
                    "sparse_ratio": 0.3,
                    "retrieval_stride": 5,
                }
            },
            "kvcomp_config_path": "/a/file/that/does/not/exist.json",
        },
    }


def assert_sparse(answer, model, tokens, **settings):
    expected = reference.follow(model, tokens, answer.tokens, **settings)
    assert_same(answer, expected)
    return expected


def differs(answer, expected):
    return answer.logprobs != pytest.approx(expected.logprobs, abs=TOLERANCE)


def complete_together(engine, prompts, max_tokens, **fields):
    """In one request, so that all arrive at once."""
    body = {"prompt": prompts, "max_tokens": max_tokens, "temperature": 0, "ignore_eos": True}
    body |= {"logprobs": 0, "return_token_ids": True} | fields
    return [
        SimpleNamespace(tokens=choice["token_ids"], logprobs=choice["logprobs"]["token_logprobs"])
        for choice in engine.post("/v1/completions", body)["choices"]
    ]


@pytest.fixture(scope="class")
def engine(class_rig, gqa):
    pool = class_rig.pool()
    flags = "--max-num-batched-tokens=256", "--worker-extension-cls=sparse_probe.Probe"
    engine = class_rig.engine(gqa, pool, *flags, kv=ucm_config(pool.folder), env=SUPPORT)
    engine.pool = pool
    return engine


class TestWithUcmsSettings:
    def test_a_prompt_under_min_blocks_equals_dense_attention(self, engine):
        tokens = prompt(511)
        assert [engine.hit(tokens, 8), engine.hit(tokens, 8)] == [0, 510]

    @pytest.mark.parametrize(
        "length",
        [
            pytest.param(512, id="no middle block is kept"),
            pytest.param(1152, id="it ends on a block's edge"),
            pytest.param(1281, id="its last chunk has one token"),
            pytest.param(1404, id="its answer starts a block"),
        ],
    )
    def test_a_long_prompt_gives_the_references_answer_cold_and_from_the_pool(self, engine, length):
        tokens = prompt(length)
        cold = engine.complete(tokens, 12)
        assert_sparse(cold, engine.model, tokens)
        assert differs(cold, engine.plain.complete(tokens, 12))
        engine.settle()
        warm = engine.complete(tokens, 12)
        assert (cold.cached_tokens, warm.cached_tokens) == (0, length - 1)
        assert_same(warm, cold)

    def test_a_choice_may_change_or_stay_the_same(self, engine):
        tokens = prompt(800)
        answer = engine.complete(tokens, 40)
        choices = assert_sparse(answer, engine.model, tokens).choices
        pairs = [pair for layer in choices for pair in itertools.pairwise(layer)]
        assert {before == after for before, after in pairs} == {True, False}

    def test_a_mixed_batch_leaves_its_dense_requests_unchanged(self, engine):
        prompts = [prompt(length) for length in (900, 40, 600, 1290, 500, 129)]
        answers = complete_together(engine, prompts, 24)
        for tokens, answer in zip(prompts, answers, strict=True):
            if len(tokens) < 512:
                assert_same(answer, engine.plain.complete(tokens, 24))
            else:
                assert_sparse(answer, engine.model, tokens)

    def test_each_of_several_samples_has_its_own_choices(self, engine):
        tokens = prompt(900)
        samples = complete_together(engine, [tokens], 12, n=2, temperature=1)
        assert samples[0].tokens != samples[1].tokens
        for sample in samples:
            expected = reference.follow(engine.model, tokens, sample.tokens)
            assert sample.logprobs == pytest.approx(expected.logprobs, abs=TOLERANCE)

    def test_nothing_is_kept_of_a_request_that_is_aborted_or_finished(self, engine):
        def num_choices():
            return len(engine.post("/collective_rpc", {"method": "choices"})["results"][0])

        tokens = prompt(900)
        body = {"prompt": tokens, "max_tokens": 7000, "ignore_eos": True, "stream": True}
        with closing(http.client.HTTPConnection(engine.url.removeprefix("http://"))) as client:
            headers = {"Content-Type": "application/json"}
            client.request("POST", "/v1/completions", json.dumps(body), headers)
            eventually(lambda: num_choices() == 1, "the request has chosen its blocks")
        eventually(lambda: num_choices() == 0, "the aborted request is forgotten")
        assert_sparse(engine.complete(tokens, 4), engine.model, tokens)
        eventually(lambda: num_choices() == 0, "the finished request is forgotten")

    def test_an_offline_llm_takes_the_same_settings(self, engine, class_rig):
        short, long = prompt(30), prompt(900)
        served = engine.complete(long, 4)
        engine.settle()
        config = json.dumps(ucm_config(engine.pool.folder))
        argv = [sys.executable, "-m", "offline_llm", engine.model, config]
        log = class_rig.path("offline.log")
        script = launch([*argv, *map(models.spell, (short, long))], os.environ | ENV | SUPPORT, log)
        eventually(lambda: script.poll() is not None, "the script ends")
        assert script.poll() == 0, log.read_text()
        answers = json.loads((log.parent / "answers.json").read_text())
        assert [answer["cached_tokens"] for answer in answers] == [0, 899]
        assert_same(SimpleNamespace(**answers[0]), engine.plain.complete(short, 4))
        assert_same(SimpleNamespace(**answers[1]), served)


@pytest.fixture(scope="class")
def engines(class_rig, gqa):
    pool = class_rig.pool()
    small = "--enable-prefix-caching", "--num-gpu-blocks-override=14", "--max-model-len=1536"
    sparse = class_rig.engine(gqa, pool, *small, sparse_decode=HALF, save_decode_cache=True)
    return sparse, class_rig.engine(gqa, pool)


class TestThePoolStaysExact:
    """The sparse engine caches and saves what it generates, as far as it may."""

    def test_after_two_chat_turns_a_dense_engine_hits_and_gives_cold_logprobs(self, engines):
        sparse, dense = engines
        chat = prompt(750)
        for num_cached in (0, 640):  # the first answer fills the sixth block, which must not hit
            answer = sparse.complete(chat, 24)
            assert answer.cached_tokens == num_cached
            assert_sparse(answer, sparse.model, chat, ratio=0.5)
            sparse.settle()
            chat += answer.tokens + prompt(104)
        assert dense.hit(chat) == 768  # and the second answer fills the seventh

    def test_a_request_that_is_too_short_to_be_sparse_still_saves_its_answer(self, engines):
        sparse, dense = engines
        chat = prompt(120)
        chat += sparse.ask(chat, 12).tokens
        sparse.settle()
        assert dense.hit(chat) == 128

    def test_a_decoder_goes_on_from_a_hand_off(self, engines):
        sparse, dense = engines
        tokens = prompt(760)
        body = {"prompt": tokens, "max_tokens": 1, "kv_transfer_params": {"do_remote_decode": True}}
        hint = dense.post("/v1/completions", body)["kv_transfer_params"]
        answer = sparse.complete(tokens, 12, kv_transfer_params=hint)
        assert answer.cached_tokens == 759
        assert_sparse(answer, sparse.model, tokens, ratio=0.5)
        sparse.settle()
        assert dense.hit(tokens + answer.tokens) == 640

    def test_a_preempted_request_is_computed_densely_and_goes_on_sparsely(self, engines):
        sparse, dense = engines
        prompts = [prompt(756), prompt(756)]  # each needs a seventh block for position 768
        answers = complete_together(sparse, prompts, 24)
        assert sparse.metric("vllm:num_preemptions_total") == 1
        sparse.settle()
        resumed = []
        for tokens, answer in zip(prompts, answers, strict=True):
            expected = reference.follow(sparse.model, tokens, answer.tokens, ratio=0.5)
            gaps = (abs(a - b) for a, b in zip(answer.logprobs, expected.logprobs, strict=True))
            if at := next((at for at, gap in enumerate(gaps) if gap > TOLERANCE), 0):
                resumed.append(at)
                expected = reference.follow(
                    sparse.model, tokens, answer.tokens, ratio=0.5, sparse_from=756 + at
                )
            assert answer.logprobs[at:] == pytest.approx(expected.logprobs[at:], abs=TOLERANCE)
            assert dense.hit(tokens + answer.tokens) == 640
        assert len(resumed) == 1


def test_a_ratio_of_one_equals_dense_attention(rig, gqa):
    engine, tokens = rig.engine(gqa, rig.pool(), sparse_decode={"keep_ratio": 1}), prompt(1300)
    assert [engine.hit(tokens, 12), engine.hit(tokens, 12)] == [0, 1280]


def test_with_no_store_each_rank_chooses_and_the_prefix_cache_stays_exact(rig, gqa):
    store = {"ucm_connector_name": "UcmPipelineStore"}
    store["ucm_connector_config"] = {"store_pipeline": "Empty"}
    extra = {"ucm_connectors": [store], "ucm_sparse_config": {"GSAOnDevice": {}}}
    kv = {"kv_connector": "UCMConnector", "kv_connector_extra_config": extra}
    flags = "--enable-prefix-caching", "--tensor-parallel-size=2"
    engine, chat = rig.engine(gqa, rig.pool(), *flags, kv=kv), prompt(890)
    for num_cached in (0, 768):
        answer = engine.complete(chat, 12)
        assert answer.cached_tokens == num_cached
        assert_sparse(answer, engine.model, chat, num_ranks=2)
        chat += answer.tokens
    assert "kvpool backend" not in engine.output()
