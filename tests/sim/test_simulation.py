"""All scenarios on each host of CI. To run some alone: `make sim HOST=... ARGS="-k decoder"`."""

import pytest

from testkit import families
from testkit.hosts import launch


@pytest.mark.slow
@pytest.mark.timeout(1200)  # each is a whole suite, whose tests have their own limits
@pytest.mark.parametrize(
    ("host", "folder"),
    [*((host, "scenarios") for host in launch.IN_CI), (families.HOST, "families")],
)
def test_scenarios_and_random_schedules_hold(host, folder, tmp_path):
    flags = ["-q", "--tb=short", "-p", "no:cacheprovider", f"--basetemp={tmp_path}/inner"]
    result = launch.run_scenarios(host, f"tests/sim/{folder}", *flags, capture_output=True)
    if result.returncode:
        output = result.stdout + result.stderr
        pytest.fail(f"{output}\nExit status: {result.returncode}", pytrace=False)
