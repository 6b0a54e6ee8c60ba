"""UCM's settings give the engine that the pool's own options give."""

import dataclasses
import json
import os
import re
from pathlib import Path
from unittest import mock

import pytest
import yaml
from hypothesis import given, settings
from hypothesis import strategies as st

from vllm_kvpool import backends, plugin
from vllm_kvpool.backends.memory import shared_file
from vllm_kvpool.cli.main import main
from vllm_kvpool.errors import ConfigError
from vllm_kvpool.settings import reading, ucm
from vllm_kvpool.settings.sparse import SparseDecode
from vllm_kvpool.settings.ucm import methods, servers, top_level
from vllm_kvpool.settings.ucm import store as stores

ROOT = Path(__file__).parents[3]
YAML = """\
# As UCM's guides write it.
ucm_connectors:
  - ucm_connector_name: "UcmPipelineStore"
    ucm_connector_config:
      store_pipeline: "Cache|Posix"
      storage_backends: "/mnt/données"
      io_direct: false
      posix_capacity_gb: 1024
      timeout_ms: 30000
enable_event_sync: true
use_layerwise: true
ucm_sparse_config:
  GSAOnDevice:
"""
# The keys and values of the samples in UCM's guides, from release 0.5 to 0.9.
DEFAULTS = {"enable_event_sync": True, "use_layerwise": True, "enable_record_traces": False}
DEFAULTS |= {"use_lite": False, "persist_token_threshold": 0, "enable_metrics": True}
DEFAULTS |= {"enable_reshape_cache_event_sync": False, "load_tokens_threshold": "0"}
FOLDER = {"store_pipeline": "Cache|Posix", "storage_backends": "/mnt/ucm-cache"}
BOTH = ("memory", "file")
GUIDES = [
    (FOLDER | {"io_direct": False, "use_gdr": False, "store_health": {"enabled": True}}, BOTH),
    (FOLDER | {"cache_buffer_capacity_gb": 4, "io_direct": False, "timeout_ms": 30000}, BOTH),
    (FOLDER | {"cache_buffer_capacity_gb": 64, "share_buffer_enable": False}, BOTH),
    (FOLDER | {"cache_sdma_direct": False, "cache_io_aggregation": False, "use_dpc": False}, BOTH),
    (FOLDER | {"cache_load_exclusive_buffer_number": 1024, "posix_io_engine": "psync"}, BOTH),
    (FOLDER | {"cache_load_backend_only": True}, ("file",)),
    (FOLDER | {"store_pipeline": "Cache|Ds3fs", "ior_depth": 1}, BOTH),
    ({"store_pipeline": "Cache|Empty", "cache_buffer_capacity_gb": 256}, ("memory",)),
]


@pytest.fixture(autouse=True)
def room(monkeypatch, tmp_path):
    """Sets the GiB that the host has for an arena."""

    def set_room(gibibytes):
        monkeypatch.setattr(shared_file, "_room_in_filesystem", lambda: int(gibibytes * 2**30))

    monkeypatch.setattr(shared_file, "SHARED_MEMORY", str(tmp_path))
    monkeypatch.setattr(shared_file, "room_in_memory", lambda *_: 1 << 50)
    set_room(1000)
    return set_room


def in_file(folder, text):
    (path := folder / "ucm.yaml").write_text(text if isinstance(text, str) else yaml.dump(text))
    return {"UCM_CONFIG_FILE": str(path)}


def pipeline(stages="Cache|Posix", **fields):
    return store("UcmPipelineStore", store_pipeline=stages, posix_capacity_gb=2, **fields)


def store(name="UcmNfsStore", **fields):
    given = {"storage_backends": "/mnt/nfs"} | fields
    return {"ucm_connector_name": name, "ucm_connector_config": given}


def parse(extra):
    return reading.parse(extra, connector="FileStoreConnector")


@pytest.mark.parametrize(
    "extra",
    [
        store(posix_capacity_gb=2),
        store(storage_capacity=2 << 30, transferStreamNumber=32, use_direct=False),
        store("UcmPcStore", storageCapacity="2147483648", storage_backends="/mnt/nfs:"),
        store("UcmPipelineStore", store_pipeline="Posix", posix_capacity_gb="2")
        | {"ucm_sparse_config": {}},
        pipeline(cache_buffer_capacity_gb=8) | {"backend": "file"},
        {"ucm_connectors": [store(posix_capacity_gb=2.0, posix_io_engine="aio", timeout_ms=None)]},
        store(posix_capacity_gb=0) | {"fs_capacity": 2 << 30},
    ],
)
def test_each_form_of_a_folder_store_is_the_file_backend(extra):
    own = {"backend": "file", "fs_storage_path": "/mnt/nfs", "fs_capacity": 2 << 30}
    assert parse(extra) == parse(own)


