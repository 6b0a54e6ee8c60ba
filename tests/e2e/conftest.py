import pytest

pytest.register_assert_rewrite("testkit.rig", "tests.e2e.support.pages")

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


@pytest.fixture(scope="session")
def gqa(tmp_path_factory):
    """The GQA model on an engine with no connector."""
    with Rig(tmp_path_factory.mktemp("gqa")) as rig:
        yield rig.plain(models.model("gqa"))


@pytest.fixture(
    scope="class",
    params=[
        *((kind, backend) for kind in ("gqa", "mla") for backend in ("file", "mooncake")),
        ("gqa", "memory"),
    ],
    ids="-".join,
)
def plain_and_pool(request, tmp_path_factory, gqa):
    """Each kind of attention with each of the main backends."""
    kind, backend = request.param
    with Rig(tmp_path_factory.mktemp(f"{kind}-{backend}")) as rig:
        plain = gqa if kind == "gqa" else rig.plain(models.model(kind))
        yield rig, plain, rig.pool(backend)
