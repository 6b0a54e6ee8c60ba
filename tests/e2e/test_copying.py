"""`kvpool copy` carries an engine's KV from store to store, and the next engine hits on it."""

import json
import os
import re
import subprocess
import threading
from pathlib import Path
from types import SimpleNamespace

import pytest

from testkit import commands
from testkit.rig import assert_same, eventually, prompt
from testkit.s3 import Bucket, Minio, Proxy
from testkit.servers import MooncakePeer
from tests.e2e.support.pages import Host, Page

SALT = "secret-of-alice"
NUM_FILLERS = 300  # objects, so that a copy has several batches
EXPIRING = {"vllm_xargs": {"kvpool_ttl_s": 3600}}


def arguments(source, target):
    return (
        "copy",
        "--json",
        *commands.pool(**source.options),
        "--to",
        commands.pool(**target.options)[1],
    )


def copy(source, target, env, code=0):
    done = commands.kvpool(*arguments(source, target), env=env)
    assert done.returncode == code, done.stdout + done.stderr
    return json.loads(done.stdout)


def kv_keys(pool):
    return {key for key in pool.keys() if key.startswith("kvp2:")}  # noqa: SIM118


def kill_halfway(source, target, bucket, method, num_requests):
    """The bucket serves that many requests for objects, and holds the others until the kill."""
    allowed, is_killed = threading.Semaphore(num_requests), threading.Event()

    def hold(head):
        is_for_object = head.startswith(f"{method} /{bucket.name}/some/prefix/kvpool-v1/kvp2")
        if is_for_object and not allowed.acquire(blocking=False):
            is_killed.wait()
            return b""
        return None

    with Proxy(bucket.server.port, answer=hold) as proxy:
        env = {"AWS_ENDPOINT_URL": proxy.url(), "ASCEND_TRANSFER_TIMEOUT": "100000"}
        argv = [commands.BIN / "kvpool", *arguments(source, target)]
        with subprocess.Popen(argv, env=os.environ | bucket.env | env) as process:
            try:
                eventually(lambda: kv_keys(target), "some objects have arrived")
            finally:
                process.kill()
                is_killed.set()


