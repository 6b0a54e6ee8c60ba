"""What the digests of the weights add to an engine's start."""

import json
import os
import re
import shutil
import time
from collections.abc import Iterator
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import NamedTuple

from benchmarks.fleet import PATIENCE_S, Fleet, in_turn, verify
from benchmarks.report import Invalid, Table
from testkit import engines, models
from vllm_kvpool.cli.engines.client import Completion
from vllm_kvpool.cli.engines.servers import Engine, SmallEngine, connector

PLAIN, FIRST, SECOND = "no connector", "a first start", "a second start"
ROUNDS = 6
NUM_LAYERS, HEAD_SIZE, NUM_KV_HEADS = 12, 64, 2
HIDDEN_SIZE, SMOKE_HIDDEN_SIZE = 2048, 256  # the first gives 2.3 GB
_HASHED = re.compile(r"This rank hashed (\d+) bytes in ([\d.]+) CPU s")


class Start(NamedTuple):
    ready_s: float
    answer: Completion
    hashed_bytes: int = 0
    hashing_s: float = 0.0  # of CPU time, with the reads


def start_up(fleet: Fleet) -> Iterator[Table]:
    # On a disk, since the pool remembers no digest of a file in /dev/shm.
    with TemporaryDirectory(prefix="start-up-", dir=fleet.logs.parent) as name:
        folder = Path(name)
        size = _write_checkpoint(
            folder / "model", SMOKE_HIDDEN_SIZE if fleet.smoke else HIDDEN_SIZE
        )
        prompt = fleet.prompt(8)

        def start(side: str, cache: str) -> Start:
            return _start(fleet, side, folder, cache, prompt)

        start(FIRST, "kept")  # this also fills vLLM's own caches
        starts: dict[str, list[Start]] = {PLAIN: [], FIRST: []}
        for number, sides in in_turn(list(starts), range(1 if fleet.smoke else ROUNDS)):
            for side in sides:
                starts[side].append(start(side, f"empty-{number}"))
        starts[SECOND] = [start(SECOND, "kept")]

    for each in starts[FIRST] + starts[SECOND]:
        verify("an engine with the pool", each.answer, starts[PLAIN][0].answer, 0)
    if any(each.hashed_bytes != size for each in starts[FIRST]):
        raise Invalid(f"a first start did not hash the checkpoint's {size} bytes")

    times = {side: [each.ready_s for each in of_side] for side, of_side in starts.items()}
    table = Table(f"Time until ready, with {size / 1e9:.2f} GB of weights", "s", times)
    table.paired_totals(FIRST, PLAIN, at_most=1.05)
    yield table
    speeds = [size / 1e9 / each.hashing_s for each in starts[FIRST]]
    table = Table("Reading and hashing, beside the loader", "GB/s a core", {FIRST: speeds})
    table.check("the median", table.sides[FIRST]["median"], at_least=1)
    yield table
    table = Table("Hashed", "bytes", {FIRST: [size], SECOND: [starts[SECOND][0].hashed_bytes]})
    table.limit(SECOND, at_most=0)
    yield table


def _start(fleet: Fleet, side: str, folder: Path, cache: str, prompt: list[int]) -> Start:
    """As `vllm serve` starts, but in a smoke run. Only the pool's digests depend on `cache`."""
    kv = None if side == PLAIN else connector(fs_storage_path=str(folder / "pool"))
    env = {"XDG_CACHE_HOME": str(folder / cache), "VLLM_CACHE_ROOT": str(folder / "vllm")}
    kind = engines.Engine if fleet.smoke else SmallEngine
    began = time.monotonic()
    with kind(folder / "model", log=fleet.log(side), kv=kv, env=env) as engine:
        engine.wait()
        ready_s = time.monotonic() - began
        answer = engine.complete(prompt, 2)
        return Start(ready_s, answer, *(_hashed(engine) if kv else ()))


def _hashed(engine: Engine) -> tuple[int, float]:
    deadline = time.monotonic() + PATIENCE_S
    while not (found := _HASHED.search(engine.output())):
        if time.monotonic() > deadline:
            raise Invalid(f"the engine has no digest of its weights; see {engine.log}")
        time.sleep(0.05)
    return int(found[1]), float(found[2])


def _write_checkpoint(folder: Path, hidden: int) -> int:
    """A Llama in float32, with a file for each layer. Returns the bytes of its weight files."""
    import torch
    from safetensors.torch import save_file

    shutil.copytree(models.model("gqa"), folder, ignore=shutil.ignore_patterns("*.safetensors"))
    inner, kv = 3 * hidden, NUM_KV_HEADS * HEAD_SIZE
    config = json.loads((folder / "config.json").read_text()) | {
        "hidden_size": hidden,
        "intermediate_size": inner,
        "num_hidden_layers": NUM_LAYERS,
        "num_attention_heads": hidden // HEAD_SIZE,
        "num_key_value_heads": NUM_KV_HEADS,
        "head_dim": HEAD_SIZE,
    }
    (folder / "config.json").write_text(json.dumps(config))
    layer = {
        **dict.fromkeys(("input_layernorm", "post_attention_layernorm"), (hidden,)),
        **dict.fromkeys(("self_attn.q_proj", "self_attn.o_proj"), (hidden, hidden)),
        **dict.fromkeys(("self_attn.k_proj", "self_attn.v_proj"), (kv, hidden)),
        **dict.fromkeys(("mlp.gate_proj", "mlp.up_proj"), (inner, hidden)),
        "mlp.down_proj": (hidden, inner),
    }
    ends = dict.fromkeys(("model.embed_tokens", "lm_head"), (models.VOCAB, hidden))
    shards = [ends | {"model.norm": (hidden,)}] + [
        {f"model.layers.{number}.{name}": shape for name, shape in layer.items()}
        for number in range(NUM_LAYERS)
    ]
    generator = torch.Generator().manual_seed(0)
    for number, shapes in enumerate(shards):
        weights = {
            f"{name}.weight": torch.randn(shape, generator=generator) / shape[-1] ** 0.5
            if shape[1:]
            else torch.ones(shape)
            for name, shape in shapes.items()
        }
        save_file(weights, folder / f"model-{number + 1}-of-{len(shards)}.safetensors")
    os.sync()  # or the first starts would compete with the writing
    return sum(file.stat().st_size for file in folder.glob("*.safetensors"))
