import pytest

from vllm_kvpool.backends.base import Context
from vllm_kvpool.backends.contract import BackendContract
from vllm_kvpool.backends.file import FileBackend


class TestFileContract(BackendContract):
    @pytest.fixture
    def backend(self, tmp_path):
        return FileBackend(Context(options={"fs_storage_path": str(tmp_path / "pool")}))
