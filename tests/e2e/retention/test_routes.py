"""What a client asks of the pool holds on every route, and no request can kill the engine."""

import base64
import hashlib
import io
import json
import os
import re
import sys

import pytest

from testkit import models
from testkit.answers import TOLERANCE
from testkit.engines import CHECKOUT, launch
from testkit.rig import SMALL_CACHE, assert_same, eventually, prompt
from tests.e2e.support import routes
from tests.e2e.support.routes import EMBEDDING, GENERATING, answer
from vllm_kvpool.backends import split_expiry
from vllm_kvpool.cli.engines import servers
from vllm_kvpool.format.keys import salt_tag

IMAGE_TOKEN = 3
WITH_XARGS = ("/v1/completions", "/v1/chat/completions", "/v1/messages", "/v1/responses")
WITH_XARGS += ("/invocations",)
POOLING = ("--runner=pooling", "--convert=embed", '--pooler-config={"pooling_type":"LAST"}')


def start(rig, kind, *flags, env=None, **options):
    """An engine with no plain twin: these tests compare its hits with what it has computed."""
    pool = rig.pool()
    kv = servers.connector(**pool.options, **options)
    engine = rig._start(models.model(kind), flags, kv, env or {})
    engine.wait()
    return engine, pool


def run(rig, *argv, **more_env):
    log = rig.path("script.log")
    env = os.environ | servers.ENV | {"PYTHONPATH": f"{CHECKOUT}/tests/e2e/support:{CHECKOUT}"}
    script = launch([sys.executable, "-m", *map(str, argv)], env | more_env, log)
    eventually(lambda: script.poll() is not None, "the script ends")
    assert script.poll() == 0, log.read_text()


