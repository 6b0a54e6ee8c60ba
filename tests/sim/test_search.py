"""Short runs of what `make soak` runs long."""

from testkit.sim.engine import host
from testkit.sim.model import SHAPES
from testkit.sim.search.explore import explore
from testkit.sim.search.growth import growth_per_request


def test_random_schedules_keep_every_invariant():
    seen = explore(130, seed=host.MINOR)
    wanted = [f"loads, {shape}" for shape in SHAPES]
    wanted += ["preemptions", "aborted", "failed_loads", "checksum_failures", "loaded by the peer"]
    wanted += ["dropped_saves|held_cap", "dropped_saves|store", "handoff_wait_seconds|complete"]
    wanted += ["bursts", "slow stores", "engines, default"]
    assert [name for name in wanted if not seen[name]] == []


def test_memory_is_flat():
    assert growth_per_request(1000) < 0.25
