from contextlib import ExitStack

import pytest

from testkit.stores.retention import Pool


@pytest.fixture
def new_pool(tmp_path):
    """Of `CAPACITY_BYTES` in each of these stores."""
    with ExitStack() as stack:
        yield lambda *names: stack.enter_context(Pool.on(names, tmp_path))


@pytest.fixture(params=["file", "memory", "memory file"])
def pool(request, new_pool):
    return new_pool(*request.param.split())
