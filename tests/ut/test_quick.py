"""The guard in conftest.py stops what would make the unit tests slow."""

import subprocess

import pytest

from testkit.hosts.selected import NEWEST, vllm_source
from testkit.servers import RedisServer


def refused(what):
    return pytest.raises(pytest.fail.Exception, match=f"a unit test may not {what}")


def test_a_compiler_is_refused():
    with refused("start a process"):
        subprocess.run(["c++", "--version"])


def test_a_server_is_refused_although_another_thread_starts_it(tmp_path):
    with refused("start a process"), RedisServer(tmp_path):
        pass


def test_a_call_to_a_server_is_refused(tmp_path):
    with refused("call a server"):
        RedisServer(tmp_path).ready()


def test_a_hosts_source_is_refused():
    with refused("read a host's files"):
        vllm_source(NEWEST, "__init__.py")
