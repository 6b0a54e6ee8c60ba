"""`kvpool --config` reads the file of `vllm serve --config`, and finds the pool that vLLM finds."""

import json

import pytest
from vllm.utils.argparse_utils import FlexibleArgumentParser

from testkit import commands
from vllm_kvpool.cli import _config_file
from vllm_kvpool.cli.main import main

NESTED = """\
model: some/model
port: 8000
kv-transfer-config:
  kv_connector: AscendStoreConnector
  kv_role: kv_both
  kv_connector_extra_config:
    fs_storage_path: FOLDER
"""
FORMS = {
    "nested": NESTED,
    "underscores": NESTED.replace("kv-transfer-config", "kv_transfer_config"),
    "text": """\
kv-transfer-config: >
  {"kv_connector": "AscendStoreConnector", "kv_role": "kv_both",
   "kv_connector_extra_config": {"fs_storage_path": "FOLDER"}}
""",
    "dotted": """\
kv-transfer-config.kv_connector: AscendStoreConnector
kv-transfer-config: {kv_connector: NixlConnector, kv_port: 1}
kv_transfer_config.kv_role: [kv_both]
kv-transfer-config.kv_connector_extra_config: {fs_storage_path: FOLDER, backend: []}
kv-transfer-config.kv_connector_extra_config.backend+: file
kv-transfer-config.kv_connector_extra_config.fs_capacity: 1.5g
kv-transfer-config.kv_connector_extra_config.staging_size: 64M
kv-transfer-config.kv_connector_extra_config.ttl_s: "060"
kv-transfer-config.kv_connector_extra_config.discard_partial_chunks: false
kv-transfer-config.kv_connector_extra_config.save_decode_cache: "false"
""",
    "MultiConnector": """\
kv-transfer-config:
  kv_connector: MultiConnector
  kv_role: &role kv_producer
  kv_connector_extra_config:
    connectors:
      - {kv_connector: NixlConnector, kv_role: *role}
      - kv_connector: AscendStoreConnector
        kv_role: *role
        kv_connector_extra_config: {fs_storage_path: FOLDER}
""",
}


@pytest.fixture
def write(tmp_path):
    commands.fill(tmp_path / "pool", 3)

    def write(text, encoding="utf-8"):
        path = tmp_path / "engine.yaml"
        path.write_text(text.replace("FOLDER", str(tmp_path / "pool")), encoding)
        return str(path)

    return write


def num_objects(capsys, *arguments):
    assert main([*arguments, "--json"]) == 0
    (store,) = json.loads(capsys.readouterr().out)["stores"]
    return sum(row["objects"] for row in store["contents"])


@pytest.mark.parametrize("form", FORMS)
def test_each_form_gives_what_vllms_parser_gives(write, capsys, form):
    path, parser = write(FORMS[form]), FlexibleArgumentParser()
    for flag in ("--model", "--port", "--kv-transfer-config"):
        parser.add_argument(flag)
    theirs = parser.parse_args(["--config", path]).kv_transfer_config
    assert json.loads(_config_file.read(path, "")["kv_transfer_config"]) == json.loads(theirs)
    assert num_objects(capsys, "--config", path, "stats") == 3


def test_the_flag_goes_before_or_after_the_command_and_gives_way_to_json(write, capsys, tmp_path):
    path = write(NESTED.replace("\n", "\r\n"), "utf-16")
    commands.fill(tmp_path / "other", 1)
    other = commands.pool(fs_storage_path=tmp_path / "other")
    assert num_objects(capsys, f"--config={path}", "stats") == 3
    assert num_objects(capsys, "stats", "--config", path) == 3
    assert num_objects(capsys, "stats", *other, "--config", path) == 1
    assert num_objects(capsys, "--config", write("port: 1"), "stats", *other) == 1


@pytest.mark.parametrize(
    "command", ["doctor", "stats", "clear --all", "copy --to {}", "bench", "qualify m"]
)
def test_every_command_on_a_pool_reads_it(write, capsys, command):
    path = write(NESTED.replace("fs_storage_path", "fs_storage_pth"))
    assert main(["--config", path, *command.split()]) == 2
    assert "Did you mean 'fs_storage_path'?" in capsys.readouterr().err


@pytest.mark.parametrize(
    ("line", "feature"),
    [
        ("enable_fault_tolerance: true", "enable_fault_tolerance"),
        ("additional-config: {hamming_sparse: {enabled: true}}", "hamming_sparse"),
        ("attention-config.hisparse_config: {}", "hisparse_config"),
    ],
)
def test_doctor_also_reads_the_flags_that_make_an_engine_refuse(write, capsys, line, feature):
    assert main(["--config", write(NESTED + line), "doctor"]) == 2
    assert f"{feature} is not supported" in capsys.readouterr().err


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("", "must hold the engine's flags"),
        ("port: 8000", "has no kv-transfer-config"),
        (commands.pool()[1], "has no kv-transfer-config"),
        ("kv-transfer-config:\n\tkv_role: a", "line 2"),
        ("kv-transfer-config:\nkv_role: kv_both", "that vLLM cannot read"),
        ("kv-transfer-config.kv_connector_extra_config.zero_copy: true", "Write it as JSON"),
        ("kv-transfer-config: {kv_connector_extra_config: {namespace: 2026-01-01}}", "in quotes"),
        ("kv-transfer-config: &a {kv_role: *a}", "aliases"),
    ],
)
def test_a_bad_file_is_refused_and_never_means_the_default_pool(write, capsys, text, message):
    assert main(["--config", path := write(text), "clear", "--all", "--yes"]) == 2
    error = capsys.readouterr().err
    assert message in error and f"--config {path!r}" in error


def test_a_missing_file_and_a_command_with_no_pool_are_refused(write, capsys):
    assert main(["--config", "no.yaml", "stats"]) == main(["--config", write(NESTED), "demo"]) == 2
    missing, demo = capsys.readouterr().err.splitlines()
    assert "No such file" in missing and "takes none" in demo
