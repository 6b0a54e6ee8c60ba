"""The check in the API server, on the routes as each release of vllm-ascend has them."""

import pytest

from testkit import models
from testkit.ascend import checks
from testkit.hosts.selected import STABLE
from tests.e2e.support import routes


@pytest.mark.soak
def test_each_route_keeps_its_promises_and_refuses_deep_nesting(rig, release):
    pool, flags = rig.pool(), () if release == STABLE else ("--enable-scale-out",)
    engine = rig.engine(models.model("gqa"), pool, *flags)
    for route in routes.GENERATING:
        for depth in (100, 20_000):
            routes.assert_refuses_nesting(engine, route, "kv_transfer_params", depth)
        routes.assert_keeps_promises(engine, pool, route, checks.OTHER_STEPS, engine.forget)
