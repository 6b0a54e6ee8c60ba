"""Writes the tables of the reference pages from the code. Run it with `make reference`.

A page's prose is written by hand. The lines from `<!-- generated: NAME -->` to the next empty one
are replaced by the block of that name.
"""

import argparse
import ast
import inspect
import json
import re
from collections.abc import Iterable, Iterator
from itertools import pairwise
from pathlib import Path

from vllm_kvpool.backends._settings import LinkOptions
from vllm_kvpool.backends.file.options import FileOptions
from vllm_kvpool.backends.memory.options import MemoryOptions
from vllm_kvpool.backends.s3.config import S3Options
from vllm_kvpool.backends.shares import ShareOptions
from vllm_kvpool.cli import main as cli
from vllm_kvpool.schema import Schema
from vllm_kvpool.settings import options, sparse
from vllm_kvpool.settings.ucm import servers, store
from vllm_kvpool.telemetry.metrics import METRICS

ROOT = Path(__file__).parents[1]
_BLOCK = re.compile(r"^<!-- generated: (\S+) -->\n(?:.+\n)*", re.MULTILINE)
_COMMON_FLAGS = ("kv_transfer_config", "config", "json")

# The library reads each variable where it needs it, so only the timeouts have a schema.
VARIABLES = {
    "KVPOOL_USE_HOST_CONNECTOR": "`1` leaves `AscendStoreConnector` to vllm-ascend",
    "KVPOOL_TRACE_KEY": "A secret of 32 characters or more, which joins engines' traces",
    "XDG_CACHE_HOME": "Replaces `~/.cache`",
    "MOONCAKE_CONFIG_PATH MOONCAKE_MASTER MOONCAKE_GLOBAL_SEGMENT_SIZE VLLM_HOST_IP "
    "ASCEND_ENABLE_USE_FABRIC_MEM ASCEND_GLOBAL_RESOURCE_CONFIG": "[Mooncake](stores.md#mooncake)",
    "YR_CONFIG_PATH DS_WORKER_ADDR "
    "DS_ENABLE_EXCLUSIVE_CONNECTION": "[Yuanrong](stores.md#yuanrong)",
    "MMC_LOCAL_CONFIG_PATH MF_DEVICE_UB_QOS": "[MemCache](stores.md#memcache)",
    "AWS_*": "[S3](stores.md#s3)",
}

Row = tuple[str, str]


def pages() -> dict[Path, str]:
    """What each reference page should hold."""
    blocks = {
        "options.md": _option_blocks(),
        "cli.md": _cli_blocks(),
        "metrics.md": _metric_blocks(),
    }
    return {ROOT / "docs" / name: _fill(ROOT / "docs" / name, blocks[name]) for name in blocks}


def _fill(page: Path, blocks: dict[str, str]) -> str:
    text = page.read_text()
    if sorted(_BLOCK.findall(text)) != sorted(blocks):
        raise ValueError(f"{page} needs one <!-- generated: NAME --> for each of {list(blocks)}")
    return _BLOCK.sub(lambda found: f"<!-- generated: {found[1]} -->\n{blocks[found[1]]}\n", text)


def _table(heading: str, rows: Iterable[Row], second: str = "Meaning") -> str:
    lines = [(heading, second), ("---", "---"), *rows]
    return "\n".join("| " + " | ".join(c.replace("|", r"\|") for c in row) + " |" for row in lines)


def _names(names: Iterable[str]) -> str:
    return ", ".join(f"`{name}`" for name in names)


def _option_blocks() -> dict[str, str]:
    ucm_stores: dict[tuple[str, ...], list[str]] = {}
    for name, backends in (store.STORES | store.PIPELINES).items():
        ucm_stores.setdefault(backends, []).append(name)
    ucm_rows = [(_names(names), _names(tiers) or "None") for tiers, names in ucm_stores.items()]
    variables = [(_names(names.split()), meaning) for names, meaning in VARIABLES.items()]
    stores = fields(FileOptions, MemoryOptions, ShareOptions, LinkOptions, S3Options)
    ucm_config = fields(store.Config, servers.Mooncake, servers.Yuanrong)
    return {
        "options": _table("Option", fields(options.Options)),
        "sparse": _table("Setting", fields(sparse.SparseDecode)),
        "stores": _table("Option", stores),
        "timeouts": _table("Variable", fields(options.Timeouts)),
        "environment": _table("Variable", variables),
        "ucm-stores": _table("Store, or pipeline of `UcmPipelineStore`", ucm_rows, "`backend`"),
        "ucm-config": _table("Key", ucm_config),
        "no-effect": f"- {_names(sorted(options.NO_EFFECT))}\n"
        f"- In `ucm_connector_config`: {_names([*sorted(store.NO_EFFECT), 'posix_*'])}",
        "refused": _names(options.REFUSED),
    }


def fields(*schemas: type[Schema]) -> Iterator[Row]:
    """A row for each docstring in a schema, with the fields that stand directly above it."""
    for schema in schemas:
        (definition,) = ast.parse(inspect.getsource(schema)).body
        names: list[str] = []
        for node, after in pairwise([*definition.body, None]):
            if not isinstance(node, ast.AnnAssign):
                continue
            names.append(node.target.id)
            if isinstance(after, ast.Expr):
                meaning = " ".join(after.value.value.split())
                default = schema.model_fields[names[0]].default
                if len(names) == 1 and type(default) in (str, int, float) and default:
                    meaning += f" Default: `{json.dumps(default)}`."
                yield _names(names), meaning
                names = []
            elif after is None or after.lineno > node.end_lineno + 1:
                raise ValueError(f"{schema.__name__}.{names[-1]} needs a docstring below it")


def _cli_blocks() -> dict[str, str]:
    actions = {name: cli.parsers([name])[1]._actions for name in cli.COMMANDS}
    common = {action.dest: action for action in actions["stats"]}
    blocks = {"common": _flags(common[dest] for dest in _COMMON_FLAGS)}
    for name in actions:
        blocks[name] = _flags(a for a in actions[name] if a.dest not in ("help", *_COMMON_FLAGS))
    return blocks


def _flags(actions: Iterable[argparse.Action]) -> str:
    rows = []
    for action in actions:
        plain = action.dest.upper() if action.nargs != 0 else ""  # as argparse names a value
        value = action.metavar or ",".join(action.choices or ()) or plain
        words = [*action.option_strings[-1:], *((value,) if isinstance(value, str) else value)]
        meaning = action.help % vars(action)
        rows.append((f"`{' '.join(words).strip()}`", meaning[0].upper() + meaning[1:]))
    return _table("Argument", rows)


def _metric_blocks() -> dict[str, str]:
    rows = []
    labels: dict[tuple[str, tuple[str, ...]], list[str]] = {}
    for name, metric in METRICS.items():
        name += "_total" if metric.kind == "counter" else ""
        kind = "" if metric.kind == "counter" else f" ({metric.kind})"
        rows.append((f"`{name}`{kind}", metric.help))
        for label in metric.labels.items():
            labels.setdefault(label, []).append(name)
    values = [
        (f"`{label}` of {_names(names)}", _names(each)) for (label, each), names in labels.items()
    ]
    return {"metrics": _table("Metric", rows), "labels": _table("Label", values, "Values")}


if __name__ == "__main__":
    for path, text in pages().items():
        path.write_text(text)
