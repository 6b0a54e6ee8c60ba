"""`kvpool doctor --compare`: what two engines' logs say about whether they can share."""

import json
import os
import re
from collections.abc import Iterable, Iterator
from contextlib import suppress
from dataclasses import dataclass, field
from typing import Any, TextIO

from vllm_kvpool.cli.doctor.findings import Finding, Findings
from vllm_kvpool.errors import ConfigError
from vllm_kvpool.text import open_text

# These match what the connector logs. docs/api.md promises that their starts stay the same.
_PARTS = re.compile(r"kvpool fingerprint [0-9a-f]+: (\{.*)")
_STORE = re.compile(r"kvpool backend: (.*); (?:staged|borrowed|sealed|zero-copy)")
_WEIGHT_VERSION = re.compile(r"kvpool weight version is (unknown)?")
_SIZE = re.compile(r", (?:up to|each rank lending) [\d.]+ \w+")
_BARE_LIMIT = 1 << 16  # characters of a file that holds only a fingerprint's JSON
_MAX_LINE_CHARACTERS = 64 << 20
_FIXES = {
    "namespace": "Give both the same namespace option.",
    "weights": "Serve the same checkpoint. Its path and name do not matter. A value that starts "
    "with `live` names updated weights, or those that no file does: update both alike, with equal "
    "parallel sizes. One with `mixed` means that an engine's nodes have different checkpoints.",
    "weight_version": "Update both, and then set one version on both.",
    "config": "Give both the same config.json and --hf-overrides.",
    "dtype": "Give both the same --dtype.",
    "kv_dtype": "Give both the same --kv-cache-dtype and --mamba-ssm-cache-dtype.",
    "quantization": "Give both the same --quantization.",
    "activations": "With W8A8_MIX, give both kv_role=kv_both, or neither.",
    "settings": "Give both the same value of each of these flags and variables.",
    "other_ranks": "Give every node of an engine the same checkpoint and environment.",
    "draft": "Give both the same drafter's checkpoint.",
    "drafter": "Give both the same --speculative-config.",
    "model_code": "Install the same version of the plugin that brings the model.",
    "moe_capacity": "Give both the same mega_moe_max_tokens, or one that drops no token.",
    "vllm": "Install the same vLLM on both, or vouch for the other one with same_kv_as.",
    "vllm_ascend": "Install the same vllm-ascend on both, or vouch for the other with same_kv_as.",
    "transfer": "Give both the same zero_copy.",
    "kv_format": "Give both the same --block-size, enable_kv_nz and KV quantization.",
    "shards": "These are group:band:shards. For other bands, set prefill_pp_size and "
    "prefill_pp_layer_partition. For other shards, set zero_copy: false or use one TP size.",
    "layers": "It follows from any other part that differs. If none does, give both the same "
    "--block-size, KV layout and KV scales.",
}


@dataclass
class _EngineLog:
    """What a log says of its engine: the latest fingerprint's parts, and the store."""

    parts: dict[str, Any] = field(default_factory=dict)
    store: str | None = None
    awaits_version: bool = False  # after an update, with on_reset set to weight_version


def compare(first: str, second: str) -> Findings:
    a, b = _read(first), _read(second)
    differing = [name for name in a.parts | b.parts if a.parts.get(name) != b.parts.get(name)]
    for name in sorted(differing, key=lambda name: (name == "layers", name)):
        values = (repr(e.parts[name]) if name in e.parts else "none" for e in (a, b))
        fix = _FIXES.get(name, "Give both the same setting.")
        yield Finding(name, "fail", "A has {}, B has {}".format(*values), fix)
    if not differing:
        yield Finding("fingerprint", "ok", f"all {len(a.parts)} parts are equal")
    for label, engine in (("A", a), ("B", b)):
        if engine.awaits_version:
            detail = f"{label}'s weight version is unknown"
            yield Finding("weight_version", "fail", detail, _FIXES["weight_version"])
    if a.store and b.store and a.store != b.store:  # hosts may have other names for one store
        fix = "Unless these are two names for one store, point both at the same."
        yield Finding("store", "warn", f"A uses {a.store}, B uses {b.store}", fix)


def _read(source: str) -> _EngineLog:
    """`source` is a file or a pipe, or the text itself."""
    if "{" in source and not os.path.exists(source):
        engine = _scan(source.splitlines())
    else:
        try:
            with open(source, "rb") as file, open_text(file) as text:
                engine = _scan(_lines(source, text))
        except OSError as error:
            raise ConfigError(
                f"{source!r} cannot be read: {error.strerror}. Give an engine's log, or the JSON "
                "of its `kvpool fingerprint` line; the digest alone does not show its parts."
            ) from None
    if not engine.parts:
        raise ConfigError(
            f"{source[:200]!r} has no whole `kvpool fingerprint` line. An engine logs it at INFO "
            "level, at the latest with its first request. Give that log uncompressed, or the "
            "line's JSON unchanged."
        )
    return engine


def _lines(source: str, text: TextIO) -> Iterator[str]:
    while line := text.readline(_MAX_LINE_CHARACTERS):
        if len(line) == _MAX_LINE_CHARACTERS:
            raise ConfigError(
                f"{source!r} has a line of {_MAX_LINE_CHARACTERS >> 20} MiB or more. Give an "
                "engine's log, or its lines that `grep kvpool` finds."
            )
        yield line


def _scan(lines: Iterable[str]) -> _EngineLog:
    """In a log of several runs, the last one counts."""
    engine = _EngineLog()
    head = ""  # the start of the text, in case it is a fingerprint's JSON and no log
    for line in lines:
        if len(head) < _BARE_LIMIT:
            head += line
        if "kvpool " not in line:
            continue
        if record := _json_object(line):  # a structured log, such as Docker's
            line = next((v for v in record.values() if isinstance(v, str) and "kvpool " in v), line)
        if match := _PARTS.search(line):
            engine.parts = _json_object(match[1])
        elif match := _STORE.search(line):
            engine.store = _SIZE.sub("", match[1])
            engine.awaits_version = False  # this line starts a run
        elif match := _WEIGHT_VERSION.search(line):
            engine.awaits_version = bool(match[1])
    if not engine.parts and "weights" in (bare := _json_object(head)):
        engine.parts = bare
    return engine


def _json_object(text: str) -> dict[str, Any]:
    """The JSON object that `text` starts with, or an empty one."""
    with suppress(ValueError, RecursionError):
        if isinstance(value := json.JSONDecoder().raw_decode(text.lstrip())[0], dict):
            return value
    return {}
