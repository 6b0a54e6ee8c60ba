import gc
import os

import pytest

# These boot a host or patch vLLM for good, so they run only where the command line names them.
collect_ignore = ["sim", "hosts/families", "hosts/sparse"]

SETTINGS = ("MOONCAKE_", "MMC_", "YR_", "DS_", "AWS_", "KVPOOL_", "PYTHONHASHSEED")
TIMEOUTS = ("ASCEND_CONNECT_TIMEOUT", "ASCEND_TRANSFER_TIMEOUT")

# Collecting imports vLLM, whose many objects the garbage collector need never walk.
gc.disable()


def pytest_collection_finish():
    gc.freeze()
    gc.enable()


def pytest_unconfigure():
    gc.unfreeze()  # or extensions report leaks at exit


@pytest.fixture(scope="session", autouse=True)
def _own_environment(tmp_path_factory):
    """No test reads the developer's pool settings or writes to their default pool."""
    cache = os.environ.get("XDG_CACHE_HOME") or os.path.expanduser("~/.cache")
    with pytest.MonkeyPatch.context() as patch:
        for name in list(os.environ):
            if name.startswith(SETTINGS + TIMEOUTS):
                patch.delenv(name)
        # Models and vLLM's own caches stay where they are.
        patch.setenv("HF_HOME", os.environ.get("HF_HOME", f"{cache}/huggingface"))
        patch.setenv("VLLM_CACHE_ROOT", os.environ.get("VLLM_CACHE_ROOT", f"{cache}/vllm"))
        patch.setenv("XDG_CACHE_HOME", str(tmp_path_factory.mktemp("cache")))
        yield
