"""Small folders that each release's own engines filled, with what those engines answered.

`python -m tests.e2e.release.stored_pools COMMIT` makes a new release's. Never make one again: a
test that fails on it has found a change that would orphan the users' pools.
"""

import json
import shutil
import sys
import tarfile
import tempfile
from pathlib import Path

from testkit.rig import FilePool, PoolEngine, Rig
from tests.e2e.release import fixed_models
from tests.e2e.release.package import FIRST, package_folders, released_package
from tests.release import recorded
from vllm_kvpool.cli.engines.servers import connector

POOLS = Path(__file__).with_name("pools")
TRAINING = "gqa with training files"
# Each engine's model, its tokens in a block, and its other flags.
ENGINES = {
    "gqa": ("gqa", 32, []),
    "mla": ("mla", 16, []),
    "sliding": ("sliding", 32, ["--max-num-batched-tokens=32", "--max-num-seqs=4"]),
    "recurrent": (
        "recurrent",
        32,
        ["--enable-prefix-caching", "--max-num-batched-tokens=32", "--max-num-seqs=4"],
    ),
    "lora": ("gqa", 32, ["--enable-lora"]),
    TRAINING: ("gqa", 32, []),
}
REQUESTS = {"plain": {}, "salted": {"cache_salt": "tenant"}}
EXPIRING = {"vllm_xargs": {"kvpool_ttl_s": 10 * 365 * 24 * 3600}}  # the longest there is


def read(release):
    """For each engine of a release: its fingerprint, its requests, and the keys of one more."""
    return json.loads((POOLS / f"{release}.json").read_text())


def releases():
    return sorted(path.stem for path in POOLS.glob("*.json"))


def unpack(release, name, folder):
    with tarfile.open(POOLS / f"{release}.tar.xz") as archive:
        own = [member for member in archive if Path(member.name).parts[0] == name]
        archive.extractall(folder, own, filter="data")
    return FilePool(folder / name)


def start(rig, name, pool, env=(), **options):
    kind, block, flags = ENGINES[name]
    model = fixed_models.narrow(kind, rig.path("model"))
    if name == TRAINING:
        for file in ("optimizer.pt", "rng_state.pth", "training_args.bin"):
            (model / file).write_text(file)
    if name == "lora":
        flags = [*flags, f"--lora-modules=tuned={fixed_models.narrow_adapter(rig.path('lora'))}"]
    engine = PoolEngine(
        model,
        *(f"--block-size={block}", "--kv-cache-memory-bytes=33554432", *flags),
        log=rig.path("engine.log"),
        kv=connector(**pool.options, discard_partial_chunks=False, **options),
        # With AVX512-BF16, vLLM sets a dtype that is in the fingerprint.
        env={"VLLM_SERVER_DEV_MODE": "1", "HIDE_AVX512_BF16": "1", **dict(env)},
    )
    rig.enter_context(engine).wait()
    if name == "lora":
        engine.model = "tuned"
    return engine


def prompt(name, first):
    """Two blocks, so longer than the sliding window, and a tail."""
    return list(range(first, first + 2 * ENGINES[name][1] + 5))


def keys_of_a_new_prompt(engine, name, pool):
    engine.settle()
    before = set(pool.keys())
    engine.complete(prompt(name, 1000))
    engine.settle()
    return set(pool.keys()) - before


def _fill(rig, release, name, archived):
    pool, package = rig.pool(), released_package(release)
    engine = start(rig, name, pool, {"PYTHONPATH": str(package)})
    requests, answers = REQUESTS | ({} if release == FIRST else {"expiring": EXPIRING}), {}
    for number, (label, fields) in enumerate(requests.items(), 1):
        tokens = prompt(name, 100 * number)
        cold = engine.complete(tokens, **fields)
        engine.forget()
        hit = engine.complete(tokens, **fields).cached_tokens
        assert cold.cached_tokens == 0 and hit >= 2 * ENGINES[name][1]
        answers[label] = {"first": tokens[0], "fields": fields, "hit": hit}
        answers[label] |= {"tokens": cold.tokens, "logprobs": cold.logprobs}
    assert package_folders(engine) == {package}
    engine.settle()
    shutil.copytree(pool.folder, archived / name, symlinks=True)
    new_keys = recorded.describe_keys(keys_of_a_new_prompt(engine, name, pool))
    return recorded.logged_fingerprint(engine.output()) | {"requests": answers, "new": new_keys}


def _anonymous(member):
    return member.replace(uid=0, gid=0, uname="", gname="", deep=False)


def main(release, *names):
    """With names of `ENGINES`, only those."""
    facts = {}
    with tempfile.TemporaryDirectory() as work, tempfile.TemporaryDirectory() as archived:
        for name in names or ENGINES:
            with Rig(tempfile.mkdtemp(dir=work)) as rig:
                facts[name] = _fill(rig, release, name, Path(archived))
        POOLS.mkdir(exist_ok=True)
        with tarfile.open(POOLS / f"{release}.tar.xz", "x:xz") as archive:
            for name in facts:
                archive.add(Path(archived, name), name, filter=_anonymous)
    (POOLS / f"{release}.json").write_text(json.dumps(facts, indent=1) + "\n")


if __name__ == "__main__":
    main(*sys.argv[1:])
