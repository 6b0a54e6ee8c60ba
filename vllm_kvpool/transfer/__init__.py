"""Moves objects between KV memory and a store. `build_transfers` puts the parts together.

runner.py             runs each job (jobs.py) on a thread, in chunks (chunks.py)
naming/               the keys of a request's objects, and those of release 0.1.0
movers/               the ways to move a chunk
guarded/, breaker.py  deadlines and the circuit breaker around the backend
recency.py            keeps a prefix in order of eviction, where a store does not
retention/            times to live, and erasure
tiers.py              several backends as one
identity/             tells whether another engine's stores are this one's
"""

from collections.abc import Sequence
from typing import Any

from vllm_kvpool.format.header import Labels
from vllm_kvpool.format.keys import ObjectFormat
from vllm_kvpool.memory.device import Device
from vllm_kvpool.memory.layout import ObjectLayout
from vllm_kvpool.metrics import Recorder
from vllm_kvpool.transfer.guarded import GuardedStore
from vllm_kvpool.transfer.movers import Mover
from vllm_kvpool.transfer.movers.borrowed import BorrowedMover
from vllm_kvpool.transfer.movers.device_buffers import DeviceBufferMover
from vllm_kvpool.transfer.movers.staged import StagedMover
from vllm_kvpool.transfer.movers.zero_copy import ZeroCopyMover
from vllm_kvpool.transfer.runner import Transfers


def build_transfers(
    store: GuardedStore,
    layouts: Sequence[ObjectLayout],
    device: Device,
    recorder: Recorder,
    *,
    labels: Labels,
    staging_bytes: int | None = None,
    object_format: ObjectFormat = "staged",
) -> Transfers:
    """One rank's data path. The caller opens the store with its mover's `register_memory`, and
    at the end closes the result, and then the store."""
    mover: Mover
    if object_format == "zero_copy":
        mover = ZeroCopyMover(layouts, device, store)
    elif object_format == "device_buffers":
        mover = DeviceBufferMover(layouts, device, store, labels, staging_bytes)
    else:
        mover = staged = StagedMover(layouts, device, store, labels, staging_bytes)
        if store.backend.lends_for_reads:
            mover = BorrowedMover(staged, device, store, labels)
    return Transfers(layouts, device, store, mover, recorder)


def open_transfers(
    store: GuardedStore,
    layouts: Sequence[ObjectLayout],
    device: Device,
    recorder: Recorder,
    **options: Any,
) -> Transfers:
    """`build_transfers`, with the store opened at once."""
    transfers = build_transfers(store, layouts, device, recorder, **options)
    store.open(transfers.mover.register_memory)
    return transfers
