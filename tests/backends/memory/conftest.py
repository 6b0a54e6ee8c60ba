import pytest

from testkit.servers import Arena


@pytest.fixture
def arena():
    with Arena("1MB") as arena:
        yield arena
