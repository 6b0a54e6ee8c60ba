import pytest

pytest.register_assert_rewrite("testkit.rig", "tests.e2e.support.pages", "tests.e2e.support.routes")

from testkit import models  # noqa: E402
from testkit.rig import Rig  # noqa: E402


@pytest.fixture
def rig(tmp_path):
    with Rig(tmp_path) as rig:
        yield rig


@pytest.fixture(scope="class")
def class_rig(tmp_path_factory):
    with Rig(tmp_path_factory.mktemp("engines")) as rig:
        yield rig


@pytest.fixture(scope="module")
def gqa(tmp_path_factory):
    """The GQA model on an engine with no connector. It ends with the file, to leave room."""
    with Rig(tmp_path_factory.mktemp("gqa")) as rig:
        yield rig.plain(models.model("gqa"))


@pytest.fixture(scope="class")
def plain_and_pool(request, tmp_path_factory, gqa):
    """For a class that is parametrized with a kind of attention and a backend."""
    kind, backend = request.param
    with Rig(tmp_path_factory.mktemp(f"{kind}-{backend}")) as rig:
        plain = gqa if kind == "gqa" else rig.plain(models.model(kind))
        yield rig, plain, rig.pool(backend)
