"""The main job: a second engine hits on what the first saved, and answers as if it had computed."""

import json
import os
import sys
from functools import partial
from pathlib import Path
from types import SimpleNamespace

import pytest
from safetensors import safe_open

from testkit import models
from testkit.engines import launch
from testkit.rig import ONE_PROCESS, TOLERANCE, assert_same, eventually, prompt, together
from testkit.s3 import ACCESS_KEY, SECRET_KEY, Bucket, Minio, Proxy
from testkit.servers import YuanrongWorker
from vllm_kvpool.cli.engines.client import EngineError
from vllm_kvpool.cli.engines.servers import ENV, connector


@pytest.mark.parametrize(
    "plain_and_pool",
    [
        ("gqa", "file"),
        ("gqa", "memory"),
        ("mla", "mooncake"),
        pytest.param(("gqa", "mooncake"), marks=pytest.mark.soak),
        pytest.param(("mla", "file"), marks=pytest.mark.soak),
    ],
    indirect=True,
    ids="-".join,
)
class TestTwoEngines:
    @pytest.fixture(scope="class")
    @staticmethod
    def engines(plain_and_pool):
        rig, plain, pool = plain_and_pool
        # Steps of 200 tokens end inside blocks, and the hashes of vLLM itself differ by seed.
        first = rig.engine(plain, pool, "--max-num-batched-tokens=200", env={"PYTHONHASHSEED": "1"})
        no_effect = {"use_layerwise": True, "register_buffer": True}
        return first, rig.engine(plain, pool, env={"PYTHONHASHSEED": "2"}, **no_effect), pool

    def test_use_layerwise_changes_only_one_line_of_the_log(self, engines):
        first, second, _ = engines
        tokens = prompt(2 * first.block + 1)
        assert [second.hit(tokens), first.hit(tokens)] == [0, 2 * first.block]
        line = "use_layerwise has no effect"
        assert [first.output().count(line), second.output().count(line)] == [0, 1]

    def test_the_second_engine_hits_on_every_whole_block(self, engines):
        first, second, _ = engines
        block = first.block
        for length in (1, block - 1, block, block + 1, 2 * block, 3 * block - 1, 1025):
            tokens = prompt(length)
            assert first.hit(tokens) == 0
            assert second.hit(tokens) == min(length - length % block, length - 1)

    def test_a_hit_ends_where_the_prompts_part(self, engines):
        first, second, _ = engines
        block = first.block
        tokens = prompt(4 * block + 1)
        first.hit(tokens)
        branch = tokens[: 2 * block + 5] + prompt(2 * block)
        assert second.hit(branch) == 2 * block
        assert first.hit(branch) == 4 * block

    def test_a_batch_of_warm_and_cold_prompts_is_right(self, engines):
        first, second, _ = engines
        block = first.block
        warm = [prompt(n * block + 7) for n in (1, 2, 3, 4)]
        cold = [prompt(n * block + 7) for n in (1, 3)]
        together(*(partial(first.ask, tokens) for tokens in warm))
        first.settle()
        answers = together(*(partial(second.ask, tokens) for tokens in [*warm, *cold, warm[-1]]))
        assert [a.cached_tokens for a in answers] == [n * block for n in (1, 2, 3, 4, 0, 0, 4)]
        second.settle()

    @pytest.mark.parametrize("fields", [{"prompt_logprobs": 0}, {"echo": True, "logprobs": 0}])
    def test_prompt_logprobs_fill_the_pool_and_never_read_it(self, engines, fields):
        first, second, _ = engines
        tokens = prompt(2 * first.block + 3)
        expected = prompt_logprobs(first.plain, tokens, fields)
        loaded = second.counting("loaded_tokens")
        for engine in (first, second):
            assert prompt_logprobs(engine, tokens, fields) == pytest.approx(expected, abs=TOLERANCE)
            engine.settle()
            assert loaded() == 0
        assert second.hit(tokens) == 2 * first.block

    def test_parallel_samples_of_one_prompt_each_hit(self, engines):
        first, second, _ = engines
        tokens = prompt(2 * first.block + 3)
        first.hit(tokens)
        body = {"prompt": tokens, "max_tokens": 4, "n": 3, "top_k": 1, "logprobs": 0}
        loaded = second.counting("loaded_tokens")
        choices = second.post("/v1/completions", body | {"ignore_eos": True})["choices"]
        expected = pytest.approx(first.plain.complete(tokens, 4).logprobs, abs=TOLERANCE)
        assert [choice["logprobs"]["token_logprobs"] for choice in choices] == [expected] * 3
        second.settle()
        assert loaded() == 3 * 2 * first.block

    def test_each_salt_hits_only_on_its_own(self, engines):
        first, second, _ = engines
        tokens = prompt(first.block + 1)
        for salt in ("a", "b", None):
            assert first.hit(tokens, cache_salt=salt) == 0
            assert second.hit(tokens, cache_salt=salt) == first.block

    def test_what_the_pool_has_is_not_written_again(self, engines):
        first, second, _ = engines
        tokens = prompt(3 * first.block + 1)
        first.hit(tokens)
        puts = partial(second.metric, "vllm:kvpool_operation_seconds_count", operation="put")
        before = puts()
        second.hit(tokens)
        prompt_logprobs(second, tokens, {"prompt_logprobs": 0})  # computes every block again
        second.settle()
        assert puts() == before
        second.hit(tokens + prompt(first.block))
        assert puts() > before

    def test_a_private_request_is_not_stored_and_may_still_hit(self, engines):
        first, second, pool = engines
        private = {"kv_transfer_params": {"kvpool_store": False}}
        public = prompt(first.block + 1)
        first.hit(public)
        keys = set(pool.keys())
        assert second.hit(public + prompt(2 * first.block), **private) == first.block
        assert set(pool.keys()) == keys

    def test_the_metrics_count_what_happened(self, engines):
        first, second, _ = engines
        block = first.block
        tokens = prompt(3 * block + 1)
        saved = first.counting("saved_tokens")
        read = [second.counting(name) for name in ("lookup_tokens", "hit_tokens", "loaded_tokens")]
        first.hit(tokens)
        second.hit(tokens + prompt(block))
        assert saved() == 3 * block
        assert [grown() for grown in read] == [4 * block, 3 * block, 3 * block]
        assert second.metric("vllm:kvpool_operation_bytes_sum", operation="get") > 0
        assert second.metric("vllm:kvpool_breaker_state") == 0
        for engine in (first, second):
            assert engine.count("failures") == engine.count("dropped_saves") == 0

    def test_the_log_names_the_store_and_one_fingerprint_and_has_no_complaint(self, engines):
        first, second, pool = engines
        where = pool.options.get("fs_storage_path") or pool.options.get("memory_name")
        where = where or pool.master.address
        prints = set()
        for engine in (first, second):
            engine.hit(prompt(3))
            lines = [line for line in engine.output().splitlines() if "] kvpool" in line]
            assert sum(where in line for line in lines) == 1
            assert not [line for line in lines if " WARNING " in line or " ERROR " in line]
            prints |= {line.split("] ")[1] for line in lines if "kvpool fingerprint" in line}
        assert len(prints) == 1


