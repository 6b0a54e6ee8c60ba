"""The plugin's own setting. tests/hosts/plugin has its discovery."""

import pytest

from vllm_kvpool import plugin
from vllm_kvpool.errors import ConfigError


def test_a_malformed_variable_is_named(monkeypatch):
    monkeypatch.setenv("KVPOOL_USE_HOST_CONNECTOR", "maybe")
    with pytest.raises(ConfigError, match="KVPOOL_USE_HOST_CONNECTOR='maybe'"):
        plugin.claimed_names()