class TestAServer:
    @pytest.fixture(scope="class")
    @staticmethod
    def served(class_rig):
        flags = ("--enable-scale-out", "--no-enable-prompt-tokens-details")
        return start(class_rig, "gqa", *flags, env={"VLLM_ENABLE_RESPONSES_API_STORE": "1"})

    @pytest.mark.parametrize("route", GENERATING)
    def test_a_route_keeps_its_promises(self, served, route):
        routes.assert_keeps_promises(*served, route)

    @pytest.mark.parametrize("route", WITH_XARGS)
    def test_a_route_looks_a_prompt_up_and_forgets_it(self, served, route):
        engine, pool = served
        before, body = set(pool.keys()), GENERATING[route](prompt(300)) | {"cache_salt": "own"}
        work = ("vllm:prompt_tokens_total", "vllm:kvpool_loaded_tokens_total")

        def operate(**xargs):
            done = engine.metric(*work)
            said = engine.post(route, body | {"model": engine.model, "vllm_xargs": xargs})
            assert engine.metric(*work) == done
            said = said["kv_transfer_params"]["kvpool_explain"]
            return said["pool_tokens"], said["reason"]

        assert (operate(kvpool_op="lookup"), set(pool.keys())) == ((0, "not_stored"), before)
        computed = answer(engine, route, body | {"vllm_xargs": {"kvpool_pin_s": 600}})
        assert operate(kvpool_op="lookup") == (256, "complete")
        assert operate(kvpool_op="forget", kvpool_from_token=200) == (128, "not_stored")
        loaded = engine.counting("loaded_tokens")
        assert answer(engine, route, body) == pytest.approx(computed, abs=TOLERANCE)
        assert loaded() == 128
        assert (operate(kvpool_op="forget"), set(pool.keys())) == ((0, "not_stored"), before)

    @pytest.mark.parametrize("route", WITH_XARGS)
    def test_a_stream_is_explained_in_the_log(self, served, route):
        engine, body = served[0], GENERATING[route](prompt(300))
        body |= {"cache_salt": "own", "stream": True}
        for xargs in ({"kvpool_op": "lookup"}, {"kvpool_explain": 1}):
            status, text = routes.send(engine, route, body | {"vllm_xargs": xargs})
            assert status == 200 and '"error":{' not in text, text
        reply_id = re.search(r'"id": ?"([^"]+)"', text)[1]
        line = rf"kvpool explains request '{reply_id}.*\"not_stored\""
        eventually(lambda: re.search(line, engine.output()), "it is logged")

    @pytest.mark.parametrize(
        ("salt", "xargs", "words"),
        [
            (None, {"kvpool_op": "forget"}, "needs the cache_salt"),
            (None, {"kvpool_op": "lookup"}, "Give a cache_salt"),
            ("own", {"kvpool_from_token": 5}, "goes only with"),
            *(("own", {"kvpool_op": junk}, "must be") for junk in ("Forget", "", 1, ["lookup"])),
            *(
                ("own", {"kvpool_op": "forget", "kvpool_from_token": junk}, "whole number")
                for junk in (-1, 1.5, "nan", "end", [1])
            ),
        ],
    )
    def test_a_bad_operation_gets_a_400_and_the_engine_lives(self, served, salt, xargs, words):
        engine = served[0]
        for route in WITH_XARGS:
            body = GENERATING[route](prompt(130)) | {"cache_salt": salt, "vllm_xargs": xargs}
            status, text = routes.send(engine, route, body)
            assert status == 400 and words in text, (route, text)
        assert engine.complete(prompt(9), 2).tokens

    @pytest.mark.parametrize("route", GENERATING)
    def test_an_operation_that_vllm_would_drop_is_refused_and_not_run(self, served, route):
        engine, forget = served[0], {"kvpool_op": "forget"}
        computed = engine.metric("vllm:prompt_tokens_total")
        body = GENERATING[route](prompt(130)) | {"cache_salt": "own"}
        status, text = routes.send(engine, route, body | forget)
        assert status == 400 and "kvpool_op works only in vllm_xargs" in text, text
        status, text = routes.send(engine, route, body | {"vllm_xargs": forget})
        assert status == 200 or "kvpool_op works only in vllm_xargs" in text, text
        assert engine.metric("vllm:prompt_tokens_total") == computed

    @pytest.mark.parametrize(
        "more",
        [
            {"n": 3, "temperature": 1},
            {"echo": True},
            {"logprobs": 2},
            {"prompt_logprobs": 1},
            {"structured_outputs": {"regex": "a+"}},
            {"min_tokens": 2},
        ],
    )
    def test_an_operation_with_other_parameters_saves_nothing(self, served, more):
        engine, pool = served
        before, body = set(pool.keys()), GENERATING["/v1/completions"](prompt(130)) | more
        body |= {"cache_salt": "own", "vllm_xargs": {"kvpool_op": "forget"}}
        status, text = routes.send(engine, "/v1/completions", body | {"logprobs": None} | more)
        assert status == 200, text
        engine.settle()
        assert set(pool.keys()) == before

    def test_a_background_response_keeps_its_terms_after_its_reply(self, served):
        engine, pool = served
        before, body = set(pool.keys()), GENERATING["/v1/responses"](prompt(300))
        body |= {"background": True, "cache_salt": "later", "kvpool_ttl_s": 3600}
        assert engine.post("/v1/responses", body)["status"] == "queued"
        eventually(lambda: set(pool.keys()) - before, "it is saved")
        engine.settle()
        written = set(pool.keys()) - before
        assert all(split_expiry(key) and salt_tag("later") in key for key in written)

    def test_a_near_miss_saves_nothing_and_is_counted(self, served):
        engine, pool = served
        before, count = set(pool.keys()), engine.counting("bad_fields", field="unknown")
        names = ("kvpool_ttl", "kvpool_stor", "KVPOOL_STORE", "kvpool-store")
        for name in names:
            engine.complete(prompt(130), 1, vllm_xargs={name: 0})
        engine.settle()
        assert (set(pool.keys()), count()) == (before, len(names))

    def test_a_time_to_live_of_0_still_hits(self, served):
        engine, tokens = served[0], prompt(257)
        computed = engine.complete(tokens)
        engine.settle()
        loaded = engine.counting("loaded_tokens")
        assert_same(engine.complete(tokens, kvpool_ttl_s=0), computed)
        engine.settle()
        assert loaded() == 256

    def test_deep_nesting_gets_a_400_and_the_engine_lives(self, served):
        engine, _ = served
        for depth in (100, 500, 900, 1000, 20_000):
            for name in ("kv_transfer_params", "ec_transfer_params", "structured_outputs"):
                routes.assert_refuses_nesting(engine, "/v1/completions", name, depth)
            for route in ("/invocations", "/generative_scoring", "/inference/v1/generate"):
                routes.assert_refuses_nesting(engine, route, "kv_transfer_params", depth)
        for route in GENERATING:  # before a stream begins
            body = GENERATING[route](prompt(9)) | {"stream": True, "cache_salt": 5}
            status, text = routes.send(engine, route, body)
            assert status == 400 and "cache_salt is not text" in text, route
        assert engine.complete(prompt(9), 2, kv_transfer_params={"a": [[{"b": 1}]]}).tokens

    @pytest.mark.parametrize("salt", [None, "mine"])
    def test_only_a_salted_request_learns_of_its_hit(self, served, salt):
        body = {"prompt": prompt(130), "cache_salt": salt, "vllm_xargs": {"kvpool_explain": 1}}
        params = served[0].post("/v1/completions", body | routes.GREEDY)["kv_transfer_params"]
        assert bool(params) == bool(salt)


