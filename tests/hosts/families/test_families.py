"""Runs the checks of each family's caches on the mock NPU, in one process on their host."""

import pytest

from testkit.families import HOST
from testkit.hosts import launch


@pytest.mark.slow
def test_each_family_moves_its_pages_and_nothing_else(tmp_path):
    pytest_on_checks = ["-m", "pytest", "--override-ini=testpaths=tests/hosts/families/checks"]
    flags = ["-q", "--tb=short", "-p", "no:cacheprovider", f"--basetemp={tmp_path}/inner"]
    result = launch.run(HOST, *pytest_on_checks, *flags, capture_output=True)
    if result.returncode:
        pytest.fail(result.stdout + result.stderr, pytrace=False)
