"""The tutorials work as they are written."""

import json
import re
from types import SimpleNamespace

from testkit.rig import assert_same, eventually, prompt
from testkit.servers import RedisServer
from testkit.stores import own_store
from tests.e2e.sparse import reference
from tests.e2e.support.pages import Host, Page

PROMPT = " ".join(map(str, range(1, 1001)))


def assert_reply_is_right(host, plain):
    choice = json.loads((host.home / "reply.json").read_text())["choices"][0]
    expected = plain.complete(PROMPT, 8, ignore_eos=False)
    assert choice["text"] == expected.text
    logprobs = choice["logprobs"]["token_logprobs"]
    assert_same(SimpleNamespace(tokens=expected.tokens, logprobs=logprobs), expected)


def metric(output, name):
    return float(re.search(rf"^vllm:kvpool_{name}\S* (\S+)$", output, re.MULTILINE)[1])


def wait_for_saves(host, url):
    """A person at a keyboard is never quicker than a save."""

    def saved():
        return metric(host.run(f"curl -s {url}/metrics").stdout, "saved_tokens_total") == 896

    eventually(saved, "the prompt is saved")


def cached_tokens(output):
    return int(re.search(r'"cached_tokens":(\d+)', output)[1])


def test_first_pool(rig, gqa):
    page, host = Page("first-pool.md"), Host(rig, gqa.model)
    assert "round trip of" in page.run(host)
    start = page.blocks[0][0]
    with page.serve(host, 8000):
        assert cached_tokens(page.run(host)) == 0
        wait_for_saves(host, "localhost:8000")
    with host.serve(start, 8000) as engine:
        assert cached_tokens(page.run(host)) == 896
        assert_reply_is_right(host, gqa)
        eventually(lambda: "kvpool has served 896 tokens" in engine.output(), "the log has the hit")
        assert metric(page.run(host), "loaded_tokens_total") == 896
        assert "SmolLM2" in page.run(host)
        page.run(host)
    assert not list(host.home.rglob("kvp*.safetensors"))
    assert not page.blocks


def test_agents(rig, gqa):
    page, host = Page("agents.md"), Host(rig, gqa.model)
    page.serve(host, 8000)
    output = page.run(host)  # which shows a hit past the first prompt

    messages = []
    for question in ("Count from 1 to 500", "Go on"):
        messages.append({"role": "user", "content": question})
        body = {"model": gqa.model, "messages": messages, "temperature": 0}
        reply = gqa.post("/v1/chat/completions", body | {"min_tokens": 200, "max_tokens": 200})
        messages.append({"role": "assistant", "content": reply["choices"][0]["message"]["content"]})
    assert output.split()[:8] == messages[-1]["content"].split()[:8]
    assert not page.blocks


def test_tenants(rig, gqa):
    page, host = Page("tenants.md"), Host(rig, gqa.model)
    page.run(host)
    page.serve(host, 8000)
    assert cached_tokens(page.run(host)) == 0
    assert_reply_is_right(host, gqa)
    wait_for_saves(host, "localhost:8000")
    (row,) = page.run(host).split("SALT TAG")[1].splitlines()[1:]
    assert int(row.split()[1]) == len(list(host.home.rglob("kvp2:*.safetensors"))) > 0
    assert page.run(host).splitlines()[-1] == row
    page.run(host)
    assert not list(host.home.rglob("kvp2:*.safetensors"))
    assert not page.blocks


def test_several_hosts(rig, gqa):
    page, a = Page("several-hosts.md"), Host(rig, gqa.model)
    b = Host(rig, gqa.model, peer=a)
    page.serve(a, 50051)
    page.run(a, b)
    page.serve(a, 8000)
    page.run(b)
    page.serve(b, 8000)
    assert cached_tokens(page.run(a)) == 0
    wait_for_saves(a, "10.0.0.1:8000")
    assert cached_tokens(page.run(a)) == 896
    assert_reply_is_right(a, gqa)
    assert not page.blocks


def test_prefill_decode(rig, gqa):
    page, host = Page("prefill-decode.md"), Host(rig, gqa.model)
    for port in (8100, 8200, 8000):
        page.serve(host, port)
    page.run(host)
    assert_reply_is_right(host, gqa)
    assert metric(page.run(host), "loaded_tokens_total") == 999
    assert not page.blocks


def test_sparse_decoding(rig, gqa):
    page, host = Page("sparse-decoding.md"), Host(rig, gqa.model)
    page.run(host)
    page.serve(host, 8000)
    page.run(host)
    choice = json.loads((host.home / "reply.json").read_text())["choices"][0]
    answer = SimpleNamespace(
        tokens=choice["token_ids"], logprobs=choice["logprobs"]["token_logprobs"]
    )
    assert_same(answer, reference.follow(gqa.model, choice["prompt_token_ids"], answer.tokens))
    wait_for_saves(host, "localhost:8000")
    page.serve(host, 8001)
    assert cached_tokens(page.run(host)) == 896
    assert_reply_is_right(host, gqa)
    assert not page.blocks


def test_own_store(rig, gqa):
    redis = rig.enter_context(RedisServer(rig.folder))
    options = {"backend": "redis", "redis_url": redis.url}
    pool = SimpleNamespace(options=options, env=own_store.install(rig.path("package")))
    first, second, tokens = rig.engine(gqa, pool), rig.engine(gqa, pool), prompt(513)
    assert [first.hit(tokens), second.hit(tokens)] == [0, 512]


def test_documents(rig, gqa):
    page, host = Page("documents.md"), Host(rig, gqa.model)
    page.serve(host, 8000)
    page.run(host)
    page.run(host)
    wait_for_saves(host, "localhost:8000")
    page.run(host)
    assert '"local_tokens":896' in host.run("sh send.sh '\"kvpool_explain\": 1'").stdout
    assert_reply_is_right(host, gqa)
    page.run(host)
    assert not list(host.home.rglob("kvp2:*.safetensors"))
    assert not page.blocks
