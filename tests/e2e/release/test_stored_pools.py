"""Real engines hit on the pools that each release filled, and write the keys that it wrote."""

import platform
import time
from types import SimpleNamespace

import pytest

from testkit.rig import Rig, assert_same
from tests.e2e.release import stored_pools
from tests.e2e.release.package import FIRST
from tests.release import recorded

pytestmark = pytest.mark.skipif(
    platform.machine() != "x86_64", reason="other CPUs' kernels order the bytes otherwise"
)
CASES = [(each, name) for each in stored_pools.releases() for name in stored_pools.read(each)]


@pytest.fixture(scope="module", params=CASES, ids=", ".join)
def case(request, tmp_path_factory):
    """An engine of the working tree, on the folder that an engine like it left."""
    release, name = request.param
    with Rig(tmp_path_factory.mktemp("stored")) as rig:
        pool = stored_pools.unpack(release, name, rig.path("pools"))
        engine, released = stored_pools.start(rig, name, pool), stored_pools.read(release)[name]
        yield SimpleNamespace(
            release=release, name=name, pool=pool, engine=engine, released=released
        )


def has_expired(key):
    _, has_expiry, expiry_ms = key.partition("-until-")
    return has_expiry and int(expiry_ms) < 1000 * time.time()


def test_each_stored_prompt_hits_and_gives_the_answer_that_the_release_computed(case):
    engine, keys = case.engine, set(case.pool.keys())
    assert case.released["requests"]
    assert not any(map(has_expired, keys)), "drop the request `expiring` from the release's JSON"
    for label, request in case.released["requests"].items():
        loaded_tokens = engine.counting("loaded_tokens")
        tokens = stored_pools.prompt(case.name, request["first"])
        answer = engine.complete(tokens, **request["fields"])
        engine.settle()
        assert answer.cached_tokens == loaded_tokens() == request["hit"], label
        assert_same(answer, SimpleNamespace(**request))
    if case.name in ("gqa", "mla", "lora"):  # others save what a window or a state has left out
        assert set(case.pool.keys()) == keys


def test_a_new_prompt_is_saved_under_the_released_fingerprint_and_keys(case):
    released = case.released
    if (case.release, case.name) == (FIRST, stored_pools.TRAINING):
        released = stored_pools.read(FIRST)["gqa"]  # training files no longer count as weights
    keys = stored_pools.keys_of_a_new_prompt(case.engine, case.name, case.pool)
    logged = recorded.logged_fingerprint(case.engine.output())
    assert logged["parts"] == released["parts"]
    assert (logged["fingerprint"], keys) == (released["fingerprint"], released["new"])
