"""`kvpool bench --trace`: hit rate against capacity."""

import gzip
import io
import json
import re
import zlib
from collections import OrderedDict
from collections.abc import Iterator, Sequence
from itertools import takewhile
from pathlib import Path
from typing import Any, NamedTuple

import msgspec

from vllm_kvpool.cli import _output
from vllm_kvpool.errors import ConfigError
from vllm_kvpool.sizes import format_size, parse_size
from vllm_kvpool.text import open_text

BLOCK_SIZE = 512  # the tokens that an id stands for in Mooncake's traces
_SPACE = re.compile(r"\s*")


class _Record(msgspec.Struct):
    hash_ids: list[int]
    # Each of these counts only if it is a number.
    timestamp: Any = None  # in milliseconds
    input_length: Any = None  # in tokens
    block_size: Any = None  # the tokens that an id stands for, in an engine's own trace


class Trace(NamedTuple):
    requests: list[list[int]]  # the whole blocks of each; an id stands for all before it too
    num_references: int  # to blocks, the partial ones included
    num_distinct_blocks: int  # the same
    block_size: int


def report(
    path: Path, capacities: Sequence[str], block_size: int | None, token_bytes: int
) -> dict[str, Any]:
    """Hit rates at each capacity: by default, from 1/2 down to 1/64 of the distinct blocks."""
    requests, references, distinct, block_size = load(path, block_size)
    block_bytes = block_size * token_bytes
    sizes = {_capacity_in_blocks(text, block_bytes) for text in capacities} or {
        max(1, distinct >> halvings) for halvings in range(1, 7)
    }
    rows = []
    for blocks in sorted(sizes):
        hit_rate = count_hits(requests, blocks) / references
        rates = dict.fromkeys(("hit_rate", "ideal_lru_hit_rate"), hit_rate)
        rows.append({"blocks": blocks, "bytes": blocks * block_bytes, **rates})
    return {
        "requests": len(requests),
        "references": references,
        "distinct_blocks": distinct,
        "unlimited_hit_rate": count_hits(requests, distinct) / references,
        "capacities": rows,
    }


def count_hits(requests: Sequence[Sequence[int]], capacity: int) -> int:
    """The blocks that hit in a pool that evicts the least recently used, a prefix from its end."""
    num_hits = 0
    pool = OrderedDict[int, None]()
    for blocks in requests:
        num_hits += sum(1 for _ in takewhile(pool.__contains__, blocks))
        for block in reversed(blocks):
            pool[block] = None
            pool.move_to_end(block)
        while len(pool) > capacity:
            pool.popitem(last=False)
    return num_hits


def load(path: Path, block_size: int | None = None) -> Trace:
    """The requests as an engine saves them, with no partial last block."""
    records = _read_records(path)
    block_size = _block_size(path, records, block_size)
    requests = []
    for record in records:
        blocks, length = record.hash_ids, record.input_length
        has_partial_block = _is_number(length) and length < len(blocks) * block_size
        requests.append(blocks[:-1] if has_partial_block else blocks)
    references = [block for record in records for block in record.hash_ids]
    return Trace(requests, len(references), len(set(references)), block_size)


def read(path: Path) -> list[list[int]]:
    """The ids of each request's blocks."""
    return [record.hash_ids for record in _read_records(path)]


def _is_number(value: object) -> bool:
    return isinstance(value, int | float) and abs(value) < 1 << 63


def _block_size(path: Path, records: Sequence[_Record], given: int | None) -> int:
    stated = (record.block_size for record in records)
    sizes = {int(size) for size in stated if _is_number(size) and size >= 1}
    if len(sizes) > 1:
        raise ConfigError(
            f"{path} has blocks of {' and '.join(map(str, sorted(sizes)))} tokens. Engines with "
            "different block sizes share nothing, so replay their traces one at a time."
        )
    if sizes and given not in (None, *sizes):
        raise ConfigError(
            f"--block-size is {given}, but {path} has blocks of {min(sizes)} tokens. Leave it out."
        )
    return given or min(sizes, default=BLOCK_SIZE)


def _read_records(path: Path) -> list[_Record]:
    """Those of a file, in its order, or those of a folder of engines' traces, in order of time."""
    if path.is_dir():
        files = sorted([*path.glob("*.jsonl"), *path.glob("*.jsonl.gz")])
        # An engine may be writing its last line, or may have died in it.
        texts = ((file, _read_text(file).rpartition("\n")[0]) for file in files)
        records = [record for file, text in texts for record in _records(file, text)]
        records.sort(key=lambda record: record.timestamp if _is_number(record.timestamp) else 0)
    else:
        records = list(_records(path, _read_text(path)))
    if not any(record.hash_ids for record in records):
        raise ConfigError(f"{path} has no blocks. Give a trace whose lines have hash_ids.")
    return records


