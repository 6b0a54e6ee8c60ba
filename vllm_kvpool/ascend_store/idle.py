"""The two sides of a connector that neither loads nor saves. They open no store.

Most published launches list the pool on their decoders in this way, beside a point-to-point
connector. Each method stands for the one of that name on `PoolScheduler` or `Worker`.
"""

from collections.abc import Callable, Sequence
from typing import Any

from vllm_kvpool.ascend_store.messages import Plan
from vllm_kvpool.ascend_store.scheduler.admission import AdmissionWindow
from vllm_kvpool.ascend_store.scheduler.operations import Operations
from vllm_kvpool.ascend_store.scheduler.request.fields import Intake
from vllm_kvpool.ascend_store.scheduler.request.own_cache import OwnCache
from vllm_kvpool.ascend_store.worker.worker import EndedLoads
from vllm_kvpool.host.facts import Request
from vllm_kvpool.host.kv_cache import KVCache
from vllm_kvpool.host.prefix_cache import PrefixCache
from vllm_kvpool.settings import Settings
from vllm_kvpool.telemetry.metrics import Recorder, Samples


class IdleScheduler:
    def __init__(self, manager: Any, settings: Settings) -> None:
        """`manager` is vLLM's `KVCacheManager`."""
        self._own_cache = OwnCache(manager.block_pool, queries=None)
        self._intake = Intake(settings, Recorder(), has_frontend=False)  # it saves nothing anyway
        self.operations = Operations(self._intake, PrefixCache(manager), self._own_cache, None)

    def on_new_request(self, request: Request) -> None:
        self._own_cache.on_new_request(request, self._intake.read(request).retention)

    def on_blocks_allocated(self, request: Request, num_tokens_to_load: int) -> None: ...
    def on_workers_output(self, connector_output: Any) -> None: ...
    def on_request_finished(self, request: Request) -> None: ...
    def reset(self) -> None: ...
    def close(self) -> None: ...

    def may_load(self, request: Request) -> bool:
        return False

    def get_num_tokens_to_load(self, request: Request, num_local_tokens: int) -> int | None:
        return 0

    def build_plan(self, scheduler_output: Any) -> Plan:
        return Plan(lookup_address="")

    def has_pending_work(self) -> bool:
        return False

    def frees_blocks_soon(self) -> bool:
        return False

    def sources_of_last_load(self, num_tokens: int) -> dict[str, int]:
        return {}

    def take_events(self) -> list[Any]:
        return []

    def take_samples(self) -> Samples:
        return {}


class GatingScheduler(IdleScheduler):
    """Idle, but passes the other connector's loads through the admission window, on a scheduler
    that they could deadlock. It reserves only what each load needs to take its first step."""

    def __init__(
        self,
        vllm_config: Any,
        cache: KVCache,
        settings: Settings,
        running: Callable[[], Sequence[Request]],
    ) -> None:
        super().__init__(cache.manager, settings)
        self.admission = AdmissionWindow(vllm_config, cache, running, horizon_tokens=0)

    def get_num_tokens_to_load(self, request: Request, num_local_tokens: int) -> int | None:
        self.admission.release(request.request_id)  # vLLM asks only about one without blocks
        return None if self.admission.must_yield(request) else 0

    def on_blocks_allocated(self, request: Request, num_tokens_to_load: int) -> None:
        if request.num_computed_tokens:  # it has loaded, and now runs
            self.admission.release(request.request_id)

    def on_workers_output(self, connector_output: Any) -> None:
        self.admission.on_loads_ended(connector_output.finished_recving or ())

    def on_request_finished(self, request: Request) -> None:
        self.admission.release(request.request_id)


class IdleWorker:
    def register(self, caches: dict[str, Any]) -> None: ...
    def start(self) -> None: ...
    def drain(self) -> None: ...
    def sleep(self) -> None: ...
    def wake(self) -> None: ...
    def begin_step(self, plan: Plan) -> None: ...
    def end_step(self) -> None: ...
    def start_loads(self) -> None: ...
    def start_saves(self) -> None: ...
    def report(self) -> None: ...
    def close(self) -> None: ...

    def collect(self) -> EndedLoads:
        return EndedLoads(set(), set(), set())
