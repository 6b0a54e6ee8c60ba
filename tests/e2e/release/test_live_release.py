"""The first release, built from git history, fills folders with models of full width."""

import platform
from types import SimpleNamespace

import pytest

from testkit import engines, models
from testkit.rig import SMALL_CACHE, PoolEngine, Rig, assert_same
from tests.e2e.release.fixed_models import with_fixed_weights
from tests.e2e.release.package import package_folders, released_package
from tests.release import recorded
from vllm_kvpool.cli.engines.servers import connector, on_cpu

pytestmark = pytest.mark.soak

FLAGS = {
    "gqa": [],
    "mla": [],
    "sliding": ["--max-num-batched-tokens=256"],
    "recurrent": ["--enable-prefix-caching", "--max-num-batched-tokens=128"],
    "lora": ["--enable-lora"],
}
PROMPT_TOKENS = 3 * 128 + 9  # longer than the sliding window, and with a tail
# In float32 all x86 CPUs use one attention kernel. Other CPUs' kernels order the bytes otherwise.
HAS_RECORDED_BYTE_ORDER = on_cpu() and platform.machine() == "x86_64"
BYTE_ORDER_PARTS = ("kv_format", "layers")


def fixed_prompt(first):
    return list(range(first, first + PROMPT_TOKENS))


@pytest.fixture(scope="class", params=list(FLAGS))
def pair(request, tmp_path_factory):
    """An engine of the release and one of the working tree, on one folder."""
    kind = request.param
    with Rig(tmp_path_factory.mktemp(f"release-{kind}")) as rig:
        model = models.model("gqa" if kind == "lora" else kind)
        model = with_fixed_weights(model, rig.path("model"))
        flags, served_name = [SMALL_CACHE, *FLAGS[kind]], str(model)
        if kind == "lora":
            adapter = with_fixed_weights(models.adapter(1), rig.path("adapter"))
            flags.append(f"--lora-modules=tuned={adapter}")
            served_name = "tuned"
        pool = rig.pool()

        def start(package, **options):
            config = connector(**pool.options, discard_partial_chunks=False, **options)
            env = {"PYTHONPATH": str(package), "VLLM_SERVER_DEV_MODE": "1"}
            env["HIDE_AVX512_BF16"] = "1"  # with which vLLM sets a dtype that is in the fingerprint
            engine = PoolEngine(model, *flags, log=rig.path("engine.log"), kv=config, env=env)
            engine.model = served_name
            return rig.enter_context(engine)

        packages = released_package(), engines.CHECKOUT.resolve()
        released, current = start(packages[0]), start(packages[1], migrate_from="0.1.0")
        for engine, package in zip((released, current), packages, strict=True):
            engine.wait()
            engine.complete([models.FIRST_WORD], 1)  # too short to save; logs the fingerprint
            assert package_folders(engine) == {package}
        yield SimpleNamespace(kind=kind, released=released, current=current, pool=pool)


class TestAgainstTheRelease:
    def test_a_folder_that_the_release_filled_gives_a_hit_and_the_same_answer(self, pair):
        tokens = fixed_prompt(100)
        computed = pair.released.complete(tokens)
        pair.released.forget()
        released_hit = pair.released.complete(tokens).cached_tokens
        assert computed.cached_tokens == 0
        assert released_hit >= 256

        loaded = pair.current.complete(tokens)
        pair.current.settle()
        assert loaded.cached_tokens == pair.current.count("loaded_tokens") == released_hit
        assert_same(loaded, computed)

    def test_what_the_release_stored_for_a_salt_hits_and_is_not_saved_again(self, pair):
        tokens = fixed_prompt(300)
        computed = pair.released.complete(tokens, cache_salt="tenant")
        pair.released.settle()
        keys = set(pair.pool.keys())
        loaded = pair.current.complete(tokens, cache_salt="tenant")
        pair.current.settle()
        assert loaded.cached_tokens >= 256
        assert_same(loaded, computed)
        if pair.kind in ("gqa", "mla"):  # the others save what a window or a state has left out
            assert set(pair.pool.keys()) == keys

    @pytest.mark.skipif(not on_cpu(), reason="recorded from the CPU engine")
    def test_each_part_of_the_fingerprint_is_as_released(self, pair):
        (found,) = recorded.logged_older_fingerprints(pair.current.output())
        if not HAS_RECORDED_BYTE_ORDER:
            parts = recorded.read("cpu_engines")[pair.kind]["parts"]
            found = {"parts": found["parts"] | {name: parts[name] for name in BYTE_ORDER_PARTS}}
        recorded.assert_unchanged("cpu_engines", pair.kind, found)

    @pytest.mark.skipif(not HAS_RECORDED_BYTE_ORDER, reason="keys cover the CPU's byte order")
    def test_a_prompt_is_cut_into_the_released_objects(self, pair):
        before = set(pair.pool.keys())
        pair.current.complete(fixed_prompt(1000))
        pair.current.settle()
        released = recorded.read("cpu_engines")[pair.kind]["first_key"].split(":")[2]
        keys = [recorded.older_key(key, released) for key in set(pair.pool.keys()) - before]
        recorded.assert_unchanged("cpu_engines", pair.kind, recorded.describe_keys(keys))
