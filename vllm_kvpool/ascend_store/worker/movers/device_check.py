"""The check of device buffers on the device, so that only headers and row sums reach the host.

The private memory is the operators' packed buffer. `pack` and `unpack` take a chunk's whole blocks
if they can, and return what is left for the host's check. The host can check row sums too, but far
more slowly than a CRC, so a rank that has fallen back is slow to load what others have saved.
"""

from collections.abc import Sequence
from typing import TYPE_CHECKING

from vllm_kvpool.ascend_store.worker.movers.device_slots import InSlot
from vllm_kvpool.device.device import Device, cut_like
from vllm_kvpool.format import header, row_sums
from vllm_kvpool.format.header import Labels
from vllm_kvpool.store.chunks import Chunk

if TYPE_CHECKING:
    from vllm_kvpool.device.operators import Operators


def pack(device: Device, in_slot: InSlot, labels: Labels) -> InSlot:
    operators = _operators_for(device, in_slot.chunk)
    if operators is None:
        return in_slot
    whole, tail = _cut_off_tail(in_slot)
    chunk, payloads = whole.chunk, whole.payloads()
    with operators.packed_buffer() as packed:
        operators.gather(chunk.layout, chunk.select_pending(chunk.block_ids))
        (sums,) = _read(device, [_sums_of(operators, payloads)])
        device.copy(payloads, cut_like(packed, payloads))
    headers = (
        header.with_sums(key, labels, len(payloads[0]), each)
        for key, each in zip(chunk.pending_keys, _split(sums, len(payloads)), strict=True)
    )
    device.write(whole.headers(), b"".join(headers))
    return tail


def unpack(device: Device, in_slot: InSlot) -> InSlot:
    """If one object is damaged, or has the other kind of check, the host gets all of them."""
    operators = _operators_for(device, in_slot.chunk)
    if operators is None:
        return in_slot
    whole, tail = _cut_off_tail(in_slot)
    chunk, payloads = whole.chunk, whole.payloads()
    with operators.packed_buffer() as packed:
        device.copy(cut_like(packed, payloads), payloads)
        *headers, sums = _read(device, [*whole.headers(), _sums_of(operators, payloads)])
        if not all(map(header.has_sums, headers, chunk.pending_keys, _split(sums, len(headers)))):
            return in_slot
        operators.scatter(chunk.layout, chunk.select_pending(chunk.block_ids))
    return tail


def _operators_for(device: Device, chunk: Chunk) -> "Operators | None":
    layout = chunk.layout
    (payload_bytes,) = layout.copy_plan.sizes(layout.block_size)
    is_older = chunk.stored_format in ("sealed", "zero_copy")
    has_whole_block = layout.block_size in chunk.select_pending(chunk.num_tokens)
    if is_older or not has_whole_block or not row_sums.has_whole_rows(payload_bytes):
        return None
    return device.operators_for(layout)


def _cut_off_tail(in_slot: InSlot) -> tuple[InSlot, InSlot]:
    """Only a chunk's last block can be a tail."""
    return in_slot.cut(list(in_slot.chunk.num_tokens).count(in_slot.chunk.layout.block_size))


def _sums_of(operators: "Operators", payloads: Sequence[memoryview]) -> memoryview:
    """Of these payloads' copies in the packed buffer. They lie in device memory."""
    sums = operators.row_sums(row_sums.WEIGHTS, row_sums.ROW_BYTES)
    return sums[: row_sums.sums_bytes(sum(map(len, payloads)))]


def _read(device: Device, buffers: Sequence[memoryview]) -> list[memoryview]:
    return cut_like(memoryview(device.read(buffers)), buffers)


def _split(sums: memoryview, num_objects: int) -> list[memoryview]:
    size = len(sums) // num_objects
    return [sums[start : start + size] for start in range(0, len(sums), size)]
