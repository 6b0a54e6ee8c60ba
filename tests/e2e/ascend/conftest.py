import pytest

pytest.register_assert_rewrite("testkit.ascend.checks")

from testkit.ascend.checks import RUNNERS  # noqa: E402
from testkit.ascend.engine import AscendRig  # noqa: E402
from testkit.hosts.selected import SELECTED  # noqa: E402


@pytest.fixture(scope="session", params=[name for name in SELECTED if name in RUNNERS])
def release(request):
    return request.param


@pytest.fixture
def rig(tmp_path, release):
    with AscendRig(tmp_path, release) as rig:
        yield rig