def _read_text(path: Path) -> str:
    """The file may be compressed with gzip."""
    try:
        data = path.read_bytes()
        data = gzip.decompress(data) if data.startswith(b"\x1f\x8b") else data
    except (OSError, EOFError, zlib.error) as error:
        reason = getattr(error, "strerror", None) or error
        raise ConfigError(f"--trace: cannot read {path}: {reason}.") from None
    return open_text(io.BufferedReader(io.BytesIO(data))).read()


def table(result: dict[str, Any]) -> str:
    title = (
        f"{result['requests']:,} requests name {result['references']:,} blocks, "
        f"{result['distinct_blocks']:,} of them distinct. Sizes are for {result['model']}."
    )
    rows = [("Blocks", "Size", "Hit rate")]
    for row in result["capacities"]:
        rows.append((f"{row['blocks']:,}", format_size(row["bytes"]), f"{row['hit_rate']:.1%}"))
    rows.append(("unlimited", "", f"{result['unlimited_hit_rate']:.1%}"))
    return "\n".join([title, *_output.table(rows, (">12", ">12", ">10"))])


def new_figure(path: Path) -> Any:
    """Called before the replay, so that a mistake costs no wait."""
    try:
        from matplotlib.figure import Figure
    except ImportError:
        raise ConfigError("--plot needs matplotlib: pip install 'vllm-kvpool[plot]'") from None
    figure = Figure(figsize=(7.5, 4.2), dpi=120, layout="constrained")
    if path.suffix[1:].lower() not in figure.canvas.get_supported_filetypes():
        raise ConfigError(f"--plot {path}: end the name with .png, .svg or .pdf.")
    if not path.parent.is_dir():
        raise ConfigError(f"--plot {path}: create the folder {path.parent} first.")
    return figure


def plot(result: dict[str, Any], figure: Any, path: Path) -> None:
    axes = figure.subplots()
    rows = result["capacities"]
    blocks = [row["blocks"] for row in rows]
    axes.axhline(100 * result["unlimited_hit_rate"], color="gray", ls=":", label="Unlimited")
    axes.plot(blocks, [100 * row["hit_rate"] for row in rows], marker="o", label="The pool")
    axes.set(xscale="log", ylabel="Blocks served from the pool (%)", ylim=(0, None))
    axes.set_xticks(blocks, [f"{row['blocks']:,}\n{format_size(row['bytes'])}" for row in rows])
    axes.set_xlabel(f"Capacity in blocks, and its size for {result['model']}", parse_math=False)
    axes.set_title(f"Hit rate against capacity: {Path(result['trace']).name}", parse_math=False)
    axes.minorticks_off()
    axes.grid(alpha=0.3)
    axes.legend(loc="lower right")
    figure.savefig(path)


def _records(path: Path, text: str) -> Iterator[_Record]:
    """Mooncake's format, a JSON object a line. Arrays of them work too."""
    decoder = json.JSONDecoder()
    at = 0
    while (at := _SPACE.match(text, at).end()) < len(text):  # type: ignore[union-attr]
        try:
            value, end = decoder.raw_decode(text, at)
            for record in value if isinstance(value, list) else [value]:
                yield msgspec.convert(record, _Record, strict=False)
        except (ValueError, RecursionError, msgspec.ValidationError) as error:
            line = getattr(error, "lineno", text.count("\n", 0, at) + 1)
            raise ConfigError(
                f"{path}, line {line}: {getattr(error, 'msg', error)}. Each line must be a JSON "
                'object such as {"hash_ids": [0, 1, 2]}.'
            ) from None
        at = end


def _capacity_in_blocks(text: str, block_bytes: int) -> int:
    """A plain number counts blocks."""
    if re.fullmatch(r"[0-9]{1,15}|[0-9]{1,3}(,[0-9]{3}){1,4}", text.strip()):
        blocks = int(text.replace(",", ""))
    else:
        blocks = parse_size("--capacity", text) // block_bytes
    if blocks < 1:
        raise ConfigError(
            f"--capacity {text} holds no block of {format_size(block_bytes)}. Give a number of "
            "blocks, or a size such as 200GB."
        )
    return blocks