def prompt_logprobs(engine, tokens, fields):
    body = {"model": engine.model, "prompt": tokens, "max_tokens": 1, "temperature": 0, **fields}
    choice = engine.post("/v1/completions", body)["choices"][0]
    if "echo" in fields:
        return choice["logprobs"]["token_logprobs"][1:]
    steps = zip(tokens[1:], choice["prompt_logprobs"][1:], strict=True)
    return [step[str(token)]["logprob"] for token, step in steps]


@pytest.mark.parametrize("backend", ["file", pytest.param("mooncake", marks=pytest.mark.soak)])
def test_the_pool_extends_a_hit_in_the_engines_own_prefix_cache(rig, gqa, backend):
    pool = rig.pool(backend)
    first = rig.engine(gqa, pool, "--enable-prefix-caching")
    second = rig.engine(gqa, pool, "--enable-prefix-caching", env=ONE_PROCESS)
    block = first.block
    tokens = prompt(5 * block + 1)
    assert second.hit(tokens[: 2 * block + 1]) == 0
    assert first.hit(tokens) == 2 * block
    assert second.hit(tokens) == 5 * block
    assert second.count("loaded_tokens") == 3 * block
    assert second.hit(tokens) == 5 * block
    assert second.count("loaded_tokens") == 3 * block


