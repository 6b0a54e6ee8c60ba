"""The tutorial's Redis backend and its tests, on a real server."""

import pytest

from testkit.commands import kvpool, pool
from testkit.servers import RedisServer
from testkit.stores import own_store

own_store.load("kvpool_redis")
TestRedis = own_store.load("test_redis").TestRedis


@pytest.fixture(scope="module", autouse=True)
def server(tmp_path_factory):
    with (
        RedisServer(tmp_path_factory.mktemp("redis")) as server,
        pytest.MonkeyPatch.context() as patch,
    ):
        patch.setenv("REDIS_URL", server.url)
        yield server


def test_the_tutorials_package_installs_and_is_found_by_name(server, tmp_path):
    env = own_store.install(tmp_path)
    done = kvpool("doctor", *pool(backend="redis", redis_url=server.url), env=env)
    assert done.returncode == 0, done.stdout + done.stderr
    assert f"connected to redis at 127.0.0.1:{server.port}" in done.stdout
