import pytest


@pytest.fixture(autouse=True)
def _patience(monkeypatch):
    for name in ("ASCEND_CONNECT_TIMEOUT", "ASCEND_TRANSFER_TIMEOUT"):
        monkeypatch.setenv(name, "60000")
