"""Erased and expired KV gives no hit on an engine that has its own prefix cache."""

import re
import time
from concurrent.futures import ThreadPoolExecutor

import psutil
import pytest

from testkit.commands import kvpool
from testkit.commands import pool as pool_arguments
from testkit.rig import assert_same, prompt
from vllm_kvpool.backends import split_expiry
from vllm_kvpool.format.keys import salt_tag


class TestWithThePrefixCache:
    @pytest.fixture(scope="class")
    @staticmethod
    def pool(class_rig):
        return class_rig.pool()

    @pytest.fixture(scope="class")
    @staticmethod
    def engine(class_rig, gqa, pool):
        return class_rig.engine(gqa, pool, "--enable-prefix-caching")

    @staticmethod
    def erase(pool, salt):
        done = kvpool("clear", "--yes", "--salt", salt, *pool_arguments(**pool.options))
        assert done.returncode == 0, done.stderr

    def test_an_erased_prompt_misses_at_once_and_is_then_cached_anew(self, engine, pool):
        tokens = prompt(300)
        for salt in ("alice", "bob"):
            assert [engine.hit(tokens, cache_salt=salt) for _ in range(2)] == [0, 256]
        self.erase(pool, "alice")
        loaded = engine.counting("loaded_tokens")
        hits = [engine.hit(tokens, cache_salt=salt) for salt in ("alice", "bob", "alice")]
        assert (hits, loaded()) == ([0, 256, 256], 0)
        engine.forget()
        assert engine.hit(tokens, cache_salt="alice") == 256 == loaded()

    def test_computed_and_loaded_blocks_miss_after_their_expiry(self, engine, pool):
        computed, loaded, fields = prompt(300), prompt(300), {"vllm_xargs": {"kvpool_ttl_s": 8}}
        for tokens in (computed, loaded):  # now, so that the reference takes none of the time
            engine.plain.recall(tokens, 4)
        engine.hit(loaded, **fields)
        engine.forget()
        engine.hit(computed, **fields)
        assert [engine.hit(tokens) for tokens in (computed, loaded)] == [256, 256]
        expiries = [parts[1] for parts in map(split_expiry, pool.keys()) if parts]
        time.sleep(max(0, max(expiries) / 1000 - time.time()))
        assert [engine.hit(tokens) for tokens in (computed, loaded)] == [0, 0]

    def test_a_request_that_waits_in_the_input_queue_leaves_nothing(self, engine, pool):
        """The engine core stands still, as in a long step, while the server takes the request."""
        tokens = prompt(300)
        core = psutil.Process(int(re.search(r"\(EngineCore\w* pid=(\d+)\)", engine.output())[1]))
        assert core in psutil.Process(engine.process.pid).children(recursive=True)
        refused = engine.counting("dropped_saves", cause="erased")
        with ThreadPoolExecutor(1) as thread:
            core.suspend()
            try:
                answer = thread.submit(engine.complete, tokens, 4, cache_salt="carol")
                time.sleep(1)
                self.erase(pool, "carol")
            finally:
                core.resume()
            assert_same(answer.result(), engine.plain.recall(tokens, 4, cache_salt="carol"))
        engine.settle()
        assert not any(salt_tag("carol") in key for key in pool.keys())  # noqa: SIM118
        assert refused() and engine.hit(tokens, cache_salt="carol") == 0
