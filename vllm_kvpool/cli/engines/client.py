"""Talks to a running engine or router: completions, metrics and plain requests."""

import json
import time
import urllib.error
import urllib.request
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any

REQUEST_TIMEOUT_S = 600
_NO_PROXY = urllib.request.build_opener(urllib.request.ProxyHandler({}))


class EngineError(OSError):
    """An engine did not start, or refused a request."""


@dataclass(frozen=True)
class Completion:
    """One request's answer, and what the engine reported about its prompt."""

    text: str
    tokens: list[int]
    logprobs: list[float]
    prompt_tokens: int
    cached_tokens: int
    ttft_s: float


class Client:
    """Requests to an engine, or to a router in front of several."""

    def __init__(self, url: str, model: str) -> None:
        self.url = url
        self.model = model

    def get(self, path: str) -> str:
        with self._open(path, None) as reply:
            return str(reply.read().decode())

    def post(self, path: str, body: Any = None, headers: Mapping[str, str] | None = None) -> Any:
        with self._open(path, {} if body is None else body, headers) as reply:
            text = reply.read().decode()
            return json.loads(text) if "json" in reply.headers.get_content_type() else text

    def complete(
        self,
        prompt: str | Sequence[int] | None,
        max_tokens: int = 8,
        *,
        headers: Mapping[str, str] | None = None,
        **fields: Any,
    ) -> Completion:
        """Stream one greedy completion. `fields` go into the request's body."""
        body = {
            "model": self.model,
            "prompt": prompt,
            "max_tokens": max_tokens,
            "temperature": 0,
            "ignore_eos": True,
            "logprobs": 0,
            "return_token_ids": True,
            "stream": True,
            "stream_options": {"include_usage": True},
            **fields,
        }
        choices = []
        usage = None
        ttft_s = 0.0
        start = time.perf_counter()
        with self._open("/v1/completions", body, headers) as reply:
            for line in reply:
                if not line.startswith(b"data: {"):
                    continue
                ttft_s = ttft_s or time.perf_counter() - start
                chunk = json.loads(line.removeprefix(b"data: "))
                if "error" in chunk:
                    raise EngineError(f"{self.url} failed a request: {chunk['error']}")
                choices += chunk["choices"]
                usage = chunk.get("usage") or usage
        if usage is None:
            raise EngineError(f"{self.url} broke off its answer")
        return Completion(
            text="".join(choice["text"] for choice in choices),
            tokens=[token for choice in choices for token in choice.get("token_ids") or ()],
            logprobs=[p for c in choices if c["logprobs"] for p in c["logprobs"]["token_logprobs"]],
            prompt_tokens=usage["prompt_tokens"],
            cached_tokens=(usage.get("prompt_tokens_details") or {}).get("cached_tokens") or 0,
            ttft_s=ttft_s,
        )

    def metric(self, *names: str, **labels: str) -> float:
        """The sum of the samples on /metrics that have one of these names, and these labels."""
        # vLLM installs this package, and without vLLM the demo must still be able to say so.
        from prometheus_client.parser import text_string_to_metric_families

        # Callers poll, so only the lines that can match are parsed.
        lines = [line for line in self.get("/metrics").split("\n") if line.startswith(names)]
        return sum(
            float(sample.value)
            for family in text_string_to_metric_families("\n".join(lines))
            for sample in family.samples
            if sample.name in names and labels.items() <= sample.labels.items()
        )

    def _open(self, path: str, body: Any, headers: Mapping[str, str] | None = None) -> Any:
        request = urllib.request.Request(
            self.url + path,
            data=None if body is None else json.dumps(body).encode(),
            headers={"Content-Type": "application/json", **(headers or {})},
        )
        try:
            return _NO_PROXY.open(request, timeout=REQUEST_TIMEOUT_S)
        except urllib.error.HTTPError as error:
            with error:
                detail = error.read().decode(errors="replace")
            raise EngineError(f"{request.full_url} answered {error.code}: {detail}") from None