@pytest.mark.soak
def test_engines_share_through_a_yuanrong_worker(rig, gqa):
    worker = rig.enter_context(YuanrongWorker(rig.folder))
    pool = SimpleNamespace(options={"backend": "yuanrong"}, env=worker.env())
    first, second, tokens = rig.engine(gqa, pool), rig.engine(gqa, pool), prompt(513)
    assert [first.hit(tokens), second.hit(tokens)] == [0, 512]


def test_hosts_share_through_a_bucket_behind_their_own_memory(rig, gqa):
    bucket = Bucket(rig.enter_context(Minio(rig.folder))).create()
    proxy = rig.enter_context(Proxy(bucket.server.port, delay_s=0.03))
    env = bucket.env | {"AWS_ENDPOINT_URL": proxy.url()}
    arena = rig.pool("memory")
    tiers = arena.options | bucket.options | {"backend": ["memory", "s3"]}
    first = rig.engine(gqa, bucket, env=env)
    second = rig.engine(gqa, SimpleNamespace(options=tiers, env=env))
    tokens = prompt(20 * first.block + 1)
    assert [first.hit(tokens), second.hit(tokens)] == [0, 20 * first.block]
    eventually(lambda: sorted(arena.keys()) == sorted(bucket.keys()), "the hit is promoted")
    assert second.hit(tokens[: 7 * first.block + 5] + prompt(first.block)) == 7 * first.block
    log = first.output() + second.output()
    assert bucket.options["s3_url"] in log and ACCESS_KEY not in log and SECRET_KEY not in log


def test_under_multi_connector_the_loser_still_saves_and_damage_fails_no_request(rig, gqa):
    front, back = rig.pool(), rig.pool()
    both = {"connectors": [connector(**front.options), connector(**back.options)]}
    multi = {"kv_connector": "MultiConnector", "kv_connector_extra_config": both}
    engine, alone = rig.engine(gqa, front, kv=multi), rig.engine(gqa, back)
    tokens = prompt(513)
    assert [alone.hit(tokens), engine.hit(tokens)] == [0, 512]
    assert sorted(front.keys()) == sorted(back.keys())

    # vLLM's own policy is to fail a request whose load fails.
    for file in front.files():
        file.write_bytes(file.read_bytes()[:-6] + b"damage")
    engine.hit(tokens)
    assert engine.count("failed_loads") == 1


def test_an_idle_decoder_opens_no_store_and_refuses_no_cache(rig):
    plain = rig.plain(models.model("recurrent"), "--max-num-batched-tokens=128")
    pool, tokens = rig.pool(), prompt(100)

    def decoder(**options):
        child = connector("kv_consumer", **pool.options, **options)
        children = {"connectors": [child]}
        multi = {"kv_connector": "MultiConnector", "kv_connector_extra_config": children}
        return rig.engine(plain, pool, role="kv_consumer", kv=multi)

    idle = decoder()
    assert [idle.hit(tokens), idle.hit(tokens)] == [0, 0]
    assert not pool.folder.exists()
    assert "kvpool backend" not in idle.output()
    with pytest.raises(EngineError, match="add --enable-prefix-caching"):
        decoder(enable_lookup=True)