def test_from_a_folder_to_a_bucket_to_an_arena_with_kills(rig, gqa):
    folder, arena = rig.pool("file"), rig.pool("memory")
    bucket = Bucket(rig.enter_context(Minio(rig.folder))).create()
    requests = [{}, EXPIRING, {"cache_salt": "bob"}, {"cache_salt": SALT}]
    requests = [(prompt(513), fields) for fields in requests]
    with rig.engine(gqa, folder) as engine:
        assert [engine.hit(tokens, **fields) for tokens, fields in requests] == [0] * 4
    commands.fill(folder.folder, NUM_FILLERS)

    def copy_with_a_kill(source, target, method):
        total = len(kv_keys(source))
        # All but one read, since the batches share the reads, and only a whole one is written.
        kill_halfway(source, target, bucket, method, total // 2 if method == "PUT" else total - 1)
        (report,) = copy(source, target, bucket.env)["stores"]
        assert report["present"] > 0 < report["copied"] == total - report["present"]
        assert kv_keys(target) == kv_keys(source)

    copy_with_a_kill(folder, bucket, "PUT")
    erase = "clear", "--yes", "--salt", SALT, *commands.pool(**bucket.options)
    assert commands.kvpool(*erase, env=bucket.env).returncode == 0
    (report,) = copy(folder, bucket, bucket.env)["stores"]
    assert report["erased"] > 0 == report["copied"]
    copy_with_a_kill(bucket, arena, "GET")

    engine = rig.engine(gqa, arena)
    assert [engine.hit(tokens, **fields) for tokens, fields in requests] == [512, 512, 512, 0]

    assert "--to names the source itself" in copy(bucket, bucket, bucket.env, code=2)["error"]
    bucket.server.kill()
    assert "connect failed on s3 at" in copy(folder, bucket, bucket.env, code=1)["error"]


@pytest.mark.soak
def test_through_mooncake(rig, gqa):
    first, mooncake, last = rig.pool("file"), rig.pool("mooncake"), rig.pool("file")
    mooncake.options = {"backend": "mooncake"}
    rig.enter_context(MooncakePeer(mooncake.master))
    requests = [{}, EXPIRING, {"vllm_xargs": {"kvpool_pin_s": 3600}}, {"cache_salt": SALT}]
    requests = [(prompt(513), fields) for fields in requests]
    with rig.engine(gqa, first) as engine:
        assert [engine.hit(tokens, **fields) for tokens, fields in requests] == [0] * 4
    (report,) = copy(first, mooncake, mooncake.env)["stores"]
    assert report["copied"] == 4 * report["unpinned"] == len(first.keys())
    erase = "clear", "--yes", "--salt", SALT, *commands.pool(**first.options)
    assert commands.kvpool(*erase).returncode == 0
    assert copy(first, mooncake, mooncake.env)["stores"][0]["removed"] == report["unpinned"]
    copy(mooncake, last, mooncake.env)
    assert kv_keys(last) == kv_keys(first)
    with rig.engine(gqa, mooncake) as engine:
        assert [engine.hit(tokens, **fields) for tokens, fields in requests] == [512, 512, 512, 0]


def test_the_guide_and_one_file_for_vllm_and_kvpool(rig, gqa):
    page, host = Page("copying.md"), Host(rig, gqa.model)
    body = {"prompt": prompt(257), "max_tokens": 4, "temperature": 0, "logprobs": 0}
    body |= {"return_token_ids": True, "ignore_eos": True}
    (host.home / "request.json").write_text(json.dumps(body))
    describe, _, move = page.blocks.pop(0)[0].rpartition("\nkvpool ")
    serve, _ = page.blocks.pop(0)

    def loaded_tokens():
        """Of a right answer, once the engine has let go of its blocks."""
        reply = host.run("curl -sS localhost:8000/v1/completions --json @request.json").stdout
        (choice,) = json.loads(reply)["choices"]
        logprobs = choice["logprobs"]["token_logprobs"]
        answer = SimpleNamespace(tokens=choice["token_ids"], logprobs=logprobs)
        assert_same(answer, gqa.complete(body["prompt"], 4))
        eventually(lambda: count("saved") + count("loaded") == 256, "the prompt is in the pool")
        return count("loaded")

    def count(what):
        metrics = host.run("curl -sS localhost:8000/metrics").stdout
        found = re.search(rf"^vllm:kvpool_{what}_tokens_total\S* (\S+)$", metrics, re.MULTILINE)
        return float(found[1]) if found else 0

    host.run(describe)
    with host.serve(serve.replace("new.yaml", "old.yaml"), 8000):
        assert loaded_tokens() == 0
    copied = host.run(f"kvpool {move}").stdout.partition(" to ")[0]
    with host.serve(serve, 8000):
        assert loaded_tokens() == 256
    arena = rig.pool("memory")  # since all hosts here share one /dev/shm
    fill = page.blocks.pop(0)[0].replace("warm", arena.options["memory_name"])
    assert host.run(f"{describe}\n{fill}").stdout.startswith(f"{copied} to memory")
    stored = commands.stored(host.home / "larger")
    assert len(arena.keys()) == len(stored) > 0
    with host.serve(serve.replace("new.yaml", "tiers.yaml"), 8000):
        assert loaded_tokens() == 256
        by_tier = re.findall(r'tier="(\w+)"\S* (\S+)', page.run(host))
        assert [tier for tier, size in by_tier if float(size)] == ["memory"]
    page.run(host)
    assert not list(Path("/dev/shm").glob(f"*{arena.options['memory_name']}*"))
    assert commands.stored(host.home / "larger") == stored
    assert not page.blocks
