"""docs/tutorials/routing.md: two engines with a pool each, behind the stock router."""

import json
import re
from functools import partial

import pytest

from testkit import models
from testkit.answers import TOLERANCE
from testkit.rig import eventually, prompt, together
from tests.e2e.support.pages import MODEL, Host, Page

ROUTER, ENGINES = 8000, (8100, 8200)
NUM_PROMPTS, HIT_TOKENS = 4, 384  # for each engine; of each prompt
# The engines' own caches have room for one prompt of the longest kind, and no more.
SMALL_CACHE, LONGEST = " --num-gpu-blocks-override 33 --port", 4090


def complete(host, port, tokens, max_tokens=4, **fields):
    body = {"model": MODEL, "prompt": tokens, "max_tokens": max_tokens, "temperature": 0}
    body |= {"logprobs": 0, "ignore_eos": True, **fields}
    script = f'curl -fsS localhost:{port}/v1/completions --json "$BODY"'
    (choice,) = json.loads(host.run(script, BODY=json.dumps(body)).stdout)["choices"]
    return choice["text"], choice["logprobs"]["token_logprobs"]


def metric(host, port, name, label=""):
    page = host.run(f"curl -fsS localhost:{port}/metrics").stdout
    return sum(map(float, re.findall(rf"^vllm:{name}{{\S*{label}\S*}} (\S+)$", page, re.M)))


@pytest.mark.parametrize(
    ("backend", "source"),
    [
        (["file"], "disk"),
        pytest.param(["memory"], "host", marks=pytest.mark.soak),
        pytest.param(["memory", "file"], "host", marks=pytest.mark.soak),
    ],
    ids=str,
)
def test_a_prompt_that_only_a_pool_has_goes_to_that_host(rig, backend, source):
    page, host = Page("routing.md"), Host(rig, models.model("gqa"))
    scripts = [page.blocks.pop(0)[0].replace(" --port", SMALL_CACHE) for _ in ENGINES]
    if "memory" in backend:
        for number, script in enumerate(scripts):
            options = json.dumps(rig.pool("memory").options | {"backend": backend})[1:-1]
            old = '"backend": "file"' + ("" if "file" in backend else "[^}]*")
            scripts[number] = re.sub(old, options, script)
    together(*(partial(host.serve, *each) for each in zip(scripts, ENGINES, strict=True)))
    for port in ENGINES:
        eventually(partial(is_up, host, port), "the engine is up")
    page.serve(host, ROUTER)
    subscribed = "ss --tcp --no-header state established '( sport = 5557 or sport = 5558 )'"
    eventually(lambda: len(host.run(subscribed).stdout.splitlines()) == 2, "the router subscribes")

    computed = []
    for port in ENGINES:
        complete(host, port, prompt(2))  # by its end, the subscription stands
        for tokens in (prompt(HIT_TOKENS + 1) for _ in range(NUM_PROMPTS)):
            computed.append((tokens, complete(host, port, tokens)))
        saved = partial(metric, host, port, "kvpool_saved_tokens_total")
        eventually(lambda saved=saved: saved() == NUM_PROMPTS * HIT_TOKENS, "all is saved")
        complete(host, port, prompt(LONGEST), 1, vllm_xargs={"kvpool_store": 0})

    for tokens, (text, logprobs) in computed:
        assert complete(host, ROUTER, tokens) == (text, pytest.approx(logprobs, abs=TOLERANCE))
    for port in ENGINES:
        cached = partial(metric, host, port, "prompt_tokens_cached_by_source_total")
        assert cached(f'source="{source}"') == cached() == NUM_PROMPTS * HIT_TOKENS
        loaded = partial(metric, host, port, "kvpool_tier_loaded_bytes_total")
        assert loaded(f'tier="{backend[0]}"') == loaded() > 0
    assert 'result="hit"' in page.run(host)
    assert not page.blocks


def is_up(host, port):
    return host.run(f"curl -fsS localhost:{port}/health", check=False).returncode == 0