@pytest.mark.soak
class TestAnEmbeddingServer:
    @pytest.fixture(scope="class")
    @staticmethod
    def served(class_rig):
        return start(class_rig, "gqa", *POOLING)

    @pytest.mark.parametrize("route", EMBEDDING)
    def test_a_route_keeps_its_promises(self, served, route):
        routes.assert_keeps_promises(*served, route)

    def test_a_request_with_no_salt_is_not_saved(self, served):
        engine, pool = served
        before = set(pool.keys())
        answer(engine, "/v1/embeddings", {"input": prompt(300)})
        assert set(pool.keys()) == before and "set the option namespace" in engine.output()


@pytest.mark.soak
def test_a_classifier_keeps_its_promises(rig, monkeypatch):
    monkeypatch.setitem(EMBEDDING, "/classify", EMBEDDING["/v1/embeddings"])
    flags = ("--runner=pooling", "--convert=classify", "--load-format=dummy")
    routes.assert_keeps_promises(*start(rig, "gqa", *flags), "/classify")


@pytest.mark.soak
def test_each_of_several_api_servers_checks_its_requests(rig):
    """With these flags, vLLM has no reason of its own to import the connector there."""
    flags = ("--api-server-count=2", "--disable-hybrid-kv-cache-manager", "--disable-log-stats")
    engine, pool = start(rig, "gqa", *flags)
    for _ in range(8):
        tokens, before = prompt(130), len(pool.keys())
        computed = engine.complete(tokens, kvpool_ttl_s=3600)
        eventually(lambda: len(pool.keys()) > before, "it is saved")  # noqa: B023
    eventually(lambda: engine.complete(tokens, kvpool_store=False).cached_tokens, "it hits")
    assert_same(engine.complete(tokens, kvpool_store=False), computed)
    assert all(map(split_expiry, pool.keys()))


