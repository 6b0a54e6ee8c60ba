"""The connector, for `kv_connector_module_path`, with gauges that are renewed within a second."""

from vllm_kvpool.ascend_store.connector import AscendStoreConnector
from vllm_kvpool.ascend_store.scheduler.weights import policy
from vllm_kvpool.host.patches import idle_steps
from vllm_kvpool.store.retention import sweeper

__all__ = ["AscendStoreConnector"]

sweeper.EVERY_S = idle_steps.EVERY_S = policy.BETWEEN_CALLS_S = 0.3
