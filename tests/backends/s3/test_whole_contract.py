"""The whole contract suite on MinIO, with its lookup of 20,000 keys."""

import pytest

from testkit.s3 import Bucket
from vllm_kvpool.backends.contract import BackendContract

pytestmark = pytest.mark.soak


class TestS3(BackendContract):
    @pytest.fixture
    def backend(self, minio):
        return Bucket(minio).create().backend(120)
