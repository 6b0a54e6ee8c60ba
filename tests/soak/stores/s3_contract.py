"""The whole contract suite on MinIO, with its lookup of 20,000 keys."""

import pytest

from testkit.s3 import Bucket, Minio
from vllm_kvpool.backends.contract import BackendContract


@pytest.fixture(scope="module")
def minio(tmp_path_factory):
    with Minio(tmp_path_factory.mktemp("minio")) as server:
        yield server


class TestS3(BackendContract):
    @pytest.fixture
    def backend(self, minio):
        return Bucket(minio).create().backend(120)