@pytest.mark.parametrize(("pooling", "loaded"), [("LAST", 256), ("MEAN", 0)])
def test_an_embedding_hits_unless_it_needs_every_position(rig, pooling, loaded):
    config = f"--pooler-config={json.dumps({'pooling_type': pooling})}"
    plain = rig.plain(models.model("gqa"), "--runner=pooling", "--convert=embed", config)
    engine, body = rig.engine(plain, rig.pool(), namespace="ours"), {"input": prompt(300)}

    def embed(server):
        return server.post("/v1/embeddings", body)["data"][0]["embedding"]

    for _ in range(2):
        assert embed(engine) == pytest.approx(embed(plain), abs=TOLERANCE)
        engine.settle()
    assert engine.count("loaded_tokens") == loaded


def test_a_prompt_far_larger_than_the_staging_memory_is_saved_and_loaded(rig, gqa):
    engine = rig.engine(gqa, rig.pool(), staging_size="3MB")
    tokens = prompt(4097)
    assert engine.hit(tokens) == 0
    assert engine.hit(tokens) == 4096


def test_one_greeting_through_file_store_connector_leaves_a_file_and_hits(rig, gqa):
    pool = rig.pool()
    pool.options.pop("backend")
    engine = rig.engine(gqa, pool, kv={"kv_connector": "FileStoreConnector"})
    greeting = "Hello, how are you?"
    assert engine.hit(greeting) == 0
    assert pool.files()
    for file in pool.files():
        with safe_open(file, "np") as stored:
            assert stored.keys()
    assert engine.hit(greeting) == 3
    tokens = prompt(engine.block + 9)
    assert [engine.hit(tokens), engine.hit(tokens)] == [0, len(tokens) - 1]


def test_with_no_option_at_all_the_pool_is_a_private_folder_in_the_users_cache(rig, gqa):
    pool = rig.pool()
    pool.options, pool.env = {}, {"XDG_CACHE_HOME": str(pool.folder)}
    engine = rig.engine(gqa, pool)
    tokens = prompt(engine.block + 1)
    assert [engine.hit(tokens), engine.hit(tokens)] == [0, engine.block]
    folders = {folder.name: folder.stat().st_mode & 0o077 for folder in pool.folder.iterdir()}
    assert folders == {"vllm-kvpool": 0, "vllm-kvpool-digests": 0}
    assert pool.files()


def test_an_offline_llm_shares_with_a_server_through_the_module_path(rig, gqa):
    pool = rig.pool()
    server = rig.engine(gqa, pool)
    warm, cold = prompt(2 * server.block + 1), prompt(3 * server.block + 1)
    server.hit(warm)
    config = connector(**pool.options)
    config["kv_connector_module_path"] = "vllm_kvpool.ascend_store.connector"
    argv = [sys.executable, "-m", "offline_llm", gqa.model, json.dumps(config)]
    env = os.environ | ENV | {"PYTHONPATH": str(Path(__file__).with_name("support"))}
    env["VLLM_PLUGINS"] = ""
    log = rig.path("offline.log")
    script = launch([*argv, models.spell(warm), models.spell(cold)], env, log)
    eventually(lambda: script.poll() is not None, "the script ends")
    assert script.poll() == 0, log.read_text()
    answers = json.loads((log.parent / "answers.json").read_text())
    for answer, tokens in zip(answers, (warm, cold), strict=True):
        assert_same(SimpleNamespace(**answer), gqa.complete(tokens, 4))
    assert [answer["cached_tokens"] for answer in answers] == [2 * server.block, 0]
    assert server.hit(cold) == 3 * server.block


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"fs_capacty": "1GB"}, "fs_capacty .* is not an option.*Did you mean 'fs_capacity'"),
        ({"fs_capacity": "plenty"}, "fs_capacity.*'plenty'.*GB"),
    ],
)
def test_a_bad_setting_stops_start_up_with_its_name_value_and_fix(rig, gqa, options, message):
    with pytest.raises(EngineError, match=message):
        rig.engine(gqa, rig.pool(), **options)
