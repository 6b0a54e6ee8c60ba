import gc

import pytest


@pytest.fixture(scope="module", autouse=True)
def _spare_the_collector():
    gc.freeze()  # or each full collection walks all of vLLM
    yield
    gc.unfreeze()


@pytest.fixture(autouse=True)
def _patience(monkeypatch):
    for name in ("ASCEND_CONNECT_TIMEOUT", "ASCEND_TRANSFER_TIMEOUT"):
        monkeypatch.setenv(name, "60000")
