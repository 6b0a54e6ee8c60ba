"""Finds the engines that use the pool. The plugin imports this on every server, so it is light."""

import contextlib
import importlib
from typing import Any

from vllm_kvpool.host.parents import find_caller
from vllm_kvpool.host.patches import installer

_CONNECTOR_MODULE = "vllm_kvpool.ascend_store.connector"


def install() -> None:
    """Check the requests of each such engine that this process starts from now on.

    Every engine has one `InputProcessor`, in its API server or its offline caller. The scheduler
    side takes a request that has passed no check for a private one. Safe to call again.
    """
    processor_class = importlib.import_module("vllm.v1.engine.input_processor").InputProcessor
    if not installer.installed(processor_class, "__init__"):
        installer.install({"InputProcessor": processor_class}, FindOurEngines())


class FindOurEngines:
    """vLLM builds no connector in an API server, but builds one input processor for each engine."""

    def init(self, inner: installer.Inner, processor: Any, *args: Any, **kwargs: Any) -> None:
        inner(processor, *args, **kwargs)
        uses_pool = False
        with contextlib.suppress(Exception):  # another's connector may import only on a worker
            uses_pool = _uses_pool(processor.vllm_config.kv_transfer_config)
        if uses_pool:
            from vllm_kvpool.host.frontend.check import check_requests

            is_offline = find_caller("LLMEngine", within="__init__") is not None
            check_requests(processor, is_offline=is_offline)


def _uses_pool(transfer_config: Any) -> bool:
    """By the connector's class, since a subclass of ours can have any name."""
    from vllm.distributed.kv_transfer.kv_connector.factory import KVConnectorFactory

    if transfer_config is None or transfer_config.kv_connector is None:
        return False
    ancestors = KVConnectorFactory.get_connector_class(transfer_config).__mro__
    if any(ancestor.__name__ == "MultiConnector" for ancestor in ancestors):
        children = transfer_config.kv_connector_extra_config.get("connectors", ())
        return any(_uses_pool(type(transfer_config)(**child)) for child in children)
    return any(ancestor.__module__ == _CONNECTOR_MODULE for ancestor in ancestors)