@pytest.mark.soak
def test_an_image_that_a_client_names_neither_hits_nor_spoils_the_pool(rig):
    from PIL import Image

    flags = rig.image_chat_flags()
    flags += ("--enable-scale-out", "--trust-request-mm-kwargs")
    engine, pool = start(rig, "vision", *flags)
    before, after = models.spell(prompt(200)), models.spell(prompt(200))

    def chat(colour, uuid=None, **fields):
        Image.new("RGB", (64, 64), colour).save(png := io.BytesIO(), "PNG")
        url = f"data:image/png;base64,{base64.b64encode(png.getvalue()).decode()}"
        image = {"type": "image_url", "image_url": {"url": url}, "uuid": uuid}
        content = [{"type": "text", "text": before}, image, {"type": "text", "text": after}]
        return {"messages": [{"role": "user", "content": content}], **routes.GREEDY, **fields}

    def twice(body, route="/v1/chat/completions"):
        """The tokens that a repeat loads."""
        computed, loaded = answer(engine, route, body), engine.counting("loaded_tokens")
        assert answer(engine, route, body) == pytest.approx(computed, abs=1e-3)
        return loaded()

    def rendered(colour):
        """vLLM forgets which tokens of a placeholder are the image's, so only those are kept."""
        body = engine.post("/v1/chat/completions/render", chat(colour))
        ours = [index for index, token in enumerate(body["token_ids"]) if token == IMAGE_TOKEN]
        body["features"]["mm_placeholders"]["image"] = [{"offset": ours[0], "length": len(ours)}]
        return body

    assert twice(chat("red", logprobs=True)) == 384
    assert twice(chat("pink", **routes.BEAMS)) >= 384 * 2
    keys = set(pool.keys())
    name = hashlib.sha256(b"cat.png").hexdigest()
    assert twice(chat("green", name)) == 128
    assert twice(chat("green", name, mm_processor_kwargs={"do_rescale": True})) == 128
    assert twice(rendered("black"), "/inference/v1/generate") == 128

    (hash_of_blue,) = rendered("blue")["features"]["mm_hashes"]["image"]
    assert twice(chat("white", hash_of_blue)) == 128
    assert twice(chat("blue")) == 128  # vLLM now takes it for the white one
    assert set(pool.keys()) == keys


@pytest.mark.soak
@pytest.mark.parametrize("has_core_process", "01")
def test_an_offline_caller_gets_the_same_check_and_its_explanations(rig, has_core_process):
    pool = rig.pool()
    config = json.dumps(servers.connector(**pool.options, ttl_s=3600))
    arguments = models.model("gqa"), config, models.spell(prompt(252))
    run(rig, "offline_fields", *arguments, VLLM_ENABLE_V1_MULTIPROCESSING=has_core_process)
    refusal, near_miss, *explained, found = json.loads((rig.folder / "answers.json").read_text())
    assert found == [[], {"kvpool_explain": explained[1][1]["kvpool_explain"]}]
    assert "'kv_transfer_params' is nested more than 32 levels" in refusal
    assert [params["kvpool_explain"]["pool_tokens"] for _, params in explained] == [0, 128]
    assert [tokens for tokens, _ in explained] == [near_miss[0]] * 2
    of_beams = [split_expiry(key)[1] for key in pool.keys() if salt_tag("beams") in key]  # noqa: SIM118
    assert len(of_beams) > 1 and len(set(of_beams)) == 1


@pytest.mark.soak
def test_each_line_of_a_batch_has_its_own_fields(rig):
    pool, model = rig.pool(), str(models.model("gqa"))
    fields = [
        {"kvpool_store": False},
        {"kvpool_ttl_s": 3600, "cache_salt": "kept", **routes.BEAMS},
        {"vllm_xargs": {"kvpool_store": False}, **routes.BEAMS},
        {"kv_transfer_params": json.loads('{"a":' * 100 + "1" + "}" * 100)},
    ]
    url = "/v1/chat/completions"
    bodies = [{"model": model, **GENERATING[url](prompt(300)), **each} for each in fields]
    lines = [{"custom_id": "", "method": "POST", "url": url, "body": body} for body in bodies]
    (given := rig.path("in.jsonl")).write_text("\n".join(map(json.dumps, lines)))
    flags = ["--dtype=float32", "--enforce-eager", SMALL_CACHE, "--gpu-memory-utilization=0.1"]
    flags += [f"--kv-transfer-config={json.dumps(servers.connector(**pool.options))}"]
    flags += [f"--model={model}", "-i", given, "-o", (results := rig.path("out.jsonl"))]
    run(rig, "vllm.entrypoints.cli.main", "run-batch", *flags)
    replies = map(json.loads, results.read_text().splitlines())
    assert [reply["response"]["status_code"] for reply in replies] == [200, 200, 200, 400]
    assert pool.keys() and all(split_expiry(key) and salt_tag("kept") in key for key in pool.keys())  # noqa: SIM118
