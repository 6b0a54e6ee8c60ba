"""Says what kind of storage each tier is, and counts what loads take from each."""

from collections import Counter
from collections.abc import Sequence
from typing import NamedTuple

from vllm_kvpool.store.jobs import LoadJob, Result
from vllm_kvpool.store.notes import Notes
from vllm_kvpool.telemetry.metrics import TIER_NAMES, Metric, Recorder


class Kind(NamedTuple):
    """In vLLM's words."""

    medium: str  # in KV events. Only vLLM 0.26 has finer ones, which no router takes
    source: str  # in `vllm:prompt_tokens_cached_by_source_total`


def kind_of(backend_name: str) -> Kind:
    if backend_name in ("memory", "mooncake", "yuanrong", "memcache"):
        return Kind("CPU", "host")
    return Kind("STORAGE", "disk" if backend_name in TIER_NAMES else "external_unspecified")


class Sources:
    """A single store counts as one tier."""

    def __init__(self, backend_names: Sequence[str], recorder: Recorder) -> None:
        self._names = backend_names
        self._recorder = recorder
        self._last_load = (Notes(), 0)  # of its lookup; its first token

    def on_load_started(self, job: LoadJob, start_token: int) -> None:
        self._last_load = (job.notes, start_token)

    def of_last_load(self, num_tokens: int) -> dict[str, int]:
        """Its tokens by source. vLLM asks as soon as it has started, so its lookup must tell."""
        notes, start = self._last_load
        hit_end = start + num_tokens
        tokens: Counter[str] = Counter()
        for end, tier in (*notes.earlier_tiers, (hit_end, notes.tier)):
            if (count := min(end, hit_end) - start) > 0:
                tokens[kind_of(self._names[tier]).source] += count
                start += count
        return tokens

    def on_result(self, result: Result) -> None:
        by_tier = [tier.num_bytes for tier in result.notes.by_tier] or [result.num_bytes]
        for name, num_bytes in zip(self._names, by_tier, strict=False):
            if num_bytes:
                label = name if name in TIER_NAMES else "other"
                self._recorder.record(Metric.TIER_LOADED_BYTES, num_bytes, label)
