"""Each route of vLLM's server that takes a prompt, and what the pool promises on all of them."""

import json
import urllib.error
import urllib.request

import pytest

from testkit.models import FIRST_WORD, spell
from testkit.rig import prompt
from vllm_kvpool.backends import split_expiry
from vllm_kvpool.format.keys import salt_tag

GREEDY = {"max_tokens": 3, "temperature": 0}
BEAMS = {"use_beam_search": True, "n": 2}


def _completion(tokens):
    return {"prompt": tokens, "logprobs": 0, **GREEDY}


def _chat(tokens):
    return {"messages": [{"role": "user", "content": spell(tokens)}], **GREEDY}


def _rerank(tokens):
    return {"query": spell(tokens[-3:]), "documents": [spell(tokens)]}


def _score(tokens):
    return {"text_1": spell(tokens[-3:]), "text_2": spell(tokens)}


# A path and perhaps a remark, and the body for a prompt.
GENERATING = {
    "/v1/completions": _completion,
    "/v1/completions beams": lambda tokens: {"prompt": tokens, **GREEDY, **BEAMS},
    "/v1/chat/completions": _chat,
    "/v1/chat/completions beams": lambda tokens: _chat(tokens) | BEAMS,
    "/v1/chat/completions/batch": lambda tokens: {"messages": [_chat(tokens)["messages"]]} | GREEDY,
    "/v1/messages": _chat,
    "/v1/responses": lambda t: {"input": spell(t), "max_output_tokens": 3, "temperature": 0},
    "/inference/v1/generate": lambda tokens: {"token_ids": tokens, "sampling_params": GREEDY},
    "/generative_scoring": lambda tokens: {
        "query": tokens,
        "items": [tokens[:2]],
        "label_token_ids": [FIRST_WORD, FIRST_WORD + 1],
    },
    "/invocations": _completion,
}
EMBEDDING = {
    "/v1/embeddings": lambda tokens: {"input": tokens},
    "/v2/embed": lambda tokens: {"texts": [spell(tokens)], "embedding_types": ["float"]},
    "/pooling": lambda tokens: {"input": tokens, "task": "embed"},
    **dict.fromkeys(("/score", "/v1/score"), _score),
    **dict.fromkeys(("/rerank", "/v1/rerank", "/v2/rerank"), _rerank),
}
_NOT_THE_ANSWER = {"id", "request_id", "created", "created_at", "usage", "meta"}


def send(engine, route, body):
    """The status and the reply. `body` may be the text of an object that is too deep to dump."""
    text = body if isinstance(body, str) else json.dumps({"model": engine.model, **body})
    url, headers = engine.url + route.split()[0], {"Content-Type": "application/json"}
    opener = urllib.request.build_opener(urllib.request.ProxyHandler({}))
    try:
        reply = opener.open(urllib.request.Request(url, text.encode(), headers), timeout=300)
    except urllib.error.HTTPError as error:
        reply = error
    with reply:
        return reply.status, reply.read().decode()


def answer(engine, route, body):
    """The texts and numbers of the reply, once the request's KV is in the pool."""
    status, text = send(engine, route, body)
    assert status == 200, text
    engine.settle()
    return list(_leaves(json.loads(text)))


def _leaves(value):
    if isinstance(value, dict):
        value = [item for name, item in value.items() if name not in _NOT_THE_ANSWER]
    if isinstance(value, list):
        for item in value:
            yield from _leaves(item)
    else:
        yield value


def assert_keeps_promises(engine, pool, route, tolerance=1e-3, forget=lambda: None):
    """No field is in a place that vLLM reads on all routes."""
    body, before = (GENERATING | EMBEDDING)[route](prompt(300)), set(pool.keys())
    body["cache_salt"] = salt = f"salt-{len(before)}"
    computed = answer(engine, route, body | {"vllm_xargs": {"kvpool_store": False}})
    assert set(pool.keys()) == before

    forget()
    answer(engine, route, body | {"kvpool_ttl_s": 3600})
    written = set(pool.keys()) - before
    assert written and all(split_expiry(key) and salt_tag(salt) in key for key in written)
    assert len({split_expiry(key)[1] for key in written}) == 1  # all steps arrived as one request

    forget()
    loaded = engine.counting("loaded_tokens")
    assert answer(engine, route, body | {"kvpool_stor": 1}) == pytest.approx(
        computed, abs=tolerance
    )
    assert loaded() >= 256
    assert set(pool.keys()) - before == written


def assert_refuses_nesting(engine, route, name, depth):
    body = json.dumps({"model": engine.model, **GENERATING[route](prompt(9)), name: "HERE"})
    status, text = send(engine, route, body.replace('"HERE"', '{"a":' * depth + "1" + "}" * depth))
    assert status == 400 and "levels deep" in text, text
