"""One of the run's engines: what it is asked, and what it answers."""

import time
from collections.abc import Callable, Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from dataclasses import dataclass
from typing import Any, TypeVar

from vllm_kvpool.cli.engines import servers
from vllm_kvpool.cli.engines.client import EngineError
from vllm_kvpool.cli.qualify.cases import Prompt

T = TypeVar("T")
PATIENCE_S = 120
TOP_TOKENS = 20  # the most that vLLM gives by default
# What a router sends to a prefiller.
FOR_PREFILL = {"do_remote_decode": True, "do_remote_prefill": False}
_CHECKED = "kvpool has checked the weights"
_BUSY = ("vllm:kvpool_held_blocks", "vllm:kv_cache_usage_perc", "vllm:num_requests_running")


@dataclass(frozen=True)
class Answer:
    tokens: list[int]
    logprobs: list[dict[int, float]]  # for each of them, those of the likeliest tokens there
    hit: int = 0  # the prompt's tokens that came from the pool
    reason: str = ""  # why no more did
    seconds: float = 0.0
    transfer_params: Any = None  # what a router passes on to a decoder


class Engine(servers.Engine):
    start_timeout_s = 3600  # a large model takes long to load, and to capture its graphs
    num_weight_checks = 0  # that follow a reset: one for each DP rank, or none

    def ask(self, prompt: Prompt, transfer_params: Any = None, *, logprobs: bool = True) -> Answer:
        body = {
            "model": self.model,
            "prompt": prompt.tokens,
            "max_tokens": prompt.max_tokens,
            "temperature": 0,
            "ignore_eos": True,
            "logprobs": TOP_TOKENS if logprobs else None,
            "return_token_ids": True,
            "return_tokens_as_token_ids": True,
            "vllm_xargs": {"kvpool_explain": 1},
            "kv_transfer_params": transfer_params,
        }
        started = time.perf_counter()
        reply = self.post("/v1/completions", body, {"X-data-parallel-rank": str(prompt.dp_rank)})
        seconds = time.perf_counter() - started
        (choice,) = reply["choices"]
        steps = choice["logprobs"]["top_logprobs"] if logprobs else ()
        params = reply.get("kv_transfer_params") or {}
        # vLLM's own count includes a load that has failed, but other connectors have only that.
        cached = (reply["usage"].get("prompt_tokens_details") or {}).get("cached_tokens") or 0
        explained = params.get("kvpool_explain") or {"pool_tokens": cached, "reason": "unknown"}
        return Answer(
            choice["token_ids"],
            [{int(name.removeprefix("token_id:")): p for name, p in s.items()} for s in steps],
            explained["pool_tokens"],
            explained["reason"],
            seconds,
            params,
        )

    def ask_together(self, prompts: Sequence[Prompt], *, logprobs: bool = True) -> list[Answer]:
        """Sends the first, and all the others once it has started to decode."""
        # No `with`, which after Ctrl-C would wait for the requests. They end with the engine.
        threads = ThreadPoolExecutor(len(prompts))

        def send(prompt: Prompt) -> Future[Answer]:
            return threads.submit(self.ask, prompt, logprobs=logprobs)

        before = self.metric("vllm:generation_tokens_total")
        first = send(prompts[0])
        while not first.done() and self.metric("vllm:generation_tokens_total") == before:
            time.sleep(0.01)
        answers = [first, *map(send, prompts[1:])]
        threads.shutdown(wait=False)
        return [answer.result() for answer in answers]

    def settle(self) -> None:
        """Wait for the saves of all requests so far."""
        wait_until(lambda: not self.metric(*_BUSY), "its saves did not end")

    def forget(self) -> None:
        """Empty the engine's own prefix cache. Never ask this to reset the connector too:
        vllm-ascend's would remove every object of a Mooncake pool."""
        self.settle()
        self.post_and_await_checks("/reset_prefix_cache")

    def post_and_await_checks(self, path: str) -> None:
        """Requests miss while the pool checks a large model's weights."""
        expected = self.output().count(_CHECKED) + self.num_weight_checks
        self.post(path)
        wait_until(
            lambda: self.output().count(_CHECKED) >= expected, "it did not check its weights"
        )


def wait_until(condition: Callable[[], T | None], otherwise: str) -> T:
    deadline = time.monotonic() + PATIENCE_S
    while not (result := condition()):
        if time.monotonic() > deadline:
            raise EngineError(f"{otherwise} within {PATIENCE_S} s")
        time.sleep(0.05)
    return result
