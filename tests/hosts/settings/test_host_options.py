"""Each option and variable that a host's own connector reads is known here, and documented."""

import ast
import re
from pathlib import Path

import pytest

from testkit.hosts.selected import HOSTS
from tests.ut.settings.test_options import ALL_OPTIONS, ROOT
from vllm_kvpool.backends.mooncake.config import NO_EFFECT, MooncakeConfig
from vllm_kvpool.backends.yuanrong.config import KEYS as YUANRONG_KEYS

HOST_POOL = "vllm_ascend/distributed/kv_transfer/kv_pool/ascend_store"


def host_source(version):
    files = list((HOSTS / version / HOST_POOL).rglob("*.py"))
    return "\n".join(file.read_text() for file in files if "hisparse" not in file.parts)


@pytest.mark.parametrize("version", ["0.23.0", "0.35.0"])
def test_every_option_that_the_hosts_connector_reads_is_known(version):
    source = host_source(version)
    read = set(re.findall(r'\b_?(?:\w*extra_config|extra)(?:\.get\(|\(|\[)\s*"(\w+)"', source))
    read |= set(re.findall(r'"(\w+)" (?:not )?in [\w.]*extra(?:_config)?\b', source))
    read |= set(re.findall(r'"((?:prefill|decode)_\w?[tpc]p_size)"', source))
    read |= set(re.findall(r'^_[A-Z_]+ = "(layerwise_\w+)"', source, re.MULTILINE))
    assert len(read) >= 15
    assert read - ALL_OPTIONS <= {"connectors"}  # MultiConnector's own


@pytest.mark.parametrize("version", ["0.23.0", "0.35.0"])
def test_every_variable_that_the_hosts_connector_reads_is_documented(version):
    read = set(re.findall(r'(?:getenv\(|environ\.get\(|environ\[)\s*"(\w+)"', host_source(version)))
    assert len(read) >= 8
    assert read <= set(re.findall(r"`(\w+)`", (ROOT / "docs/options.md").read_text()))


@pytest.mark.parametrize(
    ("store", "known"),
    [
        ("mooncake", {*NO_EFFECT, *MooncakeConfig.model_fields}),
        ("yuanrong", set(YUANRONG_KEYS)),
    ],
)
def test_every_key_and_variable_of_both_hosts_is_known_and_documented(store, known):
    read = {"config.get": set(), "os.getenv": set()}
    hosts = [HOSTS / version for version in ("0.23.0", "0.35.0")]
    pattern = f"vllm_ascend/**/backend/{store}_backend.py"
    sources = [source for host in hosts for source in host.glob(pattern)]
    for source in sources:
        for node in ast.walk(ast.parse(source.read_text())):
            if isinstance(node, ast.Call) and ast.unparse(node.func) in read:
                read[ast.unparse(node.func)].add(node.args[0].value)
    hosts_keys = known - {"master_metrics_address"}  # which is the pool's own
    assert (
        len(sources) == 2 and read["config.get"] - {"store"} == hosts_keys
    )  # a part of other JSON
    page = (Path(__file__).parents[3] / "docs/stores.md").read_text()
    assert [name for name in known | read["os.getenv"] if f"`{name}`" not in page] == []
