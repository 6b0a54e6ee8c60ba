"""To run some scenarios alone: `python -m tests.sim.soak --version 0.23.0 -k decoder`."""

import pytest

from tests.sim import versions


@pytest.mark.parametrize("version", versions.VERSIONS)
def test_scenarios_and_random_schedules_hold_on_vllm(version, tmp_path):
    pytest_ = [
        "-m",
        "pytest",
        "-qx",
        "--tb=short",
        "-p",
        "no:cacheprovider",
        f"--basetemp={tmp_path}/inner",
    ]
    result = versions.run(version, *pytest_, "tests/sim/scenarios.py", capture_output=True)
    if result.returncode:
        pytest.fail(result.stdout + result.stderr, pytrace=False)
