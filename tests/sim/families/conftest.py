import gc

import pytest

from testkit.sim.families.engine import FamilyWorld


@pytest.fixture(autouse=True)
def _collect_the_engines():
    """They are large, and so is what the host has imported, which no collection need walk again."""
    yield
    gc.collect()
    gc.freeze()


@pytest.fixture
def world():
    with FamilyWorld() as world:
        yield world
