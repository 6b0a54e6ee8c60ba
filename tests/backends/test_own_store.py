"""The tutorial's Redis backend, installed as a user would, on a real server."""

import json
import os
import subprocess
import sys

import pytest

from testkit.servers import RedisServer
from testkit.stores import own_store

pytestmark = pytest.mark.slow  # each test needs a real store


def test_the_tutorials_package_passes_the_contract_and_is_found_by_name(tmp_path):
    env = os.environ | own_store.install(tmp_path)
    (tmp_path / "source/test_redis.py").rename(tmp_path / "test_redis.py")  # away from the source

    def run(*arguments):
        command = [sys.executable, "-m", *arguments]
        done = subprocess.run(command, cwd=tmp_path, env=env, capture_output=True, text=True)
        assert done.returncode == 0, done.stdout + done.stderr
        return done.stdout

    with RedisServer(tmp_path) as server:
        env |= {"REDIS_URL": server.url, "PYTEST_DISABLE_PLUGIN_AUTOLOAD": "1"}
        assert " passed" in run("pytest", "test_redis.py")
        pool = {
            "kv_connector": "AscendStoreConnector",
            "kv_role": "kv_both",
            "kv_connector_extra_config": {"backend": "redis", "redis_url": server.url},
        }
        report = run("vllm_kvpool.cli.main", "doctor", "--kv-transfer-config", json.dumps(pool))
    assert f"connected to redis at 127.0.0.1:{server.port}" in report
