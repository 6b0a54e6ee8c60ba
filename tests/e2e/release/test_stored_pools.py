"""Real engines hit on the pools that release 0.1.0 filled, and save them again in format 5."""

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
        engine = stored_pools.start(rig, name, pool, migrate_from="0.1.0")
        released = stored_pools.read(release)[name]
        yield SimpleNamespace(
            release=release, name=name, pool=pool, engine=engine, released=released
        )


def has_expired(key):
    _, has_expiry, expiry_ms = key.partition("-until-")
    return has_expiry and int(expiry_ms) < 1000 * time.time()


def assert_hits(case, label):
    engine, request = case.engine, case.released["requests"][label]
    loaded_tokens = engine.counting("loaded_tokens")
    answer = engine.complete(stored_pools.prompt(case.name, request["first"]), **request["fields"])
    engine.forget()
    assert answer.cached_tokens == loaded_tokens() == request["hit"], label
    assert_same(answer, SimpleNamespace(**request))


def test_each_stored_prompt_hits_with_the_releases_answer_and_then_so_do_its_copies(case):
    originals, labels = case.pool.files(), set(case.released["requests"])
    assert labels
    assert not any(has_expired(file.stem) for file in originals), "drop `expiring` from the JSON"
    for label in labels:
        assert_hits(case, label)
    # The first commit's keys do not say which objects have a salt, and those get no copy.
    only_read = {"salted"} if case.release == FIRST else set()
    copies = [file.stem for file in case.pool.files() if file not in originals]
    assert any("-" in key.split(":")[2] for key in copies) != bool(only_read)
    for file in originals:
        file.unlink()
    for label in labels - only_read:
        assert_hits(case, label)


def test_a_new_prompt_is_saved_in_format_5_and_looked_up_under_the_released_keys(case):
    keys = stored_pools.keys_of_a_new_prompt(case.engine, case.name, case.pool)
    log, released = case.engine.output(), case.released
    olders = recorded.logged_older_fingerprints(log)
    assert {name: released[name] for name in ("parts", "fingerprint")} in olders
    in_keys = released["new"]["first_key"].split(":")[2]  # with an adapter, it is another
    older_keys = [recorded.older_key(key, in_keys) for key in keys]
    assert recorded.describe_keys(older_keys) == released["new"]
    present = recorded.logged_fingerprint(log) | recorded.describe_keys(keys)
    recorded.assert_format_5(f"narrow CPU engines: {case.name}", present, olders[0])
