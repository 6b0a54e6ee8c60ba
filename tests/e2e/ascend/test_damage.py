"""Damage on the default path of Mooncake's `ascend` protocol, under vllm-ascend's own worker."""

import mooncake.store
import pytest

from testkit import models
from testkit.ascend import checks
from testkit.ascend.checks import LENGTH, assert_same, compute, load
from testkit.ascend.engine import STEP_TOKENS
from testkit.rig import prompt
from vllm_kvpool.format.header import HEADER_BYTES

pytestmark = pytest.mark.soak


def test_an_object_with_the_kv_of_another_is_recomputed_and_then_hits_again(rig, monkeypatch):
    pool, tokens = rig.pool("mooncake", client_ttl=30, protocol="ascend"), prompt(LENGTH)
    engine = rig.engine(models.model("gqa"), pool)
    cold = compute(engine, tokens)
    engine.forget()

    monkeypatch.setenv("MC_TCP_BIND_ADDRESS", pool.master.host)
    client = mooncake.store.MooncakeDistributedStore()
    rig.callback(client.close)
    assert not client.setup(
        pool.master.host, "P2PHANDSHAKE", 0, 16 << 20, "tcp", "", pool.master.address
    )
    key, other = pool.keys()
    own, others = client.get(key), client.get(other)
    kv = slice(HEADER_BYTES, -64)
    assert client.batch_remove([key], True) == [0]
    assert not client.put(key, own[: kv.start] + others[kv] + own[kv.stop :])

    assert_same(engine.complete(tokens, 4), cold, checks.OTHER_STEPS)
    engine.settle()
    assert (engine.count("checksum_failures"), engine.count("failed_loads")) == (1, 1)
    engine.forget()
    assert_same(load(engine, tokens, STEP_TOKENS), cold, checks.OTHER_STEPS)
    assert "of device memory a rank" in engine.output()
    checks.assert_the_host_ran(engine)
