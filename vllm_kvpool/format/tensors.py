"""The digest of each tensor in a weight file."""

import json
import os
from collections.abc import Iterator

from blake3 import blake3

MAX_HEADER_BYTES = 100_000_000  # the limit of the safetensors format
# Each read and each hash gives up the GIL, and may wait 5 ms to get it back from the loader.
READ_BYTES = 16 << 20

TensorDigests = list[tuple[str, bytes]]  # each tensor's name, and a digest of all else


def tensor_digests(fd: int, is_safetensors: bool) -> TensorDigests:
    """Reads the file once, from start to end. One in any other format is a tensor with no name.

    Raises `ValueError` for a file that is cut short or has a bad header. It is not mapped, since
    the process would die if somebody cut it meanwhile.
    """
    size = os.fstat(fd).st_size
    tensors = sorted(_tensors(fd)) if is_safetensors else [(0, size, "", "")]
    buffer = memoryview(bytearray(min(size, READ_BYTES)))
    digests = []
    for start, end, name, kind in tensors:
        hasher = blake3(f"{kind}\n".encode())
        while start < end:
            count = os.preadv(fd, [buffer[: end - start]], start)
            if not count:
                raise ValueError(f"the file ends inside the tensor {name!r}")
            hasher.update(buffer[:count])
            start += count
        digests.append((name, hasher.digest()))
    return digests


def _tensors(fd: int) -> Iterator[tuple[int, int, str, str]]:
    """Each tensor's byte range, its name, and its dtype and shape."""
    size = min(int.from_bytes(os.pread(fd, 8, 0), "little"), MAX_HEADER_BYTES)
    header = json.loads(os.pread(fd, size, 8))
    header.pop("__metadata__", None)
    for name, entry in header.items():
        start, end = entry["data_offsets"]
        yield 8 + size + start, 8 + size + end, name, f"{entry['dtype']} {entry['shape']}"
