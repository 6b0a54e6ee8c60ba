"""Mooncake's `ascend` protocol: which transfer engine the store uses, and what it can reach."""

import logging
import os
from collections.abc import Sequence
from importlib import import_module
from typing import Any

from vllm_kvpool.backends._native import NativeClient
from vllm_kvpool.backends.base import Context, Span
from vllm_kvpool.backends.mooncake.backlog import uses_buffer_pool
from vllm_kvpool.backends.mooncake.config import RESOURCES, MooncakeConfig
from vllm_kvpool.errors import ConfigError
from vllm_kvpool.sizes import format_size

logger = logging.getLogger("vllm.kvpool")

FABRIC = "ASCEND_ENABLE_USE_FABRIC_MEM"
FABRIC_UNIT_BYTES = 1 << 30  # Mooncake rounds a segment of fabric memory down to a multiple
MAX_REGIONS = 256  # the most that HCCL registers in one process
_SHARED_ENGINE_MODULE = "vllm_ascend.distributed.kv_transfer.utils.mooncake_transfer_engine"


class AscendTransport:
    """Sets the store up as vllm-ascend does, and registers device memory with the right engine.

    Usually the store shares the process's one transfer engine with vllm-ascend's point-to-point
    connector. With fabric memory, or with resources of its own, it starts a second one.
    """

    def __init__(
        self, context: Context, config: MooncakeConfig, client: NativeClient, resources: str
    ) -> None:
        self.uses_fabric_memory = _settle_fabric_variable()
        if self.uses_fabric_memory and 0 < config.global_segment_size < FABRIC_UNIT_BYTES:
            raise ConfigError(
                f"global_segment_size is {format_size(config.global_segment_size)}, but with "
                f'{FABRIC}=1 Mooncake lends only whole GiB. Lend at least "1GB", or 0.'
            )
        self._context = context
        self._client = client
        self._resources = resources  # the JSON for ASCEND_GLOBAL_RESOURCE_CONFIG, or ""
        self._shared_engine: Any = None  # vllm-ascend's `global_te`, if the store uses that
        self._kv_addresses: list[int] = []  # the regions registered with the store's own engine

    def address(self) -> str:
        """Only an engine's worker asks, so vLLM and vllm-ascend are there to import."""
        return str(import_module("vllm.utils.network_utils").get_ip())

    def setup_arguments(self) -> dict[str, Any]:
        """This protocol's arguments of the store's `setup`. Starts the shared engine if needed."""
        address = self.address()
        self._context.enter_thread()
        if self._resources:
            os.environ[RESOURCES] = self._resources
        has_own_resources = self._resources and self._context.allows_own_transfer_engine
        if self.uses_fabric_memory or has_own_resources:
            return {"local_hostname": address, "local_buffer_size": 0}
        self._shared_engine = import_module(_SHARED_ENGINE_MODULE).global_te
        engine = self._shared_engine.get_transfer_engine(address, None)
        return {
            "local_hostname": f"{address}:{engine.get_rpc_port()}",
            "engine": engine.get_engine(),
        }

    def check_host_memory(self) -> None:
        """Warn if the link, as far as the environment shows it, cannot move host buffers.

        This follows the sources of Mooncake and ADXL. Before HDK 25.5, RoCE registers at most 20 GB
        of host memory, which is not checked.
        """
        if self._context.npu is None:
            return
        if self.uses_fabric_memory:
            lack = f"the fabric reaches only host memory of its own making. Unset {FABRIC}"
        elif uses_buffer_pool() or os.environ.get("HCCL_INTRA_ROCE_ENABLE") == "1":
            return
        else:
            lack = (
                "HCCS cannot move bytes from one process's host memory to another's. Set "
                "ASCEND_BUFFER_POOL=4:8 on every engine, or HCCL_INTRA_ROCE_ENABLE=1 to use RoCE"
            )
        logger.warning(
            "kvpool stages Mooncake's transfers in host memory, as it does with zero_copy: false "
            "or with tiers, and transfers between ranks will probably fail: %s; or use Mooncake "
            "alone and leave zero_copy out",
            lack,
        )

    def register_buffers(self, memory: Span) -> None:
        """Not through `global_te`, whose one registration a point-to-point connector needs."""
        if self.uses_fabric_memory:
            return
        with self._client.use() as store:
            if code := store.register_buffer(*memory):
                raise ConfigError(
                    f"Mooncake cannot register {format_size(memory.size)} of device memory (code "
                    f"{code}); its log says why. Lower staging_size, or set zero_copy=false."
                )

    def register_kv(self, memory: Sequence[Span]) -> None:
        if self.uses_fabric_memory:  # the fabric reaches it without registration
            return
        try:
            if len(memory) > MAX_REGIONS:
                raise RuntimeError(f"it has {len(memory)} regions, and the limit is {MAX_REGIONS}")
            if self._shared_engine:
                # Later calls are ignored: vllm-ascend itself follows sleep and wake on this engine.
                self._shared_engine.register_buffer(*map(list, zip(*memory, strict=True)))
            else:
                self._register_with_own_engine(memory)
        except RuntimeError as error:
            raise ConfigError(
                f"Mooncake cannot register the KV cache: {error}. Leave zero_copy out."
            ) from None

    def unregister_kv(self) -> None:
        while self._kv_addresses:
            with self._client.use() as store:
                if code := store.unregister_buffer(self._kv_addresses[-1]):
                    raise RuntimeError(f"Mooncake cannot unregister the KV cache: code {code}")
            self._kv_addresses.pop()

    def _register_with_own_engine(self, memory: Sequence[Span]) -> None:
        with self._client.use() as store:
            for span in memory:
                if span.address in self._kv_addresses:
                    continue
                if code := store.register_buffer(*span):
                    raise RuntimeError(f"code {code} for the region at {span.address:#x}")
                self._kv_addresses.append(span.address)


def _settle_fabric_variable() -> bool:
    """vllm-ascend takes only `1` for on, but Mooncake takes any value, so off must be unset."""
    value = os.environ.get(FABRIC, "")
    if value not in ("", "0", "1"):
        raise ConfigError(f"{FABRIC} is {value!r}. Set it to 1 for fabric memory, or unset it.")
    if value != "1":
        os.environ.pop(FABRIC, None)
    return value == "1"
