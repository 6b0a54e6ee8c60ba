"""vLLM's own MooncakeStoreConnector. It records a CUDA event, which a CPU engine does not have."""

import torch
from vllm.distributed.kv_transfer.kv_connector.v1.mooncake.store.connector import (
    MooncakeStoreConnector,
)

__all__ = ["MooncakeStoreConnector"]


class _Done:
    """A CPU's work is done when its call returns."""

    def record(self) -> None: ...

    def synchronize(self) -> None: ...


if not torch.cuda.is_available():
    torch.cuda.Event = _Done