@pytest.mark.parametrize(("config", "tiers"), GUIDES)
def test_the_samples_of_ucms_guides_load_and_save(tmp_path, config, tiers):
    entry = {"ucm_connector_name": "UcmPipelineStore", "ucm_connector_config": config}
    parsed = parse(in_file(tmp_path, {"ucm_connectors": [entry]} | DEFAULTS))
    assert (parsed.backends, parsed.loads, parsed.saves) == (tiers, True, True)
    assert not [warning for warning in parsed.warnings if "no effect" in warning]


@pytest.mark.parametrize(
    "extra",
    [
        pipeline("Cache|Empty", cache_buffer_capacity_gb=8),
        pipeline("Cache", cache_buffer_capacity_gb=64) | {"memory_capacity": 8 << 30},
        store("UcmDramStore", max_cache_size=8 << 30, kv_block_size=262144),
    ],
)
def test_a_dram_stage_is_the_memory_backend(extra):
    own = {"backend": "memory", "memory_name": "ucm", "memory_capacity": 8 << 30}
    assert (parse(extra).backends, parse(extra).options) == (("memory",), own)


def test_engines_with_different_folders_have_different_arenas():
    folders = ("/a", "/a/", "/b")
    a, same, b = (parse(pipeline(storage_backends=each)).options["memory_name"] for each in folders)
    assert a == same != b


def test_a_host_with_less_room_gets_a_smaller_arena_or_none_and_is_told(room):
    tiers = pipeline("Cache|Posix", cache_buffer_capacity_gb=64)
    alone = pipeline("Cache|Empty", cache_buffer_capacity_gb=64)
    room(1)
    for parsed in (parse(tiers), parse(alone)):
        assert (parsed.backends[0], "memory_capacity" in parsed.options) == ("memory", False)
        assert re.search("smaller than the 64 GiB.*--shm-size", *parsed.warnings)
    room(0.05)
    assert parse(tiers).backends == ("file",)
    assert re.search("no cache in DRAM.*--shm-size", *parse(tiers).warnings)
    with pytest.raises(ConfigError, match=r"DRAM cannot be made.*--shm-size"):
        parse(alone)


def test_a_name_for_the_arena_stops_no_host_that_has_no_room(room):
    room(0.05)
    parsed = parse({**pipeline("Cache|Posix"), "memory_name": "mine"})
    assert (parsed.backends, parsed.absent_arena) == (("file",), "mine")


def test_a_killed_engines_files_stop_no_start(room, monkeypatch):
    monkeypatch.setattr(shared_file, "_blame_leftovers", mock.Mock(side_effect=OSError("files")))
    room(0.05)
    assert parse(pipeline("Cache|Empty", cache_buffer_capacity_gb=4)).backends == ("memory",)


def test_clear_tells_of_the_arenas_that_its_own_host_has_no_room_for(room, tmp_path, capsys):
    room(0.05)
    extra = pipeline("Cache|Posix", storage_backends=str(tmp_path))
    config = {"kv_connector": "UCMConnector", "kv_role": "kv_both"}
    config["kv_connector_extra_config"] = extra
    main(["clear", "--all", "--yes", "--kv-transfer-config", json.dumps(config)])
    assert "Run this command on each host" in "".join(capsys.readouterr())


def test_an_arena_that_has_taken_the_hosts_room_is_still_used(room):
    extra = pipeline(cache_buffer_capacity_gb=1 / 1024)
    before = parse(extra)
    arena = shared_file.SharedFile(before.options["memory_name"])
    Path(arena.path).write_bytes(os.urandom(4 << 20))
    room(0)
    assert parse(extra) == before


@pytest.mark.parametrize(
    ("given", "words"),
    [
        ({"persist_token_threshold": 256}, "ucm.yaml: persist_token_threshold=256 has no effect"),
        ({"load_tokens_threshold": 2048}, "load_tokens_threshold=2048 has no effect"),
        ({"enable_record_traces": True}, '"trace_path"'),
        ({"timeout_ms": 30000}, "belongs in ucm_connector_config"),
        ({"use_next_years_switch": "secret"}, r"'use_next_years_switch' in .*ucm.yaml is unknown"),
        (
            pipeline(cache_next_year="secret"),
            "'cache_next_year' in ucm_connector_config is unknown",
        ),
        (pipeline("Cache|Compress|Posix", compress_ratio=16), "not compressed"),
        (pipeline("Empty", cache_buffer_capacity_gb=8), "keeps nothing"),
    ],
)
def test_what_is_asked_for_and_not_done_gets_a_warning(tmp_path, given, words):
    parsed = parse(in_file(tmp_path, given))
    (warning,) = parsed.warnings
    assert re.search(words, warning)
    assert "secret" not in f"{warning}{parsed.options}"


