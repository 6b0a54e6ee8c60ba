"""Runs the checks of sparse decoding on each release's own attention classes and runners."""

import pytest

from testkit.hosts import launch
from testkit.hosts.selected import each_release


@pytest.mark.slow
@each_release
def test_sparse_decoding_on_the_hosts_classes(release, tmp_path):
    pytest_on_checks = ["-m", "pytest", "--override-ini=testpaths=tests/hosts/sparse/checks"]
    flags = ["-q", "--tb=short", "-p", "no:cacheprovider", f"--basetemp={tmp_path}/inner"]
    result = launch.run(release, *pytest_on_checks, *flags, capture_output=True)
    if result.returncode:
        pytest.fail(result.stdout + result.stderr, pytrace=False)