def test_a_store_that_its_role_leaves_idle_gets_a_warning():
    parsed = reading.parse(pipeline(), role="kv_consumer", nested=True)
    assert re.search("store is not used.*enable_lookup", *parsed.warnings)


def test_a_store_is_a_folder_even_where_mooncake_is_configured(monkeypatch):
    monkeypatch.setenv("MOONCAKE_CONFIG_PATH", "mooncake.json")
    assert reading.parse(store()).backends == ("file",)


def test_settings_with_no_effect_change_nothing():
    extra = dict.fromkeys(ucm.NO_EFFECT, "/a/file/that/does/not/exist") | {"hit_ratio": 0}
    assert dataclasses.replace(parse(extra), options={}, warnings=()) == parse({})


def test_a_missing_capacity_gets_a_warning():
    (warning,) = parse(store()).warnings
    assert "posix_capacity_gb" in warning


def test_the_empty_pipeline_opens_no_store():
    empty = store("UcmPipelineStore", store_pipeline="Empty") | {"sparse_decode": True}
    assert (parse(empty).is_idle, parse(empty).sparse_decode) == (True, SparseDecode())


@pytest.mark.parametrize("method", ["KvComp", "ESA"])
def test_the_five_sparse_settings_keep_their_meaning(method):
    five = {"init_window_sz": 3, "local_window_sz": 4, "min_blocks": 9}
    five |= {"sparse_ratio": 0.2, "retrieval_stride": 10}
    assert parse({"ucm_sparse_config": {method: five}}).sparse_decode == SparseDecode(
        first_blocks=3, last_blocks=4, min_blocks=9, keep_ratio=0.2, stride=10
    )
    assert parse({"ucm_sparse_config": {method: {}}}).sparse_decode == SparseDecode()


@pytest.mark.parametrize(
    ("encoding", "newline"), [("utf-8", "\n"), ("utf-8-sig", "\r\n"), ("utf-16", "\r\n")]
)
def test_the_yaml_file_replaces_ucms_inline_settings(tmp_path, encoding, newline):
    (path := tmp_path / "ucm.yaml").write_text(YAML, encoding, newline=newline)
    extra = store("UcmMooncakeStore") | {"UCM_CONFIG_FILE": str(path), "namespace": "ours"}
    parsed = parse(extra)
    assert (parsed.options["fs_storage_path"], parsed.namespace) == ("/mnt/données", "ours")
    assert (parsed.options["fs_capacity"], parsed.transfer_timeout_s) == (1 << 40, 30)
    assert (parsed.sparse_decode, reading.decodes_sparsely(extra)) == (SparseDecode(), True)
    (warning,) = parsed.warnings
    assert "GSAOnDevice runs as KvComp" in warning


@pytest.mark.parametrize(
    ("text", "words"),
    [
        (None, "cannot be read: No such file"),
        ("ucm_connectors:\n\t- a", "is not YAML: .*line 2"),
        ("- a list", "must hold UCM's settings"),
        ("", "must hold UCM's settings"),
        ("UCM_CONFIG_FILE: other.yaml", "must hold UCM's settings"),
        ("ucm_conectors: []", "Did you mean 'ucm_connectors'"),
        ("hit_ratio: 0.9", "ucm.yaml: hit_ratio=0.9 .*fake its hits"),
        ("use_lite: true", "ucm.yaml: use_lite=True .*keep no KV"),
        ("use_inference_duration_monitor: true", "keep no KV"),
        ("ttl: 60\nname_space: a", "'name_space' in .*ucm.yaml .*Did you mean 'namespace'"),
        ("ttl_s: soon", "ucm.yaml: ttl_s='soon'"),
        ("ucm_connector_config: {timeout_ms: 0}", "ucm.yaml: timeout_ms=0"),
        ("a: &a [*a]", "once its aliases are written out"),
        ("a: !!timestamp x", "is not YAML"),
        ("a: " + "[" * 2000, "is not YAML"),
        ("#" * 200_000, "larger than 131,072 bytes"),
        ("# caf\udce9\na: /mnt/caf\udce9", "invalid byte in line 2"),
    ],
    ids=lambda value: ascii(value)[:30],
)
def test_a_bad_yaml_file_stops_start_up(tmp_path, text, words):
    if text is not None:
        (tmp_path / "ucm.yaml").write_text(text, errors="surrogateescape")
    with pytest.raises(ConfigError, match=words):
        parse({"UCM_CONFIG_FILE": str(tmp_path / "ucm.yaml")})


@pytest.mark.parametrize(
    ("extra", "words"),
    [
        (pipeline(cache_buffer_capacity_gb="8GB"), "cache_buffer_capacity_gb='8GB'.*number of GB"),
        (pipeline(cache_buffer_capacity=8, timeout_s=1), "(?s)capacity_gb'.*'timeout_ms'"),
        (store("NfsStore"), "ucm_connector_name='NfsStore'.*Use UcmNfsStore"),
        (store("UcmPipelineStore", store_pipeline="Cache|Fake"), r"'Cache\|Fake'.*Posix"),
        (store("UcmPipelineStore"), "store_pipeline=None"),
        (store(storage_backends="/a:/b"), "storage_backends='/a:/b' names 2 folders"),
        (store(storage_backends=None), "names 0 folders"),
        (store(storage_backends=["/a"]), "Give a path"),
        (store(posix_capacity_gb="1TB"), "posix_capacity_gb='1TB'.*number of GB"),
        (store(storage_capacity=-1), "storage_capacity=-1 is not a size"),
        (store(timeout_ms=0), "timeout_ms=0.*milliseconds"),
        (store(storage_backend="/a"), "Did you mean 'storage_backends'"),
        (store() | {"fs_storage_path": "/other"}, "storage_backends are one setting"),
        (store() | {"backend": "memory"}, "backend='memory'.*Remove one"),
        (store() | {"ucm_connectors": [store()]}, "both give a store"),
        ({"ucm_connectors": [store(), store()]}, "a list of one store"),
        ({"ucm_connectors": [store() | {"ucm_connector_module_path": "a.b"}]}, "own-store.md"),
        ({"ucm_connectors": [{"ucm_connector_nme": "x"}]}, "Did you mean 'ucm_connector_name'"),
        ({"ucm_connector_config": "/mnt/nfs"}, "Give an object"),
        ({"storage_backends": "/mnt/nfs"}, 'belongs in "ucm_connector_config"'),
        ({"ucm_sparse_method": "GSA"}, "ucm_sparse_config"),
        ({"ucm_sparse_config": "KvComp"}, "must name one method"),
        ({"ucm_sparse_config": {"KvComp": {}, "ESA": {}}}, "must name one method"),
        ({"ucm_sparse_config": {"Blend": {}}}, "Use KvComp or ESA"),
        ({"ucm_sparse_config": {"KvComp": False}}, "Give an object"),
        ({"ucm_sparse_config": {"ESA": {"sparse_ratio": 30}}}, "ESA.sparse_ratio=30.*0 to 1"),
        ({"ucm_sparse_config": {"ESA": {"stride": 3}}}, "The settings are init_window_sz"),
        ({"ucm_sparse_config": {"ESA": {}}, "sparse_decode": False}, "are one setting"),
    ],
)
def test_a_bad_setting_is_named_with_its_fix(extra, words):
    with pytest.raises(ConfigError, match=words):
        reading.parse(extra)


NAMES = [
    *ucm.HONOURED,
    *stores.Config.model_fields,
    *methods._SPARSE_FIELDS,
    "KvComp",
    "UcmPipelineStore",
]
WORDS = st.sampled_from(sorted(NAMES))
VALUES = st.recursive(
    st.none() | st.booleans() | st.integers() | st.floats() | WORDS | st.just("\0\ud800"),
    lambda inner: st.lists(inner, max_size=2) | st.dictionaries(WORDS, inner, max_size=2),
    max_leaves=4,
)


@settings(derandomize=True, database=None, deadline=None, max_examples=200)
@given(st.dictionaries(st.sampled_from(sorted(ucm.HONOURED)), VALUES, max_size=2))
def test_any_json_is_read_or_refused_by_name(extra):
    try:
        parse(extra)
    except ConfigError as error:
        assert any(name in str(error) for name in NAMES)


def test_an_installed_backend_keeps_the_names_that_it_has_taken(monkeypatch):
    names = frozenset({"ucm_connector_name", "ucm_connector_config", "hit_ratio"})
    monkeypatch.setattr(backends.load("memory"), "option_names", names)
    extra = store("UcmDramStore") | {"backend": "memory", "hit_ratio": 1}
    assert reading.parse(extra).options == extra


def test_the_options_page_lists_every_setting():
    page = (ROOT / "docs/options.md").read_text()
    modules = top_level, stores, servers, methods
    constants = (each for module in modules for each in vars(module).items())
    tables = [value for name, value in constants if re.fullmatch("_?[A-Z_]+", name)]
    names = {
        name for table in tables if isinstance(table, tuple | frozenset | dict) for name in table
    }
    for schema in (stores.Config, servers.Mooncake, servers.Yuanrong):
        names.update(schema.model_fields)
    listed = set(re.findall(r"`([\w|.]+)`", page.replace(r"\|", "|")))
    assert names.union(plugin.UCM_NAMES, plugin.UCM_MODULES) - listed == set()


def test_the_settings_of_a_fork_of_ucm_are_left_to_it():
    fork = {"kv_connector": "UCMConnector", "kv_connector_module_path": "fork.connector"}
    ours = fork | {"kv_connector_module_path": None}
    assert [list(plugin._our_connectors(each)) for each in (fork, ours)] == [[], [ours]]
